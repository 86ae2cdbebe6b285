"""`max_size`: the most that a store may take, across every process that uses it."""

import contextlib
from collections.abc import Mapping

from preheat._cache.eviction import Eviction
from preheat._cache.opened import CoreView
from preheat._errors import NoSpaceError, StoreError
from preheat._spans import Spans
from preheat._store import DiskStore
from preheat._units import format_size

# Kept free on a disk for what a call writes after its blocks: records, the history, a folder.
_MARGIN = 32 << 10


class Budget:
    """The transfer engine's `Room`."""

    def __init__(self, core: CoreView, max_size: int) -> None:
        self._core, self.max_size = core, max_size
        core.store.keep_tally()
        self._margin = _MARGIN if isinstance(core.store, DiskStore) else 0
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
