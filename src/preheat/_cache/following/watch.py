"""Waiting for a source to move on from one revision to another that is whole."""

import contextlib
import math
import time
from collections.abc import Callable

import msgspec

from preheat._cache.core import CacheCore
from preheat._cache.follower_marks import mark_followed
from preheat._cache.following import plain
from preheat._cache.opened import OpenedModel
from preheat._cache.servers import Resolved
from preheat._errors import (
    ChangedError,
    Error,
    FormatError,
    NotCachedError,
    NotFoundError,
    UsageError,
    warn,
)
from preheat._manifest import File, Snapshot
from preheat._model import Use
from preheat._origins import Reader, Reply, Source
from preheat._origins.server import PENDING
from preheat._transfer import CallContext

_RECONNECT = 0.5  # between tries at a server that is down, which costs it nothing


class NotYetError(NotFoundError):
    """The source holds no model, but one may be on its way. Private."""


class _CopiedModel(OpenedModel):
    """A local folder's model, read through the cache: its files may be replaced at any time."""

    def used(self, use: Use, *, ahead: bool = False, weight: float = 1.0, ago: float = 0) -> None:
        """A path on this machine is no server's business."""


class _CopyingReader:
    """A local origin whose files are to be copied, and not mapped where they lie."""

    def __init__(self, origin: Reader) -> None:
        self.host, self._origin = origin.host, origin

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        return self._origin.read(revision, file, start, end, timeout=timeout)


def is_told(core: CacheCore, source: Source) -> bool:
    """Whether a server says when the source moves."""
    return source.scheme == "preheat" and not (source.is_pinned or core.is_offline(source))


class SourceWatch:
    """Looks for what comes after `current`. For one thread at a time."""

    def __init__(
        self,
        core: CacheCore,
        source: Source,
        current: OpenedModel | None,
        call: CallContext,
        *,
        copies: bool = True,
    ) -> None:
        """Unless it `copies`, a local source's files stay where they are."""
        self._core, self._source, self._call = core, source, call
        self._origin = core.origin(source)
        self._copies = copies and source.scheme == "local"
        self._revision = self._heard = current.snapshot.revision if current else ""
        self._weights = plain.listed_weights(current.snapshot) if current else set()
        self._passed_over = self._weights
        """The last plain listing's that were found to make no version."""
        self._unfinished = ""
        """The revision of the last one that was half written."""
        self._warned: set[str] = set()

    def look(self) -> list[OpenedModel]:
        """The revision to move to, if there is one.

        For a first version with the origin down, it is each that is cached, newest first.
        """
        try:
            snapshot, older = self._core.resolve(self._source, self._origin, self._call)
        except NotFoundError as error:
            raise NotYetError(str(error)) from None
        if older is not None:
            cached = [] if self._revision else [snapshot, *older]
            return [self._open_cached(each) for each in cached]
        if snapshot.revision == self._revision:
            return []
        if snapshot.is_plain and not self._is_new_and_whole(snapshot):
            return []
        mark_followed(opened := self._open(snapshot))
        return [opened]

    def _open_cached(self, snapshot: Snapshot) -> OpenedModel:
        with self._open(snapshot, offline=True) as opened:
            opened.is_followed = True
            if snapshot.is_plain:
                # These come again if it is fetched, and an earlier one in the list may do.
                with contextlib.suppress(NotCachedError, NotFoundError, FormatError):
                    plain.require_whole(opened, self._call)
        return opened

    def _open(self, snapshot: Snapshot, *, offline: bool = False) -> OpenedModel:
        core, source = self._core, self._source
        if self._copies:
            return _CopiedModel(core, source, core.brought(snapshot, _CopyingReader(self._origin)))
        content = core.content(source, snapshot, self._origin, offline=offline)
        return OpenedModel(core, source, content)

    def _is_new_and_whole(self, snapshot: Snapshot) -> bool:
        if (listed := plain.listed_weights(snapshot)) == self._passed_over:
            return False
        try:
            with self._open(snapshot) as opened:
                mark_followed(opened)
                weights = plain.model_weights(opened, self._call)
                if {(file.path, file.key) for file in weights} <= self._weights:
                    self._passed_over = listed
                    return False
                plain.require_whole(opened, self._call)
        except (FormatError, NotFoundError, ChangedError) as error:
            if not self._revision:
                raise NotYetError(str(error)) from None
            if self._unfinished == snapshot.revision:  # its writer has stopped, which is news
                raise
            self._unfinished = snapshot.revision
            return False
        except UsageError:
            self._passed_over = listed
            raise
        return True

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def wait(self, seconds: float, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """For about that long, unless a server says that the source has moved."""
        deadline, heard = time.monotonic() + seconds, self._heard
        listen_at = 0.0 if is_told(self._core, self._source) else math.inf
        while (now := time.monotonic()) < deadline and self._heard == heard and is_wanted():
            self._call.sleep(min(max(listen_at - now, 0), deadline - now, _RECONNECT))
            if time.monotonic() >= listen_at:
                listen_at = self._listen() + time.monotonic()

    def _listen(self) -> float:
        """Returns how long to wait before listening again."""
        source, query = self._source, {"source": str(self._source), "after": self._heard}
        pause = _RECONNECT
        for server in self._core.servers.home_first(source):
            try:
                # The server holds this until the source moves, or for a few seconds.
                response = server.request("GET", "wait", query, what=f"news of {source}")
                if response.status == PENDING:
                    response.discard()
                    return 0.0
                self._heard = server.decode(response, _resolved.decode).snapshot.revision
                return math.inf  # if it is the same, no one tells the server either: an alias
            except Error:  # another server may have it, and the next look says why not
                pause = math.inf if server.id else pause
        return pause


_resolved = msgspec.json.Decoder(Resolved)
