"""The versioned API, and aliases."""

import hashlib
import os
import subprocess
import sys
from urllib.parse import urlencode

import numpy as np
import pytest
import safetensors.numpy
from blake3 import blake3

import preheat
from preheat._formats import parse_manifest
from tests.server.helpers import add, download_together, llama, serve, shared_server, until
from tests.support import models

__all__ = ["serve"]
pair, hub, server = shared_server(PREHEAT_WRITE_TOKEN="write")


def call(server, method, route, *, body=None, json=None, headers=(), **query):
    path = f"/v1/{route}?{urlencode(query)}"
    return server.request(method, path, token="write", body=body, json=json, headers=headers)


def stage(server, files):
    replies = [call(server, "PUT", "uploads", path=path, body=data) for path, data in files.items()]
    assert {reply.status for reply in replies} == {201}
    return [reply.json() for reply in replies]


def listed(server):
    return {model["source"]: model for model in server.get("/v1/models").json()["models"]}


def load(server, source, **options):
    return preheat.Cache(servers=server.url).load(source, framework="numpy", **options)


def test_a_manifest_has_the_digests_of_what_is_here(hub, server):
    repo = add(hub, files := llama())
    data, asked = (
        files["model.safetensors"],
        {"source": f"hf://{repo}", "path": "model.safetensors"},
    )
    part = call(server, "GET", "file", headers={"Range": "bytes=200000-200099"}, **asked)
    assert (part.status, part.data) == (206, data[200_000:200_100])

    def manifest():
        return parse_manifest("manifest", call(server, "GET", "manifest", **asked).data)

    assert [block.level for block in manifest().blocks] == [0, 0]
    call(server, "GET", "file", headers={"Range": "bytes=100-"}, **asked)
    until(lambda: {block.level for block in manifest().blocks} == {1})
    whole = manifest()
    assert whole.sha256 == hashlib.sha256(data).hexdigest()
    assert sum(block.size for block in whole.blocks) == len(data)
    assert all(b.digest == blake3(data[b.offset :][: b.size]).digest() for b in whole.blocks)


def test_one_layer_as_safetensors(hub, server):
    repo = add(hub, files := llama(shards=5))
    for _ in ("cold", "warm"):
        reply = call(server, "GET", "layer", source=f"hf://{repo}", layer=2)
        want = models.layers_of(models.reference(files), [2])
        models.assert_same(safetensors.numpy.load(reply.data), want)
    assert listed(server)[f"hf://{repo}"]["layers"] == [2]
    for layer in (99, "-1", "two"):
        assert call(server, "GET", "layer", source=f"hf://{repo}", layer=layer).status in (400, 404)


def test_an_upload_is_seen_only_once_it_is_whole_and_checked(hub, server):
    files, name = llama(shards=2) | {"empty": b""}, "preheat://team/tuned"
    staged = stage(server, files)
    lacking = [file for file in staged if "00002-of" not in file["path"]]
    unknown = [
        *lacking,
        {"path": "model-00002-of-00002.safetensors", "size": 9, "sha256": "0" * 64},
    ]
    for wrong, status in ((lacking, 422), (unknown, 400), (staged * 2, 400), ([], 400)):
        assert (
            call(server, "POST", "models", json={"source": name, "files": wrong}).status == status
        )
        assert server.get("/api/models/team/tuned").status == 404
    pinned = call(server, "POST", "models", json={"source": name, "files": staged}).json()["source"]
    assert {p: server.get(f"/team/tuned/resolve/main/{p}").data for p in files} == files
    models.assert_same(load(server, pinned), models.reference(files))
    assert listed(server)[name]["pinned"]

    assert call(server, "DELETE", "models", source=name).json()["freed"] > 500_000
    assert name not in listed(server)
    assert server.get("/team/tuned/resolve/main/config.json").status == 404


def test_removal_frees_an_uploads_name_even_if_its_files_are_gone(hub, server):
    repo = add(hub, llama() | {"from": b"the hub"})
    name = f"preheat://{repo}"
    call(server, "POST", "models", json={"source": name, "files": stage(server, llama())})
    for command in (["unpin"], ["rm", "--yes"]):
        line = [sys.executable, "-m", "preheat", *command, name]
        subprocess.run(line, env=os.environ | {"PREHEAT_CACHE": str(server.cache)}, check=True)
    assert call(server, "DELETE", "models", source=name).status == 404
    assert call(server, "GET", "file", source=f"hf://{repo}", path="from").data == b"the hub"


def test_a_layer_of_another_stack_is_no_demand_for_the_main_stacks(hub, server):
    tower = {f"vision.blocks.{n}.weight": np.full(8, n, np.float32) for n in range(2)}
    source = f"hf://{add(hub, models.checkpoint(models.llama_tensors(seed=7) | tower))}"
    reply = call(server, "GET", "layer", source=source, layer=1, stack="vision.blocks")
    assert list(safetensors.numpy.load(reply.data)) == ["vision.blocks.1.weight"]
    wishes = server.get("/v1/demand").json()["demand"]
    assert [wish["layers"] for wish in wishes if wish["source"] == source] == [[[-1, 0]]]


