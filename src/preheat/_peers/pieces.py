"""A file's pieces, and sets of them. Such a set is an int, with a bit for each piece."""

import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b

from preheat._peers.notes import FileNote
from preheat._spans import Span, Spans

PIECE = 1 << 20
"""The blocks that start in one such stretch of a file are a piece. The last piece crosses two links
in turn, so larger ones end later."""
MOST_BLOCKS = 32
"""In one request, whose reply has each one's digest in a header."""


def _cut(edges: Sequence[int], spans: Iterable[Span]) -> list[Span]:
    pieces = []
    for start, end in spans:
        while start < end:
            past = bisect_left(edges, start - start % PIECE + PIECE)
            last = min(past, bisect_left(edges, start) + MOST_BLOCKS, len(edges) - 1)
            pieces.append((start, start := min(edges[last], end)))
    return pieces


def score(member: str, topic: str) -> bytes:
    """Rendezvous hashing: the member that scores highest comes first for the topic."""
    return blake2b(f"{member} {topic}".encode(errors="replace"), digest_size=8).digest()


def indexes(pieces: int) -> Iterator[int]:
    while pieces:
        lowest = pieces & -pieces
        yield lowest.bit_length() - 1
        pieces ^= lowest


class NeighbourPieces:
    """Which of a file's wanted pieces one neighbour has, wants and claims."""

    __slots__ = ("claimed_at", "claims", "has", "note", "passed", "wants")

    def __init__(self) -> None:
        self.note = FileNote()
        self.has = self.wants = self.claims = 0
        self.claimed_at: dict[int, float] = {}
        self.passed = 0
        """The pieces for which it is no longer counted on: -1 for all."""


class WantedPieces:
    """The pieces that one fetch lacks of one file."""

    def __init__(
        self,
        key: str,
        edges: Sequence[int],
        spans: Iterable[Span],
        *,
        priority: int = 0,
        is_kept: bool = True,
    ) -> None:
        """`edges` has where each block starts, then the file's size. `spans` are whole blocks, in
        the order in which they are wanted. Only what `is_kept` is offered to others."""
        self.key, self.priority, self.is_kept, self._edges = key, priority, is_kept, edges
        pieces = _cut(edges, spans)
        self.spans = sorted(pieces)
        self._starts, self._ends = [it[0] for it in self.spans], [it[1] for it in self.spans]
        self._order = [bisect_left(self._starts, start) for start, _ in pieces]
        self._done = 0  # of `_order`, none before this is missing
        self.ranges = Spans(pieces)
        """All that was lacking at the start, in bytes."""
        self.size = self.ranges.size
        self.missing = (1 << len(pieces)) - 1
        self.assigned = 0
        """The pieces that are in an `Assignment`."""
        self.began = 0.0
        self.needs_proof = False
        """The file has failed its hash, so only members whose copy has passed are believed."""
        self.connections = 4
        """As many as the origin is worth."""
        self.by_neighbour: dict[str, NeighbourPieces] = {}

    def covered(self, spans: Iterable[Span]) -> int:
        """The pieces that lie wholly inside one of these spans."""
        pieces, starts, ends = 0, self._starts, self._ends
        for start, end in spans:
            first, past = bisect_left(starts, start), bisect_right(ends, end)
            if first < past:
                pieces |= (1 << past) - (1 << first)
        return pieces

    def in_order(self, pieces: int) -> Iterator[tuple[int, int]]:
        """The place in the order, and the index, of each of these missing pieces."""
        order = self._order
        while self._done < len(order) and not self.missing >> order[self._done] & 1:
            self._done += 1
        left = pieces.bit_count()
        for place in range(self._done, len(order)):
            if not left:
                return
            if pieces >> order[place] & 1:
                left -= 1
                yield place, order[place]

    def run(self, index: int, among: int, most: float, *, from_member: bool) -> tuple[int, Span]:
        """A piece with those `among` that follow it at once, up to `most` bytes; and their span.

        One that comes `from_member` has no more blocks than its reply's header can list.
        """
        start, last, edges = self._starts[index], index, self._edges
        if from_member:
            most = min(
                most, edges[min(bisect_left(edges, start) + MOST_BLOCKS, len(edges) - 1)] - start
            )
        while (
            among >> last + 1 & 1
            and self._starts[last + 1] == self._ends[last]
            and self._ends[last + 1] - start <= most
        ):
            last += 1
        return (2 << last) - (1 << index), (start, self._ends[last])

    def topic(self, index: int) -> str:
        """The same for every member, whatever part of the piece it wants."""
        return f"{self.key} {self._starts[index] // PIECE}"

    def jitter(self, member: str, index: int) -> float:
        """Between 0 and 1. It keeps neighbours from all asking for the same piece first."""
        return zlib.crc32(score(member, str(index))) / 2**32

    def hear(self, member: str, note: FileNote | None, now: float) -> None:
        if note is None or (self.needs_proof and not note.proved):
            note = FileNote()
        theirs = self.by_neighbour.get(member) or self.by_neighbour.setdefault(
            member, NeighbourPieces()
        )
        before, theirs.note = theirs.note, note
        if note.has != before.has:
            theirs.has = self.covered(note.has)
        if note.wants != before.wants:
            theirs.wants = self.covered(note.wants)
        if note.claims != before.claims:
            theirs.claims, since = self.covered(note.claims), theirs.claimed_at
            theirs.claimed_at = {it: since.get(it, now) for it in indexes(theirs.claims)}
