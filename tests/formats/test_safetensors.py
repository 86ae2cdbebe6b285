import json
import math
import struct

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from preheat._errors import FormatError, OriginError
from preheat._formats import parse_header, probe_size, rules, safetensors_header
from preheat._formats.rules import BITS
from preheat._manifest import MAX_FILE_SIZE, MAX_HEADER_SIZE, TensorInfo

from .helpers import Origin, bytes_of, entry, parse, safetensors_file

PATH = "model.safetensors"
NAMES = st.text(max_size=12).filter(lambda name: name != "__metadata__")
SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
ARRAYS = hnp.arrays(st.sampled_from(["?", "u1", "i2", "f2", "f4", "i8", "c8"]), SHAPES)
METADATA = st.none() | st.dictionaries(
    st.sampled_from(["format", "shape", "dtype", "data_offsets"]) | st.text(max_size=5),
    st.text(max_size=8),
    min_size=1,
)


@settings(deadline=None)
@given(st.dictionaries(NAMES, ARRAYS, min_size=1, max_size=6), METADATA)
def test_reads_what_safetensors_writes(arrays, metadata):
    data = safetensors.numpy.save(arrays, metadata)
    header = parse(PATH, data)
    assert header.metadata == metadata
    assert {t.name: (t.dtype, list(t.shape), bytes_of(data, t)) for t in header.tensors} == {
        name: (t["dtype"], t["shape"], t["data"]) for name, t in safetensors.deserialize(data)
    }


