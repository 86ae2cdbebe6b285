"""A disk mirror whose blocks can be read before a slow disk has them."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from preheat._errors import StoreError
from preheat._manifest import Block, Level
from preheat._spans import Spans
from preheat._store.backlog import Backlog, DiskGauge, backlog_for, backlogs
from preheat._store.base import Lag
from preheat._store.disk_mirror import DiskMirror
from preheat._store.mirror import Extent, Mirror

_gauges = defaultdict[object, DiskGauge](DiskGauge)


class _MappingCall:
    """Lives as long as a call that will map what it fetches."""


class BufferedMirror(DiskMirror):
    """While the disk keeps up, a `DiskMirror`. When it falls behind, writes join a backlog.

    Its ledger has what is *readable*: what is stored, and what this process has in that backlog.
    """

    _lag = Lag.NONE
    _mapping_call: _MappingCall | None = None
    _backlog: Backlog | None = None
    _marks_seen = 0
    _read_early = Spans()  # replaced, never changed: what was readable here before it was stored

    def allow(self, lag: Lag) -> None:
        """Until `finish`. Not without `memfd_create`: a backlog would be a file on some disk."""
        self._lag = lag if hasattr(os, "memfd_create") else Lag.NONE
        self._mapping_call = _MappingCall() if lag is Lag.MAPPED else None

    def finish(self) -> None:
        was_mapping, self._lag, self._mapping_call = self._mapping_call is not None, Lag.NONE, None
        if was_mapping and self._backlog is not None:  # so `__del__` takes no lock
            self._backlog.trim()
        super().finish()

    def open(self, *, check: bool) -> None:
        self._take_marks()
        super().open(check=check)

    def refresh(self) -> None:
        self._take_marks()  # first: a mark that has left the backlog is in the ledger's file
        super().refresh()

    def _join(self, backlog: Backlog) -> Backlog:
        """A handle keeps its first for good, or a mark would overlook another thread's write."""
        with self._lock:
            self._backlog = self._backlog or backlog
            return self._backlog

    def _take_marks(self) -> None:
        if self._backlog is None and backlogs and (found := backlogs.get(self.path)):
            self._join(found)
        if (backlog := self._backlog) is not None and self._marks_seen < len(backlog.marks):
            with self._lock:
                first = max(self._marks_seen, backlog.stored_marks)
                marks = backlog.marks[first:]
                self._marks_seen = first + len(marks)
                for spans, level, blocks in marks:
                    if blocks:
                        self._read_early |= spans
                        self.ledger.add_blocks(blocks)
                    else:
                        for start, end in spans:
                            self.ledger.vouch(start, end, level)

    def is_current(self) -> bool:
        return super().is_current() and not (self._backlog and self._backlog.is_lost)

    @property
    def _is_behind(self) -> bool:
        return self._lag is not Lag.NONE and _gauges[self.place].is_behind

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        """Tell the gauge how long a write took. A mark counts: it can wait as long as a chunk."""
        began = time.monotonic()
        yield
        if self._lag is not Lag.NONE:
            _gauges[self.place].wrote(began, time.monotonic())

    def _write(self, offset: int, data: memoryview) -> None:
        backlog = self._backlog
        if self._is_behind or (backlog and backlog.overlaps(offset, offset + len(data))):
            backlog = backlog or self._join(backlog_for(self.path, _gauges[self.place]))
            if backlog.write(self, offset, data, self._lag, self._mapping_call):
                return
        with self._timed():
            super()._write(offset, data)

    def mark(self, blocks: Sequence[Block]) -> None:
        backlog = self._backlog
        spans = Spans.of(blocks if backlog else ())
        if backlog and any(backlog.overlaps(*span) for span in spans):
            backlog.mark(self, spans, Level.FIRST_USE, blocks)
            self.refresh()
        else:
            with self._timed():
                super().mark(blocks)

    def vouch(self, spans: Spans, level: Level) -> None:
        if self._backlog is None or not self._backlog.is_pending:
            return super().vouch(spans, level)
        Mirror.vouch(self, spans, level)
        self._backlog.mark(self, spans, level, ())

    def release(self, start: int, end: int) -> None:
        backlog = self._backlog
        if backlog is None:
            return super().release(start, end)
        locks, generation = self._locks, self.generation
        locks.release(generation, start, end, to_threads_only=True)
        backlog.after(lambda: locks.unlock(generation, start, end))

    @property
    def is_synced(self) -> bool:
        if self._backlog is not None:
            if self._backlog.is_pending:
                return False
            self.refresh()  # what was stored since the last look has not been synced
        return super().is_synced

    def sync(self, *, unmarked: bool = False) -> None:
        if (backlog := self._backlog) is not None:
            backlog.wait()
            if backlog.is_lost and self.is_named:
                raise backlog.error or StoreError(f"A file in {self.place} was not written.")
        super().sync(unmarked=unmarked)

    def extents(self, start: int, end: int) -> list[Extent]:
        if self._backlog is None or not self._backlog.segments:
            return super().extents(start, end)
        # What another writer has stored comes from the disk: ours may have failed its hash.
        others = Spans(self.ledger.present.within(start, end)) - self._read_early
        in_memory = [
            Extent(*part, segment)
            for span, segment in self._backlog.within(start, end)
            for part in others.gaps(*span)
        ]
        extents = []
        for extent in sorted(in_memory, key=lambda extent: extent.start):
            extents += [*super().extents(start, extent.start), extent]
            start = extent.end
        return extents + super().extents(start, end)
