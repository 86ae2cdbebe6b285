"""A disk that takes its time over every write of weights, and can hold or fail those behind a load.

In another process: `from tests.support.slow_disk import SlowDisk; disk = SlowDisk().install()`.
"""

import os
import random
import threading
import time

from preheat._store import backlog, buffered_mirror
from preheat._system import disk

PRELUDE = f"""
import sys
sys.path.insert(0, {os.path.dirname(os.path.dirname(os.path.dirname(__file__)))!r})
from tests.support.slow_disk import SlowDisk
disk = SlowDisk().install()
"""


class QuickGauge(backlog.DiskGauge):
    """A disk that is never behind, however busy the machine is."""

    def wrote(self, began, ended):
        pass


class SlowDisk:
    def __init__(self):
        self.open = threading.Event()
        """The writes behind a load wait until this is set."""
        self.error = None
        """What they then raise."""
        self.seconds = 0.0
        """What each of them takes."""
        self.direct = self.behind = 0
        """The bytes that were written by a load itself, and behind it."""
        self.is_behind = lambda: True

    def waver(self):
        """From now on it is behind for most writes only, so that blocks lie in both places."""
        self.is_behind, self.seconds = lambda: random.random() < 0.7, 0.01
        self.open.set()

    def install(self, setattr=setattr):
        write_at = disk.write_at

        def write(fd, data, offset):
            if threading.current_thread().name == "preheat-write":
                assert self.open.wait(60), "the disk was never opened"
                time.sleep(self.seconds)
                if self.error is not None:
                    raise self.error
                self.behind += len(data)
            elif os.readlink(f"/proc/self/fd/{fd}").endswith(".data"):
                self.direct += len(data)
            write_at(fd, data, offset)

        class Behind(backlog.DiskGauge):
            is_behind = property(lambda _: self.is_behind(), lambda _, value: None)

        setattr(disk, "write_at", write)
        setattr(buffered_mirror, "_gauges", type(buffered_mirror._gauges)(Behind))
        return self

    def catch_up(self):
        self.open.set()
        backlog.wait_for_writes()
