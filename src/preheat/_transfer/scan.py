"""Reads files front to back in bounded memory, from the store where it can. It keeps nothing."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import NamedTuple

from preheat._errors import DiscardedError
from preheat._spans import Spans
from preheat._store import DiskStore
from preheat._system import machine
from preheat._transfer.call import CallContext
from preheat._transfer.fetch import Fetch
from preheat._transfer.filehash import FileHashes
from preheat._transfer.layout import Layout, Want
from preheat._transfer.open_files import FileBytes, OpenFiles
from preheat._transfer.readers import Readers

WINDOW = 96 << 20  # enough to keep a host's connections busy; two are in memory at a time


class Window(NamedTuple):
    """Spans of a file that can be read from `data` until the next window is asked for."""

    layout: Layout
    spans: Spans
    data: FileBytes
    settled: bool
    """False while a whole-file hash may yet void all that came from this file."""
    wait_for: Callable[[int, int], None]
    """Until these bytes of an `early` window can be read."""


def scan(
    wants: Sequence[Want],
    call: CallContext,
    fetch: Callable[[Want], Fetch],
    readers: Readers,
    open_files: OpenFiles,
    *,
    whole_tensors: bool,
    early: bool,
) -> Generator[Window, None, None]:
    """Each window, while the next arrives."""
    plan: list[tuple[Want, FileHashes | None]] = []
    for want in wants:
        windows, is_whole = _plan(want, readers, open_files, whole_tensors, early)
        # A fetch checks only a file that it holds all at once.
        hashes = readers.file_hashes(want.layout, call) if is_whole and len(windows) > 1 else None
        plan += [(Want(want.layout, window), hashes) for window in windows]
    call.expect(sum(want.spans.size for want, _ in plan))
    running: deque[Fetch] = deque()
    try:
        for index, ((layout, spans, _), hashes) in enumerate(plan):
            for want, _ in plan[index + len(running) : index + 2]:
                running.append(fetch(want))
            if not early:
                running[0].wait()
            data, file = running[0][layout], layout.file
            is_last = spans.covers(file.size - 1, file.size)
            if hashes is not None:
                for chunk in data.chunks(spans):
                    hashes.update(chunk)
                if is_last and (mismatch := hashes.mismatch()):
                    open_files.condemn(file)
                    message = f"{mismatch}\nIt is damaged at its origin or on the way."
                    raise DiscardedError(message, key=file.key)
            settled = not early and (hashes is None or is_last)
            yield Window(layout, spans, data, settled, partial(running[0].wait_for, layout))
            if early:
                running[0].wait()
            running.popleft().close()
            call.tick()
    finally:
        for unfinished in running:
            unfinished.close()


def _plan(
    want: Want, readers: Readers, open_files: OpenFiles, whole_tensors: bool, early: bool
) -> tuple[list[Spans], bool]:
    """A file's windows, and whether they are all of it."""
    layout, spans, file = want.layout, want.spans, want.layout.file
    is_mappable = open_files.local is not None or isinstance(open_files.store, DiskStore)
    if not spans or (is_mappable and not spans - open_files.state(file).present):
        return [spans] if spans else [], False
    is_whole = not early and layout.is_padding(Spans([(len(layout.head), file.size)]) - spans)
    cuts = [info.offset for info in layout.tensors] if whole_tensors and layout.tensors else []
    # Where `Range` is ignored, each window costs all that lies before it.
    most = machine.memory() // 8 if file.key in readers.sequential else WINDOW
    wanted = Spans.first(file.size) if is_whole else spans
    return _windows(wanted, cuts or layout.edges, most), is_whole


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
