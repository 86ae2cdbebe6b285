"""Which blocks of one file are present, with their digests and levels."""

import struct
from collections.abc import Iterable, Iterator, Sequence

from preheat._manifest import BLOCK_SIZE, Block, Level
from preheat._spans import Spans

ROW = struct.Struct("<QI32s")  # offset, length, BLAKE3


def pack(blocks: Iterable[Block]) -> bytes:
    return b"".join([ROW.pack(block.offset, block.size, block.digest) for block in blocks])


def runs(blocks: Iterable[Block], most: int = BLOCK_SIZE) -> Iterator[list[Block]]:
    """Group blocks that touch and share a level, up to `most` bytes a group."""
    run: list[Block] = []
    end, limit, level = -1, 0, Level.FIRST_USE
    for block in blocks:
        touches, end = block.offset == end, block.offset + block.size
        if not touches or block.level != level or end > limit:
            if run:
                yield run
            run, limit, level = [], block.offset + most, block.level
        run.append(block)
    if run:
        yield run


def end_of(run: Sequence[Block]) -> int:
    return run[-1].offset + run[-1].size


class Ledger:
    """One file's present blocks. Their rows stay packed, so a warm load never looks at them."""

    def __init__(self) -> None:
        self.present = Spans()
        self.reserved = Spans()
        self.condemned = False
        """Some present bytes are wrong, and no one knows which: use none of them."""
        self._at_least = {Level.FILE: Spans(), Level.PUBLISHED: Spans()}
        self._runs: list[tuple[int, int, bytes]] = []

    def add(self, start: int, end: int, level: Level, rows: bytes) -> None:
        """Mark a run of blocks present. Two digests for one block condemn the file."""
        if self.present.within(start, end):
            known = {(block.offset, block.size): block.digest for block in self.blocks(start, end)}
            for offset, size, digest in ROW.iter_unpack(rows):
                if known.get((offset, size), digest) != digest:
                    self.condemned = True
        self._runs.append((start, end, rows))
        self.present.add(start, end)
        if level:
            self.vouch(start, end, level)

    def add_blocks(self, blocks: Iterable[Block]) -> None:
        for run in runs(blocks):
            self.add(run[0].offset, end_of(run), run[0].level, pack(run))

    def add_all(self, marks: Sequence[tuple[int, int, int, bytes]]) -> None:
        """`add` for each. A large file has thousands, which a warm load has to get through."""
        added = Spans([mark[:2] for mark in marks])
        if added.size != sum([mark[1] - mark[0] for mark in marks]) or added & self.present:
            for start, end, level, rows in marks:
                self.add(start, end, Level(level), rows)
            return
        self._runs += [(start, end, rows) for start, end, _, rows in marks]
        for span in added:
            self.present.add(*span)
        for floor, spans in self._at_least.items():
            for span in Spans([mark[:2] for mark in marks if mark[2] >= floor]):
                spans.add(*span)

    def vouch(self, start: int, end: int, level: Level) -> None:
        """Raise the level of the blocks in `start:end` that are present now."""
        for floor, spans in self._at_least.items():
            if level >= floor:
                for span in self.present.within(start, end):
                    spans.add(*span)

    def level(self, start: int, end: int) -> Level:
        """The weakest level in a range that is present."""
        for level in (Level.PUBLISHED, Level.FILE):
            if self._at_least[level].covers(start, end):
                return level
        return Level.FIRST_USE

    def unproven(self, spans: Spans) -> Spans:
        """The present bytes among `spans` that no published hash has confirmed."""
        return (spans & self.present) - self._at_least[Level.FILE]

    def blocks(self, start: int = 0, end: int = 1 << 63) -> list[Block]:
        """The present blocks that overlap `start:end`, in file order."""
        found: dict[tuple[int, int], Block] = {}
        for low, high, rows in self._runs:
            if low < end and high > start:
                for offset, size, digest in ROW.iter_unpack(rows):
                    if offset < end and offset + size > start:
                        level = self.level(offset, offset + size)
                        found[offset, size] = Block(offset, size, digest, level)
        return [found[place] for place in sorted(found)]

    def blocks_in(self, spans: Spans) -> list[Block]:
        """The present blocks that overlap any of `spans`."""
        edges = list(spans)
        near = self.blocks(edges[0][0], edges[-1][1]) if edges else []
        return [block for block in near if spans.within(block.offset, block.offset + block.size)]
