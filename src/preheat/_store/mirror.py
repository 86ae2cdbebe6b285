"""Mirrors: files that hold an origin file's bytes at the same offsets, and can be mapped."""

import contextlib
import mmap
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from preheat._errors import ChangedError, Error, NoSpaceError, StoreError, warn
from preheat._manifest import BLOCK_SIZE, Block, File, Level
from preheat._spans import Spans
from preheat._store.base import StoredFile
from preheat._store.ledger import end_of, runs
from preheat._system import disk
from preheat._system.mapping import map_over, map_private

# A smaller range is copied: that is faster, and a process has only 65,000 mappings.
SMALLEST_MAPPING = 128 << 10

_scratch = threading.local()


def _scratch_buffer(size: int) -> memoryview:
    """The thread's own, up to a block's size."""
    if size > BLOCK_SIZE:
        return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    if not hasattr(_scratch, "buffer"):
        _scratch.buffer = memoryview(bytearray(BLOCK_SIZE))
    buffer: memoryview = _scratch.buffer
    return buffer[:size]


class OpenFile(Protocol):
    """A file with some of a mirror's bytes. Its descriptor stays open while it lives."""

    fd: int

    def mapped_by(self, view: object) -> None: ...


class Extent(NamedTuple):
    """Bytes of a mirror, and the file that has them at the same offsets."""

    start: int
    end: int
    file: OpenFile


class Mirror(StoredFile):
    """A mirror that only this handle knows. It owns `fd`."""

    def __init__(self, key: str, size: int, fd: int, place: object) -> None:
        super().__init__(key, size)
        self.fd = fd
        self.place = place
        """Where it is, for messages."""
        self._seen = (-1, 0.0)  # an mtime, and when it was first seen
        self._abandoned = False

    def refresh(self) -> None:
        """Learn what other writers have marked."""

    @property
    def is_synced(self) -> bool:
        return True

    def sync(self) -> None:
        """Make what is marked so far survive a power cut, if anything can."""

    def claim(self, start: int, end: int) -> bool:
        """Tell other writers that this one is fetching a range. False if one of them is."""
        return True

    def release(self, start: int, end: int) -> None:
        """Give up a claim."""

    def is_abandoned(self, seconds: float) -> bool:
        """Whether no one has written for so long that claims are to be ignored."""
        now = time.monotonic()
        with disk.explained(self.place):
            mtime = os.fstat(self.fd).st_mtime_ns
        if mtime != self._seen[0] and not self._abandoned:
            self._seen = (mtime, now)
        self._abandoned = now - self._seen[1] > seconds
        return self._abandoned

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """Write bytes without marking them. Those that are present already stay as they are."""
        view = memoryview(data)
        try:
            for start, end in self.ledger.present.gaps(offset, offset + len(view)):
                self._write(start, view[start - offset : end - offset])
        except OSError as error:
            raise disk.explain(error, self.place) from error

    def _write(self, offset: int, data: memoryview) -> None:
        disk.write_at(self.fd, data, offset)

    def mark(self, blocks: Sequence[Block]) -> None:
        """Mark blocks present. Their bytes must have been written."""
        with self._lock:
            self.ledger.add_blocks(blocks)

    def put(self, run: Sequence[Block], data: bytes | memoryview) -> None:
        self.write(run[0].offset, data)
        self.mark(run)

    def vouch(self, spans: Spans, level: Level) -> None:
        with self._lock:
            for start, end in spans:
                self.ledger.vouch(start, end, level)

    def discard(self, *, condemn: bool = False) -> None:
        self.ledger.condemned |= condemn

    def keep_only(self, blocks: Sequence[Block], *, evicting: bool = False) -> None:
        self.discard()

    def extents(self, start: int, end: int) -> list[Extent]:
        """Where `start:end` is to be read, in order."""
        return [Extent(start, end, self)] if start < end else []

    def mapped_by(self, view: object) -> None:
        """Nothing here depends on who maps it."""

    def read(self, start: int, end: int) -> bytes | None:
        if end > max(start, self.size):
            return None
        with disk.explained(self.place):
            data = b"".join(
                disk.read_at(file.fd, high - low, low)
                for low, high, file in self.extents(start, end)
            )
        return data if len(data) >= end - start else None

    def _read_to_hash(self, start: int, end: int) -> bytes | memoryview | None:
        # Fresh memory for each block would cost as much as hashing it, and a mapping would turn
        # the bad sector that this looks for into SIGBUS.
        if not SMALLEST_MAPPING <= end - start <= BLOCK_SIZE or end > self.size:
            return self.read(start, end)
        buffer = _scratch_buffer(end - start)
        return buffer if self._fill(buffer, start) else None

    def _fill(self, buffer: memoryview, offset: int) -> bool:
        with disk.explained(self.place):
            return all(
                disk.read_into(file.fd, buffer[start - offset : end - offset], start)
                for start, end, file in self.extents(offset, offset + len(buffer))
            )

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if not self._fill(buffer, offset):
            raise self._cut_short()

    def borrow(self, start: int, end: int) -> memoryview:
        """Present bytes to hash, valid until this thread's next call."""
        view, base = self.view(start, end)  # a copy would cost a sixth of a SHA-256 again
        return view[start - base :]

    def view(self, start: int, end: int) -> tuple[memoryview, int]:
        """A private view of `start:end`, and the file offset of its first byte.

        Only bytes that are present now may be touched through it: a write freezes a page, so what
        arrives later might never show. Hence each call maps afresh.
        """
        if end - start < SMALLEST_MAPPING:
            base = start - start % 16  # keeps aligned tensors aligned
            buffer = memoryview(bytearray(max(end - base, 0)))
            self.read_into(buffer, base)
            return buffer, base
        with disk.explained(self.place):
            if os.fstat(self.fd).st_size < end:
                raise self._cut_short()
            extents, present = self.extents(start, end), self.ledger.present
            filled = [span for it in extents if it.file is self for span in present.within(*it[:2])]
            view, base = map_private(self.fd, start, end, filled)
            for low, high, file in extents:
                if file is not self:
                    file.mapped_by(view.obj)
                    for edge, stop in map_over(view, base, file.fd, low, high):
                        disk.read_into(file.fd, view[edge - base : stop - base], edge)
            return view, base

    def _cut_short(self) -> Error:
        return StoreError(f"A file in {self.place} was cut short while in use. Load it again.")

    def close(self) -> None:
        try:
            self.finish()
        finally:
            fd, self.fd = self.fd, -1
            if fd >= 0:
                os.close(fd)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.close()


