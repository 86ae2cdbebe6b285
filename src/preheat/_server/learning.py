"""Hashes that the server works out itself: SHA-256 where none is published, and GGUF's FNV."""

import asyncio
import contextlib
import hashlib
import importlib.util
import threading

import msgspec

from preheat._errors import Error, FormatError
from preheat._formats import has_header
from preheat._formats.names import suffix
from preheat._manifest import BLOCK_SIZE, DECODE_ERRORS, MANIFEST_VERSION, File, Level, Manifest
from preheat._server.core import ServerCore
from preheat._server.snapshots import ServedSnapshot
from preheat._server.threads import in_thread
from preheat._spans import Spans
from preheat._system.fnv import checksum, fnv1a64
from preheat._transfer import CallContext, FileState

_PREFIX = "learnt/"


class LearntHashes(msgspec.Struct, omit_defaults=True):
    """The record of one file's learnt hashes."""

    generation: bytes
    """They are of this copy alone. Empty once the file has passed a published hash."""
    sha256: str = ""
    fnv1a64: dict[str, str] = {}
    checksums: dict[str, str] = {}
    unstored: frozenset[tuple[int, bytes]] = frozenset()
    """The offsets and digests of what the disk still lacked. Others may have taken its place."""


class HashLearner:
    """Works out files' hashes in the background, and keeps them in the store."""

    def __init__(self, core: ServerCore) -> None:
        self._store = core.store
        self._has_fnv = importlib.util.find_spec("fnv_c") is not None
        self._turn = threading.Lock()  # one core at most goes to FNV
        self._jobs: dict[str, asyncio.Future[None]] = {}
        self._again: set[str] = set()

    def schedule(self, served: ServedSnapshot, file: File) -> "asyncio.Future[None] | None":
        """Learn what can be from the bytes that are here now. None if there is nothing to."""
        if not (self._wants_fnv(file) or _wants_sha256(file)):
            return None
        if file.key in self._jobs:
            self._again.add(file.key)
        else:
            self._jobs[file.key] = asyncio.ensure_future(self._run(served, file))
        return self._jobs[file.key]

    def _wants_fnv(self, file: File) -> bool:
        return self._has_fnv and suffix(file.path) == ".gguf"

    async def _run(self, served: ServedSnapshot, file: File) -> None:
        try:
            while True:
                self._again.discard(file.key)
                with contextlib.suppress(Error):
                    await in_thread(lambda: self._learn(served, file))
                if file.key not in self._again:
                    return
        finally:
            del self._jobs[file.key]

    def _learn(self, served: ServedSnapshot, file: File) -> None:
        if (data := served.direct.read(file)) is None:
            return
        with contextlib.closing(data), contextlib.closing(served):
            before, present = self._read(served, file, data), data.present
            learnt = LearntHashes(b"", before.sha256, {**before.fnv1a64}, {**before.checksums})
            if data.level() < Level.FILE:
                stored = served.direct.state(file, checked=False).present
                learnt.generation = data.generation
                learnt.unstored = _digests(data, present - stored)
            if _wants_sha256(file) and data.has() and not learnt.sha256:
                hasher = hashlib.sha256()
                for at in range(0, file.size, BLOCK_SIZE):  # copied: a bad sector is then an error
                    hasher.update(data.read(at, min(at + BLOCK_SIZE, file.size)))
                learnt.sha256 = hasher.hexdigest()
            if self._wants_fnv(file) and present.reach(0):
                for tensor in served.layout(file, served.direct, CallContext()).tensors:
                    start, end = tensor.offset, tensor.offset + tensor.size
                    if tensor.name not in learnt.checksums and present.covers(start, end):
                        with self._turn:
                            weights = data.borrow(start, end)
                            learnt.fnv1a64[tensor.name] = fnv1a64(weights)
                            learnt.checksums[tensor.name] = checksum(weights)
            if learnt != before and self._store.writable:
                self._store.records.put(_PREFIX + file.key, msgspec.msgpack.encode(learnt))

    def _read(
        self, served: ServedSnapshot, file: File, state: FileState | None = None
    ) -> LearntHashes:
        """The record, if it is of the bytes that are here now."""
        with contextlib.suppress(*DECODE_ERRORS):
            data = self._store.records.get(_PREFIX + file.key) or b""
            learnt = msgspec.msgpack.decode(data, type=LearntHashes)
            if not learnt.generation:
                return learnt
            state = state or served.state(file, checked=bool(learnt.unstored))
            is_here = not learnt.unstored or learnt.unstored <= _digests(state, state.present)
            if learnt.generation == state.generation and is_here:
                return learnt
        return LearntHashes(b"")

    # What follows blocks, and any thread may call it.

    def true_hash(self, served: ServedSnapshot, file: File) -> str:
        """The file's SHA-256 or git SHA-1, published or learnt. Empty if neither is known."""
        if not _wants_sha256(file):
            return file.checksum.partition(":")[2]
        if not file.size:
            return hashlib.sha256().hexdigest()
        return self._read(served, file).sha256

    def published_hash(self, served: ServedSnapshot, file: File) -> str:
        """The SHA-256 in the manifest beside a file, if that is bound to it."""
        with contextlib.suppress(Error), contextlib.closing(served):
            known = served.direct.digests(file, CallContext())
            return known.manifest.sha256 if known and known.bound else ""
        return ""

    def manifest(self, served: ServedSnapshot, file: File, *, fetches: bool) -> Manifest:
        """Every digest that is here, each with its level. It `fetches` the header if need be."""
        layout = None
        with contextlib.closing(served):
            if fetches:
                served.register(file, CallContext())
                layout = served.layout(file, served.peered, CallContext())
            elif has_header(file.path):
                with contextlib.suppress(FormatError):
                    layout = served.direct.cached_layout(file)
        learnt = self._read(served, file, state := served.state(file))
        kind, _, digest = file.checksum.partition(":")
        return Manifest(
            MANIFEST_VERSION,
            file.size,
            len(layout.head) if layout else 0,
            state.blocks(),
            sha256=digest if kind == "sha256" else learnt.sha256,
            etag=file.etag,
            fnv1a64=learnt.fnv1a64,
            checksums=learnt.checksums,
        )


def _wants_sha256(file: File) -> bool:
    return not file.checksum.startswith(("sha256:", "git-sha1:"))


def _digests(state: FileState, spans: Spans) -> frozenset[tuple[int, bytes]]:
    return frozenset((block.offset, block.digest) for block in state.blocks_in(spans))
