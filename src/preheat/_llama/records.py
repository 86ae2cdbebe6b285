"""A model's tensors by the names that a worker's cache gives them.

One JSON form serves for a worker's claims, for the files that `seed --write-hashes` writes, and
for what the main host has learnt.
"""

from pathlib import Path
from typing import Annotated

import msgspec
from blake3 import blake3

from preheat._errors import FormatError, UsageError
from preheat._formats.jsonfile import convert, parse_json
from preheat._manifest import BLOCK_SIZE, MAX_HEADER_SIZE, Level
from preheat._system.fnv import checksum, fnv1a64

VERSION = 1


class EntryHashes(msgspec.Struct, frozen=True, omit_defaults=True):
    """The hashes of one tensor."""

    fnv1a64: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    """The name of its file in a worker's cache."""
    size: Annotated[int, msgspec.Meta(ge=0)]
    blake3: Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{64})?\Z")] = ""
    """Of its blocks' digests end to end, where they are known."""
    checksum: str = ""
    """What a worker computes of it. Without one, the tensor has to be read back."""
    level: Level = Level.FIRST_USE
    sure: bool = True
    bound: bool = True
    """If either is false, it may be of another version of the file."""
    seeded: bool = False
    """`seed` put it into the folder that holds this record."""

    @property
    def is_bound(self) -> bool:
        return self.sure and self.bound

    @property
    def rank(self) -> int:
        return self.level if self.is_bound else -1

    def merged(self, older: "EntryHashes | None") -> "EntryHashes":
        """The stronger of the two, with what else the other knows of the same bytes."""
        if older is None:
            return self
        best, other = (self, older) if self.rank >= older.rank else (older, self)
        if best.fnv1a64 != other.fnv1a64:
            return best
        return msgspec.structs.replace(
            best,
            blake3=best.blake3 or other.blake3,
            checksum=best.checksum or other.checksum,
            seeded=best.seeded or other.seeded,
        )


class HashRecord(msgspec.Struct, frozen=True):
    """The hashes of one model's tensors."""

    version: int
    source: str
    """Pinned."""
    key: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    """Equal keys mean equal bytes."""
    header: str
    """The BLAKE3 digest of the files' headers."""
    tensors: dict[str, EntryHashes]

    def merged(self, older: "HashRecord | None") -> "HashRecord":
        """With what an older record of the same bytes knows besides."""
        if older is None or older.key != self.key:
            return self
        own = {name: it.merged(older.tensors.get(name)) for name, it in self.tensors.items()}
        return msgspec.structs.replace(self, tensors=older.tensors | own)


class _RecordVersion(msgspec.Struct):
    """The one field that every version of a record has."""

    version: int


def encode(record: HashRecord) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def parse(path: str, data: bytes) -> HashRecord:
    what = "a file from `preheat llama seed --write-hashes`"
    value = parse_json(path, data)
    if (version := convert(path, value, _RecordVersion, what).version) != VERSION:
        raise FormatError(
            f"{path} has version {version}, and this Preheat reads version {VERSION}. "
            "Use the same release of Preheat on every host."
        )
    return convert(path, value, HashRecord, what)


def read(path: Path) -> HashRecord:
    with path.open("rb") as file:
        return parse(str(path), file.read(MAX_HEADER_SIZE + 1))


def to_replace(path: Path) -> HashRecord | None:
    """The record that is at a path already, if any. Any other file there is refused."""
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"--write-hashes needs a file in a folder that exists: {path}")
    try:
        return read(path) if path.exists() and path.stat().st_size else None
    except FormatError:
        raise UsageError(f"{path} exists, and is not a file of hashes. Name another.") from None


def joined(digests: list[bytes]) -> str:
    return blake3(b"".join(digests)).hexdigest()


def digest_of(data: memoryview) -> str:
    starts = range(0, len(data), BLOCK_SIZE)
    return joined([blake3(data[at : at + BLOCK_SIZE]).digest() for at in starts])


def entry_of(data: memoryview, level: Level) -> EntryHashes:
    return EntryHashes(fnv1a64(data), len(data), digest_of(data), checksum(data), level)


def is_intact(data: memoryview, entry: EntryHashes) -> bool:
    """By BLAKE3. Where no one has worked that out, the name is the only check there is."""
    if len(data) != entry.size:
        return False
    return digest_of(data) == entry.blake3 if entry.blake3 else fnv1a64(data) == entry.fnv1a64
