"""Removing models by name, age or size, and pinning them."""

import contextlib
import time
from typing import NamedTuple

from preheat._cache import folders
from preheat._cache.budget import Budget
from preheat._cache.eviction import Eviction, is_bloated
from preheat._cache.home import Home
from preheat._cache.inventory import (
    CachedModel,
    Held,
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


def _require_writable(home: Home) -> None:
    if isinstance(home.store, DiskStore) and not home.store.writable:
        raise StoreError(f"{home.store.unwritable}.")


def pin(home: Home, source: Source, pinned: bool) -> list[Held]:
    """Pinning takes the newest cached revision, unless one is named; unpinning takes them all."""
    models = matching(home, source, held_models(home))
    if pinned:
        known = {model.record.revision: model.record.created for model in models}
        newest = [revision for revision in home.catalog.revisions(source) if revision in known]
        revision = newest[0] if newest else max(known, key=known.__getitem__)
        models = [model for model in models if model.record.revision == revision]
    _require_writable(home)
    with home.store.exclusive():
        for model in models:
            home.catalog.pin(model.record, pinned)
            model.pinned = pinned
    return models


def remove(home: Home, source: Source, *, dry_run: bool = False) -> Removal:
    def pick(models: list[Held]) -> list[Held]:
        doomed = matching(home, source, models)
        if pinned := [model for model in doomed if model.pinned]:
            name = pinned[0].source
            raise UsageError(f"{name} is pinned. To remove it, first run: preheat unpin {name}")
        return doomed

    doomed = pick(models := held_models(home))
    if dry_run:
        return _remove(home, doomed, models, dry_run=True)
    _require_writable(home)
    with home.store.exclusive():
        return _remove(home, pick(models := held_models(home)), models, dry_run=False)


def _remove(home: Home, doomed: list[Held], models: list[Held], *, dry_run: bool) -> Removal:
    """A file that another model has too stays."""
    needed = {key for model in models if model not in doomed for key in model.keys}
    keys = {key for model in doomed for key in model.keys} - needed
    sizes = home.store.sizes()
    removal = Removal(describe(home, doomed), [], sum(sizes.get(key, 0) for key in keys))
    if not dry_run:
        for model in doomed:
            if model.folder is not None:
                folders.withdraw(home.store, model.folder)
        for key in keys:
            home.store.remove(key)
        for model in doomed:
            home.catalog.drop(model.record)
        if doomed:
            home.catalog.sweep()
    return removal


def prune(
    home: Home,
    *,
    max_size: int | None = None,
    older_than: float | None = None,
    dry_run: bool = False,
) -> Removal:
    """Leftovers and old revisions always go. Pins, only copies and models in use never do."""
    if not dry_run:
        _require_writable(home)
        home.catalog.shelter_all()
        if isinstance(home.store, DiskStore):
            home.store.share_all()
        home.store.recount()
    store = home.store
    with contextlib.nullcontext() if dry_run else store.exclusive():
        usage, models = store.usage(), held_models(home)
        doomed = _old_revisions(home, models)
        if older_than is not None:
            times = last_uses(home, models)
            doomed |= {m for m in models if times[m.record.id] < time.time() - older_than}
        idle = [m for m in models if not m.is_kept and not any(map(store.is_leased, m.keys))]
        freed = _sweep(home, dry_run=dry_run)
        removal = _remove(home, [m for m in idle if m in doomed], models, dry_run=dry_run)
        rest = [model for model in models if model not in doomed or model not in idle]
        freed += removal.freed + _deflate(home, rest, dry_run=dry_run)
        if max_size is None or usage - freed <= max_size:
            return removal._replace(freed=freed)
        eviction = Eviction(home, {}, without={m.record.id for m in models if m not in rest})
        step = eviction.plan(usage - freed - max_size)
        whole = {unit.model.record.id for unit in step.units if unit.is_whole}
        touched = [m for m in rest if m.record.id in whole or not m.keys.isdisjoint(step.kept)]
        before = dict(zip(touched, describe(home, touched), strict=True))
        if dry_run:
            freed += sum(step.freed.values())
        else:
            freed = max(usage - Budget(home, max_size).shrink(max_size, {}), 0)
            whole = {m.record.id for m in touched if home.catalog.model(m.record.id) is None}
        return Removal(
            removal.models + [before[model] for model in touched if model.record.id in whole],
            [before[model] for model in touched if model.record.id not in whole],
            freed,
        )


def _old_revisions(home: Home, models: list[Held]) -> set[Held]:
    """Those that a branch has moved on from, to a revision of which at least as much is here."""
    branches = home.catalog.branches()
    heads = {(name, revisions[0]) for name, revisions in branches}
    moves = {(name, old, revisions[0]) for name, revisions in branches for old in revisions[1:]}
    found = dict(zip(models, describe(home, models), strict=True))

    def replaces(new: Held, old: Held) -> bool:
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


def _deflate(home: Home, models: list[Held], *, dry_run: bool) -> int:
    """Give back the room that fetches which were cut short had reserved."""
    store, freed = home.store, 0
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


def _sweep(home: Home, *, dry_run: bool) -> int:
    """Remove what belongs to no model: what killed processes and lost records left behind."""
    store = home.store
    idle = {key: size for key, size in store.sizes().items() if not store.is_leased(key)}
    models = held_models(home)  # only now: a model is recorded before its files are let go
    if lost := lost_ids(home, models):
        marks = (key for key in home.catalog.marks() if key.partition("/")[2] in lost)
        places = " or ".join(map(str, filter(None, (home.settings.path, home.settings.shelter))))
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
        for record in home.catalog.models():
            if record.id not in known and record.created < time.time() - folders.ABANDONED:
                home.catalog.drop(record)
        home.catalog.sweep()
    return freed
