"""What a file's name says about it."""

import re

MLC_INDEX_NAMES = ("tensor-cache.json", "ndarray-cache.json")
CONFIG_NAMES = ("config.json", "mlc-chat-config.json")

# Names to try, likeliest first, where a folder cannot be listed.
INDEX_NAMES = (
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    *MLC_INDEX_NAMES,
)
SINGLE_NAMES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "adapter_model.safetensors",
    "consolidated.safetensors",
    "model.gguf",
)
COMPANION_NAMES = (
    *CONFIG_NAMES,
    "generation_config.json",
    "adapter_config.json",
    "params.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
)

HEADER_SUFFIXES = (".safetensors", ".gguf")
# Weights that Preheat can fetch but not parse, the most widely usable first.
PLAIN_SUFFIXES = (
    *(".bin", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".keras", ".msgpack", ".npz", ".nemo"),
    *(".pdparams", ".tflite", ".ot", ".pb", ".ort", ".pte", ".mlmodel", ".engine", ".ggml"),
    *(".llamafile", ".litertlm"),
)
_WEIGHTS_SUFFIXES = frozenset(HEADER_SUFFIXES + PLAIN_SUFFIXES)

_INDEX = re.compile(r"(.*)(\.[a-z0-9]+)\.index((?:\.[^./]+)?)\.json", re.IGNORECASE | re.DOTALL)
_ONNX_DATA = re.compile(r"\.onnx[._]data(_\d+)?\Z", re.IGNORECASE)
_GGUF_PART = re.compile(r"-([0-9]{5})(-of-([0-9]{5})\.gguf)\Z", re.IGNORECASE)


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def suffix(path: str) -> str:
    """The last extension, with its dot, in lower case."""
    _, dot, extension = name_of(path).rpartition(".")
    return dot + extension.lower() if dot else ""


def indexed_name(path: str) -> str | None:
    """The name that an index's shards would have as one file, for weights of any format.

    `model.safetensors.index.fp16.json` gives `model.fp16.safetensors`.
    """
    match = _INDEX.fullmatch(name_of(path)) if suffix(path) == ".json" else None
    if match and match[2].lower() in _WEIGHTS_SUFFIXES:
        return match[1] + match[3] + match[2]
    return None


def onnx_owner(path: str) -> str | None:
    """The ONNX file whose external data `path` is."""
    match = _ONNX_DATA.search(path)
    return path[: match.start() + len(".onnx")] if match else None


def is_mlc_index(path: str) -> bool:
    return name_of(path).lower() in MLC_INDEX_NAMES


def is_index(path: str) -> bool:
    """Whether `parse_index` reads this file."""
    return is_mlc_index(path) or suffix(indexed_name(path) or "") == ".safetensors"


def has_header(path: str) -> bool:
    """Whether `parse_header` reads this file."""
    return suffix(path) in HEADER_SUFFIXES


def is_weights(path: str) -> bool:
    """Whether this is a weights file of any format, loadable or not."""
    return suffix(path) in _WEIGHTS_SUFFIXES or onnx_owner(path) is not None


def split_parts(path: str) -> list[str]:
    """Every part of the split GGUF that `path` is a part of, in order, or just `path`."""
    match = _GGUF_PART.search(path)
    if not match or not 1 <= int(match[1]) <= int(match[3]):
        return [path]
    stem = path[: match.start()]
    return [f"{stem}-{number:05}{match[2]}" for number in range(1, int(match[3]) + 1)]
