"""Makes some spans of some files readable: from the store where it can, else by a transfer."""

import contextlib
import enum
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from preheat._errors import DiscardedError, NotCachedError, StoreError, warn
from preheat._manifest import Block
from preheat._origins import FileReader
from preheat._spans import Spans
from preheat._store import DiskStore, Lag, MemoryMirror, Mirror, copy_blocks
from preheat._store.ledger import runs
from preheat._store.mirror import AnonymousMirror
from preheat._system import disk
from preheat._system.machine import cores
from preheat._system.threads import parallel
from preheat._transfer.admission import Admission
from preheat._transfer.call import CallContext
from preheat._transfer.filehash import is_sound_copy
from preheat._transfer.layout import Layout
from preheat._transfer.open_files import FileBytes, OpenFiles
from preheat._transfer.readers import Readers, StoreReader
from preheat._transfer.transfer import Transfer
from preheat._transfer.wanted_file import WantedFile

_COPY_STEP = 8  # blocks a core, between looks at whether the call was cancelled
_WRITE_STEP = 16 << 20


class Keep(enum.Enum):
    """What the store is given of a fetch."""

    ALL = enum.auto()
    """What does not fit is refused."""
    WHAT_FITS = enum.auto()
    """The rest passes through memory."""
    NOTHING = enum.auto()


