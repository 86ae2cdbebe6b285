"""The Preheat servers in front of every origin. They fail no load that has another origin."""

import contextlib
import functools
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from preheat._cache.history import Request
from preheat._cache.servers.fleet import Fleet
from preheat._cache.servers.owned import ServerOrigin, owned_error, rightly_named
from preheat._cache.servers.route import ServerPeers
from preheat._cache.servers.stamps import SeenPush, SeenPushes
from preheat._cache.servers.swarm import Swarm
from preheat._cache.servers.usage import reporter
from preheat._errors import (
    AccessError,
    Error,
    NotFoundError,
    OriginError,
    PartlyReplacedError,
    ServerOwnedError,
    StoreError,
    TransientError,
    warn,
)
from preheat._formats.pins import stands_for
from preheat._manifest import Snapshot, file_key
from preheat._origins import Source
from preheat._origins.base import collect
from preheat._origins.frames import BaseSource
from preheat._origins.server import (
    PENDING,
    OwnerDeniedError,
    RefusedError,
    Server,
    rank,
    token_setting,
)
from preheat._origins.server_reads import PATIENCE, SpeedWatchdog
from preheat._origins.source import FINGERPRINT
from preheat._peers import CLIQUE
from preheat._store import FileStore
from preheat._system.threads import parallel, within
from preheat._transfer import SMALL_READS, CallContext

Runs = tuple[tuple[int, int], ...]

SERVER_ID = "server/id"
"""The record of the id that a server of this cache has."""
_RESORTS = 4  # servers that are asked in turn to fetch a file, before its origin is
_PEER_WAIT = 1.0  # for a member's word on what it has cached


class DemandEntry(msgspec.Struct, frozen=True):
    """Something that a server's clients ask for."""

    source: str
    layers: Runs | None
    """Half-open runs, in which -1 is `OUTSIDE`. None for the whole model."""
    share: float
    size: int


class DemandReply(msgspec.Struct):
    """A server's reply to `/v1/demand`."""

    demand: list[DemandEntry]


class Resolved(msgspec.Struct, omit_defaults=True):
    """A server's reply to `/v1/snapshot`."""

    snapshot: Snapshot
    checked: bool
    """False if the server could not ask its origin, and gives what it saw last."""
    stamp: int = 0
    """Of the push that put it there, if the source is a name or a tag that this server has."""


