"""From measurements to what bounds a load, and what to change. It does no I/O."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from preheat._diagnosis.measurements import (
    Measurements,
    ModelSize,
    NetworkProbe,
    OriginProbe,
    RateSample,
    ServerProbe,
)
from preheat._transfer import MOST_CONNECTIONS
from preheat._units import format_size

Cause = Literal["origin", "peers", "link", "latency", "disk", "cpu", "unknown"]

WARM = 0.95
"""Servers that have this part of a model need no origin to speak of."""

_IN_PROPORTION = 0.6  # of the gain that more connections would bring if each were capped
_ADDS_UP = 1.3  # times the quickest server's rate, from several at once
_ROUND_TRIPS = 6  # in turn: a connection, the revision, the listing, an index, headers, bytes
_PACKED = 0.95  # of their size, below which bytes count as compressed
_SAME_LINK = 0.7  # of a server's rate: an origin that comes this near has met the same limit
_EXPLAINS = 0.5  # of a phase's time
_ANY_MODEL = ModelSize(10_000_000_000, 5_000_000_000)

_AHEAD = "Fetch ahead with `preheat preload`"
_NEARBY = f"{_AHEAD}, or run `preheat serve` nearby and set PREHEAT_SERVERS."


class Verdict(NamedTuple):
    """What bounds a load, and what to change."""

    cause: Cause
    advice: str


class _Bound(NamedTuple):
    """The least time that one part of the way lets a load take."""

    seconds: float
    verdict: Verdict
    is_sure: bool = True
    """False if the part may be much quicker than its probe could show."""


class TimedLoad(NamedTuple):
    """What `profile` saw, in seconds and bytes."""

    opening: float
    waiting: float
    transfer: float
    checking: float
    mapping: float
    fetched: int
    wire: int
    """What `fetched` was on the link, after compression and deltas."""
    is_direct: bool
    """Whether most of it came from the origin, with no server between."""
    rounds: int
    """The layers that were fetched, one after another."""

    @property
    def is_network_bound(self) -> bool:
        return self.waiting + self.transfer >= max(self.opening, self.checking, self.mapping)


def per_second(rate: float) -> str:
    return f"{format_size(rate)}/s"


def scales(samples: Sequence[RateSample]) -> bool:
    """Whether the last step to more connections brought about as many more bytes."""
    if len(samples) < 2 or samples[-1].failed:
        return False
    fewer, more = samples[-2:]
    return more.rate / fewer.rate >= _IN_PROPORTION * more.connections / fewer.connections


def judge(found: Measurements) -> tuple[Verdict, float | None]:
    """What would bound a load into an empty cache, and about the seconds that it would take."""
    network, model = found.network, found.model or _ANY_MODEL
    servers, origin = _working(network), network.origin
    if origin and origin.error and network.held < WARM and not (servers and found.model):
        return Verdict("origin", "No load can fetch it from the origin until that is mended."), None
    if found.is_local:
        if found.disk.rate is None:
            return Verdict("disk", "Its files cannot be read."), None
        verdict = _reading(f"The disk reads {per_second(found.disk.rate)}.")
        return verdict, model.size / found.disk.rate
    if not (origin or servers) and model.cached == model.size:
        return Verdict("disk", "It is all here, so a load only reads it."), None
    link = _from_servers(network, model.size * network.compressed)
    ways = [*filter(None, (link, _from_origin(network, model.size)))]
    machine = [*filter(None, (_disk(found, model.size), _processor(found, model)))]
    untimed = ""
    if found.model is None:
        untimed = " Give a source, to time its origin too."
    elif network.held < WARM and not (origin and origin.samples):
        untimed = " The origin was not timed: run this on the server too."
    if not ways:
        slowest = max(machine)
        limit = f"This machine takes in {per_second(model.size / slowest.seconds)}"
        return Verdict("unknown", f"{limit}, by its {slowest.verdict.cause}.{untimed}"), None
    first = servers[0] if servers else origin
    trips = [_latency(first.host, first.latency)] if first and first.latency else []
    worst = max(bounds := [*ways, *machine, *trips])
    if not worst.is_sure:
        sure = max(it for it in bounds if it.is_sure)
        advice = (
            f"The network gives at least {per_second(model.size / worst.seconds)}, which is all "
            f"that a small probe can show. If it gives far more, the limit is the "
            f"{sure.verdict.cause}. `preheat profile --cold` times a real load."
        )
        return Verdict("unknown", advice + untimed), None
    verdict = Verdict(worst.verdict.cause, worst.verdict.advice + untimed)
    return verdict, None if untimed else worst.seconds


def judge_load(load: TimedLoad, found: Measurements) -> Verdict:
    """Why a load's longest phase was long. The probes tell apart what the load itself cannot."""
    if load.is_network_bound:
        if load.fetched:
            return _judge_fetch(load, found.network)
        return _reading("Files on this machine were read.")
    if load.opening >= max(load.checking, load.mapping):
        advice = "Most of the time went to resolving the source and reading its headers."
        return Verdict("latency", f"{advice} A pinned source that is cached needs no request.")
    if load.mapping > load.checking:
        return _reading("Pages were read in, or copied to a device.")
    disk = _disk(found, load.fetched)
    if disk and disk.seconds >= max(_EXPLAINS * load.checking, load.fetched / found.cpu.rate):
        return disk.verdict
    work = "Decompressing and hashing" if load.wire < _PACKED * load.fetched else "Hashing"
    return Verdict("cpu", f"{work} took the time. More cores, or faster ones, would help.")


