"""The log of requests, one JSON line each, from which demand is worked out.

It can be lost at no cost but worse guesses, so no failure to write it is ever raised.
"""

import contextlib
import os
from collections.abc import Iterable

import msgspec

from preheat._errors import StoreError
from preheat._store import DiskStore, FileStore
from preheat._system import disk

_KEY = "history"
_LONGEST = 4 << 20  # about 20,000 requests
_SHORTEST = 16 << 10


class Request(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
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


_decoder = msgspec.json.Decoder(Request)


class History:
    def __init__(self, store: FileStore, max_size: int | None) -> None:
        self._store = store
        self._path = store.root / _KEY if isinstance(store, DiskStore) else None
        # It counts against the budget, and a store that cannot append rewrites it each time.
        most = _LONGEST if self._path else 4 * _SHORTEST
        self.most = most if max_size is None else max(min(most, max_size // 200), _SHORTEST)

    def add(self, request: Request) -> None:
        with contextlib.suppress(OSError, StoreError, UnicodeError):
            # The line break comes first, so that a torn line spoils no other.
            line = b"\n" + msgspec.json.encode(request)
            if self._path is None:
                self._store.records.put(_KEY, self._trimmed(self._data() + line))
            elif self._store.writable:
                with open(self._path, "ab", buffering=0) as file:
                    file.write(line)
                    size = os.fstat(file.fileno()).st_size
                if size > self.most:
                    disk.replace(self._path, self._trimmed(self._data()))

    def read(self) -> list[Request]:
        """Oldest first."""
        return _parse(self._data())

    def _data(self) -> bytes:
        with contextlib.suppress(OSError, StoreError):
            if self._path is not None:
                return self._path.read_bytes()
            return self._store.records.get(_KEY) or b""
        return b""

    def _trimmed(self, data: bytes) -> bytes:
        """The newer half and, from the older, the last request for each item."""
        if len(data) <= self.most:
            return data
        cut = max(data.find(b"\n", len(data) - self.most // 2), 0)
        newer = {request.item for request in _parse(data[cut:])}
        last = {r.item: r for r in _parse(data[:cut]) if r.item not in newer}
        older = sorted(last.values(), key=lambda request: request.time)
        kept = b"".join(b"\n" + msgspec.json.encode(request) for request in older)
        return kept[-(self.most // 4) :] + data[cut:]


def _parse(data: bytes) -> list[Request]:
    requests = []
    for line in data.split(b"\n"):
        try:
            requests.append(_decoder.decode(line))
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
    return requests
