import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preheat._demand import POLICIES, LeastRecentlyUsed
from preheat._simulate.replay import POLICY_NAMES, Replay
from preheat._simulate.trace import Trace
from tests.preload.traces import skewed, trace_of

requests = st.text("abcde", min_size=1, max_size=14)


def fewest_misses(models, slots):
    @functools.cache
    def search(index, kept):
        if index == len(models):
            return 0
        model = models[index]
        if model in kept:
            return search(index + 1, kept)
        options = [kept] if len(kept) < slots else [kept - {victim} for victim in kept]
        return 1 + min(search(index + 1, option | {model}) for option in options)

    return search(0, frozenset())


@given(requests, st.integers(1, 4))
def test_optimal_equals_a_search_of_every_choice(models, slots):
    assert Replay(trace_of(models)).run("optimal", slots).misses == fewest_misses(models, slots)


@given(requests, st.integers(0, 4))
def test_lru_equals_the_standard_librarys(models, slots):
    oracle = functools.lru_cache(slots)(str)
    list(map(oracle, models))
    assert Replay(trace_of(models)).run("lru", slots).misses == oracle.cache_info().misses


@given(requests, st.lists(st.integers(0, 9), min_size=5, max_size=5), st.integers(0, 20))
def test_no_policy_beats_optimal_with_sizes(models, sizes, room):
    replay = Replay(trace_of(models, dict(zip("abcde", sizes, strict=True))))
    assert replay.run("optimal", room).misses == min(
        replay.run(n, room).misses for n in POLICY_NAMES
    )


def test_bytes_fetched_and_a_model_that_never_fits():
    replay = Replay(trace_of("abab", {"a": 3, "b": 100}))
    assert {replay.run(name, 10) for name in POLICY_NAMES} == {(4, 3, 203)}


def test_layers_are_shared_between_requests():
    parts = {"all": (0, 1), "first": (0,)}
    trace = Trace(list(enumerate(["first", "all", "first"])), parts, {0: 5, 1: 7})
    assert Replay(trace).run("demand", 12) == (3, 2, 12)


def test_it_runs_the_caches_policies_on_the_past_alone(monkeypatch):
    class Watched(LeastRecentlyUsed):
        def score(self, items, now, **options):
            assert max(self._last.values()) <= now
            return -super().score(items, now)

    monkeypatch.setitem(POLICIES, "lru", Watched)
    assert Replay(trace_of("abcabc")).run("lru", 2).misses == 4  # true LRU misses all six


@pytest.fixture(scope="module")
def replay():
    return Replay(trace_of(skewed(3000)))


@pytest.mark.parametrize("slots", [4, 8, 16])
def test_demand_beats_lru_on_skewed_bursts(replay, slots):
    misses = [replay.run(name, slots).misses for name in ("optimal", "demand", "lru")]
    assert misses[0] < misses[1] < 0.95 * misses[2]


def test_a_preloaded_worker_misses_less(replay):
    empty, preloaded = replay.new_workers(16)
    assert empty.requests == preloaded.requests == 20 * 20
    assert preloaded.misses < 0.4 * empty.misses
    assert Replay(trace_of("abc")).new_workers(2) is None


@pytest.mark.parametrize("name", POLICY_NAMES)
def test_the_size_for_a_target_is_the_least(replay, name):
    size = replay.size_for(name, 0.85)
    assert replay.run(name, size - 1).hit_rate < 0.85 <= replay.run(name, size).hit_rate
    assert replay.size_for(name, 1.0) is None
