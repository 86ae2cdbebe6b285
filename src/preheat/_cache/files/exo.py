"""A model's folder as exo wants it, in the place where exo looks.

exo takes a folder for complete if its index names only files that are there. It then loads every
`model*.safetensors` in it, and leaves a weight that they lack at random without a word.
"""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from preheat import _formats
from preheat._cache import filling
from preheat._cache.files.drafts import untied
from preheat._cache.files.export import export, weights_name
from preheat._cache.opened import OpenedModel
from preheat._errors import Error, FormatError, UsageError
from preheat._formats.names import folder_of, name_of, suffix
from preheat._formats.pulling import FileFilter
from preheat._manifest import TensorInfo
from preheat._origins import Source, parse_source
from preheat._selection import OUTSIDE, Selection
from preheat._system import disk
from preheat._transfer import CallContext
from preheat._units import shown

_WEIGHTS = "model*.safetensors"
_WRITTEN, _ABSENT = "model.safetensors", "model-absent.safetensors"
_MARK = "preheat-source.txt"


def _folder_for(source: Source, name: str | None) -> Path:
    """Where exo looks for the model `name`: by default, the source's own."""
    if name is not None:
        source = parse_source(name if "://" in name else f"hf://{name}")
        if not source.is_repo or source.path or source.revision or source.variant:
            raise UsageError(f"Cannot use {shown(name)} as exo's name for a model. Give ORG/NAME.")
    if not source.is_repo:
        raise UsageError("exo knows a model by its name on the hub. Add --as ORG/NAME.")
    return _models_folder() / source.repo.replace("/", "--")


def _models_folder() -> Path:
    if folder := os.environ.get("EXO_DEFAULT_MODELS_DIR"):
        return Path(folder).expanduser().absolute()
    if home := os.environ.get("EXO_HOME", "" if sys.platform == "linux" else ".exo"):
        return Path.home() / home / "models"
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "exo", "models")


def pull_for_exo(
    opened: OpenedModel,
    name: str | None,
    selection: Selection,
    wanted: FileFilter,
    call: CallContext,
    *,
    verify: bool = False,
) -> Path:
    """The folder of the whole model, or of what a node with the selection's layers needs."""
    folder = _folder_for(opened.source, name)
    _check(opened, folder, selection, call)
    checkpoint = opened.checkpoint(call)
    if not selection.is_all:
        # Every node runs the embedding, the final norm and the head, whichever layers it has.
        layers = set(checkpoint.architecture(call).layers_for(selection)) - {OUTSIDE}
        selection = Selection.of(layers=[*sorted(layers), "outside"])
    if verify:
        filling.fill_selection(opened, selection, call, verify=True)
    whole = checkpoint.pick(Selection(), call)
    files = whole.files
    is_plain = all(
        fnmatchcase(name_of(it.file.path), _WEIGHTS)
        and folder_of(it.file.path) == opened.choice.folder
        and len(infos) == len(it.tensors)
        for it, infos in files.items()
    )
    if selection.is_all and not is_plain:  # exo would pass over some of these files, or mix them
        selection, wanted = replace(selection, names=("*",)), FileFilter()

    draft = disk.temporary_name(folder)
    try:
        with disk.explained(folder.parent):
            draft.mkdir(parents=True)
        link = selection.is_all and _can_link(opened, draft)
        export(opened, draft, selection, wanted, call, link=link, force=False)
        with disk.explained(folder.parent):
            every = [(it, info) for it, infos in files.items() for info in infos]
            if selection.is_all:
                weight_map = {info.name: name_of(it.file.path) for it, info in every}
            else:
                held, ties = untied(checkpoint.pick(selection, call).located())
                weight_map = {info.name: _WRITTEN for _, info in held}
                written = weight_map.keys() | ties.keys()
                absent = [info for _, info in whole.located() if info.name not in written]
                weight_map |= _write_absent(draft, absent)
            (draft / _MARK).write_text(f"{opened.source}\n")
            _write_index(draft, weight_map, sum(info.size for _, info in every))
            _swap(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def _check(opened: OpenedModel, folder: Path, selection: Selection, call: CallContext) -> None:
    if selection.names is not None or selection.stack is not None:
        raise UsageError("exo runs whole layers of the main stack. Give --layers, or no selection.")
    paths = opened.checkpoint(call).shards.paths
    if weights_name(opened) != _WRITTEN or any(suffix(path) != ".safetensors" for path in paths):
        raise FormatError(
            f"{opened.asked} is not a language model in safetensors, as --exo needs. "
            "For another kind, let exo download it through a server, with HF_ENDPOINT."
        )
    with disk.explained(folder):
        has_weights = any(_formats.is_weights(path.name) for path in folder.rglob("*"))
        if has_weights and not (folder / _MARK).exists():
            raise Error(
                f"{folder} holds weights that Preheat did not put there. Nothing was replaced.\n"
                "Delete the model in exo first, or remove that folder."
            )


def _can_link(opened: OpenedModel, folder: Path) -> bool:
    if opened.is_local or not opened.is_on_disk or not opened.content.keeps_files:
        return False
    with disk.explained(opened.core.settings.path):
        return folder.stat().st_dev == opened.core.settings.path.stat().st_dev


def _write_absent(folder: Path, infos: Sequence[TensorInfo]) -> dict[str, str]:
    """Other nodes' tensors, each with no elements: running one is then an error, not a guess.

    Their names are needed too, since mlx-lm tells from layer 0's how to read the others.
    """
    empty = [msgspec.structs.replace(i, shape=(0, *i.shape[1:]), size=0) for i in infos]
    if empty:
        (folder / _ABSENT).write_bytes(_formats.safetensors_header(empty, {"format": "pt"}))
    return {info.name: _ABSENT for info in empty}


def _write_index(folder: Path, weight_map: dict[str, str], size: int) -> None:
    """The model's own may be missing, or lack the `metadata` that exo insists on."""
    others = set(folder.glob(_WEIGHTS)) - {folder / it for it in set(weight_map.values())}
    for path in (*others, *folder.rglob("*.safetensors.index.json")):
        path.unlink()
    (folder / f"{_WRITTEN}.index.json").write_bytes(_formats.encode_index(weight_map, size))
    for path in (*folder.iterdir(), folder):
        disk.sync_path(path)


def _swap(new: Path, folder: Path) -> None:
    """exo sees the old folder, none or the new one, and never files of both."""
    old = disk.temporary_name(folder)
    try:
        if os.path.lexists(folder):
            folder.rename(old)
        new.rename(folder)
        disk.sync_path(folder.parent)
    finally:
        if old.is_symlink():
            old.unlink()
        shutil.rmtree(old, ignore_errors=True)
