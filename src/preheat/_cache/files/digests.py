"""Hashing whole files on every core: for a manifest, or tensor by tensor."""

import contextlib
import functools
import hashlib
import itertools
import threading
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Protocol, TypeVar

from blake3 import blake3

from preheat._manifest import BLOCK_SIZE, MANIFEST_VERSION, Block, Manifest, TensorInfo
from preheat._system.fnv import checksum, fnv1a64
from preheat._system.machine import cores
from preheat._transfer import (
    CallContext,
    Digests,
    Hasher,
    Layout,
    SnapshotContent,
    Want,
    most_open_files,
)

KINDS = ("xxh64", "sha1", "sha256")
"""What `llama-gguf-hash` prints, in its order."""

_STEP = 4 * BLOCK_SIZE  # a short job's bytes
_THREADS = 16  # each has a block in memory, and more would wait for the disk
_CHUNK = 1 << 20  # it stays in the CPU's cache from its read to its hash

HashJob = Iterator[object]
"""Does its work a step at a time, as it is iterated."""


class Hashes(Protocol):
    """Some hashes of one file, worked out as its bytes go by."""

    layout: Layout
    whole_tensors: bool
    """Whether each tensor has to be seen in one piece."""

    def jobs(self, view: "FileRange") -> Iterable[tuple[int, HashJob]]:
        """What there is to do for the file's next bytes, each job with how many it takes."""


H = TypeVar("H", bound=Hashes)


class BorrowableBytes(Protocol):
    """A file's bytes, wherever they lie."""

    def borrow(self, start: int, end: int, /) -> memoryview:
        """Valid until this thread's next call."""


