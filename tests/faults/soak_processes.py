"""The soak's clients as its driver sees them, and what a process holds. Linux only."""

import contextlib
import json
import operator
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.wire import readable

HANG = 150  # seconds for one order: well past the minute for which a failing origin is retried


class Client:
    def __init__(self, log, cache, *, behind=False):
        """`cache` holds the arguments of its `preheat.Cache`. If `behind`, its disk is slow."""
        self.log, self.cache, self._flags = log, cache, ["--behind"] * behind
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.faults.soak_client", *self._flags],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )

    def close(self):
        with self.process:
            self.process.kill()

    def ask(self, order):
        """Its answer, or None if it was killed. It is started again then."""
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps({"cache": self.cache} | order).encode() + b"\n")
        if not readable(self.process.stdout, timeout=HANG):
            self.process.send_signal(signal.SIGUSR1)  # prints each thread's stack
            time.sleep(1)
            raise AssertionError(f"{order} hangs:\n{self.log.read_text()}")
        line = b""
        while not line.endswith(b"\n"):
            if not (more := self.process.stdout.read(1 << 16)):
                status = self.process.wait()
                assert status == -signal.SIGKILL, f"{order}: exit {status}\n{self.log.read_text()}"
                self.close()
                self.start()
                return None
            line += more
        return json.loads(line)


class Usage(NamedTuple):
    cached: int
    """Descriptors and mappings of mirrors, which keep disk space or memory taken."""
    files: int
    """Descriptors other than sockets."""
    sockets: int
    threads: int
    megabytes: int

    @classmethod
    def of(cls, process):
        root, targets = Path(f"/proc/{process.pid}"), []
        for link in (root / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                targets.append(os.readlink(link))
        sockets = sum(target.startswith("socket:") for target in targets)
        names = "\n".join([*targets, (root / "maps").read_text()])
        cached = len(re.findall(r"\.data\b|/memfd:", names))
        status = dict(re.findall(r"(\w+):\s+(\d+)", (root / "status").read_text()))
        memory = int(status["VmRSS"]) >> 10
        return cls(cached, len(targets) - sockets, sockets, int(status["Threads"]), memory)

    def within(self, most):
        return all(map(operator.le, self, most))

    def __str__(self):
        return ", ".join(f"{count} {name}" for name, count in self._asdict().items())
