"""Who can give a snapshot's bytes: the store itself, a copy on this machine, peers, the origin."""

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from preheat._errors import (
    AccessError,
    Error,
    IntegrityError,
    NotCachedError,
    NotFoundError,
    OriginError,
    TransientError,
    warn,
)
from preheat._manifest import Block, File, Snapshot
from preheat._origins import Reader, Reply
from preheat._origins.base import ChecksumKeeper, own_checksum
from preheat._spans import Spans
from preheat._store import FileStore, StoredFile
from preheat._system.threads import parallel
from preheat._transfer import retry
from preheat._transfer.call import CallContext
from preheat._transfer.digests import Digests
from preheat._transfer.filehash import FileHashes
from preheat._transfer.layout import Layout

READER_ERRORS = (OriginError, AccessError, NotFoundError)
_SMALL_CHUNK = 256 << 10  # between looks at whether the call was cancelled


@runtime_checkable
class PartialReader(Protocol):
    """A reader that is asked only for what it says it has. Any other is asked for anything."""

    def available(self, file: File) -> Spans:
        """Whole blocks. It is asked before each request, so it must not block."""


class Peers(Protocol):
    """The Preheat processes that stand between a cache and an origin."""

    def readers(self, file: File) -> Sequence[Reader]: ...

    def swarm(self) -> Callable[[Sequence[Any]], None] | None:
        """If they share out pieces, what takes a transfer's `SharedFile`s and sees them filled."""

    def fetchers(self, file: File) -> Mapping[int, str]:
        """By offset, the member that read from the origin each block that came as a piece."""

    def convict(self, file: File, members: set[str]) -> None:
        """A file failed its hash, and its wrong blocks have been found. These had read them."""

    def known(self, file: File) -> Digests | None:
        """What they have learnt of a file. Never raises."""

    def proved(self, file: File, *, afresh: bool = False) -> Digests | None:
        """Digests that one of them has confirmed. No origin is asked for them. Never raises."""

    def blame(self, reader: Reader) -> None:
        """This reader sent wrong bytes."""

    def forgives(self, file: File) -> bool:
        """A file failed its hash. Whether it is worth asking them for it again."""


