"""The reading half of Preheat's own API. docs/reference/server-api.md describes it."""

import contextlib
import functools
import itertools
import time
from typing import Annotated

import msgspec
from aiohttp import web

from preheat import _formats
from preheat._cache import OpenedModel, inventory
from preheat._cache.history import Request, as_runs
from preheat._cache.servers import DemandEntry, DemandReply, Resolved, Runs
from preheat._cache.servers.owned import owned_error
from preheat._demand import Demand
from preheat._errors import ChangedError
from preheat._manifest import MANIFEST_VERSION, MAX_FILE_SIZE, File, Manifest
from preheat._model import Picked
from preheat._origins import Source
from preheat._origins.server import OWNER_HEADER
from preheat._selection import Selection
from preheat._server.access import remote_source
from preheat._server.delivery import FileDownload, asked_span
from preheat._server.fetches import ServedFile
from preheat._server.replies import Refusal, json_reply, no_entry, small_body
from preheat._server.service import Service
from preheat._server.snapshots import FoundSnapshot, PendingError, ServedSnapshot
from preheat._server.threads import finishes, in_thread
from preheat._spans import Span
from preheat._transfer import CallContext, Priority

WAIT = 2.0
"""For an origin, before the client is told to ask again."""
_LEARNING_WAIT = 0.5  # a manifest waits this long for hashes that are being worked out
_WISHES = 1000


_parsed = functools.lru_cache(64)(remote_source)  # members ask of one source many times a second


def parameter(request: web.Request, name: str) -> str:
    if not (value := request.query.get(name)):
        raise Refusal(400, f"This route needs the query parameter `{name}`.", "request")
    return value


def admitted(service: Service, request: web.Request, text: str) -> Source:
    """A source that this request may read, under its true name."""
    source = service.core.named(given := _parsed(text))
    try:
        service.access.admit(request, source)
    except Refusal as denial:
        if given.scheme != "hf" or not service.core.has_owner(given):
            raise
        # Or it would go on to the hub, where a stranger may own the name.
        message = f"{denial} {given.repo} may be its own model, so it is not taken from the hub."
        headers = denial.headers | {OWNER_HEADER: "server"}
        raise Refusal(denial.status, message, denial.kind, headers) from None
    # A client that names no version answers any refusal by loading the hub's repo of that name,
    # which a stranger may own. So it is given this server's model, though it has misnamed it.
    if source.scheme != given.scheme and request.headers.get("User-Agent") != "preheat":
        raise owned_error(given)
    return source


def requested_source(service: Service, request: web.Request) -> Source:
    return admitted(service, request, parameter(request, "source"))


async def _snapshot(service: Service, request: web.Request, source: Source) -> FoundSnapshot:
    if request.query.get("cached"):
        return FoundSnapshot(await service.snapshots.cached(source), False)
    return await service.snapshots.find(source, wait=WAIT)


async def _file(service: Service, request: web.Request) -> tuple[ServedSnapshot, File]:
    source, path = requested_source(service, request), parameter(request, "path")
    served = (await _snapshot(service, request, source)).served
    if (file := served.files.get(path)) is None:
        raise no_entry(f"{served.source} has no file {path}.", served.snapshot.revision)
    if request.query.get("key", file.key) != file.key:
        raise ChangedError(f"The server knows another {path} of {served.source}.")
    if request.query.get("wait") == "hash":
        await _settled(service, served, file)
    return served, file


async def _settled(service: Service, served: ServedSnapshot, file: File) -> None:
    """Until a copy that is all here has passed its hash, or has been discarded."""
    view = await in_thread(lambda: ServedFile.of(served.direct, file))
    if view is not None and view.awaits_hash:
        whole = 0, file.size
        fetch = service.fetches.join(served, served.direct, file, whole, Priority.READ_AHEAD, 0)
        if not await finishes(fetch.future, WAIT):
            raise PendingError


async def snapshot(service: Service, request: web.Request) -> web.Response:
    source = requested_source(service, request)
    stamp = service.core.catalog.stamp(source)  # first: a push may come between the two
    served, checked = await _snapshot(service, request, source)
    return json_reply(Resolved(served.snapshot, checked, stamp))


async def file(service: Service, request: web.Request) -> web.StreamResponse:
    served, file = await _file(service, request)
    reply = FileDownload(service, request, via="swarm" if request.query.get("cached") else "api")
    reply.writer.response.headers["ETag"] = f'"{file.key}"'
    span = asked_span(request, file.size, (file.key,))
    reply.writer.encoder = await service.encoder.for_reply(request, served.source.name, file, span)
    return await reply.file(served, file, span)


async def manifest(service: Service, request: web.Request) -> web.Response:
    served, file = await _file(service, request)
    if request.query.get("proved"):
        blocks = await in_thread(lambda: [it for it in served.state(file).blocks() if it.level])
        return json_reply(Manifest(MANIFEST_VERSION, file.size, 0, blocks))
    if job := service.learner.schedule(served, file):
        await finishes(job, _LEARNING_WAIT)
    fetches = not request.query.get("cached")
    found = in_thread(lambda: service.learner.manifest(served, file, fetches=fetches))
    if not await finishes(found, WAIT):
        raise PendingError
    return json_reply(found.result())


