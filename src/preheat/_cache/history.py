"""The log of requests, one JSON line each, from which demand is worked out.

It can be lost at no cost but worse guesses, so no failure to write it is ever raised.
"""

import contextlib
import math
import os
from collections.abc import Hashable, Iterable
from typing import Annotated

import msgspec

from preheat._errors import StoreError
from preheat._manifest import DECODE_ERRORS
from preheat._store import DiskStore, FileStore

_KEY = "history"
_LONGEST = 4 << 20  # about 20,000 requests
_SHORTEST = 16 << 10
_TIMED = 8 << 20  # a smaller fetch shows only round trips


class Request(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One line of the history: a use of a model, or of some of its layers."""

    time: float
    model: str
    """A `ModelRecord`'s id."""
    source: str
    """With its branch, if one was named, and never with a commit that it was resolved to."""
    size: int
    """The bytes asked for."""
    layers: tuple[tuple[int, int], ...] | None = None
    """Half-open runs, in which -1 is `OUTSIDE`. None for the whole model."""
    fetched: int = 0
    seconds: float = 0.0
    ahead: bool = False
    """A preload: it makes the model recent, but no one has asked for it yet."""
    weight: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    """The requests that it counts as: several old ones, or the part of one that a plan expects."""

    @property
    def item(self) -> tuple[str, tuple[tuple[int, int], ...] | None]:
        """What a policy counts."""
        return self.model, self.layers


def as_runs(layers: Iterable[int]) -> tuple[tuple[int, int], ...]:
    runs: list[tuple[int, int]] = []
    for layer in sorted(layers):
        start = runs.pop()[0] if runs and runs[-1][1] == layer else layer
        runs.append((start, layer + 1))
    return tuple(runs)


def includes(runs: Iterable[tuple[int, int]] | None, layer: int) -> bool:
    return runs is None or any(start <= layer < stop for start, stop in runs)


def counted(requests: Iterable[Request]) -> list[Request]:
    """What a policy is fed: each use, and an item's latest preload, however often it was made."""
    uses, preloads = [], {}
    for request in requests:
        if request.ahead:
            preloads[request.item] = request
        else:
            uses.append(request)
    return [*uses, *preloads.values()]


def rate_of(requests: Iterable[Request]) -> float | None:
    """How fast a model came when it was fetched, in bytes a second."""
    timed = list(filter(_is_timed, requests))
    return sum(r.fetched for r in timed) / sum(r.seconds for r in timed) if timed else None


def _is_timed(request: Request) -> bool:
    return request.fetched >= _TIMED and request.seconds > 0


_decoder = msgspec.json.Decoder(Request)


class History:
    """A store's log of requests, which is kept short by folding the old ones."""

    def __init__(self, store: FileStore, max_size: int | None) -> None:
        self._store = store
        self._disk = store if isinstance(store, DiskStore) else None
        # It counts against the budget, and a store that cannot append rewrites it each time.
        most = _LONGEST if self._disk else 4 * _SHORTEST
        self.most = most if max_size is None else max(min(most, max_size // 200), _SHORTEST)

    def add(self, request: Request) -> None:
        with contextlib.suppress(OSError, StoreError, UnicodeError):
            # The line break comes first, so that a torn line spoils no other.
            line = b"\n" + msgspec.json.encode(request)
            if self._disk is None:
                self._store.records.put(_KEY, self._trimmed(self._data() + line))
            elif self._disk.writable:
                folder, path = self._disk.folder, self._disk.root / _KEY
                if folder.append(path, line) > self.most:
                    data = self._trimmed(self._data())
                    try:
                        folder.write(path, data)
                    except PermissionError:  # another account's, in a sticky folder
                        os.truncate(path, 0)
                        folder.append(path, data)

    def read(self) -> list[Request]:
        """Oldest first."""
        return _parse(self._data())

    def _data(self) -> bytes:
        with contextlib.suppress(OSError, StoreError):
            if self._disk is not None:
                return (self._disk.root / _KEY).read_bytes()
            return self._store.records.get(_KEY) or b""
        return b""

    def _trimmed(self, data: bytes) -> bytes:
        """The newer half, and the older in brief."""
        if len(data) <= self.most:
            return data
        cut = max(data.find(b"\n", len(data) - self.most // 2), 0)
        kept, room = [], self.most // 4
        for request in _in_brief(_parse(data[:cut])):
            line = b"\n" + msgspec.json.encode(request)
            if (room := room - len(line)) < 0:
                break
            kept.append((request.time, line))
        return b"".join(line for _, line in sorted(kept)) + data[cut:]


def _in_brief(requests: list[Request]) -> list[Request]:
    """A few lines that give nearly the same demand, the most needed first.

    Each item's last request stays, and its last timed fetch. Its other uses become one line for
    each doubling of their age, so that a busy hour does not push out the day before it.
    """
    newest = sorted(requests, key=lambda request: -request.time)
    seen: set[Hashable] = set()
    alone, groups = [], dict[Hashable, list[Request]]()
    for request in newest:
        roles = {(request.item, "last"), (request.item, "timed" if _is_timed(request) else "last")}
        if not roles <= seen:
            seen |= roles
            alone.append(request)
        elif not request.ahead:
            doublings = math.frexp(1 + newest[0].time - request.time)[1]
            groups.setdefault((request.item, doublings), []).append(request)
    return alone + sorted(map(_folded, groups.values()), key=lambda request: -request.weight)


def _folded(group: list[Request]) -> Request:
    weight = sum(request.weight for request in group)
    time = round(sum(request.time * request.weight for request in group) / weight, 3)
    return msgspec.structs.replace(group[0], time=time, weight=weight, fetched=0, seconds=0.0)


def _parse(data: bytes) -> list[Request]:
    requests = []
    for line in data.split(b"\n"):
        try:
            requests.append(_decoder.decode(line))
        except DECODE_ERRORS:
            continue
    return requests
