"""Times this machine's processor and disks, for a moment each, and leaves no file behind."""

import contextlib
import fcntl
import hashlib
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from blake3 import blake3

from preheat._diagnosis.measurements import DiskProbe, ProcessorProbe
from preheat._diagnosis.sampling import PATIENCE
from preheat._manifest import File
from preheat._system import disk
from preheat._system.machine import cores
from preheat._system.threads import parallel, within

_CHUNK = 2 << 20  # as a transfer's
_CPU_SECONDS = 0.2  # two of a container's periods, so that its quota shows
_MOST_THREADS = 8  # more would outrun any link
_DISK_SECONDS = 0.25  # a pass this long has outlasted a drive's buffer
_MOST_CHUNKS = 64


def probe_processor(files: Iterable[File]) -> ProcessorProbe:
    """For these files, which are hashed whole too if they have a SHA-256, as the hub's do."""
    sha256 = any(file.checksum.startswith("sha256:") for file in files)
    data = os.urandom(_CHUNK)

    def take_in() -> None:
        """The kernel copies each byte twice: out of the socket, and into the page cache."""
        for _ in range(2):
            os.pread(fd, _CHUNK, 0)
        blake3(data).digest()
        if sha256:
            hashlib.sha256(data)

    with open(disk.memory_file(), "wb") as file:
        disk.write_at(fd := file.fileno(), data, 0)
        threads = min(cores(), _MOST_THREADS)
        rate = sum(parallel(_chunk_rate, [take_in] * threads, threads))
    file_rate = _chunk_rate(lambda: hashlib.sha256(data)) if sha256 else None
    return ProcessorProbe(cores(), rate, file_rate)


def _chunk_rate(step: Callable[[], object]) -> float:
    began, chunks = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < _CPU_SECONDS or not chunks:
        step()
        chunks += 1
    return chunks * _CHUNK / seconds


def probe_cache(path: Path) -> DiskProbe:
    """By a file with no name, in the nearest folder that is there: a new cache is not made."""
    folder = next(it for it in (path / "files", path, *path.parents) if os.path.lexists(it))
    probe = DiskProbe(path=str(path), free=disk.free_space(folder))
    room = _MOST_CHUNKS if probe.free is None else probe.free // (4 * _CHUNK)

    def write() -> float | None:
        data = os.urandom(_CHUNK)  # which no file system can compress

        def write_chunks(count: int) -> int:
            with tempfile.TemporaryFile(dir=folder) as file:
                for number in range(count):
                    disk.write_at(file.fileno(), data, number * _CHUNK)
                disk.sync(file.fileno())
            return count * _CHUNK

        write_chunks(0)  # which shows whether it may be written
        return _disk_rate(write_chunks, room)

    return _timed(probe, write)


def probe_file(path: Path) -> DiskProbe:
    """Past the page cache where that can be done, as at a first load."""

    def read() -> float | None:
        with open(path, "rb", buffering=0) as file, mmap.mmap(-1, 4 * _CHUNK) as buffer:
            with contextlib.suppress(OSError):
                if hasattr(os, "O_DIRECT"):
                    fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
                else:
                    fcntl.fcntl(file, getattr(fcntl, "F_NOCACHE"), 1)  # noqa: B009

            def read_chunks(count: int) -> int:
                starts = range(0, count * _CHUNK, len(buffer))
                return sum(os.preadv(file.fileno(), [buffer], start) for start in starts)

            return _disk_rate(read_chunks, _MOST_CHUNKS)

    return _timed(DiskProbe(path=str(path)), read)


def _disk_rate(move: Callable[[int], int], most: int) -> float | None:
    """By ever larger passes. `move` takes a number of chunks, and gives its bytes.

    A long pass is made twice, since another program's writes can hold up any one.
    """

    def rate_of(count: int) -> tuple[float, float]:
        began = time.perf_counter()
        size = move(count)
        return size / (seconds := time.perf_counter() - began), seconds

    rate, count = 0.0, 1
    while count <= min(most, _MOST_CHUNKS):
        rate, seconds = rate_of(count)
        if _DISK_SECONDS <= seconds < PATIENCE / 3:
            rate, seconds = max((rate, seconds), rate_of(count))
        if seconds >= _DISK_SECONDS:
            break
        count *= 4
    return rate or None


def _timed(probe: DiskProbe, measure: Callable[[], float | None]) -> DiskProbe:
    try:
        probe.rate = within(2 * PATIENCE, measure)
    except TimeoutError:
        probe.error = "It has stalled"
    except OSError as error:
        probe.error = error.strerror or str(error)
    return probe
