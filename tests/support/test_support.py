"""The fixtures are held to real clients, so that a test that passes on them means something."""

import gzip
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import urllib3
from huggingface_hub import errors

from tests.support import faults, models, servers
from tests.support.buckets import request

DATA = np.random.default_rng(0).bytes(100_000)
FILES = {**models.llama(shards=2), "sub folder/a.txt": b"a", "empty": b""}


@pytest.fixture
def get(hub):
    hub.add("org/name", {"w.bin": DATA})
    url = f"{hub.url}/org/name/resolve/main/w.bin"
    return lambda url=url, **headers: request("GET", url, headers=headers, decode_content=False)


def download(repo="org/name", **options):
    return models.read(Path(huggingface_hub.snapshot_download(repo, **options)))


@pytest.mark.parametrize("redirect", [False, True])
def test_huggingface_hub_downloads_from_the_stand_in(hub, redirect, tmp_path):
    hub.redirect, hub.page_size = redirect, 2
    first = hub.add("org/name", models.write(FILES, tmp_path / "model"))
    assert hub.add("org/name", {"b": b"b"}) != first
    assert download(revision=first) == FILES
    assert hub.sent(".safetensors") == sum(len(FILES[p]) for p in FILES if p.endswith("tensors"))
    assert any(request.port == "cdn" for request in hub.requests) == redirect
    assert download() == {"b": b"b"}
    api = huggingface_hub.HfApi()
    assert sorted(api.list_repo_files("org/name", revision=first)) == sorted(FILES)
    assert [row.size for row in api.get_paths_info("org/name", ["b", "c"])] == [1]


def test_huggingface_hub_understands_the_refusals(hub):
    hub.add("org/gated", {"a": b"a"}, gated="secret")
    hub.add("org/private", {"a": b"a"}, private="secret")
    for repo, path, options, error in [
        ("org/gated", "a", {}, errors.GatedRepoError),
        ("org/private", "a", {}, errors.RepositoryNotFoundError),
        ("org/gated", "b", {"token": "secret"}, errors.EntryNotFoundError),
        ("org/gated", "a", {"token": "secret", "revision": "v2"}, errors.RevisionNotFoundError),
    ]:
        with pytest.raises(error):
            huggingface_hub.hf_hub_download(repo, path, **options)
    assert download("org/private", token="secret") == {"a": b"a"}


@pytest.mark.parametrize(
    ("fault", "status", "extent", "body"),
    [
        (faults.chunked(), 206, "10-19", DATA[10:20]),
        (faults.no_length(), 206, "10-19", DATA[10:20]),
        (faults.ignore_range(), 200, None, DATA),
        (faults.ignore_range(when_gzip=True), 206, "10-19", DATA[10:20]),
        (faults.wider(20, 5), 206, "0-24", DATA[:25]),
        (faults.shorter(), 206, "10-14", DATA[10:15]),
        (faults.range_as_200(), 200, "10-19", DATA[10:20]),
        (faults.combine(faults.no_content_range(), faults.chunked()), 206, None, DATA[10:20]),
        (faults.page("xml"), 200, None, faults.PAGES["xml"][1]),
        (faults.status(429, body=b"wait"), 429, None, b"wait"),
    ],
    ids=range(10),
)
def test_faults(hub, get, fault, status, extent, body):
    hub.fail(fault)
    reply = get(Range="bytes=10-19")
    assert (reply.status, reply.data) == (status, body)
    assert reply.headers.get("Content-Range") == (extent and f"bytes {extent}/{len(DATA)}")
    assert get(Range="bytes=10-19").data == DATA[10:20]


def test_a_rule_picks_its_requests_and_its_byte(hub, get):
    rule = hub.fail(faults.flip(), at=50, after=1, times=1, path="*.bin")
    bodies = [get(Range=f"bytes={start}-99").data for start in (60, 40, 40, 40)]
    flipped = DATA[40:50] + bytes([DATA[50] ^ 255]) + DATA[51:100]
    assert bodies == [DATA[60:100], DATA[40:100], flipped, DATA[40:100]]
    assert rule.hits == 1
    hub.fail(faults.gzip())
    assert gzip.decompress(get().data) == DATA


def test_a_body_can_drop_or_stall(hub, get):
    hub.fail(faults.drop(), at=1234)
    with pytest.raises(urllib3.exceptions.ProtocolError):
        get()
    assert hub.sent() == 1234
    hub.fail(faults.stall())
    with pytest.raises(urllib3.exceptions.ReadTimeoutError):
        request("GET", hub.plain_url("org/name") + "/w.bin", timeout=0.2)


