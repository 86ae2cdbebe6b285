"""Managing a worker's cache by model: finding, removing, making room, verifying."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from preheat._errors import NoSpaceError, NotFoundError
from preheat._llama import records
from preheat._llama.folder import Claim, Folder, unclaimed
from preheat._llama.hashes import Hashes
from preheat._llama.records import Entry
from preheat._llama.weights import Weights
from preheat._origins import Source, parse_source
from preheat._system import disk, machine
from preheat._system.fnv import fnv1a64
from preheat._system.threads import parallel
from preheat._units import format_size


class Removal(NamedTuple):
    claims: list[Claim]
    names: set[str]
    freed: int
    left: int


def adopt(folder: Folder, weights: Weights) -> None:
    """Claim the entries of a model that others wrote: by its hashes, or else by size and end."""
    hashes, entries = Hashes(weights), folder.entries()
    record = hashes.record().merged(folder.record(weights.key))
    by_size: dict[int, list[str]] = {}
    for name in unclaimed(entries, folder.claims(entries)):
        by_size.setdefault(entries[name].size, []).append(name)
    nameless = [t for t in weights.tensors.values() if t.name not in record.tensors]
    nameless = [tensor for tensor in nameless if tensor.size in by_size]
    ends = {}
    for size, length in {tensor.size: tensor.tail_size for tensor in nameless}.items():
        for name in by_size[size]:
            with folder.view(name) as data:
                ends[size, bytes(data[size - length :])] = name
    tails = weights.sample([(tensor, tensor.tail) for tensor in nameless])
    for tensor, tail in zip(nameless, tails, strict=True):
        if tail is not None and (found := ends.get((tensor.size, tail))):
            record.tensors[tensor.name] = Entry(found, tensor.size, sure=False)
    if any(entry.fnv1a64 in entries for entry in record.tensors.values()):
        folder.claim(record, is_use=False)


def named(claims: Sequence[Claim], source: Source) -> list[Claim]:
    """The claims that a source names as it is written. With no revision, that is all of them."""

    def matches(own: Source) -> bool:
        return (
            own.base == source.base
            and own.revision.startswith(source.revision)
            and source.path in ("", own.path)
            and source.variant.lower() in ("", own.variant.lower())
        )

    return [claim for claim in claims if matches(parse_source(claim.record.source))]


def absent(folder: Folder, source: Source) -> NotFoundError:
    return NotFoundError(f"{folder.path} has nothing of {source}. `preheat llama ls` lists it.")


def plan(
    folder: Folder,
    going: Sequence[Claim] = (),
    *,
    max_size: int | None = None,
    older_than: float | None = None,
    with_unclaimed: bool = False,
) -> Removal:
    """What goes: these models, old ones, and then the least recently used, down to a size."""
    entries = folder.entries()
    claims = folder.claims(entries)
    keys = {claim.record.key for claim in going}
    idle = [claim for claim in claims if not folder.is_seeding(claim.record.key)]
    if older_than is not None:
        keys.update(claim.record.key for claim in idle if time.time() - claim.used > older_than)
    spared = set() if with_unclaimed else unclaimed(entries, claims)
    total = sum(stored.size for stored in entries.values())
    queue = iter(idle)
    while True:
        names = unclaimed(entries, (c for c in claims if c.record.key not in keys)) - spared
        freed = sum(entries[name].size for name in names)
        if max_size is None or total - freed <= max_size or (claim := next(queue, None)) is None:
            gone = [claim for claim in claims if claim.record.key in keys]
            return Removal(gone, names, freed, total - freed)
        keys.add(claim.record.key)


def make_room(folder: Folder, need: int, max_size: int | None) -> list[Claim]:
    """Remove nothing unless `need` more bytes then fit. Returns the models that went."""
    removal = plan(folder, max_size=None if max_size is None else max_size - need)
    if max_size is not None and removal.left + need > max_size:
        raise NoSpaceError(
            f"This share needs {format_size(need)} more, and {format_size(removal.left)} of "
            f"{folder.path} is unclaimed or being seeded, so it does not fit in --max-size "
            f"{format_size(max_size)}.\nRaise that, or run `preheat llama prune --unclaimed`."
        )
    if (free := disk.free_space(folder.path)) is not None and need > free + removal.freed:
        raise NoSpaceError(
            f"This share needs {format_size(need)} more, but {folder.path} has "
            f"{format_size(free)} free.\nFree some space (`preheat llama prune --max-size`), or "
            "set LLAMA_CACHE to a larger disk, for ggml-rpc-server too."
        )
    folder.remove(removal.claims, removal.names)
    return removal.claims


def is_whole(folder: Folder, entry: Entry) -> bool:
    with folder.view(entry.fnv1a64) as data:
        return records.is_intact(data, entry)


def faults(folder: Folder, claim: Claim) -> list[str]:
    """The tensors whose entries are damaged, or were seeded and are gone."""
    expected = {
        name: entry
        for name, entry in claim.record.tensors.items()
        if entry.seeded or entry.fnv1a64 in claim.entries
    }
    results = parallel(lambda entry: is_whole(folder, entry), [*expected.values()], machine.cores())
    return [name for name, whole in zip(expected, results, strict=True) if not whole]


def unclaimed_faults(folder: Folder, names: Sequence[str]) -> list[str]:
    """Those whose bytes do not hash to their own names."""

    def is_damaged(name: str) -> bool:
        with folder.view(name) as data:
            return fnv1a64(data) != name

    results = parallel(is_damaged, names, machine.cores())
    return [name for name, damaged in zip(names, results, strict=True) if damaged]
