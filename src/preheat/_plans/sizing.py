"""How large each model of a plan is, from headers alone, and how much of it gets room."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from preheat._cache import CacheCore, OpenedModel, filling
from preheat._errors import UsageError
from preheat._model import OUTSIDE
from preheat._origins.source import BINARY_SUFFIXES
from preheat._plans.layers import Layer, layers_of, wants_in
from preheat._plans.ranking import RankedModel
from preheat._spans import Spans
from preheat._transfer import CallContext, spans_by_key, spans_of

SpansByKey = Mapping[str, Spans]

# A file's ledger, its records and the rounding to whole pages, which a cache's budget counts too.
_FILE_OVERHEAD, _LAYER_OVERHEAD = 16 << 10, 8 << 10


def union(parts: Iterable[SpansByKey]) -> dict[str, Spans]:
    spans: dict[str, list[tuple[int, int]]] = {}
    for part in parts:
        for key, more in part.items():
            spans.setdefault(key, []).extend(more)
    return {key: Spans(found) for key, found in spans.items()}


def size_of(wanted: SpansByKey, *, without: SpansByKey | None = None) -> int:
    return sum((spans - (without or {}).get(key, Spans())).size for key, spans in wanted.items())


class _OpenedToMeasure(OpenedModel):
    """Measuring a model does not put it in the cache's list."""

    def register(self) -> None:
        pass


@dataclass(eq=False)
class SizedModel:
    """A ranked model, with the bytes that it asks for."""

    ranked: RankedModel
    opened: OpenedModel
    """Pinned."""
    everything: SpansByKey
    layers: list[Layer] = field(default_factory=list)
    """Empty where it cannot be taken in part."""
    heads: SpansByKey = field(default_factory=dict)
    """What any of its layers needs: headers, the index and the config."""

    def first(self, count: int) -> SpansByKey:
        return union([self.heads, spans_by_key(wants_in(self.layers[:count]))])

    def present(self) -> SpansByKey:
        if self.opened.is_local:
            return self.everything
        files = (file for file in self.opened.snapshot.files if file.key in self.everything)
        return {it.key: self.opened.content.state(it, checked=False).present for it in files}


def measure(ranked: RankedModel, opened: OpenedModel, call: CallContext) -> SizedModel:
    model, selection = _OpenedToMeasure(opened.core, opened.asked, opened.content), ranked.selection
    model.identify(call, fetch=opened.is_local)
    path = opened.source.path.lower()
    if opened.is_local and path and model.choice.why_not and not path.endswith(BINARY_SUFFIXES):
        raise UsageError("This file is not weights. If it is a plan, end its name in .yaml.")
    files = filling.whole_files(model, call)
    sized = SizedModel(ranked, opened, spans_of(files))
    if selection.is_all and (model.choice.why_not or model.choice.parts):
        return sized
    sized.layers = layers_of(model.checkpoint(call), selection, call)
    layouts = {want.layout for want in wants_in(sized.layers)}
    sized.heads = {layout.file.key: Spans.first(len(layout.head)) for layout in layouts}
    sized.heads |= spans_of(model.small_files)
    if not selection.is_all:
        sized.everything = sized.first(len(sized.layers))
    return sized


def total_of(models: Iterable[SizedModel]) -> int:
    """A model that is listed twice counts once. Different models count in full."""
    by_id: dict[str, list[SpansByKey]] = {}
    for model in models:
        by_id.setdefault(model.opened.id, []).append(model.everything)
    return sum(size_of(union(parts)) for parts in by_id.values())


@dataclass(frozen=True)
class Portion:
    """The part of a model that gets room."""

    model: SizedModel
    spans: SpansByKey
    """Empty where there is no room for it."""
    count: int | None = None
    """How many of its `layers`, from the first. None for everything."""

    @property
    def layers(self) -> list[Layer]:
        return self.model.layers[: self.count]


def allot(core: CacheCore, models: Sequence[SizedModel], budget: int | None) -> list[Portion]:
    """Give each model in turn all that it asks for, or else as many layers as fit."""
    room = None
    if core.budget is not None:
        wanted = union(model.everything for model in models)
        room = core.budget.available(wanted) - core.history.most
    taken: dict[str, Spans] = {}
    portions = []
    for model in models:
        limits = [] if budget is None else [budget]
        is_stored = room is not None and not model.opened.is_local
        files, layers = len(model.everything) + 1, len(model.layers)
        overhead = _FILE_OVERHEAD * files + _LAYER_OVERHEAD * layers
        if room is not None and is_stored:
            limits.append(room - overhead)
        portion = _portion(model, taken, min(limits, default=None))
        size = size_of(portion.spans, without=taken)
        if budget is not None:
            budget -= size
        if room is not None and is_stored and size:
            room -= size + overhead
        taken |= union([portion.spans, {key: taken[key] for key in portion.spans if key in taken}])
        portions.append(portion)
    return portions


def _portion(model: SizedModel, taken: SpansByKey, most: int | None) -> Portion:
    if most is None or size_of(model.everything, without=taken) <= max(most, 0):
        return Portion(model, model.everything)
    counts = range(1, len(model.layers) + 1)
    count = bisect_right(counts, most, key=lambda n: size_of(model.first(n), without=taken))
    # An embedding alone is of no use to anyone.
    if model.ranked.whole or all(layer.number == OUTSIDE for layer in model.layers[:count]):
        return Portion(model, {}, 0)
    return Portion(model, model.first(count), count)
