"""torch tensors.

Each has a storage of its own. Views of one storage are a little quicker to make, but `torch.save`
and `deepcopy` of one would read the whole mapping, holes included, and a write to one would
invalidate the others for autograd.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from preheat._errors import FrameworkError
from preheat._frameworks.base import WIDTHS, Framework, first_sentence
from preheat._frameworks.numpy import NATIVE, SMALL_FLOATS
from preheat._frameworks.ring import DeviceLink
from preheat._frameworks.torch_links import PlainLink, StreamLink, moving_to
from preheat._manifest import TensorInfo
from preheat._units import shown

_NAMES = NATIVE | SMALL_FLOATS | {"F4": "float4_e2m1fn_x2"}
_ROW_WORDS = 64  # a checksum needs a few times 1/64 of its tensor as scratch memory
_LINKS = {"cuda": StreamLink, "mps": PlainLink}


class Torch(Framework):
    """Makes PyTorch tensors."""

    name = "torch"
    dtypes: ClassVar = {
        dtype: getattr(torch, name) for dtype, name in _NAMES.items() if hasattr(torch, name)
    }

    def __init__(self, device: object) -> None:
        self.device = _device(device)
        self.on_device = self.device.type not in ("cpu", "meta")

    def _form(self, info: TensorInfo) -> tuple[str, tuple[int, ...]]:
        dtype, shape = super()._form(info)
        if dtype != "F4":
            return dtype, shape
        if not shape or shape[-1] % 2:
            raise FrameworkError(
                f"Tensor {shown(info.name)} is F4 with shape {list(shape)}, and torch holds F4 "
                "only in pairs along the last axis. Pass framework='numpy'."
            )
        return dtype, (*shape[:-1], shape[-1] // 2)

    def _whole(self, data: Any) -> memoryview:
        return memoryview(data)

    def _make(self, whole: Any, start: int, size: int, dtype: str, shape: tuple[int, ...]) -> Any:
        count = size // WIDTHS[dtype]
        tensor = torch.frombuffer(whole, dtype=self.dtypes[dtype], count=count, offset=start)
        if len(shape) == 1:
            return tensor
        # With as many elements this only sets the shape, in half the time that a view takes.
        return tensor.resize_(*shape) if shape else tensor.resize_(())

    def _empty(self, dtype: str, shape: tuple[int, ...]) -> Any:
        return torch.empty(shape, dtype=self.dtypes[dtype], device="cpu")

    def _place(self, tensors: list[Any]) -> list[Any]:
        if self.device.type == "cpu":
            return tensors
        # A tensor that is made in inference mode counts no changes, and is of no use outside it.
        with moving_to(self.device), torch.inference_mode(False):
            return [tensor.to(self.device) for tensor in tensors]

    def link(self) -> DeviceLink | None:
        kind = _LINKS.get(self.device.type)
        return None if kind is None else kind(self.device, self._torch_form)

    def synchronize(self) -> None:
        self._call_backend("synchronize")

    def release_memory(self) -> None:
        self._call_backend("empty_cache")

    def _call_backend(self, name: str) -> None:
        """These act on the current device, and would start the first one if it were left so."""
        if self.on_device and (call := getattr(getattr(torch, self.device.type, None), name, None)):
            with moving_to(self.device):
                call()

    def lend(self, tensor: Any) -> Any:
        return tensor.detach()

    def fingerprint(self, tensors: Sequence[Any]) -> object:
        # torch counts changes in place, but not those through `.data` or in a fused kernel.
        with moving_to(self.device):
            sums = [_checksum(tensor) for tensor in tensors if tensor.numel()]
            return [it._version for it in tensors], sums and torch.stack(sums).tolist()

    def _torch_form(self, info: TensorInfo) -> tuple[torch.dtype, tuple[int, ...]]:
        dtype, shape = self._form(info)
        return self.dtypes[dtype], shape


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Sums of rows of 64-bit words, weighted by position: one pass, on the tensor's device."""
    data = tensor.view(-1).view(torch.uint8)
    count = len(data) // (8 * _ROW_WORDS)
    rows, rest = data[: count * 8 * _ROW_WORDS], data[count * 8 * _ROW_WORDS :]
    sums = torch.cat([rows.view(torch.int64).view(count, _ROW_WORDS).sum(1), rest.long()])
    return (sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()


def _device(given: Any) -> torch.device:
    number = isinstance(given, int) and not isinstance(given, bool)
    try:
        # A number is a CUDA device, as in safetensors.
        device = torch.device("cuda", given) if number else torch.device(given)
    except (RuntimeError, TypeError, ValueError):
        raise FrameworkError(
            f"torch has no device {shown(given)}. Give 'cpu', 'cuda', 'cuda:1' or 'mps'."
        ) from None
    if device.type == "cpu":
        return device
    try:
        # This also fixes the index: "cuda" means the calling thread's device, and no other's.
        return torch.empty(1, device=device).device
    except Exception as error:  # Each backend has its own way to say that it is absent.
        raise FrameworkError(
            f"The device {str(device)!r} is not available to torch {torch.__version__}: "
            f"{first_sentence(error)} Check the driver and torch's build, or pass device='cpu'."
        ) from error
