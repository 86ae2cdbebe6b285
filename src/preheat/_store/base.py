"""What a store is: the public protocol, and the view of it that the engine uses."""

import enum
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

from blake3 import blake3

from preheat._manifest import BLOCK_SIZE, Block, Level
from preheat._spans import Spans
from preheat._store.ledger import Ledger, end_of, runs
from preheat._system.locks import Locks
from preheat._system.machine import cores
from preheat._system.threads import parallel


@runtime_checkable
class Store(Protocol):
    """Bytes by key. Pass one to `Cache(store=...)`.

    Keys are short ASCII paths. A value is a block of at most 4 MiB, or a small record. Methods are
    called from many threads. A store may lose any value at any time, and what it returns is
    checked against its digest.
    """

    def get(self, key: str) -> bytes | None:
        """The value, or None if there is none."""

    def put(self, key: str, data: bytes) -> None:
        """Keep `data`, in place of any earlier value."""

    def delete(self, key: str) -> None:
        """Forget the key. One that is not there is no error."""

    def list(self, prefix: str) -> Iterable[str]:
        """The keys that start with `prefix`, in any order."""


class Lag(enum.Enum):
    """How far the disk may fall behind the bytes that can be read."""

    NONE = enum.auto()
    BOUNDED = enum.auto()
    """By a fixed amount, besides what tensors map."""
    SPARE = enum.auto()
    """By as much as there is memory to spare."""
    MAPPED = enum.auto()
    """Likewise, and tensors will map all of it."""


class StoredFile(ABC):
    """What a store holds of one file."""

    def __init__(self, key: str, size: int) -> None:
        self.key = key
        self.size = size
        self.ledger = Ledger()
        self.generation = b""
        """Present bytes never change while this stays the same. Empty promises nothing."""
        self.bad: list[Block] = []
        """Blocks that were marked but failed their hash on opening. They are not present."""
        self._lock = threading.Lock()

    @property
    def complete(self) -> bool:
        return self.ledger.present.covers(0, self.size)

    @abstractmethod
    def read(self, start: int, end: int) -> bytes | None:
        """Bytes that are marked present, or None if they turn out to be gone."""

    @abstractmethod
    def put(self, run: Sequence[Block], data: bytes | memoryview) -> None:
        """Write a run of touching blocks, and mark them present."""

    @abstractmethod
    def vouch(self, spans: Spans, level: Level) -> None:
        """Record that a published hash has confirmed these present bytes."""

    @abstractmethod
    def discard(self, *, condemn: bool = False) -> None:
        """Take this generation out of the store. `condemn` tells its other users to stop too."""

    @abstractmethod
    def keep_only(self, blocks: Sequence[Block], *, evicting: bool = False) -> None:
        """Drop every other block, without disturbing a reader. This handle is then spent.

        Unless it is `evicting`, the others are damaged.
        """

    def denounce(self, blocks: Sequence[Block]) -> None:  # noqa: B027
        """Record that these blocks failed their digests, so that no later load takes them."""

    def is_current(self) -> bool:
        """Whether this handle, kept from an earlier call, still describes the store."""
        return False

    def begin(self) -> bool:
        """Get ready to write. False if that cannot be done."""
        return True

    def allow(self, lag: Lag) -> None:  # noqa: B027
        """Until `finish`, let a slow disk fall this far behind what can be read."""

    def reserve(self, spans: Spans) -> None:  # noqa: B027
        """Take the room for bytes that are about to be written."""

    def finish(self) -> None:  # noqa: B027
        """Stop writing."""

    def close(self) -> None:
        self.finish()

    def damaged(self, blocks: Iterable[Block]) -> list[Block]:
        """Hash these blocks again, on every core, and return those that do not match."""
        found = parallel(self._damaged_in, list(runs(blocks)), cores())
        return [block for bad in found for block in bad]

    def chunks(self) -> Iterator[memoryview]:
        """All of a complete file. Each is valid until the next, and one that is gone is empty."""
        for at in range(0, self.size, BLOCK_SIZE):
            yield memoryview(self._read_to_hash(at, min(at + BLOCK_SIZE, self.size)) or b"")

    def digest(self, block: Block) -> Block:
        """The block as it reads now."""
        data = self.read(block.offset, block.offset + block.size) or b""
        return Block(block.offset, block.size, blake3(data).digest(), Level.FIRST_USE)

    def _read_to_hash(self, start: int, end: int) -> bytes | memoryview | None:
        """Like `read`, but valid only until this thread's next call."""
        return self.read(start, end)

    def _damaged_in(self, run: list[Block]) -> list[Block]:
        data = _read_run(self._read_to_hash, run)
        if data is None and len(run) > 1:
            return [bad for block in run for bad in self._damaged_in([block])]
        return run if data is None else mismatches(run, data)


