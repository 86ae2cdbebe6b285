"""One snapshot's way through the servers: whom to ask for each file, and what they know of it."""

import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from preheat import _formats
from preheat._cache.servers.delegation import Delegation
from preheat._cache.servers.swarm import Swarm, shun
from preheat._errors import Error, FormatError, warn
from preheat._http.response import Response
from preheat._manifest import BLOCK_SIZE, Block, File, Level
from preheat._origins import Reader, Reply, Source
from preheat._origins.frames import BaseSource, ModelBases
from preheat._origins.server import CACHE_HEADER, ONLY_CACHED, Server
from preheat._origins.server_reads import ServerReader, SpeedWatchdog
from preheat._peers import BLOCKS_HEADER, FileNote, parse_blocks
from preheat._spans import Span, Spans
from preheat._system.forks import renewed_in_child
from preheat._transfer import CallContext, Digests, Layout, PieceFetch, SharedFile

_SURVEY_LASTS = 2.0


def file_query(source: Source, file: File) -> dict[str, str]:
    return {"source": str(source), "path": file.path, "key": file.key}


class ServerPeers:
    """The servers as one snapshot's `Peers`: whom to ask for a file, and what they know of it."""

    def __init__(
        self,
        source: Source,
        ranked: Callable[[str], list[SpeedWatchdog]],
        bases: BaseSource,
        swarm: Callable[[], Swarm | None] = lambda: None,
        own_member: Callable[[], Server | None] = lambda: None,
    ) -> None:
        """`ranked` gives those that fetch a file for whoever asks. A member has none: it takes
        from its `swarm` only what the others have. `own_member` has this client's cache."""
        self._source, self._ranked, self._swarm = source, ranked, swarm
        self._own_member = own_member
        self._bases = ModelBases(bases, source.name)
        self._known: dict[str, Digests | None] = {}
        self._proved: dict[str, Digests | None] = {}
        self._surveys: dict[str, tuple[float, list[tuple[SpeedWatchdog, FileNote]]]] = {}
        self._givers: dict[str, dict[Server, bool]] = {}
        """By file key: who was asked for bytes of it, and whether all came from its own cache."""
        self._fetchers: dict[str, dict[int, str]] = {}
        self._taken: dict[str, Spans] = {}
        self._forgiven: set[str] = set()
        self._mended: set[str] = set()
        self._lock = renewed_in_child(threading.Lock())

    def readers(self, file: File) -> list[Reader]:
        readers: list[Reader] = [self._reader(it, file) for it in self._ranked(file.key)]
        if _formats.has_header(file.path):
            query = self._query(file) | ONLY_CACHED
            holders = (it for it, note in self._holders(file) if not note.has[0][0])
            took = functools.partial(self._took, file)
            readers[:0] = [_HeaderReader(it, query, took) for it in holders][:2]
        return readers

    def _holders(self, file: File, *, afresh: bool = False) -> list[tuple[SpeedWatchdog, FileNote]]:
        swarm = None if self._own_member() else self._swarm()
        if swarm is None:
            return []
        when, found = self._surveys.get(file.key, (0.0, []))
        if afresh or not when or time.monotonic() - when > _SURVEY_LASTS:
            found = swarm.survey(file)
            self._surveys[file.key] = time.monotonic(), found
            if not self._ranked(file.key):  # a member lives long, and the others learn more
                self._known.pop(file.key, None)
                self._proved.pop(file.key, None)
        needs_proof = file.key in self._forgiven
        return [(it, note) for it, note in found if it.server.id and note.proved >= needs_proof]

    def is_held(self, file: File, spans: Spans) -> bool:
        """Whether the other members have all of these bytes between them."""
        return not spans - Spans(span for _, note in self._holders(file) for span in note.has)

    def _query(self, file: File) -> dict[str, str]:
        query = file_query(self._source, file)
        return query | {"wait": "hash"} if file.key in self._forgiven else query

    def _reader(self, watch: SpeedWatchdog, file: File) -> ServerReader:
        def on_reply(response: Response) -> None:
            givers = self._givers.setdefault(file.key, {})
            is_hit = response.header(CACHE_HEADER) != "miss"
            givers[watch.server] = is_hit and givers.get(watch.server, True)

        return ServerReader(watch, self._query(file), on_reply, self._bases)

    # Pieces.

    def swarm(self) -> Callable[[Sequence[SharedFile]], None] | None:
        return self._take if self._own_member() or self._swarm() else None

    def _take(self, files: Sequence[SharedFile]) -> None:
        if (own_member := self._own_member()) is None:
            return self._share(files)
        if kept := [file for file in files if file.is_kept]:
            Delegation(own_member, self._source, kept, self._share).start()
        for file in files:
            if not file.is_kept:
                file.release()

    def _share(self, files: Sequence[SharedFile]) -> None:
        swarm = self._swarm()
        for file in files:
            if taken := self.taken(file.file):  # it was not kept, and may come another way now
                self._taken[file.file.key] = taken - file.lacks
            if swarm is None:
                file.release()
            else:
                swarm.fill(file, self._fetch_piece, needs_proof=file.file.key in self._forgiven)

    def _fetch_piece(
        self,
        file: SharedFile,
        watch: SpeedWatchdog,
        span: Span,
        on_failure: Callable[[Error], object],
    ) -> PieceFetch:
        told: dict[int, Block] = {}
        fetchers, sender = self._fetchers.setdefault(file.file.key, {}), watch.server.id

        def on_reply(response: Response) -> None:
            try:
                blocks = parse_blocks(response.header(BLOCKS_HEADER))
            except FormatError:
                response.close()
                raise response.broken("it came without its digests") from None
            for block, fetcher in blocks:
                told[block.offset], fetchers[block.offset] = block, fetcher or sender
            self._took(file.file, span)

        reader = ServerReader(watch, self._query(file.file) | ONLY_CACHED, on_reply, self._bases)
        return file.fetch_from(reader, told, span, on_failure)

    def _took(self, file: File, span: Span) -> None:
        with self._lock:
            self._taken.setdefault(file.key, Spans()).add(*span)

    def taken(self, file: File) -> Spans:
        """What has come of a file from members. It does not block."""
        return self._taken.get(file.key) or Spans()

    def fetchers(self, file: File) -> Mapping[int, str]:
        return self._fetchers.get(file.key, {})

    def convict(self, file: File, members: set[str]) -> None:
        self._mended.add(file.key)
        swarm = self._swarm()
        for watch in filter(None, map(swarm.watch, members)) if swarm else ():
            warn(f"{file.path} failed its hash, with wrong blocks from {watch.server.host}.")
            shun(watch.server, file)

    # Digests.

    def known(self, file: File) -> Digests | None:
        if file.checksum and file.size <= BLOCK_SIZE and not _formats.has_header(file.path):
            return None  # its one block has a hash already
        holders = self._holders(file)
        if file.key not in self._known:
            if holders:
                self._known[file.key] = self._ask(holders[0][0].server, file, **ONLY_CACHED)
            elif ranked := self._ranked(file.key):
                self._known[file.key] = self._ask(ranked[0].server, file)
        return self._known.get(file.key)

    def proved(self, file: File, *, afresh: bool = False) -> Digests | None:
        holders = self._holders(file, afresh=afresh)
        if afresh or file.key not in self._proved:
            if self._own_member() or not self._swarm():
                answers = (
                    self._ask(it.server, file, proved="1") for it in self._ranked(file.key)[:1]
                )
            else:
                asked = (it.server for it, note in holders if note.proved)
                answers = (self._ask(server, file, proved="1", **ONLY_CACHED) for server in asked)
            self._proved[file.key] = next((it for it in answers if it and it.blocks), None)
        return self._proved.get(file.key)

    def _ask(self, server: Server, file: File, **more: str) -> Digests | None:
        name = f"the manifest on {server.host}"
        query = self._query(file) | more
        try:
            response = server.request("GET", "manifest", query, what=f"{file.path}'s manifest")
            if response.status != 200:
                response.discard()
                return None
            manifest = server.decode(response, lambda body: _formats.parse_manifest(name, body))
        except Error as error:
            if not server.id:
                warn(f"Going on without the server {server.host}. {error}")
            return None
        if manifest.size != file.size:
            return None
        unproven = any(block.level == Level.FIRST_USE for block in manifest.blocks)
        return _ServerDigests(name, manifest, bound=True, doubtful=unproven)

    def blame(self, reader: Reader) -> None:
        if isinstance(reader, ServerReader):
            reader.watch.server.fail(f"{reader.host} sent wrong bytes.", costly=True)

    def forgives(self, file: File) -> bool:
        for learnt in (self._known, self._proved, self._surveys, self._fetchers):
            learnt.pop(file.key, None)
        givers = self._givers.pop(file.key, {})
        if file.key not in self._forgiven and (
            file.key in self._mended or not (givers and all(givers.values()))
        ):
            # It gave none of it, or only what its origin sent: its own hash will show it the fault.
            self._forgiven.add(file.key)
            return True
        for server in givers:
            warn(f"{file.path} failed its hash, having come from {server.host}. Asking its origin.")
            server.fail(f"{server.host} sent wrong bytes.", costly=True)
        return False


class _HeaderReader(ServerReader):
    """A member that has a file's header. Blocks come from it only as the swarm's pieces."""

    def __init__(
        self, watch: SpeedWatchdog, query: Mapping[str, str], on_read: Callable[[Span], object]
    ) -> None:
        super().__init__(watch, query, lambda response: None)
        self._on_read = on_read

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        reply = super().read(revision, file, start, end, timeout=timeout)
        self._on_read((start, end))
        return reply

    def available(self, file: File) -> Spans:
        return Spans()


class _ServerDigests(Digests):
    """A server's digests. Those that it took at first use give way to the origin's bytes."""

    is_hearsay = True

    def overrule(self, layout: Layout, got: Block | None, call: CallContext) -> None:
        if not self.doubtful:
            super().overrule(layout, got, call)
        elif self.blocks:
            self.blocks = {}
            warn(f"The origin's {layout.file.path} differs from {self.name}, which is not used.")
