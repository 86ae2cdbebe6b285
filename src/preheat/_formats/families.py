"""Sorting weights files into families: the files that together are one copy of a model."""

import re
from collections.abc import Iterable

import msgspec

from preheat._errors import FormatError, NotFoundError
from preheat._formats import names

_NUMBERING = re.compile(r"[-_.]([0-9]{1,6})-of-([0-9]{1,6})(?![0-9])", re.IGNORECASE)
_DOTTED_VARIANT = re.compile(r"\.([a-z][\w-]*)\Z", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![a-z0-9])"
    r"((?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|NL|X{0,2}[SML]))*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?))"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
_DRAFT = re.compile(r"(?<![a-z0-9])(mtp|nextn|draft(er)?|eagle\d|dflash)(?![a-z0-9])", re.I)
# Files with the extension of weights that hold a trainer's state, or a tokenizer.
_NOT_A_MODEL = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?|tokenizer)\.\w+", re.IGNORECASE
)
# What libraries call a model's own weights, in the order that they look for them.
_USUAL_STEMS = (
    *("pytorch_model", "model", "diffusion_pytorch_model"),
    *("open_clip_model", "open_clip_pytorch_model"),
    *("tf_model", "flax_model", "adapter_model"),
)


class Family(msgspec.Struct):
    """One file, numbered shards, or an index."""

    folder: str
    suffix: str
    label: str
    """The name, less its numbering and extension."""
    variant: str
    total: int = 0
    """How many files their names say there are, or 0 if they are not numbered."""
    index: str | None = None
    files: list[str] = []

    @property
    def first(self) -> str:
        return self.index or self.files[0]

    @property
    def stem(self) -> str:
        return self.label.lower().removesuffix("." + self.variant.lower())

    @property
    def is_usual(self) -> bool:
        return self.stem in _USUAL_STEMS

    @property
    def is_adapter(self) -> bool:
        return self.stem == "adapter_model"

    @property
    def is_main(self) -> bool:
        """Whether its name or its index shows it to be the model, and not a file beside that."""
        return (self.is_usual or self.index is not None) and not self.is_adapter

    @property
    def is_openvino(self) -> bool:
        return self.label.startswith("openvino_")

    @property
    def is_for_torch(self) -> bool:
        return self.suffix in (".safetensors", ".bin", ".pt", ".pth") and not self.is_openvino

    @property
    def is_projector(self) -> bool:
        return self.suffix == ".gguf" and "mmproj" in self.label.lower()

    @property
    def is_auxiliary(self) -> bool:
        """A GGUF file that serves a model: a projector, or an importance matrix."""
        is_matrix = self.suffix == ".gguf" and "imatrix" in self.label.lower() and not self.variant
        return self.is_projector or is_matrix

    def rank(self) -> tuple[bool, bool, int, bool]:
        """The lowest is the model itself, where several lie together."""
        usual = _USUAL_STEMS.index(self.stem) if self.is_usual else len(_USUAL_STEMS)
        return self.stem == "consolidated", self.index is None, usual, self.total > 0


def group(paths: Iterable[str]) -> list[Family]:
    """The families among `paths`. An index takes in the shards that are named after it."""
    families: dict[tuple[str, str, str, int], Family] = {}
    indexes: dict[tuple[str, str, str], Family] = {}
    for path in paths:
        whole = names.indexed_name(path)
        name = whole or names.name_of(path)
        suffix = names.suffix(name)
        if not names.is_weights(name) or names.onnx_owner(name) or _NOT_A_MODEL.fullmatch(name):
            continue
        folder, label, total = names.folder_of(path), name[: -len(suffix)], 0
        if numbering := _NUMBERING.search(label):
            total = int(numbering[2])
            label = (label[: numbering.start()] + label[numbering.end() :]).removesuffix(suffix)
        key = (folder, suffix, label, total)
        if whole:
            variant = _variant(folder, suffix, label)
            indexes.setdefault(key[:3], Family(folder, suffix, label, variant, index=path))
            continue
        if key not in families:
            families[key] = Family(folder, suffix, label, _variant(folder, suffix, label), total)
        families[key].files.append(path)
    result = list(indexes.values())
    for key, family in families.items():
        if key[:3] in indexes:
            indexes[key[:3]].files += family.files
        else:
            result.append(family)
    return result


