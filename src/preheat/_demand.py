"""What is worth keeping, judged from past requests alone. No I/O.

The cache, the pool and trace replay all evict by these policies. An item is whatever one request
names. A policy remembers items that were evicted, and is not safe to share between threads.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence

from preheat._errors import UsageError
from preheat._units import shown

# A burst, a session, a shift and a daily cycle: round numbers, fitted to no trace.
_HALF_LIVES = (60.0, 600.0, 3600.0, 86400.0)
# Long enough to count a day's work, short enough that last month's favourite can leave.
_LFU_HALF_LIFE = 86400.0
_USUAL_RATE = 100e6  # bytes a second, for a model that has not been timed
_ROUND_TRIPS = 0.2  # seconds that a cold load takes before its first block


def fetch_seconds(size: int, rate: float | None = None) -> float:
    """The cost of fetching a model again, at the bytes a second that it came at before."""
    return _ROUND_TRIPS + size / (rate or _USUAL_RATE)


class Policy(ABC):
    """Scores items by their uses. The lowest score is the coldest."""

    @abstractmethod
    def record(self, item: Hashable, time: float, weight: float = 1.0) -> None:
        """Count `weight` requests, over zero, at `time` seconds. They may come out of order."""

    @abstractmethod
    def score(
        self, items: Iterable[Hashable], now: float, *, size: int = 1, cost: float = 1.0
    ) -> float:
        """The worth of keeping a thing that serves the requests for any of `items`.

        It has `size` bytes and takes `cost` seconds to fetch again. The lowest is evicted first.
        Items never recorded count for nothing, and no items give the lowest score. Only scores of
        one policy at one moment can be compared. The request that needs the room is recorded after.
        """


class _Counts:
    """A count of requests under each half-life, as of the latest request."""

    __slots__ = ("counts", "half_lives", "time")

    def __init__(self, half_lives: Sequence[float]) -> None:
        self.half_lives = half_lives
        self.time = -math.inf
        self.counts = [0.0] * len(half_lives)

    def add(self, time: float, weight: float) -> None:
        if time >= self.time:
            self.counts = [count + weight for count in self.at(time)]
            self.time = time
        else:
            pairs = zip(self.counts, self.half_lives, strict=True)
            self.counts = [n + weight * math.exp2((time - self.time) / half) for n, half in pairs]

    def at(self, time: float) -> list[float]:
        """The counts at `time`, which is not before the latest request."""
        pairs = zip(self.counts, self.half_lives, strict=True)
        return [count * math.exp2((self.time - time) / half) for count, half in pairs]


class LeastRecentlyUsed(Policy):
    """An item's score is the time of its last use."""

    def __init__(self) -> None:
        self._last: dict[Hashable, float] = {}

    def record(self, item: Hashable, time: float, weight: float = 1.0) -> None:
        self._last[item] = max(time, self._last.get(item, time))

    def score(
        self, items: Iterable[Hashable], now: float, *, size: int = 1, cost: float = 1.0
    ) -> float:
        return max((self._last.get(item, -math.inf) for item in items), default=-math.inf)


class _Counting(Policy):
    """A policy that counts each item's uses."""

    def __init__(self, half_lives: Sequence[float]) -> None:
        self._half_lives = half_lives
        self._items: dict[Hashable, _Counts] = {}

    def record(self, item: Hashable, time: float, weight: float = 1.0) -> None:
        if item not in self._items:
            self._items[item] = _Counts(self._half_lives)
        self._items[item].add(time, weight)

    def _known(self, items: Iterable[Hashable]) -> list[_Counts]:
        return [self._items[item] for item in dict.fromkeys(items) if item in self._items]


class LeastFrequentlyUsed(_Counting):
    """Counts requests. A request's weight halves each day."""

    def __init__(self) -> None:
        super().__init__((_LFU_HALF_LIFE,))

    def score(
        self, items: Iterable[Hashable], now: float, *, size: int = 1, cost: float = 1.0
    ) -> float:
        known = self._known(items)
        if not known:
            return -math.inf
        # The logarithm of the count at `now`, which keeps its order however old the requests are.
        latest = max(counts.time for counts in known)
        count = sum(counts.at(latest)[0] for counts in known)
        return math.log2(count) + (latest - now) / _LFU_HALF_LIFE


class Demand(_Counting):
    """Keeps what saves the most waiting for each byte: share of requests x cost / size."""

    def __init__(self) -> None:
        super().__init__(_HALF_LIVES)
        self._all = _Counts(_HALF_LIVES)

    def record(self, item: Hashable, time: float, weight: float = 1.0) -> None:
        super().record(item, time, weight)
        self._all.add(time, weight)

    def share(self, items: Iterable[Hashable], now: float) -> float:
        """The part of all requests expected for any of `items`, from 0 to 1.

        It is the mean of their part of past requests under each half-life. An item and the total
        fade alike, so idle time changes nothing.
        """
        return self._part(self._known(items), self._all.time, self._all.counts)

    def _part(self, known: list[_Counts], time: float, totals: list[float]) -> float:
        parts = (n / total for it in known for n, total in zip(it.at(time), totals, strict=True))
        return min(sum(parts) / len(_HALF_LIVES), 1.0)

    def score(
        self, items: Iterable[Hashable], now: float, *, size: int = 1, cost: float = 1.0
    ) -> float:
        if not (known := self._known(items)):
            return -math.inf
        # The request that needs the room counts among all requests. Without it, whatever came last
        # before a quiet hour would still have all of the last minute.
        now = max(now, self._all.time)
        totals = [count + 1 for count in self._all.at(now)]
        return self._part(known, now, totals) * cost / max(size, 1)


POLICIES: dict[str, Callable[[], Policy]] = {
    "lru": LeastRecentlyUsed,
    "lfu": LeastFrequentlyUsed,
    "demand": Demand,
}
DEFAULT_POLICY = "demand"


def policy_named(name: str) -> Policy:
    make = POLICIES.get(str(name).strip().lower())
    if make is None:
        raise UsageError(f"There is no policy {shown(name)}. Choose one of: {', '.join(POLICIES)}.")
    return make()
