"""Models that are uploaded. Files are staged under their hashes, unseen until a model names them.

Everything here blocks.
"""

import contextlib
import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from preheat import _formats
from preheat._cache import OpenedModel, inventory, upkeep
from preheat._cache.servers.stamps import stamp_after
from preheat._errors import DiscardedError, FormatError, NotFoundError, StoreError, UsageError
from preheat._manifest import File, Level, Snapshot, fingerprint, is_safe_path
from preheat._origins import FileReader, Source
from preheat._origins.base import folders_of
from preheat._origins.push_messages import hashed_file
from preheat._origins.revisions import PushedRevision, beyond
from preheat._selection import Selection
from preheat._server.core import ServerCore, upload_key
from preheat._server.origins import as_commit
from preheat._system import disk
from preheat._transfer import CallContext, Layout, SnapshotContent, Want
from preheat._units import shown

_INDEX, _SINGLE = _formats.INDEX_NAMES[0], _formats.SINGLE_NAMES[0]


def file_of(path: str, size: int, sha256: str) -> File:
    if not is_safe_path(path) or len(path) > 1024 or not path.isprintable():
        raise UsageError(f"{shown(path)} is not a relative path with `/` between its folders.")
    return hashed_file(path, size, sha256)


class UploadSpool:
    """A body on its way in. It lies beside the store, and outside its budget."""

    def __init__(self, core: ServerCore) -> None:
        self._core, self._root = core, core.settings.path
        self._path: Path = disk.temporary_name(self._root / "upload")
        with disk.explained(self._root):
            self._path.touch(exist_ok=False)
        self._hasher, self._size = hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        # Opened each time: when a client leaves, `close` does not wait for this thread, and a
        # descriptor that it closed could be another file's by now.
        with disk.explained(self._root), self._path.open("r+b", buffering=0) as file:
            disk.write_at(file.fileno(), data, self._size)
        self._hasher.update(data)
        self._size += len(data)

    def describe(self, path: str, expected: str) -> File:
        digest = self._hasher.hexdigest()
        if expected and digest != expected.lower():
            raise FormatError(f"The body's SHA-256 is {digest}, not the one given. Send it again.")
        return file_of(path, self._size, digest)

    def stage(self, file: File) -> Layout:
        """Bring it into the store. Weights whose header does not parse are refused."""
        core, call = self._core, CallContext()
        snapshot = Snapshot("The upload", "", (file,))
        content = core.brought(snapshot, FileReader(self._path))
        with contextlib.closing(content):
            has_header = _formats.has_header(file.path)
            layout = content.layout(file, call) if has_header else Layout(file)
            content.fill([Want.whole(layout)], call)
        return layout

    def close(self) -> None:
        self._path.unlink(missing_ok=True)


def _peek(core: ServerCore, source: Source, files: Sequence[File]) -> SnapshotContent:
    ordered = tuple(sorted(files, key=lambda file: file.path))
    return core.peek(Snapshot(source.name, as_commit(fingerprint(ordered)), ordered))


def missing(core: ServerCore, files: Sequence[File]) -> list[File]:
    """Those that the store does not have whole."""
    snapshot = Snapshot("The upload", "", tuple(files))
    with contextlib.closing(core.brought(snapshot, FileReader(""))) as content:
        # The store's word comes first: a checked look with a wrong size would discard the file.
        return [
            file
            for file in files
            if not (content.state(file, checked=False).has() and content.state(file).has())
        ]


def prove(core: ServerCore, files: Sequence[File]) -> None:
    """Hold the files that came in blocks against their SHA-256, and have the disk keep them."""
    snapshot, lacking = Snapshot("The upload", "", tuple(files)), set(missing(core, files))
    whole = {file.key: Want.whole(Layout(file)) for file in files if file not in lacking}
    with contextlib.closing(core.brought(snapshot, FileReader(""))) as content:
        try:
            content.fill([want for want in whole.values() if want.spans], CallContext())
        except DiscardedError as error:
            problem = str(error).partition("\n")[0]
            raise FormatError(f"{problem} Did it change while it was pushed?") from None


