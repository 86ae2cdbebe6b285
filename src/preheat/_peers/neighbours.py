"""The few members that one member talks to about a snapshot, however many there are.

All members are put in one order by rendezvous hashing. The first `CLIQUE` all talk to each other.
The others hang from them in a tree, and have a few links across it. A member's *tier* begins as its
depth in that tree, and only tier 0 reads the origin. One that has no senior neighbour to expect a
piece from climbs a tier, where its next ancestor tells it who else has come by.
"""

import functools
import math
from collections.abc import Mapping, Sequence

from preheat._peers.notes import Note
from preheat._peers.pieces import score
from preheat._spans import Spans

CLIQUE = 16
GUEST = 99
"""The tier of one that takes no share of the origin."""
SILENCE = 2.0
"""A neighbour that leaves a note unanswered for this long is done without, until it answers."""
_CHILDREN = 4
_STRIDES = (0.07, 0.19, 0.41)  # links across the tree, as parts of the whole order
_REFERRALS = 32  # named in one reply
_REFERRALS_TRIED = 3  # of those, before climbing on
_MOST_NEIGHBOURS = 96  # past this, the one that was heard from longest ago is forgotten
_WINDOW_SECONDS = 0.25
_SMALLEST_TIMED = 256 << 10  # a smaller request times the round trip, and not the link


@functools.lru_cache(4)
def _order_of(members: frozenset[str], topic: str) -> Sequence[str]:
    return sorted(members, key=lambda member: score(member, topic), reverse=True)


class Inflow:
    """What is coming from one neighbour, or from the origin."""

    def __init__(self) -> None:
        self.requests = self.bytes = 0
        """Under way."""
        self.pace = math.inf
        """Seconds a byte of one request, lately."""
        self._lately = self._at = self._seconds = self._size = 0.0

    def window(self, now: float) -> float:
        """The bytes that came in about the last quarter of a second: as many may be under way."""
        return self._lately * math.exp((self._at - now) / _WINDOW_SECONDS) if self._lately else 0.0

    def measure(self, size: int, seconds: float, now: float) -> None:
        self._lately, self._at = self.window(now) + size, now
        if size >= _SMALLEST_TIMED:
            self._seconds, self._size = self._seconds * 0.7 + seconds, self._size * 0.7 + size
            self.pace = self._seconds / self._size


class Neighbour:
    """Another member, as last heard."""

    def __init__(self, member: str) -> None:
        self.id, self.note, self.flow = member, Note(tier=GUEST), Inflow()
        self.heard = -math.inf
        self.told = -math.inf
        """When the last note that it answered, or failed to, was sent."""
        self.asking: float | None = None
        """When the note that it has yet to answer was sent."""
        self.others: list[tuple[str, int]] = []

    def is_silent(self, now: float) -> bool:
        return self.asking is not None and now - max(self.asking, self.heard) > SILENCE


class Neighbourhood:
    """One member's neighbours and tier."""

    def __init__(self, own: str, topic: str, *, is_guest: bool = False) -> None:
        """A guest is a client: it has an id only so that guests choose different neighbours."""
        self.own, self._topic, self.is_guest = own, own if is_guest else topic, is_guest
        self.neighbours: dict[str, Neighbour] = {}
        self.tier = GUEST
        self.joined = -math.inf
        """When it came to this tier."""
        self._members: frozenset[str] = frozenset()
        self._order: Sequence[str] = ()
        self._ancestors: list[str] = []  # by their depth
        self._contacts: list[str] = []

    def list_members(self, members: frozenset[str]) -> None:
        """Say who is up now, this member included."""
        if members == self._members:
            return
        self._members = members
        self._order = order = _order_of(members, self._topic)
        self.neighbours = {k: it for k, it in self.neighbours.items() if k in members}
        self._ancestors, self._contacts = [], []
        if not self.is_guest:
            at = place = order.index(self.own)
            while at >= CLIQUE:
                self._ancestors.insert(0, order[at := (at - CLIQUE) // _CHILDREN])
            if (count := len(order)) > CLIQUE:
                self._contacts = [order[(place + math.ceil(it * count)) % count] for it in _STRIDES]
        if self.joined > -math.inf:
            self._meet_contacts()

    def join(self, now: float) -> None:
        """This member has begun to want something."""
        self.tier, self.joined = GUEST if self.is_guest else len(self._ancestors), now
        self._meet_contacts()

    def _meet_contacts(self) -> None:
        above = self._ancestors[: self.tier][-1:] if self.tier != GUEST else []
        for member in (*self._contacts, *(above or self._order[:CLIQUE])):
            self.meet(member)

    def meet(self, member: str) -> Neighbour | None:
        """Make a member a neighbour. None if it is not on this member's own list."""
        if member == self.own or member not in self._members:
            return None
        if member not in self.neighbours:
            if len(self.neighbours) >= _MOST_NEIGHBOURS:
                idle = (it for it in self.neighbours.values() if not it.flow.requests)
                if oldest := min(idle, key=lambda it: abs(it.heard), default=None):
                    del self.neighbours[oldest.id]
            self.neighbours[member] = Neighbour(member)
        return self.neighbours[member]

    def seeks_from(self, neighbour: Neighbour) -> bool:
        """Whether the next note to it should ask for referrals."""
        return len(self._order) > CLIQUE and neighbour.told < self.joined

    def referrals(self, asker: Note) -> list[tuple[str, int]]:
        """The neighbours that are of most use to this one, the senior first."""
        wanted = {key: Spans(file.wants) for key, file in asker.files.items()}
        found = []
        for it in self.neighbours.values():
            files = (pair for pair in it.note.files.items() if pair[0] in wanted)
            shared = sum((Spans([*f.has, *f.wants]) & wanted[key]).size for key, f in files)
            if shared and it.id != asker.id:
                found.append((it.note.tier, -shared, it.id))
        return [(member, tier) for tier, _, member in sorted(found)[:_REFERRALS]]

    def take_referrals(self, neighbour: Neighbour, others: list[tuple[str, int]]) -> None:
        neighbour.others = others
        if self.tier == 0:  # all who read the origin have to know of each other
            for member in (member for member, tier in others if tier == 0):
                self.meet(member)

    def is_senior(self, neighbour: Neighbour) -> bool:
        """Waits go only to seniors, so none is circular."""
        return (neighbour.note.tier, neighbour.id) < (self.tier, self.own)

    def climb(self, now: float) -> None:
        """No neighbour will have some piece: try those who were named, or else go up a tier."""
        named: Mapping[str, int] = {
            member: tier
            for it in self.neighbours.values()
            for member, tier in it.others
            if (tier, member) < (self.tier, self.own)
            and member in self._members
            and member not in self.neighbours
        }
        for it in self.neighbours.values():
            it.others = []
        for member in list(named)[:_REFERRALS_TRIED]:
            self.meet(member)
        if not named:
            self.tier, self.joined = max(min(self.tier, len(self._ancestors)) - 1, 0), now
            self._meet_contacts()

    def widen(self) -> bool:
        """The origin has failed, so a stranger that has the piece is the last hope. False if none
        is left to ask."""
        strangers = [it for it in self._order if it != self.own and it not in self.neighbours]
        room = min(CLIQUE, _MOST_NEIGHBOURS - len(self.neighbours))
        return bool([self.meet(member) for member in strangers[:room]])
