"""Which of a torch module's tensors each of a checkpoint's is for."""

import copy
import functools
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from preheat._errors import FormatError, FrameworkError
from preheat._units import shown

NewValue = Callable[[], Any]
"""Gives a tensor. One that is put together from several is made only while it is needed."""

# What torch.compile, activation checkpointing and FSDP add to names.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PARALLEL = "module."  # DistributedDataParallel's and DataParallel's
# Constants that older versions of transformers saved, and that it now works out.
_ONCE_SAVED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


class TensorNames:
    """A module's tensors by name, and the names that checkpoints have for them."""

    def __init__(self, module: Any) -> None:
        state = module.state_dict(keep_vars=True)
        self.state: dict[str, Any] = {n: t for n, t in state.items() if torch.is_tensor(t)}
        self._bare = {name: bare for bare, name in _by_bare_name(self.state).items()}
        self._pretrained = _pretrained_in(module)

    def translate(self, tensors: Mapping[str, Any]) -> dict[str, NewValue]:
        """By the module's names. Names that it lacks stay. Tied names have the same function."""
        own = {bare: name for name, bare in self._bare.items()}
        given = {bare: tensors[name] for bare, name in _by_bare_name(tensors).items()}
        if tensors.keys() <= self.state.keys():
            given = {self._bare[name]: tensor for name, tensor in tensors.items()}
        getters = {id(tensor): _constant(tensor) for tensor in given.values()}
        values = {name: getters[id(tensor)] for name, tensor in given.items()}
        if (model := self._pretrained) is not None:
            shapes = {bare: self.state[name].shape for bare, name in own.items()}
            # Where all fits, it is such a model's own state_dict(), and has been converted.
            if any(shapes.get(name) != tensor.shape for name, tensor in given.items()):
                values = _converted(model, values, own)
            # A tie that the config declares may be undone in the module, as by `assign=True`.
            for tied, stored in getattr(model, "all_tied_weights_keys", {}).items():
                if tied in own and stored in values:
                    values.setdefault(tied, values[stored])
        return {own.get(name, name): value for name, value in values.items()}

    def may_lack(self, name: str) -> bool:
        """Whether the module says that checkpoints leave this out."""
        return self._is_listed(self._bare[name], "_keys_to_ignore_on_load_missing")

    def may_skip(self, name: str) -> bool:
        """Whether the module says that it has no use for this."""
        return self._is_listed(name, "_keys_to_ignore_on_load_unexpected", *_ONCE_SAVED)

    def _is_listed(self, name: str, attribute: str, *more: str) -> bool:
        if self._pretrained is None:
            return False
        patterns = getattr(self._pretrained, attribute, None) or ()
        return any(re.search(pattern, name) for pattern in (*patterns, *more))


def _by_bare_name(names: Collection[str]) -> dict[str, str]:
    """Each name, by what it is without wrappers."""
    bare = {_WRAPPERS.sub("", name): name for name in names}
    while bare and all(name.startswith(_PARALLEL) for name in bare):
        bare = {short.removeprefix(_PARALLEL): name for short, name in bare.items()}
    return bare if len(bare) == len(names) else {name: name for name in names}


def _constant(tensor: Any) -> NewValue:
    return lambda: tensor


def _pretrained_in(module: Any) -> Any:
    """The transformers model that a module is or wraps, if any."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    while module is not None and not isinstance(module, kind):
        children = dict(module.named_children())
        name = next(iter(children)) + "." if len(children) == 1 else ""
        is_wrapper = name == _PARALLEL or _WRAPPERS.fullmatch(name)
        module = children[name[:-1]] if is_wrapper else None
    return module


def _converted(
    model: Any, values: Mapping[str, NewValue], own: Mapping[str, str]
) -> dict[str, NewValue]:
    """As transformers reads a checkpoint: with its prefixes, renamings and fused experts."""
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        rename = functools.partial(
            loading.rename_source_key,
            base_model_prefix=model.base_model_prefix,
            meta_state_dict=dict(own),
        )
        names = sorted(values, key=loading.dot_natural_key)
    except (ImportError, AttributeError) as error:
        raise FrameworkError(
            f"Preheat cannot ask this version of transformers for its names of tensors ({error}). "
            "Upgrade both, or push the model's own state_dict()."
        ) from error

    found: dict[str, NewValue] = {}
    groups: dict[str, list[tuple[str, str]]] = {}

    def add(name: str, value: NewValue) -> None:
        if found.setdefault(name, value) is not value:
            raise FormatError(f"Two of the source's tensors stand for {shown(name)}. Remove one.")

    def convert(first: str, *, on_meta: bool = False) -> dict[str, Any]:
        members = groups[first]
        rule = copy.deepcopy(next(it for it in converters if members[0][1] in it.source_patterns))
        for name, pattern in members:
            tensor = values[name]()
            rule.add_tensor(first, name, pattern, tensor.to("meta") if on_meta else tensor)
        made = rule.convert(first, model=model, config=model.config)
        return {name: it[0] if isinstance(it, list) else it for name, it in made.items()}

    for name in names:
        new, pattern = rename(name, renamings, converters)
        if new not in own:
            new, pattern = rename(name, [], [])
        if pattern is None:
            add(new, values[name])
        else:
            groups.setdefault(new, []).append((name, pattern))
    for first in groups:
        for name in convert(first, on_meta=True):
            add(name, functools.partial(lambda first, name: convert(first)[name], first, name))
    return found
