"""The fetches that are under way, and the files that they open. Readers share both."""

import asyncio
import contextlib
import copy
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar

from preheat._errors import DiscardedError, Error, IntegrityError, NoSpaceError
from preheat._manifest import BLOCK_SIZE, File, Level
from preheat._server.log import WARNING, log
from preheat._server.snapshots import ServedSnapshot
from preheat._server.threads import in_thread
from preheat._spans import Span, Spans
from preheat._transfer import (
    MISMATCHES,
    CallContext,
    FileBytes,
    Keep,
    Lag,
    Priority,
    Progress,
    SnapshotContent,
    Want,
)

LINGER = 60.0  # a fetch goes on this long without a reader: one that was cut off will be back
_SPOILT_FOR = 60.0  # a file that keeps failing its hash is refused this long, or clients never stop
_LARGE_WINDOWS = 6  # of four blocks; past these, each reader gets one block at a time
_MOST_WINDOWS = 24  # about 170 MiB in all
_STALLED = 2.0  # a client that has taken nothing for this long gives up its windows to others


class ServedFile:
    """One generation of a file, open for sending. It outlives its fetch, and eviction."""

    alive: ClassVar["weakref.WeakSet[ServedFile]"] = weakref.WeakSet()

    def __init__(self, data: FileBytes) -> None:
        """It closes `data`."""
        self.data, self.generation = data, data.generation
        self._lock = threading.Lock()
        self._close = weakref.finalize(self, data.close)
        self.alive.add(self)

    @staticmethod
    def of(content: SnapshotContent, file: File) -> "ServedFile | None":
        """What can be read of a file now, checked as a load would check it. This blocks."""
        data = content.read(file)
        return ServedFile(data) if data else None

    @property
    def is_proven(self) -> bool:
        """Whether all of the file is here, and has passed a published hash."""
        return self.data.level() >= Level.FILE

    @property
    def awaits_hash(self) -> bool:
        return self.data.has() and not self.is_proven

    def digests(self, start: int = 0, end: int | None = None) -> dict[int, bytes]:
        return {block.offset: block.digest for block in self.data.blocks(start, end)}

    def read(self, start: int, end: int) -> bytes:
        """All of these bytes, or none once it is closed."""
        buffer = memoryview(bytearray(end - start))
        return bytes(buffer) if self.read_into(buffer, start) else b""

    def read_into(self, buffer: memoryview, start: int) -> bool:
        """Fill it. False once it is closed."""
        with self._lock, contextlib.suppress(Error):
            if self._close.alive:
                self.data.read_into(buffer, start)
            return self._close.alive
        raise OSError("A cached file was cut short while it was being sent.")

    def send(self, socket: int, start: int, end: int) -> int:
        """As many of these bytes as the socket takes now, with no copy. None once it is closed."""
        for _, stop, file in self.data.extents(start, end) if self._close.alive else ():
            return os.sendfile(socket, file.fd, start, stop - start)
        return 0

    def close(self) -> None:
        """Give its memory back now, even if a reply is waiting to send from it."""
        with self._lock:
            self._close()


