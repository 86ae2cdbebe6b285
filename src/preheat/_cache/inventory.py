"""What the store holds, by model and by layer. It trusts the ledgers, and fetches nothing."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec

from preheat import _formats
from preheat._cache import folders
from preheat._cache.catalog import ModelRecord, is_only_copy, kept_ids
from preheat._cache.nearest import suggest
from preheat._cache.opened import CoreView, OpenedModel, choose, model_id
from preheat._cache.servers.owned import owned_error
from preheat._errors import Error, NotFoundError
from preheat._manifest import File, Level, Snapshot
from preheat._model import OUTSIDE
from preheat._origins import Source, parse_source
from preheat._spans import Span, Spans
from preheat._store import DiskMirror, DiskStore
from preheat._transfer import CallContext, spans_of


class CachedModel(msgspec.Struct, frozen=True):
    """One revision of one model in a cache."""

    source: str
    revision: str
    size: int
    """The bytes that its files take, those shared with other models included."""
    layers: list[int]
    """The layers that are here whole."""
    complete: bool
    """Whether all its weights are here."""
    last_used: float
    """Seconds since the epoch."""
    pinned: bool
    path: str | None
    """Its folder, if it was pulled with its weights."""
    shared: int = 0
    """The part of `size` that is linked from outside the cache too, as from the Hugging Face cache.
    It counts against no budget, and removing the model does not free it."""


class Contents:
    """A model's bytes by layer, as far as its headers are here."""

    def __init__(self) -> None:
        self.layers: dict[int, dict[str, Spans]] = {}
        """Each layer's spans by file key. `OUTSIDE` also has the files that hold no tensors."""
        self.heads: dict[str, Spans] = {}
        """What every load reads: headers, the index, the config and manifests."""
        self.unknown: set[int] = set()
        """Layers with a tensor whose header is not here."""
        self.weights: dict[str, Spans] = {}


class HeldModel:
    """A cached model."""

    def __init__(
        self, core: CoreView, record: ModelRecord, snapshot: Snapshot, marks: Collection[str]
    ) -> None:
        self.core, self.record, self.snapshot = core, record, snapshot
        self.pinned = f"pins/{record.id}" in marks
        self.is_only_copy = is_only_copy(record, snapshot, marks)
        self.folder: Path | None = folders.pulled_folder(core.store, record)
        paths = set(record.paths)
        self.files = [file for file in snapshot.files if file.path in paths]
        self.keys = {file.key for file in self.files}

    @property
    def is_kept(self) -> bool:
        """Whether neither a budget nor `prune` may touch it."""
        return self.pinned or self.is_only_copy

    @property
    def source(self) -> Source:
        """Pinned."""
        return parse_source(self.record.source).at(self.record.revision)

    def present(self, file: File, within: Spans | None = None) -> tuple[Spans, Level]:
        """What can be read of a file, or of these spans of it, and its weakest level."""
        stored = self.core.store.peek_readable(file.key, file.size)
        if stored is None:
            return Spans(), Level.PUBLISHED
        with contextlib.closing(stored):
            ledger = stored.ledger
            present = ledger.present if within is None else ledger.present & within
            levels = (ledger.level(*span) for span in present)
            return Spans() if ledger.condemned else present, min(levels, default=max(Level))

    def whole_files(self) -> dict[str, Path | None]:
        """Where the disk store has each file that is complete. None is an empty one."""
        found: dict[str, Path | None] = {file.path: None for file in self.files if not file.size}
        for file in self.files:
            if file.size and (mirror := self.core.store.peek(file.key, file.size)):
                with contextlib.closing(mirror):
                    if isinstance(mirror, DiskMirror) and mirror.complete:
                        found[file.path] = mirror.path
        return found

    def pulled_files(self) -> list[File]:
        """Those that its folder was given. With no list of them, those that it can be seen to."""
        if (folder := self.folder) is None:
            return []
        listed = set(self.record.pulled)
        sizes = {} if listed else self.core.store.sizes()

        def was_pulled(file: File) -> bool:
            if file.path in listed or os.path.lexists(folder / file.path):
                return True
            return not listed and (_formats.is_weights(file.path) or file.key in sizes)

        return list(filter(was_pulled, self.files))

    def mend_folder(self) -> None:
        if self.folder is not None and isinstance(store := self.core.store, DiskStore):
            with contextlib.suppress(OSError):
                whole, paths = self.whole_files(), {file.path for file in self.pulled_files()}
                folders.relink(store, self.folder, {it: whole[it] for it in whole if it in paths})

    def peek(self) -> OpenedModel:
        return OpenedModel(self.core, self.source, self.core.peek(self.snapshot))

    @functools.cached_property
    def contents(self) -> Contents:
        contents = Contents()
        spans: dict[int, dict[str, list[Span]]] = {}
        with contextlib.suppress(Error), self.peek() as opened:
            for checkpoint in opened.checkpoints(CallContext()):
                weight_map, shards = checkpoint.known_weight_map(), checkpoint.shards
                is_main = checkpoint.choice is opened.choice  # a pipeline's parts have no layers
                layer_of = checkpoint.known_architecture(weight_map if is_main else {}).layer_of
                layouts = shards.cached(shards.paths)
                for layout in layouts.values():
                    key, infos = layout.file.key, checkpoint.tensors_of(layout)
                    contents.heads[key] = Spans.first(len(layout.head))
                    contents.weights[key] = Spans.of(infos)
                    for info in infos:
                        layer = OUTSIDE if (number := layer_of(info.name)) is None else number
                        span = info.offset, info.offset + info.size
                        spans.setdefault(layer, {}).setdefault(key, []).append(span)
                for name, path in weight_map.items() if len(layouts) < len(shards.paths) else ():
                    if path not in layouts and (number := layer_of(name)) is not None:
                        contents.unknown.add(number)
            contents.heads |= spans_of(opened.small_files)
        for file in self.files:
            if file.key not in contents.heads:
                spans.setdefault(OUTSIDE, {})[file.key] = [(0, file.size)]
                if _formats.is_weights(file.path):
                    contents.weights[file.key] = Spans.first(file.size)
        for layer, by_key in spans.items():
            contents.layers[layer] = {key: Spans(found) for key, found in by_key.items()}
        return contents

    def describe(
        self, sizes: dict[str, int], shared: dict[str, int], last_used: float
    ) -> CachedModel:
        contents, shared_size = self.contents, sum(shared.get(key, 0) for key in self.keys)
        here = {file.key: self.present(file)[0] for file in self.files if file.key in sizes}

        def has(wanted: dict[str, Spans]) -> bool:
            return not any(spans - here.get(key, Spans()) for key, spans in wanted.items())

        layers = contents.layers.keys() - contents.unknown - {OUTSIDE}
        return CachedModel(
            self.record.source,
            self.record.revision,
            sum(sizes.get(key, 0) for key in self.keys) + shared_size,
            sorted(layer for layer in layers if has(contents.layers[layer])),
            has(contents.weights),
            last_used,
            self.pinned,
            self.path,
            shared_size,
        )

    @property
    def path(self) -> str | None:
        """The folder that `pull` gave out, unless that has only the small files."""
        if self.folder is None:
            return None
        with contextlib.suppress(Error):
            choice = choose(self.source, self.snapshot)
            own = {choice.index, *choice.weights, *choice.unindexed}
            is_model = _formats.is_weights if choice.why_not else own.__contains__
            has_model = any(is_model(file.path) for file in self.pulled_files())
            return str(self.folder / choice.folder) if has_model else None
        return str(self.folder)


