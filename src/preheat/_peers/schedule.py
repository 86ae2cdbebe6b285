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

from preheat._peers.neighbours import GUEST, Inflow, Neighbour, Neighbourhood
from preheat._peers.notes import FileNote, Note
from preheat._peers.pieces import WantedPieces, indexes
from preheat._peers.view import Assignment, NextSteps, SwarmView
from preheat._spans import Span, Spans

# Seconds between notes to a neighbour that is fetching the same pieces: longer where many all
# talk to each other, since each note costs about a millisecond of CPU at both ends.
_SHORTEST_PAUSE, _PAUSE_A_NEIGHBOUR, _LONGEST_PAUSE = 0.15, 0.05, 0.35
_HOLDER_PAUSE, _IDLE_PAUSE = 1.0, 5.0  # to one that only has some of them, and to any other
# A piece is late once it has taken these seconds, and so many times as long as another's would.
_LATE, _LATE_FACTOR = 2.0, 4
_PATIENCE = 15.0  # with no piece arriving, before a member stops waiting for its seniors
_GUEST_PATIENCE = 3.0  # its next resort is a server, so nothing is read twice
_UNDER_WAY = 1 / 16  # of what is wanted, from the origin to all members: no one else has it yet
_RAREST_AMONG = 12  # of the next pieces, so that they still come nearly in order
_MOST_REQUESTS = 4  # to one neighbour
_LARGEST_REQUEST = 32 << 20
_STARVED = 4e6  # bytes a second. A member that gets less tries the origin beside those who have all


