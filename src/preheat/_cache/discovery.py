"""Finds a source's files at an origin that has no commits: by a listing, or else name by name."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec

from preheat import _formats
from preheat._cache.revisions import Ask, PushedPrefix
from preheat._errors import AccessError, FormatError, NoSuchRevisionError, NotFoundError
from preheat._formats.names import CONFIG_NAMES, folder_of, join
from preheat._formats.pins import pinned_files, revision_of
from preheat._manifest import MANIFEST_SUFFIX, File, Snapshot
from preheat._origins import Origin, Source, open_origin
from preheat._origins.bucket import BucketOrigin
from preheat._origins.revisions import POINTER, belongs_to_push, location, split_tag
from preheat._origins.source import TEMPLATE
from preheat._store import FileStore
from preheat._system.threads import parallel
from preheat._transfer import CallContext, SnapshotContent

_THREADS = 16  # these requests are all round trip


def snapshot_of(source: Source, files: Iterable[File]) -> Snapshot:
    ordered = tuple(sorted({file.path: file for file in files}.values(), key=lambda f: f.path))
    return Snapshot(source.name, revision_of(ordered), ordered)


class Discovery:
    """Finds one source's files for one call."""

    def __init__(
        self, source: Source, origin: Origin, store: FileStore, ask: Ask, call: CallContext
    ) -> None:
        self._source, self._origin, self._store = source, origin, store
        self._ask, self._call = ask, call

    def snapshot(self, last: Snapshot | None = None) -> Snapshot:
        """`last` is what the source resolved to before, which may save requests.

        A pinned source gives its revision if that can still be had, and else the one there is.
        """
        source, path = self._source, self._source.path
        if path and TEMPLATE not in path and not _formats.is_index(path):
            return self._of(self._single(path))
        may_be_pushed = not path and not source.query_hash
        is_asked = may_be_pushed and (source.scheme == "local" or bool(last and last.is_pushed))
        if is_asked and (snapshot := self._pushed(last)):
            return snapshot
        try:
            files = self._files(until=POINTER if may_be_pushed and not is_asked else "")
        except (NotFoundError, AccessError):
            prefix, tag = split_tag(source)
            if may_be_pushed and tag and (snapshot := self._pushed(None)):
                return snapshot
            if tag and source.scheme == "local" and os.path.exists(prefix.join(POINTER)):
                raise self._no_files(False) from None
            raise
        has_pointer = any(file.path == POINTER for file in files)
        if may_be_pushed and not is_asked and (has_pointer or (not files and split_tag(source)[1])):
            if snapshot := self._pushed(None):
                return snapshot
            files = self._files() if has_pointer else files  # pinned before its first push
        if not (files := [file for file in files if not belongs_to_push(file.path)]):
            raise self._no_files(has_pointer)
        return self._of(files)

    def plain_files(self) -> Snapshot | None:
        """Those that lie beside what `push` has written."""
        files = [file for file in self._files() if not belongs_to_push(file.path)]
        return self._of(files) if files else None

    def _of(self, files: Iterable[File]) -> Snapshot:
        snapshot, pin = snapshot_of(self._source, files), self._source.revision
        if self._source.is_pinned and (pinned := pinned_files(pin, snapshot.files)):
            return Snapshot(snapshot.name, pin, pinned)
        return snapshot

    def _pushed(self, last: Snapshot | None) -> Snapshot | None:
        source = self._source
        if source.scheme == "local" and split_tag(source)[1] and os.path.exists(source.base):
            return None  # a real name wins
        snapshot = PushedPrefix(source, self._ask).snapshot(source.revision, last)
        if snapshot is None or source.scheme != "local":
            return snapshot
        return msgspec.structs.replace(snapshot, files=tuple(map(self._in_place, snapshot.files)))

    def _in_place(self, file: File) -> File:
        """A local file is mapped, so it is held to the time and the inode that it has now."""
        folder, path = location(self._source, file)
        now = self._ask(lambda t: open_origin(folder).stat(path, required=True, timeout=t))
        if now is None or now.size != file.size:
            raise FormatError(
                f"{folder.join(path)} is not the file that was pushed. Push it again."
            )
        return msgspec.structs.replace(file, version=now.version, modified=now.modified)

    def _files(self, until: str = "") -> Sequence[File]:
        try:
            files = self._list(until)
        except AccessError:  # reading objects is often allowed where listing them is not
            files = self._by_name()
            if not files:
                raise
        return self._by_name() if files is None else files

    def _no_files(self, has_pointer: bool) -> NotFoundError:
        prefix, tag = split_tag(self._source)
        listing = f"`preheat ls {prefix.base} --remote` lists what has been pushed."
        if has_pointer and self._source.revision:
            return NoSuchRevisionError(
                f"{prefix.base} has no revision {self._source.revision}. {listing}"
            )
        if tag and not self._source.path:
            return NoSuchRevisionError(f"{self._source.name} is no folder and no tag. {listing}")
        return NotFoundError(self._nothing())

    def _nothing(self) -> str:
        if self._source.scheme != "http":
            return f"{self._source.name} holds no files. Check the path."
        names = _formats.INDEX_NAMES[:1] + (() if self._source.path else _formats.SINGLE_NAMES[:1])
        return (
            f"Found no {' or '.join(names)} for {self._source.name}, and a web server's folder "
            "cannot be listed. Give the URL of the weights file, or of its index."
        )

    def _list(self, until: str) -> Sequence[File] | None:
        """An index or a template may lie at the top of a huge bucket: only its own folder then."""
        source, origin = self._source, self._origin
        recursive = not source.path or "/" in source.path
        if until and isinstance(bucket := origin, BucketOrigin):  # it may have many revisions
            return self._ask(lambda t: bucket.list("", recursive=True, timeout=t, until=until))
        files = self._ask(lambda timeout: origin.list("", recursive=recursive, timeout=timeout))
        for index in (file for file in files or () if file.path == source.path):
            below = [path for path in self._shards(source, origin, index) if "/" in path]
            return [*(files or ()), *self._stat(below, [p + MANIFEST_SUFFIX for p in below])]
        return files

    def _stat(self, required: Sequence[str], optional: Iterable[str] = ()) -> list[File]:
        needed = set(required)

        def stat(path: str) -> File | None:
            return self._ask(lambda t: self._origin.stat(path, required=path in needed, timeout=t))

        threads = 1 if self._source.scheme == "local" else _THREADS
        found = parallel(stat, list(dict.fromkeys([*required, *optional])), threads)
        return [file for file in found if file is not None]

    def _single(self, path: str) -> list[File]:
        parts = _formats.split_parts(path)
        beside = [part + MANIFEST_SUFFIX for part in parts]
        if _formats.names.suffix(path) == ".safetensors":
            beside.append(CONFIG_NAMES[0])  # it says whether the head is tied
        # A query belongs to the one file: a server may answer any name with that file.
        return self._stat(parts, () if self._source.query_hash else beside)

    def _by_name(self) -> list[File]:
        path = self._source.path
        if _formats.is_index(path):
            found = self._stat([path], _formats.COMPANION_NAMES)
        else:
            singles = () if path else (POINTER, *_formats.SINGLE_NAMES)
            found = self._stat([], (*_formats.INDEX_NAMES, *singles, *_formats.COMPANION_NAMES))
        index = next((file for file in found if _formats.is_index(file.path)), None)
        if index is not None:
            shards = self._shards(self._source, self._origin, index)
        else:
            shards = self._shards_from_above() if path else []
        weights = [file.path for file in found if _formats.is_weights(file.path)]
        if not shards and not weights and index is None:
            return [file for file in found if file.path == POINTER]
        manifests = [name + MANIFEST_SUFFIX for name in shards or weights]
        if weights and shards:  # the index may be left over, which `Shards` tells
            return found + self._stat([], [*shards, *manifests])
        return found + self._stat(shards, manifests)

    def _shards(self, source: Source, origin: Origin, index: File) -> list[str]:
        content = SnapshotContent(self._store, snapshot_of(source, [index]), origin)
        with contextlib.closing(content):
            parsed = content.parse(index, self._call, _formats.parse_index)
        shards = dict.fromkeys([*parsed.weight_map.values(), *parsed.sizes])
        return [join(folder_of(index.path), shard) for shard in shards]

    def _shards_from_above(self) -> list[str]:
        """A template's files, as the index in the folder above names them."""
        above, folder = posixpath.split(self._source.base)
        if re.fullmatch(r"\w+:/*", above):
            return []
        source = replace(self._source, base=above, path=_formats.INDEX_NAMES[0], typed_path="")
        origin = open_origin(source)
        index = self._ask(lambda t: origin.stat(source.path, required=False, timeout=t))
        shards = self._shards(source, origin, index) if index else []
        return [shard[len(folder) + 1 :] for shard in shards if shard.startswith(f"{folder}/")]
