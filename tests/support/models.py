"""Small seeded models as `{path: bytes}`, and the oracles to compare a load with. No torch."""

import hashlib
import json
import math
import struct
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from tests.support.repos import as_bytes, as_dict

DTYPES = {
    "BOOL": np.bool_,
    **{f"U{bits}": f"u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"f{bits // 8}" for bits in (16, 32, 64)},
    "C64": np.complex64,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
DTYPES = {name: np.dtype(dtype) for name, dtype in DTYPES.items()}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# The Llama name of each part of a layer, and llama.cpp's.
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "model.norm": "output_norm",
    "lm_head": "output",
}


def safetensors_bytes(tensors, metadata=None, *, align=8):
    """A safetensors file with the tensors in the order given, whether or not that aligns them.

    A tensor is an array, or `(dtype name, shape, bytes)` for a dtype that numpy lacks.
    """
    header, parts, offset = {"__metadata__": metadata} if metadata else {}, [], 0
    for name, tensor in tensors.items():
        if not isinstance(tensor, tuple):
            tensor = DTYPE_NAMES[tensor.dtype], tensor.shape, tensor.tobytes()
        dtype, shape, data = tensor
        end = offset + len(data)
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, end]}
        parts.append(data)
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % align)
    return b"".join([struct.pack("<Q", len(text)), text, *parts])


