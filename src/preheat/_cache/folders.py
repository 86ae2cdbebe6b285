"""The folders that `pull` gives out: hard links to complete weights, and copies of the rest.

Also what a kill or a power cut leaves in a disk store, and nothing names.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from preheat._cache.catalog import ModelRecord
from preheat._errors import StoreError, UsageError, warn
from preheat._formats import is_weights
from preheat._store import DiskStore, FileStore
from preheat._system import disk

_ID_LENGTH = 12
_LARGEST_COPY = 64 << 20  # twice the largest tokenizers
ABANDONED = 600.0
"""Seconds after which a temporary file is no live writer's."""


def is_copied(path: str, size: int) -> bool:
    """Whether each folder has its own copy of this file: people edit configs and templates."""
    return size <= _LARGEST_COPY and not is_weights(path)


def on_disk(store: FileStore) -> DiskStore:
    if not isinstance(store, DiskStore):
        raise UsageError("Only the disk store has folders to give out. Use `export` with this one.")
    return store


def folder_for(store: DiskStore, record: ModelRecord) -> Path:
    # Some libraries guess from a folder's name, and some import code by it: no dots.
    name = record.name.partition("?")[0].rstrip("/").rpartition("/")[2]
    slug = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80].strip("-") or "model"
    return store.root / "pulled" / f"{slug}-{record.id[:_ID_LENGTH]}"


def pulled_folder(store: FileStore, record: ModelRecord) -> Path | None:
    if isinstance(store, DiskStore) and os.path.isdir(folder := folder_for(store, record)):
        return folder
    return None


def stale_links(
    folder: Path, files: Mapping[str, Path | None], *, allow_copies: bool = False
) -> list[str]:
    """The paths in `folder` that are not these files of the store. None is an empty file.

    A cache that was copied without its hard links has copies, which take reading to tell.
    """

    def is_sound(path: str, data: Path | None) -> bool:
        try:
            status = os.stat(folder / path)
            if data is None:
                return not status.st_size
            is_copy = is_copied(path, data.stat().st_size)
            if os.path.samestat(status, data.stat()):
                return allow_copies or not is_copy
            return (allow_copies or is_copy) and is_equal(folder / path, data)
        except OSError:
            return False

    return [path for path, data in files.items() if not is_sound(path, data)]


def is_equal(one: Path, other: Path) -> bool:
    """Not `filecmp`, which remembers its answers."""
    with one.open("rb") as first, other.open("rb") as second:
        while (chunk := first.read(1 << 20)) == second.read(1 << 20):
            if not chunk:
                return True
    return False


def publish(store: DiskStore, folder: Path, files: Mapping[str, Path | None]) -> None:
    """Make the folder appear whole, or mend it a file at a time."""
    if not store.writable:
        if not stale_links(folder, files, allow_copies=True):
            return
        raise StoreError(
            f"{store.unwritable}, so no folder "
            "can be made in it. Use `preheat export`, or pull the model where it can."
        )
    with disk.explained(store.root), store.lease([store.NAMING]):
        if not folder.is_dir():
            temporary = disk.temporary_name(folder)
            try:
                _link_all(store, temporary, files)
                with contextlib.suppress(OSError):  # another pull may have got there first
                    temporary.rename(folder)
            finally:
                shutil.rmtree(temporary, ignore_errors=True)
            store.tally.note(_paths_in(folder))
            folder.stat()
            disk.sync_path(folder.parent)
            disk.sync_path(store.root)
        relink(store, folder, files)


def relink(store: DiskStore, folder: Path, files: Mapping[str, Path | None]) -> None:
    if stale := {path: files[path] for path in stale_links(folder, files)}:
        warn_of_edits(folder, stale)
        _link_all(store, folder, stale)
        store.tally.note(_paths_in(folder))


def warn_of_edits(folder: Path, files: Mapping[str, Path | None]) -> None:
    """Before a folder's own copies of these files are replaced."""
    own = {
        path: data
        for path, data in files.items()
        if is_copied(path, data.stat().st_size if data else 0) and (folder / path).exists()
    }
    for path in stale_links(folder, own, allow_copies=True):
        warn(f"{folder / path} was damaged or edited, and is the origin's again. Edit an export.")


def _paths_in(folder: Path) -> list[Path]:
    return [folder, *folder.rglob("*")]


def _link_all(store: DiskStore, folder: Path, files: Mapping[str, Path | None]) -> None:
    for path, data in files.items():
        target = folder / path
        store.folder.mkdir(target.parent)
        temporary = disk.temporary_name(target)
        try:
            try:
                link_or_copy(path, data, temporary)
            except OSError as error:
                if not data or isinstance(error, FileNotFoundError) or error.errno in disk.FULL:
                    raise
                if is_copied(path, data.stat().st_size):
                    raise
                temporary.symlink_to(data)  # no hard links here, or to another account's file
            store.folder.share(temporary)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    for parent in {(folder / path).parent for path in files}:
        disk.sync_path(parent)


def link_or_copy(path: str, data: Path | None, target: Path) -> None:
    """Make `target` a read-only file that holds `data`, which is the store's copy of `path`."""
    if data is None:
        target.touch(0o444)
    elif is_copied(path, data.stat().st_size):
        shutil.copyfile(data, target)
        target.chmod(data.stat().st_mode & 0o444)
        disk.sync_path(target)
    else:
        link_read_only(data, target)


def link_read_only(data: Path, target: Path) -> None:
    with contextlib.suppress(OSError):  # so that a program that saves in place is stopped
        data.chmod(data.stat().st_mode & 0o444)
    os.link(data, target)


def withdraw(store: FileStore, folder: Path) -> None:
    """Take a folder away in one step."""
    temporary, paths = disk.temporary_name(folder), _paths_in(folder)
    with disk.explained(folder), contextlib.suppress(FileNotFoundError):
        folder.rename(temporary)
    shutil.rmtree(temporary, ignore_errors=True)
    if isinstance(store, DiskStore):
        store.tally.note(paths)


def find_strays(store: FileStore, model_ids: Iterable[str]) -> list[Path]:
    """Files and folders that nothing names."""
    if not isinstance(store, DiskStore):
        return []
    owned, unowned = {model_id[:_ID_LENGTH] for model_id in model_ids}, set()
    with contextlib.suppress(OSError):
        for name in os.listdir(store.root / "pulled"):
            ending = name.rpartition("-")[2]
            if ending not in owned and re.fullmatch(f".*-[0-9a-f]{{{_ID_LENGTH}}}", name):
                unowned.add(store.root / "pulled" / name)
    leftovers = store.leftovers()
    # What was left over both before and after a moment when no one was at work is no one's.
    is_at_work = store.is_leased(store.NAMING)
    leftovers = list(set(leftovers).intersection(store.leftovers() if leftovers else ()))
    strays = []
    for path in (*leftovers, *unowned):
        with contextlib.suppress(OSError):
            is_old = path.lstat().st_mtime < time.time() - ABANDONED
            # A writer whose new and empty mirror is taken just makes another.
            is_folder = path.parent.name == "pulled" and path.is_dir()
            is_dead = not is_at_work and (is_folder or path.suffix == ".data")
            if is_old or (is_dead and path not in unowned):
                strays.append(path)
    return strays


def remove_strays(store: FileStore, strays: Iterable[Path]) -> None:
    for path in strays:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            with contextlib.suppress(OSError):
                path.unlink()
        store.recount()


def room_of(path: Path) -> int:
    """The bytes that removing a file or a folder frees."""
    room = 0
    for each in path.rglob("*") if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            status = os.lstat(each)
            room += status.st_blocks * 512 * (status.st_nlink == 1)
    return room
