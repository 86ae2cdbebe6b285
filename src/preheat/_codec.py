"""Frames: weights made smaller for the wire, alone or as the difference from a base block.

The values' first bytes make one *plane*, their second bytes the next, and so on, and zstd takes
each plane that it can shrink. Frames follow one another in file order. Each is, little-endian:

    4       the raw size: 1 to `FRAME_SIZE`
    4       the length of what follows the checksum: at most the raw size plus 68
    1       the *width* of a value: 1, 2, 4 or 8, which divides the raw size
    1       1 for a delta, else 0
    8       XXH3-64 of the raw bytes, which does not replace a block's digest
    32, 4   only in a delta: its base block's digest, and the offset in that block
    4, n    for each of the `width` planes: its length, and its bytes

A plane is as it is if its length is the number of values, and else one zstd frame that states that
size. A delta's values are `new - base`, as integers that wrap round, zigzagged so that 0, -1, 1, -2
become 0, 1, 2, 3.

Nothing here does I/O, and any thread may call it. It imports numpy, so import it only when there is
something to code.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import zstandard
from xxhash import xxh3_64_intdigest

from preheat._errors import FormatError
from preheat._manifest import BLOCK_SIZE

FRAME_SIZE = 256 << 10
"""The most raw bytes in a frame. With its planes, that stays in the CPU's cache."""
HEAD = struct.Struct("<IIBBQ")  # raw size, size of the rest, width, is a delta, XXH3 of the raw
_BASE = struct.Struct("<32sI")  # a block's digest, and where in it the frame begins
_LENGTH = struct.Struct("<I")
_TYPES: dict[int, np.dtype[Any]] = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}

_SAMPLE = 2048  # values that stand for a frame, in choosing how to code it
_WORTH_IT = 0.97  # a plane that shrinks less is not worth the receiver's time
# In a plane the gain is in entropy coding and in runs of zeros, so little is spent on matching.
_FOR_PLANES = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST,
    hash_log=6,
    chain_log=6,
    min_match=7,
    search_log=1,
    window_log=17,
)

Bytes = bytes | bytearray | memoryview
Array = npt.NDArray[Any]
ReadBase = Callable[[bytes, int, int], Bytes | None]
"""`count` bytes from `skip` of the block with a digest, or None: `(digest, skip, count)`."""


class FrameError(FormatError):
    """A frame is malformed, claims more than it may hold, or fails its checksum. Private."""


class BaseError(FrameError):
    """A delta's base is gone, or is damaged on one side. Do without it. Private."""


class BasePart(NamedTuple):
    """The bytes of a base block that stand where a frame's do."""

    digest: bytes
    skip: int
    data: Bytes


class _Workspace:
    """Buffers and zstd contexts for one frame at a time. Fresh memory would cost as much again."""

    def __init__(self) -> None:
        self.values, self.spare, self.planes = (np.empty(FRAME_SIZE, np.uint8) for _ in range(3))
        self.for_planes = zstandard.ZstdCompressor(compression_params=_FOR_PLANES)
        self.for_bytes = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=FRAME_SIZE)


_idle: list[_Workspace] = []
_MOST_IDLE = 16


@contextlib.contextmanager
def _workspace() -> Iterator[_Workspace]:
    try:
        space = _idle.pop()
    except IndexError:
        space = _Workspace()
    yield space
    if len(_idle) < _MOST_IDLE:
        _idle.append(space)


def encode(data: Bytes, width: int, bases: Mapping[bytes, Bytes] | None = None) -> bytes:
    """The frames of a block. `bases` are blocks of its size that the receiver has, by digest."""
    frames = []
    for at in range(0, len(data), FRAME_SIZE):
        cut = slice(at, at + FRAME_SIZE)
        parts = [BasePart(name, at, memoryview(it)[cut]) for name, it in (bases or {}).items()]
        frames.append(encode_frame(memoryview(data)[cut], width, parts))
    return b"".join(frames)


