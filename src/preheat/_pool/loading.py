"""The way into a pool, for a request that it cannot serve at once.

A cold model takes its room only once its bytes are on this machine, so residents are neither
blocked nor evicted while it downloads.
"""

import contextlib
import itertools
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from preheat._cache import OpenedModel
from preheat._cache.history import Request, as_runs
from preheat._errors import NoSpaceError, OriginError
from preheat._formats.ties import ties_of
from preheat._frameworks import Framework
from preheat._origins import Source
from preheat._plans.layers import Layer, layers_of, wants_in
from preheat._pool import memory
from preheat._pool.residents import (
    LayerClaim,
    ResidentLayer,
    ResidentModel,
    ResolvedSelection,
    StoredAs,
)
from preheat._pool.tier import MemoryTier, OvertakenError, SourceHead
from preheat._selection import Selection
from preheat._transfer import CallContext, FileBytes, Lag, Layout, Want, batches, spans_by_key
from preheat._units import format_size

_TICK = 0.1  # between looks at whether a wait was cancelled


@dataclass
class PreloadState:
    """What one preload has brought in so far, which its later models must not evict."""

    layers: set[ResidentLayer] = field(default_factory=set)
    time: float = field(default_factory=time.time)
    """When its next model counts as asked for. It runs backwards: the least likely goes first."""
    weight: float = 1.0
    """The requests that its next model counts as."""


class CrowdedError(NoSpaceError):
    """The room that a request needs is in use."""


class _EvictedMeanwhile(Exception):
    """Layers that a load counted on were evicted, or written to, while it brought the rest."""


