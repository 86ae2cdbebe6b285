"""MLC: shards of bare bytes, described by `tensor-cache.json` or `ndarray-cache.json`."""

from typing import Annotated, Any

import msgspec

from preheat._formats import rules
from preheat._formats.index import Index, check_file_count, shard_path
from preheat._formats.jsonfile import convert, parse_json
from preheat._manifest import Header, TensorInfo

_DTYPES = {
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


class _Record(msgspec.Struct, rename="camel", gc=False):
    name: str
    shape: tuple[rules.Count, ...]
    dtype: str
    nbytes: rules.Count
    byte_offset: rules.Count
    format: str = "raw"


class _Shard(msgspec.Struct, rename="camel"):
    data_path: str
    nbytes: rules.Count
    records: list[_Record]
    md5sum: Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-fA-F]{32})?\Z")] | None = None


class _Cache(msgspec.Struct):
    records: list[_Shard]
    metadata: dict[str, Any] | None = None


def parse_index(path: str, data: bytes) -> Index:
    cache = convert(path, parse_json(path, data), _Cache, "an MLC index")
    check_file_count(path, len(cache.records))
    rules.check_tensor_count(path, sum(len(shard.records) for shard in cache.records))
    index = Index({})
    for shard in cache.records:
        file = shard_path(path, shard.data_path)
        if file in index.sizes:
            raise rules.listed_twice(path, file)
        rules.check_file_size(f"{path} (for {rules.quote(file)})", shard.nbytes)
        tensors = []
        for record in shard.records:
            if record.name in index.weight_map:
                raise rules.listed_twice(path, record.name)
            index.weight_map[record.name] = file
            tensors.append(_tensor(path, record))
        end = rules.put_in_order(path, tensors, 0, gaps=True)
        if end > shard.nbytes:
            raise rules.damaged(
                path,
                f"{rules.quote(file)} has {shard.nbytes:,} bytes, and its tensors end at {end:,}",
            )
        index.headers[file] = Header(0, tensors, cache.metadata)
        index.sizes[file] = shard.nbytes
        if shard.md5sum:
            index.checksums[file] = f"md5:{shard.md5sum.lower()}"
    return index


def _tensor(path: str, record: _Record) -> TensorInfo:
    if record.format not in ("raw", "f32-to-bf16"):
        dtype = f"{record.dtype} ({record.format})"  # an unknown encoding is an unknown dtype
    elif record.format == "f32-to-bf16" and record.dtype == "float32":
        dtype = "BF16"  # MLC marks every record so, and narrows only these
    else:
        dtype = _DTYPES.get(record.dtype, record.dtype)
    rules.check_size(path, record.name, dtype, record.shape, record.nbytes)
    return TensorInfo(record.name, dtype, record.shape, record.byte_offset, record.nbytes)
