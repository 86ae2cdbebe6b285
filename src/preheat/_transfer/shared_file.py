"""A file whose pieces a swarm shares out: it says when each is to be fetched, and from whom."""

import copy
from collections.abc import Callable, Mapping

from preheat._errors import ChangedError, Error
from preheat._manifest import MANIFEST_VERSION, Block, Level, Manifest
from preheat._origins import Reader
from preheat._spans import Span, Spans
from preheat._transfer.digests import Digests
from preheat._transfer.guard import Guard
from preheat._transfer.host_queue import queue_for
from preheat._transfer.open_files import FileState
from preheat._transfer.readers import READER_ERRORS
from preheat._transfer.request import RangeRequest, RequestOwner
from preheat._transfer.wanted_file import WantedFile


class SharedFile:
    """One file of a transfer, as the swarm sees it. Any thread may use it."""

    def __init__(self, transfer: RequestOwner, wanted: WantedFile, order: list[Span]) -> None:
        self.transfer, self._wanted = transfer, wanted
        self.file, self.edges, self.call = wanted.file, wanted.layout.edges, transfer.call
        self.order = order
        """The missing spans, in the order in which they are wanted."""
        self.state = FileState(self.file.size, wanted.mirror)
        self.is_kept = wanted.mirror is wanted.stored
        self.will_be_whole = wanted.will_be_whole
        self.on_change: Callable[[], object] = lambda: None
        """Called when a piece has come, and when the transfer stops."""
        self.fail, self.warn_once = transfer.fail, transfer.readers.warn_once

    @property
    def is_stopped(self) -> bool:
        return self.transfer.stopped

    @property
    def lacks(self) -> Spans:
        return Spans(self.order) - self.state.present

    @property
    def connections(self) -> int:
        """How many its own reader is worth."""
        reader = self._wanted.choose(*self.order[0])[0]
        return queue_for(reader.host).connections if reader else 1

    def fetch(self, span: Span, on_failure: Callable[[Error], object]) -> "PieceFetch":
        """From the file's own readers."""
        return PieceFetch(self, self._wanted, span, on_failure, is_last_resort=True)

    def fetch_from(
        self,
        reader: Reader,
        told: Mapping[int, Block],
        span: Span,
        on_failure: Callable[[Error], object],
    ) -> "PieceFetch":
        """From this reader alone. Once it has replied, `told` has its digests by offset."""
        wanted = copy.copy(self._wanted)
        wanted.readers, wanted.sequential_reader = [reader], None
        wanted.digests = _SenderDigests(self._wanted, told)
        return PieceFetch(self, wanted, span, on_failure, is_last_resort=False)

    def delegate(self, is_delegated: bool) -> None:
        """Say whether another process is filling the same mirror. No hash is begun meanwhile."""
        self._wanted.is_delegated = is_delegated
        self.transfer.advanced()

    def refresh(self) -> None:
        """Take in what that process has stored."""
        before = self.state.present.size
        with self.transfer.guard:
            self._wanted.mirror.refresh()
            self._wanted.raise_if_condemned()
        if more := self.state.present.size - before:
            self.call.count(more)
            self.transfer.advanced()

    def release(self) -> None:
        """The swarm gives it back: what is missing is fetched as if there were none."""
        for span in self.lacks:
            self.transfer.submit(RangeRequest(self.transfer, self._wanted, *span, 0))


class _SenderDigests(Digests):
    """Those that are known already, or else the ones that came with a piece."""

    def __init__(self, wanted: WantedFile, told: Mapping[int, Block]) -> None:
        super().__init__("a member's digests", Manifest(MANIFEST_VERSION, 0, 0, []), bound=False)
        self._wanted, self._told = wanted, told
        self._will_hash = bool(wanted.layout.checksums) and wanted.will_be_whole

    def get(self, offset: int, size: int) -> Block | None:
        digests, told = self._wanted.digests, self._told.get(offset)
        known = digests.get(offset, size) if digests else None
        if known and known.level == Level.PUBLISHED and not (digests and digests.is_hearsay):
            return known
        if told and told.size == size and (known is None or not known.level):
            known = told
        # A member's word is not taken for what the origin's own hash is about to show.
        return (
            Block(offset, size, known.digest, Level.FIRST_USE)
            if known and self._will_hash
            else known
        )


class PieceFetch:
    """The requests for one span. They can be stopped, or fail, while their transfer goes on."""

    def __init__(
        self,
        shared: SharedFile,
        wanted: WantedFile,
        span: Span,
        on_failure: Callable[[Error], object],
        *,
        is_last_resort: bool,
    ) -> None:
        self._shared, self._span, self._transfer = shared, span, (transfer := shared.transfer)
        self._on_failure, self._is_last_resort = on_failure, is_last_resort
        self.call, self.readers, self.running = transfer.call, transfer.readers, transfer.running
        self.gives_way = transfer.gives_way
        self.guard = Guard(transfer.guard)
        self._has_received = is_last_resort and transfer.has_received
        request = RangeRequest(self, wanted, *span, 0)
        request.position = queue_for(request.choose()[0].host).clock + span[1] - span[0]
        self.submit(request)

    def stop(self) -> None:
        self.guard.close()
        for request in list(self.running):
            if request.owner is self:
                request.abort()

    # What follows makes it a `RequestOwner`.

    @property
    def has_received(self) -> bool:
        return self._has_received

    @has_received.setter
    def has_received(self, value: bool) -> None:
        """A neighbour's bytes are no reason for patience with an origin that has never worked."""
        self._has_received = value
        self._transfer.has_received |= value and self._is_last_resort

    @property
    def stopped(self) -> bool:
        return self.guard.closed or self._transfer.stopped

    def submit(self, request: RangeRequest, delay: float = 0.0) -> None:
        if not self.stopped:
            self._transfer.submit(request, delay)

    def advanced(self) -> None:
        self._transfer.advanced()
        if self._shared.state.has(*self._span):
            self._shared.on_change()

    def fail(self, error: BaseException) -> None:
        if isinstance(error, READER_ERRORS) and not isinstance(error, ChangedError):
            self._give_up(error)
        elif not self.stopped:
            self._transfer.fail(error)

    def pass_over(self, file: WantedFile, reader: Reader, error: Error) -> bool:
        if self._is_last_resort and not self.stopped:
            return self._transfer.pass_over(file, reader, error)
        self._give_up(error)
        return True

    def _give_up(self, error: Error) -> None:
        if not self.stopped:
            self.stop()
            self._on_failure(error)