class SharedFetch:
    """A fetch on a thread, which readers share. Only one of a whole file runs that file's hash."""

    def __init__(
        self,
        served: ServedSnapshot,
        content: SnapshotContent,
        file: File,
        span: Span,
        *,
        priority: Priority = Priority.FOREGROUND,
        passing: bool = False,
        afresh: bool = False,
        order: Sequence[Span] = (),
        for_home: Spans | None = None,
    ) -> None:
        """The spans of `order` come first. A `passing` one keeps nothing; one `afresh` trusts
        nothing kept. `for_home` is the part of `span` that a client waits to find on the disk."""
        self.served, self.content, self.file, self.span = served, content, file, span
        self.passing, self._afresh, self._order = passing, afresh, order
        self.spans, self._is_for_home = for_home or Spans([span]), for_home is not None
        self.is_whole = self.spans.covers(0, file.size) and not passing
        self.checksums: list[str] = []
        self.view: ServedFile | None = None
        """Set once it has begun. It shows what has arrived."""
        self.wanted_at = time.monotonic()
        # In a cycle with its call, it would keep its file's disk space or memory once it is over.
        own = weakref.proxy(self)
        self.call = CallContext(lambda progress: own._refresh(progress), priority)
        self.future = in_thread(self._run)

    @property
    def is_abandoned(self) -> bool:
        """One that has only its hash left costs the origin nothing, and may take minutes."""
        has_all = self.view is not None and not self.spans - self.view.data.present
        return not has_all and time.monotonic() - self.wanted_at >= LINGER

    def _refresh(self, _: Progress) -> None:
        """Learn of the blocks that other fetches have brought, even while this one is queued."""
        if self.view is not None:
            self.view.data.refresh()

    def _run(self) -> None:
        try:
            self._bring()
        except DiscardedError as error:
            self.content.readers.distrust(error.key)
            self.served.forget(self.file)
            raise
        finally:
            self.served.close()

    def _bring(self) -> None:
        served, content, file, call = self.served, self.content, self.file, self.call
        spans = self.spans
        if self._afresh:
            served.discard(file, content)
        if not (self.passing or self._is_for_home):
            self._check_room(spans)
        served.register(file, call)
        if self.is_whole or self.passing:
            served.checksums(file, content, call)
        layout = served.layout(file, content, call)
        self.checksums = layout.checksums
        if not self.is_whole:
            layout = copy.copy(layout)
            layout.checksums = []
        call.expect(spans.size)
        with content.fetch(
            [Want(layout, spans)],
            call,
            order=[(layout, *span) for span in self._order],
            keep=Keep.NOTHING if self.passing else Keep.ALL,
            lag=Lag.NONE if self._is_for_home else Lag.SPARE,
            spare={file.key: Spans.first(file.size)},
        ) as fetch:
            self.view = ServedFile(fetch[layout].share())
            fetch.wait()

    def _check_room(self, spans: Spans) -> None:
        """Raise before anything is evicted for bytes that will not be kept."""
        core, route = self.served.core, self.served.route
        if (budget := core.budget) is not None:
            budget.check({self.file.key: spans})
            lacks = spans - self.served.state(self.file, checked=False).present
            is_full = lacks and core.store.usage() + lacks.size > budget.max_size
            if is_full and route and route.is_held(self.file, lacks):
                raise NoSpaceError("A copy of a peer's file is not worth evicting for.")


def is_stalled(last_seen: float) -> bool:
    return time.monotonic() - last_seen > _STALLED


def _is_large(window: SharedFetch) -> bool:
    return window.span[1] - window.span[0] > BLOCK_SIZE


class WindowQueue:
    """The memory for files that pass through. When it is full, their readers take turns.

    One that has stalled counts for nothing: it keeps its windows only until they are needed.
    """

    def __init__(self) -> None:
        self.windows: dict[SharedFetch, Callable[[], None]] = {}
        """Each with what makes its reader give way."""
        self._line: dict[object, float] = {}
        """With when each last asked."""

    @property
    def is_ample(self) -> bool:
        seen = *(window.wanted_at for window in self.windows), *self._line.values()
        return sum(not is_stalled(when) for when in seen) < _LARGE_WINDOWS

    def admits(self, reader: object, *, large: bool) -> bool:
        """Whether it may add a window now. If not, it has a place in the line until it leaves."""
        self._line[reader] = time.monotonic()
        waiting = [it for it, when in self._line.items() if not is_stalled(when) or it is reader]
        if large and not self._make_room(_LARGE_WINDOWS, _is_large):
            return False
        if not self._make_room(_MOST_WINDOWS - waiting.index(reader), lambda _: True):
            return False
        self.leave(reader)
        return True

    def _make_room(self, most: int, counts: Callable[[SharedFetch], bool]) -> bool:
        """Whether fewer than `most` such windows are left, once enough have given way."""
        for window in sorted(filter(counts, self.windows), key=lambda it: it.wanted_at):
            is_full = sum(map(counts, self.windows)) >= most
            if is_full and window in self.windows and is_stalled(window.wanted_at):
                self.windows[window]()
        return sum(map(counts, self.windows)) < most

    def leave(self, reader: object) -> None:
        self._line.pop(reader, None)


