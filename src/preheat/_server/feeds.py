"""Where a reply's bytes come from while they are still on their way: the store, or memory."""

import asyncio
import functools
import os
import time
from collections import deque
from typing import Protocol

from preheat._errors import DiscardedError
from preheat._manifest import BLOCK_SIZE, File
from preheat._server.fills import Fill, Fills
from preheat._server.served import Served
from preheat._server.threads import in_thread
from preheat._server.view import View
from preheat._spans import Span
from preheat._transfer import Priority, Supply
from preheat._transfer.checks import FileHashes
from preheat._transfer.lane import CHUNK

_URGENT_AFTER = 0.25  # a reader that has waited this long is behind other files' read-ahead
_URGENT_SPAN = 2 * BLOCK_SIZE
_WINDOW = 4 * BLOCK_SIZE  # enough for four connections


class Feed(Protocol):
    """One reader's. No method waits."""

    copy: bytes
    """Names the copy of the file that the bytes are from, once there are some."""
    checksums: list[str]

    def poll(self, at: int) -> tuple[View, int] | None:
        """Where the bytes from `at` can be read, and up to where. Raises what the fetch raised."""

    def is_confirmed(self) -> bool:
        """Whether the file has passed its hash. Raises if it has failed."""

    def is_moving(self) -> bool:
        """Whether bytes have come from the origin."""

    def retry(self) -> None:
        """Fetch again, after an error."""

    def close(self) -> None: ...


class Kept:
    """From the store, as a shared fill puts them there."""

    def __init__(
        self, fills: Fills, served: Served, supply: Supply, file: File, span: Span, *, whole: bool
    ) -> None:
        """With `whole`, all the file is fetched and checked, beginning with `span`."""
        self._fills, self._of, self._file = fills, (served, supply, file), file
        self._at, self._end = span
        self._span = (0, file.size) if whole else span
        is_long = self._span[1] - self._span[0] > _WINDOW
        self._priority = Priority.READ_AHEAD if is_long else Priority.FOREGROUND
        self._waiting_since = time.monotonic()
        self._urgent: Fill | None = None
        self.copy, self.checksums = b"", list[str]()
        self.retry()

    def retry(self) -> None:
        self._fill = self._fills.join(*self._of, self._span, self._priority, self._at)

    def _view(self) -> View | None:
        fill = self._fill
        fill.wanted_at = time.monotonic()
        if fill.future.done():
            fill.future.result()
        if (view := fill.view) is not None:
            self.copy, self.checksums = self.copy or view.generation, fill.checksums
            if view.ledger.condemned and not fill.future.done():
                return None  # the fill is about to say why
            if view.generation != self.copy or view.ledger.condemned:
                key = self._file.key
                raise DiscardedError(f"The cached {self._file.path} was discarded.", key=key)
        return view

    def poll(self, at: int) -> tuple[View, int] | None:
        view, now = self._view(), time.monotonic()
        if view is not None and (reach := view.ledger.present.reach(at)) > at:
            self._at, self._waiting_since = at, 0.0
            return view, min(reach, self._end)
        self._waiting_since = self._waiting_since or now
        is_behind = self._fill.work.priority != Priority.FOREGROUND and view is not None
        if self._urgent is not None and not self._urgent.future.done():
            self._urgent.wanted_at = now
        elif is_behind and now - self._waiting_since > _URGENT_AFTER:
            span = at, min(at + _URGENT_SPAN, self._end)
            self._urgent = self._fills.join(*self._of, span, Priority.FOREGROUND, at)
            self._waiting_since = now
        return None

    def is_confirmed(self) -> bool:
        view = self._view()
        return view is not None and (
            view.is_proven or self._fill.future.done() or not self.checksums
        )

    def is_moving(self) -> bool:
        fills = filter(None, (self._fill, self._urgent))
        return any(fill.work.progress.fetched for fill in fills)

    def close(self) -> None:
        pass


