"""A selection cut into layers, and their pages brought into memory."""

import itertools
import mmap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from preheat._frameworks import Framework
from preheat._manifest import TensorInfo
from preheat._model import OUTSIDE, Checkpoint
from preheat._selection import Selection
from preheat._spans import Spans
from preheat._transfer import CallContext, FileBytes, Layout, Want

Located = tuple[Layout, TensorInfo]


class Layer(NamedTuple):
    """A layer's selected tensors. Those before the layers, and those after, are each `OUTSIDE`."""

    number: int
    tensors: Sequence[Located]

    @property
    def size(self) -> int:
        return sum(info.size for _, info in self.tensors)

    @property
    def names(self) -> list[str]:
        return [info.name for _, info in self.tensors]


def layers_of(checkpoint: Checkpoint, selection: Selection, call: CallContext) -> list[Layer]:
    """In the order in which a model runs."""
    picked = checkpoint.pick(selection, call, ordered=True)
    located = {i.name: (layout, i) for layout, infos in picked.files.items() for i in infos}
    layer_of = checkpoint.known_architecture(checkpoint.known_weight_map()).layer_of
    return [
        Layer(OUTSIDE if number is None else number, [located[name] for name in names])
        for number, names in itertools.groupby(picked.names or (), layer_of)
    ]


def wants_in(layers: Iterable[Layer]) -> list[Want]:
    """One for each file."""
    files: dict[Layout, list[TensorInfo]] = {}
    for layer in layers:
        for layout, info in layer.tensors:
            files.setdefault(layout, []).append(info)
    return [Want.of(layout, infos) for layout, infos in files.items()]


def warm_up(framework: Framework, dtypes: Iterable[str]) -> None:
    """numpy's first bfloat16 array imports ml_dtypes, which can hold the GIL for over a second."""
    empty = [TensorInfo("", dtype, (0,), 0, 0) for dtype in framework.dtypes.keys() & dtypes]
    framework.tensors(memoryview(bytearray(1)), 0, empty)


def touched(readable: FileBytes, spans: Spans) -> tuple[memoryview, int]:
    """Like `FileBytes.view`, for bytes that are present, with each of their pages read in."""
    import numpy as np

    edges = [edge for span in spans for edge in span] or [0]
    buffer, base = readable.view(edges[0], edges[-1])
    data = np.frombuffer(buffer, np.uint8)
    for start, end in spans:
        first = start - base
        data[first : end - base : mmap.PAGESIZE].max()  # it lets go of the GIL
        data[end - base - 1].item()
    return buffer, base
