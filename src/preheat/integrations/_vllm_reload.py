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


def why_not_reloadable(model: Any, model_config: Any) -> str | None:
    """Some models have weights that a reload never comes near."""
    if model_config.runner_type != "generate":  # a pooler reads its own files, once
        return "Only a model that generates can be reloaded. Restart the engine."
    if hasattr(model, "process_weights_after_loading"):
        return "This model derives weights that vLLM does not reload. Restart the engine."
    return None


def keep_ties(model: Any) -> None:
    """Make each later load see the ties that the model has now, before packing replaces any."""
    holders: defaultdict[int, Tie] = defaultdict(list)
    for layer in model.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            holders[id(parameter)].append((layer, name))
    ties, load_weights = [tie for tie in holders.values() if len(tie) > 1], model.load_weights

    def load_tied(*arguments: Any, **options: Any) -> Any:
        for tie in ties:
            _tie_again([(layer, name) for layer, name in tie if getattr(layer, name).is_meta])
        return load_weights(*arguments, **options)

    model.load_weights = load_tied


def _tie_again(tie: Tie) -> None:
    """Share one empty parameter, so that the model takes the same tensor for it as at first.

    Every layer collects that tensor, since a head may compute from a packed copy.
    """
    if len(tie) < 2:
        return
    parameters = [getattr(layer, name) for layer, name in tie]
    shared = parameters[0]
    if not isinstance(own := shared.weight_loader, functools.partial):  # else a reload did this
        together = functools.partial(_load_each, [(it, it.weight_loader) for it in parameters])
        shared.weight_loader = functools.update_wrapper(together, own)  # vLLM unwraps it
    for layer, name in tie:
        setattr(layer, name, shared)


def _load_each(loaders: list[tuple[Any, Any]], _: Any, *arguments: Any, **options: Any) -> Any:
    results = [load(parameter, *arguments, **options) for parameter, load in loaders]
    return results[0]


class LostWeightGuard(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Ends a reload in which the model turns a weight into an empty tensor, past the loaders."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_empty = isinstance(result, torch.Tensor) and result.is_meta
        if is_empty and any(isinstance(it, torch.Tensor) and not it.is_meta for it in args):
            callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
            if _COLLECTOR not in callers:
                # No `Error`, after which a program may go on with the old weights.
                raise RuntimeError(
                    "vLLM cannot replace all of this model's weights in place, and has replaced "
                    "some. Restart the engine to serve the new version."
                )
        return result
