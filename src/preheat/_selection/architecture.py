"""A model's tensors as layers and sides, worked out from their names."""

import fnmatch
import functools
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

from preheat._errors import NotFoundError, UsageError
from preheat._selection.selection import OUTSIDE, OUTSIDE_SPAN, LayerRange, Rank, Selection
from preheat._selection.sides import (
    Side,
    Sides,
    find_draft_layers,
    find_shared,
    find_sides,
    with_sides,
)
from preheat._selection.stacks import (
    Grouping,
    Stack,
    balance,
    find_stacks,
    given_grouping,
    listed,
    match_stack,
    members,
)
from preheat._units import format_ranges, shown

_GLOB = re.compile(r"[*?[]")


class Architecture:
    """Answers selections. Nothing is worked out until it is asked for.

    `sizes()` gives bytes by tensor name. It costs every shard's header, so it is called once at
    most, and only when needed. `bounds(names)` is a cheap lower and upper bound of those tensors'
    bytes. `tied` is the config's `tie_word_embeddings`, or None where it does not say.

    For a source with a layer a file, `numbered` (layer by tensor name) and `layer_sizes` (every
    layer's bytes) stand in for the stack, and `names` may be any subset. Stages are then balanced
    by `layer_sizes` alone, so that they fall the same way whichever names are known.
    """

    def __init__(
        self,
        names: Sequence[str],
        *,
        sizes: Callable[[], Mapping[str, int]],
        bounds: Callable[[Sequence[str]], tuple[int, int]] | None = None,
        tied: bool | None = None,
        stack: str | None = None,
        numbered: Mapping[str, int] | None = None,
        layer_sizes: Mapping[int, int] | None = None,
    ) -> None:
        self._names = names
        self._sizes = functools.cache(sizes)
        self._bounds = bounds
        self._tied = tied
        self._given_stack = stack
        self._numbered = {} if numbered is None and layer_sizes is not None else numbered
        self._layer_sizes = layer_sizes
        self._by_stack: dict[str, Architecture] = {}
        # Not cached_property: in Python 3.11 it holds one lock for all instances, and `sizes()`
        # waits on the network.
        self._found_grouping: Grouping | None = None
        self._found_stack: str | None = None
        self._found_sides: dict[str, Sides] = {}
        self._found_layer_of: dict[str, int] | None = None

    @property
    def stack(self) -> str | None:
        """The main stack's prefix, or None where no tensor is in a layer."""
        if self._found_stack is None:
            self._found_stack = self._main_prefix(exact=True)
        return self._found_stack

    @property
    def stacks(self) -> list[str]:
        return list(self._grouping.stacks)

    @property
    def layers(self) -> list[int]:
        return list(self._main) if self._layer_sizes is None else sorted(self._layer_sizes)

    def layer_of(self, name: str) -> int | None:
        """The tensor's layer in the main stack."""
        if self._found_layer_of is None:
            self._found_layer_of = {
                name: number for number, layer in self._main.items() for name in layer
            }
        return self._found_layer_of.get(name)

    def layers_for(self, selection: Selection) -> list[int]:
        """The layers that the selection's layers or stage covers; all if it has neither.

        `OUTSIDE` is among them only where the selection names it.
        """
        if (other := self.counting_in(selection.stack)) is not self:
            return other.layers_for(selection)
        layers, stage = self.layers, selection.stage
        if selection.layers is not None:
            return sorted({n for span in selection.layers for n in _within(span, layers)})
        if stage is None or stage == Rank(0, 1):
            return layers
        if isinstance(stage, Rank):
            run = self.stages(stage.world)[stage.rank]
            stage = LayerRange(run.start, run.stop)
        return _within(stage, layers, gaps=True)

    def select(self, selection: Selection) -> list[str]:
        """The tensors, in layer order: the input side, the layers, the output side."""
        if (other := self.counting_in(selection.stack)) is not self:
            return other.select(selection)
        if selection.layers is not None:
            main = self._main
            layers = self.layers_for(selection)
            chosen = [name for number in layers for name in main.get(number, ())]
            if OUTSIDE in layers:
                chosen = with_sides(chosen, self._sides(self.stack or ""), set(Side))
        elif selection.stage is not None:
            chosen = self._stage(self.layers_for(selection))
        elif selection.names is not None:
            # Only the order depends on the main stack here, and that is not worth every header.
            chosen = self._everything(self._main_prefix(exact=False))
        else:
            chosen = self._everything(self.stack)
        if selection.names is None:
            return chosen
        # With a layer a file, a glob's match may be in a file that was not opened.
        by_layer = selection.layers is not None or selection.stage is not None
        is_partial = by_layer and self._numbered is not None
        return _matching(chosen, selection, self._names, is_partial=is_partial)

    def stages(self, world: int) -> list[range]:
        """Each stage's layers, such that the largest stage has as few bytes as can be."""
        layers = self.layers
        _check_world(world, layers)
        if world in (1, len(layers)):
            edges = list(range(0, len(layers) + 1, len(layers) // world))
        else:
            edges = balance(self._weights(), world)
        numbers = [*layers, layers[-1] + 1]
        return [range(numbers[start], numbers[stop]) for start, stop in pairwise(edges)]

    @property
    def _grouping(self) -> Grouping:
        if self._found_grouping is None:
            self._found_grouping = (
                find_stacks(self._names)
                if self._numbered is None
                else given_grouping(self._names, self._numbered)
            )
        return self._found_grouping

    @property
    def _main(self) -> Stack:
        return {} if self.stack is None else self._grouping.stacks[self.stack]

    def _main_prefix(self, *, exact: bool) -> str | None:
        """The stack with the most bytes. Unless it must be `exact`, no header is read to tell."""
        stacks = self._grouping.stacks
        if self._numbered is not None:
            if not any(name in self._numbered for name in self._names):
                return None
            main = next(iter(stacks))
            if self._given_stack is not None and match_stack(self._given_stack, stacks) != main:
                raise UsageError(
                    f"This source has a file for each layer of {shown(main)}, "
                    f"so its layers cannot be counted in {shown(self._given_stack)}."
                )
            return main
        if self._given_stack is not None:
            return match_stack(self._given_stack, stacks)
        if len(stacks) < 2:
            return next(iter(stacks), None)
        rivals = {prefix: members(stack) for prefix, stack in stacks.items()}
        if self._bounds is not None:
            bounds = {prefix: self._bounds(names) for prefix, names in rivals.items()}
            floor = max(low for low, _ in bounds.values())
            rivals = {prefix: rivals[prefix] for prefix in rivals if bounds[prefix][1] >= floor}
        if len(rivals) == 1 or not exact:
            return max(rivals, key=lambda prefix: (len(rivals[prefix]), prefix))
        size = self._sizes().__getitem__
        return max(rivals, key=lambda key: (sum(map(size, rivals[key])), len(rivals[key]), key))

    def counting_in(self, stack: str | None) -> "Architecture":
        """The same model, with this stack as its main one."""
        if stack is None or stack == self._given_stack:
            return self
        if stack not in self._by_stack:
            other = Architecture(
                self._names,
                sizes=self._sizes,
                tied=self._tied,
                stack=stack,
                numbered=self._numbered,
                layer_sizes=self._layer_sizes,
            )
            other._found_grouping = self._grouping
            other._found_stack = other._main_prefix(exact=True)
            self._by_stack[stack] = other
        return self._by_stack[stack]

    def _sides(self, main: str) -> Sides:
        if main not in self._found_sides:
            self._found_sides[main] = find_sides(self._grouping, main, self._tied)
        return self._found_sides[main]

    def _everything(self, main: str | None) -> list[str]:
        if main is None:
            return list(self._names)
        return with_sides(members(self._grouping.stacks[main]), self._sides(main), set(Side))

    def _stage(self, layers: list[int]) -> list[str]:
        every = self.layers
        if layers == every:
            return self._everything(self.stack)
        main = self._main
        inside = [name for number in layers for name in main.get(number, ())]
        if shared := find_shared(main):
            own = set(inside)
            inside = [name for name in shared if name not in own] + inside
        wanted = {Side.EVERY}
        if layers[0] == every[0]:
            wanted |= {Side.INPUT, Side.BOTH}
        if find_draft_layers(main).issuperset(n for n in every if n > layers[-1]):
            wanted |= {Side.OUTPUT, Side.BOTH}
        return with_sides(inside, self._sides(self.stack or ""), wanted)

    def _weights(self) -> list[int]:
        """Each layer's bytes, with the sides on the first and last, less what all stages get."""
        if self._layer_sizes is not None:
            return [self._layer_sizes[number] for number in self.layers]
        sizes, shared = self._sizes(), set(find_shared(self._main))
        weights = [
            sum(sizes[name] for name in layer if name not in shared)
            for layer in self._main.values()
        ]
        for name, side in self._sides(self.stack or "").items():
            if side in (Side.INPUT, Side.BOTH):
                weights[0] += sizes[name]
            if side in (Side.OUTPUT, Side.BOTH):
                weights[-1] += sizes[name]
        return weights


def _check_world(world: int, layers: list[int]) -> None:
    if not layers:
        raise _no_layers()
    if not 1 <= world <= len(layers):
        raise UsageError(
            f"Cannot make {world} stages of the model's {len(layers)} layers "
            f"({_ranges(layers)}). Ask for 1 to {len(layers)} stages."
        )


def _within(span: LayerRange, layers: list[int], *, gaps: bool = False) -> list[int]:
    """The layers in `span`. One with both ends names each of its layers, unless `gaps`."""
    if not layers:
        raise _no_layers()
    if span == OUTSIDE_SPAN:
        return [OUTSIDE]
    start = layers[0] if span.start is None else span.start
    asked = range(start, layers[-1] + 1 if span.stop is None else span.stop, span.step)
    run = layers[bisect_left(layers, asked.start) : bisect_left(layers, asked.stop)]
    found = [number for number in run if number in asked]
    if not found or asked[0] < layers[0] or asked[-1] > layers[-1]:
        missing = asked[-1] if found and asked[0] >= layers[0] else start
        if span.start is None and span.stop is not None and not asked:
            missing = span.stop - 1
    elif len(found) < len(asked) and not gaps and None not in (span.start, span.stop):
        missing = min(set(asked).difference(found))
    else:
        return found
    raise UsageError(
        f"The model has no layer {missing}. Its {len(layers)} layers are {_ranges(layers)} "
        "(a range leaves out its end)."
    )


def _ranges(layers: list[int]) -> str:
    text = format_ranges(layers)
    return text if len(text) < 200 else text[:200].rpartition(",")[0] + ",..."


def _no_layers() -> UsageError:
    return UsageError(
        "The model has no numbered layers (names such as 'model.layers.0.mlp.weight'), "
        "so it has no layers or stages to select. Select by names, or take it whole."
    )


def _matching(
    chosen: list[str], selection: Selection, names: Sequence[str], *, is_partial: bool
) -> list[str]:
    """Those of `chosen` that match. Each glob must match one of `names`, unless `is_partial`."""
    known = set(names)
    matched: set[str] = set()
    for glob in selection.names or ():
        if glob in known:
            matched.add(glob)
            continue
        found: list[str] = []
        if _GLOB.search(glob):
            found = list(filter(re.compile(fnmatch.translate(glob)).match, names))
        if not found and not is_partial:
            raise NotFoundError(f"No tensor matches {shown(glob)}. {_hint(glob, names)}")
        matched.update(found)
    both = [name for name in chosen if name in matched]
    if not both:
        where = f"stage {selection.stage}" if selection.stage else "the layers asked for"
        raise NotFoundError(
            f"No tensor in {where} matches {listed(selection.names or ())}. "
            f"The tensors there are {listed(chosen, 4) or 'none'}."
        )
    return both


def _hint(glob: str, names: Sequence[str]) -> str:
    if not names:
        return "The model has no tensors."
    text = glob.strip("*")
    if text and (name := next((name for name in names if text in name), None)):
        return f"A glob must match the whole name: {shown(f'*{text}*')} finds {shown(name)}."
    return f"The model has {listed(names, 4)}."
