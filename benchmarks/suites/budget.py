"""A fetch under a budget into a crowded cache, against the same fetch into an empty one."""

import os
import subprocess

import numpy as np

from benchmarks import checkpoints, runners
from benchmarks.harness import case, forked, growth
from benchmarks.runners import REPO
from tests.support import models
from tests.support.hub import Hub
from tests.support.scene import disk_use

MODELS = 1200
AMPLE = 10**15
OLD = "bench/old"


def crowd(bench, folder):
    """One large model, and after it many small ones that have a config and a licence in common."""
    import preheat

    cache = preheat.Cache(folder, max_size=AMPLE)
    cache.pull(OLD)
    with Hub() as hub:  # nginx would restart for each
        os.environ["HF_ENDPOINT"] = hub.url
        for number in range(max(round(MODELS * min(bench.scale, 1)), 2) - 1):
            tensors = {f"model.layers.{n}.weight": np.full(4096, number, "f4") for n in range(4)}
            files = models.checkpoint(tensors, 2) | {"config.json": b"{}", "LICENSE": b"MIT"}
            hub.add(repo := f"bench/small-{number}", files)
            cache.load(repo, framework="numpy")


def fetch(name, checkpoint, crowded=None, *, evicts=False):
    def before(scratch):
        import preheat

        budget, folder = AMPLE, scratch / "cache"
        if crowded:
            subprocess.run(["cp", "-a", crowded, folder], check=True)
            # A copy is counted anew, once.
            preheat.Cache(folder, max_size=AMPLE, offline=True).load("bench/small-0")
            budget = disk_use(folder) + 1_000_000 if evicts else AMPLE
            os.sync()
        os.environ.update(PREHEAT_MAX_SIZE=str(budget), PREHEAT_POLICY="demand")

    return runners.preheat_load(f"hf://{REPO}", checkpoint.checksums, name=name, before=before)


@case
def budgeted_fetch(bench):
    """A cold load of 1 GB under a budget, with 1,200 cached models: with room, and evicting."""
    checkpoint = checkpoints.dense(bench)
    with runners.nginx_hub(bench) as hub, bench.scratch() as crowded:
        hub.add(REPO, checkpoint.folder)
        hub.add(OLD, checkpoints.dense(bench, name="old").folder)
        forked(lambda: crowd(bench, crowded), hub.env)
        empty, roomy, full = bench.race(
            fetch("empty", checkpoint),
            fetch("crowded", checkpoint, crowded),
            fetch("crowded and full", checkpoint, crowded, evicts=True),
            env=hub.env,
        )
    yield growth("A budgeted fetch among 1,200 models", roomy, empty, at_most=1.5)
    yield growth("The same, evicting", full, empty, at_most=1.5)
