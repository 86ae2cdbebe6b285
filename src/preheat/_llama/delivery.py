"""Puts tensors into a worker's memory: from its own cache where it can, else from the source."""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from preheat._errors import warn
from preheat._formats.rules import quote
from preheat._llama.filling import CacheFill
from preheat._llama.hashes import ModelHashes
from preheat._llama.plan import RunPlan
from preheat._llama.records import EntryHashes
from preheat._llama.weights import Tensor
from preheat._llama.wire import PeerGone
from preheat._llama.workers import LoadedEntry, WorkerConnection
from preheat._system.threads import spawn
from preheat._transfer import CallContext

_ROUND = 32  # tensors whose checksums' parts are in memory at once


class TensorOrder(NamedTuple):
    """A tensor that the program wants on a worker."""

    tensor: Tensor
    record: bytes
    """The protocol's description of it, with its place in the worker's memory."""


@dataclass
class TensorDelivery:
    """What the connections of one run share."""

    hashes: ModelHashes
    say: Callable[[str], object]
    due: set[str] = field(default_factory=set)
    """Stubbed tensors that have not yet reached a worker."""
    sizes: dict[str, int] = field(default_factory=dict)
    """Of those that have."""
    sent: set[str] = field(default_factory=set)
    """Those that a worker's cache lacked."""

    def prepare(self, plan: RunPlan, call: CallContext, *, verify: bool) -> None:
        """Before the program starts, see the bytes of each tensor that has no checksum yet.

        They come from its worker if that has them. If not, the worker is given them.
        """
        hashes, tensors = self.hashes, plan.weights.tensors
        shares: dict[str, list[Tensor]] = {}
        for name, address in plan.placement.remote.items():
            entry = hashes.get(tensor := tensors[name])
            if tensor.size and (verify or not (entry and entry.checksum)):
                shares.setdefault(address, []).append(tensor)
        with contextlib.ExitStack() as stack:
            stack.callback(hashes.save)
            places: dict[Tensor, tuple[WorkerConnection, bytes]] = {}
            for address, share in shares.items():
                worker = stack.enter_context(contextlib.closing(WorkerConnection(address)))
                free = plan.workers[address]
                record = worker.reserve(free.index(max(free)), max(it.size for it in share))
                places |= dict.fromkeys(share, (worker, record))
            if places:
                self._fill(places, plan.placement.local, call)

    def _fill(
        self,
        places: Mapping[Tensor, tuple[WorkerConnection, bytes]],
        local: set[str],
        call: CallContext,
    ) -> None:
        hashes, sent = self.hashes, self.sent

        def is_held(tensor: Tensor) -> bool:
            (worker, record), entry = places[tensor], hashes.get(tensor)
            return entry is not None and worker.load([(record, entry)], summed=False)[0].is_hit

        def read(tensor: Tensor) -> memoryview | None:
            worker, record = places[tensor]
            with worker.lock:
                data = worker.read(record, tensor.size) if is_held(tensor) else None
            return data if data is not None and _is_intact(hashes, worker, tensor, data) else None

        def write(tensor: Tensor, entry: EntryHashes, data: memoryview) -> None:
            worker, record = places[tensor]
            # It may hold the tensor all the same, under a name that was not known or trusted.
            with worker.lock:
                (loaded,) = worker.load([(record, entry)])
                has_it = _has_loaded(hashes, worker, TensorOrder(tensor, record), loaded)
                if worker.hello.has_cache and not has_it:
                    worker.write(record, data)
                    sent.add(tensor.name)

        held = {tensor for tensor in places if is_held(tensor)}
        if any(tensor.name in hashes.entries and not hashes.get(tensor) for tensor in places):
            self.say(
                "The hashes that were found are not bound to this file, so its tensors are read "
                "once to prove them. PREHEAT_TRUST_HASHES=1 takes them as they are."
            )
        CacheFill(hashes, places, local, held, read, write, call).run()


