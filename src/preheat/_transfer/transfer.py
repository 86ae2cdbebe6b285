"""Fills the missing blocks of some files, in the background, until it is done or stopped."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence

from preheat._errors import CancelledError, Error
from preheat._origins import Reader
from preheat._spans import Span, Spans
from preheat._store import FileStore
from preheat._system.machine import cores
from preheat._system.threads import spawn
from preheat._transfer.call import CallContext, Priority
from preheat._transfer.file_check import FileCheck
from preheat._transfer.guard import Guard
from preheat._transfer.host_queue import queue_for
from preheat._transfer.readers import Readers
from preheat._transfer.request import RangeRequest
from preheat._transfer.shared_file import SharedFile
from preheat._transfer.wanted_file import WantedFile

_TICK = 0.05
_FOREGROUND = "foreground"  # the lease that every foreground transfer holds while it fetches
_TRICKLE = 5.0  # a background transfer still makes a request this often, so it cannot starve


class Transfer:
    """Queues the requests of one fetch, runs its whole-file hashes, and holds its first error."""

    def __init__(
        self, files: Sequence[WantedFile], readers: Readers, store: FileStore, call: CallContext
    ) -> None:
        self.call, self.readers = call, readers
        self.guard = Guard()
        self.has_received = False
        self.running: set[RangeRequest] = set()
        self._files, self._store = files, store
        lock = threading.Lock()
        self._changed, self._check_due = threading.Condition(lock), threading.Condition(lock)
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._unfilled = list(files)
        self._checks = [FileCheck(it, self) for it in files if it.needs_whole_file_check]
        self._unchecked = len(self._checks)
        self._shared: list[SharedFile] = []
        self._pid = os.getpid()
        self._foreground_lease = contextlib.ExitStack()
        self._gave_way_since = time.monotonic()

    def start(self, order: Sequence[tuple[WantedFile, int, int]] = ()) -> None:
        """Fetch the spans of `order` in that order, and the rest from all files in turn, each in
        file order so that its hash can follow."""
        _live.add(self)
        self.call.attach(self.stop)
        if self.call.priority == Priority.FOREGROUND:
            self._foreground_lease.enter_context(self._store.lease([_FOREGROUND]))
        left = {file: file.missing for file in self._files}
        queued = {file: Spans() for file in self._files}
        requests: list[RangeRequest] = []
        position = 0
        for file, start, end in order:
            for gap in left[file].within(start, end) if file in left else ():
                for low, high in queued[file].gaps(*file.layout.widen(*gap)):
                    queued[file].add(low, high)
                    if requests and requests[-1].file is file and requests[-1].end == low:
                        requests[-1].end = high
                    else:
                        requests.append(RangeRequest(self, file, low, high, position))
                    position += high - low
        for file in self._files:
            at = position
            for low, high in Spans(file.layout.widen(*gap) for gap in left[file]) - queued[file]:
                requests.append(RangeRequest(self, file, low, high, at))
                at += high - low
        clocks: dict[str, int] = {}
        for request in self._share_out(sorted(requests, key=lambda request: request.position)):
            host = request.choose()[0].host
            request.position += clocks.setdefault(host, queue_for(host).clock)
            self.submit(request)
        for _ in range(min(len(self._checks), cores())):
            spawn(self._run_checks, "check")
        self.advanced()

    def _share_out(self, requests: list[RangeRequest]) -> list[RangeRequest]:
        """Hand what this machine lacks to the swarm, if there is one. Returns the rest."""
        swarm = self.readers.peers.swarm() if self.readers.peers else None
        if swarm is None:
            return requests
        spans: dict[WantedFile, list[Span]] = {}
        rest = []
        for request in requests:
            file, at = request.file, request.start
            while at < request.end:
                reader, end = file.choose(at, request.end)
                if reader and reader.host != "local" and self.readers.peers_for(file.file):
                    spans.setdefault(file, []).append((at, end))
                else:
                    rest.append(RangeRequest(self, file, at, end, request.position))
                at = end
        self._shared = [SharedFile(self, *pair) for pair in spans.items()]
        if self._shared:
            swarm(self._shared)
        return rest

    def wait(self, ready: Callable[[], bool] | None = None) -> None:
        """Until `ready()`, or else until every block is present and every hash has passed."""
        while True:
            self.call.tick()
            if self._error is not None:
                raise self._error
            if self._pid != os.getpid():
                raise Error("A download cannot be carried over a fork. Start it in the child.")
            if ready is None:
                if self._ended.wait(_TICK) and not self.stopped:
                    return
                self.advanced()  # whoever refreshes a mirror may have brought the last blocks in
            else:
                with self._changed:
                    if ready():
                        return
                    self._changed.wait(_TICK)
            if self._error is None:
                self.call.check()
                if self.stopped and self._error is None:
                    raise CancelledError("The transfer was stopped.")

    def stop(self) -> None:
        """Once this returns, no worker touches a mirror or holds a claim."""
        if self._pid != os.getpid():
            return
        self.guard.close()
        for request in list(self.running):
            request.abort()
        for shared in self._shared:
            shared.on_change()
        self.call.detach(self.stop)
        _live.discard(self)
        self._ended.set()
        with self._changed:
            self._foreground_lease.close()
            self._changed.notify_all()
            self._check_due.notify_all()

    # What follows is for the workers, to whom it is a `RequestOwner`.

    @property
    def stopped(self) -> bool:
        return self.guard.closed

    def gives_way(self) -> bool:
        if self.call.priority != Priority.BACKGROUND or self.stopped:
            return False
        now = time.monotonic()
        if now - self._gave_way_since < _TRICKLE and self._store.is_leased(_FOREGROUND):
            return True
        self._gave_way_since = now
        return False

    def submit(self, request: RangeRequest, delay: float = 0.0) -> None:
        if not self.stopped:
            queue_for(request.choose()[0].host).submit(request, delay)

    def advanced(self) -> None:
        with self._changed:
            while self._unfilled and not self._unfilled[-1].missing:
                self._unfilled.pop()
            if not self._unfilled:
                self._foreground_lease.close()
            if not self._unfilled and not self._unchecked:
                self._ended.set()
            if not self._unchecked or any(check.is_due for check in self._checks):
                self._check_due.notify_all()
            self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self._changed:
            if self.stopped or self._error is not None:
                return
            self._error = error
        self.stop()

    def pass_over(self, file: WantedFile, reader: Reader, error: Error) -> bool:
        with self._changed:
            readers = file.readers
            if reader not in readers[:-1]:
                return reader not in readers
            file.readers = [other for other in readers if other is not reader]
            if file.sequential_reader is reader:
                file.sequential_reader = None
        self.readers.passed_over(reader, readers[readers.index(reader) + 1], error)
        return True

    def _run_checks(self) -> None:
        try:
            while check := self._next_check():
                with self.guard:
                    passed = check.step()
                with self._changed:
                    if passed:
                        self._unchecked -= 1
                    else:
                        self._checks.append(check)
                if passed:
                    self.advanced()
        except BaseException as error:
            self.fail(error)

    def _next_check(self) -> FileCheck | None:
        with self._changed:
            while self._unchecked and not self.stopped:
                for check in self._checks:
                    if check.is_due:
                        self._checks.remove(check)
                        return check
                self._check_due.wait(1.0)
        return None


_live: set[Transfer] = set()
os.register_at_fork(after_in_child=_live.clear)


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside a hash when the interpreter ends can crash the process."""
    for transfer in list(_live):
        transfer.stop()
