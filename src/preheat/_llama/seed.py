"""Filling a worker's cache with its share of a model."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from preheat._errors import IntegrityError, NoSpaceError
from preheat._llama import records, upkeep
from preheat._llama.folder import Claim, Folder
from preheat._llama.hashes import Hashes
from preheat._llama.records import Record
from preheat._llama.weights import Tensor, Weights
from preheat._system import disk, machine
from preheat._system.threads import parallel

T = TypeVar("T")

_CLAIM_EVERY = 5.0  # seconds of learnt names that a killed seed may lose
_MOST_THREADS = 16  # FNV takes a core for each 0.8 GB/s, and each thread holds a tensor


class Seeded(NamedTuple):
    record: Record
    size: int
    written: int
    evicted: list[Claim]


def seed(
    folder: Folder,
    weights: Weights,
    share: Sequence[Tensor],
    *,
    max_size: int | None = None,
    ram: bool = False,
) -> Seeded:
    """Entries that are there already are checked, and fetched only if they are damaged."""
    hashes = Hashes(weights)
    if earlier := folder.record(weights.key):
        hashes.add(earlier, "an earlier seed", only_sure=True)
    with _explained(folder), folder.seeding(weights.key):
        folder.sweep()
        writer = _Writer(folder, weights, hashes, _present(folder, hashes, share))
        missing = [tensor for tensor in share if tensor not in writer.done]
        need = sum(tensor.size for tensor in missing)
        # Claimed first, so that making room spares the entries that another model shares.
        writer.claim()
        try:
            evicted = upkeep.make_room(folder, need - _replaced(folder, hashes, missing), max_size)
        except NoSpaceError:
            if earlier is None:
                folder.disown(weights.key)
            raise
        writer.write(missing)
        if ram:
            parallel(folder.warm, [hashes[tensor].fnv1a64 for tensor in share], machine.cores())
    hashes.warn_of_unbound()
    size = sum(tensor.size for tensor in share)
    return Seeded(hashes.record(only_sure=True), size, need, evicted)


class _Writer:
    """Hashes and writes tensors on every core, as one stream brings them."""

    def __init__(self, folder: Folder, weights: Weights, hashes: Hashes, done: set[Tensor]) -> None:
        self._folder, self._weights, self._hashes = folder, weights, hashes
        self.done = done
        self._written: list[int] = []
        self._turn = threading.Lock()
        self._claimed = time.monotonic()
        self._stopped = False

    def claim(self) -> None:
        record, self._claimed = self._hashes.record(), time.monotonic()
        for tensor in self.done.copy():
            entry = self._hashes[tensor]
            record.tensors[tensor.name] = msgspec.structs.replace(entry, seeded=True)
        self._folder.claim(record)

    def write(self, tensors: Sequence[Tensor]) -> None:
        work, stream = self._weights.work, self._weights.stream(tensors)
        work.expect(sum(tensor.size for tensor in tensors))
        work.track(lambda: sum(self._written), 0)
        threads = min(machine.cores() + 1, _MOST_THREADS)  # one is always waiting for the disk
        try:
            parallel(self._take, [stream] * threads, threads)
        except IntegrityError:
            self._folder.disown(self._weights.key)  # what was learnt may be wrong
            raise
        except BaseException:
            work.cancel()
            self.claim()
            raise
        finally:
            with self._turn:
                stream.close()
        self.claim()
        disk.sync_path(self._folder.path)

    def _take(self, stream: Iterator[tuple[Tensor, memoryview]]) -> None:
        try:
            while (item := self._next(stream)) is not None:
                tensor, data = item
                self._hashes.learn(tensor, entry := records.entry_of(data))
                self._folder.write(entry.fnv1a64, data)
                self.done.add(tensor)
                self._written.append(tensor.size)
                self._weights.work.count(tensor.size)
        finally:
            self._stopped = True

    def _next(self, stream: Iterator[T]) -> T | None:
        with self._turn:
            self._weights.work.tick()
            if time.monotonic() - self._claimed > _CLAIM_EVERY:
                self.claim()
            return None if self._stopped else next(stream, None)


def _present(folder: Folder, hashes: Hashes, share: Sequence[Tensor]) -> set[Tensor]:
    def samples(tensor: Tensor) -> list[bytes] | None:
        if (entry := hashes.get(tensor)) is None:
            return None
        with folder.view(entry.fnv1a64) as data:
            if not records.is_intact(data, entry):
                return None
            return [bytes(data[start : start + size]) for start, size in tensor.samples]

    found = zip(share, parallel(samples, share, machine.cores()), strict=True)
    return hashes.confirm({tensor: taken for tensor, taken in found if taken is not None})


def _replaced(folder: Folder, hashes: Hashes, missing: Sequence[Tensor]) -> int:
    """The bytes of damaged entries that their replacements will free."""
    entries = folder.entries()
    names = {entry.fnv1a64 for tensor in missing if (entry := hashes.get(tensor))}
    return sum(entries[name].size for name in names if name in entries)


@contextlib.contextmanager
def _explained(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in disk.FULL:
            raise disk.explain(error, folder.path) from error
        raise NoSpaceError(
            f"There is no room left in {folder.path}. What was written is kept.\nFree some space "
            "(`preheat llama prune --max-size`), or set LLAMA_CACHE to a larger disk."
        ) from error
