"""Unbound hashes, and how those of an older file are told from damage to the right one.

Damage is a spot or a stretch, often of zeros. Training rewrites block after block. A date alone
shows nothing, since a damaged copy is often newer than the manifest that was copied with it.
Whatever fits neither picture is taken for damage.
"""

import contextlib
import functools
import threading
from bisect import bisect_left
from collections.abc import Iterable

from blake3 import blake3

from preheat._errors import IntegrityError, StoreError, TransientError
from preheat._manifest import MANIFEST_SUFFIX, Block, File, Manifest, Snapshot, file_key
from preheat._store import FileStore
from preheat._transfer import retry
from preheat._transfer.hashes import Known, mismatch, set_aside
from preheat._transfer.supply import Supply
from preheat._transfer.work import Work

_SAMPLES = 8  # blocks that stand for a file: two to a quarter, and at most 32 MiB
_NEIGHBOURS = 2  # on each side: a layer's next tensor may be a norm that did not change
_SECTOR = 512  # the least that a disk loses
_MOST_PADDING = 64 << 10  # above any format's alignment
_MOST_SKIPPED = 256 << 20  # where `Range` is ignored, a sample costs all that lies before it
_PREFIX = "stale/"


class Unbound(Known):
    """Hashes that nothing ties to this version of the file: `beside` it, or else in its header."""

    def __init__(self, supply: Supply, file: File, manifest: Manifest, beside: File | None) -> None:
        newer = beside is not None and file.modified > beside.modified > 0
        name = beside.path if beside else f"{file.path}'s embedded manifest"
        trusted = supply.trust_unbound and not (newer or supply.local)
        super().__init__(name, manifest, bound=trusted, doubtful=newer)
        self._command = "`preheat hash`" if beside else "`preheat hash --embed`"
        self._sampler = None if supply.offline and not supply.local else _Sampler(supply, file)
        self._lock = threading.Lock()
        # Without the record, each load would drop the cached blocks and find all this out again.
        self._store = None if supply.local else supply.store
        self._record = _record_key(file, beside)
        if self._store is not None and self._store.records.get(self._record):
            self._set_aside(file)

    def overrule(self, file: File, got: Block) -> None:
        with self._lock:
            if (want := self.blocks.get(got.offset)) is None:
                return
            # Trusted hashes may have brought in old blocks already, so it is too late to go on.
            if self.bound or not self._is_stale(want):
                raise IntegrityError(
                    f"{mismatch(file, self.name, got, want)}\nThe file is damaged at its origin or "
                    f"on the way: copy it again. If it was changed on purpose, run {self._command} "
                    "on it again."
                )
            if self._store is not None and self._store.writable:
                with contextlib.suppress(StoreError):
                    self._store.records.put(self._record, b"1")
            self._set_aside(file)

    def _set_aside(self, file: File) -> None:
        self.blocks, self.bound, self.doubtful = {}, False, True
        set_aside(self.name, file, "the file has been rewritten", self._command)

    def _is_stale(self, wrong: Block) -> bool:
        head = self.manifest.header_size
        if self.doubtful and wrong.offset < head:
            return True  # a newer file, whose header differs and yet parses
        if self._sampler is None:
            return False
        blocks = [b for b in self.manifest.blocks if b.offset >= head and not _is_padding(b)]
        if self.doubtful:
            at = bisect_left(blocks, wrong.offset, key=lambda block: block.offset)
            near = blocks[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS + 1]
            found = [self._sampler.is_rewritten(block) for block in near]
            if None not in found and found.count(True) > 1:
                return True
        count = min(_SAMPLES, len(blocks))
        spread = [blocks[(2 * n + 1) * len(blocks) // (2 * count)] for n in range(count)]
        found = [self._sampler.is_rewritten(block) for block in spread]
        # Near both ends, because a download that resumed at the wrong place spoils all the rest.
        return found.count(True) > max(count // 2, 1) and any(found[:2]) and any(found[-2:])


def forget_stale(store: FileStore, kept: Iterable[Snapshot]) -> None:
    """Remove what was found out about the manifests of files that are in none of `kept`."""
    unneeded = set(store.records.list(_PREFIX))
    for snapshot in kept if unneeded else ():
        files = {file.path: file for file in snapshot.files}
        for file in snapshot.files:
            beside = files.get(file.path + MANIFEST_SUFFIX)
            unneeded -= {_record_key(file, beside), _record_key(file, None)}
    for key in unneeded:
        store.records.delete(key)


def _record_key(file: File, beside: File | None) -> str:
    return _PREFIX + file_key(file.key, beside.key if beside else "")


def _is_padding(block: Block) -> bool:
    return block.size <= _MOST_PADDING and block.digest == _of_zeros(block.size)


@functools.lru_cache(256)
def _of_zeros(size: int) -> bytes:
    return blake3(bytes(size)).digest()


class _Sampler:
    """Reads single blocks from the origin, past the store and any server."""

    def __init__(self, supply: Supply, file: File) -> None:
        self._origin, self._revision, self._file = supply.origin, supply.snapshot.revision, file
        self._seen: dict[Block, bool | None] = {}

    def is_rewritten(self, block: Block) -> bool | None:
        """False if it has its digest, and None if it looks damaged or cannot be reached."""
        if block not in self._seen:
            self._seen[block] = self._look(block)
        return self._seen[block]

    def _look(self, block: Block) -> bool | None:
        data = self._read(block, 0, 0)
        if data is None:
            return None
        if blake3(data).digest() == block.digest:
            return False
        if any(fill * min(_SECTOR, block.size) in data for fill in (b"\0", b"\xff")):
            return None
        # What spoils every reply spoils another byte once the range is cut elsewhere.
        return self._read(block, 7, 3) == data or None

    def _read(self, block: Block, before: int, after: int) -> bytes | None:
        file, start, end = self._file, block.offset, block.offset + block.size
        low, high = max(start - before, 0), min(end + after, file.size)

        def read(timeout: float) -> bytes | None:
            data = bytearray()
            while (at := start + len(data)) < end:  # a proxy may give less than was asked for
                first = at if data else low
                reply = self._origin.read(self._revision, file, first, high, timeout=timeout)
                with contextlib.closing(reply):
                    if not 0 <= at - reply.start <= _MOST_SKIPPED or reply.end <= at:
                        return None
                    buffer, place = memoryview(bytearray(block.size + _SECTOR)), reply.start
                    while place < min(end, reply.end):
                        if not (count := reply.readinto(buffer[: end - place])):
                            raise TransientError(f"The reply for {file.path} ended early.")
                        data += buffer[max(at - place, 0) : count]
                        place += count
            return bytes(data)

        return retry.retrying(read, Work())
