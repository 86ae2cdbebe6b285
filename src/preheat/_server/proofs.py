"""A file's true digests, and the blocks that went out before they were known.

Stock clients check nothing, and resume from what they have. So a block's digest is on disk before
any of it is sent unconfirmed, and is struck off once the file's true digests agree with it. What
stays was wrong. That holds across a crash or an eviction, and peers ask each other for their
lists, since a client may resume on another server than it began on.
"""

import asyncio
import contextlib
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import msgspec

from preheat._cache.servers.fleet import Fleet
from preheat._errors import DiscardedError, Error, StoreError
from preheat._manifest import BLOCK_SIZE, Block, File
from preheat._origins import Source
from preheat._server.body import Body, PassingBody, StoredBody, TrueDigests
from preheat._server.core import ServerCore
from preheat._server.fetches import LINGER, ServedFile, SharedFetches
from preheat._server.options import ServerOptions
from preheat._server.sender import BodyReader
from preheat._server.snapshots import ServedSnapshot
from preheat._server.threads import finishes, in_thread, remember
from preheat._spans import Span, Spans
from preheat._system.threads import parallel, spawn
from preheat._transfer import MISMATCHES, CallContext, SnapshotContent

T = TypeVar("T")

_PREFIX = "sent/"  # no sweep takes these: a client may keep a partial file for any time
_LINE = re.compile(r"^(\d{1,19}) ([0-9a-f]{64}) (\S+)\n", re.MULTILINE)
_REMEMBERED = 256  # files: about 40 kB of memory for each GB of them
_OTHERS_WAIT = 1.5  # for peers whose silence stops nothing
_ASKS_AT_ONCE = 32
_HANG_UP = {"Connection": "close"}  # peers are seldom asked, and may be many


class SentBlock(NamedTuple):
    """A block that went out before its file had passed its hash."""

    offset: int
    digest: bytes
    program: str
    """The kind of client that it went to. A client's address can change before it resumes."""

    def is_wrong(self, truth: TrueDigests) -> bool:
        return truth.get(self.offset) != self.digest


class SentReply(msgspec.Struct):
    """What a server tells its peers of one file, at `GET /v1/sent?source=&key=`."""

    confirmed: bool
    """Whether every block that it sent has been found right."""
    blocks: list[SentBlock] = []


class SentBlocks:
    """Those that a server has sent, by file key. Any thread may use it; all but `has` may block."""

    def __init__(self, core: ServerCore, options: ServerOptions) -> None:
        self._store = store = core.store
        self._core, self._options = core, options
        self._lock = threading.Lock()
        self._blocks: dict[str, set[SentBlock]] = {}
        self.wrong: set[str] = set()
        """The files of which wrong bytes are known to have gone out."""
        for record in store.records.list(_PREFIX):
            lines = _LINE.findall((store.records.get(record) or b"").decode(errors="replace"))
            found = {SentBlock(int(at), bytes.fromhex(digest), to) for at, digest, to in lines}
            self._blocks[record.removeprefix(_PREFIX)] = found

    def has(self, key: str) -> bool:
        return key in self._blocks

    def of(self, key: str) -> list[SentBlock]:
        with self._lock:
            return list(self._blocks.get(key, ()))

    def add(self, key: str, blocks: Iterable[Block], program: str) -> None:
        """Returns once they would survive a power cut. No other call waits for that."""
        sent, store = {SentBlock(b.offset, b.digest, program) for b in blocks}, self._store
        if not sent:
            return
        with contextlib.suppress(StoreError):  # a full or read-only cache still serves
            with self._lock:
                known = self._blocks.setdefault(key, set())
                new = sent - known
                known |= new
                if new and store.writable:
                    store.append_record(_PREFIX + key, _lines(new))
            store.sync_record(_PREFIX + key)  # with none new too: another's sync may be under way

    def settle(self, key: str, truth: TrueDigests) -> None:
        """Strike off the blocks that were right."""
        records = self._store.records
        with self._lock, contextlib.suppress(StoreError):
            if (before := self._blocks.get(key)) is None:
                return
            if wrong := {block for block in before if block.is_wrong(truth)}:
                self._blocks[key] = wrong  # the record stays as it is: a rewrite could be lost
                self.wrong.add(key)
            else:
                del self._blocks[key]
                records.delete(_PREFIX + key)

    def of_peers(self, source: Source, key: str) -> tuple[list[SentBlock], bool]:
        """Their lists, and whether each that could have had this client told."""
        query, decode = {"source": str(source), "key": key}, msgspec.json.Decoder(SentReply).decode
        replies, is_all = ask_peers(self._core, self._options, "sent", query, decode)
        all_told = is_all and all(it.confirmed or it.blocks for it in replies)
        return [block for reply in replies for block in reply.blocks], all_told


def ask_peers(
    core: ServerCore,
    options: ServerOptions,
    route: str,
    query: dict[str, str],
    decode: Callable[[bytes], T],
) -> tuple[list[T], bool]:
    """The replies of a server's peers, and whether all that share its stock clients gave one.

    It blocks until those have replied or failed, and a short while for the rest.
    """
    headers = {"Authorization": options.token and f"Bearer {options.token}"}
    fleet, replies = Fleet.shared(options.peers, headers, core.store), dict[str, T]()
    up = {watch.server.id: watch.server for watch in fleet.up()}
    fronted = fleet.fronted_with(core.id)
    needed = {server.id for server in fronted} - {""}
    is_whole = set(fronted).isdisjoint(fleet.down())
    deadline = time.monotonic() + _OTHERS_WAIT

    def ask(member: str) -> None:
        with contextlib.suppress(Error):
            if member in needed or time.monotonic() < deadline:
                server, what = up[member], f"its word on {route}"
                response = server.request("GET", route, query, what=what, headers=_HANG_UP)
                replies[member] = server.decode(response, decode)

    rest = spawn(lambda: parallel(ask, list(up.keys() - needed), _ASKS_AT_ONCE), "peers")
    parallel(ask, list(up.keys() & needed), _ASKS_AT_ONCE)
    rest.join(max(deadline - time.monotonic(), 0))
    return list(replies.values()), is_whole and needed <= replies.keys()


