"""The routes that start, watch and cancel preloads."""

import asyncio
import os

import msgspec
from aiohttp import web

from preheat._cache import filling
from preheat._errors import CancelledError, Error
from preheat._selection import Selection
from preheat._server.api import admitted
from preheat._server.log import client_of, log_preload
from preheat._server.replies import Refusal, json_reply, small_body
from preheat._server.service import Service
from preheat._server.threads import in_thread
from preheat._transfer import CallContext, Job, Priority

_RUNNING, _REMEMBERED = 64, 256


class _PreloadRequest(msgspec.Struct, forbid_unknown_fields=True):
    """The request that starts a preload."""

    source: str
    layers: str | int | list[int] | None = None
    stage: str | None = None
    names: str | list[str] | None = None
    stack: str | None = None


class PreloadRoutes:
    """The preloads that run, and the latest that have ended."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._jobs: dict[str, tuple[str, Job]] = {}

    async def start(self, request: web.Request) -> web.Response:
        asked = msgspec.json.decode(await small_body(request), type=_PreloadRequest)
        source = admitted(self._service, request, asked.source)
        selection = Selection.of(
            layers=asked.layers, stage=asked.stage, names=asked.names, stack=asked.stack
        )
        done = [name for name, (_, job) in self._jobs.items() if job.done()]
        if len(self._jobs) - len(done) >= _RUNNING:
            raise Refusal(429, f"{_RUNNING} preloads are running. Wait for one.", "request")
        for name in done[:-_REMEMBERED]:
            del self._jobs[name]
        call, client = CallContext(priority=Priority.BACKGROUND), client_of(request)

        def preload() -> None:
            try:
                self._service.core.run(
                    source, call, lambda it: filling.preload(it, selection, call)
                )
            except Error as error:
                log_preload(str(source), _state(error), call.progress.fetched, str(error), **client)
                raise
            log_preload(str(source), "done", call.progress.fetched, None, **client)

        self._jobs[name := os.urandom(8).hex()] = str(source), Job(call, preload)
        return json_reply(self._describe(name), status=201)

    async def report(self, request: web.Request) -> web.Response:
        """To DELETE, once it has cancelled it."""
        if (name := request.match_info["id"]) not in self._jobs:
            raise Refusal(404, "There is no such preload.", "not_found")
        if request.method == "DELETE":
            await in_thread(self._jobs[name][1].cancel)
        return json_reply(self._describe(name))

    def _describe(self, name: str) -> dict[str, object]:
        source, job = self._jobs[name]
        state, why = "running", None
        if job.done():
            try:
                job.wait()
                state = "done"
            except Error as error:
                state, why = _state(error), str(error)
        counts = {"done": job.progress.done, "total": job.progress.total}
        return {"id": name, "source": source, "state": state, "error": why, **counts}

    async def stop(self) -> None:
        await asyncio.gather(*(in_thread(job.cancel) for _, job in self._jobs.values()))


def _state(error: Error) -> str:
    return "cancelled" if isinstance(error, CancelledError) else "failed"
