"""Running the user's program: its signals, its processes and the devices that it sees."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

from preheat._errors import Error, NotFoundError
from preheat._llama.placement import LlamaDevice
from preheat._system.loopback import is_from_program
from preheat._units import shown

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_DEVICE = re.compile(r"^ +(\S+): .*\((\d+) MiB, (\d+) MiB free\)$", re.MULTILINE)
_LISTING_LIMIT = 120  # seconds; starting a GPU's driver can take a minute


def require(command: Sequence[str]) -> None:
    """Before anything is fetched."""
    if shutil.which(command[0]) is None:
        raise NotFoundError(
            f"There is no program {shown(command[0])}. Give the path of llama-server or "
            "llama-completion, from a build of llama.cpp with -DGGML_RPC=ON."
        )


def local_devices(program: Sequence[str], environ: Mapping[str, str]) -> list[LlamaDevice]:
    """The main host's GPUs, as the program lists them."""
    try:
        done = subprocess.run(
            [*program, "--list-devices"],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LISTING_LIMIT,
        )
    except (OSError, subprocess.TimeoutExpired):
        done = None
    if done is None or "Available devices" not in done.stdout:
        raise Error(
            f"`{' '.join(program)} --list-devices` did not list this host's devices, which take "
            "part in the split.\nGive --tensor-split with one number for each worker's device, "
            "or name the devices after `--`: --device RPC0,RPC1,CUDA0"
        )
    # Accelerators such as BLAS are listed too, with no memory. They take no layers.
    return [
        LlamaDevice(name, name, None, int(free) << 20)
        for name, total, free in _DEVICE.findall(done.stdout)
        if int(total) and not name.startswith("RPC")
    ]


def kill_stragglers(stub: Path) -> None:
    """A script's llama.cpp outlives the script, and carries on alone if a worker hangs up early."""
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            pairs = set(itertools.pairwise(_command(process := psutil.Process(pid))))
            if pairs & {("--model", str(stub)), ("-m", str(stub))}:
                process.kill()


def _command(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:  # it has ended, or is another user's
        return []


def _has_keyboard() -> bool:
    """Whether Ctrl-C reaches this process group, and with it the program, from the terminal."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


class UserProgram:
    """The user's llama.cpp process. Within its `with`, on the main thread, it gets our signals."""

    def __init__(self) -> None:
        self.signalled = False
        self._process: subprocess.Popen[bytes] | None = None
        self._started = threading.Event()
        self._early: list[int] = []
        self._killed = False
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for number in _PASSED:
            if (before := signal.getsignal(number)) not in (signal.SIG_IGN, None):  # as by nohup
                signal.signal(number, self._pass)
                self._stack.callback(signal.signal, number, before)
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._stack.close()

    def _pass(self, number: int, frame: object) -> None:
        self.signalled = True
        if self._process is None:
            self._early.append(number)
        elif number not in _FROM_KEYBOARD or not _has_keyboard():
            # A second Ctrl-C would make llama-server quit without finishing.
            self._process.send_signal(number)

    def run(self, command: Sequence[str], environ: Mapping[str, str]) -> int:
        """Its exit status, as a shell gives it: 128 and the signal's number, if one ended it."""
        try:
            self._process = process = subprocess.Popen(command, env=environ)
        except OSError as error:
            raise Error(f"Cannot run {shown(command[0])}: {error.strerror}.") from None
        self._started.set()
        for number in self._early:
            process.send_signal(number)
        if self._killed:
            process.kill()
        status = process.wait()
        return status if status >= 0 else 128 - status

    def made(self, connection: socket.socket) -> bool:
        """Whether the program is at the other end, or a process that it started."""
        self._started.wait(_LISTING_LIMIT)
        return self._process is not None and is_from_program(connection, self._process.pid)

    def commands(self, words: Collection[str]) -> Iterator[tuple[list[str], dict[str, str]]]:
        """The real arguments and environment of each of its processes that was given any word."""
        with contextlib.suppress(psutil.Error):
            first = psutil.Process(self._process.pid) if self._process else None
            for process in [first, *first.children(recursive=True)] if first else ():
                if not set(command := _command(process)).isdisjoint(words):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        yield command, process.as_dict(["environ"])["environ"] or {}

    def kill(self) -> None:
        """From any thread."""
        self._killed = True
        if self._process is not None:
            self._process.kill()
