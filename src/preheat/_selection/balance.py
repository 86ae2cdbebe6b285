"""Cuts a row of weights into contiguous runs whose heaviest is as light as can be."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Sequence


def balance(weights: Sequence[int], parts: int) -> list[int]:
    """The `parts + 1` edges of the runs, none empty. All in integers, so every node agrees."""
    count = len(weights)
    sums = [0, *itertools.accumulate(weights)]
    cap, enough = max(weights), sums[-1]
    while cap < enough:
        middle = (cap + enough) // 2
        if _earliest(sums, middle, parts)[-1] == 0:
            enough = middle
        else:
            cap = middle + 1

    # Many cuts stay under the cap. Take those nearest an even share of what is left.
    earliest = _earliest(sums, cap, parts)
    edges = [0]
    for after in range(parts - 1, 0, -1):
        start = edges[-1]
        left = sums[-1] - sums[start]
        # A last weight that is over its share (it holds the head) leaves less for the others.
        even = sums[start] + min(left // (after + 1), (left - weights[-1]) // after)
        edge = bisect_left(sums, even, start)
        if edge > start and even - sums[edge - 1] < sums[edge] - even:
            edge -= 1
        lowest = max(start + 1, earliest[after])
        highest = min(count - after, bisect_right(sums, sums[start] + cap) - 1)
        edges.append(min(max(edge, lowest), highest))
    return [*edges, count]


def _earliest(sums: list[int], cap: int, parts: int) -> list[int]:
    """For 0 to `parts` runs under `cap`: the first weight from which they reach the end."""
    starts = [len(sums) - 1]
    for _ in range(parts):
        starts.append(bisect_left(sums, sums[starts[-1]] - cap))
    return starts
