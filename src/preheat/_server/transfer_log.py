"""Adds requests up into transfers, so that a pull of hundreds of ranges is one line of the log.

A transfer is all that goes one way for one source and one client, until they pause for `_QUIET`.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal

from preheat._errors import Error
from preheat._server.log import INFO, WARNING, Size, log
from preheat._server.replies import Refusal
from preheat._transfer import unwritten_bytes

Direction = Literal["sent", "fetched", "received"]

_QUIET = 2.0
_PROGRESS_EVERY = 60.0  # or one that crawls would be logged only when no one is asking why any more
_UNDER_WAY = {"sent": "sending", "fetched": "fetching", "received": "receiving"}


class LoggedTransfer:
    """The sums of one transfer. Any thread may use it."""

    def __init__(self, direction: Direction, labels: dict[str, str]) -> None:
        self.direction, self._labels = direction, labels
        self._lock = threading.RLock()  # the garbage collector may end a request
        self._began = self._changed = self.logged_at = time.monotonic()
        self._open = self._moving = self._requests = self._unfinished = 0
        self._waited, self._error = 0.0, ""
        self.paths: set[str] = set()
        self._size = self._wire = 0
        self._parts, self._hosts = Counter[str](), Counter[str]()
        self.most_unwritten = 0

    def _step(self, *, opened: int = 0, moving: int = 0) -> None:
        now = time.monotonic()
        if self._open and not self._moving:
            self._waited += now - self._changed
        self._changed = now
        self._open += opened
        self._moving += moving

    def opened(self) -> None:
        with self._lock:
            self._requests += 1
            self._step(opened=1)

    def closed(self) -> None:
        with self._lock:
            self._step(opened=-1)

    def broke_off(self, error: BaseException) -> None:
        """A client that hangs up, as many do by design, is no error."""
        with self._lock:
            self._unfinished += 1
            if isinstance(error, Error | Refusal):
                self._error = str(error)
            elif isinstance(error, TimeoutError):
                self._error = "The client stalled, and was dropped."

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """While only the link and the other end set the pace. The rest of a request is a wait."""
        with self._lock:
            self._step(moving=1)
        try:
            yield
        finally:
            with self._lock:
                self._step(moving=-1)

    def count(
        self, path: str, size: int, wire: int, parts: Mapping[str, int], host: str = ""
    ) -> None:
        """`size` bytes of a file took `wire`. `parts` are those of them of each kind."""
        with self._lock:
            self.paths.add(path)
            self._size, self._wire = self._size + size, self._wire + wire
            for name, part in parts.items():
                self._parts[name] += part
            if host:
                self._hosts[host] += size

    def is_quiet(self, seconds: float) -> bool:
        return not self._open and time.monotonic() - self._changed >= seconds

    def write(self, *, is_over: bool) -> None:
        with self._lock:
            if self._open:
                self._step()
            size, wire, paths = self._size, self._wire, self.paths
            has_failed_fetch = self.direction == "fetched" and self._error
            if is_over and not (size or has_failed_fetch) and self._waited < _QUIET:
                return  # a refusal has a line of its own
            fields = {
                "source": self._labels["source"],
                **({"file": min(paths)} if len(paths) == 1 else {"files": len(paths)}),
                "bytes": Size(size),
                **{name: Size(part) for name, part in self._parts.items() if part},
                "from": {host: Size(part) for host, part in self._hosts.most_common()},
                "wire": Size(wire) if wire != size else None,
                "seconds": round(self._changed - self._began, 3),
                "waited": round(self._waited, 3),
                "unwritten": Size(self.most_unwritten) or None,
                "requests": self._requests,
                "unfinished": self._unfinished or None,
                **self._labels,
                "error": self._error,
            }
        self.logged_at = time.monotonic()
        event = self.direction if is_over else _UNDER_WAY[self.direction]
        log(event, WARNING if self._error else INFO, **fields)


class TransferLog:
    """The transfers that are not over. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._transfers: dict[tuple[str, ...], LoggedTransfer] = {}

    @contextlib.contextmanager
    def request(
        self, direction: Direction, source: object, *, program: str = "", **labels: str
    ) -> Iterator[LoggedTransfer]:
        """Around one request. The first names the `program`: one may use several libraries."""
        key = direction, str(source), *labels.values()
        with self._lock:
            if (transfer := self._transfers.get(key)) is None:
                labels = {"source": str(source), **labels, "program": program}
                transfer = self._transfers[key] = LoggedTransfer(direction, labels)
            transfer.opened()
        try:
            yield transfer
        except BaseException as error:
            transfer.broke_off(error)
            raise
        finally:
            transfer.closed()

    def tidy(self) -> None:
        """Log those that are over, and those that have gone on for long. Called every second."""
        unwritten = unwritten_bytes()
        with self._lock:
            for key, transfer in list(self._transfers.items()):
                if transfer.is_quiet(_QUIET):
                    self._transfers.pop(key).write(is_over=True)
                    continue
                if transfer.direction == "fetched":
                    transfer.most_unwritten = max(transfer.most_unwritten, unwritten)
                if time.monotonic() - transfer.logged_at >= _PROGRESS_EVERY:
                    transfer.write(is_over=False)

    def close(self) -> None:
        with self._lock:
            for transfer in self._transfers.values():
                transfer.write(is_over=True)
            self._transfers.clear()
