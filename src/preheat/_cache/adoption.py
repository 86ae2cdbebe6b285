"""Once an origin answers, the files that were imported for it take the place of a download."""

import contextlib
import threading
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from preheat import _formats
from preheat._cache import folders
from preheat._cache.inventory import HeldModel, held_models
from preheat._cache.opened import CoreView, choose, imports_key, model_id
from preheat._errors import Error, FormatError, NotCachedError, StoreError, warn
from preheat._formats.names import folder_of, is_mlc_index, join
from preheat._manifest import (
    BLOCK_SIZE,
    DECODE_ERRORS,
    MANIFEST_SUFFIX,
    File,
    Level,
    Snapshot,
    file_key,
)
from preheat._origins import Source
from preheat._spans import Spans
from preheat._store import StoredFile, copy_blocks
from preheat._system.forks import renewed_in_child
from preheat._system.machine import cores
from preheat._system.threads import parallel
from preheat._transfer import CallContext, Digests, Layout, OriginHashes, SnapshotContent

# Whoever comes second waits, where it would otherwise hash the same files, or download them.
_turn = renewed_in_child(threading.Lock())


class _AtOrigin(NamedTuple):
    """What a source, as it was `asked` for, has resolved to."""

    core: CoreView
    asked: Source
    snapshot: Snapshot
    content: SnapshotContent


class _Import(msgspec.Struct):
    """An import that waits to be compared with its origin."""

    name: str
    revision: str
    compared: list[tuple[str, str]] = []
    """The origin's snapshots that it has been compared with, by name and revision."""


def _read(core: CoreView, source: Source) -> list[_Import]:
    data = core.store.records.get(imports_key(source)) or b""
    with contextlib.suppress(*DECODE_ERRORS):
        return msgspec.msgpack.decode(data, type=list[_Import])
    return []


def _write(core: CoreView, source: Source, imports: list[_Import]) -> None:
    if imports:
        core.store.records.put(imports_key(source), msgspec.msgpack.encode(imports))
    else:
        core.store.records.delete(imports_key(source))


def expect(core: CoreView, source: Source, snapshot: Snapshot) -> None:
    """Record that `snapshot` is to be compared with whatever the source resolves to."""
    new = _Import(snapshot.name, snapshot.revision)
    with core.store.exclusive():
        others = [
            i for i in _read(core, source) if (i.name, i.revision) != (new.name, new.revision)
        ]
        _write(core, source, [*others, new])


def release(core: CoreView, key: str) -> None:
    """Remove a file, unless some model has it."""
    if not any(key in model.keys for model in held_models(core)):
        core.store.remove(key)


def adopt(core: CoreView, asked: Source, content: SnapshotContent, call: CallContext) -> None:
    """Give the origin's keys to those imported files that its hashes vouch for."""
    with _turn:
        _adopt(_AtOrigin(core, asked, content.snapshot, content), call)


def _adopt(origin: _AtOrigin, call: CallContext) -> None:
    core, target = origin.core, (origin.snapshot.name, origin.snapshot.revision)
    for entry in _read(core, origin.asked):
        imported = core.catalog.snapshot(entry.name, entry.revision)
        if imported is None or not imported.imported:
            _compared(origin, entry, is_over=True)
        elif target not in entry.compared:
            pairs = [(f, origin.content.files.get(f.path)) for f in imported.files]
            taken = _Adoption(origin, call).take([(f, there) for f, there in pairs if there])
            if not origin.content.readers.offline:  # or some hashes may have been out of reach
                _compared(origin, entry, is_over=_retire(origin, imported, taken))


def _compared(origin: _AtOrigin, entry: _Import, *, is_over: bool) -> None:
    core, snapshot = origin.core, origin.snapshot
    with contextlib.suppress(StoreError), core.store.exclusive():
        imports = _read(core, origin.asked)
        others = [i for i in imports if (i.name, i.revision) != (entry.name, entry.revision)]
        entry.compared.append((snapshot.name, snapshot.revision))
        _write(core, origin.asked, others if is_over else [*others, entry])


