"""The contract that every origin keeps.

An origin makes each request once. It raises `TransientError` for what asking again may cure, and
the engine does the asking. Every method may be called from many threads at once.
"""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from preheat._manifest import File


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
