"""Writes that wait in memory for a slow disk, and the thread that makes them.

A backlog is one generation's writes, marks and releases in the order in which they were asked for.
The writer replays them in that order, so a block is marked only after it is written, and another
process finds its range claimed until then.

Memory is never reused or punched: it goes when the kernel sees its last descriptor and mapping go.
So no tensor loses its bytes, in a forked child either.
"""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from preheat._errors import Error, StoreError, warn
from preheat._manifest import BLOCK_SIZE, Block, Level
from preheat._spans import Span, Spans
from preheat._store.base import Lag
from preheat._store.disk_mirror import DiskMirror
from preheat._system import disk, machine
from preheat._system.mapping import HUGE_PAGE, make_huge
from preheat._system.threads import spawn
from preheat._units import format_size

# The most that may wait in memory which no tensor maps. A stream's tensors may map as much again
# just before they are dropped.
_UNMAPPED = 64 << 20
_SMALLEST_SEGMENT = 16 << 20
_SEGMENTS = 32  # a new one is this part of all, so that descriptors grow as their logarithm
_FLUSH_EVERY = 32 << 20  # the most that lies in the page cache as well as in tensors
_QUIET_EXIT = 2.0

# A disk is behind once writers have waited this much longer for it than three times their other
# work. A busy CPU stretches both alike, and no single wait counts for more than half.
_BEHIND = 0.04
_OTHER_WORK = 3
# Writers also wait for each other, and for fresh memory. So unless the kernel is seen to be writing
# to some disk, it takes this long.
_SURELY_BEHIND = 2.0


class DiskGauge:
    """Tells from the time that writes take whether a disk is what holds a transfer up."""

    def __init__(self) -> None:
        self.is_behind = False
        self._excess = 0.0
        self._thread = threading.local()

    def wrote(self, began: float, ended: float) -> None:
        other = began - getattr(self._thread, "ended", began)
        self._thread.ended = ended
        step = min(ended - began - _OTHER_WORK * other, _BEHIND / 2)
        self._excess = max(self._excess + max(step, -_BEHIND / 8), 0.0)
        if self._excess >= _BEHIND and (self._excess >= _SURELY_BEHIND or machine.is_writing()):
            self.is_behind, self._excess = True, _BEHIND


class Segment:
    """A file in memory with some of a mirror's bytes, at their own offsets."""

    def __init__(self, size: int, room: int, mapping_call: object) -> None:
        """It takes about `room` bytes, and stays at least as long as `mapping_call` lives."""
        self.fd = disk.memory_file()
        weakref.finalize(self, os.close, self.fd).atexit = False
        os.ftruncate(self.fd, size)
        self.spans = Spans()
        self.pages: set[int] = set()
        """The huge pages that it has begun. The rest of each comes here too."""
        self.room, self.size, self.unwritten = room, 0, 0
        self._mapping_call = weakref.ref(mapping_call) if mapping_call is not None else lambda: None
        self._views: list[weakref.ref[object]] = []

    def mapped_by(self, view: object) -> None:
        self._views.append(weakref.ref(view))

    @property
    def is_awaited(self) -> bool:
        """Whether a call is still going to map it."""
        return self._mapping_call() is not None

    @property
    def is_mapped(self) -> bool:
        return self.is_awaited or any(view() is not None for view in self._views)


