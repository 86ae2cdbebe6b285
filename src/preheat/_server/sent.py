"""The blocks that went out to stock clients before their file had passed its hash.

Those clients check nothing, and resume from what they have. So a block's digest is on disk before
any of it is sent unconfirmed, and is struck off once the file's true digests agree with it. What
stays was wrong. That holds across a crash or an eviction, and peers ask each other for their
lists, since a client may resume on another server than it began on.
"""

import contextlib
import re
import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from preheat._cache.servers.fleet import Fleet
from preheat._errors import Error, StoreError
from preheat._manifest import Block
from preheat._origins import Source
from preheat._server.options import Options
from preheat._store import DiskStore, FileStore

_PREFIX = "sent/"  # no sweep takes these: a client may keep a partial file for any time
_LINE = re.compile(r"^(\d{1,19}) ([0-9a-f]{64}) (\S+)\n", re.MULTILINE)

TrueDigests = Mapping[int, bytes]
"""Of all the blocks of a file that has passed its hash, by offset."""


class SentBlock(NamedTuple):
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
    """One server's list, by file key. Any thread may use it, and all but `has` may block."""

    def __init__(self, store: FileStore, options: Options) -> None:
        self._store, self._options = store, options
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
        sent, store = {SentBlock(b.offset, b.digest, program) for b in blocks}, self._store
        if not sent:
            return
        # A full or read-only cache still serves.
        with self._lock, contextlib.suppress(StoreError):
            known = self._blocks.setdefault(key, set())
            new = sent - known
            known |= new
            if new and isinstance(store, DiskStore) and store.writable:
                store.records.append(_PREFIX + key, _lines(new))
                store.records.sync(_PREFIX + key)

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
                replies.append(watch.server.decode(response, _reply.decode))
            except Error:
                replies.append(SentReply(confirmed=False))
        all_told = fleet.is_whole() and all(it.confirmed or it.blocks for it in replies)
        return [block for reply in replies for block in reply.blocks], all_told


_reply = msgspec.json.Decoder(SentReply)


def _lines(blocks: Iterable[SentBlock]) -> bytes:
    """They begin on a line of their own, in case the last write was cut short."""
    return "".join(["\n", *(f"{at} {digest.hex()} {to}\n" for at, digest, to in blocks)]).encode()
