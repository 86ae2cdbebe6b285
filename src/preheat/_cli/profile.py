"""`preheat profile`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from preheat._cache import Cache, core_of
from preheat._cli import options
from preheat._cli.doctor import say_verdict
from preheat._cli.output import say, say_json, say_table
from preheat._frameworks import Target
from preheat._origins import parse_source
from preheat._transfer import watched
from preheat._units import format_size

if TYPE_CHECKING:
    from preheat._diagnosis.profile import Profile, Timing

_BAR = 16
_MARKS = {"waiting": ".", "transfer": "#", "checking": "+", "mapping": "="}


def profile(
    source: options.Source,
    layers: options.Layers = None,
    stage: options.Stage = None,
    names: options.Names = None,
    stack: options.Stack = None,
    cold: Annotated[
        bool, typer.Option("--cold", help="Use an empty cache, which is removed afterwards.")
    ] = False,
    verify: options.Verify = False,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="Also time the copy to this torch device.")
    ] = "cpu",
    json: options.Json = False,
) -> None:
    """Time each layer's load, and name the bottleneck."""
    from preheat._diagnosis.profile import profile as measure

    selection = options.selection(layers, stage, names, stack, by_layer=True)
    parsed = parse_source(source)
    target, cache = Target("numpy" if device == "cpu" else "torch", device), Cache()
    with (
        _empty(cache) if cold else contextlib.nullcontext(cache) as used,
        watched(None, str(parsed)) as call,
    ):
        result = measure(core_of(used), parsed, selection, target, call, verify=verify)
    (say_json if json else _say)(result)


@contextlib.contextmanager
def _empty(cache: Cache) -> Iterator[Cache]:
    """On the cache's own disk where that is allowed, and with no copy from the hub's cache."""
    nearest = next(it for it in (cache.path, *cache.path.parents) if os.path.isdir(it))
    inside = nearest if os.access(nearest, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="preheat-profile-", dir=inside) as folder:
        os.environ["HF_HUB_CACHE"] = os.path.join(folder, "hub")
        yield Cache(folder)


def _say(result: "Profile") -> None:
    longest = max((row.seconds for row in result.layers), default=0) or 1

    def cells(row: "Timing") -> list[str]:
        times = (getattr(row, phase) for phase in _MARKS)
        return [format_size(row.size), *(_milliseconds(seconds) for seconds in times)]

    def bar(row: "Timing") -> str:
        text, seconds = "", 0.0
        for phase, mark in _MARKS.items():
            seconds += getattr(row, phase)
            text = text.ljust(round(_BAR * seconds / longest), mark)
        return text

    rows = [
        ("other" if row.layer is None else row.layer, row.tier, *cells(row), bar(row))
        for row in result.layers
    ]
    numbers = ("SIZE", *map(str.upper, _MARKS))
    say(f"{result.source}\nOpened in {1000 * result.opening:,.1f} ms. Times are in ms.\n")
    say_table(
        ("LAYER", "TIER", *numbers, ""),
        [*rows, ("all", "", *cells(result.total), "")],
        right=" ".join(numbers),
    )
    worst = result.bottleneck
    seconds = result.opening if worst == "opening" else getattr(result.total, worst)
    say("\n" + "   ".join(f"{mark} {phase}" for phase, mark in _MARKS.items()))
    part = seconds / (result.opening + result.total.seconds)
    say(f"Most time goes to {worst}: {part:.0%} of {seconds / part:,.2f} s.\n")
    say_verdict(result.cause, result.advice, result.problems)


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{1 if seconds < 10 else 0}f}"
