"""The disk store: a folder of sparse mirrors. docs/cache.md has its format and write order."""

import contextlib
import functools
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from preheat._errors import StoreError
from preheat._manifest import Block
from preheat._store import journal
from preheat._store.base import FileStore
from preheat._store.disk_mirror import DiskMirror, data_path
from preheat._store.ledger import ROW
from preheat._store.locks import Locks
from preheat._store.records import DiskRecords
from preheat._store.syncer import sync_later
from preheat._system import disk

FORMAT_VERSION = 1
_FILE_NAME = re.compile(r"([0-9a-f]{32})\.(?:ledger|[0-9a-f]{16}\.data)")
# Each pass of `hold` that fails has seen another process replace the generation.
_OPEN_ATTEMPTS = 8


class DiskStore(FileStore):
    """It touches only its own entries, whatever else the folder holds."""

    records: DiskRecords
    ENTRIES = ("files", "records", "pulled", "history", "locks", "format")
    NAMING = "naming"
    """The lease of everyone who has made a file or a folder, and is about to give it its name."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = root / "files"
        self.records = DiskRecords(root / "records")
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
                self.files.mkdir(parents=True, exist_ok=True)
                disk.replace(self.root / "format", b"preheat store %d\n" % FORMAT_VERSION)
        except OSError as error:
            if error.errno in disk.FULL:
                raise disk.explain(error, self.root) from error
            self.why_read_only = error.strerror or str(error)
            return False
        if not os.access(self.files, os.W_OK):
            self.why_read_only = "it is read-only"
        return not self.why_read_only

    @property
    def unwritable(self) -> str:
        """The start of a message, for a store that is not `writable`."""
        return f"The cache in {self.root} cannot be written ({self.why_read_only})"

    @functools.cached_property
    def _locks(self) -> Locks:
        return Locks.at(self.root / "locks") if self.writable else Locks(None)

    def _ledger_path(self, key: str) -> Path:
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
                        mirror.keep_only([] if mirror.ledger.condemned else mirror.ledger.blocks())
                elif mirror.ledger.condemned:
                    mirror.close()
                    return None
                else:
                    return mirror
        return None

    def peek(self, key: str, size: int) -> DiskMirror | None:
        with disk.explained(self.root):
            return self._open(key, size, check=False)

    def _open(self, key: str, size: int, *, check: bool = True) -> DiskMirror | None:
        path = self._ledger_path(key)
        try:
            try:
                fd, writable = os.open(path, os.O_RDWR | os.O_APPEND), True
            except OSError as error:
                if error.errno not in disk.READ_ONLY:
                    raise
                fd, writable = os.open(path, os.O_RDONLY), False
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        try:
            head = journal.decode_head(os.pread(fd, journal.HEAD.size, 0))
        except BaseException:
            os.close(fd)
            raise
        mirror = DiskMirror(
            self,
            path,
            fd,
            head or (b"unsound", -1),
            locks=self._locks,
            writable=writable and self.writable,
        )
        try:
            if mirror.size == size:
                with contextlib.suppress(FileNotFoundError):
                    mirror.open(check=check)
                    return mirror
            if check:
                mirror.discard()  # a power cut or a user left half an entry
        except BaseException:
            mirror.close()
            raise
        mirror.close()
        return None

    def _create(self, key: str, size: int) -> None:
        """Make a generation: first its empty file, then the ledger that names it."""
        path, generation = self._ledger_path(key), os.urandom(8)
        data = data_path(path, generation)
        self.files.mkdir(parents=True, exist_ok=True)
        named = False
        try:
            with open(data, "xb") as file:
                file.truncate(size)
                stamp = os.fstat(file.fileno()).st_mtime_ns
            first = journal.Frame(journal.Kind.RESERVED, 0, 0, 0, bytes(8), stamp)
            ledger = journal.encode_head(generation, size) + journal.encode(generation, first)
            named = _write_unless_there(path, ledger)
        finally:
            if not named:
                data.unlink(missing_ok=True)

    def link(self, mirror: DiskMirror, key: str) -> bool:
        """Give a file a second key, at no cost in space. False where links fail."""
        path = self._ledger_path(key)
        try:
            self.remove(key)
            with self.lease([self.NAMING]):
                os.link(mirror.path, data_path(path, mirror.generation))
                return _write_unless_there(path, self._ledger_path(mirror.key).read_bytes())
        except OSError:
            return False

    def sync_later(self, mirror: DiskMirror) -> None:
        if mirror.writable and not mirror.is_synced:
            sync_later(mirror.path, functools.partial(self._sync, mirror.key, mirror.size))

    def _sync(self, key: str, size: int) -> None:
        if mirror := self.hold(key, size, repair=False):  # damage is for `verify` to find
            with contextlib.closing(mirror):
                mirror.sync()

    def sync_folders(self) -> None:
        """Make the names of what is in the store survive a power cut."""
        for folder in (self.files, self.records.root, self.root):
            with disk.explained(self.root), contextlib.suppress(FileNotFoundError):
                disk.sync_path(folder)

    def _entries(self) -> Iterator[tuple[str, os.DirEntry[str]]]:
        absent = contextlib.suppress(FileNotFoundError, NotADirectoryError)
        with disk.explained(self.root), absent, os.scandir(self.files) as entries:
            for entry in entries:
                if match := _FILE_NAME.fullmatch(entry.name):
                    yield match[1], entry

    def sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for key, entry in self._entries():
            with contextlib.suppress(FileNotFoundError):
                sizes[key] = sizes.get(key, 0) + entry.stat().st_blocks * 512
        return sizes

    def usage(self) -> int:
        """Disk blocks, counting a file once however many names it has."""
        blocks: dict[int, int] = {}
        todo = [str(self.root / name) for name in self.ENTRIES]
        while todo:
            with contextlib.suppress(OSError):
                status = os.lstat(path := todo.pop())
                blocks[status.st_ino] = status.st_blocks
                if stat.S_ISDIR(status.st_mode):
                    todo += [f"{path}/{name}" for name in os.listdir(path)]
        with contextlib.suppress(OSError):
            blocks[-1] = self.root.stat().st_blocks
        return 512 * sum(blocks.values())

    def remove(self, key: str) -> None:
        path = self._ledger_path(key)
        with disk.explained(self.root), contextlib.suppress(FileNotFoundError):
            with open(path, "rb") as file:
                head = journal.decode_head(file.read(journal.HEAD.size))
            if head is not None:
                data_path(path, head[0]).unlink(missing_ok=True)
            path.unlink()

    def leftovers(self) -> list[Path]:
        """Temporary files, and data that no ledger names. The newest may be a live writer's."""
        found = []
        for key, entry in self._entries():
            if entry.name.endswith(".data"):
                head = None
                with contextlib.suppress(OSError), open(self._ledger_path(key), "rb") as file:
                    head = journal.decode_head(file.read(journal.HEAD.size))
                if head is None or head[0].hex() not in entry.name[len(key) :]:
                    found.append(Path(entry.path))
        pattern = f".{'[0-9a-f]' * 16}{disk.TEMPORARY_SUFFIX}"
        for folder in ("", "files/", "pulled/", "records/*/"):
            found += self.root.glob(folder + pattern)
        return found

    def find(self, digests: set[bytes]) -> dict[str, tuple[int, list[Block]]]:
        # Ledgers are 11 MB a terabyte: reading them all costs less than keeping an index.
        found = {}
        for key, entry in self._entries():
            if entry.name.endswith(".ledger"):
                with contextlib.suppress(OSError):
                    data = Path(entry.path).read_bytes()
                    if head := journal.decode_head(data):
                        frames, _ = journal.decode(head[0], data[journal.HEAD.size :], 0)
                        rows = (row for frame in frames for row in ROW.iter_unpack(frame.rows))
                        if blocks := [Block(*row) for row in rows if row[2] in digests]:
                            found[key] = (head[1], blocks)
        return found


def _write_unless_there(path: Path, data: bytes) -> bool:
    """Give `data` this name in one step. False if another writer got there first."""
    temporary = disk.temporary_name(path)
    try:
        temporary.write_bytes(data)
        try:
            os.link(temporary, path)
        except FileExistsError:
            return False
        except OSError:  # no hard links here; at worst this replaces another's generation
            os.replace(temporary, path)
        return True
    finally:
        temporary.unlink(missing_ok=True)
