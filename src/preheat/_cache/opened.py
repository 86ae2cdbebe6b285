"""One model of one snapshot, with all that it takes to read it through the cache."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Self, TypeVar

from preheat import _formats
from preheat._cache.catalog import ModelRecord
from preheat._cache.history import Request, as_runs
from preheat._cache.servers.owned import hub_spelling
from preheat._errors import DiscardedError
from preheat._formats import Choice
from preheat._frameworks import Target
from preheat._manifest import MANIFEST_SUFFIX, File, Snapshot, file_key
from preheat._model import Checkpoint, Model, Use
from preheat._origins import Source
from preheat._spans import Spans
from preheat._transfer import Supply, Work, restarting

if TYPE_CHECKING:
    from preheat._cache.home import Home

T = TypeVar("T")


def choose(source: Source, snapshot: Snapshot) -> Choice:
    def spell(path: str, variant: str) -> str:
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
    return file_key(hub_spelling(snapshot.name), snapshot.revision, *weights)


def imports_key(source: Source) -> str:
    """The record of the imports that wait to be compared with this source's origin."""
    return f"imports/{file_key(source.base)}"


class Opened:
    """Close it when done. It reads an index only once something needs it."""

    def __init__(self, home: "Home", source: Source, supply: Supply) -> None:
        self.home, self.supply, self.snapshot = home, supply, supply.snapshot
        self.asked = source
        """As the user gave it."""
        self.source = source.at(self.snapshot.revision)
        self.choice = choose(source, self.snapshot)
        self.id = model_id(self.snapshot, self.choice)
        self._checkpoints: dict[tuple[object, ...], Checkpoint] = {}
        self._may_adopt = not (self.is_local or supply.peek or self.snapshot.imported)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.supply.close()

    @property
    def is_local(self) -> bool:
        return self.supply.local is not None

    def checkpoint(self, work: Work, choice: Choice | None = None) -> Checkpoint:
        """The model's tensors, or those of one of a pipeline's parts."""
        choice = choice or self.choice
        key = (choice.index, choice.weights)
        if key not in self._checkpoints:
            self._adopt(work)
            self._checkpoints[key] = Checkpoint(self.supply, choice, work)
            self.register()
        return self._checkpoints[key]

    def model(self, target: Target, work: Work) -> Model:
        return Model(self.checkpoint(work), str(self.source), target, self)

    def checkpoints(self, work: Work) -> list[Checkpoint]:
        """One for each component that has tensors."""
        self._adopt(work)
        return [self.checkpoint(work, c) for c in components(self.choice) if not c.why_not]

    def _adopt(self, work: Work) -> None:
        """Before anything is fetched, look for it among the files that were imported."""
        store, may_adopt, self._may_adopt = self.home.store, self._may_adopt, False
        if may_adopt and store.records.get(imports_key(self.source)) and store.writable:
            from preheat._cache.files.adoption import adopt

            adopt(self, work)

    def restarting(self, action: Callable[[], T]) -> T:
        """Run `action`, and again if a file fails its hash under it."""

        def forget(error: DiscardedError) -> None:
            for checkpoint in self._checkpoints.values():
                checkpoint.forget(error)

        return restarting(self.supply, action, forget)

    @property
    def record(self) -> ModelRecord:
        """Its paths hold the shards of those indexes that have been read."""
        paths = [path for c in self._checkpoints.values() for path in c.shards.paths]
        for choice in components(self.choice):
            small = filter(None, (choice.index, choice.config))
            paths += (*small, *choice.weights, *choice.plain, *choice.extras)
        source, snapshot = self.source, self.snapshot
        return ModelRecord(
            self.id,
            snapshot.name,
            snapshot.revision,
            str(source.at("")),
            tuple(dict.fromkeys(paths)),
            source.path,
            source.variant,
            time.time(),
        )

    @property
    def small_files(self) -> list[File]:
        """Those that a load of any layer may read."""
        paths = [path for c in components(self.choice) for path in (c.index, c.config) if path]
        paths += [path for path in self.record.paths if path.endswith(MANIFEST_SUFFIX)]
        return [self.supply.files[path] for path in paths]

    def register(self) -> None:
        """Put the model in the catalog, so that its files have an owner."""
        if not self.is_local and not self.supply.peek:
            self.home.catalog.add(self.record, self.asked, self.snapshot)

    def used(self, use: Use, *, ahead: bool = False, weight: float = 1.0, ago: float = 0) -> None:
        if self.is_local:
            return
        self.register()  # it may have been evicted since it was opened
        progress = use.progress
        self.home.note(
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
        if not spare and self.home.catalog.model(self.id) is None:
            self.register()  # it was removed, and a model that was still open has fetched more
        self.home.mend_folders()
        if self.home.budget is not None:
            self.home.budget.settle(spare)
