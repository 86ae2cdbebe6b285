"""Puts tensors into a worker's memory: from its own cache where it can, else from the source."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from preheat._errors import warn
from preheat._formats.rules import quote
from preheat._llama import protocol, records
from preheat._llama.hashes import Hashes
from preheat._llama.weights import Sample, Tensor, Weights
from preheat._llama.wire import Closed, Wire
from preheat._system.threads import spawn

# The requests of one round must fit in a socket's buffers, since no reply is read meanwhile.
_ROUND = 32
# A worker loads a short entry without complaint. So a tensor's end is marked first, and a last
# byte that is still there afterwards was not written. Real data may end as one mark does, but
# not as both do.
_MARKS = (b"\xa5" * 4, b"\x5a" * 4)


class Order(NamedTuple):
    tensor: Tensor
    record: bytes
    """The protocol's description of it, with its place in the worker's memory."""


@dataclass
class Load:
    """What the connections of one run share."""

    weights: Weights
    hashes: Hashes
    due: set[str]
    """Stubbed tensors that have not yet reached a worker."""
    say: Callable[[str], object]
    verify: bool = False
    cached: list[int] = field(default_factory=list)
    """The size of each tensor that a worker had."""
    streamed: list[int] = field(default_factory=list)


class Courier:
    """Delivers over one connection, on a thread of its own, so that workers load side by side.

    The wire is the courier's from `submit` until `drain` returns.
    """

    def __init__(
        self,
        load: Load,
        address: str,
        wire: Wire,
        *,
        has_cache: bool,
        failed: Callable[[BaseException], object],
    ) -> None:
        self._load, self._address, self._wire = load, address, wire
        self._has_cache, self._failed = has_cache, failed
        self._orders: list[Order] = []
        self._changed = threading.Condition()
        self._announced = False
        self._closed = self._broken = False
        self.busy = False

    def submit(self, order: Order) -> None:
        with self._changed:
            self._orders.append(order)
            if not self.busy and not self._broken:
                self.busy = True
                spawn(self._work, "courier")

    @property
    def is_done(self) -> bool:
        return not self.busy and not self._broken

    def drain(self) -> None:
        """Returns only if every order has been delivered."""
        if self.busy:
            with self._changed:
                self._changed.wait_for(lambda: not self.busy)
        if self._broken:
            raise Closed(self._wire)

    def close(self) -> None:
        """Close the wire, as soon as it is not in use."""
        with self._changed:
            self._closed = True
            if not self.busy:
                self._wire.close()

    def _work(self) -> None:
        try:
            missed: list[Order] = []
            while True:
                with self._changed:
                    orders, self._orders = self._orders, []
                    if not orders and not missed:
                        return self._rest()
                if orders:
                    missed += self._offer_known(orders)
                else:
                    self._stream(missed)
                    missed = []
        except BaseException as error:
            self._failed(error)
            with self._changed:
                self._broken = True
                self._rest()

    def _rest(self) -> None:
        self.busy = False
        self._changed.notify_all()
        if self._closed:
            self._wire.close()

    def _offer_known(self, orders: Sequence[Order]) -> list[Order]:
        """Returns those that the worker still lacks."""
        known = [order for order in orders if self._has_cache and self._is_named(order.tensor)]
        had: list[Order] = []
        for first in range(0, len(known), _ROUND):
            had += self._offer(known[first : first + _ROUND])
        self._done(had, self._load.cached)
        taken = set(had)
        return [order for order in orders if order not in taken]

    def _is_named(self, tensor: Tensor) -> bool:
        entry = self._load.hashes.get(tensor)
        return entry is not None and (entry.is_proven or not self._load.verify)

    def _offer(self, orders: Sequence[Order]) -> list[Order]:
        """Have the worker load these from its cache. Returns those that it held, whole."""
        wire, hashes = self._wire, self._load.hashes
        wanted = {order: hashes.samples(order.tensor) for order in orders}
        found: dict[Order, list[bytes]] = {}
        for mark in _MARKS:
            wire.send(b"".join(self._requests(order, mark, wanted[order]) for order in orders))
            marked = []
            for order in orders:
                hit = wire.reply(1)[0]
                taken = [bytes(wire.reply(size)) for _, size in wanted[order]]
                if hit and taken[-1][-1] == mark[-1]:
                    marked.append(order)
                elif hit:
                    found[order] = taken
            if not (orders := marked):
                break
        for order in orders:
            self._report(order, "cut short")
        good = hashes.confirm({order.tensor: taken for order, taken in found.items()})
        return [order for order in found if order.tensor in good and self._is_intact(order)]

    def _requests(self, order: Order, mark: bytes, samples: Sequence[Sample]) -> bytes:
        tensor, record = order
        return b"".join(
            [
                protocol.set_tensor(record, tensor.size - len(mark), len(mark), cache=False),
                mark,
                protocol.set_tensor_hash(record, self._load.hashes[tensor].fnv1a64),
                *(protocol.get_tensor(record, *sample) for sample in samples),
            ]
        )

    def _is_intact(self, order: Order) -> bool:
        if not self._load.verify:
            return True
        tensor, hashes = order.tensor, self._load.hashes
        self._wire.send(protocol.get_tensor(order.record, 0, tensor.size))
        data = memoryview(self._wire.reply(tensor.size))
        intact = records.is_intact(data, hashes[tensor])
        if not intact:
            self._report(order, "damaged")
        return intact

    def _report(self, order: Order, fault: str) -> None:
        warn(
            f"The worker {self._address} has {quote(order.tensor.name)} {fault} in its cache "
            f"(entry {self._load.hashes[order.tensor].fnv1a64}). Sending it again. If this recurs, "
            "check that worker's disk for room."
        )

    def _stream(self, orders: Sequence[Order]) -> None:
        load, hashes = self._load, self._load.hashes
        if not self._announced:
            self._announced = True
            load.say(f"Streaming what {self._address} needs from {load.weights.source}")
        waiting: dict[Tensor, list[Order]] = {}  # two devices of a worker may want one tensor
        for order in orders:
            waiting.setdefault(order.tensor, []).append(order)
        had, sent = [], []
        with contextlib.closing(load.weights.stream(waiting)) as stream:
            for tensor, data in stream:
                known = hashes.get(tensor)
                # The worker may hold it all the same, under a name that was not known or trusted.
                is_new = self._has_cache and not (known and known.is_proven)
                if is_new:
                    hashes.learn(tensor, records.entry_of(data))
                for order in waiting[tensor]:
                    if is_new and self._offer([order]):
                        had.append(order)
                        continue
                    head = protocol.set_tensor(order.record, 0, tensor.size, cache=self._has_cache)
                    self._wire.send(head)
                    self._wire.send(data)
                    sent.append(order)
        # Only now: what a stream yields is provisional until it ends.
        self._done(had, load.cached)
        self._done(sent, load.streamed)

    def _done(self, orders: Iterable[Order], tally: list[int]) -> None:
        for order in orders:
            tally.append(order.tensor.size)
            self._load.due.discard(order.tensor.name)
