"""`hash` and `verify` on warm files, against the same hashes alone on every core."""

import hashlib
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

from blake3 import blake3

from benchmarks import checkpoints, runners
from benchmarks.harness import Runner, case, speedup

BLOCK_SIZE = 4 << 20


def plain_hashing(paths, *, sha256):
    """The BLAKE3 of every block; with `sha256`, that of every file too."""
    views = []
    for path in paths:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            mapped.madvise(mmap.MADV_HUGEPAGE)
        views.append(memoryview(mapped))
    # The long jobs go first, so that the short ones level the cores.
    jobs = [(hashlib.sha256, view) for view in views if sha256]
    for view in views:
        jobs += [(blake3, view[at : at + BLOCK_SIZE]) for at in range(0, len(view), BLOCK_SIZE)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda job: job[0](job[1]).hexdigest(), jobs)), views


@case
def hash(bench):
    """`preheat hash`, against SHA-256 of each file and BLAKE3 of each block."""
    checkpoint = checkpoints.dense(bench)
    want = plain_hashing(checkpoint.shards, sha256=True)[0]

    def link(scratch):  # manifests are written beside the files, and other cases must find none
        for path in checkpoint.folder.iterdir():
            (scratch / path.name).hardlink_to(path)

    def has_every_sha256(scratch):
        written = "".join(path.read_text() for path in scratch.glob("*.preheat.json"))
        return all(digest in written for digest in want[: len(checkpoint.shards)])

    timings = bench.race(
        Runner(
            "Preheat",
            lambda scratch: runners.preheat_command("hash", scratch) and scratch,
            has_every_sha256,
            link,
        ),
        Runner(
            "SHA-256 and BLAKE3 alone",
            lambda _: plain_hashing(checkpoint.shards, sha256=True),
            lambda result: result[0] == want,
        ),
    )
    yield speedup("preheat hash", *timings, at_least=0.6)


@case
def verify(bench):
    """`preheat verify`, against BLAKE3 of each block."""
    checkpoint = checkpoints.dense(bench)
    want = plain_hashing(checkpoint.shards, sha256=False)[0]
    with runners.filled_cache(bench, checkpoint) as (_, _, env):
        timings = bench.race(
            Runner("Preheat", lambda _: runners.preheat_command("verify"), bool),
            Runner(
                "BLAKE3 alone",
                lambda _: plain_hashing(checkpoint.shards, sha256=False),
                lambda result: result[0] == want,
            ),
            env=env,
        )
    yield speedup("preheat verify", *timings, at_least=0.6)
