"""A store and a manifest in each released format. Those files are never made again or edited."""

import shutil
from pathlib import Path

import numpy as np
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
    for seed, repo in enumerate(["org/pulled", "org/part", "org/imported"])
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
    for repo, tensors in TENSORS.items():
        layers = [1, 2] if repo == "org/part" else range(4)
        assert_same(cache.load(repo, layers=layers, framework="np"), layers_of(tensors, layers))
    assert_same(models.reference(cache.pull("org/pulled")), TENSORS["org/pulled"])
    assert cache._home.history.read()[0].source == "hf://org/pulled"


def test_a_manifest_of_version_1_still_checks_its_file(tmp_path):
    folder = shutil.copytree(STORE / "hashed", tmp_path / "model")
    assert_same(preheat.load(folder, framework="np"), TENSORS["org/imported"])
    weights = folder / "model.safetensors"
    damage(weights, weights.stat().st_size - 1, unseen=True)
    with pytest.raises(preheat.IntegrityError):
        preheat.load(folder, framework="np")