@dataclass(eq=False)
class Readers:
    """The readers of one snapshot, and what has been found out about them."""

    snapshot: Snapshot
    origin: Reader
    copies: Callable[[File], Sequence[Reader]] = lambda file: ()
    """Other programs' copies on this machine."""
    peers: Peers | None = None
    offline: bool = False
    tap: Callable[[Reader, Callable[[], Reply]], Reply] = lambda reader, request: request()
    """Each request for blocks is made through this, for whoever wants to time them."""
    sequential: set[str] = field(default_factory=set, init=False)
    """Keys of files for which `Range` was ignored."""
    _distrusted: set[str] = field(default_factory=set, init=False)
    _warned: set[str] = field(default_factory=set, init=False)

    def of(self, file: File) -> list[Reader]:
        """Who may be asked for a file, the best first. Raises if there is no one."""
        readers = [] if file.key in self._distrusted else list(self.copies(file))
        if peers := self.peers_for(file):
            readers += peers.readers(file)
        if not self.offline:
            readers.append(self.origin)
        if not readers:
            raise self.not_cached(file)
        return readers

    def peers_for(self, file: File) -> Peers | None:
        return None if self.offline or file.key in self._distrusted else self.peers

    def distrust(self, key: str) -> None:
        """A file has failed its hash: unless its peers are forgiven, only the origin is asked."""
        file = next((file for file in self.snapshot.files if file.key == key), None)
        if not (file and self.peers and self.peers.forgives(file)):
            self._distrusted.add(key)

    def request(self, reader: Reader, file: File, start: int, end: int) -> Reply:
        revision = self.snapshot.revision
        return self.tap(
            reader, lambda: reader.read(revision, file, start, end, timeout=retry.SILENCE)
        )

    def chunks(
        self, reader: Reader, file: File, start: int, end: int, call: CallContext
    ) -> Iterator[bytes]:
        """As much of `start:end` as one reply holds, unchecked, past the store and the queue."""
        reply = reader.read(self.snapshot.revision, file, start, end, timeout=retry.SILENCE)
        with contextlib.closing(reply):
            if (reply.start, reply.end) == (0, file.size) and (start, end) != (0, file.size):
                self.sequential.add(file.key)
            at, end = reply.start, min(end, reply.end)
            buffer = memoryview(bytearray(min(end - at, _SMALL_CHUNK)))
            while at < end:
                call.check()
                if not (count := reply.readinto(buffer[: end - at])):
                    raise TransientError(f"The reply for {file.path} ended early.")
                if reader.host != "local":
                    call.count(count)
                if at + count > start:
                    yield bytes(buffer[max(start - at, 0) : count])
                at += count

    def read(self, reader: Reader, file: File, start: int, end: int, call: CallContext) -> bytes:
        """All of a small range, unchecked, asking as often as it takes."""
        data = b""
        while (at := start + len(data)) < end:
            data += retry.retrying(
                lambda _: b"".join(self.chunks(reader, file, at, end, call)), call
            )
        return data

    def from_origin(self, file: File, call: CallContext) -> Iterator[bytes]:
        """All of a file, in order."""
        at, backoff = 0, retry.Backoff()
        while at < file.size:
            try:
                for chunk in self.chunks(self.origin, file, at, file.size, call):
                    at, backoff = at + len(chunk), retry.Backoff()
                    yield chunk
            except TransientError as error:
                call.sleep(backoff.delay(error))

    def ask_checksums(self, layouts: Iterable[Layout], call: CallContext) -> None:
        """Give files that have no whole-file hash the one that their bucket keeps, if it does."""

        def ask(layout: Layout) -> None:
            if found := retry.retrying(lambda t: own_checksum(self.origin, layout.file, t), call):
                layout.checksums = [found]

        bare = [layout for layout in layouts if layout.file.size and not layout.checksums]
        if bare and not self.offline and isinstance(self.origin, ChecksumKeeper):
            # A node that reads from a server may have no way to the bucket.
            parallel(ask, [it for it in bare if self.of(it.file)[0] is self.origin], 32)

    def file_hashes(self, layout: Layout, call: CallContext) -> FileHashes | None:
        """To check all of a file against. None if no hash is published, even by its bucket."""
        self.ask_checksums([layout], call)
        return FileHashes(layout.file, layout.checksums) if layout.checksums else None

    def not_cached(self, file: File) -> NotCachedError:
        return NotCachedError(
            f"What is needed of {file.path} ({self.snapshot.name}) is not in the cache, and "
            "Preheat is offline.\nUnset PREHEAT_OFFLINE and HF_HUB_OFFLINE, or bring the files "
            "with `preheat import`."
        )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def passed_over(self, reader: Reader, successor: Reader, error: Error) -> None:
        """Warn that a reader has been given up, and blame a peer that sent wrong bytes."""
        reason = str(error).splitlines()[0]
        if self.peers is not None and isinstance(error, IntegrityError):
            self.peers.blame(reader)
        self.warn_once(reader.host, f"Going on from {successor.host}, not {reader.host}: {reason}")


class StoreReader:
    """Gives one file's blocks from other files in the store that have the same digests."""

    host = "local"

    def __init__(self, store: FileStore, places: dict[Block, tuple[str, int, int]]) -> None:
        """`places` has the key, the size and the offset at which each block should be."""
        self._store, self._places = store, places
        self._blocks = sorted(places, key=_offset)
        self._available = Spans.of(places)

    def available(self, file: File) -> Spans:
        return self._available

    def lacks(self, start: int) -> None:
        """The block at `start` has turned out to be gone or damaged."""
        block = self._blocks[bisect_left(self._blocks, start, key=_offset)]
        self._available -= Spans.of([block])

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        first = bisect_left(self._blocks, start + 1, key=_offset) - 1
        blocks = self._blocks[first : bisect_left(self._blocks, end, key=_offset)]
        return _StoreReply(self._store, [(block, *self._places[block]) for block in blocks])


def _offset(block: Block) -> int:
    return block.offset


class _StoreReply:
    """Touching blocks, one at a time. One that is gone reads as zeros, and fails its digest."""

    sized = True

    def __init__(self, store: FileStore, places: list[tuple[Block, str, int, int]]) -> None:
        self.start, self.end = places[0][0].offset, places[-1][0].offset + places[-1][0].size
        self._store, self._places = store, iter(places)
        self._open: dict[str, StoredFile | None] = {}
        self._rest = memoryview(b"")

    def readinto(self, buffer: memoryview) -> int:
        if not self._rest:
            block, key, size, offset = next(self._places)
            if key not in self._open:
                self._open[key] = self._store.hold(key, size)
            stored = self._open[key]
            data = stored.read(offset, offset + block.size) if stored else None
            self._rest = memoryview(data or bytes(block.size))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def close(self) -> None:
        for stored in filter(None, self._open.values()):
            stored.close()

    def abort(self) -> None:
        """It never waits."""
