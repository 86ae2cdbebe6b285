"""What a budget evicts, and what that costs in bytes written and files touched."""

import builtins
import collections
import io
import os
import shutil

import pytest

import preheat
from tests.support import models
from tests.support.models import assert_same
from tests.support.scene import MB, SOURCE, WEIGHTS, add, disk_use, size_of, stack, until

SPARE = 250_000  # for headers, ledgers, records and folders
SHARED = {"config.json": b"{}", "LICENSE": b"MIT", "tokenizer.json": b"{}" + b" " * 5000}


def load(cache, source=SOURCE, **options):
    return cache.load(source, framework="numpy", **options)


def names(cache):
    return sorted(model.source.rpartition("/")[2] for model in cache.list())


def test_models_that_share_small_files_evict_each_other(hub):
    sources = [add(hub, stack(seed=n), f"org/{name}", **SHARED) for n, name in enumerate("abc")]
    cache = preheat.Cache(max_size=9 * MB, policy="lru")
    folders = [cache.pull(source) for source in sources]
    assert names(cache) == ["b", "c"]
    assert not folders[0].exists()
    for seed in (1, 2):
        assert models.read(folders[seed]) == models.checkpoint(stack(seed=seed)) | SHARED
    assert disk_use(cache.path) <= 9 * MB


def test_models_that_share_a_shard_evict_each_other(hub):
    tuned = [stack() | dict(list(stack(seed=seed).items())[2:]) for seed in (1, 2)]
    sources = [add(hub, each, f"org/m{n}", shards=2) for n, each in enumerate(tuned)]
    cache = preheat.Cache(max_size=5 * MB)
    cache.pull(sources[0])
    hub.reset()
    assert_same(models.reference(cache.pull(sources[1])), tuned[1])
    assert names(cache) == ["m1"]
    assert hub.sent(WEIGHTS) < 2.1 * MB


@pytest.fixture
def written(monkeypatch):
    """The bytes written to files at offsets, as mirrors are."""
    counts, real = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *given: counts.append(real(*given)) or counts[-1])
    return counts


