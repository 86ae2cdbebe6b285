"""The pool, for a worker with more models than memory."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import msgspec

from preheat._cache import Cache, core_of
from preheat._cache.cache import Location
from preheat._demand import policy_named
from preheat._errors import Error, UsageError
from preheat._frameworks import Target
from preheat._origins import Source, parse_source
from preheat._plans.layers import warm_up
from preheat._plans.plan import Plan, is_plan
from preheat._plans.runner import ModelOutcome, PlanRound, as_plan
from preheat._plans.sizing import Portion
from preheat._plans.wildcards import is_wildcard
from preheat._pool import metrics
from preheat._pool.loading import CrowdedError, PoolLoad, PreloadState
from preheat._pool.residents import LayerClaim, Residents
from preheat._pool.tier import MemoryTier
from preheat._selection import Layers, Names, Selection, Stage
from preheat._system.threads import spawn
from preheat._transfer import CallContext, Job, Priority
from preheat._units import parse_size, shown


class Pool:
    """Keeps layers resident, in RAM or on a device, within `max_size`.

    It evicts idle layers by `policy` (the cache's, if none is given) and never one in use. A
    request that needs room which others are using waits up to `timeout` seconds for it. A model in
    use is compared with its origin every `check_every` seconds, in the background; a server tells
    of a push at once. Any thread or task of the process that made it may use it.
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
        check_every: float = 60.0,
    ) -> None:
        for name, seconds in (("timeout", timeout), ("check_every", check_every)):
            if not isinstance(seconds, int | float) or not seconds >= 0:
                raise UsageError(f"Cannot use {name} {shown(seconds)}. Give seconds, from zero up.")
        if not isinstance(cache, Cache | None):
            raise UsageError(f"Cannot use cache {shown(cache)}. Give a preheat.Cache.")
        core, size = core_of(cache), parse_size(max_size, what="max_size")
        residents = Residents(size, policy_named(policy or core.settings.policy))
        self._tier = MemoryTier(core, Target(framework, device), residents, timeout, check_every)
        # A pool that is just dropped must not free a device's memory under queued work either.
        weakref.finalize(self, self._tier.close).atexit = False
        if framework.strip().lower() in ("numpy", "np"):  # now, rather than under a request
            warm_up(self._tier.target.framework(), ["BF16"])
        self._counts, self._pid = metrics.RequestCounts(), os.getpid()
        self._history_writer = ThreadPoolExecutor(1, "preheat-history")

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
    ) -> "PoolLease":
        """The selected tensors by name, for a `with` or an `async with` block.

        On the host, what is written to them is this request's own. The dict is emptied when the
        block ends; a tensor that is kept past it stays valid, and keeps its memory.
        """
        self._check_process()
        selection = Selection.of(
            layers=layers, stage=stage, names=names, stack=stack, by_layer=True
        )
        return PoolLease(self, parse_source(source), selection)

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
        selection = Selection.of(
            layers=layers, stage=stage, names=names, stack=stack, by_layer=True
        )
        call, ahead = CallContext(priority=Priority.BACKGROUND), PreloadState()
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
            return Job(call, lambda: self._preload(parsed, selection, call, ahead))

        if source is None:
            plan = plan.sized(self._tier.residents.max_size)  # not all that the cluster ever used

        def each(outcome: ModelOutcome, portion: Portion | None) -> None:
            if portion is not None and portion.layers:
                chosen, ahead.weight = portion.model.ranked.selection, portion.model.ranked.weight
                if portion.count is not None:
                    chosen = Selection(names=tuple(n for it in portion.layers for n in it.names))
                try:
                    self._preload(portion.model.opened.asked, chosen, call.aside(), ahead)
                except Error as error:
                    call.check()
                    run.errors.append(error)

        def carry_out() -> None:
            run.carry_out(plan, from_server, each)
            if run.errors:
                raise run.errors[0]

        run = PlanRound(self._tier.core, call)
        return Job(call, carry_out)

    def _preload(
        self, source: Source, selection: Selection, call: CallContext, ahead: PreloadState
    ) -> None:
        ahead.time -= 1e-3
        with contextlib.suppress(CrowdedError):  # requests took the room meanwhile
            claim = PoolLoad(self._tier, source, selection, call, call, ahead).claim()
            ahead.layers |= claim.layers
            self._tier.release(claim)

    def clear(self) -> None:
        """Free every layer that is not in use."""
        self._tier.clear()

    def stats(self) -> metrics.PoolStats:
        residents = self._tier.residents
        with self._tier.changed:
            hits, misses = self._counts.hits, sum(self._counts.waits)
            return metrics.PoolStats(
                hits=hits,
                misses=misses,
                hit_rate=hits / max(hits + misses, 1),
                load_seconds=self._counts.seconds,
                evictions=residents.evictions,
                size=residents.size,
                in_use=sum(layer.size for layer in residents.in_use()),
                max_size=residents.max_size,
            )

    def collect(self) -> Iterator[Any]:
        """Makes a pool a Prometheus collector: `prometheus_client.REGISTRY.register(pool)`."""
        with self._tier.changed:
            return metrics.families(self.stats(), list(self._counts.waits))

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("A pool belongs to the process that made it. Make one after the fork.")

    def _count(self, claim: LayerClaim, began: float, fetched: int, *, in_loop: bool) -> None:
        seconds = time.monotonic() - began
        with self._tier.changed:
            if claim.is_hit:
                self._counts.hits += 1
            else:
                self._counts.missed(seconds)
        if claim.request is not None:
            timing = {"fetched": fetched, "seconds": round(seconds, 3) if fetched else 0.0}
            now = round(time.time(), 3)
            request = msgspec.structs.replace(claim.request, time=now, **timing)
            if in_loop:  # the history is on a disk or in a store, for which a loop must not wait
                with contextlib.suppress(RuntimeError):  # the interpreter is ending
                    self._history_writer.submit(self._tier.core.note, request)
            else:
                self._tier.core.note(request)


