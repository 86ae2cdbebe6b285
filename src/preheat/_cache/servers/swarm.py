"""Carries out a `Schedule`: sends its notes, and has the engine fetch its pieces."""

import contextlib
import functools
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from preheat._cache.servers.fleet import Fleet
from preheat._errors import Error, IntegrityError
from preheat._manifest import File
from preheat._origins import Source
from preheat._origins.server import Server
from preheat._origins.server_reads import SpeedWatchdog
from preheat._peers import (
    Assignment,
    FileNote,
    Neighbour,
    Neighbourhood,
    Note,
    Schedule,
    WantedPieces,
    parse_note,
)
from preheat._spans import Spans
from preheat._store import FileStore
from preheat._system.threads import run_soon, spawn
from preheat._transfer import FileState, PieceFetch, SharedFile

PieceFetcher = Callable[
    [SharedFile, SpeedWatchdog, tuple[int, int], Callable[[Error], object]], PieceFetch
]

JSON = {"Content-Type": "application/json"}
_WAKE = 0.1
_STORE_LASTS = 0.5  # seconds for which one look at the store serves every note
_REMEMBERED = 64

_swarms = OrderedDict[object, "Swarm"]()
os.register_at_fork(after_in_child=_swarms.clear)


class Swarm:
    """This process's part in sharing out one snapshot. Its thread runs while it wants something."""

    def __init__(self, source: Source, fleet: Fleet, store: FileStore, own_id: str) -> None:
        """A client has no `own_id`: it takes pieces, and offers none."""
        self._query, self._fleet, self._store = {"source": str(source)}, fleet, store
        own = own_id or os.urandom(16).hex()
        self._neighbourhood = Neighbourhood(own, source.name, is_guest=not own_id)
        self._schedule = Schedule(self._neighbourhood)
        self._up: object = None
        self._watches: dict[str, SpeedWatchdog] = {}
        self._files: dict[WantedPieces, tuple[SharedFile, PieceFetcher]] = {}
        self._fetches: dict[Assignment, PieceFetch] = {}
        self._sizes: dict[str, int] = {}
        self._stored: dict[str, tuple[float, FileNote]] = {}
        self._lock, self._wake = threading.Condition(threading.Lock()), threading.Event()
        self._runs = False

    @staticmethod
    def of(source: Source, fleet: Fleet, store: FileStore, own_id: str) -> "Swarm":
        key = fleet, own_id, source.name, source.revision
        swarm = _swarms.get(key) or _swarms.setdefault(key, Swarm(source, fleet, store, own_id))
        for old, idle in list(_swarms.items())[:-_REMEMBERED]:
            if not idle._runs and idle is not swarm:
                _swarms.pop(old, None)
        return swarm

    def fill(self, file: SharedFile, fetcher: PieceFetcher, *, needs_proof: bool) -> None:
        """See that it gets its missing pieces, in the background."""
        is_offered = file.is_kept and not self._neighbourhood.is_guest
        key, priority = file.file.key, file.call.priority
        wanted = WantedPieces(key, file.edges, file.order, priority=priority, is_kept=is_offered)
        wanted.needs_proof, file.on_change = needs_proof, self._wake.set
        self._list()
        with self._lock:
            self._files[wanted], self._sizes[wanted.key] = (file, fetcher), file.file.size
            self._add(wanted)

    def survey(self, file: File) -> list[tuple[SpeedWatchdog, FileNote]]:
        """The neighbours that have some of a file now, those with a proved copy first."""
        self._list()
        with self._lock:
            self._sizes[file.key] = file.size
            self._add(wanted := WantedPieces(file.key, (), ()))
            try:
                while not self._schedule.is_introduced(wanted, time.monotonic()):
                    self._lock.wait(_WAKE)
            finally:
                self._schedule.remove(wanted)
            found = [
                (self._watches[it.id], note)
                for it in self._neighbourhood.neighbours.values()
                if (note := it.note.files.get(file.key)) and note.has and it.told >= wanted.began
            ]
        return sorted(found, key=lambda pair: (not pair[1].proved, -Spans(pair[1].has).size))

    def answer(self, note: Note, sizes: Mapping[str, int], *, is_heeded: bool) -> Note:
        """`sizes` has the snapshot's files by key, if this member knows it."""
        self._list()
        with self._lock:
            self._sizes.update((key, sizes[key]) for key in note.files if key in sizes)
            if is_heeded:
                self._schedule.hear(note, time.monotonic())
            return self._note(note.files, note if is_heeded else Note())

    def watch(self, member: str) -> SpeedWatchdog | None:
        return self._watches.get(member)

    def _list(self) -> None:
        """It may wait for a server's first answer, so it is called outside the lock."""
        if (up := self._fleet.up()) is not self._up:
            with self._lock:
                self._up, self._watches = up, {id_: it for it in up if (id_ := it.server.id)}
                self._neighbourhood.list_members(
                    frozenset({self._neighbourhood.own, *self._watches})
                )

    def _add(self, wanted: WantedPieces) -> None:
        if not self._runs:
            spawn(self._run, "swarm")
            self._runs = True
        self._schedule.add(wanted, time.monotonic())
        self._wake.set()

    def _note(self, asked: Iterable[str], to: Note | Neighbour) -> Note:
        keys = {*asked, *(wanted.key for wanted in self._schedule.all_wanted)} & self._sizes.keys()
        held = {} if self._neighbourhood.is_guest else {key: self._held(key) for key in keys}
        return self._schedule.note(held, to)

    def _held(self, key: str) -> FileNote:
        states = [f.state for w, (f, _) in self._files.items() if w.key == key and w.is_kept]
        if states:
            return _note_of(states)
        now, size = time.monotonic(), self._sizes[key]
        if key not in self._stored or now - self._stored[key][0] > _STORE_LASTS:
            stored = None
            with contextlib.suppress(Error):
                if stored := self._store.peek_readable(key, size):
                    stored.close()
            self._stored[key] = now, _note_of([FileState(size, stored)])
        return self._stored[key][1]

    def _run(self) -> None:
        while True:
            try:
                if not self._step():
                    return
            except BaseException as error:  # or its files would wait for ever
                with self._lock:
                    files = [file for file, _ in self._files.values()]
                for file in files:
                    file.fail(error)
            self._wake.wait(_WAKE)
            self._wake.clear()

    def _step(self) -> bool:
        """False once nothing is wanted."""
        self._list()
        schedule = self._schedule
        with self._lock:
            for wanted, (file, _) in self._files.items():
                wanted.missing &= ~wanted.covered(file.state.present)
                wanted.connections = file.connections
            steps = schedule.step(time.monotonic())
            for wanted, (file, _) in list(self._files.items()):
                if file.is_stopped or not wanted.missing:
                    schedule.remove(wanted)
                    del self._files[wanted]
                    self._stored.pop(wanted.key, None)
            stopped = [self._fetches[it] for it in steps.stop if it in self._fetches]
            for it in [it for it in self._fetches if it not in schedule.assignments]:
                del self._fetches[it]
            for it in steps.begin:
                if it.wanted in self._files:
                    self._fetches[it] = self._begin(it)
            for neighbour in steps.tell:
                asked = (key for key, file in neighbour.note.files.items() if file.wants)
                note, server = self._note(asked, neighbour), self._watches[neighbour.id]
                run_soon(functools.partial(self._tell, neighbour, server.server, note))
            self._runs = runs = bool(schedule.all_wanted)
        for fetch in stopped:
            fetch.stop()
        return runs

    def _begin(self, assignment: Assignment) -> PieceFetch:
        file, fetcher = self._files[assignment.wanted]
        watch = self._watches[assignment.source.id] if assignment.source else None
        on_failure = functools.partial(self._failed, assignment, file, watch)
        if watch is None:
            return file.fetch(assignment.span, on_failure)
        return fetcher(file, watch, assignment.span, on_failure)

    def _failed(
        self, assignment: Assignment, file: SharedFile, watch: SpeedWatchdog | None, error: Error
    ) -> None:
        if watch is not None and isinstance(error, IntegrityError):
            shun(watch.server, file.file)
        with self._lock:
            others = self._schedule.failed(assignment)
            stopped = [self._fetches.pop(it, None) for it in (assignment, *(others or ()))]
        for fetch in filter(None, stopped):
            fetch.stop()
        if others is None:
            file.fail(error)
        elif watch is None:
            reason = str(error).splitlines()[0]
            file.warn_once("origin", f"Going on from the other members alone: {reason}")
        elif not watch.server.id:
            server = watch.server
            file.warn_once(server.host, f"Going on without the server {server.host}. {server.why}")
        self._wake.set()

    def _tell(self, neighbour: Neighbour, server: Server, note: Note) -> None:
        reply = None
        try:
            with contextlib.suppress(Error):
                body = msgspec.json.encode(note)
                response = server.request(
                    "POST", "notes", self._query, what="its note", headers=JSON, body=body
                )
                reply = server.decode(response, parse_note)
        finally:
            with self._lock:
                self._schedule.answered(neighbour, reply, time.monotonic())
                self._lock.notify_all()
            self._wake.set()


def shun(server: Server, file: File) -> None:
    server.fail(f"It sent wrong bytes for {file.path}.", costly=True)


def _note_of(states: Sequence[FileState]) -> FileNote:
    sound = [state for state in states if not state.is_condemned]
    spans = [(state, span) for state in sound for span in state.present]
    is_proved = bool(spans) and all(state.level(*span) for state, span in spans)
    return FileNote(tuple(Spans(span for _, span in spans)), proved=is_proved)
