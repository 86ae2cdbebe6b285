"""Digests that are known before their blocks are fetched, and how far to believe them.

Bytes that fail hashes which nothing ties to their version are damaged, or else the file was
rewritten and the hashes are left over. The bytes cannot tell which. Only the origin's own hash of
the whole file can, and without one the load is refused.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable

from preheat._errors import IntegrityError, StoreError, warn
from preheat._manifest import Block, File, Level, Manifest
from preheat._spans import Spans
from preheat._store import FileStore, StoredFile
from preheat._system.forks import renewed_in_child
from preheat._transfer.call import CallContext
from preheat._transfer.filehash import OriginHashes
from preheat._transfer.layout import BlockHasher, Layout


class Digests:
    """One file's digests, from a manifest."""

    may_be_left_over = False
    """Nothing shows that they are of this version of the file."""
    is_hearsay = False
    """They are a peer's word."""
    failure = ""
    """How the file fails them as a whole, before any block is compared."""

    def __init__(
        self, name: str, manifest: Manifest, *, bound: bool, doubtful: bool = False
    ) -> None:
        self.name = name
        self.manifest = manifest
        self.bound = bound
        """They are of this very file, so a block with such a digest needs no fetching."""
        self.doubtful = doubtful
        """There is a sign that they may not be the origin's, such as a file that is newer."""
        self.blocks = {block.offset: block for block in manifest.blocks}

    def get(self, offset: int, size: int) -> Block | None:
        block = self.blocks.get(offset)
        return block if block is not None and block.size == size else None

    def judge(self, stored: StoredFile, spans: Spans) -> list[Block]:
        """Judge again what was taken at first use: confirm it, or return it as wrong."""
        right, wrong = list[Block](), list[Block]()
        for block in stored.ledger.blocks_in(stored.ledger.unproven(spans)):
            # A server's first use is no better than ours.
            if (expected := self.get(block.offset, block.size)) is not None and expected.level:
                if expected.digest == block.digest:
                    right.append(expected)
                else:
                    wrong.append(block)
        for level in (Level.FILE, Level.PUBLISHED):
            if same := Spans.of(block for block in right if block.level == level):
                stored.vouch(same, level)
        return wrong

    def overrule(self, layout: Layout, got: Block | None, call: CallContext) -> None:
        """The origin keeps giving a block that fails them, or there is a `failure`.

        Raise, or set the digests aside.
        """
        if got is not None and got.offset in self.blocks:
            raise self.refusal(layout.file, got)

    def refusal(self, file: File, got: Block | None) -> IntegrityError:
        return IntegrityError(
            f"{self._problem(file, got)}\nThe file is damaged at its origin or on the way."
        )

    def _problem(self, file: File, got: Block | None) -> str:
        how = self.failure
        if got is not None and (want := self.blocks.get(got.offset)):
            how = (
                f"bytes {got.offset} to {got.offset + got.size} have the BLAKE3 hash "
                f"{got.digest.hex()[:16]}…, not {want.digest.hex()[:16]}…, each time they are read"
            )
        return f"{file.path} does not match {self.name}: {how}."


class UnboundDigests(Digests):
    """The hashes `beside` a file, or else in its header, which nothing ties to this version."""

    may_be_left_over = True

    def __init__(
        self,
        file: File,
        manifest: Manifest,
        beside: File | None,
        *,
        failure: str,
        trust: bool,
        store: FileStore | None,
        read: Callable[[File, CallContext], Iterable[bytes]] | None,
    ) -> None:
        """`store` remembers that they are left over, and `read` gives the origin's whole file."""
        is_newer = beside is not None and file.modified > beside.modified > 0
        doubtful = bool(is_newer or failure or (manifest.etag and file.etag))
        name = beside.path if beside else f"{file.path}'s embedded manifest"
        super().__init__(name, manifest, bound=trust and not doubtful, doubtful=doubtful)
        self.failure = failure
        if failure:
            self.blocks = {}
        self._store, self._read, self._lock = store, read, renewed_in_child(threading.Lock())
        self._is_judged = False
        self._record = f"stale/{file.key}-{beside.key if beside else 'embedded'}"
        if store is not None and store.records.get(self._record):
            self._set_aside(file, {})

    def overrule(self, layout: Layout, got: Block | None, call: CallContext) -> None:
        with self._lock:
            if not self._is_judged:
                self._ask_origin(layout, got, call)
        if got is not None and (want := self.blocks.get(got.offset)) and want.digest != got.digest:
            raise super().refusal(layout.file, got)

    def refusal(self, file: File, got: Block | None) -> IntegrityError:
        return IntegrityError(
            f"{self._problem(file, got)}\nEither the file is damaged: copy it again. Or it was "
            "changed after it was hashed: if that was on purpose, run `preheat hash` on it again."
        )

    def _ask_origin(self, layout: Layout, got: Block | None, call: CallContext) -> None:
        file = layout.file
        hashes, hasher = OriginHashes(file, layout.checksums), BlockHasher(layout, 0)
        # Trusted hashes may have brought in old blocks already, so it is too late to go on.
        if self.bound or self._read is None or not hashes:
            raise self.refusal(file, got)
        found = {}
        for data in self._read(file, call):
            hashes.update(chunk := memoryview(data))
            for block in hasher.update(chunk):
                found[block.offset] = Block(block.offset, block.size, block.digest, Level.FILE)
        if not hashes.match():
            raise self.refusal(file, got)
        if self.failure or any(
            found.get(at, b).digest != b.digest for at, b in self.blocks.items()
        ):
            if self._store is not None and self._store.writable:
                with contextlib.suppress(StoreError):
                    self._store.records.put(self._record, b"1")
            self._set_aside(file, found)
        self._is_judged = True

    def _set_aside(self, file: File, blocks: dict[int, Block]) -> None:
        self.blocks, self.bound, self.doubtful, self.failure = blocks, False, True, ""
        self._is_judged = True
        warn_left_over(self.name, file, "the origin's hash shows that the file was rewritten")


def warn_left_over(name: str, file: File, why: str) -> None:
    warn(
        f"{name} is left over from an older {file.path} ({why}), and is not used. "
        "Run `preheat hash` on the file again."
    )
