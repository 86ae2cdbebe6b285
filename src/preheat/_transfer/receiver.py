"""From a reply's body to marked blocks: receive, hash, write, then mark."""

import contextlib
import threading
import time
from collections.abc import Callable

from preheat._errors import TransientError
from preheat._manifest import Block
from preheat._origins import Reply
from preheat._system.forks import renewed_in_child
from preheat._transfer.filehash import Crc
from preheat._transfer.layout import BlockHasher
from preheat._transfer.wanted_file import WantedFile

# A read should take about this long, so that rates are current and a drop loses little.
_READ_SECONDS = 0.01
_CROWD = 8  # connections; more take longer reads, or their threads would queue for the GIL
_SMALLEST_READ = 32 << 10
# On a slow link, write at least this often: other processes take the mtime as a sign of life.
_FLUSH_SECONDS = 0.25
# Each hash lets go of the GIL. With this many in a chunk, handing it from thread to thread costs
# more than the hashes do, so one thread at a time cuts such chunks.
_MANY_BLOCKS = 64
_small_blocks_turn = renewed_in_child(threading.Lock())


class MismatchError(Exception):
    """A block's bytes do not have the digest that is known for it."""

    def __init__(self, got: Block) -> None:
        self.got = got


class Receiver:
    """Reads one reply into a file's mirror. Once `guard` raises, it touches the mirror no more."""

    def __init__(
        self,
        file: WantedFile,
        reply: Reply,
        buffer: memoryview,
        *,
        guard: contextlib.AbstractContextManager[object],
        on_read: Callable[[int, float], None],
        on_mark: Callable[[], None],
        connections: int,
    ) -> None:
        self._file, self._reply, self._buffer = file, reply, buffer
        self._guard, self._on_read, self._on_mark = guard, on_read, on_mark
        self._at = reply.start
        self._read_size = 4 * _SMALLEST_READ
        self._read_seconds = _READ_SECONDS * max(connections / _CROWD, 1)
        self._held: list[Block] = []
        self._crc: Crc | None = None
        self.written = 0
        """The offset up to which the last span is written and may be resumed from."""

    def take(self, start: int, resume: int, end: int) -> None:
        """Keep the blocks `start:end`, as far as the reply goes. `start:resume` is written."""
        size, hasher = len(self._buffer), BlockHasher(self._file.layout, start)
        for offset in range(start, resume, size):
            # From the mirror, not from memory: the digest has to describe what is there now.
            chunk = self._buffer[: min(size, resume - offset)]
            with self._guard:
                self._file.mirror.read_into(chunk, offset)
                hasher.update(chunk)
        self._skip(resume)
        is_all = resume == start and end <= self._reply.end and self._reply.sized
        self._crc = self._file.crc.fresh() if self._file.crc and is_all else None
        self._span = start, end
        end = min(end, self._reply.end)
        while (offset := self._at) < end:
            # Chunks end on multiples of their size, which lets the page cache use large pages.
            chunk = self._buffer[: min(end - offset, size - offset % size)]
            try:
                self._fill(chunk)
            finally:
                if self._at > offset:
                    self._keep(hasher, offset, chunk[: self._at - offset])

    def finish(self) -> None:
        """Mark what had to wait for the end of a body with no stated length."""
        if self._held:
            self._skip(self._reply.end)
            with self._guard:
                self._mark(self._held)

    def _skip(self, offset: int) -> None:
        offset = min(offset, self._reply.end)
        while self._at < offset:
            self._fill(self._buffer[: offset - self._at])

    def _fill(self, chunk: memoryview) -> None:
        filled, began = 0, time.monotonic()
        then = began
        while filled < len(chunk) and then - began < _FLUSH_SECONDS:
            count = self._reply.readinto(chunk[filled : filled + self._read_size])
            if not count:
                raise TransientError(f"The reply for {self._file.file.path} ended early.")
            now = time.monotonic()
            if now - then > 2 * self._read_seconds:
                self._read_size = max(self._read_size // 2, _SMALLEST_READ)
            elif now - then < self._read_seconds / 2:
                self._read_size = min(self._read_size * 8, len(self._buffer))
            filled, then = filled + count, now
            self._at += count
            self._on_read(count, now)

    def _keep(self, hasher: BlockHasher, offset: int, chunk: memoryview) -> None:
        with self._guard:
            are_small = hasher.ends(_MANY_BLOCKS, len(chunk))
            with _small_blocks_turn if are_small else contextlib.nullcontext():
                blocks, wrong = self._checked(hasher.update(chunk))
            if wrong is not None:
                chunk = chunk[: max(wrong.offset - offset, 0)]
            self._file.mirror.write(offset, chunk)
            if self._crc is not None:  # now, while it is in the CPU's cache
                self._crc.update(chunk)
                if self._file.mirror.ledger.present.within(offset, offset + len(chunk)):
                    self._crc = None  # the mirror has kept another writer's bytes, not these
            if self._reply.sized:
                self.written = offset + len(chunk) if wrong is None else wrong.offset
                self._mark(blocks)
            else:
                self._held += blocks
        if wrong is not None:
            raise MismatchError(wrong)

    def _checked(self, blocks: list[Block]) -> tuple[list[Block], Block | None]:
        """The blocks before the first that is wrong, each at the level of its known digest."""
        if (digests := self._file.digests) is not None:
            for index, block in enumerate(blocks):
                if expected := digests.get(block.offset, block.size):
                    if expected.digest != block.digest:
                        return blocks[:index], block
                    blocks[index] = expected
        return blocks, None

    def _mark(self, blocks: list[Block]) -> None:
        if blocks:
            self._file.mirror.mark(blocks)
            self._file.raise_if_condemned()
            if self._crc is not None and self.written == self._span[1]:
                self._file.part_crcs[self._span[0]] = self._crc
            self._on_mark()
