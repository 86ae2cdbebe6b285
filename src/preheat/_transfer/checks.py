"""Whole-file hashes, run right behind the download."""

import hashlib
from collections.abc import Iterable
from typing import Protocol

from preheat._errors import DiscardedError, IntegrityError
from preheat._manifest import File, Level
from preheat._spans import Spans
from preheat._store import LocalMirror
from preheat._system.crc import Crc
from preheat._transfer.part import Part

_STEP = 16 << 20  # of one file, before looking at the others and at whether to stop
_NAMES = {"sha256": "SHA-256", "git-sha1": "git SHA-1", "sha1": "SHA-1"}


class Hasher(Protocol):
    def update(self, data: bytes | memoryview, /) -> object: ...

    def hexdigest(self) -> str: ...


def new_hash(kind: str, size: int) -> Hasher:
    """A hasher for one of the kinds of `Layout.checksums`."""
    if kind.startswith("crc"):
        return Crc(kind, size)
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


class Check:
    """Hashes one file from its mirror, as far as its blocks are present. One thread at a time."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.at = 0
        self._hashes = FileHashes(part.file, part.layout.checksums)

    @property
    def ready(self) -> int:
        """How many bytes could be hashed now."""
        return self.part.mirror.ledger.present.reach(self.at) - self.at

    @property
    def is_due(self) -> bool:
        """Whether enough is ready to be worth waking a thread for."""
        return self.ready >= min(_STEP // 4, self.part.file.size - self.at)

    def step(self) -> bool:
        """Hash some of what is ready. True once the file has passed; raises if it fails."""
        mirror, size = self.part.mirror, self.part.file.size
        if mirror.ledger.level(0, size) >= Level.FILE:  # by block hashes, or by another process
            return True
        end = self.at + min(self.ready, _STEP)
        self._hashes.update(mirror.borrow(self.at, end))
        self.at = end
        if self.at < size:
            return False
        if mismatch := self._hashes.mismatch():
            raise self._failed(mismatch)
        mirror.refresh()
        self.part.raise_if_condemned()
        mirror.vouch(Spans.first(size), Level.FILE)
        return True

    def _failed(self, mismatch: str) -> IntegrityError:
        mirror = self.part.mirror
        if isinstance(mirror, LocalMirror):
            return IntegrityError(f"{mismatch}\nThe file is damaged: copy it again.")
        mirror.discard(condemn=True)
        return DiscardedError(
            f"{mismatch}\nIt is damaged at its origin or on the way. None of it was kept.",
            key=self.part.file.key,
        )
