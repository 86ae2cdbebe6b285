"""The parts of a running server that its routes share, and what `/metrics` says of them."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator

import msgspec
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from preheat._cache.history import Request
from preheat._cache.inventory import HeldModel, held_models
from preheat._errors import Error
from preheat._manifest import File
from preheat._origins import Source
from preheat._server.access import AccessPolicy
from preheat._server.core import ServerCore
from preheat._server.encoding import FrameEncoder
from preheat._server.fetches import SharedFetch, SharedFetches
from preheat._server.learning import HashLearner
from preheat._server.options import ServerOptions
from preheat._server.proofs import FileProver, SentBlocks
from preheat._server.replies import KINDS
from preheat._server.snapshots import ServedSnapshot, SnapshotCache
from preheat._server.threads import in_thread
from preheat._transfer import CallContext, Priority

# What is passed on from a peer is a hit or a miss there, so hit rates leave `peer` out.
RESULTS = ("hit", "miss", "peer")
# From a config that is cached to a large shard over a home line.
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)
_ONE_USE = 30.0  # a client's requests for one model, this close together, are one use of it
_SWEEP_EVERY = 600.0


class Metrics(Collector):
    """A server's counters, and their rendering for Prometheus. No label holds a model's name."""

    def __init__(self, core: ServerCore, transfers: Callable[[], int]) -> None:
        self._core, self._transfers = core, transfers
        self.requests = Counter(dict.fromkeys(RESULTS, 0))
        self.served = Counter(dict.fromkeys(RESULTS, 0))
        self.errors = Counter(dict.fromkeys(KINDS, 0))
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.seconds = Histogram(
            "preheat_load_seconds",
            "Time from a request for a file, a range or a layer to its last byte.",
            ["result"],
            buckets=_BUCKETS,
            registry=self.registry,
        )
        for result in RESULTS:
            self.seconds.labels(result)

    def render(self) -> bytes:
        """This blocks."""
        return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        core, budget = self._core, self._core.budget
        for name, text, label, counts in (
            ("requests", "Requests for bytes. A hit had them all cached.", "result", self.requests),
            ("served_bytes", "Bytes sent. A hit was cached when asked for.", "result", self.served),
            ("errors", "Requests that were refused or cut short.", "kind", self.errors),
        ):
            family = CounterMetricFamily(f"preheat_{name}", text, labels=[label])
            for value, count in list(counts.items()):
                family.add_metric([value], count)
            yield family
        for name, text, count in (
            ("origin_bytes", "Bytes of files read from origins.", core.meter.total),
            ("evictions", "Layers and models evicted.", budget.evictions if budget else 0),
            ("evicted_bytes", "Bytes freed by eviction.", budget.evicted if budget else 0),
        ):
            yield CounterMetricFamily(f"preheat_{name}", text, count)
        for name, text, count in (
            ("cache_size_bytes", "Disk space that the cache takes.", core.store.usage()),
            ("cache_max_bytes", "The budget, or 0 without one.", budget.max_size if budget else 0),
            ("transfers", "Files that are being fetched.", self._transfers()),
        ):
            yield GaugeMetricFamily(f"preheat_{name}", text, count)


class Service:
    """What a server knows, and what it has under way."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.core = core = ServerCore(options)
        self.access = AccessPolicy(options)
        self.snapshots = SnapshotCache(core)
        self.fetches = SharedFetches(self._fetched)
        self.sent = SentBlocks(core, options)
        self.prover = FileProver(self.fetches, self.sent)
        self.learner = HashLearner(core)
        self.metrics = Metrics(core, lambda: len(self.transfers()))
        self.encoder = FrameEncoder(core.bases, self.access, self.metrics.registry)
        self.is_draining = False
        self._swept = -math.inf
        self._noted: dict[tuple[str, ...], float] = {}

    def _fetched(self, fetch: SharedFetch) -> None:
        """Finish a file off: its hash, once ranges have brought all of it, and what it teaches."""
        served, file, view = fetch.served, fetch.file, fetch.view
        if view is None or self.is_draining:
            return
        if fetch.is_whole:
            if view.is_proven and self.sent.has(file.key):
                in_thread(lambda: self.sent.settle(file.key, view.digests()))
        elif fetch.checksums and view.awaits_hash:
            self.fetches.join(served, served.direct, file, (0, file.size), Priority.READ_AHEAD, 0)
        self.learner.schedule(served, file)

    def note(self, served: ServedSnapshot, file: File, client: str) -> None:
        """Count a read of weights as a use of their model. With no `client`, as a preload."""

        def note() -> None:
            with contextlib.suppress(Error), contextlib.closing(served):
                record = served.register(file, CallContext())
                if self.is_new_use(client, record.id):
                    size = sum(served.files[path].size for path in record.paths)
                    use = Request(round(time.time(), 3), record.id, record.source, size)
                    self.core.note(msgspec.structs.replace(use, ahead=not client))

        if self.is_new_use(client, served.snapshot.name, file.key):
            in_thread(note)

    def is_new_use(self, client: str, *what: str) -> bool:
        """True once in `_ONE_USE` seconds for the same arguments. Any thread may ask."""
        now = time.monotonic()
        return self._noted.setdefault((client, *what), now) is now

    def transfers(self) -> list[tuple[Source, File]]:
        """The files that are being fetched, each once. Any thread may ask."""
        found = [(fetch.served.source, fetch.file) for fetch in list(self.fetches.running)]
        found += list(self.core.meter.open.values())
        return list({file.key: (source, file) for source, file in found}.values())

    def _sweep(self) -> None:
        """Forget what no model needs, and get within a budget that was lowered. This blocks."""
        core = self.core
        if core.store.writable:
            if core.budget is not None:
                core.budget.settle({})
            with core.store.exclusive():
                core.catalog.sweep()

    def models(self, *, trusted: bool) -> list[HeldModel]:
        """The cached models that a client may know of. This blocks."""
        return [m for m in held_models(self.core) if trusted or self.access.is_public(m.source)]

    async def tidy(self) -> None:
        """Called every second."""
        for key, when in list(self._noted.items()):
            if time.monotonic() - when > _ONE_USE:
                del self._noted[key]
        if time.monotonic() - self._swept >= _SWEEP_EVERY:
            self._swept = time.monotonic()
            in_thread(self._sweep)
        self.prover.tidy()
        self.encoder.cache.tidy()
        await self.fetches.stop()
