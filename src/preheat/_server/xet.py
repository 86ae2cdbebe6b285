"""Xet, by which the hub's clients download a file over many connections, and any over 50 GB.

A client gets a token for a commit, asks which *terms* make up a file, and gets each term from a
URL, as a range of a *xorb*. Here each term is a xorb of its own, framed as it is sent.

hf_xet checks nothing, and may ask any server for any term at any time. So it is given confirmed
bytes only, and a file that is still to be fetched is left to the plain route, which streams.
"""

import asyncio
import re
import time
import weakref
from collections.abc import Sequence

from aiohttp import web
from blake3 import blake3

from preheat._errors import Error, IntegrityError
from preheat._http.stock_clients import MOST_WITHOUT_XET
from preheat._manifest import File
from preheat._origins import Source
from preheat._server import links
from preheat._server.delivery import FileDownload, asked_span, confirm_ahead, describe
from preheat._server.fetches import ServedFile
from preheat._server.origins import repo_path
from preheat._server.replies import Refusal, json_reply, slow_json_reply
from preheat._server.sender import ReplyWriter
from preheat._server.service import Service
from preheat._server.snapshots import ServedSnapshot
from preheat._server.threads import in_thread
from preheat._spans import Span

_CHUNK = 128 << 10  # the largest that clients take
_CHUNK_HEADER = 8
_TERM = 16 << 20  # a request each, and a client holds each in memory
_LEAST_OFFERED = 4 * _TERM  # clients begin with four connections
_LIFE = 3600  # seconds, of a token and of a URL. Clients renew both
_LISTING_WAIT = 10.0
_Listing = asyncio.Future[Sequence[File] | None]


def _hash_of(file: File, *span: int) -> str:
    """Clients keep files and xorbs under these names, so each has to mean one content."""
    return blake3(f"xet {file.key} {span}".encode()).hexdigest()


async def offer(
    service: Service, request: web.Request, served: ServedSnapshot, file: File
) -> dict[str, str]:
    """The headers that tell huggingface_hub to get this file by Xet, or none."""
    if request.method != "HEAD" or "hf_hub/" not in request.headers.get("User-Agent", ""):
        return {}
    if file.size <= MOST_WITHOUT_XET:
        # Among peers, each server that a connection reached would want all of the file first.
        may_gain = file.size >= _LEAST_OFFERED and not service.options.peers
        # hf_xet has a TLS of its own, which may not trust the authority that its caller does.
        if not may_gain or request.secure or not links.is_own_url_certain(request):
            return {}
        if not await in_thread(lambda: served.state(file, checked=False).has()):
            return {}
    route = repo_path(served.source, f"xet-read-token/{served.snapshot.revision}")
    url = f"{links.own_url(request)}/api/{route}"
    return {"X-Xet-Hash": _hash_of(file), "X-Xet-Refresh-Route": url}


async def token(service: Service, request: web.Request, source: Source, _: str) -> web.Response:
    served, until = (await service.snapshots.find(source)).served, int(time.time()) + _LIFE
    url, grant = (
        f"{links.own_url(request)}/xet",
        links.sign(service, "xet-token", served.source, "", until),
    )
    headers = {
        "X-Xet-Cas-Url": url,
        "X-Xet-Access-Token": grant,
        "X-Xet-Token-Expiration": str(until),
    }
    return json_reply({"casUrl": url, "accessToken": grant, "exp": until}, headers=headers)


