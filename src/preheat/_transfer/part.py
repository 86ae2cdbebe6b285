"""One file's share of a transfer."""

import threading
from collections import Counter

from preheat._errors import DiscardedError, IntegrityError, warn
from preheat._manifest import Block, File
from preheat._origins import Reader
from preheat._spans import Spans
from preheat._store import Mirror
from preheat._transfer.hashes import Known
from preheat._transfer.layout import Layout
from preheat._transfer.work import Work


class Part:
    def __init__(self, layout: Layout, mirror: Mirror, wanted: Spans, known: Known | None) -> None:
        self.layout = layout
        self.file: File = layout.file
        self.mirror = mirror
        self.wanted = wanted
        """What is missing of it is whole blocks."""
        self.known = known
        self.readers: list[Reader] = []
        """The first is the one in use."""
        self.sequential = False
        """The reader ignores `Range`, so one request at a time sweeps up all that is missing."""
        self.sweeping = threading.Lock()
        self.mode_changes = 0
        self.mismatches: Counter[int] = Counter()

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
        return not self.mirror.complete or bool(ledger.unproven(ledger.present))

    def overrule(self, got: Block | None, work: Work) -> None:
        """The origin keeps giving this block against its known digest, or the file fails as one."""
        if (known := self.known) is None:
            return
        if known.may_be_left_over and not known.bound and self.needs_whole_file_check:
            self.known = None
            warn(
                f"{self.file.path} does not match {known.name}, which may be left over from an "
                "older file. The origin's own hash will decide."
            )
            return
        try:
            known.overrule(self.layout, got, work)
        except IntegrityError:
            if known.may_be_left_over and known.bound:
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
