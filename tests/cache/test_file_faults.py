import json
import struct

import numpy as np
import pytest

import preheat
from preheat._system import machine
from tests.support import models
from tests.support.models import assert_same, layers_of
from tests.support.scene import MB, REPO, SOURCE, WEIGHTS, add, stack

INDEX = "model.safetensors.index.json"
GOOD = models.checkpoint(stack(2, 5000))["model.safetensors"]


def load(source=SOURCE, **options):
    return preheat.load(source, framework="numpy", **options)


@pytest.fixture(params=["hub", "local"])
def put(request, tmp_path):
    def put(files):
        if request.param == "local":
            return models.write(files, tmp_path / "model")
        request.getfixturevalue("hub").add(REPO, files)
        return SOURCE

    return put


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(200), "zip"),
        (b"<!DOCTYPE html><html><body>Sign in</body></html>", "web page"),
        (GOOD[:-100], f"{len(GOOD) - 100:,}.*{len(GOOD):,}"),
        (b"", "empty"),
        (struct.pack("<Q", 1 << 60) + GOOD[8:], "header"),
    ],
    ids=["pointer", "zip", "page", "cut", "empty", "huge"],
)
@pytest.mark.parametrize("call", [load, preheat.pull])
def test_a_file_that_is_no_weights_is_named_for_what_it_is(put, content, message, call):
    with pytest.raises(preheat.Error, match=message):
        call(put({"model.safetensors": content}))


def test_scalars_empty_tensors_and_no_tensors_load(put):
    tensors = {"scalar": np.array(2.5, np.float32), "none": np.zeros((0, 4), np.float32)}
    source = put(models.checkpoint(tensors))
    assert_same(load(source), tensors)
    assert_same(dict(preheat.stream(source, framework="numpy")), tensors)
    assert_same(load(source, names="none"), {"none": tensors["none"]})
    source = put(models.checkpoint({}))
    assert (load(source), list(preheat.stream(source))) == ({}, [])


def test_an_unknown_dtype_stops_only_a_load_that_selects_it(put, cli):
    tensors = {"odd": ("F3_NEW", [8], bytes(3)), "plain": np.ones(2, np.uint8)}
    files = {"model.safetensors": models.safetensors_bytes(tensors)}
    source = put(files)
    with pytest.raises(preheat.FrameworkError, match="'odd' has dtype 'F3_NEW'"):
        load(source)
    assert list(load(source, names="plain")) == ["plain"]
    assert models.read(preheat.pull(source)) == files
    assert "F3_NEW" in cli("inspect", source, check=True).stdout


def test_the_index_decides_and_other_weights_are_not_fetched(hub):
    strays = ["consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx"]
    strays.append("model-00003-of-00009.safetensors")
    add(hub, stack(), shards=2, **dict.fromkeys(strays, GOOD))
    assert_same(load(), stack())
    assert not set(models.read(preheat.pull(SOURCE))) & set(strays)
    assert not {request.file for request in hub.requests} & set(strays)


def test_a_missing_shard_is_named(put):
    files = models.checkpoint(stack(), 2)
    del files["model-00002-of-00002.safetensors"]
    with pytest.raises(
        preheat.NotFoundError, match=r"model-00002-of-00002\.safetensors is missing"
    ):
        load(put(files))


def test_a_tensor_that_its_shard_lacks_is_named(put):
    files = models.checkpoint(stack(), 2)
    index = json.loads(files[INDEX])
    index["weight_map"]["model.ghost"] = "model-00001-of-00002.safetensors"
    with pytest.raises(preheat.FormatError, match=r"holds 'model\.ghost', but it does not"):
        load(put(files | {INDEX: json.dumps(index).encode()}))


def test_a_tensor_in_two_files_is_refused(put):
    files = {f"model-0000{n}-of-00002.safetensors": GOOD for n in (1, 2)}
    with pytest.raises(preheat.FormatError, match=r"Both .* hold the tensor"):
        load(put(files))


