import gc
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

import preheat
from preheat.integrations.transformers import from_pretrained, load_config, load_tokenizer
from tests.integrations.common import SMOL, python, tokenizer_files, with_config
from tests.support import faults, models
from tests.support.slow_disk import SlowDisk

SOURCE = "hf://org/tiny"
TOKENS = torch.tensor([[5, 17, 101, 9]])


def output(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.inference_mode():
        return model(TOKENS, **more)[0]


def assert_like_stock(model, folder, kind=transformers.AutoModelForCausalLM, **options):
    stock = kind.from_pretrained(folder, **options)
    assert type(model) is type(stock)
    assert not model.training
    models.assert_same(output(model), output(stock))
    if stock.can_generate():
        assert model.generation_config.to_dict() == stock.generation_config.to_dict()


@pytest.mark.parametrize(
    ("repo", "auto"),
    [
        (SMOL, "AutoModelForCausalLM"),
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    ],
)
def test_real_models_equal_a_stock_load(hub, real_model, repo, auto):
    folder = real_model(repo)
    if repo == SMOL:  # the way of the bytes is the same for all, and takes seconds
        hub.add(repo, folder)
    model = from_pretrained(f"hf://{repo}" if repo == SMOL else folder)
    assert_like_stock(model, folder, getattr(transformers, auto))

    ours, stock = load_tokenizer(model.name_or_path), transformers.AutoTokenizer
    stock = stock.from_pretrained(folder)
    assert type(ours) is type(stock)
    assert ours("Ünïcode, 42 times.\n") == stock("Ünïcode, 42 times.\n")
    assert ours.chat_template == stock.chat_template


def test_a_mixture_of_experts_in_shards(hub, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 256, "num_local_experts": 4}
    config = transformers.MixtralConfig(
        num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, **sizes
    )
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "m", max_shard_size="60KB")
    assert len(list((tmp_path / "m").glob("*.safetensors"))) > 3
    hub.add("org/tiny", tmp_path / "m")
    assert_like_stock(from_pretrained(SOURCE), tmp_path / "m")


@pytest.mark.parametrize("origin", ["local", "nginx", "minio"])
def test_any_source(request, tmp_path, origin):
    files = models.llama(shards=2) | tokenizer_files()
    folder = models.write(files, tmp_path / "model")
    source = folder if origin == "local" else request.getfixturevalue(origin).put(files, "model")
    model = from_pretrained(source)
    assert_like_stock(model, folder)
    assert load_tokenizer(model.name_or_path)("w3 w9").input_ids == [3, 9]


def test_a_subfolder_into_a_memory_store(hub, tmp_path):
    files = models.llama() | tokenizer_files()
    hub.add("org/tiny", {f"a/{path}": data for path, data in files.items()} | models.llama(2))
    cache = preheat.Cache(store=preheat.MemoryStore())
    model = from_pretrained(f"{SOURCE}/a", cache=cache)
    assert_like_stock(model, models.write(files, tmp_path / "model"))
    assert load_tokenizer(f"{SOURCE}/a", cache=cache)("w3").input_ids == [3]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("align", [8, 1001])
def test_parameters_lie_in_the_caches_pages(hub, cache, align):
    weights = models.safetensors_bytes(models.llama_tensors(tied=True), align=align)
    hub.add("org/tiny", models.llama(tied=True) | {"model.safetensors": weights})
    model = from_pretrained(SOURCE)
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if str(cache.path) in line]
    for name, parameter in model.named_parameters():
        assert any(int(a, 16) <= parameter.data_ptr() < int(b, 16) for a, b in spans), name
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.skipif(sys.platform != "linux", reason="it needs files in memory")
def test_a_model_runs_before_a_slow_disk_has_its_weights(hub, tmp_path, monkeypatch):
    files = models.llama(width=256)
    hub.add("org/tiny", files)
    disk, size = SlowDisk().install(monkeypatch.setattr), len(files["model.safetensors"])
    try:
        model = from_pretrained(SOURCE)
        assert_like_stock(model, models.write(files, tmp_path / "model"))
        assert disk.direct + disk.behind < size / 10
    finally:
        disk.catch_up()
    assert disk.behind > 0.9 * size
    models.assert_same(
        output(from_pretrained(SOURCE, cache=preheat.Cache(offline=True))), output(model)
    )


