"""A server's life: its routes, what is done around every request, housekeeping and draining."""

import asyncio
import contextlib
import ctypes
import functools
import gc
import platform
import resource
import signal
import socket
import ssl
import time
from collections.abc import Callable
from importlib import import_module
from importlib.resources import files

import msgspec
from aiohttp import web

import preheat
from preheat._errors import Error, UsageError
from preheat._http.urls import Place, place_of
from preheat._origins import hub_settings
from preheat._origins.group import GREETING
from preheat._origins.server import API, PENDING, Health
from preheat._server import api, hub, members, status
from preheat._server.access import IS_PUBLIC
from preheat._server.changes import WriteRoutes
from preheat._server.fetches import ServedFile
from preheat._server.filler import filler
from preheat._server.log import Size, log, logging_to_stderr
from preheat._server.ollama import OllamaRoutes
from preheat._server.options import ServerOptions, is_loopback
from preheat._server.proofs import SentReply
from preheat._server.replies import Handler, Refusal, json_reply, refusal_for
from preheat._server.service import Service
from preheat._server.snapshots import PendingError
from preheat._server.threads import in_thread
from preheat._server.xet import XetRoutes
from preheat._system import disk, network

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
_DRAIN = 25.0  # Kubernetes kills a pod 30 s after it has asked it to stop
_IDLE = 75.0  # longer than clients keep an idle connection, so that they are the ones to close it
_TICK = 1.0
_BACKLOG = 1024
_DESCRIPTORS = 65536
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
# Frames, and a member's pieces, are smaller: fresh pages for each cost half as much as making it.
_MALLOC = {_M_MMAP_THRESHOLD: 320 << 10, _M_TRIM_THRESHOLD: 2 << 20}
_MEMBER_MALLOC = {_M_MMAP_THRESHOLD: 4 << 20, _M_TRIM_THRESHOLD: 16 << 20, _M_ARENA_MAX: 2}


