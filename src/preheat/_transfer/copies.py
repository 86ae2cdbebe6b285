"""Copies that other programs keep on this machine, such as the Hugging Face cache's.

Those programs check no hash, so a part is taken from such a copy only once all of it has passed.
"""

import contextlib
import os
from collections.abc import Sequence

from preheat._errors import DiscardedError, warn
from preheat._origins import FileReader
from preheat._system.machine import cores
from preheat._system.threads import parallel
from preheat._transfer.checks import new_hash
from preheat._transfer.lane import CHUNK
from preheat._transfer.part import Part
from preheat._transfer.work import Work

_passed: set[tuple[object, ...]] = set()


def prove_copies(parts: Sequence[Part], work: Work) -> None:
    """Raise if a part would be filled from a damaged copy, with no whole-file hash to follow."""
    copies = [
        (part, reader)
        for part in parts
        for reader in part.readers[:1]
        if isinstance(reader, FileReader) and part.file.checksum and not part.needs_whole_file_check
    ]
    parallel(lambda pair: _prove(*pair, work), copies, cores())


def _prove(part: Part, reader: FileReader, work: Work) -> None:
    file = part.file
    kind, _, expected = file.checksum.partition(":")
    # One that cannot be read fails as a reader too, and the next is asked.
    with contextlib.suppress(OSError), open(reader.path, "rb", buffering=0) as copy:
        status = os.fstat(copy.fileno())
        identity = file.checksum, status.st_dev, status.st_ino, status.st_ctime_ns
        if identity in _passed:
            return
        hasher, buffer = new_hash(kind, file.size), memoryview(bytearray(CHUNK))
        while count := copy.readinto(buffer):
            work.check()
            hasher.update(buffer[:count])
        if hasher.hexdigest() == expected:
            _passed.add(identity)
            return
        part.mirror.discard(condemn=True)  # its header came from the copy
        message = f"{reader.path} is damaged: it does not have the hash of {file.path}."
        warn(f"{message} It is not used.")
        raise DiscardedError(message, key=file.key)
