"""The routes that need the write token: uploads, preloads and removal."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

import msgspec
from aiohttp import web

from preheat._cache import adoption
from preheat._cache.servers.owned import owned_error
from preheat._errors import ChangedError, NoSpaceError
from preheat._manifest import MAX_HEADER_SIZE, File
from preheat._origins import Source
from preheat._origins.push_messages import (
    MAX_BLOCKS_BODY,
    FileOffer,
    MissingReply,
    ModelRequest,
    PublishedReply,
    StagedFile,
    WantedReply,
    blocks_in,
    hashed_file,
)
from preheat._origins.revisions import check_tag
from preheat._server import uploads
from preheat._server.access import remote_source
from preheat._server.api import layer_number, parameter
from preheat._server.incoming import IncomingFile
from preheat._server.log import Size, client_of, log
from preheat._server.origins import aliased
from preheat._server.preloads import PreloadRoutes
from preheat._server.replies import Handler, Refusal, json_reply, small_body
from preheat._server.revisions import RevisionRoutes
from preheat._server.service import Service
from preheat._server.threads import in_thread
from preheat._server.transfer_log import LoggedTransfer
from preheat._system import disk
from preheat._transfer import Layout, spans_of
from preheat._units import format_size

if TYPE_CHECKING:
    from preheat._cache.bases import RelatedModels

T = TypeVar("T")

MAX_UPLOAD = 100 * 10**9  # twice the largest file that the hub's own client will download
_STAGED_FOR = 3600.0  # after this, a file that no model has named is removed
_STALL = 60.0
_CHUNK = 1 << 20


def _length(request: web.Request) -> int:
    if request.content_length is None:
        raise Refusal(411, "An upload needs a Content-Length.", "request")
    return request.content_length


async def _chunks(request: web.Request, transfer: LoggedTransfer) -> AsyncIterator[bytes]:
    left = _length(request)
    while left:
        try:
            async with asyncio.timeout(_STALL):
                with transfer.moving():
                    chunk = await request.content.readexactly(min(left, _CHUNK))
        except asyncio.IncompleteReadError:
            raise Refusal(400, "The body is shorter than its Content-Length.", "request") from None
        left -= len(chunk)
        yield chunk


async def _whole_body(request: web.Request, most: int, transfer: LoggedTransfer) -> bytes:
    if _length(request) > most:
        raise Refusal(413, f"This route takes a body of {most:,} bytes at most.", "request")
    return b"".join([chunk async for chunk in _chunks(request, transfer)])


def _published(request: web.Request, pinned: Source, tag: str | None = None) -> web.Response:
    log("published", source=str(pinned), tag=tag, **client_of(request))
    return json_reply(PublishedReply(str(pinned)), status=201)


class WriteRoutes:
    """The routes that need the write token, with the staged files that they leave."""

    def __init__(self, service: Service) -> None:
        self._service, self._core = service, service.core
        self._leases: dict[str, tuple[float, contextlib.ExitStack]] = {}
        """On staged files, by key."""
        self._incoming: dict[str, tuple[IncomingFile, str]] = {}
        """Those of them that come in blocks, each with the name that it was offered for."""
        self._related: dict[str, RelatedModels] = {}
        """By the name that is being pushed."""
        self._revisions = RevisionRoutes(service)
        self.preloads = PreloadRoutes(service)
        self._turn = asyncio.Lock()  # each revision builds on the one before

    def routes(self) -> Iterator[tuple[str, str, Handler]]:
        yield "GET", "wait", self._revisions.wait
        yield "GET", "revisions", self._revisions.revisions
        for method, path, handler in (
            ("PUT", "uploads", self._put_file),
            ("POST", "missing", self._post_missing),
            ("PUT", "offers", self._put_offer),
            ("PUT", "blocks", self._put_blocks),
            ("POST", "models", self._post_model),
            ("PUT", "layer", self._put_layer),
            ("DELETE", "models", self._delete_model),
            ("POST", "preloads", self.preloads.start),
            ("GET", "preloads/{id}", self.preloads.report),
            ("DELETE", "preloads/{id}", self.preloads.report),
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

    def _check_size(self, size: int) -> None:
        budget = self._core.budget
        if size > (most := min(MAX_UPLOAD, budget.max_size if budget else MAX_UPLOAD)):
            message = f"The file has {format_size(size)}. The limit here is {format_size(most)}."
            raise Refusal(413, message, "request")

    def _logged(
        self, request: web.Request, name: str
    ) -> contextlib.AbstractContextManager[LoggedTransfer]:
        return self._core.transfer_log.request("received", name, **client_of(request))

    async def _receive(self, request: web.Request, path: str, name: str = "") -> Layout:
        uploads.file_of(path, 0, "")
        self._check_size(size := _length(request))
        if (free := disk.free_space(self._core.settings.path)) is not None and 2 * size > free:
            raise NoSpaceError(
                f"An upload needs twice its size for a moment; the server has {format_size(free)}."
            )
        with (
            self._logged(request, name) as transfer,
            contextlib.closing(uploads.UploadSpool(self._core)) as spool,
        ):
            async for chunk in _chunks(request, transfer):
                transfer.count(path, len(chunk), len(chunk), {})
                await in_thread(functools.partial(spool.write, chunk))
            file = spool.describe(path, request.query.get("sha256", ""))
            self._hold([file])
            return await in_thread(lambda: spool.stage(file))

    def _hold(self, files: Iterable[File]) -> None:
        """Keep these from eviction, and from `keep`, until a model names them."""
        for key in {file.key for file in files}:
            if key not in self._leases:
                self._leases[key] = 0.0, (lease := contextlib.ExitStack())
                lease.enter_context(self._core.store.lease([key]))
            self._leases[key] = time.monotonic(), self._leases[key][1]

    def _release(self, keys: Iterable[str]) -> None:
        for key in self._leases.keys() & keys:
            self._leases.pop(key)[1].close()
            self._incoming.pop(key, None)

    async def _put_file(self, request: web.Request) -> web.Response:
        file = (await self._receive(request, parameter(request, "path"))).file
        return json_reply(
            StagedFile(file.path, file.size, file.checksum.partition(":")[2]), status=201
        )

    async def _change(self, change: Callable[[], T]) -> T:
        async def run() -> T:
            async with self._turn:
                try:
                    return await in_thread(change)
                finally:
                    self._service.snapshots.forget()
                    self._revisions.announce()

        return await asyncio.shield(run())

    async def _model(self, request: web.Request) -> tuple[ModelRequest, Source, list[File]]:
        model = msgspec.json.decode(await small_body(request), type=ModelRequest)
        if model.tag is not None:
            check_tag(model.tag)
        files = [uploads.file_of(file.path, file.size, file.sha256) for file in model.files]
        return model, self._name(model.source), files

    async def _post_missing(self, request: web.Request) -> web.Response:
        _, source, files = await self._model(request)
        self._check_size(max(file.size for file in files))
        if (budget := self._core.budget) is not None:
            await in_thread(lambda: budget.check(spans_of(files)))
        self._hold(files)
        size, bases = sum(file.size for file in files), self._core.bases
        self._related[source.name] = await in_thread(lambda: bases.related(source.name, size))
        missing = await in_thread(lambda: uploads.missing(self._core, files))
        return json_reply(MissingReply([file.path for file in missing]))

    async def _put_offer(self, request: web.Request) -> web.Response:
        core, path = self._core, parameter(request, "path")
        name = self._name(parameter(request, "source")).name
        with self._logged(request, name) as transfer:
            body = await _whole_body(request, MAX_HEADER_SIZE, transfer)
            incoming = await in_thread(
                lambda: IncomingFile(core, path, msgspec.json.decode(body, type=FileOffer))
            )
            self._check_size(size := incoming.file.size)
            self._hold([incoming.file])
            known = self._related.get(name)
            wanted = await in_thread(
                lambda: incoming.begin(known or core.bases.related(name, size))
            )
            kept = size - incoming.raw_size(it.offset for it in wanted)
            transfer.count(path, kept, len(body), {"cache": kept})
        if incoming.file.key in self._leases:  # or another push has published it meanwhile
            self._incoming[incoming.file.key] = incoming, name
        return json_reply(WantedReply(wanted))

    async def _put_blocks(self, request: web.Request) -> web.Response:
        key = hashed_file("", 0, parameter(request, "sha256")).key
        with self._logged(request, self._incoming.get(key, (None, ""))[1]) as transfer:
            body = await _whole_body(request, MAX_BLOCKS_BODY, transfer)
            if key not in self._incoming:
                raise ChangedError("No file with that SHA-256 is on offer. Offer it again.")
            self._hold([(incoming := self._incoming[key][0]).file])
            again = await in_thread(lambda: incoming.receive(body))
            taken = {at for at, _, _ in blocks_in(body)} - {it.offset for it in again}
            transfer.count(incoming.file.path, incoming.raw_size(taken), len(body), {})
        return json_reply(WantedReply(again))

    async def _post_model(self, request: web.Request) -> web.Response:
        model, source, files = await self._model(request)
        with self._logged(request, source.name):
            await in_thread(lambda: uploads.prove(self._core, files))
        pinned = await self._change(
            lambda: uploads.publish(self._core, source, files, model.tag, model.stamp)
        )
        self._release(file.key for file in files)
        self._related.pop(source.name, None)
        if keep := model.keep:  # only now, so that followers do not wait for it
            await self._change(lambda: uploads.trim(self._core, source, keep))
        return _published(request, pinned, model.tag)

    async def _put_layer(self, request: web.Request) -> web.Response:
        source, number = self._name(parameter(request, "source")), layer_number(request)
        layout = await self._receive(request, uploads.layer_path(number), source.name)
        try:
            pinned = await self._change(
                lambda: uploads.add_layer(self._core, source, number, layout)
            )
        finally:
            self._release([layout.file.key])
        return _published(request, pinned)

    async def _delete_model(self, request: web.Request) -> web.Response:
        source = self._core.named(given := remote_source(parameter(request, "source")))
        if source.scheme != given.scheme:
            raise owned_error(given)
        freed = await self._change(lambda: uploads.remove(self._core, source))
        log("removed", source=str(source), bytes=Size(freed), **client_of(request))
        return json_reply({"freed": freed})

    def tidy(self) -> None:
        oldest = time.monotonic() - _STAGED_FOR
        self._release(left := [key for key, (when, _) in self._leases.items() if when < oldest])
        if not self._leases:
            self._related.clear()
        if left:
            in_thread(lambda: self._discard(left))

    def _discard(self, keys: list[str]) -> None:
        with self._core.store.exclusive():
            for key in itertools.filterfalse(self._core.store.is_leased, keys):
                adoption.release(self._core, key)
