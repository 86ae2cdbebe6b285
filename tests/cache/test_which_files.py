"""`pull` gives a model that runs, and a load drops no tensor."""

import json
import struct
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
import pytest

import preheat
from tests.files.conftest import run
from tests.support import faults, models
from tests.support.models import assert_same, layers_of
from tests.support.scene import MB, REPO, SOURCE, stack, until

__all__ = ["run"]

INDEX = "model.safetensors.index.json"
TENSORS = models.llama_tensors()
ONE, SHARDS = models.checkpoint(TENSORS), models.checkpoint(TENSORS, 3)
[GGUF] = models.gguf_llama().values()


def made_up(paths):
    """Files of distinct contents. Those that may be loaded can be."""

    def content(path):
        if path.endswith(".safetensors"):
            return models.safetensors_bytes({"w": np.frombuffer(path.encode(), np.uint8)})
        return GGUF if path.endswith(".gguf") else json.dumps({"path": path}).encode()

    return {path: content(path) for path in paths.split()}


def held(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def load(source, **options):
    return preheat.load(source, framework="numpy", **options)


# The model, the other files that are taken, and those that are left out.
REPOS = {
    "value head": (ONE, "value_head.safetensors", ""),
    "vae and encoder": (SHARDS, "vae.pth text_encoder.pth", ""),
    "draft layer": (SHARDS, "mtp.safetensors", ""),
    "subfolder": (ONE, "speech_tokenizer/model.safetensors speech_tokenizer/config.json", ""),
    "unrelated": ({}, "llm.pt flow.safetensors hift.safetensors campplus.onnx a/b.gguf", ""),
    "unrelated folders": ({}, "a/model.safetensors b/model.safetensors", "b/pytorch_model.bin"),
    "one folder and a vae": ({}, "dit/x.safetensors vae/vae.pth README.md", ""),
    "fsdp": (
        ONE,
        "trainer_state.json optimizer.py scheduler/scheduler_config.json",
        "optimizer_0/__0_0.distcp optimizer_0/.metadata optim_world_size_2_rank_0.pt optimizer.bin "
        "pytorch_model_fsdp_0/__0_0.distcp random_states_0.pkl checkpoint-5/model.safetensors",
    ),
    "fsdp beside odd names": ({}, "policy.pt", "optim_world_size_2_rank_0.pt optimizer_1.pt"),
    "copies": (
        SHARDS,
        "tokenizer.bin diffusion_pytorch_model.safetensors model.vision.safetensors",
        "model.safetensors consolidated.safetensors pytorch_model.bin tf_model.h5 rust_model.ot "
        "model.fp16.safetensors model-00001-of-00009.safetensors original/consolidated.00.pth "
        "onnx/model_q4.onnx decoder_model.onnx m-Q8_0.gguf "
        "params_shard_0.bin fp8/model.safetensors "
        "openvino_model.bin openvino_model.xml",
    ),
    "copies of another file": (
        ONE,
        "vae.safetensors enc.0.pt enc.1.pt kl-f16.ckpt kl-f32.ckpt",
        "vae.pth vae.fp16.safetensors",
    ),
    "onnx with its data": ({}, "model.onnx weights.pb vad.onnx", "model_int8.onnx"),
    "onnx with voices": (
        {},
        "config.json onnx/model.onnx voices/af.bin voices/am.bin scaler.pkl",
        "onnx/model_q8f16.onnx onnx/model_uint8f16.onnx onnx/model_quantized.onnx",
    ),
    "exports and logs": (
        ONE,
        "all_results.json trainer_state.json",
        "onnx/model.onnx onnx/model_bnb4.onnx runs/a/events.out.tfevents.1 training_args.bin",
    ),
    "pipeline": (
        {},
        "model_index.json unet/diffusion_pytorch_model.safetensors unet/lora.safetensors "
        "vae/diffusion_pytorch_model.bin face/detector.onnx",
        "xl.safetensors unet/diffusion_pytorch_model.fp16.safetensors unet/model.onnx "
        "unet/diffusion_flax_model.msgpack vae_decoder/model.onnx",
    ),
}


@pytest.mark.parametrize(("model", "taken", "left"), REPOS.values(), ids=REPOS)
def test_a_pull_leaves_out_only_copies_and_training_state(hub, capsys, model, taken, left):
    files = model | made_up(taken)
    hub.add(REPO, files | made_up(left))
    assert models.read(preheat.pull(SOURCE)) == files
    assert ("Left out" in capsys.readouterr().err) == bool(left)
    assert [result.ok for result in preheat.Cache().verify()] == [True]
    assert held(preheat.pull(SOURCE, all=True)) == {*files, *left.split()}


def test_the_command_says_what_it_left_out_and_why(hub, run):
    left = made_up("onnx/model.onnx onnx/model_q4.onnx pytorch_model.bin optimizer.pt")
    hub.add(REPO, ONE | left)
    assert run("pull", SOURCE).err.splitlines() == [
        f"Left out of {SOURCE} (--all or --include GLOB takes them):",
        "  onnx/, pytorch_model.bin (86 B): another format or precision of weights that are taken",
        "  optimizer.pt (24 B): training state",
    ]
    done = run("pull", SOURCE, "--all", "--exclude", "onnx")
    assert held(Path(done.out.strip())) == {*ONE, "pytorch_model.bin", "optimizer.pt"}
    assert not done.err


def test_a_load_fetches_no_other_weights_and_is_complete(hub, cache):
    hub.add(REPO, ONE | made_up("value_head.safetensors"))
    assert_same(load(SOURCE), TENSORS)
    assert not hub.sent("value_head.safetensors")
    assert [model.complete for model in cache.list()] == [True]


def test_only_a_load_has_to_choose(hub):
    hub.add(REPO, made_up("a.safetensors b.safetensors"))
    preheat.pull(SOURCE)
    with pytest.raises(preheat.UsageError, match=f"Name one:\n  {SOURCE}/a.safetensors"):
        load(SOURCE)


def test_of_several_quantisations_a_pull_has_to_choose_too(hub):
    hub.add(REPO, made_up("m-Q4_K_M.gguf m-Q8_0.gguf README.md"))
    with pytest.raises(preheat.UsageError, match=f"(?s){SOURCE}:Q8_0.*--include"):
        preheat.pull(SOURCE)
    assert held(preheat.pull(SOURCE, include="*Q8_0*")) == {"m-Q8_0.gguf", "README.md"}


def test_a_folder_only_grows_and_rm_takes_all_of_it(hub, cache, tmp_path):
    more = made_up("config.json vae.pth pytorch_model.bin onnx/model.onnx onnx/model_q4.onnx")
    hub.add(REPO, ONE | more)
    folder = cache.pull(SOURCE, include=["onnx/"], exclude=["*.safetensors", "*q4.onnx", "vae.pth"])
    assert held(folder) == {"config.json", "onnx/model.onnx"}
    assert not hub.sent(".safetensors")
    assert cache.pull(SOURCE) == folder
    assert held(folder) == {*ONE, "config.json", "onnx/model.onnx", "vae.pth"}
    out = cache.export(SOURCE, tmp_path / "out", include="*.bin", exclude="*.safetensors")
    assert held(out) == {"config.json", "vae.pth", "pytorch_model.bin"}
    assert [(model.path, model.complete) for model in cache.list()] == [(str(folder), True)]
    cache.remove(SOURCE)
    assert not list(cache.path.glob("files/*.data"))


def test_preload_and_split_take_the_other_weights(hub, cache, cli, tmp_path):
    hub.add(REPO, ONE | (vae := made_up("vae.pth")))
    cache.preload(SOURCE).wait()
    assert held(preheat.Cache(offline=True).pull(SOURCE)) == {*ONE, *vae}
    cli("split", SOURCE, tmp_path / "split", check=True)
    assert (tmp_path / "split/vae.pth").read_bytes() == vae["vae.pth"]


def test_an_import_takes_what_a_pull_does(cli, tmp_path):
    folder = models.write(ONE | made_up("vae.pth pytorch_model.bin optimizer.pt"), tmp_path / "m")
    done = cli("import", folder, "--as", SOURCE, "--include", "*.bin", "--json", check=True)
    paths = {file["path"] for file in json.loads(done.stdout)["files"]}
    assert (paths, "optimizer.pt" in done.stderr) == ({*ONE, "vae.pth", "pytorch_model.bin"}, True)
    assert held(preheat.Cache(offline=True).pull(SOURCE, all=True)) == paths
    refused = cli("import", folder, "--as", "hf://org/other", "--exclude", "*.safetensors")
    assert (refused.returncode, "needs the model's weights" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"include": "*.binn"}, preheat.NotFoundError, "No file matches"),
        ({"exclude": "*"}, preheat.UsageError, "Every file is excluded"),
        ({"include": 3}, preheat.UsageError, "Cannot use include"),
        ({"all": True, "layers": 0}, preheat.UsageError, "whole files"),
    ],
)
def test_a_filter_that_cannot_be_meant_is_refused(hub, cache, tmp_path, options, error, message):
    hub.add(REPO, ONE)
    with pytest.raises(error, match=message):
        cache.export(SOURCE, tmp_path / "out", **options)


