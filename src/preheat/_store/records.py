"""A store's small records: their kinds, the sweep of them, and the disk store's file for each.

    snapshots, refs, models   a snapshot's files; the revisions that a branch has had; a model's
                              files. These are MessagePack
    pins, only                the ids of pinned models, and of only copies
    pushes                    for a name that was pushed from here: the servers that it went to,
                              and the revision that is kept for the next deltas
    shards                    the shards of a plain folder that were last taken to be one version
    followed                  the revisions that followers have brought
    imports, uploads          imported files that wait to be compared with their origin; the names
                              of models that were uploaded to a server
    stale, learnt, llama      what was found out about a file: that its manifest is stale, or its
                              other hashes
    replies, publishers       the hub's replies about a snapshot, and about a kernel's publisher
    ollama                    the layers that ollama was told of
    server                    a server's id, and the names that servers own
    sent                      the digests of blocks that a server sent unconfirmed
    servers                   the servers that a client is leaving alone

To find a model's bytes, with the classes of `_cache/catalog.py` and `_manifest.py`:
`models/ID` is a `ModelRecord`, with a name, a revision and paths. `snapshots/KEY` is their
`Snapshot`, where KEY is `file_key(name, revision)`, and each of its files has the key of a ledger
in `files/`. `refs/KEY`, by `file_key(name, branch)`, has a branch's revisions, newest first.

The folder of only copies has `files/` and `records/` as a store does, and is searched first.
"""

import builtins
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from preheat._store.base import Store
from preheat._store.folder import StoreFolder
from preheat._store.tally import Tally
from preheat._system import disk

# The first 32 characters of such a record's name are its *subject*: the key of a file, a snapshot
# or a source's name. It goes with the last model that has that subject.
_WITH_SUBJECT = (
    "snapshots",
    "imports",
    "uploads",
    "stale",
    "learnt",
    "llama",
    "replies",
    "followed",
    "ollama",
    "pushes",
    "shards",
)
_UNTIL = ("servers",)  # it holds the time after which it says nothing
# The catalog removes models, refs, pins and only itself. Any other kind stays.


def sweep_records(records: Store, is_gone: Callable[[str], bool]) -> None:
    """Delete the records whose subject `is_gone`, or whose time is over."""

    def is_over(key: str) -> bool:
        with contextlib.suppress(ValueError):
            return not 0 < float(records.get(key) or 0) - time.time() < 600  # more: a wrong clock
        return True

    for kind in (*_WITH_SUBJECT, *_UNTIL):
        for key in list(records.list(f"{kind}/")):
            subject = key[len(kind) + 1 :][:32]
            if is_over(key) if kind in _UNTIL else is_gone(subject):
                records.delete(key)


class DiskRecords:
    """A `Store` in a folder: a file a key, replaced by rename. One that `shelter` has too is read
    there, and written to both."""

    def __init__(self, folder: StoreFolder, tally: Tally, shelter: Path | None) -> None:
        self._folder, self._tally = folder, tally
        self.root = folder.root / "records"
        self.roots = [shelter / "records", self.root] if shelter else [self.root]

    def _paths(self, key: str) -> builtins.list[Path]:
        return [
            root / key for root in self.roots if root is self.root or os.path.exists(root / key)
        ]

    def get(self, key: str) -> bytes | None:
        for root in self.roots:
            try:
                with open(f"{root}/{key}", "rb", buffering=0) as file:
                    return file.readall()
            except (FileNotFoundError, NotADirectoryError):
                continue
            except PermissionError:
                self._folder.refuse_reading(root / key)
            except OSError as error:
                raise disk.explain(error, root) from error
        return None

    def put(self, key: str, data: bytes) -> None:
        paths = self._paths(key)
        # A branch that moves may be all that leads to an only copy, or to a model that was synced.
        self._write(paths, data, sync=key.startswith("refs/") and os.path.exists(paths[0]))

    def _write(self, paths: builtins.list[Path], data: bytes, *, sync: bool = False) -> None:
        with disk.explained(self.root):
            for path in paths:
                self._folder.mkdir(path.parent)
                self._folder.write(path, data, sync=sync)
        self._tally.note(paths)

    def append(self, key: str, data: bytes) -> None:
        with disk.explained(self.root):
            for path in (paths := self._paths(key)):
                self._folder.append(path, data)
        self._tally.note(paths)

    def delete(self, key: str) -> None:
        paths = [root / key for root in self.roots]
        with disk.explained(self.root):
            for path in reversed(paths):
                path.unlink(missing_ok=True)
        self._tally.note(paths)

    def list(self, prefix: str) -> builtins.list[str]:
        def unreadable(error: OSError) -> None:
            if isinstance(error, PermissionError):
                self._folder.refuse_reading(Path(error.filename))

        keys = []
        for root in self.roots:
            for folder, _, names in os.walk(root / prefix.rpartition("/")[0], onerror=unreadable):
                inside = f"{folder}/".removeprefix(f"{root}/")
                keys += [inside + name for name in names if not name.startswith(".")]
        return [key for key in dict.fromkeys(keys) if key.startswith(prefix)]

    def sync(self, key: str) -> None:
        """Make a record survive a power cut."""
        with disk.explained(self.root), contextlib.suppress(FileNotFoundError):
            for path in self._paths(key):
                disk.sync_path(path)
                disk.sync_path(path.parent)

    def keep_in_both(self, key: str) -> None:
        lacking = [root / key for root in self.roots if not os.path.exists(root / key)]
        if lacking and (data := self.get(key)) is not None:
            self._write(lacking, data)
            for path in (lacking[0], *lacking[0].parents[:3]):
                disk.sync_path(path)
