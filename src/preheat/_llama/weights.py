"""A GGUF model as the llama.cpp tools use it: tensors by name, and their bytes."""

import contextlib
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from preheat._cache import Home, Opened, filling
from preheat._errors import NotCachedError, OriginError, UsageError
from preheat._formats.names import suffix
from preheat._manifest import BLOCK_SIZE, File, file_key
from preheat._model import HEADER_THREADS, Piece, Use, batches, start
from preheat._origins import Reader, Source
from preheat._spans import Spans
from preheat._store import Mirror
from preheat._system import disk
from preheat._system.threads import parallel
from preheat._transfer import Fetch, Layout, Work, retrying

# Bytes that pass through memory in one fetch. Two are open at once, so the link never rests.
_WINDOW = 128 << 20
_CLONE_EDGE = 1 << 20  # file systems share only whole blocks of their own, none larger than this
_SAMPLED_THRICE = 64 << 10  # below this lie norms and biases, which are retrained whole

Sample = tuple[int, int]
"""A start within a tensor, and a size."""


class Tensor(NamedTuple):
    name: str
    layout: Layout
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size

    @property
    def tail_size(self) -> int:
        """The size of a sample: enough to differ in a retrained one, and three are about 1%."""
        return min(self.size, max(32, min(self.size // 256, 4096)))

    @property
    def tail(self) -> Sample:
        return self.size - self.tail_size, self.tail_size

    @property
    def samples(self) -> list[Sample]:
        """Its start, its middle and last its end. Each costs the source a request."""
        starts = (0, self.size // 2) if self.size >= _SAMPLED_THRICE else ()
        return [*((start, self.tail_size) for start in starts), self.tail]


class Weights:
    """Any thread may read. `work` counts what is fetched, and cancels it."""

    def __init__(self, opened: Opened, work: Work) -> None:
        if not opened.choice.weights or {suffix(p) for p in opened.choice.weights} != {".gguf"}:
            raise UsageError(
                f"{opened.asked} is not a GGUF model, and llama.cpp runs no other. Name a .gguf "
                "file, or convert the model with llama.cpp's convert_hf_to_gguf.py."
            )
        self.opened, self.supply, self.work = opened, opened.supply, work
        self.source = str(opened.source.at("") if opened.is_local else opened.source)
        checkpoint = opened.checkpoint(work)
        checkpoint.homes(work)  # no name may be in two parts
        self.files = list(checkpoint.shards.layouts(sorted(checkpoint.shards.paths), work).values())
        self.tensors = {
            info.name: Tensor(info.name, layout, info.offset, info.size)
            for layout in self.files
            for info in layout.tensors
        }
        header = self.files[0].header
        self.metadata = (header.metadata if header else None) or {}
        self.key = file_key(*(layout.file.key for layout in self.files))
        """Equal keys mean equal bytes."""

    @classmethod
    def open(cls, home: Home, source: Source, work: Work) -> "Weights":
        return home.run(source, work, lambda opened: cls(opened, work))

    def close(self) -> None:
        self.supply.close()

    def cancel(self) -> None:
        self.work.cancel()

    @property
    def header_digest(self) -> str:
        return blake3(b"".join(layout.head for layout in self.files)).hexdigest()

    def pull(self, work: Work) -> Path:
        """The first of the model's own files, with all of them whole."""
        folder = filling.pull(self.opened, work)
        return folder / Path(self.files[0].file.path).name

    def stream(self, tensors: Iterable[Tensor]) -> Generator[tuple[Tensor, memoryview], None, None]:
        """Each tensor's checked bytes. What the cache lacks is fetched, and is not kept."""
        with contextlib.ExitStack() as stack:
            ahead: tuple[contextlib.ExitStack, Fetch, list[Tensor]] | None = None
            for window in [*self._windows(tensors), None]:
                current, ahead = ahead, None
                if window is not None:
                    opened = stack.enter_context(contextlib.ExitStack())
                    fetch = opened.enter_context(self._fetch(window))
                    ahead = opened, fetch, window
                if current is not None:
                    with current[0]:
                        yield from _arriving(*current[1:])

    def _windows(self, tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
        window: list[Tensor] = []
        size = 0
        for tensor in sorted(tensors, key=lambda t: (t.layout.file.path, t.offset)):
            if window and (size + tensor.size > _WINDOW or tensor.layout is not window[0].layout):
                yield window
                window, size = [], 0
            window.append(tensor)
            size += tensor.size
        if window:
            yield window

    def _fetch(self, window: Sequence[Tensor]) -> Fetch:
        order = [(tensor.layout, tensor.offset, tensor.end) for tensor in window]
        return start(self.supply, _pieces(window), self.work.aside(), order=order, passing=True)

    def copy(self, tensors: Iterable[Tensor], into: Callable[[Layout], int], work: Work) -> None:
        """Write tensors at their own offsets into other files. The cache keeps them too."""
        pieces = _pieces(tensors)
        spare = {piece.layout.file.key: piece.spans for piece in pieces}
        work.expect(sum(piece.spans.size for piece in pieces))
        for batch in batches(pieces):
            with start(self.supply, batch, work, spare=spare) as fetch:
                fetch.wait()
                for layout, spans, _ in batch:
                    for span in spans:
                        _copy(fetch.mirror(layout), into(layout), *span)
        self.opened.used(Use(None, work.progress))
        self.opened.settle(spare)

    def sample(self, wanted: Sequence[tuple[Tensor, Sample]]) -> list[bytes | None]:
        """The bytes of each, or None where they cannot be had by themselves."""
        return parallel(self._sample, wanted, 1 if self.supply.local else HEADER_THREADS)

    def _sample(self, wanted: tuple[Tensor, Sample]) -> bytes | None:
        tensor, (skipped, size) = wanted
        file, first = tensor.layout.file, tensor.offset + skipped
        if file.key in self.supply.sequential:
            return None
        with contextlib.suppress(NotCachedError):
            for reader in self.supply.readers(file):
                read = functools.partial(self._read, reader, file, first, first + size)
                with contextlib.suppress(OriginError):
                    return retrying(read, self.work)
        return None

    def _read(
        self, reader: Reader, file: File, first: int, end: int, timeout: float
    ) -> bytes | None:
        reply = reader.read(self.supply.snapshot.revision, file, first, end, timeout=timeout)
        with contextlib.closing(reply):
            if first - reply.start > BLOCK_SIZE or reply.end < end or not reply.sized:
                return None
            data = rest = memoryview(bytearray(end - reply.start))
            while rest:
                rest = rest[reply.readinto(rest) :]
        return bytes(data[first - reply.start :])


def _pieces(tensors: Iterable[Tensor]) -> list[Piece]:
    spans: dict[Layout, list[tuple[int, int]]] = {}
    for tensor in tensors:
        spans.setdefault(tensor.layout, []).append((tensor.offset, tensor.end))
    return [Piece(layout, Spans(own)) for layout, own in spans.items()]


def _arriving(fetch: Fetch, window: Sequence[Tensor]) -> Iterator[tuple[Tensor, memoryview]]:
    for tensor in window:
        fetch.wait_for(tensor.layout, tensor.offset, tensor.end)
        view, base = fetch.mirror(tensor.layout).view(tensor.offset, tensor.end)
        yield tensor, view[tensor.offset - base : tensor.end - base]
    fetch.wait()


def _copy(mirror: Mirror, fd: int, first: int, end: int) -> None:
    """Where the file system can share blocks between files, this takes neither time nor room."""
    inner = min(first + -first % _CLONE_EDGE, end)
    for at, stop in ((first, inner), (inner, max(end - end % _CLONE_EDGE, inner))):
        with contextlib.suppress(OSError, AttributeError):  # another file system, or not Linux
            while at < stop and (count := os.copy_file_range(mirror.fd, fd, stop - at, at, at)):
                at += count
        first = at
        if at < stop:
            break
    buffer = memoryview(bytearray(min(end - first, BLOCK_SIZE)))
    for at in range(first, end, BLOCK_SIZE):
        mirror.read_into(piece := buffer[: end - at], at)
        disk.write_at(fd, piece, at)