@pytest.mark.parametrize("offline", [True, False])
def test_a_folder_from_before_its_list_serves_while_the_origin_is_down(hub, cache, offline):
    hub.add(REPO, files := ONE | made_up("vae.pth"))
    folder = cache.pull(SOURCE, exclude="vae.pth")
    [model] = cache.list()
    pinned, records = f"{SOURCE}@{model.revision}", cache._core.store.records
    hub.down()
    with pytest.raises(preheat.OriginError):
        preheat.Cache(offline=True).pull(pinned)
    [key] = records.list("models/")
    record = msgspec.msgpack.decode(records.get(key))
    records.put(key, msgspec.msgpack.encode({k: v for k, v in record.items() if k != "pulled"}))
    for _ in range(1 + offline):
        with pytest.warns(preheat.PreheatWarning, match="pulled without vae.pth"):
            assert preheat.Cache(offline=offline).pull(pinned) == folder
    hub.up()
    assert cache.pull(pinned) == folder
    assert models.read(folder) == files


# Tensors


@pytest.mark.parametrize("where", ["hub", "web"])
@pytest.mark.parametrize("shards", [1, 2])
def test_a_left_over_index_is_passed_over(hub, where, shards):
    whole = {
        path: data for path, data in models.checkpoint(TENSORS, shards).items() if path != INDEX
    }
    hub.add(REPO, whole | {INDEX: SHARDS[INDEX]})
    if where == "web" and shards > 1:  # nothing says what the shards are called
        with pytest.raises(preheat.NotFoundError):
            load(hub.plain_url(REPO) + "/")
        return
    source = SOURCE if where == "hub" else hub.plain_url(REPO) + "/"
    with pytest.warns(preheat.PreheatWarning, match=f"{INDEX} names shards of which none"):
        assert_same(load(source), TENSORS)
    with pytest.warns(preheat.PreheatWarning, match=INDEX):
        assert models.read(preheat.pull(source)) == whole
    assert [model.complete for model in preheat.Cache().list()] == [True]


