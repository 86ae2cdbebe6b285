"""Removing the revisions that followers have brought and then moved on from."""

import contextlib

from preheat._cache import follower_marks, hub_cache, upkeep
from preheat._cache.core import CacheCore
from preheat._cache.inventory import HeldModel, held_models
from preheat._cache.opened import OpenedModel
from preheat._errors import StoreError
from preheat._model.held_lease import HeldLease


def in_use(opened: OpenedModel) -> HeldLease:
    """While this is held, no follower in any process removes the model."""
    is_cached = not opened.is_local
    return HeldLease(
        opened.core.lease([_use(opened.id)]) if is_cached else contextlib.nullcontext()
    )


def move_on_to(core: CacheCore, opened: OpenedModel) -> HeldLease:
    """For one who is told of each revision: remove those that are superseded, and hold this one."""
    lease = in_use(opened)
    follower_marks.mark_followed(opened)
    remove_superseded(core, opened)
    return lease


def remove_superseded(core: CacheCore, current: OpenedModel) -> None:
    """Remove the model's other revisions that only followers have been given.

    Pins, only copies, what is in use, and what a branch or a tag was last seen at all stay.
    """
    store, source = core.store, current.record.source
    if current.is_local or not store.writable:
        return
    with contextlib.suppress(StoreError), store.exclusive():
        models = held_models(core)
        heads = {(name, revisions[0]) for name, revisions in core.catalog.branches()}

        def is_superseded(model: HeldModel) -> bool:
            record = model.record
            return (
                record.source == source
                and record.id != current.id
                and follower_marks.is_marked(core, record)
                and (record.name, record.revision) not in heads
                and not (model.is_kept or store.is_leased(_use(record.id)))
            )

        old = list(filter(is_superseded, models))
        snapshots = [follower_marks.hub_snapshot(core, model.record) for model in old]
        upkeep.remove_idle(core, old, models)
        # Every model of a commit has the one snapshot folder.
        left = {(it.name, it.revision) for it in core.catalog.models()} if any(snapshots) else ()
        for model, snapshot in zip(old, snapshots, strict=True):
            if snapshot and (model.record.name, model.record.revision) not in left:
                hub_cache.remove_snapshot(snapshot, model.record)


def _use(model_id: str) -> str:
    return f"in use {model_id}"
