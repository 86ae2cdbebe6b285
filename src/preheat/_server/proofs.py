"""A file's true digests, which ranges of it wait for."""

import asyncio
import contextlib
import time
from collections import OrderedDict

from preheat._errors import StoreError
from preheat._manifest import File
from preheat._server.body import Body, PassingBody, StoredBody
from preheat._server.fills import LINGER, Fills
from preheat._server.sender import BodyReader
from preheat._server.sent import SentBlocks, TrueDigests
from preheat._server.served import ServedSnapshot
from preheat._server.threads import finishes, in_thread, remember
from preheat._transfer import SnapshotContent

_REMEMBERED = 256  # files: about 40 kB of memory for each GB of them


class Proofs:
    """Takes a file through its hash once, however many wait: into the store, or through memory."""

    def __init__(self, fills: Fills, sent: SentBlocks) -> None:
        self._fills, self._sent = fills, sent
        self.of_passing: OrderedDict[str, TrueDigests] = OrderedDict()
        """By file key. The store knows those of the files that it holds."""
        self._running: dict[str, tuple[asyncio.Task[TrueDigests], float]] = {}
        """By file key, with when each was last waited for."""

    async def prove(
        self, served: ServedSnapshot, content: SnapshotContent, file: File
    ) -> TrueDigests:
        task = self._running.get(file.key, (None,))[0]
        if task is None or task.done():
            self._fills.refuse_if_spoilt(file)
            task = asyncio.create_task(self._prove(served, content, file))
            task.add_done_callback(lambda it: it.cancelled() or it.exception())  # all may have left
        while True:
            self._running[file.key] = task, time.monotonic()
            if await finishes(task, LINGER / 2):
                return task.result()

    async def _prove(
        self, served: ServedSnapshot, content: SnapshotContent, file: File
    ) -> TrueDigests:
        whole = 0, file.size

        async def read(body: Body) -> Body:
            with contextlib.closing(body):
                await BodyReader(body, whole, served.core.meter).run()
            return body

        try:
            body = await read(StoredBody(self._fills, served, content, file, whole, hashed=True))
        except StoreError:
            if known := self.of_passing.get(file.key):
                return known
            body = await read(PassingBody(self._fills, served, content, file, whole, hashed=True))
        return await self.passed(file, body)

    def passed(self, file: File, body: Body) -> "asyncio.Future[TrueDigests]":
        """A body of all the file has been confirmed. This goes on if its client hangs up."""
        if isinstance(body, PassingBody):
            remember(self.of_passing, file.key, body.digests(), _REMEMBERED)

        def settle() -> TrueDigests:
            self._sent.settle(file.key, truth := body.digests())
            return truth

        return in_thread(settle)

    def tidy(self) -> None:
        for key, (task, wanted_at) in list(self._running.items()):
            if task.done() or time.monotonic() - wanted_at > LINGER:
                task.cancel()
                del self._running[key]
