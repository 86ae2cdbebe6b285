import json
import shutil
import struct
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import preheat
from preheat._transfer import transfer
from tests import architectures
from tests.support import faults, models
from tests.support.models import assert_same, layers_of
from tests.support.scene import (
    MB,
    REPO,
    SOURCE,
    WEIGHTS,
    add,
    assert_loaded,
    disk_use,
    size_of,
    stack,
    start_load,
)


def load(source=SOURCE, **options):
    return preheat.load(source, framework="numpy", **options)


def headers_of(files):
    """The bytes of every header, as far as one first request may overshoot it."""
    shards = [data for path, data in files.items() if path.endswith(WEIGHTS)]
    return sum(
        max(8 + struct.unpack("<Q", data[:8])[0], len(data) // 4096, 4096) for data in shards
    )


@pytest.mark.parametrize("origin", ["hub", "minio", "gcs", "azure", "nginx", "local"])
@pytest.mark.parametrize("shards", [1, 3])
def test_every_origin_loads_streams_and_pulls(request, tmp_path, origin, shards):
    files = models.llama(shards=shards) | {"tokenizer.json": b"{}"}
    if origin == "hub":
        request.getfixturevalue("hub").add(REPO, files)
        source = SOURCE
    elif origin == "local":
        source = str(models.write(files, tmp_path / "model"))
    else:
        place = request.getfixturevalue(origin)
        place.put(files, "m")
        source = f"{place.url}/m"
    want = models.reference(files)
    assert_same(load(source, layers=[1, 3]), layers_of(want, [1, 3]))
    assert_same(dict(preheat.stream(source, framework="numpy")), want)
    assert models.read(preheat.pull(source)) == files
    with preheat.open(source, "numpy") as model:
        assert_same(load(model.source), want)


@pytest.mark.parametrize("shards", [1, 4])
def test_a_layer_range_costs_its_own_bytes_on_the_wire_and_on_disk(hub, cache, shards):
    files = models.llama(layers=12, width=256, shards=shards)
    hub.add(REPO, files)
    want = layers_of(models.reference(files), range(4, 8))
    assert_same(load(layers=range(4, 8)), want)
    assert size_of(want) <= hub.sent(WEIGHTS) <= 1.02 * size_of(want) + headers_of(files)
    assert disk_use(cache.path) <= 1.02 * size_of(want) + headers_of(files)


def test_the_other_shards_cost_one_request_each_and_only_once(hub):
    add(hub, stack(8), shards=4)
    load(layers=range(2, 4))
    others = [r for r in hub.requests if r.path.endswith(WEIGHTS) and "00002-" not in r.file]
    assert len([r for r in others if r.sent]) == 3
    assert sum(r.sent for r in others) < MB
    hub.reset()
    load(layers=range(4, 6))
    assert {r.file for r in hub.requests if r.path.endswith(WEIGHTS)} == {
        "model-00003-of-00004.safetensors"
    }


def test_moving_the_range_costs_only_the_new_layers(hub):
    tensors = stack(8)
    add(hub, tensors)
    load(layers=range(4))
    hub.reset()
    assert_same(load(layers=range(2, 6)), layers_of(tensors, range(2, 6)))
    assert hub.sent(WEIGHTS) == 2 * MB


@pytest.mark.parametrize("shards", [1, 2])
def test_a_repeat_of_a_pinned_commit_sends_no_request(hub, shards):
    pinned = f"{SOURCE}@{hub.add(REPO, models.llama(shards=shards))}"
    first = load(pinned, stage=(1, 2))
    hub.reset()
    assert_same(load(pinned, stage=(1, 2)), first)
    assert hub.requests == []


def test_a_repeat_of_a_branch_sends_one_request(hub):
    add(hub, stack())
    load()
    hub.reset()
    load()
    assert len(hub.requests) == 1


def test_a_new_commit_costs_only_the_files_that_changed(hub):
    add(hub, stack(), shards=2)
    load()
    changed = stack() | {"model.layers.3.weight": np.zeros(MB, np.uint8)}
    add(hub, changed, shards=2)
    hub.reset()
    assert_same(load(), changed)
    assert hub.sent("00001-of-00002.safetensors") == 0


def test_a_model_stays_on_the_version_that_it_was_opened_at(hub):
    pinned = add(hub, stack())
    with preheat.open(SOURCE, "numpy") as model:
        add(hub, stack(seed=1))
        assert model.source == pinned
        assert_same(model.load(), stack())
    assert_same(load(), stack(seed=1))


def test_threads_that_want_the_same_blocks_fetch_them_once(hub):
    tensors = stack(4, 6 * MB)
    source, results = add(hub, tensors), []
    hub.rate = 100e6
    threads = [threading.Thread(target=lambda: results.append(load(source))) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 6
    for result in results:
        assert_same(result, tensors)
    assert hub.sent(WEIGHTS) <= 1.01 * size_of(tensors)


def test_processes_that_want_the_same_blocks_fetch_them_once(hub):
    tensors = stack(4, 6 * MB)
    source = add(hub, tensors)
    hub.hold_after(5 * MB)
    processes = [start_load(source) for _ in range(4)]
    assert hub.held.wait(60)
    hub.link_rate = 20e6
    hub.release()
    for process in processes:
        assert_loaded(process, tensors)
    assert hub.sent(WEIGHTS) <= 1.01 * size_of(tensors)


def test_a_file_in_the_hugging_face_cache_is_not_downloaded_again(hub):
    import huggingface_hub

    add(hub, stack())
    huggingface_hub.snapshot_download(REPO)
    hub.reset()
    assert_same(load(layers=1), layers_of(stack(), [1]))
    assert_same(load(), stack())
    assert hub.sent(WEIGHTS) == 0


def test_a_damaged_file_in_the_hugging_face_cache_is_fetched(hub):
    import huggingface_hub

    add(hub, stack())
    with open(huggingface_hub.hf_hub_download(REPO, "model.safetensors"), "r+b") as file:
        file.seek(2 * MB)
        file.write(b"wrong")
    with pytest.warns(preheat.PreheatWarning, match="is damaged"):
        assert_same(load(layers=1), layers_of(stack(), [1]))
    with pytest.warns(preheat.PreheatWarning, match="is damaged"):
        assert_same(load(), stack())


def test_a_local_model_is_mapped_in_place(tmp_path, cache):
    folder = models.write(models.checkpoint(stack()), tmp_path / "model")
    assert_same(load(folder), stack())
    assert preheat.pull(folder) == folder
    assert cache.list() == []
    assert not list(cache.path.glob("files/*"))


def test_writing_to_a_tensor_reaches_nothing_else(hub):
    tensors = stack(3, MB + 1000)
    add(hub, tensors)
    first = load(layers=0)
    first["model.layers.0.weight"][:] = 0
    assert_same(load(), tensors)
    assert not first["model.layers.0.weight"].any()


def test_a_stream_is_right_though_each_tensor_is_overwritten(hub):
    tensors = stack(12, 300_001)
    add(hub, tensors)
    hub.link_rate = 10e6
    for name, tensor in preheat.stream(SOURCE, framework="numpy"):
        assert_same(tensor, tensors[name])
        tensor[:] = 0


def test_a_stream_is_in_layer_order_whatever_the_files_order(hub):
    tensors = models.llama_tensors(layers=12, width=16)
    add(hub, dict(sorted(tensors.items())), shards=3)
    names = [name for name, _ in preheat.stream(SOURCE, framework="numpy")]
    layers = [int(name.split(".")[2]) for name in names if ".layers." in name]
    assert layers == sorted(layers)
    assert (names[0], set(names)) == ("model.embed_tokens.weight", set(tensors))
    assert ".layers." not in names[-1]


def test_a_stream_yields_while_the_rest_is_still_to_come(hub, short_requests):
    tensors = stack(8, 5 * MB)
    add(hub, tensors)
    hub.fail(lambda *_: hub.held.wait(60) and None, at=size_of(tensors) - MB)
    items = preheat.stream(SOURCE, framework="numpy")
    assert next(items)[0] == "model.layers.0.weight"
    hub.held.set()
    assert len(list(items)) == 7


def test_a_stream_that_is_closed_stops_fetching(hub):
    add(hub, stack(16, 4 * MB))
    hub.fail(faults.stall(), at=63 * MB)
    others = set(transfer._live)
    items = preheat.stream(SOURCE, framework="numpy")
    next(items)
    items.close()
    assert not transfer._live - others
    assert len(preheat.Cache().list()[0].layers) < 16


def test_names_and_layers_must_both_match(hub):
    hub.add(REPO, models.llama())
    assert sorted(load(layers=2, names="*.mlp.*")) == [
        f"model.layers.2.mlp.{part}_proj.weight" for part in ("down", "gate", "up")
    ]


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_each_architectures_stages_load_the_expected_tensors(tmp_path, name):
    table = architectures.ARCHITECTURES[name]
    tensors = {name: np.zeros(4, np.float32) for name in table.names}
    tensors |= {
        name: np.zeros(400, np.float32) for name in table.layers(range(architectures.LAYERS))
    }
    config = {} if table.tied is None else {"tie_word_embeddings": table.tied}
    files = models.checkpoint(tensors, 3) | {"config.json": json.dumps(config).encode()}
    folder = models.write(files, tmp_path / "model")
    for layers in (
        range(1),
        range(1, architectures.LAYERS - 1),
        range(architectures.LAYERS - 1, architectures.LAYERS),
    ):
        assert set(load(folder, stage=layers)) == set(table.stage(layers))


def test_a_model_answers_as_safe_open_does(hub, tmp_path):
    import safetensors

    files = models.llama()
    hub.add(REPO, files)
    path = models.write(files, tmp_path / "model") / "model.safetensors"
    with (
        preheat.open(SOURCE, framework="pt", device="cpu", backend="mmap") as ours,
        safetensors.safe_open(path, framework="pt", device="cpu") as theirs,
    ):
        assert hub.sent(WEIGHTS) <= 2 * headers_of(files)
        assert (ours.keys(), ours.metadata()) == (theirs.keys(), theirs.metadata())
        assert ours.offset_keys() == theirs.offset_keys()
        assert not {name for name in dir(theirs) if name[0] != "_"} - set(dir(ours))
        assert_same(ours.get_tensors(), theirs.get_tensors())
        assert ours.layers == [0, 1, 2, 3]
        for name in theirs.keys():  # noqa: SIM118
            assert_same(ours.get_tensor(name), theirs.get_tensor(name))
        with pytest.raises(preheat.NotFoundError, match="no tensor 'nothing'"):
            ours.get_tensor("nothing")


def test_more_files_than_descriptors_load(hub):
    tensors = stack(150, 2000)
    source = add(hub, tensors, shards=150)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"
    for _ in ("cold", "warm"):
        assert_loaded(start_load(source, before=limit), tensors)


tensors_strategy = st.dictionaries(
    st.text(min_size=1, max_size=8).filter(lambda name: name != "__metadata__"),
    st.tuples(st.sampled_from(sorted(models.DTYPES)), st.lists(st.integers(0, 9), max_size=3)),
    max_size=6,
)


@settings(max_examples=30)
@given(tensors_strategy, st.sampled_from([1, 8]), st.randoms())
def test_any_tensors_are_bit_equal_to_the_safetensors_packages(hub, cache, kinds, align, random):
    tensors = {}
    for name, (dtype, shape) in kinds.items():
        size = int(np.prod(shape)) * models.DTYPES[dtype].itemsize
        tensors[name] = (dtype, shape, bytes(size) if dtype == "BOOL" else random.randbytes(size))
    files = {"model.safetensors": models.safetensors_bytes(tensors, align=align)}
    hub.add(REPO, files)
    got = load()
    assert_same(got, models.reference(files))
    assert all(tensor.flags.aligned for tensor in got.values())
    shutil.rmtree(cache.path)


@pytest.mark.real_hub
@pytest.mark.parametrize(
    ("repo", "prefix"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.3."), ("openai-community/gpt2", "h.3.")],
)
def test_a_real_models_layer_is_bit_equal(real_model, repo, prefix):
    from safetensors.torch import load_file

    want = load_file(real_model(repo) / "model.safetensors")
    got = preheat.load(f"hf://{repo}", layers=3)
    assert_same(got, {name: tensor for name, tensor in want.items() if name.startswith(prefix)})


@pytest.mark.real_hub
def test_transformers_opens_a_folder_pulled_from_the_real_hub(real_model):
    import transformers

    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = preheat.pull(f"hf://{repo}")
    assert transformers.AutoTokenizer.from_pretrained(folder)("Hello").input_ids
    ours, theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(path).state_dict()
        for path in (folder, real_model(repo))
    )
    assert_same(ours, theirs)
