import json
import os
import time

import pytest

import preheat
from preheat._cache import upkeep
from preheat._manifest import BLOCK_SIZE
from tests.support import models
from tests.support.models import assert_same
from tests.support.scene import MB, REPO, SOURCE, WEIGHTS, add, damage, data_files, disk_use, stack


def load(source=SOURCE, **options):
    return preheat.load(source, framework="numpy", **options)


def sources(cache):
    return [model.source for model in cache.list()]


def test_ls_shows_the_model_its_revision_and_its_layers(hub, cli):
    assert cli("ls", check=True).stdout == ""
    revision = add(hub, stack(8), shards=4).rpartition("@")[2]
    load(layers=[0, 2, 3, 4])
    row = cli("ls", check=True).stdout.splitlines()[1].split()
    assert row[:2] + row[3:5] + row[-1:] == [SOURCE, revision[:12], "MB", "0,2:5", "ago"]
    folder = preheat.pull(SOURCE)
    [model] = json.loads(cli("ls", "--json", check=True).stdout)
    assert 8 * MB < model.pop("size") < 8.1 * MB
    assert time.time() - 600 < model.pop("last_used") <= time.time()
    assert model == {
        "source": SOURCE,
        "revision": revision,
        "layers": list(range(8)),
        "complete": True,
        "pinned": False,
        "path": str(folder),
        "shared": 0,
    }


def test_rm_asks_first(hub, cache, cli):
    add(hub, stack())
    load()
    assert cli("rm", SOURCE, input="n\n").returncode == 1
    strict = {"PYTHONIOENCODING": "utf-8:strict"}
    assert (
        b"Nothing was removed" in cli("rm", SOURCE, input=b"\xff\n", text=False, env=strict).stderr
    )
    unanswered = cli("rm", SOURCE, input="")
    assert (unanswered.returncode, "--yes" in unanswered.stderr) == (2, True)
    assert sources(cache) == [SOURCE]
    assert "Freed 4.2" in cli("rm", REPO, input="y\n", check=True).stdout
    left = [path for path in cache.path.glob("*/**/*") if path.is_file()]
    assert [(path.name, path.stat().st_size) for path in left] == [("models", 0)]
    assert "is not in the cache" in cli("rm", SOURCE, "--yes").stderr


def test_removing_disturbs_neither_tensors_in_use_nor_another_model(hub, cache):
    add(hub, stack(), shards=2)
    twin = add(
        hub,
        stack() | {"model.layers.3.weight": stack(1, seed=1)["model.layers.0.weight"]},
        "org/model-2",
        shards=2,
    )
    folder, other = preheat.pull(SOURCE), preheat.pull(twin)
    tensors, files = load(), models.read(other)
    assert 2 * MB < cache.remove(SOURCE) < 2.1 * MB
    assert not folder.exists()
    assert_same(tensors, stack())
    hub.reset()
    assert models.read(preheat.pull(twin)) == files
    assert hub.requests == []


def test_rm_takes_one_revision_or_one_quantisation(hub, cache):
    first = add(hub, stack())
    load()
    add(hub, stack(seed=1))
    load()
    cache.remove(first[:-28])  # as `ls` shows it
    assert [model.revision in first for model in cache.list()] == [False]
    tensors = models.llama_tensors()
    files = [models.gguf_files(tensors, f"m-{quant}", quant=quant) for quant in ("Q8_0", "Q4_0")]
    hub.add("org/gguf", files[0] | files[1])
    load("org/gguf:Q8_0")
    load("org/gguf:Q4_0")
    cache.remove("org/gguf/m-Q8_0.gguf")
    assert sources(cache) == ["hf://org/gguf:Q4_0", SOURCE]


