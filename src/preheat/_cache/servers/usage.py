"""Tells servers what this process has used. No load waits for it, and a use may be lost."""

import atexit
import contextlib
import os
import threading
from collections import deque

import msgspec

from preheat._cache.history import Request
from preheat._cache.servers.fleet import Fleet
from preheat._errors import Error
from preheat._system.threads import spawn

_BACKLOG = 256  # uses; when servers fall further behind, the newest say most about demand
_PARTING = 1.0  # the most that a process waits, as it ends, to tell the servers what it used


class UsageReporter:
    """Reports uses to servers, on one thread that runs only while there is something to tell."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._uses = deque[tuple[Fleet, Request]](maxlen=_BACKLOG)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._fleet: Fleet | None = None  # the one that is being told

    def add(self, fleet: Fleet, request: Request) -> None:
        with self._lock:
            self._uses.append((fleet, request))
            if self._thread is None or not self._thread.is_alive():
                with contextlib.suppress(RuntimeError):  # no thread to be had
                    self._thread = spawn(self._run, "usage")

    def finish(self) -> None:
        if (thread := self._thread) is not None:
            thread.join(_PARTING)
        if (fleet := self._fleet) is not None:
            fleet.doubt_silent()

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._uses:
                    self._thread = self._fleet = None
                    return
                self._fleet, request = self._uses.popleft()
            _report(self._fleet, request)


def _report(fleet: Fleet, request: Request) -> None:
    use = {name: getattr(request, name) for name in ("source", "model", "size", "layers")}
    body, headers = msgspec.json.encode(use), {"Content-Type": "application/json"}
    # A use is not worth a search of the LAN, and is no concern of other machines' members.
    for server in (watch.server for watch in fleet.up(quiet=True, look=False)):
        with contextlib.suppress(Error):
            if server.is_local or not server.is_discovered:
                send = server.request
                send("POST", "uses", {}, what="a use", headers=headers, body=body).discard()


reporter = UsageReporter()
os.register_at_fork(after_in_child=reporter.reset)
atexit.register(reporter.finish)
