"""Moves a body to a client at the pace of the slower, with no copy where the line allows."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator

from aiohttp import web

from preheat._errors import ChangedError, NotCachedError, OriginError
from preheat._manifest import Block, Level
from preheat._origins.frames import FRAMES_HEADER
from preheat._server.body import Body
from preheat._server.encoding import ReplyEncoder
from preheat._server.fetches import ServedFile
from preheat._server.meter import Meter
from preheat._server.threads import finishes, in_thread
from preheat._server.transfer_log import LoggedTransfer
from preheat._spans import Span
from preheat._transfer import OUTAGE

_STALL = 60.0  # a client that takes nothing in this long is dropped
_SLICE = 32 << 20  # more than a socket takes at once
_COPIED = 256 << 10  # at a time under TLS, where each connection holds that much memory
_INTERIM = 4.0  # stock clients give up after 10 s of silence
_FIRST_POLL, _LAST_POLL = 0.002, 0.05
# Stock clients give up after 10 s of silence, and a block can take longer. So some bytes are kept
# in hand, and one is sent whenever the line has been quiet for a while.
_IN_HAND = 256
_QUIET = 1.5
_RETRY_AFTER = 0.5


class ReplyWriter:
    """Writes a reply. Its headers go with the first bytes: until then an error can replace them."""

    def __init__(self, request: web.Request) -> None:
        self.request = request
        self.response = web.StreamResponse()
        self.response.content_type = "application/octet-stream"
        self.is_started = False
        self.preamble = b""
        """The start of the body, which goes out with the headers."""
        self.encoder: ReplyEncoder | None = None
        """With one, the body is frames."""
        self._framed_length: int | None = None

    async def start(self) -> None:
        if not self.is_started:
            self.is_started = True
            if self.encoder is not None:
                self._describe_frames()
            await self.response.prepare(self.request)
            if self.preamble:
                await self.write(self.preamble)

    def _describe_frames(self) -> None:
        """To a proxy they are no range of the file, and nothing to keep."""
        response, headers = self.response, self.response.headers
        response.set_status(200)
        response.content_length = self._framed_length
        headers[FRAMES_HEADER] = headers.pop("Content-Range")
        headers["Cache-Control"] = "no-store, no-transform"
        for name in ("ETag", "Accept-Ranges"):
            headers.popall(name, None)

    @contextlib.contextmanager
    def kept_alive(self) -> Iterator[None]:
        """Until the headers go out, interim replies show the client that the line is not dead."""

        async def speak() -> None:
            while True:
                await asyncio.sleep(_INTERIM)
                if self.is_started or (transport := self.request.transport) is None:
                    return
                # nginx takes this for the reply, and the rest for a body that ends with the line.
                self.response.force_close()
                transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

        speaker = asyncio.create_task(speak())
        try:
            yield
        finally:
            speaker.cancel()

    async def write(self, data: bytes) -> None:
        await self.start()
        async with asyncio.timeout(_STALL):
            await self.response.write(data)

    async def send(self, view: ServedFile, start: int, end: int) -> int:
        """Send one slice of these bytes. Returns the offset after it."""
        if self.encoder is not None:
            frames, reach = await self.encoder.encode(view, start, end)
            if (start, reach) == self.encoder.span:
                self._framed_length = sum(map(len, frames))  # less work to read than chunks
            for frame in frames:
                await self.write(frame)
            return reach
        await self.start()
        transport = self.request.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError
        # The socket is ours only while the transport has nothing left to write to it.
        if not (transport.get_extra_info("sslcontext") or transport.get_write_buffer_size()):
            socket = transport.get_extra_info("socket").fileno()
            if sent := await _sendfile(socket, view, start, min(end - start, _SLICE)):
                return start + sent
        data = await in_thread(functools.partial(view.read, start, min(end, start + _COPIED)))
        await self.write(data)
        return start + len(data)

    def cut(self) -> None:
        """Leave the body short, which is the only way left to say that it is wrong."""
        if (transport := self.request.transport) is not None:
            transport.abort()


async def _sendfile(socket: int, view: ServedFile, start: int, count: int) -> int:
    """As many bytes as the socket takes, or 0 where they have to be copied.

    The loop's own `sendfile` shows no progress, so it cannot tell a slow client from a stalled one.
    """
    own = os.dup(socket)  # the loop will not watch a transport's descriptor for anyone else
    has_room = False
    try:
        has_room = await _has_room(own)
        return view.send(own, start, start + count)
    except BlockingIOError:
        if not has_room:
            raise TimeoutError from None
        return 0
    except ConnectionError:
        raise
    except OSError:  # not every file system can
        return 0
    finally:
        os.close(own)


async def _has_room(socket: int) -> bool:
    """Wait `_STALL` at most. A socket reports no room until much of it is free."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_writer(socket, ready.set)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STALL):
                await ready.wait()
    finally:
        loop.remove_writer(socket)
    return ready.is_set()


