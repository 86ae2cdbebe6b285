"""The routes by which members share out pieces, and by which a client has its member fetch.

`POST /v1/fetches?source=` takes a `FetchOrder`, and within 2 s gives a `FetchReply`: the client
asks again for the rest. A server without `--peers` answers 204, and does nothing.
"""

import asyncio

import msgspec
from aiohttp import web

from preheat._cache.servers.delegation import FetchOrder, FetchReply
from preheat._errors import ChangedError, FormatError, UsageError
from preheat._peers import Note, parse_note
from preheat._server.api import WAIT, requested_source
from preheat._server.fetches import SharedFetch
from preheat._server.replies import Refusal, json_reply, small_body
from preheat._server.service import Service
from preheat._server.threads import in_thread
from preheat._spans import Spans


async def notes(service: Service, request: web.Request) -> web.Response:
    """It answers from the store alone: a member that wants nothing of a model does nothing."""
    source, core = requested_source(service, request), service.core
    if not source.is_pinned or "Origin" in request.headers:
        raise UsageError("A note comes from Preheat, and is about a pinned source.")
    try:
        note = parse_note(await small_body(request))
    except FormatError as error:
        raise UsageError(str(error)) from None
    # With a token, no one else may pose as a member. Without, doing so can only cost time.
    is_heeded = service.access.is_trusted(request) or not service.options.token
    served = service.snapshots.at_hand(source)

    def answer() -> Note:
        snapshot = (
            served.snapshot if served else core.catalog.snapshot(source.name, source.revision)
        )
        sizes = {file.key: file.size for file in snapshot.files} if snapshot else {}
        return core.peers.swarm(source).answer(note, sizes, is_heeded=is_heeded)

    return json_reply(await in_thread(answer))


async def fetches(service: Service, request: web.Request) -> web.Response:
    source = requested_source(service, request)
    order = msgspec.json.decode(await small_body(request), type=FetchOrder)
    if not service.options.peers or "Origin" in request.headers:
        return web.Response(status=204)
    served = (await service.snapshots.find(source, wait=WAIT)).served
    running: dict[str, SharedFetch] = {}
    for path, asked in order.files.items():
        if (file := served.files.get(path)) is None or file.key != asked.key:
            raise ChangedError(f"The server knows another {path} of {served.source}, or none.")
        spans = Spans.first(file.size) if asked.whole else Spans(asked.ranges)
        if not spans or any(not start < end <= file.size for start, end in asked.ranges):
            raise Refusal(416, f"{path} has {file.size} bytes. Ask for some of them.", "request")
        service.fetches.refuse_if_spoilt(file)
        running[path] = service.fetches.for_home(served, file, spans, asked.ranges, order.priority)
    if running:
        futures = [fetch.future for fetch in running.values()]
        await asyncio.wait(futures, timeout=WAIT, return_when=asyncio.FIRST_EXCEPTION)
    done = [path for path, it in running.items() if it.future.done() and not it.future.result()]
    return json_reply(FetchReply(done))
