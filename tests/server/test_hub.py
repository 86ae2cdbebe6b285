"""The hub's protocol, with real clients where they can be had."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import set_env
from tests.server.helpers import (
    add,
    download_together,
    downloaded,
    llama,
    serve,
    shared_server,
    size_of,
    stock_env,
    together,
    until,
)
from tests.support import faults, models, tools
from tests.support.repos import git_id

__all__ = ["serve"]
pair, hub, server = shared_server()


@pytest.fixture
def stock(server, monkeypatch):
    """huggingface_hub, in this process, pointed at the server."""
    import huggingface_hub

    set_env(monkeypatch, {"HF_ENDPOINT": server.url})
    return huggingface_hub


def test_huggingface_hub_cold_and_warm(hub, server, stock, tmp_path):
    hub.redirect, hub.page_size = True, 2
    files = llama(shards=3) | {"empty.txt": b"", "notes/a b+ü%20.md": b"odd", "x.bin": b"x" * 300}
    repo = add(hub, files)
    api = stock.HfApi(server.url)
    assert downloaded(Path(api.snapshot_download(repo, cache_dir=tmp_path / "cold"))) == files
    hub.reset()
    assert downloaded(Path(api.snapshot_download(repo, cache_dir=tmp_path / "warm"))) == files
    assert not [request for request in hub.requests if request.file]


def test_hf_download_cold_and_warm(hub, server, tmp_path):
    repo = add(hub, files := llama(shards=2))
    for run in ("cold", "warm"):
        hub.reset()
        command = [Path(sys.executable).with_name("hf"), "download", repo, "--local-dir", run]
        subprocess.run(
            command, env=stock_env(server, tmp_path / f"{run}-home"), cwd=tmp_path, check=True
        )
        assert downloaded(tmp_path / run) == files
        assert bool(hub.sent(".safetensors")) == (run == "cold")


@pytest.mark.filterwarnings("ignore")
def test_sharded_from_pretrained_cold_and_warm(hub, server, stock, tmp_path):
    from transformers import AutoModelForCausalLM

    repo = add(hub, files := llama(shards=3))
    for run in ("cold", "warm"):
        hub.reset()
        model = AutoModelForCausalLM.from_pretrained(repo, cache_dir=tmp_path / run)
        models.assert_same(model.state_dict(), models.reference(files))
        assert bool(hub.sent(".safetensors")) == (run == "cold")


def test_eight_clients_cost_the_origin_one_download(hub, server, tmp_path):
    repo = add(hub, files := llama(width=384, shards=3))
    hub.link_rate = 30e6
    assert download_together([server] * 8, repo, tmp_path) == [files] * 8
    assert hub.sent() <= 1.05 * size_of(files)


def test_exo_gets_a_listing_true_hashes_and_resumes(hub, server):
    hub.page_size = 1
    repo = add(hub, files := llama(shards=2))
    listing = server.get(f"/api/models/{repo}/tree/main?recursive=true")
    assert "Link" not in listing.headers
    assert {row["path"]: row["size"] for row in listing.json()} == {
        p: len(d) for p, d in files.items()
    }
    for path, data in files.items():
        url = f"/{repo}/resolve/main/{path}"
        head = server.request("HEAD", url).headers
        true_hash = git_id(data) if path.endswith(".json") else hashlib.sha256(data).hexdigest()
        assert (head["ETag"], int(head["Content-Length"])) == (f'"{true_hash}"', len(data))
        assert "X-Xet-Hash" not in head
        rest = server.get(url, headers={"Range": "bytes=100-"})
        assert (rest.status, rest.data) == (206, data[100:])


def test_llama_cpp_requests(hub, server):
    files = models.gguf_llama(seed=7, name="tiny-Q8_0")
    commit = hub.add("org/tiny-GGUF", files | models.gguf_llama(name="tiny-F32", quant="F32"))
    [main] = server.get("/api/models/org/tiny-GGUF/refs").json()["branches"]
    assert (main["name"], main["targetCommit"]) == ("main", commit)
    rows = server.get(f"/api/models/org/tiny-GGUF/tree/{commit}?recursive=true").json()
    [row] = [row for row in rows if "Q8_0" in row["path"]]
    url = f"/org/tiny-GGUF/resolve/{commit}/{row['path']}"
    assert server.request("HEAD", url).headers["Accept-Ranges"] == "bytes"
    assert hashlib.sha256(server.get(url).data).hexdigest() == row["lfs"]["oid"]
    assert not hub.sent("F32.gguf")


def test_the_real_llama_cpp_downloads_through_it(hub, serve, tmp_path):
    server = serve(PREHEAT_TOKEN=(token := "hf_" + "aZ09" * 10), limits={"sender._INTERIM": 0.1})
    hub.fail(faults.stall(0, seconds=0.5))  # so that it is sent interim replies
    files = models.gguf_llama(seed=8, name="real-Q8_0")
    hub.add("org/real-GGUF", files)
    command = [tools.require("llama-completion"), "-hf", "org/real-GGUF:Q8_0", "-n", "1", "-p", "a"]
    env = stock_env(server, tmp_path / "hf", LLAMA_CACHE=str(tmp_path / "llama"), HF_TOKEN=token)
    # It then fails to run a model that has no tokenizer.
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    found = [path.read_bytes() for path in tmp_path.rglob("real-Q8_0.gguf")]
    assert found == [files["real-Q8_0.gguf"]], done.stderr


@pytest.mark.parametrize(
    ("header", "status", "part"),
    [
        ("bytes=0-9", 206, slice(0, 10)),
        ("bytes=5000-", 206, slice(5000, None)),
        ("bytes=-7", 206, slice(-7, None)),
        ("bytes=4194300-4194309", 206, slice(4194300, 4194310)),
        ("bytes=9-99999999", 206, slice(9, None)),
        ("lines=1-2", 200, slice(None)),
    ],
)
def test_ranges_cold_and_warm(hub, server, header, status, part):
    repo = add(hub, {"data.bin": (data := os.urandom(4_500_000))})
    for _ in range(2):
        reply = server.get(f"/{repo}/resolve/main/data.bin", headers={"Range": header})
        assert (reply.status, reply.data == data[part]) == (status, True)


def test_conditions(hub, server):
    url = f"/{add(hub, {'a.bin': b'0123456789'})}/resolve/main/a.bin"
    etag = server.get(url).headers["ETag"]
    assert server.get(url, headers={"If-None-Match": etag}).status == 304
    assert server.get(url, headers={"Range": "bytes=8-", "If-Range": etag}).data == b"89"
    assert server.get(url, headers={"Range": "bytes=8-", "If-Range": '"old"'}).status == 200
    for ranges in ("10-", "0-1,5-6", "9-3", "-0", "-", "x"):
        past = server.get(url, headers={"Range": f"bytes={ranges}"})
        assert (past.status, past.headers["Content-Range"]) == (416, "bytes */10")


def test_errors_are_the_hubs_own(hub, server, stock):
    repo, gated = add(hub, llama()), add(hub, llama(), gated="hf_secret")
    download, errors = stock.HfApi(server.url).hf_hub_download, stock.errors
    with pytest.raises(errors.RepositoryNotFoundError):
        download("org/absent", "config.json")
    with pytest.raises(errors.RevisionNotFoundError):
        download(repo, "config.json", revision="absent")
    with pytest.raises(errors.EntryNotFoundError):
        download(repo, "absent.json")
    with pytest.raises(errors.GatedRepoError, match="Log in on the server"):
        download(gated, "model.safetensors", token="hf_secret")
    assert not [request for request in hub.requests if "Authorization" in request.headers]


def test_the_api_of_huggingface_hub(hub, server, stock):
    files = llama() | {"sub/deep/file.txt": b"text"}
    commit = hub.add("solo", files, "refs/pr/1")
    api, at = stock.HfApi(server.url), {"revision": "refs/pr/1"}
    info = api.model_info("solo", files_metadata=True, **at)
    assert (info.sha, {s.rfilename: s.size for s in info.siblings}) == (
        commit,
        {path: len(data) for path, data in files.items()},
    )
    assert [row.path for row in api.list_repo_tree("solo", "sub", **at)] == ["sub/deep"]
    [row] = api.get_paths_info("solo", ["model.safetensors", "absent"], **at)
    assert row.lfs.sha256 == hashlib.sha256(files["model.safetensors"]).hexdigest()


def test_a_new_commit_is_seen_soon_and_the_old_one_stays(hub, server):
    old = hub.add("org/moving", {"a.bin": b"old"})
    assert server.get("/org/moving/resolve/main/a.bin").data == b"old"
    new = hub.add("org/moving", {"a.bin": b"new"})
    until(lambda: server.get("/api/models/org/moving/revision/main").json()["sha"] == new)
    assert server.get("/org/moving/resolve/main/a.bin").data == b"new"
    assert server.get(f"/org/moving/resolve/{old}/a.bin").data == b"old"


def test_it_streams_while_it_fills(hub, server):
    repo = add(hub, {"data.bin": (data := os.urandom(9 << 20))})
    hub.fail(faults.stall(), at=(8 << 20) + 5)
    reply = server.get(f"/{repo}/resolve/main/data.bin", preload_content=False)
    assert reply.read(7 << 20) == data[: 7 << 20]
    assert server.metric("preheat_transfers") == 1
    assert "data.bin" in server.get("/").data.decode()
    reply.close()


def test_webllm_shards_and_many_readers(hub, server):
    files = models.mlc_files(models.llama_tensors(seed=3))
    repo = add(hub, files)
    paths = list(files) * 10
    bodies = together(lambda path: server.get(f"/{repo}/resolve/main/{path}").data, paths)
    assert bodies == [files[path] for path in paths]
    assert hub.sent(".bin") == size_of({p: d for p, d in files.items() if p.endswith(".bin")})
