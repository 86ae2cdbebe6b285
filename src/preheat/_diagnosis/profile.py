"""Where a load's time goes, layer by layer."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from preheat._cache import CacheCore, OpenedModel
from preheat._diagnosis.judgement import Cause, TimedLoad, judge_load, problems
from preheat._diagnosis.machine import probe_cache, probe_processor
from preheat._diagnosis.measurements import DiskProbe, Measurements, NetworkProbe, OriginProbe
from preheat._diagnosis.network import ServerSurvey, time_origin
from preheat._frameworks import Framework, Target
from preheat._model import OUTSIDE, Use
from preheat._origins import Reader, Reply, Source
from preheat._plans.layers import Layer, layers_of, touched, wants_in, warm_up
from preheat._selection import Selection
from preheat._transfer import CallContext, SnapshotContent, Want, batches, spans_by_key

PHASES = ("waiting", "transfer", "checking", "mapping")


class Timing(msgspec.Struct, kw_only=True):
    """Seconds by the clock. The phases add up to `seconds`."""

    size: int = 0
    fetched: int = 0
    seconds: float = 0.0
    waiting: float = 0.0
    transfer: float = 0.0
    checking: float = 0.0
    mapping: float = 0.0


class LayerTiming(Timing, kw_only=True):
    """One layer's row of a profile."""

    layer: int | None
    """None for the tensors before the layers, and for those after them."""
    tier: str
    """What gave most of its bytes: `cache`, `local`, `server` or `origin`."""


class Profile(msgspec.Struct):
    """Where one load's time went."""

    source: str
    opening: float
    """Seconds to resolve the source and read its headers."""
    layers: list[LayerTiming]
    total: Timing
    bottleneck: str
    """`opening`, or one of the phases."""
    cause: Cause
    """What made that phase long."""
    advice: str
    problems: list[str]


@dataclass
class _TimedRequest:
    """One request. Its time that is neither waiting nor transfer is this machine's work."""

    tier: str
    began: float = field(default_factory=time.perf_counter)
    ended: float = 0.0
    waiting: float = 0.0
    transfer: float = 0.0
    size: int = 0


class _TimedReply:
    """A reply that counts the time spent waiting for its bytes, but not for decompressing them."""

    def __init__(self, reply: Reply, timing: _TimedRequest) -> None:
        self._inner, self._timing = reply, timing
        self.start, self.end, self.sized = reply.start, reply.end, reply.sized

    def readinto(self, buffer: memoryview) -> int:
        began, cpu = time.perf_counter(), time.thread_time()
        try:
            count = self._inner.readinto(buffer)
        finally:
            self._timing.ended = time.perf_counter()
            self._timing.transfer += max(self._timing.ended - began - (time.thread_time() - cpu), 0)
        self._timing.size += count
        return count

    def close(self) -> None:
        self._inner.close()

    def abort(self) -> None:
        self._inner.abort()


def _listen(content: SnapshotContent) -> list[_TimedRequest]:
    """Each request from now on."""
    timings = list[_TimedRequest]()

    def timed(reader: Reader, request: Callable[[], Reply]) -> Reply:
        tier = "origin" if reader is content.readers.origin else "server"
        timings.append(timing := _TimedRequest("local" if reader.host == "local" else tier))
        try:
            return _TimedReply(request(), timing)
        finally:
            timing.ended = time.perf_counter()
            timing.waiting = timing.ended - timing.began

    content.readers.tap = timed
    return timings


def profile(
    core: CacheCore,
    source: Source,
    selection: Selection,
    target: Target,
    call: CallContext,
    *,
    verify: bool,
) -> Profile:
    """Loads one layer at a time, so that no layer's time hides behind another's."""
    framework = target.framework()
    began = time.perf_counter()

    def run(opened: OpenedModel) -> Profile:
        layers = layers_of(opened.checkpoint(call), selection, call)
        framework.check(info for layer in layers for _, info in layer.tensors)
        opening, timings = time.perf_counter() - began, _listen(opened.content)
        warm_up(framework, {info.dtype for layer in layers for _, info in layer.tensors})
        call.expect(sum(layer.size for layer in layers))
        probes = _LoadProbes(core, opened, wants_in(layers))
        try:
            rows = [_time(opened, layer, framework, timings, call, verify) for layer in layers]
            numbers = None if selection.is_all else tuple({layer.number for layer in layers})
            opened.used(Use(numbers, call.progress), ahead=True)
        finally:
            opened.settle(spans_by_key(wants_in(layers)))
        total = Timing(**{f: sum(getattr(r, f) for r in rows) for f in Timing.__struct_fields__})
        costs = {"opening": opening} | {phase: getattr(total, phase) for phase in PHASES}
        from_origin = sum(row.fetched for row in rows if row.tier == "origin")
        load = TimedLoad(
            opening=opening,
            **{phase: costs[phase] for phase in PHASES},
            fetched=total.fetched,
            wire=probes.wire() + from_origin or total.fetched,
            is_direct=2 * from_origin > total.fetched,
            rounds=sum(row.fetched > 0 for row in rows),
        )
        measured = probes.finish(load)
        worst, verdict = max(costs, key=costs.__getitem__), judge_load(load, measured)
        return Profile(
            str(opened.source), opening, rows, total, worst, *verdict, problems(measured)
        )

    return core.run(source, call, run)


