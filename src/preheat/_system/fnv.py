"""A tensor's hashes for llama.cpp's workers: the name of its entry, and a checksum."""

from collections.abc import Iterable

from blake3 import blake3

from preheat._errors import Error

ROW = 2048
FACTORS = tuple(1 + index * 37 % 101 if index % 32 else 127 for index in range(ROW))
"""None is zero, so any changed byte changes its row's sum. The 127 in every 32 lets ggml quantise
them without loss, and no sum reaches 2**24, so float32 adds them exactly in any order."""

_STEP = 64 * ROW  # stays in the CPU's cache as floats


def fnv1a64(data: bytes | bytearray | memoryview) -> str:
    """Sixteen hex digits. It takes one buffer, does not copy it, and lets other threads run."""
    try:
        # The package's own functions take only `bytes`, which would cost a copy of each tensor.
        from fnv_c.ext._fnv import ffi, lib  # type: ignore[import-untyped]
    except ImportError:
        raise Error(
            "Working out llama.cpp's names for tensors needs the fnv-c package. "
            "Install Preheat with its `llama` extra, or run `pip install fnv-c`."
        ) from None
    with ffi.from_buffer(data) as buffer:
        return f"{lib.fnv1a_64(buffer, len(buffer)):016x}"


def checksum(data: bytes | bytearray | memoryview) -> str:
    """What a worker can work out too: each row of signed bytes times `FACTORS`, and the rest."""
    import numpy as np

    end = len(data) - len(data) % ROW
    values, factors = np.frombuffer(data, np.int8, end), np.array(FACTORS, "<f4")
    steps = (values[at : at + _STEP].astype("<f4").reshape(-1, ROW) for at in range(0, end, _STEP))
    sums = [np.einsum("ij,j->i", rows, factors).tobytes() for rows in steps]
    return join_checksum([*sums, bytes(data[end:])])


def join_checksum(parts: Iterable[bytes | bytearray]) -> str:
    """Sixteen hex digits, of the rows' sums as float32 and then the bytes that fill no row."""
    return blake3(b"".join(parts)).hexdigest(8)
