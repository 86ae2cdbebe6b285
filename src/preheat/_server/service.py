"""The parts of a running server that its routes share."""

import contextlib
import math
import time

import msgspec
from aiohttp import web

from preheat._cache.history import Request
from preheat._cache.inventory import HeldModel, held_models
from preheat._errors import Error
from preheat._manifest import File
from preheat._origins import Source
from preheat._server.access import AccessPolicy, remote_source
from preheat._server.core import ServerCore
from preheat._server.encoding import FrameEncoder
from preheat._server.fetches import SharedFetch, SharedFetches
from preheat._server.learning import HashLearner
from preheat._server.log import ERROR, INFO, WARNING, client_of, log
from preheat._server.member_log import MemberLog, member_states
from preheat._server.metrics import Metrics
from preheat._server.options import ServerOptions
from preheat._server.proofs import FileProver, SentBlocks
from preheat._server.replies import Refusal
from preheat._server.snapshots import ServedSnapshot, SnapshotCache
from preheat._server.threads import in_thread
from preheat._transfer import CallContext, Priority

_ONE_USE = 30.0  # a client's requests for one model, this close together, are one use of it
_SWEEP_EVERY = 600.0


class Service:
    """What a server knows, and what it has under way."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.core = core = ServerCore(options)
        self.access = AccessPolicy(options)
        self.snapshots = SnapshotCache(core)
        self.fetches = SharedFetches(self._fetched)
        self.sent = SentBlocks(core, options)
        self.prover = FileProver(self.fetches, self.sent)
        self.learner = HashLearner(core)
        self.members = MemberLog()
        self.metrics = metrics = Metrics(core, self.members, lambda: len(self.transfers()))
        self.encoder = FrameEncoder(core.bases, self.access, metrics.coded, metrics.wire)
        self.is_draining = False
        self._swept = -math.inf
        self._noted: dict[tuple[str, ...], float] = {}

    def _fetched(self, fetch: SharedFetch) -> None:
        """Finish a file off: its hash, once ranges have brought all of it, and what it teaches."""
        served, file, view = fetch.served, fetch.file, fetch.view
        if view is None or self.is_draining:
            return
        if fetch.is_whole:
            if view.is_proven and self.sent.has(file.key):
                in_thread(lambda: self.sent.settle(file.key, view.digests()))
        elif fetch.checksums and view.awaits_hash:
            self.fetches.join(served, served.direct, file, (0, file.size), Priority.READ_AHEAD, 0)
        self.learner.schedule(served, file)

    def refused(self, request: web.Request, refusal: Refusal) -> None:
        """Count it and log it. Of the query, which may hold anything, only a source is shown."""
        # Clients probe for optional files all the time, which is no error of anyone's.
        if refusal.headers.get("X-Error-Code") == "EntryNotFound":
            return
        self.metrics.errors[refusal.kind] += 1
        source = None
        with contextlib.suppress(Refusal, Error):
            source = str(remote_source(request.query.get("source", "")))
        log(
            "refused",
            ERROR if refusal.status >= 500 else INFO if refusal.status == 404 else WARNING,
            status=refusal.status,
            kind=refusal.kind,
            request=f"{request.method} {request.path}",
            source=source,
            **client_of(request),
            reason=str(refusal),
        )

    def note(self, served: ServedSnapshot, file: File, client: str) -> None:
        """Count a read of weights as a use of their model. With no `client`, as a preload."""

        def note() -> None:
            with contextlib.suppress(Error), contextlib.closing(served):
                record = served.register(file, CallContext())
                if self.is_new_use(client, record.id):
                    size = sum(served.files[path].size for path in record.paths)
                    use = Request(round(time.time(), 3), record.id, record.source, size)
                    self.core.note(msgspec.structs.replace(use, ahead=not client))

        if self.is_new_use(client, served.snapshot.name, file.key):
            in_thread(note)

    def is_new_use(self, client: str, *what: str) -> bool:
        """True once in `_ONE_USE` seconds for the same arguments. Any thread may ask."""
        now = time.monotonic()
        return self._noted.setdefault((client, *what), now) is now

    def transfers(self) -> list[tuple[Source, File]]:
        """The files that are being fetched, each once. Any thread may ask."""
        found = [(fetch.served.source, fetch.file) for fetch in list(self.fetches.running)]
        found += list(self.core.meter.open.values())
        return list({file.key: (source, file) for source, file in found}.values())

    def _sweep(self) -> None:
        """Forget what no model needs, and get within a budget that was lowered. This blocks."""
        core = self.core
        if core.store.writable:
            if core.budget is not None:
                core.budget.settle({})
            with core.store.exclusive():
                core.catalog.sweep()

    def models(self, *, trusted: bool) -> list[HeldModel]:
        """The cached models that a client may know of. This blocks."""
        return [m for m in held_models(self.core) if trusted or self.access.is_public(m.source)]

    async def tidy(self) -> None:
        """Called every second."""
        for key, when in list(self._noted.items()):
            if time.monotonic() - when > _ONE_USE:
                del self._noted[key]
        if time.monotonic() - self._swept >= _SWEEP_EVERY:
            self._swept = time.monotonic()
            in_thread(self._sweep)
        self.core.transfer_log.tidy()
        if self.options.peers:
            self.members.update(member_states(self.core))
        self.prover.tidy()
        self.encoder.cache.tidy()
        await self.fetches.stop()
