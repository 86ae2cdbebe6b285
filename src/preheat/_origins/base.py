"""The contract that every origin keeps, and the checks that every listing passes.

An origin makes each request once. It raises `TransientError` for what asking again may cure, and
the engine does the asking. Every method may be called from many threads at once.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from preheat._errors import FormatError
from preheat._manifest import MAX_FILE_SIZE, MAX_FILES, File, is_safe_path
from preheat._origins.source import FINGERPRINT
from preheat._spans import Spans


class Reply(Protocol):
    """The body of one read. It holds the file's bytes `start:end`, whatever was asked for."""

    start: int
    """At or before the first byte that was asked for."""
    end: int
    """After the first byte that was asked for; short of, at, or past the last."""
    sized: bool
    """False where only reaching `end` shows that the body was the file: keep nothing till then."""

    def readinto(self, buffer: memoryview) -> int:
        """Read between 1 and `len(buffer)` bytes, as many as can be had, never past `end`.

        A body that drops, stalls, or (when not `sized`) goes on past `end` is a `TransientError`.
        """

    def close(self) -> None:
        """Give the connection back, or drop it if the body was not read to its end."""

    def abort(self) -> None:
        """From another thread: make a `readinto` that is waiting fail now."""


class Reader(Protocol):
    """Anything that can give a file's bytes: an origin, a server, a copy on this machine."""

    @property
    def host(self) -> str:
        """Readers with the same host share one count of connections. Safe to show."""

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        """Ask for bytes `start:end` (never empty) of exactly this version of the file.

        `timeout` bounds each silence. Raises `ChangedError` if the file has been replaced.
        """


@runtime_checkable
class ChecksumKeeper(Protocol):
    """A reader that may know a checksum which no listing shows: a bucket."""

    def checksum(self, file: File, *, timeout: float) -> str:
        """`KIND:HEX` for the whole of this version, or nothing. Too weak to name content."""


def own_checksum(reader: Reader, file: File, timeout: float) -> str:
    return reader.checksum(file, timeout=timeout) if isinstance(reader, ChecksumKeeper) else ""


class Origin(Reader, Protocol):
    """Lists and reads the files under one `Source.base`. Paths are relative to it."""

    def commit(self, *, timeout: float) -> str | None:
        """The commit that the source's revision names now; None where there are no commits."""

    def list(self, revision: str, *, recursive: bool, timeout: float) -> Sequence[File] | None:
        """Every file, through all pages, or None where a folder cannot be listed.

        `revision` is what `commit` gave, or empty.
        """

    def stat(self, path: str, *, required: bool, timeout: float) -> File | None:
        """One file as it is now. Not called on an origin that has commits.

        A file that is absent or forbidden is an error if `required`, and None otherwise.
        """


@runtime_checkable
class SmallFileReader(Protocol):
    """An origin that has no commits, and so may have a pointer."""

    def get(self, path: str, *, timeout: float) -> bytes | None:
        """All of a small file as it is now, by one request. None if it is not there."""


class Twin(NamedTuple):
    """A file at an upload's destination, and where it has the very bytes of the new one."""

    path: str
    same: Spans


def checked(file: File, where: str) -> File:
    if not is_safe_path(file.path) or (file.pushed and not FINGERPRINT.fullmatch(file.pushed)):
        raise FormatError(
            f"{where} lists a file named {file.path[:200]!r}, which could lead outside the "
            "model's folder. Rename or remove it."
        )
    if not 0 <= file.size <= MAX_FILE_SIZE:
        raise FormatError(
            f"{where} says that {file.path} has {file.size:,} bytes. The limit is "
            f"{MAX_FILE_SIZE:,}."
        )
    return file


def check_count(count: int, where: str) -> None:
    if count > MAX_FILES:
        raise FormatError(
            f"{where} holds more than {MAX_FILES:,} files. Name the folder of one model."
        )


def folders_of(paths: Iterable[str]) -> set[str]:
    """Every folder that holds one of these files, at any depth."""
    return {path[: slash.start()] for path in paths for slash in re.finditer("/", path)}


def collect(files: Iterable[File], where: str) -> list[File]:
    """The files in order of path. It stops asking for more as soon as there are too many."""
    found = {}
    for count, file in enumerate(files, 1):
        check_count(count, where)
        found[file.path] = checked(file, where)
    return [found[path] for path in sorted(found)]
