import pytest

from preheat._formats import (
    INDEX_NAMES,
    SINGLE_NAMES,
    has_header,
    is_index,
    is_weights,
    split_parts,
)


@pytest.mark.parametrize(
    ("path", "kinds"),
    [
        *((name, {is_index}) for name in INDEX_NAMES),
        *((name, {has_header, is_weights}) for name in SINGLE_NAMES),
        ("unet/model.safetensors.index.fp16.json", {is_index}),
        ("M.GGUF", {has_header, is_weights}),
        ("pytorch_model.bin", {is_weights}),
        ("model.onnx_data", {is_weights}),
        ("pytorch_model.bin.index.json", set()),
        ("model_index.json", set()),
        ("model.safetensors.preheat.json", set()),
        ("m.gguf/README", set()),
        ("tokenizer.model", set()),
    ],
)
def test_kinds(path, kinds):
    assert {kind for kind in (is_index, has_header, is_weights) if kind(path)} == kinds


def test_any_part_names_them_all():
    parts = [f"Q8/m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    assert [split_parts(part) for part in parts] == [parts] * 3


@pytest.mark.parametrize(
    "path", ["m.gguf", "m-00004-of-00003.gguf", "m-00001-of-00002.safetensors"]
)
def test_other_files_stand_alone(path):
    assert split_parts(path) == [path]