def test_the_gate_holds_at_an_exact_byte(hub, get):
    hub.hold_after(150_000)
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(get) for _ in range(2)]
        assert hub.held.wait(30)
        assert hub.sent() == 150_000
        hub.release()
    assert [reply.result().data for reply in replies] == [DATA, DATA]


def test_down_drops_connections_and_leaves_no_thread(hub, get):
    hub.hold_after(10)
    earlier = set(threading.enumerate())
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(get)
        assert hub.held.wait(30)
        hub.down()
    assert isinstance(reply.exception(), urllib3.exceptions.ProtocolError)
    assert not [it for it in set(threading.enumerate()) - earlier if "(_serve)" in it.name]
    with pytest.raises(urllib3.exceptions.NewConnectionError):
        get()
    hub.up()
    hub.release()
    assert get().data == DATA


def test_links_expire(hub, get):
    hub.redirect = True
    link = get().headers["Location"]
    assert get(link).data == DATA
    hub.expire_links()
    assert get(link).status == 403
    assert get(get().headers["Location"]).data == DATA


def test_the_plain_server_follows_the_branch(hub, get):
    url = hub.plain_url("org/name") + "/w.bin"
    before = get(url).headers
    pins = [{"If-Match": before["ETag"]}, {"If-Unmodified-Since": before["Last-Modified"]}]
    assert [get(url, **pin).status for pin in pins] == [200, 200]
    hub.add("org/name", {"w.bin": DATA[::-1]})
    assert [get(url, **pin).status for pin in pins] == [412, 412]


def test_nginx_serves_and_counts(nginx):
    url = nginx.put({"w.bin": DATA}, "model") + "/w.bin"
    first = request("GET", url, headers={"Range": "bytes=10-19"})
    assert (first.data, nginx.sent(".bin")) == (DATA[10:20], 10)
    nginx.put({"w.bin": DATA[::-1]}, "model")
    assert request("GET", url, headers={"If-Match": first.headers["ETag"]}).status == 412


def test_huggingface_hub_downloads_from_nginx(tmp_path):
    with servers.NginxHub(tmp_path / "nginx") as server:
        commit = server.add("org/name", FILES)
        assert download(endpoint=server.url) == FILES
        assert request("GET", f"{server.url}/api/models/org/name").json()["sha"] == commit


def test_nginx_speaks_tls(tmp_path):
    with (
        servers.Nginx(tmp_path / "nginx", tls=True) as server,
        urllib3.PoolManager(ca_certs=server.env["SSL_CERT_FILE"]) as pool,
    ):
        assert pool.request("GET", server.put({"w.bin": DATA}) + "/w.bin").data == DATA
        assert server.sent() == len(DATA)


@pytest.mark.parametrize("name", ["minio", "gcs", "azure"])
def test_a_bucket_can_be_read_from_the_environment_alone(name, request):
    from obstore.exceptions import PreconditionError
    from obstore.store import from_url

    bucket = request.getfixturevalue(name)
    url = bucket.put({"a b.bin": DATA, "empty": b""}, "model")
    assert (bucket.get("model/a b.bin"), bucket.get("model/empty")) == (DATA, b"")
    store = from_url(url, client_options={"allow_http": True})
    assert bytes(store.get_range("a b.bin", start=10, end=20)) == DATA[10:20]
    store.put("sub/c.json", b"{}")
    listed = store.list_with_delimiter()
    assert [row["path"] for row in listed["objects"]] == ["a b.bin", "empty"]
    assert listed["common_prefixes"] == ["sub"]
    before = store.head("a b.bin")
    assert before["size"] == len(DATA)
    bucket.put({"a b.bin": DATA[::-1]}, "model")
    with pytest.raises(PreconditionError):
        store.get("a b.bin", options={"if_match": before["e_tag"]})


def test_tests_are_isolated(tmp_path, nowhere):
    for name in ("HOME", "HF_HOME", "PREHEAT_CACHE", "AWS_CONFIG_FILE"):
        assert os.environ[name].startswith(str(tmp_path))
    assert huggingface_hub.HfApi().endpoint == os.environ["HF_ENDPOINT"] == nowhere


def test_the_oracles_read_the_models():
    tensors = models.llama_tensors(dtype="BF16")
    models.assert_same(models.reference(models.llama(shards=3, dtype="BF16")), tensors)
    parts = models.gguf_llama(split=3, alignment=4096)
    assert len(parts) == 3
    models.assert_same(models.reference(parts), models.reference(models.gguf_llama()))


def test_assert_same_compares_bits():
    import torch

    zero = np.zeros(2, np.float32)
    models.assert_same(torch.zeros(2), zero)
    for other in (-zero, zero.view(np.int32), zero.reshape(1, 2)):
        with pytest.raises(AssertionError):
            models.assert_same(other, zero)
