"""Keeps workers from a mirror once their work has been stopped."""

import threading

from preheat._errors import CancelledError

_TICK = 0.05


class Guard:
    """Workers touch mirrors only inside this. Closing it waits for them and keeps them out."""

    def __init__(self, outer: "Guard | None" = None) -> None:
        """Whoever is inside it is inside `outer` too."""
        self.closed, self._outer = False, outer
        self._inside: list[int] = []
        self._left = threading.Event()

    def __enter__(self) -> None:
        if self._outer is not None:
            self._outer.__enter__()
        self._inside.append(threading.get_ident())  # before the test, so `close` cannot miss it
        if self.closed:
            self.__exit__()
            raise CancelledError("The transfer was stopped.")

    def __exit__(self, *_: object) -> None:
        self._inside.remove(threading.get_ident())
        if self.closed:
            self._left.set()
        if self._outer is not None:
            self._outer.__exit__()

    def close(self) -> None:
        self.closed = True
        while set(self._inside) - {threading.get_ident()}:
            self._left.wait(_TICK)
            self._left.clear()