@pytest.mark.parametrize("shard", ["../secret.safetensors", "/etc/secret.safetensors"])
def test_an_index_cannot_lead_out_of_its_folder(put, tmp_path, shard):
    (tmp_path / "secret.safetensors").write_bytes(GOOD)
    index = {"weight_map": {"model.layers.0.weight": shard}}
    with pytest.raises(preheat.FormatError, match="not a path inside"):
        load(put({INDEX: json.dumps(index).encode()}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_an_editor_loads(put, encoding):
    files = models.checkpoint(stack(), 2)
    text = json.dumps(json.loads(files[INDEX]), indent=1).replace("\n", "\r\n")
    assert_same(load(put(files | {INDEX: text.encode(encoding)})), stack())


def test_a_damaged_config_is_a_warning(put):
    files = models.llama(tied=True) | {"config.json": b"{oops"}
    with pytest.warns(preheat.PreheatWarning, match=r"config\.json"):
        assert "model.embed_tokens.weight" in load(put(files), stage=(1, 2))


def test_variants_are_listed_as_sources_that_load(put):
    files = {f"model.{variant}.safetensors": GOOD for variant in ("fp16", "bf16")}
    with pytest.raises(preheat.UsageError) as caught:
        load(put(files))
    choices = [line.strip() for line in str(caught.value).splitlines()[1:]]
    assert len(choices) == 2
    for choice in choices:
        assert_same(load(choice), stack(2, 5000))


def test_a_pipeline_is_pulled_whole_and_loaded_by_component(put):
    files = {"model_index.json": b"{}", "scheduler/scheduler_config.json": b"{}"}
    files |= {"unet/config.json": b"{}", "unet/diffusion_pytorch_model.safetensors": GOOD}
    files |= {f"text_encoder/{path}": data for path, data in models.llama(shards=2).items()}
    source = put(files)
    assert models.read(preheat.pull(source)) == files
    with pytest.raises(preheat.Error, match="name one component"):
        load(source)
    assert_same(load(f"{source}/unet"), stack(2, 5000))
    assert (preheat.pull(f"{source}/unet") / "config.json").exists()


def test_pickled_weights_are_pulled_and_never_loaded(put):
    files = {"config.json": b"{}", "pytorch_model.bin": b"PK\x03\x04" + bytes(5 * MB)}
    source = put(files)
    assert models.read(preheat.pull(source)) == files
    with pytest.raises(preheat.FormatError, match=r"\.bin files"):
        load(source)


def test_one_layer_loads_from_a_file_far_larger_than_memory(tmp_path):
    size = 4 * machine.memory()
    spans = {"layers.0.w": (0, MB), "layers.1.w": (MB, size), "layers.2.w": (size, size + MB)}
    header = json.dumps(
        {
            n: {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]}
            for n, (a, b) in spans.items()
        }
    ).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek(size, 1)
        file.write(b"\7" * MB)
    tensors = load(tmp_path / "model.safetensors", layers=[0, 2])
    assert [int(tensor.sum()) for tensor in tensors.values()] == [0, 7 * MB]


@pytest.mark.parametrize("origin", ["minio", "nginx"])
def test_one_file_loads_without_its_neighbours(request, origin):
    place = request.getfixturevalue(origin)
    place.put(models.checkpoint(stack(), 2), "m")
    source = f"{place.url}/m/model-00002-of-00002{WEIGHTS}"
    assert_same(load(source), layers_of(stack(), [2, 3]))
    assert_same(load(f"{place.url}/m/{INDEX}"), stack())
    index = json.loads(models.checkpoint(stack(), 2)[INDEX])
    index["weight_map"] = {name: f"m/{path}" for name, path in index["weight_map"].items()}
    place.put({INDEX: json.dumps(index).encode()})
    assert_same(load(f"{place.url}/{INDEX}"), stack())
    with pytest.raises(preheat.NotFoundError):
        load(f"{place.url}/elsewhere")


def test_a_renamed_part_of_a_split_gguf_is_not_taken_for_the_model(put):
    files = models.gguf_llama(split=3)
    with pytest.raises(preheat.FormatError, match=r"m\.gguf is one of 3 parts.*-of-00003\.gguf"):
        load(put({"m.gguf": files[min(files)]}))
