"""The stub: a GGUF with the real header and length, where a remote tensor is a tag and a hole.

A stub that is loaded without the relay gives wrong tokens, so it must not outlive its run. On
Linux its files have no names: llama.cpp gets links to this process's descriptors, which lead
nowhere once the process is gone, however it ends. And it is no GGUF until `unlock`.
"""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import psutil

from preheat._errors import NoSpaceError, StoreError
from preheat._formats.names import name_of
from preheat._llama.protocol import PEEK_SIZE
from preheat._llama.weights import GgufModel, Tensor
from preheat._system import disk
from preheat._transfer import CallContext, Layout
from preheat._units import format_size

TAG_SIZE = PEEK_SIZE
_PREFIX = "preheat-stub-"
_DESCRIPTORS = "/proc/{pid}/fd"
_MAGIC = b"GGUF"
_TRIAL_SIZE = 64 << 20  # some file systems make no hole in a small file


def can_stub(tensor: Tensor) -> bool:
    return tensor.size >= TAG_SIZE


def has_holes(folder: Path) -> bool:
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(_TRIAL_SIZE)
        os.pwrite(file.fileno(), b"\1", _TRIAL_SIZE - 1)
        return os.fstat(file.fileno()).st_blocks * 512 < _TRIAL_SIZE // 2


def choose_folder(candidates: Sequence[Path]) -> Path:
    """The first that can be written and has sparse files."""
    for folder in candidates:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if has_holes(folder):
                return folder
    raise StoreError(
        f"A stub is a sparse file, and none can be made in {' or '.join(map(str, candidates))}: "
        "the file system has no holes (FAT, exFAT, HFS+, some network mounts), or cannot be "
        "written.\nSet TMPDIR to a folder on ext4, XFS, Btrfs, ZFS or APFS."
    )


class Stub:
    """The files that llama.cpp loads. They have no names, but within `named`."""

    def __init__(self, weights: GgufModel, stubbed: Collection[str]) -> None:
        self._weights = weights
        self._stubbed = [weights.tensors[name] for name in stubbed]
        self.real = {name: t for name, t in weights.tensors.items() if name not in stubbed}
        # Only letters and digits: read as numbers they are finite, so --check-tensors passes.
        self._secret = b"preheat0" + os.urandom(8).hex().encode()
        self._files: dict[Layout, tuple[int, Path]] = {}
        self._stack = contextlib.ExitStack()

    def close(self) -> None:
        self._stack.close()

    def fill(self, parent: Path, call: CallContext) -> dict[Tensor, str]:
        """Make the files in a folder, with the real tensors, as `GgufModel.copy` does."""
        self._parent = parent
        with disk.explained(parent):
            self._check_room()
            _sweep(parent)
            for layout in self._weights.files:
                fd, _ = self._files[layout] = self._create()
                os.ftruncate(fd, layout.file.size)
                disk.write_at(fd, layout.head[len(_MAGIC) :], len(_MAGIC))
            for index, tensor in enumerate(self._stubbed):
                tag = self._secret + b"%08x" % index
                disk.write_at(self._fd(tensor.layout), tag, tensor.offset)
            return self._weights.copy(self.real.values(), self._fd, call)

    def _create(self) -> tuple[int, Path]:
        """A new file, and a path that opens it."""
        fd, name = tempfile.mkstemp(prefix=_own_prefix(), dir=self._parent)
        self._stack.callback(os.close, fd)
        path, handle = Path(name).absolute(), Path(_DESCRIPTORS.format(pid=os.getpid()), str(fd))
        if handle.exists() and handle.samefile(path):
            path.unlink()
            return fd, handle
        self._stack.callback(path.unlink, missing_ok=True)
        return fd, path

    @contextlib.contextmanager
    def named(self) -> Iterator[Path]:
        """The path to give llama.cpp, which finds the other parts beside it."""
        with tempfile.TemporaryDirectory(prefix=_own_prefix(), dir=self._parent) as folder:
            links = [Path(folder, name_of(layout.file.path)).absolute() for layout in self._files]
            for link, (_, target) in zip(links, self._files.values(), strict=True):
                link.symlink_to(target)
            yield links[0]

    def unlock(self) -> None:
        with disk.explained(self._parent):
            for fd, _ in self._files.values():
                disk.write_at(fd, _MAGIC, 0)

    def lock(self) -> None:
        """From any thread: a program that has yet to load the stub will fail to."""
        for fd, _ in self._files.values():
            with contextlib.suppress(OSError):
                disk.write_at(fd, bytes(len(_MAGIC)), 0)

    def tagged(self, data: bytes) -> Tensor | None:
        """The stubbed tensor whose data starts so."""
        if len(data) == TAG_SIZE and data.startswith(self._secret):
            return self._stubbed[int(data[len(self._secret) :], 16)]
        return None

    def read(self, tensor: Tensor, start: int, size: int) -> bytes:
        return disk.read_at(self._fd(tensor.layout), size, tensor.offset + start)

    def _fd(self, layout: Layout) -> int:
        return self._files[layout][0]

    def _check_room(self) -> None:
        need = sum(tensor.size for tensor in self.real.values())
        if (free := disk.free_space(self._parent)) is not None and need > free:
            raise NoSpaceError(
                f"The tensors that stay on this host take {format_size(need)}, but "
                f"{self._parent} has {format_size(free)} free.\nFree some space, set "
                "PREHEAT_CACHE to a larger disk, or give the workers more layers."
            )


def _host_prefix() -> str:
    return f"{_PREFIX}{os.uname().nodename}-"


def _own_prefix() -> str:
    return f"{_host_prefix()}{os.getpid()}-"


def _sweep(parent: Path) -> None:
    """Remove what this host's runs that were killed have left."""
    for left in parent.glob(f"{_PREFIX}*"):
        owner = left.name.removeprefix(_host_prefix()).partition("-")[0]
        if re.fullmatch(r"[0-9]{1,9}", owner) and not psutil.pid_exists(int(owner)):
            with contextlib.suppress(OSError):  # it may be another user's
                shutil.rmtree(left) if left.is_dir() else left.unlink()
