import struct

import gguf
import numpy as np
import pytest
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st

from preheat._errors import FormatError
from preheat._formats import embed_hashes
from preheat._manifest import BLOCK_SIZE, MAX_TENSORS

from .helpers import Origin, bytes_of, gguf_file, pair, parse, row, string

PATH = "model.gguf"
TYPES = gguf.GGMLQuantizationType


def write(file, tensors, alignment=None, **options):
    """A file of random tensors, given as `name: (type, leading axes)`, by the gguf package."""
    writer = gguf.GGUFWriter(file, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_array("short", ["a", "é"])
    writer.add_array("long", list(range(1025)))
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_float32("scale", 0.5)
    writer.add_bool("flag", True)
    random = np.random.default_rng(0)
    for name, (kind, leading) in tensors.items():
        shape = (*leading, 2 * gguf.GGML_QUANT_SIZES[kind][1])
        writer.add_tensor(name, random.integers(0, 256, shape, np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file.read_bytes()


def assert_agrees_with_gguf(file):
    data, reader = file.read_bytes(), gguf.GGUFReader(file)
    header = parse(PATH, data)
    assert header.size == reader.data_offset
    assert [(t.name, t.dtype, t.shape, bytes_of(data, t)) for t in header.tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data.tobytes()) for t in reader.tensors
    ]
    return header


def test_every_ggml_type(tmp_path):
    kinds = [kind for kind in TYPES if kind <= TYPES.Q1_0 and kind != TYPES.Q8_1]
    write(tmp_path / PATH, {kind.name: (kind, (3,)) for kind in kinds})
    tensors = assert_agrees_with_gguf(tmp_path / PATH).tensors
    plain = {"F16", "BF16", "F32", "F64", "I8", "I16", "I32", "I64"}
    assert {tensor.dtype for tensor in tensors if not tensor.raw} == plain


KINDS = st.sampled_from([TYPES.F32, TYPES.BF16, TYPES.I8, TYPES.Q8_0, TYPES.Q4_K])
TENSORS = st.dictionaries(
    st.text(min_size=1, max_size=9),
    st.tuples(KINDS, st.lists(st.integers(1, 3), max_size=3)),
    min_size=1,
    max_size=5,
)


@settings(deadline=None, max_examples=25)
@given(TENSORS, st.sampled_from([None, 8, 64, 4096]))
def test_reads_what_gguf_writes_and_gguf_reads_embedded_hashes(
    tmp_path_factory, tensors, alignment
):
    file = tmp_path_factory.mktemp("gguf") / PATH
    data = write(file, tensors, alignment)
    before = assert_agrees_with_gguf(file)
    hashed = file.with_name("hashed.gguf")
    hashed.write_bytes(embed(data))
    after = assert_agrees_with_gguf(hashed)
    assert after.metadata == before.metadata
    assert_hashes_fit(hashed.read_bytes())


def test_metadata_leaves_out_long_arrays(tmp_path):
    assert parse("M.GGUF", write(tmp_path / PATH, {})).metadata == {
        "general.architecture": "llama",
        "short": ["a", "é"],
        "nested": [[1, 2], [3]],
        "scale": 0.5,
        "flag": True,
    }


def test_version_2():
    (tensor,) = parse(
        PATH, gguf_file(rows=[row("a", (2, 3), 0, 0)], data_size=24, version=2)
    ).tensors
    assert (tensor.dtype, tensor.shape, tensor.size) == ("F32", (2, 3), 24)


def test_a_file_without_tensors_may_lack_its_padding():
    assert parse(PATH, gguf_file()[:24]).size == 24


@pytest.mark.parametrize(
    ("kind", "size", "dtype"),
    [
        (9, 32 * 36, "Q8_1"),
        (42, 16 * 18, "Q2_0"),
        (43, 1024, "F8_E4M3"),
        (9, 32 * 40, "GGML_TYPE_9"),  # as the gguf package writes it
        (42, 32 * 10, "GGML_TYPE_42"),  # forks' layouts
        (43, 32 * 33, "GGML_TYPE_43"),
    ],
)
def test_a_type_is_llama_cpps_only_where_the_size_is(kind, size, dtype):
    rows = [row("a", (4, 256), kind, 0), row("b", (8,), 0, size)]
    tensor = parse(PATH, gguf_file(rows=rows, data_size=size + 32)).tensors[0]
    assert (tensor.dtype, tensor.size) == (dtype, size)


def test_an_unknown_type_is_kept_and_reaches_to_the_next_tensor():
    rows = [row("b", (4,), 0, 64), row("a", (100,), 99, 0), row("c", (5,), 99, 96)]
    tensors = parse(PATH, gguf_file(rows=rows, data_size=106)).tensors
    assert [(t.name, t.dtype, t.size, t.raw) for t in tensors] == [
        ("a", "GGML_TYPE_99", 64, False),
        ("b", "F32", 16, False),
        ("c", "GGML_TYPE_99", 10, False),
    ]


def strings(key, items):
    return pair(key, 9, struct.pack("<IQ", 8, len(items)) + b"".join(map(string, items)))


@pytest.mark.parametrize("long_first", [False, True])
def test_a_vocabulary_takes_few_requests_and_little_extra(long_first):
    tokens = ["x" * (30 if long_first and i < 9000 else 2 + i % 9) for i in range(150_000)]
    pairs = [
        strings("tokens", tokens),
        pair("types", 9, struct.pack("<IQ", 5, len(tokens)) + bytes(4 * len(tokens))),
        strings("merges", [f"{token[:6]} ab" for token in tokens]),
        pair("last", 4, struct.pack("<I", 7)),
    ]
    rows = [row(f"blk.{i}.attn_q.weight", (4, 8), 0, i * 128) for i in range(300)]
    origin = Origin(PATH, gguf_file(pairs, rows), 1 << 30)
    header = origin.parse()
    assert (header.metadata, len(header.tensors)) == ({"last": 7}, 300)
    assert len(origin.requests) <= 5
    assert origin.requests[-1] <= 1.25 * header.size


def test_big_endian_is_named(tmp_path):
    with pytest.raises(FormatError, match="big-endian"):
        parse(PATH, write(tmp_path / PATH, {}, endianess=gguf.GGUFEndian.BIG))


FLAG = pair("k", 7, b"\1")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gguf_file(version=1), "version 1"),
        (gguf_file(version=4), "version 4"),
        (gguf_file([FLAG, FLAG]), "lists 'k' twice"),
        (gguf_file([pair("k", 13, b"\0")]), "unknown type 13"),
        (gguf_file([pair(b"\xff", 7, b"\0")]), "not UTF-8"),
        (gguf_file([pair("k", 9, struct.pack("<IQ", 9, 1) * 20)]), "nest too deeply"),
        (gguf_file([pair("general.alignment", 4, struct.pack("<I", 24))]), "power of two"),
        (gguf_file([], [row("a", (1,), 0, 0), row("a", (1,), 0, 32)], 64), "lists 'a' twice"),
        (gguf_file([], [row("a", (9,), 0, 0), row("b", (9,), 0, 32)], 96), "'a' and 'b' overlap"),
        (gguf_file([], [row("a", (1,), 0, 4)], 32), "not aligned to 32"),
        (gguf_file([], [row("a", (32, 8), 8, 0)], 999), "Q8_0 is a multiple of 32"),
        (gguf_file([], [row("a", (1 << 40, 1 << 40), 0, 0)]), "impossible shape"),
        (gguf_file([], [row("a", (100,), 0, 0)], 36), "it has 100 bytes and should have 464"),
        (gguf_file([], [row("a", (100,), 99, 0)]), "truncated"),
        (gguf_file([pair("k", 8, string("x" * 99))])[:60], "60 bytes and should have at least 144"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(data, message):
    with pytest.raises(FormatError, match=f"{PATH}.*{message}"):
        parse(PATH, data)


@pytest.mark.parametrize(
    "data",
    [
        b"GGUF" + struct.pack("<IQQ", 3, MAX_TENSORS + 1, 0),
        b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 40),
        gguf_file([pair("k", 8, struct.pack("<Q", 1 << 40))]),
        gguf_file([pair("k", 9, struct.pack("<IQ", 4, 1 << 40))]),
        gguf_file([pair("k", 9, struct.pack("<IQ", 8, 1 << 40))]),
        gguf_file([pair("k", 9, struct.pack("<IQQ", 8, 2000, (1 << 64) - 1))]),
        gguf_file([pair("general.alignment", 4, struct.pack("<I", 1 << 31))]),
        gguf_file(rows=[string("a") + struct.pack("<I", 1 << 20)]),
    ],
    ids=["tensors", "keys", "string", "array", "strings", "token", "alignment", "axes"],
)
def test_a_huge_claim_is_refused_unread(data):
    origin = Origin(PATH, data, 1 << 41)
    with pytest.raises(FormatError, match="past the limit"):
        origin.parse()
    assert len(origin.requests) == 1


def block_digests(body):
    return [blake3(body[at : at + BLOCK_SIZE]).digest() for at in range(0, len(body), BLOCK_SIZE)]


def embed(data, fnv=None):
    header = parse(PATH, data)
    digests = {tensor.name: block_digests(bytes_of(data, tensor)) for tensor in header.tensors}
    return embed_hashes(data[: header.size], len(data), digests, fnv or {}) + data[header.size :]


def assert_hashes_fit(data):
    header = parse(PATH, data)
    manifest = header.embedded
    assert (manifest.size, manifest.header_size) == (len(data), header.size)
    assert (manifest.sha256, manifest.etag, header.stale_hashes) == ("", "", False)
    assert sum(block.size for block in manifest.blocks) == sum(t.size for t in header.tensors)
    assert all(blake3(bytes_of(data, block)).digest() == block.digest for block in manifest.blocks)
    return manifest


@pytest.fixture
def model(tmp_path):
    tensors = {"small": (TYPES.Q4_0, (3,)), "large": (TYPES.F32, (BLOCK_SIZE // 8 + 1,))}
    return write(tmp_path / PATH, tensors)


def test_blocks_are_cut_from_each_tensors_start(model):
    assert parse(PATH, model).embedded is None
    manifest = assert_hashes_fit(embed(model, {"large": "00000000000000ff"}))
    assert [block.size for block in manifest.blocks] == [108, BLOCK_SIZE, 8]
    assert manifest.fnv1a64 == {"large": "00000000000000ff"}


def test_embedding_again_replaces_the_earlier_hashes(model):
    assert embed(embed(model, {"small": "0" * 16})) == embed(model)


def test_hashes_copied_by_a_requantiser_are_stale(model):
    data = embed(model).replace(row("small", (3, 64), 2, 0), row("small", (3, 64), 3, 0))
    header = parse(PATH, data)
    assert (header.embedded, header.stale_hashes) == (None, True)


def test_hashes_survive_an_edit_of_the_metadata(model):
    assert_hashes_fit(embed(model).replace(string("llama"), string("llama" + "x" * 64), 1))


def test_hashes_of_a_later_version_are_passed_over(model):
    old, new = (pair("preheat.version", 4, struct.pack("<I", version)) for version in (1, 2))
    header = parse(PATH, embed(model).replace(old, new))
    assert (header.embedded, header.stale_hashes) == (None, False)


def test_embedding_needs_every_digest(model):
    with pytest.raises(FormatError, match="'large' needs 2 digests"):
        embed_hashes(model, len(model), {"small": [bytes(32)], "large": [bytes(32)]}, {})
