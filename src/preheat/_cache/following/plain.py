"""Which versions of a folder or a prefix are whole, where no commit and no pointer says so.

Nothing tells a writer that has ended from one that has stopped between two files. So only a model
with one weights file is followed there, and each new content of that file is a version.
"""

import contextlib
import os

from preheat._cache.opened import OpenedModel, components
from preheat._errors import FormatError, NotFoundError, UsageError
from preheat._formats import is_weights
from preheat._manifest import File, Snapshot
from preheat._transfer import CallContext


def listed_weights(snapshot: Snapshot) -> set[tuple[str, str]]:
    """The paths and keys of the files that may be weights, going by their names."""
    files = [file for file in snapshot.files if is_weights(file.path)] or snapshot.files
    return {(file.path, file.key) for file in files}


def model_weights(opened: OpenedModel, call: CallContext) -> list[File]:
    paths = [path for checkpoint in opened.checkpoints(call) for path in checkpoint.shards.paths]
    paths += [path for choice in components(opened.choice) for path in choice.plain]
    if not paths:
        raise NotFoundError(f"{opened.asked} holds no weights.")
    return [opened.content.files[path] for path in paths]


def require_whole(opened: OpenedModel, call: CallContext) -> None:
    """Raises a `FormatError` while the file is being written, or a `UsageError` for several."""
    file, *others = model_weights(opened, call)
    if others:
        raise UsageError(
            f"{opened.asked} has {len(others) + 1} weights files and nothing that says when they "
            "are of one version, so it cannot be followed.\n"
            "Write each version there with `preheat push`."
        )
    for checkpoint in opened.checkpoints(call):
        checkpoint.shards.layouts(checkpoint.shards.paths, call)  # too short for its header?
    if opened.asked.scheme == "local" and _has_hole(opened.asked.join(file.path), file.size):
        raise FormatError(f"{opened.asked.join(file.path)} has a part that was never written.")


def _has_hole(path: str, size: int) -> bool:
    """Some writers give a file its whole length first."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.seek(0, os.SEEK_HOLE) < size
    return False