class Fetch:
    """A fetch under way, which `SnapshotContent.fetch` starts. Closing it stops it."""

    def __init__(
        self,
        files: Sequence[WantedFile],
        readers: Readers,
        open_files: OpenFiles,
        call: CallContext,
    ) -> None:
        self._files = {file.layout: file for file in files}
        self._size = sum(file.spans.size for file in files)
        self._readers, self._open, self._call = readers, open_files, call
        self._bytes: dict[Layout, FileBytes] = {}
        self._transfer: Transfer | None = None
        self._stack = contextlib.ExitStack()
        self._stack.callback(self._let_go)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def __getitem__(self, layout: Layout) -> FileBytes:
        """It closes with the fetch, unless it is shared. It is provisional until `wait` returns."""
        return self._bytes[layout]

    def wait_for(self, layout: Layout, start: int, end: int) -> None:
        """Until these bytes are readable."""
        if self._transfer is not None:
            self._transfer.wait(lambda: self[layout].has(start, end))

    def wait(self) -> None:
        """Until every wanted byte is readable and every hash has passed."""
        if self._transfer is not None:
            self._transfer.wait()
            for file in self._files.values():
                file.mirror.refresh()
                file.raise_if_condemned()

    def start_writing(self) -> None:
        """Send large files to the disk as they arrive. Left to `sync`, that adds half the time."""
        at, files = 0, list(self._files.values())
        while files := [file for file in files if file.file.size > at + _WRITE_STEP]:
            for file in files:
                for span in file.spans.within(at, at + _WRITE_STEP):
                    self.wait_for(file.layout, *span)
                    if (fd := self[file.layout].descriptor(*span)) is not None:
                        disk.start_writing(fd, *span)
            at += _WRITE_STEP

    def sync(self) -> None:
        """Until what is kept would survive a power cut."""
        mirrors = [file.mirror for file in self._files.values() if not file.mirror.is_synced]
        parallel(lambda mirror: mirror.sync(), mirrors, 16)

    def start(
        self,
        admission: Admission,
        spare: Mapping[str, Spans],
        *,
        keep: Keep = Keep.WHAT_FITS,
        lag: Lag = Lag.NONE,
        order: Sequence[tuple[Layout, int, int]] = (),
        verify: bool = False,
        budgeted: bool = True,
    ) -> None:
        """See `SnapshotContent.fetch`. Unless it is `budgeted`, the budget is not asked first."""
        readers, call, files = self._readers, self._call, list(self._files.values())
        for file in files:
            call.check()
            file.audit(call, verify=verify, offline=readers.offline)
        cached = [(file.spans & file.in_store).size for file in files]
        if lacking := [file for file in files if file.lacks]:
            for file in lacking if readers.offline else ():
                if not (file.digests and file.digests.bound):
                    readers.of(file.file)  # which raises, before anything is evicted
            if keep is not Keep.NOTHING:
                self._stack.enter_context(self._open.store.lease(spare))
                admission.admit(files, spare if budgeted else None, keep=keep is Keep.ALL)
        for file, size in zip(files, cached, strict=True):
            self._choose_sink(file, keep, lag)
            self._bytes[file.layout] = FileBytes(file.mirror)
            spans, present = file.spans, file.mirror.ledger.present
            call.track(lambda s=spans, p=present: (s & p).size, size)  # type: ignore[misc]
        readers.ask_checksums((f.layout for f in lacking if f.will_be_whole), call)
        for file in files:
            self._restore(file)
            if file.digests is not None and file.digests.failure:
                file.overrule(None, call)
        if files := [file for file in files if file.missing or file.needs_whole_file_check]:
            self._find_readers([file for file in files if file.missing])
            self._transfer = Transfer(files, readers, self._open.store, call)
            self._stack.callback(self._transfer.stop)
            self._transfer.start([(self._files[it], start, end) for it, start, end in order])

    def _let_go(self) -> None:
        for layout, file in self._files.items():
            stored, file.stored = file.stored, None
            data = self._bytes.get(layout)
            if data is not None and (data.is_shared or file.mirror is not stored):
                self._open.finish(file.mirror)
                stored = None if stored is file.mirror else stored
                data.close()
            self._open.give_back(stored)

    def _choose_sink(self, file: WantedFile, keep: Keep, lag: Lag) -> None:
        """The store's own mirror, if that is to have it all. Else memory."""
        layout, stored, store = file.layout, file.stored, self._open.store
        if isinstance(stored, Mirror) and not file.lacks - file.admitted:
            file.mirror, file.wanted = stored, file.spans | file.admitted
            stored.allow(lag)
            return
        is_for_store = file.lacks and keep is not Keep.NOTHING
        if is_for_store and isinstance(store, DiskStore) and not store.writable:
            if keep is Keep.ALL:
                raise StoreError(f"{store.unwritable}. Set PREHEAT_CACHE to a folder that can.")
            self._readers.warn_once("read-only", f"{store.unwritable}: going through memory.")
        # A server sends its windows, which are small, by their descriptors.
        has_file = keep is Keep.NOTHING or disk.fits_memory_file(self._size)
        kind = MemoryMirror if has_file else AnonymousMirror
        file.mirror = kind(file.file.key, file.file.size, stored)
        if layout.head:
            file.mirror.put(layout.head_blocks(), layout.head)
        file.wanted = Spans(layout.widen(*span) for span in file.spans) | file.lacks

    def _restore(self, file: WantedFile) -> None:
        """Bring what the store has of a file that goes through memory."""
        mirror, stored = file.mirror, file.stored
        if not isinstance(mirror, MemoryMirror) or stored is None:
            return
        groups = list(runs(stored.ledger.blocks_in(file.wanted | mirror.ledger.present)))
        for first in range(0, len(groups), step := cores() * _COPY_STEP):
            self._call.tick()
            some = groups[first : first + step]
            parallel(lambda run: copy_blocks(stored, mirror, run), some, cores())
        if mirror.ledger.condemned:
            mirror.discard(condemn=True)
            raise DiscardedError(f"{file.file.path} changed in the cache.", key=file.file.key)
        lost = stored.ledger.present - mirror.ledger.present
        mirror.keep = file.admitted | (lost if stored.begin() else Spans())

    def _find_readers(self, files: Sequence[WantedFile]) -> None:
        elsewhere = self._elsewhere_in_store(files)
        for file in files:
            own = [StoreReader(self._open.store, elsewhere[file])] if file in elsewhere else []
            try:
                others = self._readers.of(file.file)
            except NotCachedError:
                if not own or file.missing - own[0].available(file.file):
                    raise
                others = []
            file.readers = [*own, *others]
            if file.file.key in self._readers.sequential and others:
                file.sequential_reader = others[0]
        copies = [
            (file, reader.path)
            for file in files
            for reader in file.readers
            if isinstance(reader, FileReader) and file.file.checksum
        ]
        parallel(lambda pair: self._prove_copy(*pair), copies, cores())

    def _elsewhere_in_store(
        self, files: Sequence[WantedFile]
    ) -> dict[WantedFile, dict[Block, tuple[str, int, int]]]:
        """Where the store has missing blocks whose digests are bound."""
        needs: dict[bytes, list[tuple[WantedFile, Block]]] = {}
        for file in files:
            if file.digests and file.digests.bound:
                missing = file.missing
                for block in file.digests.blocks.values():
                    if missing.covers(block.offset, block.offset + block.size):
                        needs.setdefault(block.digest, []).append((file, block))
        places: dict[WantedFile, dict[Block, tuple[str, int, int]]] = {}
        for key, (size, blocks) in self._open.store.find(set(needs)).items() if needs else ():
            for found in blocks:
                for file, block in needs[found.digest]:
                    if file.layout.is_block(block):
                        places.setdefault(file, {})[block] = key, size, found.offset
        return places

    def _prove_copy(self, file: WantedFile, copy: Path) -> None:
        """Other programs check no hash, so a part of their copy is taken only if all has passed."""
        if not file.needs_whole_file_check and not is_sound_copy(copy, file.file, self._call):
            file.mirror.discard(condemn=True)  # its header came from the copy
            message = f"{copy} is damaged: it does not have the hash of {file.file.path}."
            warn(f"{message} It is not used.")
            raise DiscardedError(message, key=file.file.key)
