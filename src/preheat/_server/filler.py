"""`/v1/filler`: bytes that mean nothing, by which a client times its link to this server."""

import functools
import os

from aiohttp import web

from preheat._diagnosis.sampling import FILLER_SIZE
from preheat._server.delivery import asked_span, describe
from preheat._server.log import client_of
from preheat._server.sender import ReplyWriter
from preheat._server.service import Service

_CHUNK = 256 << 10  # a slow client's connection holds that much memory


@functools.cache
def _noise() -> bytes:
    """Which no tunnel on the way can compress."""
    return os.urandom(_CHUNK)


async def filler(service: Service, request: web.Request) -> web.StreamResponse:
    if not (service.access.is_trusted(request) or service.options.public):
        raise service.access.denial()
    writer, span = ReplyWriter(request), asked_span(request, FILLER_SIZE, ("",))
    describe(writer.response, FILLER_SIZE, span)
    writer.response.headers["Cache-Control"] = "no-store"
    start, end = span or (0, FILLER_SIZE)
    try:
        with (
            service.core.transfer_log.request("sent", "filler", **client_of(request)) as transfer,
            transfer.moving(),
        ):
            for at in range(start, end, _CHUNK) if request.method == "GET" else ():
                await writer.write(data := _noise()[: end - at])
                transfer.count("filler", len(data), len(data), {})
    except (ConnectionError, TimeoutError):  # a client leaves once it has timed enough, or stalls
        writer.cut()
    return writer.response
