"""One member's part in sharing out a snapshot.

A piece that a neighbour has is asked of a neighbour. One that none has or claims may be claimed,
and read from the origin. Those who want a piece stand in line for it by rendezvous hashing, and
each prefers the pieces for which it is first. It may claim any other, but reads that only once all
who are ahead of it have heard of the claim and not made their own. So no piece is read twice, and
the share of a slow member goes to the others.
"""

import itertools
import math
from collections.abc import Iterable, Mapping

from preheat._peers.neighbours import GUEST, Flow, Neighbour, Neighbourhood
from preheat._peers.notes import FileNote, Note
from preheat._peers.outlook import Assignment, Outlook, Steps
from preheat._peers.pieces import Wish, indexes
from preheat._spans import Span, Spans

# Seconds between notes to a neighbour that is fetching the same pieces: longer where many all
# talk to each other, since each note costs about a millisecond of CPU at both ends.
_TICK, _TICK_EACH, _LONGEST_TICK = 0.15, 0.05, 0.35
_CHECK, _GLANCE = 1.0, 5.0  # to one that has some of them, and to any other
_LATE, _TIMES = (
    2.0,
    4,
)  # a piece is late after these seconds, and so many times as long as another's
_PATIENCE = 15.0  # with no piece arriving, before a member stops waiting for its seniors
_GUEST_PATIENCE = 3.0  # its next resort is a server, so nothing is read twice
_UNDER_WAY = 1 / 16  # of what is wanted, from the origin to all members: no one else has it yet
_CHOICE = 12  # the rarest piece is sought among so many, so that they still come nearly in order
_MOST_REQUESTS = 4  # to one neighbour
_LARGEST = 32 << 20
_STARVED = 4e6  # bytes a second. A member that gets less tries the origin beside those who have all


