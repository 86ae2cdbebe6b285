"""Keeps a load from shards that are being replaced one by one, in a folder that has no pointer.

Nothing there says that a writer has ended, so two things are held against a listing. Its times: a
half-replaced model has a long pause between the old shards and the new, and its writer brings the
next shard in a small part of that. And the shards that were last accepted, which show exactly
which ones a writer that has stopped for good did not reach.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Sequence

import msgspec

from preheat._errors import PartlyReplacedError, StoreError, warn
from preheat._formats.listing import Listing
from preheat._formats.names import folder_of, name_of
from preheat._manifest import DECODE_ERRORS, File, Snapshot, file_key
from preheat._origins import Source
from preheat._origins.source import TEMPLATE
from preheat._store import FileStore
from preheat._transfer import CallContext

_QUIET_SHARE = 1 / 4  # of the longest pause: what a model that has only just arrived waits
_BETWEEN_SHARDS = 10.0  # seconds that a writer may take, besides sending one
_SLOWEST_UPLOAD, _SLOWEST_LOCAL_WRITE = 5e6, 50e6  # bytes a second
_LOOK_EVERY = 2.0


class _AcceptedShards(msgspec.Struct):
    """The record of one folder."""

    local_folder: bytes = b""
    files: dict[bytes, tuple[str, int, float]] = {}
    """By path: the key, the size and the time."""


def _read(store: FileStore, key: str) -> _AcceptedShards:
    with contextlib.suppress(StoreError, *DECODE_ERRORS):
        return msgspec.msgpack.decode(store.records.get(key) or b"", type=_AcceptedShards)
    return _AcceptedShards()


def local_subjects(store: FileStore) -> Iterator[str]:
    """Of the records that no model in the catalog owns, and whose folders are still there."""
    for key in store.records.list("shards/"):
        if os.path.isdir(_read(store, key).local_folder):
            yield key.removeprefix("shards/")


class PlainShards:
    """Judges one source's listings for one call. Make it before the first is asked for."""

    def __init__(self, source: Source, store: FileStore) -> None:
        self._source, self._store, self._key = source, store, f"shards/{file_key(source.base)}"
        self._is_local = source.scheme == "local"
        self._asked_at, self._has_warned = time.time(), False

    def _sets_in(self, snapshot: Snapshot) -> list[list[File]]:
        """Those of files that each have to be of one version, and may not be."""
        files = {file.path: file for file in snapshot.files} if snapshot.is_plain else {}
        found = Listing(list(files)).shard_sets(of_template=TEMPLATE in self._source.path)
        sets = ([files[path] for path in paths] for paths in found)
        return [shards for shards in sets if not all(map(self._is_in_a_cache, shards))]

    def _is_in_a_cache(self, file: File) -> bool:
        """A folder that `pull` or the hub's client gave is of one revision, whenever it came."""
        if self._is_local:
            with contextlib.suppress(OSError):
                status = os.stat(path := os.path.realpath(self._source.join(file.path)))
                is_pulled = status.st_nlink > 1 and not status.st_mode & 0o222
                return is_pulled or name_of(folder_of(path)) == "blobs"
        return False

    def accept(self, snapshot: Snapshot) -> None:
        """Take these to belong together."""
        files = {_name(file): _facts(file) for shards in self._sets_in(snapshot) for file in shards}
        known = _read(self._store, self._key).files if files else {}
        if files.items() <= known.items():  # one that has gone may come back, of another version
            return
        may_be_past = self._source.is_pinned and not self._is_local
        if may_be_past and any(files[it][2] < known[it][2] for it in files if it in known):
            return
        record = _AcceptedShards(os.fsencode(self._source.base) * self._is_local, files)
        with contextlib.suppress(StoreError):
            if self._store.writable:
                self._store.records.put(self._key, msgspec.msgpack.encode(record))

    def passes(self, snapshot: Snapshot, call: CallContext) -> bool:
        """False, after a wait, if it is to be listed again. Raises if it is partly replaced."""
        source, sets = self._source, self._sets_in(snapshot)
        known = _read(self._store, self._key).files if sets else {}
        sets = [its for its in sets if any(known.get(_name(it)) != _facts(it) for it in its)]
        advice = f"If they belong together, load {source.at(snapshot.revision)} once."
        if (seconds := max(map(self._seconds_to_rest, sets), default=0)) > 0:
            if seconds > _LOOK_EVERY and not self._has_warned:
                self._has_warned = True
                warn(
                    f"Some shards of {source} have only just been written. Waiting up to "
                    f"{seconds:.0f} s for the others to follow. {advice}"
                )
            call.sleep(min(seconds, _LOOK_EVERY))
            self._asked_at = time.time()
            return False
        for shards in sets:
            pairs = [(known[_name(file)], file) for file in shards if _name(file) in known]
            # One that had under half of its size was cut short, or a Git LFS pointer.
            new = [it for (key, size, _), it in pairs if key != it.key and 2 * size > it.size]
            old = [it for facts, it in pairs if facts == _facts(it)]
            if new and old:
                raise PartlyReplacedError(
                    f"In {source}, {_shown(new)} changed and {_shown(old)} did not, so the shards "
                    "may be of two versions.\nFinish the upload, or publish each version with "
                    f"`preheat push`. {advice}"
                )
        if sets:
            self.accept(snapshot)
        return True

    def _seconds_to_rest(self, shards: Sequence[File]) -> float:
        """How much longer they have to stay as they are before their writer counts as done."""
        times = sorted(map(self._arrival, shards))
        pause = max(later - earlier for earlier, later in itertools.pairwise(times))
        rate = _SLOWEST_LOCAL_WRITE if self._is_local else _SLOWEST_UPLOAD
        longest = _BETWEEN_SHARDS + max(file.size for file in shards) / rate
        needed, quiet = min(pause * _QUIET_SHARE, longest), self._asked_at - times[-1]
        return needed - quiet if times[-1] < time.time() + needed else 0  # else a clock is wrong

    def _arrival(self, file: File) -> float:
        if self._is_local:  # a copy may have its original's mtime
            with contextlib.suppress(OSError):
                return os.stat(self._source.join(file.path)).st_ctime
        return file.modified


def _name(file: File) -> bytes:
    return os.fsencode(file.path)


def _facts(file: File) -> tuple[str, int, float]:
    return file.key, file.size, file.modified


def _shown(files: Sequence[File]) -> str:
    return files[0].path + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
