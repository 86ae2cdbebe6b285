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
from preheat._manifest import DECODE_ERRORS, file_key
from preheat._origins import Source
from preheat._origins.push_messages import MAX_STAMP
from preheat._store import FileStore


def _now() -> int:
    return time.time_ns() // 1000


def stamp_after(*seen: int) -> int:
    """At the limit, each server still puts a push after its own last."""
    return min(max(_now(), max(seen, default=0) + 1), MAX_STAMP)


class SeenPush(NamedTuple):
    """A push that made a revision current, or gave it a tag."""

    stamp: int = 0
    revision: str = ""
    seen_at: int = 0
    """By this machine's clock, as a stamp. 0 until it is on record."""

    def is_after(self, other: "SeenPush") -> bool:
        """A stamp from the future must not outrank for good the pushes that were made since."""
        is_misdated = self.seen_at < other.stamp <= _now() < self.stamp
        return self.stamp > other.stamp and not is_misdated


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
        with contextlib.suppress(*DECODE_ERRORS):
            seen = msgspec.json.decode(record or b"[]", type=SeenPush)
            if source.at(seen.revision).is_pinned:
                return seen
        return SeenPush()

    def note(self, source: Source, push: SeenPush) -> None:
        if self._roster and self._store.writable:
            with contextlib.suppress(StoreError):
                last = self.last(source)
                if push != last._replace(seen_at=0) and not last.is_after(push):
                    record = msgspec.json.encode(push._replace(seen_at=_now()))
                    self._store.records.put(self._key(source, self._roster), record)
