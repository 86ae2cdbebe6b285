"""Tied weights through vLLM's reload.

The reload unties the layers, and prepares only those that it gives a tensor. A layer that computes
from a packed copy, as a tied head does on many CPUs, would keep the old weights.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

Tie = list[tuple[Any, str]]
"""The layers that share a parameter, each with its name for it."""


def ties_in(model: Any) -> list[Tie]:
    """Of a model that is not yet loaded: packing may replace a parameter."""
    holders: defaultdict[int, Tie] = defaultdict(list)
    for layer in model.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            holders[id(parameter)].append((layer, name))
    return [tie for tie in holders.values() if len(tie) > 1]


@contextlib.contextmanager
def loading_together(ties: list[Tie]) -> Iterator[None]:
    """During a reload, what one layer of a tie is given, all are given."""
    with contextlib.ExitStack() as undo:
        for tie in ties:
            parameters = [getattr(layer, name) for layer, name in tie]
            loaders = [(each, each.weight_loader) for each in parameters if each.is_meta]
            for parameter, own in loaders:
                # vLLM knows its loader by name, and unwraps it.
                together = functools.partial(_load_each, loaders)
                parameter.weight_loader = functools.update_wrapper(together, own)
                undo.callback(setattr, parameter, "weight_loader", own)
        yield


def _load_each(loaders: list[tuple[Any, Any]], _: Any, *arguments: Any, **options: Any) -> Any:
    results = [load(parameter, *arguments, **options) for parameter, load in loaders]
    return results[0]
