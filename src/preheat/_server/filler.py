"""`/v1/filler`: bytes that mean nothing, by which a client times its link to this server."""

import contextlib
import functools
import os

from aiohttp import web

from preheat._diagnosis.sampling import FILLER_SIZE
from preheat._server.delivery import asked_span, describe
from preheat._server.service import Service

_CHUNK = 1 << 20


@functools.cache
def _noise() -> memoryview:
    """Which no tunnel on the way can compress."""
    return memoryview(os.urandom(_CHUNK))


async def filler(service: Service, request: web.Request) -> web.StreamResponse:
    if not (service.access.is_trusted(request) or service.options.public):
        raise service.access.denial()
    response, span = web.StreamResponse(), asked_span(request, FILLER_SIZE, ("",))
    describe(response, FILLER_SIZE, span)
    response.headers["Cache-Control"] = "no-store"
    start, end = span or (0, FILLER_SIZE)
    with contextlib.suppress(ConnectionError):  # a client leaves once it has timed enough
        await response.prepare(request)
        for at in range(start, end, _CHUNK) if request.method == "GET" else ():
            await response.write(_noise()[: end - at])
    return response
