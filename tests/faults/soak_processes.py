"""The soak's clients as its driver sees them, and what a process or a cache holds. Linux only."""

import contextlib
import operator
import os
import re
from pathlib import Path
from typing import NamedTuple

from tests.faults import acts, soak_client
from tests.faults.workers import Failure, Worker

# Waits, and the ages and sizes at which things are cleared away, so that a run sees many of each.
SHORTENED = {
    "_transfer.retry.FIRST_DELAY": 0.03,
    "_origins.server._SHORT_REST": 0.4,
    "_origins.server._REST": 3,
    "_http.connections._MAX_IDLE_TIME": 5,
    "_store.syncer._DELAY": 2,
    "_cache.folders.ABANDONED": 30,
    "_cache.history._LONGEST": 64 << 10,
    "_server.app._IDLE": 8,
    "_server.changes._STAGED_FOR": 15,
    "_server.fetches.LINGER": 5,
    "_server.fetches._SPOILT_FOR": 3,
    "_server.proofs.LINGER": 5,
    "_server.service._SWEEP_EVERY": 30,
}


def prepare(worker, *, behind=True):
    """If `behind`, its disk is slow."""
    worker(acts.patch, SHORTENED)
    worker(acts.allow_pushes)
    worker(soak_client.use_one_arena)
    if behind:
        worker(soak_client.slow_disk)


class Client:
    def __init__(self, log, cache, *, behind=False):
        """`cache` holds the arguments of its `preheat.Cache`."""
        self.log, self.cache, self._behind = log, cache, behind
        self._is_abandoned = False
        self.start()

    def start(self):
        prepare(worker := Worker(self.log), behind=self._behind)
        self.process = worker

    def close(self):
        self.process.close()

    def abandon(self):
        """The run has failed, and is not to wait for this one."""
        self._is_abandoned = True
        self.process.kill()

    def ask(self, function, *arguments, cache=None):
        """Raises a `Failure`. If it was killed, it has been started again by then."""
        try:
            return self.process(function, cache or self.cache, *arguments)
        except Failure as failure:
            assert not self._is_abandoned
            if failure.name == "killed":
                self.close()
                self.start()
            raise


class DiskUse(NamedTuple):
    kilobytes: int
    names: int

    @classmethod
    def of(cls, root):
        sizes, names = {}, 0
        for folder, folders, files in os.walk(root):
            for name in (*folders, *files):
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(os.path.join(folder, name))
                    sizes[status.st_ino], names = status.st_blocks // 2, names + 1
        return cls(sum(sizes.values()), names)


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


def within(use, most):
    return all(map(operator.le, use, most))


def shown(use):
    return ", ".join(f"{count} {name}" for name, count in use._asdict().items())
