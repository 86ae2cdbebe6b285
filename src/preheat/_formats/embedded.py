"""Hashes carried in a header's own metadata. Tensors and blocks count in file order.

preheat.version   the version of this scheme
preheat.tensors   the SHA-256 of each tensor's name, type, shape and size and of the next two
preheat.blake3    every block's digest, end to end, in base64
preheat.fnv1a64   each tensor's FNV-1a 64 in hex, or nothing, with commas between (optional)

They are strings because readers walk an array item by item, and tools drop an empty one.
"""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from preheat._errors import FormatError
from preheat._formats.manifests import DIGEST_SIZE, FNV
from preheat._formats.rules import quote
from preheat._manifest import BLOCK_SIZE, MANIFEST_VERSION, Block, Header, Manifest, TensorInfo

PREFIX = "preheat."
_VERSION = "preheat.version"
_TENSORS = "preheat.tensors"
_BLAKE3 = "preheat.blake3"
_FNV = "preheat.fnv1a64"


def to_metadata(
    tensors: list[TensorInfo], digests: Mapping[str, Sequence[bytes]], fnv: Mapping[str, str]
) -> dict[str, int | str]:
    joined = bytearray()
    for tensor in tensors:
        own = digests.get(tensor.name, ())
        if [len(digest) for digest in own] != [DIGEST_SIZE] * _block_count(tensor):
            raise FormatError(
                f"Tensor {quote(tensor.name)} needs {_block_count(tensor)} digests "
                f"of {DIGEST_SIZE} bytes, one for each of its blocks."
            )
        if tensor.name in fnv and not FNV.fullmatch(fnv[tensor.name]):
            raise FormatError(f"The FNV hash of {quote(tensor.name)} is not 16 hex digits.")
        joined += b"".join(own)
    encoded = base64.b64encode(joined).decode()
    listed = ",".join(fnv.get(tensor.name, "") for tensor in tensors) if fnv else ""
    values: dict[str, int | str] = {
        _VERSION: MANIFEST_VERSION,
        _TENSORS: _seal(tensors, encoded, listed),
        _BLAKE3: encoded,
    }
    if fnv:
        values[_FNV] = listed
    return values


def attach(header: Header, size: int, values: Mapping[str, Any]) -> Header:
    """`header`, with what its `preheat.*` values say. Those of a later version are passed over."""
    version = values.get(_VERSION)
    if version is None or (isinstance(version, int) and version > MANIFEST_VERSION):
        return header
    manifest = _manifest(header, size, values) if version == MANIFEST_VERSION else None
    return msgspec.structs.replace(header, embedded=manifest, stale_hashes=manifest is None)


def _manifest(header: Header, size: int, values: Mapping[str, Any]) -> Manifest | None:
    tensors = header.tensors
    encoded, listed = values.get(_BLAKE3), values.get(_FNV, "")
    if not isinstance(encoded, str) or not isinstance(listed, str):
        return None
    if values.get(_TENSORS) != _seal(tensors, encoded, listed):
        return None
    try:
        joined = base64.b64decode(encoded, validate=True)
        pairs = zip(tensors, listed.split(","), strict=True) if listed else ()
        fnv = {tensor.name: value.lower() for tensor, value in pairs if value}
    except ValueError:
        return None
    if len(joined) != DIGEST_SIZE * sum(map(_block_count, tensors)):
        return None
    if not all(map(FNV.fullmatch, fnv.values())):
        return None
    blocks: list[Block] = []
    for tensor in tensors:
        end = tensor.offset + tensor.size
        for offset in range(tensor.offset, end, BLOCK_SIZE):
            at = len(blocks) * DIGEST_SIZE
            blocks.append(
                Block(offset, min(BLOCK_SIZE, end - offset), joined[at : at + DIGEST_SIZE])
            )
    return Manifest(MANIFEST_VERSION, size, header.size, blocks, fnv1a64=fnv)


def _block_count(tensor: TensorInfo) -> int:
    return -(-tensor.size // BLOCK_SIZE)


def _seal(tensors: list[TensorInfo], digests: str, fnv: str) -> str:
    """Nothing else checks a header, and a damaged digest would condemn a sound block."""
    # No offsets: editing the metadata or the alignment moves tensors, and keeps their bytes.
    table = [(tensor.name, tensor.dtype, tensor.shape, tensor.size) for tensor in tensors]
    return hashlib.sha256(msgspec.json.encode([table, digests, fnv])).hexdigest()
