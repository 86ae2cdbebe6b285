"""A pool's books: what is resident, who holds it, and what goes when room is needed. No I/O."""

import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from preheat._cache import Opened
from preheat._cache.history import Request, includes
from preheat._demand import Policy
from preheat._origins import Source
from preheat._selection import Selection

# What bringing a model back from the disk costs, roughly: a check of its origin, and its pages.
_RETURN_SECONDS, _RETURN_RATE = 0.05, 2e9


@dataclass(eq=False)
class Resident:
    """Tensors of one layer that were made together, and are evicted together."""

    tenant: "Tenant"
    layer: int
    size: int
    tensors: dict[str, Any]
    last_used: float
    holders: Counter[Hashable] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._writes = self._count_writes()

    def _count_writes(self) -> int:
        # torch counts a tensor's changes in place; numpy's arrays are made read-only instead.
        return sum(getattr(tensor, "_version", 0) for tensor in self.tensors.values())

    @property
    def was_written(self) -> bool:
        return self._count_writes() != self._writes


@dataclass(frozen=True)
class Recipe:
    """What one selection of one model needs, and how its requests are counted."""

    names: tuple[str, ...]
    request: Request


@dataclass(eq=False)
class Tenant:
    """One version of one model."""

    opened: Opened
    size: int = 0
    """That of its largest selection so far."""
    residents: dict[str, Resident] = field(default_factory=dict)
    """By tensor name."""
    arriving: set[str] = field(default_factory=set)
    """The tensors that have room and are being made."""
    recipes: dict[Selection, Recipe] = field(default_factory=dict)

    def holding(self, names: Iterable[str]) -> set[Resident]:
        return {self.residents[name] for name in names if name in self.residents}


class Books:
    """The caller has the pool's lock."""

    def __init__(self, max_size: int, policy: Policy) -> None:
        self.max_size, self._policy = max_size, policy
        self.size = 0
        self.reserved = 0
        """The room that was given to tensors which are being made."""
        self.evictions = 0
        self.residents: set[Resident] = set()
        self.by_source: dict[Source, Tenant] = {}
        self._by_id: dict[str, Tenant] = {}
        self._items: dict[str, set[Any]] = {}

    def record(self, request: Request, now: float, weight: float) -> None:
        self._policy.record(request.item, now, weight)
        self._items.setdefault(request.model, set()).add(request.item)

    def tenant(self, opened: Opened) -> Tenant:
        """The one that is known, or else a new one that counts once it is `enrolled`."""
        return self._by_id.get(opened.id) or Tenant(opened)

    def enroll(self, tenant: Tenant, source: Source) -> None:
        self._by_id[tenant.opened.id] = self.by_source[source] = tenant

    def add(self, resident: Resident) -> None:
        self.residents.add(resident)
        self.size += resident.size
        resident.tenant.residents.update(dict.fromkeys(resident.tensors, resident))

    def held(self, owner: Hashable | None = None) -> set[Resident]:
        """What is in use, by one owner or by any."""
        return {r for r in self.residents if (r.holders if owner is None else owner in r.holders)}

    def victims(self, need: int, spare: Collection[Resident]) -> list[Resident] | None:
        """The idle residents to evict for `need` bytes to fit, or None if they would not do."""
        short = self.size + self.reserved + need - self.max_size
        if short <= 0:
            return []
        idle = [r for r in self.residents if not r.holders and r not in spare]
        if sum(resident.size for resident in idle) < short:
            return None
        now = time.time()
        idle.sort(key=lambda resident: self._rank(resident, now), reverse=True)
        victims = []
        while short > 0:
            victims.append(idle.pop())
            short -= victims[-1].size
        return victims

    def _rank(self, resident: Resident, now: float) -> tuple[float, ...]:
        tenant = resident.tenant
        known = self._items.get(tenant.opened.id, ())
        items = [item for item in known if includes(item[1], resident.layer)]
        cost = _RETURN_SECONDS + tenant.size / _RETURN_RATE
        score = self._policy.score(items, now, size=tenant.size, cost=cost)
        return score, resident.last_used, -resident.layer

    def retire(self, resident: Resident) -> None:
        """Give it to no one else. Its room stays taken until it is `removed`."""
        residents = resident.tenant.residents
        for name in resident.tensors:
            if residents.get(name) is resident:
                del residents[name]

    def retire_written(self, residents: Iterable[Resident]) -> list[Resident]:
        """Give no one what was written to. Returns those of them that were idle, now removed."""
        written = [resident for resident in residents if resident.was_written]
        for resident in written:
            (self.retire if resident.holders else self.remove)(resident)
        return [resident for resident in written if not resident.holders]

    def remove(self, resident: Resident) -> None:
        self.retire(resident)
        self.residents.remove(resident)
        self.size -= resident.size
        self.forget_if_empty(resident.tenant)

    def forget_if_empty(self, tenant: Tenant) -> None:
        if not tenant.residents and not tenant.arriving:
            if self._by_id.get(tenant.opened.id) is tenant:
                del self._by_id[tenant.opened.id]
            self.by_source = {s: t for s, t in self.by_source.items() if t is not tenant}
