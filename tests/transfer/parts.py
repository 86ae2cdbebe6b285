"""A file of four blocks in memory, and readers of it that do as they are told."""

import types

from blake3 import blake3

from preheat._errors import TransientError
from preheat._manifest import Block, File, Manifest
from preheat._spans import Spans
from preheat._store import MemoryMirror
from preheat._transfer import Digests, Layout, Want
from preheat._transfer.wanted_file import WantedFile

DATA = bytes(range(200)) * 2
FILE = File("weights", len(DATA), "key")
BLOCKS = [Block(at, 100, blake3(DATA[at : at + 100]).digest()) for at in range(0, 400, 100)]


def wanted(*readers, known=False):
    tensors = [types.SimpleNamespace(offset=block.offset, size=block.size) for block in BLOCKS]
    layout = Layout(FILE, types.SimpleNamespace(tensors=tensors))
    digests = Digests("a manifest", Manifest(1, 400, 0, BLOCKS), bound=True) if known else None
    file = WantedFile(Want.whole(layout), digests, None)
    file.mirror, file.wanted, file.readers = MemoryMirror("key", 400, None), file.spans, readers
    return file


def present(file):
    """The marked spans, each of which has the right bytes."""
    spans = list(file.mirror.ledger.present)
    assert all(file.mirror.read(start, end) == DATA[start:end] for start, end in spans)
    return spans


class Body:
    def __init__(self, start, end, *, drop=None, flip=None, sized=True):
        self.start, self.end, self.sized = start, end, sized
        data = bytearray(DATA)
        if flip is not None:
            data[flip] ^= 1
        self._rest = data[start : end if drop is None else drop]

    def readinto(self, buffer):
        if not (count := min(len(buffer), len(self._rest))):
            raise TransientError("It dropped.")
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def close(self):
        self._rest = b""

    abort = close


class Whole:
    """Each of `faults` spoils one reply: it is an error, or options of a `Body`."""

    host = "here"

    def __init__(self, *faults):
        self.faults, self.asked = list(faults), []

    def read(self, revision, file, start, end, *, timeout):
        self.asked.append((start, end))
        fault = self.faults.pop(0) if self.faults else {}
        if isinstance(fault, Exception):
            raise fault
        return Body(**{"start": start, "end": end} | fault)


class Partial(Whole):
    def __init__(self, spans, *faults):
        super().__init__(*faults)
        self.spans = Spans(spans)

    def available(self, file):
        return self.spans
