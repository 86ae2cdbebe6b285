"""One generation of one file in the disk store: a sparse file and its ledger."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from preheat._errors import NoSpaceError
from preheat._manifest import Block, Level
from preheat._spans import Spans
from preheat._store import journal
from preheat._store.journal import Frame, Kind
from preheat._store.ledger import ROW, end_of, pack, runs
from preheat._store.mirror import Mirror
from preheat._store.tally import Tally, promised_room
from preheat._system import disk, machine
from preheat._system.locks import Locks

# An enum's members take long to look up, for a loop over every frame.
_BLOCKS, _SYNCED, _CHECKED, _DAMAGED = Kind.BLOCKS, Kind.SYNCED, Kind.CHECKED, Kind.DAMAGED
_TAIL = 64 << 10  # a refresh rarely finds more


def data_path(ledger_path: Path, generation: bytes) -> Path:
    return ledger_path.with_suffix(f".{generation.hex()}.data")


def data_of(ledger_path: Path) -> Path | None:
    """The mirror that a ledger names. None if there is no ledger, or no sound one."""
    with contextlib.suppress(FileNotFoundError), open(ledger_path, "rb") as file:
        if head := journal.decode_head(file.read(journal.HEAD.size)):
            return data_path(ledger_path, head[0])
    return None


class MirrorOwner(Protocol):
    """What a mirror needs of the store that opened it."""

    tally: Tally

    def peek(self, key: str, size: int) -> "DiskMirror | None": ...

    def unlink_pulled(self, damaged: "DiskMirror") -> None: ...

    def rebuild(self, old: "DiskMirror", blocks: Sequence[Block], at_once: bool) -> None: ...


class DiskMirror(Mirror):
    """A mirror in the disk store. A mark counts once it is read back from the ledger's file."""

    def __init__(
        self,
        store: MirrorOwner,
        ledger_path: Path,
        ledger_fd: int,
        head: tuple[bytes, int],
        *,
        locks: Locks,
        writable: bool,
    ) -> None:
        """Owns `ledger_fd`. Call `open` next."""
        super().__init__(ledger_path.stem, head[1], -1, ledger_path.parent.parent)
        self.generation = head[0]
        self.path = data_path(ledger_path, self.generation)
        self.writable = writable
        self._ledger_path, self._ledger_fd = ledger_path, ledger_fd
        self._store, self._locks = store, locks
        self._position = journal.HEAD.size
        self._mtime = -1  # after the store's last write
        self._last_mark = self._synced = self._checked = 0  # ledger positions
        self._writing = False
        self._pid = os.getpid()

    def open(self, *, check: bool) -> None:
        """With `check`, hash again the blocks that an edit or a power cut may have spoilt."""
        # Read-only until there is something to write, or overlayfs would copy the file up.
        self.fd = os.open(self.path, os.O_RDONLY)
        frames = self._new_frames(self._ledger_from(self._position))
        if not check:
            self._checked = self._position
            self._apply(frames)
            return
        edited = not self._is_untouched()
        if edited:
            # A writer that has since finished recorded its mtime before it lowered its flag.
            frames += self._new_frames(self._ledger_from(self._position))
            edited = not self._is_untouched()
        status = os.fstat(self.fd)
        doubted = self._apply(frames, doubt_all=edited)
        if status.st_size != self.size and not self.bad:
            self.bad = [Block(status.st_size, 0, b"")]
        if (edited or doubted) and not self.bad and self.writable:
            with contextlib.suppress(OSError):
                self._append([(Kind.CHECKED, 0, 0, self._position, b"")], status.st_mtime_ns)

    def _is_untouched(self) -> bool:
        """Whether only the store has written: the mtime is on record, or a writer is at work."""
        status = os.fstat(self.fd)
        return status.st_size == self.size and (
            status.st_mtime_ns == self._mtime or self._locks.is_raised(self.generation)
        )

    @property
    def is_named(self) -> bool:
        """Whether this is still the store's generation of the file."""
        return os.fstat(self._ledger_fd).st_nlink > 0

    @property
    def is_confirmed(self) -> bool:
        """Whether all of it is here and sound, and has passed a published hash."""
        is_sound = self.size > 0 and not (self.bad or self.ledger.condemned)
        return is_sound and self.ledger.level(0, self.size) >= Level.FILE

    def is_current(self) -> bool:
        try:
            self.refresh()
            sound = not (self.bad or self.ledger.condemned)
            return self._pid == os.getpid() and self.is_named and sound and self._is_untouched()
        except OSError:
            return False

    def _ledger_from(self, position: int) -> bytes:
        data = os.pread(self._ledger_fd, _TAIL, position)
        if len(data) == _TAIL:
            data = os.pread(self._ledger_fd, os.fstat(self._ledger_fd).st_size, position)
        return data

    def _new_frames(self, data: bytes) -> list[Frame]:
        """`data` is the ledger from the first frame that has not been seen."""
        frames, self._position = journal.decode(self.generation, data, self._position)
        frames = [frame for frame in frames if frame.fits(self.size)]
        for frame in frames:
            if frame.kind == _CHECKED:
                self._mtime = frame.mtime
                if frame.boot == machine.boot_id():
                    self._checked = max(self._checked, frame.end)
            elif frame.kind == _SYNCED:
                self._synced = max(self._synced, frame.end)
            elif frame.mtime > self._mtime:
                self._mtime = frame.mtime
        return frames

    def _apply(self, frames: list[Frame], *, doubt_all: bool = False) -> bool:
        """Take frames into the ledger, hashing first those whose bytes may not be there."""
        boot, trusted = machine.boot_id(), max(self._synced, self._checked)
        doubted = [
            Block(*row)
            for frame in frames
            if doubt_all or (frame.boot != boot and frame.position >= trusted)
            for row in ROW.iter_unpack(frame.rows)
        ]
        bad = set(self.damaged(doubted)) if doubted else set()
        for rows in [frame.rows for frame in frames if frame.kind == _DAMAGED]:
            bad.update(Block(*row) for row in ROW.iter_unpack(rows))
        self.bad += bad
        ledger, marks = self.ledger, list[tuple[int, int, int, bytes]]()
        for frame in frames:
            kind, level, rows = frame.kind, frame.level, frame.rows
            start, end = frame.start, frame.end
            if kind == _BLOCKS:
                self._last_mark = frame.position
                if not bad:
                    marks.append((start, end, level, rows))
                    continue
                sound = (b for row in ROW.iter_unpack(rows) if (b := Block(*row)) not in bad)
                marks += [(run[0].offset, end_of(run), level, pack(run)) for run in runs(sound)]
            elif kind == Kind.VOUCHED:
                ledger.add_all(marks)
                marks = []
                ledger.vouch(start, end, Level(level))
            elif kind == Kind.RESERVED:
                ledger.reserved.add(start, end)
            elif kind == Kind.CONDEMNED:
                ledger.condemned = True
        if len(marks) == 1:
            start, end, level, rows = marks[0]
            ledger.add(start, end, Level(level), rows)
        elif marks:
            ledger.add_all(marks)
        return bool(doubted)

    def refresh(self) -> None:
        try:
            # Read outside the lock, or every writer of the file would queue behind the call.
            data = self._ledger_from(position := self._position)
            with self._lock:
                if unseen := data[self._position - position :]:
                    self._apply(self._new_frames(unseen))
        except OSError as error:
            raise disk.explain(error, self.place) from error

    def _append(self, frames: Sequence[tuple[Kind, int, int, int, bytes]], mtime: int) -> None:
        boot = machine.boot_id()
        data = b"".join(
            journal.encode(self.generation, Frame(kind, level, start, end, boot, mtime, rows))
            for kind, level, start, end, rows in frames
        )
        while data:  # a short write tears a frame, which readers skip; the next one says why
            data = data[os.write(self._ledger_fd, data) :]

    def _record(self, frames: Sequence[tuple[Kind, int, int, int, bytes]]) -> None:
        """Append frames. Only a writer's carry the mtime: a reader's would hide an edit."""
        try:
            self._append(frames, self._mtime_if_whole() if self._writing else -1)
        except OSError as error:
            raise disk.explain(error, self.place) from error
        self.refresh()

    def begin(self) -> bool:
        if self.writable and not self._writing:
            try:
                fd = os.open(self.path, os.O_RDWR)
            except OSError as error:
                if isinstance(error, FileNotFoundError) or error.errno in disk.READ_ONLY:
                    return False
                raise disk.explain(error, self.place) from error
            os.dup2(fd, self.fd, inheritable=False)
            os.close(fd)
            self._locks.raise_flag(self.generation)
            self._writing, self._abandoned, self._seen = True, False, (-1, 0.0)
        return self._writing

    def second_writer(self) -> "DiskMirror | None":
        """Another handle of this generation, ready to write, if the store still has it."""
        other = self._store.peek(self.key, self.size)
        if other is not None and not (other.generation == self.generation and other.begin()):
            other.close()
            return None
        return other

    def finish(self) -> None:
        if self._writing and self._pid == os.getpid():
            self._writing = False
            with contextlib.suppress(OSError):  # without it, the next load hashes the file again
                if (mtime := os.fstat(self.fd).st_mtime_ns) != self._mtime:
                    self._append([(Kind.RESERVED, 0, 0, 0, b"")], mtime)
            self._locks.lower_flag(self.generation)
            self._note_room()

    def _note_room(self) -> None:
        promised = promised_room(self.ledger.reserved, self.ledger.present)
        self._store.tally.note([self.path, self._ledger_path], promised=promised)

    def reserve(self, spans: Spans) -> None:
        spans -= self.ledger.reserved
        if spans:
            with disk.explained(self.place):
                for start, end in spans:
                    disk.reserve(self.fd, start, end)
            self._record([(Kind.RESERVED, 0, start, end, b"") for start, end in spans])
            self._note_room()

    def write(self, offset: int, data: bytes | memoryview) -> None:
        if offset + len(data) == self.size:  # it would give a file that was cut its length back
            self._mtime_if_whole()
        self.refresh()
        super().write(offset, data)

    def _mtime_if_whole(self) -> int:
        """Condemns a file that was cut short under a writer: it has zeros in marked blocks."""
        with disk.explained(self.place):
            status = os.fstat(self.fd)
        if status.st_size != self.size:
            self.discard(condemn=True)
        return status.st_mtime_ns

    def mark(self, blocks: Sequence[Block]) -> None:
        self._record(
            [
                (Kind.BLOCKS, run[0].level, run[0].offset, end_of(run), pack(run))
                for run in runs(blocks, self.size)
            ]
        )

    def vouch(self, spans: Spans, level: Level) -> None:
        super().vouch(spans, level)
        if self.writable and spans:
            with contextlib.suppress(NoSpaceError):
                self._record([(Kind.VOUCHED, level, start, end, b"") for start, end in spans])

    def claim(self, start: int, end: int) -> bool:
        return self._locks.claim(self.generation, start, end)

    def release(self, start: int, end: int) -> None:
        self._locks.release(self.generation, start, end)

    def unlock(self) -> None:
        """Stop keeping other processes from ranges that will now never be written."""
        self._locks.unlock(self.generation, 0, self.size, every=True)

    @property
    def allocated(self) -> int:
        with disk.explained(self.place):
            return os.fstat(self.fd).st_blocks * 512

    @property
    def is_synced(self) -> bool:
        return self._synced > self._last_mark or not self._last_mark

    def sync(self, *, unmarked: bool = False) -> None:
        """Make what is marked so far survive a power cut, and if asked what is `unmarked`."""
        self.refresh()
        if self.writable and (unmarked or not self.is_synced) and not self.bad:
            position = self._position
            try:
                disk.sync(self.fd)
            except OSError as error:
                self.discard(condemn=True)  # the kernel may have dropped the unwritten pages
                raise disk.explain(error, self.place) from error
            self._record([(Kind.SYNCED, 0, 0, position, b"")])
            with disk.explained(self.place):
                disk.sync(self._ledger_fd)

    def discard(self, *, condemn: bool = False) -> None:
        super().discard(condemn=condemn)
        if not self.writable:
            return
        if condemn:
            self._store.unlink_pulled(self)
            with contextlib.suppress(OSError):
                self._append([(Kind.CONDEMNED, 0, 0, 0, b"")], -1)
        with disk.explained(self.place), contextlib.suppress(FileNotFoundError):
            self.path.unlink(missing_ok=True)
            if os.path.samestat(self._ledger_path.stat(), os.fstat(self._ledger_fd)):
                self._ledger_path.unlink()
        self._note_room()

    def keep_only(self, blocks: Sequence[Block], *, evicting: bool = False) -> None:
        if self.writable:
            if not evicting:
                self._store.unlink_pulled(self)
            self._store.rebuild(self, blocks, evicting)

    def denounce(self, blocks: Sequence[Block]) -> None:
        self.bad += blocks
        with contextlib.suppress(OSError):
            self._append([(Kind.DAMAGED, 0, 0, 0, pack(blocks))], -1)

    def close(self) -> None:
        try:
            super().close()
        finally:
            fd, self._ledger_fd = self._ledger_fd, -1
            if fd >= 0:
                os.close(fd)
