"""Counts the bytes that come from origins, and holds them to `--limit-rate`."""

import math
import threading
import time

from preheat._errors import TransientError
from preheat._manifest import File
from preheat._origins import Reader, Reply, Source
from preheat._origins.base import own_checksum

_STEP = 0.02  # seconds' worth in one read, so that the line sees no bursts


class Meter:
    """One for all origins together. Any thread may use it."""

    def __init__(self, rate: int | None) -> None:
        self.total = 0
        self.dropped_at = -math.inf
        """When a body last broke off: a link that was working may soon be again."""
        self.open: dict[Reply, tuple[Source, File]] = {}
        """The replies that are being read, for a client or for a preload."""
        self.most = max(int(rate * _STEP), 1) if rate else None
        self._rate = rate
        self._free_at = 0.0
        self._lock = threading.Lock()

    def count(self, size: int) -> float:
        """Returns the seconds to wait before reading on."""
        with self._lock:
            self.total += size
            if not self._rate:
                return 0.0
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _STEP) + size / self._rate
            return self._free_at - now


class Metered:
    """A `Reader` whose bytes a meter counts."""

    def __init__(self, reader: Reader, meter: Meter, source: Source) -> None:
        self.host = reader.host
        self._reader, self._meter, self._source = reader, meter, source

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        reply = self._reader.read(revision, file, start, end, timeout=timeout)
        self._meter.open[reply] = self._source, file
        return _MeteredReply(reply, self._meter)

    def checksum(self, file: File, *, timeout: float) -> str:
        return own_checksum(self._reader, file, timeout)


class _MeteredReply:
    def __init__(self, reply: Reply, meter: Meter) -> None:
        self.start, self.end, self.sized = reply.start, reply.end, reply.sized
        self._reply, self._meter = reply, meter
        self._aborted = threading.Event()

    def readinto(self, buffer: memoryview) -> int:
        try:
            count = self._reply.readinto(buffer[: self._meter.most])
        except TransientError:
            if not self._aborted.is_set():
                self._meter.dropped_at = time.monotonic()
            raise
        if (wait := self._meter.count(count)) > 0:
            self._aborted.wait(wait)
        return count

    def close(self) -> None:
        self._meter.open.pop(self._reply, None)
        self._reply.close()

    def abort(self) -> None:
        self._aborted.set()
        self._reply.abort()
