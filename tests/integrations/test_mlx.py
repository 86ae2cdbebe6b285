import importlib
import json
import sys
from unittest import mock

import numpy as np
import pytest

import preheat
from preheat.integrations.mlx import load
from tests.integrations.common import SMOL, tokenizer_files, with_config
from tests.support import models, tools

SOURCE = "hf://org/tiny"
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "vocab_size": 256,
}
SLIDING = ["sliding_attention", "sliding_attention", "full_attention"] * 2
CONFIGS = {
    "llama": {"model_type": "llama", "tie_word_embeddings": False},
    "tied": {"model_type": "qwen2", "tie_word_embeddings": True},
    "sliding": {"model_type": "llama", "layer_types": SLIDING, "sliding_window": 4},
    "gemma": {"model_type": "gemma3_text", "sliding_window": 4, "sliding_window_pattern": 3},
    "quantised": {"model_type": "llama", "quantization": {"group_size": 32, "bits": 4}},
}


@pytest.fixture(scope="module")
def mlx_lm():
    tools.require(importlib.util.find_spec("mlx_lm"), "mlx-lm is not installed")
    with mock.patch("resource.setrlimit"):  # its import lowers the limit on open files for good
        return importlib.import_module("mlx_lm")


@pytest.fixture
def mx(mlx_lm):
    return importlib.import_module("mlx.core")


def saved(mlx_lm, folder, config):
    """A random model, as mlx-lm saves one."""
    from mlx import nn

    config = SIZES | config
    model_class, arguments = mlx_lm.utils._get_classes(config)
    model = model_class(arguments.from_dict(config))
    if "quantization" in config:
        nn.quantize(model, **config["quantization"])
    mlx_lm.utils.save_model(folder, model)
    return models.write({"config.json": json.dumps(config).encode(), **tokenizer_files()}, folder)


def logits_of(mx, stages, caches):
    """A prompt in two parts, which is longer than a sliding window, then single tokens."""
    found = []
    for tokens in ([5, 17, 101, 9, 4, 8], [3, 200, 7], [11], [12]):
        flowing = mx.array([tokens])
        for stage, cache in zip(stages, caches, strict=True):
            flowing = stage(flowing, cache=cache)
        found.append(np.array(flowing.astype(mx.float32)))
    return np.concatenate(found, axis=1)


def assert_like_stock(mlx_lm, mx, folder, splits):
    new_cache = mlx_lm.models.cache.make_prompt_cache
    stock, _ = mlx_lm.load(str(folder))
    wanted = logits_of(mx, [stock], [new_cache(stock)])
    assert np.isfinite(wanted).all()
    for split in splits:
        stages = [load(folder, stage=stage)[0] for stage in split]
        models.assert_same(logits_of(mx, stages, list(map(new_cache, stages))), wanted)


@pytest.mark.parametrize("name", CONFIGS)
def test_whole_or_in_stages_it_equals_mlx_lm(mlx_lm, mx, tmp_path, name):
    folder = saved(mlx_lm, tmp_path / "model", CONFIGS[name])
    splits = [[None], [(0, 1)], [(0, 2), (1, 2)], [range(1), range(1, 5), range(5, 6)]]
    assert_like_stock(mlx_lm, mx, folder, splits)


def test_experts_that_mlx_lm_stacks_on_loading(mlx_lm, mx, tmp_path):
    import transformers

    config = transformers.MixtralConfig(**SIZES, num_local_experts=4)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "m", max_shard_size="500KB")
    folder = models.write(tokenizer_files(), tmp_path / "m")
    assert_like_stock(mlx_lm, mx, folder, [[(0, 3), (1, 3), (2, 3)]])


def test_smollm2_generates_what_mlx_lm_does(mlx_lm, real_model):
    ours = mlx_lm.generate(*load(real_model(SMOL)), "Paris is", max_tokens=2)
    assert ours == mlx_lm.generate(*mlx_lm.load(str(real_model(SMOL))), "Paris is", max_tokens=2)
    assert ours.strip()


def test_a_stage_fetches_only_its_tensors(mx, hub):
    hub.add("org/tiny", models.llama(layers=8, width=256, dtype="BF16") | tokenizer_files())
    stage, tokenizer = load(SOURCE, stage=range(2, 4))
    own = models.layers_of(models.llama_tensors(8, 256, dtype="BF16"), [2, 3])
    assert hub.sent(".safetensors") < sum(tensor.nbytes for tensor in own.values()) + 1.1e6
    assert (stage.start_layer, stage.end_layer, len(stage.layers)) == (2, 4, 2)
    assert not stage.is_first
    assert not stage.is_last
    assert stage(mx.ones((1, 3, 256), mx.bfloat16)).shape == (1, 3, 256)
    assert tokenizer.encode("w3 w9") == [3, 9]
    with pytest.raises(preheat.UsageError, match="takes the hidden states"):
        stage(mx.array([[1, 2]]))
    with pytest.raises(preheat.UsageError, match="not this stage's"):
        stage(mx.ones((1, 3, 256)), cache=[])


@pytest.mark.parametrize("stage", [None, (1, 2)])
def test_a_missing_weight_is_an_error(mlx_lm, tmp_path, stage):
    tensors = models.llama_tensors()
    del tensors["model.layers.3.mlp.up_proj.weight"]
    files = models.llama() | models.checkpoint(tensors) | tokenizer_files()
    with pytest.raises(preheat.FormatError, match=r"layers\.3\.mlp\.up_proj"):
        load(models.write(files, tmp_path / "model"), stage=stage)


# Its last step also reads the embedded tokens, which only the first stage has.
OWN_CODE = b"""
from mlx_lm.models import llama
from mlx_lm.models.llama import ModelArgs

class Model(llama.Model):
    def __call__(self, inputs, cache=None):
        return self.lm_head(self.model(inputs, cache) + self.model.embed_tokens(inputs))
"""


@pytest.fixture
def own_code(mlx_lm, tmp_path):
    files = with_config(models.llama(), model_file="own.py") | tokenizer_files()
    return models.write(files | {"own.py": OWN_CODE}, tmp_path / "model")


def test_remote_code_runs_only_when_asked_for(own_code):
    with pytest.raises(preheat.UsageError, match="trust_remote_code=True"):
        load(own_code)
    assert type(load(own_code, trust_remote_code=True)[0]).__module__ == "custom_model"


def test_a_stage_that_would_compute_with_what_it_lacks_is_refused(own_code):
    with pytest.raises(preheat.FrameworkError, match="cannot be cut at layers 2:4"):
        load(own_code, stage=range(2, 4), trust_remote_code=True)


def test_an_absent_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm", None)
    with pytest.raises(preheat.FrameworkError, match=r"preheat\[mlx\]"):
        load(SOURCE)


def test_a_version_that_loads_otherwise_gives_no_random_model(mlx_lm, tmp_path, monkeypatch):
    def load_model(path, get_model_classes, **_):
        config = mlx_lm.utils.load_config(path)
        make, arguments = get_model_classes(config)
        return make(arguments.from_dict(config)), config

    folder = models.write(models.llama() | tokenizer_files(), tmp_path / "model")
    monkeypatch.setattr(mlx_lm.utils, "load_model", load_model)
    with pytest.raises(preheat.FrameworkError, match="does not call the model's load_weights"):
        load(folder)
    monkeypatch.delattr(mlx_lm.utils, "_get_classes")
    with pytest.raises(preheat.FrameworkError, match=f"mlx_lm {mlx_lm.__version__}"):
        load(folder)
