import random

import pytest

from preheat._demand import POLICIES, Demand, policy_named
from preheat._errors import UsageError

HOUR, DAY = 3600, 86400


def fed(name, requests):
    policy = policy_named(name)
    for item, time in requests:
        policy.record(item, time)
    return policy


def lowest(policy, items, now):
    return min(items, key=lambda item: policy.score([item], now))


def test_policies_differ_on_a_favourite_that_was_not_the_last():
    requests = [("often", t) for t in range(10)] + [("once", 11)]
    victims = {name: lowest(fed(name, requests), ["often", "once"], 12) for name in POLICIES}
    assert victims == {"lru": "often", "lfu": "once", "demand": "once"}


@pytest.mark.parametrize("name", POLICIES)
def test_an_old_favourite_gives_way(name):
    requests = [("old", t) for t in range(1000)] + [("new", 30 * DAY)]
    assert lowest(fed(name, requests), ["new", "old"], 30 * DAY) == "old"


@pytest.mark.parametrize("name", POLICIES)
def test_what_nobody_asked_for_scores_lowest(name):
    policy = fed(name, [("a", 1.7e9)])
    now = 1.7e9 + 3000 * DAY
    assert policy.score([], now) == policy.score(["b"], now) < policy.score(["a"], now)
    assert policy.score(["a", "b", "a"], now) == policy.score(["a"], now)


@pytest.mark.parametrize("name", POLICIES)
def test_the_order_of_recording_does_not_matter(name):
    generator = random.Random(0)
    requests = [(generator.choice("abc"), generator.uniform(0, HOUR)) for _ in range(200)]
    shuffled, ordered = fed(name, requests), fed(name, sorted(requests, key=lambda r: r[1]))
    for item in "abc":
        assert shuffled.score([item], HOUR) == pytest.approx(ordered.score([item], HOUR))


def test_shares_are_parts_of_all_requests():
    demand = fed("demand", [("a", 5)] * 3 + [("b", 5)])
    assert demand.share(["a"], 5) == demand.share(["a"], 5 + DAY) == pytest.approx(0.75)
    assert demand.share(["a", "b"], 5) == pytest.approx(1)
    assert Demand().share(["a"], 0) == 0


def test_a_burst_outranks_a_slower_favourite_without_erasing_it():
    daily = [("daily", t * HOUR) for t in range(20)]
    demand = fed("demand", [*daily, *[("burst", 20 * HOUR + t) for t in range(3)]])
    assert demand.share(["burst"], 21 * HOUR) > demand.share(["daily"], 21 * HOUR) > 0.2


def test_demand_weighs_in_size_and_cost():
    demand = fed("demand", [("a", 0), ("b", 0)])
    assert demand.score(["a"], 0, size=10) < demand.score(["b"], 0, size=1)
    assert demand.score(["a"], 0, size=10, cost=100) > demand.score(["b"], 0, size=1)


def test_names():
    assert type(policy_named(" Demand ")) is Demand
    with pytest.raises(UsageError, match=r"'fifo'.*lru, lfu, demand"):
        policy_named("fifo")
