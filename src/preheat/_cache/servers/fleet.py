"""Which of the listed servers are up. A server's failure is paid for once, by one process."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial

from preheat._errors import Error, warn
from preheat._http.urls import place_of
from preheat._manifest import file_key
from preheat._origins.server import Server
from preheat._origins.server_reads import SpeedWatchdog
from preheat._store import DiskStore, FileStore
from preheat._system.threads import parallel, spawn, within

_CHECK = 3.0  # for a name's addresses, and for a server's first answer
_RECHECK = 0.25  # a server that failed last time has to answer at once to be used again
_LIST_LASTS = 30.0  # as long as Kubernetes' DNS answers do
_LONGEST_REST = 600.0  # a record that says more was written under a wrong clock
_PREFIX = "servers/"

_fleets: dict[object, "Fleet"] = {}
os.register_at_fork(after_in_child=_fleets.clear)


class Fleet:
    """The listed servers at each of their addresses, and which of them are in use."""

    def __init__(self, urls: Sequence[str], headers: Mapping[str, str], store: FileStore) -> None:
        self._urls, self._headers = urls, headers
        self._store = store if isinstance(store, DiskStore) else None
        self._watches: dict[tuple[str, str], SpeedWatchdog] = {}
        self._checking: set[Server] = set()
        self._unreported: set[Server] = set()
        self._lost_names: set[str] = set()
        self._listed = -_LIST_LASTS
        self._lock = threading.Lock()

    @staticmethod
    def shared(urls: Sequence[str], headers: Mapping[str, str], store: FileStore) -> "Fleet":
        """The process's one fleet for these settings, however many caches are made."""
        key = (tuple(urls), tuple(headers.items()), getattr(store, "root", None))
        return _fleets.get(key) or _fleets.setdefault(key, Fleet(urls, headers, store))

    def up(self, *, quiet: bool = False, insist: bool = False) -> list[SpeedWatchdog]:
        """The servers that are in use, each once, however many addresses it has.

        With `insist` there is no other way to the bytes, so no server is left to rest.
        """
        with self._lock:
            if time.monotonic() - self._listed >= _LIST_LASTS:
                self._list()
                self._listed = time.monotonic()
            servers = [watch.server for watch in self._watches.values()]
            now = math.inf if insist else time.time()
            self._check([s for s in servers if not s.id and s.rests_until <= now])
            watches = {w.server.id: w for w in reversed(self._watches.values()) if w.server.id}
            fresh = set() if quiet else set(self._unreported)
            self._unreported -= fresh
        for server in fresh:
            if self._is_missing(server):
                warn(f"Going on without the server {server.host}. {server.why}")
        return [watch for server_id, watch in watches.items() if server_id]

    def down(self) -> list[Server]:
        """The servers that are known and not in use. It does not block."""
        return [it.server for it in self._watches.values() if self._is_missing(it.server)]

    def is_whole(self) -> bool:
        """Whether every listed server was in use at the last `up`."""
        return not any(self._is_missing(watch.server) for watch in self._watches.values())

    def _is_missing(self, server: Server) -> bool:
        # `localhost` has an IPv6 address too, on which a server seldom listens.
        is_twin = server.host.startswith("[") and any(
            watch.server.id and watch.server.url == server.url for watch in self._watches.values()
        )
        return not server.id and not is_twin

    def doubt_silent(self) -> None:
        """The process is ending: spare the next one the wait for servers that have not answered."""
        for server in list(self._checking):
            self._save(server)

    def _list(self) -> None:
        found = parallel(self._addresses, self._urls, len(self._urls))
        watches = {}
        for url, addresses in zip(self._urls, found, strict=True):
            known = [address for other, address in self._watches if other == url]
            for address in addresses or known or [""]:
                watches[url, address] = self._watches.get((url, address)) or self._new(url, address)
        self._watches = watches

    def _addresses(self, url: str) -> list[str]:
        """None if the name is not found: a proxy may know it. An empty one for its only address."""
        import ipaddress
        import socket

        place = place_of(url)
        assert place is not None
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(place.host)
            return [""]
        try:
            found = within(
                _RECHECK if url in self._lost_names or self._failed(url, "") else _CHECK,
                lambda: socket.getaddrinfo(place.host, place.port, type=socket.SOCK_STREAM),
            )
        except OSError:
            self._lost_names.add(url)
            return []
        self._lost_names.discard(url)
        addresses = sorted({str(address[0]) for *_, address in found})
        return addresses if len(addresses) > 1 else [""]

    def _new(self, url: str, address: str) -> SpeedWatchdog:
        server = Server(url, address, self._headers)
        server.rests_until = self._failed(url, address)
        server.why = "It failed a short while ago." if server.rests_until else ""
        self._unreported.add(server)
        server.on_costly_failure = self._save
        return SpeedWatchdog(server)

    def _check(self, servers: list[Server]) -> None:
        began = time.monotonic()
        waits = {s: _RECHECK if s.rests_until else _CHECK for s in set(servers) - self._checking}
        self._checking.update(waits)
        threads = {server: spawn(partial(self._ask, server), "health") for server in waits}
        for server, thread in threads.items():
            thread.join(max(began + waits[server] - time.monotonic(), 0))
            if thread.is_alive() and not server.id:
                server.fail("It does not answer.", costly=True)

    def _ask(self, server: Server) -> None:
        began = time.monotonic()
        try:
            server.id = server.check(_CHECK)
        except Error as error:
            server.fail(str(error), costly=time.monotonic() - began > _RECHECK)
        else:
            if server.rests_until or server.why:
                self._forget(server)
            server.rests_until, server.why = 0.0, ""
        finally:
            self._checking.discard(server)

    def _failed(self, url: str, address: str) -> float:
        """Until when another process has said to leave a server alone, or 0."""
        with contextlib.suppress(Error, ValueError):
            if self._store is not None and (text := self._store.records.get(_key(url, address))):
                return until if (until := float(text)) < time.time() + _LONGEST_REST else 1.0
        return 0.0

    def _save(self, server: Server) -> None:
        with contextlib.suppress(Error):
            if self._store is not None and self._store.writable:
                until = b"%f" % (server.rests_until or time.time())
                self._store.records.put(_key(server.url, server.address), until)

    def _forget(self, server: Server) -> None:
        with contextlib.suppress(Error):
            if self._store is not None:
                self._store.records.delete(_key(server.url, server.address))


def _key(url: str, address: str) -> str:
    return _PREFIX + file_key(url, address)
