"""Decides which missing blocks the store will keep, and takes the room for them."""

import contextlib
import os
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from preheat._errors import Error, NoSpaceError, StoreError
from preheat._manifest import BLOCK_SIZE
from preheat._spans import Spans
from preheat._store import DiskMirror, DiskStore, FileStore
from preheat._store.journal import FRAME_SIZE
from preheat._store.ledger import ROW
from preheat._system import disk
from preheat._transfer.layout import Want
from preheat._transfer.wanted_file import WantedFile
from preheat._units import format_size

# Less is not worth reserving without a budget: a loop over small tensors would pay each time.
_SMALLEST_RESERVATION = 1 << 20
_PAGE = 4096


class SpaceBudget(Protocol):
    """A limit on a store's size, and the eviction that keeps to it."""

    max_size: int

    def make(self, need: int, keep: Mapping[str, Spans], *, whole: bool) -> int:
        """Evict until `need` more bytes fit, sparing `keep`. Returns how many fit.

        If only the `whole` will do and it cannot fit, nothing is evicted.
        The caller has the store's exclusive lock, and one lease on each file of `keep`.
        """

    def check(self, keep: Mapping[str, Spans], extra: int = 0) -> None:
        """Raise, before anything is evicted, if these and `extra` bytes could never be kept."""

    def refuse(self, need: int) -> Error:
        """The error for a call that has to keep `need` bytes and cannot."""


class Admission:
    """The room in one store, and under its budget, for the model called `name`."""

    def __init__(self, store: FileStore, budget: SpaceBudget | None, name: str) -> None:
        self._store, self.budget, self._name = store, budget, name

    def admit(
        self, files: Sequence[WantedFile], spare: Mapping[str, Spans] | None, *, keep: bool
    ) -> None:
        """Set each file's `admitted`, with its handle ready to be written.

        Under a budget this measures, evicts and reserves inside one lock, so that the next process
        to measure sees the reservation. With `spare` None, the budget is not asked.
        """
        store, budget = self._store, self.budget
        if not store.writable:
            if isinstance(store, DiskStore):
                store.refuse_if_half_shared()
            return
        if budget is None or spare is None:
            self._check_free(_need(files))
            for file in files:
                self._take(file, None, keep=keep)
            return
        with store.exclusive():
            _reopen_stale(files)  # others have reserved since, perhaps for these very blocks
            need = _need(files)
            left = budget.make(need, spare, whole=keep)
            if keep and left < need:
                raise budget.refuse(need)
            _reopen_stale(files)  # eviction may have shrunk a file
            self._check_free(min(need, left))
            for file in files:
                left -= self._take(file, None if keep else left, keep=keep)

    def check_disk(self, wants: Iterable[Want]) -> None:
        """Raise if the disk has no room for all of a call, which `admit` sees a batch at a time."""
        store, by_key = self._store, {want.layout.file.key: want for want in wants}
        if not isinstance(store, DiskStore):
            return
        need, free = sum(want.spans.size for want in by_key.values()), disk.free_space(store.files)
        if free is None or need <= free or not store.writable:
            return
        for key, (layout, spans, _) in by_key.items():
            if mirror := store.peek(key, size := layout.file.size):
                with contextlib.closing(mirror):
                    lacks = min((spans - mirror.ledger.present).size, size - mirror.allocated)
                    need -= spans.size - max(lacks, 0)
        if self.budget is not None:  # for the rest, something is evicted
            need = min(need, self.budget.max_size - store.usage())
        self._check_free(need)

    def _check_free(self, need: int) -> None:
        if isinstance(store := self._store, DiskStore) and need >= BLOCK_SIZE:
            free = disk.free_space(store.files)
            if free is not None and need > free:
                raise NoSpaceError(
                    f"{self._name} needs {format_size(need)} more, but {store.root} has "
                    f"{format_size(free)} free.\nFree some space (`preheat prune`), set "
                    "PREHEAT_CACHE to a larger disk, or set PREHEAT_MAX_SIZE to keep only what "
                    "fits."
                )

    def _take(self, file: WantedFile, room: int | None, *, keep: bool) -> int:
        """Admit what fits of one file. Returns the room taken."""
        if not file.lacks or (room is not None and not _fitting(file, room)):
            return 0
        for _ in range(3):  # it may be evicted between opening it and starting to write
            if file.stored is not None and file.stored.begin():
                break
            file.reopen(create=True)
        else:
            store, path = self._store, file.file.path
            if isinstance(store, DiskStore) and isinstance(mirror := file.stored, DiskMirror):
                with contextlib.suppress(OSError):
                    if mirror.path.stat().st_uid != os.geteuid():
                        raise store.folder.forbidden("add to", f"the cache's copy of {path}")
            if keep:
                raise StoreError(
                    f"The cache's copy of {path} cannot be written. Check its permissions, or "
                    "set PREHEAT_CACHE to another folder."
                )
            return 0
        file.admitted = file.lacks if room is None else _fitting(file, room)
        cost = _cost(file, file.admitted)
        if self.budget is not None or cost >= _SMALLEST_RESERVATION:
            file.stored.reserve(file.admitted)
        return cost


def _need(files: Sequence[WantedFile]) -> int:
    return sum(_cost(file, file.lacks) for file in files)


def _reopen_stale(files: Sequence[WantedFile]) -> None:
    for file in files:
        if file.stored is None or not file.stored.is_current():
            file.reopen()


def _cost(file: WantedFile, spans: Spans) -> int:
    """An upper bound on the room that keeping `spans` takes: pages, rows and frames."""
    stored, layout = file.stored, file.layout
    fresh = spans - stored.ledger.reserved if stored else spans
    if not fresh:
        return 0
    pages = sum(end - start + 2 * _PAGE for start, end in fresh)
    if isinstance(stored, DiskMirror):  # a power cut may keep room, and lose its frame
        pages = min(pages, max(stored.size + 2 * _PAGE - stored.allocated, 0))
    ledger = layout.count(fresh) * (ROW.size + FRAME_SIZE) + 2 * _PAGE
    return pages + ledger + (0 if stored else len(layout.head) + _PAGE)


def _fitting(file: WantedFile, room: int) -> Spans:
    """As many of the missing blocks, from the front, as fit in `room`."""
    lacks, edges = file.lacks, file.layout.edges
    if _cost(file, lacks) <= room:
        return lacks
    count = bisect_right(edges, room, key=lambda edge: _cost(file, lacks & Spans.first(edge)))
    return lacks & Spans.first(edges[max(count - 1, 0)])
