"""Getting a model out of the cache: its own files, or a selection as safetensors."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from preheat._cache import filling
from preheat._cache.files import drafts
from preheat._cache.files.destination import Destination
from preheat._cache.opened import Opened
from preheat._errors import NoSpaceError, UsageError, warn
from preheat._formats.names import name_of
from preheat._model import Use, fill, pieces_of
from preheat._origins import Source, parse_destination
from preheat._selection import Selection
from preheat._spans import Spans
from preheat._store import DiskStore
from preheat._transfer import Work

_SUFFIX = ".safetensors"


def export(
    opened: Opened,
    dest: str | os.PathLike[str],
    selection: Selection,
    work: Work,
    *,
    link: bool,
    force: bool = False,
) -> Path:
    """Returns `dest`. A file there with other contents is replaced only with `force`."""
    place = parse_destination(dest)
    if place.scheme != "local" or place.path:
        raise UsageError("Export to a local folder. `preheat split` writes a layer a file.")
    if link:
        _check_linkable(opened, selection)
    result, lone = Path(place.base), ""
    if not selection.is_all and result.suffix == _SUFFIX and not result.is_dir():
        place, lone = replace(place, base=str(result.parent)), result.name
    to = Destination(place, work, force=force)
    files = filling.whole_files(opened, work)
    spare = {} if opened.is_local else {f.key: Spans([(0, f.size)]) for f in files}
    try:
        with opened.home.store.lease(spare if selection.is_all else ()):
            if selection.is_all:
                others = opened.restarting(lambda: _whole(opened, to, work, link=link))
            else:
                others = opened.restarting(lambda: _selected(opened, selection, to, lone, work))
    finally:
        opened.settle(spare)
    if others and not lone:
        _warn_of_others(place, others)
    return result


def _check_linkable(opened: Opened, selection: Selection) -> None:
    if not selection.is_all:
        raise UsageError("A selection is written as a new file, so it cannot be linked.")
    if opened.is_local or not isinstance(opened.home.store, DiskStore):
        raise UsageError("Only files in the disk store can be linked. Export a copy instead.")


def _warn_of_others(place: Source, others: list[str]) -> None:
    warn(
        f"{place.base} also holds other weights ({others[0]}), which a program may take instead "
        "of those exported."
    )


def _may_keep(opened: Opened) -> bool:
    """Whether to go through the store, so that an export that is cut short can resume."""
    store = opened.home.store
    return not opened.is_local and isinstance(store, DiskStore) and store.writable


def _whole(opened: Opened, to: Destination, work: Work, *, link: bool) -> list[str]:
    files = filling.whole_files(opened, work)
    others = to.check({drafts.name_in_folder(opened, file): file.size for file in files})
    if link or _may_keep(opened):
        with contextlib.nullcontext() if link else contextlib.suppress(NoSpaceError):
            filling.fill_whole(opened, work)
    if link:
        with to.writing(0), to.explained():
            for file in files:
                staged = to.staged(drafts.name_in_folder(opened, file))
                if data := filling.data_of(opened.supply, file):
                    os.link(data, staged)
                    with contextlib.suppress(OSError):  # it may be another user's
                        staged.chmod(staged.stat().st_mode & 0o444)
                else:
                    staged.touch(0o444)
    else:
        drafts.write(opened.supply, drafts.originals(opened, files, work), to, work)
    opened.used(Use(None, work.progress))
    return others


def _selected(
    opened: Opened, selection: Selection, to: Destination, lone: str, work: Work
) -> list[str]:
    picked = opened.checkpoint(work).pick(selection, work)
    tensors = [(layout, info) for layout, infos in picked.files.items() for info in infos]
    new = [drafts.safetensors(lone or weights_name(opened), tensors)]
    if not lone:
        new += drafts.companions(opened, work)
    others = to.check({draft.path: draft.size for draft in new})
    if _may_keep(opened):
        with contextlib.suppress(NoSpaceError):
            fill(opened.supply, pieces_of(picked), work)
    drafts.write(opened.supply, new, to, work)
    opened.used(Use(picked.layers, work.progress))
    return others


def weights_name(opened: Opened) -> str:
    """The name under which the model's own library looks for safetensors weights."""
    first = name_of(opened.choice.index or opened.choice.weights[0])
    stem = next((s for s in ("diffusion_pytorch_model", "adapter_model") if s in first), "model")
    return stem + _SUFFIX