class App:
    """The aiohttp application, and its connections."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.changes = WriteRoutes(service)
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
        router.add_get(f"/v{API}/filler", functools.partial(filler, service))
        router.add_get(GREETING, self._greet)
        router.add_get(f"/v{API}/members", functools.partial(status.members, service))
        router.add_get(f"/v{API}/sent", self._sent)
        for route in (api.uses, members.notes, members.fetches):
            router.add_post(f"/v{API}/{route.__name__}", functools.partial(route, service))
        for method, path, handler in self.changes.routes():
            router.add_route(method, f"/v{API}/{path}", handler)
        router.add_routes([*XetRoutes(service).routes(), *OllamaRoutes(service).routes()])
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
        self._service.refused(request, refusal)
        return refusal.reply()

    async def _health(self, request: web.Request) -> web.Response:
        is_draining = self._service.is_draining
        health = Health("draining" if is_draining else "ok", self._service.core.id, [API])
        return json_reply(health, status=503 if is_draining else 200)

    async def _greet(self, request: web.Request) -> web.Response:
        return self._service.access.greet(self._service.core.id, request)

    async def _sent(self, request: web.Request) -> web.Response:
        api.requested_source(self._service, request)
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


def serve(options: ServerOptions, on_ready: Callable[[Service, str], object]) -> None:
    """Until SIGTERM or SIGINT. `on_ready` is given the URL once the server listens."""
    _raise_descriptor_limit()
    _return_freed_memory(is_member=bool(options.peers))
    if options.peers:
        for name in ("_codec", "_http.connections"):  # or the first pieces would wait for these
            import_module(f"preheat.{name}")
        gc.freeze()  # each collection would walk all those modules
    with logging_to_stderr(as_json=options.logs_json, tokens=(options.token, options.write_token)):
        asyncio.run(_serve(options, on_ready))


async def _serve(options: ServerOptions, on_ready: Callable[[Service, str], object]) -> None:
    tls, service = _tls(options), Service(options)
    app = App(service)
    runner = web.AppRunner(
        app.web,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=1.0,
        auto_decompress=False,
    )
    await runner.setup()
    try:
        site = web.TCPSite(runner, options.host, options.port, ssl_context=tls, backlog=_BACKLOG)
        try:
            await site.start()
        except OSError as error:
            raise Error(
                f"Cannot listen on {options.host}, port {options.port}: {error.strerror}. "
                "Choose another --port or --host."
            ) from None
        place = Place("https" if tls else "http", options.host, runner.addresses[0][1])
        if options.host in ("", "0.0.0.0", "::"):
            by_name = tls or options.host == "::"  # a certificate covers names; `::` has no IPv4
            address = socket.gethostname() if by_name else network.reachable_address()
            place = place._replace(host=address)
        _refuse_own_endpoint(options, place)
        signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        keeper = asyncio.create_task(_keep_house(service, app, runner))
        on_ready(service, place.root)
        _log_start(service, place.root)
        number = await signals.get()
        log("stopping", signal=number.name, open_requests=len(app.active))
        service.is_draining = True
        await site.stop()
        deadline = time.monotonic() + (_DRAIN if number == signal.SIGTERM else 0)
        while app.active and signals.empty() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for task in (keeper, *filter(None, app.active.values())):
            task.cancel()
        await asyncio.gather(service.fetches.stop(everything=True), app.changes.preloads.stop())
    finally:
        await runner.cleanup()
        service.core.transfer_log.close()
    if number == signal.SIGINT:
        raise KeyboardInterrupt


def _log_start(service: Service, url: str) -> None:
    settings, options = service.core.settings, service.options
    log(
        "started",
        url=url,
        version=preheat.__version__,
        cache=str(settings.path),
        budget=settings.max_size and Size(settings.max_size),
        limit_rate=options.rate and Size(options.rate),
        peers=",".join(options.peers),
    )


async def _keep_house(service: Service, app: App, runner: web.AppRunner) -> None:
    while True:
        _close_idle(app, runner)
        await service.tidy()
        app.changes.tidy()
        if ServedFile.alive and not app.active and not service.fetches.running:
            gc.collect()  # errors leave views in cycles, which an idle process never collects
        await asyncio.sleep(_TICK)


def _close_idle(app: App, runner: web.AppRunner) -> None:
    """Connections that ask for nothing go after a while, or sooner if descriptors run short."""
    now, connections = time.monotonic(), runner.server.connections if runner.server else []
    app.last_active = {it: app.last_active.get(it, now) for it in connections}
    idle = sorted(
        (it for it in connections if it not in app.active), key=app.last_active.__getitem__
    )
    excess = len(connections) - disk.descriptor_limit() // 2
    for index, connection in enumerate(idle):
        if (index < excess or now - app.last_active[connection] > _IDLE) and connection.transport:
            connection.transport.abort()


def _tls(options: ServerOptions) -> ssl.SSLContext | None:
    if options.cert is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(options.cert, options.key, password=lambda: b"")
    except OSError as error:
        why = (
            "they are not PEM, or not a pair" if isinstance(error, ssl.SSLError) else error.strerror
        )
        raise UsageError(
            f"Cannot use the certificate {options.cert} with the key {options.key or 'in it'}: "
            f"{why}. Give a PEM certificate and its key, with no password."
        ) from None
    return context


def _refuse_own_endpoint(options: ServerOptions, own: Place) -> None:
    """It happens when the client's settings are pasted into the server's own shell."""
    hub = place_of(hub_settings.endpoint_root())
    if hub is not None and hub.port == own.port:
        is_everywhere = own.host != options.host
        is_local = is_loopback(hub.host) and (is_everywhere or hub.host == "localhost")
        is_named = is_everywhere and hub.host == socket.gethostname().lower()
        if hub.host == own.host or is_local or is_named:
            raise UsageError(
                "HF_ENDPOINT names this very server. Unset it here: it is for clients."
            )


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _return_freed_memory(*, is_member: bool) -> None:
    """Left to adapt its threshold, glibc keeps the large buffers that each thread has freed."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in (_MEMBER_MALLOC if is_member else _MALLOC).items():
            ctypes.CDLL(None).mallopt(option, value)
