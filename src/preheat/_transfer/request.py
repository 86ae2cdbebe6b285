"""A run of neighbouring blocks, and one attempt to fetch it."""

import contextlib
import time
from bisect import bisect_right
from typing import Protocol

from preheat._errors import Error, IntegrityError, TransientError
from preheat._manifest import BLOCK_SIZE, Block
from preheat._origins import Reader, Reply
from preheat._spans import Span, Spans
from preheat._transfer import retry
from preheat._transfer.call import CallContext
from preheat._transfer.guard import Guard
from preheat._transfer.host_queue import HostQueue, connections_in_use
from preheat._transfer.readers import READER_ERRORS, Readers, StoreReader
from preheat._transfer.receiver import MismatchError, Receiver
from preheat._transfer.wanted_file import WantedFile

_POLL = 0.015  # how often to look at a range that someone else is fetching
_GIVE_WAY = 0.1  # how often a background request looks whether the foreground is done
_MODE_CHANGES = 4  # an origin that keeps changing its mind about `Range` is read as it comes


class RequestOwner(Protocol):
    """The transfer that a request is part of."""

    call: CallContext
    readers: Readers
    running: set["RangeRequest"]
    has_received: bool
    guard: Guard

    @property
    def stopped(self) -> bool: ...

    def submit(self, request: "RangeRequest", delay: float = 0.0) -> None: ...

    def gives_way(self) -> bool:
        """Whether to wait, since a foreground transfer is using the link."""

    def advanced(self) -> None:
        """Some blocks have become present, or a file has passed its hash."""

    def fail(self, error: BaseException) -> None: ...

    def pass_over(self, file: WantedFile, reader: Reader, error: Error) -> bool:
        """Ask this reader for no more of a file. False if it is the last."""


