"""Telling a whole version from one that is half written, where files are replaced one by one.

Such a folder has no mark that says so, only the times of its files. It counts as whole when

1. every weights file has been replaced since the last whole version;
2. nothing has changed for as long as writing them took; and
3. their times are in the files' order. Files that are all newer than the last version may be of two
   later ones, and then the first are the newest. A writer that works in parallel leaves no order,
   so its version counts only if it was watched from its start, and after a longer rest.
"""

import math
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from preheat._formats import is_weights
from preheat._manifest import File, Snapshot

_REST = 1.0  # between one small file and the next
_REST_OUT_OF_ORDER = 10.0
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
    return is_listing and not (snapshot.is_pushed or any(file.blob for file in files))


def _stamps(files: Iterable[File]) -> Stamps:
    return {file.path: (file.key, file.modified) for file in files}


class RewriteWatch:
    """Judges the listings of one folder, taken one after another without a pause."""

    def __init__(self, whole: ModelFiles | None) -> None:
        """`whole` is the last version that was."""
        self._whole = None if whole is None else _stamps(whole.weights)
        self._first: Stamps | None = None
        """Where the version that is being watched began."""
        self._last: Stamps | None = None
        self._accepted: Stamps | None = None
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

    def rest_needed(self, files: ModelFiles) -> float:
        """The seconds for which the last listing has yet to stay as it is."""
        weights = _stamps(files.weights)
        if weights == self._whole:  # a new config beside the old weights only starts a version
            return 0.0 if self._last == self._accepted else math.inf
        times = [file.modified for file in files.weights]
        is_ordered = times == sorted(times) and not any(
            times[0] < index.modified < times[-1] for index in files.indexes
        )
        rested = time.monotonic() - self._since
        if self._whole is None:
            newest = max(modified for _, modified in (weights | (self._last or {})).values())
            rested = max(rested, time.time() - newest)
        elif old := _unchanged(weights, self._whole):
            raise HalfWrittenError(f"{old[0]} has not been replaced with the other weights.")
        elif is_ordered:
            self._first = weights
        elif _unchanged(weights, self._first or {}):
            raise HalfWrittenError("Its files' times are out of order, as those of a mix are.")
        least = _REST if is_ordered else _REST_OUT_OF_ORDER
        return min(max(max(times) - min(times), least), _LONGEST_REST) - rested

    def accept(self, files: ModelFiles) -> None:
        """The last listing is whole. Fetched or not, it is what the next are compared with."""
        self._whole, self._accepted, self._first = _stamps(files.weights), self._last, None


def _unchanged(now: Stamps, before: Stamps) -> list[str]:
    return [path for path, stamp in now.items() if before.get(path) == stamp]
