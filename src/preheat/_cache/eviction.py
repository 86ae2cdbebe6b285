"""Which bytes go when room is needed: the coldest layers first, and a pulled model whole."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from preheat._cache import folders
from preheat._cache.history import Request, counted, includes, rate_of
from preheat._cache.inventory import Held
from preheat._demand import fetch_seconds, policy_named
from preheat._manifest import BLOCK_SIZE
from preheat._model import OUTSIDE, spans_of
from preheat._spans import Spans

if TYPE_CHECKING:
    from preheat._cache.home import Home


@dataclass(eq=False)
class Unit:
    """What is evicted in one step. A file's bytes go once no unit is left that claims them."""

    model: Held
    spans: Mapping[str, Spans]
    rank: tuple[float, ...] = ()
    is_whole: bool = False
    """It is a pulled model, or what a model has left once its layers are gone."""


@dataclass
class Step:
    """The units to drop, and what then stays of each file that they touch."""

    units: list[Unit] = field(default_factory=list)
    kept: dict[str, Spans] = field(default_factory=dict)
    freed: dict[str, int] = field(default_factory=dict)


class Eviction:
    """One round of making room. `spare` stays; the caller has one lease on each of its files."""

    def __init__(self, home: "Home", spare: Mapping[str, Spans], models: list[Held]) -> None:
        self._home, self._store, self._spare = home, home.store, spare
        self._sizes = home.store.sizes()
        self._models = models
        self._files = {file.key: file for model in self._models for file in model.files}
        self._fixed = {key for model in self._models if model.pinned for key in model.keys}
        self._fixed.update(
            key
            for key in self._sizes
            if (key in spare and key in self._files and spare[key].size >= self._files[key].size)
            or self._store.is_leased(key, own=key in spare)
        )
        self._claims: dict[str, list[Unit]] = {}
        self._units = sorted(self._all_units(), key=lambda unit: unit.rank, reverse=True)

    @property
    def orphans(self) -> list[str]:
        """Keys of the files that belong to no model."""
        return sorted(self._sizes.keys() - self._files.keys() - self._fixed - self._spare.keys())

    def _all_units(self) -> Iterator[Unit]:
        if not any(key in self._files for key in self._sizes.keys() - self._fixed):
            return
        policy, now = policy_named(self._home.settings.policy), time.time()
        requests: dict[str, list[Request]] = {}
        history = self._home.history.read()
        for request in counted(history):
            policy.record(request.item, request.time, request.weight)
        for request in history:
            requests.setdefault(request.model, []).append(request)
        for model in self._models:
            if model.pinned:
                continue
            own = requests.get(model.record.id, [])
            items = {request.item for request in own}
            last = max((request.time for request in own), default=model.record.created)
            size = max(sum(file.size for file in model.files), 1)
            cost = fetch_seconds(size, rate_of(own))
            top = policy.score(items, now, size=size, cost=cost)
            whole = spans_of(model.files)
            is_busy = not model.keys.isdisjoint(self._spare) or any(
                self._store.is_leased(key) for key in model.keys & self._fixed
            )
            units = []
            if model.folder is None:
                for layer, spans in model.contents.layers.items():
                    asked = [item for item in items if includes(item[1], layer)]
                    score = policy.score(asked, now, size=size, cost=cost)
                    # Of equals, the last layers go first: what stays is where a stream starts.
                    units.append(Unit(model, spans, (score, last, 0, -layer)))
                whole = model.contents.heads
            units.append(Unit(model, whole, (top, last, 1, -OUTSIDE), is_whole=True))
            for unit in units:
                for key in unit.spans:
                    self._claims.setdefault(key, []).append(unit)
            yield from units[:-1] if is_busy else units

    def plan(self, amount: float) -> Step:
        """The next units, until about `amount` bytes would be freed or none is left."""
        step = Step()
        while self._units and sum(step.freed.values()) < amount:
            unit = self._units.pop()
            step.units.append(unit)
            for key in unit.spans:
                self._claims[key].remove(unit)
            for key in unit.model.keys if unit.is_whole else unit.spans:
                if key in self._sizes and key not in self._fixed:
                    self._reckon(step, key, unit.model)
        return step

    def _reckon(self, step: Step, key: str, model: Held) -> None:
        claims = (unit.spans[key] for unit in self._claims.get(key, ()))
        kept = Spans(span for spans in (*claims, self._spare.get(key, ())) for span in spans)
        present = model.present(self._files[key])[0]
        staying = (kept & present).size
        has_slack = key not in self._spare and is_bloated(self._sizes[key], present.size)
        if not kept or staying < present.size or has_slack:
            step.kept[key] = kept
            step.freed[key] = self._sizes[key] - staying if kept else self._sizes[key]

    def carry_out(self, step: Step) -> None:
        gone = [unit.model for unit in step.units if unit.is_whole]
        for model in gone:
            if model.folder is not None:
                folders.withdraw(model.folder)
        for key, kept in sorted(step.kept.items(), key=lambda item: item[1].size):
            if not kept:
                self._store.remove(key)
            elif holding := self._store.peek(key, self._files[key].size):
                with contextlib.closing(holding):
                    blocks = [] if holding.ledger.condemned else holding.ledger.blocks_in(kept)
                    holding.keep_only(blocks, evicting=True)  # which checks what it copies
        for model in gone:
            self._home.catalog.drop(model.record)
        if gone:
            self._home.catalog.sweep({model.record.name for model in gone})
        self._sizes = self._store.sizes()


def is_bloated(room: int, present: int) -> bool:
    """Whether a fetch that was cut short has left enough room reserved to be worth a copy."""
    return room > 1.1 * present + 2 * BLOCK_SIZE
