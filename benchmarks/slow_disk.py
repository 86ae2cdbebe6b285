"""An ext4 disk as slow as a cloud node's network volume.

It is a loop device on a file that nbdfuse shows and nbdkit's rate filter slows.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import TrialError
from tests.support.servers import require

RATE = 125_000_000  # bytes a second
# Linux lets a fifth of memory be dirty before writers wait. With this device held to less, a model
# of 1 GB behaves as one that nearly fills the memory does.
DIRTY_LIMIT = 256_000_000
SIZE = 4 << 30
CLONE_NEWNS = 0x20000


@dataclass
class SlowDisk:
    """A mounted slow disk."""

    folder: Path
    """For one trial at a time."""

    @contextmanager
    def fresh(self):
        """`folder` is empty within the block, and the disk has nothing left to write after it."""
        self.folder.mkdir()
        try:
            yield
        finally:
            shutil.rmtree(self.folder)
            command("sync", "--file-system", self.folder.parent)


def command(program, *arguments):
    done = subprocess.run([require(program), *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise TrialError(f"{program}: {done.stderr.strip()}")
    return done.stdout.strip()


@contextmanager
def slow_disk(bench):
    """Yields a `SlowDisk`. This thread moves, for good, to a mount namespace of its own."""
    require(sys.platform == "linux" and os.geteuid() == 0, "a slow disk needs root, on Linux")
    require(ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, "a slow disk needs a mount namespace")
    command("mount", "--make-rprivate", "/")
    with bench.scratch() as folder, ExitStack() as undo:
        image, mounted = folder / "image", folder / "disk"
        image.touch()
        os.truncate(image, int(SIZE * max(bench.scale, 1)))
        # Or the kernel would go on writing its tables during the trials.
        command("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", image)
        slowed = undo.enter_context(rate_limited(image, folder / "fuse"))
        device = command("losetup", "--find", "--show", "--direct-io=on", slowed)
        mounted.mkdir()
        try:
            command("mount", device, mounted)
        finally:
            # A mounted device is let go only with its mount, so even a killed run gives it back.
            command("losetup", "--detach", device)
        undo.callback(command, "umount", "--lazy", mounted)
        limits = Path("/sys/block", Path(device).name, "bdi")
        require((limits / "max_bytes").exists(), "limiting a disk's dirty pages needs Linux 6.2")
        # They would outlive the disk. A shell lifts them at the end of its input, however we end.
        lift = ["sh", "-c", "read _; echo 0 >strict_limit; echo 100 >max_ratio"]
        undo.enter_context(
            subprocess.Popen(lift, cwd=limits, stdin=subprocess.PIPE, start_new_session=True)
        )
        (limits / "strict_limit").write_text("1")
        (limits / "max_bytes").write_text(str(DIRTY_LIMIT))
        yield SlowDisk(mounted / "trial")


@contextmanager
def rate_limited(image, folder):
    """Yields a file in `folder` with the bytes of `image`, read and written at `RATE`."""
    folder.mkdir()
    slowed = folder / "image"
    server = [require("nbdkit"), "--single", "--exit-with-parent", "--filter=rate", "file", image]
    server += [f"rate={RATE * 8}", "burstiness=0.1"]
    # It dies with us, but Ctrl-C must not reach it while the disk is still mounted.
    orphaned = [require("setpriv"), "--pdeathsig", "KILL"]
    fuse = [*orphaned, require("nbdfuse"), slowed, "--command", *server]
    with subprocess.Popen(fuse, stdin=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            while not slowed.exists():
                require(process.poll() is None, "a slow disk needs FUSE, and nbdfuse did not start")
                time.sleep(0.02)
            yield slowed
        finally:
            if os.path.ismount(folder):
                command("umount", "--lazy", folder)
            try:
                process.wait(30)  # it ends once the loop device has let go of the file
            finally:
                process.kill()
