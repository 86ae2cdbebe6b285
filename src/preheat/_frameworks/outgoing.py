"""Tensors to bytes, for `push`. A framework is never imported: its tensors have done that."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from preheat._errors import UsageError
from preheat._frameworks.numpy import NATIVE, SMALL_FLOATS
from preheat._manifest import TensorInfo
from preheat._units import shown

_DTYPES = {name: dtype for dtype, name in (NATIVE | SMALL_FLOATS).items()}


class TensorBytes(NamedTuple):
    """A framework's tensor, as a safetensors file would hold it."""

    info: TensorInfo
    """Its offset is 0."""
    memory: object
    """Equal for tensors that are tied: the same elements in the same memory."""
    read: Callable[[int, int], memoryview]
    """Any thread may call it. It copies only from a device."""


def tensor_bytes(name: str, tensor: Any) -> TensorBytes:
    torch, mlx = sys.modules.get("torch"), sys.modules.get("mlx.core")
    if torch is not None and isinstance(tensor, torch.Tensor):
        return _of_torch(name, tensor, torch)
    if mlx is not None and isinstance(tensor, mlx.array):
        dtype = _dtype(name, str(tensor.dtype).rpartition(".")[2])
        plain = tensor.view(mlx.uint16) if dtype == "BF16" else tensor
        return _of_array(name, np.asarray(plain), dtype)
    if isinstance(tensor, np.ndarray | np.generic):
        return _of_array(name, np.asarray(tensor), _dtype(name, tensor.dtype.name))
    raise UsageError(
        f"Cannot push {shown(name)}: it is a {type(tensor).__name__}, not a tensor. Give a flat "
        "dict of torch, numpy or MLX tensors, such as model.state_dict()."
    )


def _dtype(name: str, own: str) -> str:
    if own not in _DTYPES:
        raise UsageError(f"Cannot push {shown(name)}: safetensors has no {own}. Convert it first.")
    return _DTYPES[own]


def _of_array(name: str, array: Any, dtype: str) -> TensorBytes:
    memory = array.ctypes.data, array.strides, array.dtype.byteorder
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    info = TensorInfo(name, dtype, array.shape, 0, len(flat))
    return TensorBytes(info, (*memory, dtype, array.shape), lambda start, end: flat[start:end])


def _of_torch(name: str, tensor: Any, torch: Any) -> TensorBytes:
    tensor = tensor.detach()
    if tensor.is_meta or tensor.layout != torch.strided or hasattr(tensor, "__tensor_flatten__"):
        raise UsageError(
            f"Cannot push {shown(name)}: it is sparse, sharded, wrapped or on the meta device. "
            "Give plain tensors, such as a full state dict."
        )
    own, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    if own == "float4_e2m1fn_x2" and shape:
        dtype, shape = "F4", (*shape[:-1], 2 * shape[-1])
    else:
        dtype = _dtype(name, own)
    lazily = tensor.is_conj(), tensor.is_neg()
    memory = tensor.device, tensor.data_ptr(), tensor.stride(), lazily, dtype, shape
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    info = TensorInfo(name, dtype, shape, 0, len(flat))
    if flat.device.type == "cpu":
        data = flat.numpy().data
        return TensorBytes(info, memory, lambda start, end: data[start:end])
    flat[-1:].cpu()  # other threads will read it: wait for this one's stream, which wrote it
    return TensorBytes(info, memory, lambda start, end: flat[start:end].cpu().numpy().data)
