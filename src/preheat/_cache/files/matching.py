"""Whether bytes that were brought by hand are an origin's file, by what the origin publishes."""

from preheat._manifest import BLOCK_SIZE, File, Level
from preheat._store import Holding
from preheat._transfer import Work
from preheat._transfer.hashes import Known
from preheat._transfer.vouching import OriginHashes


def _hashes(file: File) -> OriginHashes:
    return OriginHashes(file, [file.checksum] if file.checksum else [])


def is_checkable(file: File, known: Known | None) -> bool:
    return bool(_hashes(file) or (known and known.bound))


def matches(holding: Holding, file: File, known: Known | None, work: Work) -> Level | None:
    """How well `holding`, which is complete, is shown to be `file`. None if it is not."""
    if known is not None and known.bound:
        ours = {(block.offset, block.size, block.digest) for block in holding.ledger.blocks()}
        if ours == {(block.offset, block.size, block.digest) for block in known.blocks.values()}:
            return Level.PUBLISHED
    hashes = _hashes(file)
    for at in range(0, file.size, BLOCK_SIZE) if hashes else ():
        work.tick()
        hashes.update(memoryview(holding.read(at, min(at + BLOCK_SIZE, file.size)) or b""))
    return Level.FILE if hashes.match() else None