def publish(
    core: ServerCore, source: Source, files: Sequence[File], tag: str | None = None, stamp: int = 0
) -> Source:
    """Check that staged files make a model, and only then make it the source's `main`."""
    content, call = _peek(core, source, files), CallContext()
    if len(content.files) < len(files) or not folders_of(content.files).isdisjoint(content.files):
        raise UsageError("Two of the files have the same path, or one's path is another's folder.")
    with core.store.lease([file.key for file in files]):
        for file in files:
            if file.size and content.state(file).level() < Level.FILE:
                raise UsageError(f"{file.path} has not been uploaded with that size and SHA-256.")
            if _formats.has_header(file.path):  # it may have been staged under another name
                content.layout(file, call)
        try:
            opened = OpenedModel(core, source, content)
            for checkpoint in opened.checkpoints(call):
                checkpoint.pick(Selection(), call)
        except NotFoundError as error:
            raise FormatError(str(error)) from None
        record = msgspec.structs.replace(opened.record, paths=tuple(content.files))
        catalog = core.catalog
        with core.store.exclusive():
            stamp = max(stamp or stamp_after(), catalog.stamp(source) + 1)
            catalog.add(record, opened.source, content.snapshot)
            catalog.pin(record, True)  # there is no origin to fetch it from again
            core.store.records.put(upload_key(source.name), b"")
            core.spellings[source.name.lower()] = source.name
            for branch in (source.at(tag), source) if tag else (source,):
                catalog.remember(branch, content.snapshot, stamp=stamp)
                if next(catalog.snapshots(branch), None) != content.snapshot:
                    raise StoreError(f"The server cannot record {branch}. Free some space there.")
                catalog.sync(record, branch)
            core.store.sync_record(upload_key(source.name))
            for older in catalog.models():
                if older.name == record.name and older.revision != record.revision:
                    catalog.pin(older, False)
    return opened.source


def revisions(core: ServerCore, source: Source) -> list[PushedRevision]:
    """An upload's revisions, the one that was made current last first."""
    catalog, found = core.catalog, dict[str, PushedRevision]()
    heads, recent = catalog.heads(source.name), catalog.revisions(source.at(""))
    current = heads.pop("main", "")
    for model in sorted(catalog.outlines(), key=lambda model: -model.created):
        if model.name == source.name:
            name = model.revision
            tags = sorted(tag for tag, head in heads.items() if head == name)
            found[name] = PushedRevision(name, model.created, model.size, name == current, tags)
    return [found[name] for name in dict.fromkeys((*recent, *found)) if name in found]


def trim(core: ServerCore, source: Source, keep: int) -> None:
    """Remove old revisions. One with a file of its own that a push is counting on stays."""
    if old := {it.revision for it in beyond(revisions(core, source), keep)}:
        with core.store.exclusive():
            models = inventory.held_models(core)
            own = (model for model in models if model.record.name == source.name)
            upkeep.remove_idle(core, [it for it in own if it.record.revision in old], models)


def layer_path(number: int) -> str:
    return f"layer-{number:05}.safetensors"


def add_layer(core: ServerCore, source: Source, number: int, layout: Layout) -> Source:
    """Publish a revision that has this staged file as one layer, and a new index."""
    new, names = layout.file, [tensor.name for tensor in layout.tensors]
    strays = [name for name in names if str(number) not in re.split(r"[./]", name)]
    if strays or not names:
        found = f"the tensor {shown(strays[0])}" if strays else "no tensors"
        raise FormatError(f"The body has {found}. Each of layer {number}'s has that in its name.")
    before = next(core.catalog.snapshots(source), None) if core.is_upload(source) else None
    files = {file.path: file for file in before.files} if before else {}
    paths, size = dict[str, str](), 0
    if files:
        call = CallContext()
        checkpoint = OpenedModel(
            core, source, _peek(core, source, list(files.values()))
        ).checkpoint(call)
        for old, infos in checkpoint.pick(Selection(), call).files.items():
            path = old.file.path
            if path == new.path:
                continue
            if not path.endswith(".safetensors") or set(names) & {info.name for info in infos}:
                raise UsageError(
                    f"{path} of {source} cannot have layer {number} beside it: it holds that "
                    "layer, or is not safetensors. Upload the whole model again."
                )
            if path == _SINGLE:  # transformers would load this one alone, and ignore the index
                path = "base.safetensors"
                files[path] = msgspec.structs.replace(files.pop(_SINGLE), path=path)
            paths |= {info.name: path for info in infos}
            size += sum(info.size for info in infos)
    paths |= dict.fromkeys(names, new.path)
    with contextlib.closing(UploadSpool(core)) as spool:
        spool.write(_formats.encode_index(paths, size + sum(t.size for t in layout.tensors)))
        index = spool.describe(_INDEX, "")
        with core.store.lease([index.key]):
            spool.stage(index)
            return publish(core, source, list((files | {new.path: new, _INDEX: index}).values()))


def remove(core: ServerCore, source: Source) -> int:
    """Returns the bytes freed. An upload's pin is the server's own, so it does not protect it."""
    if not core.is_upload(source):
        return upkeep.remove(core, source).freed
    try:
        upkeep.pin(core, source, False)
        return upkeep.remove(core, source).freed
    finally:
        if any(model.record.name == source.name for model in inventory.held_models(core)):
            upkeep.pin(core, replace(source, revision="", path="", variant=""), True)
        else:
            core.store.records.delete(upload_key(source.name))
