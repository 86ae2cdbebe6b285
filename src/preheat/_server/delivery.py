"""One reply of a file's bytes: from the store, or while they arrive."""

import contextlib
import functools
import re
import time
from collections.abc import AsyncIterator

from aiohttp import web

from preheat import _formats
from preheat._errors import DiscardedError, Error, StoreError, warn
from preheat._manifest import File
from preheat._origins.server import CACHE_HEADER
from preheat._server.feeds import Feed, Kept, Passing
from preheat._server.pump import Pump, StockPump
from preheat._server.replies import Refusal, refusal_for
from preheat._server.served import Served
from preheat._server.service import Service
from preheat._server.threads import finishes, in_thread
from preheat._server.view import View
from preheat._server.wire import Wire
from preheat._spans import Span, Spans
from preheat._transfer import Work, retry

# How long the headers wait for a first byte or an error. An origin that refuses connections is
# given up in about 2 s; stock clients wait 10 s, and Preheat's own 6.
_STOCK_START, _START = 4.0, 2.5
_PEERS = 2.0  # for their word on a resume, out of the time that the headers wait
_RANGE = re.compile(r"bytes=\s*([0-9]{0,19})-([0-9]{0,19})\s*", re.IGNORECASE)


def asked_span(request: web.Request, size: int, etags: tuple[str, ...]) -> Span | None:
    """None for the whole file, which also answers several ranges or one that cannot be read."""
    found = _RANGE.fullmatch(request.headers.get("Range", ""))
    if not found or not any(found.groups()):
        return None
    if request.headers.get("If-Range", etags[0]).strip('"') not in etags:
        return None
    first, last = found.groups()
    if first and last and int(last) < int(first):
        return None
    start = int(first) if first else max(size - int(last), 0)
    if start >= size:
        headers = {"Content-Range": f"bytes */{size}"}
        raise Refusal(416, f"The file has {size} bytes.", "request", headers)
    return start, min(int(last) + 1, size) if first and last else size


def describe(response: web.StreamResponse, size: int, span: Span | None) -> None:
    start, end = span or (0, size)
    response.set_status(206 if span else 200)
    response.content_length = end - start
    response.headers["Accept-Ranges"] = "bytes"
    response.headers.popall("Content-Range", None)
    if span:
        response.headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"


