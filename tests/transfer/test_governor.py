import pytest

import preheat
from preheat._transfer.governor import FEWEST_CONNECTIONS, MOST_CONNECTIONS, ConnectionGovernor
from tests.support.scene import MB, SOURCE, add, stack


def limits(rate_with, seconds=20.0):
    """The limit over time, on a link that gives `rate_with(connections)` bytes a second."""
    governor, now, seen = ConnectionGovernor(), 0.0, []
    while now < seconds:
        now += 0.002
        governor.received(int(rate_with(governor.limit) * 0.002), now)
        seen.append(governor.limit)
    return seen


def test_a_saturated_link_stays_at_a_few():
    seen = limits(lambda connections: 100e6)
    assert max(seen) <= 2 * FEWEST_CONNECTIONS
    assert seen.count(FEWEST_CONNECTIONS) > 0.9 * len(seen)


def test_an_origin_that_caps_each_connection_gets_them_all():
    assert limits(lambda connections: connections * 5e6, 2)[-1] == MOST_CONNECTIONS


@pytest.mark.parametrize("enough", [8, 16, 32])
def test_the_number_stops_growing_where_throughput_does(enough):
    seen = limits(lambda connections: min(connections, enough) * 5e6)
    usual = max(set(seen), key=seen.count)
    assert enough <= usual <= 2 * enough


def test_failures_halve_the_number():
    governor = ConnectionGovernor()
    governor.limit = MOST_CONNECTIONS
    governor.failed()
    assert governor.limit == MOST_CONNECTIONS // 2


def test_a_real_transfer_adds_connections_where_each_is_capped(hub):
    add(hub, stack(24, 4 * MB))
    hub.rate = 4e6
    preheat.load(SOURCE, framework="numpy")
    assert hub.peak_connections > FEWEST_CONNECTIONS


@pytest.mark.parametrize(("cores", "grows"), [(2, False), (16, True)])
def test_quick_connections_are_added_only_where_there_are_cores_for_them(cores, grows):
    governor = ConnectionGovernor(cores)
    governor.request_done(32 * MB, 0.001, 0.1)
    for step in range(1000):
        governor.received(governor.limit * MB, step * 0.002)
    assert (governor.limit > FEWEST_CONNECTIONS) == grows
