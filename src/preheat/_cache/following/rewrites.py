"""Telling a whole version from one that is half written, where files are replaced one by one.

Such a folder has no mark that says so, only the times of its files. It counts as whole when

1. every weights file has been replaced since the last whole version;
2. nothing has changed for as long as writing them took, and for `_REST` at least; and
3. no version can have gone by unseen, or else the files' times are in their order. Files that are
   all newer than the last version may be of two later ones, and then the first are the newest.
"""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from preheat._formats import is_weights
from preheat._manifest import File, Snapshot

_REST = 1.0  # between one small file and the next
_FIRST_REST = 10.0  # for files out of order, with no earlier version to compare them with
_LONGEST_REST = 600.0  # files further apart in time than this were not written in one go

Stamps = dict[str, tuple[str, float]]
"""By path. A bucket gives the same key to the same bytes, so the time shows a replacement too."""


class ModelFiles(NamedTuple):
    """The files that have to be of one version."""

    weights: Sequence[File]
    """In their order."""
    indexes: Sequence[File]


class HalfWrittenError(Exception):
    """The files may be of two versions. It holds the reason."""


def is_rewritten_in_place(snapshot: Snapshot) -> bool:
    """Whether it is a listing of a folder, and neither a commit nor a push."""
    files = snapshot.files
    is_listing = any(file.modified or file.etag for file in files)
    return is_listing and not any(file.blob for file in files)


def _stamps(files: Iterable[File]) -> Stamps:
    return {file.path: (file.key, file.modified) for file in files}


class RewriteWatch:
    """Judges the listings of one folder, taken one after another without a pause."""

    def __init__(self, whole: ModelFiles | None) -> None:
        """`whole` is the last version that was."""
        self._whole = None if whole is None else _stamps(whole.weights)
        self._first: Stamps | None = None
        self._last: Stamps | None = None
        self._since = 0.0

    def pause(self) -> None:
        """A listing could not be taken."""
        self._first = None

    def see(self, snapshot: Snapshot) -> bool:
        """Take in a listing. Returns whether it differs from the last in more than logs."""
        now = _stamps(f for f in snapshot.files if is_weights(f.path) or f.path.endswith(".json"))
        if self._first is None:
            has_old = self._whole is not None and now.items() & self._whole.items()
            self._first = self._whole if has_old else now
        if now == self._last:
            return False
        self._last, self._since = now, time.monotonic()
        return True

    def is_new(self, files: ModelFiles) -> bool:
        """A new config beside the old weights is the start of a version, and not one."""
        return _stamps(files.weights) != self._whole

    def rest_needed(self, files: ModelFiles) -> float:
        """The seconds for which the last listing has yet to stay as it is."""
        times = [file.modified for file in files.weights]
        is_ordered = times == sorted(times) and not any(
            times[0] < index.modified < times[-1] for index in files.indexes
        )
        needed = min(max(max(times) - min(times), _REST), _LONGEST_REST)
        rested = time.monotonic() - self._since
        if self._whole is None:
            newest = max(
                modified for _, modified in (*(self._last or {}).values(), ("", max(times)))
            )
            age = time.time() - newest if newest else needed  # some web servers give no times
            return max(needed, 0 if is_ordered else _FIRST_REST) - max(rested, age)
        if old := _unchanged(files.weights, self._whole):
            raise HalfWrittenError(f"{old[0]} has not been replaced with the other weights")
        if not is_ordered and _unchanged(files.weights, self._first or {}):
            raise HalfWrittenError(
                "its files were written out of order while no one was looking, so they may be of "
                "two versions"
            )
        return needed - rested


def _unchanged(files: Iterable[File], before: Stamps) -> list[str]:
    return [path for path, stamp in _stamps(files).items() if before.get(path) == stamp]