class PoolLease:
    """What `Pool.use` gives. Nothing is loaded until its block is entered."""

    def __init__(self, pool: Pool, source: Source, selection: Selection) -> None:
        self._pool, self._tier, self._source, self._selection = pool, pool._tier, source, selection
        self._claim: LayerClaim | None = None

    def __enter__(self) -> dict[str, Any]:
        user, began, call = threading.get_ident(), time.monotonic(), CallContext()
        self._check_unused()
        return self._begin(self._take(user, call), began, call)

    def __exit__(self, *_: object) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            self._tier.release(claim)

    async def __aenter__(self) -> dict[str, Any]:
        import asyncio

        user, began, call = asyncio.current_task(), time.monotonic(), CallContext()
        self._check_unused()
        if self._tier.target.lends_at_once and (claim := self._find(user)):
            return self._begin(claim, began, call, in_loop=True)
        future: Future[LayerClaim] = Future()
        future.set_running_or_notify_cancel()

        def load() -> None:
            try:
                future.set_result(self._take(user, call))
            except BaseException as error:
                future.set_exception(error)

        def abandon() -> None:
            call.cancel()
            if future.exception() is None:
                self._tier.release(future.result())

        # A thread of its own: cold loads must not use up the loop's executor.
        spawn(load, "pool")
        try:
            return self._begin(await asyncio.wrap_future(future), began, call, in_loop=True)
        except asyncio.CancelledError:
            spawn(abandon, "cancel")
            raise

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def _check_unused(self) -> None:
        self._pool._check_process()
        if self._claim is not None:
            raise UsageError("This block is already entered. Call `pool.use` for each block.")

    def _find(self, user: Hashable) -> LayerClaim | None:
        claim = self._tier.find(self._source, self._selection, user)
        return claim if claim and self._tier.lend(claim) else None

    def _take(self, user: Hashable, call: CallContext) -> LayerClaim:
        if claim := self._find(user):
            return claim
        while True:
            claim = PoolLoad(self._tier, self._source, self._selection, user, call).claim()
            if self._tier.lend(claim):
                return claim

    def _begin(
        self, claim: LayerClaim, began: float, call: CallContext, *, in_loop: bool = False
    ) -> dict[str, Any]:
        self._claim = claim
        self._pool._count(claim, began, call.progress.fetched, in_loop=in_loop)
        return claim.tensors
