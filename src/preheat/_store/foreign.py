"""Another program's complete file as a mirror of the disk store, by a hard link."""

import contextlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from preheat._manifest import Block
from preheat._store import journal
from preheat._store.disk import DiskStore
from preheat._store.disk_mirror import data_path
from preheat._store.ledger import end_of, pack, runs
from preheat._system import disk, machine


def can_link(store: DiskStore, copy: Path) -> bool:
    """It is tried, since two mounts of one disk refuse it too.

    Never another account's file, which that account could change unseen, nor one that a shared
    store's other members could not read.
    """
    with contextlib.suppress(OSError):
        status = copy.stat()
        is_open = store.folder.shared is None or status.st_mode & stat.S_IROTH
        if status.st_uid == os.geteuid() and is_open and store.writable:
            os.link(copy.resolve(), probe := disk.temporary_name(store.files / copy.name))
            probe.unlink()
            return True
    return False


def link_in(
    store: DiskStore, key: str, copy: Path, hashed: os.stat_result, blocks: Sequence[Block]
) -> None:
    """Make `copy` the store's generation of a file, if it is still as it was when it was `hashed`.

    The ledger has its mtime, so a later write through any of its names is found.
    """
    ledger, generation = store.files / f"{key}.ledger", os.urandom(8)
    data, boot, mtime = data_path(ledger, generation), machine.boot_id(), hashed.st_mtime_ns
    marks = journal.encode_head(generation, hashed.st_size)
    for run in runs(blocks, hashed.st_size):
        span = run[0].offset, end_of(run)
        frame = journal.Frame(journal.Kind.BLOCKS, run[0].level, *span, boot, mtime, pack(run))
        marks += journal.encode(generation, frame)
    is_named = False
    with contextlib.suppress(OSError), store.lease([store.NAMING]):
        try:
            os.link(copy.resolve(), data)
            if os.path.samestat(now := data.stat(), hashed) and now.st_mtime_ns == mtime:
                data.chmod(now.st_mode & 0o444)  # so that a program that saves in place is stopped
                store.remove(key)
                is_named = store.folder.write(ledger, marks, replace=False)
        finally:
            if not is_named:
                data.unlink(missing_ok=True)
            store.tally.note([data, ledger], promised=0)
