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
from preheat._transfer.governor import ConnectionGovernor

CHUNK = HUGE_PAGE
"""Received, hashed and written in one go. It stays in the CPU's cache meanwhile, and the page cache
can keep it as one huge page, which is quicker to map and to read."""

# A request lasts about this long: enough to hide a round trip, and short enough that the last
# one, or one that something urgent waits behind, ends soon.
_REQUEST_SECONDS = 0.3
_LARGEST_REQUEST = 8 * BLOCK_SIZE
_WORKER_IDLE = 1.5  # a swarm asks each member now and then, and a new buffer costs page faults
_FORGET_AFTER = 30.0  # idle seconds after which the link may be another one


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
        self._governor = ConnectionGovernor(cores())
        self._changed = threading.Condition(threading.Lock())
        self._ready: list[tuple[int, int, int, Task]] = []
        self._delayed: list[tuple[float, int, Task]] = []
        self._running: set[Task] = set()
        self._reads = deque[tuple[int, float]]()  # not yet shown to the governor
        self._serial = itertools.count()
        self._idle_workers = 0  # workers that are waiting or starting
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
                self._governor = ConnectionGovernor(cores())
            self._used = now
            if delay:
                heapq.heappush(self._delayed, (now + delay, next(self._serial), task))
            else:
                self._push(task)
            self._wake_worker()

    def _push(self, task: Task) -> None:
        heapq.heappush(self._ready, (task.priority, task.position, next(self._serial), task))

    def _wake_worker(self) -> None:
        """Get one more worker going if it would have something to do. It will call this in turn."""
        if (self._ready or self._delayed) and self._has_place():
            if self._idle_workers:
                self._changed.notify()
            else:
                spawn(self._work, "transfer")
                self._idle_workers += 1

    def _has_place(self) -> bool:
        """Whether a task may start. Foreground ones do not wait for the others that run."""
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
                self._idle_workers += 1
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
                    self._idle_workers -= 1
                    return None
                self._changed.wait(wake - now)
            task = heapq.heappop(self._ready)[3]
            size = int(self._governor.connection_rate * _REQUEST_SECONDS)
            if rest := task.cut(min(max(size, BLOCK_SIZE), _LARGEST_REQUEST)):
                self._push(rest)
            self.clock, self._used = task.position, now
            self._running.add(task)
            self._idle_workers -= 1
            self._try_to_wake_worker()
            return task

    def _try_to_wake_worker(self) -> None:
        try:
            self._wake_worker()
        except RuntimeError:  # no more threads to be had: those that run will do
            self._governor.failed()

    def abandon(self, task: Task) -> None:
        """Free the place of a task whose worker may sit in a connect for a while yet."""
        with self._changed:
            self._running.discard(task)
            self._try_to_wake_worker()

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
                self._try_to_wake_worker()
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
