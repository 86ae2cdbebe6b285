"""What is resident in a pool, who uses it, and what goes when room is needed. No I/O."""

import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from preheat._cache import OpenedModel
from preheat._cache.following import SourceWatch, in_use
from preheat._cache.history import Request, includes
from preheat._demand import Policy
from preheat._manifest import Block, File
from preheat._model.held_lease import HeldLease
from preheat._origins import Source
from preheat._pool.memory import Contents
from preheat._selection import Selection

# What bringing a model back from the disk costs, roughly: a check of its origin, and its pages.
_RETURN_SECONDS, _RETURN_RATE = 0.05, 2e9


class StoredAs(NamedTuple):
    """What the store said of some bytes when they became resident."""

    file: File
    generation: bytes
    blocks: list[Block]


@dataclass(eq=False)
class ResidentLayer:
    """Tensors of one layer that were brought in together, and are evicted together."""

    model: "ResidentModel"
    number: int
    size: int
    names: list[str]
    contents: list[Contents] = field(default_factory=list)
    stored_as: list[StoredAs] = field(default_factory=list)
    last_used: float = 0.0
    users: Counter[Hashable] = field(default_factory=Counter)

    @property
    def is_retired(self) -> bool:
        return self.model.layers.get(self.names[0]) is not self


@dataclass(frozen=True)
class ResolvedSelection:
    """The tensors that one selection of one model means, and how its requests are counted."""

    names: tuple[str, ...]
    request: Request
    ties: Mapping[str, Sequence[str]]
    """The names under which a tensor that has several is wanted."""


@dataclass(eq=False)
class ResidentModel:
    """One revision of one model."""

    opened: OpenedModel
    size: int = 0
    """That of its largest selection so far."""
    layers: dict[str, ResidentLayer] = field(default_factory=dict)
    """By tensor name."""
    arriving: set[str] = field(default_factory=set)
    """The tensors that have room and are being brought in."""
    selections: dict[Selection, ResolvedSelection] = field(default_factory=dict)
    checked: dict[Source, float] = field(default_factory=dict)
    """The sources that lead to it, each with when its origin was last asked."""
    checking: set[Source] = field(default_factory=set)
    watches: dict[Source, SourceWatch] = field(default_factory=dict)
    in_use: HeldLease | None = None
    """Keeps it in the cache while followers and other pools move on."""

    def layers_with(self, names: Iterable[str]) -> set[ResidentLayer]:
        return {self.layers[name] for name in names if name in self.layers}


@dataclass
class LayerClaim:
    """Keeps some layers from eviction, for one request."""

    user: Hashable
    layers: set[ResidentLayer]
    names: tuple[str, ...] = ()
    ties: Mapping[str, Sequence[str]] = field(default_factory=dict)
    tensors: dict[str, Any] = field(default_factory=dict)
    request: Request | None = None
    """None for a local source, which the cache keeps no history of."""
    is_hit: bool = True


