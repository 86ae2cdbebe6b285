"""The way into a pool, for a request that it cannot serve at once.

A cold model takes its room only once its bytes are on this machine, so residents are neither
blocked nor evicted while it downloads.
"""

import contextlib
import itertools
import sys
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from preheat._cache import Opened
from preheat._cache.history import Request, as_runs
from preheat._errors import NoSpaceError
from preheat._model import Checkpoint, batches, spans_by_key, start
from preheat._origins import Source
from preheat._preload.layers import Layer, layers_of, pieces_in, resident
from preheat._preload.residents import Recipe, Resident, Tenant
from preheat._preload.tier import Hold, Tier
from preheat._selection import Selection
from preheat._transfer import Work
from preheat._units import format_size

_TICK = 0.1  # between looks at whether a wait was cancelled


@dataclass
class Ahead:
    """What one preload has brought in so far, which its later models must not evict."""

    residents: set[Resident] = field(default_factory=set)
    time: float = field(default_factory=time.time)
    """When its next model counts as asked for. It runs backwards: the least likely goes first."""
    weight: float = 1.0
    """The requests that its next model counts as."""


class CrowdedError(NoSpaceError):
    """The room that a request needs is in use."""


class _Stale(Exception):
    """Residents that a load counted on were evicted, or written to, while it made the rest."""


