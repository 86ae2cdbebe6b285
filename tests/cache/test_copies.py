"""A pull tells a second copy of the weights from a further part, by name and by size."""

import numpy as np
import pytest

import preheat
from tests.support import models
from tests.support.scene import REPO, SOURCE

MODEL = "config.json model.safetensors=550"
PIPELINE = (
    "model_index.json unet/diffusion_pytorch_model.safetensors=3400 "
    "vae/diffusion_pytorch_model.safetensors=330"
)

# The files that are taken, and those that are left out. Sizes follow the real ones, at 100 B a MB.
REPOS = {
    "parts beside a pipeline": (
        f"{PIPELINE} pytorch_lora_weights.safetensors=1700 learned_embeds.safetensors "
        "ip-adapter.bin=45 style.safetensors=150 face/model.onnx=250",
        "v1-5-pruned.ckpt=7700 v1-5-fp16.safetensors=2100 vae_decoder/model.onnx=200 "
        "unet/diffusion_pytorch_model.fp16.safetensors=1700 unet/model.onnx unet/weights.pb=3400",
    ),
    "parts for other runtimes": (
        f"{MODEL} snac_decoder.gguf=300 vad.tflite=2 wake.tflite=5 g2p-F16.gguf=60 model.pt=2",
        "m-Q4_K_M.gguf=90 m-IQ1_S.gguf=30 m.gguf=1100",
    ),
    "parts in the folders of exports": (
        f"{MODEL} onnx/speech_tokenizer.onnx=500 onnx/campplus.onnx=28 onnx/g2p/model.onnx=9 "
        "original/vae.pth=330 voices/af.pt voices/metal/af.pt",
        "onnx/model.onnx=540",
    ),
    "code and small files": (
        f"{MODEL} metal/kernel.metal gguf/__init__.py runs/model.py runs/best.pt=6 fp8/convert.py "
        "checkpoint-5/modeling.py checkpoint-5/config.json",
        "fp8/model.safetensors=140 checkpoint-5/model.safetensors=550 runs/events.out.tfevents.1",
    ),
    "a model in a subfolder": (
        "README.md tokenizer.json config.json modeling.py llm/config.json llm/model.safetensors",
        "",
    ),
    "one name and another size": (f"{MODEL} style.safetensors=900 style.pt", ""),
    "gpt2": (
        f"{MODEL} onnx/config.json",
        "64.tflite=495 64-fp16.tflite=248 64-8bits.tflite=125 tf_model.h5=498 rust_model.ot=702 "
        "flax_model.msgpack=498 pytorch_model.bin=548 onnx/decoder_model.onnx=654 "
        "onnx/decoder_model_merged.onnx=655 onnx/decoder_with_past_model.onnx=654",
    ),
    "smollm2": (
        "model.safetensors=269",
        "onnx/model.onnx onnx/model.onnx_data=540 onnx/model_bnb4.onnx=175 "
        "onnx/model_q4f16.onnx=118 onnx/model_quantized.onnx=137 onnx/model_uint8.onnx=137",
    ),
    "minilm": (
        "model.safetensors=91 openvino/config.json",
        "onnx/model_O4.onnx=45 onnx/model_qint8_avx512_vnni.onnx=23 onnx/onnx__MatMul_1=9 "
        "openvino/openvino_model.bin=90 openvino/openvino_model.xml metal/model.bin=91 "
        "coreml/fill-mask/float32_model.mlpackage/Data/com.apple.CoreML/weights/weight.bin=91",
    ),
    "llama and mistral": (
        "model.safetensors=1600 original/params.json original/tokenizer.model",
        "consolidated.safetensors=1600 original/consolidated.00.pth=200 "
        "original/mp16/consolidated.00.pth=100",
    ),
}


def sized(listing):
    def content(path, size):
        data = path.encode().ljust(int(size or 1) * 100)
        if path.endswith(".safetensors"):
            return models.safetensors_bytes({"w": np.frombuffer(data, np.uint8)})
        return b"{}" if path.endswith(".json") else data

    entries = (entry.partition("=") for entry in listing.split())
    return {path: content(path, size) for path, _, size in entries}


@pytest.mark.parametrize(("taken", "left"), REPOS.values(), ids=REPOS)
def test_only_what_is_known_to_be_a_copy_is_left_out(hub, taken, left):
    hub.add(REPO, sized(taken) | sized(left))
    assert models.read(preheat.pull(SOURCE)) == sized(taken)


@pytest.mark.parametrize("name", ["parts beside a pipeline", "a model in a subfolder"])
def test_an_import_takes_the_same(cli, tmp_path, name):
    taken, left = map(sized, REPOS[name])
    cli("import", models.write(taken | left, tmp_path / "m"), "--as", SOURCE, check=True)
    assert models.read(preheat.Cache(offline=True).pull(SOURCE)) == taken
