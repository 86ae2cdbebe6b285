"""Libraries that hand a model's `name_or_path` back to transformers."""

import copy
import json
import sys
import threading
from pathlib import Path

import peft
import pytest
import torch
import transformers

import preheat
from preheat.integrations.transformers import from_pretrained, load_tokenizer
from tests.integrations.common import tokenizer_files
from tests.integrations.test_transformers import SOURCE, output
from tests.support import models
from tests.support.slow_disk import SlowDisk

FILES = models.llama(shards=2) | tokenizer_files()


@pytest.fixture(params=["hub", "older commit", "subfolder", "minio", "local"])
def source(request, hub, tmp_path):
    """The hub's default branch has other weights, unless it is the source."""
    if request.param == "hub":
        hub.add("org/tiny", FILES)
        return SOURCE
    commit = hub.add("org/tiny", FILES)
    hub.add("org/tiny", models.llama(seed=1) | {f"a/{path}": it for path, it in FILES.items()})
    if request.param == "minio":
        return request.getfixturevalue("minio").put(FILES, "model")
    others = {"older commit": f"{SOURCE}@{commit}", "subfolder": f"{SOURCE}/a"}
    return others.get(request.param) or models.write(FILES, tmp_path / "model")


def tuned(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(model, config)
    tokens = torch.tensor([[5, 17, 101, 9]])
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD([it for it in model.parameters() if it.requires_grad], lr=1).step()
    return model.eval()


def test_an_adapter_names_a_base_that_stock_peft_and_pipelines_load(source, tmp_path):
    before = output(from_pretrained(source))
    model = tuned(from_pretrained(source))
    assert not torch.equal(output(model), before)
    model.save_pretrained(adapter := tmp_path / "adapter")
    models.assert_same(
        output(peft.AutoPeftModelForCausalLM.from_pretrained(adapter)), output(model)
    )

    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert (base == "org/tiny") == (source == SOURCE)
    again = peft.PeftModel.from_pretrained(from_pretrained(base), adapter)
    models.assert_same(output(again), output(model))

    options = {"max_new_tokens": 3, "do_sample": False}
    ours = transformers.pipeline("text-generation", model=model, tokenizer=model.name_or_path)
    stock = transformers.pipeline("text-generation", model=str(adapter), tokenizer=base)
    assert ours("w5 w17", **options) == stock("w5 w17", **options)

    model.merge_and_unload()  # it writes to the parameters, which lie in the cache's pages
    models.assert_same(output(from_pretrained(source)), before)


def test_peft_sees_that_the_vocabulary_has_grown(minio, tmp_path):
    model = from_pretrained(minio.put(FILES, "model"))
    model.resize_token_embeddings(260, mean_resizing=False)
    with pytest.warns(UserWarning, match="has been resized"):
        tuned(model).save_pretrained(tmp_path / "adapter")
    assert any("embed_tokens" in name for name in models.reference(tmp_path / "adapter"))


def test_the_tokenizer_of_a_name_is_that_of_its_commit(hub):
    commit = hub.add("org/tiny", FILES)
    model = from_pretrained(SOURCE)
    hub.add("org/tiny", models.llama(seed=1))
    assert (model.name_or_path, model.preheat_source) == ("org/tiny", f"{SOURCE}@{commit}")
    assert load_tokenizer(model.name_or_path)("w3").input_ids == [3]
    assert type(copy.deepcopy(model).name_or_path) is str


@pytest.mark.skipif(sys.platform != "linux", reason="it needs files in memory")
def test_the_folder_gets_its_weights_behind_the_model(nginx, monkeypatch):
    files = models.llama(width=256) | tokenizer_files()
    monkeypatch.delitem(sys.modules, "peft")
    source, disk = nginx.put(files, "model"), SlowDisk().install(monkeypatch.setattr)
    try:
        model = from_pretrained(source)
        assert load_tokenizer(model.name_or_path)("w3").input_ids == [3]
        assert models.read(Path(model.name_or_path)).keys() == files.keys() - {"model.safetensors"}
    finally:
        disk.catch_up()
    for thread in threading.enumerate():
        if thread.name == "preheat-folder":
            thread.join()
    assert models.read(Path(model.name_or_path)) == files


def test_a_cache_with_no_folders_names_the_pinned_source(minio):
    cache = preheat.Cache(store=preheat.MemoryStore())
    model = from_pretrained(minio.put(FILES, "model"), cache=cache)
    assert model.name_or_path == model.preheat_source