class Backlog:
    """What one generation's disk has yet to be told. Its handles in this process share it."""

    def __init__(self, path: object, gauge: DiskGauge) -> None:
        self._path, self.gauge = path, gauge
        self.segments: list[Segment] = []
        """Replaced, never changed. Their spans do not overlap."""
        self.marks: list[tuple[Spans, Level, Sequence[Block]]] = []
        """Blocks that became readable or, with no blocks, spans that reached a level."""
        self.stored_marks = 0
        self.error: Error | None = None
        """Why the rest will never be written. It then stays readable for the handles it has."""
        self.is_lost = False
        self._steps = deque[Callable[[DiskMirror], object]]()
        self._target: DiskMirror | None = None
        self._held_twice = Spans()  # written through the page cache, and in tensors too
        self._flushed = 0

    @property
    def is_pending(self) -> bool:
        return self._target is not None or self.is_lost

    def overlaps(self, start: int, end: int) -> bool:
        return bool(self.within(start, end))

    def within(self, start: int, end: int) -> list[tuple[Span, Segment]]:
        """What is in memory of `start:end`, at one moment: a retry moves spans between segments."""
        with _changed:
            return [(span, it) for it in self.segments for span in it.spans.within(start, end)]

    def write(
        self, mirror: DiskMirror, offset: int, data: memoryview, lag: Lag, mapping_call: object
    ) -> bool:
        """Take bytes into memory. False where there is no room, and the disk has to take them."""
        span, page = (offset, offset + len(data)), offset - offset % HUGE_PAGE
        with _changed:
            # Bytes that replace some in memory must queue too, or the old would land on top.
            replaces = self.overlaps(*span)
            segment = next((it for it in self.segments if page in it.pages), None)
            is_new_page = segment is None
            if segment is None:
                segment = self.segments[-1] if self.segments else None
                if (
                    not segment
                    or segment.size >= segment.room
                    or segment.is_awaited != bool(mapping_call)
                ):
                    if not (room := _segment_room(lag)) and not replaces:
                        return False
                    _segments.add(segment := Segment(mirror.size, room, mapping_call))
                segment.pages.add(page)
            segment.size += len(data)
            segment.unwritten += len(data)
            if segment not in self.segments:  # only now: the garbage collector may call `trim`
                self.segments = [*self.segments, segment]
        if is_new_page and mirror.ledger.reserved.covers(page, page + HUGE_PAGE):
            disk.write_at(segment.fd, data[:1], offset)
            make_huge(segment.fd, page)
        disk.write_at(segment.fd, data, offset)
        with _changed:
            segment.spans.add(*span)
            for other in self.segments if replaces else ():
                if other is not segment:
                    other.spans -= Spans([span])
            self.add(mirror, lambda target: self._store(target, segment, span))
        return True

    def mark(self, mirror: DiskMirror, spans: Spans, level: Level, blocks: Sequence[Block]) -> None:
        """Queue the marking of `blocks` or, with none, the raising of `spans` to `level`."""

        def step(target: DiskMirror) -> None:
            if blocks:
                target.mark(blocks)
            else:
                target.vouch(spans, level)
            self.stored_marks += 1

        with _changed:
            self.add(mirror, step)
            self.marks.append((spans, level, blocks))

    def after(self, step: Callable[[], object]) -> None:
        """Do `step` once all that came before it is done or lost."""
        with _changed:
            if self._target is None or self.is_lost:
                step()
            else:
                self._steps.append(lambda target: step())

    def add(self, mirror: DiskMirror, step: Callable[[DiskMirror], object]) -> None:
        """Have `step` done after all that came before it."""
        with _changed:
            if self.is_lost:
                return
            if self._target is None:
                self._target = mirror.second_writer()
                if self._target is None:
                    return self._lose(None)
                try:
                    _writer.take(self)
                except RuntimeError as error:  # no thread to be had
                    self._target = None
                    return self._lose(StoreError(f"The cache cannot be written: {error}."))
            self._steps.append(step)

    def wait(self) -> None:
        """Until the disk has all of it, or never will."""
        with _changed:
            _changed.wait_for(lambda: self._target is None)

    def trim(self) -> None:
        """Let go of the memory that the disk has caught up with."""
        with _changed:
            self.segments = [it for it in self.segments if it.unwritten or it.is_awaited]

    # What follows is for the writer.

    def advance(self) -> bool:
        """Take one step. False once there is none left."""
        target = self._target
        assert target is not None
        with _changed:
            step = self._steps.popleft() if self._steps else None
        try:
            if not target.is_named or target.ledger.condemned:
                self._lose(None)  # it was evicted, removed or found wrong
            elif step is not None:
                step(target)
            unflushed = self._held_twice.size - self._flushed
            if unflushed >= (_FLUSH_EVERY if self._steps else 1) and not self.is_lost:
                self._flush(target)
        except Exception as error:  # whatever it is, it costs the cache and no load
            self._lose(error if isinstance(error, Error) else StoreError(f"{error}"))
        with _changed:
            if self._steps and not self.is_lost:
                return True
            self._target = None
            self._steps.clear()
            _changed.notify_all()
            if self.is_lost:
                target.unlock()
            with contextlib.suppress(OSError):
                target.close()
            return False

    def _store(self, target: DiskMirror, segment: Segment, span: Span) -> None:
        for start in range(*span, BLOCK_SIZE):
            with disk.explained("memory"):
                data = os.pread(segment.fd, min(span[1] - start, BLOCK_SIZE), start)
            target.write(start, data)
        if segment.is_mapped:
            self._held_twice.add(*span)
        with _changed:
            segment.unwritten -= span[1] - span[0]
            if not segment.unwritten:
                self.trim()

    def _flush(self, target: DiskMirror) -> None:
        """Sync, and drop from the page cache what tensors hold as well.

        A large page is dropped only whole, so the earlier spans are given again each time.
        """
        self._flushed = self._held_twice.size
        target.sync(unmarked=True)
        for start, end in self._held_twice:
            os.posix_fadvise(target.fd, start, end - start, os.POSIX_FADV_DONTNEED)

    def _lose(self, error: Error | None) -> None:
        with _changed:
            self.error, self.is_lost = error, True
            if backlogs.get(self._path) is self:
                del backlogs[self._path]


