"""Preheat as a server's client: no way to the origin, and servers that fail."""

import re
import threading
import time
from pathlib import Path

import pytest

import preheat
from preheat._cache.servers.usage import UsageReporter
from preheat._errors import PreheatWarning
from preheat._origins import parse_source
from preheat._system.fnv import fnv1a64
from preheat._transfer import CallContext
from tests.server.helpers import add, llama, serve, shared_server, size_of, until
from tests.server.proxy import Proxy
from tests.support import faults, models

__all__ = ["serve"]
pair, hub, server = shared_server()


@pytest.fixture
def client(tmp_path):
    """`client(url, ...)` is a cache of its own in front of these servers."""
    folders = (tmp_path / f"client{number}" for number in range(99))
    return lambda *urls: preheat.Cache(next(folders), servers=urls)


@pytest.fixture
def cut_off(hub, monkeypatch, nowhere):
    """Only the server can reach the hub."""
    monkeypatch.setenv("HF_ENDPOINT", nowhere)


@pytest.fixture
def hasty(monkeypatch):
    """A server is judged on 1.2 s of its replies, not on 4."""
    monkeypatch.setattr("preheat._origins.server_reads._TICK", 0.15)


def load(cache, source, **options):
    return cache.load(source, framework="numpy", **options)


def weakest(cache):
    return {str(found.level) for found in cache.verify()}


def test_a_client_needs_no_way_to_the_origin(hub, server, client, cut_off):
    repo = add(hub, files := llama(shards=3))
    want, cache = models.reference(files), client(server.url)
    models.assert_same(load(cache, repo, layers=1), models.layers_of(want, [1]))
    assert hub.sent(".safetensors") < 0.4 * size_of(files)
    assert models.read(cache.pull(repo)) == files
    hub.reset()
    models.assert_same(load(client(server.url), repo), want)
    assert not [request for request in hub.requests if request.file]

    commit = hub.add(repo, files := llama())
    until(lambda: server.get(f"/api/models/{repo}").json()["sha"] == commit)
    models.assert_same(load(cache, repo), models.reference(files))
    with pytest.raises(preheat.NotFoundError, match="org/absent"):
        load(cache, "hf://org/absent")


def test_the_setting_in_a_command(hub, server, cli, cut_off):
    repo, env = add(hub, files := llama()), {"PREHEAT_SERVERS": f" 127.0.0.1:{server.port},"}
    for _ in ("cold", "warm"):
        done = cli("pull", "-q", repo, env=env, check=True)
        assert (models.read(Path(done.stdout.strip())), done.stderr) == (files, "")
    with pytest.raises(preheat.UsageError, match="not a server's URL") as caught:
        preheat.Cache(servers="http://user:secret@cache")
    assert "secret" not in str(caught.value)


def test_digests_keep_their_level(hub, server, client):
    repo = add(hub, llama())
    load(early := client(server.url), repo, layers=0)
    assert weakest(early) == {"first use"}
    server.get(f"/{repo}/resolve/main/model.safetensors")
    load(late := client(server.url), repo, layers=0)
    assert weakest(late) == {"file"}


def test_a_server_learns_llama_cpps_hashes(hub, server, client):
    files = models.gguf_llama(seed=11)
    repo = add(hub, files)
    want = {name: fnv1a64(tensor.tobytes()) for name, tensor in models.reference(files).items()}

    def known():
        def read(opened):
            return opened.content.digests(opened.content.files["model.gguf"], CallContext())

        return home.run(parse_source(repo), CallContext(), read).manifest.fnv1a64

    home = client(server.url)._core
    load(client(server.url), repo, layers=2)
    assert until(lambda: known() == models.layers_of(want, [2]))
    server.get(f"/{repo}/resolve/main/model.gguf")
    assert until(lambda: known() == want)


def test_warm_loads_are_told_and_the_server_shares_the_demand(hub, serve, client):
    server, (often, seldom) = serve(), (add(hub, llama()) for _ in range(2))
    cache = client(server.url)
    for _ in range(4):
        load(cache, often, layers=range(1, 3))
    cache.pull(seldom)
    cache.preload(add(hub, llama())).wait()

    def wishes():
        found = cache._core.servers.demand(CallContext())
        return [(wish.source, wish.layers, round(wish.share, 1)) for wish in found]

    until(lambda: wishes() == [(f"hf://{often}", ((1, 3),), 0.8), (f"hf://{seldom}", None, 0.2)])


def test_a_verified_pinned_load_does_not_wait_for_a_server(hub, tmp_path, monkeypatch):
    source = f"hf://org/pinned@{hub.add('org/pinned', files := llama())}"
    load(preheat.Cache(), source)
    askers = []

    def ask(fleet, **options):
        askers.append(threading.current_thread())
        return []

    monkeypatch.setattr("preheat._cache.servers.fleet.Fleet.up", ask)
    got = load(preheat.Cache(servers="127.0.0.1:9"), source, layers=1)
    models.assert_same(got, models.layers_of(models.reference(files), [1]))
    assert threading.current_thread() not in until(lambda: askers)


def test_a_server_that_is_down_costs_one_warning(hub, client, nowhere):
    cache = client(nowhere)
    with pytest.warns(PreheatWarning, match="without the server") as caught:  # noqa: PT031
        for files in (llama(shards=3), llama()):
            models.assert_same(load(cache, add(hub, files)), models.reference(files))
    assert len(caught) == 1


