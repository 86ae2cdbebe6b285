"""Hashes that are left over from an older file, and damage that must not be taken for that."""

import os
import time

import pytest

import preheat
from preheat._errors import PreheatWarning
from preheat._manifest import file_key
from tests.files.helpers import MANIFEST, REPO, SOURCE, flipped, hashed, load, offset_of
from tests.support import faults, models

FILE = "model.safetensors"
TENSORS, RETRAINED = models.llama_tensors(), models.llama_tensors(seed=1)
TUNED = TENSORS | models.layers_of(RETRAINED, [1])
FILES = models.checkpoint(TENSORS)
DATA = FILES[FILE]
START = offset_of(DATA, "model.layers.1.mlp.up_proj.weight")
BOTH = "(?s)is damaged: copy it again.*run `preheat hash`"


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


def test_a_copy_with_another_etag_is_still_checked(minio, nginx, run):
    run("hash", minio.put(FILES))
    copy = FILES | {FILE + MANIFEST: minio.get(FILE + MANIFEST)}
    models.assert_same(load(nginx.put(copy, "sound")), TENSORS)
    with pytest.raises(preheat.IntegrityError, match=BOTH):
        load(nginx.put(copy | {FILE: DAMAGED["a bit"]}, "damaged"))


@pytest.mark.parametrize("newer", [False, True])
@pytest.mark.parametrize("tensors", [RETRAINED, TUNED, models.llama_tensors(layers=5)])
def test_what_may_be_retrained_or_damaged_is_an_error_until_it_is_hashed(
    replace, run, tensors, newer, tmp_path
):
    files = models.checkpoint(tensors)
    with pytest.raises(preheat.IntegrityError, match=BOTH):
        load(source := replace(files[FILE], newer=newer), layers=1)
    if not isinstance(source, str):
        run("hash", source)
        models.assert_same(load(source), tensors)


def test_a_plain_file_that_was_cut_short_is_not_pulled(run, nginx, tmp_path):
    files = hashed(run, {"pytorch_model.bin": DATA}, tmp_path / "bin")
    with pytest.raises(preheat.IntegrityError, match=BOTH):
        preheat.pull(nginx.put(files | {"pytorch_model.bin": DATA[:-1]}) + "/pytorch_model.bin")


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


def test_an_import_is_refused_too(run, published, tmp_path, monkeypatch):
    folder = models.write(published | models.checkpoint(RETRAINED), tmp_path / "brought")
    monkeypatch.setenv("PREHEAT_OFFLINE", "1")
    assert "copy it again" in run("import", folder, "--as", SOURCE, code=1).err


def test_trusted_hashes_bring_no_old_weights_into_a_newer_file(nginx, published, monkeypatch):
    monkeypatch.setenv("PREHEAT_TRUST_HASHES", "1")
    load(source := nginx.put(published), cache := preheat.Cache())
    nginx.put(models.checkpoint(RETRAINED))
    os.utime(nginx.root / FILE, (time.time() + 60,) * 2)
    with pytest.raises(preheat.IntegrityError, match=BOTH):
        load(source, cache, layers=1)


def test_blocks_taken_on_trust_go_once_the_hashes_fail(nginx, published, monkeypatch):
    load(nginx.put(FILES, "old"), layers=0)
    source = nginx.put(published | models.checkpoint(RETRAINED), "new")
    os.utime(nginx.root / "new" / FILE, (1e9, 1e9))
    monkeypatch.setenv("PREHEAT_TRUST_HASHES", "1")
    with pytest.raises(preheat.IntegrityError):
        load(source)
    monkeypatch.delenv("PREHEAT_TRUST_HASHES")
    (nginx.root / "new" / (FILE + MANIFEST)).unlink()
    models.assert_same(load(source), RETRAINED)


@pytest.fixture
def embedded(run, tmp_path):
    run("hash", models.write(models.gguf_llama(), tmp_path / "m"), "--embed", tmp_path / "copy")
    return models.read(tmp_path / "copy")["model.gguf"]


@pytest.fixture
def retrained(hub, embedded):
    """The tensors of a GGUF on the hub, whose header has the hashes of others."""
    files = models.gguf_llama(seed=1)
    tensors = models.reference(files)
    size = len(files["model.gguf"]) - files["model.gguf"].index(next(iter(tensors.values())).data)
    hub.add(REPO, {"model.gguf": embedded[:-size] + files["model.gguf"][-size:]})
    return tensors


def test_a_whole_load_needs_no_second_reading_for_the_origin_to_vouch(hub, retrained, embedded):
    with pytest.warns(PreheatWarning, match="origin's own hash will decide"):
        models.assert_same(load(SOURCE), retrained)
    hub.reset()
    models.assert_same(load(SOURCE, layers=1), models.layers_of(retrained, [1]))
    assert hub.sent(".gguf") == 0


def test_a_header_whose_hashes_fail_it_needs_the_origins_hash(hub, embedded, tmp_path):
    files = {"model.gguf": embedded.replace(b"blk.1.ffn_up", b"blk.1.ffn_uq")}
    with pytest.raises(preheat.IntegrityError, match=BOTH):
        load(models.write(files, tmp_path / "damaged"), layers=1)
    hub.add(REPO, files)
    with pytest.warns(PreheatWarning, match="embedded manifest is left over"):
        assert "blk.1.ffn_uq.weight" in load(SOURCE, layers=1)


@pytest.mark.parametrize(
    "fault", [None, faults.ignore_range(), faults.wider(), faults.shorter(50_000)]
)
def test_embedded_hashes_over_retrained_tensors_are_set_aside_once(hub, retrained, fault):
    wanted = models.layers_of(retrained, [1])
    if fault:
        hub.fail(fault, times=None)
    with pytest.warns(PreheatWarning, match="embedded manifest is left over"):
        models.assert_same(load(SOURCE, layers=1), wanted)
    hub.fail(faults.flip(), times=None)  # a second fetch would now go wrong
    models.assert_same(load(SOURCE, layers=1), wanted)
    hub.heal()
    hub.reset()
    with pytest.warns(PreheatWarning, match="embedded manifest is left over"):
        load(SOURCE, layers=2)
    assert hub.sent(".gguf") < 2 * sum(tensor.nbytes for tensor in wanted.values())


def test_a_link_that_spoils_every_reply_is_not_taken_for_retraining(hub, embedded):
    hub.add(REPO, {"model.gguf": embedded})
    preheat.open(SOURCE, "numpy").keys()
    hub.fail(faults.flip(), times=None)
    with pytest.raises(preheat.IntegrityError, match="does not match"):
        load(SOURCE, layers=1)


def test_a_finding_that_no_hash_proved_counts_for_nothing(hub, retrained):
    cache = preheat.Cache()
    with pytest.warns(PreheatWarning, match="left over"):
        load(SOURCE, cache, layers=1)
    [record] = cache.path.glob("records/stale/*")
    record.rename(
        record.with_name(file_key(record.name[:32], ""))
    )  # as the first release named them
    hub.fail(faults.flip(), times=None)
    with pytest.raises(preheat.IntegrityError, match="does not match"):
        load(SOURCE, layers=2)


def test_the_finding_is_kept_as_long_as_the_model(run, retrained):
    with pytest.warns(PreheatWarning, match="left over"):
        load(source := SOURCE, layers=1)
    cache = preheat.Cache()
    run("prune")
    assert len(list(cache.path.glob("records/stale/*"))) == 1
    cache.remove(source)
    assert not list(cache.path.glob("records/stale/*"))
