import asyncio
import multiprocessing
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

import preheat
from tests.support import faults, models

A, B, C = (f"hf://org/{name}" for name in "abc")


@pytest.fixture
def pool_of(zoo):
    """A pool with room for that many of the zoo's models."""
    return lambda count, **options: preheat.Pool(
        int(count * zoo.size), **{"framework": "numpy"} | options
    )


def use(pool, *sources, **selection):
    """Whether each request was a hit."""
    hits = []
    for source in sources:
        before = pool.stats().hits
        with pool.use(source, **selection):
            hits.append(pool.stats().hits > before)
    return hits


def test_a_resident_model_needs_no_origin_whatever_is_selected(zoo, pool_of):
    pool = pool_of(1)
    with pool.use(A) as tensors:
        models.assert_same(tensors, zoo.tensors("a"))
        first = dict(tensors)
    assert tensors == {}
    zoo.hub.reset()
    with pool.use(A, layers=[1, 3]) as tensors:
        assert tensors.keys() == models.layers_of(first, [1, 3]).keys()
    assert use(pool, A) == use(pool, A, stage=(1, 2)) == use(pool, A, names="*.mlp.*") == [True]
    assert zoo.hub.requests == []
    assert pool.stats().size == zoo.size


def test_overlapping_selections_share_their_room(zoo, pool_of):
    pool = pool_of(1)
    use(pool, A, layers=0, names="*.mlp.*")
    use(pool, A, layers="0:2")
    assert pool.stats().size == 2 * zoo.layer_size
    with pool.use("org/a@main") as tensors:
        models.assert_same(tensors, zoo.tensors("a"))
    assert (pool.stats().size, pool.stats().evictions) == (zoo.size, 0)


@pytest.mark.parametrize(("policy", "stays"), [("lru", B), ("lfu", A), ("demand", A)])
def test_it_evicts_by_policy(pool_of, policy, stays):
    pool = pool_of(2, policy=policy)
    use(pool, A, A, A, B, C)
    assert use(pool, stays) == [True]
    assert pool.stats().size <= pool.stats().max_size


def test_it_evicts_only_the_layers_that_it_must(zoo, pool_of):
    pool = pool_of(1)
    use(pool, A)
    use(pool, B, layers=0)
    assert use(pool, A, layers="0:3") == [True]


def test_demand_outlives_the_pool(pool_of):
    use(pool_of(1), A, A, A, A)
    pool = pool_of(2)
    use(pool, A, B, B, C)
    assert use(pool, A) == [True]


def test_what_is_in_use_is_never_evicted(zoo, pool_of):
    pool = pool_of(2, policy="lru")
    with pool.use(A) as held:
        use(pool, B, C, B)
        pool.clear()
        assert use(pool, A) == [True]
        with pool.use(B), pytest.raises(preheat.NoSpaceError, match="is in use"):
            use(pool, C)
        models.assert_same(held, zoo.tensors("a"))
    assert pool.stats().in_use == 0


def test_a_request_waits_for_room_that_another_thread_holds(pool_of):
    pool, impatient = pool_of(1), pool_of(1, timeout=0)
    with ThreadPoolExecutor() as threads:
        with pool.use(A), impatient.use(A):
            waiting = threads.submit(use, pool, B)
            with pytest.raises(preheat.NoSpaceError):
                threads.submit(use, impatient, B).result()
            assert not waiting.done()
        assert waiting.result() == [False]


def test_a_selection_larger_than_the_pool_is_refused_unfetched(zoo, pool_of):
    with pytest.raises(preheat.NoSpaceError, match="fewer layers"):
        use(pool_of(0.5), A)
    assert zoo.sent("a") < zoo.layer_size


