"""The iterator that `stream` gives."""

import _thread
import weakref
from collections.abc import Generator
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Stream(Generic[T]):
    """Closing a generator stops its transfer, which takes locks. The garbage collector may strike
    in a thread that holds one, so a stream that is just dropped is closed by a new thread."""

    def __init__(self, items: Generator[T, None, None]) -> None:
        self._items = items
        self._dropped = weakref.finalize(self, _thread.start_new_thread, items.close, ())
        self._dropped.atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return next(self._items)
        except BaseException:
            if self._items.gi_frame is None:  # type: ignore[attr-defined]
                self._dropped.detach()
            raise

    def close(self) -> None:
        """Stop fetching. What has arrived stays cached."""
        self._items.close()
        self._dropped.detach()
