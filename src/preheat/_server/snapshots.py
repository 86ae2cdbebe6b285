"""The snapshots that are being served. An origin is asked once, however many clients ask."""

import asyncio
import contextlib
import functools
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import msgspec

from preheat import _formats
from preheat._cache import OpenedModel, filling
from preheat._cache.catalog import ModelRecord
from preheat._cache.plain_shards import PlainShards
from preheat._errors import (
    Error,
    FormatError,
    NoSuchRevisionError,
    NotCachedError,
    NotFoundError,
    OriginError,
    TransientError,
)
from preheat._formats.names import MLC_INDEX_NAMES, folder_of, join
from preheat._manifest import File, Snapshot, file_key
from preheat._origins import Source, hub_settings
from preheat._server.core import ServerCore
from preheat._server.log import WARNING, log
from preheat._server.origins import FRESH
from preheat._server.replies import Refusal
from preheat._server.threads import finishes, in_thread, remember
from preheat._spans import Spans
from preheat._transfer import LONGEST_DELAY, CallContext, FileState, Layout, SnapshotContent

Key = tuple[str, str]

_SNAPSHOTS, _BRANCHES = 64, 256  # kept in memory; the catalog has the rest
_WAIT = 2.0  # for the origin's word on a branch that is cached
_SLOW = 1.0  # a check that takes this long is logged: it comes before any transfer's clock
_REST = 5  # after a check has failed, the next waits this many times as long as it took


class ServedSnapshot:
    """A snapshot's files, how each is cut and whose each is. Its methods block, on any thread."""

    def __init__(self, core: ServerCore, source: Source, snapshot: Snapshot) -> None:
        self.core, self.snapshot = core, snapshot
        self.source = source.at(snapshot.revision)
        self.direct = core.content(source, snapshot, core.origin(self.source))
        self.files = self.direct.files
        self.route = core.peers.route(self.source)
        self.peered = self.direct.through(self.route) if self.route else self.direct
        """What is fetched goes through this, and is shared out among the members."""
        self.peered.readers.tap = functools.partial(core.meter.tap, self.source)
        self.branches: dict[str, Source] = {}
        """Those that have resolved to it."""
        self._layouts: dict[str, Layout] = {}
        self._asked: set[Layout] = set()
        self._models: dict[str, OpenedModel | None] = {}

    def close(self) -> None:
        """Let go of open files, which would keep an evicted file's room taken."""
        self.direct.close()
        self.peered.close()

    def state(self, file: File, *, checked: bool = True) -> FileState:
        """`checked`, it is what can be read. Else it is what the disk says that it has."""
        with contextlib.closing(self):
            return self.direct.state(file, checked=checked)

    def layout(self, file: File, content: SnapshotContent, call: CallContext) -> Layout:
        """Cut as a client's load cuts it, so that their digests can be compared."""
        # Every fetch asks for this first.
        self.core.adopt(next(iter(list(self.branches.values())), self.source), self.direct, call)
        if (layout := self._layouts.get(file.path)) is None:
            layout = self._mlc_layout(file, call) or filling.layout_of(content, file, call)
            self._layouts[file.path] = layout
        return layout

    def checksums(self, file: File, content: SnapshotContent, call: CallContext) -> list[str]:
        """Its whole-file hashes, among them one that its bucket tells only when asked."""
        layout = self.layout(file, content, call)
        if layout not in self._asked:
            try:
                self.direct.readers.ask_checksums([layout], call)
            except OriginError:
                if not (self.route and self.route.is_held(file, Spans.first(file.size))):
                    raise
                return layout.checksums
            self._asked.add(layout)
        return layout.checksums

    def block_edge(self, file: File, start: int, end: int) -> int:
        """An offset near `end` and after `start` at which a block ends, if that is known yet."""
        if (layout := self._layouts.get(file.path)) is None:
            return end
        return layout.edges[max(layout.block_at(end), layout.block_at(start) + 1)]

    def _mlc_layout(self, file: File, call: CallContext) -> Layout | None:
        indexes = (join(folder_of(file.path), name) for name in MLC_INDEX_NAMES)
        index = next((path for path in indexes if path in self.files), None)
        if index and file.path.endswith(".bin") and (model := self._model(index)):
            with contextlib.suppress(FormatError, NotFoundError):
                shards = model.checkpoint(call).shards
                if file.path in shards.paths:
                    return shards.layouts([file.path], call)[file.path]
        return None

    def forget(self, file: File) -> None:
        """Drop what was learnt from a file that has failed its hash."""
        self._layouts.pop(file.path, None)
        self._models.clear()

    def discard(self, file: File, content: SnapshotContent) -> None:
        """Bytes that passed through were wrong, and the fault may be in what is cached of them."""
        self.core.store.remove(file.key)
        self.forget(file)
        content.readers.distrust(file.key)

    def _model(self, path: str) -> OpenedModel | None:
        if path not in self._models:
            try:
                self._models[path] = OpenedModel(
                    self.core, replace(self.source, path=path), self.peered
                )
            except Error:
                self._models[path] = None
        return self._models.get(path)

    def register(self, file: File, call: CallContext) -> ModelRecord:
        """Give a file an owner in the catalog: the main model if it can be, and else its own."""
        model = self._model(self.source.path)
        if _formats.is_weights(file.path) and not self._holds(model, file, call):
            model = self._model(file.path)
            self._holds(model, file, call)
        snapshot = self.snapshot
        if model is not None:
            record = model.record
        else:
            model_id = file_key(snapshot.name, snapshot.revision, file.path)
            source = str(replace(self.source, path=file.path, revision=""))
            record = ModelRecord(
                model_id, snapshot.name, snapshot.revision, source, (), file.path, "", time.time()
            )
        if file.path not in record.paths:
            record = msgspec.structs.replace(record, paths=(*record.paths, file.path))
        catalog = self.core.catalog
        catalog.add(record, self.source, snapshot)
        for branch in list(self.branches.values()):
            if not catalog.revisions(branch):  # swept while no model needed it
                catalog.remember(branch, snapshot)
        return record

    @staticmethod
    def _holds(model: OpenedModel | None, file: File, call: CallContext) -> bool:
        if model is None:
            return False
        with contextlib.suppress(FormatError, NotFoundError, OriginError):
            if file.path not in model.record.paths:
                model.checkpoints(call)  # only its index names its shards
        return file.path in model.record.paths


