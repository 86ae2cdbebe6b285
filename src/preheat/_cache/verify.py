"""Hashing what is cached again, and fetching what turns out to be damaged."""

import contextlib
import os
from collections.abc import Iterable

import msgspec

from preheat import _formats
from preheat._cache import filling, folders
from preheat._cache.core import CacheCore
from preheat._cache.inventory import HeldModel
from preheat._cache.opened import OpenedModel
from preheat._cache.resolve import Resolver
from preheat._errors import AccessError, Error, NotFoundError, OriginError
from preheat._manifest import File, Level, Snapshot
from preheat._spans import Span, Spans
from preheat._store import DiskMirror
from preheat._transfer import CallContext, Layout, Want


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
    """What hashing one file again has shown."""

    checked: int = 0
    damaged: list[Span] = []
    is_unproven: bool = False
    """It is as it was fetched, but no published hash has confirmed all of it."""


def verify(
    core: CacheCore, models: Iterable[HeldModel], call: CallContext, *, repair: bool
) -> list[Verification]:
    findings: dict[str, _Finding] = {}  # a file that models share is hashed once
    results = []
    for model in models:
        with core.store.lease(model.keys):
            fresh = [file for file in model.files if file.key not in findings]
            for file in fresh:
                call.tick()
                findings[file.key] = _check(core, file)
            if unproven := [file for file in fresh if findings[file.key].is_unproven]:
                _judge_again(core, model, unproven, findings, call)
            found = {file.path: findings[file.key] for file in model.files}
            damaged = {file.path: [(0, file.size)] for file in _lost_from_folder(model)}
            damaged |= {path: each.damaged for path, each in found.items() if each.damaged}
        error = _repair(core, model, findings, call) if damaged and repair else ""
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


def _lost_from_folder(model: HeldModel) -> list[File]:
    """A pulled folder's files are the store's own, unless one was deleted or replaced."""
    if (folder := model.folder) is None:
        return []
    whole = model.whole_files()
    sound = whole.keys() - folders.stale_links(folder, whole, allow_copies=True)
    return [file for file in model.pulled_files() if file.path not in sound and folder.is_dir()]


def level_of(model: HeldModel) -> Level:
    """The weakest level of what is here of a model's weights."""
    weights = model.contents.weights
    found = [model.present(f, weights[f.key]) for f in model.files if f.key in weights]
    return min((level for present, level in found if present), default=Level.FIRST_USE)


def _check(core: CacheCore, file: File) -> _Finding:
    # Unchecked, or opening it would hash it too, and mend it unseen.
    stored = core.store.peek(file.key, file.size)
    if stored is None:
        return _Finding()
    with contextlib.closing(stored):
        ledger, blocks = stored.ledger, stored.ledger.blocks()
        wrong = blocks if ledger.condemned else stored.damaged(blocks)
        damaged = list(Spans.of([*wrong, *stored.bad]))
        if wrong and not ledger.condemned:
            stored.denounce(wrong)
        if isinstance(stored, DiskMirror) and (size := os.fstat(stored.fd).st_size) > file.size:
            damaged.append((file.size, size))
        is_unproven = not damaged and bool(ledger.unproven(ledger.present))
        return _Finding(ledger.present.size, damaged, is_unproven)


def _judge_again(
    core: CacheCore,
    model: HeldModel,
    files: list[File],
    findings: dict[str, _Finding],
    call: CallContext,
) -> None:
    """A file may be complete by now, a manifest may have appeared, or a server may know better."""
    layouts = dict[str, Layout]()
    with contextlib.suppress(Error), model.peek() as opened:
        for checkpoint in opened.checkpoints(call):
            layouts |= checkpoint.shards.cached(checkpoint.shards.paths)
    source, snapshot = model.source, model.snapshot
    if any(_formats.is_weights(file.path) for file in files):
        snapshot = _newest_with(core, model, files, call)
    with contextlib.closing(core.content(source, snapshot)) as content:
        for file in files:
            with contextlib.suppress(OriginError, AccessError):
                wrong = content.judge_again(layouts.get(file.path) or Layout(file), call)
                findings[file.key].damaged = list(Spans.of(wrong))


def _newest_with(
    core: CacheCore, model: HeldModel, files: list[File], call: CallContext
) -> Snapshot:
    """The source as it is now, if it still has these very files. Else as it was."""
    source = model.source.at("")
    if not model.snapshot.imported and not core.is_offline(source):
        with contextlib.suppress(OriginError, AccessError, NotFoundError):
            origin = core.origin(source)
            resolver = Resolver(source, origin, core.store, core.catalog, call, core.servers)
            now = resolver.resolve(offline=False).snapshot
            if {(f.path, f.key) for f in files} <= {(f.path, f.key) for f in now.files}:
                return now
    return model.snapshot


def _repair(
    core: CacheCore, model: HeldModel, findings: dict[str, _Finding], call: CallContext
) -> str:
    """Fetch the damaged blocks and no others. Returns why that failed, if it did."""
    source = model.source
    spans = {
        file: Spans(findings[file.key].damaged) & Spans.first(file.size)
        for file in model.files
        if findings[file.key].damaged
    }
    try:
        for file, bad in spans.items():
            if stored := core.store.hold(file.key, file.size):  # which drops what is denounced
                with contextlib.closing(stored):
                    if wrong := set(stored.damaged(stored.ledger.blocks_in(bad))):
                        stored.keep_only([b for b in stored.ledger.blocks() if b not in wrong])
        content = core.content(source, model.snapshot)
        with OpenedModel(core, source, content) as opened:
            if model.folder is not None:
                filling.pull_files(opened, pulled := model.pulled_files(), call, ahead=True)
                if rest := {file: bad for file, bad in spans.items() if file not in pulled}:
                    opened.restarting(lambda: _refetch(opened, rest, call))
            else:
                opened.restarting(lambda: _refetch(opened, spans, call))
                opened.settle({})
    except Error as error:
        return str(error)
    return ""


def _refetch(opened: OpenedModel, spans: dict[File, Spans], call: CallContext) -> None:
    layouts = filling.layouts_of(opened, list(spans), call)
    opened.content.fill([Want(layouts[file.path], bad) for file, bad in spans.items()], call)
