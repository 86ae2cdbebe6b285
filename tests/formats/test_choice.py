import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preheat._errors import Error, FormatError, NotFoundError, UsageError
from preheat._formats import choose

LLAMA = """config.json tokenizer.json README.md assets/logo.png ._model.safetensors .git/HEAD
    .cache/huggingface/x.lock model.safetensors.index.json model-00001-of-00002.safetensors
    model-00002-of-00002.safetensors model-00001-of-00002.safetensors.preheat.json
    consolidated.safetensors consolidated.safetensors.preheat.json pytorch_model.bin.index.json
    pytorch_model-00001-of-00001.bin onnx/model.onnx onnx/config.json original/params.json
    runs/a/events checkpoint-5/config.json other/deep/model.pt other/notes.txt"""
QUANTS = """README.md m-Q4_K_M.gguf m-Q4_K_S.gguf m-IQ4_XS.gguf m-bf16.gguf m-UD-Q4_K_XL.gguf
    Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf mmproj-F16.gguf m-imatrix.gguf"""
PIPELINE = """model_index.json README.md sd_xl.safetensors scheduler/scheduler_config.json
    tokenizer/vocab.json unet/config.json unet/diffusion_pytorch_model.safetensors
    unet/diffusion_pytorch_model.fp16.safetensors unet/model.onnx unet/openvino_model.xml
    vae/config.json vae/diffusion_pytorch_model.bin
    vae_decoder/config.json vae_decoder/model.onnx"""
LAYERS = """config.json model.safetensors.index.json layers/10.safetensors layers/002.safetensors
    layers/input.safetensors layers/10.safetensors.preheat.json layers/._2.safetensors"""


def spell(path, variant):
    return f"hf://o/n/{path}".rstrip("/") + (f":{variant}" if variant else "")


def pick(files, path="", variant=""):
    choice = choose(files.split(), path=path, variant=variant, spell=spell)
    if choice.is_ambiguous:  # as a load does
        raise UsageError(choice.why_not)
    return choice


def sources(message):
    return re.findall(r"\n  (hf://\S+)", str(message))


def test_the_index_decides_and_other_copies_stay_behind():
    choice = pick(LLAMA)
    assert (choice.index, choice.weights) == ("model.safetensors.index.json", ())
    assert (choice.folder, choice.config, choice.why_not) == ("", "config.json", "")
    assert choice.extras == (
        "README.md",
        "assets/logo.png",
        "config.json",
        "model-00001-of-00002.safetensors.preheat.json",
        "tokenizer.json",
    )


def test_a_named_file_takes_only_its_companions():
    choice = pick(LLAMA, "consolidated.safetensors")
    assert (choice.index, choice.weights) == (None, ("consolidated.safetensors",))
    assert choice.extras == (
        "config.json",
        "consolidated.safetensors.preheat.json",
        "tokenizer.json",
    )
    assert pick(LLAMA, "model.safetensors.index.json").index == "model.safetensors.index.json"


def test_a_named_file_that_is_not_weights():
    choice = pick(LLAMA, "README.md")
    assert (choice.plain, choice.extras) == (("README.md",), ())
    assert "README.md is not a weights file" in choice.why_not


