"""What every step of one call shares: its progress, its priority and whether it was cancelled."""

import copy
import enum
import threading
import time
from collections import deque
from collections.abc import Callable

import msgspec

from preheat._errors import CancelledError
from preheat._system.forks import renewed_in_child

_REPORT_EVERY = 0.1
_RATE_WINDOW = 5.0  # seconds; shorter makes the time left jump about


class Priority(enum.IntEnum):
    FOREGROUND = 0
    """Someone is waiting."""
    READ_AHEAD = 1
    """Someone will be waiting soon."""
    BACKGROUND = 2
    """It also gives way to other processes' foreground transfers into the same store."""


class Progress(msgspec.Struct, frozen=True):
    """Where a call stands, in bytes. `total` is 0 until the headers have been read."""

    done: int = 0
    total: int = 0
    cached: int = 0
    """The part of `done` that was here before the call."""
    fetched: int = 0
    """What has come from origins and servers."""
    rate: float = 0.0
    """Bytes fetched a second, lately."""
    seconds: float = 0.0
    finished: bool = False


class Work:
    def __init__(
        self,
        report: Callable[[Progress], object] | None = None,
        priority: Priority = Priority.FOREGROUND,
    ) -> None:
        self.priority = priority
        self._report = report
        self._cancelled = threading.Event()
        self._stoppers: set[Callable[[], None]] = set()
        self._lock = renewed_in_child(threading.Lock())
        self._began = self._reported = time.monotonic()
        self._samples = deque([(self._began, 0)])
        self._gauges: list[Callable[[], int]] = []
        self._total = self._cached = self._fetched = 0
        self._ended: Progress | None = None

    def aside(self) -> "Work":
        """For side jobs, such as reading an index: cancelled with this one, but not counted."""
        aside = copy.copy(self)
        aside._report, aside._gauges, aside._samples = None, [], self._samples.copy()
        return aside

    def expect(self, total: int) -> None:
        """Start counting, or start again, towards `total` bytes."""
        self._total, self._cached, self._gauges = total, 0, []

    def track(self, gauge: Callable[[], int], cached: int) -> None:
        """Count in a file, whose bytes done `gauge` tells."""
        self._gauges.append(gauge)
        self._cached += cached

    def count(self, fetched: int) -> None:
        with self._lock:
            self._fetched += fetched

    @property
    def progress(self) -> Progress:
        if self._ended is not None:
            return self._ended
        now = time.monotonic()
        with self._lock:
            samples, fetched = self._samples, self._fetched
            if now - samples[-1][0] >= _REPORT_EVERY:
                samples.append((now, fetched))
            while len(samples) > 2 and now - samples[1][0] > _RATE_WINDOW:
                samples.popleft()
            then, before = samples[0]
        done = min(sum(gauge() for gauge in self._gauges), self._total)
        rate = (fetched - before) / (now - then) if now > then else 0.0
        return Progress(
            done, self._total, min(self._cached, done), fetched, rate, now - self._began
        )

    def tick(self) -> None:
        """Raise if cancelled, and report progress if it is time to. For the calling thread."""
        self.check()
        if self._report is not None and time.monotonic() - self._reported >= _REPORT_EVERY:
            self._reported = time.monotonic()
            self._report(self.progress)

    def end(self) -> Progress:
        """Give the last report, whether or not the call succeeded."""
        if self._ended is None:
            self._ended = msgspec.structs.replace(self.progress, finished=True)
            self._gauges = []
            if self._report is not None:
                self._report(self._ended)
        return self._ended

    def check(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError("The job was cancelled. What it had fetched stays cached.")

    def sleep(self, seconds: float) -> None:
        self._cancelled.wait(seconds)
        self.check()

    def cancel(self) -> None:
        """Stop every transfer. Once this returns, nothing more is fetched."""
        self._cancelled.set()
        for stop in list(self._stoppers):
            stop()

    def attach(self, stop: Callable[[], None]) -> None:
        self._stoppers.add(stop)
        self.check()

    def detach(self, stop: Callable[[], None]) -> None:
        self._stoppers.discard(stop)
