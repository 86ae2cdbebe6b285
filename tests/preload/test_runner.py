import json
import threading
from pathlib import Path

import pytest

import preheat
from preheat._plans import run_plan
from preheat._plans.plan import Plan
from preheat._transfer import CallContext, Priority
from tests.support import faults, models
from tests.support.routes import Reply

A, B, C = (f"hf://org/{name}" for name in "abc")
ALL = [0, 1, 2, 3]


def cached(cache):
    return {model.source: model.layers for model in cache.list()}


def statuses(report):
    return [(model.source.partition("@")[0], model.status) for model in report.models]


def test_it_fills_the_budget_likeliest_first_and_in_layer_order(zoo, cache):
    entries = [{"source": s, "share": p} for s, p in ((C, 0.1), (A, 0.6), (B, 0.3))]
    budget = zoo.disk_size + int(2.5 * zoo.layer_size)
    report = run_plan(cache, zoo.plan(*entries, max_size=budget))
    assert statuses(report) == [(A, "ready"), (B, "partial"), (C, "skipped")]
    assert cached(cache) == {A: ALL, B: [0, 1]}
    assert budget - zoo.layer_size < report.size <= budget
    zoo.hub.reset()
    models.assert_same(cache.load(A, framework="numpy"), zoo.tensors("a"))
    cache.load(B, stage=range(2), framework="numpy")
    assert zoo.hub.sent(".safetensors") == zoo.hub.sent(".json") == 0


def test_a_repeat_fetches_nothing_and_is_not_demand(zoo, cache):
    plan = zoo.plan({"source": A, "whole": True}, B, max_size="75%")
    first, history = run_plan(cache, plan), cache._core.history.read()
    zoo.hub.reset()
    again = run_plan(cache, plan)
    assert (again.fetched, zoo.hub.sent(".safetensors")) == (0, 0)
    assert (again.size, again.models[0].path) == (first.size, first.models[0].path)
    assert cache._core.history.read() == history
    assert all(request.ahead for request in history)


