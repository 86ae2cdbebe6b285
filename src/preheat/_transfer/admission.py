"""Decides which missing blocks the store will keep, and takes the room for them."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence

from preheat._errors import NoSpaceError, StoreError
from preheat._manifest import BLOCK_SIZE, File
from preheat._spans import Spans
from preheat._store import DiskMirror, DiskStore
from preheat._system import disk
from preheat._transfer.audit import reopen
from preheat._transfer.entry import Entry
from preheat._transfer.supply import Supply
from preheat._units import format_size

# Less is not worth reserving without a budget: a loop over small tensors would pay each time.
_SMALLEST_RESERVATION = 1 << 20


def admit(
    supply: Supply, entries: Sequence[Entry], spare: Mapping[str, Spans] | None, *, keep: bool
) -> None:
    """Set each entry's `admitted`, with its holding ready to be written.

    Under a budget this measures, evicts and reserves inside one lock, so that the next process
    to measure sees the reservation. With `spare` None, the budget is not asked.
    """
    store, room = supply.store, supply.room
    if not store.writable:
        if isinstance(store, DiskStore):
            store.refuse_if_half_shared()
        return
    if room is None or spare is None:
        _check_free(supply, _need(entries))
        for entry in entries:
            _take(supply, entry, None, keep=keep)
        return
    with store.exclusive():
        for entry in entries:
            _renew(supply, entry)  # others have reserved since, perhaps for these very blocks
        need = _need(entries)
        left = room.make(need, spare, whole=keep)
        if keep and left < need:
            raise room.refuse(need)
        for entry in entries:
            _renew(supply, entry)  # eviction may have shrunk the file
        _check_free(supply, min(need, left))
        for entry in entries:
            left -= _take(supply, entry, None if keep else left, keep=keep)


def _need(entries: Sequence[Entry]) -> int:
    return sum(entry.cost(entry.lacks) for entry in entries)


def _renew(supply: Supply, entry: Entry) -> None:
    if entry.holding is None or not entry.holding.is_current():
        reopen(supply, entry)


def check_disk(supply: Supply, wanted: Iterable[tuple[File, Spans]]) -> None:
    """Raise if the disk has no room for all of a call, which `admit` sees a batch at a time."""
    store, files = supply.store, {file.key: (file, spans) for file, spans in wanted}.values()
    if supply.local or supply.offline or not isinstance(store, DiskStore):
        return
    need, free = sum(spans.size for _, spans in files), disk.free_space(store.files)
    if free is None or need <= free or not store.writable:
        return
    for file, spans in files:
        if mirror := store.peek(file.key, file.size):
            with contextlib.closing(mirror):
                lacks = min((spans - mirror.ledger.present).size, file.size - mirror.allocated)
                need -= spans.size - max(lacks, 0)
    if supply.room is not None:  # for the rest, something is evicted
        need = min(need, supply.room.max_size - store.usage())
    _check_free(supply, need)


def _check_free(supply: Supply, need: int) -> None:
    if isinstance(supply.store, DiskStore) and need >= BLOCK_SIZE:
        free = disk.free_space(supply.store.files)
        if free is not None and need > free:
            raise NoSpaceError(
                f"{supply.snapshot.name} needs {format_size(need)} more, but {supply.store.root} "
                f"has {format_size(free)} free.\nFree some space (`preheat prune`), set "
                "PREHEAT_CACHE to a larger disk, or set PREHEAT_MAX_SIZE to keep only what fits."
            )


def _take(supply: Supply, entry: Entry, room: int | None, *, keep: bool) -> int:
    """Admit what fits of one file. Returns the room taken."""
    if not entry.lacks or (room is not None and not entry.fitting(room)):
        return 0
    for _ in range(3):  # it may be evicted between opening it and starting to write
        if entry.holding is not None and entry.holding.begin():
            break
        reopen(supply, entry, create=True)
    else:
        store, file = supply.store, entry.layout.file
        if isinstance(store, DiskStore) and isinstance(mirror := entry.holding, DiskMirror):
            with contextlib.suppress(OSError):
                if mirror.path.stat().st_uid != os.geteuid():
                    raise store.folder.forbidden("add to", f"the cache's copy of {file.path}")
        if keep:
            raise StoreError(
                f"The cache's copy of {file.path} cannot be written. Check its permissions, or "
                "set PREHEAT_CACHE to another folder."
            )
        return 0
    entry.admitted = entry.lacks if room is None else entry.fitting(room)
    cost = entry.cost(entry.admitted)
    if supply.room is not None or cost >= _SMALLEST_RESERVATION:
        entry.holding.reserve(entry.admitted)
    return cost
