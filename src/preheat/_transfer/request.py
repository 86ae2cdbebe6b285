"""A run of neighbouring blocks, and one attempt to fetch it."""

import contextlib
import time
from bisect import bisect_right
from typing import TYPE_CHECKING

from preheat._errors import AccessError, IntegrityError, NotFoundError, OriginError, TransientError
from preheat._manifest import BLOCK_SIZE
from preheat._origins import Reader, Reply
from preheat._spans import Span, Spans
from preheat._transfer import retry
from preheat._transfer.lane import Lane
from preheat._transfer.part import Part
from preheat._transfer.receive import MismatchError, Receiver

if TYPE_CHECKING:
    from preheat._transfer.transfer import Transfer

_POLL = 0.015  # how often to look at a range that someone else is fetching
_GIVE_WAY = 0.1  # how often a background request looks whether the foreground is done
_MODE_CHANGES = 4  # an origin that keeps changing its mind about `Range` is read as it comes
READER_ERRORS = (OriginError, AccessError, NotFoundError)


class Request:
    """Runs once. What it leaves undone goes back to the lane as a new one."""

    def __init__(
        self, transfer: "Transfer", part: Part, start: int, end: int, position: int
    ) -> None:
        self.transfer, self.part, self.start, self.end = transfer, part, start, end
        self.priority: int = transfer.work.priority
        self.position = position
        self.backoff = retry.Backoff()
        self.resume: tuple[Reader, int] | None = None
        """The first block is written up to this offset, with bytes from this reader."""
        self.lane: Lane | None = None
        self.reply: Reply | None = None
        self._claims: list[Span] = []
        self._sweeps = False

    def cut(self, size: int) -> "Request | None":
        if self.transfer.stopped or self.part.sequential:
            return None
        return self._split(self._edge_after(size))

    def _edge_after(self, size: int) -> int:
        edges = self.part.layout.edges
        last = bisect_right(edges, self.start + size) - 1
        return edges[max(last, bisect_right(edges, self.start))]

    def _split(self, offset: int) -> "Request | None":
        if offset >= self.end:
            return None
        rest = Request(
            self.transfer, self.part, offset, self.end, self.position + offset - self.start
        )
        self.end = offset
        return rest

    def _put_back(self, offset: int) -> None:
        if rest := self._split(offset):
            self.transfer.submit(rest)

    def run(self, lane: Lane, buffer: memoryview) -> None:
        self.lane = lane
        try:
            with self.transfer.running(self):
                delay = self._attempt(lane, buffer)
            if delay is not None:
                again = Request(self.transfer, self.part, self.start, self.end, self.position)
                again.backoff, again.resume = self.backoff, self.resume
                self.transfer.submit(again, delay)
            else:
                self.transfer.advanced()
        except BaseException as error:
            self.transfer.fail(error)

    def _attempt(self, lane: Lane, buffer: memoryview) -> float | None:
        """Returns the seconds after which to go on, or None if all the blocks are present."""
        reader = self.part.readers[0]
        if reader.host != lane.host:
            return 0.0
        if self.transfer.gives_way():
            return _GIVE_WAY
        with self.transfer.guard:
            spans = self._claim()
        if not spans:
            return None if spans is None else _POLL
        try:
            self._fetch(reader, spans, lane, buffer)
        except MismatchError as mismatch:
            self._recheck(spans)
            self._mismatched(reader, mismatch)
            return 0.0
        except READER_ERRORS as error:
            self._recheck(spans)
            if self.transfer.fall_back(self.part, reader, error):
                return 0.0
            if not isinstance(error, TransientError):
                raise
            delay = self.backoff.delay(error, patient=self.transfer.has_received)
            lane.failed(delay, host_asked=error.retry_after is not None)
            return delay
        return None if self.part.mirror.ledger.present.covers(self.start, self.end) else 0.0

    def _narrow(self) -> bool:
        """Shrink to the first run of blocks that is still missing. False if there is none."""
        self.part.mirror.refresh()
        self.part.raise_if_condemned()
        gaps = self.part.mirror.ledger.present.gaps(self.start, self.end)
        if not gaps:
            return False
        start, end = self.part.layout.widen(*gaps[0])
        if start > self.start:
            self.position += start - self.start
            self.start = start
        self._put_back(end)
        return True

    def _claim(self) -> list[Span] | None:
        """The spans to fetch now: none while someone else is at it, None if nothing is missing."""
        part = self.part
        if not self._narrow():
            return None
        if part.sequential:
            self._sweeps = part.sweeping.acquire(blocking=False)
            if not self._sweeps:
                return []
            spans = list(Spans(part.layout.widen(*gap) for gap in part.missing))
            return spans if spans and self._hold(spans[0][0], spans[-1][1]) else []
        if not self._hold(self.start, self.end):
            self._put_back(self._edge_after(BLOCK_SIZE))
            if not self._hold(self.start, self.end):
                self.resume = None
                return []
        # Whoever had the claim before marked its blocks before it let go.
        return [(self.start, self.end)] if self._narrow() else None

    def _hold(self, start: int, end: int) -> bool:
        if self.part.mirror.claim(start, end):
            self._claims.append((start, end))
            return True
        return self.part.mirror.is_abandoned(retry.SILENCE)

    def release(self) -> None:
        """Give up claims. Any thread may call this, any number of times."""
        with contextlib.suppress(IndexError):
            self.part.mirror.release(*self._claims.pop())

    def close(self) -> None:
        self.release()
        if self._sweeps:
            self.part.sweeping.release()

    def _fetch(self, reader: Reader, spans: list[Span], lane: Lane, buffer: memoryview) -> None:
        part, transfer = self.part, self.transfer
        start, end = spans[0][0], spans[-1][1]
        first = start
        if self.resume and self.resume[0] is reader:
            offset = self.resume[1]
            if start < offset < end and part.layout.edges[part.layout.block_at(offset)] == start:
                first = offset
        began = time.monotonic()
        reply = transfer.read(reader, part.file, first, end)
        latency = time.monotonic() - began

        def on_read(count: int, now: float) -> None:
            lane.received(count, now)
            transfer.received(count, reader)

        self.reply = reply
        receiver = Receiver(
            part,
            reply,
            buffer,
            guard=transfer.guard,
            on_read=on_read,
            on_mark=transfer.advanced,
            connections=lane.connections,
        )
        try:
            transfer.raise_if_stopped()
            if self._changes_mode(reply, first, end):
                return
            for low, high in spans:
                receiver.take(low, max(low, first), high)
            receiver.finish()
        finally:
            self.reply = None
            reply.close()
            if receiver.written:
                self.resume = (reader, receiver.written)
            if receiver.written > first:
                self.backoff = retry.Backoff()
        lane.request_done(end - first, latency, time.monotonic() - began)

    def _changes_mode(self, reply: Reply, start: int, end: int) -> bool:
        """Whether the reply shows that the file is better read the other way."""
        part = self.part
        if (start, end) == (0, part.file.size):
            return False
        whole = (reply.start, reply.end) == (0, part.file.size)
        if whole == self._sweeps or (whole and not part.missing - Spans([(self.start, end)])):
            return False
        if part.sequential != whole:
            if part.mode_changes >= _MODE_CHANGES and not whole:
                return False
            part.mode_changes += 1
            part.sequential = whole
        return True

    def _recheck(self, spans: list[Span]) -> None:
        """Where locks do not work, another writer may have marked a block that this attempt has
        half overwritten. Usually there is none to look at."""
        mirror, layout = self.part.mirror, self.part.layout
        at = self.resume[1] if self.resume else spans[0][0]
        if at < layout.file.size:
            with self.transfer.guard:
                mirror.refresh()
                if mirror.ledger.present.covers(at, at + 1) and mirror.damaged(
                    mirror.ledger.blocks(at, at + 1)
                ):
                    mirror.ledger.condemned = True
                self.part.raise_if_condemned()

    def _mismatched(self, reader: Reader, mismatch: MismatchError) -> None:
        part, got = self.part, mismatch.got
        self.resume = None
        error = IntegrityError(f"It sent wrong bytes for {part.file.path}.")
        if not self.transfer.fall_back(part, reader, error):
            part.mismatches[got.offset] += 1
            if part.mismatches[got.offset] >= retry.MISMATCHES:
                part.overrule(got, self.transfer.work)
