"""What a swarm's faults mean to those who check no hash."""

from contextlib import ExitStack

import preheat
from preheat._cache import core_of
from preheat._cache.servers.fleet import Fleet
from preheat._origins import parse_source
from preheat._store import DiskStore
from preheat._transfer import CallContext
from tests.server.helpers import (
    MIB,
    PATIENT,
    add,
    end_stalls,
    llama,
    one_file,
    open_stream,
    read_until_cut,
    serve,
)
from tests.server.proxy import Proxy, give_addresses
from tests.server.test_fleet import with_peers
from tests.server.test_stock import tail
from tests.support import faults

__all__ = ["serve"]


def test_a_peers_wrong_bytes_never_complete_a_stock_clients_copy(hub, serve):
    member, liar = with_peers(serve, [[0, 1], [0, 1]], prelude=PATIENT)
    repo = add(hub, files := llama(layers=9, width=256))
    url, data = f"/{repo}/resolve/main/model.safetensors", files["model.safetensors"]
    rule = hub.fail(faults.flip(), path="*.safetensors", at=len(data) // 2)
    preheat.Cache(liar.cache, servers=liar.url).load(repo, layers=4, framework="numpy")
    assert rule.hits == 1
    # The origin holds back the end, so the wrong bytes go out before the hash is known.
    hub.fail(faults.stall(), path="*.safetensors", at=len(data) - 1, times=None)
    with open_stream(member, url, headers={"User-Agent": "script"}) as reply:
        got = reply.read(len(data) // 2 + 1)
        end_stalls(hub)
        got += read_until_cut(reply)
    assert (len(got) < len(data), data.startswith(got)) == (True, False)
    assert tail(member, url, data, len(got), closed=False) == (409, False)
    assert member.get(url).data == data


def test_a_resume_is_refused_while_a_listed_peer_is_down(hub, serve):
    first, second = with_peers(serve, [[0, 1], [0, 1]])
    url, data = one_file(hub, 2 * MIB)
    assert tail(first, url, data, closed=False) == (206, True)
    second.kill()
    assert tail(first, url, data, closed=False)[0] == 409
    assert tail(first, url, data) == (206, True)


def test_another_names_fleet_shares_no_stock_clients(serve, tmp_path, monkeypatch):
    servers = serve.many(3)
    addresses = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]  # the last is a dead node's
    give_addresses(monkeypatch, "nodes.test", addresses)
    own, node, _ = (it.get("/healthz").json()["id"] for it in servers)
    with ExitStack() as stack:
        port = stack.enter_context(Proxy(servers[1])).port
        stack.enter_context(Proxy(servers[2], addresses[1], port))
        fleet = Fleet([servers[0].url, f"http://nodes.test:{port}"], {}, DiskStore(tmp_path / "c"))
        assert len(fleet.up(quiet=True)) == 3
    assert [it.id for it in fleet.fronted_with(own)] == [own]
    assert len(fleet.fronted_with(node)) == len(fleet.fronted_with("not listed yet")) == 4


def test_a_sample_passes_over_a_member_that_has_only_the_header(hub, serve, tmp_path):
    servers, repo = serve.many(2), add(hub, files := llama(width=256))
    preheat.Cache(servers[0].cache).load(repo, layers=0, framework="numpy")
    core = core_of(preheat.Cache(tmp_path / "guest", servers=[it.url for it in servers]))
    data, call = files["model.safetensors"], CallContext()
    with core.run(parse_source(f"hf://{repo}"), call, lambda opened: opened) as opened:
        file = opened.content.files["model.safetensors"]
        assert opened.content.sample(file, len(data) - 64, len(data), call) == data[-64:]
