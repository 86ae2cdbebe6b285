"""MLX arrays. MLX shares host memory where it can; its CPU build always copies."""

from collections.abc import Sequence
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from preheat._errors import FrameworkError
from preheat._frameworks.base import Framework
from preheat._frameworks.numpy import NATIVE
from preheat._manifest import TensorInfo
from preheat._units import shown

_MAX_AXIS = (1 << 31) - 1  # MLX keeps a shape in 32-bit numbers


class Mlx(Framework):
    """Makes MLX arrays."""

    name = "mlx"
    dtypes: ClassVar = {
        dtype: getattr(mx, name)
        for dtype, name in (NATIVE | {"BOOL": "bool_", "BF16": "bfloat16"}).items()
    }

    def __init__(self, device: object) -> None:
        # Memory is unified, so an array serves every device. One that is asked for must exist.
        given = device.type if isinstance(device, mx.Device) else device
        if isinstance(given, mx.DeviceType):
            kind = "gpu" if given == mx.gpu else "cpu"
        else:
            kind = str(device).lower()
        if kind not in ("cpu", "gpu", "mps", "metal"):
            raise FrameworkError(f"mlx has no device {shown(device)}. Give 'cpu' or 'gpu'.")
        if kind != "cpu" and not mx.is_available(mx.Device(mx.gpu)):
            raise FrameworkError("mlx finds no GPU on this machine. Pass device='cpu'.")

    def tensors(self, buffer: memoryview, base: int, infos: Sequence[TensorInfo]) -> list[Any]:
        try:
            return super().tensors(buffer, base, infos)
        except (OverflowError, ValueError):
            for info in infos:
                if max(self._form(info)[1], default=0) > _MAX_AXIS:
                    raise FrameworkError(
                        f"Tensor {shown(info.name)} has the shape {list(info.shape)}, and mlx "
                        f"holds at most {_MAX_AXIS:,} elements on an axis. Take it in slices."
                    ) from None
            raise

    def release_memory(self) -> None:
        mx.clear_cache()

    def _make(self, whole: Any, start: int, size: int, dtype: str, shape: tuple[int, ...]) -> Any:
        if dtype == "BF16":
            return self._make(whole, start, size, "U16", shape).view(mx.bfloat16, stream=mx.cpu)
        # Without the dtype, MLX would round float64 to float32.
        return mx.asarray(np.ndarray(shape, NATIVE[dtype], whole, start), self.dtypes[dtype])

    def _empty(self, dtype: str, shape: tuple[int, ...]) -> Any:
        return mx.zeros(shape, self.dtypes[dtype], stream=mx.cpu)

    def _place(self, tensors: list[Any]) -> list[Any]:
        mx.eval(tensors)  # A lazy array belongs to the stream of the thread that made it.
        return tensors
