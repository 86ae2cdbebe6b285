"""One copy with the Hugging Face cache: its snapshots as ours, and our files as its blobs.

Weights are hard links, so either side may remove its own name. Other small files are copies, since
people edit them.
"""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from preheat._cache import filling, folders
from preheat._cache.catalog import Catalog, ModelRecord
from preheat._cache.follower_marks import add_hub_snapshot, giving_out
from preheat._cache.inventory import held_model
from preheat._cache.opened import CoreView, OpenedModel
from preheat._errors import warn
from preheat._formats import is_weights
from preheat._formats.pulling import FileFilter
from preheat._manifest import File, Snapshot
from preheat._model import Use
from preheat._origins import HubCacheRepo, Source, hub_cache_file
from preheat._store import DiskMirror, DiskStore, foreign
from preheat._system import disk
from preheat._transfer import CallContext, spans_of


def snapshots(catalog: Catalog, source: Source) -> Iterator[Snapshot]:
    """What is known of a source from the files that were downloaded into that cache."""
    if source.scheme != "hf":
        return
    repo = HubCacheRepo(source)
    listed = (source.revision,) if source.is_pinned else catalog.revisions(source)
    for commit in filter(None, dict.fromkeys((repo.commit(), *listed))):
        found = _snapshot_at(catalog, source, commit)
        if found.files if found.partial else commit not in listed:
            yield found


def _snapshot_at(catalog: Catalog, source: Source, commit: str) -> Snapshot:
    known = catalog.snapshot(source.name, commit)
    if known and not known.partial:
        return known
    files = {
        f.path: f for f in (*HubCacheRepo(source).files(commit), *(known.files if known else ()))
    }
    return Snapshot(source.name, commit, tuple(files[it] for it in sorted(files)), partial=True)


def later_snapshot(catalog: Catalog, source: Source) -> Snapshot | None:
    """Where that cache has a branch, if it got there after the catalog's newest snapshot did."""
    if source.scheme != "hf" or (ref := (repo := HubCacheRepo(source)).ref) is None:
        return None
    commit, listed = repo.commit(), catalog.revisions(source)
    if not commit or (own := next(catalog.snapshots(source), None)) is None:
        return None
    if commit in listed:  # the order is known, whatever a copy has done to the files' times
        is_later = commit in itertools.takewhile(lambda it: it != own.revision, listed)
    else:
        since = max((it.created for it in _models_of(catalog, own)), default=0.0)
        try:
            is_later = ref.stat().st_mtime > since
        except OSError:
            return None
    return _snapshot_at(catalog, source, commit) if is_later else None


def can_replace(catalog: Catalog, later: Snapshot, own: Snapshot) -> bool:
    """Whether the same weights were downloaded again. A look at a config also moves a branch."""
    wanted = {path for it in _models_of(catalog, own) for path in it.paths if is_weights(path)}
    return bool(later.files) and wanted <= {file.path for file in later.files}


def _models_of(catalog: Catalog, snapshot: Snapshot) -> list[ModelRecord]:
    return [
        it
        for it in catalog.models()
        if (it.name, it.revision) == (snapshot.name, snapshot.revision)
    ]


def linkable(source: Source, file: File) -> Path | None:
    """The blob that the store may take as its own copy of a file."""
    is_shared = file.size and not folders.is_copied(file.path, file.size)
    return hub_cache_file(source, file) if is_shared else None


def link_blob(core: CoreView, data: Path, blob: Path) -> bool:
    """Make `blob` a name of the store's complete file `data`. False where no link can be made."""
    temporary = disk.temporary_name(blob)
    try:
        blob.parent.mkdir(parents=True, exist_ok=True)
        folders.link_read_only(data, temporary)
        os.replace(temporary, blob)
    except OSError:
        warn(
            f"{blob.parents[2]} and {core.settings.path} cannot share files by hard links, so "
            "each has a copy.\nFor one copy, set PREHEAT_CACHE to a folder on the same mount."
        )
        return False
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    folders.on_disk(core.store).tally.note([data])
    return True


def _set_aside(blob: Path) -> None:
    """Not removed, since it may be the only copy of someone's edit."""
    kept = blob.with_name(f"{blob.name}.{os.urandom(4).hex()}.changed")
    blob.rename(kept)
    warn(f"A file in the Hugging Face cache was damaged or edited. It is now {kept}.")


def _reconcile(core: CoreView, file: File, data: Path, blob: Path) -> None:
    """Leave in place of a blob only what has the bytes of `data`, and by a link if it can be."""
    if not blob.exists() or blob.samefile(data):
        return
    if not folders.is_equal(blob, data):
        _set_aside(blob)
    elif not (folders.is_copied(file.path, file.size) or blob.is_symlink()):
        link_blob(core, data, blob)


