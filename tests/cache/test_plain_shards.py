"""Shards that are replaced one by one, in a place that has no commit and no pointer."""

import os
import re
import shutil
import time
import warnings
from typing import NamedTuple

import pytest

import preheat
from preheat._cache import core_of, plain_shards
from preheat._formats.listing import Listing
from preheat._manifest import File
from preheat._origins import parse_source
from preheat._transfer import CallContext
from tests.follow.helpers import files
from tests.server.helpers import serve
from tests.support import models

__all__ = ["serve"]

FIRST, SECOND = (path for path in files(0) if path.endswith(".safetensors"))
SHARE = plain_shards._QUIET_SHARE
MIXED = files(0) | {FIRST: files(1)[FIRST]}


class Place(NamedTuple):
    source: object
    put: object
    tick: float
    """Seconds between two writes whose times have to differ."""


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "models" / "m").mkdir(parents=True)
    return Place(path, lambda some: models.write(some, path), 0.02)


@pytest.fixture
def bucket(minio):
    return Place(f"{minio.url}/m", lambda some: minio.put(some, "m"), 1.01)


@pytest.fixture
def web(nginx):
    return Place(nginx.put({}, "m") + "/", lambda some: nginx.put(some, "m"), 1.01)


@pytest.fixture(params=["folder", "bucket", "web"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def _no_wait(monkeypatch):
    """A test's own pauses are as long as the machine makes them."""
    monkeypatch.setattr(plain_shards, "_QUIET_SHARE", 0)


def wait_for_long(monkeypatch):
    monkeypatch.setattr(plain_shards, "_QUIET_SHARE", 1e6)
    monkeypatch.setattr(plain_shards, "_BETWEEN_SHARDS", 600)


def assert_loads(source, expected, cache=preheat):
    models.assert_same(cache.load(source, framework="numpy"), models.reference(expected))


def refused(action):
    """The pinned source that the error gives."""
    with pytest.raises(preheat.FormatError, match=f"{FIRST} changed and {SECOND} did not") as error:
        action()
    return re.search(r"load (\S+) once", str(error.value))[1]


@pytest.mark.parametrize("has_loaded", [False, True])
def test_a_load_waits_for_an_upload_to_end(place, monkeypatch, has_loaded):
    place.put(files(0))
    if has_loaded:
        assert_loads(place.source, files(0))
    time.sleep(place.tick)
    place.put({FIRST: files(1)[FIRST]})

    def go_on(call, seconds):
        place.put({SECOND: files(1)[SECOND]})
        monkeypatch.setattr(plain_shards, "_QUIET_SHARE", 0)

    wait_for_long(monkeypatch)
    monkeypatch.setattr(CallContext, "sleep", go_on)
    with pytest.warns(preheat.PreheatWarning, match=r"Waiting up to \d+ s"):
        assert_loads(place.source, files(1))


@pytest.mark.parametrize(
    ("ages", "seconds"),
    [
        ((3000, 3000), 0),
        ((120, 20), 5),  # a quarter of the pause
        ((120, 30), 0),
        ((86400, 100), 910),  # a writer of 5 MB/s would have brought the next by then
        ((86400, 1100), 0),
        ((0, -86400), 0),  # a wrong clock
    ],
)
def test_how_long_shards_have_to_rest(monkeypatch, ages, seconds):
    monkeypatch.setattr(plain_shards, "_QUIET_SHARE", SHARE)
    shards = plain_shards.PlainShards(parse_source("s3://b/m"), None)
    listed = [File("", 5 * 10**9, "", modified=shards._asked_at - it) for it in ages]
    assert max(shards._seconds_to_rest(listed), 0) == pytest.approx(seconds)


def test_an_upload_that_has_stopped_is_refused_until_it_ends(place):
    place.put(files(0))
    assert_loads(place.source, files(0))
    place.put({FIRST: files(1)[FIRST]})
    for _ in range(2):
        refused(lambda: preheat.load(place.source, layers=0))
    refused(lambda: preheat.pull(place.source))
    refused(lambda: list(preheat.stream(place.source)))
    place.put({SECOND: files(1)[SECOND]})
    assert_loads(place.source, files(1))


def test_one_load_of_the_pin_says_that_they_belong_together(place):
    place.put(files(0))
    assert_loads(place.source, files(0))
    time.sleep(place.tick)
    place.put({FIRST: files(1)[FIRST]})
    assert_loads(refused(lambda: preheat.load(place.source)), MIXED)
    place.put({"train.log": b"step 2"})
    assert_loads(place.source, MIXED)


def test_the_pin_of_an_earlier_version_hides_no_mix(bucket):
    bucket.put(files(2))
    assert_loads(earlier := preheat.open(bucket.source).source, files(2))
    time.sleep(bucket.tick)
    bucket.put(files(0))
    assert_loads(bucket.source, files(0))
    assert_loads(earlier, files(2))
    bucket.put({FIRST: files(1)[FIRST]})
    refused(lambda: preheat.load(bucket.source))


def test_a_folder_is_remembered_however_it_is_named_and_for_as_long_as_it_is_there(folder, cli):
    folder.put(files(0))
    assert_loads(folder.source, files(0))
    (folder.source / FIRST).unlink()
    with pytest.raises(preheat.NotFoundError):
        preheat.load(folder.source)
    folder.put({FIRST: files(1)[FIRST]})
    cli("prune")
    refused(lambda: preheat.load(folder.source / "model.safetensors.index.json"))
    shutil.rmtree(folder.source)
    cli("prune")
    assert not list(core_of(preheat.Cache()).records.list("shards/"))


def test_a_folder_that_is_emptied_first_may_be_asked_for_as_it_fills(folder):
    folder.put(files(0, 3))
    assert_loads(folder.source, files(0, 3))
    shutil.rmtree(folder.source)
    last = max(path for path in files(1, 3) if path.endswith(".safetensors"))
    folder.put({path: data for path, data in files(1, 3).items() if path != last})
    with pytest.raises(preheat.NotFoundError, match=last):
        preheat.load(folder.source)
    folder.put({last: files(1, 3)[last]})
    assert_loads(folder.source, files(1, 3))


def test_read_only_copies_are_held_to_it_too(folder):
    def put(some):
        for path, data in some.items():
            (folder.source / path).unlink(missing_ok=True)
            (models.write({path: data}, folder.source) / path).chmod(0o444)

    put(files(0))
    assert_loads(folder.source, files(0))
    put({FIRST: files(1)[FIRST]})
    refused(lambda: preheat.load(folder.source))


def test_a_push_says_so_too(folder, tmp_path):
    folder.put(files(0))
    assert_loads(folder.source, files(0))
    folder.put({FIRST: files(1)[FIRST]})
    assert_loads(preheat.push(folder.source, tmp_path / "pushed"), MIXED)


def test_a_shard_that_is_written_again_unchanged_is_of_the_new_version(bucket):
    bucket.put(files(0))
    assert_loads(bucket.source, files(0))
    time.sleep(bucket.tick)
    bucket.put(MIXED)
    assert_loads(bucket.source, MIXED)


def test_a_shard_that_was_cut_short_may_be_mended(place):
    place.put(files(0) | {FIRST: files(0)[FIRST][:135]})
    with pytest.raises(preheat.FormatError, match=FIRST):
        preheat.load(place.source)
    place.put({FIRST: files(0)[FIRST]})
    assert_loads(place.source, files(0))


def test_with_the_origin_down_the_last_whole_version_loads(web):
    web.put(files(0))
    assert_loads(web.source, files(0))
    web.put({FIRST: files(1)[FIRST]})
    refused(lambda: preheat.load(web.source))
    assert_loads(web.source, files(0), preheat.Cache(offline=True))


def test_the_folders_that_caches_give_never_wait(bucket, tmp_path, monkeypatch):
    bucket.put(files(0))
    preheat.load(bucket.source, layers=0, framework="numpy")
    pulled, blobs, linked = preheat.pull(bucket.source), tmp_path / "blobs", tmp_path / "snapshot"
    linked.mkdir()
    for path, data in files(0).items():
        time.sleep(0.02)
        os.symlink(models.write({path: data}, blobs) / path, linked / path)
    wait_for_long(monkeypatch)
    with warnings.catch_warnings(action="error"):
        assert_loads(pulled, files(0))
        assert_loads(linked, files(0))


def test_a_server_speaks_for_clients_that_have_seen_nothing(bucket, minio, serve, tmp_path):
    no_wait = "import preheat._cache.plain_shards as it; it._QUIET_SHARE = 0"
    server = serve("--alias", f"acme={minio.url}", prelude=no_wait, limits={"snapshots._WAIT": 5})
    bucket.put(files(0))
    sources = bucket.source, "preheat://acme/m"
    for source in sources:
        assert_loads(source, files(0), preheat.Cache(servers=server.url))
    bucket.put({FIRST: files(1)[FIRST]})
    cold = preheat.Cache(tmp_path / "cold", servers=server.url)
    pins = [refused(lambda: cold.load(source)) for source in sources]  # noqa: B023
    assert server.get(f"/acme/m/resolve/main/{FIRST}").status == 422
    for pin, source in zip(pins, sources, strict=True):
        assert_loads(pin, MIXED, cold)
        assert_loads(source, MIXED, cold)


@pytest.mark.parametrize(
    ("sets", "others"),
    [
        (
            [
                "m-1-of-2.safetensors m-2-of-2.safetensors",
                "m-1-of-3.safetensors m-2-of-3.safetensors",
            ],
            "m.safetensors.index.json m.safetensors adapter_model.safetensors",
        ),
        (["Q4/m-00001-of-00002.gguf Q4/m-00002-of-00002.gguf"], "m-Q8_0.gguf mmproj.gguf"),
        (
            ["model-0.safetensors model-input.safetensors layers/1.safetensors"],
            "model.safetensors.index.json adapter_model.safetensors",
        ),
        (["params_shard_0.bin params_shard_1.bin"], "tensor-cache.json"),
        ([], "step-1.safetensors step-2.safetensors vae.safetensors"),
        ([], "checkpoint-5/m-1-of-2.safetensors checkpoint-5/m-2-of-2.safetensors"),
    ],
)
def test_which_files_have_to_be_of_one_version(sets, others):
    listing = Listing(" ".join([*sets, others]).split())
    assert listing.shard_sets(of_template=False) == [it.split() for it in sets]


def test_the_files_of_a_template_have_to_be():
    paths = ["0.safetensors", "1.safetensors"]
    assert Listing(paths).shard_sets(of_template=True) == [paths]
