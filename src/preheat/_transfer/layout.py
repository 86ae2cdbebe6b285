"""How a file is cut into blocks, and which of them a call wants."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from blake3 import blake3

from preheat._manifest import BLOCK_SIZE, Block, File, Header, Level, TensorInfo
from preheat._spans import Span, Spans
from preheat._system import disk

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

    def is_block(self, block: Block) -> bool:
        index = self.block_at(block.offset)
        return self.edges[index : index + 2] == [block.offset, block.offset + block.size]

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


class BlockHasher:
    """Gives the digests of a file's blocks, from its bytes in order."""

    def __init__(self, layout: Layout, start: int) -> None:
        """`start` is a block's."""
        self._edges, self._index, self._at = layout.edges, layout.block_at(start), start
        self._hasher = blake3()

    def ends(self, count: int, size: int) -> bool:
        """Whether at least `count` blocks end in the next `size` bytes."""
        index = self._index + count
        return index < len(self._edges) and self._edges[index] <= self._at + size

    def update(self, chunk: memoryview) -> list[Block]:
        """The blocks that these bytes complete."""
        edges, index, hasher, offset = self._edges, self._index, self._hasher, self._at
        blocks, at, end, level = list[Block](), offset, offset + len(chunk), Level.FIRST_USE
        while at < end:
            start, stop = edges[index], edges[index + 1]
            hasher.update(chunk[at - offset : stop - offset])
            if stop > end:
                break
            blocks.append(Block(start, stop - start, hasher.digest(), level))
            hasher.reset()
            index, at = index + 1, stop
        self._index, self._at = index, end
        return blocks


class Want(NamedTuple):
    """What one call wants of one file, and the tensors that it will make of that."""

    layout: Layout
    spans: Spans
    infos: Sequence[TensorInfo] = ()

    @classmethod
    def of(cls, layout: Layout, infos: Sequence[TensorInfo]) -> "Want":
        return cls(layout, Spans.of(infos), infos)

    @classmethod
    def whole(cls, layout: Layout) -> "Want":
        return cls(layout, Spans.first(layout.file.size))


def spans_by_key(wants: Iterable[Want]) -> dict[str, Spans]:
    spans: dict[str, Spans] = {}
    for layout, more, _ in wants:
        key = layout.file.key
        spans[key] = spans[key] | more if key in spans else more
    return spans


def spans_of(files: Iterable[File]) -> dict[str, Spans]:
    """All of each file, by key."""
    return {file.key: Spans.first(file.size) for file in files}


def most_open_files() -> int:
    """How many files one step may hold: each takes up to three descriptors."""
    return max(4, min(disk.descriptor_limit() // 16, 512))


def batches(wants: Sequence[Want], most: int | None = None) -> Iterator[list[Want]]:
    """Groups that one fetch can hold open, each of about `most` bytes if that is given."""
    batch: list[Want] = []
    size, files = 0, most_open_files()
    for want in wants:
        size += want.spans.size
        is_full = len(batch) >= files or (most is not None and size > most)
        if batch and (is_full or batch[-1].layout is want.layout):
            yield batch
            batch, size = [], want.spans.size
        batch.append(want)
    if batch:
        yield batch
