"""A snapshot's files by folder, and which of them go along with a model's weights."""

import contextlib
import difflib
import itertools
import re
from collections.abc import Collection, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from preheat._errors import Error
from preheat._formats import families, names
from preheat._formats.families import Family
from preheat._manifest import MANIFEST_SUFFIX

_LITTER = re.compile(r"(?:\A|/)(?:\._|\.DS_Store\Z|(?:\.git|\.cache|__MACOSX)/)")
RUNTIME_FOLDER = re.compile(
    r"onnx|openvino|original|coreml|tflite|gguf|metal|.*\.mlpackage", re.IGNORECASE
)
TRAINING_FOLDER = re.compile(
    r"runs|wandb|checkpoint-\d+|last-checkpoint|global_step_?\d+|(optimizer|\w+_fsdp)_\d+",
    re.IGNORECASE,
)
_MAX_COMPARED = 2000  # difflib takes about 0.1 ms a name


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
    """What libraries read along with the weights: the tokenizer, code, manifests."""
    parts: tuple["Choice", ...] = ()
    """A pipeline's components that have weights. The others are among the extras."""
    plain: tuple[str, ...] = ()
    """Files that a pull takes whole, because they cannot be read as tensors."""
    why_not: str = ""
    """Why this cannot be loaded as tensors. Empty if it can."""
    is_ambiguous: bool = False
    """Whether that is because the folder holds several models, and a load has to name one."""
    variant: str = ""
    """The one that was asked for of those models."""
    is_named: bool = False
    """Whether the source names a file, and not a folder."""
    unindexed: tuple[str, ...] = ()
    """A whole model under the index's name, in case none of the index's shards is there."""


class Listing:
    """A snapshot's paths, less the litter of file managers and git."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.files = dict.fromkeys(path for path in paths if not _LITTER.search(path))
        self.folders: dict[str, list[str]] = {}
        for path in self.files:
            self.folders.setdefault(names.folder_of(path), []).append(path)
        self._families: dict[str, list[Family]] = {}

    def find(self, folder: str, wanted: Iterable[str]) -> list[str]:
        """The paths of those names that are in `folder`."""
        return [path for name in wanted if (path := names.join(folder, name)) in self.files]

    def below(self, folder: str) -> list[str]:
        """The folders under `folder`, at any depth, that hold a file."""
        start = names.join(folder, "")
        return [other for other in self.folders if other != folder and other.startswith(start)]

    def families(self, folder: str) -> list[Family]:
        if folder not in self._families:
            self._families[folder] = families.group(self.folders.get(folder, ()))
        return self._families[folder]

    def shard_sets(self, *, of_template: bool) -> list[list[str]]:
        """The files that together are one copy of some weights, going by their names alone.

        A template's, and those of an index that has none under its own name, are all that are near.
        """
        sets: dict[tuple[object, ...], list[str]] = {}
        near = {("", suffix) for suffix in names.HEADER_SUFFIXES if of_template}
        near |= {(names.folder_of(it), ".bin") for it in self.files if names.is_mlc_index(it)}
        folders = [f for f in self.folders if not any(map(TRAINING_FOLDER.fullmatch, f.split("/")))]
        found = [family for folder in folders for family in self.families(folder)]
        near |= {(it.folder, it.suffix) for it in found if it.index and not it.files}
        for family in found:
            places = [(it, family.suffix) for it in (family.folder, names.folder_of(family.folder))]
            for path in family.files:
                if total := families.total_of(path):
                    sets.setdefault((*places[0], family.label, total), []).append(path)
                elif not (family.is_usual or family.index) and (at := near.intersection(places)):
                    sets.setdefault(max(at), []).append(path)
        return [paths for paths in sets.values() if len(paths) > 1]

    def manifests(self, paths: Iterable[str]) -> list[str]:
        return [beside for path in paths if (beside := path + MANIFEST_SUFFIX) in self.files]

    def loose_files(self, folder: str) -> list[str]:
        """The files right in `folder` that belong to no copy of the weights."""
        return [path for path in self.folders.get(folder, ()) if _is_loose(path)]

    def loose_files_below(self, folder: str, components: Collection[str]) -> list[str]:
        """The same for its subfolders, less components and those that hold other weights."""
        below = {other: _steps(folder, other) for other in self.below(folder)}
        heavy = {other for other in below if self.families(other)}
        unwanted = {below[other][0] for other in heavy} - {below[c][0] for c in components}
        return [
            path
            for other, steps in below.items()
            if other not in heavy and steps[0] not in unwanted and not is_export(folder, other)
            for path in self.loose_files(other)
        ]

    def near(self, path: str) -> list[str]:
        """The files and folders that a misspelt `path` may have meant."""
        tops = (folder.partition("/")[0] for folder in self.folders)
        known = dict.fromkeys(filter(None, itertools.chain(tops, self.folders, self.files)))
        name, folder = names.name_of(path).lower(), names.folder_of(path)
        moved = [other for other in known if names.name_of(other).lower() == name]
        siblings = (other for other in known if names.folder_of(other) == folder)
        compared = itertools.islice(itertools.chain(siblings, known), _MAX_COMPARED)
        return (moved or difflib.get_close_matches(path, list(dict.fromkeys(compared))))[:3]


def is_export(folder: str, other: str) -> bool:
    """Whether the way from `folder` down to `other` leads through an export or a trainer's."""
    steps = _steps(folder, other)
    return any(RUNTIME_FOLDER.fullmatch(it) or TRAINING_FOLDER.fullmatch(it) for it in steps)


def _steps(folder: str, other: str) -> list[str]:
    return other[len(folder) :].lstrip("/").split("/")


def _is_loose(path: str) -> bool:
    name = names.name_of(path)
    return not (
        names.is_weights(name)
        or names.is_mlc_index(name)
        or names.indexed_name(name)
        or name.endswith(MANIFEST_SUFFIX)
        or (name.startswith("openvino_") and name.endswith(".xml"))
    )


def of_files(
    listing: Listing, folder: str, *, index: str | None = None, weights: tuple[str, ...] = ()
) -> Choice:
    config = next(iter(listing.find(folder, names.CONFIG_NAMES)), None)
    extras = tuple(listing.manifests(weights))
    return Choice(folder, index=index, weights=weights, config=config, extras=extras)


def of_family(listing: Listing, folder: str, family: Family) -> Choice:
    if family.index:
        choice = of_index(listing, folder, family.index, family)
        for copy in sorted(families.group(family.files), key=lambda it: it.total):
            with contextlib.suppress(Error):
                return replace(choice, unindexed=families.whole(copy))
        return choice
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


def with_folder_files(listing: Listing, choice: Choice) -> Choice:
    """`choice`, with the files in and below its folder that are no weights as its extras."""
    components = [part.folder for part in choice.parts]
    return with_extras(
        choice,
        listing.loose_files(choice.folder),
        listing.loose_files_below(choice.folder, components),
    )


def with_extras(choice: Choice, *more: Iterable[str]) -> Choice:
    extras = set(choice.extras).union(*more) - {choice.index, *choice.weights, *choice.plain}
    return replace(choice, extras=tuple(sorted(extras)))
