import json

import pytest

import preheat
from preheat._plans import run_plan
from preheat._plans.plan import Plan
from preheat._plans.ranking import _selection
from preheat._selection import Selection
from tests.preload.test_commands import A, B, C, complete, profiled, until
from tests.support.preheat_server import PreheatServer


@pytest.fixture
def server(zoo, tmp_path):
    with PreheatServer(tmp_path / "server") as server:
        yield server


@pytest.fixture
def ask(server, tmp_path):
    """Another worker's requests, which the server has heard of by the time this returns."""
    cache = preheat.Cache(tmp_path / "other", servers=server.url)
    pool = preheat.Pool("1GB", framework="numpy", cache=cache)
    served = preheat.Cache(server.cache)._core.history

    def ask(source, times, **selection):
        before = sum(not request.ahead for request in served.read())
        for _ in range(times):
            with pool.use(source, **selection):
                pass
        until(lambda: sum(not request.ahead for request in served.read()) >= before + times)

    return ask


def test_a_new_worker_starts_from_the_clusters_demand(zoo, server, ask, tmp_path):
    ask(C, 6)
    ask(B, 3, layers="1:3")
    ask(A, 1)
    cache = preheat.Cache(servers=server.url)
    zoo.hub.reset()
    report = run_plan(cache, Plan().sized(int(1.6 * zoo.size)), from_server=True)
    assert [model.share for model in report.models] == sorted(m.share for m in report.models)[::-1]
    assert {m.source: m.layers for m in cache.list()} == {C: [0, 1, 2, 3], B: [1, 2]}
    assert zoo.hub.sent(".safetensors") == 0

    plan = zoo.plan({"source": A, "share": 0.9}, {"source": "org/c@main", "share": 0.1})
    first, _ = run_plan(cache, plan, from_server=True, dry_run=True).models
    assert first.source.startswith(C)

    empty = preheat.Cache(tmp_path / "empty", servers=server.url)
    pool = preheat.Pool(zoo.disk_size, framework="numpy", cache=empty)
    pool.preload(from_server=True).wait()
    with pool.use(C):
        assert pool.stats().hit_rate == 1
    assert {row.tier for row in profiled(empty, A).layers} == {"server"}


def test_watch_follows_the_servers_demand(cli, cache, server, ask):
    ask(A, 1)
    process = cli.start(
        "preload", "--from-server", server.url, "--watch", "--interval=0.1", "--json"
    )
    assert json.loads(process.stdout.readline())["models"][0]["source"].startswith(A)
    ask(B, 3)
    until(lambda: complete(cache) == {A, B})


@pytest.mark.filterwarnings("ignore:Going on without")
def test_without_its_server_a_plan_goes_by_its_own_shares(zoo, nowhere):
    cache = preheat.Cache(servers=nowhere)
    with pytest.warns(preheat.PreheatWarning, match="plan's own shares"):
        assert not run_plan(cache, zoo.plan(A), from_server=True).failed
    with pytest.raises(preheat.OriginError, match="Cannot get the demand"):
        run_plan(cache, Plan(), from_server=True)


@pytest.mark.parametrize(
    ("runs", "selection"),
    [
        (None, {}),
        (((1, 3), (5, 6)), {"layers": "1:3,5"}),
        (((-1, 2),), {"stage": "0:2"}),
        (((-1, 0), (2, 4)), {"stage": "2:4"}),
    ],
)
def test_a_request_beyond_the_layers_was_a_stages(runs, selection):
    assert _selection(runs) == Selection.of(**selection)
