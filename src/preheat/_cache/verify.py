"""Hashing what is cached again, and fetching what turns out to be damaged."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from preheat._cache import filling, folders
from preheat._cache.home import Home
from preheat._cache.inventory import Held
from preheat._cache.opened import Opened
from preheat._errors import Error
from preheat._manifest import File, Level
from preheat._model import Piece, fill
from preheat._spans import Span, Spans
from preheat._store import DiskMirror
from preheat._transfer import Work


class Verification(msgspec.Struct, frozen=True):
    """What `verify` found of one cached model."""

    source: str
    revision: str
    checked: int
    """The bytes that were hashed."""
    level: str
    """The weakest among its weights: "published", "file" or "first use"."""
    damaged: dict[str, list[tuple[int, int]]]
    """The byte ranges that were wrong, by file."""
    repaired: bool = False
    error: str = ""
    """Why the repair failed."""

    @property
    def ok(self) -> bool:
        return self.repaired or not self.damaged


class _Finding(msgspec.Struct):
    checked: int = 0
    damaged: list[Span] = []
    data: Path | None = None


def verify(home: Home, models: Iterable[Held], work: Work, *, repair: bool) -> list[Verification]:
    findings: dict[str, _Finding] = {}  # a file that models share is hashed once
    results = []
    for model in models:
        for file in model.files:
            work.tick()
            if file.key not in findings:
                findings[file.key] = _check(home, file)
        found = {file.path: findings[file.key] for file in model.files}
        damaged = {path: finding.damaged for path, finding in found.items() if finding.damaged}
        if model.folder is not None:
            # Its files are the store's own, unless one was replaced or the store's was mended.
            links = {f.path: found[f.path].data for f in model.files}
            stale = set(folders.stale_links(model.folder, links))
            lost = [f for f in model.files if f.path in stale or (f.size and not links[f.path])]
            damaged = {file.path: [(0, file.size)] for file in lost} | damaged
        error = _repair(model, findings, work) if damaged and repair else ""
        results.append(
            Verification(
                model.record.source,
                model.record.revision,
                sum(finding.checked for finding in found.values()),
                level_of(model).label,
                damaged,
                repaired=bool(damaged and repair and not error),
                error=error,
            )
        )
    return results


def level_of(model: Held) -> Level:
    """The weakest level of what is here of a model's weights."""
    weights = model.contents.weights
    found = [model.present(f, weights[f.key]) for f in model.files if f.key in weights]
    return min((level for present, level in found if present), default=Level.FIRST_USE)


def _check(home: Home, file: File) -> _Finding:
    # Unchecked, or opening it would hash it too, and mend it unseen.
    holding = home.store.peek(file.key, file.size)
    if holding is None:
        return _Finding()
    with contextlib.closing(holding):
        ledger, blocks = holding.ledger, holding.ledger.blocks()
        wrong = blocks if ledger.condemned else holding.damaged(blocks)
        damaged = list(Spans((block.offset, block.offset + block.size) for block in wrong))
        data = None
        if isinstance(holding, DiskMirror):
            if (size := holding.path.stat().st_size) > file.size:
                damaged.append((file.size, size))
            data = holding.path if holding.complete else None
        return _Finding(ledger.present.size, damaged, data)


def _repair(model: Held, findings: dict[str, _Finding], work: Work) -> str:
    """Fetch the damaged blocks and no others. Returns why that failed, if it did."""
    home, source = model.home, model.source
    spans = {
        file: Spans(findings[file.key].damaged) & Spans([(0, file.size)])
        for file in model.files
        if findings[file.key].damaged
    }
    try:
        for file, bad in spans.items():
            if holding := home.store.hold(file.key, file.size):
                with contextlib.closing(holding):
                    if wrong := set(holding.damaged(holding.ledger.blocks_in(bad))):
                        holding.keep_only([b for b in holding.ledger.blocks() if b not in wrong])
        supply = home.supply(source, model.snapshot, home.origin(source))
        with Opened(home, source, supply) as opened:
            if model.folder is not None:
                filling.pull(opened, work, ahead=True)
            else:
                opened.restarting(lambda: _refetch(opened, spans, work))
    except Error as error:
        return str(error)
    return ""


def _refetch(opened: Opened, spans: dict[File, Spans], work: Work) -> None:
    layouts = filling.layouts_of(opened, list(spans), work)
    fill(opened.supply, [Piece(layouts[file.path], bad) for file, bad in spans.items()], work)