def deal(tensors, count):
    """`tensors` cut in order into `count` dicts, with no regard for where layers end."""
    items = list(tensors.items())
    cuts = [len(items) * i // count for i in range(count + 1)]
    return [dict(items[cuts[i] : cuts[i + 1]]) for i in range(count)]


def checkpoint(tensors, shards=1):
    """`model.safetensors`, or that many shards and their index."""
    if shards == 1:
        return {"model.safetensors": safetensors_bytes(tensors, {"format": "pt"})}
    files, weight_map = {}, {}
    for number, part in enumerate(deal(tensors, shards), 1):
        path = f"model-{number:05}-of-{shards:05}.safetensors"
        files[path] = safetensors_bytes(part, {"format": "pt"})
        weight_map |= dict.fromkeys(part, path)
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    return files | {"model.safetensors.index.json": json.dumps(index, indent=2).encode()}


def llama_shapes(layers, width, *, tied=False, vocab=256, hidden=None):
    hidden = hidden or 2 * width
    layer = {
        "input_layernorm": (width,),
        **{f"self_attn.{part}_proj": (width, width) for part in "qkvo"},
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    shapes = {"model.embed_tokens": (vocab, width)}
    shapes |= {f"model.layers.{i}.{part}": layer[part] for i in range(layers) for part in layer}
    shapes["model.norm"] = (width,)
    if not tied:
        shapes["lm_head"] = (vocab, width)
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def llama_tensors(layers=4, width=64, tied=False, seed=0, *, dtype="F32", vocab=256):
    """Nine tensors and about `10 * width**2` elements a layer. No two tensors are equal."""
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in llama_shapes(layers, width, tied=tied, vocab=vocab).items():
        values = (random.random(shape, np.float32) - 0.5) * (4 / math.sqrt(width))
        tensors[name] = (values + (len(shape) == 1)).astype(DTYPES[dtype], copy=False)
    return tensors


def llama(layers=4, width=64, tied=False, shards=1, seed=0, *, dtype="F32", vocab=256):
    """A Llama that transformers can run. In F32, a tensor passes 4 MiB from width 768 on."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": DTYPES[dtype].name,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "max_position_embeddings": 256,
        "num_attention_heads": 2,
        "num_hidden_layers": layers,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": tied,
        "vocab_size": vocab,
    }
    tensors = llama_tensors(layers, width, tied, seed, dtype=dtype, vocab=vocab)
    return {"config.json": json.dumps(config, indent=2).encode(), **checkpoint(tensors, shards)}


def gguf_llama(layers=4, width=64, tied=False, seed=0, **options):
    """`llama` under llama.cpp's names, with no tokenizer. The options are those of `gguf_files`."""
    tensors = {}
    for name, tensor in llama_tensors(layers, width, tied, seed).items():
        for old, new in GGUF_NAMES.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    metadata = {
        "llama.block_count": layers,
        "llama.context_length": 256,
        "llama.embedding_length": width,
        "llama.feed_forward_length": 2 * width,
        "llama.attention.head_count": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    return gguf_files(tensors, metadata=metadata | options.pop("metadata", {}), **options)


def gguf_files(tensors, name="model", *, quant="Q8_0", alignment=None, split=1, metadata=None):
    """`NAME.gguf`, or `split` parts, by the gguf package. Matrices get `quant`; the rest stay."""
    import gguf

    kind = gguf.GGMLQuantizationType[quant]
    with tempfile.TemporaryDirectory() as folder:
        most = math.ceil(len(tensors) / split) if split > 1 else 0
        writer = gguf.GGUFWriter(Path(folder, f"{name}.gguf"), "llama", split_max_tensors=most)
        for key, value in (metadata or {}).items():
            if type(value) is int:
                writer.add_uint32(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, tensor in tensors.items():
            if tensor.ndim > 1 and quant != "F32":
                writer.add_tensor(key, gguf.quantize(tensor, kind), raw_dtype=kind)
            else:
                writer.add_tensor(key, tensor)
        if alignment:  # the writer pads every part, but would say so in the first alone
            writer.add_shard_kv_data = lambda: _describe_parts(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return read(Path(folder))


def _describe_parts(writer):
    type(writer).add_shard_kv_data(writer)
    for part in writer.kv_data:
        part["general.alignment"] = writer.kv_data[0]["general.alignment"]


def mlc_files(tensors, shards=2, *, manifest="tensor-cache.json", md5=True, bf16=False):
    """MLC's shards and manifest. With `bf16`, float32 tensors are stored in two bytes each."""
    files, records = {}, []
    for number, part in enumerate(deal(tensors, shards)):
        data, rows = b"", []
        for name, tensor in part.items():
            halved = bf16 and tensor.dtype == np.float32
            stored = (tensor.astype(ml_dtypes.bfloat16) if halved else tensor).tobytes()
            row = {"name": name, "shape": list(tensor.shape), "dtype": tensor.dtype.name}
            row["format"] = "f32-to-bf16" if bf16 else "raw"
            rows.append(row | {"nbytes": len(stored), "byteOffset": len(data)})
            data += stored
        path = f"params_shard_{number}.bin"
        files[path] = data
        record = {"dataPath": path, "format": "raw-shard", "nbytes": len(data), "records": rows}
        records.append(record | ({"md5sum": hashlib.md5(data).hexdigest()} if md5 else {}))
    listing = {"metadata": {"ParamSize": len(tensors)}, "records": records}
    config = json.dumps({"model_type": "llama"}).encode()
    return files | {manifest: json.dumps(listing).encode(), "mlc-chat-config.json": config}


def write(files, folder):
    """Write the files under `folder`, and return it."""
    folder = Path(folder)
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return folder


def read(folder):
    """The reverse of `write`."""
    return {path: as_bytes(content) for path, content in as_dict(folder).items()}


def reference(files):
    """Every tensor of `files` (a dict or a folder), as the safetensors and gguf packages read it.

    Quantised tensors are bytes, shaped `(*shape[:-1], bytes in a row)`.
    """
    tensors = {}
    for path, content in as_dict(files).items():
        if path.endswith(".safetensors"):
            for name, view in safetensors.deserialize(as_bytes(content)):
                values = np.frombuffer(view["data"], DTYPES[view["dtype"]])
                tensors[name] = values.reshape(view["shape"])
        elif path.endswith(".gguf"):
            import gguf

            with tempfile.TemporaryDirectory() as folder:
                copy = write({"copy": as_bytes(content)}, folder) / "copy"
                tensors |= {t.name: np.array(t.data) for t in gguf.GGUFReader(copy).tensors}
    return tensors


def layers_of(tensors, layers):
    """The part of a `llama` or `gguf_llama` that lies in these layers."""
    prefixes = tuple(f"{stack}.{i}." for stack in ("model.layers", "blk") for i in layers)
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}


def describe(tensor):
    """The dtype's name, the shape and the bytes of a numpy array or a torch tensor."""
    if isinstance(tensor, np.ndarray | np.generic):
        return tensor.dtype.name, tensor.shape, tensor.tobytes()
    import torch

    flat = tensor.detach().cpu().reshape(-1).contiguous()
    data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data


def assert_same(got, want):
    """Equal names, dtypes, shapes and bits. Takes two dicts or two tensors, numpy or torch."""
    if not hasattr(want, "keys"):
        got, want = {"tensor": got}, {"tensor": want}
    absent, extra = sorted(want.keys() - got.keys()), sorted(got.keys() - want.keys())
    assert not absent, f"tensors are missing: {absent[:10]}"
    assert not extra, f"tensors were not wanted: {extra[:10]}"
    for name in want:
        (*kind, data), (*wanted_kind, wanted) = describe(got[name]), describe(want[name])
        assert kind == wanted_kind, f"{name} is {kind}, not {wanted_kind}"
        if data != wanted:
            wrong = np.flatnonzero(np.frombuffer(data, "u1") != np.frombuffer(wanted, "u1"))
            raise AssertionError(f"{name}: {len(wrong)} bytes differ, the first at {wrong[0]}")
