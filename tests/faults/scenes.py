"""The sweep's harness: a scene is played once for each call of its victim, with a fault there."""

import contextlib
import itertools
import random
from typing import NamedTuple

from tests.faults import acts, injection
from tests.faults.workers import Failure, ForkedServer, Worker
from tests.support import faults

DISK = ("write", "rename", "sync", "lock")


class Fault(NamedTuple):
    kind: str | None = None
    """One of `injection.KINDS`, or `reply`: the hub's is an error, or is cut short."""
    number: int = 0
    mode: str | None = None
    """`once`, `always` (from that call on), `kill`, or `power cut`."""

    @property
    def kills(self):
        return self.mode in ("kill", "power cut")

    @property
    def is_harmless(self):
        """Locks only save work, and a request that fails once is made again."""
        is_retried = self.kind in ("request", "reply") and self.mode == "once"
        return self.kind is None or is_retried or (self.kind == "lock" and not self.kills)


def modes_of(kind):
    return ("once", "always") if kind == "reply" else ("once", "always", "kill", "power cut")


class Scene(contextlib.ExitStack):
    """One case, in a folder of its own. `play` sets it up, has the victim act, and checks."""

    kinds = (*DISK, "request", "reply")
    sample = 3
    """How many cases a default run has."""

    def __init__(self, folder, fault, fixture):
        """`fixture` gives one of pytest's by its name."""
        super().__init__()
        self.folder, self.fault, self.fixture = folder, fault, fixture
        self.hub, self.shadow = fixture("hub"), folder / "shadow"
        self.shadow.mkdir(parents=True)
        self.injector = injection.Injector(folder / "injector")
        self.counts = {}
        self._numbers, self._is_rebooted = itertools.count(), False

    def play(self):
        raise NotImplementedError

    def cache(self, name=None, **options):
        """Without a name, one that has nothing."""
        return {"path": self.folder / (name or f"cache{next(self._numbers)}"), **options}

    def prepare(self, worker):
        worker(acts.patch, acts.HURRIED | acts.PATIENT)
        worker(acts.allow_pushes)
        worker(acts.skip_syncs)
        if self._is_rebooted:
            worker(acts.reboot)

    def expose(self, worker):
        """Make it the victim. Its calls fail only within `faults`."""
        worker(injection.shadow_syncs, self.shadow)
        worker(self.injector.install)

    def _own(self, process, log):
        """No process may print a traceback, whatever happens to it."""

        def check(failed, *_):
            assert failed or "Traceback" not in log.read_text(), log.read_text()

        self.push(check)
        return self.enter_context(contextlib.closing(process))

    def worker(self, *, victim=False):
        worker = Worker(log := self.folder / f"worker{next(self._numbers)}.log")
        self._own(worker, log)
        self.prepare(worker)
        if victim:
            self.expose(worker)
        return worker

    def server(self, name, *flags, victim=False, **options):
        """It is a victim only until it is started again."""

        def prepare(worker):
            self.prepare(worker)
            if victim and not self.counts:
                self.expose(worker)

        server = ForkedServer(self.folder / name, *flags, prepare=prepare, **options)
        return self._own(server, server.folder / "output.log")

    @contextlib.contextmanager
    def faults(self):
        kind, number, mode = self.fault
        self.hub.reset()
        self.injector.arm(kind, number, "kill" if self.fault.kills else mode)
        if kind == "reply":
            fault = faults.status(500) if number % 2 else faults.drop()
            self.hub.fail(fault, path="*", after=number - 1, times=1 if mode == "once" else None)
        try:
            yield
        finally:
            self.heal()

    def heal(self):
        self.hub.heal()
        replies = sum(request.method == "GET" for request in self.hub.requests)
        self.injector.heal()
        self.counts = self.injector.counts | {"reply": replies}

    def attempt(self, call, *arguments, **options):
        """Its result, or None after a `preheat.Error` or a kill that the fault can explain."""
        try:
            return call(*arguments, **options)
        except Failure as failure:
            if self.fault.is_harmless or (failure.name == "killed" and not self.fault.kills):
                raise
            return None

    def end(self, victim, *folders):
        """Kill it, if it still lives. In a power cut, these lose what it has not synced."""
        victim.close()
        if self.fault.mode == "power cut":
            self._is_rebooted = True
            for folder in folders:
                injection.cut_power(folder, self.shadow, random.Random(str(self.fault)))