class FileRange:
    """The bytes `start:end` of a file."""

    def __init__(self, layout: Layout, data: BorrowableBytes, start: int, end: int) -> None:
        self._data, self.start, self.end = data, start, end
        first, last = (bisect_left(layout.tensors, at, key=_offset) for at in (start, end))
        self.tensors = [info for info in layout.tensors[first:last] if info.size]
        """Those that start here."""

    def of(self, start: int, size: int) -> memoryview:
        """Valid until this thread's next call."""
        return self._data.borrow(start, start + size)

    def feed(self, hashers: Sequence[Hasher], spans: Iterable[tuple[int, int]]) -> HashJob:
        for start, size in spans:
            for at in range(start, start + size, _CHUNK):
                data = self.of(at, min(_CHUNK, start + size - at))
                yield [hasher.update(data) for hasher in hashers]

    def by_tensors(
        self, job: Callable[[list[TensorInfo]], HashJob]
    ) -> Iterator[tuple[int, HashJob]]:
        for _, found in itertools.groupby(self.tensors, lambda info: info.offset // _STEP):
            group = list(found)
            yield sum(info.size for info in group), job(group)


def _offset(info: TensorInfo) -> int:
    return info.offset


class ManifestHashes:
    """What goes into a file's manifest."""

    def __init__(self, layout: Layout, *, sha256: bool, fnv: bool) -> None:
        self.layout, self.whole_tensors = layout, fnv
        self._sha256 = hashlib.sha256() if sha256 else None
        self._digests: dict[int, bytes] = {}
        self._fnv = {i.name: "" if i.size else fnv1a64(b"") for i in layout.tensors if fnv}
        self._checksums = {name: checksum(b"") for name in self._fnv}

    def jobs(self, view: FileRange) -> Iterator[tuple[int, HashJob]]:
        size, edges = view.end - view.start, self.layout.edges
        if self._sha256 is not None:
            yield size, view.feed([self._sha256], [(view.start, size)])
        if self._fnv:
            yield from view.by_tensors(functools.partial(self._llama_hashes, view))
        inside = edges[bisect_left(edges, view.start) : bisect_left(edges, view.end) + 1]
        for _, blocks in itertools.groupby(itertools.pairwise(inside), lambda b: b[0] // _STEP):
            yield 0, self._digest(view, list(blocks))

    def _llama_hashes(self, view: FileRange, tensors: list[TensorInfo]) -> HashJob:
        for info in tensors:
            self._fnv[info.name] = fnv1a64(data := view.of(info.offset, info.size))
            self._checksums[info.name] = checksum(data)
            yield None

    def _digest(self, view: FileRange, blocks: list[tuple[int, int]]) -> HashJob:
        for start, end in blocks:
            self._digests[start] = blake3(view.of(start, end - start)).digest()
        yield None

    def manifest(self) -> Manifest:
        layout, pairs = self.layout, itertools.pairwise(self.layout.edges)
        return Manifest(
            MANIFEST_VERSION,
            layout.file.size,
            len(layout.head),
            [Block(start, end - start, self._digests[start]) for start, end in pairs],
            sha256=self._sha256.hexdigest() if self._sha256 else "",
            etag=layout.file.etag,
            fnv1a64=self._fnv,
            checksums=self._checksums,
        )

    def by_tensor(self) -> dict[str, list[bytes]]:
        return {
            i.name: [self._digests[at] for at in range(i.offset, i.offset + i.size, BLOCK_SIZE)]
            for i in self.layout.tensors
        }


class TensorHashes:
    """Each tensor's hashes, and those of all the tensors end to end."""

    whole_tensors = True

    def __init__(self, layout: Layout, kinds: Sequence[str]) -> None:
        self.layout, self._kinds = layout, kinds
        self._total = self._new()
        empty = _hex(self._new())
        self.tensors = {info.name: empty for info in layout.tensors}

    def _new(self) -> dict[str, Hasher]:
        import xxhash

        return {
            kind: xxhash.xxh64() if kind == "xxh64" else hashlib.new(kind, usedforsecurity=False)
            for kind in self._kinds
        }

    def jobs(self, view: FileRange) -> Iterator[tuple[int, HashJob]]:
        spans = [(info.offset, info.size) for info in view.tensors]
        for hasher in self._total.values():
            yield view.end - view.start, view.feed([hasher], spans)
        yield from view.by_tensors(functools.partial(self._hash, view))

    def _hash(self, view: FileRange, tensors: list[TensorInfo]) -> HashJob:
        for info in tensors:
            hashers = self._new()
            yield from view.feed(list(hashers.values()), [(info.offset, info.size)])
            self.tensors[info.name] = _hex(hashers)

    @property
    def total(self) -> dict[str, str]:
        return _hex(self._total)


def _hex(hashers: dict[str, Hasher]) -> dict[str, str]:
    return {kind: hasher.hexdigest() for kind, hasher in hashers.items()}


def compute(
    content: SnapshotContent, files: Sequence[H], call: CallContext, *, checked: bool = False
) -> Generator[H, None, None]:
    """Each of `files`, once it is hashed. Unless they are `checked` as a load checks them, no
    manifest is asked: it may be the one to replace."""
    by_layout = {hashes.layout: hashes for hashes in files}
    yield from (hashes for hashes in files if not hashes.layout.file.size)
    whole_tensors = any(hashes.whole_tensors for hashes in files)
    wants = [Want.whole(layout) for layout in by_layout]
    jobs: list[tuple[int, HashJob]] = []
    ending: list[H] = []
    digests = None if checked else dict[Layout, Digests]()
    windows = content.scan(wants, call, whole_tensors=whole_tensors, digests=digests)
    with contextlib.closing(windows), contextlib.ExitStack() as opened:
        for layout, [(start, end)], data, *_ in windows:
            if data.is_local:  # it has to outlast its window
                opened.callback(data.share().close)
            jobs += by_layout[layout].jobs(FileRange(layout, data, start, end))
            if end == layout.file.size:
                ending.append(by_layout[layout])
            # A local file is one window and costs no memory, so many can share the cores.
            if content.local is None or len(ending) >= most_open_files():
                run_jobs(jobs, call)
                opened.close()
                yield from ending
                jobs, ending = [], []
        run_jobs(jobs, call)
    yield from ending


def run_jobs(jobs: list[tuple[int, HashJob]], call: CallContext) -> None:
    """The long jobs go first, so that the short ones level the cores."""
    stop = threading.Event()
    todo = iter(sorted(jobs, key=lambda job: -job[0]))

    def run() -> None:
        for _, job in todo:
            for _ in job:
                if stop.is_set():
                    return

    # Not daemon threads: one that is inside a hash when the interpreter ends can crash it.
    with futures.ThreadPoolExecutor(cores()) as pool:
        try:
            pending = {pool.submit(run) for _ in range(min(cores(), _THREADS, len(jobs)))}
            while pending:
                done, pending = futures.wait(pending, 0.1, futures.FIRST_EXCEPTION)
                for future in done:
                    future.result()
                call.tick()
        finally:
            stop.set()
