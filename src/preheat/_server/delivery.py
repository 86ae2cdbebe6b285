"""One reply of a file's bytes: from the store, or while they arrive.

Stock clients check no hash. A download from a file's first byte streams, and its last bytes wait
for the hash. Any other range is sent only from confirmed bytes, and the one that would complete a
client's copy is not given if wrong bytes may lie before it.
"""

import asyncio
import contextlib
import functools
import math
import re
import time
from collections.abc import AsyncIterator, Sequence

from aiohttp import HttpVersion11, web

from preheat import _formats
from preheat._errors import DiscardedError, Error, StoreError
from preheat._http.stock_clients import SKIPS_INTERIM
from preheat._manifest import File, Level
from preheat._origins.server import CACHE_HEADER
from preheat._peers import BLOCKS_HEADER, MOST_BLOCKS, blocks_header
from preheat._server.body import Body, PassingBody, StoredBody, TrueDigests
from preheat._server.fetches import ServedFile
from preheat._server.log import client_of
from preheat._server.proofs import has_hash
from preheat._server.replies import Refusal, refusal_for
from preheat._server.sender import BodySender, ReplyWriter, StockSender
from preheat._server.service import Service
from preheat._server.snapshots import ServedSnapshot, not_here
from preheat._server.threads import finishes, in_thread
from preheat._server.transfer_log import LoggedTransfer
from preheat._spans import Span, Spans
from preheat._transfer import MISMATCHES

# How long the headers wait for a first byte or an error. An origin that refuses connections is
# given up in about 2 s, and Preheat's own clients wait 6.
_START = 2.5
_PEERS = 6.0  # for their word on a resume, after up to 3 s to find which are up
_RANGE = re.compile(r"bytes=\s*([0-9]{0,19})-([0-9]{0,19})\s*", re.IGNORECASE)

# What clients are known to do, by their User-Agent.
_SPLITS_DOWNLOADS = re.compile(r"aria2|axel|lftp", re.IGNORECASE)  # its first request is no range
_HUB_LIBRARY = "hf_hub"  # it never goes on with a download by a closed range


def asked_span(request: web.Request, size: int, etags: tuple[str, ...]) -> Span | None:
    """None for the whole file. A range that cannot be given is refused, lest that be mistaken."""
    text = request.headers.get("Range", "")
    is_current = request.headers.get("If-Range", etags[0]).strip('"') in etags
    if not (text.lower().startswith("bytes") and is_current):
        return None
    first, last = found.groups() if (found := _RANGE.fullmatch(text)) else ("", "")
    start = int(first) if first else max(size - int(last or 0), 0)
    end = min(int(last) + 1, size) if first and last else size
    if start >= end:
        message = f"The file has {size} bytes. Ask for one range of them, as bytes=FIRST-LAST."
        raise Refusal(416, message, "request", {"Content-Range": f"bytes */{size}"})
    return start, end


def describe(response: web.StreamResponse, size: int, span: Span | None) -> None:
    start, end = span or (0, size)
    response.set_status(206 if span else 200)
    response.content_length = end - start
    response.headers["Accept-Ranges"] = "bytes"
    response.headers.popall("Content-Range", None)
    if span:
        response.headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"


def _logged(
    service: Service, request: web.Request, served: ServedSnapshot, via: str
) -> contextlib.AbstractContextManager[LoggedTransfer]:
    return service.core.transfer_log.request("sent", served.source, via=via, **client_of(request))


async def confirm_ahead(
    service: Service, request: web.Request, served: ServedSnapshot, files: Sequence[File], via: str
) -> None:
    """For a reply that says where to get these files: the wait is part of their transfer."""
    with _logged(service, request, served, via) as transfer:
        transfer.paths.update(file.path for file in files)
        await asyncio.gather(*(service.prover.confirm(served, file) for file in files))


