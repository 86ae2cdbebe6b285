"""The real vLLM, on the CPU. `scripts/check-vllm` runs these."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers
import urllib3

import preheat
from tests.engines.conftest import ENV
from tests.integrations.common import SMOL, tokenizer_files, with_config
from tests.server.helpers import until
from tests.support import models, tools

pytestmark = pytest.mark.timeout(900)

SMALLEST = {"max_model_len": 64, "max_num_seqs": 1, "kv_cache_memory_bytes": 64 << 20}
PREHEAT = {"load_format": "preheat"}
RANKS = {"worker_cls": "in_vllm.RankWorker"}


@pytest.fixture(scope="session")
def generate(results_of):
    def generate(model, *reloads, **options):
        options = {"model": str(model), "enforce_eager": True, **SMALLEST, **options}
        return results_of("in_vllm", json.dumps(options), *reloads)

    return generate


@pytest.fixture(scope="session")
def smol(real_model, programs):
    return real_model(SMOL)


@pytest.fixture(scope="session")
def tuned(smol, tmp_path_factory):
    """SmolLM2 with a few of its weights changed, the tied head among them."""
    files = models.read(smol)
    tensors = models.reference(files)
    for name in models.layers_of(tensors, [3, 27]):
        tensors[name] = np.flip(tensors[name], 0).copy() if "down_proj" in name else tensors[name]
    tensors["model.embed_tokens.weight"] = np.roll(tensors["model.embed_tokens.weight"], 1, 0)
    return models.write(files | models.checkpoint(tensors), tmp_path_factory.mktemp("tuned"))


@pytest.fixture(scope="session")
def stock(generate, smol, tuned):
    """What vLLM's own loader gives for `smol` and `tuned`. It must not have imported Preheat."""
    first, second = generate(smol, tuned)
    assert first["tokens"] != second["tokens"]
    return first, second


def test_from_the_hub_and_reloaded(hub, generate, smol, tuned, stock):
    hub.add(SMOL, smol)
    hub.add("org/tuned", tuned)
    hub.add("org/other", with_config(models.read(smol), rope_theta=10))
    got = generate(SMOL, "hf://org/other", "hf://org/tuned", SMOL, **PREHEAT)
    assert "rope_theta" in got[1].pop("error")
    assert got == [stock[0], stock[0], stock[1], stock[0]]
    assert hub.sent(".safetensors") < 2.05 * (smol / "model.safetensors").stat().st_size
    assert not list(Path(os.environ["HF_HOME"]).rglob("*.safetensors"))


def held_by_ranks():
    caches = [preheat.Cache(f"{os.environ['PREHEAT_CACHE']}-rank{rank}") for rank in range(2)]
    return [cache.list() for cache in caches]


def test_each_pipeline_rank_fetches_its_layers(hub, generate, smol, tuned, stock):
    hub.add(SMOL, smol)
    hub.add("org/tuned", tuned)
    got = generate(SMOL, "hf://org/tuned", pipeline_parallel_size=2, **PREHEAT, **RANKS)
    assert [each["tokens"] for each in got] == [each["tokens"] for each in stock]
    size = (smol / "model.safetensors").stat().st_size
    for held, layers in zip(held_by_ranks(), [range(15), range(15, 30)], strict=True):
        print("rank holds", [round(model.size / size, 3) for model in held])
        assert [model.layers for model in held] == [list(layers)] * 2
        assert all(model.size < 0.65 * size for model in held)
    sent = sum(r.sent for r in hub.requests if SMOL in r.path)
    print("the hub sent", round(sent / size, 3))
    assert sent < 2 * 0.65 * size


def test_each_expert_parallel_rank_fetches_its_experts(hub, generate, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 1024, "vocab_size": 256, "head_dim": 64}
    config = transformers.MixtralConfig(
        num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, **sizes
    )
    config.initializer_range = 0.2
    transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(folder := tmp_path / "moe")
    hub.add("org/moe", models.write(tokenizer_files(), folder))
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True, **RANKS}
    [got] = generate("org/moe", **options, **PREHEAT)
    assert [got] == generate(folder, **options)
    ranks = got["ranks"]
    assert any(digest != ranks[1][name] for name, digest in ranks[0].items() if "experts" in name)
    size = (folder / "model.safetensors").stat().st_size
    for [held] in held_by_ranks():
        print("rank holds", round(held.size / size, 3))
        assert held.size < 0.6 * size


def tied_by_config(**config):
    """A tiny model whose config ties the head, and whose files hold a different one."""
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    files = with_config(models.llama(2, 128, dtype="BF16"), tie_word_embeddings=True, **config)
    return files | tokenizer_files()


def test_a_head_that_the_config_calls_tied_is_seen_in_the_headers(hub, generate, tmp_path):
    hub.add("org/tiny", folder := models.write(tied_by_config(), tmp_path / "m"))
    assert generate("hf://org/tiny", **PREHEAT) == generate(folder)