class Schedule:
    """Its caller keeps `missing` of each `WantedPieces` up to date, and does what `step` says."""

    def __init__(self, neighbourhood: Neighbourhood) -> None:
        self.neighbourhood = neighbourhood
        self.all_wanted: list[WantedPieces] = []
        self.assignments: list[Assignment] = []
        self._origin = Inflow()
        self._progress = 0.0  # when a piece last came from a neighbour, or a fetch began
        self._since, self._got, self._is_starved = 0.0, 0, False  # since it began to want
        self._serial = itertools.count(1)

    def add(self, wanted: WantedPieces, now: float) -> None:
        if not self.all_wanted:
            self.neighbourhood.join(now)
            self._since, self._got, self._is_starved = now, 0, False
        wanted.began = self._progress = now
        self.all_wanted.append(wanted)
        for it in self.neighbourhood.neighbours.values():
            wanted.hear(it.id, it.note.files.get(wanted.key), now)

    def remove(self, wanted: WantedPieces) -> None:
        self.all_wanted.remove(wanted)
        for assignment in [it for it in self.assignments if it.wanted is wanted]:
            self._end(assignment)

    def is_introduced(self, wanted: WantedPieces, now: float) -> bool:
        """Whether every neighbour that answers has heard of it, and has said where it stands."""
        since = max(wanted.began, self.neighbourhood.joined)
        neighbours = self.neighbourhood.neighbours.values()
        return all(it.told >= since or it.is_silent(now) for it in neighbours)

    # Notes.

    def note(self, held: Mapping[str, FileNote], asker: Note | Neighbour) -> Note:
        """For a neighbour, or in reply to a note. `held` says what is here of each file."""
        neighbourhood, files = self.neighbourhood, dict(held)
        for key in {wanted.key for wanted in self.all_wanted}:
            wants = [s for it in self.all_wanted if it.key == key and it.is_kept for s in it.ranges]
            claims = [
                it.span
                for it in self.assignments
                if it.source is None and it.wanted.key == key and it.wanted.is_kept
            ]
            here = files.get(key) or FileNote()
            files[key] = FileNote(here.has, tuple(Spans(wants)), tuple(Spans(claims)), here.proved)
        seeks = isinstance(asker, Neighbour) and neighbourhood.seeks_from(asker)
        others = neighbourhood.referrals(asker) if isinstance(asker, Note) and asker.seeks else []
        own = "" if neighbourhood.is_guest else neighbourhood.own
        return Note(own, next(self._serial), neighbourhood.tier, files, seeks, others)

    def hear(self, note: Note, now: float) -> None:
        """Take in a note that a member has sent unasked."""
        if neighbour := self.neighbourhood.meet(note.id):
            self._hear(neighbour, note, now)

    def answered(self, neighbour: Neighbour, note: Note | None, now: float) -> None:
        """Take in a neighbour's reply to a note, which is None if it gave none."""
        assert neighbour.asking is not None
        sent = neighbour.told = neighbour.asking
        neighbour.asking = None
        if note is not None and note.others:
            self.neighbourhood.take_referrals(neighbour, note.others)
        if note is None or neighbour.heard <= sent:  # it may have restarted
            neighbour.note = Note(tier=GUEST)
        self._hear(neighbour, note or neighbour.note, now)

    def _hear(self, neighbour: Neighbour, note: Note, now: float) -> None:
        if note.serial >= neighbour.note.serial:
            neighbour.note, neighbour.heard = note, now
            for wanted in self.all_wanted:
                wanted.hear(neighbour.id, note.files.get(wanted.key), now)

    # Pieces.

    def failed(self, assignment: Assignment) -> list[Assignment] | None:
        """Returns what to stop, or None if no one else can be expected to bring these pieces."""
        wanted, neighbourhood = assignment.wanted, self.neighbourhood
        if assignment not in self.assignments:
            return []
        self._end(assignment)
        if assignment.source is not None:
            wanted.by_neighbour[assignment.source.id].passed = -1
            return []
        candidates = [
            theirs
            for it in neighbourhood.neighbours.values()
            if (theirs := wanted.by_neighbour.get(it.id))
            and theirs.passed != -1
            and (theirs.has | (theirs.wants if neighbourhood.tier != GUEST else 0))
            & assignment.pieces
        ]
        if not candidates and not neighbourhood.widen():
            return None
        for theirs in candidates:
            theirs.passed = 0
        neighbourhood.tier, self._origin.pace = GUEST, math.inf
        stopped = [it for it in self.assignments if it.source is None]
        for it in stopped:
            self._end(it)
        return stopped

    def step(self, now: float) -> NextSteps:
        steps, neighbourhood = NextSteps(), self.neighbourhood
        live = [it for it in neighbourhood.neighbours.values() if not it.is_silent(now)]
        views = {wanted: SwarmView(wanted, live) for wanted in self.all_wanted}
        self._discount_slow(views.values(), live, now)
        for assignment in list(self.assignments):
            self._review(assignment, views[assignment.wanted], steps, now)
        busy = [it for it in views.values() if it.wanted.missing]
        for view in busy:
            self._pass_over_late_claims(view, now)
        self._ask_neighbours(busy, steps, now)
        self._claim([it for it in busy if self.is_introduced(it.wanted, now)], now)
        awaited = {
            it
            for claim in list(self.assignments)
            if not claim.is_begun
            for it in self._confirm(claim, views[claim.wanted], steps, now)
        }
        for it in neighbourhood.neighbours.values() if self.all_wanted else ():
            if it.asking is None and (it in awaited or self._is_note_due(it, now)):
                it.asking = now
                steps.tell.append(it)
        return steps

    def _discount_slow(self, views: Iterable[SwarmView], live: list[Neighbour], now: float) -> None:
        """Once starved, do not count on slow holders: one would set the pace for all."""
        seconds, pace = now - self._since, self._origin.pace
        self._is_starved |= seconds > 1.5 * _LATE and self._got < _STARVED * seconds
        if self._is_starved and self.neighbourhood.tier == 0:
            slow = [it for it in live if pace == math.inf or 2 * pace < it.flow.pace]
            for view in views:
                view.discount(slow, _RAREST_AMONG)

    def _is_note_due(self, neighbour: Neighbour, now: float) -> bool:
        if neighbour.told < max(self.neighbourhood.joined, self.all_wanted[-1].began):
            return True
        pause = _HOLDER_PAUSE if self.neighbourhood.is_guest else _IDLE_PAUSE
        for wanted in self.all_wanted:
            if theirs := wanted.by_neighbour.get(neighbour.id):
                if theirs.wants & ~theirs.has & wanted.missing & ~wanted.assigned:
                    count = 0 if self.neighbourhood.tier else len(self.neighbourhood.neighbours)
                    pause = min(max(_SHORTEST_PAUSE, _PAUSE_A_NEIGHBOUR * count), _LONGEST_PAUSE)
                    break
                if theirs.has & wanted.missing:
                    pause = _HOLDER_PAUSE
        return now - max(neighbour.heard, neighbour.told) >= pause

    def _flow(self, assignment: Assignment) -> Inflow:
        return assignment.source.flow if assignment.source else self._origin

    def _assign(
        self, wanted: WantedPieces, run: tuple[int, Span], source: Neighbour | None, now: float
    ) -> Assignment:
        self.assignments.append(assignment := Assignment(wanted, *run, source, now))
        wanted.assigned |= assignment.pieces
        flow = self._flow(assignment)
        flow.requests, flow.bytes = flow.requests + 1, flow.bytes + assignment.size
        return assignment

    def _end(self, assignment: Assignment) -> None:
        self.assignments.remove(assignment)
        assignment.wanted.assigned &= ~assignment.pieces
        flow = self._flow(assignment)
        flow.requests, flow.bytes = flow.requests - 1, flow.bytes - assignment.size

    def _review(self, it: Assignment, view: SwarmView, steps: NextSteps, now: float) -> None:
        """End it if it is done, or if it is late and another source would be quicker."""
        source, seconds, left = it.source, now - it.since, it.pieces & it.wanted.missing
        if not left:
            self._end(it)
            self._got += it.size
            if it.is_begun:
                self._flow(it).measure(it.size, seconds, now)
            if source is not None:
                self._progress = now
        elif it.is_begun and seconds > _LATE:
            paces = [other.flow.pace for other in view.holders(left) if other is not source]
            if source is None:
                is_late = bool(paces)
                if is_late and left & ~view.held:  # only a slow member has it
                    is_late = seconds > it.size * min(paces)
                    if is_late:
                        self._origin.measure(it.size, 2 * seconds, now)
            else:
                # One that is only as busy as the rest is not late.
                if self.neighbourhood.tier == 0 and seconds > self._patience(view):
                    paces.append(max(self._origin.pace, self._usual_pace(source)))
                if is_late := seconds > _LATE_FACTOR * it.size * min(paces, default=math.inf):
                    it.wanted.by_neighbour[source.id].passed |= it.pieces
                    source.flow.measure(it.size, 2 * seconds, now)
                is_late |= source.is_silent(now) or source.id not in self.neighbourhood.neighbours
            if is_late:
                self._end(it)
                steps.stop.append(it)

    @staticmethod
    def _patience(view: SwarmView) -> float:
        """Seconds before a piece is read from the origin again. TCP can starve a connection for
        seconds, and that holds no one up while the origin has other pieces to give."""
        wanted = view.wanted
        has_more = wanted.missing & ~(wanted.assigned | view.held | view.claimed)
        return _PATIENCE if has_more else 1.5 * _LATE

    def _usual_pace(self, besides: Neighbour) -> float:
        paces = (it.flow.pace for it in self.neighbourhood.neighbours.values() if it is not besides)
        known = sorted(pace for pace in paces if pace < math.inf)
        return known[len(known) // 2] if known else 0.0

    def _pass_over_late_claims(self, view: SwarmView, now: float) -> None:
        """Ignore claims that are slow beside this member's own reads of the origin."""
        wanted, pace = view.wanted, self._origin.pace
        for _, theirs in view.by_neighbour:
            for index in indexes(theirs.claims & wanted.missing & ~theirs.passed):
                start, end = wanted.spans[index]
                limit = _PATIENCE if pace == math.inf else _LATE_FACTOR * pace * (end - start)
                seconds = now - theirs.claimed_at[index]
                if seconds > max(limit, self._patience(view)):
                    own = (now - it.since for it in self.assignments if it.source is None)
                    if seconds > 2 * max(own, default=0.0):
                        theirs.passed |= 1 << index

    def _ask_neighbours(self, views: list[SwarmView], steps: NextSteps, now: float) -> None:
        offers: dict[Neighbour, list[tuple[SwarmView, int]]] = {}
        for view in views:
            for it, theirs in view.by_neighbour:
                if pieces := theirs.has & ~theirs.passed & view.wanted.missing:
                    offers.setdefault(it, []).append((view, pieces))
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
        self, source: Neighbour, offers: list[tuple[SwarmView, int]], now: float
    ) -> Assignment | None:
        """The rarest of the next pieces that it has, but none that a much quicker one has too."""
        choices, pace = list[tuple[int, int, int, int, SwarmView, int]](), source.flow.pace
        for view, pieces in offers:
            wanted = view.wanted
            pieces &= ~wanted.assigned
            for it, theirs in view.by_neighbour if pace < math.inf else ():
                if it.flow.pace * _LATE_FACTOR < pace and pace * (1 << 20) > _LATE / _LATE_FACTOR:
                    pieces &= ~theirs.has | theirs.passed
            for place, index in itertools.islice(wanted.in_order(pieces), 1):
                choices.append((wanted.priority, place, len(choices), index, view, pieces))
        if not choices:
            return None
        *_, index, view, pieces = min(choices)
        wanted, own = view.wanted, self.neighbourhood.own
        rare = view.unspread(pieces) if self.neighbourhood.tier == 0 and wanted.is_kept else 0
        if rare and (sharers := 1 + len(list(view.rivals(rare)))) > 1:
            # The source is like an origin to those who share these: each takes different ones.
            *_, index = self._best_claim(view, rare, 2 * sharers)
            return self._assign(wanted, wanted.run(index, rare, 0, from_member=True), source, now)
        if any(s.wants & ~s.has & pieces for _, s in view.by_neighbour):
            near = [it for _, it in itertools.islice(wanted.in_order(pieces), _RAREST_AMONG)]
            costs = [
                min(len(view.holders(1 << it)), 3) + 2 * wanted.jitter(own, it) + place / 2
                for place, it in enumerate(near)
            ]
            index = near[costs.index(min(costs))]
        most = min(source.flow.window(now) / _MOST_REQUESTS, _LARGEST_REQUEST)
        return self._assign(wanted, wanted.run(index, pieces, most, from_member=True), source, now)

    def _due_from_origin(self, view: SwarmView, now: float) -> int:
        """The pieces that it is for this member to get from the origin."""
        wanted, neighbourhood = view.wanted, self.neighbourhood
        pieces = wanted.missing & ~(wanted.assigned | view.held | view.claimed)
        if neighbourhood.tier == 0 and wanted.is_kept:
            return pieces
        is_quick = neighbourhood.is_guest or not wanted.is_kept
        if now - self._progress < (_GUEST_PATIENCE if is_quick else _PATIENCE):
            for it, theirs in view.by_neighbour:
                if it.note.tier != GUEST and (is_quick or neighbourhood.is_senior(it)):
                    pieces &= ~theirs.wants | theirs.passed
        if pieces and wanted.is_kept and neighbourhood.tier not in (0, GUEST):
            neighbourhood.climb(now)
            return 0
        return pieces

    def _claim(self, views: list[SwarmView], now: float) -> None:
        joined, count = self.neighbourhood.joined, len(self.neighbourhood.neighbours)
        open_pieces = {}
        for view in views:
            if pieces := self._due_from_origin(view, now):
                open_pieces[view] = pieces
            if (joined, count) != (self.neighbourhood.joined, len(self.neighbourhood.neighbours)):
                return  # it has climbed, and has to be introduced again
        if not open_pieces:
            return
        sharers = 1 + len({it for view, left in open_pieces.items() for it, _ in view.rivals(left)})
        flow, total = self._origin, sum(wanted.size for wanted in self.all_wanted)
        window = max(flow.window(now), total * _UNDER_WAY / sharers)
        most = max(wanted.connections for wanted in self.all_wanted)
        while open_pieces and flow.bytes < window and flow.requests < most * 3 // 2:
            choices = [(*self._best_claim(it, open_pieces[it], sharers), it) for it in open_pieces]
            *_, index, view = min(choices, key=lambda choice: choice[:2])
            size = 0 if sharers > 1 else min(flow.window(now) / most, _LARGEST_REQUEST)
            run = view.wanted.run(index, open_pieces[view], size, from_member=False)
            self._assign(view.wanted, run, None, now)
            if left := open_pieces.pop(view) & ~run[0]:
                open_pieces[view] = left

    def _best_claim(self, view: SwarmView, pieces: int, sharers: int) -> tuple[int, float, int]:
        """The priority, cost and index of the best to claim: an early one, with few ahead."""
        best, wanted = (math.inf, 0), view.wanted
        for place, index in wanted.in_order(pieces):
            if place >= best[0]:
                break
            ahead = len(view.ahead(self.neighbourhood.own, index))
            best = min(best, (place + 2 * sharers * ahead, index))
        return wanted.priority, *best

    def _confirm(
        self, claim: Assignment, view: SwarmView, steps: NextSteps, now: float
    ) -> list[Neighbour]:
        """Begin a claim or withdraw it; or else return who has yet to hear of it."""
        takes_share = self.neighbourhood.tier == 0 and claim.wanted.is_kept
        first = next(indexes(claim.pieces))
        ahead = view.ahead(self.neighbourhood.own, first) if takes_share else []
        if view.held & claim.pieces or any(s.claims & claim.pieces for _, s in ahead):
            self._end(claim)
            return []
        if not (awaited := [it for it, _ in ahead if it.told < claim.since]):
            claim.is_begun, claim.since = True, now
            steps.begin.append(claim)
        return awaited
