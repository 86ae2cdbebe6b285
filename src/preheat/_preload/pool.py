"""The memory tier, for a worker with more models than memory."""

import contextlib
import os
import threading
import time
from collections.abc import Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import msgspec

from preheat._cache import Cache
from preheat._cache.cache import Location
from preheat._demand import policy_named
from preheat._errors import Error, UsageError
from preheat._frameworks import Target
from preheat._origins import Source, parse_source
from preheat._preload import meter
from preheat._preload.arrival import Ahead, Arrival, CrowdedError
from preheat._preload.layers import warm_up
from preheat._preload.plan import Plan, is_plan
from preheat._preload.runner import Outcome, Run, as_plan
from preheat._preload.sizing import Portion
from preheat._preload.tier import Hold, Tier
from preheat._preload.wildcards import is_wildcard
from preheat._selection import Layers, Names, Selection, Stage
from preheat._system.threads import spawn
from preheat._transfer import Job, Priority, Work
from preheat._units import parse_size, shown


class Pool:
    """Keeps layers resident, in RAM or on a device, within `max_size`.

    It evicts idle layers by `policy` (the cache's, if none is given) and never one in use. A
    request that needs room which others are using waits up to `timeout` seconds for it. Any thread
    or task of the process that made it may use it.
    """

    def __init__(
        self,
        max_size: int | str,
        *,
        framework: str = "torch",
        device: object = "cpu",
        policy: str | None = None,
        cache: Cache | None = None,
        timeout: float = 60.0,
    ) -> None:
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise UsageError(f"Cannot use timeout {shown(timeout)}. Give seconds, from zero up.")
        if not isinstance(cache, Cache | None):
            raise UsageError(f"Cannot use cache {shown(cache)}. Give a preheat.Cache.")
        home, size = (cache or Cache())._home, parse_size(max_size, what="max_size")
        evicts_by = policy_named(policy or home.settings.policy)
        self._tier = Tier(home, Target(framework, device), size, evicts_by, timeout)
        if framework.strip().lower() in ("numpy", "np"):  # now, rather than under a request
            warm_up(self._tier.target.framework(), ["BF16"])
        self._meter, self._pid = meter.Meter(), os.getpid()
        self._scribe = ThreadPoolExecutor(1, "preheat-history")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def use(
        self,
        source: Location,
        *,
        layers: Layers = None,
        stage: Stage = None,
        names: Names = None,
        stack: str | None = None,
    ) -> "Lease":
        """The selected tensors by name, for a `with` or an `async with` block.

        They are shared with other requests, so do not write to them. The dict is emptied when the
        block ends; a tensor that is kept past it stays valid, and keeps its layer's memory.
        """
        self._check_process()
        selection = Selection.of(layers=layers, stage=stage, names=names, stack=stack)
        return Lease(self, parse_source(source), selection)

    def preload(
        self,
        source: Location | None = None,
        *,
        layers: Layers = None,
        stage: Stage = None,
        names: Names = None,
        stack: str | None = None,
        from_server: bool = False,
    ) -> Job:
        """Start making a source, or a plan's models, resident as far as they fit.

        `from_server` ranks them by the servers' demand or, with no source, takes the servers' own.
        It goes on past a model that fails, and `wait()` then raises the first error.
        """
        self._check_process()
        selection = Selection.of(layers=layers, stage=stage, names=names, stack=stack)
        work, ahead = Work(priority=Priority.BACKGROUND), Ahead()
        if source is None and not from_server:
            raise UsageError("Give a source, a plan's path, or from_server=True.")
        if source is None or (isinstance(source, str | os.PathLike) and is_plan(source)):
            if selection != Selection():
                raise UsageError("A plan selects for itself. Give its models their own `layers`.")
            plan = Plan() if source is None else as_plan(source)
        elif isinstance(source, str) and is_wildcard(source):
            plan = Plan.of([source], selection)
        else:
            parsed = parse_source(source)
            return Job(work, lambda: self._preload(parsed, selection, work, ahead))

        if source is None:
            plan = plan.sized(self._tier.books.max_size)  # not all that the cluster ever used

        def each(outcome: Outcome, portion: Portion | None) -> None:
            if portion is not None and portion.layers:
                chosen, ahead.weight = portion.model.ranked.selection, portion.model.ranked.weight
                if portion.count is not None:
                    chosen = Selection(names=tuple(n for it in portion.layers for n in it.names))
                try:
                    self._preload(portion.model.opened.asked, chosen, work.aside(), ahead)
                except Error as error:
                    work.check()
                    run.errors.append(error)

        def carry_out() -> None:
            run.carry_out(plan, from_server, each)
            if run.errors:
                raise run.errors[0]

        run = Run(self._tier.home, work)
        return Job(work, carry_out)

    def _preload(self, source: Source, selection: Selection, work: Work, ahead: Ahead) -> None:
        ahead.time -= 1e-3
        with contextlib.suppress(CrowdedError):  # requests took the room meanwhile
            hold = Arrival(self._tier, source, selection, work, work, ahead).hold()
            ahead.residents |= hold.residents
            self._tier.release(hold)

    def clear(self) -> None:
        """Free every layer that is not in use."""
        self._tier.clear()

    def stats(self) -> meter.PoolStats:
        books = self._tier.books
        with self._tier.changed:
            hits, misses = self._meter.hits, sum(self._meter.waits)
            return meter.PoolStats(
                hits=hits,
                misses=misses,
                hit_rate=hits / max(hits + misses, 1),
                load_seconds=self._meter.seconds,
                evictions=books.evictions,
                size=books.size,
                in_use=sum(resident.size for resident in books.held()),
                max_size=books.max_size,
            )

    def collect(self) -> Iterator[Any]:
        """Makes a pool a Prometheus collector: `prometheus_client.REGISTRY.register(pool)`."""
        with self._tier.changed:
            return meter.families(self.stats(), list(self._meter.waits))

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("A pool belongs to the process that made it. Make one after the fork.")

    def _count(self, hold: Hold, began: float, fetched: int, *, in_loop: bool) -> None:
        seconds = time.monotonic() - began
        with self._tier.changed:
            if hold.is_hit:
                self._meter.hits += 1
            else:
                self._meter.missed(seconds)
        if hold.request is not None:
            timing = {"fetched": fetched, "seconds": round(seconds, 3) if fetched else 0.0}
            now = round(time.time(), 3)
            request = msgspec.structs.replace(hold.request, time=now, **timing)
            if in_loop:  # the history is on a disk or in a store, for which a loop must not wait
                with contextlib.suppress(RuntimeError):  # the interpreter is ending
                    self._scribe.submit(self._tier.home.note, request)
            else:
                self._tier.home.note(request)


