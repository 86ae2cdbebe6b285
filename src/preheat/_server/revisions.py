"""The routes that tell of a pushed model's revisions: the list, and the wait for the next one."""

import asyncio
import contextlib

from aiohttp import web
from msgspec.structs import replace

from preheat._cache.revisions import PushedPrefix
from preheat._origins import Source
from preheat._origins.push_messages import RevisionsReply
from preheat._server import api, uploads
from preheat._server.origins import aliased, as_commit
from preheat._server.replies import Refusal, json_reply
from preheat._server.service import Service
from preheat._server.snapshots import PendingError
from preheat._server.threads import in_thread
from preheat._transfer import CallContext, retrying

_HELD = 4.0  # a client takes a server that is silent for 6 s to be down


class RevisionRoutes:
    """Those two routes, and the requests that are waiting."""

    def __init__(self, service: Service) -> None:
        self._service, self._core = service, service.core
        self._changed = asyncio.Event()

    def announce(self) -> None:
        """Some model has been published or removed."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait(self, request: web.Request) -> web.Response:
        source, after = api.requested_source(self._service, request), request.query.get("after")
        deadline = asyncio.get_running_loop().time() + _HELD
        while self._core.is_upload(source):
            changed = self._changed  # before the look, so that a push during it is not missed
            if (await self._service.snapshots.find(source)).served.snapshot.revision != after:
                break
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await changed.wait()
            if not changed.is_set():
                raise PendingError
        return await api.snapshot(self._service, request)

    async def revisions(self, request: web.Request) -> web.Response:
        source = api.requested_source(self._service, request)
        return json_reply(await in_thread(lambda: self._reply(source, "brief" in request.query)))

    def _reply(self, source: Source, is_brief: bool) -> RevisionsReply:
        core = self._core
        if core.is_upload(source):
            found = [] if is_brief else uploads.revisions(core, source)
            return RevisionsReply(found, True, core.catalog.stamp(source.at("")))
        if folder := aliased(core.aliases, source):
            prefix = PushedPrefix(folder, lambda request: retrying(request, CallContext()))
            found = [] if is_brief else prefix.revisions()
            named = [replace(it, revision=as_commit(it.revision)) for it in found]
            return RevisionsReply(named, False)
        if source.scheme == "preheat" and any(core.catalog.snapshots(source.at(""))):
            return RevisionsReply([], False, core.peers.seen_pushes.last(source.at("")).stamp)
        raise Refusal(404, f"{source.name} has not been pushed to this server.", "not_found")
