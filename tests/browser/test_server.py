"""A page on one site, and a real Preheat server on another."""

import contextlib

import pytest

from tests.browser.site import REPO, SHARD, Failure, both_backends, model
from tests.support import faults
from tests.support.preheat_server import PreheatServer


@pytest.fixture
def serve(site, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*flags, **env):
            server = stack.enter_context(PreheatServer(tmp_path / "server", *flags, env=env))
            site.server = server.url
            return server

        yield start


@both_backends
def test_webllm_loads_through_it_with_and_without_the_module(site, hub, serve):
    other = f"{REPO}-2"
    hub.add(other, plain := model(seed=1))
    hub.add(REPO, files := model())
    serve("--public", "hf://org/*")
    assert site.webllm_reads(plain, other)
    assert site.holds(plain, other)

    rule = hub.fail(faults.flip(), path="params_shard_1.bin", at=SHARD // 2)
    assert site("preload", REPO)["unchecked"] == []
    assert rule.hits == 1
    assert site.holds(files)


def test_a_download_outlives_the_server(site, hub, serve):
    hub.add(REPO, files := model(shards=1, size=12_000_000))
    server = serve("--public", "*")
    rule = hub.fail(faults.stall(), path="*.bin", at=11_000_000, times=None)
    site.start("preload", REPO, retries=30)
    site.wait_for_progress(1_000_000)
    server.kill()
    rule.times = 0
    server.start()
    assert site.finish()["missing"] == []
    assert site.holds(files)


def test_a_buckets_model(site, minio, serve):
    minio.put(files := model(), "tiny-MLC")
    serve("--alias", f"org={minio.url}", "--public", "preheat://org/*")
    result = site("preload", f"preheat://{REPO}")
    assert not any("shard" in name for name in result["unchecked"])
    assert site.holds(files)
    assert site("preload", REPO)["fetched"] < SHARD


def test_a_private_model_needs_the_token_and_the_servers_own_site(site, hub, serve):
    hub.add(REPO, files := model())
    server = serve(PREHEAT_TOKEN="secret")
    with pytest.raises(Failure, match=r"network: .*--public"):
        site("preload", REPO, token="secret", retries=0)
    site.page.goto(f"{server.url}/healthz")
    with pytest.raises(Failure, match=r"denied: .*wants its token"):
        site("preload", REPO)
    site("preload", REPO, token="secret")
    [held] = site("list")
    assert (held["complete"], held["files"]) == (True, sorted(files))
