"""Resident bytes, and the tensors that one request gets of them.

On the host no request sees the pool's own pages: each maps the file privately, so whatever it
writes, by whatever means, is its own. A device has no such mappings. There requests share the
memory, and it is checked before each one gets it.
"""

import mmap
import os
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from preheat._frameworks import Framework
from preheat._frameworks.base import WIDTHS
from preheat._manifest import TensorInfo
from preheat._plans.layers import touched
from preheat._spans import Spans
from preheat._system import disk
from preheat._system.mapping import map_private
from preheat._transfer import FileBytes, Want

_ALIGNMENT = 64  # suits every framework
_DESCRIPTOR_SHARE = 4  # pools take one in so many, and past that copy for each request


class _MappableFile:
    """A descriptor to map, which is closed with the last layer that lies in its file."""

    def __init__(self, fd: int, *, is_users: bool = False) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False
        self._stamp = self._read_stamp() if is_users else None
        _mappable_files.add(self)

    def _read_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.fd)
        return status.st_size, status.st_mtime_ns

    def was_changed(self) -> bool:
        """The store never changes present bytes, but a user may save over a file."""
        return self._stamp is not None and self._stamp != self._read_stamp()


_mappable_files: weakref.WeakSet[_MappableFile] = weakref.WeakSet()


class HostBytes(NamedTuple):
    """One layer's tensors from one file, with their pages read in."""

    infos: Sequence[TensorInfo]
    pages: memoryview
    """Keeps them in memory. Empty for a file that is itself in memory."""
    file: _MappableFile | None
    """Where `infos` point. Without one, they point into `pages`."""


class DeviceTensors(NamedTuple):
    """One layer's tensors from one file, and their fingerprint from before anyone had them."""

    tensors: dict[str, Any]
    fingerprint: object


Contents = HostBytes | DeviceTensors


def keep(framework: Framework, readable: FileBytes, wants: Iterable[Want]) -> list[Contents]:
    """Make resident these parts of one file, each so that it can be freed alone."""
    kept: list[Contents] = []
    file = None
    for want in wants:
        has_room = len(_mappable_files) < disk.descriptor_limit() // _DESCRIPTOR_SHARE
        # A file that is itself in memory gives none: a view would keep the whole of it.
        fd = readable.descriptor(0, readable.size) if _is_aligned(framework, want.infos) else None
        if framework.on_device:
            made = framework.tensors(*touched(readable, want.spans), want.infos)
            kept.append(DeviceTensors(_by_name(want.infos, made), framework.fingerprint(made)))
        elif fd is not None and (file or has_room):
            with disk.explained("the cache"):
                file = file or _MappableFile(os.dup(fd), is_users=readable.is_local)
            kept.append(HostBytes(want.infos, touched(readable, want.spans)[0], file))
        else:
            kept.append(_copied(readable, want.infos, as_file=has_room))
    return kept


def _is_aligned(framework: Framework, infos: Iterable[TensorInfo]) -> bool:
    return not any(i.offset % max(WIDTHS.get(i.dtype, 1), framework.alignment) for i in infos)


def _copied(readable: FileBytes, infos: Sequence[TensorInfo], *, as_file: bool) -> HostBytes:
    moved, size = [], 0
    for info in infos:
        moved.append(msgspec.structs.replace(info, offset=size))
        size += info.size + -info.size % _ALIGNMENT
    with disk.explained("memory"):
        file = _MappableFile(disk.memory_file()) if as_file and size else None
        if file is None:
            pages = _anonymous(size)
        else:
            os.ftruncate(file.fd, size)
            pages = memoryview(mmap.mmap(file.fd, size))
    for info, there in zip(infos, moved, strict=True):
        readable.read_into(pages[there.offset : there.offset + info.size], info.offset)
    return HostBytes(moved, pages if file is None else memoryview(b""), file)


def _anonymous(size: int) -> memoryview:
    return memoryview(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE))


def was_changed(framework: Framework, contents: Contents) -> bool:
    """On a device, `synchronize` first: a write may still be queued."""
    if isinstance(contents, DeviceTensors):
        return framework.fingerprint(list(contents.tensors.values())) != contents.fingerprint
    return contents.file is not None and contents.file.was_changed()


def lend(framework: Framework, kept: Iterable[Contents], names: Collection[str]) -> dict[str, Any]:
    """One request's own tensors, with one mapping for each file."""
    tensors: dict[str, Any] = {}
    files: dict[_MappableFile, list[TensorInfo]] = {}
    for contents in kept:
        if isinstance(contents, DeviceTensors):
            tensors |= {n: framework.lend(t) for n, t in contents.tensors.items() if n in names}
            continue
        infos = [info for info in contents.infos if info.name in names]
        if contents.file is not None:
            files.setdefault(contents.file, []).extend(infos)
        elif infos:
            copy = _anonymous(len(contents.pages))
            copy[:] = contents.pages
            tensors |= _by_name(infos, framework.tensors(copy, 0, infos))
    for file, infos in files.items():
        spans = list(Spans.of(infos))
        buffer, base = _anonymous(0), 0
        if spans:
            with disk.explained("memory"):
                buffer, base = map_private(file.fd, spans[0][0], spans[-1][1], spans)
        tensors |= _by_name(infos, framework.tensors(buffer, base, infos))
    return {name: tensors[name] for name in names}


def _by_name(infos: Sequence[TensorInfo], tensors: Sequence[Any]) -> dict[str, Any]:
    return dict(zip([info.name for info in infos], tensors, strict=True))
