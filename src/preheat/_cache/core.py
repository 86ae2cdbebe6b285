"""What a `Cache` is made of, and the way from a source to an opened model."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from preheat._cache import filling, hub_cache
from preheat._cache.bases import BaseFinder
from preheat._cache.budget import Budget
from preheat._cache.catalog import Catalog
from preheat._cache.discovery import Discovery
from preheat._cache.history import History, Request
from preheat._cache.inventory import held_models
from preheat._cache.nearest import suggest
from preheat._cache.opened import OpenedModel, imports_key
from preheat._cache.plain_shards import PlainShards
from preheat._cache.resolve import Resolution, Resolver
from preheat._cache.servers import Servers
from preheat._cache.servers.owned import ServerOrigin, owned_error
from preheat._cache.settings import Settings
from preheat._errors import (
    AccessError,
    ChangedError,
    NotCachedError,
    NotFoundError,
    OriginError,
    UsageError,
    warn,
)
from preheat._formats.pulling import FileFilter
from preheat._manifest import File, Snapshot
from preheat._origins import (
    FileReader,
    Origin,
    Reader,
    Source,
    hub_cache_file,
    open_origin,
)
from preheat._spans import Spans
from preheat._store import DiskStore, FileStore, KeyedStore, MemoryStore, Store
from preheat._transfer import CallContext, SnapshotContent, retrying

T = TypeVar("T")

_VERSIONS = 3  # an object that is replaced this often in one call is still being written


class CacheCore:
    """The store, catalog, budget and servers behind a `Cache`, for the floors above to share."""

    takes_partial = True
    """Whether the files in the Hugging Face cache may stand in for a listing that is out of reach.
    Not where other programs are told which files a repo lacks."""

    def __init__(self, settings: Settings, store: Store | None) -> None:
        if store is not None and (isinstance(store, type) or not isinstance(store, Store)):
            raise UsageError(
                "A store is an object with the methods get, put, delete and list, such as "
                "preheat.MemoryStore()."
            )
        self.settings = settings
        self.store: FileStore = (
            DiskStore(settings.path, settings.shelter) if store is None else KeyedStore(store)
        )
        self.records = self.store.records
        self.catalog = Catalog(self.store)
        self.history = History(self.store, settings.max_size)
        self.budget = None if settings.max_size is None else Budget(self, settings.max_size)
        self.bases = BaseFinder(self.store, self.catalog)
        self.servers = Servers(() if settings.offline else settings.servers, self.store, self.bases)

    @staticmethod
    def scratch(settings: Settings) -> "CacheCore":
        """One in memory, for reading an origin past the cache and its servers."""
        return CacheCore(replace(settings, max_size=None, servers=()), MemoryStore())

    def is_offline(self, source: Source) -> bool:
        hub_offline = self.settings.hub_offline and source.scheme == "hf"
        return source.scheme != "local" and (self.settings.offline or hub_offline)

    def origin(self, source: Source) -> Origin:
        if source.scheme == "preheat":
            return self.servers.origin(source)
        return open_origin(source, hf_token=self.settings.hf_token)

    def is_misnamed(self, source: Source) -> bool:
        """Whether it has `hf://` for what this cache knows as a server's own model."""
        if source.scheme != "hf" or (source.is_pinned and any(self.catalog.snapshots(source))):
            return False
        own = source.under("preheat")
        if self.settings.servers and self.servers.have_owned(own):
            return True
        return any(any(self.catalog.snapshots(it)) for it in {own, own.at("")})

    def resolve(
        self,
        source: Source,
        origin: Origin,
        call: CallContext,
        *,
        insist: bool = False,
        vouched: bool = False,
    ) -> Resolution:
        """Unless the caller has `vouched` for the files as they are, an upload is waited out."""
        offline = self.is_offline(source)
        if self.is_misnamed(source) and (offline or not self.servers.disown(source, call)):
            raise owned_error(source)
        resolver = Resolver(source, origin, self.store, self.catalog, call, self.servers)
        later = hub_cache.later_snapshot(self.catalog, source) if self.takes_partial else None
        shards = PlainShards(source, self.store)
        while True:
            others = hub_cache.snapshots(self.catalog, source) if self.takes_partial else ()
            found = resolver.resolve(offline=offline, insist=insist, others=others, later=later)
            if found.older is not None:
                return found
            if isinstance(origin, ServerOrigin):  # its server has judged it
                break
            if vouched or source.is_pinned:
                shards.accept(found.snapshot)
                break
            if shards.passes(found.snapshot, call):
                break
        if source.scheme != "local" and not source.is_pinned:
            if later and later.revision != found.snapshot.revision:
                self.catalog.remember(source, later)  # as one that the branch has left
            self.catalog.remember(source, found.snapshot)
        return found

    def content(
        self,
        source: Source,
        snapshot: Snapshot,
        origin: Origin | None = None,
        *,
        offline: bool = False,
    ) -> SnapshotContent:
        """Where a snapshot's bytes come from, and where they go."""
        pinned = source.at(snapshot.revision)

        def copies(file: File) -> Sequence[Reader]:
            copy = hub_cache_file(pinned, file)
            return [FileReader(copy)] if copy else []

        return SnapshotContent(
            self.store,
            snapshot,
            origin or self.origin(source),
            copies=copies,
            linkable=lambda file: hub_cache.linkable(pinned, file),
            budget=None if source.scheme == "local" else self.budget,
            offline=offline or snapshot.imported or self.is_offline(source),
            trust_unbound=self.settings.trust_hashes,
            peers=self.servers.route(pinned),
        )

    def brought(self, snapshot: Snapshot, reader: Reader) -> SnapshotContent:
        """Files that come from `reader` alone, within the budget: an import, an upload."""
        return SnapshotContent(self.store, snapshot, reader, budget=self.budget)

    def peek(self, snapshot: Snapshot) -> SnapshotContent:
        """What is cached of a snapshot, on the store's word. It fetches and mends nothing."""
        return SnapshotContent(self.store, snapshot, FileReader(""), offline=True, peek=True)

    def run(
        self,
        source: Source,
        call: CallContext,
        action: Callable[[OpenedModel], T],
        *,
        once: bool = False,
        vouched: bool = False,
    ) -> T:
        """`action` on the source's model, and again on the new version if it is replaced meanwhile.

        What `action` is given is closed when it returns, but opens again by being used.
        With `once`, a replacement raises instead.
        """
        origin, versions = self.origin(source), 1
        while True:
            try:
                resolution = self.resolve(
                    source, origin, call, insist=versions > 1, vouched=vouched
                )
            except NotFoundError as error:
                suggest(error, source, self.catalog.models())
                raise
            except OriginError as error:
                # The hub ignores case, but a mirror may not: so only as a last resort, and aloud.
                twin = self.catalog.respelt(source)
                cached = self.catalog.snapshots(twin)
                if twin == source or (newest := next(cached, None)) is None:
                    suggest(error, source, self.catalog.models())
                    raise
                warn(f"Using the cached {twin.at(newest.revision)}: {source} cannot be looked up.")
                source, resolution = twin, Resolution(newest, cached)
            try:
                return self._run_on(source, origin, resolution, action)
            except ChangedError:
                # Outside a repo, a pin outlives a change to a manifest or a log.
                if once or (source.is_pinned and source.is_repo) or versions == _VERSIONS:
                    raise
                versions += 1

    def _run_on(
        self,
        source: Source,
        origin: Origin,
        resolution: Resolution,
        action: Callable[[OpenedModel], T],
    ) -> T:
        def attempt(snapshot: Snapshot, *, offline: bool) -> T:
            content = self.content(source, snapshot, origin, offline=offline)
            with OpenedModel(self, source, content) as opened:
                result = action(opened)
                content.readers.offline = snapshot.imported or self.is_offline(source)
                return result

        newest = resolution.snapshot
        try:
            return attempt(newest, offline=False)
        except ChangedError:
            raise
        except (OriginError, AccessError):
            # An update that was cut short must not keep the version before it from loading.
            for snapshot in resolution.older or ():
                with contextlib.suppress(NotCachedError, NotFoundError):
                    result = attempt(snapshot, offline=True)
                    warn(
                        f"Using the older {source.at(snapshot.revision)}: what is needed of "
                        f"{newest.revision} is not cached, and cannot be fetched."
                    )
                    return result
            raise

    def lease(self, keys: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        """Ask eviction to pass over these files for now."""
        return self.store.lease(keys)

    def discover(self, source: Source, origin: Origin, call: CallContext) -> Snapshot:
        """The files that a source with no commits has now. Nothing is recorded."""
        found = Discovery(source, origin, self.store, lambda ask: retrying(ask, call), call)
        return found.snapshot()

    def adopt(self, source: Source, content: SnapshotContent, call: CallContext) -> None:
        """Before anything is fetched, look for it among the files that were imported."""
        is_origins = not (content.local or content.peek or content.snapshot.imported)
        if is_origins and self.records.get(imports_key(source)) and self.store.writable:
            from preheat._cache.adoption import adopt

            adopt(self, source, content, call)

    def pull(self, opened: OpenedModel, call: CallContext) -> Path:
        return filling.pull(opened, call, FileFilter())

    def settle(self, spare: Mapping[str, Spans]) -> None:
        """After a call: put repaired files back into pulled folders, and get within the budget."""
        if isinstance(self.store, DiskStore) and self.store.unnamed:
            for model in held_models(self):
                if not model.keys.isdisjoint(self.store.unnamed):
                    model.mend_folder()
        if self.budget is not None:
            self.budget.settle(spare)

    def note(self, request: Request) -> None:
        """Feed demand."""
        self.history.add(request)
        self.servers.tell(request)