def total_of(path: str) -> int:
    """How many files there are by this one's name, or 0 if it is not numbered."""
    numbering = _NUMBERING.search(names.name_of(path))
    return int(numbering[2]) if numbering else 0


def _variant(folder: str, suffix: str, label: str) -> str:
    if suffix == ".gguf":
        found = _QUANTISATION.findall(label) or _QUANTISATION.findall(names.name_of(folder))
        return str(found[-1]) if found else ""
    match = _DOTTED_VARIANT.search(label)
    return match[1] if match else ""


def matching(families: list[Family], variant: str, below: str) -> list[Family]:
    """Those of this variant, or else those that have it as a word in their path from `below`."""
    exact = [family for family in families if family.variant.lower() == variant.lower()]
    if exact := exact or [family for family in families if family.label == variant]:
        return exact
    # An underscore goes on with the word, so that Q4_K does not match Q4_K_M.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(variant)}(?!\w)", re.IGNORECASE)
    return [f for f in families if word.search(names.join(f.folder[len(below) :], f.label))]


def models_among(ggufs: list[Family]) -> list[Family]:
    """Less those that serve a model. A draft is a model only where no other is quantised."""
    models = [family for family in ggufs if not family.is_auxiliary]
    full = [f for f in models if not _DRAFT.search(names.join(names.name_of(f.folder), f.label))]
    return full if any(family.variant for family in full) else models


def is_quantisation(variant: str) -> bool:
    return bool(_QUANTISATION.fullmatch(variant))


def best(families: list[Family]) -> list[Family]:
    """Those with the strongest claim to be the model: one, unless the user has to pick."""
    families = [family for family in families if not family.is_auxiliary] or families
    families = [family for family in families if family.is_main] or families
    plain = [family for family in families if not family.variant]
    # `m.gguf` is the plain form of `m-Q8_0.gguf`. `vae.gguf` beside that is another model.
    labels = [family.label.lower() for family in families if family.variant]
    stems = tuple(family.stem for family in plain)
    if any(f.is_usual or f.index for f in plain) or any(it.startswith(stems) for it in labels):
        families = plain
    if len({family.variant.lower() for family in families}) > 1:
        return families
    # Among other names, nothing says which is the model: not being one file, nor being several.
    if not any(f.is_usual or f.index for f in families) and len({f.stem for f in families}) > 1:
        return families
    lowest = min(family.rank() for family in families)
    return [family for family in families if family.rank() == lowest]


def whole(family: Family) -> tuple[str, ...]:
    """The files of a family that has no index, in order, once none is found to be missing."""
    if not family.total:
        return tuple(family.files)
    by_number: dict[int, str] = {}
    for path in family.files:
        numbering = _NUMBERING.search(path, len(family.folder))
        assert numbering is not None
        if (twin := by_number.setdefault(int(numbering[1]), path)) != path:
            raise left_over(twin, path, f"part {int(numbering[1])}")
        before, after = path[: numbering.start(1)], path[numbering.end(1) :]
        width = len(numbering[1]) if numbering[1].startswith("0") else 1
    first = 0 if 0 in by_number else 1
    for number in range(first, first + family.total):
        if number not in by_number:
            raise NotFoundError(
                f"{before}{number:0{width}}{after} is missing: only {len(by_number)} of the "
                f"model's {family.total} parts are there. Upload or copy the rest beside them."
            )
    return tuple(by_number[number] for number in sorted(by_number))


def left_over(one: str, other: str, what: str) -> FormatError:
    return FormatError(
        f"{one} and {other} both hold {what}. "
        "One is probably left from an earlier upload: remove it."
    )
