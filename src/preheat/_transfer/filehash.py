"""Whole-file hashes: those that an origin publishes, and an ETag that is one."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Protocol

from preheat._manifest import File
from preheat._transfer.call import CallContext

_ETAG = re.compile(r'"?([0-9a-f]{32})(?:-([1-9][0-9]{0,4}))?"?', re.IGNORECASE)
_MIB = 1 << 20
# The part sizes of the AWS tools, MinIO's, rclone and Azure's, obstore's use here, s3cmd, s5cmd.
_USUAL_PARTS = tuple(count * _MIB for count in (8, 16, 5, 32, 15, 50, 64, 100, 128, 10, 256, 512))
_MOST_GUESSES = 4  # each costs a hash of the file
_sound_copies: set[tuple[object, ...]] = set()
_CRCS = {"crc64nvme": "CRC64-NVME", "crc32c": "CRC32C", "crc32": "CRC32"}
_NAMES = {"sha256": "SHA-256", "git-sha1": "git SHA-1", "sha1": "SHA-1"}


class Hasher(Protocol):
    """A running hash."""

    def update(self, data: bytes | memoryview, /) -> object: ...

    def hexdigest(self) -> str: ...


class Crc:
    """A running CRC, as buckets keep of their objects. Those of a file's parts can be joined."""

    def __init__(self, kind: str) -> None:
        self._kind, self._model = kind, import_module("anycrc").Model(_CRCS[kind])
        self._value = self.size = 0

    def update(self, data: bytes | memoryview, /) -> None:
        self._value, self.size = self._model.calc(data, self._value), self.size + len(data)

    def append(self, part: "Crc") -> None:
        self._value = self._model.combine(self._value, part._value, part.size)
        self.size += part.size

    def fresh(self) -> "Crc":
        return Crc(self._kind)

    def hexdigest(self) -> str:
        return f"{self._value:0{16 if self._kind == 'crc64nvme' else 8}x}"


def new_hash(kind: str, size: int) -> Hasher:
    """A hasher for one of the kinds of `Layout.checksums`."""
    if kind in _CRCS:
        return Crc(kind)
    if kind == "git-sha1":
        return hashlib.new("sha1", b"blob %d\0" % size, usedforsecurity=False)
    return hashlib.new(kind, usedforsecurity=False)


class FileHashes:
    """The hashes that are published for a file, taken of its bytes in order."""

    def __init__(self, file: File, checksums: Iterable[str]) -> None:
        self._path = file.path
        self._hashes = [
            (kind, expected, new_hash(kind, file.size))
            for kind, _, expected in (text.partition(":") for text in checksums)
        ]

    @property
    def crc(self) -> Crc | None:
        """The only hash, if that is a CRC."""
        hashers = [hasher for _, _, hasher in self._hashes]
        return hashers[0] if len(hashers) == 1 and isinstance(hashers[0], Crc) else None

    def update(self, data: memoryview) -> None:
        for _, _, hasher in self._hashes:
            hasher.update(data)

    def mismatch(self) -> str | None:
        """After the last byte: a sentence on the first hash that is wrong, if one is."""
        for kind, expected, hasher in self._hashes:
            if (got := hasher.hexdigest()) != expected.lower():
                name = _NAMES.get(kind, kind.upper())
                return (
                    f"{self._path} has the {name} hash {got}, but {expected} is published for it."
                )
        return None


class OriginHashes:
    """Taken of a file's bytes in order. It is false if the origin has no hash of the file."""

    def __init__(self, file: File, checksums: Sequence[str]) -> None:
        self._published = FileHashes(file, checksums) if checksums else None
        self._etag, self._guesses = "", list[_PartMd5s]()
        if not checksums and (etag := _ETAG.fullmatch(file.etag)):
            self._etag, self._in_parts = etag[1].lower(), etag[2] is not None
            sizes = part_sizes(file.size, int(etag[2])) if etag[2] else [file.size + 1]
            self._guesses = [_PartMd5s(size) for size in sizes]

    def __bool__(self) -> bool:
        return bool(self._published or self._guesses)

    def update(self, data: memoryview) -> None:
        for hashes in [self._published] if self._published else self._guesses:
            hashes.update(data)

    def match(self) -> bool:
        if self._published:
            return self._published.mismatch() is None
        digests = (b"".join(md5.digest() for md5 in guess.md5s) for guess in self._guesses)
        # S3's ETag for an upload in parts is the MD5 of their MD5s.
        return self._etag in (
            _md5(it).hexdigest() if self._in_parts else it.hex() for it in digests
        )


class _PartMd5s:
    """The MD5 of each part of a file, were its parts of this size."""

    def __init__(self, size: int) -> None:
        self._size = self._room = size
        self.md5s = [_md5()]

    def update(self, data: memoryview) -> None:
        while data:
            if not self._room:
                self.md5s.append(_md5())
                self._room = self._size
            part, data = data[: self._room], data[self._room :]
            self.md5s[-1].update(part)
            self._room -= len(part)


def _md5(data: bytes = b"") -> "hashlib._Hash":
    return hashlib.md5(data, usedforsecurity=False)


def part_sizes(size: int, count: int) -> list[int]:
    """The likeliest sizes that cut `size` bytes into `count` parts."""
    least = max(-(-size // count), 1)
    rounded = (-(-least // unit) * unit for unit in (_MIB, 1_000_000))
    guesses = (*_USUAL_PARTS, 1 << (least - 1).bit_length(), *rounded, least)
    fitting = [guess for guess in dict.fromkeys(guesses) if -(-size // guess) == count]
    return fitting[: 1 if count == 1 else _MOST_GUESSES]


def is_sound_copy(path: Path, file: File, call: CallContext) -> bool:
    """False if another program's copy lacks the file's hash. An unreadable one fails later."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as copy:
        status = os.fstat(copy.fileno())
        identity = file.checksum, status.st_dev, status.st_ino, status.st_ctime_ns
        if identity not in _sound_copies:
            hashes, buffer = FileHashes(file, [file.checksum]), memoryview(bytearray(_MIB))
            while count := copy.readinto(buffer):
                call.check()
                hashes.update(buffer[:count])
            if hashes.mismatch():
                return False
            _sound_copies.add(identity)
    return True
