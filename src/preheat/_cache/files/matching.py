"""Whether bytes that were brought by hand are an origin's file, by what the origin publishes."""

from preheat._manifest import File, Level
from preheat._store import StoredFile
from preheat._transfer import CallContext, Digests, OriginHashes


def _hashes(file: File) -> OriginHashes:
    return OriginHashes(file, [file.checksum] if file.checksum else [])


def is_checkable(file: File, known: Digests | None) -> bool:
    return bool(_hashes(file) or (known and known.bound))


def matches(
    stored: StoredFile, file: File, known: Digests | None, call: CallContext
) -> Level | None:
    """How well `stored`, which is complete, is shown to be `file`. None if it is not."""
    if known is not None and known.bound:
        ours = {(block.offset, block.size, block.digest) for block in stored.ledger.blocks()}
        if ours == {(block.offset, block.size, block.digest) for block in known.blocks.values()}:
            return Level.PUBLISHED
    hashes = _hashes(file)
    for chunk in stored.chunks() if hashes else ():
        call.tick()
        hashes.update(chunk)
    return Level.FILE if hashes.match() else None