@pytest.mark.parametrize(
    ("files", "variant", "expected"),
    [
        ("model.safetensors model.fp16.safetensors", "", "model.safetensors"),
        ("model.safetensors model.fp16.safetensors", "FP16", "model.fp16.safetensors"),
        ("model.fp16.safetensors pytorch_model.bin", "", "model.fp16.safetensors"),
        ("model.safetensors consolidated.safetensors ema.safetensors", "", "model.safetensors"),
        ("model.safetensors m-Q8_0.gguf", "", "model.safetensors"),
        ("model.safetensors m-Q8_0.gguf", "q8_0", "m-Q8_0.gguf"),
        ("xl_base.safetensors xl_base-fp8.safetensors", "fp8", "xl_base-fp8.safetensors"),
        ("m.gguf m-Q8_0.gguf", "", "m.gguf"),
        ("m-Q8_0.gguf mmproj.gguf m-imatrix.gguf", "", "m-Q8_0.gguf"),
        ("m-Q4_K.gguf m-Q4_K_M.gguf", "Q4_K", "m-Q4_K.gguf"),
        ("m_q4_k_m_imat.gguf m_q4_k_s_imat.gguf", "Q4_K_M", "m_q4_k_m_imat.gguf"),
        ("only/model.safetensors README.md", "", "only/model.safetensors"),
        (QUANTS, "q4_k_xl", "m-UD-Q4_K_XL.gguf"),
        (QUANTS, "Q8_0", "Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf"),
        (
            "m_2-of-2.safetensors m_1-of-2.safetensors",
            "",
            "m_1-of-2.safetensors m_2-of-2.safetensors",
        ),
    ],
)
def test_weights(files, variant, expected):
    assert pick(files, variant=variant).weights == tuple(expected.split())


def test_an_index_has_variants_too():
    plain, half = "model.safetensors.index.json", "model.safetensors.index.fp16.json"
    files = f"{plain} {half} model.fp16-00001-of-00001.safetensors"
    assert (pick(files).index, pick(files, variant="fp16").index) == (plain, half)


def test_every_listed_choice_can_be_pasted():
    files = QUANTS + " other-Q4_K_S.gguf"
    with pytest.raises(UsageError) as caught:
        pick(files)
    picked = set()
    for source in sources(caught.value):
        path, _, variant = source.removeprefix("hf://o/n").partition(":")
        picked.add(pick(files, path, variant).weights[0])
    assert len(picked) == 7
    assert "hf://o/n:Q4_K_M" in sources(caught.value)


@pytest.mark.parametrize("variant", ["Q4_K", "Q4_XS", "F16"])
def test_part_of_a_variants_name_is_no_match(variant):
    with pytest.raises(NotFoundError, match=f"no variant {variant}") as caught:
        pick(QUANTS, variant=variant)
    assert len(sources(caught.value)) == 6


def test_a_variant_must_agree_with_a_named_file():
    with pytest.raises(UsageError, match="not the variant Q8_0"):
        pick(QUANTS, "m-bf16.gguf", "Q8_0")


def test_a_projector_goes_along():
    assert pick(QUANTS, variant="Q8_0").extras == ("README.md", "mmproj-F16.gguf")


def test_a_split_gguf_is_named_by_any_part():
    assert pick(QUANTS, "Q8_0/m-00002-of-00002.gguf").weights == pick(QUANTS, "Q8_0/").weights


@pytest.mark.parametrize(
    ("suffix", "path"), [("gguf", ""), ("gguf", "m-00003-of-00003.gguf"), ("safetensors", "")]
)
def test_a_missing_part_is_named(suffix, path):
    with pytest.raises(NotFoundError, match=f"m-00002-of-00003.{suffix} is missing"):
        pick(f"m-00001-of-00003.{suffix} m-00003-of-00003.{suffix}", path)


def test_parts_of_two_uploads_are_not_mixed():
    with pytest.raises(FormatError, match="both hold part 2"):
        pick("m-1-of-2.safetensors m-2-of-2.safetensors m-00002-of-00002.safetensors")


@pytest.mark.parametrize(
    ("files", "choices"),
    [
        ("m-Q4_K_M.gguf m-Q8_0.gguf vae.gguf", "hf://o/n/vae.gguf hf://o/n:Q4_K_M hf://o/n:Q8_0"),
        ("m-int8.gguf m-Q8_0.gguf", "hf://o/n/m-int8.gguf hf://o/n:Q8_0"),
    ],
)
def test_a_file_of_another_name_is_not_the_plain_variant(files, choices):
    with pytest.raises(UsageError) as caught:
        pick(files)
    assert sources(caught.value) == choices.split()


def test_an_adapter_is_the_model_only_where_there_is_no_other():
    assert pick("adapter_model.safetensors pytorch_model.bin").plain == ("pytorch_model.bin",)
    adapter = pick("adapter_model.safetensors adapter_model.bin training_args.bin")
    assert adapter.weights == ("adapter_model.safetensors",)


