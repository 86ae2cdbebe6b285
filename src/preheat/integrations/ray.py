"""Preloading on every node of a Ray cluster. It needs the extra `ray`."""

import contextlib
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec

from preheat._cache import Cache, core_of
from preheat._errors import CancelledError, Error, FrameworkError, UsageError
from preheat._origins import parse_source
from preheat._plans import run_plan
from preheat._plans.plan import Plan, is_plan
from preheat._plans.runner import as_plan
from preheat._selection import Rank, Selection
from preheat._server.introduced import Fields, IntroducedMember
from preheat._system.threads import spawn
from preheat._transfer import watched
from preheat._units import shown

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise FrameworkError("Ray is not installed. Install Preheat with its extra `ray`.") from None

__all__ = ["NodeResult", "Rollout", "preload"]

_POLL = 0.5  # Ray has no public way to be told of a new node
_GATHERING = 30.0  # nodes that came together start together, but wait no longer for a slow one
_HOST = re.compile(r"(?!hf:|preheat:|file:)(\w+://)(?:[^/?#]*@)?([^/?#*]+)")


@dataclass(frozen=True)
class NodeResult:
    """What one node's preload came to."""

    node_id: str
    address: str
    stage: tuple[int, int] | None
    """The `stage=` to load on this node, where the model was cut into stages."""
    models: list[dict[str, Any]] = field(default_factory=list)
    """As in `preheat preload --json`."""
    error: str | None = None
    """The first failure: a model's, or the node's own."""


def preload(
    source: str | os.PathLike[str],
    *,
    stages: int | None = None,
    resource: str | None = None,
    ram: bool = False,
    from_server: bool = False,
) -> "Rollout":
    """Start preloading a plan or a source on every node, and on each that joins later.

    With `stages`, each node takes one stage of one pinned snapshot. With `resource`, only nodes
    that have some of it take part. Each node uses its own settings and credentials. Those
    with no servers of their own form a swarm, until the rollout is cancelled.
    """
    given: object = source
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"Give one source or a plan's path, not a {type(given).__name__}.")
    if not ray.is_initialized():
        raise UsageError("Call ray.init() first, so that it is clear which cluster is meant.")
    text, pinned = os.fspath(source), None
    if stages is None:
        plans = [as_plan(text) if is_plan(text) else Plan.of([text])]
    elif is_plan(text) or isinstance(stages, bool) or not isinstance(stages, int) or stages < 1:
        raise UsageError(f"Cannot use stages {shown(stages)}. Give one source, and 1 or more.")
    else:
        pinned, typed = _pin(text, stages)
        plans = [Plan.of([typed], Selection(stage=Rank(rank, stages))) for rank in range(stages)]
    return Rollout(plans, pinned, resource, {"ram": ram, "from_server": from_server})


def _pin(text: str, stages: int) -> tuple[str, str]:
    """The pinned source to show, and to fetch by: the second keeps a URL's signature."""
    source = parse_source(text)
    with watched(False, "") as call:
        opened = core_of().run(source, call, lambda opened: opened)
        with opened:
            opened.checkpoint(call).architecture(call).stages(stages)  # refuses too many
    if not (source.query or source.userinfo):
        return str(opened.source), str(opened.source)
    return str(opened.source), text if source.is_pinned else f"{text}@{opened.source.revision}"


def _hosts_of(plans: list[Plan]) -> list[str]:
    """The buckets and web servers that the plans name, without any login."""
    found = (_HOST.match(model.source) for plan in plans for model in plan.models)
    return sorted({f"{it[1]}{it[2]}/" for it in found if it})


class _NodeWorker:
    """The actor on one node. The member that it starts lives as long as it does."""

    def __init__(self) -> None:
        self._member: IntroducedMember | None = None

    def join(self, address: str, token: str, allowed: list[str]) -> Fields | None:
        """A node that has servers of its own goes through those, and one that fails goes alone."""
        with contextlib.suppress(Error, OSError):
            settings = core_of(Cache()).settings
            if token and not (settings.servers or settings.offline or ":" in address):
                self._member = IntroducedMember(address, token, allowed)
                os.environ.update(PREHEAT_SERVERS=self._member.url, PREHEAT_TOKEN=token)
                return self._member.fields
        return None

    def introduce(self, joined: list[Fields], left: list[Fields]) -> None:
        if self._member is not None:
            self._member.introduce(joined, left)

    def run(
        self, members: list[Fields], plan: Plan, options: dict[str, Any], is_stage: bool
    ) -> tuple[list[dict[str, Any]], str | None]:
        self.introduce(members, [])
        try:
            report = run_plan(Cache(), plan, **options)
        except Error as error:
            return [], str(error)
        problems = [
            f"{model.source}: {model.error or 'the cache has no room for all of this stage.'}"
            for model in report.models
            if model.error or (is_stage and model.status != "ready")
        ]
        return msgspec.to_builtins(report.models), next(iter(problems), None)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise Error(
            f"The Ray cluster cannot be used: {error}\nCheck its head with `ray status`."
        ) from error


