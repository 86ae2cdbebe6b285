"""Replacing a generation: by one that has only some of its blocks, or by none."""

import contextlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from preheat._errors import NoSpaceError, warn
from preheat._manifest import Block
from preheat._store.base import copy_blocks

if TYPE_CHECKING:
    from preheat._store.disk import DiskStore
    from preheat._store.disk_mirror import DiskMirror


def rebuild(store: "DiskStore", old: "DiskMirror", blocks: Sequence[Block], at_once: bool) -> None:
    """Unless the room is needed `at_once`, the old one stays until the new one is whole."""
    with contextlib.suppress(NoSpaceError):
        if blocks and not at_once and _swap(store, old, blocks):
            return
    old.discard()
    with contextlib.suppress(NoSpaceError):
        if blocks and (new := store.hold(old.key, old.size, create=True)):
            with contextlib.closing(new):
                _copy(old, new, blocks)


def _swap(store: "DiskStore", old: "DiskMirror", blocks: Sequence[Block]) -> bool:
    key = os.urandom(16).hex()  # what a kill leaves under it belongs to no model, and is pruned
    with store.lease([key, old.key]):
        try:
            if (new := store.hold(key, old.size, create=True)) is None:
                return False
            with contextlib.closing(new):
                _copy(old, new, blocks)
                new.finish()
                return not old.is_named or store.link(new, old.key)  # or another was quicker
        finally:
            store.remove(key)


def _copy(old: "DiskMirror", new: "DiskMirror", blocks: Sequence[Block]) -> None:
    if new.begin():
        copy_blocks(old, new, [(block.offset, block) for block in blocks])


def unname(store: "DiskStore", damaged: "DiskMirror") -> None:
    """Take a damaged file out of the folders that `pull` gave out."""
    with contextlib.suppress(OSError):
        status = os.fstat(damaged.fd)
        for path in (store.root / "pulled").rglob("*") if status.st_nlink > 1 else ():
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(path.lstat(), status):
                    path.unlink()
                    store.unnamed.add(damaged.key)
                    warn(f"{path} was damaged or edited, and is gone until it is fetched again.")
