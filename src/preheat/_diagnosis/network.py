"""Probes a source's origin and the servers. No server is made to fetch a file."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from preheat import _formats
from preheat._cache import CacheCore
from preheat._cache.servers import Servers
from preheat._cache.servers.route import file_query
from preheat._diagnosis.judgement import scales
from preheat._diagnosis.measurements import NetworkProbe, OriginProbe, RateSample, ServerProbe
from preheat._diagnosis.sampling import FILLER_SIZE, PATIENCE, Readable, sample
from preheat._errors import Error, NotFoundError
from preheat._http.response import Response
from preheat._manifest import File
from preheat._origins import Reader, Reply, Source, ranges
from preheat._origins.frames import RequestCoding
from preheat._origins.pace import is_this_machine
from preheat._origins.server import ONLY_CACHED, Server
from preheat._origins.server_reads import ServerReader, SpeedWatchdog
from preheat._peers import CLIQUE
from preheat._spans import Span, Spans
from preheat._system.threads import parallel, within
from preheat._transfer import CallContext, retrying

T = TypeVar("T")

# Connections, and bytes in all. An origin may be another's, so it gets 23 requests and 64 MB.
_ORIGIN_STEPS = (1, 8_000_000), (4, 28_000_000), (16, 28_000_000)
_SERVER_CONNECTIONS = 8
_SERVERS_TIMED = 3
_FILES_ASKED = 8  # of each server; they stand for all
_FRAME = 256 << 10
_AT_ONCE = 32


def attempt(probe: OriginProbe | ServerProbe, action: Callable[[], T], seconds: float) -> T | None:
    """What `action` gives, or None, with the reason in the probe."""
    try:
        return within(seconds, action)
    except TimeoutError:
        probe.error = f"{probe.host} did not answer in {seconds:.0f} s."
    except Error as error:
        probe.error = " ".join(str(error).partition("\nGave up")[0].split())
    return None


def _latency(request: Callable[[], object]) -> float:
    """The first request opens the connection, and follows any redirect."""
    request()
    began = time.perf_counter()
    request()
    return time.perf_counter() - began


def time_origin(
    probe: OriginProbe, origin: Reader, revision: str, file: File, *, rates: bool
) -> None:
    """Its latency and, with more connections for as long as more bring more, its `rates`."""

    def ask(start: int, end: int) -> Reply:
        return origin.read(revision, file, start, end, timeout=PATIENCE)

    def last_byte() -> None:
        with contextlib.closing(ask(file.size - 1, file.size)) as reply:
            probe.has_ranges = reply.start == file.size - 1
            reply.readinto(memoryview(bytearray(1)))

    def insist(action: Callable[[], T]) -> T | None:
        """Asking again, as a load would."""
        call = CallContext()
        try:
            return attempt(probe, lambda: retrying(lambda _: action(), call), 2 * PATIENCE)
        finally:
            call.cancel()

    probe.latency = insist(lambda: _latency(last_byte))
    for connections, most in _ORIGIN_STEPS if rates else ():
        if probe.error or (probe.samples and not probe.has_ranges):
            return
        if len(probe.samples) > 1 and not scales(probe.samples):
            return
        burst = functools.partial(sample, [Readable(ask, file.size)], connections, most)
        if found := insist(burst):
            probe.samples.append(found)


class _HeldRange(NamedTuple):
    """Some bytes of a file that a server has."""

    watch: SpeedWatchdog
    query: dict[str, str]
    file: File
    span: Span


class ServerSurvey:
    """The servers in the settings: which answer, what they hold, and how fast it comes."""

    def __init__(self, core: CacheCore, servers: Servers, network: NetworkProbe) -> None:
        """It asks each how it is, and fills in `network`."""
        self._network, fleet = network, servers.fleet
        self._tensor_bytes: _HeldRange | None = None
        if fleet.roster is not None:
            fleet.roster.look(core.records, patient=True)
        own = core.servers.own_member_id
        self._probes = {
            it: ServerProbe(
                host=it.server.host,
                is_own=it.server.id == own,
                is_local=is_this_machine(it.server.address or urlsplit(it.server.url).hostname),
            )
            for it in fleet.up(quiet=True)[:CLIQUE]
        }
        network.servers = [*self._probes.values()]
        network.servers += [ServerProbe(host=it.host, error=it.why) for it in fleet.down()]
        parallel(self._time_latency, list(self._probes), _AT_ONCE)

    def _time_latency(self, watch: SpeedWatchdog) -> None:
        probe, check = self._probes[watch], functools.partial(watch.server.check, PATIENCE)
        probe.latency = attempt(probe, lambda: _latency(check), PATIENCE)

    @property
    def _others(self) -> list[SpeedWatchdog]:
        """Those that work, and have a cache of their own."""
        return [it for it, probe in self._probes.items() if not (probe.error or probe.is_own)]

    @property
    def received(self) -> int:
        """The bytes of files that have come over the wire from them."""
        return sum(watch.received for watch in self._probes)

    def check_access(self, source: Source | None) -> None:
        """Whether each takes this machine's token and, if there is one, the source."""
        route, query = (
            ("snapshot", {"source": str(source), **ONLY_CACHED}) if source else ("demand", {})
        )

        def ask(watch: SpeedWatchdog) -> None:
            with contextlib.suppress(NotFoundError):
                watch.server.request("GET", route, query, what="an answer").discard()

        working = [it for it, probe in self._probes.items() if not probe.error]
        parallel(lambda it: attempt(self._probes[it], lambda: ask(it), PATIENCE), working, _AT_ONCE)

    def find_held(self, source: Source, wanted: Mapping[File, Spans]) -> None:
        """How much of these spans each has. `source` is pinned."""
        files = list(wanted)[:: -(-len(wanted) // _FILES_ASKED) or 1]
        pairs = [(watch, file) for watch in self._others for file in files]
        found = parallel(lambda pair: self._spans_held(*pair, source), pairs, _AT_ONCE)
        total, anywhere = sum(wanted[file].size for file in files) or 1, dict[File, Spans]()
        for (watch, file), spans in zip(pairs, found, strict=True):
            self._probes[watch].held += (spans & wanted[file]).size / total
            anywhere[file] = anywhere.get(file, Spans()) | (spans & wanted[file])
        self._network.held = sum(spans.size for spans in anywhere.values()) / total

    def _spans_held(self, watch: SpeedWatchdog, file: File, source: Source) -> Spans:
        server, blocks = watch.server, []
        query = file_query(source, file) | ONLY_CACHED
        with contextlib.suppress(Error):
            response = server.request("GET", "manifest", query, what=file.path, timeout=PATIENCE)
            blocks = server.decode(
                response, lambda it: _formats.parse_manifest(file.path, it)
            ).blocks
        if large := [block for block in blocks if block.offset and block.size >= _FRAME]:
            start = large[len(large) // 2].offset
            self._tensor_bytes = _HeldRange(watch, query, file, (start, start + _FRAME))
        return Spans.of(blocks)

    def time_rates(self) -> None:
        """Those that have the most, one by one and then together, to tell whose link is full."""
        others = sorted(self._others, key=lambda it: -self._probes[it].held)
        holders = [it for it in others if self._probes[it].held]
        timed = []
        for watch in holders[:_SERVERS_TIMED] or others[:1]:
            with contextlib.suppress(Error):  # an older server has no filler
                self._probes[watch].samples.append(_sample_filler([watch]))
                timed.append(watch)
        with contextlib.suppress(Error):
            self._network.together = _sample_filler(timed) if len(timed) > 1 else None

    def try_compression(self) -> None:
        """On one frame of what `find_held` found, unless it would come raw."""
        if self._tensor_bytes is None:
            return
        watch, query, file, (start, end) = self._tensor_bytes
        if self._probes[watch].is_local:
            return

        def share() -> float:
            coding, before = RequestCoding(start, end, set()), watch.received
            coding.offer((), None, compresses=True)
            reply, _ = ServerReader(watch, query, lambda _: None).ask(file, coding)
            with contextlib.closing(reply):
                size = reply.readinto(memoryview(bytearray(end - start)))
            return min((watch.received - before) / size, 1.0) or 1.0

        with contextlib.suppress(Error, TimeoutError):
            self._network.compressed = within(PATIENCE, share)


def _sample_filler(watches: list[SpeedWatchdog]) -> RateSample:
    filler = File("filler", FILLER_SIZE, "")

    def ask(server: Server, start: int, end: int) -> Reply:
        def send(headers: dict[str, str]) -> Response:
            return server.request("GET", "filler", {}, what="its filler", headers=headers)

        return ranges.read_range(send, filler, start, end, pin=False)

    hosts = [Readable(functools.partial(ask, it.server), FILLER_SIZE) for it in watches]
    return sample(hosts, _SERVER_CONNECTIONS, _SERVER_CONNECTIONS * FILLER_SIZE)
