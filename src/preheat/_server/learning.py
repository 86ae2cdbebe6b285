"""Hashes that the server works out itself: SHA-256 where none is published, and GGUF's FNV."""

import asyncio
import contextlib
import hashlib
import importlib.util
import threading

import msgspec

from preheat._errors import Error
from preheat._formats.names import suffix
from preheat._manifest import MANIFEST_VERSION, File, Level, Manifest
from preheat._server.core import ServerCore
from preheat._server.served import ServedSnapshot
from preheat._server.threads import in_thread
from preheat._store import Mirror
from preheat._system.fnv import checksum, fnv1a64
from preheat._transfer import CallContext, Layout
from preheat._transfer.host_queue import CHUNK

_PREFIX = "learnt/"


class Learnt(msgspec.Struct, omit_defaults=True):
    """One file's record."""

    generation: bytes
    """They are of this copy alone. Empty once the file has passed a published hash."""
    sha256: str = ""
    fnv1a64: dict[str, str] = {}
    checksums: dict[str, str] = {}


class Learning:
    """Works them out in the background, and keeps them in the store."""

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
        mirror = self._store.hold(file.key, file.size)
        if not isinstance(mirror, Mirror):
            return
        with contextlib.closing(mirror), contextlib.closing(served):
            before = self._read(file, mirror.generation)
            is_proven = mirror.ledger.level(0, file.size) >= Level.FILE
            generation = b"" if is_proven else mirror.generation
            learnt = Learnt(generation, before.sha256, {**before.fnv1a64}, {**before.checksums})
            present = mirror.ledger.present
            if _wants_sha256(file) and mirror.complete and not learnt.sha256:
                learnt.sha256 = _sha256(mirror)
            if self._wants_fnv(file) and present.reach(0):
                for tensor in served.layout(file, served.direct, CallContext()).tensors:
                    start, end = tensor.offset, tensor.offset + tensor.size
                    if tensor.name not in learnt.checksums and present.covers(start, end):
                        with self._turn:
                            buffer, base = mirror.view(start, end)
                            data = buffer[start - base : end - base]
                            learnt.fnv1a64[tensor.name] = fnv1a64(data)
                            learnt.checksums[tensor.name] = checksum(data)
            if learnt != before and self._store.writable:
                self._store.records.put(_PREFIX + file.key, msgspec.msgpack.encode(learnt))

    def _read(self, file: File, generation: bytes) -> Learnt:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            data = self._store.records.get(_PREFIX + file.key) or b""
            learnt = msgspec.msgpack.decode(data, type=Learnt)
            if learnt.generation in (b"", generation):
                return learnt
        return Learnt(generation)

    # What follows blocks, and any thread may call it.

    def true_hash(self, file: File) -> str:
        """The file's SHA-256 or git SHA-1, published or learnt. Empty if neither is known."""
        if not _wants_sha256(file):
            return file.checksum.partition(":")[2]
        if not file.size:
            return hashlib.sha256().hexdigest()
        stored = self._store.peek(file.key, file.size)
        with contextlib.closing(stored) if stored else contextlib.nullcontext():
            return self._read(file, stored.generation if stored else b"").sha256

    def published_hash(self, served: ServedSnapshot, file: File) -> str:
        """The SHA-256 in the manifest beside a file, if that is bound to it."""
        with contextlib.suppress(Error), contextlib.closing(served):
            known = served.direct.digests(file, CallContext())
            return known.manifest.sha256 if known and known.bound else ""
        return ""

    def manifest(self, file: File, layout: Layout) -> Manifest:
        """Every digest that is here, each with its level."""
        stored = self._store.hold(file.key, file.size)
        with contextlib.closing(stored) if stored else contextlib.nullcontext():
            learnt = self._read(file, stored.generation if stored else b"")
            blocks = stored.ledger.blocks() if stored else []
        kind, _, digest = file.checksum.partition(":")
        return Manifest(
            MANIFEST_VERSION,
            file.size,
            len(layout.head),
            blocks,
            sha256=digest if kind == "sha256" else learnt.sha256,
            etag=file.etag,
            fnv1a64=learnt.fnv1a64,
            checksums=learnt.checksums,
        )

    def proved(self, file: File) -> Manifest:
        """The digests that a published hash has confirmed. It fetches nothing."""
        stored = self._store.hold(file.key, file.size)
        with contextlib.closing(stored) if stored else contextlib.nullcontext():
            blocks = [block for block in stored.ledger.blocks() if block.level] if stored else []
        return Manifest(MANIFEST_VERSION, file.size, 0, blocks)


def _wants_sha256(file: File) -> bool:
    return not file.checksum.startswith(("sha256:", "git-sha1:"))


def _sha256(mirror: Mirror) -> str:
    hasher, buffer = hashlib.sha256(), memoryview(bytearray(min(CHUNK, mirror.size)))
    for offset in range(0, mirror.size, CHUNK):
        chunk = buffer[: mirror.size - offset]
        mirror.read_into(chunk, offset)
        hasher.update(chunk)
    return hasher.hexdigest()
