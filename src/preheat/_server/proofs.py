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
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from preheat._cache import CacheCore
from preheat._cache.servers.fleet import Fleet
from preheat._errors import Error, StoreError
from preheat._manifest import Block, File
from preheat._origins import Source
from preheat._server.body import Body, PassingBody, StoredBody, TrueDigests
from preheat._server.fetches import LINGER, SharedFetches
from preheat._server.options import ServerOptions
from preheat._server.sender import BodyReader
from preheat._server.snapshots import ServedSnapshot
from preheat._server.threads import finishes, in_thread, remember
from preheat._transfer import SnapshotContent

_PREFIX = "sent/"  # no sweep takes these: a client may keep a partial file for any time
_LINE = re.compile(r"^(\d{1,19}) ([0-9a-f]{64}) (\S+)\n", re.MULTILINE)
_REMEMBERED = 256  # files: about 40 kB of memory for each GB of them


class SentBlock(NamedTuple):
    """A block that went out before its file had passed its hash."""

    offset: int
    digest: bytes
    program: str
    """The kind of client that it went to. A client's address can change before it resumes."""

    def is_wrong(self, truth: TrueDigests) -> bool:
        return truth.get(self.offset) != self.digest


class SentReply(msgspec.Struct):
    """What a server tells its peers of one file."""

    confirmed: bool
    blocks: list[SentBlock] = []


class SentBlocks:
    """Those that a server has sent, by file key. Any thread may use it; all but `has` may block."""

    def __init__(self, core: CacheCore, options: ServerOptions) -> None:
        self._store = store = core.store
        self._options = options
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
        """Their lists, and whether every one of them told."""
        token, query = self._options.token, {"source": str(source), "key": key}
        headers = {"Authorization": token and f"Bearer {token}"}
        fleet, replies = Fleet.shared(self._options.peers, headers, self._store), []
        for watch in fleet.up():
            try:
                response = watch.server.request("GET", "sent", query, what="what it has sent")
                replies.append(
                    watch.server.decode(response, msgspec.json.Decoder(SentReply).decode)
                )
            except Error:
                replies.append(SentReply(confirmed=False))
        all_told = fleet.is_whole() and all(it.confirmed or it.blocks for it in replies)
        return [block for reply in replies for block in reply.blocks], all_told


def _lines(blocks: Iterable[SentBlock]) -> bytes:
    """They begin on a line of their own, in case the last write was cut short."""
    return "".join(["\n", *(f"{at} {digest.hex()} {to}\n" for at, digest, to in blocks)]).encode()


class FileProver:
    """Takes a file through its hash once, however many wait: into the store, or through memory."""

    def __init__(self, fetches: SharedFetches, sent: SentBlocks) -> None:
        self._fetches, self._sent = fetches, sent
        self.of_passing: OrderedDict[str, TrueDigests] = OrderedDict()
        """By file key. The store knows those of the files that it holds."""
        self._running: dict[str, tuple[asyncio.Task[TrueDigests], float]] = {}
        """By file key, with when each was last waited for."""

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
