"""Syncs files some time after a load, so that the load need not wait for the disk."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Hashable

from preheat._errors import Error
from preheat._system.threads import spawn

# Long enough to stay out of the way of the caller's own start-up.
_DELAY = 10.0

_due: dict[Hashable, Callable[[], None]] = {}
_lock = threading.Lock()


def sync_later(name: Hashable, sync: Callable[[], None]) -> None:
    """Call `sync` soon, once for each name. If the process ends first, a later load asks again."""
    with _lock:
        if not _due:
            spawn(_run, "sync")
        _due[name] = sync


def _run() -> None:
    time.sleep(_DELAY)
    with _lock:
        batch = list(_due.values())
        _due.clear()
    for sync in batch:
        with contextlib.suppress(Error):
            sync()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _due.clear()


os.register_at_fork(after_in_child=_after_fork)