def test_a_pinned_model_is_neither_removed_nor_pruned(hub, cache, cli):
    add(hub, stack())
    load()
    cli("pin", SOURCE, check=True)
    assert "preheat unpin" in cli("rm", SOURCE, "--yes").stderr
    assert "pinned" in cli("prune", "--max-size", "0", "--older-than", "0s", check=True).stderr
    assert [(model.pinned, model.complete) for model in cache.list()] == [(True, True)]


def test_prune_takes_an_old_revision_only_once_the_new_one_is_as_complete(hub, cache, cli):
    add(hub, stack())
    load()
    new = add(hub, stack(seed=1))
    load(layers=0)
    cli("prune", check=True)
    assert len(cache.list()) == 2
    load()
    before = disk_use(cache.path)
    assert "Would remove" in cli("prune", "--dry-run", check=True).stdout
    assert disk_use(cache.path) == before
    cli("prune", check=True)
    assert [model.revision in new for model in cache.list()] == [True]


def test_prune_by_age_and_by_size(hub, cache, cli, monkeypatch):
    for seed, name in enumerate("abc"):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda now=time.time(), s=seed: now - (40 - 19 * s) * 86400)  # noqa: B008
            load(add(hub, stack(seed=seed), f"org/{name}"))
    cli("prune", "--older-than", "30 days", check=True)
    assert sources(cache) == ["hf://org/b", "hf://org/c"]
    planned, done = (
        json.loads(cli("prune", "--max-size", "6.5 mb", "--json", *flag, check=True).stdout)
        for flag in (["--dry-run"], [])
    )
    assert planned["shrunk"] == done["shrunk"]
    assert planned["freed"] == pytest.approx(done["freed"], rel=0.02)
    assert [model.layers for model in cache.list()] == [[0, 1], [0, 1, 2, 3]]
    assert disk_use(cache.path) <= 6.5e6


def test_prune_takes_leftovers_and_nothing_of_the_users(hub, cache, cli):
    add(hub, stack())
    load()
    left = [f"files/{'a' * 32}.{'b' * 16}.data", f"files/.{'c' * 16}.tmp"]
    own = ["notes.txt", "files/notes.tmp", "pulled/mine/model.safetensors"]
    models.write(dict.fromkeys(left + own, b"x"), cache.path)
    for path in left + own:
        os.utime(cache.path / path, (0, 0))
    cli("prune", check=True)
    assert [path for path in left + own if (cache.path / path).exists()] == own
    assert [model.complete for model in cache.list()] == [True]


@pytest.mark.parametrize("unseen", [False, True])
@pytest.mark.parametrize("pulled", [False, True])
def test_verify_finds_damage_and_repair_fetches_only_that_block(hub, cache, cli, pulled, unseen):
    tensors = stack(3, 2 * BLOCK_SIZE)
    add(hub, tensors)
    folder = preheat.pull(SOURCE) if pulled else load(layers=[0, 1])
    assert ": ok" in cli("verify", check=True).stdout
    damage(data_files(cache)[0], 9 * MB, unseen=unseen)
    cache.list()
    found = cli("verify", SOURCE)
    assert (found.returncode, "model.safetensors: 4.19 MB" in found.stdout) == (1, True)
    assert not cache.verify()[0].ok
    hub.reset()
    assert "repaired" in cli("verify", "--repair", check=True).stdout
    assert hub.sent(WEIGHTS) == BLOCK_SIZE
    assert [result.damaged for result in cache.verify()] == [{}]
    if pulled:
        assert models.read(folder) == models.checkpoint(tensors)


@pytest.mark.filterwarnings("ignore::preheat.PreheatWarning")
def test_repair_mends_a_header_and_a_folder_that_lost_a_file(hub, cache):
    files = models.llama()
    hub.add(REPO, files)
    folder = preheat.pull(SOURCE)
    (folder / "config.json").unlink()
    damage(folder / "model.safetensors", 20, unseen=True)
    [result] = cache.verify(repair=True)
    assert (sorted(result.damaged), result.ok) == (["config.json", "model.safetensors"], True)
    assert models.read(folder) == files


