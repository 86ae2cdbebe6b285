"""What is known of the hashes of one model's tensors, and how surely.

A retrained file has the old size and header, and a worker may hold the old tensors. So hashes that
are not bound to this very file are used only where the user trusts them. Of two that are bound, the
one of the higher level prevails.
"""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from preheat._errors import FormatError, IntegrityError, StoreError, UsageError
from preheat._formats.rules import quote
from preheat._llama import records
from preheat._llama.records import EntryHashes, HashRecord
from preheat._llama.weights import FetchedTensor, GgufModel, Tensor
from preheat._manifest import BLOCK_SIZE, Level
from preheat._spans import Spans
from preheat._system.fnv import checksum
from preheat._system.threads import parallel
from preheat._transfer import MISMATCHES, SMALL_READS, Digests, Layout


class ModelHashes:
    """What this host has learnt, what it is `given`, and what is published. For any thread."""

    def __init__(self, weights: GgufModel, given: Iterable[HashRecord] = ()) -> None:
        self.weights = weights
        self.entries: dict[str, EntryHashes] = {}
        self._key, self._saved = f"llama/{weights.files[0].file.key}-{weights.key}", b""
        stored = weights.opened.core.records
        with contextlib.suppress(StoreError, FormatError):
            if data := stored.get(self._key) or stored.get(f"llama/{weights.key}"):
                self._saved, given = data, [records.parse(self._key, data), *given]
        for record in given:
            for name, entry in record.tensors.items():
                is_bound = entry.is_bound and record.key == weights.key
                self._add(name, replace(entry, sure=is_bound, bound=True, seeded=False))
        if not self.level(weights.tensors.values()):
            parallel(self._add_published, weights.files, SMALL_READS)

    def _add(self, name: str, entry: EntryHashes) -> None:
        if (tensor := self.weights.tensors.get(name)) and tensor.size == entry.size:
            self.entries[name] = entry.merged(self.entries.get(name))

    def _add_published(self, layout: Layout) -> None:
        weights, header = self.weights, layout.header
        self._add_known(layout, weights.content.digests(layout.file, weights.call))
        if header is not None and header.embedded:
            self._add_known(layout, Digests("", header.embedded, bound=False))
        if self.entries and not self.level(weights.tensors.values()):
            self._add_known(layout, weights.content.proved(layout.file))

    def _add_known(self, layout: Layout, known: Digests | None) -> None:
        """Take its hashes, and by its digests judge again those that were taken at first use."""
        if known is None or (known.doubtful and not known.bound):
            return  # it is likely to be of another version
        # The user's trust makes a manifest count as bound, but only for as long as it lasts.
        is_bound = known.bound and not known.may_be_left_over
        for info in layout.tensors:
            digest, level = _digest(known, info.offset, info.offset + info.size)
            old = self.entries.get(info.name)
            if level and old and old.rank == Level.FIRST_USE and old.blake3:
                del self.entries[info.name]
                if old.blake3 == digest:
                    self.entries[info.name] = replace(old, level=level)
            if fnv := known.manifest.fnv1a64.get(info.name):
                summed = known.manifest.checksums.get(info.name, "")
                self._add(info.name, EntryHashes(fnv, info.size, digest, summed, level, is_bound))

    def get(self, tensor: Tensor) -> EntryHashes | None:
        """The entry that may stand in for a tensor's bytes."""
        entry = self.entries.get(tensor.name)
        return entry if entry and (entry.is_bound or self.weights.content.trust_unbound) else None

    def level(self, tensors: Iterable[Tensor]) -> Level:
        """The weakest among these."""
        entries = (self.get(tensor) for tensor in tensors if tensor.size)
        return min((it.level if it else Level.FIRST_USE for it in entries), default=Level.PUBLISHED)

    def learn(
        self, fetched: FetchedTensor, *, is_judged_later: bool = False
    ) -> tuple[EntryHashes, memoryview]:
        """Take what a tensor's own bytes give. They are read again if they contradict as much.

        If the file's hash is going to judge these very bytes, they overrule a first use.
        """
        weights, tensor = self.weights, fetched.tensor
        for _ in range(MISMATCHES):
            entry, old = records.entry_of(fetched.data, fetched.level), self.get(tensor)
            rank = max(entry.rank, Level.FILE) if is_judged_later else entry.rank
            if old is None or old.fnv1a64 == entry.fnv1a64 or 0 <= old.rank < rank:
                entry = replace(entry, level=Level(max(entry.rank, old.rank if old else 0)))
                self.entries[tensor.name] = entry
                return entry, fetched.data
            problem = (
                f"{quote(tensor.name)} of {weights.source} has the FNV hash {entry.fnv1a64}, not "
                f"{old.fnv1a64}."
            )
            if old.rank <= Level.FIRST_USE:
                self.entries.pop(tensor.name, None)
            if not old.is_bound:  # and others may have been taken on trust already
                raise IntegrityError(
                    f"{problem} The hashes that PREHEAT_TRUST_HASHES accepts are of another "
                    "version of the file.\nUnset that, or make them again with `preheat hash` or "
                    "`preheat llama seed --write-hashes`."
                )
            weights.content.distrust(tensor.layout.file, Spans([(tensor.offset, tensor.end)]))
            fetched = weights.read(tensor)
        raise IntegrityError(f"{problem}\nThe file is damaged at its origin or on the way.")

    def check(self, tensor: Tensor, data: memoryview) -> bool:
        """Whether a worker's copy of a tensor is intact. If so, its other hashes are known too."""
        entry = self.entries[tensor.name]
        if is_intact := records.is_intact(data, entry):
            digest = entry.blake3 or records.digest_of(data)
            self.entries[tensor.name] = replace(entry, blake3=digest, checksum=checksum(data))
        return is_intact

    def check_copies(self, digests: Mapping[Tensor, str]) -> None:
        """Raise if a tensor that was taken at first use fails what has been proved of it."""
        for tensor, digest in digests.items():
            if (it := self.get(tensor)) and it.rank >= Level.FILE and it.blake3 not in ("", digest):
                problem = f"{quote(tensor.name)} of {self.weights.source} fails its hash."
                raise self.weights.discard(tensor.layout, problem)

    def vouch(self, layout: Layout) -> None:
        """The file has passed its hash, with the bytes that these entries name."""
        for info in layout.tensors:
            if info.size and (entry := self.entries[info.name]).rank < Level.FILE:
                self.entries[info.name] = replace(entry, level=Level.FILE, sure=True)

    def forget(self, layout: Layout) -> None:
        """The file has failed its hash: drop all that is not proved."""
        for info in layout.tensors:
            if (entry := self.entries.get(info.name)) and entry.rank < Level.FILE:
                del self.entries[info.name]

    def record(self) -> HashRecord:
        it = self.weights
        return HashRecord(records.VERSION, it.source, it.key, it.header_digest, dict(self.entries))

    def save(self) -> None:
        """Keep what was learnt for this host's next run, if its cache can be written."""
        if (data := records.encode(self.record())) != self._saved:
            with contextlib.suppress(StoreError):
                self.weights.opened.core.records.put(self._key, data)
                self._saved = data


def read_file(path: Path, weights: GgufModel) -> HashRecord:
    """One from `seed --write-hashes`."""
    record = records.read(path)
    if record.header != weights.header_digest:
        raise UsageError(
            f"{path} has the hashes of {record.source}, which is not the same model as "
            f"{weights.source}.\nSeed this one with --write-hashes, or leave it out."
        )
    return record


def _digest(known: Digests, start: int, end: int) -> tuple[str, Level]:
    found = [known.get(at, min(BLOCK_SIZE, end - at)) for at in range(start, end, BLOCK_SIZE)]
    if not (blocks := [block for block in found if block]) or len(blocks) < len(found):
        return "", Level.FIRST_USE
    return records.joined([it.digest for it in blocks]), min(it.level for it in blocks)
