"""Getting a program's weights into its Hugging Face cache as links, and not as second copies.

huggingface_hub asks for a file's headers, takes the blob's lock, and downloads the blob unless it
is there by then. So whoever has that lock first can put a link there while the client waits. The
headers alone are no sign of a download: a dry run asks for them too. An attempt at the lock is.

Any other client downloads the bytes, and its blob is made a link afterwards.
"""

import contextlib
import fcntl
import json
import os
import select
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from preheat._cache import CacheCore, folders, hub_cache
from preheat._errors import Error
from preheat._manifest import File
from preheat._origins import HubCacheRepo, Source, hub_settings
from preheat._run.models import FoundModel, HubModels
from preheat._system import disk, libc
from preheat._system.threads import spawn

_FOR_THE_LOCK = 2.0  # from the headers to the lock is a few system calls
_FOR_THE_BLOB = 60.0  # from the last byte to the rename, which may wait for a slow disk
_POLL = 0.01
_IN_CLOSE_WRITE = 8  # from sys/inotify.h


class ProgramBlobs:
    """The Hugging Face cache that the program last downloaded into."""

    def __init__(self, models: HubModels, program: int) -> None:
        self._models, self._program = models, program
        self._cache = hub_settings.cache_folder()
        self._prepared: set[Path] = set()
        self._preparing = threading.Lock()
        self._replacing: list[threading.Thread] = []
        self._is_over = threading.Event()

    def prepare(self, core: CacheCore, source: Source) -> None:
        """Before the first answer about a repo, after which the client may use what it has."""
        repo = HubCacheRepo(source, self._cache)
        with self._preparing, contextlib.suppress(OSError, Error):
            if repo.folder not in self._prepared:
                self._prepared.add(repo.folder)
                hub_cache.audit(core, source, repo)
                for listing in repo.folder.glob("trees/*.json"):
                    _forget_xet(listing)

    def link_when_asked(self, found: FoundModel, file: File) -> None:
        """Before the client is given a file's headers: link its blob if it then wants the lock."""
        repo = HubCacheRepo(found.source, self._cache)
        blob = repo.blob(file)
        if not _is_linkable(file) or blob.exists():
            return
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            attempts = _lock_and_watch(repo.lock(file), stack)
            held = stack.pop_all()

            def link() -> None:
                # After an error the client asks for the bytes, and is told of it then.
                with held, contextlib.suppress(Error, OSError):
                    if attempts.poll(_FOR_THE_LOCK * 1000):
                        with self._models.fetched(found, file) as data:
                            if data is not None:
                                hub_cache.link_blob(found.core, data, blob)
                            held.close()

            spawn(link, "link")

    @contextlib.contextmanager
    def replacing(self, found: FoundModel, file: File, data: Path) -> Iterator[None]:
        """Around the sending of a file's bytes, up to the last."""
        blob = self._blob_in_writing(found.source, file)
        before = _identity(blob)
        yield

        def replace() -> None:
            deadline, is_last = time.monotonic() + _FOR_THE_BLOB, False
            while (now := _identity(blob)) in (None, before):
                if is_last:
                    return
                is_last = self._is_over.wait(_POLL) or time.monotonic() > deadline
            if now and now[1] == file.size and data.exists():
                hub_cache.link_blob(found.core, data, blob)

        if _is_linkable(file) and blob.parent.is_dir():
            alive = [thread for thread in self._replacing if thread.is_alive()]
            self._replacing = [*alive, spawn(replace, "replace")]

    def _blob_in_writing(self, source: Source, file: File) -> Path:
        """A program may choose its cache in its own code. Its half-written file shows which."""
        blob = HubCacheRepo(source, self._cache).blob(file)
        if not any(blob.parent.glob(f"{blob.name}.*")):
            for path in _open_files(self._program):
                is_blob = path.name.startswith(f"{blob.name}.") and path.parent.name == "blobs"
                if is_blob and path.parent.parent.name == blob.parent.parent.name:
                    self._cache = path.parents[2]
                    return path.with_name(blob.name)
        return blob

    def finish(self) -> None:
        """The program has ended, perhaps right after it named a blob."""
        self._is_over.set()
        for thread in self._replacing:
            thread.join()


def _is_linkable(file: File) -> bool:
    return bool(file.size) and not folders.is_copied(file.path, file.size)


def _identity(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (status := path.lstat()).st_ino, status.st_size
    return None


def _lock_and_watch(lock: Path, stack: contextlib.ExitStack) -> "select.poll":
    """Take a lock, until `stack` closes. What it returns is ready once a client has tried to."""
    if libc.inotify_init1 is None or (watch := libc.inotify_init1(os.O_CLOEXEC)) < 0:
        raise OSError
    stack.callback(os.close, watch)
    lock.parent.mkdir(parents=True, exist_ok=True)
    # Clients open it to write. Another `preheat run` does not, and so is not taken for one.
    stack.callback(os.close, fd := os.open(lock, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o664))
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if libc.inotify_add_watch(watch, os.fsencode(lock), _IN_CLOSE_WRITE) < 0:
        raise libc.last_error()
    attempts = select.poll()
    attempts.register(watch, select.POLLIN)
    return attempts


def _open_files(pid: int) -> Iterator[Path]:
    """Those of a process, and of all that it has started."""
    import psutil

    with contextlib.suppress(psutil.Error):
        first = psutil.Process(pid)
        for process in (first, *first.children(recursive=True)):
            with contextlib.suppress(psutil.Error, OSError):
                yield from (Path(file.path) for file in process.open_files())


def _forget_xet(listing: Path) -> None:
    """A client that finds a file's Xet name in a listing which it has kept goes round Preheat."""
    if b'"xet_hash"' in (data := listing.read_bytes()):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            tree = json.loads(data)
            for entry in tree["files"].values():
                entry.pop("xet_hash", None)
            disk.replace(listing, json.dumps(tree, indent=1).encode())
