"""One model of one snapshot, with all that it takes to read it through the cache."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol, Self, TypeVar

from msgspec.structs import replace

from preheat import _formats
from preheat._cache import folders
from preheat._cache.catalog import Catalog, ModelRecord
from preheat._cache.history import History, Request, as_runs
from preheat._cache.servers.owned import hub_spelling
from preheat._cache.settings import Settings
from preheat._errors import DiscardedError, FormatError, StoreError, UsageError
from preheat._formats import Choice, NoHeaderError
from preheat._formats.names import join
from preheat._formats.pulling import FileFilter, Pull, is_training_state, sort_files
from preheat._frameworks import Target
from preheat._manifest import MANIFEST_SUFFIX, File, Snapshot, file_key
from preheat._model import Checkpoint, Model, Use
from preheat._origins import Source
from preheat._origins.revisions import location
from preheat._origins.source import TEMPLATE
from preheat._spans import Spans
from preheat._store import DiskStore, FileStore, Store
from preheat._transfer import CallContext, SnapshotContent

T = TypeVar("T")


class CoreView(Protocol):
    """As much of a `CacheCore` as its own parts need."""

    settings: Settings
    store: FileStore
    records: Store
    catalog: Catalog
    history: History

    def is_misnamed(self, source: Source) -> bool: ...

    def lease(self, keys: Iterable[str]) -> contextlib.AbstractContextManager[None]: ...

    def peek(self, snapshot: Snapshot) -> SnapshotContent: ...

    def adopt(self, source: Source, content: SnapshotContent, call: CallContext) -> None: ...

    def pull(self, opened: "OpenedModel", call: CallContext) -> Path: ...

    def note(self, request: Request) -> None: ...

    def settle(self, spare: Mapping[str, Spans]) -> None: ...


def choose(source: Source, snapshot: Snapshot) -> Choice:
    def spell(path: str, variant: str) -> str:
        if snapshot.is_pushed and not source.is_repo and path != source.path:
            folder, path = location(source, replace(snapshot.files[0], path=path))
            return str(folder.at("").within(path, variant))
        return str(source.within(path, variant))

    paths = [file.path for file in snapshot.files]
    return _formats.choose(paths, path=source.path, variant=source.variant, spell=spell)


def components(choice: Choice) -> Iterator[Choice]:
    """The choice itself, and a pipeline's parts."""
    yield choice
    for part in choice.parts:
        yield from components(part)


def model_id(snapshot: Snapshot, choice: Choice) -> str:
    """The same for every way to spell one model."""
    weights = [p for c in components(choice) for p in (c.index, *c.weights, *c.plain) if p]
    return file_key(hub_spelling(snapshot.name), snapshot.revision, *weights or [choice.folder])


def imports_key(source: Source) -> str:
    """The record of the imports that wait to be compared with this source's origin."""
    return f"imports/{file_key(source.base)}"


