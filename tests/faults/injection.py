"""Fails, or kills at, the Nth call of a kind, and loses data as a power cut does."""

import errno
import fcntl
import http.client
import mmap
import os
import pathlib
import shutil
import signal
import stat
import threading

from preheat._system import disk

CALLS = {
    "write": [
        *((os, name) for name in ("pwrite", "write", "ftruncate")),
        (pathlib.Path, "write_bytes"),
        (disk, "reserve"),
    ],
    "rename": [
        (os, name) for name in ("replace", "rename", "link", "symlink", "unlink", "mkdir", "chmod")
    ],
    "sync": [(os, "fsync")],
    "lock": [(fcntl, "lockf"), (fcntl, "flock")],
    # Each counts twice: it may not arrive, or it may be carried out and its reply be lost.
    "request": [(http.client.HTTPConnection, name) for name in ("putrequest", "getresponse")],
}
ERRORS = {
    "write": errno.ENOSPC,
    "rename": errno.EIO,
    "sync": errno.EIO,
    "lock": errno.ENOLCK,
    "request": errno.EHOSTUNREACH,
}
KINDS, MODES = list(CALLS), [None, "once", "always", "kill"]
PAGE = 4096
_KIND, _NUMBER, _MODE, _STRUCK, _PID, _COUNTS = range(6)


class Injector:
    """One process steers, through a mapped file, the faults of another that has called `install`.

    So the counts outlast a kill, and a fault can be taken away from a process that lives on.
    """

    def __init__(self, path):
        self.path = path
        with open(path, "a+b") as file:
            if not file.tell():
                file.truncate(PAGE)
            self._cells = memoryview(mmap.mmap(file.fileno(), PAGE)).cast("q")

    def __reduce__(self):
        return Injector, (self.path,)

    def arm(self, kind, number, mode):
        """Count from here. `mode` is `once`, `always` (from that call on), `kill`, or None."""
        cells = self._cells
        for index in range(len(KINDS)):
            cells[_COUNTS + index] = 0
        if kind in KINDS:
            cells[_KIND], cells[_NUMBER] = KINDS.index(kind), number
            cells[_MODE] = MODES.index(mode)

    def heal(self):
        self._cells[_MODE] = 0

    @property
    def counts(self):
        """Of calls, by kind."""
        return {kind: self._cells[_COUNTS + index] for index, kind in enumerate(KINDS)}

    @property
    def struck(self):
        """How many calls have failed."""
        return self._cells[_STRUCK]

    @property
    def pid(self):
        """Of the last process that made a call."""
        return self._cells[_PID]

    def install(self):
        """For the rest of this process, and its forks. A write that fails is half done."""
        cells, lock = self._cells, threading.Lock()

        def wrap(kind, real):
            index = KINDS.index(kind)

            def call(*arguments, **options):
                with lock:
                    cells[_COUNTS + index] += 1
                    cells[_PID], mode = os.getpid(), MODES[cells[_MODE]]
                    past = cells[_COUNTS + index] - cells[_NUMBER]
                    is_due = mode and cells[_KIND] == index and past >= 0
                    cells[_STRUCK] += (is_due := bool(is_due and not (past and mode == "once")))
                if not is_due:
                    return real(*arguments, **options)
                if kind == "write" and not isinstance(arguments[1], int):
                    real(arguments[0], arguments[1][: len(arguments[1]) // 2], *arguments[2:])
                if real.__name__ == "getresponse":
                    real(*arguments).close()
                if mode == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(ERRORS[kind], os.strerror(ERRORS[kind]))

            return call

        for kind, places in CALLS.items():
            for owner, name in places:
                setattr(owner, name, wrap(kind, getattr(owner, name)))


def shadow_syncs(shadow):
    """From now on, keep in `shadow` what each file and folder held when it was last synced."""
    turn, kept = threading.Lock(), []  # or an earlier look at a folder could be kept last

    def fsync(fd):
        with turn:
            status = os.fstat(fd)
            if stat.S_ISDIR(status.st_mode):
                content = "\0".join(os.listdir(fd)).encode()
            else:
                content = os.pread(fd, status.st_size, 0)
            kept.append(os.dup(fd))  # so that its inode number is not used again
            with open(draft := shadow / f"next{os.getpid()}", "wb") as file:
                file.write(content)
            replace(draft, shadow / str(status.st_ino))  # another thread may be killed

    replace, os.fsync = os.replace, fsync


def cut_power(root, shadow, random):
    """Each page, length and name that was not synced survives or not, by chance.

    Times stay as they are, which is the hardest case: they give no hint of the loss.
    """
    chance, seen = random.choice([0, 0.5, 0.9]), set()

    def synced(path):
        copy = shadow / str(path.lstat().st_ino)
        return copy.read_bytes() if copy.exists() else b""

    def visit(folder):
        names = synced(folder).decode().split("\0")
        for path in sorted(folder.iterdir()):
            if path.name not in names and random.random() >= chance:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            elif path.is_dir():
                visit(path)
            elif (status := path.lstat()).st_ino not in seen and not path.is_symlink():
                seen.add(status.st_ino)
                old, new = synced(path), bytearray(path.read_bytes())
                for at in range(0, len(new), PAGE):
                    if random.random() >= chance:
                        length = len(new[at : at + PAGE])
                        new[at : at + PAGE] = old[at : at + length].ljust(length, b"\0")
                path.chmod(0o644)
                path.write_bytes(new if random.random() < 0.7 else new[: len(old)])
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    if root.exists():
        visit(root)