class _Adoption:
    """Compares imported files with an origin's, and gives those that match its keys."""

    def __init__(self, origin: _AtOrigin, call: CallContext) -> None:
        self._content, self._store, self._call = origin.content, origin.core.store, call
        self._md5s: dict[str, str] = {}
        self._unchecked: list[str] = []

    def take(self, pairs: list[tuple[File, File]]) -> set[str]:
        """Returns the paths of the imported files that are of no more use."""
        for _, file in pairs:
            if is_mlc_index(file.path) and not (file.checksum or self._content.readers.offline):
                self._learn_md5s(file)
        done = parallel(lambda pair: self._take(*pair), pairs, cores())
        if unchecked := sorted(filter(_formats.is_weights, self._unchecked)):
            more = f" (and {len(unchecked) - 1} more)" if len(unchecked) > 1 else ""
            self._warn(
                f"The imported {unchecked[0]}{more} cannot be checked, because "
                f"{self._content.snapshot.name} publishes no hash for it. The origin's is used."
            )
        return {file.path for (file, _), is_done in zip(pairs, done, strict=True) if is_done}

    def _learn_md5s(self, file: File) -> None:
        with contextlib.suppress(FormatError, NotCachedError):
            index = self._content.parse(file, self._call, _formats.parse_index)
            self._md5s |= {join(folder_of(file.path), k): v for k, v in index.checksums.items()}

    def _warn(self, message: str) -> None:
        if not self._content.readers.offline:
            warn(message)

    def _take(self, ours: File, theirs: File) -> bool:
        stored = self._store.hold(ours.key, ours.size)
        if stored is None:
            return True
        with contextlib.closing(stored):
            if not stored.complete:
                return False  # it is damaged, and a part has no hash
            if ours.size == theirs.size and self._content.state(theirs).has():
                if self._is_equal(stored, theirs):
                    return True
            elif ours.size == theirs.size:
                known = self._content.digests(theirs, self._call)
                checksum = theirs.checksum or self._md5s.get(theirs.path, "")
                theirs = replace(theirs, checksum=checksum)
                level = _matches(stored, theirs, known, self._call)
                if not level and not checksum and (own := self._bucket_checksum(theirs)):
                    theirs = replace(theirs, checksum=own)
                    level = _matches(stored, theirs, None, self._call)
                if _is_checkable(theirs, known):
                    if level:
                        return self._give_key(stored, theirs, level)
                elif self._content.readers.offline or not folders.is_copied(
                    theirs.path, theirs.size
                ):
                    self._unchecked.append(theirs.path)
                    return False
                elif self._content.parse(theirs, self._call, _whole) == stored.read(0, ours.size):
                    return True
        by_etag = ours.size == theirs.size and not (
            theirs.checksum or self._content.state(theirs).has()
        )
        self._warn(
            f"The imported {ours.path} differs from the one at {self._content.snapshot.name}"
            + (", or that one's ETag is no hash that can be worked out" if by_etag else "")
            + ". The origin's is used."
        )
        return False

    def _bucket_checksum(self, file: File) -> str:
        self._content.readers.ask_checksums([layout := Layout(file)], self._call)
        return "".join(layout.checksums)

    def _is_equal(self, ours: StoredFile, file: File) -> bool:
        """Whether the store's copy of the origin's file has these bytes."""
        if (theirs := self._store.hold(file.key, file.size)) is None:
            return False
        with contextlib.closing(theirs):
            spans = (
                (at, min(at + BLOCK_SIZE, file.size)) for at in range(0, file.size, BLOCK_SIZE)
            )
            return theirs.complete and all(ours.read(*it) == theirs.read(*it) for it in spans)

    def _give_key(self, stored: StoredFile, file: File, level: Level) -> bool:
        store = self._store
        with store.exclusive():
            is_here = self._content.state(file).has()  # another process may have been quicker
            if not is_here:
                store.link(stored, file.key)
        target = store.hold(file.key, file.size, create=True)
        if target is None:
            return False
        with contextlib.closing(target):
            blocks = stored.ledger.blocks()
            if not target.complete and target.begin():
                copy_blocks(stored, target, blocks)
            # Only the very bytes that were checked: another writer may have put others there.
            checked = {(block.offset, block.digest) for block in blocks}
            same = [b for b in target.ledger.blocks() if (b.offset, b.digest) in checked]
            target.vouch(Spans.of(same), level)
            return target.complete


