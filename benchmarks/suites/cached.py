"""Loads from a full cache, against safetensors on its own copy of the files."""

import os

from benchmarks import checkpoints, runners
from benchmarks.harness import case, speedup
from tests.support.servers import require


def evict(folder):
    """Drop a folder's files from the page cache."""
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def race(bench, checkpoint, prepare=lambda folder: None):
    with runners.filled_cache(bench, checkpoint) as (cache, source, env):
        ours = runners.preheat_load(
            source, checkpoint.checksums, cache=cache, before=lambda _: prepare(cache)
        )
        peers = runners.safetensors(checkpoint, before=lambda _: prepare(checkpoint.folder))
        return bench.race(ours, *peers, env=env)


@case
def cached(bench):
    """About 200 tensors, in the page cache."""
    timings = race(bench, checkpoints.dense(bench))
    yield speedup("Cached, 200 tensors", *timings, at_least=0.9, headline=True)


@case
def cached_many(bench):
    """20,000 tensors, in the page cache."""
    timings = race(bench, checkpoints.many_small(bench))
    yield speedup("Cached, 20,000 tensors", *timings, at_least=1.3, aim=2, headline=True)


@case
def cold_disk(bench):
    """About 200 tensors, on the disk and not in the page cache."""
    require(hasattr(os, "posix_fadvise"), "this system cannot drop a file from its page cache")
    # Pages that are read back may be smaller than those written, so other cases get their own.
    checkpoint = checkpoints.dense(bench, name="evicted")
    yield speedup("Cached, cold disk", *race(bench, checkpoint, evict), at_least=1.2, headline=True)
