"""What every framework's adapter does."""

import abc
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from preheat._errors import FormatError, FrameworkError
from preheat._formats import BITS
from preheat._frameworks.ring import DeviceLink
from preheat._manifest import TensorInfo
from preheat._units import shown

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Bytes = NDArray[np.uint8]

# The bytes in an element, which its address must be a multiple of. Packed dtypes count as 1.
WIDTHS = {dtype: -(-bits // 8) for dtype, bits in BITS.items()}


class Framework(abc.ABC):
    """Makes one framework's tensors, on one device. Any thread may call it."""

    name: ClassVar[str]
    dtypes: ClassVar[Mapping[str, Any]]
    """What the framework calls each safetensors dtype that it has."""
    alignment: ClassVar[int] = 1
    """What its kernels assume of a tensor's address, where that is more than an element's width."""
    aligns = True
    """Whether a tensor that is not aligned in its file is copied."""
    on_device = False
    """Whether its tensors lie outside the host's memory."""

    def check(self, infos: Iterable[TensorInfo]) -> None:
        """Raises for the first tensor that cannot be made, so that nothing is fetched in vain."""
        dtypes = self.dtypes
        for info in infos:
            if info.dtype not in dtypes or info.dtype == "F4":
                self._form(info)

    def tensors(self, buffer: memoryview, base: int, infos: Sequence[TensorInfo]) -> list[Any]:
        """A tensor for each of `infos`, from a writable buffer that starts at file offset `base`.

        Each is a view that keeps the buffer alive, or a copy if it is not aligned there. No byte
        outside the tensors is touched, now or by anything that is later done with them.
        """
        import numpy as np

        # This array holds an export of its own, so the caller cannot close the mapping under it.
        data = np.frombuffer(memoryview(buffer), np.uint8)
        address, end, least = data.ctypes.data, len(data), self.alignment
        whole, make, dtypes = self._whole(data), self._make, self.dtypes
        tensors = []
        for info in infos:
            dtype, shape, start, size = info.dtype, info.shape, info.offset - base, info.size
            if info.raw or dtype not in dtypes or dtype == "F4":
                dtype, shape = self._form(info)
            if not size:
                tensors.append(self._empty(dtype, shape))
            elif not 0 <= start <= end - size:
                raise FormatError(f"Tensor {shown(info.name)} lies outside its file's bytes.")
            elif self.aligns and ((address + start) % WIDTHS[dtype] or (address + start) % least):
                copy = self._whole(_aligned_copy(data[start : start + size]))
                tensors.append(make(copy, 0, size, dtype, shape))
            else:
                tensors.append(make(whole, start, size, dtype, shape))
        return self._place(tensors)

    def from_array(self, array: "Bytes", info: TensorInfo) -> Any:
        """A tensor of `info`'s dtype and shape, from contiguous bytes that it may keep.

        `info.offset` and `info.size` are not read, so a slice need only replace the shape.
        """
        flat = array.reshape(-1)
        if not info.raw and info.dtype in self.dtypes:
            bits = BITS[info.dtype]
            if math.prod(info.shape) * bits != 8 * len(flat):
                raise FormatError(
                    f"Tensor {shown(info.name)} is {info.dtype} with shape {list(info.shape)}, "
                    f"which {len(flat):,} bytes do not make."
                )
        if not flat.flags.writeable:
            flat = _aligned_copy(flat)
        alone = TensorInfo(info.name, info.dtype, info.shape, 0, len(flat), info.raw)
        return self.tensors(flat.data, 0, [alone])[0]

    def link(self) -> DeviceLink | None:
        """A new way to the device, or None where `tensors` is the way."""
        return None

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all the work that is queued on the device, on every stream."""

    def lend(self, tensor: Any) -> Any:
        """For a tensor on a device that many use: a user's own handle of it."""
        raise NotImplementedError

    def fingerprint(self, tensors: Sequence[Any]) -> object:
        """A value that changes once someone writes through a handle from `lend`."""
        return None

    def release_memory(self) -> None:  # noqa: B027
        """Give back the device memory that the framework keeps after its tensors are freed."""

    def _form(self, info: TensorInfo) -> tuple[str, tuple[int, ...]]:
        """The dtype and shape to hand out."""
        if info.raw:
            return "U8", handed_shape(info)
        if info.dtype in self.dtypes:
            return info.dtype, info.shape
        why = f"which {self.name} lacks" if info.dtype in WIDTHS else "which Preheat does not know"
        raise FrameworkError(
            f"Tensor {shown(info.name)} has dtype {shown(info.dtype)}, {why}. "
            "Select the other tensors with names=, or `preheat pull` the files as they are."
        )

    def _whole(self, data: "Bytes") -> Any:
        """`data` in the form that `_make` cuts tensors from fastest."""
        return data

    @abc.abstractmethod
    def _make(self, whole: Any, start: int, size: int, dtype: str, shape: tuple[int, ...]) -> Any:
        """A tensor in host memory, of `size` aligned bytes, one or more."""

    @abc.abstractmethod
    def _empty(self, dtype: str, shape: tuple[int, ...]) -> Any:
        """A tensor with no elements."""

    def _place(self, tensors: list[Any]) -> list[Any]:
        """The tensors, ready for use on the device."""
        return tensors


def handed_shape(info: TensorInfo) -> tuple[int, ...]:
    """The shape in which a tensor is handed out. A quantised one's last axis counts bytes."""
    rows = math.prod(info.shape[:-1])
    return (*info.shape[:-1], info.size // rows if rows else 0) if info.raw else info.shape


def first_sentence(error: Exception) -> str:
    """The first sentence of a framework's own message."""
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".") + "."


def _aligned_copy(data: "Bytes") -> "Bytes":
    import numpy as np

    line = 64  # a cache line, and the widest vector load
    room = np.empty(len(data) + line, np.uint8)
    start = -room.ctypes.data % line
    copy = room[start : start + len(data)]
    copy[:] = data
    return copy
