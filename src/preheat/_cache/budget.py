"""`max_size`: the most that a store may take, across every process that uses it."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

from preheat._cache.eviction import Eviction
from preheat._cache.inventory import held_models, lost_pins
from preheat._cache.strays import find_strays, remove_strays
from preheat._errors import NoSpaceError, StoreError
from preheat._spans import Spans
from preheat._store import DiskStore
from preheat._units import format_size

if TYPE_CHECKING:
    from preheat._cache.home import Home

# Kept free on a disk for what a call writes after its blocks: records, the history, a folder.
_MARGIN = 32 << 10


class Budget:
    """The transfer engine's `Room`."""

    def __init__(self, home: "Home", max_size: int) -> None:
        self._home, self.max_size = home, max_size
        self._margin = _MARGIN if isinstance(home.store, DiskStore) else 0
        self.evicted = 0
        """The bytes that this object has freed."""
        self.evictions = 0
        """The layers and models that it has dropped."""

    def make(self, need: int, keep: Mapping[str, Spans], *, whole: bool) -> int:
        most = self.max_size - self._margin
        return max(min(need, most - self.shrink(most - need, keep, or_not=whole)), 0)

    def shrink(self, target: int, spare: Mapping[str, Spans], *, or_not: bool = False) -> int:
        """Evict until the store takes `target` bytes at most. Returns what it takes.

        Where that cannot be reached it evicts all that it can, `or_not` at all.
        """
        store = self._home.store
        usage = before = store.usage()
        if usage > target:
            models = held_models(self._home)
            may_sweep = not lost_pins(self._home, models)
            remove_strays(find_strays(store, models) if may_sweep else ())
            eviction = Eviction(self._home, spare, models)
            for key in eviction.orphans if may_sweep else ():
                store.remove(key)
            while (usage := store.usage()) > target:
                step = eviction.plan(usage - target)
                if not step.units or (or_not and sum(step.freed.values()) < usage - target):
                    break
                eviction.carry_out(step)
                self.evictions += len(step.units)
                or_not = False
        self.evicted += max(before - usage, 0)
        return usage

    def settle(self, spare: Mapping[str, Spans]) -> None:
        """Get back within the budget, at the cost of `spare` only if nothing else will do."""
        store = self._home.store
        if store.writable and store.usage() > self.max_size:
            with contextlib.suppress(StoreError), store.exclusive():
                with store.lease(spare):
                    usage = self.shrink(self.max_size, spare)
                if usage > self.max_size:
                    self.shrink(self.max_size, {})

    def check(self, keep: Mapping[str, Spans]) -> None:
        need = sum(spans.size for spans in keep.values())
        if need + len(keep) * self._margin // 2 > self.available(keep):
            raise self.refuse(need, keep)

    def available(self, keep: Mapping[str, Spans]) -> int:
        """The most that can be kept of these files, were all else evicted that can be."""
        return self.max_size - self._margin - self._pinned(keep)

    def _pinned(self, keep: Mapping[str, Spans]) -> int:
        if not self._home.catalog.pins():
            return 0
        models, sizes = held_models(self._home), self._home.store.sizes()
        keys = {key for model in models if model.pinned for key in model.keys}
        if lost_pins(self._home, models):
            keys |= sizes.keys() - {key for model in models for key in model.keys}
        return sum(sizes.get(key, 0) for key in keys - keep.keys())

    def refuse(self, need: int, keep: Mapping[str, Spans] | None = None) -> NoSpaceError:
        pinned = self._pinned(keep or {})
        message = (
            f"This needs {format_size(need)} kept, and PREHEAT_MAX_SIZE is "
            f"{format_size(self.max_size)}"
        )
        if pinned:
            message += f", of which {format_size(pinned)} is pinned"
        elif need < self.max_size:
            message += ", of which the rest is in use just now or taken by the cache's own records"
        advice = "`preheat unpin` a model, " if pinned else ""
        return NoSpaceError(
            f"{message}.\nRaise it, {advice}select fewer layers, or use `load` or `stream`, which "
            "pass what does not fit through memory."
        )
