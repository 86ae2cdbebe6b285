"""Removing the revisions that followers have brought and then moved on from."""

import contextlib

from preheat._cache import upkeep
from preheat._cache.core import CacheCore
from preheat._cache.inventory import HeldModel, held_models
from preheat._cache.opened import OpenedModel
from preheat._errors import StoreError
from preheat._manifest import file_key
from preheat._model.held_lease import HeldLease


def in_use(opened: OpenedModel) -> HeldLease:
    """While this is held, no follower in any process removes the model."""
    is_cached = not opened.is_local
    return HeldLease(
        opened.core.lease([_use(opened.id)]) if is_cached else contextlib.nullcontext()
    )


def mark_followed(opened: OpenedModel) -> None:
    """Let it go once it is superseded, unless someone has been given its folder already."""
    store = opened.core.store
    if not opened.is_local and opened.pulled_folder is None and store.writable:
        opened.register()
        with contextlib.suppress(StoreError):
            store.records.put(_mark(opened.snapshot.name, opened.snapshot.revision), b"")


def remove_superseded(core: CacheCore, current: OpenedModel) -> None:
    """Remove the model's other revisions that followers have marked.

    Pins, only copies, what is in use, and what a branch or a tag was last seen at all stay.
    """
    store, source = core.store, current.record.source
    if current.is_local or not store.writable:
        return
    with contextlib.suppress(StoreError), store.exclusive():
        models, marks = held_models(core), set(store.records.list("followed/"))
        heads = {(name, revisions[0]) for name, revisions in core.catalog.branches()}

        def is_superseded(model: HeldModel) -> bool:
            record = model.record
            revision = record.name, record.revision
            return (
                record.source == source
                and record.id != current.id
                and _mark(*revision) in marks
                and revision not in heads
                and not (model.is_kept or store.is_leased(_use(record.id)))
            )

        upkeep.remove_idle(core, list(filter(is_superseded, models)), models)


def _use(model_id: str) -> str:
    return f"in use {model_id}"


def _mark(name: str, revision: str) -> str:
    return f"followed/{file_key(name, revision)}"
