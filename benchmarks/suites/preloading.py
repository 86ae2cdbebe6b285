"""A new worker with a pool, real models behind an origin at 50 MB/s a connection, and requests that
arrive on their own clock. Below `--scale` 1 the models are generated stand-ins."""

import asyncio
import os
import random
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks import checkpoints, runners
from benchmarks.harness import Result, Timing, TrialError, case, forked, speedup
from tests.conftest import DOWNLOAD, run_with_hub
from tests.support.servers import TOOLS

SHARES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.6,
    "google-t5/t5-small": 0.25,
    "openai-community/gpt2": 0.1,
    "sentence-transformers/all-MiniLM-L6-v2": 0.05,
}
REQUESTS, REQUESTS_A_SECOND = 100, 10
POOL_PART = 0.95  # of the models' total: they do not all fit, so the pool evicts


@contextmanager
def origin(bench):
    """Yields its environment, and the models' total size."""
    with runners.nginx_hub(bench, limit_rate=50e6) as hub:
        total = 0
        for number, repo in enumerate(SHARES):
            if bench.scale < 1:
                folder = checkpoints.dense(bench, name=f"worker-{number}").folder
            else:
                endpoint, kept = os.environ["HF_ENDPOINT"], TOOLS / "models"
                folder = Path(run_with_hub(bench.folder, endpoint, DOWNLOAD, repo, kept))
            hub.add(repo, folder)
            total += sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        yield hub.env, total


def new_pool(scratch, max_size):
    import preheat

    return preheat.Pool(int(max_size), framework="numpy", cache=preheat.Cache(scratch / "cache"))


async def wait_for_weights(pool, repo, due):
    """Counted from when the request was due, so that a blocked event loop counts too."""
    await asyncio.sleep(due - time.perf_counter())
    async with pool.use(f"hf://{repo}") as tensors:
        if not tensors:
            raise TrialError(f"{repo} gave no tensors")
        return time.perf_counter() - due


def new_worker(scratch, total, seed, *, preloads):
    """The 95th percentile of its first requests' waits, and how long it preloaded before them."""
    pool, began = new_pool(scratch, POOL_PART * total), time.perf_counter()
    if preloads:
        plan = scratch / "plan.yaml"
        plan.write_text("".join(f"- {{source: {r}, share: {p}}}\n" for r, p in SHARES.items()))
        pool.preload(plan).wait()

    async def serve():
        generator, due, requests = random.Random(seed), time.perf_counter(), []
        for repo in generator.choices(list(SHARES), SHARES.values(), k=REQUESTS):
            due += generator.expovariate(REQUESTS_A_SECOND)
            requests.append(wait_for_weights(pool, repo, due))
        return await asyncio.gather(*requests)

    preloading = time.perf_counter() - began
    return float(np.percentile(asyncio.run(serve()), 95)), preloading


def beside_a_cold_load(scratch, total):
    """The longest wait for a resident model while the largest loads, and how long that takes."""
    pool, (resident, _, cold, _) = new_pool(scratch, total), SHARES
    pool.preload(f"hf://{resident}").wait()

    async def serve():
        loading = asyncio.create_task(wait_for_weights(pool, cold, time.perf_counter()))
        waits = []
        while not loading.done():
            waits.append(await wait_for_weights(pool, resident, time.perf_counter() + 0.01))
        return max(waits), loading.result()

    return asyncio.run(serve())


def trial(bench, env, function, *arguments, **options):
    with bench.scratch() as scratch:
        return forked(lambda: function(scratch, *arguments, **options), env)


@case
def preloading(bench):
    """A new worker's wait for weights, preloaded and empty, under a skewed mix of requests."""
    preloaded, empty, start = Timing("preloaded", []), Timing("starting empty", []), []
    with origin(bench) as (env, total):
        for seed in range(bench.rounds):
            empty.samples.append(trial(bench, env, new_worker, total, seed, preloads=False)[0])
            wait, seconds = trial(bench, env, new_worker, total, seed, preloads=True)
            preloaded.samples.append(wait)
            start.append(seconds)
    yield speedup("New worker, 95th percentile of the wait", preloaded, empty, at_least=5)
    before = Timing("preloading", start)
    yield Result("New worker, preloading before its first request", before.seconds, "s", [before])


@case
def pool_residents(bench):
    """The longest wait for a resident model during a cold load, as a part of that load's time."""
    with origin(bench) as (env, total):
        rounds = [trial(bench, env, beside_a_cold_load, total) for _ in range(bench.rounds)]
    waits, loads = map(list, zip(*rounds, strict=True))
    timings = [Timing("resident", waits), Timing("the cold load", loads)]
    part = timings[0].seconds / timings[1].seconds
    yield Result("Resident model beside a cold load", part, "x time", timings, at_most=0.1)
