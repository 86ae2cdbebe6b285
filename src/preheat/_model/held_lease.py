"""A lease that lasts as long as an object does."""

import _thread
import contextlib
import weakref
from typing import Protocol


class Closeable(Protocol):
    """Anything with a `close`."""

    def close(self) -> object: ...


def close_when_dropped(owner: object, inner: Closeable) -> "weakref.finalize[..., object]":
    """Closing takes locks. The garbage collector may strike in a thread that holds one, so what
    is just dropped is closed by a new thread."""
    dropped = weakref.finalize(owner, _thread.start_new_thread, inner.close, ())
    dropped.atexit = False
    return dropped


class HeldLease:
    """A lease that ends when it is closed or dropped."""

    def __init__(self, lease: contextlib.AbstractContextManager[None]) -> None:
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(lease)
        self._dropped = close_when_dropped(self, self._stack)

    def close(self) -> None:
        if self._dropped.detach():
            self._stack.close()
