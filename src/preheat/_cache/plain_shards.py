"""Keeps a load from shards that are being replaced one by one, in a folder that has no pointer.

Nothing there says that a writer has ended, so two things are held against a listing. Its times: a
half-replaced model has a long pause between the old shards and the new, and its writer brings the
next shard in a small part of that. And the listing before it, which shows exactly which shards a
writer that has stopped for good did not reach.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Sequence

from preheat._cache.catalog import Catalog
from preheat._errors import FormatError, StoreError, warn
from preheat._formats.listing import Listing
from preheat._formats.names import folder_of, name_of
from preheat._manifest import File, Snapshot
from preheat._origins import Source
from preheat._origins.source import TEMPLATE
from preheat._transfer import CallContext

_QUIET_SHARE = 1 / 4  # of the longest pause: what a model that has only just arrived waits
_BETWEEN_SHARDS = 10.0  # seconds that a writer may take, besides sending one
_SLOWEST_WRITER = 5e6  # bytes a second
_LOOK_EVERY = 2.0
_REPAIR = 0.99  # a shard that had less than this of its new size was cut short, and not older


class PlainShards:
    """Judges one source's listings for one call. Make it before the first is asked for."""

    def __init__(self, source: Source, catalog: Catalog, call: CallContext) -> None:
        self._source, self._catalog, self._call = source, catalog, call
        self._asked_at, self._has_warned = time.time(), False

    def sets_in(self, snapshot: Snapshot) -> list[list[File]]:
        """Those of files that each have to be of one version, and may not be."""
        files = {file.path: file for file in snapshot.files} if snapshot.is_plain else {}
        found = Listing(list(files)).shard_sets(of_template=TEMPLATE in self._source.path)
        sets = ([files[path] for path in paths] for paths in found)
        return [shards for shards in sets if not all(map(self._is_in_a_cache, shards))]

    def _is_in_a_cache(self, file: File) -> bool:
        """A folder that `pull` or the hub's client gave is of one revision, whenever it came."""
        if self._source.scheme == "local":
            with contextlib.suppress(OSError):
                path = os.path.realpath(self._source.join(file.path))
                return name_of(folder_of(path)) == "blobs" or not os.stat(path).st_mode & 0o222
        return False

    def passes(self, snapshot: Snapshot) -> bool:
        """False, after a wait, if it is to be listed again. Raises if it is partly replaced."""
        source, last = self._source, None
        if source.is_pinned or not (sets := self.sets_in(snapshot)):
            return True
        with contextlib.suppress(StoreError):
            if self._catalog.snapshot(snapshot.name, snapshot.revision):
                return True  # it has passed before, or was asked for by its pin
            last = next(self._catalog.snapshots(source), None)
        advice = f"If they belong together, load {source.at(snapshot.revision)} once."
        if (seconds := max(map(self._seconds_to_rest, sets))) > 0:
            if seconds > _LOOK_EVERY and not self._has_warned:
                self._has_warned = True
                warn(
                    f"Some shards of {source} have only just been written. Waiting up to "
                    f"{seconds:.0f} s for the others to follow. {advice}"
                )
            self._call.sleep(min(seconds, _LOOK_EVERY))
            self._asked_at = time.time()
            return False
        before = {file.path: file for file in last.files} if last else {}
        for shards in sets:
            pairs = [(before[file.path], file) for file in shards if file.path in before]
            new = [it for was, it in pairs if was.key != it.key and was.size > _REPAIR * it.size]
            old = [it for was, it in pairs if (was.key, was.modified) == (it.key, it.modified)]
            if new and old:
                raise FormatError(
                    f"In {source}, {_named(new)} changed and {_named(old)} did not, so the shards "
                    "may be of two versions.\nFinish the upload, or publish each version with "
                    f"`preheat push`. {advice}"
                )
        return True

    def _seconds_to_rest(self, shards: Sequence[File]) -> float:
        """How much longer they have to stay as they are before their writer counts as done."""
        times = sorted(map(self._arrival, shards))
        pause = max(later - earlier for earlier, later in itertools.pairwise(times))
        longest = _BETWEEN_SHARDS + max(file.size for file in shards) / _SLOWEST_WRITER
        needed, quiet = min(pause * _QUIET_SHARE, longest), self._asked_at - times[-1]
        return needed - quiet if times[-1] < time.time() + needed else 0  # else a clock is wrong

    def _arrival(self, file: File) -> float:
        if self._source.scheme == "local":  # a copy may have its original's mtime
            with contextlib.suppress(OSError):
                return os.stat(self._source.join(file.path)).st_ctime
        return file.modified


def _named(files: Sequence[File]) -> str:
    return files[0].path + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
