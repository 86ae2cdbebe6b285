"""What a model is made of, and how much of it is cached, from its headers alone."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from preheat._cache.opened import OpenedModel
from preheat._formats.pulling import FileFilter
from preheat._manifest import File, Level, TensorInfo
from preheat._model import Checkpoint
from preheat._selection import Rank, Selection
from preheat._spans import Spans
from preheat._transfer import CallContext, Want


class Share(msgspec.Struct):
    """Some of a model's tensors."""

    tensors: int = 0
    size: int = 0
    cached: int = 0


class LayerShare(Share, kw_only=True):
    """One layer's tensors."""

    layer: int | None
    """None for the tensors that are in no layer."""


class StageShare(Share, kw_only=True):
    """The tensors that one stage of a pipeline needs."""

    stage: str
    layers: list[int]


class FileShare(msgspec.Struct):
    """One file, and how much of it is cached."""

    path: str
    size: int
    cached: int


class Survey(Share, kw_only=True):
    """What `inspect` shows of a model."""

    source: str
    level: str | None
    """The weakest among what is cached, or None if nothing is."""
    files: list[FileShare]
    dtypes: dict[str, int] = {}
    """Bytes by dtype."""
    stack: str | None = None
    stacks: list[str] = []
    layers: list[LayerShare] = []
    stages: list[StageShare] = []
    selection: Share | None = None
    note: str = ""
    """Why it has no tensors to show."""


def survey(
    opened: OpenedModel, selection: Selection, worlds: Iterable[int], call: CallContext
) -> Survey:
    """`worlds` are the numbers of stages to try. With none, the usual ones that fit."""
    opened.identify(call, fetch=True)
    files = [opened.content.files[path] for path in opened.sort_files(FileFilter(), call).taken]
    opened.register()
    for checkpoint in opened.checkpoints(call):
        checkpoint.shards.layouts(checkpoint.shards.paths, call)
    states = {file.path: _state(opened, file) for file in files}
    weights = [path for c in opened.checkpoints(call) for path in c.shards.paths]
    levels = [states[path][1] for path in (*weights, *opened.choice.plain) if path in states]
    level = min((level for level in levels if level is not None), default=None)
    result = Survey(
        source=str(opened.source),
        level=None if level is None else level.label,
        files=[FileShare(file.path, file.size, states[file.path][0].size) for file in files],
        note=opened.choice.why_not,
    )
    if not result.note:
        present = {path: spans for path, (spans, _) in states.items()}
        _add_tensors(result, opened.checkpoint(call), present, selection, list(worlds), call)
    elif not selection.is_all:
        opened.checkpoint(call)  # which says why not
    opened.settle({})
    return result


def _state(opened: OpenedModel, file: File) -> tuple[Spans, Level | None]:
    """What is here of a file, and the weakest level of what is here of its weights."""
    if opened.is_local:
        return Spans.first(file.size), None
    state = opened.content.state(file, checked=False)
    layouts = (
        c.shards.cached([file.path]) for c in opened.checkpoints(CallContext()) if _has(c, file)
    )
    layout = next((layout for found in layouts for layout in found.values()), None)
    weights = Spans.first(file.size) if layout is None else Want.of(layout, layout.tensors).spans
    levels = (state.level(*span) for span in weights & state.present)
    return state.present, min(levels, default=None)


def _has(checkpoint: Checkpoint, file: File) -> bool:
    return file.path in (checkpoint.shards.listed or checkpoint.shards.paths)


def _add_tensors(
    result: Survey,
    checkpoint: Checkpoint,
    present: dict[str, Spans],
    selection: Selection,
    worlds: list[int],
    call: CallContext,
) -> None:
    found: dict[str, tuple[TensorInfo, int]] = {}
    dtypes = Counter[str]()
    for layout, infos in checkpoint.pick(Selection(), call).files.items():
        spans = present[layout.file.path]
        for info in infos:
            parts = spans.within(info.offset, info.offset + info.size)
            found[info.name] = info, sum(end - start for start, end in parts)
            dtypes[info.dtype] += info.size

    def total(names: Iterable[str]) -> dict[str, int]:
        rows = [found[name] for name in names]
        size, cached = sum(info.size for info, _ in rows), sum(here for _, here in rows)
        return {"tensors": len(rows), "size": size, "cached": cached}

    result.tensors, result.size, result.cached = total(found).values()
    result.dtypes = dict(dtypes.most_common())
    architecture = checkpoint.architecture(call).counting_in(selection.stack)
    result.stack, result.stacks = architecture.stack, architecture.stacks
    members: dict[int | None, list[str]] = {layer: [] for layer in (*architecture.layers, None)}
    for name in found:
        members[architecture.layer_of(name)].append(name)
    result.layers = [LayerShare(layer=n, **total(names)) for n, names in members.items() if names]
    for world in worlds or [n for n in (2, 4) if n <= len(architecture.layers)]:
        for rank in range(len(architecture.stages(world))):
            stage = Selection(stage=Rank(rank, world))
            share = total(architecture.select(stage))
            layers = architecture.layers_for(stage)
            result.stages.append(StageShare(stage=f"{rank}/{world}", layers=layers, **share))
    if not selection.is_all:
        result.selection = Share(**total(architecture.select(selection)))
