"""A file's whole-file hash, as its blocks arrive."""

from preheat._errors import DiscardedError, IntegrityError
from preheat._manifest import Level
from preheat._spans import Spans
from preheat._store import LocalMirror
from preheat._transfer.filehash import FileHashes
from preheat._transfer.repair import wrong_blocks
from preheat._transfer.request import RequestOwner
from preheat._transfer.wanted_file import WantedFile

_CHECK_STEP = 16 << 20  # of one file, before looking at the others and at whether to stop


class FileCheck:
    """Runs a file's whole-file hash right behind its download. One thread at a time."""

    def __init__(self, file: WantedFile, owner: RequestOwner) -> None:
        self._file, self._owner, self._at = file, owner, 0
        self._hashes = FileHashes(file.file, file.layout.checksums)
        file.crc = self._hashes.crc

    @property
    def _ready(self) -> int:
        return self._file.mirror.ledger.present.reach(self._at) - self._at

    @property
    def is_due(self) -> bool:
        """Whether enough is ready to be worth waking a thread for."""
        if self._file.is_delegated:
            return False
        rest = self._file.file.size - self._at
        return self._ready >= (rest if self._file.crc else min(_CHECK_STEP // 4, rest))

    def step(self) -> bool:
        """Hash some of what is ready. True once the file has passed; raises if it fails."""
        mirror, size = self._file.mirror, self._file.file.size
        if mirror.ledger.level(0, size) >= Level.FILE:  # by block hashes, or by another process
            return True
        crc, parts = self._file.crc, self._file.part_crcs
        while crc is not None and (part := parts.get(self._at)):
            crc.append(part)
            self._at += part.size
        end = self._at + min(self._ready, _CHECK_STEP)
        end = min([end, *(start for start in list(parts) if start > self._at)])
        self._hashes.update(mirror.borrow(self._at, end))
        self._at = end
        if self._at < size:
            return False
        if mismatch := self._hashes.mismatch():
            if isinstance(mirror, LocalMirror):
                raise IntegrityError(f"{mismatch}\nThe file is damaged: copy it again.")
            raise self._discard(mismatch)
        mirror.refresh()
        self._file.raise_if_condemned()
        mirror.vouch(Spans.first(size), Level.FILE)
        return True

    def _discard(self, mismatch: str) -> DiscardedError:
        """Only the wrong blocks go, where they can be told from the others."""
        file, mirror = self._file, self._file.mirror
        wrong = wrong_blocks(file, self._owner.readers, self._owner.call)
        if wrong and mirror is file.stored:
            mirror.keep_only([block for block in mirror.ledger.blocks() if block not in wrong])
        mirror.discard(condemn=True)  # whoever still has it open may have read those blocks
        kept = "The wrong blocks were dropped" if wrong else "None of it was kept"
        return DiscardedError(
            f"{mismatch}\nIt is damaged at its origin or on the way. {kept}.", key=mirror.key
        )
