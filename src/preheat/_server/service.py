"""The parts of a running server, which its routes share."""

import contextlib
import math
import time

import msgspec

from preheat._cache.history import Request
from preheat._cache.inventory import HeldModel, held_models
from preheat._errors import Error
from preheat._manifest import File
from preheat._origins import Source
from preheat._server.access import Access
from preheat._server.core import ServerCore
from preheat._server.fills import Fill, Fills
from preheat._server.hub_replies import HubReplies
from preheat._server.learning import Learning
from preheat._server.metrics import Metrics
from preheat._server.options import Options
from preheat._server.proofs import Proofs
from preheat._server.sent import SentBlocks
from preheat._server.served import ServedSnapshot
from preheat._server.snapshots import SnapshotCache
from preheat._server.threads import in_thread
from preheat._transfer import CallContext, Priority

_ONE_USE = 30.0  # a client's requests for one model, this close together, are one use of it
_SWEEP_EVERY = 600.0


class Service:
    """What a server knows, and what it has under way."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.core = core = ServerCore(options)
        self.access = Access(options)
        self.snapshots = SnapshotCache(core)
        self.hub_replies = HubReplies(core.store)
        self.fills = Fills(self._filled)
        self.sent = SentBlocks(core.store, options)
        self.proofs = Proofs(self.fills, self.sent)
        self.learning = Learning(core)
        self.metrics = Metrics(core, lambda: len(self.transfers()))
        self.is_draining = False
        self._swept = -math.inf
        self._noted: dict[tuple[str, ...], float] = {}

    def _filled(self, fill: Fill) -> None:
        """Finish a file off: its hash, once ranges have brought all of it, and what it teaches."""
        served, file, view = fill.served, fill.file, fill.view
        if view is None or self.is_draining:
            return
        if fill.is_whole:
            if view.is_proven and self.sent.has(file.key):
                in_thread(lambda: self.sent.settle(file.key, view.digests()))
        elif fill.checksums and view.awaits_hash:
            self.fills.join(served, served.direct, file, (0, file.size), Priority.READ_AHEAD, 0)
        self.learning.schedule(served, file)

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
        found = [(fill.served.source, fill.file) for fill in list(self.fills.running)]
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
        self.proofs.tidy()
        await self.fills.stop()