class Residents:
    """A pool's accounts. The caller has the pool's lock."""

    def __init__(self, max_size: int, policy: Policy) -> None:
        self.max_size, self._policy = max_size, policy
        self.size = 0
        self.reserved = 0
        """The room that was given to tensors which are being brought in."""
        self.evictions = 0
        self.layers: set[ResidentLayer] = set()
        self.by_source: dict[Source, ResidentModel] = {}
        self._by_id: dict[str, ResidentModel] = {}
        self._items: dict[str, set[Any]] = {}

    def record(self, request: Request, now: float, weight: float) -> None:
        self._policy.record(request.item, now, weight)
        self._items.setdefault(request.model, set()).add(request.item)

    def model(self, opened: OpenedModel) -> ResidentModel:
        """The one that is known, or else a new one that counts once it is `enrolled`."""
        return self._by_id.get(opened.id) or ResidentModel(opened)

    def enroll(self, model: ResidentModel, source: Source) -> None:
        if (older := self.by_source.get(source)) and older is not model:
            del older.checked[source]
        self._by_id[model.opened.id] = self.by_source[source] = model
        model.checked[source] = time.monotonic()
        model.in_use = model.in_use or in_use(model.opened)

    def supersede(self, source: Source, opened: OpenedModel) -> list[ResidentLayer]:
        """`source` now leads to `opened`. Returns the layers that this has made useless."""
        older = self.by_source.get(source)
        if older is None or older.opened.id == opened.id:
            return []
        del self.by_source[source], older.checked[source]
        return [] if older.checked or older.arriving else self.retire(set(older.layers.values()))

    def add(self, layer: ResidentLayer) -> None:
        self.layers.add(layer)
        self.size += layer.size
        layer.model.layers.update(dict.fromkeys(layer.names, layer))

    def claim(self, layers: set[ResidentLayer], user: Hashable) -> LayerClaim:
        for layer in layers:
            layer.users[user] += 1
        return LayerClaim(user, layers)

    def serve(
        self,
        model: ResidentModel,
        wanted: ResolvedSelection,
        user: Hashable,
        now: float,
        weight: float = 1.0,
    ) -> LayerClaim:
        """Count in one request, all of which is resident."""
        claim = self.claim(model.layers_with(wanted.names), user)
        for layer in claim.layers:
            layer.last_used = now
        self.record(wanted.request, now, weight)
        claim.names, claim.ties = wanted.names, wanted.ties
        claim.request = None if model.opened.is_local else wanted.request
        return claim

    def release(self, claim: LayerClaim) -> list[ResidentLayer]:
        """Returns the retired layers whose last claim this was."""
        layers, claim.layers = claim.layers, set()
        for layer in layers:
            layer.users -= Counter([claim.user])
        return self.retire([layer for layer in layers if layer.is_retired])

    def in_use(self, user: Hashable | None = None) -> set[ResidentLayer]:
        """By one user, or by any."""
        return {it for it in self.layers if (it.users if user is None else user in it.users)}

    def victims(self, need: int, spare: Collection[ResidentLayer]) -> list[ResidentLayer] | None:
        """The idle layers to evict for `need` bytes to fit, or None if they would not do."""
        short = self.size + self.reserved + need - self.max_size
        if short <= 0:
            return []
        idle = [layer for layer in self.layers if not layer.users and layer not in spare]
        if sum(layer.size for layer in idle) < short:
            return None
        now = time.time()
        idle.sort(key=lambda layer: self._rank(layer, now), reverse=True)
        victims = []
        while short > 0:
            victims.append(idle.pop())
            short -= victims[-1].size
        return victims

    def _rank(self, layer: ResidentLayer, now: float) -> tuple[float, ...]:
        model = layer.model
        known = self._items.get(model.opened.id, ())
        items = [item for item in known if includes(item[1], layer.number)]
        cost = _RETURN_SECONDS + model.size / _RETURN_RATE
        score = self._policy.score(items, now, size=model.size, cost=cost)
        return score, layer.last_used, -layer.number

    def retire(self, layers: Collection[ResidentLayer]) -> list[ResidentLayer]:
        """Give these to no one else. Returns the idle ones: the rest keep their room for now."""
        for layer in layers:
            if not layer.is_retired:
                for name in layer.names:
                    del layer.model.layers[name]
            self.forget_if_empty(layer.model)
        idle = [layer for layer in layers if not layer.users]
        self.layers.difference_update(idle)
        self.size -= sum(layer.size for layer in idle)
        return idle

    def forget_if_empty(self, model: ResidentModel) -> None:
        if not model.layers and not model.arriving and self._by_id.get(model.opened.id) is model:
            del self._by_id[model.opened.id]
            if model.in_use is not None:
                model.in_use.close()
                model.in_use = None
            while model.checked:
                del self.by_source[model.checked.popitem()[0]]