class FileDownload:
    """One request for a file's bytes, `via` the api, the swarm, the hub's routes, xet or ollama."""

    def __init__(self, service: Service, request: web.Request, *, via: str) -> None:
        self._service, self._request, self._via = service, request, via
        self._stock = stock = via not in ("api", "swarm")
        self.writer = ReplyWriter(request)
        self._agent = request.headers.get("User-Agent", "")
        self._is_guarded = stock and self._agent.partition("/")[0] != "preheat"
        """Whether its client checks no hash."""
        self._is_open_ended = request.headers.get("Range", "-").rstrip().endswith("-")
        self._began = time.monotonic()
        self._result = "hit"
        """For the metrics. To a client, `peer` is a miss like any other."""
        self._is_relayed = True

    @contextlib.asynccontextmanager
    async def counted(self, served: ServedSnapshot) -> AsyncIterator[None]:
        """Around all that is sent. An error after the headers cuts the connection."""
        metrics = self._service.metrics
        is_impatient = self._stock and self._request.version >= HttpVersion11
        speaks = is_impatient and SKIPS_INTERIM.search(self._agent)
        try:
            with (
                _logged(self._service, self._request, served, self._via) as self._transfer,
                self.writer.kept_alive() if speaks else contextlib.nullcontext(),
            ):
                yield
            await self.writer.start()
            metrics.seconds.labels(self._result).observe(time.monotonic() - self._began)
        except (Error, OSError) as error:
            if not self.writer.is_started:
                raise
            self.writer.cut()
            if isinstance(error, Error):
                metrics.errors[refusal_for(error).kind] += 1
        finally:
            if self.writer.is_started:
                metrics.requests[self._result] += 1

    async def file(
        self, served: ServedSnapshot, file: File, span: Span | None
    ) -> web.StreamResponse:
        """The whole reply, or only its headers to HEAD."""
        response = self.writer.response
        if self._request.method == "HEAD":
            describe(response, file.size, span)
            await self._describe_copy(served, file, span or (0, file.size))
            return response
        async with self.counted(served):
            self._transfer.paths.add(file.path)
            if self._via == "swarm":
                await self._piece(served, file, span)
                return response
            for attempt in range(1, MISMATCHES + 1):
                try:
                    await self._reply(served, file, span)
                    break
                except DiscardedError:
                    if self.writer.is_started or attempt == MISMATCHES:
                        raise
        return response

    async def _piece(self, served: ServedSnapshot, file: File, span: Span | None) -> None:
        """Only what is here, with its digests. It starts no fetch and waits for none."""
        part = span or (0, file.size)
        view = self._service.fetches.view_with(file, part) or await self._view(served, file)
        if view is None or not view.data.has(*part):
            raise not_here(f"This server does not have those bytes of {file.path}.")
        blocks = view.data.blocks(*part)[:MOST_BLOCKS]
        fetchers = served.route.fetchers(file) if served.route else {}
        self.writer.response.headers[BLOCKS_HEADER] = blocks_header(blocks, fetchers)
        describe(self.writer.response, file.size, span)
        await self._send(served, file, part, view, Spans([part]))

    async def _describe_copy(self, served: ServedSnapshot, file: File, span: Span) -> None:
        headers = self.writer.response.headers
        if not self._stock:
            view = await self._view(served, file)
            headers[CACHE_HEADER] = "hit" if view and view.data.has(*span) else "miss"
        elif file.key in self._service.sent.wrong and "llama" in self._agent:
            # Its resume would be refused for ever, but on this it starts afresh.
            headers["Accept-Ranges"] = "none"

    async def part(self, served: ServedSnapshot, file: File, span: Span) -> None:
        """One part of a longer body."""
        view = await self._view(served, file)
        await self._send(served, file, span, view, _present(view, span))

    async def confirmed_part(self, served: ServedSnapshot, file: File, span: Span) -> None:
        """The same, of confirmed bytes only: it waits until the file has passed its hash."""
        view, truth = await self._view(served, file), None
        present = _present(view, span)
        if not _is_confirmed(view, span):
            truth = await self._service.prover.confirm(served, file)
            view = await self._view(served, file)
        self._is_guarded = truth is not None
        await self._send(served, file, span, view, present, truth)

    async def _reply(self, served: ServedSnapshot, file: File, span: Span | None) -> None:
        service, (start, end) = self._service, span or (0, file.size)
        view = await self._view(served, file)
        present = _present(view, (0, file.size))
        is_cached = present.covers(0, file.size)
        truth: TrueDigests | None = None
        if self._is_guarded and file.size and await has_hash(served, file, is_cached=is_cached):
            streams = not start and self._is_open_ended and not _SPLITS_DOWNLOADS.match(self._agent)
            completes = start > 0 and end == file.size
            may_be_wrong = completes and (service.sent.has(file.key) or service.options.peers)
            if may_be_wrong or not (streams or _is_confirmed(view, (start, end))):
                if view and view.is_proven:
                    truth = await in_thread(view.digests)
                else:
                    truth = await service.prover.prove(served, served.peered, file)
                    view = await self._view(served, file)
                if completes:
                    await self._check_start(served, file, start, truth)
        else:
            self._is_guarded = False
        describe(self.writer.response, file.size, span)
        await self._send(served, file, span or (0, file.size), view, present, truth)

    @property
    def _program(self) -> str:
        return client_of(self._request)["program"] or "-"

    async def _check_start(
        self, served: ServedSnapshot, file: File, start: int, truth: TrueDigests
    ) -> None:
        """Refuse if the client's bytes before `start` may be wrong.

        The whole file is no answer to a range: some clients would append it to what they have.
        """
        sent, all_told = self._service.sent, True
        blocks = await in_thread(lambda: sent.of(file.key))
        if self._service.options.peers:
            asked = in_thread(lambda: sent.of_peers(served.source, file.key))
            theirs, all_told = asked.result() if await finishes(asked, _PEERS) else ([], False)
            blocks += theirs
        misled = {it.program for it in blocks if it.offset < start and it.is_wrong(truth)}
        if misled if self._is_open_ended else self._program in misled - {_HUB_LIBRARY}:
            why = "bytes that went out before the file's hash was known have proved wrong"
        elif self._is_open_ended and not all_told:
            why = "a peer of this server, which could have sent it, does not answer"
        else:
            return
        raise Refusal(
            409,
            f"The part of {file.path} that this client has may be wrong: {why}. Delete the partial "
            "file if one was kept (its name may end in .incomplete or .downloadInProgress), and "
            "download it from its first byte.",
            "integrity",
        )

    async def _view(self, served: ServedSnapshot, file: File) -> ServedFile | None:
        sent = self._service.sent

        def look() -> ServedFile | None:
            view = ServedFile.of(served.direct, file)
            if view and view.is_proven and sent.has(file.key) and file.key not in sent.wrong:
                sent.settle(file.key, view.digests())
            return view

        return await in_thread(look) if file.size else None

    async def _send(
        self,
        served: ServedSnapshot,
        file: File,
        span: Span,
        view: ServedFile | None,
        present: Spans,
        truth: TrueDigests | None = None,
    ) -> None:
        """`present` is what was cached when it was asked for. No block goes out against `truth`."""
        service, (start, end) = self._service, span
        if not present.covers(*span):
            self._result = "miss"
        if not self.writer.is_started:
            self.writer.response.headers[CACHE_HEADER] = "hit" if self._result == "hit" else "miss"
        if _formats.is_weights(file.path) and (self._stock or self._result == "miss"):
            service.note(served, file, (self._request.remote or "?") if self._stock else "")
        on_sent = functools.partial(self._count, served, file, present)
        if start == end:
            return
        is_here = view is not None and view.data.has(*span)
        if view and is_here and (not self._is_guarded or _is_confirmed(view, span)):
            with self._transfer.moving():
                while start < end:
                    before, start = start, await self.writer.send(view, start, end)
                    on_sent(before, start)
            return
        service.fetches.refuse_if_spoilt(file)
        start_by = math.inf if self._stock else self._began + _START
        given = service.fetches, served, served.peered, file, span
        # The store has not checked what it would fetch now, so a range with `truth` passes it by.
        for is_passing in (True,) if truth else (False, True):
            known = (truth or service.prover.of_passing.get(file.key)) if is_passing else None
            hashed = self._is_guarded and not known
            body: Body = (
                PassingBody(*given, hashed=hashed, truth=known)
                if is_passing
                else StoredBody(*given, hashed=hashed)
            )
            sender = (StockSender if self._stock else BodySender)(
                body, span, served.core.meter, self.writer, start_by, on_sent, self._transfer
            )
            if hashed and isinstance(sender, StockSender):
                sender.on_unconfirmed = lambda it: service.sent.add(file.key, it, self._program)
            try:
                with contextlib.closing(body):
                    await sender.run()
            except StoreError:
                if is_passing or sender.has_taken:
                    raise
            else:
                if hashed:
                    service.prover.passed(file, body)
                return

    def _count(
        self, served: ServedSnapshot, file: File, present: Spans, start: int, end: int
    ) -> None:
        metrics, size, relayed = self._service.metrics, end - start, 0
        if misses := self._service.prover.take_misses(file, (start, end)):
            present = present - misses
        cached = sum(high - low for low, high in present.within(start, end))
        if fetched := size - cached:
            if served.route:
                relayed = (Spans(present.gaps(start, end)) & served.route.taken(file)).size
            self._result = "peer" if relayed == fetched and self._is_relayed else "miss"
            self._is_relayed = self._result == "peer"
        metrics.served.update(hit=cached, peer=relayed, miss=fetched - relayed)
        metrics.pieces_sent += size * (self._via == "swarm")
        coder = self.writer.encoder
        wire, deltas = (coder.last_wire, coder.last_deltas) if coder else (size, 0)
        parts = {"cache": cached, "origin": fetched - relayed, "peers": relayed, "deltas": deltas}
        self._transfer.count(file.path, size, wire, parts)


def _present(view: ServedFile | None, span: Span) -> Spans:
    return Spans(view.data.present.within(*span) if view else ())


def _is_confirmed(view: ServedFile | None, span: Span) -> bool:
    return view is not None and view.data.level(*span) >= Level.FILE
