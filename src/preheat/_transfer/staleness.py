"""Hashes that nothing ties to this version of their file.

Bytes that fail them are damaged, or else the file was rewritten and the hashes are left over. The
bytes cannot tell which. Only the origin's own hash of the whole file can, and without one the load
is refused.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator

from blake3 import blake3

from preheat._errors import IntegrityError, StoreError, TransientError
from preheat._manifest import Block, File, Level, Manifest
from preheat._origins import Reply
from preheat._transfer import retry
from preheat._transfer.hashes import Known, set_aside
from preheat._transfer.layout import Layout
from preheat._transfer.supply import Supply
from preheat._transfer.vouching import OriginHashes
from preheat._transfer.work import Work

_PREFIX = "stale/"


class Unbound(Known):
    """The hashes `beside` a file, or else in its header. `failure` is one that shows at once."""

    may_be_left_over = True

    def __init__(
        self, supply: Supply, file: File, manifest: Manifest, beside: File | None, failure: str = ""
    ) -> None:
        is_newer = beside is not None and file.modified > beside.modified > 0
        doubtful = bool(is_newer or failure or (manifest.etag and file.etag))
        name = beside.path if beside else f"{file.path}'s embedded manifest"
        trusted = supply.trust_unbound and not (doubtful or supply.local)
        super().__init__(name, manifest, bound=trusted, doubtful=doubtful)
        self.failure = failure
        if failure:
            self.blocks = {}
        self._supply, self._lock = supply, threading.Lock()
        self._is_judged = False
        # Without the record, each load would read the whole file to find this out again.
        self._record = _record_key(file, beside)
        if not supply.local and supply.store.records.get(self._record):
            self._set_aside(file, {})

    def overrule(self, layout: Layout, got: Block | None, work: Work) -> None:
        with self._lock:
            if not self._is_judged:
                self._judge(layout, got, work)
        if got is not None and (want := self.blocks.get(got.offset)) and want.digest != got.digest:
            raise super().refusal(layout.file, got)

    def refusal(self, file: File, got: Block | None) -> IntegrityError:
        return IntegrityError(
            f"{self._problem(file, got)}\nEither the file is damaged: copy it again. Or it was "
            "changed after it was hashed: if that was on purpose, run `preheat hash` on it "
            "again."
        )

    def _judge(self, layout: Layout, got: Block | None, work: Work) -> None:
        supply, file = self._supply, layout.file
        hashes = OriginHashes(file, layout.checksums)
        # Trusted hashes may have brought in old blocks already, so it is too late to go on.
        if self.bound or supply.offline or supply.local or not hashes:
            raise self.refusal(file, got)
        blocks = {}
        for offset, data in _read_whole(supply, layout, work):
            hashes.update(data)
            blocks[offset] = Block(offset, len(data), blake3(data).digest(), Level.FILE)
        if not hashes.match():
            raise self.refusal(file, got)
        if self.failure or any(
            blocks.get(at, b).digest != b.digest for at, b in self.blocks.items()
        ):
            if supply.store.writable:
                with contextlib.suppress(StoreError):
                    supply.store.records.put(self._record, b"1")
            self._set_aside(file, blocks)
        self._is_judged = True

    def _set_aside(self, file: File, blocks: dict[int, Block]) -> None:
        self.blocks, self.bound, self.doubtful, self.failure = blocks, False, True, ""
        self._is_judged = True
        set_aside(self.name, file, "the origin's hash shows that the file was rewritten")


def _record_key(file: File, beside: File | None) -> str:
    return f"{_PREFIX}{file.key}-{beside.key if beside else 'embedded'}"


def _read_whole(supply: Supply, layout: Layout, work: Work) -> Iterator[tuple[int, memoryview]]:
    """Each block as the origin gives it now, past the store and any server."""
    file, at = layout.file, 0
    reply: Reply | None = None

    def read(start: int, block: memoryview, timeout: float) -> None:
        nonlocal reply, at
        try:
            while at < start + len(block):
                work.check()
                if reply is None:
                    revision = supply.snapshot.revision
                    reply = supply.origin.read(
                        revision, file, max(at, start), file.size, timeout=timeout
                    )
                    at = reply.start
                count = reply.readinto(block[at - start :] if at >= start else block[: start - at])
                if not count:
                    raise TransientError(f"The reply for {file.path} ended early.")
                work.count(count)
                if (at := at + count) == reply.end:
                    reply.close()
                    reply = None
        except TransientError:
            if reply is not None:
                reply.close()
            reply, at = None, start
            raise

    try:
        for start, end in itertools.pairwise(layout.edges):
            block = memoryview(bytearray(end - start))
            retry.retrying(lambda timeout: read(start, block, timeout), work)  # noqa: B023
            yield start, block
    finally:
        if reply is not None:
            reply.close()
