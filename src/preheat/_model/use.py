"""What a model tells the cache that opened it."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from preheat._spans import Spans
from preheat._transfer import CallContext, Progress


class Use(NamedTuple):
    """One request for a model's weights."""

    layers: tuple[int, ...] | None
    """None for the whole model."""
    progress: Progress


class Observer(Protocol):
    """The cache, as a model sees it."""

    def used(self, use: Use) -> None:
        """A request was served."""

    def settle(self, spare: Mapping[str, Spans]) -> None:
        """A call has ended, well or not. It may have left the store over its budget."""

    def pull(self, call: CallContext) -> Path:
        """The model's folder, with every file whole and checked."""
