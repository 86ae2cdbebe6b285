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
from preheat._manifest import BLOCK_SIZE, MAX_HEADER_SIZE
from preheat._system.fnv import fnv1a64

VERSION = 1


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    fnv1a64: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    """The name of its file in a worker's cache."""
    size: Annotated[int, msgspec.Meta(ge=0)]
    blake3: Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{64})?\Z")] = ""
    """Of its blocks' digests end to end, where they are known."""
    sure: bool = True
    """False if it may be of another version of the file."""
    bound: bool = True
    """False if only samples of the tensor have shown it to be of this version."""
    seeded: bool = False
    """`seed` put it into the folder that holds this record."""

    @property
    def is_proven(self) -> bool:
        return self.sure and self.bound

    @property
    def weight(self) -> int:
        """Of two names for one tensor, the one with more prevails."""
        return self.sure + self.is_proven


class Record(msgspec.Struct, frozen=True):
    version: int
    source: str
    """Pinned."""
    key: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    """Equal keys mean equal bytes."""
    header: str
    """The BLAKE3 digest of the files' headers."""
    tensors: dict[str, Entry]

    def merged(self, older: "Record | None") -> "Record":
        """With what an older record of the same bytes knows besides."""
        if older is None or older.key != self.key:
            return self
        tensors = dict(older.tensors)
        for name, entry in self.tensors.items():
            old = tensors.get(name, entry)
            tensors[name] = best = entry if entry.weight >= old.weight else old
            if old.fnv1a64 == entry.fnv1a64:
                digest, seeded = entry.blake3 or old.blake3, entry.seeded or old.seeded
                tensors[name] = msgspec.structs.replace(best, blake3=digest, seeded=seeded)
        return msgspec.structs.replace(self, tensors=tensors)


class _Versioned(msgspec.Struct):
    version: int


def encode(record: Record) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def parse(path: str, data: bytes) -> Record:
    what = "a file from `preheat llama seed --write-hashes`"
    value = parse_json(path, data)
    if (version := convert(path, value, _Versioned, what).version) != VERSION:
        raise FormatError(
            f"{path} has version {version}, and this Preheat reads version {VERSION}. "
            "Use the same release of Preheat on every host."
        )
    return convert(path, value, Record, what)


def read(path: Path) -> Record:
    with path.open("rb") as file:
        return parse(str(path), file.read(MAX_HEADER_SIZE + 1))


def to_replace(path: Path) -> Record | None:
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


def entry_of(data: memoryview) -> Entry:
    return Entry(fnv1a64(data), len(data), digest_of(data))


def is_intact(data: memoryview, entry: Entry) -> bool:
    """By BLAKE3. Where no one has worked that out, the name is the only check there is."""
    if len(data) != entry.size:
        return False
    return digest_of(data) == entry.blake3 if entry.blake3 else fnv1a64(data) == entry.fnv1a64
