import ctypes
import json
import mmap
import os
import resource
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from preheat._diagnosis.profile import PHASES, _split, _TimedRequest, profile
from preheat._frameworks import Target
from preheat._origins import parse_source
from preheat._selection import Selection
from preheat._simulate.trace import trace_of
from preheat._transfer import CallContext
from tests.cli.conftest import _brief_probes, run
from tests.preload.traces import skewed
from tests.support import tools
from tests.support.scene import until

__all__ = ["_brief_probes", "run"]

A, B, C = (f"hf://org/{name}" for name in "abc")


def complete(cache):
    return {model.source for model in cache.list() if model.complete}


def test_preload_goes_on_past_a_failure_and_exits_1(run, zoo, cache):
    done = run("preload", zoo.plan("hf://org/gone", A, B, max_size="80%"), code=1)
    assert done.err.startswith("error: hf://org/gone: org/gone was not found")
    rows = [line.split()[2:4] for line in done.out.splitlines()[1:4]]
    assert rows == [["failed", "-"], ["ready", "0:4"], ["partial", "0:2"]]
    assert complete(cache) == {A}


def test_preload_takes_plain_sources(run, zoo, cache):
    arguments = ("preload", A, B, "--layers", "1:3", "--max-size", "50%", "--json")
    report = run(*arguments, "--dry-run").json
    assert [model["layers"] for model in report["models"]] == [[1, 2], []]
    assert (report["dry_run"], cache.list()) == (True, [])
    run(*arguments)
    assert [(model.source, model.layers) for model in cache.list()] == [(A, [1, 2])]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Give a plan"),
        (["a.yaml", A], "not both"),
        (["a.yaml", "--layers", "1"], "selects for itself"),
        (["--from-server"], "PREHEAT_SERVERS"),
    ],
)
def test_preload_usage(run, arguments, cause):
    assert cause in run("preload", *arguments, code=2).err


def test_watch_follows_the_plan_past_a_mistake_and_stops_cleanly(cli, zoo, cache):
    plan = zoo.plan(A)
    process = cli.start("preload", plan, "--watch", "--interval", "0.1", "--json", "--quiet")
    assert json.loads(process.stdout.readline())["models"][0]["status"] == "ready"
    zoo.plan({"sauce": B})
    assert "line 1: unknown key" in process.stderr.readline()
    zoo.plan(A, B)
    assert len(json.loads(process.stdout.readline())["models"]) == 2
    process.terminate()
    assert (process.wait(), complete(cache)) == (0, {A, B})


def test_watch_tells_of_a_trouble_once_until_it_has_been_away(cli, zoo):
    def rounds(count):
        for _ in range(count):
            zoo.hub.reset()
            until(lambda: any(it.path.endswith("/org/a/revision/main") for it in zoo.hub.requests))

    plan = zoo.plan(A, "hf://org/gone", max_size="1kB")
    process = cli.start("preload", plan, "--watch", "--interval", "0.1")
    for entries in ([A, "hf://org/gone"], [A], [A, "hf://org/gone"]):
        zoo.plan(*entries, max_size="1kB")
        rounds(4)
    process.terminate()
    told = [line[:20] for line in process.communicate()[1].splitlines() if ": " in line[:10]]
    assert told == ["error: hf://org/gone", "warning: No model ha", "error: hf://org/gone"]