def held_models(core: CoreView) -> list[HeldModel]:
    marks, snapshot = core.catalog.marks(), functools.cache(core.catalog.snapshot)
    return [
        HeldModel(core, record, found, marks)
        for record in sorted(core.catalog.models(), key=lambda r: (r.source, -r.created))
        if (found := snapshot(record.name, record.revision)) is not None
    ]


def held_model(core: CoreView, model_id: str, marks: Collection[str]) -> HeldModel | None:
    record = core.catalog.model(model_id)
    snapshot = record and core.catalog.snapshot(record.name, record.revision)
    return HeldModel(core, record, snapshot, marks) if record and snapshot else None


def lost_ids(core: CoreView, models: Iterable[HeldModel]) -> set[str]:
    """Kept models whose records cannot be read. Any file with no owner may be one of theirs."""
    return kept_ids(core.catalog.marks()) - {model.record.id for model in models}


def last_uses(core: CoreView, models: Iterable[HeldModel]) -> dict[str, float]:
    """By model id."""
    times = {model.record.id: model.record.created for model in models}
    for request in core.history.read():
        if request.model in times:
            times[request.model] = max(times[request.model], request.time)
    return times


def describe(core: CoreView, models: list[HeldModel]) -> list[CachedModel]:
    sizes, shared, times = core.store.sizes(), core.store.shared(), last_uses(core, models)
    return [model.describe(sizes, shared, times[model.record.id]) for model in models]


def matching(core: CoreView, source: Source, models: list[HeldModel]) -> list[HeldModel]:
    """The models that a source names. With no revision, that is all of theirs."""
    source = core.catalog.respelt(source)
    revisions = core.catalog.revisions(source) if source.revision else ()

    def matches(model: HeldModel) -> bool:
        record = model.record
        is_inside = not source.path and model.source.base == source.base
        if record.name != source.name and not is_inside:
            return False
        if source.revision and not (
            record.revision in revisions
            or (len(source.revision) >= 7 and record.revision.startswith(source.revision.lower()))
        ):
            return False
        if not source.variant and (not source.is_repo or not source.path):
            return True
        if not source.variant and f"{record.path}/".startswith(f"{source.path}/"):
            return True
        with contextlib.suppress(Error):
            return model_id(model.snapshot, choose(source, model.snapshot)) == record.id
        return False

    if found := list(filter(matches, models)):
        return found
    if core.is_misnamed(source):
        raise owned_error(source)
    error = NotFoundError(f"{source} is not in the cache. `preheat ls` shows what is.")
    suggest(error, source, (model.record for model in models))
    raise error
