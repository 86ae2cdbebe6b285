"""`preheat simulate`."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from preheat._cache import core_of
from preheat._cli import options
from preheat._cli.output import counted, say, say_json, say_table, say_wrapped
from preheat._errors import UsageError, warn
from preheat._units import format_size, parse_part, shown

if TYPE_CHECKING:
    from preheat._simulate.replay import Replay, ReplayResult

_BAR = 30


def simulate(
    trace: Annotated[
        str | None,
        typer.Argument(
            metavar="[TRACE.csv]", help="Rows of time,model[,size]. Default: this cache's history."
        ),
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="80GB, 20% of all, or a number of models where there are no sizes."
        ),
    ] = None,
    target: Annotated[
        str, typer.Option(metavar="RATE", help="Without --max-size: the hit rate to size for.")
    ] = "85%",
    json: options.Json = False,
) -> None:
    """Replay requests through each eviction policy, beside the optimum."""
    from preheat._simulate.csvfile import read_trace
    from preheat._simulate.replay import Replay
    from preheat._simulate.trace import trace_of

    hit_rate = parse_part(target, what="--target")
    replay = Replay(trace_of(core_of().history.read()) if trace is None else read_trace(trace))
    report: dict[str, Any] = {
        "requests": len(replay.trace.requests),
        "total_size": replay.total,
        "unit": "bytes" if replay.trace.sized else "models",
        "optimal_is_exact": replay.is_exact,
    }
    if max_size is None:
        report |= _curve(replay, hit_rate)
    else:
        size = _size(replay, max_size)
        report |= _point(replay, size)
        if workers := replay.new_workers(size):
            report["new_worker"] = {"empty": _row(workers[0]), "preloaded": _row(workers[1])}
    if json:
        return say_json(report)
    amount = format_size if replay.trace.sized else lambda n: counted(int(n), "model")
    say(f"{counted(report['requests'], 'request')} for {amount(replay.total)} in all.")
    (_say_curve if max_size is None else _say_point)(report, amount)
    if not replay.is_exact:
        say("With unequal sizes, optimal is the best schedule found, not a proven least.")


def _size(replay: "Replay", text: str) -> int:
    from preheat._plans.plan import Plan

    if not replay.trace.sized and not re.fullmatch(r"\s*(\d+|.*%)\s*", text):
        raise UsageError(
            f"The trace has no sizes, so --max-size counts models, and {shown(text)} is not a "
            "whole number. Give one such as 8, or add a size column."
        )
    size = Plan().sized(text).budget(replay.total) or 0
    if replay.trace.sized and size < min(replay.trace.sizes.values()):
        warn(f"The trace has sizes, and nothing fits in {format_size(size)}. Is a unit missing?")
    return size


def _row(result: "ReplayResult") -> dict[str, float]:
    return {
        "miss_rate": result.miss_rate,
        "hit_rate": result.hit_rate,
        "misses": result.misses,
        "bytes_fetched": result.fetched,
    }


def _point(replay: "Replay", size: int) -> dict[str, Any]:
    from preheat._simulate.replay import POLICY_NAMES

    return {
        "max_size": size,
        "policies": {name: _row(replay.run(name, size)) for name in POLICY_NAMES},
    }


def _curve(replay: "Replay", hit_rate: float) -> dict[str, Any]:
    from preheat._simulate.replay import POLICY_NAMES

    sizes = {name: replay.size_for(name, hit_rate) for name in POLICY_NAMES}
    reached = {
        name: None if size is None else {"max_size": size} | _row(replay.run(name, size))
        for name, size in sizes.items()
    }
    return {
        "curve": [_point(replay, size) for size in replay.sizes()],
        "target": {"hit_rate": hit_rate, "policies": reached},
    }


def _say_point(report: dict[str, Any], amount: Callable[[float], str]) -> None:
    from preheat._simulate.replay import FIRST_REQUESTS

    say(f"With room for {amount(report['max_size'])}:\n")
    rows = [
        (name, f"{r['hit_rate']:.2%}", f"{r['miss_rate']:.2%}", amount(r["bytes_fetched"]))
        for name, r in report["policies"].items()
    ]
    say_table(("POLICY", "HITS", "MISSES", "FETCHED"), rows, right="HITS MISSES FETCHED")
    say()
    if workers := report.get("new_worker"):
        say_wrapped(
            f"A new worker misses {workers['empty']['miss_rate']:.1%} of its first "
            f"{FIRST_REQUESTS} requests if it starts empty, and "
            f"{workers['preloaded']['miss_rate']:.1%} if preloaded by demand."
        )


def _say_curve(report: dict[str, Any], amount: Callable[[float], str]) -> None:
    names = [name.upper() for name in report["target"]["policies"]]
    rates, fetched = [], []
    for point in report["curve"]:
        size, policies = amount(point["max_size"]), point["policies"]
        bar = "#" * round(_BAR * policies["demand"]["hit_rate"])
        rates.append((size, *(f"{row['hit_rate']:.1%}" for row in policies.values()), bar))
        fetched.append((size, *(amount(row["bytes_fetched"]) for row in policies.values())))
    numbers = " ".join(["SIZE", *names])
    say("Hit rate by size. The bar is demand's.\n")
    say_table(("SIZE", *names, ""), rates, right=numbers)
    say("\nWhat is fetched.\n")
    say_table(("SIZE", *names), fetched, right=numbers)
    target, reached = f"{100 * report['target']['hit_rate']:g}%", report["target"]["policies"]
    say()
    if reached["demand"] is None:
        most = report["curve"][-1]["policies"]["demand"]["hit_rate"]
        say_wrapped(
            f"No size reaches {target}: first requests always miss, so {most:.1%} is the most."
        )
    else:
        sizes = {name: amount(row["max_size"]) for name, row in reached.items()}
        size, others = sizes.pop("demand"), ", ".join(f"{n} {size}" for n, size in sizes.items())
        say_wrapped(f"With demand, room for {size} reaches {target} ({others}).")
