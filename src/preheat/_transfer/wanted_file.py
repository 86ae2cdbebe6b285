"""One file's share of a fetch, from the look at what the store has to the last block."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence

from preheat._errors import DiscardedError, IntegrityError, warn
from preheat._manifest import Block, File, Level
from preheat._origins import Reader
from preheat._spans import Spans
from preheat._store import LocalMirror, Mirror, StoredFile
from preheat._transfer.call import CallContext
from preheat._transfer.digests import Digests
from preheat._transfer.filehash import Crc
from preheat._transfer.layout import Layout, Want
from preheat._transfer.open_files import OpenFiles
from preheat._transfer.readers import PartialReader


class WantedFile:
    """What a call wants of a file, what the store has of it, and where the rest is to go."""

    mirror: Mirror
    """The sink: `stored` itself, or memory. It is set once the store has said what it keeps."""

    def __init__(self, want: Want, digests: Digests | None, open_files: OpenFiles) -> None:
        self.layout: Layout = want.layout
        self.file: File = want.layout.file
        self.spans, self.digests, self._open = want.spans, digests, open_files
        self.stored: StoredFile | None = None
        self.admitted = Spans()
        """The part of `lacks` that the store has room for."""
        self.wanted = Spans()
        """All that the mirror is to hold. What is missing of it is whole blocks."""
        self._readers: list[tuple[Reader, Callable[[File], Spans] | None]] = []
        self.sequential_reader: Reader | None = None
        """A reader that ignores `Range`: one request at a time takes all that is missing."""
        self.sequential_turn = threading.Lock()
        self.crc: Crc | None = None
        """The whole file's, if one is being taken. Requests then take those of their own parts."""
        self.part_crcs: dict[int, Crc] = {}
        """By offset, each of whole blocks that were all marked."""
        self.is_delegated = False
        """Another process is filling the same mirror, and will hash it."""
        self.mode_changes = 0
        self.mismatches: Counter[int] = Counter()

    # Before the transfer: what the store has.

    @property
    def in_store(self) -> Spans:
        return self.stored.ledger.present if self.stored else Spans()

    @property
    def lacks(self) -> Spans:
        """The blocks to fetch. If they leave only padding, that too, so the file can be hashed."""
        layout, present = self.layout, self.in_store
        lacks = self.spans - present
        if not lacks:
            return lacks
        lacks = Spans(layout.widen(*span) for span in lacks) - present
        rest = Spans([(len(layout.head), layout.file.size)]) - (lacks | present)
        return lacks | rest if layout.is_padding(rest) else lacks

    def audit(self, call: CallContext, *, verify: bool, offline: bool) -> None:
        """Open what the store has, and leave in it no wanted block that is known to be wrong."""
        self.stored = stored = self._open.take(self.file)
        spans = self.spans | Spans.first(len(self.layout.head))
        if isinstance(stored, LocalMirror):
            self._require_same_head(stored)
            self._check_in_place(stored, spans, call)
        elif stored is not None:
            wrong = set(stored.damaged(stored.ledger.blocks_in(spans)) if verify else ())
            wrong.update(overruled := self._overruled(stored, spans, offline=offline))
            if not wrong:
                return self._require_same_head(stored)
            stored.keep_only([block for block in stored.ledger.blocks() if block not in wrong])
            if overruled:  # whoever else has the old copy open would go on with those blocks
                stored.discard(condemn=True)
            self.reopen()
            if self.stored is not None and wrong.intersection(self.stored.ledger.blocks()):
                self.stored.close()  # a read-only cache keeps them: do without it
                self.stored = None

    def reopen(self, *, create: bool = False) -> None:
        stored, self.stored = self.stored, None
        if stored is not None:
            stored.close()
        self.stored = self._open.take(self.file, create=create)
        if self.stored is not None:
            self._require_same_head(self.stored)

    def _require_same_head(self, stored: StoredFile) -> None:
        """A header parsed from one generation serves another only if its bytes are the same."""
        layout, size = self.layout, len(self.layout.head)
        if not size or (stored.generation and stored.generation == layout.generation):
            return
        head = stored.read(0, size) if stored.ledger.present.covers(0, size) else None
        if head is None:
            if not stored.begin():
                return
            stored.put(layout.head_blocks(), layout.head)
        elif head != layout.head:
            message = f"The header of {self.file.path} changed in the cache."
            raise DiscardedError(message, key=self.file.key)
        layout.generation = stored.generation

    def _overruled(self, stored: StoredFile, spans: Spans, *, offline: bool) -> list[Block]:
        """The blocks that were taken at first use, and that the digests now show to be wrong."""
        file, digests, handed_out = self.file, self.digests, self._open.handed_out
        if digests is None or not (wrong := digests.judge(stored, spans)):
            return []
        if digests.may_be_left_over and offline:
            raise digests.refusal(file, wrong[0])  # they may be right, and the only copy
        problem = f"What was cached of {file.path} does not match {digests.name}."
        if file.key in handed_out:
            handed_out.discard(file.key)
            stored.denounce(wrong)
            raise IntegrityError(
                f"{problem}\nThe tensors already taken from it may be wrong: load them again."
            )
        warn(f"{problem}\nFetching it again. Tensors loaded from it earlier may be wrong.")
        if wrong[0].offset < len(self.layout.head):
            stored.discard(condemn=True)
            raise DiscardedError(problem, key=file.key)
        return wrong

    def _check_in_place(self, mirror: LocalMirror, spans: Spans, call: CallContext) -> None:
        """A local file has no ledger, so the wanted blocks are hashed on each load."""
        if (digests := self.digests) is None:
            return
        blocks = [b for b in digests.blocks.values() if spans.within(b.offset, b.offset + b.size)]
        if wrong := mirror.damaged(blocks):
            digests.overrule(self.layout, mirror.digest(wrong[0]), call)
        else:
            mirror.vouch(Spans.of(blocks), Level.PUBLISHED)

    # During it: what is missing, and who has it.

    @property
    def missing(self) -> Spans:
        return self.wanted - self.mirror.ledger.present

    @property
    def will_be_whole(self) -> bool:
        return (self.wanted | self.mirror.ledger.present).covers(0, self.file.size)

    @property
    def needs_whole_file_check(self) -> bool:
        """Whether the whole file will have been seen, with some of it not yet confirmed."""
        ledger = self.mirror.ledger
        if not self.layout.checksums or not self.will_be_whole:
            return False
        if isinstance(self.mirror, LocalMirror) and self.digests and self.digests.bound:
            return False  # the wanted blocks have been checked in place
        return not self.mirror.complete or bool(ledger.unproven(ledger.present))

    @property
    def readers(self) -> list[Reader]:
        """Those that are still in use, the best first."""
        return [reader for reader, _ in self._readers]

    @readers.setter
    def readers(self, readers: Sequence[Reader]) -> None:
        self._readers = [
            (r, r.available if isinstance(r, PartialReader) else None) for r in readers
        ]

    def choose(self, start: int, end: int) -> tuple[Reader | None, int]:
        """The best reader that has the block at `start`, and how far it stays the best."""
        for reader, available in self._readers:
            if available is None:
                return reader, end
            if has := available(self.file).within(start, end):
                if has[0][0] == start:
                    return reader, has[0][1]
                end = has[0][0]
        return None, end

    def overrule(self, got: Block | None, call: CallContext) -> None:
        """The origin keeps giving this block against its digest, or the file fails them as one."""
        if (digests := self.digests) is None:
            return
        if digests.may_be_left_over and not digests.bound and self.needs_whole_file_check:
            self.digests = None
            warn(
                f"{self.file.path} does not match {digests.name}, which may be left over from an "
                "older file. The origin's own hash will decide."
            )
            return
        try:
            digests.overrule(self.layout, got, call)
        except IntegrityError:
            if digests.may_be_left_over and digests.bound:
                self.mirror.discard(condemn=True)  # blocks taken on trust may be an older file's
            raise

    def raise_if_condemned(self) -> None:
        if self.mirror.ledger.condemned:
            self.mirror.discard(condemn=True)
            raise DiscardedError(
                f"The cached copy of {self.file.path} was discarded: it failed its hash, was cut "
                "short, or came with different bytes twice. Load it again.",
                key=self.file.key,
            )