def backlog_for(path: object, gauge: DiskGauge) -> Backlog:
    with _changed:  # a weak dictionary's `setdefault` is not one step
        return backlogs.setdefault(path, Backlog(path, gauge))


def _segment_room(lag: Lag) -> int:
    """The size for a new segment, or 0 if there may be none."""
    segments = list(_segments)
    unmapped = sum(it.room for it in segments if it.unwritten and not it.is_mapped)
    room = max(sum(it.size for it in segments) // _SEGMENTS, _SMALLEST_SEGMENT)
    if lag is Lag.BOUNDED:
        room = min(room, _UNMAPPED // 4)
    # What an earlier call's dropped tensors left has to be written before a load adds to it.
    is_full = lag is not Lag.SPARE and unmapped + room * (lag is Lag.BOUNDED) > _UNMAPPED
    # Each takes a descriptor, and its backlog two more.
    is_full |= len(segments) >= disk.descriptor_limit() // 12
    # A transfer that no one will read from must not keep an exit waiting.
    if lag is Lag.NONE or is_full or not threading.main_thread().is_alive():
        return 0
    promised = sum(max(it.room - it.size, 0) for it in segments if it.unwritten or it.is_awaited)
    return room if room + promised <= machine.spare_memory() else 0


class _Writer:
    """One thread, which serves the backlogs in turn. An exit waits for it, but for Ctrl-C."""

    def __init__(self) -> None:
        self.turns = deque[Backlog]()
        self.is_stopped = False
        self._exit_began: float | None = None

    def take(self, backlog: Backlog) -> None:
        if not self.turns:
            spawn(self._run, "write", daemon=False)
        self.turns.append(backlog)

    def _run(self) -> None:
        with _changed:
            backlog = self.turns[0]
        while True:
            if self._is_abandoned():
                backlog._lose(None)
            goes_on = backlog.advance()
            with _changed:
                self.turns.popleft()
                if goes_on:
                    self.turns.append(backlog)
                elif not any(other.gauge is backlog.gauge for other in self.turns):
                    backlog.gauge.is_behind = False
                finished, following = backlog, self.turns[0] if self.turns else None
            if not goes_on and finished.error is not None:
                with contextlib.suppress(Warning):
                    warn(f"Some of what was loaded could not be cached. {finished.error}")
            if following is None:
                return
            backlog = following

    def _is_abandoned(self) -> bool:
        if threading.main_thread().is_alive():
            return self.is_stopped
        self._exit_began = self._exit_began or time.monotonic()
        if time.monotonic() - self._exit_began > _QUIET_EXIT:
            self._exit_began = float("inf")
            left = format_size(unwritten_bytes())
            with contextlib.suppress(OSError, ValueError):
                message = f"preheat: writing the last {left} to the cache. Ctrl-C leaves it out."
                print(message, file=sys.stderr, flush=True)
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)  # not a REPL's
        return self.is_stopped or isinstance(error, KeyboardInterrupt)


def unwritten_bytes() -> int:
    """What waits in this process's memory for its disks. It does not block."""
    return sum(segment.unwritten for it in set(_writer.turns) for segment in it.segments)


def wait_for_writes() -> None:
    """Until this process's disks have caught up."""
    with _changed:
        _changed.wait_for(lambda: not any(backlog._target for backlog in _writer.turns))


def abandon_writes() -> None:
    """The process was interrupted: let it end without the disk catching up."""
    _writer.is_stopped = True


def _reset() -> None:
    """A forked child writes nothing of its parent's."""
    global _changed, _writer
    _changed, _writer = threading.Condition(), _Writer()
    for backlog in list(backlogs.values()):
        backlog._target = None
        backlog._lose(None)
    _segments.clear()


_changed, _writer = threading.Condition(), _Writer()
_segments = weakref.WeakSet[Segment]()
backlogs = weakref.WeakValueDictionary[object, Backlog]()
"""By the path of their mirror. One that is lost is not here."""
os.register_at_fork(after_in_child=_reset)