def most_encoded(size: int) -> int:
    """No `encode` of `size` bytes is longer."""
    return size + -(-size // FRAME_SIZE) * (HEAD.size + _BASE.size + max(_TYPES) * _LENGTH.size)


def decode(frames: Bytes, size: int, read_base: ReadBase) -> bytearray:
    """The block of exactly `size` bytes that these frames hold."""
    if size > BLOCK_SIZE:
        raise FrameError(f"A block has {BLOCK_SIZE:,} bytes at most.")
    rest, block, at = memoryview(frames), bytearray(size), 0
    while rest or at < size:
        count, length = frame_sizes(rest, size - at)
        decode_frame(rest[:length], memoryview(block)[at : at + count], read_base)
        rest, at = rest[length:], at + count
    return block


def encode_frame(
    data: Bytes, width: int, bases: Sequence[BasePart] = (), *, compresses: bool = True
) -> bytes:
    """One frame of values that are `width` bytes each: against the best base, if any helps.

    If none does, and it is not one that `compresses`, the bytes go as they are.
    """
    if not (bases or compresses):
        return _frame(data, 1, None, [data])
    size = len(data)
    width = 1 if size % width else width
    values = np.frombuffer(data, _TYPES[width])
    with _workspace() as space:
        base, shrinks = _best_base(values, bases, space)
        if base is not None:
            values = _difference(values, np.frombuffer(base.data, values.dtype), space)
        elif not (compresses and any(shrinks)):
            return _frame(data, 1, None, [data])
        planes: list[Bytes] = []
        for plane, is_tried in zip(_planes(values, space), shrinks, strict=True):
            packed = _compressor(width, space).compress(plane) if is_tried else plane
            planes.append(packed if len(packed) < _WORTH_IT * len(plane) else plane)
        return _frame(data, width, base, planes)


def _frame(data: Bytes, width: int, base: BasePart | None, planes: list[Bytes]) -> bytes:
    parts: list[Bytes] = [_BASE.pack(base.digest, base.skip)] if base else []
    for plane in planes:
        parts += _LENGTH.pack(len(plane)), plane
    head = HEAD.pack(len(data), sum(map(len, parts)), width, bool(base), xxh3_64_intdigest(data))
    return b"".join([head, *parts])


def _compressor(width: int, space: _Workspace) -> zstandard.ZstdCompressor:
    """Single bytes may be text, which gains from more matching than planes do."""
    return space.for_planes if width > 1 else space.for_bytes


def _best_base(
    values: Array, bases: Sequence[BasePart], space: _Workspace
) -> tuple[BasePart | None, list[bool]]:
    """The base with which a sample codes smallest, if any; and which planes then shrink."""
    # An odd step, so that the sample is not of a few columns.
    step = len(values) // _SAMPLE | 1
    sample, compressor = values[::step].copy(), _compressor(values.itemsize, space)

    def sizes(base: BasePart | None) -> list[int]:
        old = None if base is None else np.frombuffer(base.data, values.dtype)[::step]
        planes = _planes(sample if old is None else _difference(sample, old, space), space)
        return [min(len(compressor.compress(plane)), len(sample)) for plane in planes]

    trials = [(base, sizes(base)) for base in (None, *bases)]
    base, best = min(trials, key=lambda it: sum(it[1]) + (_BASE.size / step if it[0] else 0))
    return base, [size < _WORTH_IT * len(sample) for size in best]


def _difference(new: Array, old: Array, space: _Workspace) -> Array:
    """Zigzagged (0, -1, 1, -2 become 0, 1, 2, 3), so that a small step leaves high bytes zero."""
    signed = f"<i{new.itemsize}"
    steps, signs = space.values[: new.nbytes].view(signed), space.spare[: new.nbytes].view(signed)
    np.subtract(new.view(signed), old.view(signed), out=steps)
    np.right_shift(steps, 8 * new.itemsize - 1, out=signs)
    steps += steps
    steps ^= signs
    return steps.view(new.dtype)


def _planes(values: Array, space: _Workspace) -> Iterator[memoryview]:
    """Shifts and casts are several times faster than strides."""
    shifted = space.spare[: values.nbytes].view(values.dtype)
    for index, plane in enumerate(space.planes[: values.nbytes].reshape(values.itemsize, -1)):
        source = np.right_shift(values, 8 * index, out=shifted) if index else values
        np.copyto(plane, source, casting="unsafe")
        yield plane.data


def is_delta(frame: Bytes) -> bool:
    return bool(HEAD.unpack_from(frame)[3])


def frame_sizes(head: Bytes, most: int) -> tuple[int, int]:
    """From a frame's first `HEAD.size` bytes: its raw size, at most `most`, and its own length."""
    if len(head) < HEAD.size:
        raise FrameError("A frame is cut short.")
    size, rest, width, kind, _ = HEAD.unpack_from(head)
    if not 0 < size <= min(most, FRAME_SIZE) or HEAD.size + rest > most_encoded(size):
        raise FrameError("A frame claims more bytes than it may hold, or none.")
    if width not in _TYPES or size % width or kind > 1:
        raise FrameError("A frame is of an unknown kind.")
    return size, HEAD.size + rest


def decode_frame(frame: Bytes, out: memoryview, read_base: ReadBase) -> None:
    """Fill `out`, which has the frame's raw size. After an error it holds rubbish."""
    if frame_sizes(frame, len(out)) != (len(out), len(frame)):
        raise FrameError("A frame is cut short.")
    size, _, width, has_base, checksum = HEAD.unpack_from(frame)
    rest = memoryview(frame)[HEAD.size :]
    values = np.frombuffer(out, _TYPES[width])
    with _workspace() as space:
        spare = space.spare[:size].view(values.dtype)
        planes = _stored_planes(rest[has_base * _BASE.size :], width)
        for index, packed in enumerate(planes):
            np.copyto(spare if index else values, _unpacked(packed, len(values), space))
            if index:
                spare <<= 8 * index
                values |= spare
        if has_base:
            digest, skip = _BASE.unpack_from(rest)
            old = read_base(digest, skip, size)
            if old is None or len(old) != size:
                raise BaseError("The base of a delta is not here.")
            np.negative(np.bitwise_and(values, 1, out=spare), out=spare)
            values >>= 1
            values ^= spare
            values += np.frombuffer(old, values.dtype)
    if xxh3_64_intdigest(out) != checksum:
        raise (BaseError if has_base else FrameError)("A frame does not match its checksum.")


def _stored_planes(rest: memoryview, width: int) -> list[memoryview]:
    planes, at = [], 0
    for _ in range(width):
        start = at + _LENGTH.size
        at = start + int.from_bytes(rest[at:start], "little")
        planes.append(rest[start:at])
    if at != len(rest):
        raise FrameError("A frame's planes do not add up to its length.")
    return planes


def _unpacked(packed: memoryview, count: int, space: _Workspace) -> Array:
    if len(packed) == count:
        return np.frombuffer(packed, np.uint8)
    plane = space.planes[:count]
    with contextlib.suppress(zstandard.ZstdError):
        if zstandard.frame_content_size(packed) == count:
            reader = space.decompressor.stream_reader(packed)
            if reader.readinto(plane.data) == count:
                return plane
    raise FrameError("A frame's plane is damaged, or claims more bytes than it may hold.")
