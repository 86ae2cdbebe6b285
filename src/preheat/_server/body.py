"""Where a reply's bytes come from while they are still on their way: the store, or memory."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Mapping
from typing import Protocol

from preheat._errors import DiscardedError
from preheat._manifest import BLOCK_SIZE, File
from preheat._server.fetches import ServedFile, SharedFetch, SharedFetches, is_stalled
from preheat._server.snapshots import ServedSnapshot
from preheat._server.threads import in_thread
from preheat._spans import Span
from preheat._transfer import MISMATCHES, FileHashes, Priority, SnapshotContent

_URGENT_AFTER = 0.25  # a reader that has waited this long is behind other files' read-ahead
_URGENT_SPAN = 2 * BLOCK_SIZE
_WINDOW = 4 * BLOCK_SIZE  # enough for four connections
_DAMAGED = "It is damaged at its origin or on the way."

TrueDigests = Mapping[int, bytes]
"""Of all the blocks of a file that has passed its hash, by offset."""


class Body(Protocol):
    """A span of a file, as one reader gets it. No method waits."""

    checksums: list[str]

    def poll(self, at: int) -> tuple[ServedFile, int] | None:
        """Where the bytes from `at` can be read, and up to where. Raises what the fetch raised."""

    def is_confirmed(self) -> bool:
        """Whether no hash is awaited any more. Raises if one has failed."""

    def digests(self) -> TrueDigests:
        """Once a whole file is confirmed."""

    def is_moving(self) -> bool:
        """Whether bytes have come from the origin."""

    def retry(self) -> None:
        """Fetch again, after an error."""

    def close(self) -> None: ...


class StoredBody:
    """A `Body` from the store, as a shared fetch puts the bytes there."""

    def __init__(
        self,
        fetches: SharedFetches,
        served: ServedSnapshot,
        content: SnapshotContent,
        file: File,
        span: Span,
        *,
        hashed: bool,
    ) -> None:
        """A `hashed` one is of a whole file, and is not confirmed until that passes its hash."""
        self._fetches, self._of, self._file = fetches, (served, content, file), file
        self._span, self._hashed = span, hashed
        self._at, self._end = span
        is_long = self._end - self._at > _WINDOW
        self._priority = Priority.READ_AHEAD if is_long else Priority.FOREGROUND
        self._waiting_since = time.monotonic()
        self._urgent: SharedFetch | None = None
        self._copy, self.checksums = b"", list[str]()
        self.retry()

    def retry(self) -> None:
        self._fetch = self._fetches.join(*self._of, self._span, self._priority, self._at)

    def _view(self) -> ServedFile | None:
        fetch = self._fetch
        fetch.wanted_at = time.monotonic()
        if fetch.future.done():
            fetch.future.result()
        if (view := fetch.view) is not None:
            self._copy, self.checksums = self._copy or view.generation, fetch.checksums
            if view.data.is_condemned and not fetch.future.done():
                return None  # the fetch is about to say why
            if view.generation != self._copy or view.data.is_condemned:
                key = self._file.key
                raise DiscardedError(f"The cached {self._file.path} was discarded.", key=key)
        return view

    def poll(self, at: int) -> tuple[ServedFile, int] | None:
        view, now = self._view(), time.monotonic()
        if view is not None and (reach := view.data.present.reach(at)) > at:
            self._at, self._waiting_since = at, 0.0
            return view, min(reach, self._end)
        self._waiting_since = self._waiting_since or now
        is_behind = self._fetch.call.priority != Priority.FOREGROUND and view is not None
        if self._urgent is not None and not self._urgent.future.done():
            self._urgent.wanted_at = now
        elif is_behind and now - self._waiting_since > _URGENT_AFTER:
            span = at, min(at + _URGENT_SPAN, self._end)
            self._urgent = self._fetches.join(*self._of, span, Priority.FOREGROUND, at)
            self._waiting_since = now
        return None

    def is_confirmed(self) -> bool:
        if not self._hashed:
            return True
        view = self._view()
        return view is not None and (
            view.is_proven or self._fetch.future.done() or not self.checksums
        )

    def digests(self) -> TrueDigests:
        assert self._fetch.view is not None
        return self._fetch.view.digests()

    def is_moving(self) -> bool:
        fetches = filter(None, (self._fetch, self._urgent))
        return any(fetch.call.progress.fetched for fetch in fetches)

    def close(self) -> None:
        pass


class PassingBody:
    """A `Body` through memory, a window at a time, for what the store has no room for."""

    def __init__(
        self,
        fetches: SharedFetches,
        served: ServedSnapshot,
        content: SnapshotContent,
        file: File,
        span: Span,
        *,
        hashed: bool,
        truth: TrueDigests | None = None,
    ) -> None:
        """With `truth`, it gives no block that differs from that, and so needs no hash."""
        self._fetches, self._served, self._content, self._file = fetches, served, content, file
        self._at, self._end = span
        self._next = self._at
        self._polled_at, self._small_until = time.monotonic(), 0
        self._windows: deque[SharedFetch] = deque()
        self._queue = fetches.window_queue
        self._truth, self._seen = truth, dict[int, bytes]()
        self._accepted: SharedFetch | None = None
        self._mismatches = 0
        self._hashes = FileHashes(file, ())
        self._hashed_to = 0 if hashed and truth is None else file.size
        self._hashing: asyncio.Future[None] | None = None
        self.checksums: list[str] = []
        self._top_up()

    def _window(self, span: Span, *, afresh: bool = False) -> SharedFetch:
        window = SharedFetch(
            self._served, self._content, self._file, span, passing=True, afresh=afresh
        )
        self._queue.windows[window] = self._give_way
        return self._fetches.add(window)

    def _refetch(self, index: int, *, afresh: bool = False) -> None:
        del self._queue.windows[self._windows[index]]
        self._windows[index] = self._window(self._windows[index].span, afresh=afresh)

    def _top_up(self) -> None:
        """One window is sent while the next arrives."""
        while self._next < self._end and len(self._windows) < 2:
            is_roomy = self._queue.is_ample and self._at >= self._small_until
            # Until the first has begun, where blocks end is not known.
            if self._windows and not (is_roomy and self._windows[0].view):
                return
            if not self._queue.admits(self, large=is_roomy):
                return
            end = min(self._next + (_WINDOW if is_roomy else BLOCK_SIZE), self._end)
            end = min(self._served.block_edge(self._file, self._next, end), self._end)
            self._windows.append(self._window((self._next, end)))
            self._next = end

    def poll(self, at: int) -> tuple[ServedFile, int] | None:
        # Only from a window that is complete: one that failed half way would be fetched anew, and
        # the hash would then be of other bytes than were sent.
        if is_stalled(self._polled_at):  # a slow client would lose large windows time and again
            self._small_until = at + _WINDOW
        self._at, self._polled_at = at, time.monotonic()
        for fetch in self._windows:
            fetch.wanted_at = self._polled_at
        self._top_up()
        while self._windows:
            window = self._windows[0]
            if not window.future.done():
                return None
            window.future.result()
            assert window.view is not None
            if window is not self._accepted and not self._accept(window, window.view):
                return None
            if at < window.span[1]:
                return window.view, window.span[1]
            if self._hashing is not None:
                if not self._hashing.done():
                    return None
                self._hashing.result()
            del self._queue.windows[self._windows.popleft()]
            window.view.close()
            self._top_up()
        return None

    def _accept(self, window: SharedFetch, view: ServedFile) -> bool:
        """False if a block is not the true one, or not what it was the last time it came."""
        got = view.digests(*window.span)
        known = got if self._truth is None else self._truth
        if any(self._seen.get(at, known.get(at)) != digest for at, digest in got.items()):
            self._mismatches += 1
            if self._mismatches == MISMATCHES:
                message = f"Reads of {self._file.path} keep giving different bytes. {_DAMAGED}"
                raise DiscardedError(message, key=self._file.key)
            self._refetch(0, afresh=True)
            return False
        self._seen |= got
        self._accepted, self._mismatches, self.checksums = window, 0, window.checksums
        if self._hashed_to < window.span[1]:
            self._hashing = in_thread(functools.partial(self._hash, view, window.span[1]))
        return True

    def _hash(self, view: ServedFile, end: int) -> None:
        file = self._file
        if not self._hashed_to:
            self._hashes = FileHashes(file, self.checksums)
        for at in range(self._hashed_to, end, BLOCK_SIZE) if self.checksums else ():
            self._hashes.update(memoryview(view.read(at, min(at + BLOCK_SIZE, end))))
        if end == file.size:
            if mismatch := self._hashes.mismatch():
                self._served.discard(file, self._content)
                error = DiscardedError(f"{mismatch}\n{_DAMAGED}", key=file.key)
                self._fetches.failed_hash(self._served, file, error)
                raise error
            self._fetches.passed_hash(file)
        self._hashed_to = end

    def is_confirmed(self) -> bool:
        if self._hashing is not None and self._hashing.done():
            self._hashing.result()
        return self._hashed_to == self._file.size

    def digests(self) -> TrueDigests:
        return self._seen

    def is_moving(self) -> bool:
        return bool(self._seen) or any(window.call.progress.fetched for window in self._windows)

    def retry(self) -> None:
        for index, window in enumerate(list(self._windows)):
            if window.future.done() and window.future.exception():
                self._refetch(index)

    def _give_way(self) -> None:
        """Its client has stalled, and others wait. What it had is fetched again if it goes on."""
        if self._hashing is None or (self._hashing.done() and not self._hashing.exception()):
            for window in self._windows:
                if window.view is not None:
                    window.view.close()
            self.close()
            self._next = self._at

    def close(self) -> None:
        self._queue.leave(self)
        for window in self._windows:
            del self._queue.windows[window]
            if not window.future.done():
                in_thread(window.call.cancel)
        self._windows.clear()
