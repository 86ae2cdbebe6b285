"""A folder or a bucket prefix that gets new files: each whole or not at all."""

import contextlib
import errno
import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from preheat import _formats
from preheat._errors import AccessError, Error, NoSpaceError
from preheat._origins import Source, open_origin, upload
from preheat._system import disk
from preheat._transfer import CallContext, retrying
from preheat._units import format_size

_CHUNK = 4 << 20


class Destination:
    """Files are made under numbers in a hidden folder.

    In a local folder they get their names together, at the end. To a bucket each goes once it is
    ready, so that the temporary folder never has to hold them all.
    """

    def __init__(self, place: Source, call: CallContext, *, force: bool) -> None:
        self.place, self._call, self._force = place, call, force
        self._folder = Path(place.base) if place.scheme == "local" else None
        self._staging = Path()
        self._staged: dict[str, Path] = {}

    def check(self, sizes: Mapping[str, int]) -> list[str]:
        """Refuse early what is sure to fail. Returns the other weights that lie there."""
        if self._folder is None:
            origin, deep = open_origin(self.place), any("/" in path for path in sizes)
            files = retrying(lambda t: origin.list("", recursive=deep, timeout=t), self._call)
            there = [file.path for file in files or () if "/" not in file.path]
            taken = [file.path for file in files or () if file.path in sizes]
        else:
            folder = self._folder
            with self.explained():
                there = os.listdir(folder) if folder.is_dir() else []
                found = {p: (folder / p).stat().st_size for p in sizes if (folder / p).exists()}
            taken = [path for path, size in found.items() if size != sizes[path]]
        if taken and not self._force:
            raise self._taken(taken[0])
        weights = (path for path in there if _formats.is_weights(path) or _formats.is_index(path))
        return sorted(path for path in weights if path not in sizes)

    def _taken(self, path: str) -> Error:
        how = "" if self._folder is None else ", with other contents"
        return Error(
            f"{self.place.join(path)} is there already{how}. Nothing was replaced.\n"
            "Remove it, write somewhere else, or replace it with --force (in Python, force=True)."
        )

    @contextlib.contextmanager
    def writing(self, size: int) -> Iterator[None]:
        """For making files that take `size` bytes in all."""
        with self.explained():
            if self._folder is not None:
                self._folder.mkdir(parents=True, exist_ok=True)
            self._staging = Path(tempfile.mkdtemp(disk.TEMPORARY_SUFFIX, ".", self._folder))
        self._staged = {}
        try:
            free = None if self._folder is None else disk.free_space(self._folder)
            if free is not None and size > free:
                raise NoSpaceError(
                    f"The files take {format_size(size)}, but {self._folder} has "
                    f"{format_size(free)} free. Free some space, or choose another disk."
                )
            yield
            if self._folder is not None:
                with self.explained():
                    self._publish(self._folder)
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)

    def staged(self, path: str) -> Path:
        """Where to make this file."""
        if path not in self._staged:
            self._staged[path] = self._staging / str(len(self._staged))
        return self._staged[path]

    def ready(self, path: str) -> None:
        """The file is made, and its bytes have passed every check."""
        if self._folder is None:
            with self.explained(), self._staged[path].open("rb") as file:
                upload(self.place, path, iter(lambda: file.read(_CHUNK), b""))
                self._staged[path].unlink()

    def _publish(self, folder: Path) -> None:
        # An index goes last, so that the folder is not taken for a model before it is one.
        paths = sorted(self._staged, key=_formats.is_index)
        for path in paths:
            self._call.check()
            staged, target = self._staged[path], folder / path
            is_there = target.exists() and not self._force
            if is_there and not (staged.samefile(target) or filecmp.cmp(staged, target, False)):
                raise self._taken(path)
            disk.sync_path(staged)
        for path in paths:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            os.replace(self._staged[path], folder / path)
        for parent in {(folder / path).parent for path in paths}:
            disk.sync_path(parent)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"Cannot write to {self._folder or tempfile.gettempdir()}: {error.strerror}."
            if error.errno in disk.FULL:
                advice = "choose another disk" if self._folder else "set TMPDIR to a larger disk"
                raise NoSpaceError(f"{problem} Free some space, or {advice}.") from error
            if error.errno in disk.READ_ONLY:
                raise AccessError(f"{problem} Check its permissions.") from error
            if error.errno == errno.EXDEV:
                raise Error(
                    f"{self._folder} is on another file system than the cache, so it cannot hold "
                    "links. Leave out --link, or set PREHEAT_CACHE to a folder on that one."
                ) from error
            raise Error(f"{problem} Check the path.") from error
