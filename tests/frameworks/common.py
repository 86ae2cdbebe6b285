import json
import math
import struct
import sys

import numpy as np
import pytest

from preheat._frameworks import get_framework
from preheat._frameworks.base import WIDTHS
from preheat._manifest import TensorInfo
from tests.support import tools

PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def framework_named(name):
    try:
        __import__(name)
    except ImportError:
        tools.missing(f"{name} is not installed")
    if name == "tinygrad" and sys.platform == "linux":
        tools.require("clang", "tinygrad needs clang")
    return get_framework(name)


def info(dtype, shape, offset=0, name="t"):
    bits = PACKED_BITS.get(dtype) or 8 * WIDTHS[dtype]
    return TensorInfo(name, dtype, tuple(shape), offset, math.prod(shape) * bits // 8)


def random_bytes(size, dtype="U8", seed=0):
    top = 2 if dtype == "BOOL" else 256
    return np.random.default_rng(seed).integers(top, size=size, dtype=np.uint8).tobytes()


def write(path, tensor, data):
    """A safetensors file of one tensor, for the safetensors package to read."""
    row = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [0, len(data)]}
    header = json.dumps({tensor.name: row}).encode().ljust(248)
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    return path


def bytes_of(framework, tensor):
    if framework.name == "torch":
        import torch

        return bytes(tensor.reshape(-1).view(torch.uint8).tolist()) if tensor.numel() else b""
    if framework.name == "mlx":
        return bytes(memoryview(tensor)) if tensor.size else b""
    if framework.name == "tinygrad":
        return bytes(tensor.uop.base.buffer.as_memoryview()) if tensor.numel() else b""
    return tensor.tobytes()


def address_of(framework, tensor):
    if framework.name == "torch":
        return tensor.data_ptr()
    if framework.name == "tinygrad":
        return tensor.uop.base.buffer.options.external_ptr
    if framework.name == "mlx":
        pytest.skip("MLX chooses where its arrays lie")
    return tensor.ctypes.data
