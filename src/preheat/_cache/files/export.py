"""Getting a model out of the cache: its own files, or a selection as safetensors."""

import contextlib
import os
from pathlib import Path

from preheat._cache import filling, folders
from preheat._cache.files import drafts
from preheat._cache.files.destination import Destination
from preheat._cache.opened import OpenedModel
from preheat._cache.settings import path_text
from preheat._errors import NoSpaceError, UsageError, warn
from preheat._formats.names import has_header, name_of, suffix
from preheat._formats.pulling import FileFilter
from preheat._manifest import File
from preheat._model import Use, wants_of
from preheat._origins import Source, parse_destination
from preheat._origins.source import TEMPLATE
from preheat._selection import Selection
from preheat._transfer import CallContext, spans_of

_SUFFIX = ".safetensors"


def export(
    opened: OpenedModel,
    dest: str | os.PathLike[str],
    selection: Selection,
    wanted: FileFilter,
    call: CallContext,
    *,
    link: bool,
    force: bool,
) -> Path:
    """Returns `dest`. A file there with other contents is replaced only with `force`."""
    place, lone = _place(path_text(dest, what="The destination"))
    if lone and any(wanted):
        raise UsageError(f"all, include and exclude choose a folder's files, and {lone} is one.")
    only = _only_file(opened, lone, call) if lone else None
    is_original = selection.is_all and (not lone or only is not None)
    if lone and not is_original and suffix(lone) != _SUFFIX:
        raise UsageError(
            f"Cannot write {lone}: a GGUF file is exported only whole, from a source that is one "
            f"GGUF file. Give a folder, or a name that ends in {_SUFFIX}."
        )
    if link:
        _check_linkable(opened, is_original=is_original)
    to = Destination(place, call, force=force)

    def write(files: list[File]) -> list[str]:
        spare = {} if opened.is_local else spans_of(files)
        try:
            with opened.core.lease(spare if selection.is_all else ()):
                if is_original:
                    return opened.restarting(
                        lambda: _whole(opened, files, to, lone, call, link=link)
                    )
                return opened.restarting(lambda: _selected(opened, selection, to, lone, call))
        finally:
            opened.settle(spare)

    if is_original and not lone:
        others = filling.with_whole_files(opened, call, wanted, write)
    else:
        opened.checkpoint(call)
        others = write([only] if only else [opened.content.files[p] for p in opened.record.paths])
    if others and not lone:
        _warn_of_others(place, others)
    return Path(place.base, lone)


def _place(dest: str) -> tuple[Source, str]:
    """The folder to write to, and the file's name if `dest` is that of one weights file."""
    folder, name = os.path.split(dest)
    if not has_header(name) or TEMPLATE in name or os.path.isdir(os.path.expanduser(dest)):
        place, name = parse_destination(dest), ""
    else:
        place = parse_destination(folder or ".")
    if place.scheme != "local" or place.path:
        raise UsageError("Export to a local folder. `preheat split` writes a layer a file.")
    return place, name


def _only_file(opened: OpenedModel, name: str, call: CallContext) -> File | None:
    """The model's weights file, if it has just one, in the format that `name` says."""
    paths = opened.checkpoint(call).shards.paths
    is_one = len(paths) == 1 and suffix(paths[0]) == suffix(name)
    return opened.content.files[paths[0]] if is_one else None


def _check_linkable(opened: OpenedModel, *, is_original: bool) -> None:
    if not is_original:
        raise UsageError("A selection is written as a new file, so it cannot be linked.")
    if opened.is_local or not opened.is_on_disk:
        raise UsageError("Only files in the disk store can be linked. Export a copy instead.")


def _warn_of_others(place: Source, others: list[str]) -> None:
    warn(
        f"{place.base} also holds other weights ({others[0]}), which a program may take instead "
        "of those exported."
    )


def _whole(
    opened: OpenedModel,
    files: list[File],
    to: Destination,
    lone: str,
    call: CallContext,
    *,
    link: bool,
) -> list[str]:
    names = [lone or drafts.name_in_folder(opened, file) for file in files]
    others = to.check({name: file.size for name, file in zip(names, files, strict=True)})
    if link or opened.content.keeps_files:  # so that an export that is cut short can resume
        with contextlib.nullcontext() if link else contextlib.suppress(NoSpaceError):
            filling.fill_whole(opened, files, call)
    if link:
        with to.writing(0), to.explained():
            for name, file in zip(names, files, strict=True):
                data = opened.content.path(file)
                folders.link_or_copy(file.path, data, to.staged(name))
    else:
        new = drafts.originals(opened, files, call)
        drafts.write(opened.content, [new[0]._replace(path=lone)] if lone else new, to, call)
    opened.used(Use(None, call.progress))
    return others


def _selected(
    opened: OpenedModel, selection: Selection, to: Destination, lone: str, call: CallContext
) -> list[str]:
    picked = opened.checkpoint(call).pick(selection, call)
    new = [drafts.safetensors(lone or weights_name(opened), picked.located())]
    _spare_source(opened, Path(to.place.base, new[0].path))
    if not lone:
        new += drafts.companions(opened, call)
    others = to.check({draft.path: draft.size for draft in new})
    if opened.content.keeps_files:
        with contextlib.suppress(NoSpaceError):
            opened.content.fill(wants_of(picked), call)
    drafts.write(opened.content, new, to, call)
    opened.used(Use(picked.layers, call.progress))
    return others


def _spare_source(opened: OpenedModel, target: Path) -> None:
    """Not even `force` lets a part of a model take the place of the whole."""
    local = opened.content.local
    for path in opened.record.paths:
        with contextlib.suppress(OSError):
            if local and target.samefile(local(opened.content.files[path])):
                raise UsageError(f"{target} is one of the source's own files. Export elsewhere.")


def weights_name(opened: OpenedModel) -> str:
    """The name under which the model's own library looks for safetensors weights."""
    first = name_of(opened.choice.index or opened.choice.weights[0])
    stem = next((s for s in ("diffusion_pytorch_model", "adapter_model") if s in first), "model")
    return stem + _SUFFIX
