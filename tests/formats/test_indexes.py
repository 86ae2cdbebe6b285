import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preheat._errors import FormatError
from preheat._formats import encode_index, indexes, parse_index, parse_json

PATH = "model.safetensors.index.json"
WEIGHT_MAP = {"a.é": "one.safetensors", "b": "layers/two.safetensors"}
TEXT = encode_index(WEIGHT_MAP, 12).decode()


@given(st.dictionaries(st.text(), st.sampled_from(sorted(WEIGHT_MAP.values())), min_size=1))
def test_round_trip(weight_map):
    data = encode_index(weight_map, 7)
    assert json.loads(data) == {"metadata": {"total_size": 7}, "weight_map": weight_map}
    assert parse_index("model.safetensors.index.fp16.json", data).weight_map == weight_map


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"]
)
def test_any_editors_save_reads_as_clean(encoding, newline):
    assert parse_index(PATH, TEXT.replace("\n", newline).encode(encoding)).weight_map == WEIGHT_MAP


def test_text_in_no_encoding_of_jsons_is_refused():
    with pytest.raises(FormatError, match=f"{PATH} is not UTF-8 text at byte 69. Save it as UTF-8"):
        parse_index(PATH, TEXT.encode("latin-1"))


def test_a_config_may_hold_infinity():
    assert parse_json("config.json", b'{"limit": [0, Infinity]}') == {"limit": [0, float("inf")]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace('    "b"', '<<<<<<< HEAD\r\n    "b"'), "line 7: a merge conflict"),
        (TEXT + "=======\n" + TEXT, "line 10: a merge conflict"),
        (TEXT.replace('two.safetensors"', 'two.safetensors",'), "line 7: a trailing comma"),
        (TEXT[:-12], "line 7: it is cut short"),
        (TEXT[:-3], "line 8: it is cut short"),
        (TEXT + TEXT, "line 10: more text follows"),
        (f"```json\n{TEXT}```", "line 1: a Markdown code fence"),
        ("// shards\n" + TEXT, "line 1: a comment"),
        (TEXT.replace('"b"', "'b'"), "line 7: not valid JSON"),
        ("<!doctype html>\n<html></html>", "web page"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (" \n", "is empty"),
        ("[" * 100_000, "nests too deeply"),
        ('{"weight_map": {"a": "\\ud800"}}', "impossible number or character"),
        ('{"model_type": "llama"}', "not a safetensors index.*weight_map"),
        ('{"weight_map": {"a": 1}}', "not a safetensors index"),
        ('{"weight_map": {"a": "1.safetensors", "a": "2.safetensors"}}', "lists 'a' twice"),
    ],
    ids=lambda value: value[:24],
)
def test_damage_is_named(text, message, encoding):
    with pytest.raises(FormatError, match=f"{PATH}.*{message}"):
        parse_index(PATH, text.encode(encoding))


def test_a_leading_dot_is_dropped():
    assert parse_index(PATH, encode_index({"a": "./x.safetensors"}, 0)).weight_map == {
        "a": "x.safetensors"
    }


@pytest.mark.parametrize("shard", ["../x", "/x", "a/../../x", "a\\x", "", "./", "a\0"])
def test_a_path_outside_the_folder_is_refused(shard):
    with pytest.raises(FormatError, match="not a path inside"):
        parse_index(PATH, encode_index({"a": shard}, 0))
    with pytest.raises(FormatError, match="not a path inside"):
        parse_mlc(mlc_shard(shard, 0))


def test_too_many_files_are_refused(monkeypatch):
    monkeypatch.setattr(indexes, "MAX_FILES", 1)
    with pytest.raises(FormatError, match="2 files, past the limit of 1"):
        parse_index(PATH, TEXT.encode())


def record(name, dtype, size, offset, format="f32-to-bf16"):
    fields = {"name": name, "shape": [2, 2], "dtype": dtype, "format": format}
    return {**fields, "nbytes": size, "byteOffset": offset}


def mlc_shard(path, size, *records, **more):
    return {"dataPath": path, "format": "raw-shard", "nbytes": size, "records": records, **more}


def parse_mlc(*shards, name="tensor-cache.json"):
    return parse_index(name, json.dumps({"metadata": {}, "records": shards}).encode())


@pytest.mark.parametrize("name", ["tensor-cache.json", "model/ndarray-cache.json"])
def test_mlc(name):
    first = [record("q", "uint32", 16, 8), record("narrowed", "float32", 8, 0)]
    second = [record("wide", "float32", 16, 0, "raw"), record("odd", "float32", 1, 16, "zip")]
    parsed = parse_mlc(
        mlc_shard("0.bin", 24.0, *first, md5sum="AB" * 16),
        mlc_shard("./1.bin", 17, *second),
        name=name,
    )
    assert parsed.weight_map == {"q": "0.bin", "narrowed": "0.bin", "wide": "1.bin", "odd": "1.bin"}
    assert parsed.sizes == {"0.bin": 24, "1.bin": 17}
    assert parsed.checksums == {"0.bin": "md5:" + "ab" * 16}
    assert [
        (h.size, [(t.dtype, t.offset) for t in h.tensors]) for h in parsed.headers.values()
    ] == [
        (0, [("BF16", 0), ("U32", 8)]),
        (0, [("F32", 0), ("float32 (zip)", 16)]),
    ]


A = record("a", "int8", 4, 0)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ([mlc_shard("0.bin", 3, A)], "'0.bin' has 3 bytes, and its tensors end at 4"),
        ([mlc_shard("0.bin", 8, A, record("b", "int8", 4, 2))], "overlap"),
        ([mlc_shard("0.bin", 4, record("a", "float16", 4, 0))], "takes 8"),
        ([mlc_shard("0.bin", 4, A), mlc_shard("1.bin", 4, A)], "lists 'a' twice"),
        ([mlc_shard("0.bin", 0), mlc_shard("0.bin", 0)], "lists '0.bin' twice"),
        ([mlc_shard("0.bin", 4, A, md5sum="xyz")], "md5sum"),
        ([mlc_shard("0.bin", 1 << 50)], "past the limit"),
    ],
)
def test_mlc_damage_is_named(shards, message):
    with pytest.raises(FormatError, match=f"tensor-cache.json.*{message}"):
        parse_mlc(*shards)


@pytest.mark.parametrize(
    ("path", "data"),
    [
        ("model.safetensors.index.json", b'{"weight_map": {}}'),
        ("tensor-cache.json", b'{"records": []}'),
    ],
)
def test_an_index_of_nothing_is_no_model(path, data):
    with pytest.raises(FormatError, match="lists no shards"):
        parse_index(path, data)