IMPORT_ORDER = """
import gc, pathlib, sys, time
from preheat.integrations import mlx, transformers
assert not {"torch", "transformers", "mlx", "mlx_lm"} & set(sys.modules)

def watch(event, arguments):
    if event == "import" and arguments[0] in ("torch", "transformers"):
        deadline = time.monotonic() + 60
        while not pathlib.Path(sys.argv[1]).exists():
            assert time.monotonic() < deadline, "the import came before the download"
            time.sleep(0.01)
        print("imports while it downloads", flush=True)
        sys.exit()

sys.addaudithook(watch)
frozen = gc.get_freeze_count()
try:
    transformers.from_pretrained("hf://org/tiny")
finally:
    assert gc.isenabled() and gc.get_freeze_count() == frozen
"""


def test_the_download_starts_before_the_imports_and_runs_beside_them(hub, tmp_path):
    files = models.llama(width=256)
    hub.add("org/tiny", files)
    asked = tmp_path / "asked"
    last = len(files["model.safetensors"]) - 1
    hub.fail(faults.combine(faults.call(asked.touch), faults.stall()), at=last, times=None)
    assert python("-c", IMPORT_ORDER, asked) == "imports while it downloads\n"


def test_a_warm_load_asks_for_no_file_and_works_offline(hub, tmp_path):
    files = models.llama() | tokenizer_files() | {"generation_config.json": b'{"min_length": 3}'}
    commit = hub.add("org/tiny", files)
    assert from_pretrained(SOURCE).preheat_source == f"{SOURCE}@{commit}"
    load_tokenizer(SOURCE)
    hub.down()
    cache = preheat.Cache(offline=True)
    assert_like_stock(from_pretrained(SOURCE, cache=cache), models.write(files, tmp_path / "m"))
    assert load_tokenizer(SOURCE, cache=cache)("w3").input_ids == [3]


