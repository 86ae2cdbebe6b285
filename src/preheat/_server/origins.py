"""What a server adds to origins: names for buckets' models, and the hub's replies."""

import asyncio
import contextlib
import math
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from preheat._cache import CacheCore
from preheat._cache.discovery import Discovery
from preheat._cache.servers.owned import PADDING
from preheat._errors import (
    AccessError,
    Error,
    NoSuchRevisionError,
    NotFoundError,
    StoreError,
)
from preheat._manifest import DECODE_ERRORS, MAX_HEADER_SIZE, File, Snapshot, file_key
from preheat._origins import Reply, Source, hub_settings, open_origin
from preheat._origins.base import own_checksum
from preheat._origins.hub_client import HubClient
from preheat._origins.revisions import split_tag
from preheat._server.threads import finishes, in_thread, remember
from preheat._system.threads import spawn
from preheat._transfer import CallContext

Json = dict[str, Any]

FRESH = 5.0
"""Seconds that one word from the hub serves every client: 60 of its quota in five minutes."""
_REMEMBERED = 256
_WAIT, _WAIT_IF_KEPT = 6.0, 2.0  # stock clients wait 10 s
_OF_A_COMMIT = 300.0  # seconds that a reply about a commit stands: only its counters move


def aliased(aliases: Mapping[str, Source], source: Source) -> Source | None:
    """The folder that a name stands for, if it is an alias's."""
    owner, _, name = source.repo.partition("/")
    owner = owner.lower()  # as on the hub, where a stranger may own the name
    if not source.is_repo or not name or owner not in aliases:
        return None
    return replace(aliases[owner], base=aliases[owner].join(name))


def as_commit(fingerprint: str) -> str:
    """The hub's clients take nothing but 40 hex digits."""
    return fingerprint.ljust(40, "0")


class AliasOrigin:
    """Gives a folder the one branch `main`, whose commit changes whenever a file does."""

    def __init__(self, source: Source, folder: Source, core: CacheCore) -> None:
        self._source, self._folder, self._store = source, folder, core.store
        self._catalog, self._origin = core.catalog, open_origin(folder)
        self.host = self._origin.host
        self._seen: Snapshot | None = None

    def _look(self, timeout: float) -> Snapshot:
        """At the folder as it is now, at a revision of it, or at a tag that `push` gave."""
        revision, folder = self._source.revision, self._folder
        if self._source.is_pinned:
            folder = folder.at(revision.removesuffix(PADDING))
        elif revision not in ("", "main"):
            folder = replace(folder, base=f"{folder.base}@{revision}")
            if split_tag(folder)[1] != revision:
                raise self._no_revision()
        if folder.revision and not folder.is_pinned:
            raise self._no_revision()
        last = next(self._catalog.snapshots(self._source), None)
        last = last and msgspec.structs.replace(last, revision=last.revision.removesuffix(PADDING))
        discovery = Discovery(
            folder,
            open_origin(folder),
            self._store,
            lambda request: request(timeout),
            CallContext(),
        )
        try:
            self._seen = discovery.snapshot(last)
        except NotFoundError:
            if folder == self._folder:
                raise
            raise self._no_revision() from None
        if folder.base != self._folder.base and not self._seen.is_pushed:  # another alias's folder
            raise self._no_revision()
        return self._seen

    def commit(self, *, timeout: float) -> str:
        if self._source.is_pinned:
            return self._source.revision
        return as_commit(self._look(timeout).revision)

    def list(self, revision: str, *, recursive: bool, timeout: float) -> Sequence[File]:
        snapshot = self._seen or self._look(timeout)
        if revision and revision != as_commit(snapshot.revision):
            raise self._no_revision()
        return snapshot.files

    def stat(self, path: str, *, required: bool, timeout: float) -> File | None:
        return self._origin.stat(path, required=required, timeout=timeout)

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        return self._origin.read(revision, file, start, end, timeout=timeout)

    def checksum(self, file: File, *, timeout: float) -> str:
        return own_checksum(self._origin, file, timeout)

    def _no_revision(self) -> NoSuchRevisionError:
        return NoSuchRevisionError(
            f"{self._source.base} has no revision {self._source.revision!r}: it stands for a "
            "folder, which has `main`, as it is now, and what `preheat push` has kept there."
        )


def repo_path(source: Source, route: str) -> str:
    """Under the hub's `/api/`."""
    return f"{'' if source.repo.count('/') == 2 else 'models/'}{source.repo}/{route}"


def _reply_key(owner: str, path: str) -> str:
    prefix = f"replies/{file_key(owner)}" if owner else "publishers/of"
    return f"{prefix}-{file_key(path)}"


class HubReplies:
    """What the hub says of a repo besides its files: asked once for all, and kept for an outage."""

    def __init__(self, core: CacheCore) -> None:
        self._store = core.store
        self._asked: OrderedDict[tuple[str, ...], tuple[asyncio.Future[Json], float]]
        self._asked = OrderedDict()
        self._tried: dict[str, float] = {}
        """When each record that is still lacking was last asked for ahead of any client."""

    def keep_information(self, source: Source) -> None:
        """Get a pinned repo's in the background, unless it is kept. Any thread may call this."""
        path = repo_path(source, f"revision/{source.revision}")
        record, now = _reply_key(source.name, path), time.monotonic()

        def fetch() -> None:
            with contextlib.suppress(Error):
                if self._store.writable and self._store.records.get(record) is None:
                    self._fetch(path, "", record)
                self._tried.pop(record, None)

        if now - self._tried.get(record, -math.inf) > _OF_A_COMMIT:
            self._tried[record] = now
            spawn(fetch, "serve")

    async def get(self, path: str, *, owner: str, ask: bool, query: str = "") -> Json | None:
        """The reply to `/api/path` now, or else the last one. `AccessError` if it is refused.

        It is kept as long as the repo `owner` is cached, and with no `owner` for good.
        """
        record, kept = _reply_key(owner, path), None
        with contextlib.suppress(*DECODE_ERRORS):
            data = await in_thread(lambda: self._store.records.get(record))
            kept = msgspec.json.decode(data or b"", type=Json)
        if not ask:
            return kept
        key = path, query, hub_settings.authorization(None)
        reply, since = self._asked.get(key, (None, 0.0))
        is_lasting = reply and reply.done() and not reply.exception() and "/revision/" in path
        if reply is None or time.monotonic() - since > (_OF_A_COMMIT if is_lasting else FRESH):
            reply = in_thread(lambda: self._fetch(path, query, record))
            remember(self._asked, key, (reply, time.monotonic()), _REMEMBERED)
        if not await finishes(reply, _WAIT if kept is None else _WAIT_IF_KEPT):
            return kept
        try:
            return reply.result()
        except AccessError:
            raise
        except Error:
            return kept

    def _fetch(self, path: str, query: str, record: str) -> Json:
        root = hub_settings.endpoint_root()
        client = HubClient(root, None)
        url = f"{root}/api/{path}?{query}".removesuffix("?")
        with client.request("GET", url, what=path, timeout=_WAIT) as response:
            if response.status != 200:
                raise response.failure()
            body = b"{}" if path.endswith("/auth-check") else response.read(MAX_HEADER_SIZE)
            try:
                found = msgspec.json.decode(body, type=Json)
            except DECODE_ERRORS:
                raise response.broken("it is not JSON") from None
        with contextlib.suppress(StoreError):
            if self._store.writable and not query:
                self._store.records.put(record, body)
        return found
