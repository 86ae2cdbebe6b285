"""The hub's protocol, as far as its clients need it to download a model."""

import contextlib
import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from urllib.parse import parse_qs, quote, unquote, urlencode

import msgspec
from aiohttp import web

from preheat._errors import AccessError, GatedError, OriginError
from preheat._manifest import File
from preheat._origins import Source, parse_source
from preheat._origins.base import folders_of
from preheat._server import xet
from preheat._server.delivery import FileDownload, asked_span
from preheat._server.origins import Json, as_commit, repo_path
from preheat._server.replies import Refusal, json_reply, no_entry, small_body
from preheat._server.service import Service
from preheat._server.snapshots import ServedSnapshot
from preheat._server.threads import finishes, in_thread
from preheat._transfer import Priority

_REPO = r"(?P<repo>(?:kernels/)?[^/]+(?:/[^/]+)??)"
_API, _REVISION = rf"/api/(?:models/|(?=kernels/)){_REPO}", r"(?P<revision>[^/]+)"
_PASSED_ON = ("expand", "expand[]", "securityStatus", "include_prs")  # of a request's query
_FILE_AGE = 1.0  # a client asks for many files of a folder at once: one check does for them all
_HASH_WAIT = 2.5  # twice this is well inside the 10 s that clients give a HEAD
_EXO_HASH_WAIT = 13.0  # exo, which uses aiohttp, gives it 30

Row = dict[str, object]
HubHandler = Callable[[Service, web.Request, Source, str], Awaitable[web.StreamResponse]]


async def answer(service: Service, request: web.Request) -> web.StreamResponse:
    # Matched before decoding: a revision may hold an encoded slash.
    for methods, pattern, route in _ROUTES:
        if found := re.fullmatch(pattern, request.rel_url.raw_path):
            parts = {name: unquote(part or "") for name, part in found.groupdict().items()}
            repo = f"kernels/{parts['repo']}" if route is _publisher else parts["repo"]
            source = service.core.named(repo_source(repo, parts.get("revision", "")))
            service.access.admit(request, source)
            if request.method == "OPTIONS":
                return web.Response(status=204)
            if request.method not in methods:
                raise Refusal(405, "This route takes " + " or ".join(methods) + ".", "request")
            return await route(service, request, source, parts.get("path", "").strip("/"))
    message = "This Preheat server gives the hub's models for download, and has no such route."
    raise Refusal(404, message, "not_found")


def repo_source(repo: str, revision: str = "") -> Source:
    revision = "" if revision == "main" else revision
    source = parse_source(f"hf://{repo}@{quote(revision, safe='')}")
    if source.base != f"hf://{repo}" or source.path or source.variant:
        raise Refusal(
            404, "That is no model's name.", "not_found", {"X-Error-Code": "RepoNotFound"}
        )
    return source


async def _resolve(
    service: Service, request: web.Request, source: Source, path: str
) -> web.StreamResponse:
    served = (await service.snapshots.find(source, max_age=_FILE_AGE)).served
    commit = served.snapshot.revision
    if (file := served.files.get(path)) is None:
        raise no_entry(f"{served.source.base} has no file {path}.", commit)
    wait = _EXO_HASH_WAIT if "aiohttp" in request.headers.get("User-Agent", "") else _HASH_WAIT
    etag = await _true_hash(service, served, file, wait * (request.method == "HEAD")) or file.key
    headers = {"ETag": f'"{etag}"', "X-Repo-Commit": commit}
    if headers["ETag"] in request.headers.get("If-None-Match", ""):
        return web.Response(status=304, headers=headers)
    reply = FileDownload(service, request, via="hub")
    reply.writer.response.headers.update(headers | await xet.offer(service, request, served, file))
    return await reply.file(served, file, asked_span(request, file.size, (etag, file.key)))


async def _true_hash(service: Service, served: ServedSnapshot, file: File, wait: float) -> str:
    """exo takes the ETag for the file's hash. A bucket gives none, so `wait` to learn it first."""
    learner = service.learner
    if file.checksum.startswith(("sha256:", "git-sha1:")):
        return learner.true_hash(served, file)
    digest = await in_thread(lambda: learner.true_hash(served, file))
    if digest or not wait or not served.source.is_repo or file.blob:
        return digest
    published = in_thread(lambda: learner.published_hash(served, file))
    if await finishes(published, _HASH_WAIT / 2) and published.result():
        return published.result()
    fetch = service.fetches.join(
        served, served.peered, file, (0, file.size), Priority.READ_AHEAD, 0
    )
    if await finishes(fetch.future, wait) and (job := learner.schedule(served, file)):
        await finishes(job, wait)
    return await in_thread(lambda: learner.true_hash(served, file))


def _row(service: Service, served: ServedSnapshot, file: File) -> Row:
    """A hash that is not known is left empty: clients would take any other for the true one."""
    row: Row = {"type": "file", "path": file.path, "size": file.size}
    digest = service.learner.true_hash(served, file)
    if len(digest) != 64:
        return row | {"oid": digest}
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {file.size}\n"
    blob = f"blob {len(pointer)}\0{pointer}".encode()
    oid = file.blob or hashlib.sha1(blob, usedforsecurity=False).hexdigest()
    return row | {
        "oid": oid,
        "lfs": {"oid": digest, "size": file.size, "pointerSize": len(pointer)},
    }


def _rows(service: Service, served: ServedSnapshot, wanted: Callable[[str], bool]) -> list[Row]:
    oid = as_commit(served.snapshot.revision)
    rows: list[Row] = [
        {"type": "directory", "path": path, "size": 0, "oid": oid}
        for path in sorted(filter(wanted, folders_of(served.files)))
    ]
    return rows + [
        _row(service, served, file) for path, file in served.files.items() if wanted(path)
    ]


