"""Reading files from a Preheat server, and telling a slow server from one with a slow origin."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping

from preheat._errors import Error, OriginError, TransientError
from preheat._http.response import Response
from preheat._manifest import File
from preheat._origins import ranges
from preheat._origins.base import Reply
from preheat._origins.frames import (
    FRAMES_HEADER,
    FramedReply,
    LinkCoding,
    ModelBases,
    RequestCoding,
    WrongBaseError,
)
from preheat._origins.server import CACHE_HEADER, PENDING, RefusedError, Server
from preheat._system.threads import spawn

PATIENCE = 90.0
"""Seconds for which a server may say that it is waiting: longer than it waits for an origin."""

# A server is suspect once it has sent under _FLOOR bytes in _TICKS ticks: 64 kB/s for 4 s.
_TICK, _TICKS, _FLOOR = 0.5, 8, 256 << 10
_HEALTH_TIMEOUT = 2.0
_BODY_TIMEOUT = 600.0  # only a last resort: the watch notices a dead server long before
_RESUMES = 2  # a client may have no other way to the origin, so one drop is not the end


class SpeedWatchdog:
    """Takes a server out of use when reads crawl, unless its origin is to blame."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.link = LinkCoding(server)
        self.received = 0
        """Bytes of files, as they came over the wire."""
        self._replies: set[_ResumingReply] = set()
        self._lock = threading.Lock()
        self._runs = False

    def count(self, size: int) -> None:
        self.received += size

    def add(self, reply: "_ResumingReply") -> None:
        with self._lock:
            self._replies.add(reply)
            if not self._runs:
                spawn(self._run, "watch")
                self._runs = True

    def discard(self, reply: "_ResumingReply") -> None:
        with self._lock:
            self._replies.discard(reply)

    def _run(self) -> None:
        # Counted in ticks, not by the clock, so that a process that was suspended blames no one.
        counts: deque[int] = deque(maxlen=_TICKS + 1)
        while True:
            time.sleep(_TICK)
            with self._lock:
                if not (replies := list(self._replies)):
                    self._runs = False
                    return
            if not (waiting := [reply for reply in replies if reply.is_waiting]):
                counts.clear()
            counts.append(self.received)
            if len(counts) > _TICKS and counts[-1] - counts[0] < _FLOOR:
                counts.clear()
                if all(reply.is_hit for reply in waiting) or not self._answers():
                    self.server.fail(f"{self.server.host} is too slow.", costly=True)
                else:
                    # What it has fetched by now, it has no excuse for in the next round.
                    for reply in waiting:
                        if not reply.look_again():
                            break
            if not self.server.id:
                for reply in replies:
                    reply.abort()

    def _answers(self) -> bool:
        try:
            return bool(self.server.check(_HEALTH_TIMEOUT))
        except Error:
            return False


class ServerReader:
    """A `Reader` of one file on one server. The bytes are raw, however they cross the wire."""

    def __init__(
        self,
        watch: SpeedWatchdog,
        query: Mapping[str, str],
        on_reply: Callable[[Response], object],
        bases: ModelBases | None = None,
    ) -> None:
        """`query` names the file. `on_reply` is shown each reply before its body is read."""
        self.host = watch.server.host
        self.watch, self._query, self._on_reply, self.bases = watch, query, on_reply, bases
        self.path = query["path"]
        self.received = 0
        """Bytes of that file, as they came over the wire."""

    def count(self, size: int) -> None:
        self.received += size
        self.watch.count(size)

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        return _ResumingReply(self, file, start, end)

    def has(self, file: File, start: int, end: int) -> bool:
        server, headers = self.watch.server, {"Range": f"bytes={start}-{end - 1}"}
        with (
            contextlib.suppress(Error),
            server.request("HEAD", "file", self._query, what=file.path, headers=headers) as reply,
        ):
            return reply.header(CACHE_HEADER) == "hit"
        return False

    def ask(self, file: File, coding: RequestCoding) -> tuple[Reply, bool]:
        """One request's reply, and whether the server had its bytes."""
        span = f"{coding.start}-{coding.end - 1}"
        first = self._get(file, {"Range": f"bytes={span}", **coding.headers})
        responses = [first]

        def send(headers: dict[str, str]) -> Response:
            if "Range" not in headers:
                responses.append(self._get(file, headers))
            return responses[-1]

        reply: Reply
        if not (holds := first.header(FRAMES_HEADER)):
            reply = ranges.read_range(send, file, coding.start, coding.end, pin=False)
        elif holds == f"bytes {span}/{file.size}":
            reply = FramedReply(first, coding, self.count)
        else:
            first.close()
            raise first.broken("its frames are of another range")
        return reply, responses[-1].header(CACHE_HEADER) != "miss"

    def _get(self, file: File, headers: dict[str, str]) -> Response:
        server, deadline = self.watch.server, time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            response = server.request("GET", "file", self._query, what=file.path, headers=headers)
            if response.status != PENDING:
                response.set_timeout(_BODY_TIMEOUT)
                self._on_reply(response)
                return response
            response.discard()
        raise RefusedError(f"{server.host} is still waiting for its origin.")


class _ResumingReply:
    """A reply that asks again for the rest if its connection drops, or a base proves wrong."""

    sized = True

    def __init__(self, reader: ServerReader, file: File, start: int, end: int) -> None:
        self._reader, self._watch, self._file = reader, reader.watch, file
        self._bases = reader.bases
        self._ask(start, end)
        is_part = self._reply.end == self._coding.end
        self.start, self.end = self._reply.start, end if is_part else self._reply.end
        self._at = self.start
        self._resumes = 0
        self._aborted = self.is_waiting = False
        self._watch.add(self)

    def _ask(self, start: int, end: int) -> None:
        """It may ask for less than all."""
        self._coding = self._watch.link.choose(self._file, start, end, self._bases)
        try:
            self._reply, self.is_hit = self._reader.ask(self._file, self._coding)
        except BaseException:
            self._coding.close()
            raise

    def readinto(self, buffer: memoryview) -> int:
        while True:
            if self._reply.end == self._at < self.end:
                self._go_on()
            self.is_waiting = True
            try:
                count = self._reply.readinto(buffer)
            except TransientError as error:
                self._resume(error)
                continue
            finally:
                self.is_waiting = False
            self._at += count
            if not isinstance(self._reply, FramedReply):
                self._reader.count(count)
            if count and self._at == self._coding.end:
                self._coding.ended()
            return count

    def look_again(self) -> bool:
        """Whether the server has the rest of this reply by now."""
        self.is_hit = self.is_hit or self._reader.has(self._file, self._at, self.end)
        return self.is_hit

    def _resume(self, error: TransientError) -> None:
        server = self._watch.server
        if not server.id:
            raise OriginError(server.why) from None
        if isinstance(error, WrongBaseError) and self._bases is not None:
            self._bases = None
        elif self._resumes == _RESUMES:
            raise error
        else:
            self._resumes += 1
        if self._aborted:
            raise error
        self._go_on()

    def _go_on(self) -> None:
        self._close_request()
        self._ask(self._at, self.end)
        if self._aborted or (self._reply.start, self._reply.end) != (self._at, self._coding.end):
            raise TransientError(f"{self._reader.host} did not send the rest of {self._file.path}.")

    def _close_request(self) -> None:
        self._reply.close()
        self._coding.close()

    def close(self) -> None:
        self._watch.discard(self)
        self._close_request()

    def abort(self) -> None:
        self._aborted = True
        self._reply.abort()
