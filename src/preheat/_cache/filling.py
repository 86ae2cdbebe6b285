"""Fetching to keep: a selection, or the whole model and its folder."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from preheat import _formats
from preheat._cache import folders
from preheat._cache.opened import Opened
from preheat._errors import FormatError, StoreError, UsageError
from preheat._manifest import File
from preheat._model import (
    HEADER_THREADS,
    Picked,
    Piece,
    Use,
    fill,
    pieces_of,
    spans_by_key,
    spans_of,
)
from preheat._selection import Selection
from preheat._spans import Spans
from preheat._store import DiskMirror, DiskStore
from preheat._system.threads import parallel
from preheat._transfer import Layout, Supply, Work, read_layout


def whole_files(opened: Opened, work: Work) -> list[File]:
    """Every file that the model's folder needs."""
    opened.checkpoints(work)
    opened.register()
    return [opened.supply.files[path] for path in opened.record.paths]


def layouts_of(opened: Opened, files: Sequence[File], work: Work) -> dict[str, Layout]:
    """Some of those files by path, each cut into blocks as a load would cut it."""
    paths, layouts = {file.path for file in files}, dict[str, Layout]()
    for checkpoint in opened.checkpoints(work):
        shards = checkpoint.shards
        layouts |= shards.layouts([path for path in shards.paths if path in paths], work)
    rest = [file for file in files if file.path not in layouts]
    threads = HEADER_THREADS if any(_formats.has_header(file.path) for file in rest) else 1
    for layout in parallel(lambda file: layout_of(opened.supply, file, work), rest, threads):
        layouts[layout.file.path] = layout
    return layouts


def layout_of(supply: Supply, file: File, work: Work) -> Layout:
    """Any file's layout. One whose header does not parse is cut as a plain file."""
    try:
        return read_layout(supply, file, work) if _formats.has_header(file.path) else Layout(file)
    except FormatError:
        return Layout(file)


def fill_whole(opened: Opened, files: Sequence[File], work: Work, *, verify: bool = False) -> None:
    """Have the store keep all of these files."""
    supply = opened.supply
    if supply.room is not None:
        supply.room.check(spans_of(files))

    def attempt() -> None:
        layouts = {layout.file.key: layout for layout in layouts_of(opened, files, work).values()}
        fill(supply, [Piece.whole(layout) for layout in layouts.values()], work, verify=verify)

    opened.restarting(attempt)


def fill_selection(
    opened: Opened, selection: Selection, work: Work, *, verify: bool = False, ahead: bool = True
) -> Picked:
    """Have the store keep a selection. If it is fetched `ahead`, no one has asked for it yet."""
    checkpoint, spare = opened.checkpoint(work), dict[str, Spans]()

    def attempt() -> Picked:
        picked = checkpoint.pick(selection, work)
        pieces = pieces_of(picked)
        spare.update(spans_by_key(pieces))
        fill(opened.supply, pieces, work, verify=verify)
        return picked

    try:
        picked = checkpoint.restarting(attempt, work)
        _kept(opened, Use(picked.layers, work.progress), ahead=ahead)
    finally:
        opened.settle(spare)
    return picked


def preload(opened: Opened, selection: Selection, work: Work) -> None:
    """Have the store keep a selection or, given none, all that `pull` would take."""
    if not selection.is_all:
        fill_selection(opened, selection, work)
        return
    files = whole_files(opened, work)
    try:
        fill_whole(opened, files, work)
        _kept(opened, Use(None, work.progress), ahead=True)
    finally:
        opened.settle(spans_of(files))


def _kept(opened: Opened, use: Use, *, ahead: bool) -> None:
    if not opened.is_local:
        opened.used(use, ahead=ahead)
        opened.home.catalog.sync(opened.record, opened.asked)


def pull(opened: Opened, work: Work, *, verify: bool = False, ahead: bool = False) -> Path:
    """The model's folder, with every file whole and checked."""
    store = opened.home.store
    if opened.is_local:
        fill_whole(opened, whole_files(opened, work), work, verify=verify)
        return Path(opened.source.base, opened.choice.folder)
    if not isinstance(store, DiskStore):
        raise UsageError("Only the disk store has folders to give out. Use `export` with this one.")
    files, folder = whole_files(opened, work), folders.folder_for(store, opened.record)
    spare = spans_of(files)
    with store.lease(spare):
        try:
            if opened.supply.room is not None and store.writable:
                _unlink_stale(opened.supply, folder, files)
            fill_whole(opened, files, work, verify=verify)
            _kept(opened, Use(None, work.progress), ahead=ahead)
            folders.publish(store, folder, {f.path: data_of(opened.supply, f) for f in files})
        finally:
            opened.settle(spare)
    return folder / opened.choice.folder


def _unlink_stale(supply: Supply, folder: Path, files: Sequence[File]) -> None:
    """Names of files that the store no longer has would take the budget's room twice."""
    for file in files if folder.is_dir() else ():
        with contextlib.suppress(StoreError):
            if not folders.stale_links(folder, {file.path: data_of(supply, file)}):
                continue
        with contextlib.suppress(OSError):
            (folder / file.path).unlink()


def data_of(supply: Supply, file: File) -> Path | None:
    """Where the disk store has a complete file, or None if it is empty."""
    if not file.size:
        return None
    mirror = supply.take(file)
    try:
        if not isinstance(mirror, DiskMirror) or not mirror.complete:
            raise StoreError(f"{file.path} was removed from the cache just now. Try again.")
        return mirror.path
    finally:
        supply.give(mirror)