class SharedFetches:
    """All of a server's fetches, and which files have been failing their hashes."""

    def __init__(self, on_fetched: Callable[[SharedFetch], object]) -> None:
        self.running: set[SharedFetch] = set()
        self.window_queue = WindowQueue()
        self._on_fetched = on_fetched
        self._failures: dict[str, tuple[int, float, str]] = {}
        """By file key: failed hashes in a row, and the last one's time and message."""

    def join(
        self,
        served: ServedSnapshot,
        content: SnapshotContent,
        file: File,
        span: Span,
        priority: Priority,
        first: int,
    ) -> SharedFetch:
        """A fetch that keeps these bytes: one that is under way, or else a new one."""
        order = [(max(first, span[0]), span[1])]
        return self._under_way(file, Spans([span]), priority) or self.add(
            SharedFetch(served, content, file, span, priority=priority, order=order)
        )

    def for_home(
        self,
        served: ServedSnapshot,
        file: File,
        spans: Spans,
        order: Sequence[Span],
        priority: Priority,
    ) -> SharedFetch:
        """Likewise, for a client that has the same cache."""
        given = served, served.peered, file, (0, file.size)
        return self._under_way(file, spans, priority) or self.add(
            SharedFetch(*given, priority=priority, order=order, for_home=spans)
        )

    def _keeping(self, file: File) -> list[SharedFetch]:
        return [
            fetch
            for fetch in self.running
            if fetch.file.key == file.key and not fetch.passing and not fetch.future.done()
        ]

    def _under_way(self, file: File, spans: Spans, priority: Priority) -> SharedFetch | None:
        for fetch in self._keeping(file):
            if not spans - fetch.spans and fetch.call.priority <= priority:
                fetch.wanted_at = time.monotonic()
                return fetch
        return None

    def view_with(self, file: File, span: Span) -> ServedFile | None:
        """One that is open already and has these bytes, which saves reading the ledger."""
        views = (fetch.view for fetch in self._keeping(file) if fetch.view)
        return next((it for it in views if it.data.has(*span) and not it.data.is_condemned), None)

    def add(self, fetch: SharedFetch) -> SharedFetch:
        self.running.add(fetch)
        fetch.future.add_done_callback(lambda _: self._ended(fetch))
        return fetch

    def _ended(self, fetch: SharedFetch) -> None:
        self.running.discard(fetch)
        error = None if fetch.future.cancelled() else fetch.future.exception()
        if error is None and not fetch.passing:
            if fetch.is_whole:
                self.passed_hash(fetch.file)
            self._on_fetched(fetch)
        elif isinstance(error, DiscardedError) and fetch.is_whole:
            self.failed_hash(fetch.served, fetch.file, error)

    def passed_hash(self, file: File) -> None:
        self._failures.pop(file.key, None)

    def failed_hash(self, served: ServedSnapshot, file: File, error: IntegrityError) -> None:
        log("discarded", WARNING, source=str(served.source), file=file.path, reason=str(error))
        count = self._failures.get(file.key, (0,))[0]
        self._failures[file.key] = count + 1, time.monotonic(), str(error)

    def refuse_if_spoilt(self, file: File) -> None:
        count, when, message = self._failures.get(file.key, (0, 0.0, ""))
        if count >= MISMATCHES and time.monotonic() - when < _SPOILT_FOR:
            raise IntegrityError(message)

    async def stop(self, *, everything: bool = False) -> None:
        """Cancel those that are abandoned, or all."""
        unwanted = [fetch for fetch in self.running if everything or fetch.is_abandoned]
        self.running.difference_update(unwanted)  # or a new reader could join one as it stops
        await asyncio.gather(*(in_thread(fetch.call.cancel) for fetch in unwanted))