def test_an_index_with_some_of_its_shards_is_no_left_over(hub):
    hub.add(REPO, ONE | {path: data for path, data in SHARDS.items() if "00002-" not in path})
    with pytest.raises(preheat.NotFoundError, match=r"00002-of-00003\.safetensors is missing"):
        load(SOURCE)


def add_unlisted(hub, tensors, shards, unlisted):
    files = models.checkpoint(tensors, shards)
    listed = json.loads(files[INDEX])["weight_map"]
    index = {"weight_map": {name: listed[name] for name in listed if name not in unlisted}}
    hub.add(REPO, files | {INDEX: json.dumps(index).encode()})


# Of 39 tensors in 4 shards, this one alone of layer 0 lies in the second.
STRAGGLER = list(TENSORS)[9]


@pytest.mark.parametrize(
    ("unlisted", "selection"),
    [
        ("model.norm.weight", {}),
        ("model.norm.weight", {"names": "model.norm.weight"}),
        ("model.norm.weight", {"stage": range(3, 4)}),
        ("model.norm.weight", {"names": "*norm*"}),
        (STRAGGLER, {"layers": 0}),
    ],
)
def test_a_tensor_that_the_index_does_not_list_is_loaded(hub, tmp_path, unlisted, selection):
    add_unlisted(hub, TENSORS, 4, [unlisted])
    expected = load(models.write(ONE, tmp_path / "whole"), **selection)
    assert unlisted in expected
    assert_same(load(SOURCE, **selection), expected)


