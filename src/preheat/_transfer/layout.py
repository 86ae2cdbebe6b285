"""How a file is cut into blocks."""

from bisect import bisect_left, bisect_right

from blake3 import blake3

from preheat._manifest import BLOCK_SIZE, Block, File, Header, Level, TensorInfo
from preheat._spans import Span, Spans

# Padding up to this size is fetched with the tensor before it, so that requests are not split.
_SMALL_PADDING = 64 << 10


class Layout:
    """A file, with its parsed header if it has one."""

    def __init__(
        self,
        file: File,
        header: Header | None = None,
        head: bytes = b"",
        *,
        checksum: str = "",
    ) -> None:
        self.file = file
        self.header = header
        self.head = head
        """The bytes that `header` was parsed from."""
        self.head_level = Level.FIRST_USE
        self.generation = b""
        """A generation that is known to hold `head`."""
        self.checksums = sorted({file.checksum, checksum} - {""})
        """Whole-file hashes: the origin's, and the format's own."""
        self._found_cuts: tuple[list[int], set[int]] | None = None

    @property
    def tensors(self) -> list[TensorInfo]:
        return self.header.tensors if self.header else []

    @property
    def _cuts(self) -> tuple[list[int], set[int]]:
        if self._found_cuts is None:
            self._found_cuts = self._cut()
        return self._found_cuts

    def _cut(self) -> tuple[list[int], set[int]]:
        at = len(self.head)
        edges, padding = list(range(0, at, BLOCK_SIZE)), set[int]()

        def pad(start: int, end: int) -> None:
            edges.extend(range(start, end, BLOCK_SIZE))
            if self.header is not None:
                padding.update(range(start, end, BLOCK_SIZE))

        for tensor in self.tensors:
            if tensor.size:
                if tensor.offset > at:
                    pad(at, tensor.offset)
                at = tensor.offset + tensor.size
                edges.extend(range(tensor.offset, at, BLOCK_SIZE))
        pad(at, self.file.size)
        return [*edges, self.file.size], padding

    @property
    def edges(self) -> list[int]:
        """Where each block starts, then the file's size."""
        return self._cuts[0]

    def block_at(self, offset: int) -> int:
        return bisect_right(self.edges, offset) - 1

    def widen(self, start: int, end: int) -> Span:
        """The whole blocks that hold `start:end`, with the padding after them if it is small."""
        edges, padding = self._cuts
        last = bisect_left(edges, end)
        if edges[last] in padding and edges[last + 1] - edges[last] <= _SMALL_PADDING:
            last += 1
        return edges[self.block_at(start)], edges[last]

    def count(self, spans: Spans) -> int:
        """How many blocks start in `spans`."""
        edges = self.edges
        return sum(bisect_left(edges, end) - bisect_left(edges, start) for start, end in spans)

    def is_padding(self, spans: Spans) -> bool:
        edges, padding = self._cuts
        return all(
            edges[index] in padding
            for start, end in spans
            for index in range(self.block_at(start), bisect_left(edges, end))
        )

    def head_blocks(self) -> list[Block]:
        view = memoryview(self.head)
        pieces = [(at, view[at : at + BLOCK_SIZE]) for at in range(0, len(view), BLOCK_SIZE)]
        return [Block(at, len(data), blake3(data).digest(), self.head_level) for at, data in pieces]
