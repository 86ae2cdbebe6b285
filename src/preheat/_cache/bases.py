"""Bases for deltas: the cached blocks of the same tensor, in other revisions and related models.

It goes on the store's word. A base that is damaged fails its frame's checksum, which costs time.
"""

import contextlib
import math
import re
import threading
import time
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Self, TypeVar

from preheat._cache.catalog import Catalog
from preheat._cache.outlines import Outline
from preheat._errors import Error
from preheat._formats import has_header
from preheat._manifest import BLOCK_SIZE, Block, File, TensorInfo
from preheat._origins.frames import BaseBlock
from preheat._store import FileStore, StoredFile
from preheat._system.forks import renewed_in_child
from preheat._transfer.headers import stored_layout

K = TypeVar("K")
T = TypeVar("T")

_REVISIONS, _OTHERS = 8, 4  # models that are looked into: of the same name, and of other names
_CHOICES = 3  # bases for one block: the sender may lack the first, or another may be nearer
_SMALLEST = 1024  # a smaller tensor saves little more than it takes to name its base
_FRESH = 30.0  # seconds for which what was found out for a file stands
_KEPT = 256  # files for which it is kept

_offset = attrgetter("offset")


@dataclass
class _CachedFile:
    """What the store had of a weights file when it was looked at."""

    file: File
    tensors: dict[str, TensorInfo]
    by_offset: dict[int, Block]
    by_digest: dict[bytes, Block]


class BaseReader:
    """Keeps bases open, so that eviction cannot take them, and reads them by digest."""

    def __init__(self, store: FileStore) -> None:
        self._store = store
        self._files: dict[str, StoredFile | None] = {}
        self._blocks: dict[bytes, tuple[StoredFile, BaseBlock]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, base: BaseBlock) -> bool:
        """False if it is gone."""
        key = base.file.key
        if key not in self._files:
            with contextlib.suppress(Error):
                self._files[key] = self._store.peek_readable(key, base.file.size)
        stored = self._files.get(key)
        if stored is None or not stored.ledger.present.covers(base.offset, base.offset + base.size):
            return False
        self._blocks[base.digest] = stored, base
        return True

    def read(self, digest: bytes, skip: int, count: int) -> bytes | None:
        """Some of a block that was added. None for any other bytes."""
        if digest in self._blocks:
            stored, base = self._blocks[digest]
            with contextlib.suppress(Error):
                if skip + count <= base.size:
                    return stored.read(base.offset + skip, base.offset + skip + count)
        return None

    def close(self) -> None:
        self._blocks.clear()
        while self._files:
            if stored := self._files.popitem()[1]:
                stored.close()


class RelatedModels:
    """The cached models that may be like a given one. Its methods block, on any thread."""

    def __init__(
        self,
        models: list[Outline],
        name: str,
        size: int,
        look_into: Callable[[Outline], list[_CachedFile]],
    ) -> None:
        self._models, self._look_into = models, look_into
        self._files: dict[str, list[_CachedFile]] = {}
        """By model id."""
        words = _words(name)

        def distance(model: Outline) -> tuple[float, int]:
            """A fine-tune has about its base's size, and often some of its name."""
            return round(abs(math.log(model.size / size)), 1), -len(words & _words(model.name))

        newest = sorted(models, key=lambda model: -model.created)
        revisions = [model for model in newest if model.name == name]
        others = [it for it in newest if it.name != name and size / 2 < it.size < size * 2]
        self._likeliest = revisions[:_REVISIONS] + sorted(others, key=distance)[:_OTHERS]

    def _files_of(self, models: Iterable[Outline]) -> Iterator[_CachedFile]:
        for model in models:
            if model.id not in self._files:
                self._files[model.id] = self._look_into(model)
            yield from self._files[model.id]

    def of_tensor(self, tensor: TensorInfo) -> list[BaseBlock]:
        """The blocks of the tensors with this name, dtype and shape, the likeliest first."""
        found: dict[tuple[int, bytes], BaseBlock] = {}
        choices = 0
        for cached in self._files_of(self._likeliest if tensor.size >= _SMALLEST else ()):
            old, before = cached.tensors.get(tensor.name), len(found)
            if old is None or (old.dtype, old.shape) != (tensor.dtype, tensor.shape):
                continue
            for within in range(0, old.size, BLOCK_SIZE):
                if block := cached.by_offset.get(old.offset + within):
                    base = BaseBlock(block.digest, cached.file, block.offset, block.size, within)
                    found.setdefault((within, block.digest), base)
            choices += len(found) > before
            if choices == _CHOICES:
                break
        return list(found.values())

    def find(self, digest: bytes, keys: Collection[str] = frozenset()) -> BaseBlock | None:
        """A block, in a model that has a file with one of these keys, or else in the likeliest."""
        named = (model for model in self._models if any(key in model.weights for key in keys))
        for models in (named, self._likeliest):
            for cached in self._files_of(models):
                if block := cached.by_digest.get(digest):
                    return BaseBlock(digest, cached.file, block.offset, block.size)
        return None


