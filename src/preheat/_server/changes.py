"""The routes that need the write token: uploads, preloads and removal."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web

from preheat._cache import filling
from preheat._cache.servers.owned import owned_error
from preheat._errors import CancelledError, Error, NoSpaceError
from preheat._manifest import MAX_FILE_SIZE
from preheat._origins import Source
from preheat._selection import Selection
from preheat._server import uploads
from preheat._server.access import remote_source
from preheat._server.api import admitted, layer_number, parameter
from preheat._server.origins import aliased
from preheat._server.replies import Handler, Refusal, json_reply, small_body
from preheat._server.service import Service
from preheat._server.threads import in_thread
from preheat._system import disk
from preheat._transfer import CallContext, Job, Layout, Priority
from preheat._units import format_size

T = TypeVar("T")

MAX_UPLOAD = 100 * 10**9  # twice the largest file that the hub's own client will download
MAX_UPLOAD_FILES = 10_000
_STAGED_FOR = 3600.0  # after this, a file that no model has named may be evicted
_STALL = 60.0
_PIECE = 1 << 20
_RUNNING, _REMEMBERED = 64, 256  # preloads


class _StagedFile(msgspec.Struct):
    """An uploaded file, as requests and replies name it."""

    path: str
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_SIZE)]
    sha256: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class _ModelRequest(msgspec.Struct, forbid_unknown_fields=True):
    """The request that publishes staged files as a model."""

    source: str
    files: Annotated[list[_StagedFile], msgspec.Meta(min_length=1, max_length=MAX_UPLOAD_FILES)]


class _PreloadRequest(msgspec.Struct, forbid_unknown_fields=True):
    """The request that starts a preload."""

    source: str
    layers: str | int | list[int] | None = None
    stage: str | None = None
    names: str | list[str] | None = None
    stack: str | None = None


class WriteRoutes:
    """The routes that need the write token, with the staged files and preloads they leave."""

    def __init__(self, service: Service) -> None:
        self._service, self._core = service, service.core
        self._leases: dict[str, tuple[float, contextlib.ExitStack]] = {}
        """On staged files, by key."""
        self._jobs: dict[str, tuple[str, Job]] = {}
        self._turn = asyncio.Lock()  # each revision builds on the one before

    def routes(self) -> Iterator[tuple[str, str, Handler]]:
        for method, path, handler in (
            ("PUT", "uploads", self._put_file),
            ("POST", "models", self._post_model),
            ("PUT", "layer", self._put_layer),
            ("DELETE", "models", self._delete_model),
            ("POST", "preloads", self._post_preload),
            ("GET", "preloads/{id}", self._preload),
            ("DELETE", "preloads/{id}", self._preload),
        ):
            yield method, path, functools.partial(self._guarded, handler)

    async def _guarded(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        self._service.access.admit_writer(request)
        return await handler(request)

    def _name(self, text: str) -> Source:
        source = remote_source(text)
        is_plain = not (source.path or source.revision or source.variant)
        if source.scheme != "preheat" or not is_plain or aliased(self._core.aliases, source):
            message = "An upload is named preheat://org/name, and `org` cannot be an alias."
            raise Refusal(400, message, "request")
        return self._core.named(source)

    def _check_size(self, size: int | None) -> None:
        if size is None:
            raise Refusal(411, "An upload needs a Content-Length.", "request")
        budget = self._core.budget
        if size > (most := min(MAX_UPLOAD, budget.max_size if budget else MAX_UPLOAD)):
            message = f"The file has {format_size(size)}. The limit here is {format_size(most)}."
            raise Refusal(413, message, "request")
        if (free := disk.free_space(self._core.settings.path)) is not None and 2 * size > free:
            raise NoSpaceError(
                f"An upload needs twice its size for a moment; the server has {format_size(free)}."
            )

    async def _receive(self, request: web.Request, path: str) -> Layout:
        uploads.file_of(path, 0, "")
        self._check_size(request.content_length)
        with contextlib.closing(uploads.UploadSpool(self._core)) as spool:
            while not request.content.at_eof():
                async with asyncio.timeout(_STALL):
                    try:
                        data = await request.content.readexactly(_PIECE)
                    except asyncio.IncompleteReadError as end:
                        data = end.partial
                await in_thread(functools.partial(spool.write, data))
            file = spool.describe(path, request.query.get("sha256", ""))
            if file.size != request.content_length:
                raise Refusal(400, "The body is shorter than its Content-Length.", "request")
            lease = contextlib.ExitStack()
            lease.enter_context(self._core.store.lease([file.key]))
            self._release([file.key])
            self._leases[file.key] = time.monotonic(), lease
            return await in_thread(lambda: spool.stage(file))

    def _release(self, keys: Iterable[str]) -> None:
        for key in self._leases.keys() & keys:
            self._leases.pop(key)[1].close()

    async def _put_file(self, request: web.Request) -> web.Response:
        file = (await self._receive(request, parameter(request, "path"))).file
        return json_reply(
            _StagedFile(file.path, file.size, file.checksum.partition(":")[2]), status=201
        )

    async def _change(self, change: Callable[[], T]) -> T:
        async def run() -> T:
            async with self._turn:
                try:
                    return await in_thread(change)
                finally:
                    self._service.snapshots.forget()

        return await asyncio.shield(run())

    async def _post_model(self, request: web.Request) -> web.Response:
        model = msgspec.json.decode(await small_body(request), type=_ModelRequest)
        source = self._name(model.source)
        files = [uploads.file_of(file.path, file.size, file.sha256) for file in model.files]
        pinned = await self._change(lambda: uploads.publish(self._core, source, files))
        self._release(file.key for file in files)
        return json_reply({"source": str(pinned)}, status=201)

    async def _put_layer(self, request: web.Request) -> web.Response:
        source, number = self._name(parameter(request, "source")), layer_number(request)
        layout = await self._receive(request, uploads.layer_path(number))
        try:
            pinned = await self._change(
                lambda: uploads.add_layer(self._core, source, number, layout)
            )
        finally:
            self._release([layout.file.key])
        return json_reply({"source": str(pinned)}, status=201)

    async def _delete_model(self, request: web.Request) -> web.Response:
        source = self._core.named(given := remote_source(parameter(request, "source")))
        if source.scheme != given.scheme:
            raise owned_error(given)
        return json_reply({"freed": await self._change(lambda: uploads.remove(self._core, source))})

    async def _post_preload(self, request: web.Request) -> web.Response:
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
        name, call, core = (
            os.urandom(8).hex(),
            CallContext(priority=Priority.BACKGROUND),
            self._core,
        )
        job = Job(
            call, lambda: core.run(source, call, lambda it: filling.preload(it, selection, call))
        )
        self._jobs[name] = str(source), job
        return json_reply(self._describe(name), status=201)

    async def _preload(self, request: web.Request) -> web.Response:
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
                state, why = (
                    "cancelled" if isinstance(error, CancelledError) else "failed",
                    str(error),
                )
        counts = {"done": job.progress.done, "total": job.progress.total}
        return {"id": name, "source": source, "state": state, "error": why, **counts}

    def tidy(self) -> None:
        oldest = time.monotonic() - _STAGED_FOR
        self._release([key for key, (when, _) in self._leases.items() if when < oldest])

    async def stop(self) -> None:
        await asyncio.gather(*(in_thread(job.cancel) for _, job in self._jobs.values()))
