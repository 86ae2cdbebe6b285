"""Several servers: rendezvous hashing, DNS lists and peers."""

import hashlib
from contextlib import ExitStack

import pytest

import preheat
from preheat._errors import PreheatWarning
from tests.server.helpers import (
    MIB,
    PATIENT,
    add,
    download_together,
    end_stalls,
    llama,
    one_file,
    read_until_cut,
    receive_wrong_bytes,
    serve,
    size_of,
    together,
)
from tests.server.proxy import Proxy, give_addresses
from tests.support import models, tools

__all__ = ["serve"]


def with_peers(serve, lists, **env):
    """A server for each list of peers, which are given by their numbers."""
    ports = [tools.free_port() for _ in lists]
    urls = [",".join(f"http://127.0.0.1:{ports[number]}" for number in it) for it in lists]
    started = [
        serve("--peers", it, port=p, wait=False, **env) for it, p in zip(urls, ports, strict=True)
    ]
    return [server.ready() for server in started]


def owner(servers, key):
    """As docs/internals/protocols.md says."""

    def score(server):
        return hashlib.sha256(f"{server.get('/healthz').json()['id']}\n{key}".encode()).digest()

    return max(servers, key=score)


def shares(servers, repo):
    """The bytes of weights that each server should have."""
    files = servers[0].get("/v1/snapshot", fields={"source": f"hf://{repo}"}).json()
    weights = [f for f in files["snapshot"]["files"] if f["path"].endswith(".safetensors")]
    return [sum(f["size"] for f in weights if owner(servers, f["key"]) is it) for it in servers]


def test_files_are_spread_and_losing_a_server_moves_only_its_share(hub, serve, tmp_path):
    servers, repo = serve.many(3), add(hub, files := llama(width=256, shards=12))
    urls, want = [server.url for server in servers], models.reference(files)

    def load(number):
        order = urls[number % 3 :] + urls[: number % 3]
        cache = preheat.Cache(tmp_path / f"client{number}", servers=order)
        models.assert_same(cache.load(repo, framework="numpy"), want)

    together(load, range(3))
    assert hub.sent() <= 1.05 * size_of(files)
    expected = shares(servers, repo)
    for server, share in zip(servers, expected, strict=True):
        assert server.metric("preheat_origin_bytes_total") == pytest.approx(share, abs=60_000)

    servers[expected.index(max(expected))].kill()
    hub.reset()
    with pytest.warns(PreheatWarning, match="without the server"):
        load(3)
    assert hub.sent(".safetensors") == pytest.approx(max(expected), abs=60_000)


def test_stock_clients_on_three_peers_cost_the_origin_one_download(hub, serve, tmp_path):
    servers = with_peers(serve, [[0, 1, 2], [2, 1, 0], [0, 1]], prelude=PATIENT)
    repo = add(hub, files := llama(width=256, shards=6))
    assert download_together(servers, repo, tmp_path) == [files] * 3
    assert hub.sent() <= 1.05 * size_of(files)

    servers[0].kill()
    repo = add(hub, files := llama(shards=8))
    assert {path: servers[1].get(f"/{repo}/resolve/main/{path}").data for path in files} == files


def test_no_peer_completes_the_wrong_bytes_that_another_sent(hub, serve):
    first, second = with_peers(serve, [[0, 1], [0, 1]])

    def resume(url):
        reply = second.get(url, headers={"Range": f"bytes={MIB}-"})
        return reply.status, reply.data

    sound, whole = one_file(hub, 2 * MIB)
    assert first.get(sound).data == whole
    assert resume(sound) == (206, whole[MIB:])

    url, data = one_file(hub, 5 * MIB)
    reply, got = receive_wrong_bytes(hub, first, url)
    assert got != data[:MIB]
    end_stalls(hub)
    read_until_cut(reply)
    assert resume(url)[0] == 409
    first.kill()  # now no one can say what it sent
    assert resume(sound)[0] == 409


def test_a_peers_file_passes_through_a_full_budget(hub, serve):
    servers = with_peers(serve, [[0, 1], [0, 1]], prelude=PATIENT, PREHEAT_MAX_SIZE="5MB")

    asked, own, theirs = servers[0], one_file(hub, 3_000_000), one_file(hub, 3_000_000)
    assert servers[1].get(theirs[0]).data == theirs[1]
    for url, data in (own, theirs, theirs):
        assert asked.get(url).data == data
    assert hub.sent(".bin") == 2 * 3_000_000
    assert asked.metric("preheat_evictions_total") == 0
    assert asked.get(own[0]).headers["X-Preheat-Cache"] == "hit"

    def served(server):
        results = ("hit", "miss", "peer")
        return [server.metric("preheat_served_bytes_total", result=it) / 3e6 for it in results]

    assert [served(server) for server in servers] == [[1, 1, 2], [2, 1, 0]]
    assert asked.metric("preheat_requests_total", result="peer") == 2
    assert "50%<small>2 requests, and 2 from peers" in asked.get("/").data.decode()

    servers[1].kill()
    reply = asked.get(theirs[0])
    assert (reply.data, reply.headers["X-Preheat-Cache"]) == (theirs[1], "miss")
    assert served(asked) == [1, 2, 2]


def test_a_name_with_several_addresses_is_a_list(hub, serve, tmp_path, monkeypatch):
    import trustme

    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("fleet.test").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    servers = [serve("--cert", pem, wait=False, PREHEAT_TOKEN="t") for _ in range(2)]
    addresses = ["127.0.0.1", "127.0.0.2"]
    give_addresses(monkeypatch, "fleet.test", addresses)
    monkeypatch.setenv("PREHEAT_TOKEN", "t")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    repo = add(hub, files := llama(width=128, shards=30))
    with ExitStack() as stack:
        first = stack.enter_context(Proxy(servers[0].ready()))
        second = stack.enter_context(Proxy(servers[1].ready(), addresses[1], first.port))
        cache = preheat.Cache(servers=f"https://fleet.test:{first.port}")
        models.assert_same(cache.load(repo, framework="numpy"), models.reference(files))
    assert min(first.passed, second.passed) > 50_000
    assert first.passed + second.passed > size_of(files)
