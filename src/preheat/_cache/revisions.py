"""Reading what `push` has written to a bucket or a folder."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, TypeVar

from preheat._errors import AccessError, FormatError, NotFoundError
from preheat._formats import revisions as formats
from preheat._formats.revisions import RevisionRecord
from preheat._manifest import File, Snapshot
from preheat._origins import Source, open_origin, revisions
from preheat._origins.base import SmallFileReader
from preheat._origins.revisions import PushedRevision
from preheat._origins.source import FINGERPRINT
from preheat._system.threads import parallel
from preheat._transfer import SMALL_READS

T = TypeVar("T")


class Ask(Protocol):
    """How a request to an origin is retried."""

    def __call__(self, request: Callable[[float], T], /) -> T:
        """Make a request, which takes a time-out, as often and as patiently as the call allows."""


class PushedPrefix:
    """A bucket's prefix or a folder that may have been pushed to. Nothing is remembered."""

    def __init__(self, source: Source, ask: Ask) -> None:
        self._name, self._ask = source.name, ask
        prefix, self.tag = revisions.split_tag(source)
        self.source = replace(prefix, revision="", variant="")
        origin = open_origin(self.source)
        assert isinstance(origin, SmallFileReader)
        self._origin = origin

    def get(self, path: str) -> bytes | None:
        return self._ask(lambda timeout: self._origin.get(path, timeout=timeout))

    def listed(self, folder: str, *, recursive: bool = False) -> list[File]:
        """The files in one of its folders, which need not be there."""
        origin = open_origin(replace(self.source, base=self.source.join(folder)))
        with contextlib.suppress(NotFoundError):
            return [*(self._ask(lambda t: origin.list("", recursive=recursive, timeout=t)) or ())]
        return []

    def pointed(self, tag: str = "") -> str:
        """The current revision, or a tag's. Empty if there is none."""
        path = revisions.tag_path(tag) if tag else revisions.POINTER
        data = self.get(path)
        return "" if data is None else formats.parse_pointer(self.source.join(path), data)

    def record(self, revision: str) -> RevisionRecord | None:
        path = revisions.record_path(revision)
        data = self.get(path)
        return (
            None if data is None else formats.parse_record(self.source.join(path), data, revision)
        )

    def snapshot(self, revision: str = "", known: Snapshot | None = None) -> Snapshot | None:
        """Of that revision, or else the one pointed at. If that is `known`: one request."""
        if revision:
            with contextlib.suppress(AccessError):  # one who may not list is told so for any name
                return self._recorded(revision)
            return None
        before = ""
        # Between the pointer and the record, another push may have moved one and removed the other.
        while (revision := self.pointed(self.tag)) and revision != before:
            if known is not None and known.revision == revision:
                return known
            if snapshot := self._recorded(revision):
                return snapshot
            before = revision
        if revision:
            raise FormatError(
                f"{self._name} points at the revision {revision}, which is not there. If it is "
                "being copied, try again once that is done. Else push it again."
            )
        return None

    def _recorded(self, revision: str) -> Snapshot | None:
        if (record := self.record(revision)) is None:
            return None
        return Snapshot(self._name, revision, formats.files_of(record.files))

    def tags(self) -> dict[str, str]:
        """Each tag's revision."""
        paths = (file.path for file in self.listed(revisions.TAGS))
        names = [path.removesuffix(".json") for path in paths if path.endswith(".json")]
        return dict(zip(names, parallel(self.pointed, names, SMALL_READS), strict=True))

    def revisions(self) -> list[PushedRevision]:
        """Those that are whole: the current one, and then the newest first."""
        stems = (file.path.removesuffix(".json") for file in self.listed(revisions.FOLDER))
        names = [stem for stem in stems if FINGERPRINT.fullmatch(stem)]
        records = parallel(self.record, names, SMALL_READS)
        current, tags = self.pointed(), self.tags()
        found = [
            PushedRevision(
                name,
                record.pushed,
                sum(file.size for file in record.files),
                name == current,
                [tag for tag, revision in tags.items() if revision == name],
            )
            for name, record in zip(names, records, strict=True)
            if record is not None
        ]
        return sorted(found, key=lambda it: (not it.current, -it.pushed))
