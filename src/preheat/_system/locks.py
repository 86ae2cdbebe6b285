"""Advisory locks between threads and processes. They only save work: nothing relies on them.

All are POSIX byte-range locks on one file. The kernel drops those when a process dies and does
not pass them to a forked child, so a dead process blocks no one. It also drops them when the
process closes any descriptor of that file, so each process opens it once and never closes it.
Threads share a process's locks, and are told apart by the tables here.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import struct
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from preheat._spans import Spans

# Offsets: byte 0 is the exclusive lock, ranges lie below _FLAGS, and flags from there on.
_FLAGS = 1 << 61
_NAME_SPAN = 1 << 42  # the ranges of one name: no file is larger
# Making room takes seconds at worst; a holder that takes longer has been stopped.
_EXCLUSIVE_WAIT = 15.0
_POLL = 0.005

_instances: dict[tuple[int, int], "Locks"] = {}
_instances_lock = threading.Lock()
_all: "weakref.WeakSet[Locks]" = weakref.WeakSet()


class Locks:
    """The claims, flags and exclusive lock of one lock file."""

    def __init__(self, fd: int | None) -> None:
        self._fd = fd
        self.heeds_claims = True
        """False in a server: a process that has claimed a range may be waiting for the server."""
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        self._mutex = threading.Lock()
        self._exclusive = threading.Lock()
        self._claims: set[tuple[int, int]] = set()
        self._lingering: list[tuple[int, int]] = []  # released to threads, and not yet to processes
        self._flags: Counter[int] = Counter()

    @staticmethod
    def at(path: Path) -> "Locks":
        """This process's one handle of the lock file. Without one, locks are between threads."""
        with _instances_lock:
            with contextlib.suppress(OSError):
                status = path.stat()
                if known := _instances.get((status.st_dev, status.st_ino)):
                    return known
            try:
                fd = os.open(path, os.O_RDWR)
            except OSError:
                return Locks(None)
            _forget_deleted()
            status = os.fstat(fd)
            return _instances.setdefault((status.st_dev, status.st_ino), Locks(fd))

    def _lock(self, kind: int, start: int, length: int) -> bool:
        """False only if another process is known to hold the range."""
        if self._fd is not None:
            try:
                command = kind if kind == fcntl.LOCK_UN else kind | fcntl.LOCK_NB
                fcntl.lockf(self._fd, command, length, start)
            except OSError as error:
                return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    def claim(self, name: bytes, start: int, end: int) -> bool:
        """Take a range of the file `name`, without waiting. False if someone has a part of it."""
        low, high = _range(name, start, end)
        with self._mutex:
            if any(low < other_end and other < high for other, other_end in self._claims):
                return False
            self._claims.add((low, high))
        if self._lock(fcntl.LOCK_EX, low, high - low) or not self.heeds_claims:
            return True
        with self._mutex:
            self._claims.discard((low, high))
        return False

    def release(self, name: bytes, start: int, end: int, *, to_threads_only: bool = False) -> None:
        """Give up a claim. If `to_threads_only`, other processes see it held until `unlock`."""
        span = _range(name, start, end)
        if not (lingers := to_threads_only or bool(self._lingering)):
            self._lock(fcntl.LOCK_UN, span[0], span[1] - span[0])
        with self._mutex:
            self._claims.discard(span)
            if lingers:
                self._lingering.append(span)
        if lingers and not to_threads_only:
            self.unlock(name, start, end)

    def unlock(self, name: bytes, start: int, end: int, *, every: bool = False) -> None:
        """Free for other processes a range that was released `to_threads_only`, or `every` such
        range inside this one. What has been claimed again stays locked."""
        low, high = span = _range(name, start, end)
        with self._mutex:
            if every:
                self._lingering = [it for it in self._lingering if not low <= it[0] < high]
            elif span in self._lingering:
                self._lingering.remove(span)
            held = Spans(
                it for it in (*self._claims, *self._lingering) if it[0] < high and low < it[1]
            )
            for at, stop in held.gaps(low, high):
                self._lock(fcntl.LOCK_UN, at, stop - at)

    def raise_flag(self, name: bytes) -> None:
        """Any number of threads and processes may have the same flag raised."""
        offset = _flag(name)
        with self._mutex:
            self._flags[offset] += 1
            if self._flags[offset] == 1:
                self._lock(fcntl.LOCK_SH, offset, 1)

    def lower_flag(self, name: bytes) -> None:
        offset = _flag(name)
        with self._mutex:
            self._flags[offset] -= 1
            if self._flags[offset] <= 0:
                del self._flags[offset]
                self._lock(fcntl.LOCK_UN, offset, 1)

    @contextlib.contextmanager
    def flags(self, names: list[bytes]) -> Iterator[None]:
        for name in names:
            self.raise_flag(name)
        try:
            yield
        finally:
            for name in names:
                self.lower_flag(name)

    def is_raised(self, name: bytes, *, own: int = 0) -> bool:
        """Whether anyone has the flag raised, beyond the caller's `own` count."""
        offset = _flag(name)
        with self._mutex:
            if self._flags[offset] > own:
                return True
        # Asked, not tried: a lock taken as a probe would look like a flag to the next who asks.
        try:
            return self._fd is not None and _is_locked(self._fd, offset)
        except OSError:
            return False

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        deadline = time.monotonic() + _EXCLUSIVE_WAIT
        mutex = self._exclusive  # a forked child replaces it
        held = mutex.acquire(timeout=_EXCLUSIVE_WAIT)
        try:
            while not self._lock(fcntl.LOCK_EX, 0, 1) and time.monotonic() < deadline:
                time.sleep(_POLL)
            yield
        finally:
            if held:
                self._lock(fcntl.LOCK_UN, 0, 1)
                mutex.release()


def _is_locked(fd: int, offset: int) -> bool:
    """Whether another process has a lock on this byte."""
    if sys.platform == "linux":
        layout, fields, kind = "hhqqi4x", (fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0), 0
    else:
        layout, fields, kind = "qqihh", (offset, 1, 0, fcntl.F_WRLCK, os.SEEK_SET), 3
    answer = struct.unpack(layout, fcntl.fcntl(fd, fcntl.F_GETLK, struct.pack(layout, *fields)))
    return bool(answer[kind] != fcntl.F_UNLCK)


def _number(name: bytes) -> int:
    return int.from_bytes(hashlib.blake2s(name, digest_size=8).digest())


def _range(name: bytes, start: int, end: int) -> tuple[int, int]:
    base = (1 + _number(name) % (_FLAGS // _NAME_SPAN - 1)) * _NAME_SPAN
    return base + start, base + end


def _flag(name: bytes) -> int:
    return _FLAGS + _number(name) % _FLAGS


def _forget_deleted() -> None:
    """Close the lock files of caches that have been deleted."""
    for identity, locks in list(_instances.items()):
        with contextlib.suppress(OSError):
            if locks._fd is not None and not os.fstat(locks._fd).st_nlink:
                fd, locks._fd = locks._fd, None
                del _instances[identity]
                os.close(fd)


def _after_fork() -> None:
    global _instances_lock
    _instances_lock = threading.Lock()
    for locks in _all:
        locks._reset()


os.register_at_fork(after_in_child=_after_fork)
