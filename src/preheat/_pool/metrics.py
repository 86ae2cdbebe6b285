"""What a pool counts, for people and for Prometheus."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import msgspec

from preheat._errors import UsageError

# From a model in the page cache to a large one on a slow link.
_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, float("inf"))


class PoolStats(msgspec.Struct, frozen=True):
    """What `Pool.stats` gives."""

    hits: int
    misses: int
    hit_rate: float
    load_seconds: float
    """What the misses waited, together."""
    evictions: int
    """Counted in layers."""
    size: int
    in_use: int
    max_size: int


class RequestCounts:
    """Hits, and misses by how long they waited."""

    def __init__(self) -> None:
        self.hits = 0
        self.waits = [0] * len(_BUCKETS)
        self.seconds = 0.0

    def missed(self, seconds: float) -> None:
        self.waits[bisect_left(_BUCKETS, seconds)] += 1
        self.seconds += seconds


def families(stats: PoolStats, waits: list[int]) -> Iterator[Any]:
    try:
        from prometheus_client import core, utils
    except ImportError:
        raise UsageError("Metrics need prometheus-client: pip install prometheus-client") from None

    requests = core.CounterMetricFamily(
        "preheat_pool_requests", "Requests, by whether all was resident.", labels=["result"]
    )
    requests.add_metric(["hit"], stats.hits)
    requests.add_metric(["miss"], stats.misses)
    yield requests
    buckets = zip(map(utils.floatToGoString, _BUCKETS), itertools.accumulate(waits), strict=True)
    yield core.HistogramMetricFamily(
        "preheat_pool_load_seconds", "How long misses waited.", list(buckets), stats.load_seconds
    )
    yield core.CounterMetricFamily("preheat_pool_evictions", "Layers evicted.", stats.evictions)
    for name, meaning, value in (
        ("hit_rate", "Hits as a part of all requests so far.", stats.hit_rate),
        ("resident_bytes", "The size of the resident tensors.", stats.size),
        ("in_use_bytes", "The part of that which is in use.", stats.in_use),
        ("max_bytes", "The pool's max_size.", stats.max_size),
    ):
        yield core.GaugeMetricFamily(f"preheat_pool_{name}", meaning, value)
