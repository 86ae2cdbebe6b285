"""The room that a disk store takes, known without walking it.

`tally/census` has every path's room as one walk found it, and whoever changes a path afterwards
appends its new room to `tally/changes`. Both may be lost. Whatever casts doubt on them (another
boot, a torn line, names that no one announced, a day's age) is answered by a new walk.

A mirror that also has a name outside the folder, as in the Hugging Face cache, is *shared*, and
takes no room of the store's. Such names come and go unannounced, so each listing looks for them.
"""

import contextlib
import os
import stat
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from preheat._manifest import DECODE_ERRORS
from preheat._spans import Spans
from preheat._store import journal
from preheat._store.folder import StoreFolder
from preheat._system import machine

Rooms = dict[str, tuple[int, int]]
"""Each path's inode and bytes. A path inside the store's folder is relative to it."""

_CENSUS, _CHANGES = "tally/census", "tally/changes"
_TOKEN = 16  # bytes at the start of both files, which show that they belong together
_LASTS = 86400.0
_LISTING_LASTS = 10.0  # listing takes a millisecond for each 2,000 names: not for every tensor
_FEW_CHANGES = 16 << 10
_SMALLEST_SHARED = 1 << 20  # less is not worth a `stat` in each listing
_change = msgspec.json.Decoder(tuple[str, int, int])


class _Census(msgspec.Struct):
    """What one walk of the folder found."""

    boot: bytes
    inode: int
    """The folder's, which a copy of it does not have."""
    time: float
    rooms: Rooms


class _Count(NamedTuple):
    """The census with the changes since. It is replaced, never changed, and so needs no lock."""

    token: bytes
    time: float
    position: int
    rooms: Rooms
    total: int
    shared: dict[int, int]
    """The room of each shared inode, which `total` includes."""


