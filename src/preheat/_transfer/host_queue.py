"""One queue and one set of connections for each host, shared by every transfer in the process."""

import heapq
import itertools
import mmap
import os
import threading
import time
from collections import deque
from typing import Protocol

from preheat._manifest import BLOCK_SIZE
from preheat._system.machine import cores
from preheat._system.mapping import HUGE_PAGE
from preheat._system.threads import spawn

CHUNK = HUGE_PAGE
"""Received, hashed and written in one go. It stays in the CPU's cache meanwhile, and the page cache
can keep it as one huge page, which is quicker to map and to read."""

# A request lasts about this long: enough to hide a round trip, and short enough that the last
# one, or one that something urgent waits behind, ends soon.
_REQUEST_SECONDS = 0.3
_LARGEST_REQUEST = 8 * BLOCK_SIZE
_WORKER_IDLE = 1.5  # a swarm asks each member now and then, and a new buffer costs page faults
_FORGET_AFTER = 30.0  # idle seconds after which the link may be another one

FEWEST = 4  # fills a fast link
MOST = 64  # what an origin that caps each connection needs

_SHORTEST_WINDOW, _LONGEST_WINDOW = 0.04, 0.25
_READS_A_CONNECTION = 4  # fewer, and a slow link's rate is mostly rounding
_WORTH_IT = 1.25  # smaller gains are noise
_IN_PROPORTION = 0.85  # this near to linear, the link is far from full: take a larger step
_QUICK = 150e6  # bytes a second: more than a gigabit link gives
_UNCAPPED = 100e6  # two connections this quick fill a core, and more only take turns on it
_WINDOWS = 4  # a probe has to beat the best of so many, or one slow window would pass for a gain
_LONGEST_REST = 64  # windows between probes


