"""What keeps vLLM's reload from leaving old weights among the new.

The reload stands an empty (meta) parameter in for each real one, whose loader collects the tensors
for its layer. A layer whose loaders collect nothing keeps its weights, with only a line in the log.
"""

import functools
import traceback
from collections import defaultdict
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Tie = list[tuple[Any, str]]
"""The layers that share a parameter, each with its name for it."""

_COLLECTOR = "online_process_loader"


def ties_in(model: Any) -> list[Tie]:
    """Of a model that is not yet loaded: packing may replace a parameter."""
    holders: defaultdict[int, Tie] = defaultdict(list)
    for layer in model.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            holders[id(parameter)].append((layer, name))
    return [tie for tie in holders.values() if len(tie) > 1]


def load_together(tie: Tie) -> None:
    """Have all layers of a tie collect what one is given: a head may compute from a packed copy."""
    parameters = [getattr(layer, name) for layer, name in tie]
    loaders = [(each, each.weight_loader) for each in parameters if each.is_meta]
    for parameter, own in loaders:
        if not isinstance(own, functools.partial):  # as it is after an earlier reload
            together = functools.partial(_load_each, loaders)
            parameter.weight_loader = functools.update_wrapper(together, own)  # vLLM unwraps it


def _load_each(loaders: list[tuple[Any, Any]], _: Any, *arguments: Any, **options: Any) -> Any:
    results = [load(parameter, *arguments, **options) for parameter, load in loaders]
    return results[0]


class LostWeightGuard(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Ends a reload in which the model copies a weight straight into an empty parameter."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and args[0].is_meta and not args[1].is_meta:
            callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
            if _COLLECTOR not in callers:
                # No `Error`, after which a program may go on with the old weights.
                raise RuntimeError(
                    "vLLM cannot replace all of this model's weights in place, and has replaced "
                    "some. Restart the engine to serve the new version."
                )
        return func(*args, **(kwargs or {}))
