"""From a source to its snapshot, asking the origin once however many clients are asking."""

import asyncio
import time
from collections import OrderedDict
from dataclasses import replace
from typing import NamedTuple, TypeVar

from preheat._errors import NotCachedError, NotFoundError
from preheat._manifest import Snapshot
from preheat._origins import Source
from preheat._server.home import ServerHome
from preheat._server.served import Served
from preheat._server.threads import finishes, in_thread
from preheat._transfer import Work

T = TypeVar("T")
Key = tuple[str, str]

_SNAPSHOTS, _BRANCHES = 64, 256  # kept in memory; the catalog has the rest
_WAIT = 2.0  # for the origin's word on a branch that is cached
_REST = 5  # after a check has failed, the next waits this many times as long as it took


class Found(NamedTuple):
    served: Served
    checked: bool
    """False if the origin could not be asked just now."""


class PendingError(Exception):
    """The origin is taking long. The work goes on, and the client is to ask again."""


class _Check:
    def __init__(self, future: "asyncio.Future[tuple[Snapshot, bool]]") -> None:
        self.future = future
        self._began = self._ended = time.monotonic()
        self.is_awaited = False
        """A client was told to come back for the result."""
        future.add_done_callback(self._end)

    def _end(self, _: object) -> None:
        self._ended = time.monotonic()

    def stands(self, max_age: float) -> bool:
        if not self.future.done():
            return True
        age = time.monotonic() - self._ended
        if self.is_awaited or self.future.exception():
            return self.is_awaited and age < _WAIT
        checked = self.future.result()[1]
        return age < (max_age if checked else _REST * (self._ended - self._began))


class Shelf:
    def __init__(self, home: ServerHome) -> None:
        self._home = home
        self._served: OrderedDict[Key, Served] = OrderedDict()
        self._checks: OrderedDict[Key, _Check] = OrderedDict()

    async def find(
        self, source: Source, *, max_age: float = 0.0, wait: float | None = None
    ) -> Found:
        """A branch is checked unless it was within `max_age`. After `wait`: `PendingError`."""
        source = replace(source, variant="", path="" if source.is_repo else source.path)
        key = source.name, source.revision
        if source.is_pinned and (served := self._served.get(key)):
            return Found(_keep(self._served, key, served, _SNAPSHOTS), True)
        check = self._checks.get(key)
        if check is None or not check.stands(max_age):
            check = _Check(in_thread(lambda: self._resolve(source)))
            _keep(self._checks, key, check, _BRANCHES)
        if not await finishes(check.future, _WAIT):
            if cached := await in_thread(lambda: self._best_cached(source)):
                return Found(self._serve(source, cached), False)
            if not await finishes(check.future, None if wait is None else max(wait - _WAIT, 0)):
                check.is_awaited = True
                raise PendingError
        check.is_awaited = False
        snapshot, checked = check.future.result()
        return Found(self._serve(source, snapshot), checked)

    def _resolve(self, source: Source) -> tuple[Snapshot, bool]:
        home = self._home
        try:
            snapshot, older = home.resolve(source, home.origin(source), Work())
        except NotCachedError:
            if home.is_upload(source):
                message = f"{source.name} has no revision {source.revision!r}. It was uploaded."
                raise NotFoundError(message) from None
            raise
        if older is None or home.is_upload(source):
            return snapshot, True
        return self._best_cached(source) or snapshot, False

    def _best_cached(self, source: Source) -> Snapshot | None:
        """The newest that has been fetched from: one that was only listed is of no use now."""
        catalog = self._home.catalog
        snapshots = list(catalog.snapshots(source))
        used = {(record.name, record.revision) for record in catalog.models()}
        fetched = (it for it in snapshots if (it.name, it.revision) in used)
        return next(fetched, snapshots[0] if snapshots else None)

    def _serve(self, source: Source, snapshot: Snapshot) -> Served:
        key = snapshot.name, snapshot.revision
        served = self._served.get(key)
        if served is None or served.snapshot != snapshot:
            served = Served(self._home, source, snapshot)
        if not source.is_pinned:
            served.branches[source.revision] = source
        return _keep(self._served, key, served, _SNAPSHOTS)

    def forget(self) -> None:
        """A model was uploaded or removed."""
        self._served.clear()
        self._checks.clear()


def _keep(table: OrderedDict[Key, T], key: Key, value: T, most: int) -> T:
    table[key] = value
    table.move_to_end(key)
    if len(table) > most:
        table.popitem(last=False)
    return value