def _judge_fetch(load: TimedLoad, network: NetworkProbe) -> Verdict:
    seconds, servers = load.waiting + load.transfer, _working(network)
    first = network.origin or (servers[0] if servers else None)
    if first is None:
        return Verdict("unknown", "Its server has stopped answering, so it cannot be timed.")
    trips = (first.latency or 0) * load.rounds
    if load.is_direct:
        if load.waiting > load.transfer:
            return _latency(first.host, load.waiting / load.rounds).verdict
        direct = _from_origin(NetworkProbe(origin=network.origin), load.fetched)
        if direct and direct.is_sure:
            return direct.verdict
        return Verdict("origin", f"It gave {per_second(load.fetched / seconds)}. {_NEARBY}")
    link = _from_servers(network, load.wire)
    on_link = link.seconds if link and link.is_sure else 0.0
    if trips + on_link >= _EXPLAINS * seconds:
        if link is None or trips > on_link:
            return _latency(first.host, trips / load.rounds).verdict
        packed = f" Compression and deltas had cut the bytes to {load.wire / load.fetched:.0%}."
        return link.verdict._replace(
            advice=link.verdict.advice + packed * (load.wire < _PACKED * load.fetched)
        )
    if network.held < WARM:
        rate = load.fetched * (1 - network.held) / seconds
        return _behind_servers(network, f"which gave {per_second(rate)}")
    advice = (
        f"The servers had the model, and gave it at {per_second(load.fetched / seconds)}, though "
        "the link takes more. If that lasts, they are busy or their disks are slow: see their "
        "logs, and run `preheat preload --ram` there."
    )
    return Verdict("peers", advice)


def problems(found: Measurements) -> list[str]:
    """What is broken, whether or not a load finds a way round it."""
    network, disk, model = found.network, found.disk, found.model
    said = [network.origin.error] if network.origin and network.origin.error else []
    for server in network.servers:
        if error := server.error:
            named = error if server.host in error else f"{server.host}: {error}"
            said.append(f"{named} Loads pass this server over until that is mended.")
    missing = model.size - model.cached if model else 0
    if found.is_local:
        return [f"{disk.path} cannot be read. {disk.error}."] if disk.error else []
    if disk.error and (missing or not model):
        said.append(
            f"The cache in {disk.path} cannot be written. {disk.error}. A load goes through memory "
            "and keeps nothing, and a pull fails. Set PREHEAT_CACHE to another folder."
        )
    elif model and found.max_size is not None and model.size > found.max_size:
        said.append(
            f"The model's {format_size(model.size)} are more than PREHEAT_MAX_SIZE. Each load "
            "fetches again what does not fit, and a pull fails."
        )
    elif disk.free is not None and disk.free < max(_room_needed(found, missing), 1):
        said.append(
            f"The cache's disk has {format_size(disk.free)} free"
            + (f", and the model needs {format_size(missing)} more" if missing else "")
            + ". Run `preheat prune`, or set PREHEAT_CACHE to a larger disk."
        )
    return said


def _room_needed(found: Measurements, missing: int) -> int:
    """Under a budget, eviction makes room for the rest."""
    return missing if found.max_size is None else min(missing, found.max_size - found.in_use)


def _working(network: NetworkProbe) -> list[ServerProbe]:
    """The one with most of the model first."""
    return sorted((it for it in network.servers if not it.error), key=lambda it: -it.held)


def _has_own(network: NetworkProbe) -> bool:
    return any(it.is_own for it in _working(network))


def _from_servers(network: NetworkProbe, size: float) -> _Bound | None:
    timed = [it for it in _working(network) if it.samples]
    if _has_own(network):
        size *= network.held  # that one reads the rest from the origin itself
    if not (timed and size):
        return None
    server = max(timed, key=lambda it: it.samples[-1].rate)
    best, together = server.samples[-1], network.together
    change = f"Only a faster link would help. {_AHEAD}, or load just this node's layers."
    if together is None and server.is_local:
        advice = (
            f"{server.host} is on this machine and gives {per_second(best.rate)}: the processor's "
            "limit, unless it is a tunnel. Give this client the server's PREHEAT_CACHE, and "
            "nothing is copied."
        )
        verdict = Verdict("cpu", advice)
    elif together is None:
        advice = f"The link to {server.host} is full at {per_second(best.rate)}. {change}"
        verdict = Verdict("link", advice)
    elif together.rate < _ADDS_UP * best.rate:
        advice = (
            f"{len(timed)} servers at once give no more than one, {per_second(best.rate)}, so this "
            f"machine's own link is full. {change}"
        )
        verdict = Verdict("link", advice)
    else:
        advice = (
            f"The quickest server gives {per_second(best.rate)}, and {len(timed)} at once "
            f"{per_second(together.rate)}, so their links are full before this machine's. Preload "
            "the model on more members, or give them faster links."
        )
        verdict, best = Verdict("peers", advice), together
    return _Bound(size / best.rate, verdict, not best.at_least)


