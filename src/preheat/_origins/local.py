"""Files on this machine."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from preheat._manifest import MAX_HEADER_SIZE, File, file_key
from preheat._origins.base import Reply, Twin, collect
from preheat._origins.revisions import location
from preheat._origins.source import Source
from preheat._system import disk


class LocalOrigin:
    """A file or a folder on this machine."""

    host = "local"

    def __init__(self, source: Source) -> None:
        self._source, self._base = source, Path(source.base)

    def path(self, file: File) -> Path:
        folder, path = location(self._source, file)
        return Path(folder.base, path)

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
        now = self._file(file.path, reply.status)
        # A pushed file's key is of its bytes, and not of where and when they were written.
        is_same = (now.size, now.version, now.modified) == (file.size, file.version, file.modified)
        if not (is_same if file.pushed else now.key == file.key):
            reply.close()
            raise _changed(self.path(file))
        return reply

    def get(self, path: str, *, timeout: float) -> bytes | None:
        at = self._base / path
        with contextlib.suppress(NotFoundError), _explained("read", at), at.open("rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, MAX_HEADER_SIZE))
        return None

    def upload(self, path: str, chunks: Iterable[bytes | memoryview]) -> None:
        partial = (target := self._base / path).with_name(f".{os.urandom(8).hex()}.partial")
        try:
            _write(partial, target, chunks, lambda count: None)
            with _explained("write", target):
                partial.replace(target)
                self._sync_folders(target)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def upload_once(
        self,
        path: str,
        size: int,
        chunks: Callable[[], Iterable[memoryview]],
        twin: Twin | None,
        on_sent: Callable[[int], None],
    ) -> None:
        """For a path to which everyone writes the same bytes: it goes on where another was cut."""
        partial, earlier = self._partials(target := self._base / path)
        for other in earlier[:1]:
            with contextlib.suppress(OSError):  # shared, since its writer may be alive
                os.link(other, partial)
        _write(partial, target, chunks(), on_sent)
        self._finish(partial, target, earlier)

    def copy(self, old: str, path: str) -> bool:
        """Make a file of another's bytes at no cost, if that can be done."""
        partial, earlier = self._partials(target := self._base / path)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            os.link(self._base / old, partial)
        except OSError:
            return False
        self._finish(partial, target, earlier)
        return True

    @staticmethod
    def _partials(target: Path) -> tuple[Path, Sequence[Path]]:
        """A new hidden name for a file that is being written, and those that others gave it."""
        stem = f".{file_key(target.name)}."
        with _explained("write", target):
            earlier = list(target.parent.glob(f"{stem}*.partial"))
        return target.with_name(f"{stem}{os.urandom(8).hex()}.partial"), earlier

    def _finish(self, partial: Path, target: Path, earlier: Sequence[Path]) -> None:
        with _explained("write", target):
            with contextlib.suppress(FileNotFoundError):  # another has finished, and swept it
                partial.replace(target)
            target.stat()
            for path in (partial, *earlier):
                path.unlink(missing_ok=True)
            self._sync_folders(target)

    def _sync_folders(self, target: Path) -> None:
        for folder in target.parents:
            if folder.is_relative_to(self._base):
                disk.sync_path(folder)

    def delete(self, path: str, *, timeout: float) -> None:
        with _explained("remove", self._base / path):
            (self._base / path).unlink(missing_ok=True)

    def clear(self, folder: str) -> None:
        """Remove what is left of a folder whose files have been deleted."""
        shutil.rmtree(self._base / folder, ignore_errors=True)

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
                scan = os.scandir(self._base / folder)
            except PermissionError:
                if not folder:
                    raise
                warn(f"{self._base / folder} cannot be read, and its files are left out.")
                continue
            with scan as entries:
                for entry in entries:
                    if (status := _status_of(entry)) is None:
                        continue
                    if stat.S_ISREG(status.st_mode):
                        yield self._file(folder + entry.name, status)
                    elif recursive and stat.S_ISDIR(status.st_mode) and entry.name[0] != ".":
                        real = Path(entry.path).resolve()
                        if not any(seen.is_relative_to(real) for seen in trail):
                            pending.append((f"{folder}{entry.name}/", (*trail, real)))


def _status_of(entry: os.DirEntry[str]) -> os.stat_result | None:
    """None for a link to nothing. A failing disk raises, or the model would just lack the file."""
    try:
        return entry.stat()
    except PermissionError:
        warn(f"{entry.path} cannot be read, and is left out.")
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
            with _explained("read", Path(entry.path)):
                raise
    return None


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


def _write(
    partial: Path,
    target: Path,
    chunks: Iterable[bytes | memoryview],
    on_written: Callable[[int], None],
) -> None:
    """Give `partial` these bytes, through a power cut too. Those that it has are not written."""
    with _explained("write", target):
        partial.parent.mkdir(parents=True, exist_ok=True)
        fd, at = os.open(partial, os.O_RDWR | os.O_CREAT, 0o666), 0
    try:
        for chunk in filter(len, chunks):  # An error in making a chunk is the caller's, and passes.
            data = memoryview(chunk).cast("B")
            with _explained("write", target):
                if os.fstat(fd).st_size <= at or disk.read_at(fd, len(data), at) != bytes(data):
                    disk.write_at(fd, data, at)
                    on_written(len(data))
            at += len(data)
        with _explained("write", target):
            disk.sync(fd)
    finally:
        os.close(fd)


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
