"""JSON replies, refusals, and what each of the library's errors becomes."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Coroutine

import msgspec
from aiohttp import web
from blake3 import blake3

from preheat import _errors as errors
from preheat._origins.server import DIGEST_HEADER, PARTLY_REPLACED
from preheat._server.threads import finishes

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_BODY_SECONDS = 30.0  # or a client that never ends its request would keep a connection for ever
_QUIET = 20.0  # proxies give up after a minute of silence
_ON_THE_SERVER = (
    "It is the Preheat server's own login that counts: a client's token is never passed on. Log "
    "in on the server."
)
_CODES: dict[type[errors.Error], str] = {
    errors.NoSuchRevisionError: "RevisionNotFound",
    errors.NotFoundError: "RepoNotFound",
    errors.GatedError: "GatedRepo",
    errors.PartlyReplacedError: PARTLY_REPLACED,
}
# The most specific first.
_KINDS: tuple[tuple[type[errors.Error], int, str], ...] = (
    (errors.ServerOwnedError, 409, "request"),
    (errors.UsageError, 400, "request"),
    (errors.NotFoundError, 404, "not_found"),
    (errors.AccessError, 403, "origin_access"),
    (errors.ChangedError, 412, "origin"),
    (errors.OriginError, 502, "origin"),
    (errors.IntegrityError, 502, "integrity"),
    (errors.FormatError, 422, "format"),
    (errors.NoSpaceError, 507, "store"),
    (errors.StoreError, 500, "store"),
)
KINDS = (*dict.fromkeys(kind for _, _, kind in _KINDS), "denied", "internal")


class Refusal(Exception):
    """Ends a request with an error reply. `kind` is its label in the metrics."""

    def __init__(
        self, status: int, message: str, kind: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.kind, self.headers = status, kind, headers or {}

    def reply(self) -> web.Response:
        message = str(self).encode(errors="backslashreplace").decode()
        line = re.sub(r"[^ -~]+", " ", message)[:1000]
        headers = {"X-Error-Message": line, **self.headers}
        return json_reply({"error": message}, status=self.status, headers=headers)


def no_entry(message: str, commit: str) -> Refusal:
    headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
    return Refusal(404, message, "not_found", headers)


def refusal_for(error: errors.Error) -> Refusal:
    if isinstance(error, errors.TransientError) and error.retry_after:
        return Refusal(429, str(error), "origin", {"Retry-After": f"{error.retry_after:.0f}"})
    status, kind = next(
        ((status, kind) for cls, status, kind in _KINDS if isinstance(error, cls)),
        (500, "internal"),
    )
    code = next((code for cls, code in _CODES.items() if isinstance(error, cls)), "")
    is_of_login = isinstance(error, errors.AccessError | errors.NoSuchRepoError)
    message = f"{error} {_ON_THE_SERVER}" if is_of_login else str(error)
    return Refusal(status, message, kind, {"X-Error-Code": code} if code else None)


async def small_body(request: web.Request) -> bytes:
    async with asyncio.timeout(_BODY_SECONDS):
        return await request.read()


def json_reply(
    value: object, *, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    body = msgspec.json.encode(value)
    headers = {DIGEST_HEADER: blake3(body).hexdigest(), **(headers or {})}
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


async def slow_json_reply(
    request: web.Request, work: Coroutine[None, None, object]
) -> web.StreamResponse:
    """For work that may take hours. Spaces keep the line alive, and an error after one cuts it."""
    task = asyncio.create_task(work)
    try:
        if await finishes(task, _QUIET):
            return json_reply(task.result())
        response = web.StreamResponse(headers={"X-Accel-Buffering": "no"})  # for nginx
        response.content_type = "application/json"
        await response.prepare(request)
        while not task.done():
            await response.write(b" ")
            await finishes(task, _QUIET)
        if (error := task.exception()) is None:
            await response.write(msgspec.json.encode(task.result()))
        elif request.transport is not None:
            errors.warn(f"A reply to {request.remote} was cut short. {error}")
            request.transport.abort()
        return response
    finally:
        task.cancel()
