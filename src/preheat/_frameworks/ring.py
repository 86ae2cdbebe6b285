"""Copies to a device through a few reused host buffers, so that reading and copying overlap."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

from preheat._manifest import BLOCK_SIZE, TensorInfo
from preheat._system.machine import cores
from preheat._system.threads import parallel

BUFFERS = 3  # one being read into, one being copied, and one to absorb jitter
BUFFER_SIZE = 8 * BLOCK_SIZE  # milliseconds of copying, which hides a call's overhead
_READERS = 4  # one thread reads the page cache at a fraction of the rate of a PCIe link


class DeviceLink(Protocol):
    """The way to one device. One thread uses it."""

    def allocate(self, infos: list[TensorInfo]) -> list[Any]:
        """Tensors on the device, not yet filled."""

    def buffer(self, size: int) -> memoryview:
        """Host memory that the device can copy from."""

    def copy(self, source: memoryview, tensor: Any, at: int) -> None:
        """Start copying a part of a `buffer` to byte `at` of a tensor."""

    def fence(self) -> Callable[[], object]:
        """A function that waits until the copies started so far have ended."""


class _QueuedCopy(NamedTuple):
    """Bytes that wait for their turn in the ring, and the tensor that they go to."""

    read: Callable[[memoryview, int], None]
    offset: int
    room: memoryview
    tensor: Any
    at: int


class StagingRing:
    """A context manager. Once it is left, with an error or without, no copy is under way."""

    def __init__(self, link: DeviceLink, total: int) -> None:
        self._link, self._size = link, min(total, BUFFER_SIZE)
        # The buffers that the device may be reading, oldest first, each with its fence.
        self._busy: list[tuple[memoryview, Callable[[], object]]] = []
        self._buffer: memoryview | None = None
        self._queued: list[_QueuedCopy] = []
        self._used = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self.flush()
        finally:
            self._queued = []
            self._link.fence()()

    def send(
        self, read: Callable[[memoryview, int], None], offset: int, size: int, tensor: Any, at: int
    ) -> None:
        """Queue a block at most, which `read(room, offset)` gives, for byte `at` of a tensor."""
        if self._used + size > self._size:
            self.flush()
        if self._buffer is None:
            self._buffer = self._free_buffer()
        room = self._buffer[self._used : self._used + size]
        self._queued.append(_QueuedCopy(read, offset, room, tensor, at))
        self._used += size

    def flush(self) -> None:
        """Read what is queued, and start its copies."""
        if self._buffer is None:
            return
        readers = min(_READERS, cores(), self._used // BLOCK_SIZE)
        parallel(lambda copy: copy.read(copy.room, copy.offset), self._queued, readers)
        for copy in self._queued:
            self._link.copy(copy.room, copy.tensor, copy.at)
        self._busy.append((self._buffer, self._link.fence()))
        self._buffer, self._queued, self._used = None, [], 0

    def _free_buffer(self) -> memoryview:
        if len(self._busy) < BUFFERS:
            return self._link.buffer(self._size)
        self._busy[0][1]()
        return self._busy.pop(0)[0]
