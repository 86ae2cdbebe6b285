"""The order of a name's pushes, for when more than one server has the name.

A push's *stamp* is the pusher's time in microseconds, or else one more than the highest stamp that
it can learn of. So clocks order only two pushes of which neither could know of the other.
"""

import contextlib
import time
from typing import NamedTuple

import msgspec

from preheat._cache.servers.roster import Roster
from preheat._errors import StoreError
from preheat._manifest import file_key
from preheat._origins import Source
from preheat._store import FileStore


def stamp_after(*seen: int) -> int:
    return max(time.time_ns() // 1000, max(seen, default=0) + 1)


class SeenPush(NamedTuple):
    """A push that made a revision current, or gave it a tag."""

    stamp: int = 0
    revision: str = ""


class SeenPushes:
    """The last push that a cache has seen of each name and tag in one group on the LAN.

    There, no one knows who is switched off: a member that answers may have missed that push.
    """

    def __init__(self, store: FileStore, roster: Roster | None) -> None:
        self._store, self._roster = store, roster

    def _key(self, source: Source, roster: Roster) -> str:
        branch = file_key(roster.key.hex(), source.revision or "main")
        return f"pushes/{file_key(source.name)}-{branch}"

    def last(self, source: Source) -> SeenPush:
        record = self._roster and self._store.records.get(self._key(source, self._roster))
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            seen = msgspec.json.decode(record or b"[]", type=SeenPush)
            if source.at(seen.revision).is_pinned:
                return seen
        return SeenPush()

    def note(self, source: Source, push: SeenPush) -> None:
        if self._roster and self._store.writable:
            with contextlib.suppress(StoreError):
                if push != (last := self.last(source)) and push.stamp >= last.stamp:
                    key = self._key(source, self._roster)
                    self._store.records.put(key, msgspec.json.encode(push))
