"""Frames: any bytes come back, weights shrink, and a frame that lies is refused."""

import os
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from preheat import _codec
from preheat._codec import FRAME_SIZE, HEAD, BaseError, FrameError

OLD, OTHER = b"o" * 32, b"x" * 32


def weights(count=300_000, dtype=ml_dtypes.bfloat16, seed=0):
    return (np.random.default_rng(seed).standard_normal(count) * 0.02).astype(dtype).tobytes()


def stepped(data, share=0.01):
    values, random = np.frombuffer(data, np.int16).copy(), np.random.default_rng(1)
    moved = random.random(len(values)) < share
    values[moved] += random.choice(np.array([-1, 1], np.int16), moved.sum())
    return values.tobytes()


def decode(frames, size, bases=()):
    def read(digest, skip, count):
        return bases[digest][skip : skip + count] if digest in bases else None

    return _codec.decode(frames, size, read)


@given(st.binary(max_size=200), st.binary(max_size=200), st.sampled_from([1, 2, 4, 8]), st.data())
def test_any_bytes_come_back(pattern, other, width, data):
    repeats = data.draw(st.sampled_from([1, 8, 3000]))
    new = pattern * repeats
    bases = {OLD: (other * repeats + new)[: len(new)], OTHER: new[::-1]}
    for offered in ({}, bases):
        frames = _codec.encode(new, width, offered)
        assert len(frames) <= _codec.most_encoded(len(new))
        assert decode(frames, len(new), offered) == new


@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_differences_wrap_round(width):
    old = np.frombuffer(os.urandom(8000 * width), f"<u{width}")
    new = old + np.resize(np.array([1, -1, 1 << 8 * width - 1], object) % 256**width, 8000).astype(
        old.dtype
    )
    frames = _codec.encode(new.tobytes(), width, bases := {OLD: old.tobytes()})
    assert _codec.is_delta(frames)
    assert decode(frames, new.nbytes, bases) == new.tobytes()


@pytest.mark.parametrize(
    ("data", "width", "most"),
    [
        (weights(), 2, 0.69),
        (weights(dtype=np.float32), 4, 0.86),
        (weights(dtype=ml_dtypes.float8_e4m3fn), 1, 0.7),
        (b"".join(b'"token%d": %d,\n' % (n, n) for n in range(30_000)), 1, 0.3),
    ],
    ids=["bf16", "f32", "f8", "text"],
)
def test_weights_and_text_shrink(data, width, most):
    assert len(_codec.encode(data, width)) < most * len(data)


def test_what_does_not_shrink_goes_as_it_is():
    data = os.urandom(FRAME_SIZE)
    assert _codec.encode(data, 2, {OLD: os.urandom(FRAME_SIZE)})[HEAD.size + 4 :] == data


def test_the_nearest_base_is_taken_and_a_useless_one_is_not():
    new = stepped(old := weights())
    bases = {OTHER: weights(seed=1), b"y" * 32: stepped(old, 0.5), OLD: old}
    frames = _codec.encode(new, 2, bases)
    assert len(frames) < 0.02 * len(new)
    assert decode(frames, len(new), {OLD: old}) == new
    assert _codec.encode(new, 2, {OTHER: bases[OTHER]}) == _codec.encode(new, 2)


def test_a_base_that_is_gone_or_damaged_gives_no_bytes():
    new = stepped(old := weights())
    frames = _codec.encode(new, 2, {OLD: old})
    for bases in ({}, {OLD: old[:-2]}, {OLD: old[:-1] + bytes([old[-1] ^ 1])}):
        with pytest.raises(BaseError):
            decode(frames, len(new), bases)


@given(st.data())
def test_a_damaged_frame_is_refused_or_still_right(data):
    new = stepped(old := weights(3000))
    bases = data.draw(st.sampled_from([{}, {OLD: old}]))
    frames = bytearray(_codec.encode(new, 2, bases))
    at = data.draw(st.integers(0, len(frames) - 1))
    frames[at : at + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    try:
        got = decode(frames, len(new), bases)
    except FrameError:
        return
    assert got == new


def frame(size, plane, width=1):
    return HEAD.pack(size, 4 + len(plane), width, 0, 0) + struct.pack("<I", len(plane)) + plane


BOMB = bytes(16 << 20)
LIES = {
    "more than was asked for": frame(10_001, bytes(10_001)),
    "four gigabytes": frame(2**32 - 1, b"x"),
    "nothing": frame(0, b""),
    "a long rest": HEAD.pack(10, 2**32 - 1, 1, 0, 0),
    "a width of 3": frame(9, bytes(9), 3),
    "a plane that swells": frame(10_000, zstandard.compress(BOMB)),
    "a plane of no size": frame(
        10_000, zstandard.ZstdCompressor(write_content_size=False).compress(BOMB)
    ),
    "too few": _codec.encode(bytes(9_999), 1),
    "too many": _codec.encode(bytes(10_000), 1) + _codec.encode(b"x", 1),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_frame_that_claims_too_much_is_refused_before_memory_is_taken(lie):
    tracemalloc.start()
    try:
        with pytest.raises(FrameError):
            decode(LIES[lie], 10_000)
        assert tracemalloc.get_traced_memory()[1] < 4 * FRAME_SIZE
    finally:
        tracemalloc.stop()