class Tally:
    """The room that the paths `tops` in a store's folder take, with all below them."""

    def __init__(self, folder: StoreFolder, tops: Sequence[str]) -> None:
        self._folder, self._tops, self._prefix = folder, tops, f"{folder.root}/"
        self.is_wanted = False
        """Whether to write down what a walk finds. Only a budget asks often enough."""
        self._count: _Count | None = None
        self._listed = -_LISTING_LASTS
        self._temporary: list[str] = []

    def _full(self, path: str) -> str:
        return path if path.startswith("/") else self._prefix + path

    def note(self, paths: Iterable[Path], *, promised: int | None = None) -> None:
        """These were made, written or removed. A mirror takes at least what it was `promised`."""
        try:
            fd = os.open(self._full(_CHANGES), os.O_WRONLY | os.O_APPEND)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError:
            return self.forget()
        try:
            names = (str(path).removeprefix(self._prefix) for path in paths)
            lines = [(name, *self._measure(name, promised)[0]) for name in names]
            os.write(fd, msgspec.json.Encoder().encode_lines(lines))
            size = os.fstat(fd).st_size
            if size > _FEW_CHANGES and size > os.stat(self._full(_CENSUS)).st_size:
                self.forget()
        except (OSError, UnicodeError):
            self.forget()
        finally:
            os.close(fd)

    def forget(self) -> None:
        """Have the next question answered by a new walk."""
        with contextlib.suppress(OSError):
            os.unlink(self._full(_CHANGES))

    def total(self) -> int:
        """Disk blocks, counting a file once however many names it has, and no shared one."""
        count = self._current(listing=time.monotonic() - self._listed > _LISTING_LASTS)
        # What changes unannounced: the size of folders, logs, and files on their way to a name.
        kinds = [f"records/{name}" for name in self._names("records")]
        paths = {"", *self._tops, _CENSUS, _CHANGES, "tally/models", *kinds}
        total = count.total - sum(count.shared.values())
        for path in paths:
            total += self._measure(path)[0][1] - count.rooms.get(path, (0, 0))[1]
        return total

    def rooms(self, tops: Iterable[str]) -> tuple[Rooms, Collection[int]]:
        """The rooms below `tops`, which must hold every name of a mirror; and the shared inodes."""
        if self.is_wanted:
            count = self._current(listing=True)
            return count.rooms, count.shared
        rooms = self.walk(tops)
        return rooms, self._shared(rooms, rooms)

    def _shared(self, rooms: Rooms, paths: Iterable[str]) -> dict[int, int]:
        """The room of each shared mirror among these paths, by inode."""
        links = {}
        for path in paths:
            if rooms[path][1] >= _SMALLEST_SHARED and path.endswith(".data"):
                with contextlib.suppress(OSError):
                    if (count := os.lstat(self._full(path)).st_nlink) > 1:
                        links[rooms[path]] = count
        names = Counter(inode for inode, _ in rooms.values()) if links else Counter()
        return {inode: room for (inode, room), count in links.items() if count > names[inode]}

    def _current(self, *, listing: bool) -> _Count:
        count = None
        with contextlib.suppress(OSError, *DECODE_ERRORS):
            count = self._read()
        if count is None or (listing and not self._has_all_names(count.rooms)):
            count = self._recount()
        if listing or self._count is None or self._count.token != count.token:
            count = count._replace(shared=self._shared(count.rooms, count.rooms))
        if listing:
            self._listed = time.monotonic()
        self._count = count
        return count

    def _read(self) -> _Count | None:
        count = self._count
        with open(self._full(_CHANGES), "rb") as file:
            token = file.read(_TOKEN)
            if count is None or count.token != token:
                data = Path(self._full(_CENSUS)).read_bytes()
                census = msgspec.msgpack.decode(data[_TOKEN:], type=_Census)
                if (data[:_TOKEN], census.boot, census.inode) != (token, *self._identity()):
                    return None
                count = self._counted(token, census.time, census.rooms)
            file.seek(count.position)
            tail = file.read()
        if not 0 <= time.time() - count.time < _LASTS:
            return None
        changes = {path: (inode, room) for path, inode, room in _change.decode_lines(tail)}
        for path in self._temporary:
            if (now := self._measure(path)[0]) != count.rooms.get(path, (0, 0)):
                changes[path] = now
        if not changes:
            return count
        rooms = count.rooms | changes
        for path in (path for path, (inode, _) in changes.items() if not inode):
            del rooms[path]
        touched = {it[path][0] for it in (count.rooms, changes) for path in changes if path in it}
        shared = {inode: room for inode, room in count.shared.items() if inode not in touched}
        shared |= self._shared(rooms, [path for path, it in rooms.items() if it[0] in touched])
        return _Count(token, count.time, count.position + len(tail), rooms, _sum(rooms), shared)

    def _identity(self) -> tuple[bytes, int]:
        return machine.boot_id(), self._folder.root.stat().st_ino

    def _counted(self, token: bytes, when: float, rooms: Rooms) -> _Count:
        self._temporary = [path for path in rooms if "/." in path and ".tmp" in path]
        return _Count(token, when, _TOKEN, rooms, _sum(rooms), {})

    def _names(self, path: str) -> list[str]:
        with contextlib.suppress(OSError):
            return os.listdir(self._full(path))
        return []

    def _has_all_names(self, rooms: Rooms) -> bool:
        """False after a user, a cleaner or a process that was killed has been at the folder."""
        names = {f"{top}/{name}" for top in ("files", "pulled") for name in self._names(top)}
        known = {p for p in rooms if p.startswith(("files/", "pulled/")) and p.count("/") == 1}
        return all("/." in path for path in names ^ known)

    def _recount(self) -> _Count:
        token, now, write = os.urandom(_TOKEN), time.time(), self._folder.write
        if self.is_wanted:
            with contextlib.suppress(OSError):  # first, to catch what changes behind the walk
                self._folder.mkdir(self._folder.root / "tally")
                write(self._folder.root / _CHANGES, token)
        rooms = self.walk(self._tops)
        if self.is_wanted:
            with contextlib.suppress(OSError, UnicodeError):
                census = msgspec.msgpack.encode(_Census(*self._identity(), now, rooms))
                write(self._folder.root / _CENSUS, token + census)
        return self._counted(token, now, rooms)

    def walk(self, tops: Iterable[str]) -> Rooms:
        rooms, todo = {}, list(tops)
        while todo:
            found, is_folder = self._measure(path := todo.pop())
            if found[0]:
                rooms[path] = found
            if is_folder:
                todo += [f"{path}/{name}" for name in self._names(path)]
        return rooms

    def _measure(self, path: str, promised: int | None = None) -> tuple[tuple[int, int], bool]:
        """Its inode and room, which are 0 if it is gone, and whether it is a folder."""
        try:
            status = os.lstat(full := self._full(path))
        except OSError:
            return (0, 0), False
        room = status.st_blocks * 512
        if room < status.st_size and path.endswith(".data"):
            room = max(room, _promised(full) if promised is None else promised)
        inode = (status.st_ino ^ status.st_dev << 40) % (1 << 63) or 1
        return (inode, room), stat.S_ISDIR(status.st_mode)


def _sum(rooms: Rooms) -> int:
    return sum(dict(rooms.values()).values())


def promised_room(reserved: Spans, present: Spans) -> int:
    """What a mirror will take once its reservations are filled, or 0 if they have been.

    macOS and many network file systems cannot allocate ahead, so the disk may not show it yet.
    """
    return (reserved | present).size if reserved - present else 0


def _promised(data_path: str) -> int:
    frames = journal.read(data_path.rsplit(".", 2)[0] + ".ledger")[1]
    reserved, present = (
        Spans((frame.start, frame.end) for frame in frames if frame.kind == kind)
        for kind in (journal.Kind.RESERVED, journal.Kind.BLOCKS)
    )
    return promised_room(reserved, present)