class Servers:
    """A cache's way to its servers: resolving, ranking, and telling and asking of demand."""

    def __init__(
        self, urls: Sequence[str], store: FileStore, bases: BaseSource, *, own_id: str = ""
    ) -> None:
        """With `own_id`, these are a server's peers, and it is one of them."""
        self._urls, self._store, self._bases, self._own_id = urls, store, bases, own_id
        token = token_setting("PREHEAT_TOKEN") if urls else ""
        self._headers = {"Authorization": token and f"Bearer {token}", "User-Agent": "preheat/1"}
        self._refusers: defaultdict[str, set[Server]] = defaultdict(set)
        """By snapshot name: who could not resolve it last time."""
        self._homes: dict[Source, Server] = {}
        """Who had the newest push of it last time."""

    @property
    def fleet(self) -> Fleet:
        return Fleet.shared(self._urls, self._headers, self._store)

    @property
    def seen_pushes(self) -> SeenPushes:
        return SeenPushes(self._store, self.fleet.roster)

    def serve(self, source: Source) -> bool:
        """A URL with a password or a query is never sent to a server."""
        is_secret = source.userinfo or source.query or source.query_hash
        return bool(self._urls) and source.scheme != "local" and not is_secret

    def ranked(self, key: str, *, insist: bool = False) -> list[SpeedWatchdog]:
        """Whom to ask, in order: first the member that has this very cache."""
        own, up = self.own_member_id, self.fleet.up(quiet=insist, insist=insist)
        order = {watch: (watch.server.id == own, rank(watch.server.id, key)) for watch in up}
        return sorted(order, key=order.__getitem__, reverse=True)

    def home_first(self, source: Source) -> list[Server]:
        """Whom to ask about a `preheat://` name, in order."""
        servers = (watch.server for watch in self.ranked(file_key(source.name), insist=True))
        return sorted(servers, key=lambda server: server is not self._homes.get(source))

    @property
    def own_member_id(self) -> str:
        """That of the server whose cache this is, if there is one."""
        return (self._store.records.get(SERVER_ID) or b"-").decode(errors="replace")

    def swarm(self, source: Source) -> Swarm:
        """Of a pinned source."""
        return Swarm.of(source, self.fleet, self._store, self._own_id)

    def route(self, source: Source) -> ServerPeers | None:
        """For a pinned source."""

        def ranked(key: str) -> list[SpeedWatchdog]:
            refusers = self._refusers[source.name]
            return [it for it in self.ranked(key) if it.server not in refusers][:_RESORTS]

        def swarm() -> Swarm | None:
            return self.swarm(source) if self._own_id or len(self.fleet.up()) > 1 else None

        def own_member() -> Server | None:
            own = self.own_member_id
            return next((it.server for it in self.fleet.up() if it.server.id == own), None)

        if not self.serve(source):
            return None
        if self._own_id:  # it asks no one to fetch for it, so no request waits for another
            return ServerPeers(source, lambda key: [], self._bases, swarm)
        return ServerPeers(source, ranked, self._bases, swarm, own_member)

    def cached_snapshot(self, source: Source, *, few: bool) -> Snapshot | None:
        """The one that most other members have. It asks a `few`, or on until one has any."""

        def ask(watch: SpeedWatchdog) -> Snapshot | None:
            with contextlib.suppress(Error, TimeoutError):
                resolve = functools.partial(self._resolve, watch.server, source, CallContext(), 0)
                return within(_PEER_WAIT, lambda: resolve(cached="1")).snapshot
            return None

        ranked = self.ranked(file_key(source.name)) if self.serve(source) else []
        others = [watch for watch in ranked if watch.server.id != self._own_id]
        for first in range(0, 1 if few else len(others), CLIQUE):
            if found := Counter(filter(None, parallel(ask, others[first:][:CLIQUE], CLIQUE))):
                return found.most_common(1)[0][0]
        return None

    def origin(self, source: Source) -> ServerOrigin:
        """Of a `preheat://` source."""
        ranked = functools.partial(self.ranked, insist=True)
        return ServerOrigin(
            lambda it, file: ServerPeers(source.at(it), ranked, self._bases).readers(file),
            functools.partial(self._failure, source),
        )

    def _failure(self, source: Source, refusals: Mapping[str, Error]) -> Error:
        """Why no server gave a model of their own. It is not found only if all of them say so."""
        if troubles := [it for it in refusals.values() if not isinstance(it, NotFoundError)]:
            return troubles[-1]
        if refusals:
            # One that was down when they were asked may be back by now.
            servers = [*self.fleet.down(), *(it.server for it in self.fleet.up(quiet=True))]
            if silent := ", ".join(sorted({it.host for it in servers} - refusals.keys())):
                problem = f"{silent} does not answer, and no other server has {source.name}."
                return TransientError(problem)
            return [*refusals.values()][-1]
        what = f"{source.name} comes from a Preheat server alone, and"
        if not self._urls:
            return OriginError(f"{what} none is set.\nSet PREHEAT_SERVERS to that server's URL.")
        return TransientError(f"{what} there is no answer from {', '.join(self._urls)}.")

    def have_owned(self, source: Source) -> bool:
        """Whether the last word of a server on this repo's name was that it owns it."""
        return self._store.records.get(_owned_key(source)) is not None

    def disown(self, source: Source, call: CallContext) -> bool:
        """Whether every server answers, and takes this name for the hub's."""
        watches = self.fleet.up() if self._urls else []
        try:
            for watch in watches:
                self._resolve(watch.server, source, call, PATIENCE)
        except Error:
            call.check()
            return False
        return bool(watches) and self.fleet.is_whole()

    def _note_owner(self, source: Source, is_owned: bool) -> None:
        with contextlib.suppress(StoreError):
            if source.is_repo and self.have_owned(source) != is_owned and self._store.writable:
                if is_owned:
                    self._store.records.put(_owned_key(source), b"")
                else:
                    self._store.records.delete(_owned_key(source))

    def resolve(
        self, source: Source, call: CallContext, *, brief: bool, alone: bool = False
    ) -> Resolved | Error | None:
        """What the first server that can tell says, or else why the last one would not.

        Where no origin may be asked instead, it raises: if they are `alone` in having the source,
        and for `hf://` with a name that one owns, or may own.
        """
        refusals, refusers, key = dict[str, Error](), set(), file_key(source.name)
        watches = self.ranked(key, insist=alone and not brief) if self.serve(source) else []
        if alone:  # a listed server's alias goes before a member's
            watches.sort(key=lambda watch: watch.server.is_discovered)
        servers = [watch.server for watch in watches]
        for place, server in enumerate(servers):
            try:
                resolved = self._resolve(server, source, call, 0.0 if brief else PATIENCE)
            except ServerOwnedError:
                self._note_owner(source, True)
                raise owned_error(source) from None
            except (OwnerDeniedError, PartlyReplacedError):
                raise
            except Error as error:
                call.check()
                if not server.id:
                    warn(f"Going on without the server {server.host}. {error}")
                    continue
                refusals[server.host] = error
                if isinstance(error, RefusedError):  # its origin is down, as it is for the others
                    break
                refusers.add(server)
            else:
                self._refusers[source.name] = refusers
                self._note_owner(source, alone)
                if alone and resolved.stamp and not source.is_pinned:
                    return self._newest(source, {server: resolved}, servers[place + 1 :], call)
                return resolved
        self._refusers[source.name] = refusers
        if alone:
            raise self._failure(source, refusals)
        refusal = next(reversed(refusals.values()), None)
        if refusal is not None and not isinstance(refusal, NotFoundError):
            warn(f"Going to the origin for {source}. {refusal}")
        return refusal

    def _newest(
        self, source: Source, homes: dict[Server, Resolved], rest: list[Server], call: CallContext
    ) -> Resolved:
        """Of a pushed name. One of the `rest` may have been given it while its home was off."""

        def ask(server: Server) -> None:
            with contextlib.suppress(Error):
                homes[server] = self._resolve(server, source, call, 0.0)

        parallel(ask, rest, SMALL_READS)
        call.check()
        pushes = {it: SeenPush(r.stamp, r.snapshot.revision) for it, r in homes.items()}
        home = self._homes[source] = max(pushes, key=pushes.__getitem__)
        if not (seen := self.seen_pushes.last(source)).is_after(pushes[home]):
            self.seen_pushes.note(source, pushes[home])
            return homes[home]
        with contextlib.suppress(Error):  # any member that has a copy can give it
            pinned = self.resolve(source.at(seen.revision), call, brief=True, alone=True)
            if isinstance(pinned, Resolved):
                return pinned
        raise OriginError(
            f"{source} was last pushed to a member that does not answer now, and {home.host} has "
            "only an earlier push. Start that member, or push again."
        )

    def _resolve(
        self, server: Server, source: Source, call: CallContext, patience: float, **more: str
    ) -> Resolved:
        deadline, query = time.monotonic() + patience, {"source": str(source), **more}
        while True:
            response = server.request("GET", "snapshot", query, what=f"the files of {source}")
            if response.status != PENDING:
                resolved = server.decode(response, lambda body: _parse_resolved(source, body))
                if resolved.snapshot.is_masked:  # this machine's own login may see the hashes
                    raise AccessError(
                        f"{source.name} is gated. Log in on the server {server.host}."
                    )
                if rightly_named(resolved.snapshot).name != source.name:
                    raise ServerOwnedError
                return resolved
            response.discard()
            call.check()
            if time.monotonic() > deadline:
                raise RefusedError(f"{server.host} is still waiting for its origin.")

    def tell(self, request: Request) -> None:
        """Tell every server of a use, in the background."""
        if self._urls and not request.ahead and "?~" not in request.source:
            reporter.add(self.fleet, request)

    def demand(self, call: CallContext) -> list[DemandEntry]:
        """What the servers' clients ask for, likeliest first. Raises if no server says."""
        lists, why = [], "None of them answers." if self._urls else "PREHEAT_SERVERS is not set."
        for watch in self.fleet.up():
            call.check()
            try:
                response = watch.server.request("GET", "demand", {}, what="the demand")
                lists.append(watch.server.decode(response, _demand.decode).demand)
            except Error as error:
                why = str(error)
        if not lists:
            raise OriginError(f"Cannot get the demand from a Preheat server. {why}")
        merged: dict[tuple[str, Runs | None], DemandEntry] = {}
        heard = [entries for entries in lists if entries]
        for entry in itertools.chain.from_iterable(heard):
            before = merged.get((entry.source, entry.layers))
            share = entry.share / len(heard) + (before.share if before else 0.0)
            merged[entry.source, entry.layers] = msgspec.structs.replace(entry, share=share)
        return sorted(merged.values(), key=lambda entry: -entry.share)


_demand = msgspec.json.Decoder(DemandReply)


def _owned_key(source: Source) -> str:
    return f"server/owned-{file_key(source.repo.lower())}"


def _parse_resolved(source: Source, body: bytes) -> Resolved:
    """Keys and paths become file names, so a server's are checked as an origin's are."""
    resolved = msgspec.json.decode(body, type=Resolved)
    revision, files = resolved.snapshot.revision, resolved.snapshot.files
    collect(files, source.name)
    if (
        not source.at(revision).is_pinned
        or (source.is_pinned and revision != source.revision)
        or (not source.is_repo and not stands_for(revision, files))
        or not all(FINGERPRINT.fullmatch(file.key) for file in files)
        or any(f.checksum.partition(":")[0] not in ("", "sha256", "git-sha1", "md5") for f in files)
    ):
        raise ValueError
    return Resolved(Snapshot(source.name, revision, files), resolved.checked, resolved.stamp)
