"""Finding the members of a group, as they come and go."""

import json
import re
from contextlib import ExitStack
from ipaddress import IPv4Interface
from pathlib import Path

import pytest

import preheat
from preheat._cache.servers.fleet import Fleet
from preheat._cache.servers.roster import Member
from preheat._origins.group import Announcement
from preheat._origins.server import Server
from preheat._store import DiskStore
from tests.lan.conftest import TOKEN, Lan, known_to, meet
from tests.server.helpers import add, llama, size_of, until
from tests.support import models

LOAD = """
import sys, preheat
preheat.load(sys.argv[1], framework="numpy")
from preheat._cache.servers.usage import reporter
reporter.finish()
from preheat._origins.group import group_key
print("zeroconf" in sys.modules, group_key.cache_info().currsize)
"""
FORK = """
import os, sys, threading, preheat
from preheat._cache import core_of

def found():
    while len(up := core_of().servers.fleet.up(insist=True)) < 2:
        pass
    return all(it.server.request("GET", "models", {}, what="models").read(1 << 20) for it in up)

threading.Thread(target=found).start()
while "zeroconf" not in sys.modules:
    pass
for _ in range(2):  # amid the search, and after it
    if not (child := os.fork()):
        os._exit(not found())
    assert os.waitpid(child, 0)[1] == 0 and found()
"""


def peers(lan, host, **options):
    return {
        it["name"]: it for it in json.loads(lan.preheat(host, "peers", "--json", **options).stdout)
    }


def test_members_share_a_model_and_say_what_they_have(lan, pair):
    repo = add(lan.hub, files := llama(width=256))
    for member in pair:
        done = lan.preheat(member.host, "pull", f"hf://{repo}")
        assert models.read(Path(done.stdout.strip())) == files
        assert "warning" not in done.stderr
    assert lan.hub.sent(".safetensors") <= 1.05 * size_of(files)

    first, second = (member.host for member in pair)
    table = lan.preheat(second, "peers").stdout
    assert re.search(rf"{second.name} \(this machine\) .*\n  hf://{repo} .* all\n", table)
    assert re.search(rf"{first.name} +{first.address}:7070\n  hf://{repo} .* all\n", table)
    page = pair[1].get("/", token=TOKEN).data.decode()
    assert re.search(rf"{first.name}<br>.*{first.address}:7070</td><td>up</td><td>[\d.]+ MB", page)
    assert f"Serving on http://{first.address}:7070 " in pair[0].log
    assert "export PREHEAT_SERVERS=lan\n" in pair[0].log


def test_two_groups_share_a_lan_without_meeting(lan, pair):
    token = "the-token-of-another-group"
    other, client = lan.member(PREHEAT_TOKEN=token).ready(), lan.host()
    assert peers(lan, client).keys() == {member.host.name for member in pair}
    assert peers(lan, client, PREHEAT_TOKEN=token).keys() == {other.host.name}
    assert other.host.name not in known_to(pair[0])
    assert other.metric("preheat_errors_total") == 0
    until(lambda: "another PREHEAT_TOKEN" in other.get("/v1/members", token=token).json()["alone"])
    assert "another PREHEAT_TOKEN" in lan.preheat(other.host, "peers", PREHEAT_TOKEN=token).stderr


def test_one_that_stops_or_is_cut_off_is_forgotten_and_can_come_back(lan, pair):
    hasty = {"membership.LASTS": 3, "membership._PERIOD": 0.5}
    *_, cut, stopped = meet(*pair, lan.member(limits=hasty), lan.member())
    cut.host.plug(False)
    assert stopped.stop() == 0
    until(lambda: stopped.host.name not in known_to(pair[0]), 20)  # sooner than it would expire
    until(lambda: cut.host.name not in known_to(pair[0]))
    cut.host.plug(True)
    until(lambda: cut.host.name in known_to(pair[0]))

    cut.host.configure("ip address add 10.78.0.1/16 dev eth0")
    until(lambda: "10.78.0.1" in pair[0].get("/v1/members", token=TOKEN).data.decode())
    cut.stop()


