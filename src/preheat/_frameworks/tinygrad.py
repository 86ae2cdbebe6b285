"""tinygrad tensors."""

from typing import Any, ClassVar

from tinygrad.device import Device
from tinygrad.dtype import dtypes as known
from tinygrad.tensor import Tensor

from preheat._errors import FrameworkError
from preheat._frameworks.base import Framework, first_sentence
from preheat._frameworks.numpy import NATIVE
from preheat._units import shown

_NAMES = NATIVE | {
    "BF16": "bfloat16",
    "F8_E4M3": "fp8e4m3",
    "F8_E4M3FNUZ": "fp8e4m3fnuz",
    "F8_E5M2": "fp8e5m2",
    "F8_E5M2FNUZ": "fp8e5m2fnuz",
}


class Tinygrad(Framework):
    """Makes tinygrad tensors."""

    name = "tinygrad"
    dtypes: ClassVar = {
        dtype: getattr(known, name) for dtype, name in _NAMES.items() if hasattr(known, name)
    }
    alignment = 32  # Its CPU kernels are compiled on that promise, and may crash without it.

    def __init__(self, device: object) -> None:
        name = "METAL" if device == "mps" else str(device)
        try:
            self.device = Device.canonicalize(name)
            Device[self.device]
            Device["CPU"]  # Tensors pass through it on their way to any other.
        except Exception as error:  # Each backend has its own way to say that it is absent.
            raise FrameworkError(
                f"The device {shown(device)} is not available to tinygrad: {first_sentence(error)} "
                "Install clang, which tinygrad needs, and give 'cpu' or a device that this "
                "machine has, such as 'CUDA', 'AMD' or 'METAL'."
            ) from error
        self.on_device = self.device != "CPU"

    def lend(self, tensor: Any) -> Any:
        return tensor.clone()  # lazy: the device copies it when it is first computed with

    def _make(self, whole: Any, start: int, size: int, dtype: str, shape: tuple[int, ...]) -> Any:
        tensor: Any = Tensor.from_blob(
            whole.ctypes.data + start, shape, dtype=self.dtypes[dtype], device="CPU"
        )
        # from_blob takes no ownership. The buffer, unlike the tensor, lives as long as any lazy
        # result that will read it.
        tensor.uop.buffer._preheat_owner = whole
        return tensor

    def _empty(self, dtype: str, shape: tuple[int, ...]) -> Any:
        return Tensor.empty(*shape, dtype=self.dtypes[dtype], device="CPU")

    def _place(self, tensors: list[Any]) -> list[Any]:
        if self.device == "CPU":
            return tensors
        return [tensor.to(self.device).realize() for tensor in tensors]
