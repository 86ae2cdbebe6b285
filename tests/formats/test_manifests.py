import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from preheat._errors import FormatError
from preheat._formats import encode_manifest, parse_manifest
from preheat._manifest import BLOCK_SIZE, Block, Level, Manifest

PATH = "model.safetensors.preheat.json"
DIGEST = bytes(range(32))
BLOCKS = [Block(0, 10, DIGEST), Block(10, 90, DIGEST)]
MANIFEST = Manifest(1, 100, 10, BLOCKS, "ab" * 32, '"etag"', {"é": "0123456789abcdef"})
ROWS = st.tuples(
    st.integers(0, 99),
    st.integers(1, BLOCK_SIZE),
    st.binary(min_size=32, max_size=32),
    st.sampled_from(Level),
)


@given(st.lists(ROWS), st.text())
def test_round_trip(rows, etag):
    blocks, end = [], 0
    for gap, size, digest, level in rows:
        blocks.append(Block(end + gap, size, digest, level))
        end += gap + size
    manifest = Manifest(1, end, 0, blocks, etag=etag)
    assert parse_manifest(PATH, encode_manifest(manifest)) == manifest


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_survives_an_editor(encoding):
    value = {**json.loads(encode_manifest(MANIFEST)), "sha256": "AB" * 32, "note": "mine"}
    text = json.dumps(value, indent=4, sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    assert parse_manifest(PATH, text.encode(encoding)) == MANIFEST


def test_a_newer_version_is_named_whatever_its_fields():
    with pytest.raises(FormatError, match=r"version 2.*Upgrade"):
        parse_manifest(PATH, b'{"version": 2, "blocks": "elsewhere"}')


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 0}, "no version 0"),
        ({"header_size": 101}, "size is impossible"),
        ({"size": 99}, "block 1 lies past the end"),
        ({"size": "large"}, "not a Preheat manifest"),
        ({"sha256": "abc"}, "sha256"),
        ({"blocks": BLOCKS[::-1]}, "block 1 is out of order"),
        ({"blocks": [Block(-1, 1, DIGEST)]}, "block 0 is out of order"),
        ({"blocks": [Block(0, 0, DIGEST)]}, "block 0 does not have 1 to"),
        ({"blocks": [Block(0, BLOCK_SIZE + 1, DIGEST)]}, "block 0 does not have 1 to"),
        ({"blocks": [Block(0, 1, b"short")]}, "5 bytes, not 32"),
        ({"fnv1a64": {"w": "12"}}, "FNV hash of 'w'"),
    ],
)
def test_damage_is_named(change, message):
    with pytest.raises(FormatError, match=f"{PATH}.*{message}"):
        parse_manifest(PATH, encode_manifest(replace(MANIFEST, **change)))
