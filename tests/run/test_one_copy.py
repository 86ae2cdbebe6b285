"""A model in both Preheat's cache and the Hugging Face cache lies on the disk once."""

import errno
import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest

import preheat
from preheat._cache import core_of
from preheat._cache import hub_cache as sharing
from preheat._formats.pulling import FileFilter
from preheat._origins import parse_source
from preheat._system import disk
from preheat._transfer import CallContext
from tests.run.helpers import WEIGHTS_FILE, disk_use, hub_cache, is_shared, snapshot
from tests.support import models
from tests.support.models import assert_same, layers_of
from tests.support.preheat_server import PreheatServer
from tests.support.scene import MB, REPO, SOURCE, WEIGHTS, add, damage, size_of, stack

SIZE = size_of(stack())


def load(source=SOURCE, cache=None, **options):
    return (cache or preheat.Cache(offline=True)).load(source, framework="numpy", **options)


def pull_to_hub_cache():
    call = CallContext()
    return core_of().run(
        parse_source(SOURCE), call, lambda it: sharing.pull(it, call, FileFilter(), verify=False)
    )


def test_a_pulled_model_is_the_hub_clients_own_and_either_may_remove_it(cli, hub, cache):
    hub.add(REPO, files := models.checkpoint(stack(), 2) | {"a/b.txt": b"x", "empty.txt": b""})
    folder = Path(cli("pull", SOURCE, "--hf-cache", check=True).stdout.strip())
    assert folder == Path(huggingface_hub.snapshot_download(REPO, local_files_only=True))
    assert not huggingface_hub.scan_cache_dir(hub_cache()).warnings
    assert disk_use(hub_cache(), cache.path) <= 1.05 * SIZE
    assert [is_shared(path) for path in folder.glob("*.json")] == [False]
    listed = cli("ls")
    assert ("shared" in listed.stdout, "MB shared" in listed.stderr) == (True, True)
    assert cache.remove(SOURCE) < MB / 8
    assert models.read(folder) == files

    hub.reset()
    assert pull_to_hub_cache() == folder
    assert hub.sent(WEIGHTS) == 0
    shutil.rmtree(hub_cache())
    assert_same(load(), stack())
    assert cache.list()[0].shared == 0
    assert cache.remove(SOURCE) > SIZE


def test_only_a_whole_model_from_the_hub_goes_there(cli):
    assert cli("pull", SOURCE, "--hf-cache", "--layers", "1").returncode == 2
    assert cli("pull", "s3://bucket/model", "--hf-cache").returncode == 2


def test_what_the_hub_client_downloaded_loads_offline_with_no_second_copy(hub, cache):
    pinned = add(hub, stack(), shards=2)
    huggingface_hub.snapshot_download(REPO)
    hub.down()
    assert_same(load(pinned, layers=1), layers_of(stack(), [1]))
    with pytest.warns(preheat.PreheatWarning, match="Using the cached"):
        assert_same(load(cache=cache), stack())
    assert disk_use(hub_cache(), cache.path) <= 1.05 * SIZE
    assert [(result.ok, result.level) for result in cache.verify()] == [(True, "file")]
    shutil.rmtree(hub_cache())
    assert_same(load(), stack())


@pytest.mark.parametrize("is_pinned", [False, True])
def test_those_files_are_never_taken_for_the_whole_repo(hub, tmp_path, is_pinned):
    commit = hub.add(REPO, files := models.checkpoint(stack()) | {"tokenizer.json": b"{}"})
    source = f"{SOURCE}@{commit}" if is_pinned else SOURCE
    huggingface_hub.hf_hub_download(REPO, WEIGHTS_FILE)
    assert_same(load(source), stack())
    if is_pinned:
        env = {name: os.environ[name] for name in ("PREHEAT_CACHE", "HF_HOME")}
        with PreheatServer(tmp_path / "server", env=env | {"PREHEAT_OFFLINE": 1}) as server:
            assert server.get(f"/{REPO}/resolve/{commit}/tokenizer.json").status == 502
    assert models.read(preheat.pull(source)) == files


@pytest.mark.parametrize("patterns", [["*1-of-*"], ["*1-of-*", "*.json"]])
def test_half_a_download_is_no_model(hub, patterns):
    add(hub, stack(), shards=2)
    huggingface_hub.snapshot_download(REPO, allow_patterns=patterns)
    with pytest.raises(preheat.Error, match="00002"):
        load()


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_write_to_a_blob_never_gives_wrong_weights(hub, cache, is_linked, recwarn):
    add(hub, stack())
    blob = Path(huggingface_hub.hf_hub_download(REPO, WEIGHTS_FILE)).resolve()
    if is_linked:
        load()
        assert not blob.stat().st_mode & 0o222
    damage(blob, 2 * MB + 5000)
    for options in ({}, {"layers": 2}):
        with pytest.raises(preheat.Error):
            load(**options)
    assert_same(load(cache=cache), stack())
    edited = blob.read_bytes()
    folder = pull_to_hub_cache()
    assert is_shared(folder / WEIGHTS_FILE)
    assert [path.read_bytes() == edited for path in blob.parent.glob("*.changed")] == [True]
    assert "damaged or edited" in str(recwarn[-1].message)


