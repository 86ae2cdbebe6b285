"""The cached models that a misspelt source may have meant."""

import contextlib
import posixpath
from collections.abc import Collection, Iterable
from typing import Protocol

from preheat._errors import Error
from preheat._origins import Source

_MOST = 3
_ALIKE = 0.75  # one wrong letter in a name of four
_SHORTEST_PART = 3  # fewer letters are part of any name


class _CachedRecord(Protocol):
    """The record of a cached model."""

    @property
    def source(self) -> str: ...


def suggest(error: Error, typed: Source, cached: Iterable[_CachedRecord]) -> None:
    """Add the nearest names to the error, in place of any that it has.

    They are a note, which tracebacks and the command show. The message stays as it is, since a
    server sends that to clients who may not know of its other models.
    """
    if typed.scheme != "local":
        with contextlib.suppress(Error):
            names = nearest(str(typed.at("")), {record.source for record in cached})
            error.__notes__ = [f"Did you mean {' or '.join(names)}?"] if names else []


def nearest(typed: str, names: Collection[str]) -> list[str]:
    """The best first. None if `typed` is itself among them: then its spelling is right."""
    from difflib import SequenceMatcher

    if typed in names:
        return []
    place = _place(typed)
    own = place.rpartition("/")[2]

    def likeness(name: str) -> float:
        other = _place(name)
        if len(own) >= _SHORTEST_PART and own in other.rpartition("/")[2]:
            return 1 + SequenceMatcher(None, place, other).ratio()
        # An owner or a bucket that both have would make any two short names look alike.
        shared = len(posixpath.commonpath([f"/{place}", f"/{other}"]))
        pair = (place, other) if shared == 1 else (place[shared:], other[shared:])
        return SequenceMatcher(None, *pair).ratio() if all(pair) else _ALIKE

    ranked = sorted((-likeness(name), name) for name in names)
    return [name for score, name in ranked[:_MOST] if -score >= _ALIKE]


def _place(source: str) -> str:
    return source.partition("://")[2].strip("/").lower()
