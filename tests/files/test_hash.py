import base64
import hashlib
import importlib.util
import itertools
import json
import subprocess

import fnv_c
import gguf
import numpy as np
import pytest
from blake3 import blake3

from preheat._cache.files import digests
from tests.files.helpers import MANIFEST, REPO, SOURCE, flipped, hashed, load
from tests.llama.cluster import stock_tokens
from tests.support import models, tools

GGUF = models.gguf_llama(alignment=256)


def fnv_of(files):
    tensors = models.reference(files)
    return {name: f"{fnv_c.fnv1a_64(tensor.tobytes()):016x}" for name, tensor in tensors.items()}


def assert_describes(manifest, data):
    blocks = manifest["blocks"]
    assert (manifest["version"], manifest["size"]) == (1, len(data))
    assert manifest["sha256"] == hashlib.sha256(data).hexdigest()
    assert [0, *itertools.accumulate(b[1] for b in blocks)] == [*(b[0] for b in blocks), len(data)]
    for offset, size, digest, *_ in blocks:
        assert base64.b64decode(digest) == blake3(data[offset : offset + size]).digest()


def test_a_manifest_is_written_beside_each_weights_file(run, tmp_path):
    odd = {"empty": np.zeros((0, 4), "f4"), "a": np.ones(3, "u1"), "big": np.ones(9 << 20, "u1")}
    weights = models.checkpoint(odd) | {"q/model.gguf": GGUF["model.gguf"], "old.bin": b"pickle"}
    weights["none.pt"] = b""
    others = {"config.json": b"{}", "training_args.bin": b"x", "._model.safetensors": b"litter"}
    files = hashed(run, weights | others, tmp_path / "m")
    assert files.keys() == weights.keys() | others.keys() | {path + MANIFEST for path in weights}
    for path, data in weights.items():
        assert_describes(json.loads(files[path + MANIFEST]), data)
    blocks = json.loads(files["model.safetensors" + MANIFEST])["blocks"]
    assert [block[1] for block in blocks[1:]] == [3, 4 << 20, 4 << 20, 1 << 20]
    assert json.loads(files["q/model.gguf" + MANIFEST])["fnv1a64"] == fnv_of(GGUF)


def test_a_file_an_index_or_a_variant_names_what_is_hashed(run, tmp_path):
    mlc = models.mlc_files(models.llama_tensors())
    files = models.llama(shards=2) | models.gguf_llama(name="m-Q8_0", split=2) | mlc
    folder = models.write(files, tmp_path / "m")

    def named(source):
        return [row["file"].rpartition("/")[2] for row in run("hash", source, "--json").json]

    assert named(folder / "model.safetensors.index.json") == sorted(models.llama(shards=2))[1:3]
    assert named(f"{folder}:Q8_0") == ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]
    assert named(folder / "params_shard_1.bin") == ["params_shard_1.bin"]
    blocks = json.loads((folder / f"params_shard_1.bin{MANIFEST}").read_text())["blocks"]
    records = json.loads(mlc["tensor-cache.json"])["records"][1]["records"]
    assert [block[0] for block in blocks] == [record["byteOffset"] for record in records]


def test_on_a_bucket_it_records_the_etag_and_keeps_nothing(minio, run, cache, small_windows):
    files = models.llama(shards=2) | GGUF
    run("hash", minio.put(files, "m"))
    for path in filter(lambda path: not path.endswith(".json"), files):
        manifest = json.loads(minio.get(f"m/{path}{MANIFEST}"))
        assert_describes(manifest, files[path])
        assert manifest["etag"] == f'"{hashlib.md5(files[path]).hexdigest()}"'
    assert json.loads(minio.get(f"m/model.gguf{MANIFEST}"))["fnv1a64"] == fnv_of(GGUF)
    assert not cache.path.exists() or not models.read(cache.path)


def test_a_remote_file_is_held_a_window_at_a_time(minio, run, small_windows, monkeypatch):
    sizes, view = [], digests.FileRange
    monkeypatch.setattr(digests, "FileRange", lambda *a: sizes.append(a[-1] - a[-2]) or view(*a))
    files = models.llama(layers=8)
    run("hash", minio.put(files))
    assert sum(sizes) == len(files["model.safetensors"]) > 8 * max(sizes)


def test_an_old_manifest_is_replaced_and_not_believed(run, tmp_path):
    files = hashed(run, models.llama(), tmp_path / "m")
    new = flipped(files["model.safetensors"])
    files = hashed(run, {"model.safetensors": new}, tmp_path / "m")
    assert_describes(json.loads(files["model.safetensors" + MANIFEST]), new)


def test_without_fnv_it_says_what_to_install_and_does_the_rest(run, tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "fnv_c" else find(n))
    folder = models.write(GGUF, tmp_path / "m")
    assert "preheat[llama]" in run("hash", folder).err
    manifest = json.loads((folder / f"model.gguf{MANIFEST}").read_text())
    assert_describes(manifest, GGUF["model.gguf"])
    assert "fnv1a64" not in manifest