def _has_loaded(
    hashes: ModelHashes, worker: WorkerConnection, order: TensorOrder, loaded: LoadedEntry
) -> bool:
    """A device may not compute exactly, so only the bytes themselves can condemn an entry."""
    tensor, record = order
    return loaded.is_hit and (
        loaded.checksum == hashes.entries[tensor.name].checksum != ""
        or _is_intact(hashes, worker, tensor, worker.read(record, tensor.size))
    )


def _is_intact(
    hashes: ModelHashes, worker: WorkerConnection, tensor: Tensor, data: memoryview
) -> bool:
    if not (is_intact := hashes.check(tensor, data)):
        warn(
            f"The worker {worker.address} has {quote(tensor.name)} damaged in its cache (entry "
            f"{hashes.entries[tensor.name].fnv1a64}). Sending it again. If this recurs, check that "
            "worker's disk."
        )
    return is_intact


class TensorSender:
    """Delivers over one connection, on a thread of its own, so that workers load side by side."""

    def __init__(
        self,
        delivery: TensorDelivery,
        worker: WorkerConnection,
        failed: Callable[[BaseException], object],
    ) -> None:
        self._delivery, self._hashes = delivery, delivery.hashes
        self._worker, self._failed = worker, failed
        self._orders: list[TensorOrder] = []
        self._changed = threading.Condition()
        self._broken = self.busy = False

    def submit(self, order: TensorOrder) -> None:
        with self._changed:
            self._orders.append(order)
            if not self.busy and not self._broken:
                self.busy = True
                spawn(self._deliver, "delivery")

    def drain(self) -> None:
        """Returns only if every order has been delivered."""
        if self.busy:
            with self._changed:
                self._changed.wait_for(lambda: not self.busy)
        if self._broken:
            raise PeerGone(self._worker.wire)

    def _deliver(self) -> None:
        missed: list[TensorOrder] = []
        try:
            while True:
                with self._changed:
                    orders, self._orders = self._orders[:_ROUND], self._orders[_ROUND:]
                    if not orders and not missed:
                        return self._rest()
                if orders:
                    missed += self._offer(orders)
                else:
                    stream = functools.partial(self._stream, missed)
                    self._hashes.weights.content.restarting(stream)
                    missed.clear()
        except BaseException as error:
            self._failed(error)
            with self._changed:
                self._broken = True
                self._rest()

    def _rest(self) -> None:
        self.busy = False
        self._changed.notify_all()

    def _offer(self, orders: Sequence[TensorOrder]) -> list[TensorOrder]:
        """Have the worker load these from its cache. Returns those that it lacks or has damaged."""
        worker, hashes = self._worker, self._hashes
        named = {it: entry for it in orders if (entry := hashes.get(it.tensor))}
        named = named if worker.hello.has_cache else {}
        found = worker.load([(order.record, entry) for order, entry in named.items()])
        pairs = zip(named, found, strict=True)
        had = [order for order, loaded in pairs if _has_loaded(hashes, worker, order, loaded)]
        self._done(had)
        return [order for order in orders if order not in had]

    def _stream(self, orders: Sequence[TensorOrder]) -> None:
        hashes, worker = self._hashes, self._worker
        waiting: dict[Tensor, list[bytes]] = {}  # two devices of a worker may want one tensor
        for tensor, record in orders:
            waiting.setdefault(tensor, []).append(record)
        with contextlib.closing(hashes.weights.stream(waiting)) as stream:
            for fetched in stream:
                _, data = hashes.learn(fetched)
                for record in waiting[fetched.tensor]:
                    worker.write(record, data)
                self._delivery.sent.add(fetched.tensor.name)
        self._done(orders)  # only now: what a stream yields is provisional until it ends

    def _done(self, orders: Sequence[TensorOrder]) -> None:
        for tensor, _ in orders:
            self._delivery.sizes[tensor.name] = tensor.size
            self._delivery.due.discard(tensor.name)