def _from_origin(network: NetworkProbe, size: int) -> _Bound | None:
    origin = network.origin
    if origin is None or not origin.samples or network.held >= WARM:
        return None
    last = origin.samples[-1]
    # A brief burst may have been let through above a limit that a longer one met.
    rate = max(it.rate for it in origin.samples[-2:] if it.at_least <= last.at_least)
    verdict = _origins_limit(origin, rate)
    if scales(origin.samples):
        rate *= MOST_CONNECTIONS / last.connections
    if (servers := _working(network)) and not _has_own(network):
        links = [it.samples[-1].rate for it in servers if it.samples]
        if links and _SAME_LINK * max(links) <= last.rate <= max(links) / _SAME_LINK:
            return None  # it is this machine's link that was timed, and a server's may be faster
        verdict = _behind_servers(network, f"which gives this machine {per_second(last.rate)}")
    return _Bound(size * (1 - network.held) / rate, verdict, not last.at_least)


def _origins_limit(origin: OriginProbe, rate: float) -> Verdict:
    if not origin.has_ranges:
        advice = (
            f"{origin.host} ignores Range, so each file comes whole, on one connection, at "
            f"{per_second(rate)}. Serve the files with nginx, or from a bucket."
        )
        return Verdict("origin", advice)
    if (last := origin.samples[-1]).failed:
        advice = (
            f"{origin.host} failed {last.failed} of {last.connections} requests made at once, and "
            f"gives {per_second(rate)}. A load asks again. {_NEARBY}"
        )
        return Verdict("origin", advice)
    if scales(origin.samples):
        each = per_second(rate / origin.samples[-1].connections)
        advice = (
            f"Each connection to {origin.host} gives {each}, however many there are: it caps them, "
            f"or is far away. Preheat already opens up to {MOST_CONNECTIONS}. {_NEARBY}"
        )
        return Verdict("origin", advice)
    advice = (
        f"The link to {origin.host} is full at {per_second(rate)}: more connections bring no more. "
        f"{_AHEAD}, or load just this node's layers. If the LAN is faster, share one download with "
        "`preheat serve`."
    )
    return Verdict("link", advice)


def _behind_servers(network: NetworkProbe, how_fast: str) -> Verdict:
    lacks = f"{1 - network.held:.0%} of the model" if network.held else "The model"
    advice = (
        f"{lacks} is on no server before it is asked for, and comes from the origin, {how_fast}. "
        "That is paid once for all clients. Run `preheat preload` on a server to pay it ahead."
    )
    return Verdict("origin", advice)


def _latency(host: str, seconds: float) -> _Bound:
    advice = (
        f"Each request to {host} waits {1000 * seconds:,.0f} ms, and a load makes several in turn. "
        f"{_AHEAD} and load the pinned source, which needs no request, or use a nearer server."
    )
    return _Bound(_ROUND_TRIPS * seconds, Verdict("latency", advice))


def _disk(found: Measurements, size: int) -> _Bound | None:
    if found.disk.rate is None:
        return None
    advice = (
        f"The cache's disk writes {per_second(found.disk.rate)}. On Linux `load` goes on through "
        "memory, but a pull, a pool and the process's exit wait for it. Set PREHEAT_CACHE to a "
        "faster disk, such as a local NVMe drive."
    )
    return _Bound(size / found.disk.rate, Verdict("disk", advice))


def _processor(found: Measurements, model: ModelSize) -> _Bound:
    cpu = found.cpu
    if cpu.file_rate and model.largest_file / cpu.file_rate > model.size / cpu.rate:
        advice = (
            f"A file's SHA-256 runs on one core, at {per_second(cpu.file_rate)}. More cores help "
            f"only a model in more files, as `preheat split` writes. {_AHEAD}."
        )
        return _Bound(model.largest_file / cpu.file_rate, Verdict("cpu", advice))
    advice = f"The processor copies and hashes {per_second(cpu.rate)}. Give it more cores."
    return _Bound(model.size / cpu.rate, Verdict("cpu", advice))


def _reading(why: str) -> Verdict:
    return Verdict("disk", f"{why} `preheat preload --ram`, or a Pool, has the weights ready.")
