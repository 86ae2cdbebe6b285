"""The rules by which members share out pieces, in a simulation that runs the real `Schedule`."""

import itertools
import random

import pytest

from preheat._manifest import BLOCK_SIZE
from preheat._peers import CLIQUE, MOST_BLOCKS, WantedPieces
from preheat._spans import Spans
from tests.support.swarm_simulation import LINK, Node, Simulation, block_edges, fleet

EDGES = block_edges(layers=8)
SIZE = EDGES[-1]
UNIT = SIZE / LINK


def nodes(count, **options):
    return [Node(f"node{number}", **options) for number in range(count)]


def run(group, **options):
    done = Simulation(group, EDGES, **options).run()
    return max(it.ended or 0 for it in group) / UNIT, done.origin_bytes / SIZE


def test_pieces_are_whole_blocks_and_the_same_whatever_is_wanted():
    whole = WantedPieces("key", EDGES, [(0, SIZE)])
    assert [span[1] for span in whole.spans[:-1]] == [span[0] for span in whole.spans[1:]]
    assert {edge for span in whole.spans for edge in span} <= set(EDGES)
    assert max(end - start for start, end in whole.spans) <= BLOCK_SIZE + (1 << 20)
    part = WantedPieces("key", EDGES, [(EDGES[20], EDGES[50])])
    assert set(part.spans[1:-1]) < set(whole.spans)
    tiny = WantedPieces("key", range(0, 10_001, 10), [(0, 10_000)])
    assert {end - start for start, end in tiny.spans[:-1]} == {10 * MOST_BLOCKS}


@pytest.mark.parametrize("count", [2, 4, 8])
def test_the_origin_is_read_once_however_they_start(count):
    for seed in range(3):
        group = fleet(count, seed=seed)
        time, origin = run(group)
        assert origin == pytest.approx(1)
        assert time - max(it.starts for it in group) / UNIT < 1.5


def test_a_slow_member_costs_little_more_than_its_last_piece():
    *others, slow = group = nodes(4)
    slow.rate /= 10
    _, origin = run(group)
    assert max(it.ended for it in others) < 1.3 * UNIT + 4
    assert origin < 1.15


@pytest.mark.parametrize("cold", [1, 4])
@pytest.mark.parametrize("speed", [1, 0.1, 0.01])
def test_the_origin_stands_in_for_a_slow_member_that_has_it_all(cold, speed):
    warm, *others = group = nodes(cold + 1)
    warm.has, warm.wants, warm.rate = Spans.first(SIZE), [], speed * LINK
    _, origin = run(group)
    assert max(it.ended for it in others) < 2 * UNIT + 8
    assert origin < 1.2 if speed < 1 else origin == 0


@pytest.mark.parametrize("cold", [4, 8])
def test_one_member_that_has_it_all_sends_it_about_once(cold):
    warm, *_ = group = nodes(cold + 1)
    warm.has, warm.wants = Spans.first(SIZE), []
    assert run(group, origin_rate=0)[0] < 2.2


def test_a_slower_origin_is_tried_and_left():
    warm, _ = group = nodes(2)
    warm.has, warm.wants, warm.rate = Spans.first(SIZE), [], LINK / 10
    time, origin = run(group, origin_rate=LINK / 100)
    assert time < 10.5
    assert origin < 0.05


@pytest.mark.parametrize("fate", ["dies", "stalls"])
def test_a_lost_member_costs_only_what_it_alone_had(fate):
    group = nodes(4)
    setattr(group[0], fate, UNIT / 2)
    time, origin = run(group)
    assert time < 1.5 + (fate == "stalls")
    assert origin < 1.2


def test_lists_that_differ_cause_no_deadlock():
    for seed in range(4):
        chance, group = random.Random(seed), fleet(6, seed=seed)
        ids = [it.id for it in group]
        run(group, lists={it: {it, *chance.sample(ids, 3)} for it in ids})
        assert all(it.has.covers(0, SIZE) for it in group)


def test_a_large_fleet_has_few_neighbours_each():
    group = fleet(64, rough=True)
    _, origin = run(group)
    assert origin < 1.4
    counts = sorted(len(it.contacts) for it in group)
    assert counts[32] < CLIQUE
    assert counts[-1] < 40


def test_the_few_who_want_a_model_find_each_other_in_a_large_fleet():
    group = fleet(400)
    for node in group[12:]:
        node.wants = []
    _, origin = run(group)
    assert origin < 1.05
    assert not any(it.has for it in group[12:])
    assert max(len(it.contacts) for it in group) < 48


def test_stages_of_a_large_fleet_are_each_read_once():
    group, cuts = fleet(48), EDGES[:: len(EDGES) // 3][:3]
    stages = list(itertools.pairwise([*cuts, SIZE]))
    for node, stage in zip(group, itertools.cycle(stages)):
        node.wants = [stage]
    _, origin = run(group)
    assert origin < 1.1
    assert all(list(it.has) == it.wants for it in group)


def test_with_the_origin_down_a_member_looks_further():
    joiner, warm, *others = group = fleet(60)
    warm.has = Spans.first(SIZE)
    for node in (warm, *others):
        node.wants = []
    run(group, origin_rate=0)
    assert joiner.has.covers(0, SIZE)
