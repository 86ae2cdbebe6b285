"""Removing models by name, age or size, and pinning them."""

import contextlib
import time
from typing import NamedTuple

from preheat._cache import folders
from preheat._cache.budget import Budget, Eviction, is_bloated
from preheat._cache.core import CacheCore
from preheat._cache.inventory import (
    CachedModel,
    HeldModel,
    describe,
    held_models,
    last_uses,
    lost_ids,
    matching,
)
from preheat._errors import StoreError, UsageError, warn
from preheat._origins import Source
from preheat._store import DiskStore


class Removal(NamedTuple):
    """What was removed, or would be."""

    models: list[CachedModel]
    shrunk: list[CachedModel]
    """Those that lose some layers, as they were before."""
    freed: int


def _require_writable(core: CacheCore) -> None:
    if isinstance(core.store, DiskStore) and not core.store.writable:
        raise StoreError(f"{core.store.unwritable}.")


def pin(core: CacheCore, source: Source, pinned: bool) -> list[HeldModel]:
    """Pinning takes the newest cached revision, unless one is named; unpinning takes them all."""
    models = matching(core, source, held_models(core))
    if pinned:
        known = {model.record.revision: model.record.created for model in models}
        newest = [revision for revision in core.catalog.revisions(source) if revision in known]
        revision = newest[0] if newest else max(known, key=known.__getitem__)
        models = [model for model in models if model.record.revision == revision]
    _require_writable(core)
    with core.store.exclusive():
        for model in models:
            core.catalog.pin(model.record, pinned)
            model.pinned = pinned
    return models


def remove(core: CacheCore, source: Source, *, dry_run: bool = False) -> Removal:
    def pick(models: list[HeldModel]) -> list[HeldModel]:
        doomed = matching(core, source, models)
        if pinned := [model for model in doomed if model.pinned]:
            name = pinned[0].source
            raise UsageError(f"{name} is pinned. To remove it, first run: preheat unpin {name}")
        return doomed

    doomed = pick(models := held_models(core))
    if dry_run:
        return _remove(core, doomed, models, dry_run=True)
    _require_writable(core)
    with core.store.exclusive():
        return _remove(core, pick(models := held_models(core)), models, dry_run=False)


def remove_idle(core: CacheCore, old: list[HeldModel], models: list[HeldModel]) -> None:
    """Remove those of `old` that no one is counting on. The caller has the exclusive lock."""
    # A lease on a file that stays anyway, such as a tokenizer, says nothing of these.
    staying = {key for model in models if model not in old for key in model.keys}
    if idle := [model for model in old if not any(map(core.store.is_leased, model.keys - staying))]:
        _remove(core, idle, models, dry_run=False)


def _remove(
    core: CacheCore, doomed: list[HeldModel], models: list[HeldModel], *, dry_run: bool
) -> Removal:
    """A file that another model has too stays."""
    needed = {key for model in models if model not in doomed for key in model.keys}
    keys = {key for model in doomed for key in model.keys} - needed
    sizes = core.store.sizes()
    removal = Removal(describe(core, doomed), [], sum(sizes.get(key, 0) for key in keys))
    if not dry_run:
        for model in doomed:
            if model.folder is not None:
                folders.withdraw(core.store, model.folder)
        for key in keys:
            core.store.remove(key)
        for model in doomed:
            core.catalog.drop(model.record)
        if doomed:
            core.catalog.sweep()
    return removal


