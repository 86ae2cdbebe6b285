"""From a source to its snapshot: from the origin where it answers, and else from the catalog."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from preheat._cache import hub_cache
from preheat._cache.catalog import Catalog
from preheat._cache.discovery import Discovery
from preheat._cache.revisions import Ask
from preheat._cache.servers import Resolved, Servers
from preheat._cache.servers.owned import ServerOrigin
from preheat._errors import (
    AccessError,
    ChangedError,
    Error,
    NotCachedError,
    NotFoundError,
    OriginError,
    TransientError,
    warn,
)
from preheat._manifest import Snapshot
from preheat._origins import Origin, Source
from preheat._store import FileStore
from preheat._system.threads import within
from preheat._transfer import CallContext, retrying

T = TypeVar("T")

# What a cached model waits for an origin that may be gone. A working one answers in far less.
_CHECK_SECONDS = 3.0
_CHECK_SECONDS_A_FILE = 0.002  # a long listing takes many pages
_SECOND_TRY_AFTER = 0.1


class Resolution(NamedTuple):
    """The snapshot that a source stands for."""

    snapshot: Snapshot
    older: Iterator[Snapshot] | None = None
    """Where the origin could not be asked: the source's earlier snapshots, newest first."""


class Resolver:
    """Resolves one source for one call."""

    def __init__(
        self,
        source: Source,
        origin: Origin,
        store: FileStore,
        catalog: Catalog,
        call: CallContext,
        servers: Servers,
    ) -> None:
        self._is_servers_own = isinstance(origin, ServerOrigin)
        self._from_servers = partial(servers.resolve, source, call, alone=self._is_servers_own)
        self._source, self._origin, self._call = source, origin, call
        self._store, self._catalog = store, catalog

    def resolve(
        self,
        *,
        offline: bool,
        insist: bool = False,
        others: Iterable[Snapshot] = (),
        later: Snapshot | None = None,
    ) -> Resolution:
        """With `insist`, what is cached is known to be out of date. `others` count as cached.

        `later` is where the Hugging Face cache has seen the branch since the catalog did.
        """
        source, failure = self._source, ""
        if source.scheme == "local":
            return Resolution(self._fresh(self._patiently))
        cached = itertools.chain(self._catalog.snapshots(source), others)
        newest = None if insist else next(cached, None)
        if newest is None:
            if offline:
                raise NotCachedError(
                    f"{source} is not in the cache, and Preheat is offline.\nUnset PREHEAT_OFFLINE "
                    "and HF_HUB_OFFLINE, or bring the files with `preheat import`."
                )
            return Resolution(self._first())
        if source.is_pinned and not newest.is_unlisted:
            return Resolution(newest)
        if not offline:
            try:
                current = self._checked(newest)
                if newest.is_unlisted and current.is_masked:  # no way to check it, nor to fetch
                    raise AccessError(f"{source.name} is gated: set HF_TOKEN to check this copy.")
                return Resolution(current)
            except (OriginError, AccessError, NotFoundError) as error:
                # A private repo without a token, or a login page, also looks like "not found".
                may_hide = source.is_repo or source.scheme == "http" or newest.imported
                if isinstance(error, NotFoundError) and not may_hide:
                    raise
                failure = _first_line(error)
        if later and hub_cache.can_replace(self._catalog, later, newest):
            newest, cached = later, itertools.chain([newest], cached)
        elif later:
            failure += (
                f" The Hugging Face cache has only other files of the later {later.revision}."
            )
        if failure:
            warn(f"Using the cached {source.at(newest.revision)}. {failure.strip()}")
        return Resolution(newest, cached)

    def _first(self) -> Snapshot:
        """The snapshot of a source that is not cached: from a server, or else from the origin."""
        answer = self._patiently(lambda _: self._from_servers(brief=False))
        if isinstance(answer, Resolved):
            return answer.snapshot
        try:
            return self._fresh(self._patiently)
        except OriginError:
            # This machine may have no way to the origin: then the server's reason is the real one.
            if isinstance(answer, NotFoundError | AccessError | ChangedError):
                raise answer from None
            raise

    def _checked(self, cached: Snapshot) -> Snapshot:
        """The snapshot now, if a server or the origin says so quickly."""
        answer = self._from_servers(brief=True)
        if isinstance(answer, Resolved) and answer.checked:
            return answer.snapshot
        if self._is_servers_own:
            raise OriginError("The server cannot reach the folder that it stands for.")
        origin, seconds = self._origin, _CHECK_SECONDS
        try:
            if not self._source.is_repo:
                seconds += _CHECK_SECONDS_A_FILE * len(cached.files)
                return within(seconds, lambda: self._fresh(self._briefly))
            if self._source.is_pinned:
                return within(seconds, lambda: self._fresh(self._briefly))
            commit = within(seconds, lambda: self._briefly(lambda t: origin.commit(timeout=t)))
        except TimeoutError:
            raise OriginError(f"{origin.host} did not answer in {seconds:.0f} s.") from None
        if commit == cached.revision and not (cached.is_unlisted or cached.is_masked):
            return cached
        return self._fresh(self._patiently, commit)

    def _fresh(self, ask: Ask, commit: str | None = None) -> Snapshot:
        source = self._source
        if source.is_repo:
            commit = commit or ask(lambda timeout: self._origin.commit(timeout=timeout))
            return self._at_commit(commit or "", ask)
        last = None if source.scheme == "local" else next(self._catalog.snapshots(source), None)
        snapshot = Discovery(source, self._origin, self._store, ask, self._call).snapshot(last)
        if source.is_pinned and snapshot.revision != source.revision:
            raise ChangedError(
                f"{source.name} has changed since it was pinned as {source.revision}, and that "
                "version is not in the cache. Leave out the @ part to load it as it is now."
            )
        return snapshot

    def _at_commit(self, commit: str, ask: Ask) -> Snapshot:
        snapshot = self._catalog.snapshot(self._source.name, commit)
        if snapshot is None or snapshot.is_unlisted or snapshot.is_masked:
            files = ask(lambda timeout: self._origin.list(commit, recursive=True, timeout=timeout))
            snapshot = Snapshot(self._source.name, commit, tuple(files or ()))
        return snapshot

    def _patiently(self, request: Callable[[float], T]) -> T:
        return retrying(request, self._call)

    def _briefly(self, request: Callable[[float], T]) -> T:
        try:
            return request(_CHECK_SECONDS)
        except TransientError as error:
            if error.retry_after:
                raise
        self._call.sleep(_SECOND_TRY_AFTER)
        return request(_CHECK_SECONDS)


def _first_line(error: Error) -> str:
    return str(error).partition("\n")[0]
