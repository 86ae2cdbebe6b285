"""One push to one server: ask what it lacks, send that as deltas where it can be, and publish."""

import contextlib
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec

from preheat import _formats
from preheat._cache.core import CacheCore
from preheat._cache.files.pushing.payload import (
    BATCH,
    OutgoingFile,
    Payload,
    batches_of,
    reporting,
)
from preheat._errors import (
    ChangedError,
    Error,
    FormatError,
    NoSpaceError,
    NotFoundError,
    OriginError,
    TransientError,
    UsageError,
)
from preheat._manifest import Block
from preheat._origins import Source, parse_source
from preheat._origins.pace import CodingPace, is_this_machine
from preheat._origins.push_messages import (
    BLOCK_HEAD,
    MAX_MODEL_FILES,
    FileOffer,
    MissingReply,
    ModelRequest,
    PublishedReply,
    StagedFile,
    WantedReply,
)
from preheat._origins.server import TIMEOUT, RefusedError, Server
from preheat._system.threads import parallel
from preheat._transfer import OUTAGE, CallContext, retrying

T = TypeVar("T")
R = TypeVar("R")

_CONNECTIONS = 4  # while one codes, others send, and the server decodes
_TIMEOUT = 600.0  # a server hashes and syncs all of a model before it answers
_ROUNDS = 3  # of a server that has lost what it was sent
_REFUSALS: dict[int, type[Error]] = {
    400: UsageError,
    413: UsageError,
    422: FormatError,
    507: NoSpaceError,
}


def ask(
    server: Server,
    method: str,
    route: str,
    query: Mapping[str, str],
    reply: type[T],
    body: bytes | memoryview | None = None,
    *,
    writes: bool = True,
) -> T:
    what, timeout = f"an answer to {method} /v1/{route}", TIMEOUT if body is None else _TIMEOUT
    try:
        response = server.request(
            method, route, query, what=what, body=body, writes=writes, timeout=timeout
        )
    except RefusedError as error:
        raise _REFUSALS.get(error.status, RefusedError)(str(error)) from None
    return server.decode(response, lambda data: msgspec.json.decode(data, type=reply))