class Lease:
    """What `Pool.use` gives. Nothing is loaded until its block is entered."""

    def __init__(self, pool: Pool, source: Source, selection: Selection) -> None:
        self._pool, self._tier, self._source, self._selection = pool, pool._tier, source, selection
        self._hold: Hold | None = None

    def __enter__(self) -> dict[str, Any]:
        owner, began, work = threading.get_ident(), time.monotonic(), Work()
        return self._begin(self._find(owner) or self._load(owner, work), began, work)

    def __exit__(self, *_: object) -> None:
        hold, self._hold = self._hold, None
        if hold is not None:
            self._tier.release(hold)

    async def __aenter__(self) -> dict[str, Any]:
        import asyncio

        owner, began, work = asyncio.current_task(), time.monotonic(), Work()
        if hold := self._find(owner):
            return self._begin(hold, began, work, in_loop=True)
        future: Future[Hold] = Future()
        future.set_running_or_notify_cancel()

        def load() -> None:
            try:
                future.set_result(self._load(owner, work))
            except BaseException as error:
                future.set_exception(error)

        def abandon() -> None:
            work.cancel()
            if future.exception() is None:
                self._tier.release(future.result())

        # A thread of its own: cold loads must not use up the loop's executor.
        spawn(load, "pool")
        try:
            return self._begin(await asyncio.wrap_future(future), began, work, in_loop=True)
        except asyncio.CancelledError:
            spawn(abandon, "cancel")
            raise

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def _find(self, owner: Hashable) -> Hold | None:
        if self._hold is not None:
            raise UsageError("This block is already entered. Call `pool.use` for each block.")
        return self._tier.find(self._source, self._selection, owner)

    def _load(self, owner: Hashable, work: Work) -> Hold:
        return Arrival(self._tier, self._source, self._selection, owner, work).hold()

    def _begin(
        self, hold: Hold, began: float, work: Work, *, in_loop: bool = False
    ) -> dict[str, Any]:
        self._hold = hold
        self._pool._count(hold, began, work.progress.fetched, in_loop=in_loop)
        return hold.tensors
