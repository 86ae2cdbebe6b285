"""Writing a model again with a layer a file."""

from dataclasses import replace
from typing import NamedTuple

from preheat import _formats
from preheat._cache import filling
from preheat._cache.files import drafts
from preheat._cache.files.destination import Destination
from preheat._cache.files.drafts import Draft
from preheat._cache.files.export import weights_name
from preheat._cache.opened import OpenedModel
from preheat._errors import Error, FormatError, UsageError
from preheat._formats.names import is_mlc_index
from preheat._formats.pulling import FileFilter
from preheat._manifest import MANIFEST_SUFFIX, File, TensorInfo
from preheat._origins import Source
from preheat._origins.source import TEMPLATE
from preheat._selection import Selection
from preheat._transfer import CallContext, Layout


class Split(NamedTuple):
    """What `split` has written."""

    source: str
    """The template that loads what was written."""
    layers: int
    sizes: dict[str, int]
    """By file."""


def split(opened: OpenedModel, dest: Source, call: CallContext, *, force: bool = False) -> Split:
    """`dest` is a folder or a bucket prefix, or a template in one."""
    if "/" in dest.path or (dest.path and not dest.path.endswith(".safetensors")):
        raise UsageError(
            f"Give a folder to split into, or end it with a file name such as "
            f"model-layer-{TEMPLATE}.safetensors."
        )
    to = Destination(replace(dest, path=""), call, force=force)
    is_checked = False  # a second attempt finds the first one's files in a bucket

    def attempt() -> Split:
        nonlocal is_checked
        groups = _groups(opened, call)
        # mlx-lm and exo pass over the index, and open every model*.safetensors.
        template = dest.path or weights_name(opened).replace(".", f"-{TEMPLATE}.")
        by_file = {template.replace(TEMPLATE, str(name)): found for name, found in groups.items()}
        new = [drafts.safetensors(path, tensors) for path, tensors in by_file.items()]
        held = [(path, info) for path, it in by_file.items() for _, info in drafts.untied(it)[0]]
        weight_map = {info.name: path for path, info in held}
        index = _formats.encode_index(weight_map, sum(info.size for _, info in held))
        new += drafts.originals(opened, _other_files(opened, call), call)
        new.append(Draft(f"{weights_name(opened)}.index.json", index))
        sizes = {draft.path: draft.size for draft in new}
        if not is_checked and (others := to.check(sizes)):
            raise Error(
                f"{dest.base} holds other weights ({others[0]}), which could be taken for part of "
                "this model. Remove them, or split into an empty folder."
            )
        is_checked = True
        drafts.write(opened.content, new, to, call)
        return Split(dest.join(template), sum(type(name) is int for name in groups), sizes)

    try:
        return opened.restarting(attempt)
    finally:
        opened.settle({})


def _other_files(opened: OpenedModel, call: CallContext) -> list[File]:
    """All that a pull takes, less what is cut anew: a VAE or a draft layer goes along whole."""
    cut = {*opened.checkpoint(call).shards.paths, opened.choice.index}
    return [
        file
        for file in filling.whole_files(opened, call, FileFilter())
        if file.path.removesuffix(MANIFEST_SUFFIX) not in cut and not is_mlc_index(file.path)
    ]


def _groups(
    opened: OpenedModel, call: CallContext
) -> dict[int | str, list[tuple[Layout, TensorInfo]]]:
    """The tensors by their file's id: a layer, or the side of the stack that they lie on."""
    checkpoint = opened.checkpoint(call)
    found = {info.name: (it, info) for it, info in checkpoint.pick(Selection(), call).located()}
    architecture = checkpoint.architecture(call)
    if not architecture.layers:
        raise FormatError(f"{opened.asked} has no numbered layers, so there is nothing to split.")
    if odd := next((i for _, i in found.values() if i.dtype not in _formats.BITS), None):
        raise FormatError(
            f"{opened.asked} has tensors of the type {odd.dtype}, which safetensors cannot hold. "
            "It needs no splitting: `--layers` and `--stage` fetch only their own bytes of it."
        )
    groups: dict[int | str, list[tuple[Layout, TensorInfo]]] = {}
    side = "input"
    for name in architecture.select(Selection()):
        if (layer := architecture.layer_of(name)) is not None:
            side = "output"
        groups.setdefault(side if layer is None else layer, []).append(found[name])
    return groups
