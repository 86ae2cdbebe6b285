"""Which of the servers, listed or found on the LAN, are up.

None is asked how it is while it works. A failure is paid for once, by one process; or by each
that has no other way to the bytes.
"""

import contextlib
import ipaddress
import math
import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence

from preheat._cache.servers.roster import Member, Roster
from preheat._errors import Error, warn
from preheat._http.urls import place_of
from preheat._manifest import file_key
from preheat._origins.group import LAN
from preheat._origins.server import Server
from preheat._origins.server_reads import SpeedWatchdog
from preheat._store import DiskStore, FileStore
from preheat._system.network import is_own_address
from preheat._system.threads import parallel, spawn, within

_CHECK = 3.0  # for a name's addresses, and for a server's first answer
_RECHECK = 0.25  # a server that failed last time has to answer at once to be used again
_CHECKS_AT_ONCE = 64  # of more than that, no connection is kept either: few will be asked again
# A list lasts as long as Kubernetes' DNS answers do, but less at first: fleets start together.
_FIRST_LIST_LASTS, _LIST_LASTS = 2.0, 30.0
_LONGEST_REST = 600.0  # a record that says more was written under a wrong clock
_PREFIX = "servers/"

_fleets: dict[object, "Fleet"] = {}
os.register_at_fork(after_in_child=_fleets.clear)


