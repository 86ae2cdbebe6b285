"""Counts what a server reads from origins and from other members, and holds it to --limit-rate."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from preheat._errors import TransientError
from preheat._manifest import File
from preheat._origins import Reader, Reply, Source
from preheat._origins.base import own_checksum
from preheat._origins.server import Server
from preheat._origins.server_reads import ServerReader
from preheat._server.transfer_log import LoggedTransfer, TransferLog

_STEP = 0.02  # seconds' worth in one read, so that the line sees no bursts


class Meter:
    """The bytes that have come from elsewhere. For any thread."""

    def __init__(self, rate: int | None, transfers: TransferLog) -> None:
        self.from_origins = self.from_peers = self.from_peers_wire = 0
        self._by_peer = weakref.WeakKeyDictionary[Server, int]()
        self.dropped_at = -math.inf
        """When an origin's body last broke off: a link that was working may soon be again."""
        self.open: dict[object, tuple[Source, File]] = {}
        """What is being read from origins, for a client or for a preload."""
        self.most = max(int(rate * _STEP), 1) if rate else None
        self._rate, self._transfers = rate, transfers
        self._free_at = 0.0
        self._lock = threading.Lock()

    def count_origin(self, size: int) -> float:
        """Returns the seconds to wait before reading on."""
        with self._lock:
            self.from_origins += size
            if not self._rate:
                return 0.0
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _STEP) + size / self._rate
            return self._free_at - now

    def count_peer(self, server: Server, size: int, wire: int) -> None:
        with self._lock:
            self.from_peers += size
            self.from_peers_wire += wire
            self._by_peer[server] = self._by_peer.get(server, 0) + size

    def by_peer(self) -> list[tuple[Server, int]]:
        with self._lock:
            return list(self._by_peer.items())

    @contextlib.contextmanager
    def asking(
        self, source: Source, request: Callable[[], Reply]
    ) -> Iterator[tuple[Reply, LoggedTransfer]]:
        with self._transfers.request("fetched", source) as transfer:
            reply = request()
            with contextlib.closing(reply), transfer.moving():
                yield reply, transfer

    def tap(self, source: Source, reader: Reader, request: Callable[[], Reply]) -> Reply:
        """For `Readers.tap`. The origin has a `MeteredReader`, and a local copy is not counted."""
        if isinstance(reader, ServerReader):
            return _PeerReply(self, source, request, reader)
        return request()


class MeteredReader:
    """An origin's `Reader`, whose bytes a meter counts."""

    def __init__(self, reader: Reader, meter: Meter, source: Source) -> None:
        self.host = reader.host
        self._reader, self._meter, self._source = reader, meter, source

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        def request() -> Reply:
            return self._reader.read(revision, file, start, end, timeout=timeout)

        return _OriginReply(self._meter, self._source, request, file, self.host)

    def checksum(self, file: File, *, timeout: float) -> str:
        return own_checksum(self._reader, file, timeout)


class _LoggedReply:
    """A `Reply` that is part of a logged transfer until it is closed."""

    def __init__(self, meter: Meter, source: Source, request: Callable[[], Reply]) -> None:
        self._meter, self._stack = meter, contextlib.ExitStack()
        self._reply, self._transfer = self._stack.enter_context(meter.asking(source, request))
        self.start, self.end, self.sized = self._reply.start, self._reply.end, self._reply.sized
        self._aborted = threading.Event()

    def readinto(self, buffer: memoryview) -> int:
        try:
            return self._reply.readinto(buffer)
        except Exception as error:
            if not self._aborted.is_set():
                self._transfer.broke_off(error)
            raise

    def close(self) -> None:
        self._stack.close()

    def abort(self) -> None:
        self._aborted.set()
        self._reply.abort()


class _OriginReply(_LoggedReply):
    """An origin's reply, counted and slowed as it is read."""

    def __init__(
        self, meter: Meter, source: Source, request: Callable[[], Reply], file: File, host: str
    ) -> None:
        super().__init__(meter, source, request)
        self._path, self._host = file.path, host
        meter.open[self._reply] = source, file
        self._stack.callback(meter.open.pop, self._reply)

    def readinto(self, buffer: memoryview) -> int:
        try:
            count = super().readinto(buffer[: self._meter.most])
        except TransientError:
            if not self._aborted.is_set():
                self._meter.dropped_at = time.monotonic()
            raise
        self._transfer.count(self._path, count, count, {"origin": count}, self._host)
        if (wait := self._meter.count_origin(count)) > 0:
            self._aborted.wait(wait)
        return count


class _PeerReply(_LoggedReply):
    """Another member's reply, counted as it is read. Each piece has a reader of its own."""

    def __init__(
        self, meter: Meter, source: Source, request: Callable[[], Reply], reader: ServerReader
    ) -> None:
        super().__init__(meter, source, request)
        self._reader = reader

    def readinto(self, buffer: memoryview) -> int:
        reader, before = self._reader, self._reader.received
        count = super().readinto(buffer)
        wire = reader.received - before
        self._transfer.count(reader.path, count, wire, {"peers": count}, reader.host)
        self._meter.count_peer(reader.watch.server, count, wire)
        return count
