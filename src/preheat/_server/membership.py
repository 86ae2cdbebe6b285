"""A server as a member of its LAN's group: announcing itself, and keeping the roster."""

import contextlib
import socket
import threading
import time
from collections.abc import Sequence

import msgspec

from preheat._cache.servers import mdns
from preheat._cache.servers.roster import LASTS, OWN_MEMBER, Roster
from preheat._errors import StoreError
from preheat._origins.group import MOST_ADDRESSES, Announcement
from preheat._server.log import WARNING, log
from preheat._server.service import Service
from preheat._system import network
from preheat._system.threads import spawn

_TICK = 0.2
# Members announce themselves less often as they grow in number, so that each hears ten a second at
# most. One is forgotten once three announcements have failed to come.
_PERIOD, _HEARD_A_SECOND = 10.0, 10


def announcement(service: Service, addresses: Sequence[str], port: int) -> Announcement:
    return Announcement(
        id=service.core.id,
        name=socket.gethostname().encode(errors="replace")[:63].decode(errors="ignore"),
        scheme="https" if service.options.cert else "http",
        addresses=",".join(addresses[:MOST_ADDRESSES]),
        port=port,
        since=time.time_ns() // 10**6,
    )


class Membership:
    """Keeps a listening server announced until it drains."""

    def __init__(self, service: Service, port: int) -> None:
        self._service, self._port = service, port
        self._roster = Roster.shared(service.options.token)
        self._roster.is_kept = True
        self._addresses: list[str] = []
        self._fields: dict[str, str] = {}
        self._beacon: mdns.Beacon | None = None
        self._stopped = threading.Event()
        self._join()
        self._asked = threading.Event()
        self._thread = spawn(self._keep, "lan")
        self._roster.ask_lan()
        self._asked.set()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _listening_on(self) -> list[str]:
        options = self._service.options
        self._roster.interfaces = interfaces = network.interfaces()
        if options.host not in ("", "0.0.0.0"):
            return self._addresses or [socket.gethostbyname(options.host)]
        # A certificate is unlikely to cover loopback.
        found = [str(it.ip) for it in interfaces if not (it.is_loopback and options.cert)]
        return found or ["127.0.0.1"]

    def _join(self) -> None:
        """At first, and anew if the machine's addresses have changed or the last try failed."""
        addresses, roster = self._listening_on(), self._roster
        if addresses != self._addresses:
            self._leave()
            self._addresses = addresses
            self._fields = announcement(self._service, addresses, self._port).signed(roster.key)
            with contextlib.suppress(StoreError):
                self._service.core.store.records.put(OWN_MEMBER, msgspec.json.encode(self._fields))
        roster.hear(self._fields, LASTS)
        if self._beacon is None:
            outward = [it for it in addresses if not it.startswith("127.")]
            try:
                self._beacon = mdns.Beacon(
                    outward or addresses, self._port, self._fields, roster.hear
                )
                roster.obstacle = "" if outward else "It is on no IPv4 network."
            except mdns.FAILURES as error:
                roster.obstacle = f"It cannot use multicast: {error}."

    def _leave(self) -> None:
        if self._fields:
            self._roster.hear(self._fields, 0)
        if self._beacon is not None:
            self._beacon.close()
        self._beacon = None

    def _keep(self) -> None:
        due, was_alone = 0.0, False
        while not (self._service.is_draining or self._stopped.is_set()):
            members = self._roster.members()
            own = self._service.core.id
            is_alone = self._asked.is_set() and all(it.announcement.id == own for it in members)
            if is_alone and not was_alone:
                log("alone", WARNING, reason=self._roster.why_alone)
            was_alone = is_alone
            if time.monotonic() >= due:
                period = max(_PERIOD, len(members) / _HEARD_A_SECOND)
                due, lasts = time.monotonic() + period, round(LASTS * period / _PERIOD)
                self._join()
                self._roster.hear(self._fields, lasts)
                if self._beacon is not None:
                    self._beacon.announce(lasts)
            self._stopped.wait(_TICK)
        self._leave()
