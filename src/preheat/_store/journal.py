"""A ledger on disk: a head, then frames that writers append.

Numbers are little-endian, and unsigned but for the mtime. The head is `PREHEAT1`, the generation's
8 bytes (in hex in the mirror's name), and the file's size in 8. A frame is:

    8         the generation
    1, 1, 2   its `Kind`, a `Level`, and zeros
    4         the number of rows
    8, 8      start and end
    8, 8      the boot's id, and the mirror's mtime in ns: they tell a reader what to hash again
    44 a row  a block's offset (8), length (4) and BLAKE3 digest (32)
    4         the CRC-32 of all the above

A torn frame is skipped by looking for the next generation id.
"""

import contextlib
import enum
import struct
import zlib
from pathlib import Path

import msgspec

from preheat._manifest import Level
from preheat._store.ledger import ROW

_MAGIC = b"PREHEAT1"
HEAD = struct.Struct("<8s8sQ")  # magic, generation, the file's size
_FRAME = struct.Struct("<8sBBxxIQQ8sq")  # generation, kind, level, rows, start, end, boot, mtime
_CRC = struct.Struct("<I")
_RESIDUE = 0x2144DF1C  # the CRC-32 of any bytes with their own CRC-32 after them
_HIGHEST = max(Level)
FRAME_SIZE = _FRAME.size + _CRC.size


class Kind(enum.IntEnum):
    """What a frame says."""

    BLOCKS = 1
    """The rows, which cover `start:end`, are present at `level`."""
    VOUCHED = 2
    """What is present in `start:end` has reached `level`."""
    RESERVED = 3
    """`start:end` has room on the disk. With an empty range it only records the mtime."""
    SYNCED = 4
    """The blocks marked before ledger position `end` will survive a power cut."""
    CHECKED = 5
    """The blocks marked before ledger position `end` were hashed again, in this boot."""
    CONDEMNED = 6
    """Some block is wrong."""
    DAMAGED = 7
    """The rows no longer have their digests."""


_RANGES = Kind.RESERVED  # the last kind whose start and end are the file's offsets


class Frame(msgspec.Struct, frozen=True, gc=False):
    """One entry that a writer appends to a ledger."""

    kind: int
    level: int
    start: int
    end: int
    boot: bytes
    mtime: int
    rows: bytes = b""
    position: int = 0

    def fits(self, size: int) -> bool:
        """Whether it can be about a file of this size. A CRC shows only that it was written so."""
        return self.level <= _HIGHEST and (self.start <= self.end <= size or self.kind > _RANGES)


def encode_head(generation: bytes, size: int) -> bytes:
    return HEAD.pack(_MAGIC, generation, size)


def decode_head(data: bytes) -> tuple[bytes, int] | None:
    """The generation and the file's size, or None if this is no ledger."""
    if len(data) < HEAD.size:
        return None
    magic, generation, size = HEAD.unpack_from(data)
    return (generation, size) if magic == _MAGIC else None


def read(path: str | Path) -> tuple[int, list[Frame]]:
    """A ledger's file size and frames, unchecked. One that cannot be read has none."""
    with contextlib.suppress(OSError):
        if head := decode_head(data := Path(path).read_bytes()):
            frames = decode(head[0], data[HEAD.size :], 0)[0]
            return head[1], [frame for frame in frames if frame.fits(head[1])]
    return 0, []


def encode(generation: bytes, frame: Frame) -> bytes:
    kind, level, start, end, boot, mtime, rows, _ = msgspec.structs.astuple(frame)
    count = len(rows) // ROW.size
    body = _FRAME.pack(generation, kind, level, count, start, end, boot, mtime) + frame.rows
    return body + _CRC.pack(zlib.crc32(body))


def decode(generation: bytes, data: bytes, position: int) -> tuple[list[Frame], int]:
    """The sound frames in `data`, which starts at `position`, and the position after the last.

    A torn frame is skipped by looking for the generation id, which starts every frame. One at
    the very end may still be being written, so the next read starts before it.
    """
    frames = []
    at, used, last = 0, 0, len(data) - FRAME_SIZE
    while 0 <= (at := data.find(generation, at)) <= last:
        _, kind, level, count, start, end, boot, mtime = _FRAME.unpack_from(data, at)
        stop = at + FRAME_SIZE + count * ROW.size
        if stop > len(data) or zlib.crc32(data[at:stop]) != _RESIDUE:
            at += 1
            continue
        rows = data[at + _FRAME.size : stop - _CRC.size]
        frames.append(Frame(kind, level, start, end, boot, mtime, rows, position + at))
        at = used = stop
    return frames, position + used