def test_a_client_searches_the_lan_only_when_it_has_to(lan, pair):
    source = f"hf://org/pinned@{lan.hub.add('org/pinned', llama())}"
    assert lan.python(pair[0].host, "-c", LOAD, source).stdout == "False 1\n"
    assert lan.python(host := lan.host(), "-c", LOAD, source).stdout == "True 1\n"
    assert lan.python(host, "-c", LOAD, source).stdout == "False 0\n"


def test_a_client_waits_for_a_member_that_is_starting_beside_it(lan, pair):
    member, repo = lan.member(), add(lan.hub, llama())
    record = member.cache / "records/server/starting"
    until(lambda: record.exists() or "Serving" in member.log)
    assert lan.python(member.host, "-c", LOAD, f"hf://{repo}").stdout == "False 1\n"
    member.ready().stop()
    assert not record.exists()


def test_the_search_survives_a_fork(lan, pair):
    lan.python(lan.host(), "-c", FORK)


def test_where_multicast_is_blocked_a_node_works_alone_and_says_why(tmp_path):
    with ExitStack() as stack:
        lan = Lan(stack, tmp_path, multicast=False)
        member, repo = lan.member(), add(lan.hub, files := llama())
        until(lambda: "blocks multicast" in member.ready().log)
        for host in (member.host, lan.host()):
            done = lan.preheat(host, "pull", f"hf://{repo}")
            assert models.read(Path(done.stdout.strip())) == files
        assert done.stderr.count("works alone") == 1
        assert "blocks multicast" in done.stderr
        assert peers(lan, member.host, cache=tmp_path / "another")[member.host.name]["local"]

        host.configure("ip link set eth0 down")
        assert "on no IPv4 network" in lan.preheat(host, "peers").stderr


@pytest.mark.parametrize("token", ["", "hunter2"])
def test_lan_needs_a_token_that_cannot_be_guessed(cli, monkeypatch, token):
    monkeypatch.setenv("PREHEAT_TOKEN", token)
    with pytest.raises(preheat.UsageError, match="openssl rand") as refused:
        preheat.Cache(servers=["127.0.0.1:9", "LAN"])
    assert "hunter2" not in str(refused.value)
    assert preheat.Cache(servers="lan", offline=True).list() == []
    done = cli("serve", "--peers", "lan")
    assert (done.returncode, "openssl rand" in done.stderr) == (2, True)


def test_a_member_has_to_be_in_reach(cli):
    done = cli("serve", "--peers", "lan", env={"PREHEAT_TOKEN": TOKEN})
    assert (done.returncode, "--host 0.0.0.0" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("theirs", "chosen"),
    [
        ("127.0.0.1,172.17.0.1,10.9.0.2,192.168.1.7", "192.168.1.7"),
        ("127.0.0.1,172.17.0.1,10.9.0.2", "10.9.0.2"),
        ("127.0.0.1,172.17.0.1,192.168.1.5", "127.0.0.1"),
    ],
)
def test_of_several_addresses_one_on_this_machines_network_is_chosen(theirs, chosen):
    own = [IPv4Interface(it) for it in ("127.0.0.1/8", "172.17.0.1/16", "192.168.1.5/24")]
    member = Member.reached(Announcement("0" * 32, "name", "http", theirs, 7070, 0), own)
    assert (member.url, member.is_local) == (f"http://{chosen}:7070", chosen == "127.0.0.1")


def test_each_of_a_thousand_servers_is_asked_how_it_is_only_once(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(Server, "check", lambda it, *_, **__: asked.append(it) or it.url)
    monkeypatch.setattr("preheat._cache.servers.fleet._CHECK", 60)
    monkeypatch.setattr("preheat._cache.servers.fleet._FIRST_LIST_LASTS", 0)
    fleet = Fleet([f"http://127.0.0.1:{n + 1}" for n in range(1000)], {}, DiskStore(tmp_path))
    up = fleet.up()
    assert fleet.up() is up
    assert len(asked) == len(up) == 1000
    assert all(watch.server.is_local for watch in up)
    up[0].server.fail("It sent wrong bytes.", costly=True)
    assert (fleet.up(quiet=True), fleet.down(), len(asked)) == (up[1:], [up[0].server], 1000)