class BodyReader:
    """Follows a body to its end and its confirmation, through outages. It sends nothing."""

    def __init__(self, body: Body, span: Span, meter: Meter) -> None:
        self._body, self._meter = body, meter
        self._at, self._end = span
        self._failing_since = self._retry_at = 0.0

    async def run(self) -> None:
        pause = _FIRST_POLL
        while True:
            try:
                if self._at == self._end:
                    if self._body.is_confirmed():
                        return
                elif (found := self._body.poll(self._at)) and self._may_take(found[1]):
                    await self._take(*found)
                    pause, self._failing_since = _FIRST_POLL, 0.0
                    continue
            except OriginError as error:
                self._bear(error)
            await self._wait()
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LAST_POLL)

    def _may_take(self, reach: int) -> bool:
        return True

    async def _take(self, view: ServedFile, end: int) -> None:
        self._at = end

    async def _wait(self) -> None:
        """There is nothing to take just now."""

    def _bear(self, error: OriginError) -> None:
        """Ride out the outage of a link that was working, or raise."""
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        if (
            isinstance(error, ChangedError | NotCachedError)
            or now - self._meter.dropped_at > OUTAGE
            or now - self._failing_since > OUTAGE
        ):
            raise error
        if now >= self._retry_at:
            self._retry_at = now + _RETRY_AFTER
            self._body.retry()


class BodySender(BodyReader):
    """Sends a body on Preheat's own API, whose clients check it, and ask if the server is alive."""

    def __init__(
        self,
        body: Body,
        span: Span,
        meter: Meter,
        writer: ReplyWriter,
        start_by: float,
        on_sent: Callable[[int, int], object],
        transfer: LoggedTransfer,
    ) -> None:
        """The headers go out by the time `start_by`, with or without a byte."""
        super().__init__(body, span, meter)
        self._writer, self._start_by, self._on_sent = writer, start_by, on_sent
        self._transfer = transfer
        self.has_taken = False
        """Whether any byte has been sent, or set aside to be."""

    def _may_take(self, reach: int) -> bool:
        """An error reply says more than a short body, so wait to see that the rest is coming."""
        return self._writer.is_started or reach == self._end or self._body.is_moving()

    async def _take(self, view: ServedFile, end: int) -> None:
        self.has_taken = True
        with self._transfer.moving():
            start, self._at = self._at, await self._writer.send(view, self._at, end)
        self._on_sent(start, self._at)

    async def _wait(self) -> None:
        if time.monotonic() >= self._start_by:
            await self._writer.start()


class StockSender(BodySender):
    """Sends a body to a stock client: the line is never quiet, and the end waits for the hash."""

    on_unconfirmed: Callable[[list[Block]], object] | None = None
    """Called on a thread. None of these blocks is sent until it returns, or they are confirmed."""
    _held = b""
    """The bytes before `_at` that have not been sent."""
    _spoke = 0.0
    _reported_to = 0
    _report: "tuple[asyncio.Future[object], int] | None" = None
    """The call of `on_unconfirmed` that is under way, and where its blocks end."""

    async def run(self) -> None:
        await super().run()
        await self._flush(len(self._held))

    def _may_take(self, reach: int) -> bool:
        if self._writer.is_started or reach < self._end:
            return super()._may_take(reach)
        # It is all here: if it fails now, it can be fetched again with no one the wiser.
        return self._body.is_confirmed()

    async def _cleared_to(self, view: ServedFile, end: int) -> int:
        """How much of this may go out now. A slow disk holds it up only until the hash is known."""
        report, body = self.on_unconfirmed, self._body
        if not (report and body.checksums) or view.data.level(self._at, end) >= Level.FILE:
            return end
        if body.is_confirmed():
            return end
        if self._report is None and (start := max(self._at, self._reported_to)) < end:
            self._report = in_thread(lambda: report(view.data.blocks(start, end))), end
        patience = 0 if self._at < self._reported_to else _LAST_POLL
        if self._report and await finishes(self._report[0], patience):
            (future, self._reported_to), self._report = self._report, None
            future.result()
        return min(end, self._reported_to)

    async def _take(self, view: ServedFile, end: int) -> None:
        if (end := await self._cleared_to(view, end)) <= self._at:
            return await self._wait()
        self.has_taken = True
        body_end = end - _IN_HAND
        if self._at < body_end:
            await self._flush(len(self._held))
            await super()._take(view, body_end)
            self._spoke = time.monotonic()
        if self._at >= body_end:
            data = view.read(self._at, end)
            self._held, self._at = self._held + data, self._at + len(data)

    async def _flush(self, count: int) -> None:
        data, self._held = self._held[:count], self._held[count:]
        await self._writer.write(data)
        start = self._at - len(self._held) - len(data)
        self._on_sent(start, start + len(data))
        self._spoke = time.monotonic()

    async def _wait(self) -> None:
        is_due = self._writer.is_started and time.monotonic() - self._spoke >= _QUIET
        if is_due and len(self._held) > (self._at == self._end):
            await self._flush(1)
        await super()._wait()
