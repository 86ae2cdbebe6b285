"""Whether bytes that were brought by hand are an origin's file, by what the origin publishes."""

import hashlib
import re
from collections.abc import Iterator

from preheat._manifest import BLOCK_SIZE, File, Level
from preheat._store import Holding
from preheat._transfer import Work
from preheat._transfer.checks import new_hash
from preheat._transfer.hashes import Known

_ETAG = re.compile(r'"?([0-9a-f]{32})(?:-([1-9][0-9]{0,4}))?"?', re.IGNORECASE)
_MIB = 1 << 20
# The part sizes of the AWS tools, MinIO's, rclone and Azure's, obstore's use here, s3cmd, s5cmd.
_USUAL_PARTS = tuple(count * _MIB for count in (8, 16, 5, 32, 15, 50, 64, 100, 128, 10, 256, 512))
_MOST_GUESSES = 4  # each is a pass over the file, and at some point fetching it is quicker


def is_checkable(file: File, known: Known | None) -> bool:
    return bool(file.checksum or _ETAG.fullmatch(file.etag) or (known and known.bound))


def matches(holding: Holding, file: File, known: Known | None, work: Work) -> Level | None:
    """How well `holding`, which is complete, is shown to be `file`. None if it is not."""
    if known is not None and known.bound:
        ours = {(block.offset, block.size, block.digest) for block in holding.ledger.blocks()}
        if ours == {(block.offset, block.size, block.digest) for block in known.blocks.values()}:
            return Level.PUBLISHED
    if file.checksum:
        kind, _, expected = file.checksum.partition(":")
        is_same = _hash(holding, kind, 0, file.size, work) == expected.lower()
    elif not (etag := _ETAG.fullmatch(file.etag)):
        is_same = False
    elif etag[2] is None:
        is_same = _hash(holding, "md5", 0, file.size, work) == etag[1].lower()
    else:
        sizes = part_sizes(file.size, int(etag[2]))
        is_same = etag[1].lower() in (_multipart(holding, size, work) for size in sizes)
    return Level.FILE if is_same else None


def part_sizes(size: int, count: int) -> list[int]:
    """The likeliest sizes that cut `size` bytes into `count` parts."""
    least = max(-(-size // count), 1)
    rounded = (-(-least // unit) * unit for unit in (_MIB, 1_000_000))
    guesses = (*_USUAL_PARTS, 1 << (least - 1).bit_length(), *rounded, least)
    fitting = [guess for guess in dict.fromkeys(guesses) if -(-size // guess) == count]
    return fitting[: 1 if count == 1 else _MOST_GUESSES]


def _multipart(holding: Holding, part: int, work: Work) -> str:
    """S3's ETag for an upload in parts: the MD5 of their MD5s."""
    size = holding.size
    parts = (_hash(holding, "md5", at, min(at + part, size), work) for at in range(0, size, part))
    return hashlib.md5(bytes.fromhex("".join(parts)), usedforsecurity=False).hexdigest()


def _hash(holding: Holding, kind: str, start: int, end: int, work: Work) -> str:
    hasher = new_hash(kind, end - start)
    for chunk in _chunks(holding, start, end):
        work.tick()
        hasher.update(chunk)
    return hasher.hexdigest()


def _chunks(holding: Holding, start: int, end: int) -> Iterator[bytes]:
    for at in range(start, end, BLOCK_SIZE):
        yield holding.read(at, min(at + BLOCK_SIZE, end)) or b""
