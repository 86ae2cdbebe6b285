"""One generation of one file, open for sending."""

import contextlib
import os
import threading
import weakref
from typing import ClassVar

from preheat._errors import Error
from preheat._manifest import File, Level
from preheat._transfer import FileBytes, SnapshotContent


class View:
    """It outlives the fetch that it came from, and eviction."""

    alive: ClassVar["weakref.WeakSet[View]"] = weakref.WeakSet()

    def __init__(self, data: FileBytes) -> None:
        """It closes `data`."""
        self.data, self.generation = data, data.generation
        self._lock = threading.Lock()
        self._close = weakref.finalize(self, data.close)
        self.alive.add(self)

    @staticmethod
    def of(content: SnapshotContent, file: File) -> "View | None":
        """What can be read of a file now, checked as a load would check it. This blocks."""
        data = content.read(file)
        return View(data) if data else None

    @property
    def is_proven(self) -> bool:
        """Whether all of the file is here, and has passed a published hash."""
        return self.data.level() >= Level.FILE

    @property
    def awaits_hash(self) -> bool:
        return self.data.has() and not self.is_proven

    def digests(self, start: int = 0, end: int | None = None) -> dict[int, bytes]:
        return {block.offset: block.digest for block in self.data.blocks(start, end)}

    def read(self, start: int, end: int) -> bytes:
        """All of these bytes, or none once it is closed."""
        with self._lock, contextlib.suppress(Error):
            return bytes(self.data.read(start, end)) if self._close.alive else b""
        raise OSError("A cached file was cut short while it was being sent.")

    def send(self, socket: int, start: int, end: int) -> int:
        """As many of these bytes as the socket takes now, with no copy. None once it is closed."""
        for _, stop, file in self.data.extents(start, end) if self._close.alive else ():
            return os.sendfile(socket, file.fd, start, stop - start)
        return 0

    def close(self) -> None:
        """Give its memory back now, even if a reply is waiting to send from it."""
        with self._lock:
            self._close()
