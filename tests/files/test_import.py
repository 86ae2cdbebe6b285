import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import preheat
from preheat._cache.files.importing import import_files
from preheat._errors import PreheatWarning
from preheat._origins import parse_source
from preheat._transfer import CallContext
from preheat._transfer.filehash import part_sizes
from tests.files.helpers import REPO, SOURCE, flipped, hashed, load, size_of
from tests.support import models

FILES = models.llama(shards=2) | {"empty.txt": b""}
TENSORS = models.reference(FILES)
SECOND = "model-00002-of-00002.safetensors"


@pytest.fixture
def brought(tmp_path):
    return models.write(FILES, tmp_path / "brought")


def offline():
    return preheat.Cache(offline=True)


def test_an_imported_model_works_with_no_network(hub, run, brought, monkeypatch):
    result = run("import", brought, "--as", SOURCE, "--json").json
    shutil.rmtree(brought)
    assert result["files"] == [{"path": path, "size": len(FILES[path])} for path in sorted(FILES)]
    assert not hub.requests
    hub.down()
    with pytest.warns(PreheatWarning, match="Using the cached"):
        models.assert_same(load(SOURCE), TENSORS)
    monkeypatch.setenv("PREHEAT_OFFLINE", "1")
    models.assert_same(load(result["source"], offline(), layers=1), models.layers_of(TENSORS, [1]))
    [model] = offline().list()
    assert (model.source, model.complete, model.layers) == (SOURCE, True, [0, 1, 2, 3])
    assert models.read(offline().pull(SOURCE)) == FILES
    assert run("verify", SOURCE, "--json").json[0]["level"] == "first use"
    run("rm", SOURCE, "--yes")
    assert not offline().list()
    assert not os.listdir(offline().path / "files")


def test_the_same_files_get_the_same_revision_anywhere(run, brought, tmp_path):
    first = run("import", brought, "--as", SOURCE).out
    assert run("import", shutil.copytree(brought, tmp_path / "b"), "--as", SOURCE).out == first
    assert len(list((offline().path / "files").glob("*.data"))) <= len(FILES)
    models.assert_same(load(SOURCE, offline()), TENSORS)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("store", [None, preheat.MemoryStore])
def test_once_online_nothing_is_downloaded_again(hub, brought, store, pinned):
    commit = hub.add(REPO, FILES)
    source, cache = (
        f"{SOURCE}@{commit}" if pinned else SOURCE,
        preheat.Cache(store=store and store()),
    )
    import_files(cache._core, brought, parse_source(source), CallContext())
    before = cache._core.store.usage()
    models.assert_same(load(source, cache), TENSORS)
    assert not [request for request in hub.requests if request.file]
    [model], [verified] = cache.list(), cache.verify()
    assert (model.revision, model.complete, verified.level) == (commit, True, "file")
    assert cache._core.store.usage() < 1.1 * before