def prune(
    core: CacheCore,
    *,
    max_size: int | None = None,
    older_than: float | None = None,
    dry_run: bool = False,
) -> Removal:
    """Leftovers and old revisions always go. Pins, only copies and models in use never do."""
    if not dry_run:
        _require_writable(core)
        core.catalog.shelter_all(again=True)
        core.store.recount()
    store = core.store
    with contextlib.nullcontext() if dry_run else store.exclusive():
        usage, models = store.usage(), held_models(core)
        doomed = _old_revisions(core, models)
        if older_than is not None:
            times = last_uses(core, models)
            doomed |= {m for m in models if times[m.record.id] < time.time() - older_than}
        idle = [m for m in models if not m.is_kept and not any(map(store.is_leased, m.keys))]
        freed = _sweep(core, dry_run=dry_run)
        removal = _remove(core, [m for m in idle if m in doomed], models, dry_run=dry_run)
        rest = [model for model in models if model not in doomed or model not in idle]
        freed += removal.freed + _deflate(core, rest, dry_run=dry_run)
        if max_size is None or usage - freed <= max_size:
            return removal._replace(freed=freed)
        eviction = Eviction(core, {}, without={m.record.id for m in models if m not in rest})
        step = eviction.plan(usage - freed - max_size)
        whole = {unit.model.record.id for unit in step.units if unit.is_whole}
        touched = [m for m in rest if m.record.id in whole or not m.keys.isdisjoint(step.kept)]
        before = dict(zip(touched, describe(core, touched), strict=True))
        if dry_run:
            freed += sum(step.freed.values())
        else:
            freed = max(usage - Budget(core, max_size).shrink(max_size, {}), 0)
            whole = {m.record.id for m in touched if core.catalog.model(m.record.id) is None}
        return Removal(
            removal.models + [before[model] for model in touched if model.record.id in whole],
            [before[model] for model in touched if model.record.id not in whole],
            freed,
        )


def _old_revisions(core: CacheCore, models: list[HeldModel]) -> set[HeldModel]:
    """Those that a branch has moved on from, to a revision of which at least as much is here."""
    branches = core.catalog.branches()
    heads = {(name, revisions[0]) for name, revisions in branches}
    moves = {(name, old, revisions[0]) for name, revisions in branches for old in revisions[1:]}
    found = dict(zip(models, describe(core, models), strict=True))

    def replaces(new: HeldModel, old: HeldModel) -> bool:
        if (old.record.name, old.record.revision, new.record.revision) not in moves:
            return False
        has, had = found[new], found[old]
        has_all = has.complete or (not had.complete and set(has.layers) >= set(had.layers))
        return has.source == had.source and has_all and bool(has.path or not had.path)

    return {
        old
        for old in models
        if (old.record.name, old.record.revision) not in heads
        and any(replaces(new, old) for new in models)
    }


def _deflate(core: CacheCore, models: list[HeldModel], *, dry_run: bool) -> int:
    """Give back the room that fetches which were cut short had reserved."""
    store, freed = core.store, 0
    sizes = store.sizes()
    for file in {file.key: file for model in models for file in model.files}.values():
        if file.key in sizes and not store.is_leased(file.key):
            if (stored := store.peek(file.key, file.size)) is None:
                continue
            with contextlib.closing(stored):
                if is_bloated(sizes[file.key], stored.ledger.present.size):
                    freed += sizes[file.key] - stored.ledger.present.size
                    if not dry_run and not stored.ledger.condemned:
                        stored.keep_only(stored.ledger.blocks(), evicting=True)
    return freed


def _sweep(core: CacheCore, *, dry_run: bool) -> int:
    """Remove what belongs to no model: what killed processes and lost records left behind."""
    store = core.store
    idle = {key: size for key, size in store.sizes().items() if not store.is_leased(key)}
    models = held_models(core)  # only now: a model is recorded before its files are let go
    if lost := lost_ids(core, models):
        marks = (key for key in core.catalog.marks() if key.partition("/")[2] in lost)
        places = " and ".join(map(str, filter(None, (core.settings.path, core.settings.shelter))))
        warn(
            "The record of a pinned, imported or uploaded model is damaged or missing, so files "
            "that belong to no model were kept.\nBring that model again, or give it up: delete "
            f"{', '.join(f'records/{key}' for key in sorted(marks))} in {places}."
        )
        return 0
    owned = {key for model in models for key in model.keys}
    orphans = {key: size for key, size in idle.items() if key not in owned}
    strays = folders.find_strays(store, (model.record.id for model in models))
    uncounted = (path for path in strays if path.name.partition(".")[0] not in orphans)
    freed = sum(orphans.values()) + sum(map(folders.room_of, uncounted))
    if not dry_run:
        for key in orphans:
            store.remove(key)
        folders.remove_strays(store, strays)
        known = {model.record.id for model in models}
        for record in core.catalog.models():
            if record.id not in known and record.created < time.time() - folders.ABANDONED:
                core.catalog.drop(record)
        core.catalog.sweep()
    return freed
