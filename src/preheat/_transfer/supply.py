"""Everything that can give one snapshot's bytes, and the place where they are kept."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from preheat._errors import DiscardedError, Error, IntegrityError, NotCachedError, warn
from preheat._manifest import MANIFEST_SUFFIX, File, Snapshot
from preheat._origins import Reader, Reply
from preheat._origins.base import ChecksumKeeper, own_checksum
from preheat._spans import Spans
from preheat._store import DiskMirror, DiskStore, FileStore, Holding, LocalMirror
from preheat._system import disk
from preheat._system.threads import parallel
from preheat._transfer.hashes import Known
from preheat._transfer.layout import Layout
from preheat._transfer.retry import retrying
from preheat._transfer.work import Work


class Room(Protocol):
    """A budget."""

    max_size: int

    def make(self, need: int, keep: Mapping[str, Spans], *, whole: bool) -> int:
        """Evict until `need` more bytes fit, sparing `keep`. Returns how many fit.

        If only the `whole` will do and it cannot fit, nothing is evicted.
        The caller has the store's exclusive lock, and one lease on each file of `keep`.
        """

    def check(self, keep: Mapping[str, Spans], extra: int = 0) -> None:
        """Raise, before anything is evicted, if these and `extra` bytes could never be kept."""

    def refuse(self, need: int) -> Error:
        """The error for a call that has to keep `need` bytes and cannot."""


class Relay(Protocol):
    """The servers that stand between a cache and an origin."""

    def readers(self, file: File) -> Sequence[Reader]: ...

    def known(self, file: File) -> Known | None:
        """What they have learnt of a file. Never raises."""

    def proved(self, file: File) -> Known | None:
        """Digests that one of them has confirmed. No origin is asked for them. Never raises."""

    def blame(self, reader: Reader) -> None:
        """This reader sent wrong bytes."""

    def forgives(self, file: File) -> bool:
        """A file failed its hash. Whether it is worth asking them for it again."""


def open_files() -> int:
    """How many files one step may hold: each takes up to three descriptors."""
    return max(4, min(disk.descriptor_limit() // 16, 512))


@dataclass(eq=False)
class Supply:
    store: FileStore
    snapshot: Snapshot
    origin: Reader
    shortcuts: Callable[[File], Sequence[Reader]] = lambda file: ()
    """Readers to try before the origin. Any error moves on to the next."""
    local: Callable[[File], Path] | None = None
    """Set for a local source, whose files are mapped in place."""
    room: Room | None = None
    offline: bool = False
    trust_unbound: bool = False
    peek: bool = False
    """Take the store's word unchecked. Only for counting: never hand out such bytes."""
    relay: Relay | None = None
    """Asked after the shortcuts, and never while offline."""
    tap: Callable[[Reader, Callable[[], Reply]], Reply] = lambda reader, request: request()
    """Each request for blocks is made through this, for whoever wants to time them."""

    known: dict[str, Known | None] = field(default_factory=dict, init=False)
    """Manifests that have been looked for, by file path."""
    sequential: set[str] = field(default_factory=set, init=False)
    """Keys of files for which `Range` was ignored."""
    distrusted: set[str] = field(default_factory=set, init=False)
    """Keys of files that failed a hash: only the origin is asked for them again."""
    given: set[str] = field(default_factory=set, init=False)
    """Keys of the files from which tensors have been handed out."""
    _idle: dict[str, Holding] = field(default_factory=dict, init=False)
    _warned: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        self.files = {file.path: file for file in self.snapshot.files}

    @property
    def may_pass(self) -> bool:
        """Whether bytes might have to go through memory."""
        roomy = isinstance(self.store, DiskStore) and self.store.writable and self.room is None
        return self.local is None and not roomy

    def may_have_hashes(self, files: Iterable[File]) -> bool:
        """Whether looking for these files' digests may cost requests."""
        return self.relay is not None or any(
            file.path not in self.known and file.path + MANIFEST_SUFFIX in self.files
            for file in files
        )

    def readers(self, file: File) -> list[Reader]:
        """Who to ask for a file, in order. Raises if there is no one."""
        readers = [] if file.key in self.distrusted else list(self.shortcuts(file))
        if relay := self._relay_for(file):
            readers += relay.readers(file)
        if not self.offline:
            readers.append(self.origin)
        if not readers:
            raise self.not_cached(file)
        return readers

    def ask_checksums(self, layouts: Iterable[Layout], work: Work) -> None:
        """Give files that have no whole-file hash the one that their bucket keeps, if it does."""

        def ask(layout: Layout) -> None:
            if found := retrying(lambda t: own_checksum(self.origin, layout.file, t), work):
                layout.checksums = [found]

        if not self.offline and isinstance(self.origin, ChecksumKeeper):
            bare = (layout for layout in layouts if layout.file.size and not layout.checksums)
            # A node that reads from a server may have no way to the bucket.
            parallel(ask, [it for it in bare if self.readers(it.file)[0] is self.origin], 32)

    def _relay_for(self, file: File) -> Relay | None:
        return None if self.offline or file.key in self.distrusted else self.relay

    def learnt(self, file: File) -> Known | None:
        """The digests that a server has of a file."""
        relay = self._relay_for(file)
        return relay.known(file) if relay else None

    def proved(self, file: File) -> Known | None:
        """Those that a server has confirmed, which overrule what was taken at first use."""
        relay = self._relay_for(file)
        return relay.proved(file) if relay else None

    def distrust(self, key: str) -> None:
        """A file has failed its hash."""
        file = next((file for file in self.files.values() if file.key == key), None)
        if not (file and self.relay and self.relay.forgives(file)):
            self.distrusted.add(key)

    def not_cached(self, file: File) -> NotCachedError:
        return NotCachedError(
            f"What is needed of {file.path} ({self.snapshot.name}) is not in the cache, and "
            "Preheat is offline.\nUnset PREHEAT_OFFLINE and HF_HUB_OFFLINE, or bring the files "
            "with `preheat import`."
        )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def passed_over(self, reader: Reader, successor: Reader, error: Error) -> None:
        reason = str(error).splitlines()[0]
        if self.relay is not None and isinstance(error, IntegrityError):
            self.relay.blame(reader)
        self.warn_once(reader.host, f"Going on from {successor.host}, not {reader.host}: {reason}")

    def take(self, file: File, *, create: bool = False) -> Holding | None:
        """A handle that is the caller's alone until it gives it back."""
        if self.local is not None:
            return LocalMirror(file, self.local(file))
        if (holding := self._idle.pop(file.key, None)) is not None:
            if holding.is_current():
                return holding
            holding.close()
            if holding.ledger.condemned and file.key in self.given:
                message = f"The cached copy of {file.path} failed its hash in another call."
                raise DiscardedError(message, key=file.key)
        if self.peek:
            return self.store.peek(file.key, file.size)
        return self.store.hold(file.key, file.size, create=create)

    def give(self, holding: Holding | None) -> None:
        """Handles are kept for the next call, or a loop over tensors would read a ledger each."""
        if holding is None:
            return
        if self.peek or not (isinstance(holding, DiskMirror) and isinstance(self.store, DiskStore)):
            holding.close()
            return
        holding.finish()
        self.store.sync_later(holding)
        if len(self._idle) >= open_files() or (
            self._idle.setdefault(holding.key, holding) is not holding
        ):
            holding.close()

    def close(self) -> None:
        for key in list(self._idle):
            if (holding := self._idle.pop(key, None)) is not None:
                holding.close()