def test_a_whole_model_is_a_folder_or_is_passed_over(zoo, cache):
    zoo.add("large", layers=12)
    entries = [{"source": source, "whole": True} for source in ("hf://org/large", A, B)]
    report = run_plan(cache, zoo.plan(*entries, max_size=zoo.disk_size * 19 // 10))
    assert [model.status for model in report.models] == ["skipped", "ready", "skipped"]
    assert models.read(Path(report.models[1].path)) == zoo.files["a"]
    assert cached(cache) == {A: ALL}


def test_a_percentage_is_of_the_selections(zoo, cache):
    entries = [{"source": source, "layers": "1:3"} for source in (A, B)]
    run_plan(cache, zoo.plan(*entries, max_size="50%"))
    assert cached(cache) == {A: [1, 2]}


def test_bytes_that_two_entries_share_count_once(zoo, cache):
    plan = zoo.plan({"source": A, "layers": "0:2"}, A, max_size=zoo.disk_size)
    assert statuses(run_plan(cache, plan)) == [(A, "ready"), (A, "ready")]


def test_a_dry_run_says_what_a_run_does(zoo, cache):
    plan = zoo.plan(A, B, max_size="80%")
    dry = run_plan(cache, plan, dry_run=True)
    assert cache.list() == []
    assert zoo.sent("a") < zoo.layer_size
    real = run_plan(cache, plan)
    assert [(m.size, m.layers) for m in dry.models] == [(m.size, m.layers) for m in real.models]
    assert dry.fetched == pytest.approx(real.fetched, rel=0.1)


def test_a_failure_gives_its_room_to_the_next(zoo, cache):
    zoo.hub.fail(faults.status(403), path="/org/a/*.safetensors", at=zoo.size // 2, times=None)
    plan = zoo.plan(
        "hf://org/gone", "ftp://me:SECRET@host/x?sig=SECRET", A, B, max_size=zoo.disk_size
    )
    report = run_plan(cache, plan)
    assert [model.status for model in report.models] == ["failed"] * 3 + ["ready"]
    assert "not found" in report.models[0].error
    assert "SECRET" not in repr(report)


def test_a_file_that_fails_its_hash_is_fetched_again(zoo, cache):
    rule = zoo.hub.fail(faults.flip(), path="*.safetensors", at=zoo.size // 2)
    assert not run_plan(cache, Plan.of([A])).failed
    assert rule.hits == 1
    models.assert_same(cache.load(A, framework="numpy"), zoo.tensors("a"))


@pytest.mark.parametrize("policy", ["lru", "demand"])
def test_under_the_caches_budget_later_models_evict_no_likelier_one(zoo, policy):
    max_size = int(1.8 * zoo.disk_size)
    cache = preheat.Cache(max_size=max_size, policy=policy)
    for _ in range(5):
        cache.load(C, framework="numpy")
    report = run_plan(cache, Plan.of([A, B]))
    assert statuses(report) == [(A, "ready"), (B, "partial")]
    assert cached(cache)[A] == ALL
    assert cached(cache)[B] == report.models[1].layers != []
    assert cache._core.store.usage() <= max_size


def test_unwritten_shares_go_by_the_caches_own_demand(zoo, cache):
    cache.load(C, layers=0, framework="numpy")
    report = run_plan(cache, zoo.plan(A, {"source": B, "share": 0.2}, C), dry_run=True)
    shares = [(model.source.partition("@")[0], model.share) for model in report.models]
    assert shares == [(C, 0.4), (A, 0.4), (B, 0.2)]


def test_it_gives_way_to_a_load(zoo, cache, monkeypatch):
    monkeypatch.setattr("preheat._transfer.transfer._TRICKLE", 1000)
    run_plan(cache, Plan.of([A]), dry_run=True)
    zoo.hub.reset()
    waiting, real = threading.Event(), preheat._transfer.transfer.Transfer.gives_way

    def gives_way(transfer):
        return real(transfer) and (waiting.set() or True)

    monkeypatch.setattr("preheat._transfer.transfer.Transfer.gives_way", gives_way)
    thread = threading.Thread(target=run_plan, args=(cache, Plan.of([A])))
    with cache._core.store.lease(["foreground"]):  # as a load holds while it fetches
        thread.start()
        assert waiting.wait(60)
        assert zoo.sent("a") == 0
    thread.join()
    assert cached(cache) == {A: ALL}


def test_cancelling_stops_the_whole_plan(zoo, cache):
    work = CallContext(priority=Priority.BACKGROUND)
    zoo.hub.fail(faults.call(work.cancel), path="/org/a/*.safetensors", at=zoo.size // 2)
    with pytest.raises(preheat.CancelledError):
        run_plan(cache, Plan.of([A, B]), call=work)
    assert B not in cached(cache)


def test_a_template_in_a_bucket(minio, cache):
    tensors = models.llama_tensors(width=128)
    files = {
        f"{n}.safetensors": models.safetensors_bytes(models.layers_of(tensors, [n])) for n in ALL
    }
    source = minio.put(files, "big/layers") + "/{layer_id}.safetensors"
    (model,) = run_plan(cache, Plan.of([source]).sized("60%")).models
    assert model.layers == cache.list()[0].layers == [0, 1]


TREE = {
    **{f"llama-1/{path}": data for path, data in models.llama(shards=2).items()},
    **{f"llama-2/v1/{path}": data for path, data in models.llama(seed=1).items()},
    **{f"other/{path}": data for path, data in models.llama(seed=2).items()},
    "llama-3.safetensors": models.llama(seed=3)["model.safetensors"],
    "llama-notes/README.md": b"No weights here.",
}


@pytest.mark.parametrize("where", ["bucket", "hub", "disk"])
def test_a_wildcard_finds_folders_and_files(where, minio, zoo, cache, tmp_path):
    if where == "hub":
        zoo.hub.add("org/many", TREE)
    base = {
        "bucket": lambda: minio.put(TREE, "models"),
        "hub": lambda: "hf://org/many",
        "disk": lambda: models.write(TREE, tmp_path / "models"),
    }[where]()
    report = run_plan(cache, zoo.plan({"source": f"{base}/llama-*", "share": 0.6}))
    names = [model.source.split("/llama-")[1].partition("@")[0] for model in report.models]
    assert names == ["1", "2/v1", "3.safetensors"]
    assert {(model.status, model.share) for model in report.models} == {("ready", 0.2)}
    (shards,) = run_plan(cache, Plan.of([f"{base}/llama-1/*.safetensors"])).models
    assert shards.layers == ALL


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_wildcard_over_an_owners_repos(zoo, cache, nowhere, is_mirror):
    def page(request, reply):
        if "cursor" in request.target:
            return Reply(200, {}, json.dumps([{"id": "org/ab"}, {"id": "other/a"}]).encode())
        link = {"Link": f'<{nowhere if is_mirror else ""}/api/models?cursor=1>; rel="next"'}
        return Reply(200, link, json.dumps([{"id": "org/a"}, {"id": "org/b"}]).encode())

    zoo.add("ab")
    zoo.hub.fail(page, path="/api/models", times=None)
    run_plan(cache, Plan.of(["hf://org/A*"]))
    assert cached(cache) == {A: ALL, "hf://org/ab": ALL}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("hf://org/a/zz*", "No model matches"),
        ("hf://org/*/model", "only in a source's last part"),
        ("hf://*", "only in a source's last part"),
        ("{hub}/plain/*", "cannot be listed"),
    ],
)
def test_a_wildcard_that_cannot_be_used(zoo, cache, source, cause):
    (model,) = run_plan(cache, Plan.of([source.format(hub=zoo.hub.url)])).models
    assert cause in model.error


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("s3://KEY:SECRET@bucket/m", "s3://bucket/m"),
        ("s3://KEY:SECRET/SECRET@bucket/m", "s3://bucket/m"),
        ("s3://KEY:SECRET/SECRET@bucket/m-*", "s3://bucket/m-*"),
        ("ftp://SECRET@host/m?sig=SECRET", "ftp://host/m"),
        ("ftp://me:SECRET?SECRET@host/m", "ftp://..."),
        ("ftp://me:SECRET@host/m?to=a@b&sig=SECRET", "ftp://..."),
        ("ftp://host/m#SECRET", "ftp://host/m"),
        ("me:SECRET@host.test/m?from=ftp://host", "..."),
        ("ftp://org/name@main", "ftp://org/name@main"),
    ],
)
def test_text_that_is_no_source_is_named_without_its_secrets(cache, source, name):
    (model,) = run_plan(cache, Plan.of([source])).failed
    assert model.source == name
    assert "SECRET" not in model.error


def test_a_plan_is_never_taken_for_a_model_that_is_ready(zoo, cache, tmp_path):
    unnamed = zoo.plan(A).rename(tmp_path / "plan")
    (model,) = run_plan(cache, Plan.of([str(unnamed)])).failed
    assert "end its name in .yaml" in model.error
    with pytest.raises(preheat.UsageError, match="local file"):
        preheat.Pool(1, framework="numpy").preload(f"{zoo.hub.url}/plan.yaml")


def test_a_budget_that_nothing_fits_in_warns(zoo, cache):
    with pytest.warns(UserWarning, match="No model has room in max_size, 80 B"):
        run_plan(cache, zoo.plan(A, B, max_size=80))
