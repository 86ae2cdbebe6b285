"""A plan's models, one by one and likeliest first."""

import contextlib
import re
import time
from dataclasses import dataclass, field, replace

from preheat._cache import CacheCore
from preheat._demand import Demand
from preheat._errors import CancelledError, Error, warn
from preheat._model import OUTSIDE
from preheat._origins import Source, parse_source
from preheat._origins.source import REMOTE
from preheat._plans import wildcards
from preheat._plans.plan import Plan, PlannedModel
from preheat._selection import LayerRange, Selection
from preheat._transfer import CallContext

_LEAST_WEIGHT = 1e-4  # a model with no share still outranks what no one ever asked for


@dataclass(frozen=True)
class RankedModel:
    """One model of a plan, with its wildcard expanded and its share settled."""

    name: str
    """Safe to show."""
    source: Source | None
    """None where the plan's text could not be understood or listed."""
    share: float = 0.0
    selection: Selection = field(default_factory=Selection)
    whole: bool = False
    error: Error | None = None

    @property
    def weight(self) -> float:
        """What its preload counts as for eviction. A whole plan is about one request."""
        return max(self.share, _LEAST_WEIGHT)


def rank(core: CacheCore, plan: Plan, call: CallContext, *, from_server: bool) -> list[RankedModel]:
    """By the server's shares if asked; then by written shares, this cache's demand, and order."""
    if from_server and not plan.models:
        return _from_server(core, call)
    listed = [(planned, _expanded(core, planned, call)) for planned in plan.models]
    # A wildcard's share is split among its matches, and what is not written among all the rest.
    unwritten = sum(len(matches) for planned, matches in listed if planned.share is None)
    rest = max(1 - sum(planned.share or 0 for planned in plan.models), 0) / max(unwritten, 1)
    models = [
        replace(
            model, share=round(rest if planned.share is None else planned.share / len(matches), 9)
        )
        for planned, matches in listed
        for model in matches
    ]
    own = _own_demand(core)
    models.sort(key=lambda model: (-model.share, -own.share([_key(model.source)], time.time())))
    if from_server:
        shares = _server_shares(core, call)
        if shares:
            models = [replace(model, share=shares.get(_key(model.source), 0.0)) for model in models]
            models.sort(key=lambda model: -model.share)
    return models


def _expanded(core: CacheCore, planned: PlannedModel, call: CallContext) -> list[RankedModel]:
    try:
        sources = wildcards.expand(core, planned.source, call)
    except CancelledError:
        raise
    except Error as error:
        return [RankedModel(_without_secrets(planned.source)[:200], None, error=error)]
    return [
        RankedModel(str(source), source, 0.0, planned.selection, planned.whole)
        for source in sources
    ]


def _without_secrets(text: str) -> str:
    """For text that is no source. Its password may hold any character, such as `/` or `?`."""
    scheme, mark, rest = text.partition("://") if "://" in text else ("", "", text)
    place, *query = re.split("[?#]", rest, maxsplit=1)
    if "@" in rest and re.match("[^/]*[:@]", rest):
        place = "..." if "@" in "".join(query) else place.rpartition("@")[2]
    return scheme + mark + place if re.fullmatch(r"[\w+.-]*", scheme) else "..."


def _key(source: Source | None) -> str:
    """The same for a branch and for whichever commit it was at."""
    if source is None:
        return ""
    return str(source.at("") if source.is_pinned or source.revision == "main" else source)


def _own_demand(core: CacheCore) -> Demand:
    demand, keys = Demand(), dict[str, str]()
    for request in core.history.read():
        if not request.ahead:
            with contextlib.suppress(Error):
                if request.source not in keys:
                    keys[request.source] = _key(parse_source(request.source))
                demand.record(keys[request.source], request.time, request.weight)
    return demand


def _server_shares(core: CacheCore, call: CallContext) -> dict[str, float]:
    shares: dict[str, float] = {}
    try:
        for model in _from_server(core, call):
            shares[_key(model.source)] = shares.get(_key(model.source), 0) + model.share
    except CancelledError:
        raise
    except Error as error:
        warn(f"Going by the plan's own shares. {error}")
    return shares


def _from_server(core: CacheCore, call: CallContext) -> list[RankedModel]:
    models = []
    for wanted in core.servers.demand(call):
        # Another machine's word must not make this one read its own files.
        if REMOTE.match(wanted.source):
            try:
                source, selection = parse_source(wanted.source), _selection(wanted.layers)
            except Error as error:
                warn(f"Passing over a model that the server names. {error}")
            else:
                models.append(RankedModel(str(source), source, wanted.share, selection))
    return models


def _selection(runs: tuple[tuple[int, int], ...] | None) -> Selection:
    """What covers a request for these runs of layers. With more than layers, it was a stage's."""
    spans = [LayerRange(max(start, 0), stop) for start, stop in runs or () if stop > 0]
    if not runs or not spans:
        return Selection()
    if runs[0][0] == OUTSIDE:
        return Selection.of(stage=LayerRange(spans[0].start, spans[-1].stop))
    return Selection.of(layers=spans)