def _lines(blocks: Iterable[SentBlock]) -> bytes:
    """They begin on a line of their own, in case the last write was cut short."""
    return "".join(["\n", *(f"{at} {digest.hex()} {to}\n" for at, digest, to in blocks)]).encode()


async def has_hash(served: ServedSnapshot, file: File, *, is_cached: bool) -> bool:
    """Whether the file's origin publishes a hash of it."""

    def look() -> bool:
        with contextlib.closing(served):
            if is_cached:  # it is served with its origin down
                return bool(served.layout(file, served.direct, CallContext()).checksums)
            return bool(served.checksums(file, served.peered, CallContext()))

    return bool(file.checksum) or await in_thread(look)


class _BodyCopier(BodyReader):
    """Hands a body's bytes to a function, on a thread."""

    take: Callable[[bytes], object]

    @property
    def rest(self) -> Span:
        return self._at, self._end

    async def _take(self, view: ServedFile, end: int) -> None:
        def copy() -> int:
            self.take(data := view.read(self._at, min(end, self._at + BLOCK_SIZE)))
            return len(data)

        self._at += await in_thread(copy)


class FileProver:
    """Takes a file through its hash once, however many wait: into the store, or through memory."""

    def __init__(self, fetches: SharedFetches, sent: SentBlocks) -> None:
        self._fetches, self._sent = fetches, sent
        self.of_passing: OrderedDict[str, TrueDigests] = OrderedDict()
        """By file key. The store knows those of the files that it holds."""
        self._running: dict[str, tuple[asyncio.Task[TrueDigests], float]] = {}
        """By file key, with when each was last waited for."""
        self._unsent: OrderedDict[str, Spans] = OrderedDict()
        """By file key: what `confirm` had to fetch, and no client has asked for since."""

    async def confirm(self, served: ServedSnapshot, file: File) -> TrueDigests | None:
        """Wait until a file has passed its hash, whatever is here of it. None if it has none."""
        view = await in_thread(lambda: ServedFile.of(served.direct, file))
        if view and view.is_proven:
            return await in_thread(view.digests)
        if not await has_hash(served, file, is_cached=view is not None and view.data.has()):
            return None
        lacking = Spans.first(file.size) - (view.data.present if view else Spans())
        remember(self._unsent, file.key, self._unsent.get(file.key, Spans()) | lacking, _REMEMBERED)
        for _ in range(MISMATCHES - 1):
            with contextlib.suppress(DiscardedError):
                return await self.prove(served, served.peered, file)
        return await self.prove(served, served.peered, file)

    def take_misses(self, file: File, span: Span) -> Spans:
        """What was fetched ahead of a client's requests is a miss for the first of them."""
        if not (unsent := self._unsent.get(file.key)):
            return Spans()
        self._unsent[file.key] = unsent - Spans([span])
        return unsent & Spans([span])

    async def read(
        self, served: ServedSnapshot, file: File, span: Span, take: Callable[[bytes], object]
    ) -> None:
        """Call `take`, on a thread, with these bytes in order: confirmed, if they can be."""
        truth = await self.confirm(served, file)
        for is_passing in (True,) if truth else (False, True):
            given = self._fetches, served, served.peered, file, span
            body: Body = (
                PassingBody(*given, hashed=False, truth=truth)
                if is_passing
                else StoredBody(*given, hashed=False)
            )
            copier = _BodyCopier(body, span, served.core.meter)
            copier.take = take
            try:
                with contextlib.closing(body):
                    return await copier.run()
            except StoreError:
                if is_passing:
                    raise
                span = copier.rest

    async def prove(
        self, served: ServedSnapshot, content: SnapshotContent, file: File
    ) -> TrueDigests:
        task = self._running.get(file.key, (None,))[0]
        if task is None or task.done():
            self._fetches.refuse_if_spoilt(file)
            task = asyncio.create_task(self._prove(served, content, file))
            task.add_done_callback(lambda it: it.cancelled() or it.exception())  # all may have left
        while True:
            self._running[file.key] = task, time.monotonic()
            if await finishes(task, LINGER / 2):
                return task.result()

    async def _prove(
        self, served: ServedSnapshot, content: SnapshotContent, file: File
    ) -> TrueDigests:
        whole = 0, file.size

        async def read(body: Body) -> Body:
            with contextlib.closing(body):
                await BodyReader(body, whole, served.core.meter).run()
            return body

        try:
            body = await read(StoredBody(self._fetches, served, content, file, whole, hashed=True))
        except StoreError:
            if known := self.of_passing.get(file.key):
                return known
            body = await read(PassingBody(self._fetches, served, content, file, whole, hashed=True))
        return await self.passed(file, body)

    def passed(self, file: File, body: Body) -> "asyncio.Future[TrueDigests]":
        """A body of all the file has been confirmed. This goes on if its client hangs up."""
        if isinstance(body, PassingBody):
            remember(self.of_passing, file.key, body.digests(), _REMEMBERED)

        def settle() -> TrueDigests:
            self._sent.settle(file.key, truth := body.digests())
            return truth

        return in_thread(settle)

    def tidy(self) -> None:
        for key, (task, wanted_at) in list(self._running.items()):
            if task.done() or time.monotonic() - wanted_at > LINGER:
                task.cancel()
                del self._running[key]
