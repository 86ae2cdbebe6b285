"""Only copies, kept both in a disk store's folder and in its shelter, since either may be lost."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from preheat._store.disk import DiskStore
from preheat._store.disk_mirror import data_of
from preheat._system import disk

_LISTING = "tally/sheltered"


def sheltered(store: DiskStore) -> set[str]:
    """The names of what has been put in both folders. One of them may have been lost since."""
    with contextlib.suppress(OSError, UnicodeError):
        return set((store.root / _LISTING).read_text().split())
    return set()


def keep_in_both(
    store: DiskStore, records: Sequence[str], keys: Iterable[str], *, again: bool
) -> None:
    """Give each folder what only the other has, through a power cut too.

    A file is copied once, unless `again`: each new container would copy it into itself.
    """
    if store.shelter is None:
        return
    done, names = sheltered(store), list(records)
    with disk.explained(store.shelter):
        store.folder.mkdir((listing := store.root / _LISTING).parent)
        store.folder.write(listing, "\n".join(done.difference(records)).encode())
        store.shelter.mkdir(0o700, parents=True, exist_ok=True)
        (store.shelter / "files").mkdir(exist_ok=True)
        disk.sync_path(store.shelter.parent)
        for record in records:  # first, or the files would seem to be no model's
            store.records.keep_in_both(record)
        for key in keys:
            ledgers = [top / "files" / f"{key}.ledger" for top in (store.shelter, store.root)]
            for ledger, other in (ledgers, ledgers[::-1]):
                if (data := data_of(ledger)) and data.exists():
                    names.append(data.name)
                    if again or data.name not in done:
                        _duplicate(store, data, ledger, other)
        store.folder.write(listing, "\n".join(names).encode())


def _duplicate(store: DiskStore, data: Path, ledger: Path, other: Path) -> None:
    """Linked mirrors share their ledger too, so damage that one has on record is both's."""
    if (there := data_of(other)) and there.exists():
        return
    marks, target = ledger.read_bytes(), other.with_name(data.name)
    temporary = disk.temporary_name(target)
    with store.lease([store.NAMING]):
        try:
            for source, name in ((data, target), (ledger, other)):
                name.unlink(missing_ok=True)
                try:
                    os.link(source, name)
                except OSError:  # another file system
                    if source is data:
                        shutil.copy2(data, temporary)
                    else:
                        temporary.write_bytes(marks)
                    store.folder.share(temporary)
                    disk.sync_path(temporary)
                    os.replace(temporary, name)
                disk.sync_path(name)
        finally:
            temporary.unlink(missing_ok=True)
            store.tally.note([target, other])
    disk.sync_path(other.parent)