@settings(deadline=None)
@given(st.dictionaries(NAMES, st.tuples(st.sampled_from(sorted(BITS)), SHAPES)), METADATA)
def test_safetensors_reads_what_is_written(kinds, metadata):
    tensors = [
        TensorInfo(name, dtype, (*shape, 4), 999, math.prod(shape) * BITS[dtype] // 2)
        for name, (dtype, shape) in kinds.items()
    ]
    bodies = {t.name: np.random.default_rng(i).bytes(t.size) for i, t in enumerate(tensors)}
    head = safetensors_header(tensors, metadata)
    data = head + b"".join(bodies.values())
    assert len(head) % 8 == 0
    assert {name: t["data"] for name, t in safetensors.deserialize(data)} == bodies
    header = parse(PATH, data)
    assert (header.size, header.metadata) == (len(head), metadata)
    assert {t.name: bytes_of(data, t) for t in header.tensors} == bodies


@pytest.mark.parametrize("dtype", BITS)
def test_every_dtype_has_the_size_that_safetensors_expects(dtype):
    size = BITS[dtype]
    data = safetensors_file({"a": entry(dtype, [8], 0, size)}, size)
    assert safetensors.deserialize(data)[0][1]["dtype"] == parse(PATH, data).tensors[0].dtype


def test_an_unknown_dtype_is_kept_by_name():
    (tensor,) = parse(PATH, safetensors_file({"a": entry("F3", [8], 0, 3)}, 3)).tensors
    assert (tensor.dtype, tensor.size, tensor.raw, BITS.get("F3")) == ("F3", 3, False, None)


def test_tensors_come_in_file_order_even_unaligned():
    header = {"c": entry("F32", [], 3, 7), "b": entry("F32", [0, 4], 3, 3)}
    header["a"] = entry("U8", [3], 0, 3)
    tensors = parse("M.SafeTensors", safetensors_file(header, 7)).tensors
    assert [tensor.name for tensor in tensors] == ["a", "b", "c"]


@pytest.mark.parametrize("length", [0x0280, 0x213C, 0x088B1F])
def test_a_length_that_spells_another_signature_is_fine(length):
    header = parse(PATH, safetensors_file(b"{}".ljust(length)))
    assert (header.size, header.tensors) == (8 + length, [])


def test_a_long_header_takes_one_exact_request_after_the_probe():
    tensors = [TensorInfo(f"layers.{i}.w", "F16", (4,), 0, 8) for i in range(150_000)]
    head = safetensors_header(tensors, {"format": "pt"})
    origin = Origin(PATH, head, len(head) + 8 * len(tensors))
    assert len(origin.parse().tensors) == 150_000
    assert origin.requests[1:] == [len(head)]


ONE = json.dumps(entry("U8", [4], 0, 4)).encode()


@pytest.mark.parametrize(
    ("header", "data_size", "message"),
    [
        ({"a": entry("U8", [4], 0, 4), "b": entry("U8", [4], 2, 6)}, 6, "'a' and 'b' overlap"),
        ({"a": entry("U8", [4], 4, 8)}, 8, "4 bytes before tensor 'a'"),
        ({"a": entry("U8", [4], 0, 4)}, 5, "its tensors end at"),
        ({"a": entry("F32", [4], 0, 4)}, 4, r"'a' has 4 bytes, but F32\[4\] takes 16"),
        ({"a": entry("U8", [4], 0, 4), "b": entry("U8", [4], 4, 9)}, 9, "'b' has 5 bytes"),
        ({"a": entry("F4", [3], 0, 2)}, 2, "no whole number of bytes"),
        ({"a": entry("X", [4], 4, 0)}, 4, "ends before it starts"),
        ({"a": entry("U8", [-4], 0, 4)}, 4, "'a' is described wrongly"),
        ({"a": entry("U8", [0, 1 << 62, 1 << 62], 0, 0)}, 0, "impossible shape"),
        ({"a": entry("U8", [1] * 33, 0, 1)}, 1, "33 axes"),
        ({"a": {"dtype": "U8"}}, 0, "'a' lacks"),
        ({"__metadata__": 3}, 0, "cannot be read"),
        (b'{"a":' + ONE + b',"a":' + ONE.replace(b"4]}", b"8]}") + b"}", 4, "lists 'a' twice"),
        (b'{"a":', 0, "cannot be read"),
        (b'{"\xff":' + ONE + b"}", 4, "cannot be read"),
        (b'{"a":{"x":' + b"[" * 5000, 0, "cannot be read"),
        (b"[]", 0, "does not start with a safetensors header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(header, data_size, message):
    with pytest.raises(FormatError, match=f"{PATH}.*{message}"):
        parse(PATH, safetensors_file(header, data_size))


@pytest.mark.parametrize(("kept", "due"), [(3, "at least 8"), (20, "at least 80"), (100, "1,080")])
def test_truncation_gives_both_sizes(kept, due):
    data = safetensors_file(
        json.dumps({"a": entry("U8", [1000], 0, 1000)}).encode().ljust(72), 1000
    )
    with pytest.raises(FormatError, match=f"truncated: it has {kept} bytes and should have {due}"):
        parse(PATH, data[:kept])


def test_a_huge_header_is_refused_unread():
    origin = Origin(PATH, struct.pack("<Q", MAX_HEADER_SIZE + 1) + b'{"a"', 1 << 30)
    with pytest.raises(FormatError, match="past the limit of 256,000,000"):
        origin.parse()
    assert len(origin.requests) == 1


def test_a_huge_file_is_refused():
    with pytest.raises(FormatError, match="past the limit"):
        parse(PATH, safetensors_file({}), MAX_FILE_SIZE + 1)


def test_too_many_tensors_are_refused(monkeypatch):
    monkeypatch.setattr(rules, "MAX_TENSORS", 2)
    with pytest.raises(FormatError, match="3 tensors, past the limit of 2"):
        parse(PATH, safetensors_file({name: entry("U8", [0], 0, 0) for name in "abc"}))


def test_an_error_in_fetching_passes_through():
    def need(count):
        raise OriginError("down")

    with pytest.raises(OriginError, match="down"):
        parse_header(PATH, 100, need)


@pytest.mark.parametrize(
    "tensor",
    [
        TensorInfo("w", "Q4_K", (256,), 0, 144, raw=True),
        TensorInfo("w", "F3", (8,), 0, 3),
        TensorInfo("__metadata__", "U8", (1,), 0, 1),
    ],
)
def test_the_writer_names_a_tensor_that_it_cannot_hold(tensor):
    with pytest.raises(FormatError, match=f"'{tensor.name}'"):
        safetensors_header([tensor], None)


def test_the_probe_grows_with_the_file():
    sizes = [0, 100, 1 << 20, 1 << 28, 1 << 40]
    assert [probe_size(size) for size in sizes] == [0, 100, 4 << 10, 64 << 10, 256 << 10]
