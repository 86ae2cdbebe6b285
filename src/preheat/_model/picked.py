"""The tensors that a selection has picked, by file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from preheat._manifest import TensorInfo
from preheat._transfer import Layout

T = TypeVar("T")


class Picked(NamedTuple):
    """A selection's tensors."""

    files: dict[Layout, list[TensorInfo]]
    """Files in order of first use, and each one's tensors in order of use."""
    names: Sequence[str] | None
    """The order of use over all files, or None where it is simply file after file."""
    layers: tuple[int, ...] | None
    """The layers that they lie in, `OUTSIDE` included, or None for the whole model."""
    ties: Mapping[str, Sequence[str]] = {}
    """For a tensor that has several names in its file, those under which it is wanted."""

    def named(self, tensors: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
        """Each tensor under its name, or under all those that are tied."""
        for held, tensor in tensors:
            for name in self.ties.get(held, (held,)):
                yield name, tensor

    def located(self) -> list[tuple[Layout, TensorInfo]]:
        """Where the bytes of each wanted name lie, file after file."""
        held = ((info.name, (it, info)) for it, infos in self.files.items() for info in infos)
        return [(layout, replace(info, name=name)) for name, (layout, info) in self.named(held)]

    @property
    def size(self) -> int:
        return sum(info.size for infos in self.files.values() for info in infos)
