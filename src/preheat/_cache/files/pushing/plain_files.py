"""A folder or a prefix that has been pushed to, and also has a model's plain files.

A load takes the current revision. One who pushes it may mean either, so it is never guessed.
"""

import contextlib

from preheat import _formats
from preheat._cache.core import CacheCore
from preheat._cache.discovery import Discovery
from preheat._cache.files.pushing.payload import Payload
from preheat._cache.opened import OpenedModel
from preheat._errors import AccessError, UsageError
from preheat._formats.pulling import is_training_state
from preheat._manifest import Snapshot
from preheat._origins import Source
from preheat._origins.revisions import split_tag
from preheat._transfer import CallContext, retrying


def plain_files(
    core: CacheCore, source: Source, snapshot: Snapshot, call: CallContext
) -> Snapshot | None:
    """Those beside the `snapshot` that a pointer has led to, unless the source names a revision."""
    is_named = source.is_repo or source.revision or split_tag(source)[1]
    if snapshot.is_pushed and not (is_named or core.is_offline(source)):
        origin = core.origin(source)
        found = Discovery(source, origin, core.store, lambda ask: retrying(ask, call), call)
        with contextlib.suppress(AccessError):
            return found.plain_files()
    return None


def plain_source(
    core: CacheCore, opened: OpenedModel, call: CallContext, *, is_destination: bool
) -> Source | None:
    """The pinned source of the `plain_files`, if they are a model's."""
    plain = plain_files(core, source := opened.asked, opened.snapshot, call)
    if plain is None:
        return None
    if any(_is_of_model(file.path) for file in plain.files):
        return source.at(plain.revision)
    if is_destination and any(not file.path.startswith(".") for file in plain.files):
        raise UsageError(
            f"The plain files in {source} have no weights, so they make no revision. Put the "
            f"weights beside them or, to push its current revision again, give {opened.source}"
        )
    return None


def _is_of_model(path: str) -> bool:
    is_weights = _formats.is_weights(path) and not is_training_state(path)
    return "/" not in path and (is_weights or _formats.is_index(path) or path == "model_index.json")


def require_same(plain: Payload, current: OpenedModel) -> None:
    """Unless the current revision has these very files."""
    pushed = {file.path: file for file in current.snapshot.files}
    if all(it.path in pushed and it.size == pushed[it.path].size for it in plain.files):
        plain.hash(plain.files)
        if all(pushed[it.path].checksum == f"sha256:{it.sha256}" for it in plain.files):
            return
    raise ambiguous(current.asked, current.snapshot)


def ambiguous(source: Source, current: Snapshot) -> UsageError:
    return UsageError(
        f"{source} has plain files that differ from its current revision. For the revision, give "
        f"{source.at(current.revision)}\nFor the files, first push them to {source} itself."
    )
