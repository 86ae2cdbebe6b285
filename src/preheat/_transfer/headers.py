"""Reads a weights file's header: from the store, or else by as few small requests as it takes."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator

from preheat import _formats
from preheat._errors import (
    FormatError,
    NotCachedError,
    TransientError,
)
from preheat._manifest import MAX_HEADER_SIZE, Block, File, Header, Level
from preheat._origins import Reader
from preheat._store import Holding, Mirror
from preheat._transfer import retry
from preheat._transfer.hashes import Known
from preheat._transfer.layout import Layout
from preheat._transfer.reads import read_known
from preheat._transfer.request import READER_ERRORS
from preheat._transfer.supply import Supply
from preheat._transfer.work import Work

_TURN_WAIT = 2.0  # a header is small: after this, fetching it twice is cheaper than waiting
_POLL = 0.005


def cached_layout(supply: Supply, file: File) -> Layout | None:
    """A weights file's layout, if its header is in the store."""
    holding = supply.take(file)
    try:
        return _stored(holding, file) if holding else None
    finally:
        supply.give(holding)


def read_layout(
    supply: Supply, file: File, work: Work, check: Callable[[Header], None] = lambda header: None
) -> Layout:
    """A weights file's layout. A fetched header is kept only once `check` has passed it."""
    if layout := cached_layout(supply, file):
        check(layout.header)  # type: ignore[arg-type]
        return layout
    readers = supply.readers(file)
    known = read_known(supply, file, work)
    holding = supply.take(file, create=True)
    try:
        with _turn(holding, work):
            layout = _stored(holding, file) if holding else None
            if layout is not None:
                check(layout.header)  # type: ignore[arg-type]
                return layout
            layout = _fetch_layout(supply, file, readers, known, work, check)
            if holding is not None and holding.begin():
                holding.put(layout.head_blocks(), layout.head)
                layout.generation = holding.generation
            return layout
    finally:
        supply.give(holding)


@contextlib.contextmanager
def _turn(holding: Holding | None, work: Work) -> Iterator[None]:
    """Let one of those who want a header fetch it."""
    if not isinstance(holding, Mirror):
        yield
        return
    deadline = time.monotonic() + _TURN_WAIT
    while not (held := holding.claim(0, 1)) and time.monotonic() < deadline:
        work.sleep(_POLL)
    try:
        holding.refresh()
        yield
    finally:
        if held:
            holding.release(0, 1)


def _stored(holding: Holding, file: File) -> Layout | None:
    reach = holding.ledger.present.reach(0)
    if not reach and file.size:
        return None
    data = b""

    def need(size: int) -> bytes:
        nonlocal data
        end = min(max(size, _formats.probe_size(file.size)), reach)
        if end > len(data):
            more = holding.read(len(data), end)
            if more is None:
                raise NotCachedError
            data += more
        # A parser may ask for more than the header, which is all that has to be present.
        return data.ljust(size, b"\0")

    try:
        header = _formats.parse_header(file.path, file.size, need)
        if header.size > reach or _has_rotted(holding, header.size):
            return None
        layout = Layout(file, header, need(header.size)[: header.size])
    except NotCachedError:
        return None
    except FormatError:
        if not _has_rotted(holding, len(data)) and holding.complete:
            raise
        return None
    layout.generation, layout.head_level = holding.generation, holding.ledger.level(0, header.size)
    return layout


def _has_rotted(holding: Holding, size: int) -> bool:
    """A header is small and decides what every other byte means, so it is hashed on each use."""
    if wrong := holding.damaged(holding.ledger.blocks(0, size)):
        holding.denounce(wrong)
    return bool(wrong)


def _fetch_layout(
    supply: Supply,
    file: File,
    readers: list[Reader],
    known: Known | None,
    work: Work,
    check: Callable[[Header], None],
) -> Layout:
    for reader, successor in itertools.pairwise(readers):
        try:
            return _HeadRead(supply, file, reader, known, work, last=False).layout(check)
        except (*READER_ERRORS, FormatError) as error:
            supply.passed_over(reader, successor, error)
    # A header that looks wrong may have been damaged on the way: it is believed when read twice.
    seen: list[bytes] = []
    while True:
        read = _HeadRead(supply, file, readers[-1], known, work, last=True)
        try:
            layout = read.layout(check)
        except FormatError:
            if read.data in seen or len(seen) >= retry.MISMATCHES:
                raise
        else:
            tensors = layout.header.tensors if layout.header else []
            odd = any(
                _formats.dtype_bits(t) is None for t in {t.dtype for t in tensors if not t.raw}
            )
            odd |= layout.header is not None and layout.header.stale_hashes
            if not (odd or read.wrong):
                return layout
            if seen.count(read.data) >= retry.MISMATCHES - 1 or len(seen) >= 2 * retry.MISMATCHES:
                if known is not None and read.wrong:
                    known.overrule(layout, read.wrong, work)
                return layout
        seen.append(read.data)


class _HeadRead:
    """One reading of a header from one reader. Only the `last` reader is asked more than once."""

    def __init__(
        self,
        supply: Supply,
        file: File,
        reader: Reader,
        known: Known | None,
        work: Work,
        *,
        last: bool,
    ) -> None:
        self._supply, self._file, self._reader = supply, file, reader
        self._known, self._work, self._last = known, work, last
        self._first = _formats.probe_size(file.size)
        if known is not None and known.manifest.header_size:
            self._first = min(known.manifest.header_size, file.size, MAX_HEADER_SIZE)
        self._padded = known is not None and known.bound and known.manifest.header_size > 0
        self.data = b""
        self.wrong: Block | None = None

    def layout(self, check: Callable[[Header], None]) -> Layout:
        file = self._file
        header = _formats.parse_header(file.path, file.size, self._need)
        if self._padded and header.size > self._first:
            self._padded = False
            return self.layout(check)
        check(header)
        layout = Layout(file, header, self._need(header.size)[: header.size])
        if self._known is not None:
            pairs = [(b, self._known.blocks.get(b.offset)) for b in layout.head_blocks()]
            self.wrong = next((b for b, e in pairs if e and e.digest != b.digest), None)
            if self.wrong and not self._last:
                raise FormatError(f"It sent a wrong header for {file.path}.")
            if not self.wrong:
                levels = (e.level if e else Level.FIRST_USE for _, e in pairs)
                layout.head_level = min(levels, default=Level.FIRST_USE)
        return layout

    def _need(self, size: int) -> bytes:
        end = self._first if self._padded else max(size, self._first)
        while len(self.data) < end:
            if self._last:
                self.data += retry.retrying(lambda timeout: self._more(end, timeout), self._work)
            else:
                self.data += self._more(end, retry.SILENCE)
        return self.data.ljust(size, b"\0")  # a parser may ask for more than the header

    def _more(self, end: int, timeout: float) -> bytes:
        supply, file, start = self._supply, self._file, len(self.data)
        reply = self._reader.read(supply.snapshot.revision, file, start, end, timeout=timeout)
        with contextlib.closing(reply):
            if (reply.start, reply.end) == (0, file.size) and (start, end) != (0, file.size):
                supply.sequential.add(file.key)
            body = memoryview(bytearray(min(end, reply.end) - reply.start))
            filled = 0
            while filled < len(body):
                self._work.check()
                count = reply.readinto(body[filled:][: 256 << 10])
                if not count:
                    raise TransientError(f"The reply for {file.path} ended early.")
                filled += count
        if self._reader.host != "local":
            self._work.count(len(body))
        return bytes(body[start - reply.start :])