async def layer(service: Service, request: web.Request) -> web.StreamResponse:
    source, number = requested_source(service, request), layer_number(request)
    served = (await service.snapshots.find(source)).served
    selection = Selection.of(layers=number, stack=request.query.get("stack"))

    def pick() -> tuple[OpenedModel, Picked]:
        with contextlib.closing(served):
            opened, call = OpenedModel(served.core, source, served.peered), CallContext()
            return opened, opened.restarting(lambda: opened.checkpoint(call).pick(selection, call))

    opened, picked = await in_thread(pick)
    tensors, runs = [], list[tuple[File, Span]]()
    for layout, located in itertools.groupby(picked.located(), lambda pair: pair[0]):
        for info in sorted((info for _, info in located), key=lambda info: info.offset):
            tensors.append(info)
            start = info.offset
            if runs and runs[-1][0] is layout.file and runs[-1][1][1] == start:
                start = runs.pop()[1][0]
            runs.append((layout.file, (start, info.offset + info.size)))
    head = _formats.safetensors_header(tensors, None)
    reply = FileDownload(service, request, via="api")
    response = reply.writer.response
    response.content_length = len(head) + sum(info.size for info in tensors)
    response.headers["X-Repo-Commit"] = served.snapshot.revision
    if request.method == "GET":
        asked = str(source.at("") if source.is_pinned else source)
        use = _UseReport(asked, opened.id, picked.size, as_runs(picked.layers or ()))
        is_trusted = service.access.is_trusted(request)
        if is_trusted or service.is_new_use(request.remote or "?", use.model, str(use.layers)):
            await _note(service, use)
        async with reply.counted(served):
            reply.writer.preamble = head
            for part in runs:
                await reply.part(served, *part)
    return response


def layer_number(request: web.Request) -> int:
    text = parameter(request, "layer")
    if not (text.isascii() and text.isdigit() and len(text) < 7):
        raise Refusal(400, "`layer` is a whole number, counted from 0.", "request")
    return int(text)


def _is_trusted(service: Service, request: web.Request) -> bool:
    """Anyone else sees public sources only, and is refused if there can be none."""
    if not (trusted := service.access.is_trusted(request)) and not service.options.public:
        raise service.access.denial()
    return trusted


async def models(service: Service, request: web.Request) -> web.Response:
    trusted = _is_trusted(service, request)
    found = await in_thread(
        lambda: inventory.describe(service.core, service.models(trusted=trusted))
    )
    rows = [{k: v for k, v in msgspec.structs.asdict(m).items() if k != "path"} for m in found]
    return json_reply({"models": rows})


class _UseReport(msgspec.Struct):
    """A client's report that it has used a model."""

    source: Annotated[str, msgspec.Meta(max_length=2048)]
    model: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_SIZE * 1024)]
    layers: Annotated[Runs, msgspec.Meta(max_length=1024)] | None = None


async def _note(service: Service, use: _UseReport) -> None:
    request = Request(round(time.time(), 3), use.model, use.source, use.size, use.layers)
    await in_thread(lambda: service.core.note(request))


async def uses(service: Service, request: web.Request) -> web.Response:
    use = msgspec.json.decode(await small_body(request), type=_UseReport)
    source = admitted(service, request, use.source)
    if "Origin" in request.headers or any(not -1 <= a < b < 1 << 20 for a, b in use.layers or ()):
        raise Refusal(400, "That is not a use of a model.", "request")
    use.source = str(source)
    if service.access.is_trusted(request):
        await _note(service, use)
    # Anyone else has the say that a download would give. A refusal would count as an error.
    elif size := await in_thread(lambda: _known_size(service, source, use.model)):
        use.size = min(use.size, size)
        if service.is_new_use(request.remote or "?", use.model):
            await _note(service, use)
    return web.Response(status=204)


def _known_size(service: Service, source: Source, model_id: str) -> int:
    """0 unless the catalog has that model, and has it from that repo or folder."""
    catalog = service.core.catalog
    record = catalog.model(model_id)
    if record is None or record.name != source.name:
        return 0
    snapshot, paths = catalog.snapshot(record.name, record.revision), set(record.paths)
    return sum(file.size for file in snapshot.files if file.path in paths) if snapshot else 0


async def demand(service: Service, request: web.Request) -> web.Response:
    trusted = _is_trusted(service, request)

    def wishes() -> DemandReply:
        policy, sizes, now = Demand(), dict[tuple[str, Runs | None], int](), time.time()
        named = functools.cache(functools.partial(_true_name, service))
        for use in service.core.history.read():
            if not use.ahead:
                policy.record(item := (named(use.source), use.layers), use.time, use.weight)
                sizes[item] = use.size
        found = [
            DemandEntry(*item, policy.share([item], now), size) for item, size in sizes.items()
        ]
        found = [wish for wish in found if trusted or _is_public(service, wish.source)]
        return DemandReply(sorted(found, key=lambda wish: -wish.share)[:_WISHES])

    return json_reply(await in_thread(wishes))


def _true_name(service: Service, text: str) -> str:
    try:
        return str(service.core.named(remote_source(text)))
    except (Refusal, ValueError):
        return text


def _is_public(service: Service, text: str) -> bool:
    try:
        return service.access.is_public(remote_source(text))
    except (Refusal, ValueError):
        return False


async def preflight(service: Service, request: web.Request) -> web.Response:
    requested_source(service, request)
    return web.Response(status=204)
