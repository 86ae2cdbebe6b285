"""From picked tensors to present bytes, and from those to a framework's tensors."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from preheat._errors import DiscardedError
from preheat._frameworks import Framework, Target
from preheat._manifest import TensorInfo
from preheat._model.checkpoint import Checkpoint
from preheat._model.picked import Picked
from preheat._model.to_device import freed_on_error, to_device
from preheat._spans import Spans
from preheat._system import machine
from preheat._transfer import (
    CallContext,
    Fetch,
    FileBytes,
    Lag,
    Layout,
    Want,
    batches,
    spans_by_key,
)

T = TypeVar("T")

_PASSING_BATCH = 512 << 20  # what a stream holds in memory at once, where files allow
_LONGEST_RUN = 256 << 20  # tensors made in one go: some frameworks copy them
_SMALL_TENSOR = 128 << 10  # a view of less is a copy
_MAPPINGS_A_STEP = 500  # a process has 65,000 mappings: after each so many, runs grow longer


def wants_of(picked: Picked) -> list[Want]:
    return [Want.of(layout, infos) for layout, infos in picked.files.items()]


def load(
    checkpoint: Checkpoint,
    wants: Sequence[Want],
    target: Target,
    call: CallContext,
    *,
    spare: Mapping[str, Spans],
    verify: bool = False,
) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    target.check(info for want in wants for info in want.infos)
    checkpoint.content.expect(wants, call)
    # What passes through memory on its way to a device need not be there all at once.
    in_parts = checkpoint.content.may_use_memory and not target.is_host
    groups = batches(list(_cut_to_fit(wants)), _PASSING_BATCH) if in_parts else batches(wants)
    lag = Lag.MAPPED if target.maps else Lag.BOUNDED
    with freed_on_error(tensors):
        for batch in groups:
            with checkpoint.content.fetch(
                batch, call, verify=verify, spare=spare, lag=lag
            ) as fetch:
                framework = target.framework()  # imported while the download runs
                wanted = {layout: infos for layout, _, infos in batch}
                if link := framework.link():
                    tensors.update(to_device(link, fetch, wanted, call))
                    fetch.wait()
                else:
                    fetch.wait()
                    for layout, infos in wanted.items():
                        tensors.update(_make(framework, fetch[layout], infos))
    checkpoint.handed_out.update(want.layout.file.key for want in wants)
    return tensors


def _make(framework: Framework, data: FileBytes, infos: Sequence[TensorInfo]) -> dict[str, Any]:
    filled = [info for info in infos if info.size]
    first = min([info.offset for info in filled], default=0)
    end = max([info.offset + info.size for info in filled], default=0)
    buffer, base = data.view(first, end)
    tensors = framework.tensors(buffer, base, infos)
    return dict(zip([info.name for info in infos], tensors, strict=True))


def stream(
    checkpoint: Checkpoint, picked: Picked, target: Target, call: CallContext, *, verify: bool
) -> Generator[tuple[str, Any], None, None]:
    """Each tensor as soon as it and all before it are present."""
    content, names = checkpoint.content, picked.names or ()
    wants = wants_of(picked)
    spare = spans_by_key(wants)
    target.check(info for want in wants for info in want.infos)
    content.expect(wants, call)
    rank = {name: index for index, name in enumerate(names)}
    if content.may_use_memory:
        wants = sorted(_cut_to_fit(wants), key=lambda want: rank[want.infos[0].name])
    made: dict[str, Any] = {}  # tensors that wait for their turn
    turn = 0
    for batch in batches(wants, _PASSING_BATCH if content.may_use_memory else None):
        queue = [(layout, info) for layout, _, infos in batch for info in infos]
        queue.sort(key=lambda item: rank[item[1].name])
        order = [(layout, info.offset, info.offset + info.size) for layout, info in queue]
        with content.fetch(batch, call, order=order, verify=verify, spare=spare) as fetch:
            framework = target.framework()
            for run in _arrivals(fetch, queue):
                link = framework.link()
                if link:
                    made.update(to_device(link, fetch, run, call))
                for layout, infos in () if link else run.items():
                    for group in _mapping_groups(fetch[layout], infos):
                        made.update(_make(framework, fetch[layout], group))
                checkpoint.handed_out.update(layout.file.key for layout in run)
                while turn < len(names) and names[turn] in made:
                    turn += 1
                    yield names[turn - 1], made.pop(names[turn - 1])
            fetch.wait()


def _mapping_groups(data: FileBytes, infos: Sequence[TensorInfo]) -> list[Sequence[TensorInfo]]:
    """Small tensors that a consumer keeps must not hold the memory of large ones that it drops."""
    small = [info for info in infos if info.size < _SMALL_TENSOR]
    is_mixed = 16 * sum(info.size for info in small) < sum(info.size for info in infos)
    if not (small and is_mixed and data.holds_memory(0, data.size)):
        return [infos]
    return [[info for info in infos if info.size >= _SMALL_TENSOR], *([info] for info in small)]


def _cut_to_fit(wants: Iterable[Want]) -> Iterator[Want]:
    """Cut the files that would not fit in memory. Others stay whole, to be checked by hash."""
    for want in wants:
        if want.spans.size <= machine.memory() // 2:
            yield want
            continue
        first = size = 0
        for index, info in enumerate(want.infos, 1):
            size += info.size
            if size > _PASSING_BATCH or index == len(want.infos):
                yield Want.of(want.layout, want.infos[first:index])
                first, size = index, 0


def _arrivals(
    fetch: Fetch, queue: Sequence[tuple[Layout, TensorInfo]]
) -> Iterator[Mapping[Layout, Sequence[TensorInfo]]]:
    """Runs of the queue that are present. Each is mapped afresh, once all of it is there."""
    at = runs = 0
    while at < len(queue):
        run: dict[Layout, list[TensorInfo]] = {}
        least, size = at + 1 + runs // _MAPPINGS_A_STEP, 0
        while at < len(queue) and (at < least or size < _LONGEST_RUN):
            layout, info = queue[at]
            span = info.offset, info.offset + info.size
            if not fetch[layout].has(*span):
                if at >= least:
                    break
                fetch.wait_for(layout, *span)
            run.setdefault(layout, []).append(info)
            at, size = at + 1, size + info.size
        runs += 1
        yield run


def rest_of_stream(checkpoint: Checkpoint, first: list[T], rest: Iterator[T]) -> Iterator[T]:
    """A stream that has begun, and so is past starting again."""
    try:
        while first:
            yield first.pop()
        yield from rest
    except DiscardedError as error:
        checkpoint.forget(error)
        raise
