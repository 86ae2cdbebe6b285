"""Taking another program's copy of a file into the store, without a second copy on the disk."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from preheat._errors import warn
from preheat._manifest import BLOCK_SIZE, Block, File, Level
from preheat._store import DiskStore, foreign
from preheat._system.machine import cores
from preheat._system.threads import parallel
from preheat._transfer.call import CallContext
from preheat._transfer.filehash import FileHashes
from preheat._transfer.layout import BlockHasher, Want
from preheat._transfer.open_files import OpenFiles

FindCopy = Callable[[File], Path | None]


class CopyLinker:
    """Links the copies that `find` gives, each once it has passed its file's published hash."""

    def __init__(self, open_files: OpenFiles, find: FindCopy) -> None:
        self._open, self.find = open_files, find
        self._seen: set[str] = set()

    def is_free(self, file: File) -> bool:
        """Whether keeping the file would take no room."""
        store, copy = self._open.store, self.find(file)
        return copy is not None and isinstance(store, DiskStore) and foreign.can_link(store, copy)

    def link(self, wants: Sequence[Want], call: CallContext) -> None:
        """What is not linked, because it is damaged, say, is left to the transfer."""
        fresh = {w.layout.file.key: w for w in wants if w.layout.file.key not in self._seen}
        found = [(want, copy) for want in fresh.values() if (copy := self.find(want.layout.file))]
        parallel(lambda pair: self._link(*pair, call), found, cores())
        self._seen.update(fresh)

    def _link(self, want: Want, copy: Path, call: CallContext) -> None:
        store, layout, file = self._open.store, want.layout, want.layout.file
        if not isinstance(store, DiskStore) or (state := self._open.state(file)).has():
            return
        if not foreign.can_link(store, copy):
            return
        hashes, hasher = FileHashes(file, [file.checksum]), BlockHasher(layout, 0)
        blocks, buffer = list[Block](), memoryview(bytearray(BLOCK_SIZE // 4))
        with contextlib.suppress(OSError), open(copy, "rb", buffering=0) as opened:
            status, left = os.fstat(opened.fileno()), file.size
            while left and (count := opened.readinto(buffer[:left])):
                call.check()
                hashes.update(buffer[:count])
                blocks += [replace(it, level=Level.FILE) for it in hasher.update(buffer[:count])]
                left -= count
            # Blocks that were taken at first use may have been handed out: the transfer tells.
            digests = {(block.offset, block.size): block.digest for block in blocks}
            agrees = all(digests.get((b.offset, b.size)) == b.digest for b in state.blocks())
            if hashes.mismatch():
                if (want.spans | state.present).covers(0, file.size):  # else the transfer says so
                    warn(f"{copy} is damaged: it does not have the hash of {file.path}.")
            elif status.st_size == file.size and agrees:
                foreign.link_in(store, file.key, copy, status, blocks)
