"""A worker's cache: llama.cpp's folder of entries, and beside them Preheat's claims.

A claim lists a model's tensors by their entries' names. So an entry belongs to every model that
lists it, whoever wrote it, and is unclaimed if none does.
"""

import contextlib
import os
import re
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from preheat._errors import FormatError, NoSpaceError, warn
from preheat._llama import records
from preheat._llama.records import EntryHashes, HashRecord
from preheat._manifest import Level
from preheat._origins import Source, parse_source
from preheat._system import disk
from preheat._system.locks import Locks
from preheat._units import format_size

_ENTRY = re.compile(r"[0-9a-f]{16}")


class EntryFile(NamedTuple):
    """An entry as it lies in the folder."""

    size: int
    used: float


class ModelClaim(NamedTuple):
    """One model's part of the folder."""

    record: HashRecord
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


class EntryRemoval(NamedTuple):
    """What is to go from a folder."""

    claims: list[ModelClaim]
    names: set[str]
    freed: int
    left: int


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
        with contextlib.suppress(OSError):  # never opened if it exists: closing it would drop locks
            (self._own / "lock").touch(exist_ok=False)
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

    def claims(self, entries: Mapping[str, EntryFile]) -> list[ModelClaim]:
        """Least recently used first."""
        claims = []
        for path in self._own.glob("*.json"):
            if (record := self.record(path.stem)) is not None:
                names = {entry.fnv1a64 for entry in record.tensors.values()}
                own = {name: entries[name] for name in names if name in entries}
                with contextlib.suppress(FileNotFoundError):
                    used = max([path.stat().st_mtime, *(stored.used for stored in own.values())])
                    claims.append(ModelClaim(record, own, used))
        return sorted(claims, key=lambda claim: claim.used)

    def record(self, key: str) -> HashRecord | None:
        try:
            record = records.read(self._own / f"{key}.json")
        except FileNotFoundError:
            return None
        except FormatError as error:
            warn(f"{error}\nIts entries count as unclaimed until that model is seeded again.")
            return None
        return record if record.key == key else None

    def claim(
        self, record: HashRecord, *, is_use: bool = True, without: Iterable[str] = ()
    ) -> None:
        path = self._own / f"{record.key}.json"
        with self._locks().exclusive():
            used = 0 if is_use or not path.exists() else path.stat().st_mtime
            merged = record.merged(self.record(record.key))
            for name in without:
                merged.tensors.pop(name, None)
            disk.replace(path, records.encode(merged))
            if not is_use:
                os.utime(path, (used, used))

    def remove(self, claims: Iterable[ModelClaim], names: Iterable[str]) -> None:
        """Entries first: those that an interruption leaves are still claimed."""
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        for claim in claims:
            self.disown(claim.record.key)

    def plan_removal(
        self,
        going: Sequence[ModelClaim] = (),
        *,
        max_size: int | None = None,
        older_than: float | None = None,
        with_unclaimed: bool = False,
    ) -> EntryRemoval:
        """What goes: these models, old ones, and then the least recently used, down to a size."""
        entries = self.entries()
        claims = self.claims(entries)
        keys = {claim.record.key for claim in going}
        idle = [claim for claim in claims if not self.is_seeding(claim.record.key)]
        if older_than is not None:
            keys.update(claim.record.key for claim in idle if time.time() - claim.used > older_than)
        spared = set() if with_unclaimed else unclaimed(entries, claims)
        total = sum(stored.size for stored in entries.values())
        queue = iter(idle)
        while True:
            names = unclaimed(entries, (c for c in claims if c.record.key not in keys)) - spared
            freed = sum(entries[name].size for name in names)
            if (
                max_size is None
                or total - freed <= max_size
                or (claim := next(queue, None)) is None
            ):
                gone = [claim for claim in claims if claim.record.key in keys]
                return EntryRemoval(gone, names, freed, total - freed)
            keys.add(claim.record.key)

    def make_room(self, need: int, max_size: int | None) -> list[ModelClaim]:
        """Remove nothing unless `need` more bytes then fit. Returns the models that went."""
        removal = self.plan_removal(max_size=None if max_size is None else max_size - need)
        if max_size is not None and removal.left + need > max_size:
            raise NoSpaceError(
                f"This share needs {format_size(need)} more, and {format_size(removal.left)} of "
                f"{self.path} is unclaimed or being seeded, so it does not fit in --max-size "
                f"{format_size(max_size)}.\nRaise that, or run `preheat llama prune --unclaimed`."
            )
        if (free := disk.free_space(self.path)) is not None and need > free + removal.freed:
            raise NoSpaceError(
                f"This share needs {format_size(need)} more, but {self.path} has "
                f"{format_size(free)} free.\nFree some space (`preheat llama prune --max-size`), "
                "or set LLAMA_CACHE to a larger disk, for ggml-rpc-server too."
            )
        self.remove(removal.claims, removal.names)
        return removal.claims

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


def unclaimed(entries: Collection[str], claims: Iterable[ModelClaim]) -> set[str]:
    return set(entries).difference(*(claim.entries for claim in claims))


def named(claims: Sequence[ModelClaim], source: Source) -> list[ModelClaim]:
    """The claims that a source names as it is written. With no revision, that is all of them."""

    def matches(own: Source) -> bool:
        return (
            own.base == source.base
            and own.revision.startswith(source.revision)
            and source.path in ("", own.path)
            and source.variant.lower() in ("", own.variant.lower())
        )

    return [claim for claim in claims if matches(parse_source(claim.record.source))]
