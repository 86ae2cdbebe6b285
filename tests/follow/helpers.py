"""Versions of one small model, and a way to wait for the next."""

import concurrent.futures
import functools

import preheat
from tests.support import models
from tests.support.scene import until


@functools.cache
def files(number, shards=2):
    return models.llama(seed=number, shards=shards, width=32)


def assert_is(version, number, shards=2):
    models.assert_same(version.load(), models.reference(files(number, shards)))


def follow(source, cache=preheat, **options):
    return cache.follow(source, **{"framework": "numpy", "check_every": 0} | options)


def cached(cache):
    return {model.revision for model in cache.list()}


class Waiting:
    """`next(follower)` on a thread of its own."""

    def __init__(self, follower, looks):
        self._looks, threads = looks, concurrent.futures.ThreadPoolExecutor(1)
        self._future = threads.submit(next, follower, None)
        threads.shutdown(wait=False)

    def result(self):
        return self._future.result(60)

    def assert_goes_on(self):
        """Though it has looked at the source as it is now."""
        before = len(self._looks)
        until(lambda: self._future.done() or len(self._looks) >= before + 3)
        assert not self._future.done(), self.result()
