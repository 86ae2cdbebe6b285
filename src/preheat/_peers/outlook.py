"""What a schedule sees at one moment, and what it decides."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from preheat._peers.neighbours import Neighbour
from preheat._peers.pieces import Standing, Wish, score
from preheat._spans import Span


@dataclass(eq=False)
class Assignment:
    """Neighbouring pieces, and where they are to come from."""

    wish: Wish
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
class Steps:
    """What to do now."""

    stop: list[Assignment] = field(default_factory=list)
    begin: list[Assignment] = field(default_factory=list)
    tell: list[Neighbour] = field(default_factory=list)
    """Send each a note, and pass its reply to `answered`."""


class Outlook:
    """One wish at one moment, among the neighbours that answer."""

    def __init__(self, wish: Wish, neighbours: Iterable[Neighbour]) -> None:
        self.wish = wish
        self.standings: list[tuple[Neighbour, Standing]] = []
        self.held = self.claimed = 0
        for it in neighbours:
            if (standing := wish.standings.get(it.id)) and (standing.has or standing.wants):
                self.standings.append((it, standing))
                self.held |= standing.has & ~standing.passed
                self.claimed |= standing.claims & ~standing.passed

    def discount(self, slow: list[Neighbour], least: int) -> None:
        """What only these have is no longer `held`, if that is over `least` missing pieces."""
        held = 0
        for it, standing in self.standings:
            if it not in slow or standing.wants & ~standing.has:
                held |= standing.has & ~standing.passed
        if (self.held & ~held & self.wish.missing).bit_count() > least:
            self.held = held

    def unspread(self, pieces: int) -> int:
        """Those of these that only members who are not fetching have."""
        for _, standing in self.standings:
            if standing.wants & ~standing.has:
                pieces &= ~standing.has | standing.passed
        return pieces

    def holders(self, pieces: int) -> list[Neighbour]:
        return [it for it, s in self.standings if s.has & ~s.passed & pieces == pieces]

    def rivals(self, pieces: int) -> Iterator[tuple[Neighbour, Standing]]:
        """Those who may read some of these from the origin."""
        return (
            (it, s) for it, s in self.standings if s.wants & ~s.passed & pieces and not it.note.tier
        )

    def ahead(self, own: str, index: int) -> list[tuple[Neighbour, Standing]]:
        mine = score(own, topic := self.wish.topic(index))
        return [pair for pair in self.rivals(1 << index) if score(pair[0].id, topic) > mine]