@pytest.mark.parametrize("layers", [16, 64, 256])
@pytest.mark.parametrize("by_layer", [False, True])
def test_eviction_writes_at_most_twice_what_it_frees(hub, written, layers, by_layer):
    tensors = [stack(layers, 8 * MB // layers, seed) for seed in range(2)]
    sources = [add(hub, each, f"org/m{n}") for n, each in enumerate(tensors)]
    cache = preheat.Cache(max_size=8 * MB + SPARE, policy="lru")
    load(cache, sources[0])
    hub.reset()
    written.clear()
    for layer in range(layers) if by_layer else ():
        load(cache, sources[1], layers=layer)
    assert_same(load(cache, sources[1]), tensors[1])
    fetched = hub.sent(WEIGHTS)
    assert fetched < 8.1 * MB
    assert sum(written) - fetched <= 2 * 8 * MB
    assert disk_use(cache.path) <= 8 * MB + SPARE


@pytest.mark.parametrize("layers", [16, 64, 256])
def test_making_a_little_room_does_not_copy_a_whole_file_for_it(hub, written, layers):
    sources = add(hub, stack(layers, 8 * MB // layers)), add(hub, stack(1, MB // 2, 1), "org/b")
    cache = preheat.Cache(max_size=8 * MB + SPARE, policy="lru")
    load(cache, sources[0])
    written.clear()
    load(cache, sources[1])
    kept = next(model.layers for model in cache.list() if model.source == SOURCE)
    assert layers // 2 <= len(kept) < layers
    assert sum(written) - MB // 2 <= 2 * (layers - len(kept)) * (8 * MB // layers)


def test_a_preload_copies_its_own_file_rather_than_be_refused(hub):
    add(hub, stack(8))
    cache = preheat.Cache(max_size=6 * MB + SPARE)
    for first in (0, 1):
        cache.preload(SOURCE, layers=range(first, first + 6)).wait()
    assert cache.list()[0].layers == [1, 2, 3, 4, 5, 6]


def count_touches(monkeypatch, folder):
    """Counts the calls that open or measure a path in the folder."""
    counts = collections.Counter()

    def counting(name, real):
        def call(path, *arguments, **options):
            counts[name] += str(path).startswith(str(folder))
            return real(path, *arguments, **options)

        return call

    for owner, name in [
        (os, "open"),
        (os, "stat"),
        (os, "lstat"),
        (io, "open"),
        (builtins, "open"),
    ]:
        monkeypatch.setattr(owner, name, counting(name, getattr(owner, name)))
    return counts


@pytest.mark.parametrize("evicts", [False, True])
def test_a_budgeted_fetch_touches_no_more_files_in_a_larger_cache(
    hub, tmp_path, monkeypatch, evicts
):
    new, touches, filled = add(hub, stack(2, 100_000, seed=999), **SHARED), [], 0
    growing = preheat.Cache(tmp_path / "growing", max_size="1GB")
    for count in (45, 90):
        for seed in range(filled, filled := count):
            load(growing, add(hub, stack(1, 50_000, seed), f"org/m{seed}", **SHARED))
        folder = shutil.copytree(growing.path, tmp_path / str(count))
        load(preheat.Cache(folder, max_size="1GB"), "org/m0")  # a copy is counted anew
        budget = disk_use(folder) + (50_000 if evicts else MB)
        with monkeypatch.context() as patch:
            counts = count_touches(patch, folder)
            load(cache := preheat.Cache(folder, max_size=budget, policy="lru"), new)
        touches.append(counts.total())
        assert (len(cache.list()) <= count) == evicts
        assert disk_use(folder) <= budget
    assert touches[1] < touches[0] + 45


def test_the_tally_follows_every_change(hub, cli):
    sources = [add(hub, stack(seed=n), f"org/m{n}", shards=2, **SHARED) for n in range(4)]
    cache, plain = preheat.Cache(max_size=10 * MB), preheat.Cache()
    steps = [
        lambda: load(cache, sources[0], layers=1),
        lambda: plain.pull(sources[1]),
        lambda: load(plain, sources[0], layers=2),
        lambda: cache.pull(sources[2]),
        lambda: cli("pin", sources[2], check=True),
        lambda: load(cache, sources[3]),
        lambda: plain.remove(sources[3]),
        lambda: shutil.rmtree(cache.pull(sources[2])),
        lambda: next(cache.path.glob("files/*.data")).unlink(),
    ]
    for step in steps:
        step()
        assert preheat.Cache(max_size=10 * MB)._core.store.usage() == disk_use(cache.path)


@pytest.mark.parametrize("name", ["census", "changes", "models"])
@pytest.mark.parametrize("content", [None, b"", b"\xff" * 40])
def test_a_tally_that_is_lost_or_damaged_is_made_again(hub, name, content):
    sources = [add(hub, stack(seed=seed), f"org/m{seed}") for seed in range(3)]
    for source in sources:
        cache = preheat.Cache(max_size=8 * MB + SPARE, policy="lru")
        load(cache, source)
        path = cache.path / "tally" / name
        path.unlink() if content is None else path.write_bytes(content)
    assert [m.source for m in cache.list() if m.complete] == ["hf://org/m1", "hf://org/m2"]
    assert disk_use(cache.path) <= 8 * MB + SPARE


def test_without_fallocate_a_fetch_under_way_has_its_room(hub, monkeypatch):
    monkeypatch.setattr("preheat._system.disk.reserve", lambda *_: None)
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    sources = [add(hub, stack(seed=seed), f"org/m{seed}") for seed in range(2)]
    caches = [preheat.Cache(max_size=6 * MB) for _ in range(2)]
    for source in sources:
        caches[0].open(source, "numpy").close()
    hub.hold_after(0)
    first = caches[0].preload(sources[0])
    assert hub.held.wait(60)
    for forgets in (False, True):
        if forgets:  # then the ledger has to tell
            shutil.rmtree(caches[1].path / "tally")
        second = caches[1].preload(sources[1])
        try:
            until(second.done, 10)
        except AssertionError:
            hub.release()
            raise
        with pytest.raises(preheat.NoSpaceError):
            second.wait()
    hub.release()
    first.wait()
    assert disk_use(caches[0].path) <= 6 * MB


@pytest.mark.parametrize("budget", [None, "1GB"])
@pytest.mark.parametrize("call", ["pull", "load", "stream"])
def test_many_shards_that_do_not_fit_the_disk_are_refused_first(hub, monkeypatch, call, budget):
    add(hub, tensors := stack(12, 2 * MB), shards=12)
    cache = preheat.Cache(max_size=budget)
    load(cache, layers=range(2))
    monkeypatch.setattr("preheat._system.disk.descriptor_limit", lambda: 64)  # 4 shards a batch
    real, size = shutil.disk_usage, 16 * MB

    def disk_usage(path):
        return real(path)._replace(free=size - disk_use(cache.path))

    def fetch():
        if call == "pull":
            return models.reference(cache.pull(SOURCE))
        return dict(getattr(cache, call)(SOURCE, framework="numpy"))

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    hub.reset()
    with pytest.raises(preheat.NoSpaceError, match=r"needs 2[01]\.\d MB more"):
        fetch()
    assert hub.sent(WEIGHTS) <= (0 if call == "pull" else MB)  # a load reads headers to select
    size = size_of(tensors) + MB
    assert_same(fetch(), tensors)


def test_one_sweep_covers_every_kind_of_record(hub, cache, cli, tmp_path):
    load(cache, add(hub, stack()))
    key = next(cache.path.glob("files/*.ledger")).stem
    snapshot = next(cache.path.glob("records/snapshots/*")).name
    brought = models.write(models.checkpoint(stack(seed=1)), tmp_path / "brought")
    cli("import", brought, "--as", "hf://org/brought", check=True)
    cli("rm", "hf://org/brought", "--yes", check=True)
    live = [f"llama/{key}-x", f"learnt/{key}", f"stale/{key}-x", f"replies/{snapshot}.info"]
    live += ["server/id", f"sent/{'0' * 32}"]
    dead = [f"{kind}/{'0' * 32}" for kind in ("llama", "learnt", "stale", "replies", "uploads")]
    dead += ["servers/x"]
    records = cache.path / "records"
    models.write(dict.fromkeys([*live, *dead], b"1"), records)
    cli("prune", check=True)
    left = {path.relative_to(records).as_posix() for path in records.glob("*/*")}
    assert {it for it in left if not it.startswith(("snapshots", "models", "refs"))} == set(live)
    assert len(left) == len(live) + 2


@pytest.mark.parametrize("budget", [None, "1GB"])
def test_a_pulled_folders_small_files_are_its_own(hub, budget):
    sources = [add(hub, stack(seed=seed), f"org/m{seed}", **SHARED) for seed in range(2)]
    cache = preheat.Cache(max_size=budget)
    edited, other = (cache.pull(source) / "config.json" for source in sources)
    assert edited.stat().st_nlink == 1
    assert (edited.parent / "model.safetensors").stat().st_nlink == 2
    edited.chmod(0o644)
    edited.write_bytes(b"[]")
    hub.reset()
    assert (cache.pull(sources[1]) / "config.json") == other
    assert other.read_bytes() == b"{}"
    assert [result.ok for result in cache.verify()] == [False, True]
    load(cache, sources[0])
    assert edited.read_bytes() == b"[]"
    with pytest.warns(preheat.PreheatWarning, match="config.json was damaged or edited"):
        cache.pull(sources[0])
    assert edited.read_bytes() == b"{}"
    assert hub.requests == []
