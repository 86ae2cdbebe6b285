"""A model's tensors across its files, and which of them a selection picks."""

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from preheat._errors import (
    AccessError,
    ChangedError,
    DiscardedError,
    FormatError,
    IntegrityError,
    NotFoundError,
    OriginError,
    UsageError,
    warn,
)
from preheat._formats import Choice
from preheat._formats.families import total_of
from preheat._formats.names import name_of
from preheat._formats.ties import ties_of
from preheat._manifest import TensorInfo
from preheat._model.picked import Picked
from preheat._model.shards import Shards
from preheat._selection import OUTSIDE, Architecture, Selection
from preheat._transfer import CallContext, Layout, SnapshotContent, Want
from preheat._units import shown

T = TypeVar("T")

# Which end of the model a template's file belongs to, by its id.
_INPUT = re.compile(r"input|embed|first|pre", re.IGNORECASE)
_OUTPUT = re.compile(r"output|head|final|last|post", re.IGNORECASE)


def _ties(
    by_file: Iterable[Mapping[str, str]], is_wanted: Callable[[str], bool]
) -> dict[str, list[str]]:
    """`Picked.ties`, from each file's tied names."""
    found: dict[str, list[str]] = {}
    for name, held in (tie for ties in by_file for tie in ties.items()):
        found.setdefault(held, [held]).append(name)
    return {held: list(filter(is_wanted, names)) for held, names in found.items()}


