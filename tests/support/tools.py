"""Finding the programs that `scripts/tools` installs, and running them on loopback."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest

# Read on import, before any test replaces HOME or CI.
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "preheat-tools"
LLAMA_SOURCE = TOOLS / "llama" / "source"
CI = os.environ.get("CI", "").lower() in ("true", "1")


def find(program):
    return shutil.which(program, path=f"{TOOLS / 'bin'}:{os.environ.get('PATH', '')}:/usr/sbin")


def missing(reason):
    """Skip the test on a user's machine, and fail it under CI, where nothing may be missing."""
    (pytest.fail if CI else pytest.skip)(reason)


def require(program, reason=None):
    """The path of `program`; without it the test skips, or fails under CI.

    `require(condition, reason)` does the same for anything that is not a program.
    """
    found = find(program) if isinstance(program, str) else program
    if not found:
        missing(reason or f"{program} is not installed: run scripts/tools")
    return found


def free_port(port=0):
    """A port for a program to listen on. It is left in TIME_WAIT, so that for a minute the kernel
    gives it to no other socket, and only a bind that names it can have it."""
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", port))
        port = sock.getsockname()[1]
        with socket.create_server(("127.0.0.1", 0)) as listener:
            sock.connect(listener.getsockname())
            with listener.accept()[0] as other:
                sock.shutdown(socket.SHUT_WR)  # the side that ends first is the one that waits
                other.recv(1)
    return port


def keep_port(port):
    """Keep the port of a program that has ended, so that it refuses until the program is back."""
    with suppress(OSError):  # the test has put something else there
        free_port(port)


class Daemon:
    """A program that listens on `self.port`, with its files and its log in `folder`.

    With `host`, it runs on that host of a `Bridge`.
    """

    def __init__(self, folder, host=None):
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.bridged, self.ip = host, host.address if host else "127.0.0.1"
        self.url = f"http://{self.ip}:{self.port}"
        self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()

    def launch(self, command, **env):
        """Start it with none of the user's settings, and wait until it is ready."""
        log = self.folder / "output.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [*(self.bridged.prefix if self.bridged else ()), *map(str, command)],
                cwd=self.folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self.folder), **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + 90
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.01)

    def is_ready(self):
        with (self.bridged or socket).socket() as sock:
            return sock.connect_ex((self.ip, self.port)) == 0

    def stop(self):
        process, self.process = self.process, None
        if process:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            keep_port(self.port)
