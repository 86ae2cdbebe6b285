"""Damage to the cache, however it comes to light, never ends as a wrong weight."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
import threading

import pytest

import preheat
from tests.support import faults, models
from tests.support.models import assert_same
from tests.support.scene import (
    MB,
    REPO,
    SOURCE,
    WEIGHTS,
    add,
    damage,
    data_files,
    disk_use,
    stack,
    until,
)


def load(source=SOURCE, **options):
    return preheat.load(source, framework="numpy", **options)


def rot(path, old, new):
    """Change some bytes as a disk would, leaving the mtime."""
    before = path.stat()
    path.chmod(0o644)
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), new, file.read().index(old))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("new", [b'"I8"', b"????"])
@pytest.mark.parametrize("verify", [False, True])
def test_a_header_that_rots_is_fetched_again(hub, cache, new, verify):
    add(hub, stack())
    load()
    rot(data_files(cache)[0], b'"U8"', new)
    hub.reset()
    assert_same(load(verify=verify), stack())
    assert hub.sent(WEIGHTS) <= 4096
    assert models.read(preheat.pull(SOURCE)) == models.checkpoint(stack())


def test_an_index_that_rots_is_fetched_again(hub, cache):
    add(hub, stack(), shards=2)
    load()
    rot(data_files(cache)[-1], b"layers.1", b"layers.0")
    assert_same(load(), stack())


def test_what_verify_has_found_is_not_loaded(hub, cache):
    add(hub, stack())
    load()
    damage(data_files(cache)[0], 2 * MB, unseen=True)
    assert not cache.verify()[0].ok
    assert cache.list()[0].layers == [0, 2, 3]
    assert_same(load(), stack())
    assert cache.verify()[0].ok


def test_processes_that_open_an_edited_file_together_all_notice(hub, cache):
    add(hub, stack(2, 1000))
    load()
    [data] = data_files(cache)
    damage(data, 1500)
    probe = f"""
import pathlib, preheat._store
store = preheat._store.DiskStore(pathlib.Path({str(cache.path)!r}))
for _ in range(2000):
    assert store.hold({data.name[:32]!r}, {data.stat().st_size}, repair=False).bad
"""
    processes = [subprocess.Popen([sys.executable, "-c", probe]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]


@pytest.mark.filterwarnings("ignore::preheat.PreheatWarning")
def test_a_model_is_told_when_another_call_finds_its_file_wrong(hub):
    add(hub, stack())
    hub.fail(faults.flip(), at=MB // 2)
    with preheat.open(SOURCE, "numpy") as model:
        model.get_tensor("model.layers.0.weight")
        assert_same(load(), stack())
        with pytest.raises(preheat.IntegrityError, match="may be wrong"):
            model.get_tensor("model.layers.1.weight")
        assert_same(model.load(), stack())


@pytest.mark.filterwarnings("ignore::preheat.PreheatWarning")
def test_a_file_cut_short_in_mid_download_is_not_filled_with_zeros(hub, cache):
    add(hub, stack())
    source = hub.plain_url(REPO)
    load(source, layers=0)
    hub.hold_after(0)
    job = preheat.preload(source, layers=[1, 2, 3])
    assert hub.held.wait(60)
    os.truncate(data_files(cache)[0], MB // 2)
    hub.release()
    job.wait()
    assert_same(load(source), stack())


def test_a_load_that_repairs_a_file_mends_every_folder_that_has_it(hub):
    sources = [add(hub, stack(), repo) for repo in ("org/a", "org/b")]
    folders = [preheat.pull(source) for source in sources]
    damage(folders[0] / "model.safetensors", 2 * MB)
    with pytest.warns(preheat.PreheatWarning, match="was damaged or edited"):
        load(sources[0], layers=0)
    assert [models.read(folder) for folder in folders] == [{}, {}]
    assert [result.ok for result in preheat.Cache().verify(repair=True)] == [True, True]
    damage(folders[0] / "model.safetensors", 2 * MB)
    with pytest.warns(preheat.PreheatWarning, match="was damaged or edited"):
        load(sources[0])
    assert [models.read(folder) for folder in folders] == [models.checkpoint(stack())] * 2


def test_a_repair_that_is_interrupted_loses_nothing(hub, cache, monkeypatch):
    add(hub, stack())
    load()
    damage(data_files(cache)[0], 2 * MB)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("preheat._store.disk.copy_blocks", interrupt)
        with pytest.raises(KeyboardInterrupt):
            load()
    hub.reset()
    assert_same(load(), stack())
    assert hub.sent(WEIGHTS) == MB


def test_a_cache_copied_without_its_links_is_sound(hub, cache, tmp_path):
    source = add(hub, stack())
    preheat.pull(source)
    copy = preheat.Cache(shutil.copytree(cache.path, tmp_path / "copy", copy_function=shutil.copy))
    hub.reset()
    assert copy.verify()[0].ok
    assert models.read(copy.pull(source)) == models.checkpoint(stack())
    assert hub.requests == []


def test_a_local_file_swapped_for_one_of_the_same_size_and_time_is_refused(tmp_path):
    old, new = (
        models.write(models.checkpoint(stack(seed=seed)), tmp_path / str(seed)) for seed in (0, 1)
    )
    shutil.copystat(old / "model.safetensors", new / "model.safetensors")
    with preheat.open(old, "numpy") as model:
        os.replace(new / "model.safetensors", old / "model.safetensors")
        with pytest.raises(preheat.ChangedError):
            model.load()


def test_a_blip_in_the_check_does_not_bring_back_an_older_version(hub):
    add(hub, stack())
    load()
    add(hub, stack(seed=1))
    load(layers=0)
    hub.fail(faults.status(429, retry_after=1), path="/api/*")
    with pytest.warns(preheat.PreheatWarning, match="Using the cached"):
        assert_same(load(), stack(seed=1))


def test_the_collector_never_closes_a_stream_in_its_own_thread(hub):
    add(hub, stack())
    closers = []
    cycle = [preheat.stream(SOURCE, progress=lambda _: closers.append(threading.get_ident()))]
    cycle.append(cycle)
    next(cycle[0])
    closers.clear()
    del cycle
    gc.collect()
    assert until(lambda: closers) != [threading.get_ident()]


def test_prune_gives_back_what_a_cancelled_fetch_reserved(hub, cache, cli):
    add(hub, stack(8, 4 * MB))
    load(layers=0)
    hub.hold_after(MB)
    job = preheat.preload(SOURCE)
    assert hub.held.wait(60)
    job.cancel()
    until(lambda: cli("prune", check=True) and disk_use(cache.path) < 5 * MB)
    assert cache.list()[0].layers == [0]


def test_a_cache_can_be_sent_to_another_process(hub, tmp_path):
    add(hub, stack())
    cache = preheat.Cache(tmp_path / "own", max_size="1GB", hf_token=True)
    cache.load(SOURCE)
    assert pickle.loads(pickle.dumps(cache)).list() == cache.list()


def test_what_an_open_model_fetches_after_its_removal_is_listed(hub, cache):
    add(hub, stack())
    with cache.open(SOURCE, "numpy") as model:
        model.get_tensor("model.layers.0.weight")
        cache.remove(SOURCE)
        model.get_tensor("model.layers.1.weight")
    assert [found.layers for found in cache.list()] == [[1]]
