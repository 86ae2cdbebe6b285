"""A store and a manifest in each released format. Those files are never made again or edited."""

import shutil
from pathlib import Path

import numpy as np
import platformdirs
import pytest

import preheat
from tests.support import models
from tests.support.models import assert_same, layers_of
from tests.support.scene import damage

STORE = Path(__file__).with_name("format-1")
TENSORS = {
    repo: {
        f"model.layers.{layer}.weight": np.arange(16, dtype=np.float32) + 100 * layer + 1000 * seed
        for layer in range(4)
    }
    for seed, repo in enumerate(
        ["org/pulled", "org/part", "org/imported", "org/pinned", "org/uploaded"]
    )
}


def test_a_store_of_format_1_opens_whole(tmp_path):
    cache = preheat.Cache(shutil.copytree(STORE / "cache", tmp_path / "cache"), offline=True)
    assert [(m.source, m.layers, m.pinned, bool(m.path)) for m in cache.list()] == [
        ("hf://org/imported", [0, 1, 2, 3], False, False),
        ("hf://org/part", [1, 2], False, False),
        ("hf://org/pulled", [0, 1, 2, 3], True, True),
    ]
    assert [(result.ok, result.level) for result in cache.verify()] == [
        (True, "published"),
        (True, "first use"),
        (True, "file"),
    ]
    for repo, tensors in list(TENSORS.items())[:3]:
        layers = [1, 2] if repo == "org/part" else range(4)
        assert_same(cache.load(repo, layers=layers, framework="np"), layers_of(tensors, layers))
    assert_same(models.reference(cache.pull("org/pulled")), TENSORS["org/pulled"])
    assert cache._core.history.read()[0].source == "hf://org/pulled"


def source_of(repo):
    return f"preheat://{repo}" if repo == "org/uploaded" else f"hf://{repo}"


def assert_loads(cache, repos):
    for repo in repos:
        layers = [1, 2] if repo == "org/part" else range(4)
        got = cache.load(source_of(repo), layers=layers, framework="np")
        assert_same(got, layers_of(TENSORS[repo], layers))


def test_a_servers_store_of_format_1_opens_whole(tmp_path, cli):
    cache = preheat.Cache(shutil.copytree(STORE / "server", tmp_path / "cache"), offline=True)
    assert [(m.source, m.layers, m.pinned, bool(m.path)) for m in cache.list()] == [
        ("hf://org/imported", [0, 1, 2, 3], False, False),
        ("hf://org/part", [1, 2], False, False),
        ("hf://org/pinned", [0, 1, 2, 3], True, False),
        ("hf://org/pulled", [0, 1, 2, 3], False, True),
        ("preheat://org/uploaded", [0, 1, 2, 3], True, False),
    ]
    assert all(result.ok for result in cache.verify())
    assert_loads(cache, TENSORS)
    assert_same(models.reference(cache.pull("org/pulled")), TENSORS["org/pulled"])
    env = {"PREHEAT_CACHE": cache.path}
    cli("unpin", "preheat://org/uploaded", env=env, check=True)
    cli("prune", "--max-size", "0", "--older-than", "0s", env=env, check=True)
    kept = ["org/imported", "org/pinned", "org/uploaded"]
    assert [model.source for model in cache.list()] == list(map(source_of, kept))
    assert_loads(cache, kept)


def test_only_copies_leave_a_default_folder_of_format_1(monkeypatch):
    monkeypatch.delenv("PREHEAT_CACHE")
    folder = shutil.copytree(STORE / "server", platformdirs.user_cache_dir("preheat"))
    assert_loads(preheat.Cache(offline=True), TENSORS)
    shutil.rmtree(folder)
    cache = preheat.Cache(offline=True)
    assert [m.source for m in cache.list()] == ["hf://org/imported", "preheat://org/uploaded"]
    assert_loads(cache, ["org/imported", "org/uploaded"])


def test_a_manifest_of_version_1_still_checks_its_file(tmp_path):
    folder = shutil.copytree(STORE / "hashed", tmp_path / "model")
    assert_same(preheat.load(folder, framework="np"), TENSORS["org/imported"])
    weights = folder / "model.safetensors"
    damage(weights, weights.stat().st_size - 1, unseen=True)
    with pytest.raises(preheat.IntegrityError):
        preheat.load(folder, framework="np")
