"""Pushing to a bucket or a folder: a revision's files, then its record, then the pointer."""

import contextlib
import hashlib
import time
from collections.abc import Iterator

from preheat import _formats
from preheat._cache.files.pushing.marks import LASTS, RevisionMarks
from preheat._cache.files.pushing.payload import OutgoingFile, Payload, reporting
from preheat._cache.revisions import PushedPrefix
from preheat._errors import Error, FormatError, warn
from preheat._formats import revisions as formats
from preheat._formats.revisions import RecordedFile, RevisionRecord
from preheat._manifest import MANIFEST_SUFFIX, File
from preheat._origins import LocalOrigin, Source, revisions
from preheat._origins.base import Twin
from preheat._origins.bucket import BucketOrigin
from preheat._origins.revisions import FOLDER, POINTER, PushedRevision
from preheat._spans import Spans
from preheat._system.threads import parallel
from preheat._transfer import CallContext, retrying

_SMALL, _SMALL_AT_ONCE = 4 << 20, 8
_POLL = 0.25


class PrefixTarget:
    """A bucket's prefix, or a folder."""

    def __init__(self, place: Source, call: CallContext) -> None:
        self._place, self._call = place, call
        self._origin = LocalOrigin(place) if place.scheme == "local" else BucketOrigin(place)
        self._prefix = PushedPrefix(place, lambda request: retrying(request, call))
        self._marks = RevisionMarks(
            self._prefix, lambda path: self._origin.upload(path, []), self._delete
        )
        self._done, self.sent = list[int](), list[int]()

    def revisions(self) -> list[PushedRevision]:
        return self._prefix.revisions()

    def push(self, payload: Payload, tag: str | None, keep: int | None) -> str:
        known = self._prefix.record(payload.revision) if payload.revision else None
        files, manifests = (known.files, {}) if known else _hashed(payload)
        revision = formats.files_of(files)[0].pushed
        with self._marks.held(revision, "writing") as others:
            while "removing" in others():
                self._call.sleep(_POLL)
            if lacking := set(files) - self._sound(revision, files):
                manifests = manifests or _hashed(payload)[1]
                reporting(lambda: self._write(revision, payload, manifests, lacking), self._call)
            record = RevisionRecord(formats.VERSION, time.time(), files)
            self._put(revisions.record_path(revision), formats.encode(record))
            pointer = formats.encode(formats.Pointer(formats.VERSION, revision))
            for path in (revisions.tag_path(tag), POINTER) if tag else (POINTER,):
                self._put(path, pointer)
        try:
            if keep:
                self._trim(keep)
        except Error as error:
            warn(f"{self._place.at(revision)} is pushed, but old revisions are left. {error}")
        return revision

    def _put(self, path: str, data: bytes) -> None:
        self._call.check()
        self._origin.upload(path, [data])
        self._count(len(data))

    def _count(self, size: int) -> None:
        self.sent.append(size)
        self._call.count(size)

    def _delete(self, path: str) -> None:
        retrying(lambda timeout: self._origin.delete(path, timeout=timeout), CallContext())

    def _sound(self, revision: str, files: list[RecordedFile]) -> set[RecordedFile]:
        """Those that lie in a revision's folder, and have not been touched since it was whole."""
        there = {it.path: it for it in self._prefix.listed(f"{FOLDER}/{revision}", recursive=True)}
        path = revisions.record_path(revision)
        record = retrying(lambda t: self._origin.stat(path, required=False, timeout=t), self._call)

        def is_sound(wanted: RecordedFile, file: File | None) -> bool:
            if file is None or file.size != wanted.size:
                return False
            return record is None or file.modified <= record.modified

        return {it for it in files if is_sound(it, there.get(it.path))}

    def _write(
        self,
        revision: str,
        payload: Payload,
        manifests: dict[str, bytes],
        lacking: set[RecordedFile],
    ) -> None:
        paths = {it.path for it in lacking}
        files = [file for file in payload.files if file.path in paths]
        total = sum(file.size for file in payload.files)
        had = total - sum(file.size for file in files)
        self._call.expect(total)
        self._call.track(lambda: had + sum(self._done), had)
        last, olds = self._current_files()

        def write(file: OutgoingFile) -> None:
            path, twin = f"{FOLDER}/{revision}/{file.path}", self._twin(file, last, olds)
            if twin and twin.same.covers(0, file.size) and self._origin.copy(twin.path, path):
                return self._done.append(file.size)
            return self._origin.upload_once(
                path, file.size, lambda: self._chunks(payload, file), twin, self._count
            )

        # An index goes last, so that no program takes the folder for a model before it is one.
        for is_index in (False, True):
            some = [file for file in files if _formats.is_index(file.path) == is_index]
            parallel(write, [file for file in some if file.size > _SMALL], 1)
            parallel(write, [file for file in some if file.size <= _SMALL], _SMALL_AT_ONCE)
        parallel(
            lambda path: self._put(f"{FOLDER}/{revision}/{path}", manifests[path]),
            sorted(paths & manifests.keys()),
            _SMALL_AT_ONCE,
        )

    def _chunks(self, payload: Payload, file: OutgoingFile) -> Iterator[memoryview]:
        for block, data in payload.checked(file, file.manifest.blocks):
            self._call.check()
            yield data
            self._done.append(block.size)

    def _current_files(self) -> tuple[str, set[RecordedFile]]:
        with contextlib.suppress(FormatError):  # this push will mend that
            if (revision := self._prefix.pointed()) and (record := self._prefix.record(revision)):
                return revision, self._sound(revision, record.files)
        return "", set()

    def _twin(self, file: OutgoingFile, revision: str, olds: set[RecordedFile]) -> Twin | None:
        """The file of the current revision that has most of this one's bytes, at their offsets."""
        folder, by_path = f"{FOLDER}/{revision}", {it.path: it for it in olds}
        if same := next((it for it in olds if it.sha256 == file.sha256), None):
            return Twin(f"{folder}/{same.path}", Spans.first(file.size))
        if {file.path, beside := file.path + MANIFEST_SUFFIX} <= by_path.keys():
            data = self._prefix.get(f"{folder}/{beside}") or b""
            if hashlib.sha256(data).hexdigest() == by_path[beside].sha256:
                blocks = set(_formats.parse_manifest(beside, data).blocks) & {*file.manifest.blocks}
                spans = Spans.of(blocks)
                return None if spans.covers(0, file.size) else Twin(f"{folder}/{file.path}", spans)
        return None

    def _trim(self, keep: int) -> None:
        """Remove old revisions, and what pushes and removals that were cut have left."""
        whole = self._prefix.revisions()
        old = {it.revision for it in revisions.beyond(whole, keep)}
        cut = self._marks.abandoned() - {it.revision for it in whole}
        for revision in sorted(old | cut):
            self._remove(revision)

    def _remove(self, revision: str) -> None:
        deadline = time.monotonic() + LASTS["removing"] / 2
        with self._marks.held(revision, "removing") as others:
            # In this order: a writer takes its mark away only after it has set the pointer.
            is_written = "writing" in others()
            if is_written or revision in (self._prefix.pointed(), *self._prefix.tags().values()):
                return

            def delete(path: str) -> None:
                if time.monotonic() > deadline:
                    raise Error("Removing them takes too long. The next push will go on with it.")
                self._delete(path)

            delete(revisions.record_path(revision))
            folder = f"{FOLDER}/{revision}"
            files = self._prefix.listed(folder, recursive=True)
            parallel(delete, [f"{folder}/{file.path}" for file in files], _SMALL_AT_ONCE)
            self._origin.clear(folder)


def _hashed(payload: Payload) -> tuple[list[RecordedFile], dict[str, bytes]]:
    """The revision's files, manifests included, and those manifests by path."""
    payload.hash(payload.files)
    manifests = {
        file.path + MANIFEST_SUFFIX: _formats.encode_manifest(file.manifest)
        for file in payload.files
        if _formats.is_weights(file.path) or file.size > _SMALL
    }
    files = [RecordedFile(file.path, file.size, file.sha256) for file in payload.files]
    files += [
        RecordedFile(p, len(it), hashlib.sha256(it).hexdigest()) for p, it in manifests.items()
    ]
    return sorted(files, key=lambda file: file.path), manifests
