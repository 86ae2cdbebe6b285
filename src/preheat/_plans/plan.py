"""A plan: which models to have ready, how likely each is, and how much room they get."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from preheat._errors import UsageError
from preheat._selection import Selection
from preheat._units import parse_part, parse_size

_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class PlannedModel:
    """One model of a plan."""

    source: str = field(repr=False)
    """As typed, so it may hold a credential or end in a wildcard."""
    share: float | None = None
    selection: Selection = field(default_factory=Selection)
    whole: bool = False


@dataclass(frozen=True)
class Plan:
    """Models to have ready, and the room that they get."""

    models: tuple[PlannedModel, ...] = ()
    max_size: int | None = None
    max_part: float | None = None
    """The budget as a part of the models' total, in place of `max_size`."""

    @classmethod
    def of(cls, sources: Iterable[str], selection: Selection | None = None) -> Self:
        return cls(
            tuple(PlannedModel(source, None, selection or Selection()) for source in sources)
        )

    def sized(self, max_size: int | str) -> "Plan":
        """The same plan with another budget: a size or a percentage."""
        if isinstance(max_size, str) and max_size.strip().endswith("%"):
            return Plan(self.models, None, parse_part(max_size, what="max_size"))
        return Plan(self.models, parse_size(max_size, what="max_size"))

    def budget(self, total: int) -> int | None:
        """The bytes to fill, given the models' total."""
        return self.max_size if self.max_part is None else round(self.max_part * total)


def is_plan(argument: str | os.PathLike[str]) -> bool:
    """Whether an argument names a plan rather than a source."""
    text = os.fspath(argument)
    if not text.partition("?")[0].lower().removesuffix(".txt").endswith(_SUFFIXES):
        return False
    if "://" in text:
        raise UsageError("A plan is read from a local file. Download it, and give its path.")
    return True
