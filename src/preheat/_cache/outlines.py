"""Every model in brief, in one file, so that a budget need not read all their records."""

import contextlib
from collections.abc import Collection, Iterable

import msgspec

from preheat._manifest import DECODE_ERRORS
from preheat._store import DiskStore, FileStore

_PATH = "tally/models"
_MANY = 32  # models: with fewer, reading all their records takes no time


class Outline(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Enough of a model to rank it without reading its records. It may be out of date."""

    id: str
    name: str
    revision: str
    created: float
    size: int
    weights: tuple[str, ...]
    others: tuple[str, ...]
    """With `weights`, the keys of its files."""
    is_only_copy: bool


class OutlineFile:
    """A line for each outline, of which a model's last counts. Only a disk store has one."""

    def __init__(self, store: FileStore) -> None:
        self._store = store if isinstance(store, DiskStore) else None

    def _data(self) -> bytes:
        with contextlib.suppress(OSError):
            return (self._store.root / _PATH).read_bytes() if self._store else b""
        return b""

    def read(self) -> dict[str, Outline]:
        """By model id, those that are gone among them."""
        decoder, found = msgspec.json.Decoder(Outline), dict[str, Outline]()
        for line in self._data().split(b"\n"):
            try:
                outline = decoder.decode(line)
            except DECODE_ERRORS:
                continue
            found[outline.id] = outline
        return found

    def is_worth_keeping(self, models: Collection[Outline]) -> bool:
        """Whether these are many, and it has neither too few lines for them nor far too many."""
        return _MANY <= len(models) <= self._data().count(b"\n") < 4 * len(models)

    def save(self, outlines: Iterable[Outline], *, anew: bool) -> None:
        if (store := self._store) and store.writable:
            with contextlib.suppress(OSError, UnicodeError):
                lines = b"".join(b"\n" + msgspec.json.encode(outline) for outline in outlines)
                (store.folder.write if anew else store.folder.append)(store.root / _PATH, lines)
