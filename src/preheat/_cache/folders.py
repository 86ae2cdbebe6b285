"""The folders that `pull` gives out: hard links to complete files, under their own names."""

import contextlib
import filecmp
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from preheat._cache.catalog import ModelRecord
from preheat._errors import StoreError
from preheat._store import DiskStore, FileStore
from preheat._system import disk

ID_LENGTH = 12


def folder_for(store: DiskStore, record: ModelRecord) -> Path:
    # Some libraries guess from a folder's name, and some import code by it: no dots.
    name = record.name.partition("?")[0].rstrip("/").rpartition("/")[2]
    slug = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80].strip("-") or "model"
    return store.root / "pulled" / f"{slug}-{record.id[:ID_LENGTH]}"


def pulled_folder(store: FileStore, record: ModelRecord) -> Path | None:
    if isinstance(store, DiskStore) and (folder := folder_for(store, record)).is_dir():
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
            if os.path.samestat(status, data.stat()):
                return True
            return allow_copies and filecmp.cmp(folder / path, data, shallow=False)
        except OSError:
            return False

    return [path for path, data in files.items() if not is_sound(path, data)]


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
                _link_all(temporary, files)
                with contextlib.suppress(OSError):  # another pull may have got there first
                    temporary.rename(folder)
            finally:
                shutil.rmtree(temporary, ignore_errors=True)
            folder.stat()
            disk.sync_path(folder.parent)
            disk.sync_path(store.root)
        relink(folder, files)


def relink(folder: Path, files: Mapping[str, Path | None]) -> None:
    _link_all(folder, {path: files[path] for path in stale_links(folder, files)})


def _link_all(folder: Path, files: Mapping[str, Path | None]) -> None:
    for path, data in files.items():
        target = folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = disk.temporary_name(target)
        try:
            _link(data, temporary)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    for parent in {(folder / path).parent for path in files}:
        disk.sync_path(parent)


def _link(data: Path | None, target: Path) -> None:
    if data is None:
        return target.touch(0o444)
    with contextlib.suppress(OSError):  # so that a program that saves in place is stopped
        data.chmod(data.stat().st_mode & 0o444)
    try:
        os.link(data, target)
    except OSError as error:
        if isinstance(error, FileNotFoundError) or error.errno in disk.FULL:
            raise
        target.symlink_to(data)  # this file system has no hard links


def withdraw(folder: Path) -> None:
    """Take a folder away in one step."""
    temporary = disk.temporary_name(folder)
    with disk.explained(folder), contextlib.suppress(FileNotFoundError):
        folder.rename(temporary)
    shutil.rmtree(temporary, ignore_errors=True)