def test_residents_are_served_while_a_cold_model_loads_into_a_full_pool(zoo, pool_of):
    pool = pool_of(1)
    use(pool, A)
    zoo.hub.hold_after(zoo.size // 2)
    with ThreadPoolExecutor() as threads:
        cold = threads.submit(use, pool, B)
        assert zoo.hub.held.wait(60)
        hits = use(pool, A, A) + use(pool, A, layers=2)
        zoo.hub.release()
        cold.result()
    assert hits == [True] * 3


def test_async_requests_go_on_while_many_wait_for_one_cold_model(zoo, pool_of):
    pool = pool_of(2)

    async def request(source, name):
        async with pool.use(source) as tensors:
            models.assert_same(tensors, expected[name])

    async def main():
        await request(A, "a")
        zoo.hub.hold_after(zoo.size // 2)
        cold = [asyncio.create_task(request(B, "b")) for _ in range(50)]
        assert await asyncio.to_thread(zoo.hub.held.wait, 60)
        await request(A, "a")
        cold[0].cancel()
        assert not any(task.done() for task in cold[1:])
        zoo.hub.release()
        await asyncio.gather(*cold[1:])

    expected = {name: zoo.tensors(name) for name in "ab"}
    asyncio.run(main())
    assert zoo.sent("b") < 2 * zoo.disk_size
    with pool.use(C), pool.use(A):  # so the cancelled request holds nothing
        assert pool.stats().in_use == 2 * zoo.size


def test_a_failed_load_evicts_nothing_and_keeps_no_room(zoo, pool_of):
    pool = pool_of(1)
    use(pool, A)
    zoo.hub.fail(faults.flip(), path="/org/b/*.safetensors", at=zoo.size // 2, times=None)
    with pytest.raises(preheat.IntegrityError):
        use(pool, B)
    assert use(pool, A, C) == [True, False]


def test_versions_are_never_mixed(zoo, pool_of):
    pool = pool_of(2)
    use(pool, A, layers=0)
    zoo.add("a", seed=7)
    with pool.use(A) as tensors:
        models.assert_same(tensors, zoo.tensors("a"))


def mapped(folder):
    return [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_eviction_unmaps_at_once(zoo, cache, pool_of, framework):
    with pool_of(1, framework=framework) as pool:
        with pool.use(A) as tensors:
            alive = [weakref.ref(tensor) for tensor in tensors.values()]
        (file,) = {line.split()[-1] for line in mapped(cache.path)}
        use(pool, B)
        assert not any(reference() is not None for reference in alive)
        assert mapped(file) == []
    assert mapped(cache.path) == []


def test_it_works_where_the_disk_keeps_nothing(zoo, pool_of):
    for cache in (preheat.Cache(max_size=200_000), preheat.Cache(store=preheat.MemoryStore())):
        with pool_of(1, cache=cache).use(A) as tensors:
            models.assert_same(tensors, zoo.tensors("a"))


def test_a_local_model_and_a_gguf(zoo, pool_of, tmp_path):
    files = models.gguf_llama()
    with pool_of(1).use(models.write(files, tmp_path / "model")) as tensors:
        models.assert_same(tensors, models.reference(files))


def test_many_threads_get_the_right_tensors_within_the_budget(zoo, pool_of):
    pool = pool_of(1.5)
    expected = {name: zoo.tensors(name) for name in "abc"}

    def requests(seed):
        generator = random.Random(seed)
        for _ in range(15):
            name, layers = generator.choice("aabc"), generator.sample(range(4), 2)
            with pool.use(f"hf://org/{name}", layers=layers) as tensors:
                models.assert_same(tensors, models.layers_of(expected[name], layers))
                assert pool.stats().size <= 1.5 * zoo.size

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(requests, range(6)))
    pool.clear()
    assert (pool.stats().size, pool.stats().hits + pool.stats().misses) == (0, 90)


def test_preloading_a_source(zoo, pool_of):
    pool = pool_of(1)
    progress = pool.preload(A, layers="0:2").wait()
    assert progress.done == progress.total == 2 * zoo.layer_size
    assert use(pool, A, layers=1) == [True]
    assert pool.stats().misses == 0


def test_preloading_a_plan_fills_the_pool_likeliest_first(zoo, cache, pool_of):
    pool = pool_of(1.6)
    shares = {C: 0.1, "hf://org/gone": 0.2, A: 0.4, B: 0.3}
    job = pool.preload(zoo.plan(*({"source": s, "share": p} for s, p in shares.items())))
    with pytest.raises(preheat.NotFoundError, match="org/gone"):
        job.wait()
    assert use(pool, A) + use(pool, B, layers="0:2") == [True, True]
    assert [model.complete for model in cache.list()] == [True] * 3


def test_metrics(pool_of, zoo):
    pool, registry = pool_of(1), CollectorRegistry()
    registry.register(pool)
    use(pool, A, A, A, B)
    value = registry.get_sample_value
    assert value("preheat_pool_requests_total", {"result": "hit"}) == 2
    assert value("preheat_pool_hit_rate") == 0.5
    assert value("preheat_pool_load_seconds_count") == 2
    assert value("preheat_pool_load_seconds_sum") == pool.stats().load_seconds > 0
    assert value("preheat_pool_resident_bytes") == zoo.size


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_pool_belongs_to_one_process(pool_of):
    def child():
        with pytest.raises(preheat.UsageError, match="after the fork"):
            pool.use(A)

    pool = pool_of(1)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": "lots"},
        {"policy": "fifo"},
        {"timeout": -1},
        {"check_every": "1m"},
        {"cache": "/tmp"},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(preheat.UsageError):
        preheat.Pool(**{"max_size": "1GB", "framework": "numpy"} | options)


def test_a_preload_completes_a_model_that_is_in_use(pool_of):
    pool = pool_of(1)
    with pool.use(A, layers="0:3"):
        pool.preload(A).wait()
    assert use(pool, A) == [True]


def test_a_slow_history_does_not_hold_up_the_loop(pool_of, cache, monkeypatch):
    pool, go_on, noted = pool_of(1, cache=cache), threading.Event(), threading.Semaphore(0)
    monkeypatch.setattr(cache._core, "note", lambda _: go_on.wait(20) and noted.release())

    async def main():
        for _ in range(2):
            async with pool.use(A):
                pass

    asyncio.run(main())
    go_on.set()
    assert [noted.acquire(timeout=20) for _ in range(2)] == [True, True]


def test_slow_imports_are_over_before_the_first_request():
    code = "import sys, preheat; preheat.Pool(1, framework='numpy'); sys.modules['ml_dtypes']"
    subprocess.run([sys.executable, "-c", code], check=True)