@pytest.mark.parametrize(
    "files",
    [
        "ae.safetensors flux-00001-of-00002.safetensors flux-00002-of-00002.safetensors",
        "consolidated.safetensors lora.safetensors",
        "vae.safetensors pytorch_model.bin",
        "vae.safetensors m-Q8_0.gguf",
        "adapter_model.safetensors m-Q8_0.gguf",
        "tiny-Q4_K_M.gguf m-Q4_K_M-00001-of-00002.gguf m-Q4_K_M-00002-of-00002.gguf",
    ],
)
def test_unrelated_names_are_left_for_the_user_to_choose_from(files):
    with pytest.raises(UsageError, match="Name one") as caught:
        pick(files)
    chosen = []
    for source in sources(caught.value):
        path, _, variant = source.removeprefix("hf://o/n").partition(":")
        choice = pick(files, path, variant)
        chosen += choice.weights or choice.plain
    assert sorted(chosen) == sorted(files.split())


@pytest.mark.parametrize(
    ("model", "beside"),
    [
        ("model.fp16.safetensors", "adapter_model.safetensors"),
        ("model.fp16.safetensors", "vae.safetensors"),
        ("model.safetensors", "consolidated.safetensors m-Q8_0.gguf"),
        ("open_clip_model.safetensors", "open_clip_pytorch_model.bin pytorch_model.bin"),
        ("voice.safetensors", "model.onnx"),
        ("m.safetensors", "m-Q8_0.gguf m.ckpt"),
        ("m.safetensors", "m-1-of-2.safetensors m-2-of-2.safetensors"),
        ("adapter_model.safetensors", "value_head.safetensors"),
        ("consolidated.safetensors.index.json", "lora.safetensors"),
    ],
)
def test_a_side_file_is_not_taken_for_the_model(model, beside):
    choice = pick(f"{model} {beside}")
    assert (choice.index or choice.weights[0]) == model


def test_mlc():
    choice = pick("mlc-chat-config.json ndarray-cache.json tensor-cache.json params_shard_0.bin")
    assert (choice.index, choice.config) == ("tensor-cache.json", "mlc-chat-config.json")
    assert (choice.extras, choice.plain) == (("mlc-chat-config.json", "ndarray-cache.json"), ())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("pytorch_model.bin tf_model.h5 training_args.bin model.onnx", "pytorch_model.bin"),
        ("pytorch_model.bin gguf/m-Q8_0.gguf", "pytorch_model.bin"),
        ("m.bin.index.json m-1-of-1.bin model.onnx", "m-1-of-1.bin m.bin.index.json"),
        (
            "model.onnx model.onnx_data model_q4.onnx model_q4.onnx_data",
            "model.onnx model.onnx_data",
        ),
        ("encoder.onnx decoder.onnx", "decoder.onnx encoder.onnx"),
        ("onnx/model.onnx onnx/model_q4.onnx", "onnx/model.onnx"),
    ],
)
def test_weights_that_cannot_be_loaded_are_plain_files(files, expected):
    choice = pick(files + " config.json")
    assert (choice.plain, choice.weights) == (tuple(expected.split()), ())
    assert (choice.folder, choice.extras) == ("", ("config.json",))
    assert "preheat pull" in choice.why_not


@pytest.mark.parametrize("variant", ["", "fp16"])
def test_a_diffusers_pipeline(variant):
    choice = pick(PIPELINE, variant=variant)
    unet, vae = choice.parts
    assert (choice.weights, choice.plain) == ((), ())
    assert choice.extras == (
        "README.md",
        "model_index.json",
        "scheduler/scheduler_config.json",
        "tokenizer/vocab.json",
    )
    assert unet.weights == (f"unet/diffusion_pytorch_model{variant and '.fp16'}.safetensors",)
    assert (unet.extras, vae.plain) == (("unet/config.json",), ("vae/diffusion_pytorch_model.bin",))
    assert sources(choice.why_not) == [spell("unet", variant), spell("vae", "")]
    assert pick(PIPELINE, "unet", variant) == unet


