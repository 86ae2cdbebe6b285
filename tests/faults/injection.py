"""Fails, or kills at, the Nth system call of a kind, and loses data as a power cut does."""

import collections
import errno
import fcntl
import os
import pathlib
import shutil
import signal
import stat
import threading

from preheat._system import disk

CALLS = {
    "write": [(os, "pwrite"), (os, "write"), (pathlib.Path, "write_bytes"), (disk, "reserve")],
    "rename": [(os, name) for name in ("replace", "rename", "link", "unlink", "mkdir", "chmod")],
    "sync": [(os, "fsync")],
    "lock": [(fcntl, "lockf")],
}
ERRORS = {"write": errno.ENOSPC, "rename": errno.EIO, "sync": errno.EIO, "lock": errno.ENOLCK}
PAGE = 4096


def inject(kind, number, mode):
    """For the rest of this process. Returns the counts of calls by kind.

    `mode` is `once`, `always` (from that call on) or `kill`. A write that fails is half done.
    """
    counts, lock = collections.Counter(), threading.Lock()

    def wrap(own, real):
        def call(*arguments, **options):
            with lock:
                counts[own] += 1
                count = counts[own]
            if own != kind or count < number or (mode == "once" and count > number):
                return real(*arguments, **options)
            if own == "write" and not isinstance(arguments[1], int):
                real(arguments[0], arguments[1][: len(arguments[1]) // 2], *arguments[2:])
            if mode == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(ERRORS[own], os.strerror(ERRORS[own]))

        return call

    for own, places in CALLS.items():
        for owner, name in places:
            setattr(owner, name, wrap(own, getattr(owner, name)))
    return counts


def shadow_syncs(shadow):
    """From now on, keep in `shadow` what each file and folder held when it was last synced."""
    real, kept = os.fsync, []

    def fsync(fd):
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            content = "\0".join(os.listdir(fd)).encode()
        else:
            content = os.pread(fd, status.st_size, 0)
        real(fd)
        kept.append(os.dup(fd))  # so that its inode number is not used again
        with open(shadow / str(status.st_ino), "wb") as file:
            file.write(content)

    os.fsync = fsync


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
