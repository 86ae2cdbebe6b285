"""Files and folders in a disk store that nothing names: what a kill or a power cut left."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from preheat._cache import folders
from preheat._cache.inventory import Held
from preheat._store import DiskStore, FileStore

ABANDONED = 600.0
"""Seconds after which a temporary file is no live writer's."""


def find_strays(store: FileStore, models: Iterable[Held]) -> list[Path]:
    if not isinstance(store, DiskStore):
        return []
    given_out = {model.folder for model in models}
    unowned = set(store.root.glob(f"pulled/*-{'[0-9a-f]' * folders.ID_LENGTH}")) - given_out
    leftovers = store.leftovers()
    # What was left over both before and after a moment when no one was at work is no one's.
    is_at_work = store.is_leased(store.NAMING)
    leftovers = list(set(leftovers).intersection(store.leftovers() if leftovers else ()))
    strays = []
    for path in (*leftovers, *unowned):
        with contextlib.suppress(OSError):
            is_old = path.lstat().st_mtime < time.time() - ABANDONED
            # A writer whose new and empty mirror is taken just makes another.
            is_dead = not is_at_work and (path.is_dir() or path.suffix == ".data")
            if is_old or (is_dead and path not in unowned):
                strays.append(path)
    return strays


def remove_strays(strays: Iterable[Path]) -> None:
    for path in strays:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            with contextlib.suppress(OSError):
                path.unlink()


def room_of(path: Path) -> int:
    """The bytes that removing a file or a folder frees."""
    room = 0
    for each in path.rglob("*") if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            status = os.lstat(each)
            room += status.st_blocks * 512 * (status.st_nlink == 1)
    return room
