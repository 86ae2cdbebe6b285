"""What a pull takes: every file, but those known to be a second copy or training state."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple, Self

from preheat._errors import NotFoundError, UsageError
from preheat._formats import families, names
from preheat._formats.families import Family
from preheat._formats.listing import RUNTIME_FOLDER, TRAINING_FOLDER, Choice, Listing
from preheat._manifest import MANIFEST_SUFFIX
from preheat._selection import Selection
from preheat._units import shown

Globs = str | Iterable[str] | None

_COPY = "another format or precision of weights that are taken"
_UNDECIDED = "one of several variants"
_TRAINING = "training state"
_OUTSIDE = "outside the model's folder"
_STALE = "left over from an earlier upload"

_TRAINING_FILE = re.compile(
    r"(training_args|optim(izer)?(_world_size|_state)?|extra_state_world_size|(lr_)?scheduler"
    r"|rng_state|random_states|.*optim_states)([-_.]?(\d+|rank|of))*"
    r"\.(bin|pt|pth|pkl|safetensors|distcp)|events\.out\.tfevents\..*|.*imatrix\.(dat|gguf)",
    re.IGNORECASE,
)
_PRECISION = re.compile(
    r"(?<![a-z0-9])(?:(?:ud-|i1-)?[it]?q\d(?:f16|(?:_(?:\d|k|nl|x{0,2}[sml]))*)|(?:bf|fp)(?:16|32)"
    r"|fp[48](?:_e\dm\d[a-z]*)?(?:_scaled)?|(?:mx|nv)fp[48](?:_moe)?|float(?:16|32)|q?u?int[48](?:f16)?"
    r"|nf4|bnb4|\d{1,2}-?bits?|quantized|imat|non_ema)(?![a-z0-9])"
)
_GGUF_PRECISION = re.compile(r"(?<![a-z0-9])f(16|32)(?![a-z0-9])")  # elsewhere, a VAE's factor
# What the libraries call a folder's one model, and the pieces that ONNX exports make of it.
_THE_MODEL = re.compile(
    r"((pytorch|tf|flax|rust|coreml|openvino|ggml|open_clip(_pytorch)?)_)?model(_fsdp)?"
    r"|consolidated(_\d+)?"
)
_EXPORTED = re.compile(r"(openvino_|diffusion_flax_)\w+|(en|de)coder_(with_past_)?model(_merged)?")
# Formats that hold a whole model for a runtime of its own, so that none serves a torch model.
_RUNTIME_SUFFIXES = (".tflite", ".mlmodel", ".pte", ".ggml", ".llamafile", ".litertlm")
_MODEL_SUFFIXES = (*names.HEADER_SUFFIXES, ".pt", ".pth", ".ckpt")
_FORMATS = (*names.HEADER_SUFFIXES, *names.PLAIN_SUFFIXES)


class FileFilter(NamedTuple):
    """What the user adds to a pull's files, and takes away from them."""

    all: bool = False
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def of(cls, all: bool, include: Globs, exclude: Globs) -> Self:
        return cls(bool(all), _globs("include", include), _globs("exclude", exclude))

    def check(self, selection: Selection) -> None:
        if any(self) and not selection.is_all:
            raise UsageError(
                "all, include and exclude choose whole files, so they do not go with layers, a "
                "stage or names."
            )


class Pull(NamedTuple):
    """A model's files, sorted into those to fetch and the others."""

    taken: list[str]
    left_out: dict[str, str]
    """Why, by path. Those that the user excluded are not here."""


def _globs(option: str, value: object) -> tuple[str, ...]:
    items = list(value) if isinstance(value, Iterable) and type(value) is not str else [value]
    if value is not None and not all(isinstance(item, str) and item for item in items):
        raise UsageError(f"Cannot use {option} {shown(value)}. Give a glob ('onnx/*'), or a list.")
    return () if value is None else tuple(map(str, items))


def is_training_state(path: str) -> bool:
    is_sharded_state = path.endswith(".distcp") and "optimizer/" in path
    return is_sharded_state or bool(_TRAINING_FILE.fullmatch(names.name_of(path)))


