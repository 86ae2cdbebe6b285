"""The routes, and what is done around every request."""

import asyncio
import functools
import time
from importlib.resources import files

import msgspec
from aiohttp import web

from preheat._errors import Error, warn
from preheat._origins.server import API, PENDING, Health
from preheat._server import api, hub, status
from preheat._server.access import IS_PUBLIC
from preheat._server.changes import Changes
from preheat._server.replies import Handler, Refusal, json_reply, refusal_for
from preheat._server.sent import SentReply
from preheat._server.service import Service
from preheat._server.snapshots import PendingError
from preheat._server.threads import in_thread

MAX_JSON = 4 << 20  # a list of 20,000 files
_CORS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Expose-Headers": "Accept-Ranges, Content-Length, Content-Range, ETag, Link, "
    "X-Error-Code, X-Error-Message, X-Preheat-Cache, X-Preheat-Digest, X-Repo-Commit",
}
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, HEAD",
    "Access-Control-Allow-Headers": "Authorization, Cache-Control, If-None-Match, If-Range, Range",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Max-Age": "7200",
}


class App:
    """The aiohttp application, and its connections."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.changes = Changes(service)
        self.active: dict[object, asyncio.Task[object] | None] = {}
        """The task of each connection that is being answered."""
        self.last_active: dict[object, float] = {}
        self.web = web.Application(middlewares=[self._around], client_max_size=MAX_JSON)
        self.web.on_response_prepare.append(_add_headers)
        router = self.web.router
        router.add_get("/healthz", self._health)
        router.add_get("/metrics", self._metrics)
        router.add_get("/preheat.js", _module)
        router.add_options("/preheat.js", _module)
        router.add_get("/", functools.partial(status.page, service))
        for route in (api.snapshot, api.file, api.manifest, api.layer, api.models, api.demand):
            router.add_get(f"/v{API}/{route.__name__}", functools.partial(route, service))
        for route in (api.snapshot, api.file, api.manifest, api.layer):
            router.add_options(
                f"/v{API}/{route.__name__}", functools.partial(api.preflight, service)
            )
        router.add_get(f"/v{API}/sent", self._sent)
        router.add_post(f"/v{API}/uses", functools.partial(api.uses, service))
        for method, path, handler in self.changes.routes():
            router.add_route(method, f"/v{API}/{path}", handler)
        router.add_route("*", r"/{path:[\s\S]*}", functools.partial(hub.answer, service))

    @web.middleware
    async def _around(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self.active[request.protocol] = asyncio.current_task()
        try:
            response = await self._answer(request, handler)
            if self._service.is_draining:
                response.force_close()
            return response
        finally:
            self.active.pop(request.protocol, None)
            self.last_active[request.protocol] = time.monotonic()

    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            await self._service.access.identify(request)
            return await handler(request)
        except PendingError:
            return json_reply({"pending": True}, status=PENDING, headers={"Retry-After": "0"})
        except Refusal as error:
            refusal = error
        except Error as error:
            refusal = refusal_for(error)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            refusal = Refusal(400, f"Cannot read the request: {error}.", "request")
        except web.HTTPRequestEntityTooLarge:
            refusal = Refusal(413, f"A JSON body may have {MAX_JSON:,} bytes at most.", "request")
        except (ConnectionError, TimeoutError):
            refusal = Refusal(408, "The request's body stopped arriving.", "request")
        except Exception:
            self._service.metrics.errors["internal"] += 1
            raise
        # Clients probe for optional files all the time, which is no error of anyone's.
        if refusal.headers.get("X-Error-Code") != "EntryNotFound":
            self._service.metrics.errors[refusal.kind] += 1
        if refusal.status >= 500:
            warn(str(refusal))
        return refusal.reply()

    async def _health(self, request: web.Request) -> web.Response:
        is_draining = self._service.is_draining
        health = Health("draining" if is_draining else "ok", self._service.core.id, [API])
        return json_reply(health, status=503 if is_draining else 200)

    async def _sent(self, request: web.Request) -> web.Response:
        api.admitted(self._service, request, api.parameter(request, "source"))
        blocks = await in_thread(lambda: self._service.sent.of(api.parameter(request, "key")))
        return json_reply(SentReply(not blocks, blocks))

    async def _metrics(self, request: web.Request) -> web.Response:
        body = await in_thread(self._service.metrics.render)
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4"})


async def _module(request: web.Request) -> web.Response:
    request[IS_PUBLIC] = True
    body = (files("preheat._server") / "static" / "preheat.js").read_bytes()
    return web.Response(body=body, content_type="text/javascript", charset="utf-8")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    headers = response.headers
    headers.update({"Server": "preheat", "X-Content-Type-Options": "nosniff"})
    headers.setdefault("Cache-Control", "no-cache" if IS_PUBLIC in request else "private, no-cache")
    if IS_PUBLIC in request:
        headers.update(_CORS | _PREFLIGHT if request.method == "OPTIONS" else _CORS)
