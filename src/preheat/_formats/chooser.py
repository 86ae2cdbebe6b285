"""Which of a snapshot's files are the model that a source names."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from preheat._errors import Error, NotFoundError, UsageError
from preheat._formats import families, names
from preheat._formats.families import Family
from preheat._formats.listing import (
    Choice,
    Listing,
    is_export,
    of_family,
    of_files,
    of_index,
    of_plain,
    with_extras,
    with_folder_files,
)

_LAYER_ID = "{layer_id}"
_MAX_LISTED = 40  # more than any repository's quantisations, and still one screen
_MODULE = re.compile(r"(?:\A|[/_])\d+_")  # sentence-transformers numbers them: 2_Dense


class _AmbiguousError(Exception):
    """A folder holds several models: a load has to name one, though a pull need not."""


def choose(
    paths: Sequence[str], *, path: str, variant: str, spell: Callable[[str, str], str]
) -> Choice:
    """The model that `path` and `variant` name among `paths`, all the files of a snapshot.

    `path` is a folder, a file or a template. `spell(path, variant)` gives a source to paste.
    """
    chooser = _Chooser(Listing(paths), spell)
    path = path.strip("/")
    if _LAYER_ID in path:
        if variant:
            raise UsageError(
                f"The template {path} names its files, so it takes no variant. "
                f"Write {variant} into the template if their names have it, or leave it out."
            )
        return chooser.template(path)
    if path in chooser.listing.files:
        return replace(chooser.file(path, variant), is_named=True)
    if not path or path in chooser.listing.folders or chooser.listing.below(path):
        try:
            return chooser.folder(path, variant)
        except _AmbiguousError as error:
            choice = with_folder_files(chooser.listing, of_files(chooser.listing, path))
            return replace(choice, why_not=str(error), is_ambiguous=True, variant=variant)
    raise chooser.not_found(path, f"There is no file or folder {path}")


def _lines(sources: Iterable[str]) -> str:
    ordered = sorted(set(sources))
    if len(ordered) > _MAX_LISTED:
        ordered[_MAX_LISTED:] = [f"and {len(ordered) - _MAX_LISTED:,} more"]
    return "".join(f"\n  {source}" for source in ordered)


def _of_format(found: Iterable[Family], *suffixes: str) -> list[Family]:
    return [family for family in found if family.suffix in suffixes]


class _Chooser:
    """Finds the model in a file, a folder or a template."""

    def __init__(self, listing: Listing, spell: Callable[[str, str], str]) -> None:
        self.listing, self.spell = listing, spell

    def not_found(self, path: str, problem: str) -> NotFoundError:
        near = _lines(self.spell(other, "") for other in self.listing.near(path))
        advice = f"Did you mean:{near}" if near else "Check the path and the revision."
        return NotFoundError(f"{problem} in {self.spell('', '')}. {advice}")

    def file(self, path: str, variant: str) -> Choice:
        folder = names.folder_of(path)
        beside = self.listing.families(folder)
        family = next((f for f in beside if path == f.index or path in f.files), None)
        if variant and not (family and families.matching([family], variant, "")):
            raise UsageError(
                f"{path} is one file, and not the variant {variant}. "
                f"Name one or the other: {self.spell(path, '')} or {self.spell(folder, variant)}"
            )
        if names.is_index(path):
            choice = of_index(self.listing, folder, path, family)
        elif family and len(names.split_parts(path)) > 1:
            choice = of_family(self.listing, folder, family)
        elif names.has_header(path):
            choice = of_files(self.listing, folder, weights=(path,))
        elif family:
            alone = replace(family, index=None, total=0, files=[path])
            choice = of_plain(
                self.listing,
                folder,
                [family if path == family.index else alone],
                self.spell(folder, ""),
            )
        else:
            why_not = (
                f"{path} is not a weights file that Preheat can load. Name a safetensors or "
                "GGUF file, an index or a folder; `preheat pull` fetches any file as it is."
            )
            return Choice(folder, plain=(path,), why_not=why_not)
        return with_extras(choice, self.listing.find(folder, names.COMPANION_NAMES))

    def template(self, template: str) -> Choice:
        first, *rest = map(re.escape, template.split(_LAYER_ID))
        pattern = re.compile(first + "(?P<id>[^/]+)" + "(?P=id)".join(rest))
        by_number: dict[int, str] = {}
        others = []
        for path in self.listing.files:
            match = pattern.fullmatch(path)
            if not match or not names.has_header(path):
                continue
            if not re.fullmatch("[0-9]{1,18}", match["id"]):
                others.append(path)
            elif (twin := by_number.setdefault(int(match["id"]), path)) != path:
                raise families.left_over(twin, path, f"layer {int(match['id'])}")
        if not by_number and not others:
            raise self.not_found(template, f"No .safetensors or .gguf file matches {template}")

        inner = names.folder_of(template.partition(_LAYER_ID)[0])
        around = (inner, names.folder_of(inner))
        index = next(filter(None, map(self._safetensors_index, around)), None)
        configured = (f for f in around if self.listing.find(f, names.CONFIG_NAMES))
        folder = names.folder_of(index) if index else next(configured, inner)
        layer_ids = {by_number[number]: number for number in sorted(by_number)}
        choice = of_files(self.listing, folder, index=index, weights=(*layer_ids, *sorted(others)))
        return with_folder_files(self.listing, replace(choice, layer_ids=layer_ids))

    def folder(self, folder: str, variant: str) -> Choice:
        listing = self.listing
        components = self._components(folder)
        is_pipeline = bool(components and listing.find(folder, ["model_index.json"]))
        below = [family for other in listing.below(folder) for family in listing.families(other)]
        choice = None if is_pipeline else self._pick(folder, variant, below)
        if components:
            return self._pipeline(folder, variant, choice, components)
        if choice:
            return with_folder_files(self.listing, choice)

        if not listing.families(folder):
            homes = {family.folder for family in _of_format(below, ".safetensors")}
            homes.update(filter(self._mlc_index, listing.below(folder)))
            homes = homes or {family.folder for family in _of_format(below, *names.PLAIN_SUFFIXES)}
            if len(homes) > 1:
                raise _AmbiguousError(
                    f"{self.spell(folder, '')} has weights only in its subfolders. Name one:"
                    + _lines(self.spell(home, variant) for home in homes)
                )
            if homes:
                inner = self.folder(homes.pop(), variant)
                if inner.config is None and listing.find(folder, names.CONFIG_NAMES):
                    # As in a repository whose only weights are in onnx/: the root is the model.
                    config = listing.find(folder, names.CONFIG_NAMES)[0]
                    return with_folder_files(
                        self.listing, replace(inner, folder=folder, config=config)
                    )
                return inner
        raise self._no_weights(
            folder, variant, listing.families(folder) + _of_format(below, ".gguf")
        )

    def _pick(self, folder: str, variant: str, below: Sequence[Family] = ()) -> Choice | None:
        """The weights right in `folder`, or a GGUF quantisation from `below` it."""
        here = self.listing.families(folder)
        ggufs = _of_format([*here, *below], ".gguf")
        models = families.models_among(ggufs)
        safetensors = _of_format(here, ".safetensors")
        plain = _of_format(here, *names.PLAIN_SUFFIXES)
        if variant:
            safetensors, gguf, plain = (
                families.matching(found, variant, folder) for found in (safetensors, models, plain)
            )
            if not gguf and not families.is_quantisation(variant):  # it may name a draft
                gguf = families.matching([f for f in ggufs if not f.is_auxiliary], variant, folder)
        elif plain and not any(family.folder == folder for family in models):
            gguf = []  # what lies below a .bin model is an export of it
        else:
            gguf = models or (ggufs if not plain else [])

        pickled = [family for family in plain if family.is_main and family.is_for_torch]
        if pickled:
            safetensors = [family for family in safetensors if not family.is_adapter]
        if safetensors:
            family = self._one(folder, safetensors)
            # `vae.safetensors` is no copy of the `pytorch_model.bin` or `m-Q8_0.gguf` beside it.
            others = pickled + [f for f in gguf if f.folder == folder]
            rivals = [f for f in others if not f.label.lower().startswith(family.stem)]
            if rivals and not family.is_main:
                raise self._several(folder, [family, *rivals])
            return of_family(self.listing, folder, family)
        if not variant and (index := self._mlc_index(folder)):
            return of_index(self.listing, folder, index, None)
        if gguf:
            family = self._one(folder, gguf)
            projectors = [
                path
                for other in ggufs
                if other.is_projector and other.folder in (folder, family.folder)
                for path in other.files
            ]
            choice = of_family(self.listing, folder, family)
            return with_extras(choice, projectors, self.listing.manifests(projectors))
        if not plain:
            return None
        return of_plain(
            self.listing, folder, self._best_plain(folder, plain), self.spell(folder, "")
        )

    def _one(self, folder: str, found: list[Family]) -> Family:
        best = families.best(found)
        if len(best) == 1:
            return best[0]
        raise self._several(folder, best)

    def _several(self, folder: str, found: list[Family]) -> _AmbiguousError:
        return _AmbiguousError(
            f"{self.spell(folder, '')} holds several models or variants. Name one:"
            + self._sources(folder, found)
        )

    def _best_plain(self, folder: str, found: list[Family]) -> list[Family]:
        found = [f for f in found if not f.is_openvino] or found
        suffix = min((family.suffix for family in found), key=names.PLAIN_SUFFIXES.index)
        found = _of_format(found, suffix)
        # Under other names, several files are likely to be pieces of one model: take them all.
        usual = [family for family in found if family.is_usual]
        return [self._one(folder, usual)] if usual else found

    def _sources(self, folder: str, found: list[Family]) -> str:
        """A source for each family: by its variant where that is enough, else by its path."""
        by_variant = Counter(family.variant.lower() for family in found)
        sources = []
        for family in found:
            if family.variant and by_variant[family.variant.lower()] == 1:
                sources.append(self.spell(folder, family.variant))
            elif family.label.isdigit() and family.suffix in names.HEADER_SUFFIXES:
                sources.append(self.spell(names.join(family.folder, _LAYER_ID + family.suffix), ""))
            elif family.total and not family.index and family.suffix != ".gguf":
                # The first shard's path would name that shard alone.
                sources.append(self.spell(family.folder, family.label))
            else:
                sources.append(self.spell(family.first, ""))
        return _lines(sources)

    def _no_weights(self, folder: str, variant: str, found: list[Family]) -> Error:
        source = self.spell(folder, "")
        found = [f for f in found if f.suffix != ".gguf"] + families.models_among(
            _of_format(found, ".gguf")
        )
        if variant and found:
            found = _of_format(found, *names.HEADER_SUFFIXES) or found
            choices = self._sources(folder, found)
            return NotFoundError(f"{source} has no variant {variant}. It has:{choices}")
        held = _lines(map(names.name_of, self.listing.folders.get(folder, ())))
        return NotFoundError(
            f"{source} holds no weights. Check the path and the revision."
            + (f" It has:{held}" if held else "")
        )

    def _components(self, folder: str) -> list[str]:
        """The folders with weights that a diffusers or sentence-transformers model is made of."""
        listing = self.listing
        if not listing.find(folder, ["model_index.json", "modules.json"]):
            return []
        below = [other for other in listing.below(folder) if not is_export(folder, other)]
        if listing.find(folder, ["model_index.json"]):
            nested = {other for other in below if listing.find(other, ["model_index.json"])}
            below = [other for other in below if nested.isdisjoint((other, names.folder_of(other)))]
        else:
            below = [other for other in below if _MODULE.search(other[len(folder) :])]
        found = sorted(other for other in below if listing.families(other))
        return [c for c in found if any(f.is_for_torch for f in listing.families(c))] or found

    def _pipeline(
        self, folder: str, variant: str, own: Choice | None, components: list[str]
    ) -> Choice:
        picked = {component: self._pick(component, variant) for component in components}
        if variant and own is None and not any(picked.values()):
            known = {f.variant for other in (folder, *picked) for f in self.listing.families(other)}
            raise NotFoundError(
                f"{self.spell(folder, '')} has no variant {variant}. It has:"
                + _lines(self.spell(folder, other) for other in known)
            )
        # A variant is often published for the large components only.
        if own is None and not self.listing.find(folder, ["model_index.json"]):
            own = self._pick(folder, "")
        parts = tuple(
            with_extras(part, self.listing.loose_files(component))
            for component in components
            if (part := picked[component] or self._pick(component, ""))
        )
        if own is None:
            why_not = (
                f"{self.spell(folder, '')} is a pipeline of several models. "
                "`preheat pull` fetches it whole; to load tensors, name one component:"
            ) + _lines(self.spell(c, variant if picked[c] else "") for c in components)
            own = replace(of_files(self.listing, folder), why_not=why_not)
        return with_folder_files(self.listing, replace(own, parts=parts))

    def _mlc_index(self, folder: str) -> str | None:
        return next(iter(self.listing.find(folder, names.MLC_INDEX_NAMES)), None)

    def _safetensors_index(self, folder: str) -> str | None:
        found = [f for f in _of_format(self.listing.families(folder), ".safetensors") if f.index]
        return families.best(found)[0].index if found else None