def _framed_size(size: int) -> int:
    return size + -(-size // _CHUNK) * _CHUNK_HEADER


def reconstruction(file: File, span: Span, url: str) -> dict[str, object]:
    """In the forms of both versions: each kind of client skips the other's."""
    terms, first, second = [], {}, {}
    for start in range(*span, _TERM):
        size = min(_TERM, span[1] - start)
        name, link = _hash_of(file, start, size), f"{url}/{start}-{start + size}"
        chunks = {"start": 0, "end": -(-size // _CHUNK)}
        framed = {"start": 0, "end": _framed_size(size) - 1}
        terms.append({"hash": name, "unpacked_length": size, "range": chunks})
        first[name] = [{"url": link, "range": chunks, "url_range": framed}]
        second[name] = [{"url": link, "ranges": [{"chunks": chunks, "bytes": framed}]}]
    return {"offset_into_first_range": 0, "terms": terms, "fetch_info": first, "xorbs": second}


def term_span(text: str, size: int) -> Span:
    found = re.fullmatch(r"([0-9]{1,19})-([0-9]{1,19})", text)
    start, end = map(int, found.groups()) if found else (0, 0)
    if not start < end <= min(size, start + _TERM):
        raise Refusal(404, "The file has no such term.", "not_found")
    return start, end


class XorbWriter(ReplyWriter):
    """Writes `size` bytes as a xorb: in chunks, each behind its header."""

    def __init__(self, request: web.Request, size: int) -> None:
        super().__init__(request)
        self._size = size
        self._done = self._chunk_end = 0

    async def _room(self) -> int:
        """What is left of this chunk, or of the next one, which it begins."""
        if self._done == self._chunk_end:
            size = min(_CHUNK, self._size - self._done)
            self._chunk_end += size
            # A version and the stored size; a compression scheme and the true size.
            await super().write(2 * (b"\0" + size.to_bytes(3, "little")))
        return self._chunk_end - self._done

    async def write(self, data: bytes) -> None:
        while data:
            room = await self._room()
            await super().write(data[:room])
            self._done, data = self._done + len(data[:room]), data[room:]

    async def send(self, view: ServedFile, start: int, end: int) -> int:
        end, before = min(end, start + await self._room()), self._done
        stop = await super().send(view, start, end)  # it may go by `write`
        self._done = before + stop - start
        return stop


class XetRoutes:
    """What hf_xet asks for once it has a token."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._listings: weakref.WeakKeyDictionary[ServedSnapshot, _Listing]
        self._listings = weakref.WeakKeyDictionary()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(
                r"/xet/{route:(v[12]/)?reconstructions?}/{hash}",
                self._reconstruction,
                allow_head=False,
            ),
            web.get("/xet/data/{grant}/{term}", self._term, allow_head=False),
        ]

    async def _reconstruction(self, request: web.Request) -> web.StreamResponse:
        service = self._service
        grant = request.headers.get("Authorization", "").partition(" ")[2]
        source, _ = links.admit(service, request, grant, "xet-token")
        served = (await service.snapshots.find(source)).served
        file = await self._file(served, request.match_info["hash"])
        span = asked_span(request, file.size, ("",)) or (0, file.size)
        root = links.own_url(request)

        async def plan() -> dict[str, object]:
            try:
                await confirm_ahead(service, request, served, [file], "xet")
            except IntegrityError as error:
                raise _final(error) from None
            link = links.sign(
                service, "xet-data", served.source, file.key, int(time.time()) + _LIFE
            )
            return await in_thread(lambda: reconstruction(file, span, f"{root}/xet/data/{link}"))

        # The wait is here because only this reply can be drawn out: hf_xet gives each 5 minutes.
        return await slow_json_reply(request, plan())

    async def _file(self, served: ServedSnapshot, name: str) -> File:
        """By this server's name for it, or by the hub's, which a client may have had from there."""
        files = served.snapshot.files
        if found := await in_thread(lambda: [f for f in files if name in (f.xet, _hash_of(f))]):
            return found[0]
        if self._service.snapshots.is_on_hub(served.source):  # it may have been listed without them
            listing = self._listings.get(served)
            if listing is None or (listing.done() and listing.exception()):
                origin, commit = served.core.origin(served.source), served.snapshot.revision
                listing = in_thread(
                    lambda: origin.list(commit, recursive=True, timeout=_LISTING_WAIT)
                )
                self._listings[served] = listing
            for listed in await asyncio.shield(listing) or ():
                if listed.xet == name and listed.path in served.files:
                    return served.files[listed.path]
        message = f"{served.source} has no file of that Xet hash. Set HF_HUB_DISABLE_XET=1."
        raise Refusal(404, message, "not_found")

    async def _term(self, request: web.Request) -> web.StreamResponse:
        service = self._service
        source, key = links.admit(service, request, request.match_info["grant"], "xet-data")
        served = (await service.snapshots.find(source)).served
        if (file := next((it for it in served.snapshot.files if it.key == key), None)) is None:
            raise Refusal(404, f"{served.source} has no such file.", "not_found")
        start, end = term_span(request.match_info["term"], file.size)
        size = _framed_size(end - start)
        if (asked := asked_span(request, size, ("",))) not in (None, (0, size)):
            raise Refusal(416, "Ask for all of a term.", "request")
        reply = FileDownload(service, request, via="xet")
        reply.writer = XorbWriter(request, end - start)
        describe(reply.writer.response, size, asked)
        try:
            async with reply.counted(served):
                await reply.confirmed_part(served, file, (start, end))
        except IntegrityError as error:
            raise _final(error) from None
        return reply.writer.response


def _final(error: Error) -> Refusal:
    """hf_xet shows no message, and would try again for many minutes after a 502."""
    return Refusal(409, str(error), "integrity")
