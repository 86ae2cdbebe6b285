"""How many connections one host is worth.

Few are enough on a saturated link, which then has little in flight when it breaks. An origin that
caps each connection needs many.
"""

from collections import deque

from preheat._manifest import BLOCK_SIZE

FEWEST_CONNECTIONS = 4  # fills a fast link
MOST_CONNECTIONS = 64  # what an origin that caps each connection needs

_SHORTEST_WINDOW, _LONGEST_WINDOW = 0.04, 0.25
_READS_A_CONNECTION = 4  # fewer, and a slow link's rate is mostly rounding
_WORTH_IT = 1.25  # smaller gains are noise
_IN_PROPORTION = 0.85  # this near to linear, the link is far from full: take a larger step
_QUICK = 150e6  # bytes a second: more than a gigabit link gives
_UNCAPPED = 100e6  # two connections this quick fill a core, and more only take turns on it
_WINDOWS = 4  # a probe has to beat the best of so many, or one slow window would pass for a gain
_LONGEST_REST = 64  # windows between probes


class ConnectionGovernor:
    """Says how many connections a host gets: more only while more bring more bytes.

    It measures throughput in windows. After a rest it tries more, and keeps them only if
    throughput rose. It reads no clock and takes no lock.
    """

    def __init__(self, cores: int = MOST_CONNECTIONS) -> None:
        self.limit, self._cores = FEWEST_CONNECTIONS, cores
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
        """A window has ended: keep or undo the probe that it timed, and perhaps begin another."""
        # At such a rate a probe is over in a moment, so the first may as well be a large one.
        step = 4 if not self._rates and self._before is None and rate >= _QUICK else 2
        if self._before is not None:
            limit, before = self._before
            self._before = None
            if rate < before * _WORTH_IT:
                self.limit = limit
                self._rest = self._next_rest
                self._next_rest = min(self._next_rest * 2, _LONGEST_REST)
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
        elif self.limit < MOST_CONNECTIONS and not fills_cpu:
            self._before = (self.limit, max(self._rates))
            self.limit = min(self.limit * step, MOST_CONNECTIONS)

    def idle(self) -> None:
        """There is not enough to fetch to use every connection, so this window says nothing."""
        self._opens = None

    def failed(self) -> None:
        """The host is struggling or gone: come back with fewer."""
        self.limit = max(self.limit // 2, FEWEST_CONNECTIONS)
        self._before = self._opens = None
        self._rates.clear()
        self._rest = self._next_rest


def _blend(average: float, value: float) -> float:
    return average + (value - average) / 4 if average else value