class _LoadProbes:
    """The probes round a load: who had its bytes before it, and after it how fast each part is."""

    def __init__(self, core: CacheCore, opened: OpenedModel, wants: list[Want]) -> None:
        self._opened, self._network = opened, NetworkProbe()
        content = opened.content
        self._wanted = [want.layout.file for want in wants]
        lacks = {it.layout.file: it.spans - content.state(it.layout.file).present for it in wants}
        missing = {file: spans for file, spans in lacks.items() if spans}
        self._survey = None
        if missing and core.servers.serve(opened.source):
            self._survey = ServerSurvey(core, core.servers, self._network)
            self._survey.check_access(opened.source)
            self._survey.find_held(opened.source, missing)
        self._received = self._survey.received if self._survey else 0

    def wire(self) -> int:
        """What has come from servers since, as it crossed the link."""
        return self._survey.received - self._received if self._survey else 0

    def finish(self, load: TimedLoad) -> Measurements:
        opened, network = self._opened, self._network
        if load.fetched and load.is_network_bound:
            if load.is_direct or self._survey is None:
                file = max(self._wanted, key=lambda file: file.size)
                origin = opened.content.readers.origin
                network.origin = OriginProbe(host=origin.host)
                time_origin(network.origin, origin, opened.snapshot.revision, file, rates=True)
            else:
                self._survey.time_rates()
        path = opened.core.settings.path
        disk = probe_cache(path) if load.fetched else DiskProbe(path=str(path))
        cpu = probe_processor(self._wanted)
        return Measurements(network=network, disk=disk, cpu=cpu)


def _time(
    opened: OpenedModel,
    layer: Layer,
    framework: Framework,
    timings: list[_TimedRequest],
    call: CallContext,
    verify: bool,
) -> LayerTiming:
    timings.clear()
    began, mapping, before = time.perf_counter(), 0.0, call.progress.fetched
    for batch in batches(wants_in([layer])):
        with opened.content.fetch(batch, call, verify=verify) as fetch:
            fetch.wait()
            fetched = time.perf_counter()
            for layout, spans, infos in batch:
                framework.tensors(*touched(fetch[layout], spans), infos)
            mapping += time.perf_counter() - fetched
    seconds = time.perf_counter() - began
    tiers = Counter[str]()
    for timing in timings:
        tiers[timing.tier] += timing.size
    # The member that has this cache fetches for its clients, who make no request and only wait.
    delegated = max(call.progress.fetched - before - tiers["origin"] - tiers["server"], 0)
    tiers["server"] += delegated
    fetched = tiers["origin"] + tiers["server"]
    tiers["local" if opened.is_local else "cache"] += max(layer.size - tiers.total(), 0)
    waiting, transfer = (0.0, seconds - mapping) if 2 * delegated > fetched else _split(timings)
    return LayerTiming(
        layer=None if layer.number == OUTSIDE else layer.number,
        tier=tiers.most_common(1)[0][0],
        size=layer.size,
        fetched=fetched,
        seconds=seconds,
        waiting=waiting,
        transfer=transfer,
        checking=max(seconds - mapping - waiting - transfer, 0),
        mapping=mapping,
    )


def _split(timings: list[_TimedRequest]) -> tuple[float, float]:
    """The clock's seconds of waiting and of transfer.

    Requests overlap, so the time in which any was under way is shared out as they spent theirs.
    A gap between requests is a pause before trying again, and so is waiting too.
    """
    busy = idle = 0.0
    reached = min((timing.began for timing in timings), default=0.0)
    for timing in sorted(timings, key=lambda timing: timing.began):
        idle += max(timing.began - reached, 0)
        busy += max(timing.ended - max(timing.began, reached), 0)
        reached = max(reached, timing.ended)
    scale = busy / (sum(max(timing.ended - timing.began, 0) for timing in timings) or 1)
    waiting, transfer = sum(it.waiting for it in timings), sum(it.transfer for it in timings)
    return idle + scale * waiting, scale * transfer
