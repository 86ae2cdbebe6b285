"""A server's life: listening, housekeeping, and draining."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import ssl
import time
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from preheat._errors import Error, UsageError
from preheat._http.urls import Place, place_of
from preheat._origins import hub_settings
from preheat._server.app import App
from preheat._server.options import Options, is_loopback
from preheat._server.service import Service
from preheat._server.view import View
from preheat._system import disk

_DRAIN = 25.0  # Kubernetes kills a pod 30 s after it has asked it to stop
_IDLE = 75.0  # longer than clients keep an idle connection, so that they are the ones to close it
_TICK = 1.0
_BACKLOG = 1024
_DESCRIPTORS = 65536


def serve(options: Options, on_ready: Callable[[Service, str], object]) -> None:
    """Until SIGTERM or SIGINT. `on_ready` is given the URL once the server listens."""
    _raise_descriptor_limit()
    # A client that does not speak HTTP is told so, and is not worth a traceback here.
    logging.getLogger("aiohttp.server").addFilter(lambda record: not _is_bad_http(record))
    asyncio.run(_serve(options, on_ready))


async def _serve(options: Options, on_ready: Callable[[Service, str], object]) -> None:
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
            place = place._replace(host=socket.gethostname())
        _refuse_own_endpoint(options, place)
        signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        keeper = asyncio.create_task(_keep_house(service, app, runner))
        on_ready(service, place.root)
        number = await signals.get()
        service.is_draining = True
        await site.stop()
        deadline = time.monotonic() + (_DRAIN if number == signal.SIGTERM else 0)
        while app.active and signals.empty() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for task in (keeper, *filter(None, app.active.values())):
            task.cancel()
        await asyncio.gather(service.fills.stop(everything=True), app.changes.stop())
    finally:
        await runner.cleanup()
    if number == signal.SIGINT:
        raise KeyboardInterrupt


async def _keep_house(service: Service, app: App, runner: web.AppRunner) -> None:
    while True:
        _close_idle(app, runner)
        await service.tidy()
        app.changes.tidy()
        if View.alive and not app.active and not service.fills.running:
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


def _tls(options: Options) -> ssl.SSLContext | None:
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


def _refuse_own_endpoint(options: Options, own: Place) -> None:
    """It happens when the client's settings are pasted into the server's own shell."""
    hub = place_of(hub_settings.endpoint_root())
    if hub is not None and hub.port == own.port:
        is_everywhere = own.host != options.host
        is_local = is_loopback(hub.host) and (is_everywhere or hub.host == "localhost")
        if hub.host == own.host or is_local:
            raise UsageError(
                "HF_ENDPOINT names this very server. Unset it here: it is for clients."
            )


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _is_bad_http(record: logging.LogRecord) -> bool:
    return isinstance(record.exc_info and record.exc_info[1], HttpProcessingError)
