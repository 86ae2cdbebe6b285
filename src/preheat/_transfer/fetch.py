"""Makes some spans of some files present: from the store where it can, else by a transfer."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from preheat._errors import DiscardedError, StoreError
from preheat._manifest import BLOCK_SIZE, Block
from preheat._spans import Spans
from preheat._store import DiskStore, Holding, Mirror, PassingMirror, copy_blocks
from preheat._store.ledger import runs
from preheat._store.mirror import AnonymousMirror
from preheat._system import disk
from preheat._system.machine import cores
from preheat._system.threads import parallel
from preheat._transfer.admission import admit
from preheat._transfer.audit import audit
from preheat._transfer.copies import prove_copies
from preheat._transfer.entry import Entry
from preheat._transfer.hashes import Known
from preheat._transfer.layout import Layout
from preheat._transfer.part import Part
from preheat._transfer.supply import Supply
from preheat._transfer.transfer import Transfer
from preheat._transfer.work import Work

_COPY_STEP = 8 * BLOCK_SIZE  # between looks at whether the call was cancelled


class Want(NamedTuple):
    layout: Layout
    spans: Spans
    known: Known | None = None


class Fetch:
    """A context manager. Entering starts the work; leaving stops it and closes the mirrors.

    `order` lists spans that are wanted in that order. With `keep`, what does not fit in the store
    is refused, where otherwise it passes through memory. Eviction spares `spare` (by file key) as
    well as `wants`. Small side files are not `budgeted`: the budget is settled after the call.
    With `passing`, the store is read but given nothing.
    """

    def __init__(
        self,
        supply: Supply,
        wants: Sequence[Want],
        work: Work,
        *,
        order: Sequence[tuple[Layout, int, int]] = (),
        verify: bool = False,
        keep: bool = False,
        spare: Mapping[str, Spans] | None = None,
        budgeted: bool = True,
        passing: bool = False,
    ) -> None:
        self._supply, self._work, self._order = supply, work, order
        self._verify, self._keep, self._budgeted = verify, keep, budgeted
        self._passing = passing
        self._spare = {**{w.layout.file.key: w.spans for w in wants}, **(spare or {})}
        self._entries = [Entry(*want) for want in wants]
        self._size = sum(want.spans.size for want in wants)
        self._parts: dict[Layout, Part] = {}
        self._transfer: Transfer | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def mirror(self, layout: Layout) -> Mirror:
        return self._parts[layout].mirror

    def wait_for(self, layout: Layout, start: int, end: int) -> None:
        """Until these bytes are present. They are provisional until `wait` returns."""
        present = self.mirror(layout).ledger.present
        if self._transfer is not None:
            self._transfer.wait(lambda: present.covers(start, end))

    def wait(self) -> None:
        """Until every wanted byte is present and every hash has passed."""
        if self._transfer is not None:
            self._transfer.wait()
            for part in self._parts.values():
                part.mirror.refresh()
                part.raise_if_condemned()

    def _start(self) -> None:
        supply, entries = self._supply, self._entries
        self._stack.callback(self._give_back)
        for entry in entries:
            self._work.check()
            entry.holding = supply.take(entry.layout.file)
            audit(supply, entry, self._work, verify=self._verify)
        cached = [(entry.spans & entry.present).size for entry in entries]
        if lacking := [entry for entry in entries if entry.lacks]:
            if supply.offline:
                for entry in lacking:
                    if not (entry.known and entry.known.bound) and entry.layout.file.size:
                        supply.readers(entry.layout.file)
            if not self._passing:
                spare = self._spare if self._budgeted else None
                self._stack.enter_context(supply.store.lease(self._spare))
                admit(supply, entries, spare, keep=self._keep)
        for entry, size in zip(entries, cached, strict=True):
            self._parts[entry.layout] = part = self._part(entry)
            spans, present = entry.spans, part.mirror.ledger.present
            self._work.track(lambda s=spans, p=present: (s & p).size, size)  # type: ignore[misc]
        supply.ask_checksums(
            (p.layout for p in self._parts.values() if p.missing and p.will_be_whole), self._work
        )
        for entry in entries:
            self._restore(entry)
            if entry.known is not None and entry.known.failure:
                self._parts[entry.layout].overrule(None, self._work)
        self._reuse()
        parts = [p for p in self._parts.values() if p.missing or p.needs_whole_file_check]
        if parts:
            for part in parts:
                part.readers = supply.readers(part.file) if part.missing else []
                part.sequential = part.file.key in supply.sequential
            prove_copies(parts, self._work)
            self._transfer = Transfer(supply, parts, self._work)
            self._stack.callback(self._transfer.stop)
            order = [(self._parts[layout], start, end) for layout, start, end in self._order]
            self._transfer.start([item for item in order if item[0].readers])

    def _give_back(self) -> None:
        for entry in self._entries:
            holding, entry.holding = entry.holding, None
            self._supply.give(holding)

    def _part(self, entry: Entry) -> Part:
        layout, file, holding = entry.layout, entry.layout.file, entry.holding
        if isinstance(holding, Mirror) and not entry.lacks - entry.admitted:
            return Part(layout, holding, entry.spans | entry.admitted, entry.known)
        store = self._supply.store
        if (
            isinstance(store, DiskStore)
            and not store.writable
            and entry.lacks
            and not self._passing
        ):
            problem = store.unwritable
            if self._keep:
                raise StoreError(f"{problem}. Set PREHEAT_CACHE to a folder that can.")
            self._supply.warn_once("read-only", f"{problem}: going through memory.")
        # A server sends its windows, which are small, by their descriptors.
        has_file = self._passing or disk.fits_memory_file(self._size)
        mirror = (PassingMirror if has_file else AnonymousMirror)(file.key, file.size, holding)
        self._stack.callback(mirror.close)
        if layout.head:
            mirror.put(layout.head_blocks(), layout.head)
        wanted = Spans(layout.widen(*span) for span in entry.spans) | entry.lacks
        return Part(layout, mirror, wanted, entry.known)

    def _restore(self, entry: Entry) -> None:
        """Bring what the store has of a file that goes through memory."""
        part, holding = self._parts[entry.layout], entry.holding
        if isinstance(part.mirror, PassingMirror) and holding is not None:
            blocks = holding.ledger.blocks_in(part.wanted | part.mirror.ledger.present)
            self._copy(holding, part.mirror, [(block.offset, block) for block in blocks])
            if part.mirror.ledger.condemned:
                part.mirror.discard(condemn=True)
                raise DiscardedError(f"{part.file.path} changed in the cache.", key=part.file.key)
            lost = holding.ledger.present - part.mirror.ledger.present
            part.mirror.keep = entry.admitted | (lost if holding.begin() else Spans())

    def _reuse(self) -> None:
        """Take blocks whose digests are bound from wherever else the store has them."""
        needs: dict[bytes, list[tuple[Part, Block]]] = {}
        for part in self._parts.values():
            if part.known and part.known.bound and (missing := part.missing):
                for block in part.known.blocks.values():
                    if missing.covers(block.offset, block.offset + block.size):
                        needs.setdefault(block.digest, []).append((part, block))
        store = self._supply.store
        for key, (size, blocks) in store.find(set(needs)).items() if needs else ():
            copies: dict[Part, dict[int, tuple[int, Block]]] = {}
            for found in blocks:
                for part, block in needs[found.digest]:
                    if not part.mirror.ledger.present.covers(block.offset, block.offset + 1):
                        copies.setdefault(part, {})[block.offset] = (found.offset, block)
            if copies and (source := store.hold(key, size)) is not None:
                with contextlib.closing(source):
                    for part, pairs in copies.items():
                        self._copy(source, part.mirror, [pairs[at] for at in sorted(pairs)])

    def _copy(self, source: Holding, target: Mirror, pairs: list[tuple[int, Block]]) -> None:
        offsets = {block.offset: offset for offset, block in pairs}
        groups = list(runs(block for _, block in pairs))
        step = cores() * _COPY_STEP // BLOCK_SIZE
        for first in range(0, len(groups), step):
            self._work.tick()
            parallel(
                lambda run: copy_blocks(source, target, [(offsets[b.offset], b) for b in run]),
                groups[first : first + step],
                cores(),
            )
