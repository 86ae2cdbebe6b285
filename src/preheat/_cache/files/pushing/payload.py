"""What a push sends: files that are hashed once, and read again only where they are lacking."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import TypeVar

from blake3 import blake3
from msgspec.structs import replace

from preheat._cache import filling
from preheat._cache.files.digests import BorrowableBytes, ManifestHashes, compute
from preheat._cache.files.drafts import at_rest
from preheat._cache.opened import OpenedModel
from preheat._errors import ChangedError, IntegrityError, NoSpaceError
from preheat._formats.names import join
from preheat._manifest import BLOCK_SIZE, MANIFEST_SUFFIX, Block, File, Manifest
from preheat._spans import Spans
from preheat._system.threads import spawn
from preheat._transfer import CallContext, Keep, Layout, Want

R = TypeVar("R")

BATCH = 2 * BLOCK_SIZE
"""The bytes that one thread works on at a time."""


@dataclass(eq=False)
class OutgoingFile:
    """One file of the new revision."""

    path: str
    size: int
    sha256: str = ""
    """Empty until it is hashed, unless its origin has published it."""
    hashed: tuple[Layout, Manifest] | None = None

    @property
    def layout(self) -> Layout:
        assert self.hashed is not None
        return self.hashed[0]

    @property
    def manifest(self) -> Manifest:
        assert self.hashed is not None
        return self.hashed[1]

    def take(self, hashes: ManifestHashes) -> None:
        manifest = replace(hashes.manifest(), etag="")
        self.hashed, self.sha256 = (hashes.layout, manifest), manifest.sha256


class Payload(ABC):
    """The files of the new revision, wherever their bytes lie."""

    files: list[OutgoingFile]
    revision = ""
    """Set if they are all of a revision that was pushed to a bucket or a folder."""

    @abstractmethod
    def hash(self, files: Iterable[OutgoingFile]) -> None:
        """Those that are not hashed yet, on every core."""

    @abstractmethod
    def opened(
        self, file: OutgoingFile, blocks: Sequence[Block]
    ) -> contextlib.AbstractContextManager[BorrowableBytes]:
        """For reading these blocks, unchecked. Any thread may call it."""

    def checked(
        self, file: OutgoingFile, blocks: Sequence[Block]
    ) -> Iterator[tuple[Block, memoryview]]:
        """The blocks with the bytes that were hashed. Each is valid until the next."""
        for batch in batches_of(blocks, 4 * BATCH):
            with self.opened(file, batch) as readable:
                for block in batch:
                    data = readable.borrow(block.offset, block.offset + block.size)
                    if blake3(data).digest() != block.digest:
                        raise changed(file)
                    yield block, data


def changed(file: OutgoingFile) -> ChangedError:
    return ChangedError(
        f"{file.path} changed while it was being pushed. Push it again once nothing writes to it."
    )


def batches_of(blocks: Iterable[Block], most: int) -> Iterator[list[Block]]:
    batch, size = list[Block](), 0
    for block in blocks:
        if batch and size + block.size > most:
            yield batch
            batch, size = [], 0
        batch.append(block)
        size += block.size
    if batch:
        yield batch


def reporting(work: Callable[[], R], call: CallContext) -> R:
    """`work()` on another thread, while this one shows progress and heeds Ctrl-C."""
    result: futures.Future[R] = futures.Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    spawn(run, "push")
    while futures.wait([result], 0.1).not_done:
        call.tick()
    return result.result()


class FilePayload(Payload):
    """Files of a source. Their manifests are checked and left behind: a push makes its own."""

    def __init__(
        self,
        opened: OpenedModel,
        files: Sequence[File],
        call: CallContext,
        *,
        folder: str | None = None,
    ) -> None:
        """Paths lose `folder`, which is the model's own unless it is given."""
        self._opened, self._content, self._call = opened, opened.content, call
        start = join(opened.choice.folder if folder is None else folder, "")
        self._sources = {
            OutgoingFile(file.path.removeprefix(start), file.size, _sha256(file)): file
            for file in files
            if not file.path.endswith(MANIFEST_SUFFIX)
        }
        self.files = list(self._sources)
        if opened.snapshot.is_pushed and len(files) == len(opened.snapshot.files) and not start:
            self.revision = opened.snapshot.revision

    def hash(self, files: Iterable[OutgoingFile]) -> None:
        opened, content, call = self._opened, self._content, self._call
        todo = {self._sources[it]: it for it in files if it.hashed is None}
        if not todo:
            return
        if content.keeps_files:  # or it would be fetched twice
            with contextlib.suppress(NoSpaceError):
                filling.fill_whole(opened, list(todo), call)
        layouts = filling.layouts_of(opened, list(todo), call)
        hashes = [ManifestHashes(layouts[it.path], sha256=True, fnv=False) for it in todo]
        for done in list(compute(content, hashes, call, checked=True)):
            source = done.layout.file
            with at_rest(content, source):
                self._require_sound(source, done.manifest())
            todo[source].take(done)

    def _require_sound(self, source: File, manifest: Manifest) -> None:
        """What the cache gives is not hashed again by a load, and must not get a new name."""
        found = {(it.offset, it.size): it.digest for it in manifest.blocks}
        known = self._content.state(source).blocks()
        is_same = all(found.get((it.offset, it.size), it.digest) == it.digest for it in known)
        if not is_same or _sha256(source) not in ("", manifest.sha256):
            raise IntegrityError(
                f"{source.path} of {self._opened.source} does not have its hash. If it is cached, "
                "run `preheat verify --repair`."
            )

    @contextlib.contextmanager
    def opened(self, file: OutgoingFile, blocks: Sequence[Block]) -> Iterator[BorrowableBytes]:
        want = Want(file.layout, Spans.of(blocks))
        here = self._content.read(file.layout.file)
        with contextlib.ExitStack() as stack:
            if here is not None:
                stack.callback(here.close)
            if here is None or want.spans - here.present:
                fetch = self._content.fetch([want], self._call.aside(), keep=Keep.NOTHING)
                stack.enter_context(fetch).wait()
                here = fetch[file.layout]
            yield here


def _sha256(file: File) -> str:
    kind, _, digest = file.checksum.partition(":")
    return digest if kind == "sha256" else ""