def test_a_file_that_changes_meanwhile_gets_no_manifest(run, tmp_path, monkeypatch):
    folder, finish = models.write(GGUF, tmp_path / "m"), digests.run_jobs

    def change(*arguments):
        finish(*arguments)
        with (folder / "model.gguf").open("ab") as file:
            file.write(b"more")

    monkeypatch.setattr(digests, "run_jobs", change)
    assert "changed while it was being hashed" in run("hash", folder, code=1).err
    assert not list(folder.glob("*.json"))


def test_list_agrees_with_llama_gguf_hash(run, tmp_path, monkeypatch):
    program = tools.require("llama-gguf-hash")
    monkeypatch.chdir(models.write(models.gguf_llama(), tmp_path / "m"))
    for ours, theirs in (([], ["--all"]), (["--kind", "xxh64"], [])):
        peer = subprocess.run([program, *theirs, "model.gguf"], capture_output=True, text=True)
        assert run("hash", "--list", "model.gguf", *ours).out == peer.stdout
    assert len(peer.stdout.splitlines()) == 40
    assert list(models.read(tmp_path / "m")) == ["model.gguf"]


def test_list_takes_any_format_and_source(hub, run, small_windows):
    hub.add(REPO, files := models.llama())
    [found] = run("hash", SOURCE, "--list", "--kind", "sha256", "--json").json
    assert found["tensors"] == {
        name: {"sha256": hashlib.sha256(tensor).hexdigest()}
        for name, tensor in models.reference(files).items()
    }


def test_embed_writes_a_copy_with_the_same_tensors(run, tmp_path):
    folder = models.write(GGUF, tmp_path / "m")
    copy = folder / "model.hashed.gguf"
    assert run("hash", folder / "model.gguf", "--embed").out == f"{copy}\n"
    assert (folder / "model.gguf").read_bytes() == GGUF["model.gguf"]
    models.assert_same(models.reference({"copy.gguf": copy}), models.reference(GGUF))
    models.assert_same(load(copy), models.reference(GGUF))
    listed = gguf.GGUFReader(copy).fields["preheat.fnv1a64"].contents()
    assert listed.split(",") == list(fnv_of(GGUF).values())
    assert "is there already" in run("hash", folder, "--embed", code=1).err
    run("hash", folder, "--embed", "--force")
    assert "is the original" in run("hash", copy, "--embed", copy, "--force", code=2).err
    run("hash", copy, "--embed", tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == copy.read_bytes()


def test_embed_keeps_a_split_models_numbering(minio, run, small_windows):
    files = models.gguf_llama(split=2)
    run("hash", minio.put(files, "in"), "--embed", f"{minio.url}/out/copy.gguf")
    copies = {name: minio.get(f"out/{name.replace('model', 'copy')}") for name in files}
    models.assert_same(models.reference(copies), models.reference(files))
    models.assert_same(load(f"{minio.url}/out"), models.reference(files))


def test_stock_llama_cpp_runs_an_embedded_copy(run, tmp_path):
    tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [gguf.TokenType.BYTE.value] * 256,
    }
    folder = models.write(models.gguf_llama(metadata=vocabulary), tmp_path / "m")
    run("hash", folder, "--embed")
    assert len(original := stock_tokens(folder / "model.gguf")) > 8
    assert stock_tokens(folder / "model.hashed.gguf") == original


@pytest.mark.parametrize(
    ("files", "arguments", "code", "message"),
    [
        ({"notes.txt": b"x"}, [], 1, "holds no weights files"),
        ({"m.safetensors": b"<!DOCTYPE html><html></html>"}, [], 1, "web page"),
        (models.llama(layers=1), ["--embed"], 2, "has no GGUF file"),
        ({"m.bin": b"x"}, ["--list"], 2, "tensors to list"),
        (GGUF, ["--list", "--embed"], 2, "not both"),
        (GGUF, ["--list", "--kind", "crc"], 2, "xxh64, sha1, sha256"),
        (GGUF, ["other"], 2, "one file or folder"),
    ],
)
def test_bad_input_is_named(run, tmp_path, files, arguments, code, message):
    assert message in run("hash", models.write(files, tmp_path / "m"), *arguments, code=code).err
    assert models.read(tmp_path / "m") == files


def test_the_hub_cannot_be_written_to(hub, run):
    hub.add(REPO, GGUF)
    assert "local copy" in run("hash", SOURCE, code=2).err
    assert "where the copy should go" in run("hash", SOURCE, "--embed", code=2).err


def test_offline_it_says_that_the_cache_is_not_read(hub, run, monkeypatch):
    hub.add(REPO, GGUF)
    run("pull", SOURCE)
    monkeypatch.setenv("PREHEAT_OFFLINE", "1")
    assert "from its origin" in run("hash", SOURCE, "--list", code=1).err
