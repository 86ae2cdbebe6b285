"""numpy arrays, with ml_dtypes for the floats that numpy lacks."""

import functools
from typing import Any, ClassVar

import numpy as np

from preheat._errors import FrameworkError
from preheat._frameworks.base import Framework
from preheat._units import shown

NATIVE = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
# torch and ml_dtypes have the same names for these.
SMALL_FLOATS = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
# The 6-bit floats are left out: safetensors does not say in which order their bits are packed.
_ML_DTYPES = SMALL_FLOATS | {"F4": "float4_e2m1fn"}


class Numpy(Framework):
    """Makes NumPy arrays."""

    name = "numpy"
    dtypes: ClassVar = NATIVE | _ML_DTYPES

    def __init__(self, device: object) -> None:
        if str(device).lower() not in ("cpu", "cpu:0"):
            raise FrameworkError(
                f"numpy has no device {shown(device)}: its arrays are on 'cpu'. "
                "Leave the device out, or pass framework='torch'."
            )

    def _make(self, whole: Any, start: int, size: int, dtype: str, shape: tuple[int, ...]) -> Any:
        if dtype == "F4":  # ml_dtypes gives each element a byte. The first is in the low bits.
            packed = whole[start : start + size]
            whole, start = np.empty(2 * size, np.uint8), 0
            np.bitwise_and(packed, 15, out=whole[0::2])
            np.right_shift(packed, 4, out=whole[1::2])
        return np.ndarray(shape, _dtype(dtype), whole, start)

    def _empty(self, dtype: str, shape: tuple[int, ...]) -> Any:
        return np.empty(shape, _dtype(dtype))


@functools.cache
def _dtype(dtype: str) -> np.dtype[Any]:
    if dtype in NATIVE:
        return np.dtype(NATIVE[dtype])
    import ml_dtypes

    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _ML_DTYPES[dtype]))
    return found
