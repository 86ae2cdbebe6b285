"""What a pull takes: every file, but those known to be a second copy or training state."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple, Self

from preheat._errors import NotFoundError, UsageError
from preheat._formats import families, names
from preheat._formats.families import Family
from preheat._formats.listing import RUNTIME_FOLDER, TRAINING_FOLDER, Choice, Listing
from preheat._manifest import MANIFEST_SUFFIX, File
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
    r"\.(bin|pt|pth|pkl|safetensors|distcp)|events\.out\.tfevents\..*|.*imatrix\.(dat|gguf)"
    r"|run-\w+\.wandb",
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
_EXPORTED = re.compile(
    r"(openvino_|diffusion_flax_)\w+|(en|de)coder_(with_past_)?model(_merged)?"
    r"|model(_(o\d|avx\w+|arm64))?"
)
_EXPORTED_TOWER = re.compile(r"embed_tokens|vision_encoder|(text|vision)_model")
_ONNX_TENSORS = re.compile(r"onnx__\w+|Constant_\d+_attr__value|.+\.(weight|bias)|weights\.pb")
# Words for what serves a model. Whatever its size, such a file is not the model over again.
_PART = re.compile(
    r"(?<![a-z0-9])(lora|adapter|embeds?|d?vae|(en|de|vo)coder|codec|vad|tokenizer|head|controlnet"
    r"|(mm)?proj(ector|ection)?|voices?|speakers?|upscaler|refiner|inpaint(ing)?)(?![a-z])"
)
_REPO_NOTICES = re.compile(
    r"(readme|licen[cs]e|notice)(\.(md|txt))?|\.gitattributes", re.IGNORECASE
)
_CODE = (".py", ".ipynb", ".js", ".sh", ".c", ".cpp", ".cu", ".h", ".metal")
_SMALL = 1 << 20
_WIDEST_RATIO = 32  # between the sizes of one model at 32 bits a weight and at 1
# Formats that hold a whole model for a runtime of its own.
_RUNTIME_SUFFIXES = (".gguf", ".tflite", ".mlmodel", ".pte", ".ggml", ".llamafile", ".litertlm")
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
    files: Mapping[str, File], top: str, choice: Choice, own: Collection[str], wanted: FileFilter
) -> Pull:
    """Sort the files under the folder `top`. `own` has those that the model's weights are in."""
    start = names.join(top, "")
    listing = Listing([path for path in files if path.startswith(start) or path in own])
    if choice.is_named:
        reasons = dict.fromkeys(listing.files.keys() - {*own, *choice.extras}, "")
    else:
        reasons = _Sorter(listing, files, top, choice, own).reasons()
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

    def __init__(
        self,
        listing: Listing,
        files: Mapping[str, File],
        top: str,
        choice: Choice,
        own: Collection[str],
    ) -> None:
        self.listing, self.choice, self.own = listing, choice, own
        self.homes = {top, *map(names.folder_of, own)}
        self.sizes = Counter[str]()
        """By path. An ONNX file counts its external data."""
        for path in listing.files:
            self.sizes[names.onnx_owner(path) or path] += files[path].size
        self.left: dict[str, str] = {}

    def reasons(self) -> dict[str, str]:
        listing, own, left = self.listing, self.own, self.left
        found: list[Family] = []
        for folder, paths in listing.folders.items():
            left |= dict.fromkeys(filter(is_training_state, paths), _TRAINING)
            if any(map(_is_saved_step, self._way_to(folder))):
                left |= dict.fromkeys(filter(self._is_state, paths), _TRAINING)
            found += [family for family in listing.families(folder) if family.first not in left]
        self._find_copies(found)
        for paths in listing.folders.values():
            graphs = [path for path in paths if names.suffix(path) == ".onnx"]
            if graphs and all(path in left for path in graphs):
                tensors = (path for path in paths if _ONNX_TENSORS.fullmatch(names.name_of(path)))
                left |= dict.fromkeys(tensors, left[graphs[0]])
        for path in listing.files:
            if (owner := _owner(path)) in left:
                left[path] = left[owner]
        # With nothing else around it, the model's subfolder is the folder that a pull gives.
        inside = names.join(self.choice.folder, "")
        outside = [p for p in listing.files if not p.startswith(inside) and p not in left]
        if all(_REPO_NOTICES.fullmatch(names.name_of(path)) for path in outside):
            left |= dict.fromkeys(outside, _OUTSIDE)
        # Where no name marks the model, a trainer's files can be among those taken for it.
        state = {path for path, why in left.items() if why == _TRAINING}
        kept = {*own, *self.choice.extras} - (set() if state.issuperset(own) else state)
        return {path: why for path, why in left.items() if path not in kept}

    def _way_to(self, folder: str) -> list[str]:
        """The steps to `folder` that lead away from the model's own folders."""
        steps: list[str] = []
        while folder and not any(f"{home}/".startswith(f"{folder}/") for home in self.homes):
            folder, _, name = folder.rpartition("/")
            steps.insert(0, name)
        return steps

    def _is_state(self, path: str) -> bool:
        """Whether a file in a folder that a trainer saved is a part of its state."""
        if names.is_weights(path) or names.indexed_name(path):
            return True
        is_large = self.sizes[path] > _SMALL and names.suffix(path) not in _CODE
        return is_large or names.suffix(path) in (".distcp", ".metadata")

    def _size(self, family: Family) -> int:
        return sum(self.sizes[path] for path in family.files)

    def _identity(self, family: Family) -> tuple[str, str]:
        """Its folder and name, less its precision and runtime: equal for copies."""
        steps = family.folder.split("/")
        away = len(steps) - len(self._way_to(family.folder))
        steps[away:] = [step for step in steps[away:] if not RUNTIME_FOLDER.fullmatch(step)]
        name = _without_precision(family.label, family.suffix)
        last = steps[-1].lower() if steps else ""
        if _precision_of(last, family.suffix) and _without_precision(last, family.suffix) in (
            "",
            name,
        ):
            steps.pop()
        return "/".join(steps), "model" if _THE_MODEL.fullmatch(name) else name

    def _is_same_weights(self, family: Family, size: int) -> bool:
        """Whether a family is a copy of weights that have its identity and this size."""
        name = _without_precision(family.label, family.suffix)
        # Only some formats have libraries that call a model just that.
        is_standard = name != "model" or family.suffix in (".safetensors", ".onnx")
        if is_standard and _THE_MODEL.fullmatch(name):
            return True
        return size / _WIDEST_RATIO <= self._size(family) <= size * _WIDEST_RATIO

    def _could_be_copy(self, family: Family, size: int) -> bool:
        """Whether weights under another name have the size of a copy, and no name of a part."""
        path = "/".join([*self._way_to(family.folder), family.label]).lower()
        if not size or _PART.search(path):
            return False
        bits = re.search(r"\d+", "".join(_precision(family)[:1]))
        # The original may have 32 bits a weight, and a copy may lack a tied head.
        least = min(int(bits[0]) if bits else 16, 16) / 32 * 0.7
        return least <= self._size(family) / size <= 10

    def _find_copies(self, found: list[Family]) -> None:
        choice = self.choice
        ours = [f for f in found if any(path in self.own for path in (f.index, *f.files))]
        held = Counter[str]()
        for path in self.own:
            held[names.folder_of(path)] += self.sizes[path]
        largest = max(held.values(), default=0)
        taken = {self._identity(f): self._size(f) or held[f.folder] for f in ours}
        is_gguf = not choice.is_ambiguous and (not ours or any(f.suffix == ".gguf" for f in ours))
        if is_gguf or choice.layer_ids or names.is_mlc_index(choice.index or ""):
            taken.setdefault((choice.folder, "model"), held.total())
        stems = {(f.folder, f.stem): self._size(f) for f in ours if f.variant}
        in_torch = {f.folder for f in ours if f.is_main and f.is_for_torch}
        ggufs = families.models_among([f for f in found if f.suffix == ".gguf" and f.variant])
        quantised = {self._identity(f)[1] for f in ours if f.suffix == ".gguf"} - {"", "model"}
        homes = {f.folder for f in ours if f.suffix in names.HEADER_SUFFIXES}
        is_pipeline = bool(choice.parts and choice.why_not)

        def is_copy(family: Family) -> bool:
            folder, name = self._identity(family)
            size = taken.get((folder, name), stems.get((family.folder, family.stem)))
            if size is None and name in quantised and family in ggufs:  # in whichever folder
                size = largest
            if size is not None and self._is_same_weights(family, size):
                return True
            if name.startswith("params_shard_") and family.folder in homes:  # MLC's
                return True
            is_apart = any(map(RUNTIME_FOLDER.fullmatch, self._way_to(family.folder)[:1]))
            is_export = family.suffix in (".onnx", ".msgpack") or family.is_openvino
            is_known = _EXPORTED.fullmatch(name) or (is_apart and _EXPORTED_TOWER.fullmatch(name))
            # A pipeline's `vae/` is exported as `vae_encoder/` and `vae_decoder/`.
            if is_export and is_known and in_torch & {folder, re.sub("_(en|de)coder$", "", folder)}:
                return True
            if is_apart and in_torch and family.label.startswith("consolidated."):  # in `mp8/`
                return True
            is_candidate = (
                is_apart
                or (family.suffix == ".gguf" and in_torch)
                or (family.suffix in _RUNTIME_SUFFIXES and folder in in_torch)
                # Beside a pipeline's folders may lie the same model as one file.
                or (is_pipeline and family.folder == choice.folder)
            )
            return bool(is_candidate) and self._could_be_copy(family, held[folder] or largest)

        rivals: dict[tuple[str, str], list[Family]] = {}
        our_ids = set(map(id, ours))
        for family in found:
            if id(family) in our_ids:
                self._find_left_overs(family)
            elif is_copy(family):
                self._leave([family], _COPY)
            else:
                rivals.setdefault(self._identity(family), []).append(family)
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
            size = max(map(self._size, best))
            self._leave(
                [f for f in group if f not in best and self._is_same_weights(f, size)], _COPY
            )

    def _find_left_overs(self, family: Family) -> None:
        """Beside an index, a file of another numbering is the same model cut in another way."""
        if family.index:
            totals = {families.total_of(path) for path in family.files if path in self.own}
            others = (path for path in family.files if families.total_of(path) not in totals)
            self.left |= dict.fromkeys(others, _COPY) | {family.index: _STALE}

    def _leave(self, found: Iterable[Family], why: str) -> None:
        self.left |= {path: why for it in found for path in (it.index, *it.files) if path}


