"""A model's files: its weights, and what goes along with them."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from preheat._formats import families, names
from preheat._formats.families import Family
from preheat._formats.listing import Listing


class Choice(msgspec.Struct, frozen=True):
    """A model's files, as paths in its snapshot."""

    folder: str
    index: str | None = None
    """Where there is one, it says which files hold the tensors."""
    weights: tuple[str, ...] = ()
    """The weights files where there is no index, and always a template's."""
    layer_ids: dict[str, int] = {}
    """The layer in each of a template's files whose id is a number."""
    config: str | None = None
    extras: tuple[str, ...] = ()
    """What else a pull takes, so that the folder works."""
    parts: tuple["Choice", ...] = ()
    """A pipeline's components that have weights. The others are among the extras."""
    plain: tuple[str, ...] = ()
    """Files that a pull takes whole, because they cannot be read as tensors."""
    why_not: str = ""
    """Why this cannot be loaded as tensors. Empty if it can."""


def of_files(
    listing: Listing, folder: str, *, index: str | None = None, weights: tuple[str, ...] = ()
) -> Choice:
    config = next(iter(listing.find(folder, names.CONFIG_NAMES)), None)
    extras = tuple(listing.manifests(weights))
    return Choice(folder, index=index, weights=weights, config=config, extras=extras)


def of_family(listing: Listing, folder: str, family: Family) -> Choice:
    if family.index:
        return of_index(listing, folder, family.index, family)
    return of_files(listing, folder, weights=families.whole(family))


def of_index(listing: Listing, folder: str, index: str, family: Family | None) -> Choice:
    # Only the index knows its shards, so their names must do to find their manifests.
    is_mlc = names.is_mlc_index(index)
    shards = family.files if family else []
    if not shards:
        suffix = ".bin" if is_mlc else ".safetensors"
        nearby = (p for f in (folder, *listing.below(folder)) for p in listing.folders[f])
        shards = [path for path in nearby if names.suffix(path) == suffix]
    # Each release of WebLLM knows only one of the two names.
    twins = listing.find(folder, names.MLC_INDEX_NAMES) if is_mlc else []
    return with_extras(of_files(listing, folder, index=index), listing.manifests(shards), twins)


def of_plain(listing: Listing, folder: str, found: list[Family], source: str) -> Choice:
    files = [
        path
        for family in found
        for path in ([family.index, *family.files] if family.index else families.whole(family))
    ]
    graphs = [path[:-4] + ".xml" for path in files if names.suffix(path) == ".bin"]
    owners = set(files)
    files += [path for path in listing.folders[folder] if names.onnx_owner(path) in owners]
    files += [path for path in graphs if path in listing.files]
    why_not = (
        f"The weights in {source} are {found[0].suffix} files "
        f"({names.name_of(found[0].first)}), and Preheat loads tensors only from safetensors, "
        "GGUF and MLC. Convert them, or fetch them as plain files with `preheat pull`."
    )
    choice = replace(of_files(listing, folder), plain=tuple(sorted(files)), why_not=why_not)
    return with_extras(choice, listing.manifests(files))


def furnished(listing: Listing, choice: Choice) -> Choice:
    """`choice`, with all else that its folder needs."""
    components = [part.folder for part in choice.parts]
    return with_extras(
        choice,
        listing.loose_files(choice.folder),
        listing.loose_files_below(choice.folder, components),
    )


def with_extras(choice: Choice, *more: Iterable[str]) -> Choice:
    extras = set(choice.extras).union(*more) - {choice.index, *choice.weights, *choice.plain}
    return replace(choice, extras=tuple(sorted(extras)))
