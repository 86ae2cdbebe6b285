"""The models that a program asks for: their snapshots, and their files one at a time."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from preheat import _formats
from preheat._cache import CacheCore, OpenedModel, filling, hub_cache
from preheat._cache.settings import Settings
from preheat._errors import (
    FormatError,
    GatedError,
    NotFoundError,
    OriginError,
    ServerOwnedError,
    TransientError,
)
from preheat._manifest import File, Snapshot
from preheat._model import Use
from preheat._origins import Source
from preheat._run.progress import SharedProgress
from preheat._transfer import CallContext, SnapshotContent, spans_of

_FRESH = 2.0  # a client asks for a model's files one after another: one check does for several
HUB_REST = 30.0
"""Seconds for which a hub that did not answer is not waited for again."""
_SHORT_WAIT = 2.0


class FoundModel(NamedTuple):
    """A repo at a commit, and the cache that fetches it with the asker's token."""

    core: CacheCore
    source: Source
    snapshot: Snapshot
    files: dict[str, File]
    checked: bool
    """False if neither a server nor the hub could be asked just now."""

    def content(self) -> contextlib.closing[SnapshotContent]:
        return contextlib.closing(self.core.content(self.source, self.snapshot))

    def has(self, file: File) -> bool:
        with self.content() as content:
            return content.state(file, checked=False).has()


class _BriefCall(CallContext):
    """A look at the origin that leaves waiting to the program, which may have a cache to use."""

    _has_slept = False

    def sleep(self, seconds: float) -> None:
        if seconds > _SHORT_WAIT:
            raise OriginError("The hub asks for a pause.")
        if self._has_slept:
            raise TransientError("The hub cannot be reached. Check the network and HF_ENDPOINT.")
        self._has_slept = True
        super().sleep(seconds)


class HubModels:
    """Any thread may use it. It never uses the saved login, only the token that it is given."""

    def __init__(self, settings: Settings, progress: SharedProgress) -> None:
        self._settings, self._progress = settings, progress
        self._cores: dict[str, CacheCore] = {}
        self._found: dict[tuple[str, Source], tuple[FoundModel, float]] = {}
        self._resolving: dict[Source, threading.Lock] = {}
        self._used: set[str] = set()

    def core(self, token: str) -> CacheCore:
        if token not in self._cores:
            core = CacheCore(dataclasses.replace(self._settings, hf_token=token), None)
            core.takes_partial = False
            self._cores.setdefault(token, core)
        return self._cores[token]

    def forget(self) -> None:
        """The program may have moved a branch."""
        self._found = {}

    def find(self, source: Source, token: str) -> FoundModel:
        with self._resolving.setdefault(source, threading.Lock()):
            known = self._found = {
                k: it for k, it in self._found.items() if it[1] > time.monotonic()
            }
            if (token, source) in known:
                return known[token, source][0]
            try:
                found = self._resolve(self.core(token), source)
            except ServerOwnedError:  # a stock client has no other way to name it
                found = self._resolve(self.core(token), source.under("preheat"))
            lasts = _FRESH if found.checked and not source.is_pinned else HUB_REST
            self._found = {**self._found, (token, source): (found, time.monotonic() + lasts)}
            return found

    @staticmethod
    def _resolve(core: CacheCore, source: Source) -> FoundModel:
        known = source.is_pinned and next(core.catalog.snapshots(source), None)
        insist = bool(known and known.is_masked)  # it was listed for a token that could not read it
        snapshot, older = core.resolve(source, core.origin(source), _BriefCall(), insist=insist)
        if snapshot.is_masked:
            raise GatedError(f"{source.repo} is gated.")
        if older is not None and hub_cache.later_snapshot(core.catalog, source):
            raise TransientError(  # the program then turns to that cache by itself
                f"The hub is out of reach, and the Hugging Face cache has a later {source.repo}."
            )
        files = {file.path: file for file in snapshot.files}
        return FoundModel(core, source, snapshot, files, older is None)

    @contextlib.contextmanager
    def fetched(self, found: FoundModel, file: File) -> Iterator[Path | None]:
        """Where the store has all of a file, checked. None if it is empty."""
        spare = spans_of([file])
        with found.content() as content, found.core.lease(spare):
            try:
                with self._progress.call(found.source, file.size) as call:
                    opened = _model_of(found, content, file, call)
                    opened.own([file])
                    filling.fill_whole(opened, [file], call)
                    progress = call.progress
                yield content.path(file)
                if _formats.is_weights(file.path) and opened.id not in self._used:
                    self._used.add(opened.id)
                    size = sum(found.files[path].size for path in opened.record.paths)
                    opened.used(Use(None, replace(progress, total=size)))
            finally:
                found.core.settle(spare)


def _model_of(
    found: FoundModel, content: SnapshotContent, file: File, call: CallContext
) -> OpenedModel:
    """The repo's main model, unless the file is the weights of another."""
    with contextlib.suppress(FormatError, NotFoundError):
        opened = OpenedModel(found.core, found.source, content)
        opened.checkpoints(call)  # only its index names its shards
        if not _formats.is_weights(file.path) or file.path in opened.record.paths:
            return opened
    return OpenedModel(found.core, dataclasses.replace(found.source, path=file.path), content)
