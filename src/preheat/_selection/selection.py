"""What the user asked for, checked before anything is known of the model."""

import itertools
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from preheat._errors import UsageError
from preheat._manifest import MAX_TENSORS
from preheat._units import shown

# A layer has a tensor at least, so no model has more.
MAX_LAYERS = MAX_TENSORS
OUTSIDE = -1
"""Stands, among layer numbers, for the tensors that are in no layer."""

Layers = int | str | slice | Iterable[int | str] | None
Stage = tuple[int, int] | range | str | None
Names = str | Iterable[str] | None

_FORMS = {
    "layers": "Give a layer (8), a range that leaves out its end (8:12, 8:, :4, range(8, 12)) "
    "or a list (1,3,8:12), in which `outside` is every tensor that is in no layer.",
    "stage": "Give a rank, counted from zero, and the number of stages (0/4, or (0, 4) in Python), "
    "or a range of layers (0:10, range(0, 10)).",
    "names": "Give a tensor's name, a glob such as '*.mlp.*', or a list of them.",
    "stack": "Give the part of the names before the layer's number, such as 'model.layers'.",
}
_NUMBER = r"\s*(-?[0-9]{1,30})\s*"
_ONE = re.compile(_NUMBER)
_RANGE = re.compile(rf"(?:{_NUMBER})?:(?:{_NUMBER})?")
_RANK = re.compile(rf"{_NUMBER}/{_NUMBER}")
_DASHED = re.compile(r"([0-9]{1,9})\s*(?:-|\u2013|\.\.|to)\s*([0-9]{1,9})")


@dataclass(frozen=True)
class LayerRange:
    """A half-open run of layers. An end that is None is the model's own."""

    start: int | None
    stop: int | None
    step: int = 1

    def __str__(self) -> str:
        if self.start == OUTSIDE:
            return "outside"
        if self.start is not None and self.stop == self.start + 1:
            return str(self.start)
        ends = ":".join("" if end is None else str(end) for end in (self.start, self.stop))
        return ends if self.step == 1 else f"{ends}:{self.step}"


OUTSIDE_SPAN = LayerRange(OUTSIDE, OUTSIDE + 1)


@dataclass(frozen=True)
class Rank:
    """One of `world` stages, counted from zero."""

    rank: int
    world: int

    def __str__(self) -> str:
        return f"{self.rank}/{self.world}"


@dataclass(frozen=True)
class Selection:
    """Which tensors are wanted. What was not given is None."""

    layers: tuple[LayerRange, ...] | None = None
    stage: Rank | LayerRange | None = None
    names: tuple[str, ...] | None = None
    stack: str | None = None

    @classmethod
    def of(
        cls,
        *,
        layers: object = None,
        stage: object = None,
        names: object = None,
        stack: object = None,
        by_layer: bool = False,
    ) -> Self:
        """Takes Python's forms, typed forms, and the attributes of another selection.

        Only a call that lists or orders a whole model `by_layer` has a use for a stack alone.
        """
        if layers is not None and stage is not None:
            raise UsageError(
                "Give layers or a stage, not both. Layers 8:12 gives those layers alone; "
                "stage 8:12 adds what a pipeline's stage needs to run them."
            )
        read: dict[str, Any] = {}
        for option, value, reader in (
            ("layers", layers, _layers),
            ("stage", stage, _stage),
            ("names", names, _names),
            ("stack", stack, _stack),
        ):
            try:
                read[option] = None if value is None else reader(value)
            except _Unreadable as reason:
                why = f": {reason}" if reason.args else ""
                raise UsageError(
                    f"Cannot use {option} {shown(value)}{why}. {_FORMS[option]}"
                ) from None
        selection = cls(**read)
        if selection.is_all and selection.stack is not None and not by_layer:
            raise UsageError(
                "A stack alone selects nothing: it only says where layers are counted. Give layers "
                "or a stage too (0: is all of its layers), or leave it out for the whole model."
            )
        return selection

    @property
    def is_all(self) -> bool:
        """Whether every tensor is wanted. A stack alone narrows nothing."""
        return self.layers is None and self.stage is None and self.names is None