def sort_files(
    paths: Iterable[str], top: str, choice: Choice, own: Collection[str], wanted: FileFilter
) -> Pull:
    """Sort the files under the folder `top`. `own` has those that the model's weights are in."""
    start = names.join(top, "")
    listing = Listing([path for path in paths if path.startswith(start) or path in own])
    if choice.is_named:
        reasons = dict.fromkeys(listing.files.keys() - {*own, *choice.extras}, "")
    else:
        reasons = _Sorter(listing, top, choice, own).reasons()
    if choice.is_ambiguous and not (wanted.all or wanted.include):
        has_weights = any(names.is_weights(path) for path in listing.files.keys() - reasons.keys())
        if _UNDECIDED in reasons.values() or not has_weights:
            raise UsageError(f"{choice.why_not}\nOr pull with --include GLOB, or with --all.")

    def matching(glob: str) -> set[str]:
        glob = glob.removeprefix("./").rstrip("/")
        forms = [before + glob + after for before in ("", start) for after in ("", "/*")]
        return {p for p in listing.files if any(p == it or fnmatchcase(p, it) for it in forms)}

    for glob in wanted.include:
        if not (found := matching(glob)):
            raise NotFoundError(
                f"No file matches {shown(glob)}. A glob must match a file's whole path, or a "
                "folder. `preheat pull` lists the files that it leaves out."
            )
        reasons = {path: why for path, why in reasons.items() if path not in found}
    excluded = set[str]().union(*map(matching, wanted.exclude))
    reasons = {} if wanted.all else reasons
    taken = [path for path in listing.files if path not in reasons and path not in excluded]
    if not taken:
        raise UsageError("Every file is excluded. A file that is excluded cannot be included.")
    return Pull(taken, {path: why for path, why in reasons.items() if why and path not in excluded})


class _Sorter:
    """Finds the files that a model is known to do without."""

    def __init__(self, listing: Listing, top: str, choice: Choice, own: Collection[str]) -> None:
        self.listing, self.top, self.choice, self.own = listing, top, choice, own
        self.left: dict[str, str] = {}

    def reasons(self) -> dict[str, str]:
        listing, own, left = self.listing, self.own, self.left
        homes = {self.top, *map(names.folder_of, own)}
        found: list[Family] = []
        by_name = {folder: _folder_reason(folder, homes) for folder in listing.folders}
        # `onnx/` is a copy only of something: beside `voices/a.bin`, it is the model.
        has_original = self.choice.index is not None or any(
            family.is_main or family.suffix in _MODEL_SUFFIXES
            for folder, why in by_name.items()
            for family in (() if why else listing.families(folder))
        )
        for folder, paths in listing.folders.items():
            if (why := by_name[folder]) and (has_original or why != _COPY):
                left |= dict.fromkeys(paths, why)
                continue
            left |= dict.fromkeys(filter(is_training_state, paths), _TRAINING)
            found += [family for family in listing.families(folder) if family.first not in left]
        self._find_copies(found)
        for folder in {family.folder for family in found} - homes:
            if all(family.first in left for family in listing.families(folder)):
                why = left[listing.families(folder)[0].first]
                left |= {path: why for path in listing.folders[folder] if path not in left}
        for path in listing.files:
            if (owner := _owner(path)) in left:
                left[path] = left[owner]
        inside = names.join(self.choice.folder, "")
        outside = [p for p in listing.files if not p.startswith(inside) and p not in left]
        if not any(map(names.is_weights, outside)):
            left |= dict.fromkeys(outside, _OUTSIDE)
        # Where no name marks the model, a trainer's files can be among those taken for it.
        state = {path for path, why in left.items() if why == _TRAINING}
        kept = {*own, *self.choice.extras} - (set() if state.issuperset(own) else state)
        return {path: why for path, why in left.items() if path not in kept}

    def _find_copies(self, found: list[Family]) -> None:
        choice = self.choice
        ours = [f for f in found if any(path in self.own for path in (f.index, *f.files))]
        taken = {_identity(family) for family in ours}
        if not choice.is_ambiguous and (not ours or any(f.suffix == ".gguf" for f in ours)):
            taken.add((choice.folder, "model"))
        if choice.layer_ids or names.is_mlc_index(choice.index or ""):
            taken.add((choice.folder, "model"))
        stems = {(f.folder, f.stem) for f in ours if f.variant}
        in_torch = {f.folder for f in ours if f.is_main and f.is_for_torch}
        ggufs = families.models_among([f for f in found if f.suffix == ".gguf" and f.variant])
        quantised = {_identity(f)[1] for f in ours if f.suffix == ".gguf"} - {"", "model"}
        homes = {f.folder for f in ours if f.suffix in names.HEADER_SUFFIXES}
        is_pipeline = bool(choice.parts and choice.why_not)

        def is_copy(family: Family) -> bool:
            name = _identity(family)[1]
            is_export = not family.is_for_torch and (name == "model" or _EXPORTED.fullmatch(name))
            return bool(
                _identity(family) in taken
                or (family.folder, family.stem) in stems
                or (family.suffix == ".gguf" and in_torch)
                or (name.startswith("params_shard_") and family.folder in homes)  # MLC's
                or (name in quantised and family in ggufs)  # in whichever folder
                or (family.folder in in_torch and (is_export or family.suffix in _RUNTIME_SUFFIXES))
                # Beside a pipeline's folders lies the same model as one file.
                or (is_pipeline and (family.folder == choice.folder or (is_export and in_torch)))
            )

        rivals: dict[tuple[str, str], list[Family]] = {}
        our_ids = set(map(id, ours))
        for family in found:
            if id(family) in our_ids:
                self._find_left_overs(family)
            elif is_copy(family):
                self._leave([family], _COPY)
            else:
                rivals.setdefault(_identity(family), []).append(family)
        liked = [*map(_precision, ours), _precision_of(choice.variant.lower(), ".gguf"), ()]
        for group in rivals.values():
            suffix = min((family.suffix for family in group), key=_FORMATS.index)
            best = [family for family in group if family.suffix == suffix]
            precisions = set(map(_precision, best))
            if fitting := [it for it in liked if it in precisions]:
                best = [family for family in best if _precision(family) == fitting[0]]
            elif len(precisions) > 1 and choice.is_ambiguous:
                self._leave(group, _UNDECIDED)
                continue
            self._leave([family for family in group if family not in best], _COPY)

    def _find_left_overs(self, family: Family) -> None:
        """Beside an index, a file of another numbering is the same model cut in another way."""
        if family.index:
            totals = {families.total_of(path) for path in family.files if path in self.own}
            others = (path for path in family.files if families.total_of(path) not in totals)
            self.left |= dict.fromkeys(others, _COPY) | {family.index: _STALE}

    def _leave(self, found: Iterable[Family], why: str) -> None:
        self.left |= {path: why for it in found for path in (it.index, *it.files) if path}


