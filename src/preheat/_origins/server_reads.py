"""Reading files from a Preheat server, and telling a slow server from one with a slow origin."""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping

from preheat._errors import Error, OriginError, TransientError
from preheat._http.response import Response
from preheat._manifest import File
from preheat._origins import ranges
from preheat._origins.base import Reply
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
        self.received = 0
        self._replies: set[_ResumingReply] = set()
        self._lock = threading.Lock()
        self._runs = False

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
    """A `Reader` of one file on one server."""

    def __init__(
        self, watch: SpeedWatchdog, query: Mapping[str, str], on_reply: Callable[[bool], object]
    ) -> None:
        """`query` names the file. `on_reply` is told whether the server had the bytes."""
        self.host = watch.server.host
        self.watch, self._query, self._on_reply = watch, query, on_reply

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        ask, has = functools.partial(self._open, file), functools.partial(self._has, file)
        return _ResumingReply(self.watch, ask, has, start, end)

    def _has(self, file: File, start: int, end: int) -> bool:
        server, headers = self.watch.server, {"Range": f"bytes={start}-{end - 1}"}
        with (
            contextlib.suppress(Error),
            server.request("HEAD", "file", self._query, what=file.path, headers=headers) as reply,
        ):
            return reply.header(CACHE_HEADER) == "hit"
        return False

    def _open(self, file: File, start: int, end: int) -> tuple[Reply, bool]:
        server, query, hits = self.watch.server, self._query, []

        def send(headers: dict[str, str]) -> Response:
            deadline = time.monotonic() + PATIENCE
            while time.monotonic() < deadline:
                response = server.request("GET", "file", query, what=file.path, headers=headers)
                if response.status != PENDING:
                    hits.append(response.header(CACHE_HEADER) != "miss")
                    response.set_timeout(_BODY_TIMEOUT)
                    return response
                response.discard()
            raise RefusedError(f"{server.host} is still waiting for its origin.")

        reply = ranges.read_range(send, file, start, end, pin=False)
        self._on_reply(hits[-1])
        return reply, hits[-1]


class _ResumingReply:
    """A reply that asks again for the rest if its connection drops."""

    sized = True

    def __init__(
        self,
        watch: SpeedWatchdog,
        ask: Callable[[int, int], tuple[Reply, bool]],
        has: Callable[[int, int], bool],
        start: int,
        end: int,
    ) -> None:
        self._watch, self._ask, self._has = watch, ask, has
        self._reply, self.is_hit = ask(start, end)
        self.start, self.end = self._reply.start, self._reply.end
        self._at = self.start
        self._resumes = 0
        self._aborted = self.is_waiting = False
        watch.add(self)

    def readinto(self, buffer: memoryview) -> int:
        while True:
            self.is_waiting = True
            try:
                count = self._reply.readinto(buffer)
            except TransientError as error:
                self._resume(error)
                continue
            finally:
                self.is_waiting = False
            self._at += count
            self._watch.received += count
            return count

    def look_again(self) -> bool:
        """Whether the server has the rest of this reply by now."""
        self.is_hit = self.is_hit or self._has(self._at, self.end)
        return self.is_hit

    def _resume(self, error: TransientError) -> None:
        server = self._watch.server
        self._reply.close()
        if not server.id:
            raise OriginError(server.why) from None
        if self._aborted or self._resumes == _RESUMES:
            raise error
        self._resumes += 1
        self._reply, self.is_hit = self._ask(self._at, self.end)
        if self._aborted or (self._reply.start, self._reply.end) != (self._at, self.end):
            raise error

    def close(self) -> None:
        self._watch.discard(self)
        self._reply.close()

    def abort(self) -> None:
        self._aborted = True
        self._reply.abort()