class ServerPush:
    """Each step may be taken again, so a broken connection costs only what was on its way."""

    def __init__(
        self, core: CacheCore, server: Server, place: Source, payload: Payload, call: CallContext
    ) -> None:
        if len(payload.files) > MAX_MODEL_FILES:
            raise UsageError(f"A model on a server has {MAX_MODEL_FILES:,} files at most.")
        self.server, self._id = server, server.id
        self._core, self._place, self._payload, self._call = core, place, payload, call
        self._files = [StagedFile(it.path, it.size, it.sha256) for it in payload.files]
        self._size = sum(it.size for it in payload.files)
        self._related = core.bases.related(place.name, self._size)
        host = server.address or server.host.rpartition(":")[0].strip("[]")
        self._pace = None if is_this_machine(host) else CodingPace()
        self._done, self.sent = list[int](), list[int]()

    def _ask(
        self, method: str, route: str, reply: type[T], body: bytes | memoryview, **query: str
    ) -> T:
        def attempt(timeout: float) -> T:
            server = self.server
            try:
                if not server.id:
                    if server.check(timeout) != self._id:
                        raise RefusedError(f"Another server has taken the place of {server.host}.")
                    server.id = self._id
                self.sent.append(len(body))
                self._call.count(len(body))
                return ask(server, method, route, query, reply, body)
            except (RefusedError, ChangedError):
                raise
            except OriginError as error:
                raise TransientError(str(error)) from None

        deadline = time.monotonic() + OUTAGE  # it has been working, and may be restarting
        while True:
            try:
                return retrying(attempt, self._call)
            except (RefusedError, ChangedError):
                raise
            except OriginError as error:
                if time.monotonic() > deadline:
                    problem = str(error).partition("\n")[0]
                    raise OriginError(f"{problem}\nPush again, to go on from here.") from None

    def missing(self) -> list[OutgoingFile]:
        body = msgspec.json.encode(ModelRequest(str(self._place), self._files))
        try:
            paths = set(self._ask("POST", "missing", MissingReply, body).missing)
        except NotFoundError:
            raise OriginError(f"{self.server.host} takes no pushes. Upgrade it.") from None
        return list({it.sha256: it for it in self._payload.files if it.path in paths}.values())

    def stage(self) -> None:
        """Until the server has every file."""
        for _ in range(_ROUNDS - 1):
            with contextlib.suppress(_ForgottenError):
                return self._send_missing()
        return self._send_missing()

    def _send_missing(self) -> None:
        self._payload.hash(files := self.missing())
        wanted = self._in_parallel(self._offer, files)
        lacking = {
            file: [it for it in file.manifest.blocks if it.offset in bases]
            for file, bases in zip(files, wanted, strict=True)
        }
        had = self._size - sum(it.size for blocks in lacking.values() for it in blocks)
        self._done.clear()
        self._call.expect(self._size)
        self._call.track(lambda: had + sum(self._done), had)
        todo = [
            (file, batch, bases)
            for file, bases in zip(files, wanted, strict=True)
            for batch in batches_of(lacking[file], BATCH)
        ]
        self._in_parallel(lambda job: self._send(*job), todo)

    def _in_parallel(self, function: Callable[[T], R], items: list[T]) -> list[R]:
        return reporting(lambda: parallel(function, items, _CONNECTIONS), self._call)

    def _offer(self, file: OutgoingFile) -> dict[int, list[bytes]]:
        """The blocks that the server lacks, by offset, each with the bases that it has."""
        manifest = msgspec.Raw(msgspec.json.encode(file.manifest))
        body = msgspec.json.encode(FileOffer(manifest, file.layout.head))
        reply = self._ask(
            "PUT", "offers", WantedReply, body, source=str(self._place), path=file.path
        )
        return {it.offset: it.bases for it in reply.wanted}

    def _send(self, file: OutgoingFile, blocks: list[Block], bases: dict[int, list[bytes]]) -> None:
        from preheat import _codec

        began, size, body = time.monotonic(), sum(it.size for it in blocks), bytearray()
        codes, has_deltas = self._pace is not None and self._pace.choose(size), False
        with self._payload.opened(file, blocks) as readable, self._core.bases.reader() as reader:
            for block in blocks:
                found = (self._related.find(it) for it in bases.get(block.offset, ()))
                ours = (
                    it.digest for it in found if it and it.size == block.size and reader.add(it)
                )
                olds = {it: old for it in ours if (old := reader.read(it, 0, block.size))}
                data: bytes | memoryview = readable.borrow(block.offset, block.offset + block.size)
                if is_coded := codes or bool(olds):
                    data = _codec.encode(data, _width(file, block), olds)
                body += BLOCK_HEAD.pack(block.offset, len(data), is_coded)
                body += data
                has_deltas |= bool(olds)
        try:
            reply = self._ask("PUT", "blocks", WantedReply, memoryview(body), sha256=file.sha256)
        except ChangedError as error:
            raise _ForgottenError(str(error)) from None
        if self._pace is not None and not has_deltas:
            if codes:
                self._pace.record_coded(size, len(body), time.monotonic() - began)
            else:
                self._pace.record_raw(size, time.monotonic() - began)
        again = {it.offset for it in reply.wanted} if has_deltas else set()
        self._done.append(sum(it.size for it in blocks if it.offset not in again))
        if again:
            self._send(file, [it for it in blocks if it.offset in again], {})

    def publish(self, tag: str | None, keep: int | None, stamp: int) -> Source:
        body = msgspec.json.encode(ModelRequest(str(self._place), self._files, tag, keep, stamp))

        def post() -> Source:
            reply = reporting(lambda: self._ask("POST", "models", PublishedReply, body), self._call)
            pinned = parse_source(reply.source)
            if not pinned.is_pinned:
                raise OriginError(f"{self.server.host} does not answer as a Preheat server.")
            return self._place.at(pinned.revision)

        # Another push may have removed one of these files. That none is missing afterwards does not
        # rule it out: a third may have brought it back.
        for _ in range(_ROUNDS - 1):
            with contextlib.suppress(UsageError, ChangedError):
                return post()
            self.stage()
        return post()


class _ForgottenError(OriginError):
    """A server no longer knows of a file that was offered: it has restarted."""


def _width(file: OutgoingFile, block: Block) -> int:
    tensors = file.layout.tensors
    index = bisect_right(tensors, block.offset, key=lambda info: info.offset)
    return _formats.element_width(tensors[index - 1]) if index else 1