class Rollout:
    """Follows the cluster from the driver, until `cancel` or the end of a `with` block."""

    def __init__(
        self, plans: list[Plan], source: str | None, resource: str | None, options: dict[str, Any]
    ) -> None:
        self.source = source
        """With stages: the pinned source, which every stage should load."""
        self._plans, self._resource, self._options = plans, resource, options
        self._actor: Any = ray.remote(_NodeWorker)
        self._token = "" if options["from_server"] else secrets.token_hex(20)
        """The swarm's. One made just now would know of no demand."""
        self._workers: dict[str, Any] = {}
        self._members: dict[str, Fields] = {}
        self._joining: dict[Any, tuple[NodeResult, float]] = {}
        """By task: the node, and until when the others wait for it."""
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._alive: dict[str, str] = {}
        self._running: dict[Any, NodeResult] = {}
        self._results: dict[str, NodeResult] = {}
        self._step()
        spawn(self._follow, "ray")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    @property
    def results(self) -> list[NodeResult]:
        """Of each node that has finished, those that have since left included."""
        with self._lock:
            return list(self._results.values())

    def wait(self, timeout: float | None = None, *, nodes: int = 1) -> list[NodeResult]:
        """The live nodes' results, once all have finished and there are at least `nodes`.

        With stages it waits until each has a node, and gives them in order. A node's failure is in
        its result. It raises `TimeoutError` after `timeout` seconds, and the work goes on.
        """
        began, needed = time.monotonic(), nodes if self.source is None else len(self._plans)
        while self._step():
            with self._lock:
                done = [self._results[node] for node in self._alive if node in self._results]
                if not (self._joining or self._running) and len(done) >= needed:
                    return sorted(done, key=lambda result: (result.stage or (), result.node_id))
                wanted = max(needed, len(done) + len(self._joining) + len(self._running))
            if timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(f"{len(done)} of {wanted} nodes have finished preloading.")
            self._stopped.wait(_POLL / 5)
        raise CancelledError("The rollout was cancelled, or Ray was shut down.")

    def cancel(self) -> None:
        """Cancel what is under way, and leave later nodes alone. What was fetched stays."""
        with self._lock, _explained():
            self._stopped.set()
            for worker in self._workers.values() if ray.is_initialized() else ():
                ray.kill(worker)
            for work in (self._workers, self._joining, self._running):
                work.clear()

    def _follow(self) -> None:
        while not self._stopped.wait(_POLL):
            with contextlib.suppress(Error):  # the head may be restarting; `wait` raises what lasts
                self._step()

    def _step(self) -> bool:
        """Collect results and start new nodes. False once it is over."""
        with self._lock, _explained():
            # After a shutdown, any other call to Ray would start a new cluster.
            if self._stopped.is_set() or not ray.is_initialized():
                self._stopped.set()
                return False
            self._alive = {
                node["NodeID"]: node["NodeManagerAddress"]
                for node in ray.nodes()  # type: ignore[no-untyped-call,unused-ignore]
                if node["Alive"] and (not self._resource or node["Resources"].get(self._resource))
            }
            self._collect()
            self._assign()
            self._start()
        return True

    def _collect(self) -> None:
        for task in _finished(self._running):
            node = self._running.pop(task)
            try:
                models, error = ray.get(task)
            except ray.exceptions.RayError as failure:
                models, error = [], str(failure)
            self._results[node.node_id] = replace(node, models=models, error=error)

    def _assign(self) -> None:
        """A stage whose node has left goes to the next node that has none."""
        busy = (*self._running.values(), *(node for node, _ in self._joining.values()))
        known = {node.node_id: node for node in (*self._results.values(), *busy)}
        taken = {node.stage for node in known.values() if node.node_id in self._alive}
        count = len(self._plans)
        free = [(rank, count) for rank in reversed(range(count)) if (rank, count) not in taken]
        for node_id in sorted(self._alive.keys() - known.keys()):
            if self.source is not None and not free:
                return
            stage = None if self.source is None else free.pop()
            node = NodeResult(node_id, self._alive[node_id], stage)
            self._workers[node_id] = worker = self._actor.options(
                num_cpus=0,
                max_concurrency=2,  # it is told of other nodes while it runs
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            ).remote()
            task = worker.join.remote(node.address, self._token, _hosts_of(self._plans))
            self._joining[task] = node, time.monotonic() + _GATHERING

    def _start(self) -> None:
        """Tell the swarm who has come and gone, and set those who have come to work."""
        ready, now = _finished(self._joining), time.monotonic()
        limits = [limit for _, limit in self._joining.values()]
        nodes, joined = [], dict[str, Fields]()
        for task in ready if len(ready) == len(limits) or min(limits) < now else ():
            nodes.append(node := self._joining.pop(task)[0])
            with contextlib.suppress(ray.exceptions.RayError):  # its run will fail too, and say why
                joined |= {node.node_id: fields} if (fields := ray.get(task)) else {}
        left = [self._members.pop(it) for it in self._members.keys() - self._alive.keys()]
        for node_id in self._members if joined or left else ():
            self._workers[node_id].introduce.remote(list(joined.values()), left)
        self._members |= joined
        members = ray.put(list(self._members.values())) if nodes else None
        for node in nodes:
            plan = self._plans[node.stage[0] if node.stage else 0]
            run = self._workers[node.node_id].run
            self._running[run.remote(members, plan, self._options, bool(node.stage))] = node


def _finished(tasks: dict[Any, Any]) -> list[Any]:
    return ray.wait(list(tasks), num_returns=len(tasks), timeout=0)[0] if tasks else []
