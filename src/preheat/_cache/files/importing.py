"""Taking files that were brought by hand into the cache, under the source that they came from."""

import hashlib
import os
from pathlib import Path

from preheat._cache import adoption, filling
from preheat._cache.core import CacheCore
from preheat._cache.opened import OpenedModel
from preheat._errors import StoreError, UsageError
from preheat._formats.names import folder_of, join, name_of
from preheat._formats.pulling import FileFilter
from preheat._manifest import MANIFEST_SUFFIX, File, Snapshot, file_key
from preheat._model import Use
from preheat._origins import Origin, Reply, Source, parse_source
from preheat._origins.source import TEMPLATE, looks_like_file
from preheat._transfer import CallContext, Progress, spans_of


class _ImportReader:
    """Reads the local files under the paths that they have at their origin."""

    host = "local"

    def __init__(self, origin: Origin, files: dict[str, File], call: CallContext) -> None:
        self._origin, self._files, self._call = origin, files, call

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        self._call.count(end - start)  # the engine counts only downloads, and this is as long
        return self._origin.read("", self._files[file.path], start, end, timeout=timeout)


class _UnregisteredModel(OpenedModel):
    """An import that fails half way must not become what its source resolves to."""

    def register(self) -> None:
        pass


def import_files(
    core: CacheCore,
    path: str | os.PathLike[str],
    source: Source,
    call: CallContext,
    wanted: FileFilter | None = None,
) -> OpenedModel:
    """Copy the model at `path` into the store. Asks no origin. Returns it, closed."""
    if source.scheme == "local":
        raise UsageError(
            f"{source} is on this machine, and loads as it is. Give --as the source that the "
            "files came from, such as hf://org/name or s3://bucket/folder."
        )
    if not os.fspath(path) or "://" in os.fspath(path):
        raise UsageError("Import takes a file or a folder on this machine. To fetch, use `pull`.")
    local = parse_source(Path(path))
    origin = core.origin(local)
    found = core.discover(local, origin, call)
    brought = _placed(found.files, local, source)
    files = [
        File(at, f.size, file_key("imported", f.key), modified=f.modified)
        for at, f in sorted(brought.items())
    ]
    # Under the folder's name, which is where a message about a missing file has to point.
    snapshot = Snapshot(local.name, "", tuple(files), imported=True)
    content = core.brought(snapshot, _ImportReader(origin, brought, call))
    with _UnregisteredModel(core, source.at(""), content) as opened:
        files = filling.whole_files(opened, call, wanted)
        spare = spans_of(files)
        try:
            with core.lease(spare):
                filling.fill_whole(opened, files, call)
                return _record(core, source, sorted(files, key=lambda f: f.path), call)
        finally:
            opened.settle(spare)


def _placed(files: tuple[File, ...], local: Source, source: Source) -> dict[str, File]:
    """The local files, by the path that each has under the source's base."""
    path, by_path = source.path, {file.path: file for file in files}
    if TEMPLATE in path:
        folder = folder_of(path.partition(TEMPLATE)[0])
    elif path and (not source.is_repo or looks_like_file("hf", path)):
        folder = folder_of(path)
        if local.path and name_of(path) not in by_path:  # it was saved under another name
            for suffix in ("", MANIFEST_SUFFIX):
                if local.path + suffix in by_path:
                    by_path[name_of(path) + suffix] = by_path.pop(local.path + suffix)
    else:
        folder = path
    if any(at.startswith(f"{folder}/") for at in by_path):  # the whole repository was brought
        return by_path
    return {join(folder, at): file for at, file in by_path.items()}


def _record(core: CacheCore, source: Source, files: list[File], call: CallContext) -> OpenedModel:
    revision = source.revision if source.is_pinned else _revision(core, source, files)
    earlier = core.catalog.snapshot(source.name, revision)
    if earlier is not None and not earlier.imported:
        # The origin's own word on this revision stays, and the files are compared with it.
        revision, earlier = _revision(core, source, files), None
    by_path = {file.path: file for file in (*(earlier.files if earlier else ()), *files)}
    snapshot = Snapshot(source.name, revision, tuple(by_path.values()), imported=True)
    asked = source.at(revision) if source.is_pinned else source
    core.catalog.remember(asked, snapshot)
    with OpenedModel(core, asked, core.content(source, snapshot)) as opened:
        opened.checkpoints(call)
        opened.own(files)
        adoption.expect(core, source, snapshot)  # only now, or a sweep would find it no model's
        opened.used(Use(None, Progress(total=call.progress.total)), ahead=True)
        core.catalog.sync(opened.record, asked)
    if core.catalog.model(opened.id) is None:
        raise StoreError("The cache has no room left to record the import. Free some space.")
    for file in set(earlier.files if earlier else ()) - set(snapshot.files):
        adoption.release(core, file.key)
    return opened


def _revision(core: CacheCore, source: Source, files: list[File]) -> str:
    """It has the form of the source's own, and is the same wherever these files are imported."""
    hasher, content = hashlib.sha256(b"imported"), core.peek(Snapshot("", "", tuple(files)))
    for file in files:
        hasher.update(file_key(file.path, file.size).encode())
        hasher.update(b"".join(block.digest for block in content.state(file).blocks()))
    return hasher.hexdigest()[: 40 if source.is_repo else 32]
