"""A dict of tensors, with no file of its own."""

import hashlib

import ml_dtypes
import numpy as np
import pytest
import torch

import preheat
from preheat._cache.files.pushing import tensors as payloads
from tests.push.helpers import new_node, pulled, to, version
from tests.support import models
from tests.support.models import assert_same


@to()
def test_torch_tensors_of_every_layout(dest):
    whole = torch.randn(1100, 1000)
    tensors = {
        "byte": torch.arange(3, dtype=torch.uint8),
        "large": torch.nn.Parameter(whole),
        "transposed": whole[:7, :5].T,
        "row": whole[3],
        "column": whole[:1, 4],
        "expanded": torch.ones(1).expand(4),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.empty(0, 3),
        "mask": torch.tensor([True, False]),
        "bf16": torch.randn(9).bfloat16(),
        "fp8": torch.randn(9).to(torch.float8_e4m3fn),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
    }
    preheat.push(tensors, dest)
    got = new_node().load(dest)
    assert got.keys() == tensors.keys()
    with new_node().open(dest) as model:
        [file, *_] = model._checkpoint.content.files.values()
    assert file.checksum.endswith(hashlib.sha256(pulled(dest)[file.path]).hexdigest())
    for name, want in tensors.items():
        assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape)
        assert got[name].tolist() == want.resolve_conj().tolist(), name


def test_numpy_and_mlx(tmp_path):
    mx = pytest.importorskip("mlx.core")
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = {"a": grid, "t": grid.T, "bf": grid.astype(ml_dtypes.bfloat16), "s": np.int64(3)}
    preheat.push(arrays | {"big": grid.astype(">f4")}, tmp_path / "numpy")
    assert_same(preheat.load(tmp_path / "numpy", framework="numpy"), arrays | {"big": grid})
    a = mx.array(grid)
    lazy = {"a": a, "t": a.T, "bf": a.astype(mx.bfloat16), "s": mx.array(3, mx.int64), "tied": a}
    preheat.push(lazy, tmp_path / "mlx")
    got = preheat.load(tmp_path / "mlx", framework="numpy")
    assert_same(got, arrays | {"tied": grid})
    assert got["tied"] is got["a"]


@pytest.mark.parametrize("shard_size", [10**9, 100_000])
def test_tied_tensors_are_stored_once_and_come_back_tied(shard_size, tmp_path, monkeypatch):
    monkeypatch.setattr(payloads, "SHARD_SIZE", shard_size)
    tensors = models.llama_tensors(layers=3, tied=True)
    embedding, first, last = (
        "model.embed_tokens.weight",
        *(f"model.layers.{n}.mlp.up_proj.weight" for n in (0, 2)),
    )
    tensors |= {"lm_head.weight": tensors[embedding], last: tensors[first][:]}
    source = preheat.push(tensors, tmp_path / "m")
    stored = models.reference(pulled(source))
    assert tensors.keys() - stored.keys() == {"lm_head.weight", last}
    for got in (preheat.load(source), dict(preheat.stream(source))):
        assert_same(got, tensors)
        assert got["lm_head.weight"] is got[embedding]
        assert got[last] is got[first]
    assert_same(preheat.load(source, layers=2), models.layers_of(tensors, [2]))
    assert "lm_head.weight" in preheat.load(source, stage=(1, 2))
    with preheat.open(source) as model:
        assert model.keys() == sorted(tensors)
        assert_same(model.get_tensor("lm_head.weight"), tensors[embedding])
        assert_same(model.get_slice(last)[2:5], tensors[first][2:5])


def test_transformers_opens_a_pushed_state_dict(name, tmp_path):
    import transformers

    base = models.write(models.llama(layers=2, tied=True), tmp_path / "base")
    trained = transformers.AutoModelForCausalLM.from_pretrained(base)
    trained.lm_head.weight.data += 0.01
    preheat.push(trained.state_dict(), name, files=base)
    served = transformers.AutoModelForCausalLM.from_pretrained(new_node().pull(name))
    assert served.lm_head.weight is served.model.embed_tokens.weight
    assert_same(served.state_dict(), trained.state_dict())


def test_files_need_no_weights_beside_them(tmp_path):
    small = {"config.json": b"{}", "tokenizer.json": b"[]"}
    folder = models.write(small | {"optimizer.pt": b"state"}, tmp_path / "config")
    preheat.push({"w": np.ones(3)}, tmp_path / "m", files=folder)
    assert pulled(tmp_path / "m").keys() == {*small, "model.safetensors"}


@pytest.mark.parametrize(
    ("model", "says"),
    [
        ({}, "dict of tensors"),
        ({1: np.ones(1)}, "dict of tensors"),
        ({"model": {"w": np.ones(1)}}, "flat dict"),
        ({"w": np.array(["text"])}, "safetensors has no"),
        ({"w": torch.empty(2, device="meta")}, "meta device"),
        (torch.nn.Linear(1, 1), "state_dict"),
    ],
)
def test_what_is_no_dict_of_tensors(model, says, tmp_path):
    with pytest.raises(preheat.UsageError, match=says):
        preheat.push(model, tmp_path / "m")
    assert not (tmp_path / "m").exists()


def test_options_that_do_not_go_together(tmp_path):
    with pytest.raises(preheat.UsageError, match="not tensors"):
        preheat.push({"w": np.ones(1)}, tmp_path / "m", all=True)
    with pytest.raises(preheat.UsageError, match="has its own"):
        preheat.push(version(tmp_path), tmp_path / "m", files=tmp_path)
