"""Which files have gone out to stock clients with bytes that no hash has confirmed since.

Those clients check nothing, and resume from what they have. So before unconfirmed bytes are sent,
the copy that they come from is written down here, and it is struck off when it passes its hash.
While any other copy than the present one is on the list, a resume is answered with the whole
file. That holds across a crash or an eviction, after which no one can say what was sent.
Peers ask each other, since a client may resume on another server than it began on.
"""

import contextlib
import threading

from preheat._errors import StoreError
from preheat._store import DiskStore, FileStore

_MOST = 16
_MANY = "many"  # stands for the copies past _MOST, and is never struck off


class Exposure:
    """Any thread may use it. `add` and `clear` block."""

    def __init__(self, store: FileStore) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._copies = {
            key.removeprefix("exposed/"): frozenset(
                (store.records.get(key) or b"").decode(errors="replace").split() or [_MANY]
            )
            for key in store.records.list("exposed/")
        }

    def has(self, key: str, copy: bytes) -> bool:
        return copy.hex() in self._copies.get(key, ())

    def may_resume(self, key: str, copy: bytes = b"") -> bool:
        """Whether all unconfirmed bytes that were ever sent came from `copy`."""
        return self._copies.get(key, frozenset()) <= {copy.hex()}

    def add(self, key: str, copy: bytes) -> None:
        with self._lock:
            copies = self._copies.get(key, frozenset())
            self._set(key, copies | {copy.hex() if len(copies) < _MOST else _MANY})

    def clear(self, key: str, copy: bytes) -> None:
        with self._lock:
            self._set(key, self._copies.get(key, frozenset()) - {copy.hex()})

    def _set(self, key: str, copies: frozenset[str]) -> None:
        if copies == self._copies.get(key, frozenset()):
            return
        store, record = self._store, f"exposed/{key}"
        with contextlib.suppress(StoreError):  # a full or read-only cache still serves
            if not copies:
                store.records.delete(record)
            elif isinstance(store, DiskStore) and store.writable:
                store.records.put(record, " ".join(sorted(copies)).encode())
                store.records.sync(record)
        if copies:
            self._copies[key] = copies
        else:
            del self._copies[key]
