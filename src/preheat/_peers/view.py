"""What a schedule sees at one moment, and what it decides."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from preheat._peers.neighbours import Neighbour
from preheat._peers.pieces import NeighbourPieces, WantedPieces, score
from preheat._spans import Span


@dataclass(eq=False)
class Assignment:
    """Neighbouring pieces, and where they are to come from."""

    wanted: WantedPieces
    pieces: int
    span: Span
    source: Neighbour | None
    """None for the origin."""
    since: float
    is_begun: bool = False

    @property
    def size(self) -> int:
        return self.span[1] - self.span[0]


@dataclass
class NextSteps:
    """What to do now."""

    stop: list[Assignment] = field(default_factory=list)
    begin: list[Assignment] = field(default_factory=list)
    tell: list[Neighbour] = field(default_factory=list)
    """Send each a note, and pass its reply to `answered`."""


class SwarmView:
    """Who has and who claims one file's wanted pieces now, among the neighbours that answer."""

    def __init__(self, wanted: WantedPieces, neighbours: Iterable[Neighbour]) -> None:
        self.wanted = wanted
        self.by_neighbour: list[tuple[Neighbour, NeighbourPieces]] = []
        self.held = self.claimed = 0
        for it in neighbours:
            if (theirs := wanted.by_neighbour.get(it.id)) and (theirs.has or theirs.wants):
                self.by_neighbour.append((it, theirs))
                self.held |= theirs.has & ~theirs.passed
                self.claimed |= theirs.claims & ~theirs.passed

    def discount(self, slow: list[Neighbour], least: int) -> None:
        """What only these have is no longer `held`, if that is over `least` missing pieces."""
        held = 0
        for it, theirs in self.by_neighbour:
            if it not in slow or theirs.wants & ~theirs.has:
                held |= theirs.has & ~theirs.passed
        if (self.held & ~held & self.wanted.missing).bit_count() > least:
            self.held = held

    def unspread(self, pieces: int) -> int:
        """Of these pieces, those that no neighbour which is still fetching has yet."""
        for _, theirs in self.by_neighbour:
            if theirs.wants & ~theirs.has:
                pieces &= ~theirs.has | theirs.passed
        return pieces

    def holders(self, pieces: int) -> list[Neighbour]:
        return [it for it, s in self.by_neighbour if s.has & ~s.passed & pieces == pieces]

    def rivals(self, pieces: int) -> Iterator[tuple[Neighbour, NeighbourPieces]]:
        """Those who may read some of these from the origin."""
        return (
            (it, s)
            for it, s in self.by_neighbour
            if s.wants & ~s.passed & pieces and not it.note.tier
        )

    def ahead(self, own: str, index: int) -> list[tuple[Neighbour, NeighbourPieces]]:
        """The rivals that stand before this member in line for a piece."""
        mine = score(own, topic := self.wanted.topic(index))
        return [pair for pair in self.rivals(1 << index) if score(pair[0].id, topic) > mine]
