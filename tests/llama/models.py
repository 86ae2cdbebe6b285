"""Random models that llama.cpp runs, and whose tokens change when any tensor does."""

import string
from pathlib import Path

import numpy as np

Q8_BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])


def write_model(
    folder,
    *,
    layers=4,
    width=256,
    hidden=1024,
    tied=False,
    experts=0,
    parts=1,
    seed=0,
    retrained=(),
    metadata=(),
):
    """A Q8_0 llama in `folder`. Returns its first file. Tensors in `retrained` get other values."""
    import gguf

    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [2, 3, 3, *[6] * 256]
    letters = string.ascii_lowercase
    words += [f"\N{LOWER ONE EIGHTH BLOCK}{a}{b}" for a in letters for b in letters][:253]
    kinds += [1] * 253

    shapes = {"token_embd": (len(words), width), "output_norm": (width,)}
    if not tied:
        shapes["output"] = (len(words), width)
    many, exps = ((experts,), "_exps") if experts else ((), "")
    for layer in range(layers):
        own = {
            "attn_norm": (width,),
            **{f"attn_{name}": (width, width) for name in ("q", "k", "v", "output")},
            "ffn_norm": (width,),
            f"ffn_gate{exps}": (*many, hidden, width),
            f"ffn_up{exps}": (*many, hidden, width),
            f"ffn_down{exps}": (*many, width, hidden),
            **({"ffn_gate_inp": (experts, width)} if experts else {}),
        }
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}

    Path(folder).mkdir(parents=True, exist_ok=True)
    most = -(-len(shapes) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(Path(folder, "model.gguf"), "llama", split_max_tensors=most)
    writer.add_block_count(layers)
    writer.add_context_length(256)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(width // 64)
    writer.add_layer_norm_rms_eps(1e-5)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    for key, value in dict(metadata).items():
        (writer.add_string if isinstance(value, str) else writer.add_uint32)(key, value)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(words)
    writer.add_token_scores([0.0] * len(words))
    writer.add_token_types(kinds)
    for number, (name, shape) in enumerate(shapes.items()):
        random = np.random.default_rng([seed, number, name in retrained])
        if len(shape) == 1 or name.endswith("_inp"):
            values = random.normal(len(shape) == 1, 0.1, shape).astype(np.float32)
            writer.add_tensor(f"{name}.weight", values)
            continue
        blocks = np.empty((*shape[:-1], shape[-1] // 32), Q8_BLOCK)
        blocks["scale"] = 2 / 74 / shape[-1] ** 0.5  # 74 is the deviation of the values
        blocks["values"] = random.integers(-127, 128, blocks["values"].shape, np.int8)
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(f"{name}.weight", blocks.view(np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(Path(folder).glob("model*.gguf"))


def tensors_of(path):
    """Each tensor's bytes, from every part, as the gguf package reads them."""
    import gguf

    parts = sorted(path.parent.glob(path.name.replace("-00001-of", "-*-of")))
    return {t.name: t.data.tobytes() for part in parts for t in gguf.GGUFReader(part).tensors}