def _is_on(request: web.Request, option: str) -> bool:
    return request.query.get(option, "").lower() in ("true", "1")


async def _tree(service: Service, request: web.Request, source: Source, path: str) -> web.Response:
    """In one page, since exo and llama.cpp follow no others."""
    served = (await service.snapshots.find(source)).served
    prefix, recursive = f"{path}/" if path else "", _is_on(request, "recursive")

    def wanted(other: str) -> bool:
        return other.startswith(prefix) and (recursive or "/" not in other[len(prefix) :])

    rows = await in_thread(lambda: _rows(service, served, wanted))
    if path and not rows:
        raise no_entry(f"{served.source.base} has no folder {path}.", served.snapshot.revision)
    return json_reply(rows, headers={"X-Repo-Commit": served.snapshot.revision})


class _PathsRequest(msgspec.Struct):
    """The body of `paths-info`."""

    paths: list[str] | str = []


async def _paths(service: Service, request: web.Request, source: Source, _: str) -> web.Response:
    served = (await service.snapshots.find(source)).served
    body = await small_body(request)
    paths: Sequence[str] = parse_qs(body.decode(errors="replace")).get("paths", [])
    if "json" in request.content_type:
        paths = msgspec.json.decode(body, type=_PathsRequest).paths
    wanted = {paths} if isinstance(paths, str) else set(paths)
    return json_reply(await in_thread(lambda: _rows(service, served, wanted.__contains__)))


async def _hubs_reply(
    service: Service, request: web.Request, source: Source, route: str, *, is_up: bool = True
) -> Json | None:
    """What the hub says, or last said, on one of a repo's routes."""
    query = urlencode([item for item in request.query.items() if item[0] in _PASSED_ON])
    ask = is_up and service.snapshots.is_on_hub(source)
    path = repo_path(source, route)
    return await service.core.hub_replies.get(path, owner=source.name, ask=ask, query=query)


async def _info(service: Service, request: web.Request, source: Source, _: str) -> web.Response:
    """The hub's, since transformers goes by its tags. The commit and files are those served."""
    served, is_up = await service.snapshots.find(source)

    def sibling(file: File) -> Row:
        if not _is_on(request, "blobs"):
            return {"rfilename": file.path}
        row = _row(service, served, file)
        found: Row = {"rfilename": file.path, "size": file.size, "blobId": row["oid"]}
        if isinstance(lfs := row.get("lfs"), dict):
            found["lfs"] = {"sha256": lfs.pop("oid"), **lfs}
        return found

    repo, commit = served.source.repo, served.snapshot.revision
    info: Json = {"id": repo, "modelId": repo, "tags": []}
    with contextlib.suppress(AccessError):  # what is cached is served, whatever the hub says now
        route = f"revision/{commit}"
        info |= await _hubs_reply(service, request, served.source, route, is_up=is_up) or {}
    siblings = await in_thread(lambda: list(map(sibling, served.snapshot.files)))
    info |= {"sha": commit, "siblings": siblings}
    return json_reply(info, headers={"X-Repo-Commit": commit})


async def _refs(service: Service, request: web.Request, source: Source, _: str) -> web.Response:
    """The hub's, with `main` where this server has it. A kernel's versions are its branches."""
    try:
        served, is_up = await service.snapshots.find(source)
    except OriginError:
        if kept := await _hubs_reply(service, request, source, "refs", is_up=False):
            return json_reply(kept)
        raise
    refs: Json = {"branches": [], "tags": [], "converts": [], "pullRequests": []}
    with contextlib.suppress(AccessError):
        refs |= await _hubs_reply(service, request, served.source, "refs", is_up=is_up) or {}
    main = {"name": "main", "ref": "refs/heads/main", "targetCommit": served.snapshot.revision}
    others = [
        it for it in refs["branches"] or () if isinstance(it, dict) and it.get("name") != "main"
    ]
    return json_reply(refs | {"branches": [main, *others]})


async def _auth_check(
    service: Service, request: web.Request, source: Source, _: str
) -> web.Response:
    served, is_up = await service.snapshots.find(source)
    with contextlib.suppress(AccessError):
        reply = await _hubs_reply(service, request, served.source, "auth-check", is_up=is_up)
        if reply is not None or not served.snapshot.is_masked:
            return web.Response(text="OK")
    raise GatedError(f"{source.repo} is gated. Ask for access on its page on the hub.")


async def _publisher(
    service: Service, request: web.Request, source: Source, _: str
) -> web.Response:
    """The `kernels` library loads nothing until it has read that the publisher is trusted."""
    path = f"organizations/{source.repo.removeprefix('kernels/')}"
    reply = await service.core.hub_replies.get(
        path, owner="", ask=service.snapshots.is_on_hub(source)
    )
    if reply is None:
        raise OriginError(f"The hub gives no {path}, and this server has not kept it.")
    return json_reply(reply)


_READ = ("GET", "HEAD")
_ROUTES: list[tuple[tuple[str, ...], str, HubHandler]] = [
    (_READ, rf"{_API}/tree/{_REVISION}(?:/(?P<path>.*))?", _tree),
    (("POST",), rf"{_API}/paths-info/{_REVISION}", _paths),
    (_READ, rf"{_API}/xet-read-token/{_REVISION}", xet.token),
    (_READ, rf"{_API}/refs", _refs),
    (_READ, rf"{_API}/auth-check", _auth_check),
    (_READ, r"/api/organizations/(?P<repo>[^/]+/overview)", _publisher),
    (_READ, rf"{_API}(?:/revision/{_REVISION})?/?", _info),
    (_READ, rf"/(?!api/){_REPO}/resolve/{_REVISION}/(?P<path>.+)", _resolve),
]
