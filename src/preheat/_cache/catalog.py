"""The store's records: what each source resolved to, and which models are kept."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

import msgspec

from preheat._cache.servers.owned import PADDING, hub_spelling, own_spelling, rightly_named
from preheat._errors import StoreError
from preheat._manifest import Snapshot, file_key, is_safe_path
from preheat._origins import Source
from preheat._store import DiskStore, FileStore

T = TypeVar("T")

_REMEMBERED = 32  # revisions of one branch


class ModelRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """One model of one snapshot: a repo may hold several."""

    id: str
    name: str
    revision: str
    source: str
    """As it was first asked for, with no revision."""
    paths: tuple[str, ...]
    """Its own files, and whatever else has been fetched for it."""
    path: str = ""
    variant: str = ""
    created: float = 0.0
    pulled: tuple[str, ...] = ()
    """The files that its folder was given. A folder may be older than this list."""


class _Ref(msgspec.Struct, frozen=True):
    name: str
    branch: str
    revisions: tuple[str, ...]
    """Newest first."""


class Catalog:
    """A record that is damaged counts as absent, and one that cannot be written is done without."""

    def __init__(self, store: FileStore) -> None:
        self._store = store

    def _get(self, key: str, kind: type[T]) -> T | None:
        data = self._store.records.get(key)
        try:
            return None if data is None else msgspec.msgpack.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    def _put(self, key: str, value: object) -> None:
        data = msgspec.msgpack.encode(value)
        if self._store.records.get(key) != data and self._store.writable:
            self._store.records.put(key, data)

    def _all(self, prefix: str, kind: type[T]) -> Iterator[tuple[str, T]]:
        for key in list(self._store.records.list(prefix)):
            if (value := self._get(key, kind)) is not None:
                yield key, value

    def snapshot(self, name: str, revision: str) -> Snapshot | None:
        snapshot = self._get(_snapshot_key(name, revision), Snapshot)
        if snapshot is None and name != hub_spelling(name):
            snapshot = self._get(_snapshot_key(hub_spelling(name), revision), Snapshot)
        if snapshot is None or not all(is_safe_path(file.path) for file in snapshot.files):
            return None
        snapshot = rightly_named(snapshot)
        return snapshot if snapshot.name == name else None

    def snapshots(self, source: Source) -> Iterator[Snapshot]:
        """What the source has resolved to, newest first."""
        revisions = (source.revision,) if source.is_pinned else self.revisions(source)
        return filter(None, (self.snapshot(source.name, revision) for revision in revisions))

    def respelt(self, source: Source) -> Source:
        """The source in the letter case that its repo is cached under. The hub ignores case."""
        if source.scheme != "hf":
            return source
        names = {r.name for r in self.models() if r.name.lower() == source.name.lower()}
        return source if not names or source.name in names else replace(source, base=min(names))

    def revisions(self, source: Source) -> tuple[str, ...]:
        ref = self._get(_ref_key(source), _Ref)
        if ref is None and source.scheme == "preheat":
            return tuple(it for it in self.revisions(source.under("hf")) if it.endswith(PADDING))
        return ref.revisions if ref else ()

    def branches(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each branch's snapshot name, and the revisions that it has been seen at, newest first."""
        return [(ref.name, ref.revisions) for _, ref in self._all("refs/", _Ref) if ref.revisions]

    def remember(self, source: Source, snapshot: Snapshot) -> None:
        """Record that `source` resolves to `snapshot`."""
        with self._if_possible():
            self._put(_snapshot_key(snapshot.name, snapshot.revision), snapshot)
            if not source.is_pinned:
                revisions = tuple(dict.fromkeys((snapshot.revision, *self.revisions(source))))
                ref = _Ref(source.name, source.revision, revisions[:_REMEMBERED])
                self._put(_ref_key(source), ref)

    def model(self, model_id: str) -> ModelRecord | None:
        record = self._get(f"models/{model_id}", ModelRecord)
        return record and self._rightly_named(record)

    def _rightly_named(self, record: ModelRecord) -> ModelRecord:
        name = own_spelling(record.name)
        may_be_owned = name != record.name and record.revision.endswith(PADDING)
        if may_be_owned and self.snapshot(name, record.revision):
            return msgspec.structs.replace(record, name=name, source=own_spelling(record.source))
        return record

    def models(self) -> list[ModelRecord]:
        return [self._rightly_named(record) for _, record in self._all("models/", ModelRecord)]

    def add(self, record: ModelRecord, source: Source, snapshot: Snapshot) -> None:
        """Record a model, and whatever `sweep` has taken of its snapshot since that was made."""
        is_known = source.is_pinned or snapshot.revision in self.revisions(source)
        self.remember(source.at(snapshot.revision) if is_known else source, snapshot)
        known = self.model(record.id)
        if known is not None:
            paths = tuple(dict.fromkeys((*known.paths, *record.paths)))
            pulled = tuple(dict.fromkeys((*known.pulled, *record.pulled)))
            record = msgspec.structs.replace(known, paths=paths, pulled=pulled)
        if record != known:
            with self._if_possible():
                self._put(f"models/{record.id}", record)

    def drop(self, record: ModelRecord) -> None:
        """Forget a model. Its snapshot stays until `sweep`."""
        self._store.records.delete(f"models/{record.id}")
        self.pin(record, False)

    def sweep(self, names: set[str] | None = None) -> None:
        """Forget the snapshots and branches that no model needs: of these names, or of all."""
        records = self.models()
        if self.pins() - {record.id for record in records}:
            return  # there is no telling what that pinned model needs
        needed = {(it, r.revision) for r in records for it in (r.name, hub_spelling(r.name))}
        names = names and names | set(map(hub_spelling, names))
        for key, snapshot in self._all("snapshots/", Snapshot):
            is_meant = names is None or snapshot.name in names
            if is_meant and (snapshot.name, snapshot.revision) not in needed:
                self._store.records.delete(key)
        for key, ref in self._all("refs/", _Ref):
            is_meant = names is None or ref.name in names
            if is_meant and needed.isdisjoint((ref.name, rev) for rev in ref.revisions):
                self._store.records.delete(key)

    def pins(self) -> set[str]:
        return {key.removeprefix("pins/") for key in self._store.records.list("pins/")}

    def pin(self, record: ModelRecord, pinned: bool) -> None:
        if pinned:
            self._store.records.put(f"pins/{record.id}", b"")
            self.sync(record)
        else:
            self._store.records.delete(f"pins/{record.id}")

    def sync(self, record: ModelRecord, source: Source | None = None) -> None:
        """Make what is recorded of a model survive a power cut."""
        if isinstance(self._store, DiskStore) and self._store.writable:
            keys = [_snapshot_key(record.name, record.revision), f"models/{record.id}"]
            for key in (*keys, f"pins/{record.id}", *([_ref_key(source)] if source else ())):
                self._store.records.sync(key)
            self._store.sync_folders()

    @staticmethod
    def _if_possible() -> contextlib.AbstractContextManager[None]:
        # What is cached has to load from a full disk. A fetch into one says that it is full.
        return contextlib.suppress(StoreError)


def _snapshot_key(name: str, revision: str) -> str:
    return f"snapshots/{file_key(name, revision)}"


def _ref_key(source: Source) -> str:
    branch = source.revision or ("main" if source.is_repo else "")
    return f"refs/{file_key(source.name, branch)}"
