"""ollama's registry protocol, for repos of GGUF files: a manifest for a tag, and blobs by digest.

ollama checks digests, but not that of a blob which an interrupted pull has left, and the template
comes from the model's own header. So a manifest waits until the model has passed its hash.
"""

import contextlib
import re
import time
from collections import OrderedDict
from collections.abc import Iterator

import msgspec
from aiohttp import web

from preheat._errors import Error, NotFoundError, StoreError, UsageError
from preheat._formats.gguf_parts import FileRun
from preheat._manifest import DECODE_ERRORS, file_key
from preheat._origins import Source
from preheat._origins.server import API
from preheat._server import api, links, ollama_login
from preheat._server.access import is_proxied
from preheat._server.delivery import FileDownload, asked_span, confirm_ahead, describe
from preheat._server.hub import repo_source
from preheat._server.ollama_models import LayerBuilder, OllamaLayer, choose_files
from preheat._server.proofs import ask_peers
from preheat._server.replies import Refusal, json_reply, refusal_for, slow_json_reply
from preheat._server.service import Service
from preheat._server.snapshots import ServedSnapshot
from preheat._server.threads import in_thread, remember
from preheat._spans import Span

_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_CONFIG = "application/vnd.docker.container.image.v1+json"
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_LINK_LIFE = 24 * 3600  # seconds; ollama does not renew a link
_REMEMBERED = 256
_RECIPE = 1  # raise it when the same files are to give other layers
_LAYERS = msgspec.json.Decoder(list[OllamaLayer])


