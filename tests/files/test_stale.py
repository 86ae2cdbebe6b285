"""Hashes that are left over from an older file, and damage that must not be taken for that."""

import os
import time

import pytest

import preheat
from preheat._errors import PreheatWarning
from tests.files.helpers import MANIFEST, REPO, SOURCE, flipped, hashed, load, offset_of
from tests.support import faults, models

FILE = "model.safetensors"
TENSORS, RETRAINED = models.llama_tensors(), models.llama_tensors(seed=1)
TUNED = TENSORS | models.layers_of(RETRAINED, [1])
FILES = models.checkpoint(TENSORS)
DATA = FILES[FILE]
START = offset_of(DATA, "model.layers.1.mlp.up_proj.weight")


def spoilt(start, data):
    return DATA[:start] + data + DATA[start + len(data) :]


DAMAGED = {
    "a bit": flipped(DATA, START + 100),
    "a sector across two tensors": spoilt(START - 100, bytes(4096)),
    "a download that stopped": spoilt(START, bytes(len(DATA) - START)),
    "erased flash": spoilt(8000, b"\xff" * (len(DATA) - 8000)),
}


@pytest.fixture
def published(run, tmp_path):
    return hashed(run, FILES, tmp_path / "published")


@pytest.fixture(params=["local", "web"])
def replace(request, published, tmp_path):
    """`replace(data, newer=)` is a source whose file has these bytes beside the old manifest."""

    def replace(data, *, newer):
        files = published | {FILE: data}
        if request.param == "local":
            source = folder = models.write(files, tmp_path / "replaced")
        else:
            nginx = request.getfixturevalue("nginx")
            source, folder = nginx.put(files), nginx.root
        os.utime(folder / FILE, (time.time() + (60 if newer else -60),) * 2)
        return source

    return replace


def assert_stale(source, tensors=RETRAINED, cache=None):
    with pytest.warns(PreheatWarning, match=f"{FILE}{MANIFEST} is left over"):
        models.assert_same(load(source, cache, layers=1), models.layers_of(tensors, [1]))


def test_on_the_hub_the_sha256_tells(hub, published):
    hub.add(REPO, published)
    load(SOURCE)
    hub.add(REPO, published | models.checkpoint(RETRAINED))
    assert_stale(SOURCE)


def test_on_a_bucket_the_etag_tells(minio, run):
    run("hash", source := minio.put(FILES))
    load(source)
    minio.put(models.checkpoint(RETRAINED))
    assert_stale(source)


@pytest.mark.parametrize("newer", [False, True])
def test_a_retrained_file_is_told_whatever_its_date(replace, newer):
    assert_stale(replace(models.checkpoint(RETRAINED)[FILE], newer=newer))


def test_one_retrained_layer_is_told_only_in_a_newer_file(replace):
    data = models.checkpoint(TUNED)[FILE]
    with pytest.raises(preheat.IntegrityError, match="on purpose, run `preheat hash`"):
        load(replace(data, newer=False), layers=1)
    assert_stale(replace(data, newer=True), TUNED)


@pytest.mark.parametrize("newer", [False, True])
@pytest.mark.parametrize("damage", DAMAGED)
def test_damage_is_an_error_whatever_its_date(replace, damage, newer):
    with pytest.raises(preheat.IntegrityError, match="does not match"):
        load(replace(DAMAGED[damage], newer=newer), layers=1)


def test_a_download_that_resumed_at_the_wrong_place_is_an_error(replace):
    with pytest.raises(preheat.IntegrityError, match="does not match"):
        load(replace(spoilt(START, DATA[START - 4 : -4]), newer=False), layers=1)


def test_damage_stops_only_a_load_that_reads_it(replace):
    source = replace(DAMAGED["a bit"], newer=True)
    models.assert_same(load(source, layers=0), models.layers_of(TENSORS, [0]))


def test_an_import_sets_it_aside_too(run, published, tmp_path, monkeypatch):
    folder = models.write(published | models.checkpoint(RETRAINED), tmp_path / "brought")
    monkeypatch.setenv("PREHEAT_OFFLINE", "1")
    assert "is left over" in run("import", folder, "--as", SOURCE).err
    assert_stale(SOURCE)


def test_trusted_hashes_bring_no_old_weights_into_a_newer_file(nginx, published, monkeypatch):
    monkeypatch.setenv("PREHEAT_TRUST_HASHES", "1")
    load(source := nginx.put(published), cache := preheat.Cache())
    nginx.put(models.checkpoint(RETRAINED))
    os.utime(nginx.root / FILE, (time.time() + 60,) * 2)
    assert_stale(source, cache=cache)


def test_blocks_taken_on_trust_go_once_the_hashes_fail(nginx, published, monkeypatch):
    load(nginx.put(FILES, "old"), layers=0)
    source = nginx.put(published | models.checkpoint(RETRAINED), "new")
    os.utime(nginx.root / "new" / FILE, (1e9, 1e9))
    monkeypatch.setenv("PREHEAT_TRUST_HASHES", "1")
    with pytest.raises(preheat.IntegrityError):
        load(source)
    monkeypatch.delenv("PREHEAT_TRUST_HASHES")
    with pytest.warns(PreheatWarning, match="left over"):
        models.assert_same(load(source), RETRAINED)


@pytest.fixture
def embedded(run, tmp_path):
    run("hash", models.write(models.gguf_llama(), tmp_path / "m"), "--embed", tmp_path / "copy")
    return models.read(tmp_path / "copy")["model.gguf"]


@pytest.mark.parametrize("fault", [None, faults.ignore_range(), faults.wider()])
def test_embedded_hashes_over_retrained_tensors_are_set_aside_once(hub, embedded, fault):
    files = models.gguf_llama(seed=1)
    wanted = models.layers_of(tensors := models.reference(files), [1])
    size = len(files["model.gguf"]) - files["model.gguf"].index(next(iter(tensors.values())).data)
    hub.add(REPO, {"model.gguf": embedded[:-size] + files["model.gguf"][-size:]})
    if fault:
        hub.fail(fault, times=None)
    for cache in (preheat.Cache(), preheat.Cache(), preheat.Cache(offline=True)):
        with pytest.warns(PreheatWarning, match="embedded manifest is left over"):
            models.assert_same(load(SOURCE, cache, layers=1), wanted)
        hub.fail(faults.flip(), times=None)  # a second fetch would now go wrong


def test_a_link_that_spoils_every_reply_is_not_taken_for_retraining(hub, embedded):
    hub.add(REPO, {"model.gguf": embedded})
    preheat.open(SOURCE, "numpy").keys()
    hub.fail(faults.flip(), times=None)
    with pytest.raises(preheat.IntegrityError, match="does not match"):
        load(SOURCE, layers=1)


@pytest.mark.parametrize("replace", ["web"], indirect=True)
def test_prune_keeps_the_finding_as_long_as_the_model(run, replace):
    assert_stale(source := replace(models.checkpoint(RETRAINED)[FILE], newer=True))
    cache = preheat.Cache()
    run("prune")
    assert len(list(cache.path.glob("records/stale/*"))) == 1
    cache.remove(source)
    run("prune", "--dry-run")
    assert len(list(cache.path.glob("records/stale/*"))) == 1
    run("prune")
    assert not list(cache.path.glob("records/stale/*"))