class Checkpoint:
    """A model's tensors. It reads only the headers that a question needs. Any thread may ask."""

    def __init__(self, content: SnapshotContent, choice: Choice, call: CallContext) -> None:
        if choice.why_not:
            raise (UsageError if choice.is_ambiguous else FormatError)(choice.why_not)
        self.content, self.choice = content, choice
        self.shards = Shards(content, choice, call)
        self.handed_out = content.handed_out
        self._local = threading.local()  # the call, for the architecture's questions
        self._forget_derived()

    def _forget_derived(self) -> None:
        self._weight_map: dict[str, str] | None = None
        self._has_unlisted = False
        """Whether `_weight_map` has been completed with what the index does not list."""
        self._header_error: Exception | None = None
        """Why the origin did not give every header, if it was asked."""
        self._infos: dict[Layout, dict[str, TensorInfo]] = {}
        self._architectures: dict[bool | None, Architecture] = {}

    def restarting(self, action: Callable[[], T], call: CallContext) -> T:
        """Run `action`, and again if a file fails its hash under it."""

        # Only the first attempt tells: a later one finds what that one fetched.
        was_cached: list[bool] = []

        def forget(error: DiscardedError) -> None:
            self.forget(error)
            was_cached.append(call.progress.cached > 0)
            if was_cached == [True]:
                warn(f"{error}\nFetching it again. Tensors loaded from it earlier may be wrong.")

        return self.content.restarting(action, forget)

    def forget(self, error: DiscardedError) -> None:
        """Drop what was learnt from a discarded file. Raises if its tensors were handed out."""
        self.shards.forget(error.key)
        self._forget_derived()
        if error.key in self.handed_out:
            self.handed_out.discard(error.key)
            raise IntegrityError(
                f"{error}\nThe tensors already taken from it may be wrong: load them again."
            ) from None

    def listed_weight_map(self, call: CallContext) -> Mapping[str, str]:
        """The file that holds each tensor, as far as an index says it with no header read."""
        if self._weight_map is None:
            if self.shards.listed is not None:
                listed = self.shards.listed
                self._weight_map = {it: path for path in self.shards.paths for it in listed[path]}
            else:
                self._weight_map = self._weight_map_in(self.shards.layouts(self.shards.paths, call))
        return self._weight_map

    def weight_map(self, call: CallContext) -> Mapping[str, str]:
        """The file that holds each tensor. It takes every header: an index may leave some out."""
        weight_map, shards = self.listed_weight_map(call), self.shards
        if shards.listed is not None and not self._has_unlisted:
            try:
                layouts = shards.layouts(shards.paths, call)
            except (OriginError, AccessError) as error:
                # What is cached loads with the origin down, unless its index is known to be short.
                layouts = shards.cached(shards.paths)
                if isinstance(error, ChangedError) or any(
                    map(self._has_unindexed, layouts.values())
                ):
                    raise
                self._header_error = None if self.content.readers.offline else error
            if longer := {path: it for path, it in layouts.items() if self._has_unindexed(it)}:
                self._weight_map = {**weight_map, **self._weight_map_in(longer)}
                self._architectures = {}
            self._has_unlisted = True
        return self.listed_weight_map(call)

    def _has_unindexed(self, layout: Layout) -> bool:
        """Whether a shard holds a tensor, or a tied name, that the index gives to no file."""
        listed = self.shards.listed
        return listed is not None and len(self._names_in(layout)) > len(listed[layout.file.path])

    def _names_in(self, layout: Layout) -> list[str]:
        return [*(info.name for info in self.tensors_of(layout)), *self._ties_in(layout)]

    def _ties_in(self, layout: Layout) -> dict[str, str]:
        """Tools copy metadata: a tie is void once an index gives its name to another file."""
        ties, path = ties_of(layout.header), layout.file.path
        is_listed = ties and self.shards.listed is not None
        weight_map = self.listed_weight_map(CallContext()) if is_listed else {}
        return {name: held for name, held in ties.items() if weight_map.get(name, path) == path}

    def _weight_map_in(self, layouts: Mapping[str, Layout]) -> dict[str, str]:
        weight_map: dict[str, str] = {}
        for path, layout in layouts.items():
            for name in self._names_in(layout):
                if weight_map.setdefault(name, path) != path:
                    raise FormatError(
                        f"Both {weight_map[name]} and {path} hold the tensor {shown(name)}. "
                        "One is probably left from an earlier upload: remove it, or name the "
                        "other in an index."
                    )
        return weight_map

    def find(self, name: str, call: CallContext) -> tuple[Layout, TensorInfo]:
        weight_map = self.listed_weight_map(call)
        if isinstance(name, str) and name not in weight_map:
            weight_map = self.weight_map(call)
        if not isinstance(name, str) or name not in weight_map:
            raise NotFoundError(
                f"{self.content.snapshot.name} has no tensor {shown(name)}. `keys()` lists them."
            )
        [layout] = self.shards.layouts([weight_map[name]], call).values()
        info = self._by_name(layout)[name]
        return layout, info if info.name == name else replace(info, name=name)

    def _by_name(self, layout: Layout) -> dict[str, TensorInfo]:
        if layout not in self._infos:
            infos = {info.name: info for info in layout.tensors}
            tied = {name: infos[held] for name, held in self._ties_in(layout).items()}
            self._infos[layout] = infos | tied
        return self._infos[layout]

    def tensors_of(self, layout: Layout) -> list[TensorInfo]:
        """A file's share of the model: all but what an index gives to another file."""
        listed, path = self.shards.listed, layout.file.path
        if listed is None or len(listed[path]) == len(layout.tensors):
            return layout.tensors
        weight_map = self.listed_weight_map(CallContext())
        others = {name for name in self._by_name(layout) if weight_map.get(name, path) != path}
        return [info for info in layout.tensors if info.name not in others]

    def pick(self, selection: Selection, call: CallContext, *, ordered: bool = False) -> Picked:
        """The whole model is put in layer order only if it has to be `ordered`."""
        if selection.is_all:
            layouts = self.shards.layouts(self.shards.paths, call)
            is_unindexed = self.shards.listed is None and len(layouts) > 1
            if is_unindexed or any(map(self._has_unindexed, layouts.values())):
                self.weight_map(call)  # no name may be in two files
            if not ordered:
                files = {it: self.tensors_of(it) for it in layouts.values()}
                return Picked(files, None, None, _ties(map(self._ties_in, files), lambda _: True))
        if selection.layers is not None or selection.stage is not None:
            self._refuse_lone_shard()
        if self.shards.listed is None or selection.is_all:
            return self._select(selection, call)
        if self.choice.layer_ids and not self._has_unlisted:  # a layer's file is all of it
            with contextlib.suppress(NotFoundError, UsageError):
                picked = self._select(selection, call)
                if not any(map(self._has_unindexed, picked.files)):
                    return picked
        self.weight_map(call)
        picked = self._select(selection, call)
        if (error := self._header_error) and not self._is_cached(picked):
            # Whatever is fetched is chosen with every header known.
            self._has_unlisted, self._header_error = False, None
            raise error
        return picked

    def _is_cached(self, picked: Picked) -> bool:
        return all(
            not Want.of(layout, infos).spans - self.content.state(layout.file).present
            for layout, infos in picked.files.items()
        )

    def _refuse_lone_shard(self) -> None:
        path, *others = self.shards.paths
        if not others and self.shards.listed is None and (total := total_of(path)) > 1:
            index = re.sub(r"[-_.]\d+-of-\d+", "", name_of(path)) + ".index.json"
            raise UsageError(
                f"{path} is one of {total:,} shards, and a layer may go on in another. Give their "
                f"folder or their index ({index}) as the source, or select by names."
            )

    def _select(self, selection: Selection, call: CallContext) -> Picked:
        weight_map = self._weight_map_for(selection, call)
        tied = self._tied(call) if selection.stage is not None else None
        architecture = self._architecture(weight_map, tied, call)
        names = architecture.select(selection)
        layouts = self.shards.layouts(list(dict.fromkeys(weight_map[name] for name in names)), call)
        files: dict[Layout, list[TensorInfo]] = {layout: [] for layout in layouts.values()}
        tables = {path: (files[it], self._by_name(it)) for path, it in layouts.items()}
        if ties := _ties(map(self._ties_in, files), set(names).__contains__):
            names = list(dict.fromkeys(tables[weight_map[name]][1][name].name for name in names))
        for name in names:
            infos, by_name = tables[weight_map[name]]
            infos.append(by_name[name])
        layers = None if selection.is_all else self._layers(weight_map, names)
        return Picked(files, names, layers, ties)

    def _layers(self, weight_map: Mapping[str, str], names: Iterable[str]) -> tuple[int, ...]:
        layer_of = self.known_architecture(weight_map).layer_of
        return tuple(sorted({OUTSIDE if (n := layer_of(name)) is None else n for name in names}))

    def architecture(self, call: CallContext) -> Architecture:
        return self._architecture(self.weight_map(call), self._tied(call), call)

    def layers(self, call: CallContext) -> list[int]:
        if self.choice.layer_ids:
            return sorted(self.choice.layer_ids.values())
        return self._architecture(self.weight_map(call), None, call).layers

    def _tied(self, call: CallContext) -> bool | None:
        config = self.shards.config(call)
        for part in (config, config.get("text_config")):
            if isinstance(part, dict) and isinstance(tied := part.get("tie_word_embeddings"), bool):
                return tied
        return None

    def _architecture(
        self, weight_map: Mapping[str, str], tied: bool | None, call: CallContext
    ) -> Architecture:
        self._local.call = call
        if weight_map is not self._weight_map:
            return self._new_architecture(weight_map, tied, self._sizes)
        if tied not in self._architectures:
            self._architectures[tied] = self._new_architecture(weight_map, tied, self._sizes)
        return self._architectures[tied]

    def known_architecture(self, weight_map: Mapping[str, str]) -> Architecture:
        """One that fetches nothing: it counts the bytes of those headers that are here."""
        for architecture in self._architectures.values() if weight_map is self._weight_map else ():
            if len(architecture.stacks) < 2:
                return architecture

        def sizes() -> dict[str, int]:
            known = dict.fromkeys(weight_map, 0)
            for layout in self.shards.cached(dict.fromkeys(weight_map.values())).values():
                known.update((info.name, info.size) for info in layout.tensors)
            return known

        return self._new_architecture(weight_map, None, sizes)

    def _new_architecture(
        self, weight_map: Mapping[str, str], tied: bool | None, sizes: Callable[[], dict[str, int]]
    ) -> Architecture:
        ids = self.choice.layer_ids
        if not ids:
            return Architecture(
                list(weight_map), sizes=sizes, bounds=self._bounds(weight_map), tied=tied
            )
        return Architecture(
            list(weight_map),
            sizes=sizes,
            tied=tied,
            numbered={name: ids[path] for name, path in weight_map.items() if path in ids},
            layer_sizes=self._layer_sizes(),
        )

    def _sizes(self) -> dict[str, int]:
        layouts = self.shards.layouts(self.shards.paths, self._local.call)
        return {n: self._by_name(it)[n].size for it in layouts.values() for n in self._names_in(it)}

    def _bounds(self, weight_map: Mapping[str, str]) -> Callable[[Sequence[str]], tuple[int, int]]:
        def bounds(names: Sequence[str]) -> tuple[int, int]:
            """They take at least the files that they fill, and at most those that they touch."""
            counts = Counter(weight_map[name] for name in names)
            listed, files = self.shards.listed or {}, self.content.files
            filled = [path for path, count in counts.items() if count == len(listed.get(path, ()))]
            # A header takes far under 1 kB a tensor.
            least = sum(max(files[path].size - 1000 * counts[path], 0) for path in filled)
            return least, sum(files[path].size for path in counts)

        return bounds

    def _layer_sizes(self) -> dict[int, int]:
        """A template's bytes by layer, from the listing, with the other files at their ends."""
        ids, files = self.choice.layer_ids, self.content.files
        sizes = {layer: files[path].size for path, layer in ids.items()}
        for path in self.choice.weights:
            if path not in ids:
                is_input, is_output = (bool(end.search(name_of(path))) for end in (_INPUT, _OUTPUT))
                if is_input or not is_output:
                    sizes[min(sizes)] += files[path].size
                if is_output or not is_input:
                    sizes[max(sizes)] += files[path].size
        return sizes

    def _weight_map_for(self, selection: Selection, call: CallContext) -> Mapping[str, str]:
        """With a layer a file and no index, only the files that the selection needs are opened."""
        ids = self.choice.layer_ids
        by_layer = selection.layers is not None or selection.stage is not None
        if not (ids and by_layer) or self.shards.listed is not None or selection.stack is not None:
            return self.listed_weight_map(call)
        layers = set(self._new_architecture({}, None, dict).layers_for(selection))
        if selection.stage is not None:
            # What every stage needs lies in the first layer, or outside the stack.
            layers |= {min(ids.values()), OUTSIDE}
        paths = [path for path in self.shards.paths if ids.get(path, OUTSIDE) in layers]
        return self._weight_map_in(self.shards.layouts(paths, call))

    def known_weight_map(self) -> Mapping[str, str]:
        """`weight_map`, as far as it can be told without fetching."""
        if self.shards.listed is not None:
            layouts = self.shards.cached(self.shards.paths)
            longer = {
                path: layout for path, layout in layouts.items() if self._has_unindexed(layout)
            }
            weight_map = self.listed_weight_map(CallContext())
            return {**weight_map, **self._weight_map_in(longer)} if longer else weight_map
        return self._weight_map_in(self.shards.cached(self.shards.paths))
