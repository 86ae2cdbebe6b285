"""A fork copies every lock as it stands, but not the thread that would release it.

Two rules keep a child from waiting for ever:

- What holds a lock that cannot be renewed ends before the fork: an import, which would also leave
  half a module, a warning, and each function that `delays_forks`.
- Any other lock that a child can reach is `renewed_in_child`.
"""

import _imp
import contextlib
import functools
import importlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

L = TypeVar("L")
P = ParamSpec("P")
R = TypeVar("R")

_LONGEST_WAIT = 60.0  # importing torch from a cold disk; past this, the import waits for the forker
_POLL = 0.002

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_once = threading.Lock()


def renewed_in_child(lock: L) -> L:
    """The same lock or condition, which a forked child finds free."""
    _locks.add(lock)
    return lock


def delays_forks(function: Callable[P, R]) -> Callable[P, R]:
    """For a short call that takes the locks of others, such as OpenSSL's or stderr's."""

    @functools.wraps(function)
    def undivided(*args: P.args, **kwargs: P.kwargs) -> R:
        _imp.acquire_lock()  # so that it starts only once a fork that is under way is over
        _imp.release_lock()
        return function(*args, **kwargs)

    return undivided


@functools.cache
def guard_forks() -> None:
    """From now on a fork waits for imports and `delays_forks`. Call it before a thread starts."""
    # These take a lock before a fork, which an import may need. Later hooks run earlier.
    importlib.import_module("logging")
    importlib.import_module("concurrent.futures.thread")
    if _once.acquire(blocking=False):  # two threads may be here at first
        os.register_at_fork(
            before=_stop_imports, after_in_parent=_allow_imports, after_in_child=_allow_imports
        )


def _stop_imports() -> None:
    """Each import begins by passing the interpreter's import lock, so none begins after this."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while True:
        _imp.acquire_lock()
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        if not any(map(_must_end_first, frames.values())) or time.monotonic() > deadline:
            return
        _imp.release_lock()
        time.sleep(_POLL)


def _must_end_first(frame: FrameType | None) -> bool:
    """Whether Preheat has called something that a fork must not cut, in this frame's thread."""
    is_inside = False
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        is_import = frame.f_code.co_filename.startswith("<frozen importlib")
        is_inside |= is_import or module == "warnings" or frame.f_code.co_name == "undivided"
        if is_inside and module.startswith("preheat."):
            return True
        frame = frame.f_back
    return False


def _allow_imports() -> None:
    with contextlib.suppress(RuntimeError):  # Ctrl-C ended the wait
        _imp.release_lock()


def _renew_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()
    if sys.version_info < (3, 12):  # a cached_property has one lock for all instances
        modules = [module for name, module in sys.modules.items() if name.startswith("preheat.")]
        for kind in {it for m in modules for it in vars(m).values() if isinstance(it, type)}:
            for member in vars(kind).values():
                if isinstance(member, functools.cached_property):
                    member.lock = threading.RLock()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_renew_locks)
