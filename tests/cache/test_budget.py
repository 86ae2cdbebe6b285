import pytest

import preheat
from tests.support.models import assert_same, layers_of
from tests.support.scene import (
    MB,
    SOURCE,
    WEIGHTS,
    add,
    assert_loaded,
    disk_use,
    size_of,
    stack,
    start_load,
)

SPARE = 250_000  # for headers, ledgers, records and folders


def load(cache, source=SOURCE, **options):
    return cache.load(source, framework="numpy", **options)


def layers_here(cache):
    return {model.source.rpartition("/")[2]: model.layers for model in cache.list() if model.layers}


@pytest.fixture
def abc(hub):
    """Three models of four layers, 1 MiB each."""
    return [add(hub, stack(seed=seed), f"org/{name}") for seed, name in enumerate("abc")]


def test_with_no_budget_nothing_is_evicted(abc, cache):
    for source in abc:
        load(cache, source)
    assert [model.complete for model in cache.list()] == [True] * 3


@pytest.mark.parametrize(("policy", "kept"), [("lru", "b"), ("lfu", "a"), ("demand", "a")])
def test_the_policy_picks_what_goes(abc, policy, kept):
    cache = preheat.Cache(max_size=8 * MB + SPARE, policy=policy)
    for source in (abc[0], abc[0], abc[0], abc[1], abc[2]):
        load(cache, source)
    assert layers_here(cache) == {kept: [0, 1, 2, 3], "c": [0, 1, 2, 3]}
    assert disk_use(cache.path) <= 8 * MB + SPARE


@pytest.mark.parametrize("policy", ["lru", "lfu", "demand"])
def test_cold_layers_go_before_hot_ones(hub, abc, policy):
    cache = preheat.Cache(max_size=6 * MB + SPARE, policy=policy)
    in_use = load(cache, abc[0])
    load(cache, abc[0], layers=[1, 3])
    load(cache, abc[1])
    assert layers_here(cache) == {"a": [1, 3], "b": [0, 1, 2, 3]}
    assert_same(in_use, stack())
    hub.reset()
    assert_same(load(cache, abc[0], layers=[1, 3]), layers_of(stack(), [1, 3]))
    assert hub.requests == []


def test_a_moving_range_makes_room_in_its_own_file(hub):
    tensors = stack(8)
    add(hub, tensors)
    cache = preheat.Cache(max_size=4 * MB + SPARE, policy="lru")
    for first in (0, 2, 4):
        layers = range(first, first + 4)
        assert_same(load(cache, layers=layers), layers_of(tensors, layers))
        assert layers_here(cache) == {"model": list(layers)}
    assert hub.sent(WEIGHTS) < 8 * MB + 10_000


def test_a_pulled_model_goes_whole(abc):
    cache = preheat.Cache(max_size=7 * MB + SPARE, policy="lru")
    folder = cache.pull(abc[0])
    load(cache, abc[0], layers=0)
    load(cache, abc[1], layers=range(3))
    assert (folder / "model.safetensors").exists()
    load(cache, abc[1])
    assert not folder.exists()
    assert layers_here(cache) == {"b": [0, 1, 2, 3]}


def test_a_pinned_model_stays_and_the_rest_passes(abc, cli):
    cache = preheat.Cache(max_size=5 * MB + SPARE)
    folder = cache.pull(abc[0])
    cli("pin", "org/a", check=True)
    assert_same(load(cache, abc[1]), stack(seed=1))
    assert layers_here(cache) == {"a": [0, 1, 2, 3], "b": [0]}
    with pytest.raises(preheat.NoSpaceError, match="is pinned"):
        cache.pull(abc[2])
    cli("unpin", "org/a", check=True)
    cache.pull(abc[2])
    assert not folder.exists()


def test_a_file_that_two_models_share_stays_for_the_hotter(hub, abc):
    twin = add(hub, stack(), "org/twin")
    cache = preheat.Cache(max_size=8 * MB + SPARE, policy="lru")
    for source in (abc[0], abc[1], twin, abc[2]):
        load(cache, source)
    assert layers_here(cache) == {"twin": [0, 1, 2, 3], "c": [0, 1, 2, 3]}


def test_a_pull_of_more_than_fits_is_refused_before_it_starts(hub, abc):
    big = add(hub, stack(8), "org/big")
    cache = preheat.Cache(max_size="6MB")
    load(cache, abc[0])
    hub.reset()
    with pytest.raises(preheat.NoSpaceError, match=r"needs 8\.39 MB.*6\.00 MB"):
        cache.pull(big)
    assert hub.sent(WEIGHTS) == 0
    with pytest.raises(preheat.NoSpaceError):
        cache.preload(big, layers=range(7)).wait()
    assert layers_here(cache) == {"a": [0, 1, 2, 3]}


