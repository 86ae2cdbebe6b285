"""The one way to a snapshot's bytes."""

import contextlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from preheat import _formats
from preheat._errors import (
    DiscardedError,
    NotCachedError,
    StoreError,
)
from preheat._manifest import Block, File, Header, Snapshot
from preheat._origins import LocalOrigin, Reader
from preheat._spans import Spans
from preheat._store import DiskMirror, DiskStore, FileStore, Lag, Mirror
from preheat._system.threads import parallel
from preheat._transfer import headers, retry, scan
from preheat._transfer.admission import Admission, SpaceBudget
from preheat._transfer.call import CallContext
from preheat._transfer.digests import Digests
from preheat._transfer.fetch import Fetch, Keep
from preheat._transfer.filehash import FileHashes
from preheat._transfer.judging import judge_again
from preheat._transfer.layout import Layout, Want, batches, spans_by_key, spans_of
from preheat._transfer.linking import CopyLinker, FindCopy
from preheat._transfer.manifests import ManifestFinder
from preheat._transfer.open_files import FileBytes, FileState, OpenFiles
from preheat._transfer.readers import READER_ERRORS, Peers, Readers
from preheat._transfer.small_files import parse_small_file
from preheat._transfer.wanted_file import WantedFile

T = TypeVar("T")

SMALL_READS = 16
"""How many headers to ask for at once. They cost only round trips, and hubs take this calmly."""


