"""A name means one thing: what a server owns is `preheat://`, and never comes from the hub."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import preheat
from preheat import PreheatWarning
from tests.server.helpers import add, llama, serve, size_of
from tests.server.proxy import Proxy
from tests.server.test_api import call, stage
from tests.support import models
from tests.support.models import assert_same, reference

__all__ = ["serve"]
pytestmark = pytest.mark.filterwarnings("ignore::preheat.PreheatWarning")

RELEASED = Path(__file__).with_name("released")
"""A client's store and its server's, which have an alias and an upload under `hf://`."""


class Owner:
    """A server with the alias `acme/files` and the upload `team/tuned`. The hub has both names."""

    def __init__(self, hub, serve, *flags):
        self.hub = hub
        self.files = {"acme/files": llama(shards=2), "team/tuned": llama()}
        self.strangers = llama()
        for repo in (*self.files, "Team/Tuned", "ACME/files", "acme/absent"):
            hub.add(repo, self.strangers)
        folder = hub.plain_url(add(hub, self.files["acme/files"])).removesuffix("files")
        self.server = serve("--alias", f"acme={folder}", *flags, PREHEAT_WRITE_TOKEN="write")
        staged = stage(self.server, self.files["team/tuned"])
        replies = [
            call(self.server, "POST", "models", json={"source": f"{it}team/tuned", "files": staged})
            for it in ("preheat://", "hf://")
        ]
        self.statuses = [reply.status for reply in replies]

    def asked_the_hub(self):
        return [r.path for r in self.hub.requests if not r.path.startswith("/plain/")]


@pytest.fixture
def owner(hub, serve, monkeypatch):
    owner = Owner(hub, serve)
    monkeypatch.setenv("PREHEAT_SERVERS", owner.server.url)
    return owner


def load(source, **options):
    return preheat.load(source, framework="numpy", **options)


def test_with_its_server_down_a_name_never_leads_to_the_hub(owner, tmp_path):
    alias, upload = (f"preheat://{repo}" for repo in owner.files)
    assert_same(load(alias), reference(owner.files["acme/files"]))
    assert load(upload, layers=1)
    owner.server.kill()
    with pytest.warns(PreheatWarning, match=f"Using the cached {alias}"):
        assert_same(load(alias), reference(owner.files["acme/files"]))
    with pytest.raises(preheat.OriginError, match=f"no answer from {owner.server.url}"):
        load(upload)
    with pytest.raises(preheat.OriginError, match=f"no answer from {owner.server.url}"):
        preheat.Cache(tmp_path / "cold").pull(alias)
    with pytest.raises(preheat.OriginError, match="Set PREHEAT_SERVERS"):
        preheat.Cache(tmp_path / "cold", servers=()).pull(alias)
    for repo in (*owner.files, "Team/Tuned"):
        with pytest.raises(preheat.UsageError, match=f"Write preheat://{repo}"):
            load(repo)
    assert owner.asked_the_hub() == []

    owner.server.start()  # it is asked at once, though a server that has failed would rest
    assert_same(load(upload), reference(owner.files["team/tuned"]))


def test_the_hubs_scheme_for_a_servers_name_gives_the_new_source(owner):
    names = ["acme/files@main/sub:fp16", "ACME/files", "acme/absent", "Team/Tuned"]
    for _ in ("up", "down"):
        for name in names:
            with pytest.raises(preheat.UsageError, match=f"Write preheat://{name}$"):
                load(f"hf://{name}")
        owner.server.kill()
    assert owner.asked_the_hub() == []
    cache = preheat.Cache(servers=())
    assert_same(cache.load("acme/files", framework="numpy"), reference(owner.strangers))


@pytest.mark.parametrize("token", ["", "wrong"])
def test_a_client_that_is_denied_does_not_go_to_the_hub(owner, monkeypatch, token):
    owner.server.stop()
    owner.server.env["PREHEAT_TOKEN"] = "secret"
    owner.server.start()
    monkeypatch.setenv("PREHEAT_TOKEN", token)
    cache = preheat.Cache()
    for name in (*owner.files, "ACME/absent", "Team/absent"):  # which exist is not told
        with pytest.raises(preheat.AccessError, match=r"PREHEAT_TOKEN.*may be its own model"):
            cache.load(f"hf://{name}")
    assert owner.asked_the_hub() == []
    other = add(owner.hub, owner.strangers)
    assert_same(cache.load(other, framework="numpy"), reference(owner.strangers))


def test_an_upload_is_found_among_servers_that_lack_it(owner, serve):
    urls = [server.url for server in (*serve.many(2), owner.server)]
    cache, want = preheat.Cache(servers=urls), reference(owner.files["team/tuned"])
    assert_same(cache.load("preheat://team/tuned", framework="numpy"), want)
    for _ in ("up", "down"):
        with pytest.raises(preheat.UsageError, match="Write preheat://team/tuned"):
            cache.load("hf://team/tuned")
        owner.server.kill()


def test_a_removed_upload_gives_its_name_back(owner):
    with pytest.raises(preheat.UsageError):
        load("hf://team/tuned")
    assert call(owner.server, "DELETE", "models", source="hf://team/tuned").status == 409
    assert call(owner.server, "DELETE", "models", source="preheat://team/tuned").status == 200
    with pytest.raises(preheat.NotFoundError, match="Nothing has been pushed"):
        load("preheat://team/tuned")
    for _ in ("up", "down"):
        assert_same(load("hf://team/tuned"), reference(owner.strangers))
        owner.server.kill()


def test_the_api_takes_the_new_source_and_stock_clients_their_urls(hub, serve):
    owner = Owner(hub, serve, "--public", "team/*")
    server = owner.server
    assert owner.statuses == [201, 400]
    for repo, files in (*owner.files.items(), ("TEAM/Tuned", owner.files["team/tuned"])):
        path = max(files, key=lambda path: len(files[path]))
        assert server.get(f"/{repo}/resolve/main/{path}").data == files[path]
        for route in ("snapshot", "file", "manifest", "layer"):
            asked = {"path": path, "layer": 0}
            assert call(server, "GET", route, source=f"preheat://{repo}", **asked).status == 200
            reply = call(server, "GET", route, source=f"hf://{repo}", **asked)
            assert (reply.status, f"preheat://{repo}" in reply.json()["error"]) == (409, True)
        assert call(server, "POST", "preloads", json={"source": f"hf://{repo}"}).status == 409
        # A refusal would send this client to the hub.
        unversioned = {"source": f"hf://{repo}", "path": path, "headers": {"User-Agent": "preheat"}}
        assert call(server, "GET", "file", **unversioned).data == files[path]
    listed = {model["source"] for model in server.get("/v1/models").json()["models"]}
    assert listed == {f"preheat://{repo}" for repo in owner.files}
    page = {"Origin": "http://page.test"}
    replies = [server.get(f"/{it}/resolve/main/config.json", headers=page) for it in owner.files]
    assert [reply.status for reply in replies] == [403, 200]
    assert owner.asked_the_hub() == []


def test_the_commands_take_the_new_source(owner, cli, tmp_path):
    source, files = "preheat://team/tuned", owner.files["team/tuned"]
    (plan := tmp_path / "plan.yaml").write_text(f"models:\n  - {source}\n")
    cli("preload", plan, check=True)
    assert models.read(Path(cli("pull", source, check=True).stdout.strip())) == files
    done = cli("preload", "preheat://team/*")
    assert (bool(done.returncode), "Name each model" in done.stdout + done.stderr) == (True, True)
    cli("pin", source, check=True)
    [model] = json.loads(cli("ls", source, "--json", check=True).stdout)
    assert (model["source"], model["pinned"], model["complete"]) == (source, True, True)
    cache = preheat.Cache()
    pinned = f"{source}@{model['revision']}/model.safetensors"
    assert_same(reference(cache.export(pinned, tmp_path / "out")), reference(files))
    done = cli("unpin", "hf://team/tuned")
    assert (done.returncode, f"Write {source}" in done.stderr) == (2, True)
    cli("unpin", source, check=True)
    assert cache.remove(source) >= size_of(files)
    assert owner.asked_the_hub() == []


def test_a_server_that_spoils_its_own_model_is_an_error(owner):
    with Proxy(owner.server) as proxy:
        proxy.mode = "flip"
        cache = preheat.Cache(servers=proxy.url)
        with pytest.raises(preheat.Error):
            cache.load("preheat://team/tuned", framework="numpy")
        proxy.mode = "clean"
        got = cache.load("preheat://team/tuned", framework="numpy")
    assert_same(got, reference(owner.files["team/tuned"]))
    assert owner.asked_the_hub() == []


def released(seed):
    start = np.arange(16, dtype=np.float32) + 1000 * seed
    return {f"model.layers.{layer}.weight": start + 100 * layer for layer in range(2)}


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_store_that_has_them_under_the_hubs_scheme_opens_whole(hub, tmp_path, side):
    cache = preheat.Cache(shutil.copytree(RELEASED / side, tmp_path / side), offline=True)
    sources = ["preheat://Team/Tuned", "preheat://acme/files"]
    before = sorted((m.source, m.revision, m.complete, m.pinned, m.path) for m in cache.list())
    assert [row[:1] + row[2:4] for row in before] == [
        (sources[0], True, side == "server"),
        (sources[1], True, False),
    ]
    for seed, (source, revision, *_) in zip((1, 0), before, strict=True):
        with pytest.raises(preheat.UsageError, match=f"Write {source}"):
            preheat.Cache(cache.path).load(source.replace("preheat", "hf"))
        for form in (source, f"{source}@{revision}"):
            assert_same(cache.load(form, framework="numpy"), released(seed))
    assert (
        sorted((m.source, m.revision, m.complete, m.pinned, m.path) for m in cache.list()) == before
    )
    assert all(result.ok for result in cache.verify())
    assert str(cache.pull(sources[1])) == before[1][-1] or side == "server"
    assert hub.requests == []

    cache.remove(sources[1])
    hub.add("acme/files", files := llama())
    assert_same(preheat.Cache(cache.path).load("acme/files", framework="np"), reference(files))


def test_a_server_goes_on_serving_such_a_store(hub, serve, tmp_path, nowhere, cli):
    folder = shutil.copytree(RELEASED / "server", tmp_path / "kept")
    cli("prune", env={"PREHEAT_CACHE": folder}, check=True)
    server = serve("--alias", f"acme={nowhere}/", PREHEAT_CACHE=folder)
    for seed, repo in enumerate(["acme/files", "team/tuned"]):
        data = server.get(f"/{repo}/resolve/main/model.safetensors").data
        assert_same(reference({"model.safetensors": data}), released(seed))
        got = preheat.Cache(servers=server.url).load(f"preheat://{repo}", framework="numpy")
        assert_same(got, released(seed))
    wanted = {wish["source"] for wish in server.get("/v1/demand").json()["demand"]}
    assert wanted == {"preheat://acme/files", "preheat://Team/Tuned"}
    assert hub.requests == []


@pytest.mark.timeout(50)  # two that wait for each other's claims go on after a minute
@pytest.mark.parametrize("setting", ["PREHEAT_SERVERS", "HF_ENDPOINT"])
def test_a_server_and_its_client_share_one_cache(hub, serve, cli, setting):
    repo = add(hub, files := llama(width=512, shards=2))
    server = serve(PREHEAT_CACHE=(cache := os.environ["PREHEAT_CACHE"]))
    done = cli("pull", repo, env={setting: server.url}, check=True)
    assert (models.read(Path(done.stdout.strip())), "warning" in done.stderr) == (files, False)
    assert size_of(files) <= server.metric("preheat_origin_bytes_total")
    assert hub.sent() <= 1.05 * size_of(files)
    sizes = {(it := path.stat()).st_ino: it.st_blocks * 512 for path in Path(cache).rglob("*")}
    assert sum(sizes.values()) < 1.1 * size_of(files)
