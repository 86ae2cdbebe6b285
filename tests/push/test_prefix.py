"""Revisions in a bucket or a folder."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import preheat
from preheat._cache.files.pushing.to_prefix import PrefixTarget
from preheat._http import connections
from tests.push.helpers import listed, new_node, pulled, to, version
from tests.server.helpers import together
from tests.support import models
from tests.support.models import assert_same

MIB = 1 << 20


def sent_by(run, *arguments):
    return run("push", *arguments, "--json").json["sent"]


def large(seed=0):
    random = np.random.default_rng(seed)
    return {f"layers.{n}.w": random.integers(256, size=4 * MIB, dtype=np.uint8) for n in range(4)}


@pytest.fixture
def requests(monkeypatch):
    """Each request's method and URL. `requests.fail` may raise for one."""

    class Requests(list):
        def fail(self, method, url):
            pass

    made, real = Requests(), connections.exchange

    def exchange(method, url, *arguments, **options):
        made.fail(method, url)
        made.append((method, url))
        return real(method, url, *arguments, **options)

    monkeypatch.setattr(connections, "exchange", exchange)
    return made


def test_a_revision_is_a_folder_of_plain_files(tmp_path):
    folder, dest = version(tmp_path), tmp_path / "policy"
    revision = preheat.push(folder, dest, tag="v1").rpartition("@")[2]
    files = {f"revisions/{revision}/{path}": data for path, data in models.read(folder).items()}
    manifests = {f"{path}.preheat.json" for path in files if path.endswith(".safetensors")}
    small = {"preheat-current.json", f"revisions/{revision}.json", "revisions/tags/v1.json"}
    there = models.read(dest)
    assert there.keys() == files.keys() | manifests | small
    assert files.items() <= there.items()
    assert json.loads(there["preheat-current.json"]) == {"version": 1, "revision": revision}
    assert preheat.pull(dest) == preheat.pull(f"{dest}@v1") == dest / "revisions" / revision


def test_export_import_and_split_follow_the_pointer(tmp_path, run):
    preheat.push(folder := version(tmp_path), dest := tmp_path / "policy")
    run("export", dest, tmp_path / "out")
    run("import", dest, "--as", "hf://org/imported")
    layers = run("split", dest, tmp_path / "layers").out.strip()
    for source in (tmp_path / "out", "hf://org/imported", layers):
        got = preheat.Cache(offline=True).load(source, framework="numpy")
        assert_same(got, models.reference(folder))


def test_a_copy_of_the_whole_prefix_has_the_same_revisions(tmp_path, minio, nginx):
    folder = version(tmp_path)
    revision = preheat.push(folder, tmp_path / "policy").rpartition("@")[2]
    copies = [shutil.copytree(tmp_path / "policy", tmp_path / "copy")]
    copies += [it.put(tmp_path / "policy", "copy") for it in (minio, nginx)]
    for copy in copies:
        assert pulled(f"{copy}") == pulled(f"{copy}@{revision}") == models.read(folder)
    assert preheat.push(copies[1], f"{minio.url}/other").endswith(revision)


