"""Running the user's program: its signals, its exit status and the devices that it sees."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import Self

from preheat._errors import Error, NotFoundError
from preheat._llama.placement import Device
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


def local_devices(program: Sequence[str], environ: Mapping[str, str]) -> list[Device]:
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
        Device(name, name, None, int(free) << 20)
        for name, total, free in _DEVICE.findall(done.stdout)
        if int(total) and not name.startswith("RPC")
    ]


def _has_keyboard() -> bool:
    """Whether Ctrl-C reaches this process group, and with it the program, from the terminal."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


class Program:
    """A context manager, for the main thread. Within it, signals go to the program, not to us."""

    def __init__(self) -> None:
        self.signalled = False
        self._process: subprocess.Popen[bytes] | None = None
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
        for number in self._early:
            process.send_signal(number)
        if self._killed:
            process.kill()
        status = process.wait()
        return status if status >= 0 else 128 - status

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def kill(self) -> None:
        """From any thread."""
        self._killed = True
        if self._process is not None:
            self._process.kill()
