"""Tied names, wherever a pushed model's tensors go."""

import json
import urllib.request
from collections import UserDict

import numpy as np
import pytest

import preheat
from preheat._cache.files.pushing import tensors as payloads
from preheat._formats.ties import tie_metadata
from preheat._transfer import scan
from tests.support import models
from tests.support.models import assert_same

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FIRST, LAST = (f"model.layers.{n}.mlp.up_proj.weight" for n in (0, 2))
GATE, UP = (f"model.layers.1.mlp.{it}_proj.weight" for it in ("gate", "up"))


@pytest.fixture
def tensors(monkeypatch):
    monkeypatch.setattr(payloads, "SHARD_SIZE", 100_000)
    tensors = models.llama_tensors(layers=3, tied=True)
    return tensors | {HEAD: tensors[EMBEDDING], LAST: tensors[FIRST], UP: tensors[GATE]}


def load(source, **selection):
    return preheat.load(source, framework="numpy", **selection)


def test_export_writes_the_names_that_were_selected(tensors, tmp_path):
    source = preheat.push(tensors, tmp_path / "m")
    preheat.Cache().export(source, tmp_path / "all", names="*")
    assert_same(got := load(tmp_path / "all"), tensors)
    assert got[HEAD] is got[EMBEDDING]
    for layer in (0, 2):
        preheat.Cache().export(source, out := tmp_path / f"{layer}", layers=layer)
        assert_same(load(out), models.layers_of(tensors, [layer]))
    with preheat.open(source, "numpy") as model:
        assert sorted(model.offset_keys()) == model.keys()


def test_each_layer_of_a_split_is_whole(tensors, tmp_path, run, monkeypatch):
    monkeypatch.setattr(scan, "WINDOW", 4 << 20)  # both copies of the embedding take several
    tensors[EMBEDDING] = tensors[HEAD] = np.arange(3 << 20, dtype=np.int32)
    template = run("split", preheat.push(tensors, tmp_path / "m"), tmp_path / "out").out.strip()
    got = load(template)
    assert all(np.array_equal(got.pop(name), tensors[name]) for name in (EMBEDDING, HEAD))
    assert_same(got, {n: it for n, it in tensors.items() if n not in (EMBEDDING, HEAD)})
    for layer in range(3):
        assert_same(load(template, layers=layer), models.layers_of(tensors, [layer]))


def test_the_servers_layers_are_whole(tensors, server, name):
    preheat.push(tensors, name)
    for layer in range(3):
        with urllib.request.urlopen(f"{server.url}/v1/layer?source={name}&layer={layer}") as reply:
            got = models.reference({"layer.safetensors": reply.read()})
        assert_same(got, models.layers_of(tensors, [layer]))


def test_a_copied_tie_does_not_hide_a_tensor_of_another_shard(tmp_path):
    stale, tensors = tie_metadata({HEAD: EMBEDDING}), {HEAD: np.ones(3), EMBEDDING: np.zeros(3)}
    homes = {HEAD: "a.safetensors", EMBEDDING: "b.safetensors"}
    files = {homes[n]: models.safetensors_bytes({n: it}, stale) for n, it in tensors.items()}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": homes}).encode()
    folder = models.write(files, tmp_path / "m")
    assert_same(load(folder), tensors)
    assert_same(load(folder, names=HEAD), {HEAD: tensors[HEAD]})


def test_tensors_that_are_made_one_after_another_are_not_tied(tmp_path):
    class Lazy(UserDict):
        def __getitem__(self, name):
            return self.data[name].copy().T

    lazy = Lazy({f"w{n}": np.full((3, 4 + n % 2), n) for n in range(16)})
    assert_same(load(preheat.push(lazy, tmp_path / "m")), dict(lazy))
