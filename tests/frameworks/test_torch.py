"""Tensors cut from one mapping behave as tensors made one by one."""

import copy
import io
import mmap

import pytest
import safetensors.torch
import torch

from preheat._errors import FrameworkError
from preheat._frameworks import get_framework
from tests.frameworks.common import info


def neighbours(device="cpu"):
    mapping = mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE)
    mapping[:32] = torch.arange(8.0, device="cpu").numpy().tobytes()
    infos = [info("F32", [2, 2], 0), info("F32", [2, 2], 16), info("F32", [0, 2], 32)]
    return get_framework("torch", device).tensors(memoryview(mapping), 0, infos)


def test_saving_or_copying_one_takes_only_its_bytes():
    tensor, saved = neighbours()[1], io.BytesIO()
    torch.save(tensor, saved)
    assert saved.tell() < 10_000
    assert copy.deepcopy(tensor).untyped_storage().nbytes() == 16


def test_safetensors_saves_them(tmp_path):
    a, b, _ = neighbours()
    safetensors.torch.save_file({"a": a, "b": b}, tmp_path / "file")
    assert safetensors.torch.load_file(tmp_path / "file")["b"].tolist() == [[4, 5], [6, 7]]


def test_transformers_does_not_take_them_for_tied():
    from transformers.pytorch_utils import id_tensor_storage

    a, b, _ = neighbours()
    assert id_tensor_storage(a) != id_tensor_storage(b)


def test_a_write_to_one_does_not_spoil_anothers_gradient():
    a, b, _ = neighbours()
    loss = (a.requires_grad_() ** 2).sum()
    b.zero_()
    loss.backward()
    assert a.grad.tolist() == [[0, 2], [4, 6]]


def test_deterministic_mode_does_not_fill_them():
    torch.use_deterministic_algorithms(True)
    try:
        assert neighbours()[1].tolist() == [[4, 5], [6, 7]]
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_default_device_is_not_heeded():
    with torch.device("meta"):
        assert {tensor.device.type for tensor in neighbours()} == {"cpu"}


def test_tensors_move_to_the_device():
    assert {tensor.device.type for tensor in neighbours(torch.device("meta"))} == {"meta"}


@pytest.mark.parametrize("device", ["cuda:99", 99])
def test_an_absent_device(device):
    with pytest.raises(FrameworkError, match="'cuda:99' is not available"):
        get_framework("torch", device)