def test_a_silent_server_is_waited_for_once_even_across_processes(hub, server, cli):
    with Proxy(server) as proxy:
        proxy.mode = "silent"
        for _ in range(2):
            done = cli("pull", add(hub, llama(shards=3)), env={"PREHEAT_SERVERS": proxy.url})
            assert (done.returncode, done.stderr.count("warning")) == (0, 1)
        assert proxy.connections == 1


@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize("mode", ["flip", "crawl"])
def test_it_goes_on_from_the_origin_in_mid_file(hub, server, client, hasty, mode, warm):
    repo = add(hub, files := llama(width=384))
    if warm:
        server.get(f"/{repo}/resolve/main/model.safetensors")
        hub.reset()
    with Proxy(server) as proxy, pytest.warns(PreheatWarning, match=str(proxy.port)):  # noqa: PT031
        proxy.mode, proxy.after = mode, size_of(files) // 2
        models.assert_same(load(cache := client(proxy.url), repo), models.reference(files))
    if warm:
        assert 0 < hub.sent(".safetensors") < 0.8 * size_of(files)
    served = proxy.passed
    load(cache, add(hub, llama()))
    assert proxy.passed - served < 10_000, "the server is still in use"


def test_a_dropped_connection_is_resumed_on_the_server(hub, server, client, cut_off):
    repo = add(hub, files := llama(width=192))
    with Proxy(server) as proxy:
        proxy.mode, proxy.after = "drop", 1_000_000
        models.assert_same(load(client(proxy.url), repo), models.reference(files))
        assert proxy.mode == "clean"


def test_a_slow_origin_is_not_blamed_on_the_server(hub, server, client, cut_off, hasty):
    repo = add(hub, files := llama())
    hub.fail(faults.stall(seconds=3), path="*.safetensors", at=500_000)
    models.assert_same(load(client(server.url), repo), models.reference(files))


def test_a_server_killed_in_mid_load_changes_no_byte(hub, serve, client):
    server, repo = serve(), add(hub, files := llama(width=384, shards=2))
    hub.link_rate = 40e6

    def kill(progress):
        if progress.done > 1e6 and server.process.poll() is None:
            server.kill()

    with pytest.warns(PreheatWarning, match=str(server.port)):
        got = load(client(server.url), repo, progress=kill)
    models.assert_same(got, models.reference(files))


def test_a_clients_own_login_reaches_what_the_servers_cannot(hub, server, tmp_path):
    repo = add(hub, files := llama(), gated="hf_mine")
    cache = preheat.Cache(servers=server.url, hf_token="hf_mine")
    with pytest.warns(PreheatWarning, match="gated"):
        models.assert_same(load(cache, repo), models.reference(files))


def test_a_listing_whose_hashes_are_hidden_from_the_server_is_not_used(hub, server, client):
    def mask(request, reply):
        if "Authorization" not in request.headers:
            reply.body = re.sub(rb"[0-9a-f]{64}", b"*" * 64, bytes(reply.body))

    repo = add(hub, llama(), gated="hf_mine")
    hub.fail(mask, times=None, path="/api/*")
    with pytest.warns(PreheatWarning, match="gated"), pytest.raises(preheat.AccessError):
        load(preheat.Cache(servers=server.url), repo)
    with pytest.raises(preheat.AccessError):
        load(preheat.Cache(), repo)
    with pytest.warns(PreheatWarning, match="gated"):
        load(cache := preheat.Cache(servers=server.url, hf_token="hf_mine"), repo)
    assert weakest(cache) == {"file"}


def test_a_fault_of_the_origin_is_not_blamed_on_the_server(hub, server, client, cut_off):
    repo = add(hub, files := llama())
    rule = hub.fail(faults.flip(), path="*.safetensors", at=500_000)
    models.assert_same(load(client(server.url), repo), models.reference(files))
    assert rule.hits == 1


def test_a_url_with_a_secret_is_not_sent_to_a_server(hub, server, client):
    hub.add("org/signed", files := llama())
    # The server would refuse this origin, which would be a warning.
    got = load(client(server.url), f"{hub.plain_url('org/signed')}/model.safetensors?token=x")
    models.assert_same(got, models.reference(files))


def test_uses_wait_for_one_thread_and_the_oldest_are_dropped(monkeypatch):
    told, began, go_on = [], threading.Event(), threading.Event()

    def tell(fleet, use):
        began.set()
        assert go_on.wait(60)
        told.append((threading.current_thread(), use))

    monkeypatch.setattr("preheat._cache.servers.usage._report", tell)
    monkeypatch.setattr("preheat._cache.servers.usage._BACKLOG", 3)
    reporter, fleet = UsageReporter(), object()
    reporter.add(fleet, 0)
    assert began.wait(60)
    for use in range(1, 10):
        reporter.add(fleet, use)
    go_on.set()
    until(lambda: told and not told[0][0].is_alive())
    assert told == [(told[0][0], use) for use in (0, 7, 8, 9)]
    reporter.add(fleet, 10)
    until(lambda: told[-1][1] == 10)


def test_prune_forgets_servers_whose_rest_is_over(hub, cli):
    load(cache := preheat.Cache(), add(hub, llama()), layers=1)
    records, now = cache._core.store.records, time.time()
    for name, text in {"resting": now + 500, "over": now - 1, "far": now + 1e6, "bad": "x"}.items():
        records.put(f"servers/{name}", str(text).encode())
    cli("prune", check=True)
    assert list(records.list("servers/")) == ["servers/resting"]
