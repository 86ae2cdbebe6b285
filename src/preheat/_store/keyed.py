"""Keeps files in any `Store`, one value a block. The keys are the ledger."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from preheat._errors import Error, StoreError
from preheat._manifest import Block, Level, file_key
from preheat._spans import Spans
from preheat._store.base import FileStore, Store, StoredFile, mismatches

T = TypeVar("T")

# blocks/FILE-SIZE/OFFSET-LENGTH-LEVEL-DIGEST
_BLOCK_KEY = re.compile(r"blocks/([0-9a-f]{32})-(\d+)/(\d+)-(\d+)-([012])-([0-9a-f]{64})")


class MemoryStore:
    """A `Store` in this process's memory."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    def put(self, key: str, data: bytes) -> None:
        self._values[key] = bytes(data)

    def delete(self, key: str) -> None:
        self._values.pop(key, None)

    def list(self, prefix: str) -> Iterable[str]:
        return [key for key in tuple(self._values) if key.startswith(prefix)]


class _ErrorWrapper:
    """A user's store, with whatever it raises turned into a `StoreError`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def _call(self, verb: str, key: str, action: Callable[[], T]) -> T:
        try:
            return action()
        except Error:
            raise
        except Exception as error:
            name = type(self._store).__name__
            raise StoreError(f"{name}.{verb}({key!r}) raised {type(error).__name__}.") from error

    def get(self, key: str) -> bytes | None:
        return self._call("get", key, lambda: self._store.get(key))

    def put(self, key: str, data: bytes) -> None:
        self._call("put", key, lambda: self._store.put(key, data))

    def delete(self, key: str) -> None:
        self._call("delete", key, lambda: self._store.delete(key))

    def list(self, prefix: str) -> Iterable[str]:
        return self._call("list", prefix, lambda: tuple(self._store.list(prefix)))


def _parse(name: str) -> tuple[str, int, Block] | None:
    if match := _BLOCK_KEY.fullmatch(name):
        key, size, offset, length, level, digest = match.groups()
        block = Block(int(offset), int(length), bytes.fromhex(digest), Level(int(level)))
        return key, int(size), block
    return None


class KeyedFile(StoredFile):
    """A file's blocks in a user's store."""

    def __init__(self, store: Store, key: str, size: int) -> None:
        super().__init__(key, size)
        self._store = store
        self._prefix = f"blocks/{key}-{size}/"
        self._names: dict[tuple[int, bytes], str] = {}
        names = set(store.list(self._prefix))
        blocks = []
        for name in names:
            if parsed := _parse(name):
                blocks.append(parsed[2])
                self._names[parsed[2].offset, parsed[2].digest] = name
        self.ledger.add_blocks(sorted(blocks, key=lambda block: block.offset))
        if blocks and self._seal() in names:
            self.ledger.vouch(0, size, Level.FILE)

    def _seal(self) -> str:
        """The key that says: exactly these blocks passed the whole-file hash."""
        return f"{self._prefix}checked-{file_key(*sorted(self._names))}"

    def _get(self, block: Block) -> bytes | None:
        name = self._names[block.offset, block.digest]
        data = self._store.get(name)
        sound = data is not None and len(data) == block.size and not mismatches([block], data)
        return data if sound else None

    def read(self, start: int, end: int) -> bytes | None:
        parts = []
        for block in self.ledger.blocks(start, end):
            data = self._get(block)
            if data is None or block.offset > start:
                return None
            parts.append(data[start - block.offset : end - block.offset])
            start += len(parts[-1])
        return b"".join(parts) if start == end else None

    def put(self, run: Sequence[Block], data: bytes | memoryview) -> None:
        view = memoryview(data)
        for block in run:
            name = f"{self._prefix}{block.offset}-{block.size}-{block.level:d}-{block.digest.hex()}"
            self._store.put(name, bytes(view[block.offset - run[0].offset :][: block.size]))
            earlier = self._names.get((block.offset, block.digest), name)
            self._names[block.offset, block.digest] = name
            if earlier != name:
                self._store.delete(earlier)
        with self._lock:
            self.ledger.add_blocks(run)

    def vouch(self, spans: Spans, level: Level) -> None:
        for start, end in spans:
            self.ledger.vouch(start, end, level)
        if spans and not self.ledger.unproven(self.ledger.present):
            self._store.put(self._seal(), b"")

    def discard(self, *, condemn: bool = False) -> None:
        self.keep_only([])

    def keep_only(self, blocks: Sequence[Block], *, evicting: bool = False) -> None:
        kept = {self._names[block.offset, block.digest] for block in blocks}
        for name in set(self._store.list(self._prefix)) - kept:
            self._store.delete(name)


class KeyedStore(FileStore):
    """A user's `Store`, seen a file at a time."""

    def __init__(self, store: Store) -> None:
        self.records = _ErrorWrapper(store)

    def hold(
        self, key: str, size: int, *, create: bool = False, repair: bool = True
    ) -> StoredFile | None:
        stored = KeyedFile(self.records, key, size)
        if stored.ledger.condemned and repair:
            stored.discard()
            stored = KeyedFile(self.records, key, size)
        return stored if create or stored.ledger.present or not size else None

    def peek(self, key: str, size: int) -> StoredFile | None:
        return self.hold(key, size, repair=False)

    def _blocks(self) -> Iterable[tuple[str, int, Block]]:
        return filter(None, map(_parse, self.records.list("blocks/")))

    def sizes(self) -> dict[str, int]:
        sizes = Counter[str]()
        for key, _, block in self._blocks():
            sizes[key] += block.size
        return dict(sizes)

    def usage(self) -> int:
        return sum(self.sizes().values())

    def remove(self, key: str) -> None:
        for name in self.records.list(f"blocks/{key}-"):
            self.records.delete(name)

    def find(self, digests: set[bytes]) -> dict[str, tuple[int, list[Block]]]:
        found: dict[str, tuple[int, list[Block]]] = {}
        for key, size, block in self._blocks():
            if block.digest in digests:
                found.setdefault(key, (size, []))[1].append(block)
        return found
