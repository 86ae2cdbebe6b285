"""Moves a body to a client, at the pace of the slower."""

import asyncio
import time
from collections.abc import Callable

from preheat._errors import ChangedError, NotCachedError, OriginError
from preheat._manifest import Block, Level
from preheat._server.body import Body
from preheat._server.meter import Meter
from preheat._server.threads import in_thread
from preheat._server.view import View
from preheat._server.wire import Wire
from preheat._spans import Span
from preheat._transfer import retry

_FIRST_POLL, _LAST_POLL = 0.002, 0.05
# Stock clients give up after 10 s of silence, and a block can take longer. So some bytes are kept
# in hand, and one is sent whenever the line has been quiet for a while.
_IN_HAND = 256
_QUIET = 1.5
_RETRY_AFTER = 0.5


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

    async def _take(self, view: View, end: int) -> None:
        self._at = end

    async def _wait(self) -> None:
        """There is nothing to take just now."""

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
            self._body.retry()


class BodySender(BodyReader):
    """For Preheat's own API, whose clients check what they get, and ask if the server is alive."""

    def __init__(
        self,
        body: Body,
        span: Span,
        meter: Meter,
        wire: Wire,
        start_by: float,
        on_sent: Callable[[int, int], object],
    ) -> None:
        """The headers go out by the time `start_by`, with or without a byte."""
        super().__init__(body, span, meter)
        self._wire, self._start_by, self._on_sent = wire, start_by, on_sent
        self.has_taken = False
        """Whether any byte has been sent, or set aside to be."""

    def _may_take(self, reach: int) -> bool:
        """An error reply says more than a short body, so wait to see that the rest is coming."""
        return self._wire.is_started or reach == self._end or self._body.is_moving()

    async def _take(self, view: View, end: int) -> None:
        self.has_taken = True
        start, self._at = self._at, await self._wire.send(view, self._at, end)
        self._on_sent(start, self._at)

    async def _wait(self) -> None:
        if time.monotonic() >= self._start_by:
            await self._wire.start()


class StockSender(BodySender):
    """For the hub's protocol: the line is never quiet, and the last bytes wait for the hash."""

    on_unconfirmed: Callable[[list[Block]], object] | None = None
    """Called on a thread, before any byte of these blocks is sent."""
    _held = b""
    """The bytes before `_at` that have not been sent."""
    _spoke = 0.0
    _reported_to = 0

    async def run(self) -> None:
        await super().run()
        await self._flush(len(self._held))

    def _may_take(self, reach: int) -> bool:
        if self._wire.is_started or reach < self._end:
            return super()._may_take(reach)
        # It is all here: if it fails now, it can be fetched again with no one the wiser.
        return self._body.is_confirmed()

    async def _take(self, view: View, end: int) -> None:
        self.has_taken, start = True, max(self._at, self._reported_to)
        if (report := self.on_unconfirmed) and self._body.checksums and start < end:
            if view.data.level(start, end) < Level.FILE:
                await in_thread(lambda: report(view.data.blocks(start, end)))
            self._reported_to = end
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
        await self._wire.write(data)
        start = self._at - len(self._held) - len(data)
        self._on_sent(start, start + len(data))
        self._spoke = time.monotonic()

    async def _wait(self) -> None:
        is_due = self._wire.is_started and time.monotonic() - self._spoke >= _QUIET
        if is_due and len(self._held) > (self._at == self._end):
            await self._flush(1)
        await super()._wait()
