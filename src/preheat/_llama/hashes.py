"""What is known of the names of one model's tensors in a worker's cache, and how surely.

A retrained file has the old size and header, and a worker may hold the old tensors. So a name that
is not bound to this very file counts only once samples of the tensor have matched the source, and
stays unbound, wherever it is written, until the tensor's own bytes have given it.
"""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from preheat._errors import FormatError, IntegrityError, StoreError, UsageError, warn
from preheat._formats.rules import quote
from preheat._llama import records
from preheat._llama.records import Entry, Record
from preheat._llama.weights import Sample, Tensor, Weights
from preheat._manifest import BLOCK_SIZE
from preheat._model import HEADER_THREADS
from preheat._system.threads import parallel
from preheat._transfer import Layout
from preheat._transfer.hashes import Known
from preheat._transfer.reads import read_known


class Hashes:
    """Starts from what this host has learnt, and from what is published. Any thread may use it."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._entries: dict[str, Entry] = {}
        self._whence: dict[str, str] = {}
        self._lock = threading.Lock()
        self._unsaved = self._refuted = False
        self._sampled: set[str] = set()
        self._takes_unbound = self._stored(self._refuted_key) is None
        if learnt := self._learnt():
            self.add(learnt, "this host's cache", only_sure=True)
        if sum(entry.is_proven for entry in self._entries.values()) < len(weights.tensors):
            parallel(self._add_published, weights.files, HEADER_THREADS)

    @property
    def _record_key(self) -> str:
        return f"llama/{self._weights.key}"

    @property
    def _refuted_key(self) -> str:
        return f"{self._record_key}-refuted"

    def _stored(self, key: str) -> bytes | None:
        with contextlib.suppress(StoreError):
            return self._weights.supply.store.records.get(key)
        return None

    def _learnt(self) -> Record | None:
        with contextlib.suppress(FormatError):
            if data := self._stored(self._record_key):
                return records.parse(self._record_key, data)
        return None

    def _add_published(self, layout: Layout) -> None:
        supply = self._weights.supply
        found = [read_known(supply, layout.file, self._weights.work)]
        if layout.header is not None and (embedded := layout.header.embedded):
            found.append(Known(f"the header of {layout.file.path}", embedded, bound=False))
        for known in found:
            if known is None or (known.doubtful and not known.bound):
                continue  # the file is newer than its manifest
            for info in layout.tensors:
                if fnv := known.manifest.fnv1a64.get(info.name):
                    digest = _published_digest(known, info.offset, info.offset + info.size)
                    self._offer(info.name, Entry(fnv, info.size, digest, known.bound), known.name)

    def _offer(self, name: str, entry: Entry, whence: str) -> None:
        tensor, old = self._weights.tensors.get(name), self._entries.get(name)
        if not tensor or tensor.size != entry.size or not (entry.is_proven or self._takes_unbound):
            return
        if old is None or entry.weight > old.weight:
            self._entries[name], self._whence[name] = entry, whence
        elif entry.fnv1a64 == old.fnv1a64 and not old.bound:
            self._whence[name] = whence  # where the cache had it from

    def add(self, record: Record, whence: str, *, only_sure: bool = False) -> None:
        bound = record.key == self._weights.key
        for name, entry in record.tensors.items():
            if entry.sure or not only_sure:
                fresh = msgspec.structs.replace(entry, sure=entry.sure and bound, seeded=False)
                self._offer(name, fresh, whence)

    def add_file(self, path: Path) -> None:
        record = records.read(path)
        if record.header != self._weights.header_digest:
            raise UsageError(
                f"{path} has the hashes of {record.source}, which is not the same model as "
                f"{self._weights.source}.\nSeed this one with --write-hashes, or leave it out."
            )
        self.add(record, str(path))

    def get(self, tensor: Tensor) -> Entry | None:
        return self._entries.get(tensor.name)

    def __getitem__(self, tensor: Tensor) -> Entry:
        return self._entries[tensor.name]

    def _is_trusted(self, tensor: Tensor) -> bool:
        return self[tensor].sure or self._weights.supply.trust_unbound

    def samples(self, tensor: Tensor) -> list[Sample]:
        """What `confirm` needs of an entry. The last is its end."""
        return [tensor.tail] if self._is_trusted(tensor) else tensor.samples

    def confirm(self, found: Mapping[Tensor, Sequence[bytes]]) -> set[Tensor]:
        """Of tensors that were found under their names with these samples, those that are right."""
        good = {tensor for tensor in found if self._is_trusted(tensor)}
        # Samples that are all padding would match any version.
        telling = [t for t in found if t not in good and len(set(b"".join(found[t]))) > 1]
        real = iter(self._weights.sample([(t, sample) for t in telling for sample in t.samples]))
        for tensor in telling:
            if [next(real) for _ in tensor.samples] == found[tensor]:
                if not (entry := self[tensor]).sure:
                    entry = msgspec.structs.replace(entry, sure=True, bound=False)
                    self._entries[tensor.name], self._unsaved = entry, True
                good.add(tensor)
        self._sampled.update(tensor.name for tensor in good if not self[tensor].is_proven)
        return good

    def warn_of_unbound(self) -> None:
        """One line, if any entry was taken on its samples alone."""
        if self._sampled and not self._weights.supply.trust_unbound:
            whence = " and ".join(sorted({self._whence[name] for name in set(self._sampled)}))
            warn(
                f"Trusting the hashes in {whence} for {len(self._sampled)} of the tensors: they "
                "are not bound to this file, and only samples were compared with it. To bind them, "
                "publish a manifest (`preheat hash`) or use `preheat llama run --verify` once. "
                "PREHEAT_TRUST_HASHES=1 accepts them as they are."
            )

    def refute(self) -> None:
        """Some hashes are not of this file, whatever samples say: take no unbound ones again."""
        self._refuted = True
        store = self._weights.supply.store
        with contextlib.suppress(StoreError):
            store.records.delete(self._record_key)
            store.records.put(self._refuted_key, b"1")

    def learn(self, tensor: Tensor, entry: Entry) -> None:
        """Take what the tensor's own bytes gave. Raises if that shows other names to be stale."""
        old = self.get(tensor)
        if old is not None and old.fnv1a64 != entry.fnv1a64:
            self.refute()
            raise IntegrityError(
                f"{quote(tensor.name)} of {self._weights.source} has the FNV hash {entry.fnv1a64}, "
                f"but {self._whence.get(tensor.name, 'an earlier read')} gives {old.fnv1a64}. "
                "Those hashes are of another version of the file.\nMake them again, with "
                "`preheat hash` or `preheat llama seed --write-hashes`, or do without them."
            )
        self._entries[tensor.name] = entry
        self._unsaved = True

    def record(self, *, only_sure: bool = False) -> Record:
        weights = self._weights
        entries = {n: e for n, e in dict(self._entries).items() if e.sure or not only_sure}
        return Record(records.VERSION, weights.source, weights.key, weights.header_digest, entries)

    def save(self) -> None:
        """Keep what was learnt for this host's next run, if its cache can be written."""
        store = self._weights.supply.store
        with self._lock, contextlib.suppress(StoreError):
            if self._unsaved and not self._refuted and store.writable:
                self._unsaved = False
                record = self.record(only_sure=True).merged(self._learnt())
                store.records.put(self._record_key, records.encode(record))


def _published_digest(known: Known, start: int, end: int) -> str:
    blocks = [known.get(at, min(BLOCK_SIZE, end - at)) for at in range(start, end, BLOCK_SIZE)]
    return records.joined([block.digest for block in blocks if block]) if all(blocks) else ""
