"""Names for the models in a bucket."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from preheat._cache.discovery import Discovery
from preheat._errors import NoSuchRevisionError
from preheat._manifest import File, Snapshot
from preheat._origins import Reply, Source, open_origin
from preheat._origins.base import own_checksum
from preheat._store import FileStore
from preheat._transfer import CallContext


def aliased(aliases: Mapping[str, Source], source: Source) -> Source | None:
    """The folder that a name stands for, if it is an alias's."""
    owner, _, name = source.repo.partition("/")
    owner = owner.lower()  # as on the hub, where a stranger may own the name
    if not source.is_repo or not name or owner not in aliases:
        return None
    return replace(aliases[owner], base=aliases[owner].join(name))


def as_commit(fingerprint: str) -> str:
    """The hub's clients take nothing but 40 hex digits."""
    return fingerprint.ljust(40, "0")


class AliasOrigin:
    """Gives a folder the one branch `main`, whose commit changes whenever a file does."""

    def __init__(self, source: Source, folder: Source, store: FileStore) -> None:
        self._source, self._folder, self._store = source, folder, store
        self._origin = open_origin(folder)
        self.host = self._origin.host
        self._seen: Snapshot | None = None

    def _look(self, timeout: float) -> Snapshot:
        discovery = Discovery(
            self._folder, self._origin, self._store, lambda request: request(timeout), CallContext()
        )
        self._seen = discovery.snapshot()
        return self._seen

    def commit(self, *, timeout: float) -> str:
        if self._source.is_pinned:
            return self._source.revision
        if self._source.revision not in ("", "main"):
            raise self._no_revision()
        return as_commit(self._look(timeout).revision)

    def list(self, revision: str, *, recursive: bool, timeout: float) -> Sequence[File]:
        snapshot = self._seen or self._look(timeout)
        if revision and revision != as_commit(snapshot.revision):
            raise self._no_revision()
        return snapshot.files

    def stat(self, path: str, *, required: bool, timeout: float) -> File | None:
        return self._origin.stat(path, required=required, timeout=timeout)

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        return self._origin.read(revision, file, start, end, timeout=timeout)

    def checksum(self, file: File, *, timeout: float) -> str:
        return own_checksum(self._origin, file, timeout)

    def _no_revision(self) -> NoSuchRevisionError:
        return NoSuchRevisionError(
            f"{self._source.base} has no revision {self._source.revision!r}: it stands for a "
            "folder, which has only `main`, as it is now."
        )
