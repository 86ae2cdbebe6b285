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


class Policy(ABC):
    @abstractmethod
    def record(self, item: Hashable, time: float) -> None:
        """Count one request, at `time` seconds. Requests may be recorded out of order."""

    @abstractmethod
    def score(
        self, items: Iterable[Hashable], now: float, *, size: int = 1, cost: float = 1.0
    ) -> float:
        """The worth of keeping a thing that serves the requests for any of `items`.

        It has `size` bytes and takes `cost` seconds to fetch again. The lowest is evicted first.
        Items never recorded count for nothing, and no items give the lowest score. Only scores of
        one policy at one moment can be compared.
        """


class _Counts:
    """A count of requests under each half-life, as of the latest request."""

    __slots__ = ("counts", "half_lives", "time")

    def __init__(self, half_lives: Sequence[float]) -> None:
        self.half_lives = half_lives
        self.time = -math.inf
        self.counts = [0.0] * len(half_lives)

    def add(self, time: float) -> None:
        if time >= self.time:
            self.counts = [count + 1 for count in self.at(time)]
            self.time = time
        else:
            pairs = zip(self.counts, self.half_lives, strict=True)
            self.counts = [count + math.exp2((time - self.time) / half) for count, half in pairs]

    def at(self, time: float) -> list[float]:
        """The counts at `time`, which is not before the latest request."""
        pairs = zip(self.counts, self.half_lives, strict=True)
        return [count * math.exp2((self.time - time) / half) for count, half in pairs]


class LeastRecentlyUsed(Policy):
    def __init__(self) -> None:
        self._last: dict[Hashable, float] = {}

    def record(self, item: Hashable, time: float) -> None:
        self._last[item] = max(time, self._last.get(item, time))

    def score(
        self, items: Iterable[Hashable], now: float, *, size: int = 1, cost: float = 1.0
    ) -> float:
        return max((self._last.get(item, -math.inf) for item in items), default=-math.inf)


class _Counting(Policy):
    def __init__(self, half_lives: Sequence[float]) -> None:
        self._half_lives = half_lives
        self._items: dict[Hashable, _Counts] = {}

    def record(self, item: Hashable, time: float) -> None:
        if item not in self._items:
            self._items[item] = _Counts(self._half_lives)
        self._items[item].add(time)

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

    def record(self, item: Hashable, time: float) -> None:
        super().record(item, time)
        self._all.add(time)

    def share(self, items: Iterable[Hashable], now: float) -> float:
        """The part of all requests expected for any of `items`, from 0 to 1.

        It is the mean of their part of past requests under each half-life. An item and the total
        fade alike, so idle time changes nothing.
        """
        total = 0.0
        for counts in self._known(items):
            pairs = zip(counts.at(self._all.time), self._all.counts, strict=True)
            total += sum(count / everything for count, everything in pairs)
        return min(total / len(_HALF_LIVES), 1.0)

    def score(
        self, items: Iterable[Hashable], now: float, *, size: int = 1, cost: float = 1.0
    ) -> float:
        return self.share(items, now) * cost / max(size, 1)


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
