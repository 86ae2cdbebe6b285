"""A worker's cache: llama.cpp's folder of entries, and beside them Preheat's claims.

A claim lists a model's tensors by their entries' names. So an entry belongs to every model that
lists it, whoever wrote it, and is unclaimed if none does.
"""

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from preheat._errors import FormatError, warn
from preheat._llama import records
from preheat._llama.records import EntryHashes, Record
from preheat._manifest import Level
from preheat._store.locks import Locks
from preheat._system import disk

_ENTRY = re.compile(r"[0-9a-f]{16}")


class EntryFile(NamedTuple):
    """An entry as it lies in the folder."""

    size: int
    used: float


class Claim(NamedTuple):
    """One model's part of the folder."""

    record: Record
    entries: dict[str, EntryFile]
    """Those of its entries that are in the folder."""
    used: float
    """When it was last seeded, or a worker last read it, as far as the file system tells."""

    @property
    def size(self) -> int:
        return sum(stored.size for stored in self.entries.values())

    @property
    def expected(self) -> dict[str, EntryHashes]:
        """The tensors whose entries are here, or were seeded."""
        tensors = self.record.tensors.items()
        return {name: it for name, it in tensors if it.seeded or it.fnv1a64 in self.entries}

    @property
    def level(self) -> Level:
        """The weakest among those."""
        return Level(max(min((it.rank for it in self.expected.values()), default=0), 0))


def default_path(environ: Mapping[str, str]) -> Path:
    """Where `ggml-rpc-server -c` looks."""
    if environ.get("LLAMA_CACHE"):
        return Path(environ["LLAMA_CACHE"], "rpc")
    if sys.platform == "darwin":
        caches = Path.home() / "Library" / "Caches"
    else:
        caches = Path(environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return caches / "llama.cpp" / "rpc"


class EntryFolder:
    """The folder of one worker's cache."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._own = path / ".preheat"

    def _locks(self) -> Locks:
        self._own.mkdir(parents=True, exist_ok=True)
        return Locks.at(self._own / "lock")

    def entries(self) -> dict[str, EntryFile]:
        found = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as listing:
            for item in listing:
                with contextlib.suppress(FileNotFoundError):
                    if _ENTRY.fullmatch(item.name) and item.is_file():
                        status = item.stat()
                        used = max(status.st_atime, status.st_mtime)
                        found[item.name] = EntryFile(status.st_size, used)
        return found

    def claims(self, entries: Mapping[str, EntryFile]) -> list[Claim]:
        """Least recently used first."""
        claims = []
        for path in self._own.glob("*.json"):
            if (record := self.record(path.stem)) is not None:
                names = {entry.fnv1a64 for entry in record.tensors.values()}
                own = {name: entries[name] for name in names if name in entries}
                with contextlib.suppress(FileNotFoundError):
                    used = max([path.stat().st_mtime, *(stored.used for stored in own.values())])
                    claims.append(Claim(record, own, used))
        return sorted(claims, key=lambda claim: claim.used)

    def record(self, key: str) -> Record | None:
        try:
            record = records.read(self._own / f"{key}.json")
        except FileNotFoundError:
            return None
        except FormatError as error:
            warn(f"{error}\nIts entries count as unclaimed until that model is seeded again.")
            return None
        return record if record.key == key else None

    def claim(self, record: Record, *, is_use: bool = True, without: Iterable[str] = ()) -> None:
        path = self._own / f"{record.key}.json"
        with self._locks().exclusive():
            used = 0 if is_use or not path.exists() else path.stat().st_mtime
            merged = record.merged(self.record(record.key))
            for name in without:
                merged.tensors.pop(name, None)
            disk.replace(path, records.encode(merged))
            if not is_use:
                os.utime(path, (used, used))

    def remove(self, claims: Iterable[Claim], names: Iterable[str]) -> None:
        """Entries first: those that an interruption leaves are still claimed."""
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        for claim in claims:
            self.disown(claim.record.key)

    def disown(self, key: str) -> None:
        (self._own / f"{key}.json").unlink(missing_ok=True)

    def write(self, name: str, data: memoryview) -> None:
        """A worker sees all of an entry or none, after a power cut too."""
        temporary = disk.temporary_name(self._own / name)
        with self._locks().flags([temporary.name.encode()]):
            try:
                with temporary.open("xb", buffering=0) as file:
                    disk.write_at(file.fileno(), data, 0)
                    disk.sync(file.fileno())
                temporary.replace(self.path / name)
            finally:
                temporary.unlink(missing_ok=True)

    def sweep(self) -> None:
        """Remove what writers that were killed have left."""
        for path in self._own.glob(f".*{disk.TEMPORARY_SUFFIX}"):
            with self._locks().exclusive():  # a claim is written under this lock
                if not self._locks().is_raised(path.name.encode()):
                    path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def seeding(self, key: str) -> Iterator[None]:
        """Within this, making room spares the model."""
        with self._locks().flags([key.encode()]):
            yield

    def is_seeding(self, key: str) -> bool:
        return self._locks().is_raised(key.encode())

    def read(self, name: str, most: int | None = None) -> memoryview:
        """An entry's bytes, or the last `most`; none if it is missing. It does not count as a use.

        They are not mapped, since a worker cuts an entry short to write it again.
        """
        with contextlib.suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            status = os.fstat(file.fileno())
            file.seek(max(status.st_size - (most or status.st_size), 0))
            data = file.read()
            with contextlib.suppress(OSError):  # it may be another user's
                os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
            return memoryview(data)
        return memoryview(b"")

    def warm(self, name: str) -> None:
        """Read an entry into the page cache."""
        buffer = bytearray(1 << 20)
        with (self.path / name).open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def unclaimed(entries: Collection[str], claims: Iterable[Claim]) -> set[str]:
    return set(entries).difference(*(claim.entries for claim in claims))
