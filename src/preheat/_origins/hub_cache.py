"""The Hugging Face cache's layout, and what it holds.

`blobs/HASH` has a file's bytes, `snapshots/COMMIT/PATH` is a symbolic link to one, and
`refs/BRANCH` holds a commit.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from preheat._manifest import File, file_key, is_safe_path
from preheat._origins import hub_settings
from preheat._origins.source import COMMIT, Source

_HASHES = {64: "sha256", 40: "git-sha1"}


def blob_name(file: File) -> str:
    """The hub's hash of it, which is also its ETag. A file that has none goes by its key."""
    digest = file.checksum.partition(":")[2]
    return digest if digest.isalnum() else file.key


class HubCacheRepo:
    """One repo's folder in a Hugging Face cache, by default the user's."""

    def __init__(self, source: Source, cache: Path | None = None) -> None:
        self._source, parts = source, source.repo.split("/")
        kind = [] if len(parts) == 3 else ["models"]  # `kernels/org/name` says its own
        self.folder = (cache or hub_settings.cache_folder()) / "--".join([*kind, *parts])

    def blob(self, file: File) -> Path:
        return self.folder / "blobs" / blob_name(file)

    def lock(self, file: File) -> Path:
        """A client has an `flock` on this while it downloads the blob."""
        return self.folder.parent / ".locks" / self.folder.name / f"{blob_name(file)}.lock"

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    @property
    def ref(self) -> Path | None:
        """Where the source's branch has its commit."""
        branch = self._source.revision or "main"
        is_branch = is_safe_path(branch) and not self._source.is_pinned
        return self.folder / "refs" / branch if is_branch else None

    def commit(self) -> str:
        """The source's, or nothing."""
        text = self._source.revision
        if self.ref is not None:
            with contextlib.suppress(OSError, ValueError), open(self.ref) as ref:
                text = ref.read(100).strip()
        return text if COMMIT.fullmatch(text) else ""

    def files(self, commit: str) -> Iterator[File]:
        """Those that were downloaded, as the hub lists them. Their bytes are not checked."""
        top = self.snapshot(commit)
        for link in top.rglob("*"):
            with contextlib.suppress(OSError):  # no link, and so no hash; or its blob is gone
                digest, path = link.readlink().name, link.relative_to(top).as_posix()
                kind = re.fullmatch(r"[0-9a-f]+", digest) and _HASHES.get(len(digest))
                if kind and link.is_file() and is_safe_path(path) and path.isprintable():
                    checksum = f"{kind}:{digest}"
                    key = file_key("hub", checksum)
                    yield File(path, link.stat().st_size, key, checksum=checksum)


def hub_cache_file(source: Source, file: File) -> Path | None:
    """The file's complete blob in the Hugging Face cache. Its bytes are still to be checked."""
    if source.scheme != "hf" or not file.checksum:
        return None
    repo = HubCacheRepo(source)
    places = [repo.blob(file)]
    if source.is_pinned:  # Where links cannot be made, the blob is moved into the snapshot.
        places.append(repo.snapshot(source.revision) / file.path)
    for path in places:
        with contextlib.suppress(OSError):
            if path.is_file() and path.stat().st_size == file.size and os.access(path, os.R_OK):
                return path
    return None