def _folder_reason(folder: str, homes: Collection[str]) -> str:
    """Only the steps count that lead away from the model's own folders."""
    while folder and not any(f"{home}/".startswith(f"{folder}/") for home in homes):
        folder, _, name = folder.rpartition("/")
        if TRAINING_FOLDER.fullmatch(name):
            return _TRAINING
        if RUNTIME_FOLDER.fullmatch(name):
            return _COPY
    return ""


def _owner(path: str) -> str:
    """The weights file that `path` is a part of, or describes."""
    path = path.removesuffix(MANIFEST_SUFFIX)
    if names.suffix(path) == ".xml":  # OpenVINO's graph
        return path[:-4] + ".bin"
    return names.onnx_owner(path) or path


def _marks(text: str, suffix: str) -> str:
    return _GGUF_PRECISION.sub(r"fp\1", text) if suffix == ".gguf" else text


def _precision_of(text: str, suffix: str) -> tuple[str, ...]:
    return tuple(sorted(set(_PRECISION.findall(_marks(text, suffix)))))


def _precision(family: Family) -> tuple[str, ...]:
    return _precision_of(names.join(family.folder, family.label).lower(), family.suffix)


def _identity(family: Family) -> tuple[str, str]:
    """Its folder and name without their precision: equal for copies of the same weights."""

    def bare(text: str) -> str:
        text = _PRECISION.sub(" ", _marks(text.lower(), family.suffix))
        return "_".join(re.findall(r"[^-_. ]+", text))

    name = bare(family.label)
    steps = family.folder.split("/")
    if _precision_of(steps[-1].lower(), family.suffix) and bare(steps[-1]) in ("", name):
        steps.pop()
    return "/".join(steps), "model" if _THE_MODEL.fullmatch(name) else name