class OpenedModel:
    """Close it when done. It reads an index only once something needs it."""

    def __init__(self, core: CoreView, source: Source, content: SnapshotContent) -> None:
        self.core, self.content, self.snapshot = core, content, content.snapshot
        self.asked = source
        """As the user gave it."""
        self.source = source.at(self.snapshot.revision)
        self.choice = choose(source, self.snapshot)
        self.id = model_id(self.snapshot, self.choice)
        self.is_followed = False
        """Whether it was opened for a follower, which removes what it has moved on from."""
        self._checkpoints: dict[tuple[object, ...], Checkpoint] = {}
        self._further: dict[str, None] = {}
        self._may_adopt = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.content.close()

    @property
    def is_local(self) -> bool:
        return self.content.local is not None

    @property
    def is_on_disk(self) -> bool:
        """Whether its cache has files that can be linked to."""
        return isinstance(self.core.store, DiskStore)

    @property
    def pulled_folder(self) -> Path | None:
        return folders.pulled_folder(self.core.store, self.record)

    @property
    def folder(self) -> Path:
        """Where `pull` puts it."""
        return folders.folder_for(folders.on_disk(self.core.store), self.record)

    def pull(self, call: CallContext) -> Path:
        return self.core.pull(self, call)

    def publish(self, files: Iterable[File]) -> None:
        """Make its folder appear with these files, which the store has whole."""
        paths = {file.path: self.content.path(file) for file in files}
        folders.publish(folders.on_disk(self.core.store), self.folder, paths)

    def unlink_stale(self, files: Iterable[File]) -> None:
        """Names of files that the store no longer has would take the budget's room twice."""
        folder = self.folder
        for file in files if folder.is_dir() else ():
            with contextlib.suppress(StoreError):
                if not folders.stale_links(folder, {file.path: self.content.path(file)}):
                    continue
            with contextlib.suppress(OSError):
                (folder / file.path).unlink()
                self.core.store.recount()

    def checkpoint(self, call: CallContext, choice: Choice | None = None) -> Checkpoint:
        """The model's tensors, or those of one of a pipeline's parts."""
        if choice is None:
            self.identify(call, fetch=True)
        choice = choice or self.choice
        key = (choice.index, choice.weights)
        if key not in self._checkpoints:
            self._adopt(call)
            self._checkpoints[key] = Checkpoint(self.content, choice, call)
            self.register()
        return self._checkpoints[key]

    def model(self, target: Target, call: CallContext) -> Model:
        return Model(self.checkpoint(call), str(self.source), target, self)

    def checkpoints(self, call: CallContext) -> list[Checkpoint]:
        """One for each component that has tensors."""
        self._adopt(call)
        self.identify(call, fetch=False)
        return [self.checkpoint(call, c) for c in components(self.choice) if not c.why_not]

    def identify(self, call: CallContext, *, fetch: bool) -> None:
        """A file that the source names is weights if its first bytes say so."""
        choice = self.choice
        if choice.is_named and len(choice.plain) == 1:
            self._adopt(call)
            file = self.content.files[choice.plain[0]]
            with contextlib.suppress(NoHeaderError if fetch else FormatError):
                if fetch:
                    self.content.layout(file, call)
                if fetch or self.content.cached_layout(file):
                    self.choice = replace(choice, weights=choice.plain, plain=(), why_not="")

    def sort_files(self, wanted: FileFilter, call: CallContext) -> Pull:
        """The files that a pull takes, and why it leaves out the others."""
        own = {path for c in components(self.choice) for path in (c.index, *c.plain) if path}
        for checkpoint in self.checkpoints(call):
            own.update(checkpoint.shards.paths)
            if checkpoint.shards.has_stale_index:
                own.discard(checkpoint.choice.index or "")
        choice = self.choice
        top = (
            choice.folder
            if choice.is_named or TEMPLATE in self.source.path
            else self.source.path.strip("/")
        )
        found = sort_files(self.content.files, top, choice, own, wanted)
        is_import = self.snapshot.imported and not self.snapshot.revision
        if is_import and wanted.exclude and not own.issubset(found.taken):
            raise UsageError("An import stands in for its source, so it needs the model's weights.")
        if not all(path.startswith(join(choice.folder, "")) for path in found.taken):
            self.choice = replace(choice, folder=top)
        return found

    def own(self, files: Iterable[File]) -> None:
        """Count these files as the model's, before any of them is fetched."""
        self._further.update((file.path, None) for file in files)
        self.register()

    def _adopt(self, call: CallContext) -> None:
        may_adopt, self._may_adopt = self._may_adopt, False
        if may_adopt:
            self.core.adopt(self.asked, self.content, call)

    def restarting(self, action: Callable[[], T]) -> T:
        """Run `action`, and again if a file fails its hash under it."""

        def forget(error: DiscardedError) -> None:
            for checkpoint in self._checkpoints.values():
                checkpoint.forget(error)

        return self.content.restarting(action, forget)

    @property
    def record(self) -> ModelRecord:
        """Its paths hold the shards of those indexes that have been read, and what it owns."""
        paths = [path for c in self._checkpoints.values() for path in c.shards.paths]
        for choice in components(self.choice):
            small = filter(None, (choice.index, choice.config))
            plain = (path for path in choice.plain if not is_training_state(path))
            paths += (*small, *choice.weights, *plain, *choice.extras)
        source, snapshot = self.source, self.snapshot
        return ModelRecord(
            self.id,
            snapshot.name,
            snapshot.revision,
            str(source.at("")),
            tuple(dict.fromkeys((*paths, *self._further))),
            source.path,
            source.variant,
            time.time(),
        )

    @property
    def small_files(self) -> list[File]:
        """Those that a load of any layer may read."""
        paths = [path for c in components(self.choice) for path in (c.index, c.config) if path]
        paths += [path for path in self.record.paths if path.endswith(MANIFEST_SUFFIX)]
        return [self.content.files[path] for path in paths]

    def register(self) -> None:
        """Put the model in the catalog, so that its files have an owner."""
        if not self.is_local and not self.content.peek:
            self.core.catalog.add(self.record, self.asked, self.snapshot)

    def used(self, use: Use, *, ahead: bool = False, weight: float = 1.0, ago: float = 0) -> None:
        if self.is_local:
            return
        self.register()  # it may have been evicted since it was opened
        progress = use.progress
        self.core.note(
            Request(
                round(time.time() - ago, 3),
                self.id,
                str(self.asked.at("") if self.asked.is_pinned else self.asked),
                progress.total,
                None if use.layers is None else as_runs(use.layers),
                progress.fetched,
                round(progress.seconds, 3) if progress.fetched else 0.0,
                ahead,
                weight,
            )
        )

    def settle(self, spare: Mapping[str, Spans]) -> None:
        if self.is_local:
            return
        if not spare and self.core.catalog.model(self.id) is None:
            self.register()  # it was removed, and a model that was still open has fetched more
        self.core.settle(spare)