class BaseFinder:
    """A cache's way to bases, for what it receives and what it sends. Its methods block."""

    def __init__(self, store: FileStore, catalog: Catalog) -> None:
        self._store, self._catalog = store, catalog
        self._lock = renewed_in_child(threading.Lock())  # so that one connection looks for all
        self._whole = weakref.WeakValueDictionary[str, _CachedFile]()
        """By key: files to which nothing can be added, while any search has them."""
        self._tensors: dict[str, tuple[float, list[TensorInfo]]] = {}
        self._related: dict[tuple[str, object], tuple[float, RelatedModels]] = {}

    def reader(self) -> BaseReader:
        return BaseReader(self._store)

    def related(self, name: str, size: int) -> RelatedModels:
        """To a model of this name and size that is not in the cache."""
        return RelatedModels(self._catalog.outlines(), name, size, self._look_into)

    def related_to(
        self, name: str, file: File, may_read: Callable[[str], bool] | None = None
    ) -> RelatedModels:
        """To the model that has this file. With `may_read`, only those whose names pass it."""

        def search() -> RelatedModels:
            models = self._catalog.outlines()
            size = max((it.size for it in models if file.key in it.weights), default=file.size)
            others = [it for it in models if file.key not in it.weights]
            allowed = [it for it in others if may_read is None or may_read(it.name)]
            return RelatedModels(allowed, name, size, self._look_into)

        with self._lock:
            key = file.key, may_read
            return _recall(self._related, key) or _keep(self._related, key, search())

    def tensors(self, file: File, start: int, end: int) -> list[TensorInfo]:
        """Those that overlap a range, in order. None until the file's header is here."""
        with self._lock:
            if not (tensors := _recall(self._tensors, file.key)):
                with self._opened(file) as (_, found):
                    tensors = _keep(self._tensors, file.key, found)
        first = max(bisect_right(tensors, start, key=_offset) - 1, 0)
        near = tensors[first : bisect_left(tensors, end, key=_offset)]
        return [tensor for tensor in near if tensor.offset + tensor.size > start]

    def bases(self, name: str, file: File, start: int, end: int) -> Iterator[tuple[int, BaseBlock]]:
        """For the blocks that overlap a range of a model's file: each one's offset, and a base."""
        with contextlib.suppress(Error):
            for tensor in self.tensors(file, start, end):
                found = self.related_to(name, file).of_tensor(tensor)
                for base in sorted(found, key=lambda base: base.within):
                    if start - base.size < (offset := tensor.offset + base.within) < end:
                        yield offset, base

    @contextlib.contextmanager
    def _opened(self, file: File) -> Iterator[tuple[StoredFile | None, list[TensorInfo]]]:
        stored = layout = None
        try:
            with contextlib.suppress(Error):
                if has_header(file.path):
                    stored = self._store.peek_readable(file.key, file.size)
                    layout = stored_layout(stored, file) if stored else None
            yield stored, [tensor for tensor in layout.tensors if tensor.size] if layout else []
        finally:
            if stored is not None:
                stored.close()

    def _look_into(self, model: Outline) -> list[_CachedFile]:
        snapshot, keys = self._catalog.snapshot(model.name, model.revision), set(model.weights)
        files = [file for file in snapshot.files if file.key in keys] if snapshot else []
        with self._lock:
            return [it for file in files if (it := self._whole.get(file.key) or self._look(file))]

    def _look(self, file: File) -> _CachedFile | None:
        with self._opened(file) as (stored, tensors):
            if stored is None or not tensors or stored.ledger.condemned:
                return None
            blocks = stored.ledger.blocks()
            cached = _CachedFile(
                file,
                {tensor.name: tensor for tensor in tensors},
                {block.offset: block for block in blocks},
                {block.digest: block for block in blocks},
            )
            if stored.complete:
                self._whole[file.key] = cached
            return cached


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))


def _recall(table: dict[K, tuple[float, T]], key: K) -> T | None:
    """It forgets what is old first. A table is in the order of its times."""
    while table and time.monotonic() - table[oldest := next(iter(table))][0] > _FRESH:
        del table[oldest]
    return table[key][1] if key in table else None


def _keep(table: dict[K, tuple[float, T]], key: K, value: T) -> T:
    table.pop(key, None)
    if len(table) == _KEPT:
        del table[next(iter(table))]
    table[key] = time.monotonic(), value
    return value