def audit(core: CoreView, source: Source, repo: HubCacheRepo) -> None:
    """Hold a repo's weights against the store's. A blob that is linked and sound costs a `stat`."""
    if not isinstance(store := core.store, DiskStore) or not (repo.folder / "blobs").is_dir():
        return
    records = [record for record in core.catalog.models() if record.name == source.name]
    models = filter(None, (held_model(core, record.id, ()) for record in records))
    for file in {file for model in models for file in model.files}:
        blob = repo.blob(file)
        if folders.is_copied(file.path, file.size) or not blob.exists():
            continue
        if not isinstance(mirror := store.hold(file.key, file.size, repair=False), DiskMirror):
            continue
        with contextlib.closing(mirror), contextlib.suppress(OSError):
            is_damaged, is_linked = (
                mirror.bad or mirror.ledger.condemned,
                blob.samefile(mirror.path),
            )
            is_proved = not is_damaged and mirror.complete and mirror.ledger.level(0, file.size)
            if is_damaged and is_linked:
                _set_aside(blob)
            # A copy that cannot be made a link would be compared on every run.
            elif (
                is_proved and not (is_linked or blob.is_symlink()) and foreign.can_link(store, blob)
            ):
                _reconcile(core, file, mirror.path, blob)


def pull(opened: OpenedModel, call: CallContext, wanted: FileFilter, *, verify: bool) -> Path:
    """Like `filling.pull`, but the folder is the model's snapshot in the Hugging Face cache."""
    core, repo = opened.core, HubCacheRepo(opened.asked)
    folder, files = (
        repo.snapshot(opened.snapshot.revision),
        filling.whole_files(opened, call, wanted),
    )
    with core.lease(spare := spans_of(files)), giving_out(opened):
        try:
            filling.fill_whole(opened, files, call, verify=verify)
            opened.used(Use(None, call.progress))
            core.catalog.sync(opened.record, opened.asked)
            add_hub_snapshot(opened, folder)
            with disk.explained(repo.folder.parent):
                for file in files:
                    _put_blob(core, file, opened.content.path(file), repo.blob(file))
                with core.store.exclusive():  # under which a follower removes blobs with no link
                    for file in files:
                        if not (blob := repo.blob(file)).exists():
                            _put_blob(core, file, opened.content.path(file), blob)
                        _point(folder / file.path, blob)
                # Last, so that a branch never leads to half a model. It is never turned back.
                if repo.ref is not None and not later_snapshot(core.catalog, opened.asked):
                    repo.ref.parent.mkdir(parents=True, exist_ok=True)
                    disk.replace(repo.ref, opened.snapshot.revision.encode())
        finally:
            opened.settle(spare)
    return folder / opened.choice.folder


def remove_snapshot(folder: Path, record: ModelRecord) -> None:
    """Remove a model's snapshot, and the blobs that no other has.

    It stays if a branch or a tag leads to it, or if anyone has added a file to it or edited one.
    """
    repo = folder.parent.parent

    def files_in(top: Path) -> list[Path]:
        return [path for path in top.rglob("*") if not path.is_dir()]

    def is_edited(path: Path) -> bool:
        """A blob is written before its link is made."""
        return not path.is_symlink() or path.stat().st_mtime_ns > path.lstat().st_mtime_ns

    with contextlib.suppress(OSError):
        own, commit = files_in(folder), record.revision.encode()
        if (
            (folder.parent.name, folder.name) != ("snapshots", record.revision)
            or any(ref.read_bytes().strip() == commit for ref in files_in(repo / "refs"))
            or not {path.relative_to(folder).as_posix() for path in own} <= set(record.paths)
            or any(map(is_edited, own))
        ):
            return
        blobs = {path.readlink().name for path in own}
        folder.rename(gone := disk.temporary_name(repo / folder.name))  # whole or not at all
        shutil.rmtree(gone)
        needed = {path.readlink().name for path in files_in(folder.parent) if path.is_symlink()}
        for name in blobs - needed:
            (repo / "blobs" / name).unlink(missing_ok=True)


def _put_blob(core: CoreView, file: File, data: Path | None, blob: Path) -> None:
    blob.parent.mkdir(parents=True, exist_ok=True)
    if data is None:
        return blob.touch()
    _reconcile(core, file, data, blob)
    if blob.exists() or (
        not folders.is_copied(file.path, file.size) and link_blob(core, data, blob)
    ):
        return
    temporary = disk.temporary_name(blob)
    try:
        shutil.copyfile(data, temporary)
        disk.sync_path(temporary)
        os.replace(temporary, blob)
    finally:
        temporary.unlink(missing_ok=True)


def _point(link: Path, blob: Path) -> None:
    """A file that is no link has come from a client that makes none, or from its user."""
    if link.exists():
        if link.samefile(blob) and link.is_symlink():
            return
        if not link.is_symlink() and not folders.is_equal(link, blob):
            _set_aside(link)
    link.parent.mkdir(parents=True, exist_ok=True)
    temporary = disk.temporary_name(link)
    temporary.symlink_to(os.path.relpath(blob, link.parent))
    os.replace(temporary, link)
