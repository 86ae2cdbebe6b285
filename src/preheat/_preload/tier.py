"""What a pool's requests share: its books, and the lock on them, which is never held over I/O."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

from preheat._cache import Home
from preheat._cache.history import Request, counted
from preheat._demand import Policy
from preheat._frameworks import Target
from preheat._origins import Source
from preheat._preload.residents import Books, Recipe, Resident, Tenant
from preheat._selection import Selection


@dataclass
class Hold:
    """One request's claim on some residents."""

    owner: Hashable
    residents: set[Resident]
    tensors: dict[str, Any] = field(default_factory=dict)
    request: Request | None = None
    """None for a local source, which the cache keeps no history of."""
    is_hit: bool = True


class Tier:
    def __init__(
        self, home: Home, target: Target, max_size: int, policy: Policy, timeout: float
    ) -> None:
        self.home, self.target, self.timeout = home, target, timeout
        self.books = Books(max_size, policy)
        self.changed = threading.Condition()
        self._flights: weakref.WeakValueDictionary[Hashable, threading.Semaphore]
        self._flights = weakref.WeakValueDictionary()
        for request in counted(home.history.read()):
            self.books.record(request, request.time, request.weight)

    def find(self, source: Source, selection: Selection, owner: Hashable) -> Hold | None:
        """A hold on a selection that was used before and is still resident. It never waits."""
        with self.changed:
            if (tenant := self.books.by_source.get(source)) is None:
                return None
            recipe = tenant.recipes.get(selection)
            names = recipe.names if recipe else tenant.residents
            # A tensor may have been kept past its block, or its writer may still be inside one.
            gone = self.books.retire_written(tenant.holding(names))
            if recipe and all(name in tenant.residents for name in recipe.names):
                return self.hold(tenant, recipe, owner, time.time())
        self.free(gone)
        return None

    def flight(self, key: Hashable) -> threading.Semaphore:
        """What equal requests take in turn, so that they share one load."""
        with self.changed:
            return self._flights.setdefault(key, threading.Semaphore())

    def claim(self, residents: set[Resident], owner: Hashable) -> Hold:
        """Keep them from eviction until `release`. The caller has the lock."""
        for held in residents:
            held.holders[owner] += 1
        return Hold(owner, residents)

    def hold(
        self, tenant: Tenant, recipe: Recipe, owner: Hashable, now: float, weight: float = 1.0
    ) -> Hold:
        """Serve one request. The caller has the lock, and has seen that all of it is resident."""
        hold = self.claim(tenant.holding(recipe.names), owner)
        for held in hold.residents:
            held.last_used = now
        self.books.record(recipe.request, now, weight)
        hold.tensors = {name: tenant.residents[name].tensors[name] for name in recipe.names}
        hold.request = None if tenant.opened.is_local else recipe.request
        return hold

    def release(self, hold: Hold) -> None:
        hold.tensors.clear()
        with self.changed:
            for held in hold.residents:
                held.holders -= Counter([hold.owner])
            gone = self.books.retire_written(hold.residents)
            self.changed.notify_all()
        hold.residents = set()
        self.free(gone)

    def clear(self) -> None:
        with self.changed:
            idle = self.books.residents - self.books.held()
            for gone in idle:
                self.books.remove(gone)
            self.changed.notify_all()
        self.free(idle)

    def free(self, gone: Collection[Resident]) -> None:
        """Outside the lock: unmapping gigabytes takes a while."""
        for held in gone:
            held.tensors.clear()
        if gone:
            self.target.framework().release_memory()