def test_two_copies_from_before_become_one(hub, cache):
    add(hub, stack())
    load(cache=cache)
    path = Path(huggingface_hub.hf_hub_download(REPO, WEIGHTS_FILE))
    assert not is_shared(path)
    pull_to_hub_cache()
    assert is_shared(path)


def test_shared_bytes_take_no_room_of_the_budget_or_the_disk_until_they_are_not_shared(
    hub, monkeypatch
):
    other = add(hub, small := stack(2, seed=1), "org/other")
    add(hub, stack())
    cache = preheat.Cache(max_size=3 * MB)
    load(other, cache)
    huggingface_hub.snapshot_download(REPO)
    with monkeypatch.context() as patch:
        patch.setattr(disk, "free_space", lambda path: MB)
        cache.pull(SOURCE)
    assert [model.complete for model in cache.list()] == [True, True]
    assert_same(load(other), small)
    shutil.rmtree(hub_cache())
    load(other, preheat.Cache(max_size=3 * MB))
    assert disk_use(cache.path) <= 3 * MB


def test_eviction_never_copies_a_part_of_a_shared_file(cli, hub, cache):
    add(hub, stack())
    load(add(hub, stack(seed=1), "org/other"), cache)
    huggingface_hub.snapshot_download(REPO)
    for _ in range(3):
        load(layers=[0, 1])
    freed = json.loads(cli("prune", "--max-size", "3MB", "--json").stdout)["freed"]
    assert is_shared(snapshot() / WEIGHTS_FILE)
    assert MB < freed < 1.05 * SIZE


def test_with_no_hard_links_each_has_a_copy_of_its_own(hub, cache, monkeypatch):
    def link(source, target):
        if (cache.path in Path(source).parents) != (cache.path in Path(target).parents):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(source, target)

    real = os.link
    monkeypatch.setattr(os, "link", link)
    add(hub, stack())
    with pytest.warns(preheat.PreheatWarning, match="set PREHEAT_CACHE"):
        pull_to_hub_cache()
    assert cache.remove(SOURCE) > SIZE
    assert_same(load(), stack())
    assert not is_shared(snapshot() / WEIGHTS_FILE)


def test_a_server_does_not_download_what_was_imported_into_it(cli, hub, tmp_path):
    with PreheatServer(tmp_path / "server") as server:
        for repo, tensors in (("org/stock", stack()), ("org/ours", stack(seed=1))):
            hub.add(repo, files := models.checkpoint(tensors, 2))
            brought = models.write(files, tmp_path / repo)
            env = {"PREHEAT_CACHE": server.cache}
            cli("import", brought, "--as", f"hf://{repo}", env=env, check=True)
        got = huggingface_hub.snapshot_download("org/stock", endpoint=server.url)
        assert models.read(Path(got)) == models.checkpoint(stack(), 2)
        assert_same(load("hf://org/ours", preheat.Cache(servers=server.url)), stack(seed=1))
        assert hub.sent(WEIGHTS) == 0
        assert disk_use(server.cache) < 2.1 * SIZE


@pytest.mark.filterwarnings("ignore:Using the cached")
@pytest.mark.parametrize("is_preheats_later", [False, True])
def test_with_no_hub_a_branch_is_where_either_cache_saw_it_last(hub, cache, is_preheats_later):
    ways = [lambda: load(cache=cache), lambda: huggingface_hub.snapshot_download(REPO)]
    for seed, download in enumerate(reversed(ways) if is_preheats_later else ways):
        commit = hub.add(REPO, models.checkpoint(stack(seed=seed)))
        download()
    hub.down()
    assert_same(load(), stack(seed=1))
    assert_same(load(cache=cache), stack(seed=1))
    assert pull_to_hub_cache().name == snapshot().name == commit


def test_a_later_config_alone_hides_no_model_and_is_not_turned_back(hub, cache):
    add(hub, stack())
    cache.pull(SOURCE)
    commit = hub.add(REPO, models.checkpoint(stack(seed=1)) | {"config.json": b"{}"})
    huggingface_hub.hf_hub_download(REPO, "config.json")
    hub.down()
    with pytest.warns(preheat.PreheatWarning, match=f"the later {commit}"):
        assert_same(load(), stack())
    with pytest.warns(preheat.PreheatWarning, match=f"the later {commit}"):
        assert pull_to_hub_cache().name != snapshot().name == commit


def test_the_hubs_word_counts_for_more_than_the_time_of_a_ref(hub):
    commit = hub.add(REPO, models.checkpoint(stack()))
    pull_to_hub_cache()
    (snapshot().parents[1] / "refs" / "main").write_text("a" * 40)
    assert pull_to_hub_cache().name == snapshot().name == commit
