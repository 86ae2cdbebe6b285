"""A GGUF model as the llama.cpp tools use it: tensors by name, and their bytes."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from blake3 import blake3

from preheat._cache import Opened
from preheat._errors import DiscardedError, NotCachedError, OriginError, UsageError
from preheat._llama.records import joined
from preheat._manifest import BLOCK_SIZE, File, Level, file_key
from preheat._model import HEADER_THREADS, Piece, Use, batches, start
from preheat._origins import Reader
from preheat._spans import Spans
from preheat._store import LocalMirror, Mirror
from preheat._system import disk
from preheat._system.threads import parallel
from preheat._transfer import Fetch, Layout, Work, retrying

T = TypeVar("T")

# Bytes that pass through memory in one fetch. Two are open at once, so the link never rests.
_WINDOW = 128 << 20
_CLONE_EDGE = 1 << 20  # file systems share only whole blocks of their own, none larger than this

END_SIZE = 512


class Tensor(NamedTuple):
    """Where a tensor lies. One with no name is the padding between two."""

    name: str
    layout: Layout
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class FetchedTensor(NamedTuple):
    """A tensor's bytes, and how far they were checked on their way."""

    tensor: Tensor
    data: memoryview
    level: Level


class GgufModel:
    """Any thread may read. `work` counts what is fetched, and cancels it."""

    def __init__(self, opened: Opened, work: Work) -> None:
        opened.identify(work, fetch=True)
        heads: list[bytes] = []
        if opened.choice.weights or opened.choice.is_ambiguous:  # then it raises: "Name one"
            shards = opened.checkpoint(work).shards
            heads = [layout.head for layout in shards.layouts(shards.paths[:1], work).values()]
        if not heads or not heads[0].startswith(b"GGUF"):
            raise UsageError(
                f"{opened.asked} is not a GGUF model, and llama.cpp runs no other. Name a .gguf "
                "file, or convert the model with llama.cpp's convert_hf_to_gguf.py."
            )
        self.opened, self.supply, self.work = opened, opened.supply, work
        self.source = str(opened.source.at("") if opened.is_local else opened.source)
        self._read_headers()

    def _read_headers(self) -> None:
        work = self.work
        checkpoint = self.opened.checkpoint(work)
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

    def close(self) -> None:
        self.supply.close()

    def cancel(self) -> None:
        self.work.cancel()

    @property
    def header_digest(self) -> str:
        return blake3(b"".join(layout.head for layout in self.files)).hexdigest()

    def restarting(self, action: Callable[[], T]) -> T:
        """Run `action`, and again, with the headers read afresh, if a file fails its hash."""

        def attempt() -> T:
            self._read_headers()
            return action()

        return self.opened.restarting(attempt)

    def distrust(self, layout: Layout, start: int, end: int) -> None:
        """These bytes may be wrong, so the cache is not to give them again unless it has proof."""
        supply = self.supply
        holding = None if supply.local or supply.offline else supply.take(layout.file)
        try:
            if holding is not None and holding.ledger.unproven(Spans([(start, end)])):
                holding.discard(condemn=True)
        finally:
            supply.give(holding)

    def discard(self, layout: Layout, problem: str) -> DiscardedError:
        """The error that makes `restarting` fetch a file again."""
        self.distrust(layout, 0, layout.file.size)
        advice = "It is damaged at its origin or on the way."
        return DiscardedError(f"{problem}\n{advice}", key=layout.file.key)

    def contents(self, layout: Layout) -> list[Tensor]:
        """All of a file after its header, in order."""
        tensors = [it for it in self.tensors.values() if it.layout is layout and it.size]
        gaps = Spans([(it.offset, it.end) for it in tensors]).gaps(
            len(layout.head), layout.file.size
        )
        padding = [Tensor("", layout, start, end - start) for start, end in gaps]
        return sorted([*tensors, *padding], key=lambda tensor: tensor.offset)

    def read(self, tensor: Tensor) -> FetchedTensor:
        (fetched,) = self.stream([tensor])
        return fetched

    def stream(self, tensors: Iterable[Tensor]) -> Generator[FetchedTensor, None, None]:
        """In file order. What the cache lacks is fetched, and is not kept."""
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

    def copy(
        self, tensors: Collection[Tensor], into: Callable[[Layout], int], work: Work
    ) -> dict[Tensor, str]:
        """Write tensors at their own offsets into other files. The cache keeps them too.

        Returns the digests of those that were taken at first use.
        """
        unproven = {}
        pieces = _pieces(tensors)
        spare = {piece.layout.file.key: piece.spans for piece in pieces}
        work.expect(sum(piece.spans.size for piece in pieces))
        for batch in batches(pieces):
            with start(self.supply, batch, work, spare=spare) as fetch:
                fetch.wait()
                for layout, spans, _ in batch:
                    for span in spans:
                        _copy(fetch.mirror(layout), into(layout), *span)
                    ledger = fetch.mirror(layout).ledger
                    for it in () if self.supply.local else tensors:
                        if it.layout is layout and not ledger.level(it.offset, it.end):
                            blocks = ledger.blocks(it.offset, it.end)
                            unproven[it] = joined([block.digest for block in blocks])
        self.opened.used(Use(None, work.progress))
        self.opened.settle(spare)
        return unproven

    def ends(self, tensors: Sequence[Tensor]) -> list[bytes | None]:
        """The last bytes of each, unchecked, or None where they cannot be had by themselves."""
        return parallel(self._end, tensors, 1 if self.supply.local else HEADER_THREADS)

    def _end(self, tensor: Tensor) -> bytes | None:
        file, first = tensor.layout.file, tensor.end - min(tensor.size, END_SIZE)
        if file.key in self.supply.sequential:
            return None
        with contextlib.suppress(NotCachedError):
            for reader in self.supply.readers(file):
                read = functools.partial(self._read, reader, file, first, tensor.end)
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


def _arriving(fetch: Fetch, window: Sequence[Tensor]) -> Iterator[FetchedTensor]:
    for tensor in window:
        fetch.wait_for(tensor.layout, tensor.offset, tensor.end)
        mirror = fetch.mirror(tensor.layout)
        if isinstance(mirror, LocalMirror):  # its owner may cut it short under a mapping
            mirror.read_into(data := memoryview(bytearray(tensor.size)), tensor.offset)
        else:
            view, base = mirror.view(tensor.offset, tensor.end)
            data = view[tensor.offset - base : tensor.end - base]
        yield FetchedTensor(tensor, data, mirror.ledger.level(tensor.offset, tensor.end))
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