class Delivery:
    """A `stock` client checks no hash and gives up soon. Preheat's own does neither."""

    def __init__(self, service: Service, request: web.Request, *, stock: bool) -> None:
        self._service, self._request, self._stock = service, request, stock
        self.wire = Wire(request)
        self._began = time.monotonic()
        self._result = "hit"
        """For the metrics. To a client, `peer` is a miss like any other."""

    @contextlib.asynccontextmanager
    async def counted(self) -> AsyncIterator[None]:
        """Around all that is sent. An error after the headers cuts the connection."""
        metrics = self._service.metrics
        try:
            yield
            await self.wire.start()
            metrics.seconds.labels(self._result).observe(time.monotonic() - self._began)
        except (Error, OSError) as error:
            if not self.wire.is_started:
                raise
            self.wire.cut()
            if isinstance(error, Error):
                metrics.errors[refusal_for(error).kind] += 1
                warn(f"A reply was cut short. {error}")
        finally:
            if self.wire.is_started:
                metrics.requests[self._result] += 1

    async def file(self, served: Served, file: File, span: Span | None) -> web.StreamResponse:
        """The whole reply, or only its headers to HEAD."""
        response = self.wire.response
        if self._request.method == "HEAD":
            describe(response, file.size, span)
            await self._describe_copy(served, file, span or (0, file.size))
            return response
        async with self.counted():
            for attempt in range(1, retry.MISMATCHES + 1):
                view = await self._view(served, file)
                is_resume = self._stock and span is not None and span[0] and span[1] == file.size
                if is_resume and not await self._may_resume(served, file, view):
                    span, is_resume = None, False
                describe(response, file.size, span)
                try:
                    await self._send(served, file, span or (0, file.size), view, bool(is_resume))
                    break
                except DiscardedError:
                    if self.wire.is_started or attempt == retry.MISMATCHES:
                        raise
        return response

    async def _describe_copy(self, served: Served, file: File, span: Span) -> None:
        headers, exposure = self.wire.response.headers, self._service.exposure
        if not self._stock:
            view = await self._view(served, file)
            headers[CACHE_HEADER] = "hit" if view and view.ledger.present.covers(*span) else "miss"
        elif not exposure.may_resume(file.key):
            view = await self._view(served, file)
            if not exposure.may_resume(file.key, view.generation if view else b""):
                # Older llama.cpp never gets past a 200 to a resume, but on this it starts afresh.
                headers["Accept-Ranges"] = "none"

    async def _may_resume(self, served: Served, file: File, view: View | None) -> bool:
        service = self._service
        if not service.exposure.may_resume(file.key, view.generation if view else b""):
            return False
        if not service.options.peers:
            return True
        asked = in_thread(lambda: service.home.peers.vouch_for(served.source, file.key))
        return await finishes(asked, _PEERS) and asked.result()

    async def part(self, served: Served, file: File, span: Span) -> None:
        """One piece of a longer body."""
        await self._send(served, file, span, await self._view(served, file), False)

    async def _view(self, served: Served, file: File) -> View | None:
        def look() -> View | None:
            view = View.of(served.home.store, file)
            if view and view.is_proven:
                self._service.exposure.clear(file.key, view.generation)
            return view

        return await in_thread(look) if file.size else None

    async def _send(
        self, served: Served, file: File, span: Span, view: View | None, is_resume: bool
    ) -> None:
        service, (start, end) = self._service, span
        present = Spans(view.ledger.present.within(*span) if view else ())
        if not present.covers(*span):
            self._result = "miss"
        if not self.wire.is_started:
            self.wire.response.headers[CACHE_HEADER] = "hit" if self._result == "hit" else "miss"
        if _formats.is_weights(file.path) and (self._stock or self._result == "miss"):
            service.note(served, file, (self._request.remote or "?") if self._stock else "")
        on_sent = functools.partial(self._count, served, file, present)
        if start == end:
            return
        if view and present.covers(*span) and await self._needs_no_check(served, file, view):
            while start < end:
                before, start = start, await self.wire.send(view, start, end)
                on_sent(before, start)
            return
        service.fills.refuse_if_spoilt(file)
        supply = served.peered if self._stock else served.direct
        start_by = self._began + (_STOCK_START if self._stock else _START)
        whole = self._stock and end == file.size
        for kind in (Kept, Passing):
            feed: Feed = kind(service.fills, served, supply, file, span, whole=whole)
            pump = (StockPump if self._stock else Pump)(
                self.wire, feed, file, span, served.home.meter, start_by, on_sent
            )
            if isinstance(pump, StockPump):
                pump.guard(service.exposure, supply, view.generation if view and is_resume else b"")
            try:
                return await pump.run()
            except StoreError:
                if kind is Passing or pump.has_taken:
                    raise
            finally:
                feed.close()

    async def _needs_no_check(self, served: Served, file: File, view: View) -> bool:
        if not self._stock or view.is_proven:
            return True
        if file.checksum:
            return False

        def has_hash() -> bool:
            with contextlib.closing(served):
                return bool(served.layout(file, served.direct, Work()).checksums)

        return not await in_thread(has_hash)

    def _count(self, served: Served, file: File, present: Spans, start: int, end: int) -> None:
        sent = self._service.metrics.served
        cached = sum(high - low for low, high in present.within(start, end))
        sent["hit"] += cached
        if fetched := end - start - cached:
            is_relayed = self._stock and served.route and served.route.is_giving(file)
            self._result = "peer" if is_relayed else "miss"
            sent[self._result] += fetched
