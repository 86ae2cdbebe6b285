"""The marks on models that only followers have been given, and that they may remove.

A follower marks a model and then looks for its folder. A pull makes the folder and then takes the
mark away. So however the two interleave, a model that someone has pulled is left with no mark.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from preheat._cache.catalog import ModelRecord
from preheat._cache.opened import CoreView, OpenedModel
from preheat._errors import StoreError
from preheat._manifest import file_key


def _key(record: ModelRecord) -> str:
    return f"followed/{file_key(record.name, record.revision)}-{record.id}"


def is_marked(core: CoreView, record: ModelRecord) -> bool:
    return core.records.get(_key(record)) is not None


def mark_followed(opened: OpenedModel) -> None:
    """Let it go once it is superseded, unless someone has been given its folder already."""
    core, record, opened.is_followed = opened.core, opened.record, True
    if opened.is_local or not core.store.writable or opened.pulled_folder:
        return
    with contextlib.suppress(StoreError):
        opened.register()
        if not is_marked(core, record):
            core.records.put(_key(record), b"")
            if opened.pulled_folder:
                core.records.delete(_key(record))


@contextlib.contextmanager
def giving_out(opened: OpenedModel) -> Iterator[None]:
    """Around a pull. Unless it is a follower's own, no follower removes the model from then on."""
    core, record = opened.core, opened.record

    def unmark() -> None:
        if not opened.is_followed and core.store.writable and is_marked(core, record):
            with core.store.exclusive():  # under which a follower reads the mark, and removes
                core.records.delete(_key(record))

    unmark()
    yield
    unmark()


def add_hub_snapshot(opened: OpenedModel, folder: Path) -> None:
    """A follower is about to make this folder in the Hugging Face cache: it goes with the model."""
    core, record = opened.core, opened.record
    if opened.is_followed and not folder.exists():
        with core.store.exclusive():
            if is_marked(core, record):
                core.records.put(_key(record), os.fsencode(folder.absolute()))


def hub_snapshot(core: CoreView, record: ModelRecord) -> Path | None:
    folder = core.records.get(_key(record))
    return Path(os.fsdecode(folder)) if folder else None
