"""`preheat inspect`."""

import itertools
from typing import Annotated

import typer

from preheat._cache import core_of
from preheat._cache.survey import Share, Survey, survey
from preheat._cli import options
from preheat._cli.output import counted, say, say_json, say_table, say_wrapped
from preheat._origins import parse_source
from preheat._transfer import watched
from preheat._units import format_ranges, format_size


def inspect(
    source: options.Source,
    stages: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Show how N stages would fall (default: 2 and 4)."),
    ] = None,
    layers: options.Layers = None,
    stage: options.Stage = None,
    names: options.Names = None,
    stack: options.Stack = None,
    json: options.Json = False,
) -> None:
    """Show a model's layers, dtypes and stages, and what is cached, from its headers alone."""
    selection = options.selection(layers, stage, names, stack, by_layer=True)
    parsed = parse_source(source)
    with watched(False, "") as call:
        found = core_of().run(parsed, call, lambda it: survey(it, selection, stages or (), call))
    if json:
        return say_json(found)
    say(found.source)
    if found.note:
        rows = [(f.path, format_size(f.size), _percent(f.cached, f.size)) for f in found.files]
        say_wrapped(found.note)
        say()
        say_table(("FILE", "SIZE", "CACHED"), rows, right="SIZE CACHED")
    else:
        _say_tensors(found)


def _percent(part: int, whole: int) -> str:
    """100% only if it is all, and 0% only if it is none."""
    return f"{100 if part >= whole else max(100 * part // whole, part > 0)}%"


def _cells(share: Share) -> tuple[str, str, str]:
    return f"{share.tensors:,}", format_size(share.size), _percent(share.cached, share.size)


def _say_tensors(found: Survey) -> None:
    dtypes = ", ".join(f"{dtype} {format_size(size)}" for dtype, size in found.dtypes.items())
    dtypes = f" ({dtypes})" if dtypes else ""
    folder = f"{counted(len(found.files), 'file')}, {format_size(sum(f.size for f in found.files))}"
    level = f", verified: {found.level}" if found.level else ""
    say(f"Weights:  {counted(found.tensors, 'tensor')}, {format_size(found.size)}{dtypes}")
    say(f"Folder:   {folder}")
    say(f"Cached:   {format_size(found.cached)} ({_percent(found.cached, found.size)}){level}")
    if found.stack is not None:
        others = ", ".join(stack for stack in found.stacks[:8] if stack != found.stack)
        count = sum(share.layer is not None for share in found.layers)
        say(
            f"Layers:   {count} in {found.stack}" + (f" (other stacks: {others})" if others else "")
        )
    if found.selection is not None:
        tensors, size, cached = _cells(found.selection)
        say(f"Selected: {tensors} tensors, {size}, {cached} cached")
    if found.stack is not None:
        rows = []
        for (is_outside, cells), alike in itertools.groupby(
            found.layers, lambda share: (share.layer is None, _cells(share))
        ):
            numbers = [share.layer for share in alike if share.layer is not None]
            rows.append(("outside" if is_outside else format_ranges(numbers), *cells))
        say()
        say_table(("LAYERS", "TENSORS", "EACH", "CACHED"), rows, right="TENSORS EACH CACHED")
    if found.stages:
        say()
        say_table(
            ("STAGE", "LAYERS", "TENSORS", "SIZE", "CACHED"),
            [(share.stage, format_ranges(share.layers), *_cells(share)) for share in found.stages],
            right="TENSORS SIZE CACHED",
        )
