"""A reply whose body comes from files, with no copy where the connection allows."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Iterator

from aiohttp import web

from preheat._server.threads import in_thread
from preheat._server.view import View

_STALL = 60.0  # a client that takes nothing in this long is dropped
_SLICE = 32 << 20  # more than a socket takes at once
_COPIED = 256 << 10  # at a time under TLS, where each connection holds that much memory
_INTERIM = 4.0  # stock clients give up after 10 s of silence


class Wire:
    """The headers go out with the first bytes, so until then an error can take their place."""

    def __init__(self, request: web.Request) -> None:
        self.request = request
        self.response = web.StreamResponse()
        self.response.content_type = "application/octet-stream"
        self.is_started = False
        self.preamble = b""
        """The start of the body, which goes out with the headers."""

    async def start(self) -> None:
        if not self.is_started:
            self.is_started = True
            await self.response.prepare(self.request)
            if self.preamble:
                await self.write(self.preamble)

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

    async def send(self, view: View, start: int, end: int) -> int:
        """Send one slice of these bytes. Returns the offset after it."""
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


async def _sendfile(socket: int, view: View, start: int, count: int) -> int:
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
