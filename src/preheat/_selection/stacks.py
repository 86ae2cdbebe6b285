"""Finds the numbered stacks among a model's tensor names, and cuts one into stages."""

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from preheat._errors import UsageError
from preheat._units import shown

Stack = dict[int, list[str]]
"""Tensor names by layer, in numeric order."""

# A name's first number is its layer's; later ones count experts and sublayers.
_NUMBER = re.compile(r"(?:^|[./])([0-9]{1,6})(?:[./]|\Z)")
_WORD = r"(?:layers?|blocks?|blk|\bh)"
_LAYER_WORD = re.compile(_WORD + r"\Z")
_NUMBER_AFTER_WORD = re.compile(rf"{_WORD}[._/]([0-9]{{1,6}})(?:[._/]|\Z)")


class Grouping(NamedTuple):
    """A model's tensor names, sorted into stacks of layers."""

    stacks: dict[str, Stack]
    """By prefix, which has no separator at its end."""
    loose: list[str]
    """The names that are in no stack."""


def find_stacks(names: Iterable[str]) -> Grouping:
    stacks, loose = _split(names, _NUMBER)
    if not stacks:  # Flax and LoRA files write `layers_3`.
        return _split(loose, _NUMBER_AFTER_WORD)
    for prefix, stack in list(stacks.items()):
        # The lone number in `0.auto_model.encoder.layer.3` is only part of a prefix.
        if len(stack) == 1 and not _LAYER_WORD.search(prefix):
            inner = _split(members(stack), _NUMBER_AFTER_WORD)
            if inner.stacks and not inner.stacks.keys() & stacks.keys():
                del stacks[prefix]
                stacks.update(inner.stacks)
                loose += inner.loose
    return Grouping(stacks, loose)


def given_grouping(names: Sequence[str], numbered: Mapping[str, int]) -> Grouping:
    """The layout of a source with a layer a file. Its main stack, if any is known, comes first."""
    main: Stack = {}
    for name in names:
        if name in numbered:
            main.setdefault(numbered[name], []).append(name)
    outside = find_stacks(name for name in names if name not in numbered)
    if not main:
        return outside
    prefix = next(iter(find_stacks(members(main)).stacks), "")
    # Files outside the stack may hold names with its prefix; those have no layer.
    loose = outside.loose + members(outside.stacks.pop(prefix, {}))
    return Grouping({prefix: dict(sorted(main.items())), **outside.stacks}, loose)


def members(stack: Stack) -> list[str]:
    return [name for layer in stack.values() for name in layer]


def match_stack(wanted: str, stacks: Mapping[str, object]) -> str:
    """The stack with that prefix, or the only one with those words in its prefix."""
    if wanted in stacks:
        return wanted
    found = [prefix for prefix in stacks if f".{wanted}." in f".{prefix}."]
    if len(found) == 1:
        return found[0]
    if found:
        raise UsageError(f"The stack {shown(wanted)} could be any of {listed(found)}. Give one.")
    there = f"Its stacks are {listed(stacks)}." if stacks else "It has no numbered layers."
    raise UsageError(f"The model has no stack {shown(wanted)}. {there}")


def listed(names: Iterable[str], limit: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(shown, names[:limit])) + more


def _split(names: Iterable[str], pattern: re.Pattern[str]) -> Grouping:
    stacks: dict[str, Stack] = {}
    loose: list[str] = []
    head: str | tuple[()] = ()
    layer: list[str] = []
    for name in names:
        # A layer's names mostly come together, and this is far cheaper than a search.
        if name.startswith(head):
            layer.append(name)
        elif match := pattern.search(name):
            start, end = match.span(1)
            stack = stacks.setdefault(name[: max(start - 1, 0)], {})
            layer = stack.setdefault(int(name[start:end]), [])
            layer.append(name)
            head = name[: end + 1] if end < len(name) else ()
        else:
            loose.append(name)
    return Grouping({key: dict(sorted(stacks[key].items())) for key in sorted(stacks)}, loose)


def balance(weights: Sequence[int], parts: int) -> list[int]:
    """The `parts + 1` edges of runs of layers, none empty, whose heaviest is as light as can be.

    All in integers, so every node agrees.
    """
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