def test_a_pipeline_without_the_variant():
    with pytest.raises(NotFoundError, match="no variant bf16") as caught:
        pick(PIPELINE, variant="bf16")
    assert sources(caught.value) == ["hf://o/n", "hf://o/n:fp16"]


def test_sentence_transformers():
    choice = pick(
        "modules.json model.safetensors 1_Pooling/config.json 2_Dense/config.json "
        "2_Dense/model.safetensors 2_Dense/pytorch_model.bin onnx/model.onnx"
    )
    assert (choice.weights, choice.why_not) == (("model.safetensors",), "")
    assert choice.extras == ("1_Pooling/config.json", "modules.json")
    assert [part.weights for part in choice.parts] == [("2_Dense/model.safetensors",)]


def test_a_template():
    choice = pick(LAYERS, "layers/{layer_id}.safetensors")
    assert choice.layer_ids == {"layers/002.safetensors": 2, "layers/10.safetensors": 10}
    assert choice.weights == (*choice.layer_ids, "layers/input.safetensors")
    assert (choice.folder, choice.index) == ("", "model.safetensors.index.json")
    assert choice.extras == ("config.json", "layers/10.safetensors.preheat.json")


def test_a_template_does_not_pass_over_a_variant():
    with pytest.raises(UsageError, match="takes no variant"):
        pick(LAYERS, "layers/{layer_id}.safetensors", "fp16")


def test_a_folder_of_layers_suggests_its_template():
    with pytest.raises(UsageError) as caught:
        pick(LAYERS, "layers")
    assert "hf://o/n/layers/{layer_id}.safetensors" in sources(caught.value)


def test_two_files_for_one_layer():
    with pytest.raises(FormatError, match="both hold layer 2"):
        pick(LAYERS + " layers/2.safetensors", "layers/{layer_id}.safetensors")


@pytest.mark.parametrize(
    ("files", "path", "meant"),
    [
        (LLAMA, "consolidated.safetensor", "consolidated.safetensors"),
        (PIPELINE, "UNet", "unet"),
        (QUANTS, "m-00001-of-00002.gguf", "Q8_0/m-00001-of-00002.gguf"),
        (LAYERS, "layer/{layer_id}.safetensors", "layers/input.safetensors"),
    ],
    ids=["file", "folder", "moved", "template"],
)
def test_a_misspelt_path_gets_near_matches(files, path, meant):
    with pytest.raises(NotFoundError) as caught:
        pick(files, path)
    assert spell(meant, "") in sources(caught.value)


@pytest.mark.parametrize("files", ["", "README.md ._model.safetensors training_args.bin"])
def test_no_weights(files):
    with pytest.raises(NotFoundError, match="holds no weights"):
        pick(files)


def test_models_in_several_subfolders_are_listed():
    with pytest.raises(UsageError) as caught:
        pick("a/model.safetensors b/c/tensor-cache.json")
    assert sources(caught.value) == ["hf://o/n/a", "hf://o/n/b/c"]


def all_paths(choice):
    own = {choice.index, choice.config, *choice.weights, *choice.extras, *choice.plain} - {None}
    return own.union(*map(all_paths, choice.parts))


ANY_FILE = st.sampled_from(f"{LLAMA} {QUANTS} {PIPELINE} {LAYERS} modules.json".split())


@settings(deadline=None, max_examples=300)
@given(
    st.lists(ANY_FILE, unique=True),
    st.sampled_from(["", "unet", "layers/{layer_id}.safetensors"]) | ANY_FILE,
    st.sampled_from(["", "fp16", "Q8_0"]),
)
def test_any_listing_gives_its_own_files_in_any_order(files, path, variant):
    def outcome(files):
        try:
            return pick(" ".join(files), path, variant)
        except Error as error:
            return type(error)

    choice = outcome(files)
    assert choice == outcome(files[::-1])
    if not isinstance(choice, type):
        assert all_paths(choice) <= set(files)
        assert bool(choice.index or choice.weights) != bool(choice.why_not)
