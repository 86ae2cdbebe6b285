"""A snapshot's files in the store: the handles of them, and what callers see through one."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from preheat._errors import DiscardedError
from preheat._manifest import BLOCK_SIZE, Block, File, Level
from preheat._spans import Spans
from preheat._store import (
    DiskMirror,
    DiskStore,
    Extent,
    FileStore,
    Ledger,
    LocalMirror,
    MemoryMirror,
    Mirror,
    StoredFile,
)
from preheat._system import disk
from preheat._transfer.layout import most_open_files

_CLONE_EDGE = 1 << 20  # no file system's blocks are larger


class FileState:
    """Which blocks of a file are here, and at what level."""

    def __init__(self, size: int, stored: StoredFile | None) -> None:
        self.size = size
        self.generation = stored.generation if stored else b""
        """Present bytes never change while this stays the same. Empty promises nothing."""
        self._ledger = stored.ledger if stored else Ledger()

    @property
    def present(self) -> Spans:
        return self._ledger.present

    @property
    def is_condemned(self) -> bool:
        """Some of it is wrong: use none."""
        return self._ledger.condemned

    def has(self, start: int = 0, end: int | None = None) -> bool:
        return self._ledger.present.covers(start, self.size if end is None else end)

    def level(self, start: int = 0, end: int | None = None) -> Level:
        """The weakest in a range. One that is not all here has the lowest."""
        return self._ledger.level(start, self.size if end is None else end)

    def unproven(self, spans: Spans) -> Spans:
        """The present bytes among `spans` that no published hash has confirmed."""
        return self._ledger.unproven(spans)

    def blocks(self, start: int = 0, end: int | None = None) -> list[Block]:
        return self._ledger.blocks(start, self.size if end is None else end)

    def blocks_in(self, spans: Spans) -> list[Block]:
        return self._ledger.blocks_in(spans)


class FileBytes(FileState):
    """A file's readable bytes, wherever they lie. Only those that it `has` may be asked for."""

    def __init__(self, mirror: Mirror) -> None:
        super().__init__(mirror.size, mirror)
        self._mirror = mirror
        self._is_in_memory = isinstance(mirror, MemoryMirror)
        """They are in memory, and the store may not have them."""
        self.is_local = isinstance(mirror, LocalMirror)
        """They are a user's own file, which may change or be cut short under a view."""
        self.view, self.borrow, self.read_into = mirror.view, mirror.borrow, mirror.read_into
        self.refresh = mirror.refresh
        self._other_users: list[None] = []

    def share(self) -> "FileBytes":
        """It then stays open until one more `close`."""
        self._other_users.append(None)
        return self

    @property
    def is_shared(self) -> bool:
        return bool(self._other_users)

    def close(self) -> None:
        try:
            self._other_users.pop()
        except IndexError:
            self._mirror.close()

    def extents(self, start: int, end: int) -> list[Extent]:
        """The open files that hold `start:end`, for calls that take descriptors."""
        return self._mirror.extents(start, end)

    def descriptor(self, start: int, end: int) -> int | None:
        """That of a file which has `start:end` for good, if one does. It closes with this."""
        return None if self._is_in_memory or self.holds_memory(start, end) else self._mirror.fd

    def holds_memory(self, start: int, end: int) -> bool:
        """Whether a view of `start:end` would keep memory that a slow disk has made it take."""
        return any(extent.file is not self._mirror for extent in self.extents(start, end))

    def read(self, start: int, end: int) -> memoryview:
        """A copy."""
        self.read_into(data := memoryview(bytearray(end - start)), start)
        return data

    def chunks(self, spans: Spans) -> Iterator[memoryview]:
        """In order. Each is valid until the next."""
        for start, end in spans:
            for at in range(start, end, BLOCK_SIZE):
                yield self.borrow(at, min(at + BLOCK_SIZE, end))

    def copy_to(self, fd: int, to: int, start: int, end: int) -> None:
        """Where the file system can share blocks between files, this takes no time and no room."""
        # It shares only whole blocks of its own, so the ends are copied apart from the middle.
        inner = min(start + -start % _CLONE_EDGE, end)
        edges = itertools.pairwise((start, inner, max(end - end % _CLONE_EDGE, inner), end))
        for at, stop, file in (extent for span in edges for extent in self.extents(*span)):
            # Not Linux, or another file system. A plain write says why, if it fails too.
            with contextlib.suppress(OSError, AttributeError):
                while at < stop and (
                    count := os.copy_file_range(file.fd, fd, stop - at, at, to + at - start)
                ):
                    at += count
            for low in range(at, stop, BLOCK_SIZE):
                disk.write_at(fd, self.borrow(low, min(low + BLOCK_SIZE, stop)), to + low - start)


class OpenFiles:
    """Hands out the store's handles of one snapshot's files, and keeps those that are idle."""

    def __init__(
        self, store: FileStore, local: Callable[[File], Path] | None = None, *, peek: bool = False
    ) -> None:
        self.store = store
        self.local = local
        """Set for a local source, whose files are mapped in place."""
        self.peek = peek
        self.handed_out: set[str] = set()
        """Keys of the files from which tensors have been handed out."""
        self._idle: dict[str, StoredFile] = {}

    def take(self, file: File, *, create: bool = False) -> StoredFile | None:
        """A handle that is the caller's alone until it gives it back."""
        if self.local is not None:
            return LocalMirror(file, self.local(file))
        if (stored := self._idle.pop(file.key, None)) is not None:
            if stored.is_current():
                return stored
            stored.close()
            if stored.ledger.condemned and file.key in self.handed_out:
                message = f"The cached copy of {file.path} was found wrong, or its disk failed."
                raise DiscardedError(message, key=file.key)
        if self.peek:
            return self.store.peek(file.key, file.size)
        return self.store.hold(file.key, file.size, create=create)

    def give_back(self, stored: StoredFile | None) -> None:
        """Handles are kept for the next call, or a loop over tensors would read a ledger each."""
        if stored is None:
            return
        self.finish(stored)
        has_room = not self.peek and len(self._idle) < most_open_files()
        may_idle = has_room and isinstance(stored, DiskMirror)
        if not may_idle or self._idle.setdefault(stored.key, stored) is not stored:
            stored.close()

    def finish(self, stored: StoredFile) -> None:
        """Stop writing with a handle."""
        stored.finish()
        if isinstance(stored, DiskMirror) and isinstance(self.store, DiskStore) and not self.peek:
            self.store.sync_later(stored)

    @contextlib.contextmanager
    def using(self, file: File, *, create: bool = False) -> Iterator[StoredFile | None]:
        stored = self.take(file, create=create)
        try:
            yield stored
        finally:
            self.give_back(stored)

    def state(self, file: File) -> FileState:
        with self.using(file) as stored:
            return FileState(file.size, stored)

    def condemn(self, file: File) -> None:
        with self.using(file) as stored:
            if stored is not None:
                stored.discard(condemn=True)

    def close(self) -> None:
        for key in list(self._idle):
            if (stored := self._idle.pop(key, None)) is not None:
                stored.close()
