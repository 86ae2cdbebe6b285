"""`max_size`, the most that a store may take across processes, and the eviction that holds it."""

import contextlib
import functools
import heapq
import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from preheat._cache import folders
from preheat._cache.catalog import kept_ids
from preheat._cache.history import Request, counted, includes, rate_of
from preheat._cache.inventory import HeldModel, held_model
from preheat._cache.opened import CoreView
from preheat._cache.outlines import Outline
from preheat._demand import Policy, fetch_seconds, policy_named
from preheat._errors import NoSpaceError, StoreError
from preheat._manifest import BLOCK_SIZE, File
from preheat._model import OUTSIDE
from preheat._spans import Spans
from preheat._store import DiskStore
from preheat._transfer import spans_of
from preheat._units import format_size

# Kept free on a disk for what a call writes after its blocks: records, the history, a folder.
_MARGIN = 32 << 10


class Budget:
    """The transfer engine's `SpaceBudget`."""

    def __init__(self, core: CoreView, max_size: int) -> None:
        self._core, self.max_size = core, max_size
        core.store.keep_tally()
        self._margin = _MARGIN if isinstance(core.store, DiskStore) else 0
        self.evicted = 0
        """The bytes that this object has freed."""
        self.evictions = 0
        """The layers and models that it has dropped."""
        self.on_evicted: Callable[[HeldModel, int], object] = lambda model, size: None
        """Told how many bytes each step has taken from each model."""

    def make(self, need: int, keep: Mapping[str, Spans], *, whole: bool) -> int:
        most = self.max_size - self._margin
        return max(min(need, most - self.shrink(most - need, keep, or_not=whole)), 0)

    def shrink(self, target: int, spare: Mapping[str, Spans], *, or_not: bool = False) -> int:
        """Evict until the store takes `target` bytes at most. Returns what it takes.

        Where that cannot be reached it evicts all that it can, `or_not` at all.
        """
        store = self._core.store
        usage = before = store.usage()
        if usage > target:
            eviction = Eviction(self._core, spare)
            eviction.sweep()
            while (usage := store.usage()) > target:
                step = eviction.plan(usage - target)
                if or_not and step.size < usage - target:
                    eviction = Eviction(self._core, spare, at_any_cost=True)
                    if (step := eviction.plan(usage - target)).size < usage - target:
                        break
                if not (step.units or step.kept):
                    break
                eviction.carry_out(step)
                self.evictions += len(step.units)
                for model, size in eviction.losses(step).items():
                    self.on_evicted(model, size)
                or_not = False
                if usage - store.usage() < step.size // 2:
                    store.recount()  # someone has changed the folder unannounced
        self.evicted += max(before - usage, 0)
        return usage

    def settle(self, spare: Mapping[str, Spans]) -> None:
        """Get back within the budget, at the cost of `spare` only if nothing else will do."""
        store = self._core.store
        if store.writable and store.usage() > self.max_size:
            with contextlib.suppress(StoreError), store.exclusive():
                with store.lease(spare):
                    usage = self.shrink(self.max_size, spare)
                if usage > self.max_size:
                    self.shrink(self.max_size, {})

    def check(self, keep: Mapping[str, Spans], extra: int = 0) -> None:
        need = sum(spans.size for spans in keep.values()) + extra
        room = need + len(keep) * self._margin // 2
        is_tight = room > self.max_size - self._margin - self._core.store.usage()
        if is_tight and room > self.available(keep):
            raise self.refuse(need, keep)

    def available(self, keep: Mapping[str, Spans]) -> int:
        """The most that can be kept of these files, were all else evicted that can be."""
        return self.max_size - self._margin - self._kept(keep)

    def _kept(self, keep: Mapping[str, Spans]) -> int:
        """The room of pinned models and only copies, but for these files."""
        has_any = self._core.catalog.marks() or any(self._core.store.records.list("imports/"))
        return Eviction(self._core, keep).kept_size if has_any else 0

    def refuse(self, need: int, keep: Mapping[str, Spans] | None = None) -> NoSpaceError:
        pinned = self._kept(keep or {})
        message = (
            f"This needs {format_size(need)} kept, and PREHEAT_MAX_SIZE is "
            f"{format_size(self.max_size)}"
        )
        if pinned:
            message += f", of which {format_size(pinned)} is pinned, imported or uploaded"
        elif need < self.max_size:
            message += ", of which the rest is in use just now or taken by the cache's own records"
        advice = "`preheat unpin` or `rm` a model, " if pinned else ""
        return NoSpaceError(
            f"{message}.\nRaise it, {advice}select fewer layers, or use `load` or `stream`, which "
            "pass what does not fit through memory."
        )


# A file shrinks by a copy of what stays, which may be at most this many times what goes.
_MOST_COPIED = 1.5


@dataclass(eq=False)
class Unit:
    """What is evicted in one step. A file's bytes go once no unit is left that claims them."""

    model: HeldModel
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

    @property
    def size(self) -> int:
        return sum(self.freed.values())


