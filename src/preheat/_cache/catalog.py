"""The store's records: what each source resolved to, and which models are kept."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import msgspec

from preheat._cache.outlines import Outline, OutlineFile
from preheat._cache.plain_shards import local_subjects
from preheat._cache.servers.owned import PADDING, hub_spelling, own_spelling, rightly_named
from preheat._errors import Error, StoreError, warn
from preheat._formats import is_weights
from preheat._http.urls import may_misread_password
from preheat._manifest import DECODE_ERRORS, Snapshot, file_key, is_safe_path
from preheat._origins import Source, parse_source
from preheat._store import DiskStore, FileStore, shelter, sweep_records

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
    has_origin: bool = False
    """It was imported, and an origin has since been seen to have all of it."""


class _Ref(msgspec.Struct, frozen=True, omit_defaults=True):
    """The revisions that a branch has been seen at."""

    name: str
    branch: str
    revisions: tuple[str, ...]
    """Newest first."""
    stamp: int = 0
    """Of the push to this cache's server that moved it last."""


class Catalog:
    """A record that is damaged counts as absent, and one that cannot be written is done without."""

    def __init__(self, store: FileStore) -> None:
        self._store, self._outlines = store, OutlineFile(store)
        if isinstance(store, DiskStore) and store.shelter:
            # An older Preheat, or one that failed, has left some only copy in just this folder.
            found = {
                f"{kind}/{name}"
                for kind in ("imports", "uploads")
                for _, _, names in os.walk(f"{store.records.root}/{kind}")
                for name in names
                if not name.startswith(".")
            }
            if found and not found <= shelter.sheltered(store):
                with contextlib.suppress(Error):
                    self.shelter_all()

    def _get(self, key: str, kind: type[T]) -> T | None:
        data = self._store.records.get(key)
        try:
            return None if data is None else msgspec.msgpack.decode(data, type=kind)
        except DECODE_ERRORS:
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
        """What the source has resolved to, newest first. A partial listing is not among them."""
        revisions = (source.revision,) if source.is_pinned else self.revisions(source)
        found = (self.snapshot(source.name, revision) for revision in revisions)
        return (snapshot for snapshot in found if snapshot and not snapshot.partial)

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

    def heads(self, name: str) -> dict[str, str]:
        """The revision that each branch or tag of one name was last seen at."""
        refs = (ref for _, ref in self._all("refs/", _Ref) if ref.name == name)
        return {ref.branch or "main": ref.revisions[0] for ref in refs if ref.revisions}

    def _is_upload(self, name: str) -> bool:
        return any(self._store.records.get(key) is not None for key in _upload_keys(name))

    def stamp(self, source: Source) -> int:
        """Of the last push of a name or a tag to this cache's server. 0 if it has had none."""
        if source.is_pinned or not self._is_upload(source.name):
            return 0
        ref = self._get(_ref_key(source), _Ref)
        return max(ref.stamp if ref else 0, 1)

    def remember(self, source: Source, snapshot: Snapshot, *, stamp: int = 0) -> None:
        """Record that `source` resolves to `snapshot`. An import of that revision stays.

        Only a push, which has a `stamp`, moves an upload's branches. The server's clients may share
        this catalog, and what they have resolved may be out of date, or another home's.
        """
        with self._if_possible():
            key = _snapshot_key(snapshot.name, snapshot.revision)
            is_new = self._store.records.get(key) != msgspec.msgpack.encode(snapshot)
            known = self._get(key, Snapshot) if is_new else None
            is_weaker = snapshot.partial and known is not None and not known.partial
            if is_new and not is_weaker and (snapshot.imported or not (known and known.imported)):
                self._put(key, snapshot)
            if not source.is_pinned and (stamp or not self._is_upload(source.name)):
                revisions = tuple(dict.fromkeys((snapshot.revision, *self.revisions(source))))
                ref = _Ref(source.name, source.revision, revisions[:_REMEMBERED], stamp)
                self._put(_ref_key(source), ref)

    def model(self, model_id: str) -> ModelRecord | None:
        record = self._get(f"models/{model_id}", ModelRecord)
        return record and self._rightly_named(record)

    def _rightly_named(self, record: ModelRecord) -> ModelRecord:
        if record.name.startswith("http") and may_misread_password(record.name):
            return msgspec.structs.replace(record, source=record.source.replace("@", "%40"))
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
                if known is None or known.paths != record.paths:
                    self._outlines.save([self._outline(record, snapshot, ())], anew=False)

    def drop(self, record: ModelRecord) -> None:
        """Forget a model. Its snapshot stays until `sweep`."""
        for kind in ("only", "pins", "models"):
            self._store.records.delete(f"{kind}/{record.id}")

    def found_origin(self, record: ModelRecord) -> None:
        """An import is no longer an only copy."""
        self._put(f"models/{record.id}", msgspec.structs.replace(record, has_origin=True))
        self._store.records.delete(f"only/{record.id}")

    def replace_import(self, snapshot: Snapshot) -> None:
        """The origin's own word on a revision takes the place of what was imported as it."""
        self._put(_snapshot_key(snapshot.name, snapshot.revision), snapshot)

    def marks(self) -> set[str]:
        """The keys of the records that keep a model: for `is_only_copy` and `kept_ids`."""
        return {
            k for kind in ("pins/", "only/", "uploads/") for k in self._store.records.list(kind)
        }

    def outlines(self, *, reread: bool = False) -> list[Outline]:
        """Every model's. To `reread` is to make them all from the records."""
        known = {} if reread else self._outlines.read()
        ids = [key.removeprefix("models/") for key in self._store.records.list("models/")]
        missing = filter(None, (self.model(each) for each in ids if each not in known))
        marks, read = self.marks(), []
        for record in missing:
            if snapshot := self.snapshot(record.name, record.revision):
                read.append(self._outline(record, snapshot, marks))
        return [*(known[each] for each in ids if each in known), *read]

    def _outline(self, record: ModelRecord, snapshot: Snapshot, marks: Collection[str]) -> Outline:
        paths = set(record.paths)
        files = [file for file in snapshot.files if file.path in paths]
        return Outline(
            record.id,
            record.name,
            record.revision,
            record.created,
            sum(file.size for file in files),
            tuple(file.key for file in files if is_weights(file.path)),
            tuple(file.key for file in files if not is_weights(file.path)),
            is_only_copy(record, snapshot, marks),
        )

    def sweep(self) -> None:
        """Delete every record that no model needs."""
        marks, needed, outlines = self.marks(), set(), []
        subjects = set(local_subjects(self._store))
        for record in self.models():
            for name in (record.name, hub_spelling(record.name)):
                needed.add((name, record.revision))
                subjects |= {file_key(name, record.revision), file_key(name)}
            with contextlib.suppress(Error):
                subjects.add(file_key(parse_source(record.source).base))
            if snapshot := self.snapshot(record.name, record.revision):
                subjects.update(file.key for file in snapshot.files)
                outlines.append(self._outline(record, snapshot, marks))
        self._outlines.save(outlines, anew=True)
        if kept_ids(marks) - {outline.id for outline in outlines}:
            return  # there is no telling what that model needs
        sweep_records(self._store.records, lambda subject: subject not in subjects)
        for key, ref in self._all("refs/", _Ref):
            if needed.isdisjoint((ref.name, revision) for revision in ref.revisions):
                self._store.records.delete(key)

    def sweep_after(self, gone: Iterable[ModelRecord], rest: Collection[Outline]) -> None:
        """Like `sweep`, in a time that follows the models that are `gone` and not the `rest`.

        It leaves what is dear to find to a whole sweep, for which a stale file of outlines calls.
        """
        if not self._outlines.is_worth_keeping(rest):
            return self.sweep()
        needed = {(outline.name, outline.revision) for outline in rest}
        for record in gone:
            if (record.name, record.revision) not in needed:
                self._store.records.delete(_snapshot_key(record.name, record.revision))
        return None

    def pin(self, record: ModelRecord, pinned: bool) -> None:
        if pinned:
            self._store.records.put(f"pins/{record.id}", b"")
            self.sync(record)
        else:
            self._store.records.delete(f"pins/{record.id}")

    def sync(self, record: ModelRecord, source: Source | None = None) -> None:
        """Make what is recorded of a model survive a power cut, and an only copy a purge too."""
        store, snapshot = self._store, self.snapshot(record.name, record.revision)
        if not store.writable:
            return
        keys = [f"{kind}/{record.id}" for kind in ("only", "pins", "models")]
        keys += [
            _snapshot_key(record.name, record.revision),
            *([_ref_key(source)] if source else ()),
        ]
        record = self.model(record.id) or record
        marks = {key for key in _upload_keys(record.name) if store.records.get(key) is not None}
        is_only = snapshot is not None and is_only_copy(record, snapshot, marks)
        if is_only and store.records.get(keys[0]) is None:
            store.records.put(keys[0], b"")  # which keeps its files even if its records are lost
        if isinstance(store, DiskStore):
            for key in (*keys, *marks):
                store.records.sync(key)
            store.sync_folders()
        if is_only:
            self.shelter_all()

    def shelter_all(self, *, again: bool = False) -> None:
        """Keep the only copies in the shelter as well. `again` makes up for a lost folder."""
        store = self._store
        if not (isinstance(store, DiskStore) and store.shelter and store.writable):
            return
        marks, imports = self.marks(), store.records.list("imports/")
        only = [outline for outline in self.outlines(reread=True) if outline.is_only_copy]
        revisions = {
            (name, it.revision) for it in only for name in (it.name, hub_spelling(it.name))
        }
        records = [_snapshot_key(*revision) for revision in revisions]
        records += [f"{kind}/{it.id}" for it in only for kind in ("models", "pins", "only")]
        for key, ref in self._all("refs/", _Ref):
            if not revisions.isdisjoint((ref.name, revision) for revision in ref.revisions):
                records.append(key)
        try:
            for outline in only:
                if f"only/{outline.id}" not in marks:
                    store.records.put(f"only/{outline.id}", b"")
            records += [*imports, *(key for key in marks if key.startswith("uploads/"))]
            keys = [key for it in only for key in (*it.weights, *it.others)]
            shelter.keep_in_both(store, records, keys, again=again)
        except StoreError as error:
            reason = str(error).partition("\n")[0]
            warn(
                f"Imported and uploaded models are only in {store.root}, which the system may "
                f"purge. {reason}\nMend that, or set PREHEAT_CACHE to a folder that lasts."
            )

    @staticmethod
    def _if_possible() -> contextlib.AbstractContextManager[None]:
        # What is cached has to load from a full disk. A fetch into one says that it is full.
        return contextlib.suppress(StoreError)


def is_only_copy(record: ModelRecord, snapshot: Snapshot, marks: Collection[str]) -> bool:
    """Whether it is an import or an upload, which no origin is known to have."""
    keys = (f"only/{record.id}", *_upload_keys(record.name)) if marks else ()
    return (snapshot.imported and not record.has_origin) or any(key in marks for key in keys)


def kept_ids(marks: Iterable[str]) -> set[str]:
    """The models that are marked as pinned or as only copies."""
    return {key.partition("/")[2] for key in marks if not key.startswith("uploads/")}


def _upload_keys(name: str) -> list[str]:
    """The record that such a model has if it was uploaded to this cache's server."""
    return [f"uploads/{file_key(hub_spelling(name))}"] if name != hub_spelling(name) else []


def _snapshot_key(name: str, revision: str) -> str:
    return f"snapshots/{file_key(name, revision)}"


def _ref_key(source: Source) -> str:
    branch = source.revision or ("main" if source.is_repo else "")
    return f"refs/{file_key(source.name, branch)}"