def test_a_stored_head_may_part_from_the_embedding_in_a_reload(generate, tmp_path):
    files = tied_by_config()
    tensors = models.reference(files)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    equal = models.write(files | models.checkpoint(tensors), tmp_path / "a")
    apart = models.write(files, tmp_path / "b")
    first, second = generate(equal, apart)
    assert first != second
    assert generate(equal, apart, **PREHEAT) == [first, second]


def test_a_stored_head_that_a_load_passes_over_is_passed_over_in_a_reload(generate, tmp_path):
    """Under Mistral's name for it, vLLM does not see it, and keeps the tie."""
    files = tied_by_config(architectures=["MistralForCausalLM"], model_type="mistral")
    tensors = models.reference(files)
    tensors["output.weight"] = tensors.pop("lm_head.weight")
    old = models.write(files | models.checkpoint(tensors), tmp_path / "a")
    tensors["model.embed_tokens.weight"] = np.roll(tensors["model.embed_tokens.weight"], 1, 0)
    new = models.write(files | models.checkpoint(tensors), tmp_path / "b")
    first, second = generate(old, new)
    assert first != second
    assert generate(old, new, old, **PREHEAT) == [first, second, first]


def test_a_reload_that_would_lose_weights_stops(generate, tmp_path):
    """vLLM's gpt-oss copies its experts and sinks in by itself."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 256, "head_dim": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.GptOssConfig(num_local_experts=4, initializer_range=0.2, **sizes)
    for name in "ab":
        transformers.GptOssForCausalLM(config).bfloat16().save_pretrained(tmp_path / name)
        models.write(tokenizer_files(), tmp_path / name)
    first, second = generate(tmp_path / "a", tmp_path / "b", **PREHEAT)
    assert len(first["tokens"]) == 8
    assert "Restart the engine" in second["stopped"]


@pytest.fixture
def two_versions(tmp_path):
    files = tied_by_config()
    tensors = {name: np.flip(it).copy() for name, it in models.reference(files).items()}
    old = models.write(files, tmp_path / "a")
    return old, models.write(files | models.checkpoint(tensors), tmp_path / "b")


def test_a_reload_that_would_move_a_weight_to_no_device_stops(generate, two_versions):
    _, second = generate(*two_versions, worker_cls="in_vllm.MovingWorker", **PREHEAT)
    assert "Restart the engine" in second["stopped"]


@pytest.mark.parametrize("kind", [{"runner": "pooling"}, {"worker_cls": "in_vllm.DerivingWorker"}])
def test_a_model_with_weights_out_of_a_reloads_reach_is_refused(generate, two_versions, kind):
    old, new = two_versions
    first, same, refused = generate(old, old, new, **kind, **PREHEAT)
    assert "Restart the engine" in refused.pop("error")
    assert first == same == refused


@contextlib.contextmanager
def served(programs, source, *flags, before=()):
    """Gives a function that generates through `vllm serve`."""
    port = tools.free_port()
    flags += tuple(f"--{name.replace('_', '-')}={value}" for name, value in SMALLEST.items())
    command = [*before, programs / "vllm", "serve", source, "--enforce-eager", *flags]
    command += ["--host=127.0.0.1", f"--port={port}"]
    body = {"model": source, "prompt": "The capital of France is", "temperature": 0}
    body |= {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True}

    def tokens():
        assert server.poll() is None
        url = f"http://127.0.0.1:{port}/v1/completions"
        with urllib3.PoolManager(retries=False) as pool:
            reply = pool.request("POST", url, json=body)
        assert reply.status == 200, reply.data
        return reply.json()["choices"][0]["token_ids"]

    def is_up():
        with contextlib.suppress(urllib3.exceptions.NewConnectionError):
            return tokens()

    with subprocess.Popen(command, env=os.environ | ENV) as server:
        try:
            until(is_up, 600)
            yield tokens
        finally:
            server.send_signal(signal.SIGINT)


def test_served_from_minio_and_following(minio, programs, smol, tuned, stock):
    source = minio.put(smol, "smol")
    follow = '--model-loader-extra-config={"follow": true}'
    with served(programs, source, "--load-format=preheat", follow) as tokens:
        seen = [tokens()]
        minio.put({"model.safetensors": tuned / "model.safetensors"}, "smol")
        until(lambda: seen.append(tokens()) or seen[-1] != seen[0], 300)
    assert (seen[0], seen[-1]) == (stock[0]["tokens"], stock[1]["tokens"])


def test_unchanged_under_preheat_run(hub, programs, smol, stock, cache):
    hub.add(SMOL, smol)
    with served(programs, SMOL, before=[sys.executable, "-m", "preheat", "run", "--"]) as tokens:
        assert tokens() == stock[0]["tokens"]
    assert [model.source for model in cache.list()] == [f"hf://{SMOL}"]
