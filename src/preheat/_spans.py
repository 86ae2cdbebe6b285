"""Sets of byte offsets, kept as sorted half-open spans."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Protocol

Span = tuple[int, int]


class Placed(Protocol):
    """Something that has a place in a file: a block or a tensor."""

    @property
    def offset(self) -> int: ...

    @property
    def size(self) -> int: ...


class Spans:
    """A set of offsets. Reading is safe while one other thread adds."""

    __slots__ = ("_edges",)

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        # Starts and ends in turn, strictly rising: an odd index lies inside a span.
        edges: list[int] = []
        for start, end in sorted(spans):
            if start >= end:
                continue
            if not edges or start > edges[-1]:
                edges += (start, end)
            elif end > edges[-1]:
                edges[-1] = end
        self._edges = edges

    @classmethod
    def first(cls, count: int) -> "Spans":
        """The offsets below `count`: a whole file, or its head."""
        return cls([(0, count)])

    @classmethod
    def of(cls, items: Iterable[Placed]) -> "Spans":
        """The bytes that these blocks or tensors take."""
        return cls([(item.offset, item.offset + item.size) for item in items])

    def add(self, start: int, end: int) -> None:
        if start >= end:
            return
        edges = self._edges
        low, high = bisect_left(edges, start), bisect_right(edges, end)
        new = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)
        self._edges = edges[:low] + new + edges[high:]

    def reach(self, start: int) -> int:
        """The end of the span that holds `start`, or `start` itself if none does."""
        edges = self._edges
        index = bisect_right(edges, start)
        return edges[index] if index % 2 else start

    def covers(self, start: int, end: int) -> bool:
        return self.reach(start) >= end

    def gaps(self, start: int, end: int) -> list[Span]:
        """The parts of `start:end` that are not in the set."""
        return self._cut(start, end, inside=False)

    def within(self, start: int, end: int) -> list[Span]:
        """The parts of `start:end` that are in the set."""
        return self._cut(start, end, inside=True)

    def _cut(self, start: int, end: int, *, inside: bool) -> list[Span]:
        if start >= end:
            return []
        edges = self._edges
        low = bisect_right(edges, start)
        points = [start, *edges[low : bisect_left(edges, end)], end]
        first = 0 if (low % 2 == 1) == inside else 1
        return list(zip(points[first::2], points[first + 1 :: 2], strict=False))

    @property
    def size(self) -> int:
        edges = self._edges
        return sum(edges[1::2]) - sum(edges[::2])

    def __iter__(self) -> Iterator[Span]:
        edges = self._edges
        return zip(edges[::2], edges[1::2], strict=True)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __or__(self, other: "Spans") -> "Spans":
        return Spans([*self, *other])

    def __and__(self, other: "Spans") -> "Spans":
        return Spans(part for span in self for part in other.within(*span))

    def __sub__(self, other: "Spans") -> "Spans":
        return Spans(part for span in self for part in other.gaps(*span))

    def __repr__(self) -> str:
        return f"Spans({list(self)})"
