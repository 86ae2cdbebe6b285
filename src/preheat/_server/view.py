"""One generation of one file, open for sending."""

import os
import threading
import weakref
from typing import ClassVar

from preheat._manifest import File, Level
from preheat._store import FileStore, Mirror


class View:
    """It outlives the mirror that it was made from, and eviction. Its ledger is that mirror's."""

    alive: ClassVar["weakref.WeakSet[View]"] = weakref.WeakSet()

    def __init__(self, mirror: Mirror) -> None:
        self.ledger, self.generation, self.size = mirror.ledger, mirror.generation, mirror.size
        self.file = os.fdopen(os.dup(mirror.fd), "rb", buffering=0)
        self._lock = threading.Lock()
        weakref.finalize(self, self.file.close)
        self.alive.add(self)

    @staticmethod
    def of(store: FileStore, file: File) -> "View | None":
        """What the store has of a file now, checked as a load would check it. This blocks."""
        holding = store.hold(file.key, file.size)
        try:
            return View(holding) if isinstance(holding, Mirror) else None
        finally:
            if holding is not None:
                holding.close()

    @property
    def is_proven(self) -> bool:
        """Whether all of the file is here, and has passed a published hash."""
        return self.ledger.level(0, self.size) >= Level.FILE

    @property
    def awaits_hash(self) -> bool:
        return self.ledger.present.covers(0, self.size) and not self.is_proven

    def digests(self, start: int = 0, end: int = 1 << 63) -> dict[int, bytes]:
        return {block.offset: block.digest for block in self.ledger.blocks(start, end)}

    def read(self, start: int, end: int) -> bytes:
        """All of these bytes, or none once it is closed."""
        with self._lock:
            if self.file.closed:
                return b""
            data = os.pread(self.file.fileno(), end - start, start)
        if len(data) < end - start:
            raise OSError("A cached file was cut short while it was being sent.")
        return data

    def close(self) -> None:
        """Give its memory back now, even if a reply is waiting to send from it."""
        with self._lock:
            self.file.close()