class SnapshotContent:
    """A snapshot's files: what is here of each, and how to get and read the rest.

    Any thread may use it. It keeps files open between calls, and opens them again after `close`.
    """

    def __init__(
        self,
        store: FileStore,
        snapshot: Snapshot,
        origin: Reader,
        *,
        copies: Callable[[File], Sequence[Reader]] = lambda file: (),
        linkable: FindCopy = lambda file: None,
        peers: Peers | None = None,
        budget: SpaceBudget | None = None,
        offline: bool = False,
        trust_unbound: bool = False,
        peek: bool = False,
    ) -> None:
        """With `peek`, the store's word is taken unchecked: count such bytes, never use them."""
        self.snapshot, self.trust_unbound, self.peek = snapshot, trust_unbound, peek
        self.files = {file.path: file for file in snapshot.files}
        self.local = origin.path if isinstance(origin, LocalOrigin) else None
        """For a local source, where each file lies. Such files never enter the store."""
        self.readers = Readers(snapshot, origin, copies, peers, offline)
        self._store, self._open = store, OpenFiles(store, self.local, peek=peek)
        self.handed_out = self._open.handed_out
        """Keys of the files from which tensors have been handed out."""
        self._admission = Admission(store, budget, snapshot.name)
        self._linker = CopyLinker(self._open, linkable)
        self._manifests = ManifestFinder(
            self.files,
            self.readers,
            self._open,
            lambda file, call: self.parse(file, call, _formats.parse_manifest),
            trust_unbound=trust_unbound,
        )

    def through(self, peers: Peers) -> "SnapshotContent":
        """The same, but these are asked before the origin."""
        return SnapshotContent(
            self._store,
            self.snapshot,
            self.readers.origin,
            copies=self.readers.copies,
            linkable=self._linker.find,
            peers=peers,
            budget=self.budget,
            offline=self.readers.offline,
            trust_unbound=self.trust_unbound,
        )

    def close(self) -> None:
        self._open.close()

    @property
    def budget(self) -> SpaceBudget | None:
        return self._admission.budget

    @property
    def keeps_files(self) -> bool:
        """Whether what is fetched can be kept as a file that other programs could open."""
        return self.local is None and isinstance(self._store, DiskStore) and self._store.writable

    @property
    def may_use_memory(self) -> bool:
        """Whether bytes might have to go through memory."""
        return self.local is None and not (self.keeps_files and self.budget is None)

    # What is here.

    def state(self, file: File, *, checked: bool = True) -> FileState:
        """Unless it is `checked`, it is the store's word alone, and nothing is hashed or mended."""
        if checked or self.local:
            return self._open.state(file)
        if stored := self._store.peek(file.key, file.size):
            stored.close()
        return FileState(file.size, stored)

    def read(self, file: File) -> FileBytes | None:
        """What can be read of a file now, open for as long as the caller keeps it."""
        stored = self._open.take(file)
        if isinstance(stored, Mirror):
            return FileBytes(stored)
        self._open.give_back(stored)
        return None

    def path(self, file: File) -> Path | None:
        """Where the disk has all of a file that `fill` has stored. None if it is empty."""
        if not file.size:
            return None
        if mirror := self._store.peek(file.key, file.size):
            mirror.close()
        if not isinstance(mirror, DiskMirror) or not mirror.complete or mirror.ledger.condemned:
            raise StoreError(f"{file.path} was removed from the cache just now. Try again.")
        return mirror.path

    # Getting the rest.

    def fetch(
        self,
        wants: Sequence[Want],
        call: CallContext,
        *,
        keep: Keep = Keep.WHAT_FITS,
        lag: Lag = Lag.BOUNDED,
        order: Sequence[tuple[Layout, int, int]] = (),
        verify: bool = False,
        spare: Mapping[str, Spans] | None = None,
        digests: Mapping[Layout, Digests] | None = None,
    ) -> Fetch:
        """Start making one of `batches` readable, the spans of `order` first and in that order.

        Eviction spares `spare`, by file key, as well as `wants`. `verify` hashes again what is
        here. Blocks are checked against the best digests that can be found, or else `digests`.
        """
        if keep is not Keep.NOTHING:
            self._linker.link(wants, call)
        if digests is None:
            threads = SMALL_READS if self._manifests.may_ask(w.layout.file for w in wants) else 1
            found = parallel(lambda want: self._manifests.of_want(want, call), wants, threads)
        else:
            found = [digests.get(want.layout) for want in wants]
        files = [WantedFile(*pair, self._open) for pair in zip(wants, found, strict=True)]
        fetch, spare = Fetch(files, self.readers, self._open, call), dict(spare or {})
        try:
            fetch.start(
                self._admission,
                spans_by_key(wants) | spare,
                keep=keep,
                lag=lag,
                order=order,
                verify=verify,
            )
        except BaseException:
            fetch.close()
            raise
        return fetch

    def expect(self, wants: Sequence[Want], call: CallContext) -> None:
        """Begin a call of several fetches. It is refused now if the disk has no room for it."""
        call.expect(sum(want.spans.size for want in wants))
        if len(wants) > 1:  # one is one fetch, which checks for itself
            self.check_disk(wants)

    def check_disk(self, wants: Iterable[Want]) -> None:
        """Raise if the disk could not take what is missing of these."""
        if not (self.local or self.readers.offline):
            self._admission.check_disk(w for w in wants if not self._linker.is_free(w.layout.file))

    def check_room(self, spans: Mapping[str, Spans], extra: int = 0) -> None:
        """Raise if the budget could never keep these, by file key, and `extra` bytes."""
        if self.budget is not None:
            files = (file for file in self.snapshot.files if file.key in spans)
            free = {file.key for file in files if self._linker.is_free(file)}
            self.budget.check({key: spans[key] for key in spans.keys() - free}, extra)

    def fill(
        self,
        wants: Sequence[Want],
        call: CallContext,
        *,
        verify: bool = False,
        sparing: Mapping[str, Spans] | None = None,
    ) -> None:
        """Have the store keep all of this, through a power cut too. It evicts none of `sparing`."""
        self.check_room(spare := spans_by_key(wants))
        self.expect(wants, call)
        for key, spans in (sparing or {}).items():
            spare[key] = spare[key] | spans if key in spare else spans
        for batch in batches(wants):
            with self.fetch(
                batch, call, keep=Keep.ALL, lag=Lag.NONE, verify=verify, spare=spare
            ) as fetch:
                fetch.start_writing()
                fetch.wait()
                fetch.sync()

    def put(
        self,
        layout: Layout,
        blocks: Sequence[Block],
        checked: Iterable[tuple[Block, bytes | bytearray | memoryview]],
    ) -> None:
        """Make room for `blocks`, and keep those that come. The caller has seen their digests."""
        want = Want(layout, Spans.of(blocks))
        file, spare = WantedFile(want, None, self._open), spans_of([layout.file])
        try:
            with self._store.lease(spare):
                file.reopen()
                self._admission.admit([file], spare, keep=True)
                for block, data in checked:
                    if file.stored is None or not file.stored.begin():
                        raise StoreError(f"The cache's copy of {file.file.path} cannot be written.")
                    if not file.in_store.covers(block.offset, block.offset + block.size):
                        file.stored.put([block], memoryview(data))
        finally:
            self._open.give_back(file.stored)

    def scan(
        self,
        wants: Sequence[Want],
        call: CallContext,
        *,
        whole_tensors: bool = False,
        early: bool = False,
        digests: Mapping[Layout, Digests] | None = None,
    ) -> Generator[scan.Window, None, None]:
        """These bytes in order, a window at a time, in bounded memory. The store is given none.

        A file that is wanted but for its header and padding comes whole, and is checked at its
        end. With `whole_tensors`, no window ends inside a tensor. An `early` window comes as its
        bytes start to arrive: the caller waits for each part, and checks any whole file itself.
        """
        return scan.scan(
            wants,
            call,
            lambda want: self.fetch([want], call, keep=Keep.NOTHING, digests=digests),
            self.readers,
            self._open,
            whole_tensors=whole_tensors,
            early=early,
        )

    def parse(self, file: File, call: CallContext, parser: Callable[[str, bytes], T]) -> T:
        """A small file, whole and parsed. One that does not parse is not kept."""
        return self.restarting(
            lambda: parse_small_file(file, parser, self.readers, self._open, self._admission, call)
        )

    def layout(
        self, file: File, call: CallContext, check: Callable[[Header], None] = lambda header: None
    ) -> Layout:
        """A weights file's layout. A fetched header is kept only once `check` has passed it."""
        if layout := self.cached_layout(file):
            check(layout.header)  # type: ignore[arg-type]
            return layout
        readers, digests = self.readers.of(file), self.digests(file, call)
        with self._open.using(file, create=True) as stored:
            header = headers.HeaderFetch(file, self.readers, digests, call, check)
            return header.layout(stored, readers)

    def cached_layout(self, file: File) -> Layout | None:
        """A weights file's layout, if its header is here."""
        with self._open.using(file) as stored:
            return headers.stored_layout(stored, file) if stored else None

    def sample(self, file: File, start: int, end: int, call: CallContext) -> bytes | None:
        """A few bytes, unchecked and not kept. None where they cannot be had by themselves."""
        with contextlib.suppress(NotCachedError):
            for reader in self.readers.of(file):
                # Where `Range` is ignored, they cost all that lies before them.
                with contextlib.suppress(*READER_ERRORS):  # a member may have only the header
                    if file.key not in self.readers.sequential:
                        return self.readers.read(reader, file, start, end, call)
        return None

    # How far to believe it.

    def digests(self, file: File, call: CallContext) -> Digests | None:
        """From the manifest beside a file, or else as a peer has learnt them."""
        return self._manifests.of_file(file, call)

    def file_hashes(self, layout: Layout, call: CallContext) -> FileHashes | None:
        """To check a whole file that the caller puts together. None if no hash is published."""
        return self.readers.file_hashes(layout, call)

    def proved(self, file: File) -> Digests | None:
        """Those that a peer has confirmed, which overrule what was taken at first use."""
        peers = self.readers.peers_for(file)
        return peers.proved(file) if peers else None

    def judge_again(self, layout: Layout, call: CallContext) -> list[Block]:
        """The blocks that were taken at first use, and fail the best that is known now."""
        if (stored := self._store.peek(layout.file.key, layout.file.size)) is None:
            return []
        with contextlib.closing(stored):
            return judge_again(stored, layout, self.readers, self._manifests, call)

    def condemn(self, file: File) -> None:
        """Some of what is here of a file is wrong: no one is to use any of it."""
        self._open.condemn(file)

    def distrust(self, file: File, spans: Spans) -> None:
        """These bytes may be wrong. Unless they are proved or an only copy, condemn the file."""
        if not (self.local or self.readers.offline) and self.state(file).unproven(spans):
            self.condemn(file)

    def restarting(
        self, action: Callable[[], T], forget: Callable[[DiscardedError], object] | None = None
    ) -> T:
        """Run `action`, and again when a file fails its hash under it, after `forget`."""
        discards = Counter[str]()
        while True:
            try:
                return action()
            except DiscardedError as error:
                self.readers.distrust(error.key)
                if forget is not None:
                    forget(error)
                discards[error.key] += 1
                if discards[error.key] >= retry.MISMATCHES or self.readers.offline:
                    raise
