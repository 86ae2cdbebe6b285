"""A worker's share of a model, worked out on the worker. No I/O."""

from collections.abc import Collection, Sequence

from preheat._errors import UsageError
from preheat._llama import placement
from preheat._llama.options import Options
from preheat._llama.placement import Device
from preheat._llama.weights import Tensor, Weights
from preheat._selection import Rank, Selection, Span

_HERE = "here"


def share_of(
    weights: Weights,
    selection: Selection,
    options: Options,
    places: Collection[int] = (),
    address: str | None = None,
) -> list[Tensor]:
    """What llama.cpp sends to the worker that has these layers, this stage or these `places`.

    `address` is the worker's own, as overrides name it.
    """
    count = placement.count_layers(weights.metadata, weights.source)
    mine: Collection[int] = range(count + 1)
    if places or isinstance(selection.stage, Rank):
        split = options.split or []
        if isinstance(selection.stage, Rank):
            split, places = [1.0] * selection.stage.world, [selection.stage.rank]
        if not any(split) or max(places) >= len(split):
            raise UsageError(
                "--place counts from zero in a split. Give the same --tensor-split as on the "
                "main host, with a number for that place: --tensor-split 1,1 --place 1"
            )
        assigned = placement.assign(count, options.gpu_layers, split)
        mine = {layer for layer, place in enumerate(assigned) if place in places}
    elif isinstance(selection.stage, Span):
        mine = _layers([selection.stage], count)
        mine |= {count} if count - 1 in mine else set()
    elif selection.layers is not None:
        mine = _layers(selection.layers, count)

    here = Device(_HERE, _HERE, _HERE)
    targets = {o.buffer for o in options.overrides if o.buffer.startswith("RPC")}
    if targets and address is None:
        raise UsageError(
            f"An override names {min(targets)}. Say with --address HOST:PORT which worker this is."
        )
    devices = [Device(it, it, _HERE if it.endswith(f"[{address}]") else it) for it in targets]
    layers = [here if layer in mine else None for layer in range(count + 1)]
    placed = placement.place(weights.tensors, weights.metadata, layers, options, devices)
    return [tensor for name in placed.share(_HERE) if (tensor := weights.tensors[name]).size]


def _layers(spans: Sequence[Span], count: int) -> set[int]:
    layers: set[int] = set()
    for span in spans:
        if (span.start or 0) >= count or (span.stop or 0) > count:
            raise UsageError(f"The model has the layers 0:{count}, and {span} is not among them.")
        layers.update(range(count)[span.start : span.stop : span.step])
    return layers
