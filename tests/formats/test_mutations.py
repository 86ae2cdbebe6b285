"""Whatever the bytes, a parser gives a sound result or a FormatError."""

import contextlib
import json
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preheat._errors import FormatError
from preheat._formats import (
    embed_hashes,
    encode_index,
    encode_manifest,
    parse_index,
    parse_manifest,
)

from .helpers import entry, gguf_file, pair, parse, row, safetensors_file, string
from .test_indexes import mlc_shard, record
from .test_manifests import MANIFEST

_GGUF = gguf_file(
    [
        pair("general.alignment", 4, struct.pack("<I", 32)),
        pair("names", 9, struct.pack("<IQ", 8, 2) + string("a") + string("b")),
    ],
    [row("a", (2, 32), 8, 0), row("b", (3,), 99, 96)],
)
_DIGESTS = {"a": [bytes(32)], "b": [bytes(32)]}
WEIGHTS = {
    "m.gguf": embed_hashes(_GGUF, len(_GGUF) + 99, _DIGESTS, {"a": "0" * 16}) + bytes(99),
    "m.safetensors": safetensors_file(
        {"__metadata__": {"k": "v"}, "a": entry("F16", [2], 0, 4), "b": entry("X", [], 4, 5)}, 5
    ),
}
_SHARD = mlc_shard("0.bin", 4, record("a", "int8", 4, 0), md5sum="0" * 32)
JSON = {
    "m.safetensors.index.json": (parse_index, encode_index({"a": "x.safetensors"}, 1)),
    "tensor-cache.json": (parse_index, json.dumps({"records": [_SHARD]}).encode()),
    "m.gguf.preheat.json": (parse_manifest, encode_manifest(MANIFEST)),
}
PIECES = st.binary(max_size=3) | st.sampled_from(
    [b"\xff" * 8, bytes(8), b"9" * 30, b"-", b"1e999", b"null", b"NaN", b"\\ud800", b"[", b"{}"]
)
EDITS = st.lists(st.tuples(st.floats(0, 1), PIECES, st.booleans()), min_size=1, max_size=3)


def mutate(data, edits):
    for where, piece, overwrite in edits:
        at = int(where * len(data))
        data = data[:at] + piece + data[at + (len(piece) if overwrite else 1) :]
    return data


@pytest.mark.parametrize("path", WEIGHTS)
@settings(deadline=None, max_examples=300)
@given(EDITS)
def test_headers(path, edits):
    data = mutate(WEIGHTS[path], edits)
    with contextlib.suppress(FormatError):
        header = parse(path, data)
        end = header.size
        for tensor in header.tensors:
            assert tensor.offset >= end
            end = tensor.offset + tensor.size
        assert end <= len(data)


@pytest.mark.parametrize("path", WEIGHTS)
def test_every_truncation_is_refused(path):
    data = WEIGHTS[path]
    header = parse(path, data)
    for size in range(header.tensors[-1].offset + 1):
        with pytest.raises(FormatError, match=r"truncated|empty"):
            parse(path, data[:size])


@pytest.mark.parametrize("path", JSON)
@settings(deadline=None, max_examples=300)
@given(EDITS)
def test_json(path, edits):
    parser, data = JSON[path]
    with contextlib.suppress(FormatError):
        assert isinstance(parser(path, mutate(data, edits)), type(parser(path, data)))
