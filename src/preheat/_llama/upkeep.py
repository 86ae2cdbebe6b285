"""Managing a worker's cache by model: finding, removing and making room."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from preheat._errors import NoSpaceError, NotFoundError
from preheat._llama.folder import Claim, EntryFolder, unclaimed
from preheat._llama.hashes import ModelHashes
from preheat._llama.records import EntryHashes
from preheat._llama.weights import END_SIZE, GgufModel
from preheat._origins import Source, parse_source
from preheat._system import disk
from preheat._units import format_size


class EntryRemoval(NamedTuple):
    """What is to go from a folder."""

    claims: list[Claim]
    names: set[str]
    freed: int
    left: int


def adopt(folder: EntryFolder, weights: GgufModel) -> None:
    """Claim the entries of a model that others wrote: by its hashes, or else by size and end."""
    hashes, entries = ModelHashes(weights), folder.entries()
    record = hashes.record().merged(folder.record(weights.key))
    by_size: dict[int, list[str]] = {}
    for name in unclaimed(entries, folder.claims(entries)):
        by_size.setdefault(entries[name].size, []).append(name)
    nameless = [t for t in weights.tensors.values() if t.name not in record.tensors]
    nameless = [tensor for tensor in nameless if tensor.size in by_size]
    ends = {
        (size, bytes(folder.read(name, END_SIZE))): name
        for size in {tensor.size for tensor in nameless}
        for name in by_size[size]
    }
    for tensor, tail in zip(nameless, weights.ends(nameless), strict=True):
        if tail is not None and (found := ends.get((tensor.size, tail))):
            record.tensors[tensor.name] = EntryHashes(found, tensor.size, sure=False)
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


def absent(folder: EntryFolder, source: Source) -> NotFoundError:
    return NotFoundError(f"{folder.path} has nothing of {source}. `preheat llama ls` lists it.")


def plan(
    folder: EntryFolder,
    going: Sequence[Claim] = (),
    *,
    max_size: int | None = None,
    older_than: float | None = None,
    with_unclaimed: bool = False,
) -> EntryRemoval:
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
            return EntryRemoval(gone, names, freed, total - freed)
        keys.add(claim.record.key)


def make_room(folder: EntryFolder, need: int, max_size: int | None) -> list[Claim]:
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
