"""Traces: who asked for which model, and when. A cache's own history is one."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from preheat._cache.history import Request, includes, rate_of
from preheat._cache.servers import Runs
from preheat._demand import fetch_seconds
from preheat._errors import NotFoundError

AskedLayers = Runs | None
"""None for the whole model."""


@dataclass(frozen=True)
class Trace:
    """Requests to replay, and the room that each needs."""

    requests: Sequence[tuple[float, Hashable]]
    """Each request's time and item, in order of time."""
    parts: dict[Hashable, tuple[Hashable, ...]]
    """What each item needs. A part is kept or evicted whole; in a CSV file it is a model."""
    sizes: dict[Hashable, int]
    """By part."""
    sized: bool = True
    """False where every model counts 1."""
    costs: dict[Hashable, tuple[int, float]] = field(default_factory=dict)
    """By part, where it was timed or is not a whole model: its model's size and time to fetch."""


def trace_of(history: Sequence[Request]) -> Trace:
    """Its uses, from where it still has them one by one."""
    start = max((request.time for request in history if request.weight > 1), default=-math.inf)
    uses = (r for r in history if not r.ahead and r.weight == 1 and r.time >= start)
    requests = sorted(uses, key=lambda request: request.time)
    if not requests:
        raise NotFoundError("The cache has no history yet. Load some models, or give a trace file.")
    asked: dict[str, dict[AskedLayers, int]] = {}
    for request in requests:
        sizes = asked.setdefault(request.model, {})
        sizes[request.layers] = max(sizes.get(request.layers, 0), request.size)
    trace = Trace([(request.time, request.item) for request in requests], {}, {})
    fetches = [request for request in history if request.fetched]
    for model, sizes in asked.items():
        needs: dict[AskedLayers, list[Hashable]] = {runs: [] for runs in sizes}
        parts = list(_parts(sizes))
        whole = sum(size for _, size in parts)
        cost = fetch_seconds(whole, rate_of(r for r in fetches if r.model == model))
        for number, (users, size) in enumerate(parts):
            trace.sizes[model, number], trace.costs[model, number] = size, (whole, cost)
            for runs in users:
                needs[runs].append((model, number))
        trace.parts.update({(model, runs): tuple(needed) for runs, needed in needs.items()})
    return trace


def _parts(sizes: dict[AskedLayers, int]) -> Iterator[tuple[tuple[AskedLayers, ...], int]]:
    """Layers that are always asked for together are one part: its requests, and its size.

    The history has each request's size only, so a request's layers are taken as equal.
    """
    counts = {runs: sum(stop - start for start, stop in runs) for runs in sizes if runs}
    edges = sorted({edge for runs in counts for run in runs for edge in run})
    parts: dict[tuple[AskedLayers, ...], int] = {}
    for start, stop in itertools.pairwise(edges):
        if partial := [runs for runs in counts if includes(runs, start)]:
            narrowest = min(partial, key=counts.__getitem__)
            users = tuple(runs for runs in sizes if includes(runs, start))
            size = sizes[narrowest] * (stop - start) // counts[narrowest]
            parts[users] = parts.get(users, 0) + size
    if None in sizes and (rest := sizes[None] - sum(parts.values())) > 0:
        parts[None,] = rest
    yield from parts.items() or [(tuple(sizes), 0)]
