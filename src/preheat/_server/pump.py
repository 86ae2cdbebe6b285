"""Moves a span of a file from a feed to a client, at the pace of the slower."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Callable

from preheat._errors import ChangedError, DiscardedError, Error, NotCachedError, OriginError
from preheat._manifest import File, Level
from preheat._server.exposure import Exposure
from preheat._server.feeds import Feed
from preheat._server.meter import Meter
from preheat._server.threads import in_thread
from preheat._server.view import View
from preheat._server.wire import Wire
from preheat._spans import Span
from preheat._transfer import Supply, retry

_FIRST_POLL, _LAST_POLL = 0.002, 0.05
# Stock clients give up after 10 s of silence, and a block can take longer. So some bytes are kept
# in hand, and one is sent whenever the line has been quiet for a while.
_IN_HAND = 256
_QUIET = 1.5
_RETRY_AFTER = 0.5


class Pump:
    def __init__(
        self,
        wire: Wire,
        feed: Feed,
        file: File,
        span: Span,
        meter: Meter,
        start_by: float,
        on_sent: Callable[[int, int], object],
    ) -> None:
        """The headers go out by the time `start_by`, with or without a byte."""
        self._wire, self._feed, self._file = wire, feed, file
        self._at, self._end = span
        self._meter, self._start_by, self._on_sent = meter, start_by, on_sent
        self._failing_since = self._retry_at = 0.0
        self.has_taken = False
        """Whether any byte has been sent, or set aside to be."""

    async def run(self) -> None:
        pause = _FIRST_POLL
        while not await self._is_over():
            try:
                moved = await self._step()
            except OriginError as error:
                self._bear(error)
                moved = False
            if moved:
                pause, self._failing_since = _FIRST_POLL, 0.0
                continue
            if time.monotonic() >= self._start_by:
                await self._wire.start()
            await self._wait()
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LAST_POLL)

    async def _is_over(self) -> bool:
        return self._at == self._end

    async def _step(self) -> bool:
        found = self._feed.poll(self._at)
        if found is None or not self._may_begin(found[1]):
            return False
        self.has_taken = True
        await self._send(*found)
        return True

    def _may_begin(self, reach: int) -> bool:
        """An error reply says more than a short body, so wait to see that the rest is coming."""
        return self._wire.is_started or reach == self._end or self._feed.is_moving()

    async def _send(self, view: View, end: int) -> None:
        start, self._at = self._at, await self._wire.send(view, self._at, end)
        self._on_sent(start, self._at)

    async def _wait(self) -> None:
        """There is nothing to send just now."""

    def _bear(self, error: OriginError) -> None:
        """Ride out the outage of a link that was working, or raise."""
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        if (
            isinstance(error, ChangedError | NotCachedError)
            or now - self._meter.dropped_at > retry.OUTAGE
            or now - self._failing_since > retry.OUTAGE
        ):
            raise error
        if now >= self._retry_at:
            self._retry_at = now + _RETRY_AFTER
            self._feed.retry()


class StockPump(Pump):
    """For a client that checks no hash: the last bytes wait until the file has passed its own."""

    def guard(self, exposure: Exposure, supply: Supply, resumed_from: bytes) -> None:
        """`resumed_from` is the copy that a resume was allowed on."""
        self._exposure, self._supply, self._resumed_from = exposure, supply, resumed_from
        self._held = b""
        """The bytes before `_at` that have not been sent."""
        self._spoke = time.monotonic()
        self._preview: asyncio.Future[bytes] | None = None
        self._previewed, self._preview_copy = b"", os.urandom(8)
        """Bytes from `_at` on that were sent before their block came."""
        self._is_confirmed = False

    async def _is_over(self) -> bool:
        if not self._is_confirmed:
            return False
        key, copy, exposure = self._file.key, self._feed.copy, self._exposure
        if self._resumed_from != copy and exposure.has(key, self._resumed_from):
            raise DiscardedError(f"The cached copy of {self._file.path} was replaced.", key=key)
        if self._end == self._file.size and exposure.has(key, copy):
            await in_thread(lambda: exposure.clear(key, copy))
        await self._flush(len(self._held))
        return True

    async def _step(self) -> bool:
        if self._at < self._end:
            return await super()._step()
        self._is_confirmed = self._end < self._file.size or self._feed.is_confirmed()
        return self._is_confirmed

    def _may_begin(self, reach: int) -> bool:
        if self._wire.is_started or reach < self._file.size:
            return super()._may_begin(reach)
        # It is all here: if it fails now, it can be fetched again with no one the wiser.
        return self._feed.is_confirmed()

    async def _send(self, view: View, end: int) -> None:
        if self._previewed:
            return await self._check_preview(view, min(end, self._at + len(self._previewed)))
        body_end = end - _IN_HAND
        is_exposed = self._feed.checksums and view.ledger.level(self._at, end) < Level.FILE
        if is_exposed and not self._exposure.has(self._file.key, self._feed.copy):
            await in_thread(lambda: self._exposure.add(self._file.key, self._feed.copy))
        if self._at < body_end:
            await self._flush(len(self._held))
            await super()._send(view, body_end)
            self._spoke = time.monotonic()
        if self._at >= body_end:
            self._held += view.read(self._at, end)
            self._at = end
        self._preview = None

    async def _flush(self, count: int) -> None:
        data, self._held = self._held[:count], self._held[count:]
        await self._wire.write(data)
        start = self._at - len(self._held) - len(data)
        self._on_sent(start, start + len(data))
        self._spoke = time.monotonic()

    async def _wait(self) -> None:
        if time.monotonic() - self._spoke < _QUIET:
            return
        if self._held and (self._at < self._end or len(self._held) > 1):
            if self._wire.is_started:
                await self._flush(1)
        elif self._at < self._end:
            await self._send_preview()

    async def _send_preview(self) -> None:
        """With nothing in hand, ask the origin for a few bytes, ahead of all the blocks queued."""
        if self._preview is None:
            span = self._at, min(self._at + _IN_HAND, self._end - 1)
            self._preview = in_thread(functools.partial(_read, self._supply, self._file, *span))
        if not self._preview.done():
            return
        if not (preview := self._preview.result()):
            self._preview, self._spoke = None, time.monotonic()
        elif self._wire.is_started and (byte := preview[len(self._previewed) :][:1]):
            if not self._previewed:
                await in_thread(lambda: self._exposure.add(self._file.key, self._preview_copy))
            self._previewed, self.has_taken = self._previewed + byte, True
            await self._wire.write(byte)
            self._spoke = time.monotonic()

    async def _check_preview(self, view: View, end: int) -> None:
        """As far as `end`: the rest of what was sent ahead may lie in the next window."""
        key, count = self._file.key, end - self._at
        if view.read(self._at, end) != self._previewed[:count]:
            raise DiscardedError(f"Two reads of {self._file.path} gave different bytes.", key=key)
        if self._feed.checksums:
            await in_thread(lambda: self._exposure.add(key, self._feed.copy))
        if count == len(self._previewed):
            await in_thread(lambda: self._exposure.clear(key, self._preview_copy))
        self._on_sent(self._at, end)
        self._at, self._previewed, self._preview = end, self._previewed[count:], None


def _read(supply: Supply, file: File, start: int, end: int) -> bytes:
    """Empty if the bytes cannot be had cheaply."""
    buffer = memoryview(bytearray(max(end - start, 0)))
    with contextlib.suppress(Error):
        if buffer and not supply.offline:
            revision = supply.snapshot.revision
            reply = supply.origin.read(revision, file, start, end, timeout=retry.SILENCE)
            with contextlib.closing(reply):
                return bytes(buffer[: reply.readinto(buffer)]) if reply.start == start else b""
    return b""