class LocalMirror(Mirror):
    """A user's own file, mapped in place and never written."""

    def __init__(self, file: File, path: Path) -> None:
        with disk.explained(path):
            super().__init__(file.key, file.size, os.open(path, os.O_RDONLY), path)
            status = os.fstat(self.fd)
        is_same = status.st_size == file.size and file.version in ("", str(status.st_ino))
        if not is_same or abs(status.st_mtime - file.modified) > 1e-5:
            self.close()
            raise ChangedError(f"{path} was changed after it was opened. Open it again.")
        self.generation = file.key.encode()
        self.ledger.present.add(0, file.size)

    def read(self, start: int, end: int) -> bytes | None:
        data = super().read(start, end)
        if data is None and end <= self.size:
            raise self._cut_short()
        return data

    def _read_to_hash(self, start: int, end: int) -> bytes | memoryview | None:
        return self.borrow(start, end) if end <= self.size else None

    def borrow(self, start: int, end: int) -> memoryview:
        """Read, not mapped: its owner may cut it short, which under a mapping is SIGBUS."""
        self.read_into(buffer := _scratch_buffer(end - start), start)
        return buffer

    def _cut_short(self) -> Error:
        return ChangedError(
            f"{self.place} was cut short while it was being read. Try again once it is at rest."
        )


class MemoryMirror(Mirror):
    """A mirror in memory, for what the store has no room for or cannot map.

    The blocks in `keep` also go to `behind`, which stays its opener's to close.
    """

    def __init__(self, key: str, size: int, behind: StoredFile | None) -> None:
        with disk.explained("memory"):
            super().__init__(key, size, disk.memory_file(), "memory")
            os.ftruncate(self.fd, size)
        self._behind = behind
        self.keep = Spans()

    def mark(self, blocks: Sequence[Block]) -> None:
        kept = [b for b in blocks if self.keep.covers(b.offset, b.offset + b.size)]
        for run in runs(kept):
            data = self.read(run[0].offset, end_of(run))
            if self._behind is not None and data is not None and self.keep:
                try:
                    self._behind.put(run, data)
                except NoSpaceError:
                    self.keep = Spans()
                    warn("The store is full: the rest of this file goes through memory.")
        super().mark(blocks)

    def vouch(self, spans: Spans, level: Level) -> None:
        super().vouch(spans, level)
        if self._behind is not None:
            # Only for the very bytes that were checked: another writer may have put others there.
            checked = {(b.offset, b.digest) for b in self.ledger.blocks_in(spans)}
            same = [b for b in self._behind.ledger.blocks() if (b.offset, b.digest) in checked]
            self._behind.vouch(Spans.of(same), level)

    def discard(self, *, condemn: bool = False) -> None:
        super().discard(condemn=condemn)
        if self._behind is not None:
            self._behind.discard(condemn=condemn)


class AnonymousMirror(MemoryMirror):
    """For macOS, whose only memory with a descriptor is a file in TMPDIR, when that has no room.

    With no file there is no copy on write, so each view is a copy.
    """

    def __init__(self, key: str, size: int, behind: StoredFile | None) -> None:
        Mirror.__init__(self, key, size, -1, "memory")
        self._behind, self.keep = behind, Spans()
        self._memory = _fresh_memory(size)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        for start, end in self.ledger.present.gaps(offset, offset + len(data)):
            self._memory[start:end] = memoryview(data)[start - offset : end - offset]

    def read(self, start: int, end: int) -> bytes | None:
        return None if end > max(start, self.size) else bytes(self._memory[start:end])

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._memory[offset : offset + len(buffer)]

    def borrow(self, start: int, end: int) -> memoryview:
        return self._memory[start:end]

    _read_to_hash = borrow

    def view(self, start: int, end: int) -> tuple[memoryview, int]:
        if end - start < SMALLEST_MAPPING:
            return super().view(start, end)
        base = start - start % mmap.PAGESIZE
        copy = _fresh_memory(end - base)
        for low, high in self.ledger.present.within(start, end):
            copy[low - base : high - base] = self._memory[low:high]
        return copy, base

    def close(self) -> None:
        super().close()
        self._memory = memoryview(b"")


def _fresh_memory(size: int) -> memoryview:
    with disk.explained("memory"):
        return memoryview(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE))[:size]
