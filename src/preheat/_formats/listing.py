"""A snapshot's files by folder, and which of them go along with a model's weights."""

import difflib
import itertools
import re
from collections.abc import Collection, Iterable, Sequence

from preheat._formats import families, names
from preheat._formats.families import Family
from preheat._manifest import MANIFEST_SUFFIX

_LITTER = re.compile(r"(?:\A|/)(?:\._|\.DS_Store\Z|(?:\.git|\.cache|__MACOSX)/)")
# Folders that hold the model again for another runtime, or what its training left.
_EXPORT = re.compile(
    r"onnx|openvino|original|coreml|tflite|gguf|metal|runs|wandb|checkpoint-\d+|.*\.mlpackage",
    re.IGNORECASE,
)
_MAX_COMPARED = 2000  # difflib takes about 0.1 ms a name


class Listing:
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
    """Whether the way from `folder` down to `other` leads through another runtime's folder."""
    return any(map(_EXPORT.fullmatch, _steps(folder, other)))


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
