"""Where blocks are kept: on disk, in memory, or in a user's own store."""

from preheat._store.base import FileStore, Holding, Store, copy_blocks
from preheat._store.disk import DiskStore
from preheat._store.disk_mirror import DiskMirror
from preheat._store.keyed import KeyedStore, MemoryStore
from preheat._store.mirror import LocalMirror, Mirror, PassingMirror
from preheat._store.records import sweep_records

__all__ = [
    "DiskMirror",
    "DiskStore",
    "FileStore",
    "Holding",
    "KeyedStore",
    "LocalMirror",
    "MemoryStore",
    "Mirror",
    "PassingMirror",
    "Store",
    "copy_blocks",
    "sweep_records",
]