class Passing:
    """Through memory, a window at a time, for what the store has no room for."""

    def __init__(
        self, fills: Fills, served: Served, supply: Supply, file: File, span: Span, *, whole: bool
    ) -> None:
        self._fills, self._served, self._supply, self._file = fills, served, supply, file
        self._next, self._end = span
        self._whole = whole
        self._windows: deque[Fill] = deque()
        self._room = fills.rooms[supply.relay is not None]
        self._hashes = FileHashes(file, ())
        self._hashing: asyncio.Future[None] | None = None
        self._moved = False
        self.copy, self.checksums = os.urandom(8), list[str]()
        if whole:
            self._next = 0  # the hash needs the bytes before a resume too
        self._top_up()

    def _fill(self, span: Span) -> Fill:
        window = Fill(self._served, self._supply, self._file, span, passing=True)
        self._room.windows.add(window)
        return self._fills.add(window)

    def _top_up(self) -> None:
        """One window is sent while the next arrives."""
        while self._next < self._end and len(self._windows) < 2:
            is_roomy = self._room.is_ample
            # Until the first has begun, where blocks end is not known.
            if self._windows and not (is_roomy and self._windows[0].view):
                return
            if not self._room.admits(self):
                return
            end = min(self._next + (_WINDOW if is_roomy else BLOCK_SIZE), self._end)
            end = min(self._served.block_edge(self._file, self._next, end), self._end)
            self._windows.append(self._fill((self._next, end)))
            self._next = end

    def _current(self, at: int) -> Fill | None:
        """The window that holds `at`, once all before it have been hashed and dropped."""
        self._top_up()
        while self._windows:
            window = self._windows[0]
            for fill in self._windows:
                fill.wanted_at = time.monotonic()
            if not window.future.done():
                return window if at < window.span[1] else None
            window.future.result()
            self._moved, self.checksums = True, window.checksums
            if self._whole and self._hashing is None:
                self._hashing = in_thread(functools.partial(self._hash, window))
            if at < window.span[1]:
                return window
            if self._hashing is not None:
                if not self._hashing.done():
                    return None
                self._hashing.result()
            self._room.windows.discard(self._windows.popleft())
            self._hashing = None
            self._top_up()
        return None

    def _hash(self, window: Fill) -> None:
        assert window.view is not None
        file, (start, end) = self._file, window.span
        if not start:
            self._hashes = FileHashes(file, window.checksums)
        for at in range(start, end, CHUNK) if window.checksums else ():
            self._hashes.update(memoryview(window.view.read(at, min(at + CHUNK, end))))
        if end < file.size:
            return
        if mismatch := self._hashes.mismatch():
            self._served.home.store.remove(file.key)  # the fault may be in what is cached of it
            self._served.forget(file)
            self._supply.distrust(file.key)
            message = f"{mismatch}\nIt is damaged at its origin or on the way."
            self._fills.failed_hash(file, error := DiscardedError(message, key=file.key))
            raise error
        self._fills.passed_hash(file)

    def poll(self, at: int) -> tuple[View, int] | None:
        window = self._current(at)
        # Only a window that is complete: one that failed half way would be fetched anew, and the
        # hash would then be of other bytes than were sent.
        if window is None or window.view is None or not window.future.done():
            return None
        return window.view, window.span[1]

    def is_confirmed(self) -> bool:
        if not self._whole:
            return True
        last = self._current(self._end - 1)
        if last is None or self._hashing is None or not self._hashing.done():
            return False
        self._hashing.result()
        return True

    def is_moving(self) -> bool:
        return self._moved or any(window.work.progress.fetched for window in self._windows)

    def retry(self) -> None:
        for index, window in enumerate(list(self._windows)):
            if window.future.done() and window.future.exception():
                self._room.windows.discard(window)
                self._windows[index] = self._fill(window.span)

    def close(self) -> None:
        self._room.leave(self)
        for window in self._windows:
            self._room.windows.discard(window)
            if not window.future.done():
                in_thread(window.work.cancel)
        self._windows.clear()