EXTRA = {"model.layers.0.self_attn.sinks": TENSORS["model.norm.weight"]}


@pytest.mark.parametrize("selection", [{"layers": 0}, {"names": "model.layers.0.*"}])
def test_an_unlisted_tensor_is_found_when_nothing_hints_at_it(hub, selection):
    add_unlisted(hub, TENSORS | EXTRA, 4, EXTRA)  # in the last shard, far from its layer
    for _ in range(2):
        hub.reset()
        assert_same(load(SOURCE, **selection), layers_of(TENSORS, [0]) | EXTRA)
    assert hub.sent(".safetensors") == 0
    cached = preheat.Cache(offline=True).load(SOURCE, framework="numpy", **selection)
    assert_same(cached, layers_of(TENSORS, [0]) | EXTRA)


def test_a_header_that_is_refused_gives_no_short_layer(hub):
    add_unlisted(hub, TENSORS | EXTRA, 4, EXTRA)
    hub.fail(faults.status(403), path="*00004-of-00004.safetensors", times=None)
    with pytest.raises(preheat.AccessError):
        load(SOURCE, layers=0)


def test_an_opened_model_knows_unlisted_tensors(hub):
    add_unlisted(hub, TENSORS, 4, layers_of(TENSORS, [3]))
    name = "model.layers.3.mlp.up_proj.weight"
    with preheat.open(SOURCE, "numpy") as model:
        assert_same({name: model.get_tensor(name)}, {name: TENSORS[name]})
    with preheat.open(SOURCE, "numpy") as model:
        assert (model.keys(), model.layers) == (sorted(TENSORS), [0, 1, 2, 3])
    assert_same(load(SOURCE, layers=3), layers_of(TENSORS, [3]))
    assert_same(dict(preheat.stream(SOURCE, framework="numpy")), TENSORS)


@pytest.mark.parametrize("selection", [{"layers": 1}, {"stage": (0, 2)}, {"stage": range(1, 2)}])
def test_one_shard_gives_no_short_layer(tmp_path, selection):
    shard = models.write(SHARDS, tmp_path / "m") / "model-00001-of-00003.safetensors"
    with pytest.raises(preheat.UsageError, match=f"one of 3 shards.*{INDEX}"):
        load(shard, **selection)
    assert_same(load(shard, names="*.0.*"), layers_of(TENSORS, [0]))


@pytest.mark.parametrize(
    "head", ["mtp-m-Q4_K_M.gguf", "m-draft-Q4_K_M.gguf", "m-Q4_K_M-MTP.gguf", "MTP/m-Q4_K_M.gguf"]
)
def test_a_draft_head_is_no_quantisation(hub, head):
    [small] = models.gguf_llama(layers=1, seed=1).values()
    files = {"m-Q4_K_M.gguf": GGUF, head: small}
    hub.add(REPO, files | {"m-F16.gguf": GGUF, head.replace("Q4_K_M", "Q8_0"): small})
    with preheat.open(f"{SOURCE}:Q4_K_M") as model:
        assert model.layers == [0, 1, 2, 3]
    assert models.read(preheat.pull(f"{SOURCE}:Q4_K_M")) == files
    with pytest.raises(preheat.NotFoundError, match="no variant Q8_0"):
        load(f"{SOURCE}:Q8_0")


