"""What `fuzz` runs. A target takes any bytes, and returns or raises a `preheat.Error`."""

import contextlib
import warnings
from collections.abc import Callable
from typing import NamedTuple

import preheat


class Target(NamedTuple):
    check: Callable[..., object]
    """May write in the current folder."""
    seeds: list[bytes]
    """Each passes with no error, so it is known to get through every check."""
    server: Callable[[], contextlib.AbstractContextManager] | None = None
    """What it gives is passed to `check`, before the bytes."""

    @contextlib.contextmanager
    def started(self):
        """Gives `check`, for bytes alone."""
        with (
            warnings.catch_warnings(action="ignore", category=preheat.PreheatWarning),
            self.server() if self.server else contextlib.nullcontext() as server,
        ):
            yield (lambda data: self.check(server, data)) if server else self.check