@dataclass
class PoolLoad:
    """Makes one selection resident."""

    tier: MemoryTier
    source: Source
    selection: Selection
    user: Hashable
    call: CallContext
    ahead: PreloadState | None = None
    """For a preload, which takes the first layers that fit and waits for no room."""
    _seen: SourceHead | None = None
    """Where the source led before this load resolved it."""

    def claim(self) -> LayerClaim:
        tier, turn = self.tier, self.tier.turn((self.source, self.selection, not self.ahead))
        while not turn.acquire(timeout=_TICK):
            self.call.check()
        try:
            while True:
                if claim := tier.find(self.source, self.selection, self.user):
                    claim.is_hit = False  # it waited for the request before it
                    return claim
                self._seen = tier.heads.get(self.source)
                with contextlib.suppress(OvertakenError):  # only the origin knows which is newer
                    claim = self._among_residents() or self._from_check()
                    return claim or tier.core.run(self.source, self.call, self._load)
        finally:
            turn.release()

    def _among_residents(self) -> LayerClaim | None:
        """A new selection of tensors that are resident needs no word from their origin."""
        model = self.tier.residents.by_source.get(self.source)
        if model is None:
            return None
        with model.opened as opened:
            checkpoint = opened.checkpoint(self.call)
            shards = checkpoint.shards
            if len(shards.cached(shards.paths)) < len(shards.paths):
                return None
            wanted = self._resolved(opened, layers_of(checkpoint, self.selection, self.call))
        model.selections[self.selection] = wanted
        return self.tier.find(self.source, self.selection, self.user)

    def _from_check(self) -> LayerClaim | None:
        if opened := self.tier.take_fetched(self.source):
            with opened, contextlib.suppress(OriginError):  # it has been replaced in its turn
                return self._load(opened)
        return None

    def _resolved(self, opened: OpenedModel, layers: Sequence[Layer]) -> ResolvedSelection:
        runs = None if self.selection.is_all else as_runs({layer.number for layer in layers})
        source = self.source.at("") if self.source.is_pinned else self.source
        request = Request(0.0, opened.id, str(source), sum(layer.size for layer in layers), runs)
        names = tuple(name for layer in layers for name in layer.names)
        layouts = {layout for layer in layers for layout, _ in layer.tensors}
        if not any(ties_of(layout.header) for layout in layouts):
            return ResolvedSelection(names, request, {})
        picked = opened.checkpoint(self.call).pick(self.selection, self.call)
        return ResolvedSelection(names, request, picked.ties)

    def _load(self, opened: OpenedModel) -> LayerClaim:
        checkpoint, attempts = opened.checkpoint(self.call), itertools.count()

        def attempt() -> LayerClaim:
            with self.tier.changed:
                known = self.tier.residents.model(opened)
                resident = list(known.layers.values())
            if next(attempts):  # a file failed its hash, and the wrong byte may be resident
                self.tier.retire(resident)
            self.tier.retire_overruled(known)
            layers = layers_of(checkpoint, self.selection, self.call)
            self.tier.target.check(info for layer in layers for _, info in layer.tensors)
            fitting = self._fitting(opened, layers)
            wanted = self._resolved(opened, fitting)
            with self.tier.changed:
                here = set(self.tier.residents.model(opened).layers)
            while True:
                try:
                    claim, model = self._bring(opened, fitting, here, wanted)
                    break
                except _EvictedMeanwhile:
                    here = set()
            if len(fitting) == len(layers):
                model.selections[self.selection] = wanted
            return claim

        return checkpoint.restarting(attempt, self.call)

    def _fitting(self, opened: OpenedModel, layers: list[Layer]) -> list[Layer]:
        residents, sizes = self.tier.residents, [layer.size for layer in layers]
        if self.ahead is not None:
            with self.tier.changed:
                fixed = residents.in_use() | (self.ahead.layers & residents.layers)
                counted = {n for n, it in residents.model(opened).layers.items() if it in fixed}
            room = residents.max_size - sum(layer.size for layer in fixed)
            sizes = [sum(it.size for it in _without([layer], counted)) for layer in layers]
            return layers[: sum(size <= room for size in itertools.accumulate(sizes))]
        if sum(sizes) > residents.max_size:
            raise NoSpaceError(
                f"This selection of {self.source} has {format_size(sum(sizes))}, and the pool's "
                f"max_size is {format_size(residents.max_size)}. Raise it, or use fewer layers at "
                "once."
            )
        return layers

    def _bring(
        self, opened: OpenedModel, layers: list[Layer], here: set[str], wanted: ResolvedSelection
    ) -> tuple[LayerClaim, ResidentModel]:
        """Fetch all that is not `here`, take room for what is not resident by then, and keep it."""
        tier, call = self.tier, self.call
        wants = wants_in(_without(layers, here))
        spare = spans_by_key(wants)
        call.expect(sum(want.spans.size for want in wants))
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as reserved:
            stack.callback(opened.settle, spare)
            room = None
            for batch in list(batches(wants)) or [[]]:
                # Memory that waits for a slow disk is shared by layers: none could be freed alone.
                with opened.content.fetch(batch, call, spare=spare, lag=Lag.NONE) as fetch:
                    framework = tier.target.framework()  # imported while the download runs
                    fetch.wait()
                    room = room or reserved.enter_context(self._room(opened, layers, here, wanted))
                    for layout, parts in _by_file(room[1], batch).items():
                        _keep(framework, fetch[layout], parts)
            assert room is not None
            model, arriving = room
            now, weight = (self.ahead.time, self.ahead.weight) if self.ahead else (time.time(), 1)
            with tier.changed:
                for layer in arriving:
                    tier.residents.add(layer)
                if not model.layers.keys() >= set(wanted.names):
                    raise _EvictedMeanwhile
                claim = tier.residents.serve(model, wanted, self.user, now, weight)
                tier.keep_current(self.source, model, is_fresh=True)
                reserved.close()  # in the same step, so that no one sees the room taken twice
            claim.is_hit = False
            return claim, model

    @contextlib.contextmanager
    def _room(
        self, opened: OpenedModel, layers: list[Layer], here: set[str], wanted: ResolvedSelection
    ) -> Iterator[tuple[ResidentModel, dict[ResidentLayer, Layer]]]:
        """Yields what has to be brought in, with room for it, while the rest cannot be evicted."""
        tier, residents = self.tier, self.tier.residents
        tier.supersede(self.source, opened, self._seen)
        with tier.changed:
            model, lacking, victims = self._wait_for_room(opened, layers, wanted)
            names = [name for layer in lacking for name in layer.names]
            if not here.isdisjoint(names):
                raise _EvictedMeanwhile
            need = sum(layer.size for layer in lacking)
            claim = residents.claim(model.layers_with(wanted.names), self.user)
            model.arriving.update(names)
            model.size = max(model.size, wanted.request.size)
            residents.enroll(model, self.source)
            residents.retire(victims)
            residents.reserved += need
            residents.evictions += len(victims)
        try:
            tier.free(victims)
            yield model, {ResidentLayer(model, it.number, it.size, it.names): it for it in lacking}
        finally:
            with tier.changed:
                residents.reserved -= need
                model.arriving.difference_update(names)
                residents.forget_if_empty(model)
            tier.release(claim)

    def _wait_for_room(
        self, opened: OpenedModel, layers: list[Layer], wanted: ResolvedSelection
    ) -> tuple[ResidentModel, list[Layer], list[ResidentLayer]]:
        """Has the lock, except while it waits. It claims nothing meanwhile, so it blocks no one."""
        residents, deadline = self.tier.residents, time.monotonic() + self.tier.timeout
        while True:
            self.call.check()
            if self.tier.heads[self.source].model_id != opened.id:
                raise OvertakenError
            model = residents.model(opened)
            lacking, kept = _without(layers, set(model.layers)), model.layers_with(wanted.names)
            need = sum(layer.size for layer in lacking)
            if model.arriving.isdisjoint(wanted.names):
                spare = kept | self.ahead.layers if self.ahead else kept
                if (victims := residents.victims(need, spare)) is not None:
                    return model, lacking, victims
                own = sum(layer.size for layer in kept | residents.in_use(self.user))
                if self.ahead or own + need > residents.max_size or time.monotonic() >= deadline:
                    raise CrowdedError(
                        f"{self.source} needs {format_size(need)} more in the pool, but "
                        f"{format_size(sum(layer.size for layer in residents.in_use()))} of its "
                        f"{format_size(residents.max_size)} is in use. Raise max_size, or hold "
                        "fewer models at once."
                    )
            self.tier.changed.wait(_TICK)


def _without(layers: list[Layer], names: set[str]) -> list[Layer]:
    left = (Layer(n, [it for it in tensors if it[1].name not in names]) for n, tensors in layers)
    return [layer for layer in left if layer.tensors]


def _by_file(
    layers: dict[ResidentLayer, Layer], batch: list[Want]
) -> dict[Layout, dict[ResidentLayer, Want]]:
    """For each file of the batch, each layer's part of it."""
    files: dict[Layout, dict[ResidentLayer, Want]] = {want.layout: {} for want in batch}
    for resident, layer in layers.items():
        for want in wants_in([layer]):
            if want.layout in files:
                files[want.layout][resident] = want
    return files


def _keep(framework: Framework, readable: FileBytes, wants: dict[ResidentLayer, Want]) -> None:
    kept = memory.keep(framework, readable, wants.values())
    for (layer, want), contents in zip(wants.items(), kept, strict=True):
        blocks = readable.blocks_in(want.spans)
        layer.contents.append(contents)
        layer.stored_as.append(StoredAs(want.layout.file, readable.generation, blocks))
