"""Files on this machine."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from preheat._errors import (
    AccessError,
    ChangedError,
    Error,
    NoSpaceError,
    NotFoundError,
    OriginError,
    TransientError,
    warn,
)
from preheat._manifest import File, file_key
from preheat._origins.base import Reply, collect
from preheat._origins.source import Source
from preheat._system import disk


class LocalOrigin:
    """A file or a folder on this machine."""

    host = "local"

    def __init__(self, source: Source) -> None:
        self._base = Path(source.base)

    def path(self, file: File) -> Path:
        return self._base / file.path

    def commit(self, *, timeout: float) -> None:
        return None

    def list(self, revision: str, *, recursive: bool, timeout: float) -> Sequence[File]:
        with _explained("list", self._base):
            return collect(self._walk(recursive), str(self._base))

    def stat(self, path: str, *, required: bool, timeout: float) -> File | None:
        try:
            with _explained("read", self._base / path):
                status = os.stat(self._base / path)
            if not stat.S_ISREG(status.st_mode):
                raise NotFoundError(f"{self._base / path} is not a plain file. Check the path.")
        except (NotFoundError, AccessError):
            if required:
                raise
            return None
        return self._file(path, status)

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        reply = _LocalReply(self.path(file), start, end)
        if self._file(file.path, reply.status).key != file.key:
            reply.close()
            raise _changed(self.path(file))
        return reply

    def upload(self, path: str, chunks: Iterable[bytes | memoryview]) -> None:
        target = self._base / path
        partial = target.with_name(f".{os.urandom(8).hex()}.partial")
        try:
            with _explained("write", target):
                target.parent.mkdir(parents=True, exist_ok=True)
                out = partial.open("xb", buffering=0)
            with out:
                for chunk in chunks:  # An error in making a chunk is the caller's, and passes.
                    rest = memoryview(chunk).cast("B") if len(chunk) else memoryview(b"")
                    with _explained("write", target):
                        while rest:
                            rest = rest[out.write(rest) :]
                with _explained("write", target):
                    disk.sync(out.fileno())
                    partial.replace(target)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def _file(self, path: str, status: os.stat_result) -> File:
        key = file_key(self._base / path, status.st_size, status.st_mtime_ns, status.st_ino)
        return File(path, status.st_size, key, version=str(status.st_ino), modified=status.st_mtime)

    def _walk(self, recursive: bool) -> Iterator[File]:
        # With each folder go the real paths of those it was reached through. A link to one of
        # them, or to a folder above one, would be a loop.
        pending: list[tuple[str, tuple[Path, ...]]] = [("", (self._base.resolve(),))]
        while pending:
            folder, trail = pending.pop()
            try:
                entries = os.scandir(self._base / folder)
            except PermissionError:
                if not folder:
                    raise
                warn(f"{self._base / folder} cannot be read, and its files are left out.")
                continue
            with entries:
                for entry in entries:
                    try:
                        status = entry.stat()
                    except OSError:  # A link to nothing.
                        continue
                    if stat.S_ISREG(status.st_mode):
                        yield self._file(folder + entry.name, status)
                    elif recursive and stat.S_ISDIR(status.st_mode) and entry.name[0] != ".":
                        real = Path(entry.path).resolve()
                        if not any(seen.is_relative_to(real) for seen in trail):
                            pending.append((f"{folder}{entry.name}/", (*trail, real)))


class FileReader:
    """Gives a file's bytes from a copy on this machine, of which it checks only the size."""

    host = "local"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        reply = _LocalReply(self.path, start, end)
        if reply.status.st_size != file.size:
            reply.close()
            raise _changed(self.path)
        return reply


class _LocalReply:
    """A range of a local file."""

    sized = True

    def __init__(self, path: Path, start: int, end: int) -> None:
        self.start, self.end = start, end
        self._path = path
        self._left = end - start
        self._aborted = False
        try:
            with _explained("read", path):
                self._file = path.open("rb", buffering=0)
                self._file.seek(start)
                self.status = os.fstat(self._file.fileno())
        except NotFoundError:
            raise _changed(path) from None

    def readinto(self, buffer: memoryview) -> int:
        if self._aborted:
            raise TransientError(f"The read of {self._path} was stopped.")
        if not self._left:
            return 0
        with _explained("read", self._path):
            count = self._file.readinto(buffer[: self._left])
            now = os.fstat(self._file.fileno())
        before = self.status
        if not count or (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise _changed(self._path)
        self._left -= count
        return count

    def close(self) -> None:
        self._file.close()

    def abort(self) -> None:
        self._aborted = True


def _changed(path: Path) -> ChangedError:
    return ChangedError(
        f"{path} was changed or removed while it was being read. Try again once it is at rest."
    )


@contextlib.contextmanager
def _explained(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind: type[Error]
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EEXIST):
            kind, advice = NotFoundError, "Check the path."
        elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            kind, advice = AccessError, "Check its permissions."
        elif error.errno in (errno.ENOSPC, errno.EDQUOT):
            kind, advice = NoSpaceError, "Free some space, or choose another disk."
        else:
            kind, advice = OriginError, "Check the path and its disk."
        raise kind(f"Cannot {verb} {path}: {error.strerror}. {advice}") from error
