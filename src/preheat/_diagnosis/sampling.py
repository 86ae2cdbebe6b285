"""Times a short burst of reads, of which nothing is kept."""

import contextlib
import functools
import itertools
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from preheat._diagnosis.measurements import RateSample
from preheat._errors import Error, OriginError, TransientError
from preheat._origins import Reply
from preheat._system.threads import spawn

PATIENCE = 3.0
"""Seconds for a host to answer. One that works takes far less."""
FILLER_SIZE = 32_000_000
"""Of a server's `/v1/filler`."""

_SECONDS = 0.6  # from the first byte
_SHORTEST = 0.15  # a burst that is over sooner has timed TCP's start, and not the link
_BUSY = 0.8  # of a core, which is as much as Python's threads get between them
# Before the first of these parts of the bytes, connections are starting; after the last, ending.
_STEADY = 0.25, 0.85
_SMALLEST_READ, _LARGEST_READ = 16 << 10, 1 << 20


class Readable(NamedTuple):
    """A file that a host has, and how to ask for a range of it."""

    ask: Callable[[int, int], Reply]
    size: int


def sample(hosts: Sequence[Readable], connections: int, most: int) -> RateSample:
    """So many connections to each host make one request each, for `most` bytes in all."""
    burst, count = _Burst(), connections * len(hosts)
    requests = []
    for host, number in itertools.product(hosts, range(connections)):
        size = min(most // count, host.size)
        first = min(number * size, host.size - size)
        requests.append(functools.partial(burst.read, host.ask, first, size))
    began, cpu = time.perf_counter(), time.process_time()
    threads = [spawn(request, "probe") for request in requests]
    for thread in threads:
        while thread.is_alive() and time.perf_counter() < burst.deadline(began):
            thread.join(0.02)
    is_cut, now = any(thread.is_alive() for thread in threads), time.perf_counter()
    is_busy = time.process_time() - cpu > _BUSY * (now - began)
    reads, errors = burst.stop(), burst.errors
    for error in errors:
        if not (reads and isinstance(error, TransientError)):
            raise error
    if not reads:
        raise OriginError(f"It sent no byte in {PATIENCE:.0f} s.")
    is_brief = not is_cut and reads[-1][0] - reads[0][0] < _SHORTEST
    rate = steady_rate(reads, began, now if is_cut else None)
    return RateSample(count, rate, is_brief or is_busy, len(errors))


def steady_rate(reads: Sequence[tuple[float, int]], began: float, cut: float | None) -> float:
    """Of reads, each a time and a size, that ran to their end or were `cut` off at that time."""
    totals = list(itertools.accumulate(size for _, size in reads))
    first, last = (bisect_left(totals, part * totals[-1]) for part in _STEADY)
    size, ended = (totals[-1], cut) if cut else (totals[last], reads[last][0])
    if size == totals[first] or ended <= reads[first][0]:
        return totals[-1] / ((cut or reads[-1][0]) - began)
    return (size - totals[first]) / (ended - reads[first][0])


class _Burst:
    """Requests that run side by side, until they are stopped."""

    def __init__(self) -> None:
        self.errors: list[Error] = []
        self._reads: list[tuple[float, int]] = []
        self._replies: list[Reply] = []
        self._stopped = threading.Event()

    def deadline(self, began: float) -> float:
        return self._reads[0][0] + _SECONDS if self._reads else began + PATIENCE

    def read(self, ask: Callable[[int, int], Reply], start: int, size: int) -> None:
        buffer, done = memoryview(bytearray(_LARGEST_READ)), 0
        try:
            with contextlib.closing(ask(start, start + size)) as reply:
                self._replies.append(reply)
                size = min(size, reply.end - reply.start)
                while done < size and not self._stopped.is_set():
                    # A read may wait until it is full, so on a slow link it has to be short.
                    step = min(max(done // 16, _SMALLEST_READ), size - done)
                    if not (count := reply.readinto(buffer[:step])):
                        break
                    self._reads.append((time.perf_counter(), count))
                    done += count
        except Error as error:
            if not self._stopped.is_set():
                self.errors.append(error)

    def stop(self) -> list[tuple[float, int]]:
        self._stopped.set()
        reads = sorted(self._reads)
        for reply in self._replies:
            reply.abort()
        return reads
