"""The bridge of hosts, which other tests and the benchmarks rely on."""

import errno
import json
import socket
import subprocess
from pathlib import Path

import pytest
import urllib3

from tests.support.bridge import Bridge
from tests.support.nginx import Nginx
from tests.support.wire import readable


@pytest.fixture
def lan():
    with Bridge(rate="1gbit") as lan:
        yield lan


def test_a_host_has_no_route_but_the_bridge(lan):
    routes = json.loads(lan.host().run(["ip", "-json", "route"], capture_output=True).stdout)
    assert {route["dst"] for route in routes} == {"10.77.0.0/16", "224.0.0.0/4"}


def test_bytes_are_counted_on_both_links(lan, tmp_path):
    origin, node = lan.host(), lan.host()
    with Nginx(tmp_path, host=origin) as nginx:
        url = nginx.put({"file": bytes(1 << 20)})
        assert len(urllib3.request("GET", node.reach(f"{url}/file")).data) == 1 << 20
        assert nginx.sent() == 1 << 20
    assert origin.sent > 1 << 20 > node.sent
    assert node.received > 1 << 20 > origin.received


def test_a_loopback_server_answers_on_a_host(lan, hub):
    origin, node = lan.host(), lan.host()
    hub.add("org/name", {"config.json": b"{}"})
    url = node.reach(origin.serve(hub.url))
    assert urllib3.request("GET", f"{url}/org/name/resolve/main/config.json").data == b"{}"


def test_multicast_reaches_all_but_those_that_are_cut_off(lan):
    sender, blocked, listener = lan.host(), lan.host(), lan.host()
    blocked.multicast(False)
    sockets = [host.socket(socket.SOCK_DGRAM) for host in (sender, blocked, listener)]
    with sockets[0] as out, sockets[1] as deaf, sockets[2] as hearing:
        for sock in (deaf, hearing):
            sock.bind(("", 5353))
            group = socket.inet_aton("224.0.0.251") + bytes(4)
            sock.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
        out.sendto(b"all", ("224.0.0.251", 5353))
        out.sendto(b"one", (blocked.address, 5353))
        assert readable(hearing, timeout=30)
        assert (hearing.recv(9), deaf.recv(9)) == (b"all", b"one")


def test_a_name_stands_for_several_hosts(lan):
    hosts = lan.host(), lan.host()
    lan.name("caches", *hosts)
    found = hosts[0].run(["getent", "ahostsv4", "caches"], capture_output=True, text=True).stdout
    assert {line.split()[0] for line in found.splitlines()} == {host.address for host in hosts}


def test_closing_ends_all_that_was_started():
    with Bridge() as lan:
        script = "setsid sleep 600 & echo $!; wait"
        orphan = int(
            lan.host().start(["sh", "-c", script], stdout=subprocess.PIPE).stdout.readline()
        )
    with pytest.raises(OSError, match=f"{errno.ENOENT}|{errno.ESRCH}"):  # noqa: PT012
        while True:
            Path(f"/proc/{orphan}/ns/net").readlink()
