"""Loads that find what `preheat hash` wrote."""

import os

import pytest

import preheat
from preheat._errors import PreheatWarning
from tests.files.helpers import MANIFEST, REPO, SOURCE, flipped, hashed, load, offset_of, size_of
from tests.support import faults, models

FILE = "model.safetensors"
NAME = "model.layers.1.mlp.up_proj.weight"
TENSORS = models.llama_tensors()
FILES = models.checkpoint(TENSORS)
RETRAINED = models.llama_tensors(seed=1)
INSIDE = offset_of(FILES[FILE], NAME) + 100


def fine_tune(base):
    return base | {name: tensor + 1 for name, tensor in models.layers_of(base, [1]).items()}


def levels(run, source):
    [verified] = run("verify", source, "--json").json
    return {run("inspect", source, "--json").json["level"], verified["level"]}


@pytest.fixture
def published(run, tmp_path):
    return hashed(run, FILES, tmp_path / "published")


def test_every_block_of_a_partial_fetch_is_checked(hub, run, published):
    hub.add(REPO, published)
    wanted = models.layers_of(TENSORS, [1])
    rules = [hub.fail(faults.flip(), path=FILE, at=at) for at in (60, INSIDE)]
    models.assert_same(load(SOURCE, layers=1), wanted)
    assert [rule.hits for rule in rules] == [1, 1]
    assert levels(run, SOURCE) == {"published"}


@pytest.mark.parametrize("how", ["load", "stream", "slice"])
def test_a_block_that_is_always_wrong_is_an_error(hub, published, how):
    hub.add(REPO, published)
    hub.fail(faults.flip(), path=FILE, at=INSIDE, times=None)
    calls = {
        "load": lambda: load(SOURCE, layers=1),
        "stream": lambda: dict(preheat.stream(SOURCE, layers=1, framework="numpy")),
        "slice": lambda: preheat.open(SOURCE, "numpy").get_slice(NAME)[:2],
    }
    with pytest.raises(preheat.IntegrityError, match=f"does not match {FILE}{MANIFEST}"):
        calls[how]()
    hub.heal()
    models.assert_same(load(SOURCE), TENSORS)


def test_levels_without_a_manifest_and_once_one_is_published(hub, run, published):
    hub.add(REPO, FILES)
    hub.fail(faults.flip(), path=FILE, at=INSIDE)
    load(SOURCE, layers=1)  # nothing can tell yet
    assert levels(run, SOURCE) == {"first use"}
    commit = hub.add(REPO, published)
    with pytest.warns(preheat.PreheatWarning, match="earlier may be wrong"):
        models.assert_same(load(SOURCE, layers=1), models.layers_of(TENSORS, [1]))
    assert levels(run, f"{SOURCE}@{commit}") == {"published"}
    hub.add("org/other", models.checkpoint(RETRAINED))
    load("hf://org/other")
    assert levels(run, "hf://org/other") == {"file"}


@pytest.mark.parametrize("store", [None, preheat.MemoryStore])
def test_a_fine_tune_costs_its_changed_layer_even_when_sharded_anew(hub, run, tmp_path, store):
    base = models.llama_tensors(width=256)
    tuned, cache = fine_tune(base), preheat.Cache(store=store and store())
    hub.add("org/base", models.checkpoint(base, shards=2))
    hub.add("org/tuned", hashed(run, models.checkpoint(tuned, shards=3), tmp_path / "tuned"))
    load("hf://org/base", cache)
    hub.reset()
    models.assert_same(load("hf://org/tuned", cache), tuned)
    assert hub.sent() <= 1.02 * size_of(models.layers_of(base, [1]))


def test_on_a_bucket_the_etag_binds(minio, run):
    tuned = fine_tune(TENSORS)
    load(minio.put(FILES, "base"))
    run("hash", source := minio.put(models.checkpoint(tuned, shards=2), "tuned"))
    fetched = run("pull", source, "--json").json["fetched"]
    assert fetched < 1.1 * size_of(models.layers_of(tuned, [1]))
    models.assert_same(load(source), tuned)
    assert levels(run, source) == {"published"}


def test_a_gguf_with_new_metadata_costs_its_header(hub, run, tmp_path):
    hub.add(REPO, models.gguf_llama())
    load(SOURCE)
    files = models.gguf_llama(metadata={"tokenizer.chat_template": "{{ messages }}" * 9})
    hub.add(REPO, hashed(run, files, tmp_path / "new"))
    hub.reset()
    assert (preheat.pull(SOURCE) / "model.gguf").read_bytes() == files["model.gguf"]
    assert hub.sent(".gguf") <= len(files["model.gguf"]) - size_of(models.reference(files))


def test_mlc_shards_share_blocks_too(hub, run, tmp_path):
    hub.add("org/base", FILES)
    hub.add(REPO, hashed(run, models.mlc_files(TENSORS), tmp_path / "mlc"))
    load("hf://org/base")
    models.assert_same(load(SOURCE), TENSORS)
    assert hub.sent(".bin") == 0


def test_a_damaged_block_of_another_model_is_not_taken(hub, cache, published):
    hub.add("org/base", models.checkpoint(TENSORS, shards=2))
    hub.add(REPO, published)
    for path in cache.pull("hf://org/base").glob("*.safetensors"):
        status, data = path.stat(), flipped(path.read_bytes())
        path.chmod(0o644)
        path.write_bytes(data)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    models.assert_same(load(SOURCE), TENSORS)


@pytest.mark.parametrize("trust", ["0", "1"])
@pytest.mark.parametrize("kind", ["beside", "embedded"])
def test_unbound_hashes_save_a_fetch_only_if_trusted(
    nginx, run, tmp_path, monkeypatch, kind, trust
):
    monkeypatch.setenv("PREHEAT_TRUST_HASHES", trust)
    files, cache = models.gguf_llama(), preheat.Cache()
    load(nginx.put(files, "first"), cache)
    folder = models.write(files, tmp_path / "m")
    run("hash", folder, *(["--embed", tmp_path / "copy"] if kind == "embedded" else []))
    source = nginx.put(models.read(tmp_path / "copy" if kind == "embedded" else folder), "second")
    nginx.reset()
    models.assert_same(load(source, cache), tensors := models.reference(files))
    assert (nginx.sent(".gguf") < size_of(tensors) / 10) == (trust == "1")
    assert levels(run, source) == {"published"}


@pytest.mark.parametrize("damaged", ["a tensor", "the hashes"])
def test_embedded_hashes_check_a_partial_fetch(hub, run, tmp_path, damaged):
    files = models.gguf_llama()
    run("hash", models.write(files, tmp_path / "m"), "--embed", tmp_path / "copy")
    hub.add(REPO, copy := models.read(tmp_path / "copy"))
    wanted = models.layers_of(models.reference(files), [2])
    at = copy["model.gguf"].index(wanted["blk.2.ffn_up.weight"].tobytes())
    if damaged == "the hashes":
        at = copy["model.gguf"].index(b"preheat.blake3") + 1000
    rule = hub.fail(faults.flip(), at=at)
    models.assert_same(load(SOURCE, layers=2), wanted)
    assert rule.hits == 1
    assert levels(run, SOURCE) == {"published"}


def test_a_damaged_manifest_is_named_and_done_without(hub, published):
    hub.add(REPO, published | {FILE + MANIFEST: published[FILE + MANIFEST][:-40]})
    with pytest.warns(PreheatWarning, match=f"{FILE} is loaded without it"):
        models.assert_same(load(SOURCE), TENSORS)
