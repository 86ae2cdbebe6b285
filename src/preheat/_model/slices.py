"""Parts of tensors: which bytes an index needs, and the tensor that they make."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from preheat import _formats
from preheat._errors import SliceError
from preheat._frameworks import Framework, Target
from preheat._frameworks.base import handed_shape
from preheat._manifest import BLOCK_SIZE, TensorInfo
from preheat._model.checkpoint import Checkpoint
from preheat._model.to_device import freed_on_error, to_device
from preheat._spans import Spans
from preheat._transfer import CallContext, FileBytes, Layout, Want, batches
from preheat._units import shown

_MOST_SPANS = 100_000


class TensorIndex:
    """An index applied to a tensor that is seen as bytes, with one more axis for an element's."""

    def __init__(self, info: TensorInfo, index: Any) -> None:
        self.info = info
        bits = 8 if info.raw else _formats.BITS.get(info.dtype, 8)
        self._packed = bool(bits % 8)
        shape = handed_shape(info)
        if self._packed:  # a row is the smallest part that starts on a byte
            if not shape or shape[-1] * bits % 8:
                raise self._refuse(index, f"its {info.dtype} rows do not end on whole bytes")
            self._shape = (*shape[:-1], shape[-1] * bits // 8)
        else:
            self._shape = (*shape, bits // 8)
        self._strides = [math.prod(self._shape[axis + 1 :]) for axis in range(len(self._shape))]
        self._fancy: tuple[Any, ...] | None = None
        self._ranges = [range(length) for length in self._shape]
        self._axes: list[int | None] = list(range(len(self._shape)))  # the result's; None is new
        try:
            self._read(index if isinstance(index, tuple) else (index,), shape)
        except (IndexError, TypeError, ValueError) as error:
            raise self._refuse(index, str(error)) from None

    def _refuse(self, index: Any, why: str) -> SliceError:
        info = self.info
        return SliceError(
            f"Cannot take {shown(index)} of {shown(info.name)}, whose shape is "
            f"{list(handed_shape(info))}: {why}."
        )

    def _read(self, items: tuple[Any, ...], shape: tuple[int, ...]) -> None:
        if not all(map(_is_basic, items)):
            return self._read_fancy(items, shape)
        items = _spelt_out(items, len(shape))
        self._axes, axis = [], 0
        for item in items:
            if item is None:
                self._axes.append(None)
                continue
            taken = range(shape[axis])[item]
            if self._packed and axis == len(shape) - 1:
                if taken != range(shape[axis]) or items[-1] is None:
                    raise IndexError(f"the last axis of {self.info.dtype} cannot be cut")
                break
            self._ranges[axis] = taken if isinstance(taken, range) else range(taken, taken + 1)
            if isinstance(taken, range):
                self._axes.append(axis)
            axis += 1
        self._axes.append(len(self._shape) - 1)

    def _read_fancy(self, items: tuple[Any, ...], shape: tuple[int, ...]) -> None:
        """As in torch, numbers and slices apply first. Lists and masks take their whole axes."""
        import numpy as np

        if self._packed:
            raise IndexError(f"{self.info.dtype} takes only numbers and slices")
        items = tuple(item if _is_basic(item) else _array(item) for item in items)
        first: list[Any] = []
        then: list[Any] = []
        for item in _spelt_out(items, len(shape)):
            if isinstance(item, np.ndarray):
                first += [slice(None)] * _axes_taken(item)
                then.append(item)
            else:
                first.append(item)
                then += [slice(None)] * (item is None or isinstance(item, slice))
        self._read(tuple(first), shape)
        self._fancy = tuple(then)
        # A bad index fails before any fetch.
        np.broadcast_to(np.empty((), "V0"), self._lengths[:-1])[self._fancy]

    @property
    def _lengths(self) -> list[int]:
        return [1 if axis is None else len(self._ranges[axis]) for axis in self._axes]

    @property
    def spans(self) -> Spans:
        if not all(self._ranges):
            return Spans()
        starts, axis = [self.info.offset], 0
        for taken, stride in zip(self._ranges, self._strides, strict=True):
            # Within a block's distance, there is no block to leave out.
            is_sparse = len(taken) == 1 or abs(taken.step) * stride > BLOCK_SIZE
            if not is_sparse or len(starts) * len(taken) > _MOST_SPANS:
                break
            starts, axis = [at + row * stride for at in starts for row in taken], axis + 1
        rest = list(zip(self._ranges[axis:], self._strides[axis:], strict=True))
        low = sum(min(taken[0], taken[-1]) * stride for taken, stride in rest)
        high = sum(max(taken[0], taken[-1]) * stride for taken, stride in rest) + 1
        return Spans((at + low, at + high) for at in starts)

    @property
    def run(self) -> TensorInfo | None:
        """The result as a tensor of the file, if its bytes lie there together and in order."""
        edges, shape = list(self.spans), self._lengths
        is_forward = all(len(taken) == 1 or taken.step > 0 for taken in self._ranges)
        if self._fancy is not None or not is_forward or len(edges) != 1:
            return None
        start, end = edges[0]
        if end - start != math.prod(shape):
            return None
        return msgspec.structs.replace(self._result(shape), offset=start, size=end - start)

    def _result(self, shape: Sequence[int]) -> TensorInfo:
        last = self.info.shape[-1:] if self._packed else ()
        dtype = "U8" if self.info.raw else self.info.dtype
        return msgspec.structs.replace(
            self.info, dtype=dtype, shape=(*shape[:-1], *last), raw=False
        )

    def make(self, framework: Framework, readable: FileBytes) -> Any:
        import numpy as np

        shape = self._lengths
        if edges := list(self.spans):
            buffer, base = readable.view(edges[0][0], edges[-1][1])
            steps = [r.step * stride for r, stride in zip(self._ranges, self._strides, strict=True)]
            first = sum(r[0] * step for r, step in zip(self._ranges, self._strides, strict=True))
            strides = [0 if axis is None else steps[axis] for axis in self._axes]
            data: Any = np.ndarray(shape, "u1", buffer, self.info.offset + first - base, strides)
        else:
            data = np.empty(shape, np.uint8)
        if self._fancy is not None:
            elements = data.view(f"V{shape[-1]}")[..., 0][self._fancy]
            data = np.array(elements)[..., None].copy().view(np.uint8)
        return framework.from_array(np.ascontiguousarray(data), self._result(data.shape))


def _spelt_out(items: tuple[Any, ...], axes: int) -> tuple[Any, ...]:
    """With whole slices in place of `...`, or else at the end."""
    dots = [at for at, item in enumerate(items) if item is Ellipsis] or [len(items)]
    spare = axes - sum(map(_axes_taken, items))
    if spare < 0 or len(dots) > 1:
        raise IndexError("there are more indices than axes")
    return (*items[: dots[0]], *[slice(None)] * spare, *items[dots[0] + 1 :])


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return int(item.ndim) if str(getattr(item, "dtype", "")) == "bool" else 1


def _array(item: Any) -> Any:
    import numpy as np

    array = np.asarray(item)
    return array if array.size or array.dtype == bool else array.astype(np.intp)


def _is_basic(item: Any) -> bool:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return True
    if getattr(item, "ndim", 0) != 0 or "bool" in str(getattr(item, "dtype", type(item))):
        return False
    try:
        operator.index(item)
    except TypeError:
        return False
    return True


def load_slices(
    checkpoint: Checkpoint,
    indexes: Mapping[str, Any],
    target: Target,
    call: CallContext,
    spare: Mapping[str, Spans],
) -> dict[str, Any]:
    """The slices, by tensor name, from one parallel fetch."""
    weight_map = checkpoint.listed_weight_map(call)
    paths = dict.fromkeys(weight_map[name] for name in indexes if name in weight_map)
    checkpoint.shards.layouts(list(paths), call)
    parts: dict[Layout, list[TensorIndex]] = {}
    for name, index in indexes.items():
        layout, info = checkpoint.find(name, call)
        parts.setdefault(layout, []).append(TensorIndex(info, index))
    target.check(part.info for some in parts.values() for part in some)
    wants = [
        Want(layout, Spans(span for part in some for span in part.spans))
        for layout, some in parts.items()
    ]
    checkpoint.content.expect(wants, call)
    tensors: dict[str, Any] = {}
    with freed_on_error(tensors):
        for batch in batches(wants):
            with checkpoint.content.fetch(batch, call, spare=spare) as fetch:
                framework = target.framework()
                wanted = {want.layout: parts[want.layout] for want in batch}
                if link := framework.link():
                    runs = {it: [r for part in wanted[it] if (r := part.run)] for it in wanted}
                    tensors.update(to_device(link, fetch, runs, call))
                fetch.wait()
                for layout, some in wanted.items():
                    for part in some:
                        if part.info.name not in tensors:
                            tensors[part.info.name] = part.make(framework, fetch[layout])
    checkpoint.handed_out.update(layout.file.key for layout in parts)
    return {name: tensors[name] for name in indexes}
