"""What a stranger on the LAN can learn, and what it can do with that."""

import http.client
import re
import socket
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from zeroconf import DNSIncoming, DNSOutgoing, DNSText, ServiceInfo

from preheat._cache.servers.mdns import SERVICE, fields_of
from preheat._errors import AccessError
from preheat._origins.group import Announcement, Greeting, group_key
from tests.lan.conftest import TOKEN, WRITE_TOKEN, meet
from tests.server.helpers import llama, until
from tests.support import models
from tests.support.wire import readable

MDNS = "224.0.0.251", 5353
WRITE = """
import preheat
from preheat._cache import core_of
while len(up := core_of().servers.fleet.up(insist=True)) < 2:
    pass
for server in (watch.server for watch in up):
    for writes in (False, True):
        try:
            server.request("PUT", "uploads", {"path": "a b"}, what="it", body=b"1", writes=writes)
            print(server.name, writes)
        except preheat.AccessError:
            assert server.id
"""


class Stranger:
    """Has no token. It records all that it hears, and answers each question with `announces`."""

    def __init__(self, host):
        self.host, self.heard, self.requests, self.announces = host, [], [], []
        self._stop, self._stopped = socket.socketpair()
        self._threads = []
        self._mdns = sock = host.socket(socket.SOCK_DGRAM)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("", MDNS[1]))
        group = socket.inet_aton(MDNS[0]) + bytes(4)
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
        self._on(sock, self._hear)

    def _on(self, sock, act):
        def run():
            with sock, suppress(OSError):
                while self._stopped.fileno() not in readable(sock, self._stopped):
                    act(sock)

        self._threads.append(thread := threading.Thread(target=run))
        thread.start()

    def close(self):
        self._stop.close()
        for thread in self._threads:
            thread.join()
        self._stopped.close()

    def _hear(self, sock):
        packet, sender = sock.recvfrom(9000)
        self.heard.append(packet)
        if DNSIncoming(packet).is_query():
            self.announce(sender)

    def announce(self, to=MDNS):
        for number, fields in enumerate(self.announces):
            info = ServiceInfo(SERVICE, f"stranger{number}.{SERVICE}", properties=fields)
            (packet := DNSOutgoing(0x8400)).add_answer_at_time(info.dns_text(), 0)
            self._mdns.sendto(packet.packets()[0], to)

    def announcement_of(self, member):
        records = (record for packet in self.heard for record in DNSIncoming(packet).answers())
        found = (fields_of(record.text) for record in records if isinstance(record, DNSText))
        return next((fields for fields in found if fields["name"] == member.host.name), None)

    def relay(self, port, member):
        """Pass all that comes to its own port on to a true member, and back."""

        def copy(sink, log):
            def act(source):
                if not (data := source.recv(1 << 16)):
                    raise ConnectionError
                log.append(data)
                sink.sendall(data)

            return act

        def accept(listener):
            near, far = listener.accept()[0], self.host.socket()
            far.connect((member.host.address, member.port))
            self._on(near, copy(far, self.requests))
            self._on(far, copy(near, self.heard))

        listener = self.host.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", port))
        listener.listen()
        self._on(listener, accept)


def test_a_stranger_is_asked_nothing_and_told_nothing(lan, pair):
    lan.hub.add("org/confidential", files := llama())
    with closing(Stranger(lan.host())) as stranger:
        # A member was here, and is now elsewhere: the stranger has its address and its words.
        gone = meet(*pair, lan.member(stranger.host))[-1]
        true = until(lambda: stranger.announcement_of(gone))
        gone.kill()
        moved = lan.member(folder=gone.folder).ready()
        stranger.relay(7070, moved)
        forged = true | {"port": "7071"}
        with stranger.host.socket() as forged_port:
            forged_port.bind(("", 7071))
            forged_port.listen()
            stranger.announces = [true, forged, forged | {"mac": "é"}, {b"\xff": b"\xff"}, {}]
            stranger.announce()
            for host in (pair[0].host, lan.host()):
                done = lan.preheat(host, "pull", "hf://org/confidential")
                assert models.read(Path(done.stdout.strip())) == files
            until(lambda: stranger.requests or not lan.preheat(host, "peers"))
            assert not readable(forged_port, timeout=0)
    moved.stop()
    asked = re.findall(rb"^[A-Z]+ \S+", b"".join(stranger.requests), re.MULTILINE)
    assert asked
    assert all(re.fullmatch(rb"GET /v1/greeting\?nonce=[0-9a-f]{32}", line) for line in asked)
    assert b"X-Preheat-Proof" in b"".join(stranger.heard)
    everything = b"".join(stranger.heard + stranger.requests)
    key = group_key(TOKEN)
    for secret in (TOKEN.encode(), key, key.hex().encode(), b"confidential", b"Authorization"):
        assert secret not in everything


class Caller:
    """One connection to a member."""

    def __init__(self, stack, host, member):
        self.place, self._id = (member.host.address, 7070), member.get("/healthz").json()["id"]
        self._http = stack.enter_context(closing(http.client.HTTPConnection(*self.place)))
        self._http.sock = host.socket()
        self._http.sock.connect(self.place)

    def ask(self, target, authorization="", method="GET"):
        self._http.request(method, target, headers={"Authorization": authorization})
        with self._http.getresponse() as reply:
            reply.read()
            return reply

    def greet(self, key, *, writes=False):
        def ask(target):
            reply = self.ask(target)
            self.greeting = target
            return lambda name: reply.getheader(name, "")

        return Greeting(key, self._id, writes)(ask, self.place)


def test_a_signature_is_good_for_one_request_on_one_connection(lan, pair):
    with ExitStack() as stack:
        host, target = lan.host(), "/v1/models"
        caller = Caller(stack, host, pair[0])
        signed = caller.greet(group_key(TOKEN))("GET", target)
        assert caller.ask(target, signed).status == 200
        assert caller.ask("/v1/demand", signed).status == 401
        assert caller.ask(target).status == 401
        for member in pair:
            replayer = Caller(stack, host, member)
            assert replayer.ask(target, signed).status == 401
            proof = replayer.ask(caller.greeting).getheader("X-Preheat-Proof")
            for given in (signed, f"Preheat {proof}", f"Bearer {signed.split()[1]}", "Preheat é"):
                assert replayer.ask(target, given).status == 401


def test_the_write_token_is_proved_both_ways_and_never_sent(lan, pair):
    host, key = lan.host(), group_key(TOKEN)
    done = lan.python(host, "-c", WRITE, PREHEAT_WRITE_TOKEN=WRITE_TOKEN)
    assert done.stdout == f"{pair[0].host.name} True\n"
    with ExitStack() as stack:
        caller, target = Caller(stack, host, pair[0]), "/v1/models?source=hf://org/none"
        assert caller.ask(target, caller.greet(key)("DELETE", target), "DELETE").status == 401
        for wrong in (key, group_key("the-token-of-no-writer", key), group_key(WRITE_TOKEN)):
            with pytest.raises(AccessError):
                caller.greet(wrong, writes=True)


def test_an_announcement_is_void_if_any_of_it_is_changed():
    key, made = bytes(32), Announcement("0" * 32, "hôte", "http", "10.0.0.1", 7070, 1)
    fields = made.signed(key)
    assert Announcement.verified(fields, key) == made
    assert Announcement.verified(fields, b"1" * 32) is None
    for name in fields:
        assert Announcement.verified(fields | {name: fields[name][:-1] + "x"}, key) is None