def pages_in_memory(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as memory:
        pages = (ctypes.c_ubyte * -(-len(memory) // mmap.PAGESIZE))()
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(memory)), pages) == 0
    return sum(page & 1 for page in pages) / len(pages)


@pytest.mark.skipif(sys.platform != "linux", reason="drops pages with posix_fadvise")
def test_ram_fills_the_page_cache(cli, zoo, cache):
    path = cache.pull(A) / "model.safetensors"
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if (kept := pages_in_memory(path)) > 0.5:
        pytest.skip("this file system keeps its pages")
    # The kernel may take any page back at once, so count what was read, not what is still there.
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    cli("preload", A, "--ram", check=True)
    sectors = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before
    assert sectors * 512 >= (1 - kept) * path.stat().st_size - mmap.PAGESIZE


def profiled(cache, source):
    return profile(
        cache._core, parse_source(source), Selection(), Target("numpy"), CallContext(), verify=False
    )


def test_profile_tells_waiting_from_transfer(zoo, cache):
    # Only floors are asserted: a busy machine can add time to any phase, but take none away.
    zoo.hub.latency = 0.05
    assert all(row.waiting > 0.04 for row in profiled(cache, A).layers[1:-1])
    zoo.hub.latency, zoo.hub.rate = 0, 5e6
    result = profiled(cache, B)
    assert result.total.waiting + result.total.transfer > 0.7 * zoo.size / 5e6
    assert result.total.fetched == pytest.approx(zoo.size, rel=0.05)
    for row in result.layers:
        assert sum(getattr(row, phase) for phase in PHASES) == pytest.approx(row.seconds)


def test_overlapping_requests_share_the_clock():
    calls = [_TimedRequest("origin", 0, 4, waiting=1, transfer=2) for _ in range(3)]
    assert _split(calls) == pytest.approx((1, 2))
    assert _split([*calls, _TimedRequest("origin", 6, 7, transfer=1)])[0] == pytest.approx(
        2 + 15 / 13
    )


def test_profile_names_each_layers_tier(run, zoo, cache):
    cache.load(A, layers=1, framework="numpy")
    result = run("profile", A, "--layers", "1:3", "--json").json
    rows = [(row["layer"], row["tier"], row["fetched"]) for row in result["layers"]]
    assert rows == [(1, "cache", 0), (2, "origin", zoo.layer_size)]
    costs = {phase: result["total"][phase] for phase in PHASES} | {"opening": result["opening"]}
    assert result["bottleneck"] == max(costs, key=costs.get)
    assert {row.tier for row in profiled(cache, cache.pull(B)).layers} == {"local"}

    table = run("profile", A, "--cold").out
    assert "cache " not in table.partition("Bottleneck: ")[0]
    assert [model.layers for model in cache.list() if model.source == A] == [[1, 2]]
    assert list(cache.path.glob("preheat-profile-*")) == []


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("time,model\n" + "".join(f"{t:.1f},{model}\n" for t, model in skewed(1200)))
    return path


def test_simulate_at_one_size(run, trace):
    report = run("simulate", trace, "--max-size", "8", "--json").json
    rates = {name: row["miss_rate"] for name, row in report["policies"].items()}
    assert list(rates) == ["lru", "lfu", "demand", "optimal"]
    assert 0 < rates["optimal"] < rates["demand"] < rates["lru"] < 1
    assert report["policies"]["lru"]["bytes_fetched"] == round(1200 * rates["lru"])
    table = run("simulate", trace, "--max-size", "8").out
    assert f"{rates['demand']:.2%}" in table
    assert "A new worker misses" in table
    assert "has no sizes" in run("simulate", trace, "--max-size", "8GB", code=2).err


def test_simulate_finds_the_size_for_a_target(run, tmp_path):
    trace = tmp_path / "loop.csv"
    trace.write_text("time,model,size\n" + "".join(f"{t},{t % 3},2GB\n" for t in range(30)))
    assert "room for 6.00 GB reaches 85%" in run("simulate", trace).out
    assert "Is a unit missing?" in run("simulate", trace, "--max-size", "2").err
    assert "90.0% is the most" in run("simulate", trace, "--target", "0.95").out


def test_simulate_replays_the_caches_history(run, zoo, cache):
    assert "no history yet" in run("simulate", code=1).err
    cache.preload(C).wait()
    for source, layers in ((A, [0, 1]), (A, None), (A, [1]), (B, None)):
        cache.load(source, layers=layers, framework="numpy")
    assert sum(trace_of(cache._core.history.read()).sizes.values()) == 2 * zoo.size
    report = run("simulate", "--max-size", "1GB", "--json").json
    row = report["policies"]["demand"]
    assert (row["miss_rate"], row["bytes_fetched"]) == (0.75, 2 * zoo.size)


def test_the_example_worker(zoo, tmp_path):
    script = Path(__file__).parents[2] / "examples" / "worker.py"

    def get(path):
        with urllib.request.urlopen(worker.url + path) as reply:
            return reply.read().decode()

    with tools.Daemon(tmp_path / "worker") as worker:
        command = [sys.executable, script, A, B, "--max-size", zoo.size, "--port", worker.port]
        worker.launch(command, **os.environ)
        for name in "ab":
            tensors = zoo.tensors(name)
            rows = [
                tensors[key][ord("x")] for key in ("model.embed_tokens.weight", "lm_head.weight")
            ]
            assert json.loads(get(f"/embed?model=hf://org/{name}&text=x")) in [
                r.tolist() for r in rows
            ]
        assert "preheat_pool_hit_rate 0.5" in get("/metrics")
        with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
            get(f"/embed?model={C}&text=x")
        refusal.value.close()
