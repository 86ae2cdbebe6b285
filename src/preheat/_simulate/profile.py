"""Where a load's time goes, layer by layer."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from preheat._cache import CacheCore, OpenedModel
from preheat._frameworks import Framework, Target
from preheat._model import OUTSIDE, Use
from preheat._origins import Reader, Reply, Source
from preheat._plans.layers import Layer, layers_of, touched, wants_in, warm_up
from preheat._selection import Selection
from preheat._transfer import CallContext, SnapshotContent, batches, spans_by_key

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


@dataclass
class _TimedRequest:
    """One request. What it spends neither waiting nor receiving, it spends hashing and writing."""

    tier: str
    began: float = field(default_factory=time.perf_counter)
    ended: float = 0.0
    waiting: float = 0.0
    transfer: float = 0.0
    size: int = 0


class _TimedReply:
    """A reply that counts the time spent receiving it."""

    def __init__(self, reply: Reply, timing: _TimedRequest) -> None:
        self._inner, self._timing = reply, timing
        self.start, self.end, self.sized = reply.start, reply.end, reply.sized

    def readinto(self, buffer: memoryview) -> int:
        began = time.perf_counter()
        try:
            count = self._inner.readinto(buffer)
        finally:
            self._timing.ended = time.perf_counter()
            self._timing.transfer += self._timing.ended - began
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
        try:
            rows = [_time(opened, layer, framework, timings, call, verify) for layer in layers]
            numbers = None if selection.is_all else tuple({layer.number for layer in layers})
            opened.used(Use(numbers, call.progress), ahead=True)
        finally:
            opened.settle(spans_by_key(wants_in(layers)))
        total = Timing(**{f: sum(getattr(r, f) for r in rows) for f in Timing.__struct_fields__})
        costs = {"opening": opening} | {phase: getattr(total, phase) for phase in PHASES}
        return Profile(str(opened.source), opening, rows, total, max(costs, key=costs.__getitem__))

    return core.run(source, call, run)


def _time(
    opened: OpenedModel,
    layer: Layer,
    framework: Framework,
    timings: list[_TimedRequest],
    call: CallContext,
    verify: bool,
) -> LayerTiming:
    timings.clear()
    began, mapping = time.perf_counter(), 0.0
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
    fetched = tiers["origin"] + tiers["server"]
    tiers["local" if opened.is_local else "cache"] += max(layer.size - tiers.total(), 0)
    waiting, transfer = _split(timings)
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
    return idle + scale * sum(c.waiting for c in timings), scale * sum(c.transfer for c in timings)
