"""The disk store: a folder of sparse mirrors. docs/internals/formats.md has its format."""

import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from preheat._errors import NoSpaceError, StoreError, warn
from preheat._manifest import Block
from preheat._store import journal
from preheat._store.base import FileStore, StoredFile, copy_blocks
from preheat._store.buffered_mirror import BufferedMirror
from preheat._store.disk_mirror import DiskMirror, data_of, data_path
from preheat._store.folder import StoreFolder
from preheat._store.ledger import ROW
from preheat._store.records import DiskRecords
from preheat._store.syncer import sync_later
from preheat._store.tally import Rooms, Tally
from preheat._system import disk
from preheat._system.locks import Locks

FORMAT_VERSION = 1
_FILE_NAME = re.compile(r"files/([0-9a-f]{32})\.(?:ledger|[0-9a-f]{16}\.data)$")
_TEMPORARY = re.compile(rf"\.[0-9a-f]{{16}}{re.escape(disk.TEMPORARY_SUFFIX)}")
# Each pass of `hold` that fails has seen another process replace the generation.
_OPEN_ATTEMPTS = 8


class DiskStore(FileStore):
    """A store in a folder. It touches only its own entries, whatever else the folder holds.

    The default folder may be purged, so it has a `shelter`: a second folder of the same layout,
    which is searched first. `shelter.keep_in_both` puts only copies there.
    """

    records: DiskRecords
    ENTRIES = ("files", "records", "pulled", "tally", "history", "locks", "format")
    NAMING = "naming"
    """The lease of everyone who has made a file or a folder, and is about to give it its name."""

    def __init__(self, root: Path, shelter: Path | None = None) -> None:
        self.root, self.shelter = root, shelter
        self.files = root / "files"
        self.folder = StoreFolder(root, is_default=shelter is not None)
        sheltered = [f"{shelter}/files", f"{shelter}/records"] if shelter else []
        self._file_folders = ["files", *sheltered[:1]]
        self.tally = Tally(self.folder, (*self.ENTRIES, *sheltered))
        self.records = DiskRecords(self.folder, self.tally, shelter)
        self.why_read_only = ""
        self.unnamed: set[str] = set()
        """Keys of the damaged files that this object has taken out of pulled folders."""
        marker = b""
        with contextlib.suppress(OSError):
            marker = (root / "format").read_bytes()
        version = re.search(rb"\d+", marker)
        if version and int(version[0]) > FORMAT_VERSION:
            raise StoreError(
                f"The cache in {root} has format {int(version[0])}, and this Preheat knows only "
                f"{FORMAT_VERSION}. Upgrade Preheat, or set PREHEAT_CACHE to another folder."
            )

    @functools.cached_property
    def writable(self) -> bool:
        """Makes the folder if need be. A full disk counts as writable, to be named as full."""
        try:
            if not (self.root / "format").exists() or not self.files.is_dir():
                self.folder.mkdir(self.files)
                self.folder.write(self.root / "format", b"preheat store %d\n" % FORMAT_VERSION)
        except OSError as error:
            if error.errno in disk.FULL:
                raise disk.explain(error, self.root) from error
            self.why_read_only = error.strerror or str(error)
            return False
        if not os.access(self.files, os.W_OK):
            self.why_read_only = "it is read-only"
        return not self.why_read_only

    def refuse_if_half_shared(self) -> None:
        """Raise if the root can be written, but its `files` are another account's and cannot."""
        with contextlib.suppress(OSError):
            if os.access(self.root, os.W_OK) and self.files.stat().st_uid != os.geteuid():
                raise self.folder.forbidden("write in", self.files)

    @property
    def unwritable(self) -> str:
        """The start of a message, for a store that is not `writable`."""
        return f"The cache in {self.root} cannot be written ({self.why_read_only})"

    @functools.cached_property
    def _locks(self) -> Locks:
        if not self.writable:
            return Locks(None)
        with contextlib.suppress(OSError):
            if not (self.root / "locks").exists():
                self.folder.write(self.root / "locks", b"", replace=False)
        return Locks.at(self.root / "locks")

    def _ledger_path(self, key: str) -> Path:
        if self.shelter and os.path.exists(path := f"{self.shelter}/files/{key}.ledger"):
            return Path(path)
        return self.files / f"{key}.ledger"

    def hold(
        self, key: str, size: int, *, create: bool = False, repair: bool = True
    ) -> DiskMirror | None:
        with disk.explained(self.root):
            for _ in range(_OPEN_ATTEMPTS):
                mirror = self._open(key, size)
                if mirror is None:
                    if not (create and self.writable):
                        return None
                    self._create(key, size)
                elif not repair or not (mirror.ledger.condemned or mirror.bad):
                    return mirror
                elif mirror.writable:
                    with contextlib.closing(mirror):
                        bad = {block.offset for block in mirror.bad}  # some may be in a backlog
                        sound = [it for it in mirror.ledger.blocks() if it.offset not in bad]
                        mirror.keep_only([] if mirror.ledger.condemned else sound)
                elif mirror.ledger.condemned:
                    mirror.close()
                    return None
                else:
                    return mirror
        return None

    def peek(self, key: str, size: int) -> DiskMirror | None:
        with disk.explained(self.root):
            return self._open(key, size, check=False)

    def peek_readable(self, key: str, size: int) -> DiskMirror | None:
        with disk.explained(self.root):
            return self._open(key, size, check=False, kind=BufferedMirror)

    def _open(
        self, key: str, size: int, *, check: bool = True, kind: type[DiskMirror] = DiskMirror
    ) -> DiskMirror | None:
        path = self._ledger_path(key)
        try:
            try:
                fd, writable = os.open(path, os.O_RDWR | os.O_APPEND), True
            except OSError as error:
                if error.errno not in disk.READ_ONLY:
                    raise
                fd, writable = os.open(path, os.O_RDONLY), False
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            self.folder.refuse_reading(path)
            return None
        try:
            head = journal.decode_head(os.pread(fd, journal.HEAD.size, 0))
        except BaseException:
            os.close(fd)
            raise
        mirror = (BufferedMirror if check else kind)(
            self,
            path,
            fd,
            head or (b"unsound", -1),
            locks=self._locks,
            writable=writable and self.writable,
        )
        try:
            with contextlib.suppress(FileNotFoundError):
                mirror.open(check=check)
                if mirror.size == size:
                    return mirror
            # A power cut or a user has left half an entry, or one of the two sizes is wrong: a
            # blob of the Hugging Face cache keeps its name, and so its key, when it is cut short.
            if check and not mirror.is_confirmed:
                mirror.discard()
        except BaseException:
            mirror.close()
            raise
        mirror.close()
        return None

    def _create(self, key: str, size: int) -> None:
        """Make a generation: first its empty file, then the ledger that names it."""
        path, generation = self._ledger_path(key), os.urandom(8)
        data = data_path(path, generation)
        self.folder.mkdir(self.files)
        named = False
        try:
            with open(data, "xb") as file:
                file.truncate(size)
                stamp = os.fstat(file.fileno()).st_mtime_ns
            self.folder.share(data)
            first = journal.Frame(journal.Kind.RESERVED, 0, 0, 0, bytes(8), stamp)
            ledger = journal.encode_head(generation, size) + journal.encode(generation, first)
            named = self.folder.write(path, ledger, replace=False)
        finally:
            if not named:
                data.unlink(missing_ok=True)
            self.tally.note([data, path], promised=0)

    def link(self, stored: StoredFile, key: str) -> bool:
        if not isinstance(stored, DiskMirror):
            return False
        path = self._ledger_path(key)
        data = data_path(path, stored.generation)
        try:
            self.remove(key)
            with self.lease([self.NAMING]):
                os.link(stored.path, data)
                ledger = self._ledger_path(stored.key).read_bytes()
                return self.folder.write(path, ledger, replace=False)
        except OSError:
            return False
        finally:
            self.tally.note([data, path])

    def rebuild(self, old: DiskMirror, blocks: Sequence[Block], at_once: bool) -> None:
        """Replace a generation by one that has only these blocks, or by none.

        Unless the room is needed `at_once`, the old one stays until the new one is whole.
        """
        with contextlib.suppress(OSError):
            twin = self.files / old.path.name
            if not at_once and self.shelter and not twin.samefile(old.path):
                return old.discard()  # the copy on the other disk takes its place
        with contextlib.suppress(NoSpaceError):
            if blocks and not at_once and self._swap(old, blocks):
                return
        if self.shelter and old.is_named:
            self.remove(old.key)  # or its twin would take its place
        old.discard()
        with contextlib.suppress(NoSpaceError):
            if blocks and (new := self.hold(old.key, old.size, create=True)):
                with contextlib.closing(new):
                    _copy(old, new, blocks)

    def _swap(self, old: DiskMirror, blocks: Sequence[Block]) -> bool:
        """Make the new generation under a key of its own, and then give it the old one's."""
        key = os.urandom(16).hex()  # what a kill leaves under it is no model's, and is pruned
        with self.lease([key, old.key]):
            try:
                if (new := self.hold(key, old.size, create=True)) is None:
                    return False
                with contextlib.closing(new):
                    _copy(old, new, blocks)
                    new.finish()
                    return not old.is_named or self.link(new, old.key)  # or another was quicker
            finally:
                self.remove(key)

    def unlink_pulled(self, damaged: DiskMirror) -> None:
        """Take a damaged file out of the folders that `pull` gave out."""
        with contextlib.suppress(OSError):
            status = os.fstat(damaged.fd)
            for path in (self.root / "pulled").rglob("*"):
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(path.stat(), status):
                        path.unlink()
                        self.tally.note([path])
                        self.unnamed.add(damaged.key)
                        warn(
                            f"{path} was damaged or edited, and is gone until it is fetched again."
                        )

    def sync_later(self, mirror: DiskMirror) -> None:
        if mirror.writable and not mirror.is_synced:
            sync_later(mirror.path, functools.partial(self._sync, mirror.key, mirror.size))

    def _sync(self, key: str, size: int) -> None:
        if mirror := self.hold(key, size, repair=False):  # damage is for `verify` to find
            with contextlib.closing(mirror):
                mirror.sync()

    def append_record(self, key: str, data: bytes) -> None:
        self.records.append(key, data)

    def sync_record(self, key: str) -> None:
        self.records.sync(key)

    def sync_folders(self) -> None:
        """Make the names of what is in the store survive a power cut."""
        for folder in (self.files, self.records.root, self.root):
            with disk.explained(self.root), contextlib.suppress(FileNotFoundError):
                disk.sync_path(folder)

    def _listed(self, folder: str) -> list[str]:
        absent = contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError)
        with disk.explained(self.root), absent:
            return [f"{folder}/{name}" for name in os.listdir(self.root / folder)]
        return []

    def keep_tally(self) -> None:
        self.tally.is_wanted = True

    def recount(self) -> None:
        self.tally.forget()

    def sizes(self) -> dict[str, int]:
        rooms, shared = self.tally.rooms([*self._file_folders, "pulled"])
        return _by_key({path: it for path, it in rooms.items() if it[0] not in shared})

    def shared(self) -> dict[str, int]:
        rooms, shared = self.tally.rooms([*self._file_folders, "pulled"])
        return _by_key({path: it for path, it in rooms.items() if it[0] in shared})

    def usage(self) -> int:
        return self.tally.total()

    def remove(self, key: str) -> None:
        with disk.explained(self.root):
            for ledger in {self._ledger_path(key), self.files / f"{key}.ledger"}:
                if os.path.exists(ledger):
                    paths = list(filter(None, (data_of(ledger), ledger)))
                    for path in paths:
                        path.unlink(missing_ok=True)
                    self.tally.note(paths)

    def leftovers(self) -> list[Path]:
        """Temporary files, and data that no ledger names. The newest may be a live writer's."""
        paths = set(self._listed("files"))
        mirrors = [path for path in paths if path.endswith(".data") and _FILE_NAME.match(path)]
        ledgers = [f"{path.partition('.')[0]}.ledger" for path in mirrors]
        found, generations = [], Counter(ledgers)
        for path, ledger in zip(mirrors, ledgers, strict=True):
            if generations[ledger] > 1 or ledger not in paths:
                with contextlib.suppress(OSError):  # a ledger that cannot be read may name it
                    if data_of(self.root / ledger) != self.root / path:
                        found.append(path)
        for folder in (".", "pulled", "tally", *self._file_folders[1:], *self._listed("records")):
            paths.update(self._listed(folder))
        found += [p for p in paths if "/." in p and _TEMPORARY.fullmatch(p.rpartition("/")[2])]
        return [self.root / path for path in found]

    def find(self, digests: set[bytes]) -> dict[str, tuple[int, list[Block]]]:
        # Ledgers are 11 MB a terabyte: reading them all costs less than keeping an index.
        found = {}
        for path in (path for folder in self._file_folders for path in self._listed(folder)):
            if path.endswith(".ledger") and (match := _FILE_NAME.search(path)):
                size, frames = journal.read(self.root / path)
                rows = (row for frame in frames for row in ROW.iter_unpack(frame.rows))
                if blocks := [Block(*row) for row in rows if row[2] in digests]:
                    found[match[1]] = (size, blocks)
        return found


def _by_key(rooms: Rooms) -> dict[str, int]:
    by_inode: dict[str, dict[int, int]] = {}
    for path, (inode, room) in rooms.items():
        if not path.startswith(("pulled/", "records/")) and (match := _FILE_NAME.search(path)):
            by_inode.setdefault(match[1], {})[inode] = room
    return {key: sum(found.values()) for key, found in by_inode.items()}


def _copy(old: DiskMirror, new: DiskMirror, blocks: Sequence[Block]) -> None:
    if new.begin():
        copy_blocks(old, new, blocks)
