"""A reply whose body comes from files, with no copy where the connection allows."""

import asyncio
import functools
import time

from aiohttp import web

from preheat._server.threads import in_thread
from preheat._server.view import View

# A client that takes no slice in this long is dropped. Slices follow its pace, so that a slow one
# stays and a fast one costs few turns of the loop.
_STALL = 60.0
_SMALLEST, _LARGEST, _SLICE_SECONDS = 128 << 10, 32 << 20, 0.5
_COPIED = 256 << 10  # at a time under TLS, where each connection holds that much memory


class Wire:
    """The headers go out with the first bytes, so until then an error can take their place."""

    def __init__(self, request: web.Request) -> None:
        self.request = request
        self.response = web.StreamResponse()
        self.response.content_type = "application/octet-stream"
        self.is_started = False
        self.preamble = b""
        """The start of the body, which goes out with the headers."""
        self._slice = 4 * _SMALLEST

    async def start(self) -> None:
        if not self.is_started:
            self.is_started = True
            await self.response.prepare(self.request)
            if self.preamble:
                await self.write(self.preamble)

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
        if transport.get_extra_info("sslcontext") is not None:
            end = min(end, start + _COPIED)
            await self.write(await in_thread(functools.partial(view.read, start, end)))
            return end
        count, began = min(end - start, self._slice), time.monotonic()
        async with asyncio.timeout(_STALL):
            try:
                loop = asyncio.get_running_loop()
                sent = await loop.sendfile(transport, view.file, start, count, fallback=False)
            except asyncio.SendfileNotAvailableError:  # also its word for a connection that is gone
                sent = min(count, _COPIED)
                await self.write(view.read(start, start + sent))
        if not sent:
            raise OSError("A cached file was cut short while it was being sent.")
        is_quick = time.monotonic() - began < _SLICE_SECONDS
        self._slice = min(self._slice * 4, _LARGEST) if is_quick else max(count // 4, _SMALLEST)
        return start + sent

    def cut(self) -> None:
        """Leave the body short, which is the only way left to say that it is wrong."""
        if (transport := self.request.transport) is not None:
            transport.abort()
