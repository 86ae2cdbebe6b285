"""Reading, writing, reserving and syncing files."""

import contextlib
import errno
import fcntl
import os
import resource
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from preheat._errors import NoSpaceError, StoreError
from preheat._system import libc

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
TEMPORARY_SUFFIX = ".tmp"
_SYNC_FILE_RANGE_WRITE = 2  # from fcntl.h
MOST_AT_ONCE = 1 << 30
"""Bytes in one call on a file or a socket. macOS refuses 2 GiB, and Python caps only `read` and
`write`."""


@contextlib.contextmanager
def explained(place: object) -> Iterator[None]:
    """Turn an `OSError` into the `StoreError` that says what to do about it."""
    try:
        yield
    except OSError as error:
        raise explain(error, place) from error


def explain(error: OSError, place: object) -> StoreError:
    cause = error.strerror or str(error)
    if error.errno in FULL:
        return NoSpaceError(
            f"There is no room left in {place} ({cause}). What was fetched is kept.\n"
            "Free some space (`preheat prune`), or set PREHEAT_CACHE to a larger disk."
        )
    if error.errno == errno.EMFILE:
        return StoreError(f"Too many files are open to use {place}. Raise `ulimit -n`.")
    return StoreError(f"Cannot use {place}: {cause}.")


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(fd, view[:MOST_AT_ONCE], offset)
        view, offset = view[written:], offset + written


def read_at(fd: int, size: int, offset: int) -> bytes:
    """Fewer bytes only where the file ends first."""
    parts = []
    while size > 0 and (part := os.pread(fd, min(size, MOST_AT_ONCE), offset)):
        parts.append(part)
        size, offset = size - len(part), offset + len(part)
    return b"".join(parts)


def read_into(fd: int, buffer: memoryview, offset: int) -> bool:
    """Fill `buffer`. False if the file ends first."""
    while buffer:
        count = os.preadv(fd, [buffer[:MOST_AT_ONCE]], offset)
        if not count:
            return False
        buffer, offset = buffer[count:], offset + count
    return True


def reserve(fd: int, start: int, end: int) -> None:
    """Allocate a range, where the file system can.

    Not `posix_fallocate`: glibc emulates that by writing zeros, under other writers' feet.
    Nor macOS's `F_PREALLOCATE`: that only adds room past a file's end, and fills no hole.
    """
    if libc.fallocate is not None and libc.fallocate(fd, 0, start, end - start):
        error = libc.last_error()
        if error.errno in FULL:
            raise error


def start_writing(fd: int, start: int, end: int) -> None:
    """Have the disk begin on a range, where it can, so that a later `sync` has less to wait for."""
    if libc.sync_file_range is not None:
        libc.sync_file_range(fd, start, end - start, _SYNC_FILE_RANGE_WRITE)


def sync(fd: int) -> None:
    if sys.platform == "darwin":
        try:  # only this one empties the drive's own cache, but not every mount has it
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno in (errno.EIO, *FULL):  # the data is lost, which no later call would say
                raise
    os.fsync(fd)


def sync_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        sync(fd)
    finally:
        os.close(fd)


def temporary_name(path: Path) -> Path:
    """A hidden name beside `path`, which no other program would open."""
    return path.with_name(f".{os.urandom(8).hex()}{TEMPORARY_SUFFIX}")


def replace(path: Path, data: bytes) -> None:
    """Write a small file so that readers see all of it or none."""
    temporary = temporary_name(path)
    try:
        temporary.write_bytes(data)
        os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def memory_file() -> int:
    """A descriptor of a nameless file in memory or, failing that, in the temporary folder."""
    if hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            return os.memfd_create("preheat")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def fits_memory_file(size: int) -> bool:
    """Whether `memory_file` can take so many bytes, and not fill a disk with them."""
    if hasattr(os, "memfd_create"):
        return True
    import tempfile

    with contextlib.suppress(OSError):  # no folder can be written
        return (free_space(Path(tempfile.gettempdir())) or 0) > 2 * size
    return False


def free_space(path: Path) -> int | None:
    """Bytes that can still be written, or None where the file system does not say."""
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(path)
        return usage.free if usage.total else None
    return None


def descriptor_limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 20 if soft == resource.RLIM_INFINITY else soft
