"""One suite for every store, the manual's example included."""

import pytest

import preheat
from preheat._store import DiskStore
from tests.support import docs, faults, models
from tests.support.models import assert_same, layers_of
from tests.support.scene import MB, REPO, SOURCE, WEIGHTS, add, size_of, stack

TENSORS = stack(10, MB)


@pytest.fixture(params=["disk", "memory", "example"])
def store(request, tmp_path):
    """None stands for the disk store."""
    if request.param != "example":
        yield preheat.MemoryStore() if request.param == "memory" else None
        return
    names = {}
    exec(docs.examples("docs/reference/cache.md")[0].partition("\ncache = ")[0], names)
    store = names["SqliteStore"](tmp_path / "weights.db")
    yield store
    store.db.close()


@pytest.fixture
def make(hub, store):
    return lambda **options: preheat.Cache(store=store, **options)


def load(cache, source=SOURCE, **options):
    return cache.load(source, framework="numpy", **options)


def test_the_protocol(store, tmp_path):
    store = store or DiskStore(tmp_path).records
    assert isinstance(store, preheat.Store)
    assert (store.get("a/b"), list(store.list(""))) == (None, [])
    for key, data in {"a/b": b"old", "a/bc": b"", "ab/c": b"x"}.items():
        store.put(key, data)
    store.put("a/b", b"new")
    assert (store.get("a/b"), store.get("a/bc")) == (b"new", b"")
    assert sorted(store.list("a/b")) == ["a/b", "a/bc"]
    store.delete("a/b")
    store.delete("a/b")
    assert sorted(store.list("a")) == ["a/bc", "ab/c"]


def test_nothing_is_fetched_twice(hub, make):
    add(hub, TENSORS, shards=2)
    assert_same(load(make(), layers=range(3, 7)), layers_of(TENSORS, range(3, 7)))
    assert_same(dict(make().stream(SOURCE, framework="numpy")), TENSORS)
    assert_same(load(make(offline=True)), TENSORS)
    assert hub.sent(WEIGHTS) < size_of(TENSORS) + 10_000


def test_a_preload_serves_a_slice(hub, make):
    add(hub, TENSORS)
    make().preload(SOURCE, layers=2).wait()
    with make(offline=True).open(SOURCE, "numpy") as model:
        name = "model.layers.2.weight"
        assert_same(model.get_slice(name)[5:900], TENSORS[name][5:900])


@pytest.mark.parametrize("kind", ["gguf", "mlc"])
def test_other_formats_are_kept(hub, make, kind):
    tensors = models.llama_tensors()
    files = models.gguf_llama() if kind == "gguf" else models.mlc_files(tensors)
    hub.add(REPO, files)
    load(make())
    assert_same(load(make(offline=True)), models.reference(files) if kind == "gguf" else tensors)


def test_models_are_listed_verified_exported_and_removed(hub, make, tmp_path):
    add(hub, TENSORS)
    cache = make()
    load(cache, layers=[1, 2])
    assert [(m.source, m.layers, m.complete) for m in cache.list()] == [(SOURCE, [1, 2], False)]
    assert [(result.ok, result.level) for result in cache.verify()] == [(True, "first use")]
    load(cache)
    assert [(result.ok, result.level) for result in cache.verify()] == [(True, "file")]
    assert models.read(cache.export(SOURCE, tmp_path / "out")) == models.checkpoint(TENSORS)
    assert cache.remove(SOURCE) >= size_of(TENSORS)
    assert cache.list() == []
    assert not cache._core.store.sizes()


def test_a_wrong_byte_is_not_kept(hub, make):
    add(hub, TENSORS)
    hub.fail(faults.flip(), at=5 * MB)
    assert_same(load(make()), TENSORS)
    assert_same(load(make(offline=True)), TENSORS)


def test_a_fifth_of_the_model_fits_and_stays_put(hub, make):
    add(hub, TENSORS)
    budget = 2 * MB + 200_000
    for _ in range(3):
        hub.reset()
        assert_same(load(make(max_size=budget)), TENSORS)
        assert make()._core.store.usage() <= budget
    assert hub.sent(WEIGHTS) == 8 * MB


def test_a_budget_evicts_the_colder_model(hub, make):
    cache = make(max_size=11 * MB, policy="lru")
    for seed, repo in enumerate(["org/a", "org/b"]):
        load(cache, add(hub, stack(10, MB, seed), repo))
    assert [model.source for model in cache.list() if model.layers] == ["hf://org/b"]


@pytest.mark.parametrize("harm", [None, b"wrong"])
def test_a_store_may_lose_or_spoil_any_value(hub, harm):
    add(hub, TENSORS, shards=2)
    store = preheat.MemoryStore()
    load(preheat.Cache(store=store))
    for key in list(store.list("")):
        store.delete(key) if harm is None else store.put(key, harm)
        assert_same(load(preheat.Cache(store=store)), TENSORS)
    assert_same(load(preheat.Cache(store=store, offline=True)), TENSORS)


def test_what_a_store_raises_becomes_a_store_error(hub):
    class Broken(preheat.MemoryStore):
        def put(self, key, data):
            raise ConnectionError("redis://:password@host")

    add(hub, TENSORS)
    with pytest.raises(preheat.StoreError, match=r"Broken\.put.* raised ConnectionError\.$"):
        load(preheat.Cache(store=Broken()))


@pytest.mark.parametrize("store", [{}, "memory", preheat.MemoryStore])
def test_what_is_no_store_is_refused(store):
    with pytest.raises(preheat.UsageError, match="get, put, delete and list"):
        preheat.Cache(store=store)