def test_several_processes_may_go_online_at_once(hub, run, brought, cache):
    commit = hub.add(REPO, FILES)
    run("import", brought, "--as", SOURCE)
    code = (  # a busy machine is no silent origin
        "from unittest import mock; from preheat import _cli\n"
        "with mock.patch('preheat._cache.resolve._CHECK_SECONDS', 60): _cli.main()"
    )
    command = [sys.executable, "-c", code, "pull", SOURCE, "--quiet"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    for process in [subprocess.Popen(command, **pipes) for _ in range(4)]:
        folder, errors = process.communicate(timeout=120)
        assert (process.returncode, errors) == (0, "")
        assert models.read(Path(folder.strip())) == FILES
    assert hub.sent(".safetensors") == 0
    assert [model.revision for model in cache.list()] == [commit]


def test_a_pin_and_a_pulled_folder_outlive_going_online(hub, run, brought, cache):
    commit = hub.add(REPO, FILES)
    run("import", brought, "--as", SOURCE)
    run("pin", SOURCE)
    folder = offline().pull(SOURCE)
    assert (cache.pull(SOURCE) / SECOND).samefile(folder / SECOND)
    assert [model.pinned for model in cache.list() if model.revision == commit] == [True]
    assert all(verified.ok for verified in cache.verify())


def test_a_file_that_differs_is_named_once_and_fetched(hub, run, brought):
    hub.add(REPO, FILES)
    models.write({SECOND: flipped(FILES[SECOND])}, brought)
    run("import", brought, "--as", SOURCE)
    with pytest.warns(PreheatWarning, match=f"The imported {SECOND} differs"):
        load(SOURCE, layers=0)
    models.assert_same(load(SOURCE), TENSORS)
    assert {request.file for request in hub.requests} - {None} == {SECOND}


def test_a_commit_that_is_partly_cached_takes_the_files_offline(hub, run, brought):
    source = f"{SOURCE}@{hub.add(REPO, FILES)}"
    load(source, layers=0)
    run("import", brought, "--as", source)
    models.assert_same(load(source, offline()), TENSORS)


def test_another_branch_leaves_the_import_in_place(hub, run, brought):
    hub.add(REPO, FILES, "other")
    run("import", brought, "--as", SOURCE)
    models.assert_same(load(f"{SOURCE}@other"), TENSORS)
    assert hub.sent(".safetensors") == 0
    models.assert_same(load(SOURCE, offline()), TENSORS)


def test_a_bucket_vouches_by_etag(minio, run, brought):
    source = minio.put(FILES, "m")
    run("import", brought, "--as", source)
    assert run("pull", source, "--json").json["fetched"] == 0
    models.assert_same(load(source), TENSORS)


def test_a_bucket_vouches_by_its_own_checksum(azure, run, brought):
    source = azure.put(FILES, "m")
    run("import", brought, "--as", source)
    result = run("pull", source, "--json")
    assert (result.json["fetched"], result.err) == (0, "")
    models.assert_same(load(source), TENSORS)


def test_a_buckets_checksum_tells_another_import_apart(azure, run, brought):
    name = next(name for name in FILES if name.endswith(".safetensors"))
    theirs = FILES | {name: FILES[name][:-1] + bytes([FILES[name][-1] ^ 1])}
    run("import", brought, "--as", source := azure.put(theirs, "m"))
    with pytest.warns(preheat.PreheatWarning, match=f"{name} differs"):
        assert models.read(preheat.pull(source)) == theirs


@pytest.mark.parametrize("part", [5 << 20, 6 << 20])
def test_a_multipart_etag_is_worked_out(minio, run, tmp_path, part):
    from boto3.s3.transfer import TransferConfig

    files = models.checkpoint({"w": np.arange(11 << 18, dtype="u4")})
    path = models.write(files, tmp_path / "m") / "model.safetensors"
    config = TransferConfig(multipart_threshold=1, multipart_chunksize=part)
    minio.server.client.upload_file(str(path), minio.name, "w.safetensors", Config=config)
    run("import", path, "--as", source := f"{minio.url}/w.safetensors")
    result = run("pull", source, "--json")
    assert (result.json["fetched"], result.err) == (0, "")


def test_part_sizes_fit_and_are_few():
    assert part_sizes(10**10, 1193)[0] == 8 << 20
    assert part_sizes(100, 1) == [8 << 20]
    assert part_sizes(3, 9) == []


def test_a_web_server_without_hashes_is_said_to_have_none(nginx, run, brought):
    source = nginx.put(FILES | {SECOND: flipped(FILES[SECOND])})
    run("import", brought, "--as", source)
    with pytest.warns(PreheatWarning, match="cannot be checked"):
        models.assert_same(load(source), models.reference(nginx.root))


def test_a_bound_manifest_vouches(nginx, run, brought, tmp_path, monkeypatch):
    monkeypatch.setenv("PREHEAT_TRUST_HASHES", "1")
    source = nginx.put(hashed(run, FILES, tmp_path / "published"))
    run("import", brought, "--as", source)
    models.assert_same(load(source, preheat.Cache()), TENSORS)
    assert nginx.sent(".safetensors") == 0
    assert [verified.level for verified in offline().verify()] == ["published"]


def test_mlc_shards_are_matched_by_md5(nginx, run, tmp_path):
    source = nginx.put(files := models.mlc_files(TENSORS))
    run("import", models.write(files, tmp_path / "mlc"), "--as", source)
    models.assert_same(load(source), TENSORS)
    assert nginx.sent(".bin") == 0


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("", f"{SOURCE}:Q8_0"),
        ("", f"{SOURCE}/q"),
        ("q/m-Q8_0.gguf", f"{SOURCE}/q/m-Q8_0.gguf"),
        ("q", f"{SOURCE}/q"),
        ("download (1).gguf", f"{SOURCE}/q/m-Q8_0.gguf"),
    ],
)
def test_a_part_of_a_repository(hub, run, tmp_path, path, source):
    data = models.gguf_llama()["model.gguf"]
    hub.add(REPO, files := {"q/m-Q8_0.gguf": data, "m-F16.gguf": flipped(data)})
    folder = models.write(files | {path: data} if path.endswith(".gguf") else files, tmp_path / "m")
    imported = run("import", folder / path, "--as", source, "--json").json
    assert [file["path"] for file in imported["files"]] == ["q/m-Q8_0.gguf"]
    for cache in (offline(), None):
        models.assert_same(load(source, cache), models.reference({"m.gguf": data}))
    assert hub.sent(".gguf") == 0


def test_the_budget_holds(hub, run, brought, monkeypatch):
    hub.add("org/other", models.llama(seed=1))
    load("hf://org/other")
    monkeypatch.setenv("PREHEAT_MAX_SIZE", str(size_of(TENSORS) // 2))
    assert "PREHEAT_MAX_SIZE" in run("import", brought, "--as", SOURCE, code=1).err
    monkeypatch.setenv("PREHEAT_MAX_SIZE", str(most := size_of(TENSORS) * 3 // 2))
    run("import", brought, "--as", SOURCE)
    assert offline()._core.store.usage() <= most
    models.assert_same(load(SOURCE, offline()), TENSORS)


def test_a_failed_import_leaves_the_earlier_one(run, brought, tmp_path):
    run("import", brought, "--as", SOURCE)
    cut = models.write(FILES | {SECOND: FILES[SECOND][:-9]}, tmp_path / "cut")
    assert SECOND in run("import", cut, "--as", SOURCE, code=1).err
    (cut / SECOND).unlink()
    assert f"{SECOND} is missing" in run("import", cut, "--as", SOURCE, code=1).err
    assert len(offline().list()) == 1
    models.assert_same(load(SOURCE, offline()), TENSORS)


def test_bad_arguments_are_named(run, brought):
    assert "loads as it is" in run("import", brought, "--as", brought, code=2).err
    assert "use `pull`" in run("import", SOURCE, "--as", SOURCE, code=2).err
    assert "a file or a folder" in run("import", "", "--as", SOURCE, code=2).err
    assert "nowhere" in run("import", "nowhere/model", "--as", SOURCE, code=1).err


def test_a_missing_shard_is_said_to_be_missing_from_the_folder(run, tmp_path):
    folder = models.write(models.llama(shards=2), tmp_path / "part")
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert f"is missing from {folder}" in run("import", folder, "--as", SOURCE, code=1).err
