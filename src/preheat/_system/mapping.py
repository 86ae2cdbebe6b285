"""Copy-on-write mappings that keep no descriptor open."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Iterable

from preheat._spans import Span
from preheat._system import libc

HUGE_PAGE = 2 << 20
_LINUX = sys.platform == "linux"
# Without it, a private writable mapping larger than RAM is refused. Python 3.11 does not name it.
_NORESERVE = 0x4000 if _LINUX else 0
_FIXED = 0x10
_MADV_HUGEPAGE = 14 if _LINUX else None
_MADV_COLLAPSE = 25
_FAILED = ctypes.c_void_p(-1).value


def map_private(fd: int, start: int, end: int, filled: Iterable[Span]) -> tuple[memoryview, int]:
    """Map `start:end` of a file. Returns the view, and the file offset of its first byte.

    Writes to the view reach nothing else, and it is unmapped when its last user lets go.
    Huge pages are advised only inside `filled`: over a hole, tmpfs would allocate them.
    """
    base = start - start % mmap.PAGESIZE
    length = end - base
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.mmap(None, length, protection, mmap.MAP_PRIVATE | _NORESERVE, fd, base)
    if address == _FAILED:
        raise libc.last_error()
    memory = (ctypes.c_ubyte * length).from_address(address)
    weakref.finalize(memory, libc.munmap, address, length).atexit = False
    if _MADV_HUGEPAGE is not None:
        for low, high in filled:
            low, high = low + -low % HUGE_PAGE, high - high % HUGE_PAGE
            if low < high:
                libc.madvise(address + low - base, high - low, _MADV_HUGEPAGE)
    return memoryview(memory).cast("B"), base


def map_over(view: memoryview, base: int, fd: int, start: int, end: int) -> list[Span]:
    """Put another file's `start:end` in place of that part of a view from `map_private`.

    Only whole pages can be. Returns the spans at the edges, which are the caller's to copy.
    """
    low, high = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if low >= high:
        return [(start, end)]
    address = ctypes.addressof(ctypes.c_ubyte.from_buffer(view, low - base))
    flags = mmap.MAP_PRIVATE | _NORESERVE | _FIXED
    if libc.mmap(address, high - low, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, low) == _FAILED:
        raise libc.last_error()
    return [(start, low), (high, end)]


def make_huge(fd: int, start: int) -> None:
    """Ask for one huge page at `start` of a file in memory, which has to have a byte there.

    Small pages cost three times as much to fill and to map. Linux grants this from 6.1 on, even
    where files in memory get no huge pages by themselves. A refusal changes nothing.
    """
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if (area := libc.mmap(None, 2 * HUGE_PAGE, 0, flags, -1, 0)) != _FAILED:
        at = area + -area % HUGE_PAGE
        if libc.mmap(at, HUGE_PAGE, mmap.PROT_READ, mmap.MAP_SHARED | _FIXED, fd, start) == at:
            libc.madvise(at, HUGE_PAGE, _MADV_COLLAPSE)
        libc.munmap(area, 2 * HUGE_PAGE)