class FileStore(ABC):
    """A store, seen a file at a time."""

    records: Store
    """Names, pins and the like."""

    @functools.cached_property
    def writable(self) -> bool:
        return True

    @functools.cached_property
    def _locks(self) -> Locks:
        """Between threads only, unless the store has a place for a lock file."""
        return Locks(None)

    @abstractmethod
    def hold(
        self, key: str, size: int, *, create: bool = False, repair: bool = True
    ) -> StoredFile | None:
        """A checked handle of the file. None if it has no entry and none can or should be made.

        With `repair`, an entry that is found damaged is first replaced by its sound blocks.
        """

    @abstractmethod
    def peek(self, key: str, size: int) -> StoredFile | None:
        """A handle that shows what is marked, with nothing checked and nothing repaired."""

    def peek_readable(self, key: str, size: int) -> StoredFile | None:
        """Likewise, with what this process can read though a slow disk does not have it yet."""
        return self.peek(key, size)

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """The room that each file takes, by key, but for what is `shared`."""

    def shared(self) -> dict[str, int]:
        """By key, the bytes that have a name outside the store too: removing them frees nothing."""
        return {}

    @abstractmethod
    def usage(self) -> int:
        """The room that everything takes, but for what is `shared`."""

    def keep_tally(self) -> None:  # noqa: B027
        """`usage` will be asked for often."""

    def recount(self) -> None:  # noqa: B027
        """Have the next `usage` measure everything again."""

    @abstractmethod
    def remove(self, key: str) -> None: ...

    @abstractmethod
    def find(self, digests: set[bytes]) -> dict[str, tuple[int, list[Block]]]:
        """Where blocks with these digests may be: each file's size and blocks, by key."""

    def link(self, stored: StoredFile, key: str) -> bool:
        """Give a file a second key, at no cost in space. False where that cannot be done."""
        return False

    def append_record(self, key: str, data: bytes) -> None:
        self.records.put(key, (self.records.get(key) or b"") + data)

    def sync_record(self, key: str) -> None:  # noqa: B027
        """Make a record survive a power cut, if anything can."""

    def ignore_claims(self) -> None:
        """Fetch what another process has claimed: it may be waiting for this one."""
        self._locks.heeds_claims = False

    def lease(self, keys: Iterable[str]) -> AbstractContextManager[None]:
        """Ask eviction to pass over these files for now."""
        return self._locks.flags([key.encode() for key in keys])

    def is_leased(self, key: str, *, own: int = 0) -> bool:
        """Whether there are leases on the file beyond the caller's `own`."""
        return self._locks.is_raised(key.encode(), own=own)

    def exclusive(self) -> AbstractContextManager[None]:
        """Keep others from making room meanwhile, as far as locks allow."""
        return self._locks.exclusive()


def mismatches(run: Sequence[Block], data: bytes | memoryview) -> list[Block]:
    """The blocks of a run whose digests `data` does not have."""
    view, base = memoryview(data), run[0].offset
    return [
        block
        for block in run
        if blake3(view[block.offset - base :][: block.size]).digest() != block.digest
    ]


def _read_run(
    read: Callable[[int, int], bytes | memoryview | None], run: list[Block]
) -> bytes | memoryview | None:
    """None also for more than a block's worth: a damaged ledger's row may say anything."""
    return read(run[0].offset, end_of(run)) if run[0].size <= BLOCK_SIZE else None


def copy_blocks(source: StoredFile, target: StoredFile, blocks: Iterable[Block]) -> None:
    """Copy each block whose digest holds."""
    for run in runs(blocks):
        data = _read_run(source.read, run)
        if data is not None and not mismatches(run, data):
            target.put(run, data)
        elif len(run) > 1:
            for block in run:
                copy_blocks(source, target, [block])
