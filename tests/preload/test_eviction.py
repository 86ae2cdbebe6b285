"""Demand in the real cache: what feeds it, what it outlives, and that replay foretells it."""

import time

import pytest

import preheat
from preheat._cache.history import History, Request, counted, rate_of
from preheat._demand import Demand
from preheat._plans import run_plan
from preheat._plans.plan import Plan, PlannedModel
from preheat._simulate.replay import Replay
from preheat._simulate.trace import Trace, trace_of
from tests.support.scene import MB, add, stack

HOUR = 3600
SPARE = 250_000  # for headers, ledgers, records and folders


@pytest.fixture
def abc(hub):
    """Three models of 4 MiB."""
    return [add(hub, stack(seed=n), f"org/{name}").split("@")[0] for n, name in enumerate("abc")]


def room_for_two(**options):
    return preheat.Cache(max_size=8 * MB + SPARE, **options)


def load(*sources, **options):
    """Each as after a restart. Returns the models that are then complete."""
    for source in sources:
        room_for_two(**options).load(source, framework="numpy")
    return {model.source for model in room_for_two().list() if model.complete}


def rewrite_history(cache, requests):
    (cache.path / "history").unlink()
    for request in requests:
        cache._core.history.add(request)


def test_every_way_to_read_feeds_it(abc, cache):
    cache.load(abc[0], framework="numpy")
    cache.pull(abc[0])
    dict(cache.stream(abc[0], layers=1, framework="numpy"))
    with cache.open(abc[0], "numpy") as model:
        model.get_tensor(model.keys()[0])
    with preheat.Pool("1GB", framework="numpy").use(abc[0], layers="2:4"):
        pass
    uses = [request.layers for request in cache._core.history.read() if not request.ahead]
    assert uses == [None, None, ((1, 2),), None, ((2, 4),)]


def test_it_outlives_restarts_and_evictions(abc, cache):
    a, b, c = abc
    load(*[a] * 6)
    cache.remove(a)
    assert load(b, b, a, c) == {a, c}


def test_of_equal_favourites_the_slower_to_fetch_stays(abc, cache):
    load(*abc[:2])
    first, second = cache._core.history.read()
    timed = [(first, 100.0), (second, 0.01)]
    rewrite_history(
        cache, [Request(r.time, r.model, r.source, r.size, None, 9 * MB, s) for r, s in timed]
    )
    assert load(abc[2]) == {abc[0], abc[2]}


def test_the_last_request_before_a_lull_is_no_burst(abc, cache):
    load(*abc[:2])
    (a, b), now = cache._core.history.read(), time.time()
    past = [(a, now - 5 * HOUR)] * 5 + [(b, now - 3 * HOUR)]
    rewrite_history(cache, [Request(when, r.model, r.source, r.size) for r, when in past])
    assert load(abc[2]) == {abc[0], abc[2]}


def test_preloading_again_is_not_demand(abc, cache):
    load(abc[0], abc[0])
    for _ in range(5):
        cache.preload(abc[1]).wait()
    assert load(abc[2]) == {abc[0], abc[2]}


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("policy", ["lru", "lfu", "demand"])
def test_a_plans_least_likely_model_goes_first(abc, cache, policy, whole):
    a, b, c = abc
    run_plan(cache, Plan((PlannedModel(a, 0.8, whole=whole), PlannedModel(b, 0.2, whole=whole))))
    assert load(c, policy=policy) == {a, c}


@pytest.mark.parametrize("policy", ["lru", "lfu", "demand"])
def test_replay_misses_what_the_cache_missed(abc, cache, policy):
    load(*(abc[int(digit)] for digit in "0001210212201"), policy=policy)
    history = cache._core.history.read()
    missed = sum(request.fetched > 0 for request in history)
    assert 3 < missed == Replay(trace_of(history)).run(policy, 8 * MB).misses


def test_replay_weighs_size_as_the_cache_does():
    """A large model takes longer to fetch, so it is not dropped for one half as popular."""
    sizes = {"large": 8 * 10**9, "small": 10**9, "new": 10**9}
    requests = list(enumerate(["large", "large", "small", "new", "large"]))
    trace = Trace(requests, {model: (model,) for model in sizes}, sizes)
    assert Replay(trace).run("demand", 9 * 10**9).misses == 3


def test_a_full_history_keeps_the_demand_and_the_cost(cache):
    history = History(cache._core.store, max_size=20_000_000)
    requests = [Request(0.0, "daily", "daily", 1, fetched=10**8, seconds=2.0)]
    requests += [Request(30.0 * n, "daily", "daily", 1) for n in range(1, 2000)]
    requests += [Request(60_000 + n / 10, "burst", "burst", 1) for n in range(4000)]
    for request in requests:
        history.add(request)
    kept, shares = history.read(), []
    assert len(kept) < len(requests) / 3
    for log in (requests, kept):
        demand = Demand()
        for request in counted(log):
            demand.record(request.item, request.time, request.weight)
        shares.append(demand.share([("daily", None)], 0))
    assert shares[1] == pytest.approx(shares[0], rel=0.05)
    assert rate_of(kept) == 5e7
    assert {item for _, item in trace_of(kept).requests} == {("burst", None)}
