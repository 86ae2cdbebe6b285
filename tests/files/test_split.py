import json
import os

import pytest

import preheat
from preheat._cache.files import destination
from tests.files.helpers import REPO, SOURCE, load, size_of
from tests.support import faults, models

FILES = models.llama(layers=12, width=32, shards=3) | {"tokenizer.json": b"{}"}
TENSORS = models.reference(FILES)
INDEX = "model.safetensors.index.json"
WRITTEN = {f"model-{name}.safetensors" for name in (*range(12), "input", "output")}


@pytest.fixture
def original(tmp_path):
    return models.write(FILES, tmp_path / "original")


@pytest.fixture
def layers(run, original, tmp_path):
    run("split", original, tmp_path / "layers")
    return tmp_path / "layers"


def test_writes_a_layer_a_file_with_an_index(run, original, tmp_path):
    source = run("split", original, tmp_path / "out").out.strip()
    files = models.read(tmp_path / "out")
    assert source == f"{tmp_path}/out/model-{{layer_id}}.safetensors"
    assert set(os.listdir(tmp_path / "out")) == WRITTEN | {INDEX, "config.json", "tokenizer.json"}
    models.assert_same(models.reference(files), TENSORS)
    index = json.loads(files[INDEX])
    assert index["metadata"]["total_size"] == size_of(TENSORS)
    assert index["weight_map"]["model.layers.10.mlp.up_proj.weight"] == "model-10.safetensors"
    assert index["weight_map"]["model.embed_tokens.weight"] == "model-input.safetensors"
    assert index["weight_map"]["lm_head.weight"] == "model-output.safetensors"
    models.assert_same(load(source, layers=10), models.layers_of(TENSORS, [10]))


def test_a_template_without_the_prefix_loads_through_the_index(layers):
    got = load(layers / "{layer_id}.safetensors", layers=10)
    models.assert_same(got, models.layers_of(TENSORS, [10]))


def test_transformers_opens_the_folder(layers):
    from transformers import AutoModelForCausalLM

    models.assert_same(AutoModelForCausalLM.from_pretrained(layers).state_dict(), TENSORS)


def test_to_a_bucket_and_back_by_layer(hub, minio, run, cache, small_windows):
    hub.add(REPO, FILES)
    rule = hub.fail(faults.flip(), path="*-00002-*", at=20_000)
    dest = f"{minio.url}/big/layers/model-{{layer_id}}.safetensors"
    assert run("split", SOURCE, dest).out == f"{dest}\n"
    assert rule.hits == 1
    assert sum(model.size for model in cache.list()) < size_of(TENSORS) / 3
    models.assert_same(
        models.reference({n: minio.get(f"big/layers/{n}") for n in WRITTEN}), TENSORS
    )
    models.assert_same(load(dest, layers=[2, 11]), models.layers_of(TENSORS, [2, 11]))
    [model] = [model for model in cache.list() if model.source == dest]
    assert model.layers == [2, 11]
    models.assert_same(load(f"{minio.url}/big/layers"), TENSORS)
    assert "is there already" in run("split", SOURCE, dest, code=1).err
    run("split", SOURCE, dest, "--force")


def test_a_bucket_gets_nothing_of_a_file_that_fails_its_hash(hub, minio, run, small_windows):
    hub.add(REPO, models.llama())
    hub.fail(faults.flip(), path="*.safetensors", at=20_000, times=None)
    assert "is published for it" in run("split", SOURCE, minio.url, code=1).err
    assert minio.server.client.list_objects_v2(Bucket=minio.name)["KeyCount"] == 0


def test_on_the_way_to_a_bucket_one_layer_at_a_time_is_on_disk(minio, run, tmp_path, monkeypatch):
    staged, upload = [], destination.Destination.ready

    def ready(self, path):
        staged.append(sum(p.stat().st_size for p in self.staged(path).parent.iterdir()))
        upload(self, path)

    monkeypatch.setattr(destination.Destination, "ready", ready)
    run("split", models.write(models.llama(layers=12), tmp_path / "in"), minio.url)
    assert max(staged) < 1.5 * len(minio.get("model-0.safetensors"))