class _Unreadable(Exception):
    """Holds the reason, where there is more to say than the right form."""


def _layers(value: object) -> tuple[LayerRange, ...]:
    spans: dict[LayerRange, None] = {}
    for item in [value] if isinstance(value, range) else _items(value):
        parts = item.strip().rstrip(",").split(",") if isinstance(item, str) else [item]
        spans.update(dict.fromkeys(OUTSIDE_SPAN if _is_outside(p) else _span(p) for p in parts))
    return tuple(spans)


def _is_outside(value: object) -> bool:
    return isinstance(value, str | LayerRange) and str(value).strip().lower() == str(OUTSIDE_SPAN)


def _stage(value: object) -> Rank | LayerRange:
    if isinstance(value, Rank):
        return value
    if isinstance(value, str) and (match := _RANK.fullmatch(value)):
        return _rank(int(match[1]), int(match[2]))
    if isinstance(value, tuple | list) and len(value) == 2:
        return _rank(*value)
    if isinstance(value, range | slice | LayerRange) or (
        isinstance(value, str) and (":" in value or _DASHED.fullmatch(value.strip()))
    ):
        span = _span(value)
        if span.step != 1:
            raise _Unreadable("a stage's layers must follow one another")
        return span
    raise _Unreadable


def _names(value: object) -> tuple[str, ...]:
    items = _items(value)
    if not all(isinstance(item, str) for item in items):
        raise _Unreadable
    return tuple(dict.fromkeys(items))


def _stack(value: object) -> str:
    if not isinstance(value, str):
        raise _Unreadable
    return value.strip().rstrip("./")


def _items(value: object) -> list[Any]:
    """The members of a collection, or the one value that is none."""
    if isinstance(value, str | bytes | bytearray) or not isinstance(value, Iterable):
        return [value]
    if getattr(value, "ndim", None) == 0:  # An array of no axes claims to be iterable.
        return [value]
    items = list(itertools.islice(value, MAX_TENSORS + 1))
    if not items:
        raise _Unreadable("it is empty")
    if len(items) > MAX_TENSORS:
        raise _Unreadable("no model has that many")
    return items


def _span(value: object) -> LayerRange:
    if isinstance(value, str):
        value = _typed(value.strip())
    if isinstance(value, range) and value and value.step < 0:
        value = range(value[-1], value[0] + 1, -value.step)
    if not isinstance(value, range | slice | LayerRange):
        number = _number(value)
        return LayerRange(number, number + 1)
    start, stop = (None if end is None else _number(end) for end in (value.start, value.stop))
    step = 1 if value.step is None else _number(value.step)
    if step == 0 or (stop is not None and stop <= (start or 0)):
        raise _Unreadable("the range is empty")
    return LayerRange(start, stop, step)


def _typed(text: str) -> int | slice:
    if _ONE.fullmatch(text):
        return int(text)
    if match := _RANGE.fullmatch(text):
        return slice(*(None if end is None else int(end) for end in match.groups()))
    if (match := _DASHED.fullmatch(text)) and int(match[1]) <= int(match[2]):
        first, last = int(match[1]), int(match[2])
        raise _Unreadable(f"write {first}:{last + 1} for layers {first} to {last}, both included")
    raise _Unreadable


def _rank(rank: object, world: object) -> Rank:
    found = Rank(_number(rank), _number(world))
    if found.world == 0:
        raise _Unreadable("there must be one stage or more")
    if found.rank >= found.world:
        last = Rank(found.world - 1, found.world)
        raise _Unreadable(f"ranks count from zero, so the last is {last}")
    return found


def _number(value: Any) -> int:
    if isinstance(value, bool) or "bool" in str(getattr(value, "dtype", "")):
        raise _Unreadable
    try:
        number = operator.index(value)
    except TypeError:
        raise _Unreadable from None
    if number < 0:
        raise _Unreadable("numbers count up from zero, and cannot be negative")
    if number > MAX_LAYERS:
        raise _Unreadable(f"no model has more than {MAX_LAYERS:,} layers")
    return number