def test_a_repair_that_cannot_fetch_says_so(hub, cache, cli):
    add(hub, stack())
    load()
    damage(data_files(cache)[0], MB)
    failed = cli("verify", "--repair", env={"PREHEAT_OFFLINE": 1})
    assert (failed.returncode, "offline" in failed.stderr) == (1, True)


def test_prune_keeps_a_revision_until_all_that_it_has_is_replaced(hub, cache, cli):
    asked_by_commit = add(hub, stack(seed=2))
    load(asked_by_commit)
    add(hub, stack())
    load(layers=[0, 1])
    add(hub, stack(seed=1))
    load(layers=[1, 2])
    cli("prune", check=True)
    assert len(cache.list()) == 3
    load(layers=0)
    cli("prune", check=True)
    assert sorted(model.layers for model in cache.list()) == [[0, 1, 2], [0, 1, 2, 3]]


def test_a_size_that_has_lost_its_unit_empties_nothing(cli):
    refused = cli("prune", "--max-size", "200")
    assert (refused.returncode, "Write 200GB" in refused.stderr) == (2, True)


@pytest.mark.filterwarnings("ignore:.*damaged or edited")
def test_files_that_were_never_pulled_are_not_damage(hub, cache):
    files = models.llama() | {"README.md": b"x" * 100_000}
    hub.add(REPO, files)
    folder = preheat.pull(f"{SOURCE}/model.safetensors")
    load()
    assert [result.damaged for result in cache.verify()] == [{}]
    assert preheat.pull(SOURCE) == folder
    damage(folder / "README.md", 5, unseen=True)
    [result] = cache.verify(repair=True)
    assert (list(result.damaged), result.repaired) == (["README.md"], True)
    assert models.read(folder) == files


def test_prune_spares_a_model_that_arrives_while_it_runs(hub, cache, monkeypatch):
    add(hub, stack())

    def slowly(home, held):
        preheat.pull(SOURCE)
        return set()

    monkeypatch.setattr(upkeep, "_old_revisions", slowly)
    upkeep.prune(cache._core)
    assert [model.complete for model in cache.list()] == [True]


@pytest.mark.parametrize("kind", ["models", "snapshots"])
def test_a_pinned_model_outlives_damage_to_its_record(hub, cache, cli, monkeypatch, kind):
    pinned = add(hub, stack())
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time(): now - 86400)  # noqa: B008
        folder = preheat.pull(SOURCE)
    cli("pin", SOURCE, check=True)
    os.utime(folder, (0, 0))
    [record] = cache.path.glob(f"records/{kind}/*")
    record.write_bytes(b"damaged")
    kept = set(cache.path.glob("*/**/*"))
    for flags in (["--dry-run"], [], ["--max-size", "0"]):
        done = cli("prune", *flags, "--json", check=True)
        assert "warning: The record of a pinned" in done.stderr
        assert json.loads(done.stdout)["freed"] == 0
    other, small = add(hub, stack(seed=1), "org/other"), preheat.Cache(max_size=6 * MB)
    with pytest.raises(preheat.NoSpaceError, match="is pinned"):
        small.pull(other)
    assert kept <= set(cache.path.glob("*/**/*"))
    hub.reset()
    assert preheat.pull(pinned) == folder
    assert hub.sent(WEIGHTS) == 0
    assert [model.pinned for model in cache.list() if model.source == SOURCE] == [True]
    assert cli("prune", check=True).stderr == ""


def test_prune_takes_an_unreadable_model_once_its_pin_is_deleted(hub, cache, cli):
    load(add(hub, stack()))
    cli("pin", SOURCE, check=True)
    [record], [pin] = cache.path.glob("records/models/*"), cache.path.glob("records/pins/*")
    record.unlink()
    assert f"delete {pin.relative_to(cache.path)} in" in cli("prune", check=True).stderr
    pin.unlink()
    cli("prune", check=True)
    assert data_files(cache) == []