class Schedule:
    """Its caller keeps each wish's `missing` up to date, and does what `step` says."""

    def __init__(self, around: Neighbourhood) -> None:
        self.around = around
        self.wishes: list[Wish] = []
        self.assignments: list[Assignment] = []
        self._origin = Flow()
        self._progress = 0.0  # when a piece last came from a neighbour, or a wish began
        self._since, self._got, self._is_starved = 0.0, 0, False  # since it began to want
        self._serial = itertools.count(1)

    def add(self, wish: Wish, now: float) -> None:
        if not self.wishes:
            self.around.join(now)
            self._since, self._got, self._is_starved = now, 0, False
        wish.began = self._progress = now
        self.wishes.append(wish)
        for it in self.around.neighbours.values():
            wish.hear(it.id, it.note.files.get(wish.key), now)

    def remove(self, wish: Wish) -> None:
        self.wishes.remove(wish)
        for assignment in [it for it in self.assignments if it.wish is wish]:
            self._end(assignment)

    def is_introduced(self, wish: Wish, now: float) -> bool:
        """Whether every neighbour that answers has heard of it, and has said where it stands."""
        since, neighbours = max(wish.began, self.around.joined), self.around.neighbours.values()
        return all(it.told >= since or it.is_silent(now) for it in neighbours)

    # Notes.

    def note(self, held: Mapping[str, FileNote], asker: Note | Neighbour) -> Note:
        """For a neighbour, or in reply to a note. `held` says what is here of each file."""
        around, files = self.around, dict(held)
        for key in {wish.key for wish in self.wishes}:
            wants = [s for it in self.wishes if it.key == key and it.is_kept for s in it.wanted]
            claims = [
                it.span
                for it in self.assignments
                if it.source is None and it.wish.key == key and it.wish.is_kept
            ]
            here = files.get(key) or FileNote()
            files[key] = FileNote(here.has, tuple(Spans(wants)), tuple(Spans(claims)), here.proved)
        seeks = isinstance(asker, Neighbour) and around.seeks_from(asker)
        others = around.referrals(asker) if isinstance(asker, Note) and asker.seeks else []
        own = "" if around.is_guest else around.own
        return Note(own, next(self._serial), around.tier, files, seeks, others)

    def hear(self, note: Note, now: float) -> None:
        """A member has sent this."""
        if neighbour := self.around.meet(note.id):
            self._hear(neighbour, note, now)

    def answered(self, neighbour: Neighbour, note: Note | None, now: float) -> None:
        """With None if it failed to."""
        assert neighbour.asking is not None
        sent = neighbour.told = neighbour.asking
        neighbour.asking = None
        if note is not None and note.others:
            self.around.take_referrals(neighbour, note.others)
        if note is None or neighbour.heard <= sent:  # it may have restarted
            neighbour.note = Note(tier=GUEST)
        self._hear(neighbour, note or neighbour.note, now)

    def _hear(self, neighbour: Neighbour, note: Note, now: float) -> None:
        if note.serial >= neighbour.note.serial:
            neighbour.note, neighbour.heard = note, now
            for wish in self.wishes:
                wish.hear(neighbour.id, note.files.get(wish.key), now)

    # Pieces.

    def failed(self, assignment: Assignment) -> list[Assignment] | None:
        """Returns what to stop, or None if no one else can be expected to bring these pieces."""
        wish, around = assignment.wish, self.around
        if assignment not in self.assignments:
            return []
        self._end(assignment)
        if assignment.source is not None:
            wish.standings[assignment.source.id].passed = -1
            return []
        hopes = [
            standing
            for it in around.neighbours.values()
            if (standing := wish.standings.get(it.id))
            and standing.passed != -1
            and (standing.has | (standing.wants if around.tier != GUEST else 0)) & assignment.pieces
        ]
        if not hopes and not around.widen():
            return None
        for standing in hopes:
            standing.passed = 0
        around.tier, self._origin.pace = GUEST, math.inf
        stopped = [it for it in self.assignments if it.source is None]
        for it in stopped:
            self._end(it)
        return stopped

    def step(self, now: float) -> Steps:
        steps, around = Steps(), self.around
        live = [it for it in around.neighbours.values() if not it.is_silent(now)]
        outlooks = {wish: Outlook(wish, live) for wish in self.wishes}
        self._discount_slow(outlooks.values(), live, now)
        for assignment in list(self.assignments):
            self._review(assignment, outlooks[assignment.wish], steps, now)
        busy = [it for it in outlooks.values() if it.wish.missing]
        for outlook in busy:
            self._pass_over_late_claims(outlook, now)
        self._ask_neighbours(busy, steps, now)
        self._claim([it for it in busy if self.is_introduced(it.wish, now)], now)
        awaited = {
            it
            for claim in list(self.assignments)
            if not claim.is_begun
            for it in self._confirm(claim, outlooks[claim.wish], steps, now)
        }
        for it in around.neighbours.values() if self.wishes else ():
            if it.asking is None and (it in awaited or self._is_due(it, now)):
                it.asking = now
                steps.tell.append(it)
        return steps

    def _discount_slow(
        self, outlooks: Iterable[Outlook], live: list[Neighbour], now: float
    ) -> None:
        """Or one slow member that has a model already would set the pace for all."""
        seconds, pace = now - self._since, self._origin.pace
        self._is_starved |= seconds > 1.5 * _LATE and self._got < _STARVED * seconds
        if self._is_starved and self.around.tier == 0:
            slow = [it for it in live if pace == math.inf or 2 * pace < it.flow.pace]
            for outlook in outlooks:
                outlook.discount(slow, _CHOICE)

    def _is_due(self, neighbour: Neighbour, now: float) -> bool:
        if neighbour.told < max(self.around.joined, self.wishes[-1].began):
            return True
        pause = _CHECK if self.around.is_guest else _GLANCE
        for wish in self.wishes:
            if standing := wish.standings.get(neighbour.id):
                if standing.wants & ~standing.has & wish.missing & ~wish.assigned:
                    count = 0 if self.around.tier else len(self.around.neighbours)
                    pause = min(max(_TICK, _TICK_EACH * count), _LONGEST_TICK)
                    break
                if standing.has & wish.missing:
                    pause = _CHECK
        return now - max(neighbour.heard, neighbour.told) >= pause

    def _flow(self, assignment: Assignment) -> Flow:
        return assignment.source.flow if assignment.source else self._origin

    def _assign(
        self, wish: Wish, run: tuple[int, Span], source: Neighbour | None, now: float
    ) -> Assignment:
        self.assignments.append(assignment := Assignment(wish, *run, source, now))
        wish.assigned |= assignment.pieces
        flow = self._flow(assignment)
        flow.requests, flow.bytes = flow.requests + 1, flow.bytes + assignment.size
        return assignment

    def _end(self, assignment: Assignment) -> None:
        self.assignments.remove(assignment)
        assignment.wish.assigned &= ~assignment.pieces
        flow = self._flow(assignment)
        flow.requests, flow.bytes = flow.requests - 1, flow.bytes - assignment.size

    def _review(self, it: Assignment, outlook: Outlook, steps: Steps, now: float) -> None:
        """End it if it is done, or if it is late and another source would be quicker."""
        source, seconds, left = it.source, now - it.since, it.pieces & it.wish.missing
        if not left:
            self._end(it)
            self._got += it.size
            if it.is_begun:
                self._flow(it).measure(it.size, seconds, now)
            if source is not None:
                self._progress = now
        elif it.is_begun and seconds > _LATE:
            paces = [other.flow.pace for other in outlook.holders(left) if other is not source]
            if source is None:
                is_late = bool(paces)
                if is_late and left & ~outlook.held:  # only a slow member has it
                    is_late = seconds > it.size * min(paces)
                    if is_late:
                        self._origin.measure(it.size, 2 * seconds, now)
            else:
                # One that is only as busy as the rest is not late.
                if self.around.tier == 0 and seconds > self._patience(outlook):
                    paces.append(max(self._origin.pace, self._usual_pace(source)))
                if is_late := seconds > _TIMES * it.size * min(paces, default=math.inf):
                    it.wish.standings[source.id].passed |= it.pieces
                    source.flow.measure(it.size, 2 * seconds, now)
                is_late |= source.is_silent(now) or source.id not in self.around.neighbours
            if is_late:
                self._end(it)
                steps.stop.append(it)

    @staticmethod
    def _patience(outlook: Outlook) -> float:
        """Before a piece is read from the origin again. TCP can starve a connection for seconds,
        and that holds no one up while the origin has other pieces to give."""
        wish = outlook.wish
        has_more = wish.missing & ~(wish.assigned | outlook.held | outlook.claimed)
        return _PATIENCE if has_more else 1.5 * _LATE

    def _usual_pace(self, besides: Neighbour) -> float:
        paces = (it.flow.pace for it in self.around.neighbours.values() if it is not besides)
        known = sorted(pace for pace in paces if pace < math.inf)
        return known[len(known) // 2] if known else 0.0

    def _pass_over_late_claims(self, outlook: Outlook, now: float) -> None:
        """It is judged by this member's own reads, since the origin may be slow for everyone."""
        wish, pace = outlook.wish, self._origin.pace
        for _, standing in outlook.standings:
            for index in indexes(standing.claims & wish.missing & ~standing.passed):
                start, end = wish.spans[index]
                limit = _PATIENCE if pace == math.inf else _TIMES * pace * (end - start)
                if (seconds := now - standing.claimed_at[index]) > max(
                    limit, self._patience(outlook)
                ):
                    own = (now - it.since for it in self.assignments if it.source is None)
                    if seconds > 2 * max(own, default=0.0):
                        standing.passed |= 1 << index

    def _ask_neighbours(self, outlooks: list[Outlook], steps: Steps, now: float) -> None:
        offers: dict[Neighbour, list[tuple[Outlook, int]]] = {}
        for outlook in outlooks:
            for it, standing in outlook.standings:
                if pieces := standing.has & ~standing.passed & outlook.wish.missing:
                    offers.setdefault(it, []).append((outlook, pieces))
        least = 1 if len(offers) > 2 else 2  # requests, so that one's round trip is hidden
        for count in range(_MOST_REQUESTS):
            for it in sorted(offers, key=lambda it: it.flow.pace if it.flow.pace < math.inf else 0):
                flow = it.flow
                is_free = flow.requests == count and (
                    count < least or flow.bytes < flow.window(now)
                )
                if is_free and (assignment := self._pick(it, offers[it], now)):
                    assignment.is_begun = True
                    steps.begin.append(assignment)

    def _pick(
        self, source: Neighbour, offers: list[tuple[Outlook, int]], now: float
    ) -> Assignment | None:
        """The rarest of the next pieces that it has, but none that a much quicker one has too."""
        choices, pace = list[tuple[int, int, int, int, Outlook, int]](), source.flow.pace
        for outlook, pieces in offers:
            wish = outlook.wish
            pieces &= ~wish.assigned
            for it, standing in outlook.standings if pace < math.inf else ():
                if it.flow.pace * _TIMES < pace and pace * (1 << 20) > _LATE / _TIMES:
                    pieces &= ~standing.has | standing.passed
            for place, index in itertools.islice(wish.in_order(pieces), 1):
                choices.append((wish.priority, place, len(choices), index, outlook, pieces))
        if not choices:
            return None
        *_, index, outlook, pieces = min(choices)
        wish, own = outlook.wish, self.around.own
        rare = outlook.unspread(pieces) if self.around.tier == 0 and wish.is_kept else 0
        if rare and (sharers := 1 + len(list(outlook.rivals(rare)))) > 1:
            # It is as an origin to them, so each takes other pieces from it.
            run = wish.run(self._next(outlook, rare, 2 * sharers)[2], rare, 0, is_told=True)
            return self._assign(wish, run, source, now)
        if any(s.wants & ~s.has & pieces for _, s in outlook.standings):
            near = [it for _, it in itertools.islice(wish.in_order(pieces), _CHOICE)]
            costs = [
                min(len(outlook.holders(1 << it)), 3) + 2 * wish.whim(own, it) + place / 2
                for place, it in enumerate(near)
            ]
            index = near[costs.index(min(costs))]
        most = min(source.flow.window(now) / _MOST_REQUESTS, _LARGEST)
        return self._assign(wish, wish.run(index, pieces, most, is_told=True), source, now)

    def _unsourced(self, outlook: Outlook, now: float) -> int:
        """The pieces that it is for this member to get from the origin."""
        wish, around = outlook.wish, self.around
        pieces = wish.missing & ~(wish.assigned | outlook.held | outlook.claimed)
        if around.tier == 0 and wish.is_kept:
            return pieces
        is_quick = around.is_guest or not wish.is_kept
        if now - self._progress < (_GUEST_PATIENCE if is_quick else _PATIENCE):
            for it, standing in outlook.standings:
                if it.note.tier != GUEST and (is_quick or around.is_senior(it)):
                    pieces &= ~standing.wants | standing.passed
        if pieces and wish.is_kept and around.tier not in (0, GUEST):
            around.climb(now)
            return 0
        return pieces

    def _claim(self, outlooks: list[Outlook], now: float) -> None:
        joined, count = self.around.joined, len(self.around.neighbours)
        open_pieces = {}
        for outlook in outlooks:
            if pieces := self._unsourced(outlook, now):
                open_pieces[outlook] = pieces
            if (joined, count) != (self.around.joined, len(self.around.neighbours)):
                return  # it has climbed, and has to be introduced again
        if not open_pieces:
            return
        sharers = 1 + len({it for o, pieces in open_pieces.items() for it, _ in o.rivals(pieces)})
        flow, wanted = self._origin, sum(wish.size for wish in self.wishes)
        window = max(flow.window(now), wanted * _UNDER_WAY / sharers)
        most = max(wish.connections for wish in self.wishes)
        while open_pieces and flow.bytes < window and flow.requests < most * 3 // 2:
            choices = [(*self._next(o, p, sharers), o) for o, p in open_pieces.items()]
            *_, index, outlook = min(choices, key=lambda choice: choice[:2])
            size = 0 if sharers > 1 else min(flow.window(now) / most, _LARGEST)
            run = outlook.wish.run(index, open_pieces[outlook], size, is_told=False)
            self._assign(outlook.wish, run, None, now)
            if left := open_pieces.pop(outlook) & ~run[0]:
                open_pieces[outlook] = left

    def _next(self, outlook: Outlook, pieces: int, sharers: int) -> tuple[int, float, int]:
        """The priority, cost and index of the best to claim: an early one, with few ahead."""
        best, wish = (math.inf, 0), outlook.wish
        for place, index in wish.in_order(pieces):
            if place >= best[0]:
                break
            ahead = len(outlook.ahead(self.around.own, index))
            best = min(best, (place + 2 * sharers * ahead, index))
        return wish.priority, *best

    def _confirm(
        self, claim: Assignment, outlook: Outlook, steps: Steps, now: float
    ) -> list[Neighbour]:
        """Begin it, or withdraw it, or return who has yet to hear of it."""
        takes_share = self.around.tier == 0 and claim.wish.is_kept
        ahead = outlook.ahead(self.around.own, next(indexes(claim.pieces))) if takes_share else []
        if outlook.held & claim.pieces or any(s.claims & claim.pieces for _, s in ahead):
            self._end(claim)
            return []
        if not (awaited := [it for it, _ in ahead if it.told < claim.since]):
            claim.is_begun, claim.since = True, now
            steps.begin.append(claim)
        return awaited