class Governor:
    """Says how many connections a host gets: more only while more bring more bytes.

    It measures throughput in windows. After a rest it tries more, and keeps them only if
    throughput rose. It reads no clock and takes no lock.
    """

    def __init__(self, cores: int = MOST) -> None:
        self.limit, self._cores = FEWEST, cores
        self.connection_rate = 0.0
        """Bytes a second on one connection, lately."""
        self._is_uncapped = False
        self._latency = 0.0
        self._duration = 0.0
        self._before: tuple[int, float] | None = None  # the limit and rate that a probe must beat
        self._rest, self._next_rest = 0, 2
        self._rates = deque[float](maxlen=_WINDOWS)
        self._opens: float | None = None
        self._bytes = self._reads = 0

    def request_done(self, size: int, latency: float, seconds: float) -> None:
        self._latency = _blend(self._latency, latency)
        self._duration = _blend(self._duration, seconds)
        self.connection_rate = _blend(self.connection_rate, size / max(seconds, 1e-6))
        # Not by a short reply, which an origin that caps connections may let through as a burst.
        if size > 2 * BLOCK_SIZE and seconds * _UNCAPPED <= size:
            self._is_uncapped = True

    def received(self, size: int, now: float) -> None:
        if self._opens is None:
            # New connections need time to shake hands and get going.
            self._opens = now + min(max(_SHORTEST_WINDOW / 4, 1.5 * self._latency), 1.0)
            self._bytes = self._reads = 0
        if now < self._opens:
            return
        self._bytes += size
        self._reads += 1
        # A whole request's time, where that is short: some origins send in bursts.
        window = min(max(_SHORTEST_WINDOW, self._duration), _LONGEST_WINDOW)
        if now - self._opens >= window and self._reads >= _READS_A_CONNECTION * self.limit:
            self._judge(self._bytes / (now - self._opens))
            self._opens = None

    def _judge(self, rate: float) -> None:
        # At such a rate a probe is over in a moment, so the first may as well be a large one.
        step = 4 if not self._rates and self._before is None and rate >= _QUICK else 2
        if self._before is not None:
            limit, before = self._before
            self._before = None
            if rate < before * _WORTH_IT:
                self.limit = limit
                self._rest, self._next_rest = (
                    self._next_rest,
                    min(self._next_rest * 2, _LONGEST_REST),
                )
                return
            self._next_rest = 2
            if rate >= before * _IN_PROPORTION * self.limit / limit:
                step = 4
            self._rates.clear()
        self._rates.append(rate)
        is_quick = self._is_uncapped or max(self.connection_rate, rate / self.limit) >= _UNCAPPED
        fills_cpu = is_quick and self.limit >= 2 * self._cores
        if self._rest:
            self._rest -= 1
        elif self.limit < MOST and not fills_cpu:
            self._before = (self.limit, max(self._rates))
            self.limit = min(self.limit * step, MOST)

    def idle(self) -> None:
        """There is not enough to fetch to use every connection, so this window says nothing."""
        self._opens = None

    def failed(self) -> None:
        """The host is struggling or gone: come back with fewer."""
        self.limit = max(self.limit // 2, FEWEST)
        self._before = self._opens = None
        self._rates.clear()
        self._rest = self._next_rest


def _blend(average: float, value: float) -> float:
    return average + (value - average) / 4 if average else value


class Task(Protocol):
    """What a queue runs."""

    priority: int
    position: int
    """Tasks of one priority start in this order."""

    def cut(self, size: int) -> "Task | None":
        """Keep about `size` bytes, and return the rest. Called under the queue's lock."""

    def run(self, queue: "HostQueue", buffer: memoryview) -> None:
        """Never raises."""


class HostQueue:
    """One host's waiting tasks, and the threads that run them: one for each connection."""

    def __init__(self, host: str) -> None:
        self.host = host
        self.clock = 0
        """The position last started. New transfers count from here, and so take turns with old."""
        self._governor = Governor(cores())
        self._changed = threading.Condition(threading.Lock())
        self._ready: list[tuple[int, int, int, Task]] = []
        self._delayed: list[tuple[float, int, Task]] = []
        self._running: set[Task] = set()
        self._reads = deque[tuple[int, float]]()  # not yet shown to the governor
        self._serial = itertools.count()
        self._spare = 0  # workers that are waiting or starting
        self._paused_until = self._used = 0.0
        self._failures = 0

    @property
    def connections(self) -> int:
        return self._governor.limit

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def submit(self, task: Task, delay: float = 0.0) -> None:
        with self._changed:
            now = time.monotonic()
            if now - self._used > _FORGET_AFTER and not self._running:
                self._governor = Governor(cores())
            self._used = now
            if delay:
                heapq.heappush(self._delayed, (now + delay, next(self._serial), task))
            else:
                self._push(task)
            self._staff()

    def _push(self, task: Task) -> None:
        heapq.heappush(self._ready, (task.priority, task.position, next(self._serial), task))

    def _staff(self) -> None:
        """Get one more worker going if it would have something to do. It will call this in turn."""
        if (self._ready or self._delayed) and self._has_place():
            if self._spare:
                self._changed.notify()
            else:
                spawn(self._work, "transfer")
                self._spare += 1

    def _has_place(self) -> bool:
        """A task that someone waits for does not queue behind running ones that no one does."""
        limit = self._governor.limit
        if len(self._running) < limit:
            return True
        if sum(not task.priority for task in self._running) >= limit:
            return False
        if self._ready and not self._ready[0][0]:
            return True
        return any(not task.priority for _, _, task in self._delayed)

    def _work(self) -> None:
        buffer = memoryview(mmap.mmap(-1, CHUNK, mmap.MAP_PRIVATE))  # returned to the OS at the end
        task = None
        while task := self._next(task):
            task.run(self, buffer)

    def _next(self, finished: Task | None) -> Task | None:
        with self._changed:
            if finished is not None:
                self._running.discard(finished)
                self._spare += 1
            idle_since = time.monotonic()
            while True:
                now = time.monotonic()
                while self._delayed and self._delayed[0][0] <= now:
                    self._push(heapq.heappop(self._delayed)[2])
                free, spare = self._has_place(), len(self._running) < self._governor.limit
                ready = bool(self._ready) and (spare or not self._ready[0][0])
                if free and ready and now >= self._paused_until:
                    break
                if spare:
                    self._governor.idle()
                wake = now + _WORKER_IDLE
                if free and (ready or self._delayed):
                    wake = min(wake, self._paused_until if ready else self._delayed[0][0])
                elif now - idle_since >= _WORKER_IDLE:
                    self._spare -= 1
                    return None
                self._changed.wait(wake - now)
            task = heapq.heappop(self._ready)[3]
            size = int(self._governor.connection_rate * _REQUEST_SECONDS)
            if rest := task.cut(min(max(size, BLOCK_SIZE), _LARGEST_REQUEST)):
                self._push(rest)
            self.clock, self._used = task.position, now
            self._running.add(task)
            self._spare -= 1
            self._staff_if_possible()
            return task

    def _staff_if_possible(self) -> None:
        try:
            self._staff()
        except RuntimeError:  # no more threads to be had: those that run will do
            self._governor.failed()

    def abandon(self, task: Task) -> None:
        """Free the place of a task whose worker may sit in a connect for a while yet."""
        with self._changed:
            self._running.discard(task)
            self._staff_if_possible()

    def received(self, size: int, now: float) -> None:
        """Never waits for the lock. A thread that gets it by waiting holds it while it queues for
        the GIL, and with a call for each read, the line behind it would never clear."""
        self._reads.append((size, now))
        if not self._changed.acquire(blocking=False):
            return
        try:
            limit = self._governor.limit
            while self._reads:
                self._governor.received(*self._reads.popleft())
            self._failures = 0
            if self._governor.limit > limit:
                self._staff_if_possible()
        finally:
            self._changed.release()

    def request_done(self, size: int, latency: float, seconds: float) -> None:
        self._governor.request_done(size, latency, seconds)

    def failed(self, delay: float, *, host_asked: bool) -> None:
        """One failure is that request's affair. Several, or a `Retry-After`, pause the host."""
        with self._changed:
            self._failures += 1
            if host_asked or self._failures > 1:
                self._governor.failed()
                self._paused_until = max(self._paused_until, time.monotonic() + delay)


_queues: dict[str, HostQueue] = {}
os.register_at_fork(after_in_child=_queues.clear)


def connections_in_use() -> int:
    """Those that all busy hosts may have."""
    return sum(it.connections for it in list(_queues.values()) if it.is_busy)


def queue_for(host: str) -> HostQueue:
    return _queues.get(host) or _queues.setdefault(host, HostQueue(host))
