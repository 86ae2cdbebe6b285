"""Replays a trace through the policies that the cache runs, and through one that sees ahead.

Each replay starts empty. A CSV trace's models are evicted whole, and all come at one rate; the
history's go by runs of layers, at the rates that were measured.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from preheat._demand import POLICIES, Demand, Policy, fetch_seconds
from preheat._simulate.trace import Trace

OPTIMAL = "optimal"
POLICY_NAMES = (*POLICIES, OPTIMAL)
FIRST_REQUESTS = 20
# New workers start this many requests apart, once there is this much past to learn from.
_START_EVERY, _START_AFTER = 100, 1000
_MOST_STARTS = 200  # more would hardly change the mean
_CURVE_POINTS = 10
_SEARCH_STEPS = 200  # a target's size is found to within 1/200 of a step of the curve


class ReplayResult(NamedTuple):
    """What one replay counted."""

    requests: int
    misses: int
    fetched: int

    @property
    def miss_rate(self) -> float:
        return self.misses / self.requests

    @property
    def hit_rate(self) -> float:
        return (self.requests - self.misses) / self.requests


class _SimulatedCache:
    """A cache that holds nothing but sizes."""

    def __init__(self, trace: Trace, max_size: int) -> None:
        self._trace, self._max_size = trace, max_size
        self._kept: dict[Hashable, int] = {}  # least lately used first, which settles ties
        self._used = self._requests = self._misses = self._fetched = 0

    @property
    def result(self) -> ReplayResult:
        return ReplayResult(self._requests, self._misses, self._fetched)

    def fill(self, parts: Iterable[Hashable]) -> None:
        for part in parts:
            if self._used + (size := self._trace.sizes[part]) <= self._max_size:
                self._kept[part] = size
                self._used += size

    def serve(self, item: Hashable, worth: Callable[[Hashable], float]) -> None:
        kept, sizes, parts = self._kept, self._trace.sizes, self._trace.parts[item]
        lacking = [part for part in parts if part not in kept]
        self._requests += 1
        if lacking:
            need = sum(sizes[part] for part in lacking)
            self._misses += 1
            self._fetched += need
            if sum(sizes[part] for part in parts) > self._max_size:
                return
            if self._used + need > self._max_size:
                victims = iter(sorted((part for part in kept if part not in parts), key=worth))
                while self._used + need > self._max_size:
                    self._used -= kept.pop(next(victims))
            self._used += need
        for part in parts:
            kept.pop(part, None)
            kept[part] = sizes[part]


class Replay:
    """Runs one trace through caches of any size and policy."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.total = sum(trace.sizes.values())
        self.is_exact = len(set(trace.sizes.values())) == 1 and all(
            len(parts) == 1 for parts in trace.parts.values()
        )
        """Whether `optimal` is the true optimum. With unequal sizes, finding that is NP-hard."""
        self._results: dict[tuple[str, int], ReplayResult] = {}
        usual = {part: (size, fetch_seconds(size)) for part, size in trace.sizes.items()}
        self._costs = usual | trace.costs
        self._items: dict[Hashable, list[Hashable]] = defaultdict(list)
        for item, parts in trace.parts.items():
            for part in parts:
                self._items[part].append(item)

    def run(self, name: str, max_size: int) -> ReplayResult:
        """The misses of one of `POLICY_NAMES`, in a cache that starts empty."""
        if (name, max_size) not in self._results:
            self._results[name, max_size] = (
                self._optimal(max_size) if name == OPTIMAL else self._online(name, max_size)
            )
        return self._results[name, max_size]

    def _worth(self, policy: Policy, now: float) -> Callable[[Hashable], float]:
        def worth(part: Hashable) -> float:
            size, cost = self._costs[part]
            return policy.score(self._items[part], now, size=size, cost=cost)

        return worth

    def _online(self, name: str, max_size: int) -> ReplayResult:
        policy, cache = POLICIES[name](), _SimulatedCache(self.trace, max_size)
        for time, item in self.trace.requests:
            cache.serve(item, self._worth(policy, time))
            policy.record(item, time)
        return cache.result

    def _optimal(self, max_size: int) -> ReplayResult:
        """Belady's rule. With unequal sizes, the best of it, its weighted form and the policies."""
        results = [self._seeing_ahead(max_size, weighted=False)]
        if not self.is_exact:
            results.append(self._seeing_ahead(max_size, weighted=True))
            results += [self.run(name, max_size) for name in POLICIES]
        return min(results)

    def _seeing_ahead(self, max_size: int, *, weighted: bool) -> ReplayResult:
        trace, cache, now = self.trace, _SimulatedCache(self.trace, max_size), 0
        uses: dict[Hashable, list[float]] = {part: [math.inf] for part in trace.sizes}
        for index in reversed(range(len(trace.requests))):
            for part in trace.parts[trace.requests[index][1]]:
                uses[part].append(index)

        def worth(part: Hashable) -> float:
            return (now - uses[part][-1]) * (max(trace.sizes[part], 1) if weighted else 1)

        for _, item in trace.requests:
            for part in trace.parts[item]:
                uses[part].pop()
            cache.serve(item, worth)
            now += 1
        return cache.result

    def new_workers(self, max_size: int) -> tuple[ReplayResult, ReplayResult] | None:
        """The first requests of workers that join along the trace: empty, and preloaded.

        Preloading, by the demand so far, is taken as finished. None if the trace is too short.
        """
        requests = self.trace.requests
        step = max(_START_EVERY, len(requests) // _MOST_STARTS)
        starts = range(_START_AFTER, len(requests) - FIRST_REQUESTS + 1, step)
        cluster, seen = Demand(), 0
        empty, preloaded = [], []
        for start in starts:
            for time, item in requests[seen:start]:
                cluster.record(item, time)
            seen = start + FIRST_REQUESTS
            own = Demand()
            cold, warm = (_SimulatedCache(self.trace, max_size) for _ in range(2))
            shares = {part: cluster.share(items, time) for part, items in self._items.items()}
            warm.fill(sorted(filter(shares.get, shares), key=shares.__getitem__, reverse=True))
            for time, item in requests[start:seen]:
                for policy, cache in ((own, cold), (cluster, warm)):
                    cache.serve(item, self._worth(policy, time))
                    policy.record(item, time)
            empty.append(cold.result)
            preloaded.append(warm.result)
        return (_sum(empty), _sum(preloaded)) if starts else None

    def sizes(self) -> list[int]:
        """Where to draw the curve: doubling, up to room for everything."""
        least = max(min(self.trace.sizes.values()), self.total >> _CURVE_POINTS - 1, 1)
        return [least << n for n in range(_CURVE_POINTS) if least << n < self.total] + [self.total]

    def size_for(self, name: str, hit_rate: float) -> int | None:
        """The least size that reaches a hit rate, or None where first requests alone forbid it."""
        low = 0
        for high in self.sizes():
            if self.run(name, high).hit_rate >= hit_rate:
                step = max(math.gcd(*self.trace.sizes.values()), (high - low) // _SEARCH_STEPS, 1)
                sizes = range(high, low, -step)[::-1] or range(high, high + 1)
                return sizes[
                    bisect_left(sizes, hit_rate, key=lambda size: self.run(name, size).hit_rate)
                ]
            low = high
        return None


def _sum(results: list[ReplayResult]) -> ReplayResult:
    return ReplayResult(*map(sum, zip(*results, strict=True)))