def by_tensor(cache):
    with cache.open(SOURCE, "numpy") as model:
        return {name: model.get_tensor(name) for name in model.keys()}  # noqa: SIM118


@pytest.mark.parametrize("shards", [1, 5])
@pytest.mark.parametrize(
    "read", [load, lambda cache: dict(cache.stream(SOURCE, framework="numpy")), by_tensor]
)
def test_with_room_for_a_fifth_each_later_pass_hits_a_fifth(hub, read, shards, monkeypatch):
    monkeypatch.setattr("preheat._model.reading._PASSING_BATCH", 5 * MB)
    tensors = stack(40, MB // 2)
    add(hub, tensors, shards=shards)
    budget = size_of(tensors) // 5
    for number in range(3):
        hub.reset()
        cache = preheat.Cache(max_size=budget)
        assert_same(read(cache), tensors)
        assert disk_use(cache.path) <= budget
        hit = 1 - hub.sent(WEIGHTS) / size_of(tensors)
        assert not number or 0.17 < hit <= 0.2


@pytest.mark.parametrize("budget", [0, 1, 50_000])
def test_a_budget_of_next_to_nothing_still_loads(hub, budget):
    add(hub, stack(), shards=2)
    cache = preheat.Cache(max_size=budget)
    for _ in range(2):
        assert_same(load(cache), stack())
        assert sum(cache._core.store.sizes().values()) <= budget


def test_a_budget_that_was_lowered_takes_effect_on_the_next_load(abc, cache):
    for source in abc:
        load(cache, source)
    load(preheat.Cache(max_size=4 * MB + SPARE), abc[0])
    assert layers_here(cache) == {"a": [0, 1, 2, 3]}


def test_eight_processes_share_one_small_budget(hub, cache):
    budget = 10 * MB
    tensors = [stack(6, MB, seed) for seed in range(8)]
    sources = [add(hub, each, f"org/m{n}", shards=1 + n % 3) for n, each in enumerate(tensors)]
    again = "import preheat, sys\n"
    again += "for n in range(6): preheat.load(sys.argv[1], layers=n, framework='np')"
    env = {"PREHEAT_MAX_SIZE": str(budget)}
    processes = [start_load(source, before=again, env=env) for source in sources]
    for process, want in zip(processes, tensors, strict=True):
        assert_loaded(process, want)
    assert budget // 2 < disk_use(cache.path) <= budget
    assert all(result.ok for result in cache.verify())


def test_the_history_stays_small_and_remembers_old_models(abc):
    cache = preheat.Cache(max_size="9MB")
    load(cache, abc[0])
    for _ in range(300):
        load(cache, abc[1], layers=0)
    assert (cache.path / "history").stat().st_size < 9e6 / 200
    assert cache._core.history.read()[0].source == "hf://org/a"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PREHEAT_MAX_SIZE", "lots", "130MB"),
        ("PREHEAT_POLICY", "fifo", "lru, lfu, demand"),
        ("PREHEAT_OFFLINE", "maybe", "1 or 0"),
        ("PREHEAT_CACHE", "s3://bucket", "folder on this machine"),
    ],
)
def test_a_bad_setting_shows_the_right_form(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(preheat.UsageError, match=message):
        preheat.Cache()


@pytest.mark.parametrize("room", [8 * MB + 100_000, 10 * MB])
def test_a_pull_that_is_refused_evicts_nothing(hub, abc, room):
    big = add(hub, stack(8, seed=3), "org/big", shards=8)
    cache = preheat.Cache(max_size=room)
    folder = cache.pull(abc[0])
    load(cache, abc[1], layers=range(3))
    busy = {file.key for file in cache._core.catalog.snapshot(*abc[1].split("@")).files}
    with cache._core.store.lease(busy), pytest.raises(preheat.NoSpaceError):
        cache.pull(big)
    assert folder.exists()


def test_a_mirror_that_lost_its_ledger_gives_way_to_its_own_successor(abc):
    cache = preheat.Cache(max_size=4 * MB + SPARE)
    load(cache, abc[0])
    next(cache.path.glob("files/*.ledger")).unlink()
    assert (cache.pull(abc[0]) / "model.safetensors").exists()
