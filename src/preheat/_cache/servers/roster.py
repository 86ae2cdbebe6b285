"""The members of a group that this process has heard of, and a client's ways to hear of them."""

import contextlib
import functools
import ipaddress
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from preheat._errors import Error
from preheat._http.urls import Place
from preheat._manifest import DECODE_ERRORS
from preheat._origins.group import Announcement, Greeting, group_key
from preheat._origins.server import Server
from preheat._store import Store
from preheat._system import network
from preheat._system.forks import guard_forks
from preheat._system.threads import spawn

OWN_MEMBER = "server/member"
"""The record in which the member that serves a cache leaves its announcement."""
LASTS = 35
"""The least seconds for which an announcement holds."""

_BRIEF, _PATIENT = 0.12, 1.0  # seconds to wait for a first answer
# A client looks again after this long, and then less often: its member may be starting beside it.
_SOON, _SELDOM = 0.5, 10.0
_OWN_TIMEOUT = 1.0
_STARTING, _LONGEST_START = "server/starting", 15.0

_rosters: dict[str, "Roster"] = {}
os.register_at_fork(after_in_child=_rosters.clear)


@contextlib.contextmanager
def starting(records: Store) -> Iterator[None]:
    """Meanwhile this cache's clients wait for its member, and do not go to the origin alone."""
    with contextlib.suppress(Error):
        records.put(_STARTING, b"%d %f" % (os.getpid(), time.time() + _LONGEST_START))
    try:
        yield
    finally:
        with contextlib.suppress(Error):
            records.delete(_STARTING)


def _await_start(records: Store) -> bool:
    """Whether a member was starting. One that has died, or takes too long, is not waited for."""
    was_starting = False
    with contextlib.suppress(Error, ValueError, OverflowError, OSError):
        while record := records.get(_STARTING):
            pid, until = record.split()
            os.kill(int(pid), 0)
            if not 0 < float(until) - time.time() <= _LONGEST_START:
                break
            was_starting = True
            time.sleep(0.02)
    return was_starting


class Member(NamedTuple):
    """A member, as this machine reaches it."""

    announcement: Announcement
    url: str
    is_local: bool

    @classmethod
    def reached(
        cls, announcement: Announcement, interfaces: Sequence[ipaddress.IPv4Interface]
    ) -> "Member":
        """An address that both machines have, such as Docker's, would lead back to this one."""
        theirs = [ipaddress.IPv4Address(it) for it in announcement.addresses.split(",")]
        own = {interface.ip for interface in interfaces}
        far = [it for it in theirs if it not in own and not it.is_loopback]
        near = [it for it in far if any(it in interface.network for interface in interfaces)]
        place = Place(announcement.scheme, str((near or far or theirs)[0]), announcement.port)
        return cls(announcement, place.root, not far)

    def server(self, token: str) -> Server:
        greeting = Greeting(group_key(token), self.announcement.id)
        server = Server(self.url, "", {}, greeting=greeting)
        server.id, server.name = self.announcement.id, self.announcement.name
        server.is_local = self.is_local
        return server


class MembersReply(msgspec.Struct):
    """A member's reply to `/v1/members`."""

    members: list[dict[str, str]]
    """Their signed announcements."""
    alone: str
    """Why it has heard of no other, if it has not."""