class Eviction:
    """One round of making room. `spare` stays; the caller has one lease on each of its files.

    Models are ranked from their outlines, and read only when their turn has come. Until then they
    claim all of their files. Unless room is needed `at_any_cost`, a file that is mostly `spare` is
    not copied for the sake of the rest.
    """

    def __init__(
        self,
        core: CoreView,
        spare: Mapping[str, Spans],
        *,
        without: Collection[str] = (),
        at_any_cost: bool = False,
    ) -> None:
        self._core, self._store, self._spare = core, core.store, spare
        self._at_any_cost, self._now = at_any_cost, time.time()
        self._sizes, self._marks = core.store.sizes(), core.catalog.marks()
        self._shared = core.store.shared()
        self._take([it for it in core.catalog.outlines() if it.id not in without])
        self._files: dict[str, File] = {}
        self._present: dict[str, Spans] = {}
        self._claims: dict[str, list[Unit]] = {}
        self._loose = Step()  # the files that have bytes which no unit claims
        self._losers: dict[str, HeldModel] = {}  # by file key, the last to give it up
        self._read: set[str] = set()
        self._ties = itertools.count()

    def _take(self, outlines: list[Outline]) -> None:
        self._outlines = {outline.id: outline for outline in outlines}
        self._owners: dict[str, list[str]] = {}
        for outline in outlines:
            for key in (*outline.weights, *outline.others):
                self._owners.setdefault(key, []).append(outline.id)
        # What may never go is not left to an outline.
        ids = kept_ids(self._marks) | {outline.id for outline in outlines if outline.is_only_copy}
        models = [held_model(self._core, each, self._marks) for each in ids]
        self._has_lost = None in models
        self._kept = {key for model in models if model and model.is_kept for key in model.keys}
        if self._has_lost:  # any file with no owner may be that model's
            self._kept |= self._sizes.keys() - self._owners.keys()

    @property
    def kept_size(self) -> int:
        """The room that pinned models and only copies take, but for the files of `spare`."""
        return sum(self._sizes.get(key, 0) for key in self._kept - self._spare.keys())

    def _is_in_use(self, key: str) -> bool:
        return self._store.is_leased(key, own=key in self._spare)

    def sweep(self) -> None:
        """Remove the files and folders that belong to no model. Call it before `plan`."""

        def orphans() -> list[str]:
            unowned = self._sizes.keys() - self._owners.keys() - self._kept - self._spare.keys()
            return [key for key in unowned if not self._is_in_use(key)]

        if idle := orphans():  # a model is recorded before its files are let go
            self._take(self._core.catalog.outlines(reread=True))
            for key in set(idle).intersection(orphans()):
                self._store.remove(key)
        if not self._has_lost:
            folders.remove_strays(self._store, folders.find_strays(self._store, self._outlines))

    @functools.cached_property
    def _demand(self) -> tuple[Policy, dict[str, list[Request]]]:
        policy, requests = policy_named(self._core.settings.policy), dict[str, list[Request]]()
        history = self._core.history.read()
        for request in counted(history):
            policy.record(request.item, request.time, request.weight)
        for request in history:
            requests.setdefault(request.model, []).append(request)
        return policy, requests

    def _rank(self, outline: Outline, requests: list[Request]) -> tuple[float, float]:
        """The worth of a part of a model that serves these requests, and the model's last use."""
        policy, own = self._demand[0], self._demand[1].get(outline.id, [])
        size = max(outline.size, 1)
        cost = fetch_seconds(size, rate_of(own))
        score = policy.score({r.item for r in requests}, self._now, size=size, cost=cost)
        return score, max((request.time for request in own), default=outline.created)

    @functools.cached_property
    def _queue(self) -> list[tuple[tuple[float, ...], int, Outline | Unit]]:
        """A heap, in which a model that has not been read has the rank of its coldest layer."""
        queue: list[tuple[tuple[float, ...], int, Outline | Unit]] = []
        for outline in self._outlines.values():
            by_layers: dict[object, list[Request]] = {}
            for request in self._demand[1].get(outline.id, ()):
                by_layers.setdefault(request.layers, []).append(request)
            groups = [by_layers[None]] if None in by_layers else list(by_layers.values()) or [[]]
            rank = min(self._rank(outline, group) for group in groups)
            queue.append((rank, next(self._ties), outline))
        heapq.heapify(queue)
        return queue

    def _units_of(self, outline: Outline) -> Iterator[Unit]:
        model = held_model(self._core, outline.id, self._marks)
        if model is None:  # its record is damaged, so the next round finds its files unowned
            self._core.catalog.sweep()
        if model is None or model.is_kept:
            return
        self._read.add(outline.id)
        self._files |= {file.key: file for file in model.files}
        own, whole, units = self._demand[1].get(outline.id, []), spans_of(model.files), []
        # What its folder has goes only with the folder, which may have just the small files.
        pulled = spans_of(model.pulled_files())
        if model.folder is None or any(key not in pulled for key in outline.weights):
            by_layers = {request.layers: request for request in own}
            for layer, spans in model.contents.layers.items():
                asked = [request for runs, request in by_layers.items() if includes(runs, layer)]
                # Of equals, the last layers go first: what stays is where a stream starts.
                units.append(Unit(model, spans, (*self._rank(outline, asked), 0, -layer)))
            whole = model.contents.heads | pulled
        units.append(Unit(model, whole, (*self._rank(outline, own), 1, -OUTSIDE), is_whole=True))
        for unit in units:
            for key in unit.spans:
                self._claims.setdefault(key, []).append(unit)
        # A file that others have too, such as a tokenizer, does not show which of them is in use.
        in_use = {key for key in model.keys if key in self._spare or self._is_in_use(key)}
        is_busy = any(len(self._owners.get(key, ())) < 2 for key in in_use) or (
            in_use and in_use.issuperset(outline.weights or outline.others)
        )
        yield from units[:-1] if is_busy else units

    def plan(self, amount: float) -> Step:
        """The next units, until about `amount` bytes would be freed or none is left."""
        step, loose = Step(), self._loose
        while loose.size < amount and self._queue:
            unit = heapq.heappop(self._queue)[2]
            if isinstance(unit, Outline):
                for each in self._units_of(unit):
                    heapq.heappush(self._queue, (each.rank, next(self._ties), each))
                continue
            step.units.append(unit)
            for key in unit.model.keys if unit.is_whole else unit.spans:
                self._claims[key] = [it for it in self._claims.get(key, ()) if it is not unit]
                self._reckon(key, unit.model)
        size = 0
        for key in sorted(loose.kept, key=lambda key: loose.kept[key].size / loose.freed[key]):
            if size < amount or not loose.kept[key]:
                step.kept[key], step.freed[key] = self._worth_a_copy(key)
                size += step.freed[key]
                del loose.kept[key], loose.freed[key]
        return step

    def _staying(self, key: str, claims: Collection[Unit]) -> tuple[Spans, int]:
        """What a file keeps for these units, and the room that it then gives back."""
        wanted = (*(unit.spans[key] for unit in claims), self._spare.get(key, ()))
        kept = Spans(span for spans in wanted for span in spans) & self._present[key]
        return kept, max(self._sizes[key] - kept.size, 1)

    def _reckon(self, key: str, model: HeldModel) -> None:
        is_free = key in self._sizes and self._read.issuperset(self._owners.get(key, ()))
        if not (is_free and key in self._files) or key in self._kept or self._is_in_use(key):
            return
        if key not in self._present:
            self._present[key] = model.present(self._files[key])[0]
        claims, present = self._claims[key], self._present[key].size
        kept, freed = self._staying(key, claims)
        if kept and key in self._shared:
            return  # a copy of what stays would take room, where the whole takes none
        least, most = self._staying(key, [unit for unit in claims if unit.is_whole])
        has_slack = key not in self._spare and is_bloated(self._sizes[key], present)
        is_empty = not kept and key not in self._spare
        is_cheap = self._at_any_cost or least.size <= _MOST_COPIED * most
        if is_empty or (is_cheap and (kept.size < present or has_slack)):
            self._loose.kept[key], self._loose.freed[key], self._losers[key] = kept, freed, model

    def _worth_a_copy(self, key: str) -> tuple[Spans, int]:
        """A file that has to be copied loses as many of its next coldest layers as pay for it."""
        claims = self._claims[key]
        claims.sort(key=lambda unit: (unit.is_whole, unit.rank))
        while True:
            kept, freed = self._staying(key, claims)
            if kept.size <= _MOST_COPIED * freed or not claims or claims[0].is_whole:
                return kept, freed
            del claims[0]

    def losses(self, step: Step) -> Counter[HeldModel]:
        losses = Counter[HeldModel]()
        for key, size in step.freed.items():
            losses[self._losers[key]] += size
        return losses

    def carry_out(self, step: Step) -> None:
        gone = [unit.model for unit in step.units if unit.is_whole]
        for model in gone:
            if model.folder is not None:
                folders.withdraw(self._store, model.folder)
        for key, kept in sorted(step.kept.items(), key=lambda item: item[1].size):
            self._present[key], self._sizes[key] = kept, kept.size
            if not kept:
                self._store.remove(key)
                del self._sizes[key]
            elif stored := self._store.peek(key, self._files[key].size):
                with contextlib.closing(stored):
                    blocks = [] if stored.ledger.condemned else stored.ledger.blocks_in(kept)
                    stored.keep_only(blocks, evicting=True)  # which checks what it copies
        for model in gone:
            self._core.catalog.drop(model.record)
            del self._outlines[model.record.id]
        if gone:
            self._core.catalog.sweep_after([it.record for it in gone], self._outlines.values())


def is_bloated(room: int, present: int) -> bool:
    """Whether a fetch that was cut short has left enough room reserved to be worth a copy."""
    return room > 1.1 * present + 2 * BLOCK_SIZE