def _whole(path: str, data: bytes) -> bytes:
    return data


def _retire(origin: _AtOrigin, imported: Snapshot, taken: set[str]) -> bool:
    """Hand each imported model that has nothing more to give over to the origin's revision.

    Returns whether none is left. One whose folder was given out stays, as does one that differs.
    """
    core, snapshot = origin.core, origin.snapshot
    with contextlib.suppress(StoreError), core.store.exclusive():
        models = [model for model in held_models(core) if model.snapshot == imported]
        is_replaced = (imported.name, imported.revision) == (snapshot.name, snapshot.revision)
        if is_replaced:  # imported under its very commit: the records stay as they are
            going = models
            for model in models:
                if not _has_origin(model, taken):
                    _set_aside(core, model)
            core.catalog.replace_import(snapshot)
            for model in models:
                core.catalog.found_origin(model.record)
        else:
            going = [model for model in models if _hand_over(origin, model, taken)]
        needed = {key for model in held_models(core) for key in model.keys}
        for key in {key for model in going for key in model.keys} - needed:
            core.store.remove(key)
        if len(going) < len(models):
            return False
        if models:
            core.catalog.sweep()
        return True
    return False


def _has_origin(model: HeldModel, taken: set[str]) -> bool:
    """Whether the origin has all of an import's files. Manifests can be made again."""
    return all(f.path in taken or f.path.endswith(MANIFEST_SUFFIX) for f in model.files if f.size)


def _set_aside(core: CoreView, model: HeldModel) -> None:
    """Keep an import that is not the commit which it was said to be, as a revision of its own."""
    old, catalog = model.snapshot, core.catalog
    revision = (2 * file_key("imported", old.revision, *old.files))[: len(old.revision)]
    snapshot, source = replace(old, revision=revision), model.source.at(revision)
    new_id = model_id(snapshot, choose(source, snapshot))
    catalog.add(record := replace(model.record, id=new_id, revision=revision), source, snapshot)
    catalog.sync(record)
    warn(f"What was imported as {model.source} is not the origin's, and is now {source}.")


def _hand_over(origin: _AtOrigin, model: HeldModel, taken: set[str]) -> bool:
    catalog, snapshot, record = origin.core.catalog, origin.snapshot, model.record
    paths = tuple(path for path in record.paths if path in origin.content.files)
    is_successor = record.name == snapshot.name and record.revision in catalog.revisions(
        origin.asked
    )
    if not _has_origin(model, taken):
        return False
    catalog.found_origin(record)
    if not is_successor:
        return False
    try:
        new_id = model_id(snapshot, choose(model.source, snapshot))
    except Error:
        return False
    successor = replace(record, id=new_id, revision=snapshot.revision, paths=paths)
    catalog.add(successor, origin.asked, snapshot)
    if model.pinned:
        catalog.pin(successor, True)
    if folders.pulled_folder(origin.core.store, record) is not None:
        return False
    catalog.drop(record)
    return True


def _hashes(file: File) -> OriginHashes:
    return OriginHashes(file, [file.checksum] if file.checksum else [])


def _is_checkable(file: File, known: Digests | None) -> bool:
    return bool(_hashes(file) or (known and known.bound))


def _matches(
    stored: StoredFile, file: File, known: Digests | None, call: CallContext
) -> Level | None:
    """How well `stored`, which is complete, is shown to be `file`. None if it is not."""
    if known is not None and known.bound:
        ours = {(block.offset, block.size, block.digest) for block in stored.ledger.blocks()}
        if ours == {(block.offset, block.size, block.digest) for block in known.blocks.values()}:
            return Level.PUBLISHED
    hashes = _hashes(file)
    for chunk in stored.chunks() if hashes else ():
        call.tick()
        hashes.update(chunk)
    return Level.FILE if hashes.match() else None