def test_the_tokenizer_and_the_config_cost_no_weights(hub, tmp_path):
    hub.add("org/tiny", models.llama() | tokenizer_files() | {"README.md": b"#"})
    tokenizer = load_tokenizer(SOURCE, padding_side="left")
    assert load_config(SOURCE, rms_norm_eps=0.5).rms_norm_eps == 0.5
    assert {r.file for r in hub.requests} == {None, "config.json", *tokenizer_files()}
    gc.collect()
    tokenizer.save_pretrained(tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").padding_side == "left"


def test_no_tokenizer_is_made_up(hub):
    hub.add("org/tiny", models.llama())
    with pytest.raises(preheat.NotFoundError, match="no tokenizer files"):
        load_tokenizer(SOURCE)


@pytest.mark.parametrize(
    "given", ["AutoModel", "LlamaModel", transformers.AutoModel, transformers.LlamaModel]
)
def test_a_class_may_be_given(tmp_path, given):
    folder = models.write(models.llama(), tmp_path / "model")
    assert_like_stock(from_pretrained(folder, model_class=given), folder, transformers.AutoModel)


def test_options_reach_transformers(tmp_path):
    folder = models.write(models.llama(), tmp_path / "model")
    options = {"dtype": "bfloat16", "attn_implementation": "eager", "rms_norm_eps": 0.5}
    model, report = from_pretrained(folder, output_loading_info=True, **options)
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert not report["missing_keys"]
    assert_like_stock(model, folder, **options)


def test_the_model_goes_to_the_device(tmp_path):
    folder = models.write(models.llama(), tmp_path / "model")
    assert from_pretrained(folder, device="meta").device.type == "meta"
    with pytest.raises(preheat.FrameworkError, match="'cuda:99' is not available"):
        from_pretrained(folder, device="cuda:99")


def test_a_missing_weight_is_an_error(tmp_path):
    tensors = models.llama_tensors()
    del tensors["model.layers.2.mlp.up_proj.weight"]
    folder = models.write(models.llama() | models.checkpoint(tensors), tmp_path / "model")
    with pytest.raises(preheat.FormatError, match=r"lacks weights .*layers\.2\.mlp\.up_proj"):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"model_class": "AutoModelForSequenceClassification"}, r"lacks weights .*score"),
        ({"vocab_size": 300}, {}, "other shapes .*lm_head"),
        ({"vocab_size": 300}, {"ignore_mismatched_sizes": True}, "other shapes"),
        ({}, {"model_class": "pipeline"}, "not a model class"),
        ({}, {"model_class": "AutoModelForSeq2SeqLM"}, "has no class for"),
        ({"architectures": None}, {}, "names no class"),
        ({"model_type": "novel"}, {}, "newer transformers"),
        ({"transformers_weights": "other.safetensors"}, {}, "names the weights file"),
        ({}, {"revision": "v2"}, "hf://org/name@revision"),
        ({}, {"cache": "/folder"}, r"preheat\.Cache"),
        ({}, {"nonsense": 1}, "nonsense"),
    ],
)
def test_refusals(tmp_path, changes, options, message):
    folder = models.write(with_config(models.llama(), **changes), tmp_path / "model")
    with pytest.raises(preheat.Error, match=message):
        from_pretrained(folder, **options)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (models.checkpoint(models.llama_tensors()), r"no config\.json"),
        (models.llama() | {"config.json": b"[]"}, r"config\.json does not hold"),
        (models.llama() | {"generation_config.json": b"{,"}, r"generation_config\.json"),
        (models.mlc_files(models.llama_tensors()), "not a safetensors file"),
        ({"config.json": b"{}", "pytorch_model.bin": b"pickle"}, r"\.bin files"),
    ],
)
def test_sources_that_make_no_model(tmp_path, files, message):
    with pytest.raises(preheat.Error, match=message):
        from_pretrained(models.write(files, tmp_path / "model"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_however_they_were_saved(tmp_path, encoding):
    files = models.llama() | tokenizer_files()
    saved = {p: d.decode().encode(encoding) for p, d in files.items() if p.endswith(".json")}
    folder = models.write(files | saved, tmp_path / "saved")
    assert_like_stock(from_pretrained(folder), models.write(files, tmp_path / "clean"))
    assert load_tokenizer(folder)("w3").input_ids == [3]


def test_a_config_that_is_not_json_text_is_refused_with_the_cause(tmp_path):
    folder = models.write(models.llama() | {"config.json": b'{"note": "caf\xe9"}'}, tmp_path / "m")
    with pytest.raises(preheat.FormatError, match="Save it as UTF-8"):
        load_config(folder)


def test_a_file_that_transformers_would_load_is_not_passed_over_in_silence(tmp_path):
    folder = models.write(models.llama(shards=2) | models.llama(), tmp_path / "model")
    with pytest.warns(preheat.PreheatWarning, match=r"would load model\.safetensors"):
        from_pretrained(folder)
    for name in ("model.safetensors", "model.safetensors.index.json"):
        from_pretrained(folder / name)  # a warning fails the test


def test_an_adapter_is_not_passed_over_in_silence(tmp_path):
    folder = models.write(models.llama() | {"adapter_config.json": b"{}"}, tmp_path / "model")
    with pytest.warns(preheat.PreheatWarning, match="adapter .* is not applied"):
        from_pretrained(folder)


def test_an_absent_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(preheat.FrameworkError, match=r"preheat\[transformers\]"):
        from_pretrained(SOURCE)


OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({ran!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """A model with code of its own, and the file that running the code makes."""
    ran = tmp_path / "ran"
    modules = str(tmp_path / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)
    monkeypatch.setattr(sys, "path", list(sys.path))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    files = with_config(models.llama(), auto_map=auto_map, architectures=["OwnForCausalLM"])
    return files | {"own.py": OWN_CODE.format(ran=str(ran)).encode()}, ran


def test_remote_code_runs_only_when_asked_for(hub, own_code, tmp_path):
    files, ran = own_code
    hub.add("org/known", files)
    hub.add("org/tiny", with_config(files, model_type="own"))
    for call, source in [
        (from_pretrained, SOURCE),
        (load_config, SOURCE),
        (from_pretrained, "hf://org/known"),
    ]:
        with pytest.raises(preheat.UsageError, match="trust_remote_code=True"):
            call(source)
    known = from_pretrained("hf://org/known", model_class="AutoModelForCausalLM")
    assert not ran.exists()
    assert not hub.sent("own.py")

    model = from_pretrained(SOURCE, trust_remote_code=True)
    assert type(model).__name__ == "OwnForCausalLM"
    models.assert_same(output(model), output(known))


def test_the_pipeline_example_generates_what_one_process_does(hub, real_model, tmp_path):
    folder = real_model(SMOL)
    hub.add(SMOL, folder)
    example = Path(__file__).parents[2] / "examples" / "pipeline.py"
    prompt = "The capital of France is"
    printed = python(example, "--caches", tmp_path / "caches", "--tokens", 8, "--prompt", prompt)

    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")
    wanted = stock.generate(**inputs, max_new_tokens=8, do_sample=False)
    assert f"tokens: {json.dumps(wanted[0, inputs.input_ids.shape[1] :].tolist())}" in printed
    assert "layers 0:15" in printed
    assert "layers 15:30" in printed

    # Both ends need the tied embedding. All else crosses the wire once, to one stage.
    size, tied = (folder / "model.safetensors").stat().st_size, stock.lm_head.weight.nbytes
    assert hub.sent(".safetensors") < size + tied + 4e6
    for stage in (tmp_path / "caches").iterdir():
        taken = sum(path.stat().st_blocks * 512 for path in stage.rglob("*"))
        assert 0.45 * (size + tied) < taken < 0.55 * (size + tied)


@pytest.mark.parametrize("first", ["F32", "BF16"])
def test_mixed_dtypes_and_a_config_that_names_none(tmp_path, first):
    """transformers then takes the dtype of the first tensor by name, not by place in the file."""
    tensors = models.llama_tensors(dtype=first)
    head = models.llama_tensors(dtype={"F32": "BF16", "BF16": "F32"}[first])["lm_head.weight"]
    del tensors["lm_head.weight"]
    files = with_config(models.llama(), dtype=None, torch_dtype=None)
    files["model.safetensors"] = models.safetensors_bytes(tensors | {"lm_head.weight": head})
    folder = models.write(files, tmp_path / "model")
    assert_like_stock(from_pretrained(folder), folder)


def test_the_model_type_counts_where_the_config_names_a_class_of_another(tmp_path):
    files = with_config(models.llama(), model_type="mistral", sliding_window=2)
    folder = models.write(files, tmp_path / "model")
    assert_like_stock(from_pretrained(folder), folder)


def test_a_given_class_reads_its_own_part_of_the_config(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    text = sizes | {"vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.CLIPConfig(text_config=text, vision_config=sizes)
    transformers.CLIPModel(config).save_pretrained(tmp_path / "m")
    model = from_pretrained(tmp_path / "m", model_class="CLIPTextModel")
    assert_like_stock(model, tmp_path / "m", transformers.CLIPTextModel)


def test_a_given_config_needs_no_file(tmp_path):
    whole = models.write(models.llama(), tmp_path / "whole")
    bare = models.write(models.checkpoint(models.llama_tensors()), tmp_path / "bare")
    model = from_pretrained(bare, config=load_config(whole))
    models.assert_same(output(model), output(from_pretrained(whole)))


def test_a_small_file_that_fails_its_hash_is_named(hub):
    hub.add("org/tiny", models.llama() | {"generation_config.json": b'{"min_length": 3}'})
    hub.fail(faults.flip(), path="generation_config.json", at=3, times=None)
    with pytest.raises(preheat.IntegrityError, match=r"generation_config\.json"):
        from_pretrained(SOURCE)


COLLECTIONS = """
import contextlib, gc, itertools
from preheat.integrations import _loading

for case in itertools.product([gc.enable, gc.disable, gc.freeze], [None, KeyboardInterrupt]):
    before, error = case
    gc.unfreeze(), gc.enable(), before()
    found = gc.isenabled(), bool(gc.get_freeze_count())
    with contextlib.suppress(KeyboardInterrupt), _loading._no_collections():
        assert not gc.isenabled(), case
        if error:
            raise error
    assert (gc.isenabled(), bool(gc.get_freeze_count())) == found, case
"""


def test_garbage_collection_is_left_as_it_was_found():
    """In another process: to thaw this one would slow every later test's collections."""
    python("-c", COLLECTIONS)


def test_a_version_that_lacks_what_is_used_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.AutoModel, "_model_mapping", None)
    with pytest.raises(preheat.FrameworkError, match=f"transformers {transformers.__version__}"):
        from_pretrained(models.write(models.llama(), tmp_path / "m"), model_class="AutoModel")


def test_a_model_that_needs_further_weight_files_is_refused(tmp_path, monkeypatch):
    extra = ("head.safetensors",)
    monkeypatch.setattr(transformers.LlamaConfig, "extra_files", extra, raising=False)
    with pytest.raises(preheat.UsageError, match=r"head\.safetensors"):
        from_pretrained(models.write(models.llama(), tmp_path / "m"))