@pytest.mark.parametrize("index_above", [False, True])
def test_a_web_server_is_asked_only_for_the_files_needed(nginx, layers, original, index_above):
    files = models.read(layers)
    if index_above:
        index = json.loads(files.pop(INDEX))
        index["weight_map"] = {name: f"layers/{at}" for name, at in index["weight_map"].items()}
        nginx.put({INDEX: json.dumps(index).encode()})
    source = nginx.put(files, "layers") + "/model-{layer_id}.safetensors"

    def opened():
        found = [r.path for r in nginx.requests if r.method == "GET" and r.status < 300]
        return {path.rpartition("/")[2] for path in found if path.endswith(".safetensors")}

    models.assert_same(load(source, layers=3), models.layers_of(TENSORS, [3]))
    assert opened() == {"model-3.safetensors"}
    models.assert_same(load(source, stage=range(11, 12)), load(original, stage=range(11, 12)))
    # Without the index at hand, only the first layer can say what every stage needs of it.
    needed = (3, 11, "input", "output", *([0] if index_above else []))
    assert opened() <= {f"model-{name}.safetensors" for name in needed}


def test_ids_may_have_leading_zeros_and_need_no_index(minio, layers, cache):
    files = models.read(layers)
    renamed = {f"layer_{name.removeprefix('model-'):0>15}": files[name] for name in WRITTEN}
    source = minio.put(renamed, "m") + "/layer_{layer_id}.safetensors"
    models.assert_same(load(source, layers=7), models.layers_of(TENSORS, [7]))
    assert cache.list()[0].size < 2 * len(files["model-7.safetensors"])
    outside = {name: tensor for name, tensor in TENSORS.items() if ".layers." not in name}
    models.assert_same(load(source, layers="7,outside"), models.layers_of(TENSORS, [7]) | outside)
    stages = [load(source, stage=(rank, 3)) for rank in range(3)]
    models.assert_same(stages[0] | stages[1] | stages[2], TENSORS)


def test_layers_left_from_a_larger_model_are_refused(run, layers, tmp_path):
    smaller = models.write(models.llama(layers=2), tmp_path / "smaller")
    before = models.read(layers)
    assert "holds other weights" in run("split", smaller, layers, "--force", code=1).err
    assert models.read(layers) == before


def test_what_cannot_be_split_says_why(run, original, tmp_path):
    quantised = models.write(models.gguf_llama(), tmp_path / "quantised")
    flat = models.write(models.checkpoint({"w": TENSORS["lm_head.weight"]}), tmp_path / "flat")
    assert "Q8_0" in run("split", quantised, tmp_path / "out", code=1).err
    assert "no numbered layers" in run("split", flat, tmp_path / "out", code=1).err
    assert "Give a folder" in run("split", original, tmp_path / "{layer_id}.gguf", code=2).err
    assert "Cannot write to" in run("split", original, SOURCE, code=2).err
    assert not (tmp_path / "out").exists()
    assert not preheat.Cache().list()


def test_a_file_in_a_buckets_subfolder_is_not_replaced(minio, run, tmp_path):
    folder = models.write(models.llama() | {"sub/notes.md": b"new"}, tmp_path / "m")
    dest = minio.put({"sub/notes.md": b"mine"}, "out")
    assert "notes.md is there already" in run("split", folder, dest, code=1).err
    assert minio.get("out/sub/notes.md") == b"mine"


def test_json_lists_each_file_with_its_size(run, original, tmp_path):
    listed = run("split", original, tmp_path / "out", "--json").json["files"]
    files = models.read(tmp_path / "out")
    assert listed == [{"path": path, "size": len(files[path])} for path in sorted(files)]
