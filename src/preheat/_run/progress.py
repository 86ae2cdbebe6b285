"""One bar for all the files that a program is waiting for."""

import contextlib
import threading
from collections.abc import Iterator

from preheat._origins import Source
from preheat._transfer import CallContext, Progress, new_call


class SharedProgress:
    """Gives each download its call, and draws their sum on a terminal."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet, self._lock = quiet, threading.RLock()
        self._bar: CallContext | None = None
        self._latest: dict[object, Progress] = {}
        """Of each download since the bar began."""
        self._running: set[CallContext] = set()

    @contextlib.contextmanager
    def call(self, source: Source, size: int) -> Iterator[CallContext]:
        def report(progress: Progress) -> None:
            with self._lock:
                if (bar := self._bar) is not None and call in self._latest:
                    bar.count(progress.fetched - self._latest[call].fetched)
                    self._latest[call] = Progress(progress.done, size, fetched=progress.fetched)
                    done = sum(it.done for it in self._latest.values())
                    bar.expect(sum(it.total for it in self._latest.values()))
                    bar.track(lambda: done, 0)
                    bar.tick()

        call = CallContext(report)
        with self._lock:
            self._bar = self._bar or new_call(False if self._quiet else None, source.repo)
            self._latest[call] = Progress(total=size)
            self._running.add(call)
        try:
            yield call
        finally:
            call.cancel()
            call.end()
            with self._lock:
                self._running.discard(call)
                if not self._running:
                    self._end()

    def _end(self) -> None:
        bar, self._bar, self._latest = self._bar, None, {}
        if bar is not None:
            with contextlib.suppress(OSError):  # the terminal may be gone
                bar.end()

    def hide(self) -> None:
        """Draw no more, and give the terminal its cursor back."""
        with self._lock:
            self._quiet = True
            self._end()

    def stop(self) -> None:
        """Hide, and cancel what is running."""
        self.hide()
        with self._lock:
            running = list(self._running)
        for call in running:
            call.cancel()
