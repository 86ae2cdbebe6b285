"""Reads files front to back in bounded memory, from the store where it can. It keeps nothing."""

import contextlib
from bisect import bisect_left
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from preheat._errors import DiscardedError
from preheat._model import Piece, start
from preheat._spans import Spans
from preheat._store import DiskStore, Mirror
from preheat._system import machine
from preheat._transfer import Fetch, Layout, Supply, Want, Work, is_cached
from preheat._transfer.checks import FileHashes

WINDOW = 96 << 20  # enough to keep a host's connections busy; two are in memory at a time
_STEP = 4 << 20


class Window(NamedTuple):
    """Bytes that are present in `mirror` until the next window is asked for."""

    layout: Layout
    spans: Spans
    mirror: Mirror
    settled: bool
    """False while a whole-file hash may yet void all that came from this file."""

    def chunks(self) -> Iterator[memoryview]:
        """Its bytes in order. A chunk's memory is reused."""
        buffer = memoryview(bytearray(min(_STEP, self.spans.size)))
        for low, high in self.spans:
            for at in range(low, high, _STEP):
                self.mirror.read_into(buffer[: high - at], at)
                yield buffer[: high - at]


def sweep(
    supply: Supply,
    pieces: Sequence[Piece],
    work: Work,
    *,
    whole_tensors: bool = False,
    manifests: bool = True,
) -> Generator[Window, None, None]:
    """The pieces' bytes, a window at a time, while the next window arrives.

    With `whole_tensors`, no window ends inside a tensor. Without `manifests`, no block is checked
    against one. A file that is wanted but for its header and padding comes whole, and is hashed.
    """
    plan = [step for piece in pieces for step in _plan(supply, piece, whole_tensors, work)]
    work.expect(sum(spans.size for _, spans, _ in plan))
    running: deque[Fetch] = deque()
    try:
        for index, (layout, spans, check) in enumerate(plan):
            for other, more, _ in plan[index + len(running) : index + 2]:
                if manifests:
                    fetch = start(supply, [Piece(other, more)], work, passing=True)
                else:
                    fetch = Fetch(supply, [Want(other, more)], work, passing=True)
                running.append(fetch.__enter__())
            running[0].wait()
            window = Window(layout, spans, running[0].mirror(layout), True)
            yield window if check is None else window._replace(settled=check.take(window))
            running.popleft().__exit__()
            work.tick()
    finally:
        for fetch in running:
            fetch.__exit__()


class _Check:
    """The whole-file hashes of a file that the engine never holds all at once."""

    def __init__(self, supply: Supply, layout: Layout) -> None:
        self._supply, self._file, self._seen = supply, layout.file, 0
        self._hashes = FileHashes(layout.file, layout.checksums)

    def take(self, window: Window) -> bool:
        """True once the file has passed. Raises if it fails."""
        file = self._file
        for chunk in window.chunks():
            self._hashes.update(chunk)
        self._seen += window.spans.size
        if self._seen < file.size:
            return False
        if mismatch := self._hashes.mismatch():
            if holding := self._supply.take(file):
                with contextlib.closing(holding):
                    holding.discard(condemn=True)
            message = f"{mismatch}\nIt is damaged at its origin or on the way."
            raise DiscardedError(message, key=file.key)
        return True


def _plan(
    supply: Supply, piece: Piece, whole_tensors: bool, work: Work
) -> list[tuple[Layout, Spans, _Check | None]]:
    layout, spans, file = piece.layout, piece.spans, piece.layout.file
    is_mappable = supply.local is not None or isinstance(supply.store, DiskStore)
    if not spans:
        return []
    if is_mappable and is_cached(supply, file, spans):
        return [(layout, spans, None)]
    is_whole = layout.is_padding(Spans([(len(layout.head), file.size)]) - spans)
    cuts = [info.offset for info in layout.tensors] if whole_tensors and layout.tensors else []
    # Where `Range` is ignored, each window costs all that lies before it.
    most = machine.memory() // 8 if file.key in supply.sequential else WINDOW
    wanted = Spans.first(layout.file.size) if is_whole else spans
    windows = _windows(wanted, cuts or layout.edges, most)
    if is_whole and len(windows) > 1:
        supply.ask_checksums([layout], work)
    check = _Check(supply, layout) if is_whole and layout.checksums and len(windows) > 1 else None
    return [(layout, window, check) for window in windows]


def _windows(spans: Spans, cuts: Sequence[int], most: int) -> list[Spans]:
    """Groups of about `most` bytes. A span is cut only at one of `cuts`."""
    windows, room = list[Spans](), 0
    for low, high in spans:
        while low < high:
            if room <= 0:
                windows.append(Spans())
                room = most
            index = bisect_left(cuts, low + room)
            end = min([high, *cuts[index : index + 1]])
            windows[-1].add(low, end)
            low, room = end, room - (end - low)
    return windows