def test_damage_is_refused_and_a_push_mends_it(tmp_path):
    folder, dest = version(tmp_path), tmp_path / "policy"
    preheat.push(folder, dest)
    shard = min(preheat.pull(dest).glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x7f")
    os.utime(shard, (later := shard.stat().st_mtime + 1, later))
    with pytest.raises(preheat.IntegrityError):
        preheat.load(dest, framework="numpy")
    preheat.push(folder, dest)
    assert_same(preheat.load(dest, framework="numpy"), models.reference(folder))
    (dest / "preheat-current.json").write_text('{"version": 1, "revision": "../../etc"}')
    with pytest.raises(preheat.FormatError, match=r"preheat-current\.json"):
        preheat.load(dest, framework="numpy")
    preheat.push(other := version(tmp_path), dest)
    assert pulled(dest) == models.read(other)


def test_an_unchanged_pointer_costs_one_request(minio, tmp_path, requests):
    preheat.push(version(tmp_path), dest := f"{minio.url}/policy")
    (node := new_node()).pull(dest)
    requests.clear()
    node.pull(dest)
    assert [(method, url.rpartition("/")[2]) for method, url in requests] == [
        ("GET", "preheat-current.json")
    ]


def test_plain_files_give_way_to_a_push_and_keep_their_pin(minio, tmp_path, run):
    dest = minio.put(files := version(), "policy")
    with preheat.open(dest) as model:
        before = model.source
    after = preheat.push(folder := version(tmp_path), dest)
    assert "has its manifests" in run("hash", dest).err
    assert "has its manifests" in run("hash", after.replace("@", "/revisions/")).err
    minio.put({"notes.txt": b"unrelated"}, "policy")
    assert pulled(dest) == pulled(after) == models.read(folder)
    assert files.items() <= pulled(before).items()


@to("folder", "minio")
def test_plain_files_beside_revisions_are_never_passed_over(dest, tmp_path, request):
    def save(files):
        if "://" in dest:
            request.getfixturevalue("minio").put(files, "models/policy")
        else:
            models.write(files, tmp_path / "policy")
        return files

    first, other = preheat.push(version(tmp_path), dest), tmp_path / "other"
    assert preheat.push(dest, dest, tag="v1") == first
    save({"config.json": b"{}"})
    with pytest.raises(preheat.UsageError, match="have no weights"):
        preheat.push(dest, dest)
    for _ in range(2):
        files = save(version())
        with pytest.raises(preheat.UsageError, match="differ from its current revision"):
            preheat.push(dest, other)
        assert pulled(preheat.push(dest, dest)) == pulled(dest) == files
        assert pulled(preheat.push(dest, other)) == files
    assert preheat.push(first, dest) == preheat.push(f"{dest}@v1", dest) == first


def test_nor_are_they_with_tensors(tmp_path):
    dest, tensors = tmp_path / "policy", {"w": np.ones(3)}
    for config in (b"{}", b'{"step": 2}'):
        models.write({"config.json": config}, dest)
        assert pulled(preheat.push(tensors, dest, files=dest))["config.json"] == config
    models.write({"config.json": b"{}"}, dest)
    with pytest.raises(preheat.UsageError, match="differ from its current revision"):
        preheat.push(tensors, tmp_path / "other", files=dest)
    with pytest.raises(preheat.NotFoundError, match="no tag"):
        preheat.pull(f"{dest}@v9")


def test_a_prefix_whose_real_name_has_an_at_sign(minio):
    assert pulled(minio.put(files := version(), "run@2")) == files


def test_a_pipelines_parts_are_named_inside_the_revision(tmp_path):
    parts = {f"{part}/{k}": v for part in ("unet", "vae") for k, v in version().items()}
    folder = models.write(parts | {"model_index.json": b"{}"}, tmp_path / "pipeline")
    revision = preheat.push(folder, tmp_path / "m").rpartition("@")[2]
    assert pulled(tmp_path / "m") == models.read(folder)
    with pytest.raises(preheat.Error, match=f"m/revisions/{revision}/unet"):
        preheat.load(tmp_path / "m", framework="numpy")


@to("folder", "minio", "gcs", "azure")
def test_files_that_the_current_revision_has_are_not_sent(dest, tmp_path, run):
    folder = version(tmp_path, width=256)
    size = sum(map(len, models.read(folder).values()))
    assert sent_by(run, folder, dest) > size
    assert sent_by(run, folder, dest) < size * 0.001
    (folder / "config.json").write_text('{"changed": true}')
    assert sent_by(run, folder, dest, "--keep", 1) < size * 0.005
    assert pulled(dest) == models.read(folder)


@pytest.mark.usefixtures("small_parts")
def test_on_s3_only_the_parts_that_differ_are_sent(minio, tmp_path, run):
    tensors, dest = large(), f"{minio.url}/policy"
    preheat.push(models.write(models.checkpoint(tensors), tmp_path / "m"), dest)
    tensors["layers.0.w"][5] ^= 1
    assert sent_by(run, models.write(models.checkpoint(tensors), tmp_path / "m"), dest) < 6 * MIB
    assert_same(new_node().load(dest, framework="numpy"), tensors)


@to("folder", "minio", "azure")
@pytest.mark.usefixtures("small_parts")
def test_a_push_goes_on_inside_a_file(dest, tmp_path, run, monkeypatch):
    folder, real = models.write(models.checkpoint(large()), tmp_path / "m"), PrefixTarget._chunks

    def cut(*arguments):
        yield from (chunk for _, chunk in zip(range(4), real(*arguments), strict=False))
        raise preheat.OriginError("The link is down.")

    with monkeypatch.context() as patch:
        patch.setattr(PrefixTarget, "_chunks", cut)
        run("push", folder, dest, code=1)
    with pytest.raises(preheat.NotFoundError):
        pulled(dest)
    assert sent_by(run, folder, dest) < 7 * MIB
    assert pulled(dest) == models.read(folder)
    if "://" not in dest:
        assert not [*Path(dest).rglob(".*"), *Path(dest, "revisions/marks").iterdir()]


@pytest.mark.usefixtures("small_parts")
def test_an_upload_with_no_parts_is_taken_up_and_shared(minio, requests):
    def fail(method, url):
        if "partNumber" in url:
            raise preheat.AccessError("The key has expired.")

    requests.fail, tensors, dest = fail, large(), f"{minio.url}/policy"
    with pytest.raises(preheat.AccessError):
        preheat.push(tensors, dest)
    del requests.fail
    assert len(set(together(lambda _: preheat.push(tensors, dest), range(3)))) == 1
    assert_same(new_node().load(dest, framework="numpy"), tensors)


@pytest.mark.usefixtures("small_parts")
def test_keep_clears_away_a_push_that_failed(minio, tmp_path, requests):
    def fail(method, url):
        if "partNumber=3" in url:
            raise preheat.AccessError("The key has expired.")

    requests.fail, client = fail, minio.server.client
    with pytest.raises(preheat.AccessError):
        preheat.push(large(), dest := f"{minio.url}/policy", files=version(tmp_path))
    assert client.list_multipart_uploads(Bucket=minio.name)["Uploads"]
    revision = preheat.push(version(tmp_path), dest, keep=5).rpartition("@")[2]
    assert not client.list_multipart_uploads(Bucket=minio.name).get("Uploads")
    keys = [row["Key"] for row in client.list_objects_v2(Bucket=minio.name)["Contents"]]
    assert [key for key in keys if revision not in key] == ["policy/preheat-current.json"]


@to("folder", "minio")
@pytest.mark.parametrize("is_rollback", [False, True])
def test_keep_spares_what_another_push_is_writing(dest, is_rollback, tmp_path, monkeypatch):
    folder, real, waiting = version(tmp_path), PrefixTarget._put, [version(tmp_path)]
    source = preheat.push(folder, dest) if is_rollback else folder

    def put(self, path, data):
        if path == "preheat-current.json" and waiting:
            preheat.push(waiting.pop(), dest, keep=1)
        real(self, path, data)

    monkeypatch.setattr(PrefixTarget, "_put", put)
    assert preheat.push(source, dest) == listed(dest)[0]
    assert not waiting
    assert pulled(dest) == models.read(folder)


def test_through_a_server_and_its_alias(minio, tmp_path, serve, monkeypatch, run):
    folders, dest = [version(tmp_path), version(tmp_path)], f"{minio.url}/models/policy"
    server = serve("--alias", f"team={minio.url}/models")
    old = preheat.push(folders[0], dest, tag="v1")
    monkeypatch.setenv("PREHEAT_SERVERS", server.url)
    assert pulled("preheat://team/policy") == models.read(folders[0])
    preheat.push(folders[1], dest)
    commit = old.rpartition("@")[2].ljust(40, "0")
    assert listed("preheat://team/policy")[1] == f"preheat://team/policy@{commit}"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "only the server has the right one")
    for source in (dest, "preheat://team/policy"):
        assert pulled(source) == models.read(folders[1])
    for source in (
        old,
        f"{dest}@v1",
        f"preheat://team/policy@{commit}",
        "preheat://team/policy@v1",
    ):
        assert pulled(source) == models.read(folders[0])
    stock = server.get("/team/policy/resolve/v1/generation_config.json")
    assert stock.data == (folders[0] / "generation_config.json").read_bytes()
