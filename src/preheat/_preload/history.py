"""A cache's own history, as a trace."""

import itertools
from collections.abc import Hashable, Iterator, Sequence

from preheat._cache.history import Request, includes
from preheat._errors import NotFoundError
from preheat._preload.trace import Trace

Runs = tuple[tuple[int, int], ...] | None


def trace_of(history: Sequence[Request]) -> Trace:
    requests = sorted((r for r in history if not r.ahead), key=lambda request: request.time)
    if not requests:
        raise NotFoundError("The cache has no history yet. Load some models, or give a trace file.")
    asked: dict[str, dict[Runs, int]] = {}
    for request in requests:
        sizes = asked.setdefault(request.model, {})
        sizes[request.layers] = max(sizes.get(request.layers, 0), request.size)
    trace = Trace([(request.time, request.item) for request in requests], {}, {})
    for model, sizes in asked.items():
        needs: dict[Runs, list[Hashable]] = {runs: [] for runs in sizes}
        for number, (users, size) in enumerate(_parts(sizes)):
            trace.sizes[model, number] = size
            for runs in users:
                needs[runs].append((model, number))
        trace.parts.update({(model, runs): tuple(parts) for runs, parts in needs.items()})
    return trace


def _parts(sizes: dict[Runs, int]) -> Iterator[tuple[tuple[Runs, ...], int]]:
    """Layers that are always asked for together are one part: its requests, and its size.

    The history has each request's size only, so a request's layers are taken as equal.
    """
    counts = {runs: sum(stop - start for start, stop in runs) for runs in sizes if runs}
    edges = sorted({edge for runs in counts for run in runs for edge in run})
    parts: dict[tuple[Runs, ...], int] = {}
    for start, stop in itertools.pairwise(edges):
        if partial := [runs for runs in counts if includes(runs, start)]:
            narrowest = min(partial, key=counts.__getitem__)
            users = tuple(runs for runs in sizes if includes(runs, start))
            size = sizes[narrowest] * (stop - start) // counts[narrowest]
            parts[users] = parts.get(users, 0) + size
    if None in sizes and (rest := sizes[None] - sum(parts.values())) > 0:
        parts[None,] = rest
    yield from parts.items() or [(tuple(sizes), 0)]