def test_what_conditions_every_block_is_in_every_stage(tmp_path):
    every = ["time_embedder.mlp.0.weight", "y_embedder.table.weight"]
    names = ["x_embedder.weight", *every, *(f"blocks.{n}.w" for n in range(3))]
    folder = models.write(models.checkpoint(dict.fromkeys(names, np.zeros(4))), tmp_path / "m")
    assert load(folder, stage=(1, 3)).keys() == {*every, "blocks.1.w"}


@pytest.mark.parametrize("name", ["sha256-0a1b", "m.sft", "ggml-model.bin"])
@pytest.mark.parametrize("kind", ["model.safetensors", "m.gguf"])
def test_a_named_file_is_known_by_its_first_bytes(hub, cache, tmp_path, name, kind):
    data = ONE.get(kind, GGUF)
    folder = models.write({name: data, kind: data}, tmp_path / "m")
    expected = load(folder / kind, layers=1)
    assert_same(load(folder / name, layers=1), expected)
    hub.add(REPO, {name: data})
    assert_same(load(f"{SOURCE}/{name}", layers=1), expected)
    assert hub.sent(name) < len(data) / 2
    assert models.read(cache.pull(f"{SOURCE}/{name}")) == {name: data}
    assert [(model.layers, model.complete) for model in cache.list()] == [([0, 1, 2, 3], True)]


@pytest.mark.parametrize("whole", [True, False])
def test_a_file_that_was_pulled_as_plain_bytes_loads(hub, cache, whole):
    tensors = stack(6, 3 * MB)
    hub.add(REPO, {"m.sft": models.safetensors_bytes(tensors)})
    if whole:
        cache.pull(f"{SOURCE}/m.sft")
    else:
        hub.fail(faults.stall(), at=9 * MB)
        job = cache.preload(f"{SOURCE}/m.sft")
        until(lambda: job.progress.done >= 4 * MB)
        job.cancel()
        hub.heal()
        with pytest.raises(preheat.CancelledError):
            job.wait()
    assert_same(load(f"{SOURCE}/m.sft", layers=[1, 4]), layers_of(tensors, [1, 4]))
    assert_same(load(f"{SOURCE}/m.sft"), tensors)
    assert all(result.ok for result in cache.verify())


def with_header(text):
    return struct.pack("<Q", len(text)) + text


def gguf_of(count, pairs):
    return b"GGUF" + struct.pack("<IQQ", 3, 0, count) + pairs


SIZE = 20_000_000
ARRAY = struct.pack("<IIQ", 9, 1, 1024) + b"\x80" * 1024
BLOATED = {
    "metadata.safetensors": lambda: with_header(
        b'{"__metadata__":{"a":[' + b"[]," * (SIZE // 3) + b"[]]}}"
    ),
    "keys.gguf": lambda: gguf_of(SIZE // 20, bytes(SIZE)),
    "arrays.gguf": lambda: gguf_of(
        SIZE // 1000,
        b"".join(struct.pack("<Q", 5) + b"%05d" % n + ARRAY for n in range(SIZE // 1000)),
    ),
    INDEX: lambda: b'{"metadata":[' + b"[]," * (SIZE // 3) + b'[]],"weight_map":{}}',
}


@pytest.mark.parametrize("name", BLOATED)
def test_a_bloated_header_takes_memory_in_step_or_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(BLOATED[name]())
    tracemalloc.start()
    try:
        if name == "arrays.gguf":
            assert load(tmp_path / name) == {}
        else:
            with pytest.raises(preheat.FormatError, match="past the limit"):
                load(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 8 * SIZE
    finally:
        tracemalloc.stop()