class Roster:
    """One token's group. Any thread may use it."""

    def __init__(self, token: str) -> None:
        self._token = token
        self.is_kept = False
        """Whether this process is a member, which is told of every change and need not look."""
        self.obstacle = ""
        """What keeps this machine from using multicast, where that is known."""
        self._told_why = ""
        self._has_heard_strangers = False
        self._heard: dict[Announcement, tuple[Member, float]] = {}
        """With the time at which each expires."""
        self._members: tuple[Member, ...] = ()
        self._changes = math.inf
        """The time from which `_members` is out of date."""
        self._looked, self._pause = -math.inf, _SOON
        self._lock, self._looking = threading.Lock(), threading.Lock()

    @staticmethod
    def shared(token: str) -> "Roster":
        return _rosters.get(token) or _rosters.setdefault(token, Roster(token))

    @property
    def key(self) -> bytes:
        return group_key(self._token)

    @functools.cached_property
    def interfaces(self) -> list[ipaddress.IPv4Interface]:
        return network.interfaces()

    @property
    def why_alone(self) -> str:
        """What to tell a user when no member on another machine is known."""
        if self.obstacle or self._told_why:
            return self.obstacle or self._told_why
        if self._has_heard_strangers:
            return "Only members with another PREHEAT_TOKEN have answered."
        return (
            "Either no other runs `preheat serve --peers lan`, or the network blocks multicast "
            "(UDP port 5353): then list the machines by their addresses, in place of `lan`."
        )

    def hear(self, fields: Mapping[str, str], lasts: float) -> bool:
        """Take in an announcement, or with 0 a goodbye. Returns whether it is of this group."""
        if (announcement := Announcement.verified(fields, self.key)) is None:
            self._has_heard_strangers = True
            return False
        member, until = Member.reached(announcement, self.interfaces), time.monotonic() + lasts
        with self._lock:
            is_news = self._heard.get(announcement, (None,))[0] != member
            self._heard[announcement] = member, until
            self._changes = min(self._changes, -math.inf if is_news else until)
        return True

    def members(self) -> tuple[Member, ...]:
        """The same object until they change. Of two at one address, the later has taken over."""
        with self._lock:
            if (now := time.monotonic()) >= self._changes:
                self._heard = {key: it for key, it in self._heard.items() if it[1] > now}
                self._changes = min((until for _, until in self._heard.values()), default=math.inf)
                by_age = sorted(self._heard.items(), key=lambda item: item[0].since)
                members = tuple({it.url: it for _, (it, _) in by_age}.values())
                self._members = self._members if members == self._members else members
            return self._members

    def refresh(self, records: Store, *, insist: bool = False) -> None:
        """Look, if it is time to. Only one who knows nothing recent has to wait for that."""
        if self.is_kept:
            return
        age = time.monotonic() - self._looked
        if age > LASTS - _SELDOM:
            with self._looking:
                if time.monotonic() - self._looked >= age:
                    self._pause = _SOON
                    self.look(records)
        elif age > self._pause and not self._looking.locked():
            self._looked, self._pause = time.monotonic(), min(2 * self._pause, _SELDOM)
            with contextlib.suppress(RuntimeError):  # no thread to be had
                spawn(lambda: self.look(records), "lan")
        if insist and not self.members():
            self.look(records, patient=True)

    def look(self, records: Store, *, patient: bool = False) -> None:
        """This cache's own member has been listening all along. Without one, ask the LAN."""
        guard_forks()  # what follows imports, and starts threads
        self.interfaces = network.interfaces()
        _await_start(records)
        if not self._ask_own_member(records):
            self.ask_lan(patient=patient)
            if _await_start(records):  # it was started together with this process
                self._ask_own_member(records)
        self._looked = time.monotonic()

    def ask_lan(self, *, patient: bool = False) -> None:
        deriving = spawn(lambda: self.key, "key")  # it takes about as long as the import
        from preheat._cache.servers import mdns

        deriving.join()
        addresses = [str(it.ip) for it in self.interfaces if not it.is_loopback]
        self.obstacle = "" if addresses else "It is on no IPv4 network."
        self._told_why = ""
        try:
            seconds = _PATIENT if patient else _BRIEF
            mdns.ask(addresses or ["127.0.0.1"], self.hear, seconds, patient=patient)
        except mdns.FAILURES as error:
            self.obstacle = f"It cannot use multicast: {error}."

    def _ask_own_member(self, records: Store) -> bool:
        try:
            fields = msgspec.json.decode(records.get(OWN_MEMBER) or b"{}", type=dict[str, str])
            if (announcement := Announcement.verified(fields, self.key)) is None:
                return False
            server = Member.reached(announcement, self.interfaces).server(self._token)
            response = server.request("GET", "members", {}, what="members", timeout=_OWN_TIMEOUT)
            reply = server.decode(response, msgspec.json.Decoder(MembersReply).decode)
        except (Error, *DECODE_ERRORS):
            return False
        for it in (fields, *reply.members):
            self.hear(it, LASTS)
        self.obstacle, self._told_why = "", reply.alone
        return True