class Fleet:
    """The listed servers at each of their addresses, the LAN's members, and which are in use."""

    def __init__(self, urls: Sequence[str], headers: Mapping[str, str], store: FileStore) -> None:
        self._urls, self._headers = [url for url in urls if url != LAN], headers
        self._token = headers.get("Authorization", "").removeprefix("Bearer ")
        self.roster = Roster.shared(self._token) if LAN in urls else None
        self._records = store.records
        self._store = store if isinstance(store, DiskStore) else None
        self._listed: dict[tuple[str, str], SpeedWatchdog] = {}
        self._found: dict[Member, SpeedWatchdog] = {}
        self._members: tuple[Member, ...] = ()
        self._keys: dict[Server, str] = {}
        """Each server, and the record of its failure."""
        self._up: list[SpeedWatchdog] = []
        self._is_stale = True
        self._first_rest_ends = math.inf
        self._checking: set[Server] = set()
        self._waited_out: set[Server] = set()
        """Those that have had this process wait in vain, and have not answered since."""
        self._unreported: set[Server] = set()
        self._has_said_alone = False
        self._lost_names: set[str] = set()
        self._list_ends, self._list_lasts = -math.inf, _FIRST_LIST_LASTS
        self._lock = threading.Lock()

    @staticmethod
    def shared(urls: Sequence[str], headers: Mapping[str, str], store: FileStore) -> "Fleet":
        """The process's one fleet for these settings, however many caches are made."""
        key = (tuple(urls), tuple(headers.items()), getattr(store, "root", None))
        return _fleets.get(key) or _fleets.setdefault(key, Fleet(urls, headers, store))

    def up(
        self, *, quiet: bool = False, insist: bool = False, look: bool = True
    ) -> list[SpeedWatchdog]:
        """The servers in use, each once, however many addresses it has. It is the same list until
        they change.

        With `insist` there is no other way to the bytes, so no server is left to rest. Without
        `look`, the LAN has only the members that are known already.
        """
        roster = self.roster
        if roster is not None and look:
            roster.refresh(self._records, insist=insist)
        with self._lock:
            if time.monotonic() >= self._list_ends:
                self._list()
            if roster is not None and (members := roster.members()) is not self._members:
                self._admit(members)
            if insist or self._is_stale or time.time() >= self._first_rest_ends:
                self._update(insist=insist)
            up, fresh = self._up, set() if quiet else set(self._unreported)
            self._unreported -= fresh
        for server in fresh:
            if self._is_missing(server):
                warn(f"Going on without the server {server.host}. {server.why}")
        if roster and not (quiet or up or self._members or roster.is_kept or self._has_said_alone):
            self._has_said_alone = True
            warn(f"No member answers on the LAN, so this machine works alone. {roster.why_alone}")
        return up

    def down(self) -> list[Server]:
        """The servers that are known and not in use. It does not block."""
        return [server for server in self._keys if self._is_missing(server)]

    def known(self) -> list[Server]:
        """The servers that have answered or failed. It does not block."""
        return [it for it in self._keys if it.id or (it.why and self._is_missing(it))]

    def is_whole(self) -> bool:
        """Whether every known server is in use."""
        return not self.down()

    def fronted_with(self, own_id: str) -> list[Server]:
        """The servers, up or not, that stock clients may reach by the same name as this one.

        They are those listed, but for the members of a name that has several and not this one.
        """
        listed, ids = [watch.server for watch in self._listed.values()], dict[str, set[str]]()
        for server in (it for it in listed if it.last_id):
            ids.setdefault(server.url, set()).add(server.last_id)
        if not any(own_id in it for it in ids.values()):
            return listed  # DNS may not have it yet
        apart = {url for url, it in ids.items() if len(it) > 1 and own_id not in it}
        return [server for server in listed if server.url not in apart]

    def _is_missing(self, server: Server) -> bool:
        # `localhost` has an IPv6 address too, on which a server seldom listens.
        return not server.id and not (
            server.host.startswith("[") and any(it.id and it.url == server.url for it in self._keys)
        )

    def doubt_silent(self) -> None:
        """The process is ending: spare the next one the wait for servers that have not answered."""
        for server in list(self._checking):
            self._save(server)

    def _update(self, *, insist: bool) -> None:
        now = math.inf if insist else time.time()
        self._is_stale = False  # first, so that a failure from here on is not missed
        self._check([it for it in self._keys if not it.id and it.rests_until <= now], insist)
        watches: dict[str, SpeedWatchdog] = {}
        for watch in (*self._listed.values(), *self._found.values()):
            watches.setdefault(watch.server.id, watch)
        watches.pop("", None)
        if (up := list(watches.values())) != self._up:
            self._up = up
        rests = (it.rests_until for it in self._keys if not it.id)
        self._first_rest_ends = min(rests, default=math.inf)

    def _list(self) -> None:
        found = parallel(self._addresses, self._urls, _CHECKS_AT_ONCE)
        listed = {}
        for url, addresses in zip(self._urls, found, strict=True):
            # A name's only address is left to the connection, which may go through a proxy.
            picked = addresses if len(addresses) > 1 else [""] * len(addresses)
            for address in picked or [it for other, it in self._listed if other == url] or [""]:
                watch = self._listed.get((url, address)) or self._new(
                    Server(url, address, self._headers), address
                )
                if addresses:
                    watch.server.is_local = is_own_address(address or addresses[0])
                listed[url, address] = watch
        self._listed, self._list_ends = listed, time.monotonic() + self._list_lasts
        self._list_lasts = min(2 * self._list_lasts, _LIST_LASTS)
        self._drop_departed()

    def _admit(self, members: tuple[Member, ...]) -> None:
        """One that starts again makes a new announcement, and so has a clean record."""
        self._members = members
        self._found = {
            it: self._found.get(it) or self._new(it.server(self._token), str(it.announcement.since))
            for it in members
        }
        self._drop_departed()

    def _drop_departed(self) -> None:
        watches = (*self._listed.values(), *self._found.values())
        self._keys = {watch.server: self._keys[watch.server] for watch in watches}
        self._unreported &= self._keys.keys()
        self._waited_out &= self._keys.keys()
        self._is_stale = True

    def _addresses(self, url: str) -> list[str]:
        """Empty if the name is not found: a proxy may know it."""
        place = place_of(url)
        assert place is not None
        with contextlib.suppress(ValueError):
            return [str(ipaddress.ip_address(place.host))]
        try:
            found = within(
                _RECHECK if url in self._lost_names or self._failed(_key(url, "")) else _CHECK,
                lambda: socket.getaddrinfo(place.host, place.port, type=socket.SOCK_STREAM),
            )
        except OSError:
            self._lost_names.add(url)
            return []
        self._lost_names.discard(url)
        return sorted({str(address[0]) for *_, address in found})

    def _new(self, server: Server, which: str) -> SpeedWatchdog:
        self._keys = self._keys | {server: (key := _key(server.url, which))}
        if rests_until := self._failed(key):
            server.fail("It failed a short while ago.", costly=False)
            server.rests_until = rests_until
        self._unreported.add(server)
        server.on_failure = self._note_failure
        return SpeedWatchdog(server)

    def _note_failure(self, server: Server, costly: bool) -> None:
        self._is_stale = True
        if costly:
            self._save(server)

    def _patience(self, server: Server, insist: bool) -> float:
        """A distant server never answers at once, so one that is needed gets its time."""
        is_needed = insist and not (server.is_discovered or server in self._waited_out)
        return _RECHECK if server.rests_until and not is_needed else _CHECK

    def _check(self, servers: list[Server], insist: bool) -> None:
        servers = [server for server in servers if server not in self._checking]
        if not servers:
            return
        began, is_crowd = time.monotonic(), len(servers) > _CHECKS_AT_ONCE
        waits = {it: self._patience(it, insist) for it in servers}
        ended, begun = {it: threading.Event() for it in servers}, set[Server]()
        self._checking.update(servers)

        def ask(server: Server) -> None:
            begun.add(server)
            try:
                self._ask(server, hang_up=is_crowd)
            finally:
                self._checking.discard(server)
                self._is_stale = True
                ended[server].set()

        spawn(lambda: parallel(ask, servers, _CHECKS_AT_ONCE), "health")
        for server in servers:
            is_late = not ended[server].wait(max(began + waits[server] - time.monotonic(), 0))
            if is_late and not server.id:
                is_silent = server in begun and not is_crowd  # in a crowd, it may have just begun
                server.fail("It does not answer.", costly=is_silent)
                if waits[server] == _CHECK:
                    self._waited_out.add(server)

    def _ask(self, server: Server, *, hang_up: bool) -> None:
        began = time.monotonic()
        try:
            server.id = server.check(_CHECK, hang_up=hang_up)
        except Error as error:
            if is_costly := time.monotonic() - began > _RECHECK:
                self._waited_out.add(server)
            server.fail(str(error), costly=is_costly)
        else:
            if server.rests_until or server.why:
                self._forget(server)
            server.rests_until, server.why = 0.0, ""
            self._waited_out.discard(server)

    def _failed(self, key: str) -> float:
        """Until when another process has said to leave a server alone, or 0."""
        with contextlib.suppress(Error, ValueError):
            if self._store is not None and (text := self._records.get(key)):
                return until if (until := float(text)) < time.time() + _LONGEST_REST else 1.0
        return 0.0

    def _save(self, server: Server) -> None:
        with contextlib.suppress(Error):
            if self._store is not None and self._store.writable and (key := self._keys.get(server)):
                self._records.put(key, b"%f" % (server.rests_until or time.time()))

    def _forget(self, server: Server) -> None:
        with contextlib.suppress(Error):
            if self._store is not None and (key := self._keys.get(server)):
                self._records.delete(key)


def _key(url: str, which: str) -> str:
    return _PREFIX + file_key(url, which)