def _is_saved_step(name: str) -> bool:
    """Whether a trainer saves its state in a folder of this name. `runs/` may hold anything."""
    return bool(TRAINING_FOLDER.fullmatch(name)) and name.lower() not in ("runs", "wandb")


def _owner(path: str) -> str:
    """The weights file that `path` is a part of, or describes."""
    path = path.removesuffix(MANIFEST_SUFFIX)
    if names.suffix(path) == ".xml":  # OpenVINO's graph
        return path[:-4] + ".bin"
    return names.onnx_owner(path) or path


def _with_usual_precisions(text: str, suffix: str) -> str:
    """GGUF's `f16` is spelt `fp16`, as in other formats."""
    return _GGUF_PRECISION.sub(r"fp\1", text) if suffix == ".gguf" else text


def _precision_of(text: str, suffix: str) -> tuple[str, ...]:
    return tuple(sorted(set(_PRECISION.findall(_with_usual_precisions(text, suffix)))))


def _precision(family: Family) -> tuple[str, ...]:
    return _precision_of(names.join(family.folder, family.label).lower(), family.suffix)


def _without_precision(text: str, suffix: str) -> str:
    return "_".join(
        re.findall(r"[^-_. ]+", _PRECISION.sub(" ", _with_usual_precisions(text.lower(), suffix)))
    )
