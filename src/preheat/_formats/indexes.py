"""Indexes, which say what file holds each tensor: safetensors', and MLC's list of bare shards."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from preheat._errors import FormatError
from preheat._formats import rules
from preheat._formats.jsonfile import convert, parse_json
from preheat._formats.names import is_mlc_index
from preheat._formats.rules import damaged, past_limit, quote
from preheat._manifest import MAX_FILES, Header, TensorInfo, is_safe_path

_MLC_DTYPES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "e4m3_float8": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "e5m2_float8": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


class Index(msgspec.Struct, frozen=True):
    """A parsed index. Its paths are safe, and relative to its folder."""

    weight_map: dict[str, str]
    """The file that holds each tensor."""
    headers: dict[str, Header] = {}
    """By file, for shards that have no header of their own (MLC's)."""
    sizes: dict[str, int] = {}
    checksums: dict[str, str] = {}
    """By file, as `md5:HEX`, where the index gives one."""


class _IndexFile(msgspec.Struct):
    """A safetensors or PyTorch index."""

    weight_map: dict[str, str]


class _MlcTensor(msgspec.Struct, rename="camel", gc=False):
    """A tensor in MLC's index."""

    name: str
    shape: tuple[rules.Count, ...]
    dtype: str
    nbytes: rules.Count
    byte_offset: rules.Count
    format: str = "raw"


class _MlcShard(msgspec.Struct, rename="camel"):
    """A shard in MLC's index."""

    data_path: str
    nbytes: rules.Count
    records: list[_MlcTensor]
    md5sum: Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-fA-F]{32})?\Z")] | None = None


class _MlcIndex(msgspec.Struct):
    """MLC's index."""

    records: list[_MlcShard]
    metadata: dict[str, Any] | None = None


def parse_index(path: str, data: bytes) -> Index:
    if is_mlc_index(path):
        return _parse_mlc(path, data)
    value = parse_json(path, data, unique=True)
    weight_map = convert(path, value, _IndexFile, "a safetensors index").weight_map
    rules.check_tensor_count(path, len(weight_map))
    shards = dict.fromkeys(weight_map.values())
    _check_file_count(path, len(shards))
    plain = {shard: _shard_path(path, shard) for shard in shards}
    if any(shard != spelt for spelt, shard in plain.items()):
        weight_map = {name: plain[shard] for name, shard in weight_map.items()}
    return Index(weight_map)


def encode_index(weight_map: Mapping[str, str], total_size: int) -> bytes:
    """An index as transformers writes and reads it."""
    index = {"metadata": {"total_size": total_size}, "weight_map": dict(weight_map)}
    return msgspec.json.format(msgspec.json.encode(index, order="sorted"), indent=2) + b"\n"


def _parse_mlc(path: str, data: bytes) -> Index:
    cache = convert(path, parse_json(path, data), _MlcIndex, "an MLC index")
    _check_file_count(path, len(cache.records))
    rules.check_tensor_count(path, sum(len(shard.records) for shard in cache.records))
    index = Index({})
    for shard in cache.records:
        file = _shard_path(path, shard.data_path)
        if file in index.sizes:
            raise rules.listed_twice(path, file)
        rules.check_file_size(f"{path} (for {quote(file)})", shard.nbytes)
        tensors = []
        for record in shard.records:
            if record.name in index.weight_map:
                raise rules.listed_twice(path, record.name)
            index.weight_map[record.name] = file
            tensors.append(_mlc_tensor(path, record))
        end = rules.put_in_order(path, tensors, 0, gaps=True)
        if end > shard.nbytes:
            raise damaged(
                path,
                f"{quote(file)} has {shard.nbytes:,} bytes, and its tensors end at {end:,}",
            )
        index.headers[file] = Header(0, tensors, cache.metadata)
        index.sizes[file] = shard.nbytes
        if shard.md5sum:
            index.checksums[file] = f"md5:{shard.md5sum.lower()}"
    return index


def _mlc_tensor(path: str, record: _MlcTensor) -> TensorInfo:
    if record.format not in ("raw", "f32-to-bf16"):
        dtype = f"{record.dtype} ({record.format})"  # an unknown encoding is an unknown dtype
    elif record.format == "f32-to-bf16" and record.dtype == "float32":
        dtype = "BF16"  # MLC marks every record so, and narrows only these
    else:
        dtype = _MLC_DTYPES.get(record.dtype, record.dtype)
    rules.check_size(path, record.name, dtype, record.shape, record.nbytes)
    return TensorInfo(record.name, dtype, record.shape, record.byte_offset, record.nbytes)


def _check_file_count(path: str, count: int) -> None:
    if not count:
        raise damaged(path, "it lists no shards")
    if count > MAX_FILES:
        raise past_limit(path, f"{count:,} files", MAX_FILES)


def _shard_path(path: str, shard: str) -> str:
    """`shard`, as the index at `path` names it, in its plain form."""
    plain = shard.removeprefix("./")
    if not is_safe_path(plain):
        raise FormatError(
            f"{path} names the file {quote(shard)}, which is not a path inside the model's folder. "
            "Shards must lie beside or below their index, with / between folders."
        )
    return plain
