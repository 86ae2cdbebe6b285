"""What a push puts on the wire, both ways, with the earlier version on the server."""

import ml_dtypes
import numpy as np
import pytest

import preheat
from tests.push.helpers import CountingProxy, new_node
from tests.support import models
from tests.support.models import assert_same

BF16 = ml_dtypes.bfloat16


@pytest.fixture
def share(server, name, monkeypatch):
    """`share(model, tensors)` pushes, and gives the bytes on the wire over those of the tensors."""
    with CountingProxy(server) as proxy:
        monkeypatch.setenv("PREHEAT_SERVERS", proxy.url)

        def share(model, tensors=None):
            preheat.push(model, name, keep=1)
            return proxy.count() / sum(it.nbytes for it in (tensors or model).values())

        yield share


def stepped(tensors):
    """One value in a hundred has moved to a neighbour."""
    random, moved = np.random.default_rng(0), {}
    for name, tensor in tensors.items():
        bits = tensor.view(np.int16).copy().reshape(-1)
        bits[random.integers(len(bits), size=len(bits) // 100)] += random.choice([-1, 1])
        moved[name] = bits.view(BF16).reshape(tensor.shape)
    return moved


def merged(tensors, rank=16):
    """With a LoRA on q and v that moves each weight by about a twentieth of the usual size."""
    random, result = np.random.default_rng(0), dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.weight", "v_proj.weight")):
            weights = tensor.astype(np.float32)
            update = random.normal(size=(len(tensor), rank)) @ random.normal(
                size=(rank, tensor.shape[1])
            )
            result[name] = (weights + update * weights.std() / update.std() / 20).astype(BF16)
    return result


def test_small_changes_cost_little_however_the_model_is_cut(share, server, name, tmp_path):
    tensors = {k: v.astype(BF16) for k, v in models.llama_tensors(layers=4, width=384).items()}
    share(tensors)
    assert share(tensors) < 0.005
    tensors = stepped(tensors)
    assert share(tensors) < 0.03
    assert share(models.write(models.checkpoint(tensors, 3), tmp_path / "a"), tensors) < 0.005
    tensors = stepped(tensors)
    assert share(models.write(models.checkpoint(tensors, 2), tmp_path / "b"), tensors) < 0.03
    assert_same(new_node(servers=server.url).load(name, framework="numpy"), tensors)


@pytest.mark.real_hub
def test_smollm2(share, server, name, real_model):
    base, tuned = (real_model(f"HuggingFaceTB/SmolLM2-135M{end}") for end in ("", "-Instruct"))
    tensors = preheat.load(tuned, framework="numpy")
    share(base, tensors)
    shares = {
        "fine-tune": share(tuned, tensors),
        "nothing": share(tuned, tensors),
        "LoRA": share(tensors := merged(tensors)),
        "step": share(tensors := stepped(tensors)),
    }
    print(shares)
    limits = {"fine-tune": 0.55, "nothing": 0.005, "LoRA": 0.07, "step": 0.03}
    assert not {change: it for change, it in shares.items() if it > limits[change]}
    assert_same(new_node(servers=server.url).load(name, framework="numpy"), tensors)
