"""One call: its progress, its priority, its cancelling, and its thread if it has one."""

import contextlib
import copy
import enum
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

import msgspec

from preheat._errors import CancelledError, Error
from preheat._system.forks import renewed_in_child
from preheat._system.threads import spawn

_REPORT_EVERY = 0.1
_RATE_WINDOW = 5.0  # seconds; shorter makes the time left jump about


class Priority(enum.IntEnum):
    """Whose requests go first."""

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


class CallContext:
    """What every step of one call shares."""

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

    def aside(self) -> "CallContext":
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


class Job:
    """A fetch under way. `wait()` for it or `await` it; either gives its last `Progress`."""

    def __init__(self, call: CallContext, action: Callable[[], object]) -> None:
        from concurrent.futures import Future

        self._call, self._pid = call, os.getpid()
        self._future: Future[Progress] = Future()
        renewed_in_child(self._future._condition)
        self._future.set_running_or_notify_cancel()
        spawn(lambda: self._run(action), "job")

    def _run(self, action: Callable[[], object]) -> None:
        try:
            try:
                action()
            finally:
                progress = self._call.end()
        except BaseException as error:
            self._settle(self._future.set_exception, error)
        else:
            self._settle(self._future.set_result, progress)

    @staticmethod
    def _settle(setter: Callable[[Any], None], value: object) -> None:
        from concurrent.futures import InvalidStateError

        with contextlib.suppress(InvalidStateError):  # finishing and cancelling race
            setter(value)

    @property
    def progress(self) -> Progress:
        return self._call.progress

    def done(self) -> bool:
        """Whether the job has finished, failed or been cancelled."""
        return self._future.done()

    def cancel(self) -> None:
        """Stop, keeping what has been fetched. `wait()` then raises `CancelledError`."""
        self._call.cancel()
        try:
            self._call.check()
        except CancelledError as error:
            # The job's thread may sit in a connect or a look-up; it ends unseen when that does.
            self._settle(self._future.set_exception, error)

    def wait(self, timeout: float | None = None) -> Progress:
        """Raises the job's error, or `TimeoutError` while it goes on. Ctrl-C cancels it."""
        if self._pid != os.getpid() and not self.done():
            raise Error("A job cannot be carried over a fork. Start it in the child.")
        try:
            return self._future.result(timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise

    def __await__(self) -> Generator[Any, None, Progress]:
        return self._wait_async().__await__()

    async def _wait_async(self) -> Progress:
        import asyncio

        try:
            return await asyncio.wrap_future(self._future)
        except asyncio.CancelledError:
            spawn(self.cancel, "cancel")  # it waits for writes in progress: not on the loop
            raise
