"""Waiting for a source to move on from one revision to another that is whole."""

import math
import time
from collections.abc import Callable

import msgspec

from preheat._cache.core import CacheCore
from preheat._cache.following.rewrites import (
    HalfWrittenError,
    ModelFiles,
    RewriteWatch,
    is_rewritten_in_place,
)
from preheat._cache.following.superseded import mark_followed
from preheat._cache.opened import OpenedModel, components
from preheat._cache.servers import Resolved
from preheat._errors import ChangedError, Error, FormatError, NotFoundError, warn
from preheat._manifest import File, Snapshot, file_key
from preheat._model import Use
from preheat._origins import Reader, Reply, Source
from preheat._origins.server import PENDING
from preheat._transfer import CallContext

_RECONNECT = 0.5  # between tries at a server that is down, which costs it nothing
_PATIENCE = 30.0  # a folder that is half written for longer is worth a warning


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
        has_watched: bool = False,
    ) -> None:
        """Unless it `copies`, a local source's files stay where they are.

        It `has_watched` if `current` is known to have been the origin's until lately.
        """
        self._core, self._source, self._call = core, source, call
        self._origin = core.origin(source)
        self._copies = copies and source.scheme == "local"
        self._revision = self._heard = current.snapshot.revision if current else ""
        is_plain = current is not None and is_rewritten_in_place(current.snapshot)
        self._rewrite = RewriteWatch(self._files_of(current) if current and is_plain else None)
        if current is not None and has_watched:
            self._rewrite.see(current.snapshot)
        self._files: ModelFiles | None = None
        self._warned: set[str] = set()
        self._changed_at = math.inf
        self.rest_needed = math.inf
        """After how many seconds the last look's files will count as whole, if they stay."""

    def look(self) -> list[OpenedModel]:
        """The revision to move to, if there is one.

        For a first version with the origin down, it is each that is cached, newest first.
        """
        self.rest_needed = math.inf
        try:
            snapshot, older = self._core.resolve(self._source, self._origin, self._call)
        except Error as error:
            self._rewrite.pause()
            if isinstance(error, NotFoundError):
                raise NotYetError(str(error)) from None
            raise
        if older is not None:
            self._rewrite.pause()
            cached = [] if self._revision else [snapshot, *older]
            return [self._open(each, offline=True) for each in cached]
        try:
            is_whole = not is_rewritten_in_place(snapshot) or self._is_whole(snapshot)
        except (FormatError, NotFoundError, ChangedError, HalfWrittenError) as error:
            if not self._revision:
                raise NotYetError(str(error)) from None
            if time.monotonic() - self._changed_at >= _PATIENCE:
                self.warn_once(
                    f"{self._source} has changed, and is not whole. {error}\nWrite every weights "
                    "file again, in order, or publish with `preheat push`."
                )
            return []
        if not is_whole or snapshot.revision == self._revision:
            return []
        mark_followed(opened := self._open(snapshot))
        return [opened]

    def _open(self, snapshot: Snapshot, *, offline: bool = False) -> OpenedModel:
        core, source = self._core, self._source
        if self._copies:
            return _CopiedModel(core, source, core.brought(snapshot, _CopyingReader(self._origin)))
        content = core.content(source, snapshot, self._origin, offline=offline)
        return OpenedModel(core, source, content)

    def _files_of(self, opened: OpenedModel) -> ModelFiles:
        with opened:
            checkpoints, files = opened.checkpoints(self._call), opened.content.files
        paths = [path for checkpoint in checkpoints for path in checkpoint.shards.paths]
        paths += [path for choice in components(opened.choice) for path in choice.plain]
        indexes = filter(None, (checkpoint.choice.index for checkpoint in checkpoints))
        return ModelFiles([files[path] for path in paths], [files[path] for path in indexes])

    def _is_whole(self, snapshot: Snapshot) -> bool:
        if self._rewrite.see(snapshot):
            self._files, self._changed_at = None, time.monotonic()
        if self._files is None:
            mark_followed(opened := self._open(snapshot))
            if not (files := self._files_of(opened)).weights:
                raise NotFoundError(f"{self._source} holds no weights.")
            self._files = files
        self.rest_needed = self._rewrite.rest_needed(self._files)
        if self.rest_needed > 0:
            return False
        with self._open(snapshot) as opened:  # a file that is still being written is too short
            for checkpoint in opened.checkpoints(self._call):
                checkpoint.shards.layouts(checkpoint.shards.paths, self._call)
        self._rewrite.accept(self._files)
        return True

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def wait(self, seconds: float, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """For about that long, unless a server says that the source has moved."""
        if self.rest_needed > 0:
            seconds = min(seconds, self.rest_needed)
        deadline, heard = time.monotonic() + seconds, self._heard
        listen_at = 0.0 if is_told(self._core, self._source) else math.inf
        while (now := time.monotonic()) < deadline and self._heard == heard and is_wanted():
            self._call.sleep(min(max(listen_at - now, 0), deadline - now, _RECONNECT))
            if time.monotonic() >= listen_at:
                listen_at = self._listen() + time.monotonic()

    def _listen(self) -> float:
        """A request that the server holds until the source moves, or for a few seconds.

        Returns how long to wait before the next.
        """
        source, query = self._source, {"source": str(self._source), "after": self._heard}
        pause = _RECONNECT
        for watch in self._core.servers.ranked(file_key(source.name), insist=True):
            try:
                response = watch.server.request("GET", "wait", query, what=f"news of {source}")
                if response.status == PENDING:
                    response.discard()
                    return 0.0
                self._heard = watch.server.decode(response, _resolved.decode).snapshot.revision
                return math.inf  # if it is the same, no one tells the server either: an alias
            except Error:  # another server may have it, and the next look says why not
                pause = math.inf if watch.server.id else pause
        return pause


_resolved = msgspec.json.Decoder(Resolved)
