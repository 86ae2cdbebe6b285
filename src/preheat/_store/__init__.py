"""Where blocks are kept: on disk, in memory, or in a user's own store."""

from preheat._store.backlog import abandon_writes, unwritten_bytes, wait_for_writes
from preheat._store.base import FileStore, Lag, Store, StoredFile, copy_blocks
from preheat._store.disk import DiskStore
from preheat._store.disk_mirror import DiskMirror
from preheat._store.keyed import KeyedStore, MemoryStore
from preheat._store.ledger import Ledger
from preheat._store.mirror import Extent, LocalMirror, MemoryMirror, Mirror
from preheat._store.records import sweep_records

__all__ = [
    "DiskMirror",
    "DiskStore",
    "Extent",
    "FileStore",
    "KeyedStore",
    "Lag",
    "Ledger",
    "LocalMirror",
    "MemoryMirror",
    "MemoryStore",
    "Mirror",
    "Store",
    "StoredFile",
    "abandon_writes",
    "copy_blocks",
    "sweep_records",
    "unwritten_bytes",
    "wait_for_writes",
]
