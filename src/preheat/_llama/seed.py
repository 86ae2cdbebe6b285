"""On a worker: filling its cache with its share of a model, and checking what it holds."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from preheat._errors import DiscardedError, NoSpaceError, NotCachedError, OriginError
from preheat._llama import placement, records
from preheat._llama.filling import CacheFill
from preheat._llama.folder import EntryFolder, ModelClaim, unclaimed
from preheat._llama.hashes import ModelHashes
from preheat._llama.records import EntryHashes, HashRecord
from preheat._llama.weights import END_SIZE, GgufModel, Tensor
from preheat._system import disk, machine
from preheat._system.threads import parallel

_CLAIM_EVERY = 5.0  # seconds of learnt names that a killed seed may lose


class SeedResult(NamedTuple):
    """What a seed has done."""

    record: HashRecord
    share: Sequence[Tensor]
    written: int
    evicted: list[ModelClaim]


class Seeder:
    """Fills, claims and checks one model's entries in one worker's folder."""

    def __init__(self, folder: EntryFolder, weights: GgufModel) -> None:
        self._folder, self._weights = folder, weights
        self._earlier = folder.record(weights.key)
        self._hashes = ModelHashes(weights, [self._earlier] if self._earlier else [])
        self._claimed = dict(self._earlier.tensors if self._earlier else {})
        self._used = {entry.fnv1a64 for entry in self._claimed.values() if entry.is_bound}
        self._seeded: set[tuple[str, str]] = set()
        self._claimed_at = time.monotonic()
        self._evicted: list[ModelClaim] | None = None

    def seed(
        self, choose: Callable[[], Sequence[Tensor]], max_size: int | None = None, ram: bool = False
    ) -> SeedResult:
        """Entries that are there already are checked, and fetched only if they are damaged."""
        folder, weights = self._folder, self._weights
        with _explained(folder), folder.seeding(weights.key):
            folder.sweep()
            try:
                done = weights.restarting(lambda: self._fill(choose(), max_size))
            finally:
                wrong = self._used - {entry.fnv1a64 for entry in self._hashes.entries.values()}
                folder.remove((), unclaimed(wrong, folder.claims(folder.entries())))
            disk.sync_path(folder.path)
            if ram:
                names = [done.record.tensors[tensor.name].fnv1a64 for tensor in done.share]
                parallel(folder.warm, names, machine.cores())
        return done

    def _fill(self, share: Sequence[Tensor], max_size: int | None) -> SeedResult:
        folder, hashes = self._folder, self._hashes
        held = self._intact(share)
        self._seeded.update((tensor.name, hashes.entries[tensor.name].fnv1a64) for tensor in held)
        missing = [tensor for tensor in share if tensor not in held]
        need = sum(tensor.size for tensor in missing)
        # Claimed first, so that making room spares the entries that another model shares.
        self._claim()
        if self._evicted is None:
            stored, names = folder.entries(), {it.fnv1a64 for t in missing if (it := hashes.get(t))}
            damaged = sum(stored[name].size for name in names if name in stored)
            try:
                self._evicted = folder.make_room(need - damaged, max_size)
            except NoSpaceError:
                if self._earlier is None:
                    folder.disown(self._weights.key)
                raise
        try:
            self._pass_over(share, held)
        finally:
            self._claim()
        return SeedResult(hashes.record(), share, need, self._evicted)

    def _intact(self, tensors: Sequence[Tensor]) -> set[Tensor]:
        named = [tensor for tensor in tensors if self._hashes.get(tensor)]
        found = parallel(lambda it: self._hashes.check(it, self._read(it)), named, machine.cores())
        return {tensor for tensor, is_intact in zip(named, found, strict=True) if is_intact}

    def _pass_over(self, share: Sequence[Tensor], held: Collection[Tensor]) -> None:
        weights = self._weights
        layers = placement.count_layers(weights.metadata, weights.source)
        besides = {name for name in weights.tensors if placement.layer_of(name, layers) is None}
        CacheFill(
            self._hashes, set(share), besides, held, self._read, self._write, weights.call, held
        ).run()

    def _read(self, tensor: Tensor) -> memoryview:
        return self._folder.read(self._hashes.entries[tensor.name].fnv1a64)

    def _write(self, tensor: Tensor, entry: EntryHashes, data: memoryview) -> None:
        self._used.add(entry.fnv1a64)
        self._folder.write(entry.fnv1a64, data)
        self._seeded.add((tensor.name, entry.fnv1a64))
        if time.monotonic() - self._claimed_at > _CLAIM_EVERY:
            self._claim()

    def _claim(self, *, is_use: bool = True) -> None:
        record, self._claimed_at = self._hashes.record(), time.monotonic()
        for name, entry in record.tensors.items():
            record.tensors[name] = replace(entry, seeded=(name, entry.fnv1a64) in self._seeded)
        before, self._claimed = self._claimed, record.tensors
        self._folder.claim(record, is_use=is_use, without=before.keys() - record.tensors.keys())

    def adopt(self) -> None:
        """Claim the entries that others wrote: by the model's hashes, or else by size and end."""
        folder, weights, known = self._folder, self._weights, self._hashes.entries
        stored = folder.entries()
        nameless = [tensor for name, tensor in weights.tensors.items() if name not in known]
        sizes = {tensor.size for tensor in nameless}
        ends = {
            (stored[name].size, bytes(folder.read(name, END_SIZE))): name
            for name in unclaimed(stored, folder.claims(stored))
            if stored[name].size in sizes
        }
        sizes = {size for size, _ in ends}
        likely = [tensor for tensor in nameless if tensor.size in sizes]
        for tensor, end in zip(likely, weights.ends(likely), strict=True):
            if end is not None and (found := ends.get((tensor.size, end))):
                known[tensor.name] = EntryHashes(found, tensor.size, sure=False)
        if any(entry.fnv1a64 in stored for entry in known.values()):
            folder.claim(self._hashes.record(), is_use=False)

    def overruled(self, claim: ModelClaim) -> list[str]:
        """The tensors of a claim that fail the best that is known now. Else that is recorded."""
        weights, known = self._weights, self._hashes.entries

        def wrong() -> list[str]:
            return [
                name
                for name, entry in claim.expected.items()
                if name not in known
                or (known[name].is_bound and known[name].fnv1a64 != entry.fnv1a64)
            ]

        if not wrong():
            held = self._intact([weights.tensors[name] for name in claim.expected])
            with contextlib.suppress(DiscardedError, OriginError, NotCachedError):
                self._pass_over([*held], held)
        if not (names := wrong()):
            with contextlib.suppress(OSError):  # the folder may be another user's
                self._claim(is_use=False)
        return names


def faults(folder: EntryFolder, entries: dict[str, EntryHashes]) -> list[str]:
    """The keys of those that are damaged or gone."""

    def is_intact(entry: EntryHashes) -> bool:
        return records.is_intact(folder.read(entry.fnv1a64), entry)

    results = parallel(is_intact, [*entries.values()], machine.cores())
    return [name for name, intact in zip(entries, results, strict=True) if not intact]


@contextlib.contextmanager
def _explained(folder: EntryFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in disk.FULL:
            raise disk.explain(error, folder.path) from error
        raise NoSpaceError(
            f"There is no room left in {folder.path}. What was written is kept.\nFree some space "
            "(`preheat llama prune --max-size`), or set LLAMA_CACHE to a larger disk."
        ) from error
