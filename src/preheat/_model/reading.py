"""From picked tensors to present bytes, and from those to a framework's tensors."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from preheat._errors import DiscardedError
from preheat._frameworks import Framework, Target
from preheat._manifest import File, TensorInfo
from preheat._model.checkpoint import Checkpoint, Picked
from preheat._model.shards import HEADER_THREADS
from preheat._model.upload import upload
from preheat._spans import Spans
from preheat._store import DiskMirror, Mirror
from preheat._system import machine
from preheat._system.threads import parallel
from preheat._transfer import Fetch, Layout, Supply, Want, Work, open_files, read_hashes
from preheat._transfer.admission import check_disk

T = TypeVar("T")

_PASSING_BATCH = 512 << 20  # what a stream holds in memory at once, where files allow
_LONGEST_RUN = 256 << 20  # tensors made in one go: some frameworks copy them
_MAPPINGS_A_STEP = 500  # a process has 65,000 mappings: after each so many, runs grow longer


class Piece(NamedTuple):
    """What one call wants of one file."""

    layout: Layout
    spans: Spans
    infos: Sequence[TensorInfo] = ()

    @classmethod
    def of(cls, layout: Layout, infos: Sequence[TensorInfo]) -> "Piece":
        return cls(layout, Spans([(i.offset, i.offset + i.size) for i in infos]), infos)

    @classmethod
    def whole(cls, layout: Layout) -> "Piece":
        return cls(layout, Spans.first(layout.file.size))


def pieces_of(picked: Picked) -> list[Piece]:
    return [Piece.of(layout, infos) for layout, infos in picked.files.items()]


def spans_by_key(pieces: Iterable[Piece]) -> dict[str, Spans]:
    spans: dict[str, Spans] = {}
    for layout, more, _ in pieces:
        key = layout.file.key
        spans[key] = spans[key] | more if key in spans else more
    return spans


def spans_of(files: Iterable[File]) -> dict[str, Spans]:
    """All of each file, by key."""
    return {file.key: Spans.first(file.size) for file in files}


def batches(pieces: Sequence[Piece], most: int | None = None) -> Iterator[list[Piece]]:
    """Groups that one `Fetch` can hold open, each of about `most` bytes if that is given."""
    batch: list[Piece] = []
    size, files = 0, open_files()
    for piece in pieces:
        size += piece.spans.size
        is_full = len(batch) >= files or (most is not None and size > most)
        if batch and (is_full or batch[-1].layout is piece.layout):
            yield batch
            batch, size = [], piece.spans.size
        batch.append(piece)
    if batch:
        yield batch


def start(supply: Supply, batch: Sequence[Piece], work: Work, **options: Any) -> Fetch:
    """A `Fetch` of the batch, checked against whatever hashes are published."""

    def want(piece: Piece) -> Want:
        return Want(piece.layout, piece.spans, read_hashes(supply, piece.layout, piece.spans, work))

    threads = HEADER_THREADS if supply.may_have_hashes(p.layout.file for p in batch) else 1
    return Fetch(supply, parallel(want, batch, threads), work, **options)


def _check_disk(supply: Supply, pieces: Sequence[Piece]) -> None:
    if len(pieces) > 1:  # one piece is one batch, which checks for itself
        check_disk(supply, [(piece.layout.file, piece.spans) for piece in pieces])


def fill(
    supply: Supply,
    pieces: Sequence[Piece],
    work: Work,
    *,
    verify: bool = False,
    sparing: Mapping[str, Spans] | None = None,
) -> None:
    """Have the store keep these pieces, through a power cut too. It evicts none of `sparing`."""
    spare = spans_by_key(pieces)
    work.expect(sum(piece.spans.size for piece in pieces))
    if supply.room is not None:
        supply.room.check(spare)
    _check_disk(supply, pieces)
    for key, spans in (sparing or {}).items():
        spare[key] = spare[key] | spans if key in spare else spans
    for batch in batches(pieces):
        with start(supply, batch, work, verify=verify, keep=True, spare=spare) as fetch:
            fetch.wait()
            mirrors = [fetch.mirror(piece.layout) for piece in batch]
            unsynced = [m for m in mirrors if isinstance(m, DiskMirror) and not m.is_synced]
            parallel(DiskMirror.sync, unsynced, HEADER_THREADS)


def load(
    checkpoint: Checkpoint,
    pieces: Sequence[Piece],
    target: Target,
    work: Work,
    *,
    spare: Mapping[str, Spans],
    verify: bool = False,
) -> dict[str, Any]:
    work.expect(sum(piece.spans.size for piece in pieces))
    tensors: dict[str, Any] = {}
    target.check(info for piece in pieces for info in piece.infos)
    _check_disk(checkpoint.supply, pieces)
    # What passes through memory on its way to a device need not be there all at once.
    in_parts = checkpoint.supply.may_pass and not target.is_host
    groups = batches(list(_cut_to_fit(pieces)), _PASSING_BATCH) if in_parts else batches(pieces)
    try:
        for batch in groups:
            with start(checkpoint.supply, batch, work, verify=verify, spare=spare) as fetch:
                framework = target.framework()  # imported while the download runs
                wanted = {layout: infos for layout, _, infos in batch}
                if link := framework.link():
                    tensors.update(upload(link, fetch, wanted, work))
                    fetch.wait()
                else:
                    fetch.wait()
                    tensors.update(_map(framework, fetch, wanted))
    except BaseException:
        tensors.clear()  # or the traceback would hold a device's memory through a second try
        raise
    checkpoint.given.update(piece.layout.file.key for piece in pieces)
    return tensors


def _map(
    framework: Framework, fetch: Fetch, wanted: Mapping[Layout, Sequence[TensorInfo]]
) -> dict[str, Any]:
    """Tensors whose bytes are present."""
    tensors: dict[str, Any] = {}
    for layout, infos in wanted.items():
        tensors.update(_make(framework, fetch.mirror(layout), infos))
    return tensors


def _make(framework: Framework, mirror: Mirror, infos: Sequence[TensorInfo]) -> dict[str, Any]:
    filled = [info for info in infos if info.size]
    first = min([info.offset for info in filled], default=0)
    end = max([info.offset + info.size for info in filled], default=0)
    buffer, base = mirror.view(first, end)
    tensors = framework.tensors(buffer, base, infos)
    return dict(zip([info.name for info in infos], tensors, strict=True))


def stream(
    checkpoint: Checkpoint, picked: Picked, target: Target, work: Work, *, verify: bool
) -> Generator[tuple[str, Any], None, None]:
    """Each tensor as soon as it and all before it are present."""
    supply, names = checkpoint.supply, picked.names or ()
    pieces = pieces_of(picked)
    spare = spans_by_key(pieces)
    work.expect(sum(piece.spans.size for piece in pieces))
    target.check(info for piece in pieces for info in piece.infos)
    _check_disk(supply, pieces)
    rank = {name: index for index, name in enumerate(names)}
    if supply.may_pass:
        pieces = sorted(_cut_to_fit(pieces), key=lambda piece: rank[piece.infos[0].name])
    made: dict[str, Any] = {}  # tensors that wait for their turn
    turn = 0
    for batch in batches(pieces, _PASSING_BATCH if supply.may_pass else None):
        queue = [(layout, info) for layout, _, infos in batch for info in infos]
        queue.sort(key=lambda item: rank[item[1].name])
        order = [(layout, info.offset, info.offset + info.size) for layout, info in queue]
        with start(supply, batch, work, order=order, verify=verify, spare=spare) as fetch:
            framework = target.framework()
            for run in _arrivals(fetch, queue):
                link = framework.link()
                made.update(upload(link, fetch, run, work) if link else _map(framework, fetch, run))
                checkpoint.given.update(layout.file.key for layout in run)
                while turn < len(names) and names[turn] in made:
                    turn += 1
                    yield names[turn - 1], made.pop(names[turn - 1])
            fetch.wait()


def _cut_to_fit(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """A file's hash can be checked only if it passes whole, so only one that cannot is cut."""
    for piece in pieces:
        if piece.spans.size <= machine.memory() // 2:
            yield piece
            continue
        first = size = 0
        for index, info in enumerate(piece.infos, 1):
            size += info.size
            if size > _PASSING_BATCH or index == len(piece.infos):
                yield Piece.of(piece.layout, piece.infos[first:index])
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
            if not fetch.mirror(layout).ledger.present.covers(*span):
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