class OllamaRoutes:
    """The routes, and the layers that manifests have named: a request for a blob names no tag."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._known: OrderedDict[str, list[OllamaLayer]] = OrderedDict()
        """The records that were used last, and all there are of them in a read-only cache."""

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v2/{owner}/{name}/manifests/{tag}", self._manifest, allow_head=False),
            web.get("/v2/{owner}/{name}/blobs/{digest}", self._blob),
            web.get("/v2/{owner}/{name}/data/{grant}", self._data, allow_head=False),
            web.get("/v2/{owner}/{name}/login", self._login, allow_head=False),
            web.get(f"/v{API}/ollama-layer", self._tell_peer, allow_head=False),
        ]

    def _source(self, request: web.Request) -> Source:
        return self._service.core.named(repo_source("{owner}/{name}".format(**request.match_info)))

    async def _served(self, request: web.Request) -> ServedSnapshot:
        ollama_login.admit(self._service, request, source := self._source(request))
        return (await self._service.snapshots.find(source)).served

    async def _login(self, request: web.Request) -> web.Response:
        return await ollama_login.login(self._service, request, self._source(request))

    async def _manifest(self, request: web.Request) -> web.StreamResponse:
        try:
            work = self._describe(request, await self._served(request))
            # ollama waits for any time, and takes a manifest's hash, spaces and all, for its id.
            if is_proxied(request):
                return await slow_json_reply(request, work)
            return json_reply(await work)
        except NotFoundError as error:  # of a 404, ollama shows only "file does not exist"
            raise UsageError(str(refusal_for(error))) from None

    async def _describe(self, request: web.Request, served: ServedSnapshot) -> dict[str, object]:
        tag = request.match_info["tag"]
        chosen = await in_thread(lambda: choose_files(served.files, tag, served.source.repo))
        weights = [served.files[path] for path in (*chosen.weights, *chosen.projector)]
        await confirm_ahead(self._service, request, served, weights, "ollama")
        files = [*weights, *(served.files[path] for path in chosen.texts.values())]
        name = file_key(_RECIPE, *((file.path, file.key) for file in files))
        # With no published hash, a file that is fetched again may not be what it was.
        kept = await self._recall(served.source, name) if all(f.checksum for f in files) else []
        layers = [
            msgspec.structs.replace(layer, revision=served.snapshot.revision)
            for layer in kept or await LayerBuilder(self._service, served).build(chosen)
        ]
        await self._keep(served.source, {it.digest: [it] for it in layers} | {name: layers})
        *rows, config = (
            {
                "mediaType": _CONFIG
                if it is layers[-1]
                else f"application/vnd.ollama.image.{it.kind}",
                "digest": it.digest,
                "size": it.size,
            }
            for it in layers
        )
        return {"schemaVersion": 2, "mediaType": _MANIFEST, "config": config, "layers": rows}

    async def _blob(self, request: web.Request) -> web.StreamResponse:
        """ollama takes only the `Location` from this reply, and sends no token there."""
        service, source = self._service, (await self._served(request)).source
        layer = await self._layer(source, request.match_info["digest"])
        until = int(time.time()) + _LINK_LIFE
        grant = links.sign(service, "ollama-data", source.at(layer.revision), layer.digest, until)
        return await self._send(request, source, layer, location=f"../data/{grant}")

    async def _data(self, request: web.Request) -> web.StreamResponse:
        try:
            grant = request.match_info["grant"]
            source, digest = links.admit(self._service, request, grant, "ollama-data")
            return await self._send(request, source, await self._layer(source, digest))
        except (Refusal, Error) as error:  # ollama would take an error's body for the blob's
            refusal = refusal_for(error) if isinstance(error, Error) else error
            self._service.refused(request, refusal)
            return web.Response(status=refusal.status)

    async def _send(
        self, request: web.Request, source: Source, layer: OllamaLayer, location: str = ""
    ) -> web.StreamResponse:
        served = (await self._service.snapshots.find(source.at(layer.revision))).served
        span = asked_span(request, layer.size, (layer.digest,))
        reply = FileDownload(self._service, request, via="ollama")
        response = reply.writer.response
        describe(response, layer.size, span)
        response.headers.update({"Location": location} if location else {})
        if request.method == "HEAD":
            return response
        async with reply.counted(served):
            if location:  # it gives this reply 30 s
                await reply.writer.start()
            for run in _within(layer.runs, span or (0, layer.size)):
                if isinstance(run, bytes):
                    await reply.writer.write(run)
                else:
                    await reply.confirmed_part(served, served.files[run.path], (run.start, run.end))
        return response

    async def _layer(self, source: Source, digest: str) -> OllamaLayer:
        """The manifest may have come from a peer."""
        options, query = self._service.options, {"source": str(source), "digest": digest}
        layers = await self._recall(source, digest) if _DIGEST.fullmatch(digest) else None
        if layers == [] and options.peers:
            told, _ = await in_thread(
                lambda: ask_peers(
                    self._service.core, options, "ollama-layer", query, _LAYERS.decode
                )
            )
            if layers := next(filter(None, told), None):
                await self._keep(source, {digest: layers})
        if not layers:
            raise Refusal(404, f"No manifest of {source.repo} has named that blob.", "not_found")
        return layers[0]

    async def _tell_peer(self, request: web.Request) -> web.Response:
        source = api.requested_source(self._service, request)
        return json_reply(await self._recall(source, api.parameter(request, "digest")))

    async def _recall(self, source: Source, name: str) -> list[OllamaLayer]:
        if known := self._known.get(record := _record(source, name)):
            return known
        with contextlib.suppress(*DECODE_ERRORS):
            data = await in_thread(lambda: self._service.core.store.records.get(record))
            return _LAYERS.decode(data or b"")
        return []

    async def _keep(self, source: Source, by_name: dict[str, list[OllamaLayer]]) -> None:
        store = self._service.core.store
        records = {_record(source, name): layers for name, layers in by_name.items()}

        def write() -> None:
            with contextlib.suppress(StoreError):  # a full cache still serves
                for record, layers in records.items():
                    data = msgspec.json.encode(layers)
                    if store.writable and store.records.get(record) != data:
                        store.records.put(record, data)

        for record, layers in records.items():
            remember(self._known, record, layers, _REMEMBERED)
        await in_thread(write)


def _record(source: Source, name: str) -> str:
    """It goes with the repo's last model."""
    return f"ollama/{file_key(source.name)}-{file_key(name)}"


def _within(runs: list[bytes | FileRun], span: Span) -> Iterator[bytes | FileRun]:
    start, end = span
    for run in runs:
        low, high = max(start, 0), min(end, len(run))
        if low < high and isinstance(run, bytes):
            yield run[low:high]
        elif low < high and isinstance(run, FileRun):
            yield FileRun(run.path, run.start + low, run.start + high)
        start, end = start - len(run), end - len(run)
