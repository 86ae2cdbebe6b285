"""The manifest that lies beside a weights file.

It is one JSON object with the fields of `Manifest`. A block is `[offset, size, digest, level]`,
with its digest in base64.
"""

import re

import msgspec

from preheat._errors import FormatError
from preheat._formats.jsonfile import convert, parse_json
from preheat._formats.rules import quote
from preheat._manifest import BLOCK_SIZE, MANIFEST_VERSION, MAX_FILE_SIZE, Manifest

DIGEST_SIZE = 32
FNV = re.compile(r"[0-9a-fA-F]{16}")

_WHAT = "a Preheat manifest"


class _Versioned(msgspec.Struct):
    """As much of a manifest as every version has."""

    version: int


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.encode(manifest) + b"\n"


def parse_manifest(path: str, data: bytes) -> Manifest:
    value = parse_json(path, data)
    version = convert(path, value, _Versioned, _WHAT).version
    if version > MANIFEST_VERSION:
        raise FormatError(
            f"{path} is a manifest of version {version}, and this Preheat reads version "
            f"{MANIFEST_VERSION}. Upgrade Preheat, or write it again with `preheat hash`."
        )
    manifest = convert(path, value, Manifest, _WHAT)
    if cause := _fault(manifest):
        raise FormatError(f"{path} is damaged: {cause}. Write it again with `preheat hash`.")
    return msgspec.structs.replace(
        manifest,
        sha256=manifest.sha256.lower(),
        fnv1a64={name: fnv.lower() for name, fnv in manifest.fnv1a64.items()},
    )


def _fault(manifest: Manifest) -> str | None:
    if manifest.version < 1:
        return f"there is no version {manifest.version}"
    if not 0 <= manifest.header_size <= manifest.size <= MAX_FILE_SIZE:
        return "its file size or header size is impossible"
    if not re.fullmatch(r"([0-9a-fA-F]{64})?", manifest.sha256):
        return "its sha256 is not 64 hex digits"
    end = 0
    for number, block in enumerate(manifest.blocks):
        if block.offset < end:
            return f"block {number} is out of order, or overlaps the one before"
        if not 0 < block.size <= BLOCK_SIZE:
            return f"block {number} does not have 1 to {BLOCK_SIZE:,} bytes"
        end = block.offset + block.size
        if end > manifest.size:
            return f"block {number} lies past the end of the file"
        if len(block.digest) != DIGEST_SIZE:
            return f"the digest of block {number} has {len(block.digest)} bytes, not {DIGEST_SIZE}"
    for name, fnv in manifest.fnv1a64.items():
        if not FNV.fullmatch(fnv):
            return f"the FNV hash of {quote(name)} is not 16 hex digits"
    return None
