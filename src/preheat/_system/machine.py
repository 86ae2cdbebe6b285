"""Facts about this machine."""

import contextlib
import ctypes
import functools
import hashlib
import os
from pathlib import Path

from preheat._system import libc

_CGROUP_USE = {
    "/sys/fs/cgroup/memory.stat": ("anon", "shmem"),
    "/sys/fs/cgroup/memory/memory.stat": ("total_rss", "total_shmem"),
}


@functools.cache
def boot_id() -> bytes:
    """Eight bytes that name this boot. Where none can be found, they name this process."""
    name = b""
    with contextlib.suppress(OSError):
        name = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    if not name and libc.sysctlbyname is not None:
        text, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
        libc.sysctlbyname(b"kern.bootsessionuuid", text, ctypes.byref(size), None, 0)
        name = text.value
    return hashlib.sha256(name).digest()[:8] if name else os.urandom(8)


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory() -> int:
    """The bytes of RAM that this process may use: the machine's, or its container's."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(limit).read_text()))
    return total


def spare_memory() -> int:
    """The bytes that can be pinned in memory while a quarter of it stays free. 0 off Linux."""
    total = memory()
    free = 1024 * _counts("/proc/meminfo").get("MemAvailable:", 0)
    for path, names in _CGROUP_USE.items():
        if used := sum(_counts(path).get(name, 0) for name in names):
            free = min(free, total - used)
    return max(free - total // 4, 0)


def is_writing() -> bool:
    """Whether Linux has a megabyte or more on its way from the page cache to a disk."""
    return _counts("/proc/meminfo").get("Writeback:", 0) >= 1024


def _counts(path: str) -> dict[str, int]:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return {row[0]: int(row[1]) for row in map(str.split, Path(path).read_text().splitlines())}
    return {}
