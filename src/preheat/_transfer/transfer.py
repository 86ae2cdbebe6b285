"""Fills the missing blocks of some files, in the background, until it is done or stopped."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from preheat._errors import CancelledError, Error
from preheat._manifest import File
from preheat._origins import Reader, Reply
from preheat._spans import Spans
from preheat._system.machine import cores
from preheat._system.threads import spawn
from preheat._transfer import retry
from preheat._transfer.checks import Check
from preheat._transfer.lane import lane_for
from preheat._transfer.part import Part
from preheat._transfer.request import Request
from preheat._transfer.supply import Supply
from preheat._transfer.work import Priority, Work

_TICK = 0.05
_FOREGROUND = "foreground"  # the lease that every foreground transfer holds while it fetches
_TRICKLE = 5.0  # a background transfer still makes a request this often, so it cannot starve


class Guard:
    """Workers touch mirrors only inside this. Closing it waits for them and keeps them out."""

    def __init__(self) -> None:
        self.closed = False
        self._inside: list[int] = []
        self._left = threading.Event()

    def __enter__(self) -> None:
        self._inside.append(threading.get_ident())  # before the test, so `close` cannot miss it
        if self.closed:
            self.__exit__()
            raise CancelledError("The transfer was stopped.")

    def __exit__(self, *_: object) -> None:
        self._inside.remove(threading.get_ident())
        if self.closed:
            self._left.set()

    def close(self) -> None:
        self.closed = True
        while set(self._inside) - {threading.get_ident()}:
            self._left.wait(_TICK)
            self._left.clear()


class Transfer:
    def __init__(self, supply: Supply, parts: Sequence[Part], work: Work) -> None:
        self.work = work
        self.guard = Guard()
        self.has_received = False
        self._supply, self._parts = supply, parts
        lock = threading.Lock()
        self._changed, self._check_due = threading.Condition(lock), threading.Condition(lock)
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._requests: set[Request] = set()
        self._unfilled = list(parts)
        self._checks = [Check(part) for part in parts if part.needs_whole_file_check]
        self._unchecked = len(self._checks)
        self._pid = os.getpid()
        self._urgent = contextlib.ExitStack()
        self._gave_way_since = time.monotonic()

    def start(self, order: Sequence[tuple[Part, int, int]] = ()) -> None:
        """Fetch the spans of `order` in that order, and the rest from all files in turn, each in
        file order so that its hash can follow."""
        _live.add(self)
        self.work.attach(self.stop)
        if self.work.priority == Priority.FOREGROUND:
            self._urgent.enter_context(self._supply.store.lease([_FOREGROUND]))
        left = {part: part.missing for part in self._parts}
        queued = {part: Spans() for part in self._parts}
        requests: list[Request] = []
        position = 0
        for part, start, end in order:
            for gap in left[part].within(start, end):
                for low, high in queued[part].gaps(*part.layout.widen(*gap)):
                    queued[part].add(low, high)
                    if requests and requests[-1].part is part and requests[-1].end == low:
                        requests[-1].end = high
                    else:
                        requests.append(Request(self, part, low, high, position))
                    position += high - low
        for part in self._parts:
            at = position
            for low, high in Spans(part.layout.widen(*gap) for gap in left[part]) - queued[part]:
                requests.append(Request(self, part, low, high, at))
                at += high - low
        clocks: dict[str, int] = {}
        for request in sorted(requests, key=lambda request: request.position):
            host = request.part.readers[0].host
            request.position += clocks.setdefault(host, lane_for(host).clock)
            self.submit(request)
        for _ in range(min(len(self._checks), cores())):
            spawn(self._run_checks, "check")
        self.advanced()

    def wait(self, ready: Callable[[], bool] | None = None) -> None:
        """Until `ready()`, or else until every block is present and every hash has passed."""
        while True:
            self.work.tick()
            if self._error is not None:
                raise self._error
            if self._pid != os.getpid():
                raise Error("A download cannot be carried over a fork. Start it in the child.")
            if ready is None:
                if self._ended.wait(_TICK) and not self.stopped:
                    return
            else:
                with self._changed:
                    if ready():
                        return
                    self._changed.wait(_TICK)
            if self._error is None:
                self.work.check()
                self.raise_if_stopped()

    def stop(self) -> None:
        """Once this returns, no worker touches a mirror or holds a claim."""
        if self._pid != os.getpid():
            return
        self.guard.close()
        for request in list(self._requests):
            if (reply := request.reply) is not None:
                reply.abort()
            request.release()
            if request.lane is not None:
                request.lane.abandon(request)
        self.work.detach(self.stop)
        _live.discard(self)
        self._wake()

    def _wake(self) -> None:
        self._ended.set()
        with self._changed:
            self._urgent.close()
            self._changed.notify_all()
            self._check_due.notify_all()

    # What follows is for the workers.

    @property
    def stopped(self) -> bool:
        return self.guard.closed

    def raise_if_stopped(self) -> None:
        if self.stopped and self._error is None:
            raise CancelledError("The transfer was stopped.")

    def gives_way(self) -> bool:
        if self.work.priority != Priority.BACKGROUND:
            return False
        now = time.monotonic()
        if now - self._gave_way_since < _TRICKLE and self._supply.store.is_leased(_FOREGROUND):
            return True
        self._gave_way_since = now
        return False

    def submit(self, request: Request, delay: float = 0.0) -> None:
        if not self.stopped:
            lane_for(request.part.readers[0].host).submit(request, delay)

    @contextlib.contextmanager
    def running(self, request: Request) -> Iterator[None]:
        self._requests.add(request)
        try:
            yield
        finally:
            request.close()
            self._requests.discard(request)

    def read(self, reader: Reader, file: File, start: int, end: int) -> Reply:
        revision = self._supply.snapshot.revision
        return self._supply.tap(
            reader, lambda: reader.read(revision, file, start, end, timeout=retry.SILENCE)
        )

    def received(self, count: int, reader: Reader) -> None:
        self.has_received = True
        if reader.host != "local":
            self.work.count(count)

    def advanced(self) -> None:
        """Some blocks have become present, or a file has passed its hash."""
        with self._changed:
            while self._unfilled and not self._unfilled[-1].missing:
                self._unfilled.pop()
            if not self._unfilled:
                self._urgent.close()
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

    def fall_back(self, part: Part, reader: Reader, error: Error) -> bool:
        """Go on with the reader after this one. False if it is the last."""
        with self._changed:
            if reader is part.readers[-1]:
                return False
            if reader is not part.readers[0]:
                return True
            part.readers, part.sequential = part.readers[1:], False
        self._supply.passed_over(reader, part.readers[0], error)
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

    def _next_check(self) -> Check | None:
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