def test_uploads_that_are_refused(hub, server):
    weights = llama()["model.safetensors"]
    for status, request in (
        (422, {"path": "a.safetensors", "body": weights[:-1]}),
        (422, {"path": "a.safetensors", "body": b""}),
        (422, {"path": "a.safetensors", "body": weights, "sha256": "0" * 64}),
        (400, {"path": "../a.json", "body": b"{}"}),
        (411, {"path": "a.json", "body": iter([b"{}"])}),
        (413, {"path": "a.bin", "headers": {"Content-Length": str(10**12), "Connection": "close"}}),
    ):
        assert call(server, "PUT", "uploads", **request).status == status
    assert call(server, "POST", "models", body=b"{not json").status == 400
    assert not list(server.cache.glob(".*"))


@pytest.mark.parametrize("path", ["model.safetensors", "extra/b.safetensors", "c.gguf"])
def test_a_file_staged_under_another_name_is_checked_too(hub, server, path):
    [junk] = stage(server, {"notes.txt": b"not weights at all"})
    files = [*(it for it in stage(server, llama()) if it["path"] != path), junk | {"path": path}]
    reply = call(
        server, "POST", "models", json={"source": "preheat://team/renamed", "files": files}
    )
    assert reply.status == 422
    assert "preheat://team/renamed" not in listed(server)


def test_a_model_is_uploaded_a_layer_at_a_time(hub, server):
    name, tensors = "preheat://team/layered", models.llama_tensors(layers=2, seed=5)

    def put(number, tensors):
        body = models.safetensors_bytes(tensors)
        return call(server, "PUT", "layer", source=name, layer=number, body=body).status

    outside = {k: v for k, v in tensors.items() if "layers" not in k}
    files = stage(server, models.checkpoint(outside))
    assert call(server, "POST", "models", json={"source": name, "files": files}).status == 201
    assert [put(n, models.layers_of(tensors, [n])) for n in (0, 1)] == [201, 201]
    models.assert_same(load(server, name), tensors)

    retrained = models.layers_of(models.llama_tensors(layers=2, seed=6), [1])
    assert (put(0, retrained), put(1, retrained)) == (422, 201)
    models.assert_same(load(server, name), tensors | retrained)

    files = stage(server, models.checkpoint(tensors))
    call(server, "POST", "models", json={"source": name, "files": files})
    assert put(1, retrained) == 400


def test_preloads_and_removal(hub, server):
    source = f"hf://{add(hub, llama(shards=2))}"

    def outcome(**asked):
        route = f"preloads/{call(server, 'POST', 'preloads', json=asked).json()['id']}"
        until(lambda: call(server, "GET", route).json()["state"] != "running")
        return call(server, "GET", route).json()

    assert outcome(source=source, layers="1:3")["state"] == "done"
    assert listed(server)[source]["layers"] == [1, 2]
    assert "not found" in outcome(source="hf://org/absent")["error"]
    hub.hold_after(0)
    job = call(server, "POST", "preloads", json={"source": source}).json()
    assert call(server, "DELETE", f"preloads/{job['id']}").json()["state"] == "cancelled"
    assert [call(server, "DELETE", "models", source=source).status for _ in "12"] == [200, 404]


def test_a_plan_is_preloaded(hub, serve, tmp_path):
    source = f"hf://{add(hub, llama())}"
    (plan := tmp_path / "plan.yaml").write_text(f"models:\n  - {source}\n")
    server = serve("--plan", plan)
    until(lambda: f"preload source={source}" in server.log)
    assert listed(server)[source]["complete"]


def test_a_bucket_by_its_alias_and_by_its_url(hub, minio, serve, tmp_path, monkeypatch, nowhere):
    url = minio.put(files := llama(shards=2), "models/tiny")
    minio.put(other := llama(), "models/other")
    server = serve("--alias", f"acme={minio.url}/models/")
    assert download_together([server], "acme/tiny", tmp_path) == [files]
    rows = server.get("/api/models/acme/tiny/tree/main").json()
    hashes = {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}
    assert {row["path"]: row["lfs"]["oid"] for row in rows} == hashes

    # Cold: no hash is claimed in the listing, and HEAD learns the true one.
    assert {row["oid"] for row in server.get("/api/models/acme/other/tree/main").json()} == {""}
    etag = server.request("HEAD", "/acme/other/resolve/main/model.safetensors").headers["ETag"]
    assert etag == f'"{hashlib.sha256(other["model.safetensors"]).hexdigest()}"'
    assert server.get("/api/models/acme/absent").headers["X-Error-Code"] == "RepoNotFound"
    assert (
        server.get("/api/models/acme/tiny/revision/v2").headers["X-Error-Code"]
        == "RevisionNotFound"
    )

    fetched = server.metric("preheat_origin_bytes_total")
    with monkeypatch.context() as patch:
        for name in [name for name in minio.server.env if "ENDPOINT" in name]:
            patch.setenv(name, nowhere)
        for number, source in enumerate((url, "preheat://acme/tiny")):
            patch.setenv("PREHEAT_CACHE", str(tmp_path / f"client{number}"))
            models.assert_same(load(server, source), models.reference(files))
    assert server.metric("preheat_origin_bytes_total") == fetched

    before = server.get("/api/models/acme/tiny").json()["sha"]
    minio.put({"config.json": b"{}"}, "models/tiny")
    assert server.get("/api/models/acme/tiny").json()["sha"] != before
    assert server.get("/acme/tiny/resolve/main/config.json").data == b"{}"


@pytest.mark.parametrize("route", ["snapshot", "file", "manifest", "layer"])
def test_a_missing_parameter_is_named(server, route):
    reply = call(server, "GET", route)
    assert (reply.status, "`source`" in reply.json()["error"]) == (400, True)