class RangeRequest:
    """Runs once, with the best reader that has its blocks. What it leaves undone is queued anew."""

    def __init__(
        self, owner: RequestOwner, file: WantedFile, start: int, end: int, position: int
    ) -> None:
        self.owner, self.file, self.start, self.end = owner, file, start, end
        self.priority: int = owner.call.priority
        self.position = position
        self._backoff = retry.Backoff()
        self._resume: tuple[Reader, int] | None = None
        """The first block is written up to this offset, with bytes from this reader."""
        self._queue: HostQueue | None = None
        self._reply: Reply | None = None
        self._claims: list[Span] = []
        self._is_sequential = False

    def choose(self) -> tuple[Reader, int]:
        """Who is to be asked, and up to where."""
        reader, end = self.file.choose(self.start, self.end)
        if reader is None:
            raise self.owner.readers.not_cached(self.file.file)
        return reader, end

    def cut(self, size: int) -> "RangeRequest | None":
        if self.owner.stopped or self.file.sequential_reader is not None:
            return None
        return self._split(self._edge_after(size))

    def _edge_after(self, size: int) -> int:
        edges = self.file.layout.edges
        last = bisect_right(edges, self.start + size) - 1
        return edges[max(last, bisect_right(edges, self.start))]

    def _split(self, offset: int) -> "RangeRequest | None":
        if offset >= self.end:
            return None
        position = self.position + offset - self.start
        rest, self.end = RangeRequest(self.owner, self.file, offset, self.end, position), offset
        return rest

    def _put_back(self, offset: int) -> None:
        """Queue what lies from `offset` on as a request of its own."""
        if rest := self._split(offset):
            self.owner.submit(rest)

    def run(self, queue: HostQueue, buffer: memoryview) -> None:
        owner, self._queue = self.owner, queue
        owner.running.add(self)
        try:
            try:
                delay = self._attempt(queue, buffer)
            finally:
                self._release()
                if self._is_sequential:
                    self.file.sequential_turn.release()
                owner.running.discard(self)
            if delay is None:
                return owner.advanced()
            again = RangeRequest(owner, self.file, self.start, self.end, self.position)
            again._backoff, again._resume = self._backoff, self._resume
            owner.submit(again, delay)
        except BaseException as error:
            owner.fail(error)

    def abort(self) -> None:
        """From another thread: end its read, and give up its claim and its place in the queue."""
        if (reply := self._reply) is not None:
            reply.abort()
        self._release()
        if self._queue is not None:
            self._queue.abandon(self)

    def _attempt(self, queue: HostQueue, buffer: memoryview) -> float | None:
        """Returns the seconds after which to go on, or None if all the blocks are present."""
        owner = self.owner
        if owner.gives_way():
            return _GIVE_WAY
        with owner.guard:
            if not self._narrow():
                return None
            reader, end = self.choose()
            if reader.host != queue.host:
                return 0.0
            self._put_back(end)
            spans = self._claim(reader)
        if not spans:
            return None if spans is None else _POLL
        try:
            self._fetch(reader, spans, queue, buffer)
        except MismatchError as mismatch:
            self._recheck(spans)
            self._mismatched(reader, mismatch.got)
            return 0.0
        except READER_ERRORS as error:
            self._recheck(spans)
            if owner.pass_over(self.file, reader, error):
                return 0.0
            if not isinstance(error, TransientError):
                raise
            delay = self._backoff.delay(error, patient=owner.has_received)
            queue.failed(delay, host_asked=error.retry_after is not None)
            return delay
        return None if self.file.mirror.ledger.present.covers(self.start, self.end) else 0.0

    def _narrow(self) -> bool:
        """Shrink to the first run of blocks that is still missing. False if there is none."""
        self.file.mirror.refresh()
        self.file.raise_if_condemned()
        gaps = self.file.mirror.ledger.present.gaps(self.start, self.end)
        if not gaps:
            return False
        start, end = self.file.layout.widen(*gaps[0])
        if start > self.start:
            self.position += start - self.start
            self.start = start
        self._put_back(end)
        return True

    def _claim(self, reader: Reader) -> list[Span] | None:
        """The spans to fetch now: none while someone else is at it, None if nothing is missing."""
        file = self.file
        if reader is file.sequential_reader:
            self._is_sequential = file.sequential_turn.acquire(blocking=False)
            if not self._is_sequential:
                return []
            spans = list(Spans(file.layout.widen(*gap) for gap in file.missing))
            return spans if spans and self._try_claim(spans[0][0], spans[-1][1]) else []
        if not self._try_claim(self.start, self.end):
            self._put_back(self._edge_after(BLOCK_SIZE))
            if not self._try_claim(self.start, self.end):
                self._resume = None
                return []
        # Whoever had the claim before marked its blocks before it let go.
        return [(self.start, self.end)] if self._narrow() else None

    def _try_claim(self, start: int, end: int) -> bool:
        if self.file.mirror.claim(start, end):
            self._claims.append((start, end))
            return True
        return self.file.mirror.is_abandoned(retry.SILENCE)

    def _release(self) -> None:
        """Any thread may call this, any number of times."""
        with contextlib.suppress(IndexError):
            self.file.mirror.release(*self._claims.pop())

    def _fetch(
        self, reader: Reader, spans: list[Span], queue: HostQueue, buffer: memoryview
    ) -> None:
        file, owner = self.file, self.owner
        first = start = spans[0][0]
        end = spans[-1][1]
        if self._resume and self._resume[0] is reader:
            offset = self._resume[1]
            if start < offset < end and file.layout.edges[file.layout.block_at(offset)] == start:
                first = offset
        began = time.monotonic()
        self._reply = reply = owner.readers.request(reader, file.file, first, end)
        latency = time.monotonic() - began

        def on_read(count: int, now: float) -> None:
            queue.received(count, now)
            owner.has_received = True
            if reader.host != "local":
                owner.call.count(count)

        receiver = Receiver(
            file,
            reply,
            buffer,
            guard=owner.guard,
            on_read=on_read,
            on_mark=owner.advanced,
            connections=connections_in_use(),
        )
        try:
            with owner.guard:  # `abort` may have come before there was a reply to end
                if self._changes_mode(reader, reply, first, end):
                    return
            for low, high in spans:
                receiver.take(low, max(low, first), high)
            receiver.finish()
        finally:
            self._reply = None
            reply.close()
            if receiver.written:
                self._resume = (reader, receiver.written)
            if receiver.written > first:
                self._backoff = retry.Backoff()
        queue.request_done(end - first, latency, time.monotonic() - began)

    def _changes_mode(self, reader: Reader, reply: Reply, start: int, end: int) -> bool:
        """Whether the reply shows that the reader has begun, or ceased, to ignore `Range`."""
        file, size = self.file, self.file.file.size
        if (start, end) == (0, size):
            return False
        whole = (reply.start, reply.end) == (0, size)
        if whole == self._is_sequential or (
            whole and not file.missing - Spans([(self.start, end)])
        ):
            return False
        if (file.sequential_reader is reader) != whole:
            if file.mode_changes >= _MODE_CHANGES and not whole:
                return False
            file.mode_changes += 1
            file.sequential_reader = reader if whole else None
        return True

    def _recheck(self, spans: list[Span]) -> None:
        """Where locks do not work, another writer may have marked a block that this attempt has
        half overwritten. Usually there is none to look at."""
        mirror = self.file.mirror
        at = self._resume[1] if self._resume else spans[0][0]
        if at < mirror.size:
            with self.owner.guard:
                mirror.refresh()
                if mirror.ledger.present.covers(at, at + 1) and mirror.damaged(
                    mirror.ledger.blocks(at, at + 1)
                ):
                    mirror.ledger.condemned = True
                self.file.raise_if_condemned()

    def _mismatched(self, reader: Reader, got: Block) -> None:
        file, self._resume = self.file, None
        error = IntegrityError(f"It sent wrong bytes for {file.file.path}.")
        if isinstance(reader, StoreReader):
            reader.lacks(got.offset)
        elif not self.owner.pass_over(file, reader, error):
            file.mismatches[got.offset] += 1
            if file.mismatches[got.offset] >= retry.MISMATCHES:
                file.overrule(got, self.owner.call)
