"""A folder or a bucket that is written without `push`."""

import os
from typing import NamedTuple

import pytest

import preheat
from tests.follow.helpers import assert_is, files, follow
from tests.preload.test_pool_safety import finish_checks
from tests.support import models

CONFIG, WEIGHTS = files(0, 1)
FIRST_SHARD = list(files(0))[1]

may_warn = pytest.mark.filterwarnings("ignore::preheat.PreheatWarning")


class Place(NamedTuple):
    source: object
    put: object


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "model").mkdir()
    return Place(path, lambda some: models.write(some, path))


@pytest.fixture
def bucket(minio):
    return Place(f"{minio.url}/model", lambda some: minio.put(some, "model"))


@pytest.fixture(params=["folder", "bucket"])
def place(request):
    return request.getfixturevalue(request.param)


def test_shards_are_refused_until_they_are_pushed(place):
    place.put(files(0) | {FIRST_SHARD: files(1)[FIRST_SHARD]})
    with pytest.raises(preheat.UsageError, match=r"(?s)2 weights files.*preheat push"):
        next(follow(place.source))
    place.put(files(1))
    preheat.push(place.source, place.source)
    assert_is(next(follow(place.source)), 1)


@may_warn
def test_each_new_content_of_one_file_is_a_version(place, waiting):
    place.put(files(0, 1))
    assert_is(old := next(follower := follow(place.source)), 0, shards=1)
    step = waiting(follower)
    for others in ({"train.log": b"step 1"}, {CONFIG: b"{}", "optimizer.pt": b"state"}):
        place.put(others)
        step.assert_goes_on()
    place.put(files(1, 1))
    assert_is(step.result(), 1, shards=1)
    assert_is(old, 0, shards=1)


@may_warn
@pytest.mark.parametrize("is_first", [True, False])
def test_a_file_whose_writer_has_stopped_is_waited_for(folder, waiting, is_first):
    follower, path, data = follow(folder.source), folder.source / WEIGHTS, files(1, 1)[WEIGHTS]
    if not is_first:
        folder.put(files(0, 1))
        next(follower)
    path.write_bytes(data[: len(data) // 2])
    with pytest.warns(preheat.PreheatWarning, match=WEIGHTS):
        (step := waiting(follower)).assert_goes_on()
    os.truncate(path, len(data))
    step.assert_goes_on()
    path.write_bytes(data)
    assert_is(step.result(), 1, shards=1)


@may_warn
def test_a_follower_stays_when_one_file_becomes_shards(folder, waiting):
    folder.put(files(0, 1))
    next(follower := follow(folder.source))
    (folder.source / WEIGHTS).unlink()
    folder.put(files(1))
    with pytest.warns(preheat.PreheatWarning, match=r"(?s)Staying on.*preheat push"):
        (step := waiting(follower)).assert_goes_on()
    preheat.push(folder.source, folder.source)
    assert_is(step.result(), 1)


def test_copies_of_a_folder_do_not_pile_up(folder, cache, waiting):
    follower = follow(folder.source, cache)
    for number in range(4):
        folder.put(files(number, 1))
        assert_is(next(follower), number, shards=1)
    waiting(follower).assert_goes_on()
    assert [model.complete for model in cache.list()] == [True, True]
    follower.cancel()
    assert cache.remove(folder.source)
    assert models.read(folder.source) == files(3, 1)


def test_a_pool_takes_no_mix_either(bucket):
    def assert_serves(number):
        with pool.use(bucket.source):
            finish_checks()
        with pool.use(bucket.source) as tensors:
            finish_checks()
            models.assert_same(tensors, models.reference(files(number)))

    bucket.put(files(0))
    pool = preheat.Pool("1GB", framework="numpy", check_every=0)
    assert_serves(0)
    bucket.put(files(1) | {FIRST_SHARD: files(2)[FIRST_SHARD]})
    with pytest.warns(preheat.PreheatWarning, match="preheat push"):
        assert_serves(0)
    bucket.put(files(2))
    preheat.push(bucket.source, bucket.source)
    assert_serves(2)
