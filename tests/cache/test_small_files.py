import pytest

import preheat
from preheat._cache import core_of
from preheat._cache.inventory import held_models
from tests.support import models
from tests.support.scene import stack

SOURCE = "hf://org/name"
SMALL = {"tokenizer.json": b"{}", "2_Dense/model.safetensors": models.llama(1)["model.safetensors"]}


@pytest.mark.parametrize("shards", [1, 2])
def test_a_pull_without_weights_is_no_model_until_a_pull_with_them(hub, cache, shards):
    files = models.llama(shards=shards) | SMALL
    hub.add("org/name", files | {"optimizer.pt": b"state"})
    folder = cache.pull(SOURCE, weights=False)
    assert models.read(folder) == SMALL | {"config.json": files["config.json"]}
    assert not any(
        r.file and r.file.endswith("safetensors") for r in hub.requests if r.file not in SMALL
    )
    assert [(model.complete, model.path) for model in cache.list()] == [(False, None)]
    assert all(it.ok for it in cache.verify())
    hub.down()
    assert preheat.Cache(offline=True).pull(SOURCE, weights=False) == folder
    hub.up()
    assert cache.pull(SOURCE) == folder
    assert (models.read(folder), cache.list()[0].path) == (files, str(folder))


def test_weights_that_cannot_be_loaded_are_left_out_too(hub, cache):
    hub.add("org/name", {"config.json": b"{}", "pytorch_model.bin": b"pickle"})
    assert models.read(cache.pull(SOURCE, weights=False)) == {"config.json": b"{}"}
    assert cache.list()[0].path is None
    assert str(cache.pull(SOURCE)) == cache.list()[0].path


def test_a_source_with_nothing_else_says_so(hub, cache):
    hub.add("org/name", models.checkpoint(models.llama_tensors()))
    with pytest.raises(preheat.NotFoundError, match="nothing but weights"):
        cache.pull(SOURCE, weights=False)


def test_a_model_with_such_a_folder_still_loses_its_layers_one_by_one(cli, hub, cache):
    hub.add("org/name", models.checkpoint(stack(4), 2) | SMALL)
    small = models.read(folder := cache.pull(SOURCE, weights=False))
    cache.load(SOURCE, framework="numpy")
    cli("prune", "--max-size", "3MB", check=True)
    assert 0 < len(cache.list()[0].layers) < 4
    assert models.read(folder) == small
    assert preheat.Cache(offline=True).pull(SOURCE, weights=False) == folder


def test_mending_such_a_folder_adds_nothing_to_it(hub, cache):
    hub.add("org/name", models.llama(shards=2) | SMALL)
    small = models.read(folder := cache.pull(SOURCE, weights=False))
    cache.load(SOURCE, framework="numpy")
    (folder / "tokenizer.json").unlink()
    held_models(core_of(cache))[0].mend_folder()
    assert models.read(folder) == small
