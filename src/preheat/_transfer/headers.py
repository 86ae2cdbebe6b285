"""Reads a weights file's header: from the store, or else by as few small requests as it takes."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator

from preheat import _formats
from preheat._errors import FormatError, NotCachedError
from preheat._manifest import MAX_HEADER_SIZE, Block, File, Header, Level
from preheat._origins import Reader
from preheat._store import Mirror, StoredFile
from preheat._transfer import retry
from preheat._transfer.call import CallContext
from preheat._transfer.digests import Digests
from preheat._transfer.layout import Layout
from preheat._transfer.readers import READER_ERRORS, Readers

_TURN_WAIT = 2.0  # a header is small: after this, fetching it twice is cheaper than waiting
_POLL = 0.005


def stored_layout(stored: StoredFile, file: File) -> Layout | None:
    reach = stored.ledger.present.reach(0)
    if not reach and file.size:
        return None
    data = b""

    def need(size: int) -> bytes:
        nonlocal data
        end = min(max(size, _formats.probe_size(file.size)), reach)
        if end > len(data):
            more = stored.read(len(data), end)
            if more is None:
                raise NotCachedError
            data += more
        # A parser may ask for more than the header, which is all that has to be present.
        return data.ljust(size, b"\0")

    try:
        header = _formats.parse_header(file.path, file.size, need)
        if header.size > reach or _has_rotted(stored, header.size):
            return None
        layout = Layout(file, header, need(header.size)[: header.size])
    except NotCachedError:
        return None
    except FormatError:
        if not _has_rotted(stored, len(data)) and stored.complete:
            raise
        return None
    layout.generation, layout.head_level = stored.generation, stored.ledger.level(0, header.size)
    return layout


def _has_rotted(stored: StoredFile, size: int) -> bool:
    """A header is small and decides what every other byte means, so it is hashed on each use."""
    if wrong := stored.damaged(stored.ledger.blocks(0, size)):
        stored.denounce(wrong)
    return bool(wrong)


class HeaderFetch:
    """Gets one file's header into the store. It is kept only once `check` has passed it."""

    def __init__(
        self,
        file: File,
        readers: Readers,
        digests: Digests | None,
        call: CallContext,
        check: Callable[[Header], None],
    ) -> None:
        self._file, self._readers, self._digests = file, readers, digests
        self._call, self._check = call, check
        self._data = b""
        """What the last reading got."""

    def layout(self, stored: StoredFile | None, readers: list[Reader]) -> Layout:
        with self._turn(stored):
            if stored and (layout := stored_layout(stored, self._file)):
                self._check(layout.header)  # type: ignore[arg-type]
                return layout
            layout = self._from_any(readers)
            if stored is not None and stored.begin():
                stored.put(layout.head_blocks(), layout.head)
                layout.generation = stored.generation
            return layout

    @contextlib.contextmanager
    def _turn(self, stored: StoredFile | None) -> Iterator[None]:
        """Let one of those who want a header fetch it."""
        if not isinstance(stored, Mirror):
            yield
            return
        deadline = time.monotonic() + _TURN_WAIT
        while not (held := stored.claim(0, 1)) and time.monotonic() < deadline:
            self._call.sleep(_POLL)
        try:
            stored.refresh()
            yield
        finally:
            if held:
                stored.release(0, 1)

    def _from_any(self, readers: list[Reader]) -> Layout:
        for reader, successor in itertools.pairwise(readers):
            try:
                layout, wrong = self._read(reader, last=False)
                if not wrong:
                    return layout
                raise FormatError(f"It sent a wrong header for {self._file.path}.")
            except (*READER_ERRORS, FormatError) as error:
                self._readers.passed_over(reader, successor, error)
        # One that looks wrong may have been damaged on the way: it is believed when read again.
        seen: list[bytes] = []
        while True:
            try:
                layout, wrong = self._read(readers[-1], last=True)
            except FormatError:
                if self._data in seen or len(seen) >= retry.MISMATCHES:
                    raise
            else:
                if not (wrong or _is_odd(layout)):
                    return layout
                times = seen.count(self._data) + 1
                if times >= retry.MISMATCHES or len(seen) >= 2 * retry.MISMATCHES:
                    if self._digests is not None and wrong:
                        self._digests.overrule(layout, wrong, self._call)
                    return layout
            seen.append(self._data)

    def _read(self, reader: Reader, *, last: bool) -> tuple[Layout, Block | None]:
        """One reading, and its first block that fails. Only the `last` reader is asked twice."""
        file, digests, readers = self._file, self._digests, self._readers
        first = _formats.probe_size(file.size)
        if digests is not None and digests.manifest.header_size:
            first = min(digests.manifest.header_size, file.size, MAX_HEADER_SIZE)
        is_all = digests is not None and digests.bound and digests.manifest.header_size > 0
        self._data = b""

        def need(size: int) -> bytes:
            while (at := len(self._data)) < (end := first if is_all else max(size, first)):
                if last:
                    self._data += readers.read(reader, file, at, end, self._call)
                else:
                    self._data += b"".join(readers.chunks(reader, file, at, end, self._call))
            return self._data.ljust(size, b"\0")  # a parser may ask for more than the header

        header = _formats.parse_header(file.path, file.size, need)
        if is_all and header.size > first:
            is_all = False
            header = _formats.parse_header(file.path, file.size, need)
        self._check(header)
        layout = Layout(file, header, need(header.size)[: header.size])
        if digests is None:
            return layout, None
        pairs = [(block, digests.blocks.get(block.offset)) for block in layout.head_blocks()]
        if not (wrong := next((b for b, e in pairs if e and e.digest != b.digest), None)):
            levels = (e.level if e else Level.FIRST_USE for _, e in pairs)
            layout.head_level = min(levels, default=Level.FIRST_USE)
        return layout, wrong


def _is_odd(layout: Layout) -> bool:
    """Whether a header that parses has a sign of damage: an unknown dtype, or stale hashes."""
    dtypes = {tensor.dtype for tensor in layout.tensors if not tensor.raw}
    is_stale = layout.header is not None and layout.header.stale_hashes
    return is_stale or not dtypes <= _formats.BITS.keys()