class FoundSnapshot(NamedTuple):
    """A source's snapshot."""

    served: ServedSnapshot
    checked: bool
    """False if the origin could not be asked just now."""


class PendingError(Exception):
    """The origin is taking long. The work goes on, and the client is to ask again."""


def not_here(message: str) -> Refusal:
    """The answer to `cached=1`. Like a file that a repo lacks, it is no error of anyone's."""
    return Refusal(404, message, "not_found", {"X-Error-Code": "EntryNotFound"})


class _ImpatientCall(CallContext):
    """A look at the origin that leaves a long wait, such as a 429's, to the client."""

    def __init__(self, has_stand_in: Callable[[], object]) -> None:
        """After a second failure, it gives up if another member `has_stand_in`."""
        super().__init__()
        self._has_stand_in, self._failures = has_stand_in, 0

    def sleep(self, seconds: float) -> None:
        self._failures += 1
        if self._failures == 2 and self._has_stand_in():
            raise OriginError("The origin does not answer.")
        if seconds > LONGEST_DELAY:
            message = f"The origin asks this server to wait {seconds:.0f} s. Try again then."
            raise TransientError(message, retry_after=seconds)
        super().sleep(seconds)


class _OriginCheck:
    """One look at the origin, whose result clients share for a while."""

    def __init__(self, source: Source, future: "asyncio.Future[tuple[Snapshot, bool]]") -> None:
        self._source, self.future = source, future
        self._began = self._ended = time.monotonic()
        self.is_awaited = False
        """A client was told to come back for the result."""
        future.add_done_callback(self._end)

    def _end(self, _: object) -> None:
        self._ended = time.monotonic()
        if (seconds := self._ended - self._began) >= _SLOW:
            log("slow_lookup", WARNING, source=str(self._source), seconds=round(seconds, 3))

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
        self._checks: OrderedDict[Key, _OriginCheck] = OrderedDict()
        self._login = ""

    def is_on_hub(self, source: Source) -> bool:
        """Whether the hub may be asked about it."""
        return source.scheme == "hf" and not self._core.is_offline(source)

    async def find(
        self, source: Source, *, max_age: float = 0.0, wait: float | None = None
    ) -> FoundSnapshot:
        """A branch is checked unless it was within `max_age`. After `wait`: `PendingError`."""
        source = replace(source, variant="", path="" if source.is_repo else source.path)
        key = source.name, source.revision
        if self.is_on_hub(source):
            max_age = FRESH
            if (login := hub_settings.authorization(None)) != self._login:
                self.forget()
                self._login = login
        if source.is_pinned and (served := self._served.get(key)) and not served.snapshot.is_masked:
            return FoundSnapshot(remember(self._served, key, served, _SNAPSHOTS), True)
        check = self._checks.get(key)
        if check is None or not check.stands(max_age):
            check = _OriginCheck(source, in_thread(lambda: self._resolve(source)))
            remember(self._checks, key, check, _BRANCHES)
        if not await finishes(check.future, _WAIT):
            stand_in = in_thread(lambda: self._best_cached(source) or self._from_members(source))
            if await finishes(stand_in, _WAIT) and (cached := stand_in.result()):
                return FoundSnapshot(self._serve(source, cached), False)
            if not await finishes(check.future, None if wait is None else max(wait - _WAIT, 0)):
                check.is_awaited = True
                raise PendingError
        check.is_awaited = False
        if wait is not None and isinstance(check.future.exception(), TransientError):
            await asyncio.sleep(wait)  # Preheat's own clients wait with the server
            raise PendingError
        snapshot, checked = check.future.result()
        return FoundSnapshot(self._serve(source, snapshot), checked)

    def _resolve(self, source: Source) -> tuple[Snapshot, bool]:
        core = self._core
        # What was listed for a login that could not read it has no hashes.
        known = source.is_pinned and core.catalog.snapshot(source.name, source.revision)
        insist = bool(known and known.is_masked)
        from_members = functools.cache(lambda: self._from_members(source))
        # It cannot have changed, and another member's own model has no origin here.
        may_borrow = source.is_pinned and (not known or source.scheme == "preheat")
        if may_borrow and (snapshot := self._from_members(source, few=True)):
            PlainShards(source, core.store).accept(snapshot)
            return snapshot, True
        try:
            call = _ImpatientCall(from_members)
            snapshot, older = core.resolve(source, core.origin(source), call, insist=insist)
        except OriginError as error:
            if isinstance(error, NotCachedError) and core.is_upload(source):
                raise NoSuchRevisionError(
                    f"{source.name} has no revision {source.revision!r}. "
                    f"`preheat ls {source.name} --remote` lists them."
                ) from None
            if cached := self._best_cached(source) or from_members():
                return cached, False
            raise
        if older is None or core.is_upload(source):
            return snapshot, True
        return self._best_cached(source) or snapshot, False

    def _from_members(self, source: Source, *, few: bool = False) -> Snapshot | None:
        core = self._core
        return None if core.is_offline(source) else core.peers.cached_snapshot(source, few=few)

    def at_hand(self, source: Source) -> ServedSnapshot | None:
        """A pinned source's, if it is being served."""
        return self._served.get((source.name, source.revision)) if source.is_pinned else None

    async def cached(self, source: Source) -> ServedSnapshot:
        """For another member, or a client that only asks what is here: no one else is asked."""
        source = replace(source, variant="", path="" if source.is_repo else source.path)
        if served := self.at_hand(source):
            return served
        snapshot = await in_thread(lambda: self._best_cached(source))
        if snapshot and (not snapshot.is_unlisted or self._core.is_upload(source)):
            return self._serve(source, snapshot)
        raise not_here(f"This server does not have {source}.")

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
