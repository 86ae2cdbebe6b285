"""`preheat preload`."""

import re
import sys
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from preheat._cache import Cache, core_of
from preheat._cli import options
from preheat._cli.output import counted, exit_0_on_sigterm, say, say_json, say_table, tell
from preheat._errors import Error, PreheatWarning, UsageError
from preheat._selection import Selection
from preheat._units import format_ranges, format_size

if TYPE_CHECKING:
    from preheat._plans import PlanReport
    from preheat._plans.plan import Plan

_SERVER = re.compile(r"https?://[^/]+/?")
_COUNTS = re.compile(r"[\d.,]+ (?:s|attempts|[kMGT]?B)\b")  # they vary while the trouble stays
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.1, 1e9  # `sleep` overflows not far past the latter


def preload(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PLAN.yaml | SOURCE...", help="One plan, or sources, which may end in *."
        ),
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="In place of the plan's: 80GB, or 20% of the total."),
    ] = None,
    layers: options.Layers = None,
    stage: options.Stage = None,
    names: options.Names = None,
    stack: options.Stack = None,
    from_server: Annotated[
        bool,
        typer.Option(
            "--from-server",
            help="Rank by the demand at PREHEAT_SERVERS. With no plan, take the server's models.",
        ),
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Go on, following the plan and the server's demand.")
    ] = False,
    interval: Annotated[
        str, typer.Option(metavar="TIME", help="Between the rounds of --watch.")
    ] = "30s",
    ram: Annotated[
        bool, typer.Option("--ram", help="Also bring the weights into the page cache.")
    ] = False,
    dry_run: options.DryRun = False,
    quiet: options.Quiet = False,
    json: options.Json = False,
) -> None:
    """Fetch the likeliest models before they are asked for."""
    from preheat._plans import run_plan

    selection, typed = options.selection(layers, stage, names, stack, by_layer=True), sources or []
    servers = [text for text in typed if from_server and _SERVER.fullmatch(text)]
    typed, cache = [text for text in typed if text not in servers], Cache(servers=servers or None)
    seconds = options.seconds(interval)
    if from_server and not core_of(cache).settings.servers:
        raise UsageError("--from-server needs a server. Set PREHEAT_SERVERS=http://host:port.")
    if not typed and not from_server:
        raise UsageError("Give a plan (PLAN.yaml), some sources, or --from-server.")

    def run(complain: Callable[[str], object]) -> "PlanReport":
        plan = _plan(typed, selection)
        return run_plan(
            cache,
            plan if max_size is None else plan.sized(max_size),
            dry_run=dry_run,
            from_server=from_server,
            ram=ram,
            progress=not quiet,
            each=lambda it: it.error is None or complain(f"error: {it.source}: {it.error}"),
        )

    if not watch:
        report = run(tell)
        (say_json if json else _say)(report)
        raise typer.Exit(1 if report.failed else 0)
    _plan(typed, selection).sized(max_size or 0)  # a mistake at the start is worth stopping for
    _watch(run, seconds, json=json)


class _Complaints:
    """Tells of each trouble once, and again only if a round has gone by without it."""

    def __init__(self) -> None:
        self._last, self._now = set[str](), set[str]()

    def tell(self, text: str) -> None:
        trouble = _COUNTS.sub("", text)
        if trouble not in self._last and trouble not in self._now:
            tell(text)
        self._now.add(trouble)

    def end_round(self) -> None:
        self._last, self._now = self._now, set()


def _watch(
    run: Callable[[Callable[[str], object]], "PlanReport"], seconds: float, *, json: bool
) -> None:
    """Round after round, reporting only what changes."""
    exit_0_on_sigterm()
    complaints, last = _Complaints(), None
    warnings.simplefilter("always", PreheatWarning)
    warnings.showwarning = lambda message, *_, **__: complaints.tell(f"warning: {message}")
    while True:
        try:
            report = run(complaints.tell)
        except Error as error:
            complaints.tell(f"warning: {error}")
        else:
            state = {(it.source, it.status, it.size) for it in report.models}
            if state != last or (report.fetched and not report.dry_run):
                say_json(report, one_line=True) if json else _say(report)
                sys.stdout.flush()
            last = state
        complaints.end_round()
        time.sleep(min(max(seconds, _SHORTEST_INTERVAL), _LONGEST_INTERVAL))


def _plan(typed: list[str], selection: Selection) -> "Plan":
    from preheat._plans.plan import Plan, is_plan
    from preheat._plans.runner import as_plan

    if not any(map(is_plan, typed)):
        return Plan.of(typed, selection)
    if len(typed) > 1:
        raise UsageError("Give one plan, or sources, not both. A plan can list any number.")
    if selection != Selection():
        raise UsageError("A plan selects for itself. Give its models their own `layers`.")
    return as_plan(typed[0])


def _say(report: "PlanReport") -> None:
    rows = [
        (
            re.sub(r"@([0-9a-f]{8})[0-9a-f]{24,32}", r"@\1", it.source),
            f"{it.share:.1%}",
            it.status if not report.dry_run or it.status != "ready" else "fits",
            format_ranges(it.layers) or "-",
            format_size(it.size),
            format_size(it.fetched),
        )
        for it in report.models
    ]
    last = "MISSING" if report.dry_run else "FETCHED"
    if rows:
        say_table(
            ("SOURCE", "SHARE", "STATUS", "LAYERS", "SIZE", last), rows, right=f"SHARE SIZE {last}"
        )
    room = "" if report.max_size is None else f" of {format_size(report.max_size)}"
    taken = counted(sum(it.status in ("ready", "partial") for it in report.models), "model")
    fetched = f"{'would fetch' if report.dry_run else 'fetched'} {format_size(report.fetched)}"
    say(f"{taken}, {format_size(report.size)}{room}; {fetched}.")
    for outcome in report.models:
        if outcome.path is not None:
            say(f"{outcome.source} is in {outcome.path}")
