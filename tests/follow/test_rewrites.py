"""A plain folder or bucket that is rewritten file by file."""

import os
import threading
import time

import pytest

import preheat
from preheat._cache import filling
from preheat._cache.following import watch
from tests.follow.helpers import assert_is, files, follow
from tests.preload.test_pool_safety import finish_checks
from tests.support import models
from tests.support.scene import until

CONFIG, FIRST, SECOND, INDEX = files(0)


class Place:
    """A folder or a prefix."""

    def __init__(self, source, put):
        self.source, self._put = source, put

    def tick(self):
        """Until its clock has moved on. A bucket's counts whole seconds."""
        time.sleep(1.01 - time.time() % 1 if isinstance(self.source, str) else 0.02)

    def write(self, number, names=(CONFIG, FIRST, SECOND, INDEX)):
        for name in names:
            self._put({name: files(number)[name]})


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


@pytest.mark.parametrize("order", [(FIRST, SECOND), (SECOND, FIRST)])
def test_no_mix_however_long_the_writer_pauses(place, waiting, order):
    place.write(0)
    assert_is(old := next(follower := follow(place.source)), 0)
    step = waiting(follower)
    for name in (CONFIG, *order):
        step.assert_goes_on()
        place.write(1, [name])
        assert_is(old, 0)
    assert_is(step.result(), 1)


def test_nor_when_a_version_went_by_unseen(place, waiting):
    place.write(0)
    next(follower := follow(place.source))
    place.write(1)
    place.tick()
    place.write(2, [FIRST])
    (step := waiting(follower)).assert_goes_on()
    place.write(2, [SECOND, INDEX])
    assert_is(step.result(), 2)


def test_nor_when_the_next_version_overtakes_a_fetch(folder, waiting, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.setattr(filling, "fill_whole", fill_whole)
        folder.write(2, [FIRST])
        begun.set()
        fill_whole(*arguments)

    folder.write(0)
    next(follower := follow(folder.source))
    fill_whole, begun = filling.fill_whole, threading.Event()
    monkeypatch.setattr(filling, "fill_whole", overtaken)
    (step := waiting(follower)).assert_goes_on()
    folder.write(1)
    assert begun.wait(60)
    step.assert_goes_on()
    folder.write(2, [SECOND, INDEX])
    assert_is(step.result(), 2)


def test_nor_after_the_same_bytes_were_written_again(bucket, waiting):
    place = bucket
    place.write(0)
    next(follower := follow(place.source))
    step = waiting(follower)
    place.tick()
    for number, names in ((0, [FIRST, SECOND]), (1, [FIRST])):
        step.assert_goes_on()
        place.write(number, names)
    step.assert_goes_on()
    place.write(1, [SECOND])
    assert_is(step.result(), 1)


def test_the_first_version_has_to_rest_for_as_long_as_it_took(folder, looks, waiting):
    folder.write(0)
    for name in files(0):
        os.utime(folder.source / name, (time.time() - 300,) * 2)
    folder.write(1, [FIRST])
    step = waiting(follow(folder.source))
    until(lambda: len(looks) >= 10)
    assert not any(looks)
    folder.write(1, [SECOND, INDEX])
    assert_is(step.result(), 1)


@pytest.mark.filterwarnings("ignore::preheat.PreheatWarning")
def test_it_waits_for_a_folder_to_be_filled(folder, waiting):
    step = waiting(follow(folder.source))
    for name in (CONFIG, INDEX, FIRST):
        step.assert_goes_on()
        folder.write(0, [name])
    (folder.source / SECOND).write_bytes(files(0)[SECOND][:-100])
    step.assert_goes_on()
    folder.write(0, [SECOND])
    assert_is(step.result(), 0)


def test_a_log_is_no_version_and_a_stuck_rewrite_is_reported(folder, waiting, monkeypatch):
    monkeypatch.setattr(watch, "_PATIENCE", 0)
    folder.write(0)
    next(follower := follow(folder.source))
    (folder.source / "train.log").write_text("step 1")
    (step := waiting(follower)).assert_goes_on()
    with pytest.warns(preheat.PreheatWarning, match=f"{SECOND} has not been replaced"):
        folder.write(1, [FIRST]), step.assert_goes_on()


def test_copies_of_a_folder_do_not_pile_up(folder, cache, waiting):
    follower = follow(folder.source, cache)
    for number in range(4):
        folder.write(number)
        assert_is(next(follower), number)
    waiting(follower).assert_goes_on()
    assert [model.complete for model in cache.list()] == [True, True]
    follower.cancel()
    assert cache.remove(folder.source)
    assert models.read(folder.source) == files(3)


def test_a_pool_takes_no_mix_either(bucket):
    place = bucket
    place.write(0)
    pool = preheat.Pool("1GB", framework="numpy", check_every=0)
    pool.preload(place.source).wait()
    for names, number in (([SECOND], 0), ([FIRST], 1)):
        place.write(1, names)
        with pool.use(place.source):
            finish_checks()
        with pool.use(place.source) as tensors:
            finish_checks()
            models.assert_same(tensors, models.reference(files(number)))
