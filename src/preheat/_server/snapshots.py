"""From a source to its snapshot, asking the origin once however many clients are asking."""

import asyncio
import time
from collections import OrderedDict
from dataclasses import replace
from typing import NamedTuple

from preheat._errors import NoSuchRevisionError, NotCachedError, OriginError, TransientError
from preheat._manifest import Snapshot
from preheat._origins import Source, hub_settings
from preheat._server.core import ServerCore
from preheat._server.served import ServedSnapshot
from preheat._server.threads import finishes, in_thread, remember
from preheat._transfer import CallContext, retry

Key = tuple[str, str]

FRESH = 5.0
"""Seconds that one word from the hub serves every client: 60 of its quota in five minutes."""
_SNAPSHOTS, _BRANCHES = 64, 256  # kept in memory; the catalog has the rest
_WAIT = 2.0  # for the origin's word on a branch that is cached
_REST = 5  # after a check has failed, the next waits this many times as long as it took


class Found(NamedTuple):
    """A source's snapshot."""

    served: ServedSnapshot
    checked: bool
    """False if the origin could not be asked just now."""


class PendingError(Exception):
    """The origin is taking long. The work goes on, and the client is to ask again."""


class _Impatient(CallContext):
    """A look at the origin that leaves a long wait, such as a 429's, to the client."""

    def sleep(self, seconds: float) -> None:
        if seconds > retry.LONGEST_DELAY:
            message = f"The origin asks this server to wait {seconds:.0f} s. Try again then."
            raise TransientError(message, retry_after=seconds)
        super().sleep(seconds)


class _Check:
    """One look at the origin."""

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
        if self.is_awaited:
            return age < _WAIT
        if error := self.future.exception():
            return age < max_age and not isinstance(error, OriginError)
        checked = self.future.result()[1]
        return age < (max_age if checked else _REST * (self._ended - self._began))


class SnapshotCache:
    """The snapshots that are being served, and the latest check of each branch."""

    def __init__(self, core: ServerCore) -> None:
        self._core = core
        self._served: OrderedDict[Key, ServedSnapshot] = OrderedDict()
        self._checks: OrderedDict[Key, _Check] = OrderedDict()
        self._login = ""

    def is_on_hub(self, source: Source) -> bool:
        """Whether the hub may be asked about it."""
        return source.scheme == "hf" and not self._core.is_offline(source)

    async def find(
        self, source: Source, *, max_age: float = 0.0, wait: float | None = None
    ) -> Found:
        """A branch is checked unless it was within `max_age`. After `wait`: `PendingError`."""
        source = replace(source, variant="", path="" if source.is_repo else source.path)
        key = source.name, source.revision
        if self.is_on_hub(source):
            max_age = FRESH
            if (login := hub_settings.authorization(None)) != self._login:
                self.forget()
                self._login = login
        if source.is_pinned and (served := self._served.get(key)) and not served.snapshot.is_masked:
            return Found(remember(self._served, key, served, _SNAPSHOTS), True)
        check = self._checks.get(key)
        if check is None or not check.stands(max_age):
            check = _Check(in_thread(lambda: self._resolve(source)))
            remember(self._checks, key, check, _BRANCHES)
        if not await finishes(check.future, _WAIT):
            if cached := await in_thread(lambda: self._best_cached(source)):
                return Found(self._serve(source, cached), False)
            if not await finishes(check.future, None if wait is None else max(wait - _WAIT, 0)):
                check.is_awaited = True
                raise PendingError
        check.is_awaited = False
        if wait is not None and isinstance(check.future.exception(), TransientError):
            await asyncio.sleep(wait)  # Preheat's own clients wait with the server
            raise PendingError
        snapshot, checked = check.future.result()
        return Found(self._serve(source, snapshot), checked)

    def _resolve(self, source: Source) -> tuple[Snapshot, bool]:
        core = self._core
        # What was listed for a login that could not read it has no hashes.
        known = source.is_pinned and core.catalog.snapshot(source.name, source.revision)
        insist = bool(known and known.is_masked)
        try:
            snapshot, older = core.resolve(source, core.origin(source), _Impatient(), insist=insist)
        except OriginError as error:
            if isinstance(error, NotCachedError) and core.is_upload(source):
                message = f"{source.name} has no revision {source.revision!r}. It was uploaded."
                raise NoSuchRevisionError(message) from None
            if cached := self._best_cached(source):
                return cached, False
            raise
        if older is None or core.is_upload(source):
            return snapshot, True
        return self._best_cached(source) or snapshot, False

    def _best_cached(self, source: Source) -> Snapshot | None:
        """The newest that has been fetched from: one that was only listed is of no use now."""
        catalog = self._core.catalog
        twin = catalog.respelt(source)  # the hub ignores letter case
        snapshots = [
            *catalog.snapshots(source),
            *(catalog.snapshots(twin) if twin != source else ()),
        ]
        used = {(record.name, record.revision) for record in catalog.models()}
        fetched = (it for it in snapshots if (it.name, it.revision) in used)
        return next(fetched, snapshots[0] if snapshots else None)

    def _serve(self, source: Source, snapshot: Snapshot) -> ServedSnapshot:
        if source.is_repo:
            source = replace(source, base=snapshot.name)
        key = snapshot.name, snapshot.revision
        served = self._served.get(key)
        if served is None or served.snapshot != snapshot:
            served = ServedSnapshot(self._core, source, snapshot)
        if not source.is_pinned:
            served.branches[source.revision] = source
        return remember(self._served, key, served, _SNAPSHOTS)

    def forget(self) -> None:
        """A model was uploaded or removed, or the login has changed."""
        self._served.clear()
        self._checks.clear()