@dataclass
class Arrival:
    tier: Tier
    source: Source
    selection: Selection
    owner: Hashable
    work: Work
    ahead: Ahead | None = None
    """For a preload, which takes the first layers that fit and waits for no room."""

    def hold(self) -> Hold:
        tier, flight = self.tier, self.tier.flight((self.source, self.selection, not self.ahead))
        while not flight.acquire(timeout=_TICK):
            self.work.check()
        try:
            if hold := tier.find(self.source, self.selection, self.owner):
                hold.is_hit = False  # it waited for the request before it
                return hold
            return self._among_residents() or tier.home.run(self.source, self.work, self._load)
        finally:
            flight.release()

    def _among_residents(self) -> Hold | None:
        """A new selection of tensors that are resident needs no word from their origin."""
        tenant = self.tier.books.by_source.get(self.source)
        if tenant is None:
            return None
        with tenant.opened as opened:
            checkpoint = opened.checkpoint(self.work)
            if len(checkpoint.shards.cached(checkpoint.shards.paths)) < len(
                checkpoint.shards.paths
            ):
                return None
            recipe = self._recipe(opened, layers_of(checkpoint, self.selection, self.work))
        tenant.recipes[self.selection] = recipe
        return self.tier.find(self.source, self.selection, self.owner)

    def _recipe(self, opened: Opened, layers: Sequence[Layer]) -> Recipe:
        runs = None if self.selection.is_all else as_runs({layer.number for layer in layers})
        source = self.source.at("") if self.source.is_pinned else self.source
        request = Request(0.0, opened.id, str(source), sum(layer.size for layer in layers), runs)
        return Recipe(tuple(name for layer in layers for name in layer.names), request)

    def _load(self, opened: Opened) -> Hold:
        checkpoint = opened.checkpoint(self.work)

        def attempt() -> Hold:
            layers = layers_of(checkpoint, self.selection, self.work)
            self.tier.target.check(info for layer in layers for _, info in layer.tensors)
            fitting = self._fitting(opened, layers)
            recipe = self._recipe(opened, fitting)
            with self.tier.changed:
                here = set(self.tier.books.tenant(opened).residents)
            while True:
                try:
                    hold, tenant = self._bring(opened, checkpoint, fitting, here, recipe)
                    break
                except _Stale:
                    here = set()
            if len(fitting) == len(layers):
                tenant.recipes[self.selection] = recipe
            return hold

        return checkpoint.restarting(attempt, self.work)

    def _fitting(self, opened: Opened, layers: list[Layer]) -> list[Layer]:
        books, sizes = self.tier.books, [layer.size for layer in layers]
        if self.ahead is not None:
            with self.tier.changed:
                fixed = books.held() | (self.ahead.residents & books.residents)
                tenant = books.tenant(opened)
                counted = {name for name, held in tenant.residents.items() if held in fixed}
            room = books.max_size - sum(held.size for held in fixed)
            sizes = [sum(it.size for it in _without([layer], counted)) for layer in layers]
            return layers[: sum(size <= room for size in itertools.accumulate(sizes))]
        if sum(sizes) > books.max_size:
            raise NoSpaceError(
                f"This selection of {self.source} has {format_size(sum(sizes))}, and the pool's "
                f"max_size is {format_size(books.max_size)}. Raise it, or use fewer layers at once."
            )
        return layers

    def _bring(
        self,
        opened: Opened,
        checkpoint: Checkpoint,
        layers: list[Layer],
        here: set[str],
        recipe: Recipe,
    ) -> tuple[Hold, Tenant]:
        """Fetch all that is not `here`, take room for what is not resident by then, and make it."""
        tier, work = self.tier, self.work
        pieces = pieces_in(_without(layers, here))
        spare, made = spans_by_key(pieces), dict[str, Any]()
        work.expect(sum(piece.spans.size for piece in pieces))
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as claimed:
            stack.callback(opened.settle, spare)
            room = None
            for batch in list(batches(pieces)) or [[]]:
                with start(opened.supply, batch, work, spare=spare) as fetch:
                    framework = tier.target.framework()  # imported while the download runs
                    fetch.wait()
                    room = room or claimed.enter_context(self._room(opened, layers, here, recipe))
                    layouts = {piece.layout for piece in batch}
                    with _countable():
                        for layer in room[1]:
                            for piece in pieces_in([layer]):
                                if piece.layout in layouts:
                                    made |= resident(framework, fetch.mirror(piece.layout), piece)
            assert room is not None
            tenant, lacking = room
            now, weight = (self.ahead.time, self.ahead.weight) if self.ahead else (time.time(), 1)
            with tier.changed:
                for layer in lacking:
                    tensors = {name: _guarded(made[name]) for name in layer.names}
                    tier.books.add(Resident(tenant, layer.number, layer.size, tensors, now))
                if not tenant.residents.keys() >= set(recipe.names):
                    raise _Stale
                hold = tier.hold(tenant, recipe, self.owner, now, weight)
                claimed.close()  # in the same step, so that no one sees the room taken twice
            hold.is_hit = False
            return hold, tenant

    @contextlib.contextmanager
    def _room(
        self, opened: Opened, layers: list[Layer], here: set[str], recipe: Recipe
    ) -> Iterator[tuple[Tenant, list[Layer]]]:
        """Yields what has to be made, with room for it, while the rest cannot be evicted."""
        tier, books = self.tier, self.tier.books
        with tier.changed:
            tenant, lacking, victims = self._wait_for_room(opened, layers, recipe)
            names = [name for layer in lacking for name in layer.names]
            if not here.isdisjoint(names):
                raise _Stale
            kept, need = tenant.holding(recipe.names), sum(layer.size for layer in lacking)
            claim = tier.claim(kept, self.owner)
            tenant.arriving.update(names)
            tenant.size = max(tenant.size, recipe.request.size)
            books.enroll(tenant, self.source)
            for victim in victims:
                books.remove(victim)
            books.reserved += need
            books.evictions += len(victims)
        try:
            tier.free(victims)
            yield tenant, lacking
        finally:
            with tier.changed:
                books.reserved -= need
                tenant.arriving.difference_update(names)
                books.forget_if_empty(tenant)
            tier.release(claim)

    def _wait_for_room(
        self, opened: Opened, layers: list[Layer], recipe: Recipe
    ) -> tuple[Tenant, list[Layer], list[Resident]]:
        """Has the lock, except while it waits. It holds nothing meanwhile, so it blocks no one."""
        books, deadline = self.tier.books, time.monotonic() + self.tier.timeout
        while True:
            self.work.check()
            tenant = books.tenant(opened)
            lacking, kept = _without(layers, set(tenant.residents)), tenant.holding(recipe.names)
            need = sum(layer.size for layer in lacking)
            if tenant.arriving.isdisjoint(recipe.names):
                spare = kept | self.ahead.residents if self.ahead else kept
                if (victims := books.victims(need, spare)) is not None:
                    return tenant, lacking, victims
                own = sum(held.size for held in kept | books.held(self.owner))
                if self.ahead or own + need > books.max_size or time.monotonic() >= deadline:
                    raise CrowdedError(
                        f"{self.source} needs {format_size(need)} more in the pool, but "
                        f"{format_size(sum(held.size for held in books.held()))} of its "
                        f"{format_size(books.max_size)} is in use. Raise max_size, or hold fewer "
                        "models at once."
                    )
            self.tier.changed.wait(_TICK)


def _without(layers: list[Layer], names: set[str]) -> list[Layer]:
    left = (Layer(n, [it for it in tensors if it[1].name not in names]) for n, tensors in layers)
    return [layer for layer in left if layer.tensors]


def _countable() -> contextlib.AbstractContextManager[object]:
    """torch does not count the writes to a tensor that was made in inference mode."""
    mode = getattr(sys.modules.get("torch"), "inference_mode", None)
    return mode(False) if mode else contextlib.nullcontext()


def _guarded(tensor: Any) -> Any:
    if hasattr(tensor, "setflags"):
        tensor.setflags(write=False)
    return tensor
