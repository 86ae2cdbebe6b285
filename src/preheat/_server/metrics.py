"""What `/metrics` says of a server."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from preheat._server.core import ServerCore
from preheat._server.encoding import CODINGS
from preheat._server.member_log import STATES, MemberLog
from preheat._server.replies import KINDS
from preheat._transfer import unwritten_bytes

# What is passed on from a peer is a hit or a miss there, so hit rates leave `peer` out.
RESULTS = ("hit", "miss", "peer")
# From a config that is cached to a large shard over a home line.
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)


class Metrics(Collector):
    """A server's counters, and their rendering for Prometheus. No label holds a model's name."""

    def __init__(self, core: ServerCore, members: MemberLog, transfers: Callable[[], int]) -> None:
        self._core, self._members, self._transfers = core, members, transfers
        self.requests = Counter(dict.fromkeys(RESULTS, 0))
        self.served = Counter(dict.fromkeys(RESULTS, 0))
        self.errors = Counter(dict.fromkeys(KINDS, 0))
        self.coded = Counter(dict.fromkeys(CODINGS, 0))
        self.wire = Counter(dict.fromkeys(CODINGS, 0))
        self.pieces_sent = 0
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
        core, budget, meter = self._core, self._core.budget, self._core.meter
        for name, text, label, counts in (
            ("requests", "Requests for bytes. A hit had them all cached.", "result", self.requests),
            ("served_bytes", "Bytes sent. A hit was cached when asked for.", "result", self.served),
            ("errors", "Requests that were refused or cut short.", "kind", self.errors),
            ("coded_bytes", "Bytes of files that were sent as frames.", "coding", self.coded),
            ("wire_bytes", "What those frames took on the wire.", "coding", self.wire),
        ):
            family = CounterMetricFamily(f"preheat_{name}", text, labels=[label])
            for value, count in list(counts.items()):
                family.add_metric([value], count)
            yield family
        for name, text, count in (
            ("origin_bytes", "Bytes of files read from origins.", meter.from_origins),
            ("peer_bytes", "Bytes of files taken from other members.", meter.from_peers),
            ("peer_wire_bytes", "What those took on the wire.", meter.from_peers_wire),
            ("piece_bytes", "Bytes of files given out as the swarm's pieces.", self.pieces_sent),
            ("evictions", "Layers and models evicted.", budget.evictions if budget else 0),
            ("evicted_bytes", "Bytes freed by eviction.", budget.evicted if budget else 0),
        ):
            yield CounterMetricFamily(f"preheat_{name}", text, count)
        for name, text, count in (
            ("cache_size_bytes", "Disk space that the cache takes.", core.store.usage()),
            ("cache_max_bytes", "The budget, or 0 without one.", budget.max_size if budget else 0),
            ("transfers", "Files that are being fetched.", self._transfers()),
            ("unwritten_bytes", "Bytes that wait in memory for the disk.", unwritten_bytes()),
        ):
            yield GaugeMetricFamily(f"preheat_{name}", text, count)
        text, known = "Other members, as this one last found them.", self._members.states.values()
        members = GaugeMetricFamily("preheat_members", text, labels=["state"])
        for state in STATES:
            members.add_metric([state], sum(it.state == state for it in known))
        yield members
