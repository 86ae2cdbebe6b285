"""Carries out a plan: ranks its models, measures them, and fetches what gets room."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import msgspec

from preheat._cache import Cache, CacheCore, core_of, filling
from preheat._errors import Error, warn
from preheat._model import OUTSIDE, Use
from preheat._plans.layers import layers_of, touched, wants_in
from preheat._plans.plan import Plan
from preheat._plans.ranking import RankedModel, rank
from preheat._plans.sizing import (
    Portion,
    SizedModel,
    SpansByKey,
    allot,
    measure,
    size_of,
    total_of,
    union,
)
from preheat._spans import Spans
from preheat._system import machine
from preheat._system.threads import parallel
from preheat._transfer import CallContext, Priority, ProgressOption, Want, batches, new_call
from preheat._units import format_size

_MEASURED_AT_ONCE = 8  # each reads its headers on threads of its own
_RAM_PART = 0.8  # past this, a later model's pages would push out a likelier one's
_RAM_STEP = 64 << 20  # mapped at a time, so that this process stays small


class ModelOutcome(msgspec.Struct, frozen=True):
    """What became of one model or, in a dry run, what would."""

    source: str
    """Pinned, where it could be resolved."""
    status: Literal["ready", "partial", "skipped", "failed"]
    share: float
    size: int = 0
    """The bytes that it was given."""
    total: int = 0
    """The bytes that it asked for."""
    fetched: int = 0
    layers: list[int] = []
    path: str | None = None
    """Its folder, if it is `whole`."""
    error: str | None = None


class PlanReport(msgspec.Struct, frozen=True):
    """What one round of a plan did."""

    models: list[ModelOutcome]
    max_size: int | None
    size: int
    fetched: int
    dry_run: bool

    @property
    def failed(self) -> list[ModelOutcome]:
        return [outcome for outcome in self.models if outcome.status == "failed"]


def run_plan(
    cache: Cache,
    plan: Plan | str | os.PathLike[str],
    *,
    dry_run: bool = False,
    from_server: bool = False,
    ram: bool = False,
    progress: ProgressOption = False,
    call: CallContext | None = None,
    each: Callable[[ModelOutcome], object] = lambda outcome: None,
) -> PlanReport:
    """Fill the cache from a plan or a plan's path, giving way to loads. `call.cancel()` stops it.

    A plan that cannot be read raises. A model that fails is reported, and its room goes to others.
    """
    run = PlanRound(
        core_of(cache), call or CallContext(priority=Priority.BACKGROUND), dry_run, ram, progress
    )
    return run.carry_out(as_plan(plan), from_server, lambda outcome, _: each(outcome))


def as_plan(plan: Plan | str | os.PathLike[str]) -> Plan:
    from preheat._plans.planfile import read_plan

    return plan if isinstance(plan, Plan) else read_plan(plan)


@dataclass
class PlanRound:
    """One round of a plan."""

    core: CacheCore
    call: CallContext
    dry_run: bool = False
    ram: bool = False
    progress: ProgressOption = False

    def __post_init__(self) -> None:
        self.errors: list[Error] = []
        self._noted_at = time.time()
        self._ram_left = int(machine.memory() * _RAM_PART)

    def carry_out(
        self, plan: Plan, from_server: bool, each: Callable[[ModelOutcome, Portion | None], object]
    ) -> PlanReport:
        ranking = rank(self.core, plan, self.call, from_server=from_server)
        measured = parallel(self._measure, ranking, _MEASURED_AT_ONCE)
        models = [model for model in measured if isinstance(model, SizedModel)]
        budget = plan.budget(total_of(models))
        portions = {portion.model: portion for portion in allot(self.core, models, budget)}
        spare = union(portion.spans for portion in portions.values())
        self.call.expect(sum(size_of(portion.spans) for portion in portions.values()))
        outcomes = []
        for ranked, model in zip(ranking, measured, strict=True):
            self.call.check()
            result = self._take(portions[model], spare) if isinstance(model, SizedModel) else model
            portion = portions[model] if isinstance(model, SizedModel) else None
            if isinstance(result, Error):
                self.errors.append(result)
                result = ModelOutcome(ranked.name, "failed", ranked.share, error=str(result))
                if portion is not None:
                    models.remove(portion.model)
                    portions = {it.model: it for it in allot(self.core, models, budget)}
                    spare, portion = union(it.spans for it in portions.values()), None
            outcomes.append(result)
            each(result, portion)
        if {outcome.status for outcome in outcomes} == {"skipped"}:
            room = "the cache" if budget is None else f"max_size, {format_size(budget)}"
            warn(f"No model has room in {room}. Check the size and its unit, as in 80GB.")
        fetched = sum(outcome.fetched for outcome in outcomes)
        return PlanReport(outcomes, budget, size_of(spare), fetched, self.dry_run)

    def _measure(self, ranked: RankedModel) -> SizedModel | Error:
        if ranked.source is None:
            return ranked.error or Error()
        call = self.call.aside()
        try:
            return self.core.run(ranked.source, call, lambda it: measure(ranked, it, call))
        except Error as error:
            self.call.check()
            return error

    def _take(self, portion: Portion, spare: SpansByKey) -> ModelOutcome | Error:
        model, path = portion.model, None
        try:
            fetched = size_of(portion.spans, without=model.present())
            if portion.spans and not self.dry_run:
                fetched, path = self._fetch(portion, spare, is_new=fetched > 0)
        except Error as error:
            self.call.check()
            return error
        return ModelOutcome(
            str(model.opened.source),
            "ready" if portion.count is None else "partial" if portion.count else "skipped",
            model.ranked.share,
            size_of(portion.spans),
            size_of(model.everything),
            fetched,
            sorted({layer.number for layer in portion.layers} - {OUTSIDE}),
            path,
        )

    def _fetch(
        self, portion: Portion, spare: SpansByKey, *, is_new: bool
    ) -> tuple[int, str | None]:
        """Returns the bytes fetched, and the folder of a model that is wanted `whole`."""
        opened = portion.model.opened
        call = new_call(self.progress, portion.model.ranked.name, Priority.BACKGROUND)
        self.call.track(lambda: call.progress.done, 0)

        def attempt() -> list[Want]:
            wants = _wants(portion, call)
            opened.content.fill(wants, call, sparing=spare)
            return wants

        with contextlib.ExitStack() as stack:
            stack.enter_context(opened)
            stack.callback(opened.settle, spare)
            stack.callback(call.end)
            stack.callback(self.call.detach, call.cancel)
            self.call.attach(call.cancel)
            wants = opened.restarting(attempt)
            progress = call.progress
            self.call.count(progress.fetched)
            path = self._record(portion, call, is_new=is_new)
            if self.ram:
                self._bring_in(portion, wants)
        return progress.fetched, path

    def _bring_in(self, portion: Portion, wants: list[Want]) -> None:
        size = sum(want.spans.size for want in wants)
        if size > self._ram_left:
            name = portion.model.ranked.name
            return warn(f"{name} ({format_size(size)}) does not fit in RAM too. It stays on disk.")
        self._ram_left -= size
        for batch in batches(wants):
            with portion.model.opened.content.fetch(batch, self.call.aside()) as fetch:
                fetch.wait()
                for layout, spans, _ in batch:
                    for at in range(0, layout.file.size, _RAM_STEP):
                        self.call.check()
                        touched(fetch[layout], Spans(spans.within(at, at + _RAM_STEP)))

    def _record(self, portion: Portion, call: CallContext, *, is_new: bool) -> str | None:
        """Publish a `whole` model's folder. Only news is noted: a repeated plan is not demand."""
        opened, ranked, path = portion.model.opened, portion.model.ranked, None
        if ranked.whole:
            folder = opened.pulled_folder
            files = filling.whole_files(opened, call)  # the folder may have been pulled with fewer
            if is_new or folder is None or not all((folder / it.path).exists() for it in files):
                is_new, path = True, filling.pull(opened, call.aside(), ahead=True)
            else:
                path = folder / opened.choice.folder
        if is_new and not opened.is_local:
            layers = None if _is_all(portion) else tuple({it.number for it in portion.layers})
            # The clock runs backwards, so that LRU too evicts the least likely model first.
            self._noted_at -= 0.01
            ago = time.time() - self._noted_at
            opened.used(Use(layers, call.progress), ahead=True, weight=ranked.weight, ago=ago)
            opened.core.catalog.sync(opened.record, opened.asked)
        return None if path is None else str(path)


def _is_all(portion: Portion) -> bool:
    return portion.count is None and portion.model.ranked.selection.is_all


def _wants(portion: Portion, call: CallContext) -> list[Want]:
    """From headers as they are now: a file that fails its hash takes its header with it."""
    opened, selection = portion.model.opened, portion.model.ranked.selection
    if not _is_all(portion):
        return wants_in(layers_of(opened.checkpoint(call), selection, call)[: portion.count])
    layouts = filling.layouts_of(opened, filling.whole_files(opened, call), call).values()
    return list({it.file.key: Want.whole(it) for it in layouts}.values())
