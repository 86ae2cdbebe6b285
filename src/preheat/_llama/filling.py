"""One pass over the tensors that a worker's cache is to hold, on that worker or from afar."""

import contextlib
import threading
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass

from msgspec.structs import replace

from preheat._errors import DiscardedError, Error, NotCachedError, OriginError
from preheat._llama.hashes import ModelHashes
from preheat._llama.records import EntryHashes
from preheat._llama.weights import FetchedTensor, Tensor
from preheat._manifest import Level
from preheat._system import machine
from preheat._system.threads import parallel
from preheat._transfer import CallContext, FileHashes, Layout

_MOST_THREADS = 16  # FNV takes a core for each 0.8 GB/s, and each thread holds a tensor


@dataclass
class CacheFill:
    """Reads what a cache holds, and fetches, hashes and writes the rest on every core.

    Where that is a whole file, but for tensors `besides`, the file's own hash is checked too.
    """

    hashes: ModelHashes
    wanted: Collection[Tensor]
    besides: Collection[str]
    held: Collection[Tensor]
    read: Callable[[Tensor], memoryview | None]
    """One that is held, or None if it is damaged."""
    write: Callable[[Tensor, EntryHashes, memoryview], object]
    call: CallContext
    checked: Collection[Tensor] = ()
    """Those that are held and known to be intact, which only a whole file's hash needs."""

    def run(self) -> None:
        """Raises `DiscardedError`, having forgotten what may be wrong, if a file fails its hash."""
        self._done: list[int] = []
        self.call.expect(sum(tensor.size for tensor in self.wanted if tensor not in self.checked))
        self.call.track(lambda: sum(self._done), 0)
        for layout in self.hashes.weights.files:
            contents = self.hashes.weights.contents(layout)
            own = [tensor for tensor in contents if tensor in self.wanted]
            rest = {tensor.name for tensor in contents if tensor not in self.wanted} - {""}
            can_prove = rest.issubset(self.besides) and not self.hashes.level(own)
            try:
                if not (can_prove and self._prove(contents, own)):
                    self._take_all([t for t in own if t not in self.checked], None)
            except DiscardedError:
                self.hashes.forget(layout)
                raise

    def _prove(self, contents: list[Tensor], own: list[Tensor]) -> bool:
        """False if the file has no hash, or if only the proof needs an origin that is down."""
        layout, hashes = contents[0].layout, self.hashes
        try:
            if (whole := hashes.weights.content.file_hashes(layout, self.call)) is None:
                return False
            whole.update(memoryview(layout.head))
            self._take_all(contents, whole)
        except BaseException as error:
            if isinstance(error, OriginError | NotCachedError) and all(t in self.held for t in own):
                return False
            self._leave_for_next_time(layout)
            raise
        if mismatch := whole.mismatch():
            raise hashes.weights.discard(layout, mismatch)
        hashes.vouch(layout)
        return True

    def _leave_for_next_time(self, layout: Layout) -> None:
        """Without their checksums, the next run reads these back, and so sees the whole file."""
        entries = self.hashes.entries
        for info in layout.tensors:
            if (entry := entries.get(info.name)) and entry.rank == Level.FIRST_USE:
                entries[info.name] = replace(entry, checksum="")

    def _in_order(
        self, tensors: list[Tensor], whole: FileHashes | None
    ) -> Generator[FetchedTensor, None, None]:
        """Those that the cache lacks. `whole` is given all of them."""
        weights = self.hashes.weights
        with contextlib.closing(weights.stream(t for t in tensors if t not in self.held)) as stream:
            for tensor in tensors:
                self.call.tick()
                fetched = None
                if tensor not in self.held or (data := self.read(tensor)) is None:
                    fetched = weights.read(tensor) if tensor in self.held else next(stream)
                    data = fetched.data
                if whole is not None:
                    whole.update(data)
                if fetched is None:
                    self._done.append(0 if tensor in self.checked else tensor.size)
                elif tensor.name:
                    yield fetched
            next(stream, None)  # what it has yielded is provisional until it ends

    def _take_all(self, tensors: list[Tensor], whole: FileHashes | None) -> None:
        source = self._in_order(tensors, whole)
        turn, stopped = threading.Lock(), threading.Event()

        def take(_: int) -> None:
            try:
                while not stopped.is_set():
                    with turn:
                        if (fetched := next(source, None)) is None:
                            return
                    entry, data = self.hashes.learn(fetched, is_judged_later=whole is not None)
                    if fetched.tensor in self.wanted:
                        self.write(fetched.tensor, entry, data)
                        self._done.append(entry.size)
                        self.call.count(entry.size)
            finally:
                stopped.set()

        threads = min(machine.cores() + 1, _MOST_THREADS)  # one is always waiting to write
        try:
            parallel(take, range(threads), threads)
        except BaseException as error:
            if not isinstance(error, Error):  # Ctrl-C, with a thread still in the stream
                self.hashes.weights.cancel()
            raise
        finally:
            with turn:
                source.close()
