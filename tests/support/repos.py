"""Commits and their files, described as the hub's API describes them."""

import hashlib
import mmap
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

LFS_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".onnx", ".h5", ".msgpack")
LFS_SIZE = 10 << 20  # the hub refuses plain git files above this


def as_dict(files):
    """`{path: bytes or Path}` from such a dict, or from a folder."""
    if not isinstance(files, os.PathLike):
        return dict(files)
    found = sorted(path for path in Path(files).rglob("*") if path.is_file())
    return {path.relative_to(files).as_posix(): path for path in found}


def as_bytes(content):
    return content.read_bytes() if isinstance(content, Path) else bytes(content)


def git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + bytes(data)).hexdigest()


class Blob:
    """One file's bytes. A file on disk is mapped, not read, so it may be of any size."""

    def __init__(self, path, content, modified=0):
        self.path = path
        self.modified = modified
        self.on_disk = content if isinstance(content, Path) else None
        if self.on_disk and self.on_disk.stat().st_size:
            with self.on_disk.open("rb") as file:
                self.data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        else:
            self.data = memoryview(as_bytes(content))
        self.size = len(self.data)
        self.lfs = self.size > LFS_SIZE or (self.size > 0 and path.endswith(LFS_SUFFIXES))

    @cached_property
    def sha256(self):
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def etag(self):
        return f'"{self.sha256 if self.lfs else git_id(self.data)}"'

    def row(self):
        """The file as the tree and paths-info routes list it."""
        row = {"type": "file", "path": self.path, "size": self.size}
        if not self.lfs:
            return row | {"oid": git_id(self.data)}
        pointer = (
            "version https://git-lfs.github.com/spec/v1\n"
            f"oid sha256:{self.sha256}\nsize {self.size}\n"
        ).encode()
        lfs = {"oid": self.sha256, "size": self.size, "pointerSize": len(pointer)}
        return row | {"oid": git_id(pointer), "lfs": lfs}


@dataclass
class Commit:
    repo: str
    sha: str
    blobs: dict[str, Blob]

    @classmethod
    def make(cls, repo, files, number, parent=None):
        """The hub's `number`th commit. A file keeps its date for as long as it keeps its bytes."""
        blobs = {}
        for path, content in as_dict(files).items():
            blob = Blob(path, content, modified=1_700_000_000 + 60 * number)
            old = parent and parent.blobs.get(path)
            blobs[path] = old if old and old.sha256 == blob.sha256 else blob
        contents = sorted((path, blob.sha256) for path, blob in blobs.items())
        return cls(repo, git_id(repr((repo, number, contents)).encode()), blobs)

    def info(self, *, sizes=False):
        siblings = [{"rfilename": path} for path in sorted(self.blobs)]
        for sibling in siblings if sizes else ():
            row = self.blobs[sibling["rfilename"]].row()
            sibling.update(size=row["size"], blobId=row["oid"])
            if lfs := row.get("lfs"):
                sibling["lfs"] = {"sha256": lfs.pop("oid"), **lfs}
        return {"id": self.repo, "modelId": self.repo, "sha": self.sha, "siblings": siblings}

    @cached_property
    def rows(self):
        """Every folder and then every file, by path."""
        folders = {str(parent) for path in self.blobs for parent in Path(path).parents} - {"."}
        rows = {
            path: {"type": "directory", "path": path, "size": 0, "oid": git_id(path.encode())}
            for path in sorted(folders)
        }
        return rows | {path: self.blobs[path].row() for path in sorted(self.blobs)}

    def tree(self, folder="", *, recursive=True):
        prefix = f"{folder}/" if folder else ""
        return [
            row
            for path, row in self.rows.items()
            if path.startswith(prefix) and (recursive or "/" not in path[len(prefix) :])
        ]
