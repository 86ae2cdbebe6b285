"""Checks the layers and stages that were asked for against those that a model has."""

from bisect import bisect_left

from preheat._errors import UsageError
from preheat._selection.selection import Span
from preheat._units import format_ranges


def check_world(world: int, layers: list[int]) -> None:
    if not layers:
        raise _no_layers()
    if not 1 <= world <= len(layers):
        raise UsageError(
            f"Cannot make {world} stages of the model's {len(layers)} layers "
            f"({_ranges(layers)}). Ask for 1 to {len(layers)} stages."
        )


def within(span: Span, layers: list[int], *, gaps: bool = False) -> list[int]:
    """The layers in `span`. One with both ends names each of its layers, unless `gaps`."""
    if not layers:
        raise _no_layers()
    start = layers[0] if span.start is None else span.start
    asked = range(start, layers[-1] + 1 if span.stop is None else span.stop, span.step)
    run = layers[bisect_left(layers, asked.start) : bisect_left(layers, asked.stop)]
    found = [number for number in run if number in asked]
    if not found or asked[0] < layers[0] or asked[-1] > layers[-1]:
        missing = asked[-1] if found and asked[0] >= layers[0] else start
        if span.start is None and span.stop is not None and not asked:
            missing = span.stop - 1
    elif len(found) < len(asked) and not gaps and None not in (span.start, span.stop):
        missing = min(set(asked).difference(found))
    else:
        return found
    raise UsageError(
        f"The model has no layer {missing}. Its {len(layers)} layers are {_ranges(layers)} "
        "(a range leaves out its end)."
    )


def _ranges(layers: list[int]) -> str:
    text = format_ranges(layers)
    return text if len(text) < 200 else text[:200].rpartition(",")[0] + ",..."


def _no_layers() -> UsageError:
    return UsageError(
        "The model has no numbered layers (names such as 'model.layers.0.mlp.weight'), "
        "so it has no layers or stages to select. Select by names, or take it whole."
    )
