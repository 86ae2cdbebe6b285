"""Preheat's cache on a disk of 125 MB/s. The origin's files stay on the fast disk."""

import statistics
from contextlib import contextmanager
from dataclasses import replace

from benchmarks import checkpoints, footprint, runners
from benchmarks.harness import Result, TrialError, case, speedup
from benchmarks.runners import REPO
from benchmarks.slow_disk import slow_disk
from tests.support.preheat_server import PreheatServer
from tests.support.servers import Bucket, Minio, Nginx

SPARE_MEMORY = 256  # MB


@contextmanager
def in_minio(bench, checkpoint):
    with bench.scratch() as folder, Minio(folder) as server:
        yield server, Bucket(server, "bench").put(checkpoint.folder, "model")


def requests_of_a_second_process(bench, disk, minio, load):
    """For weights, once a first process has loaded them and exited. nginx in front counts."""
    with bench.scratch() as folder, Nginx(folder, upstream=minio.url) as front, disk.fresh():
        env, counts = minio.env | {"AWS_ENDPOINT_URL": front.url}, []
        for _ in ("first", "second"):
            front.reset()
            bench.trial(load, env)
            counts.append(sum(request.path.endswith(".safetensors") for request in front.requests))
    if not counts[0]:
        raise TrialError("the first process went round the proxy that counts requests")
    return counts[1]


@case
def minio_slow_disk(bench):
    """From MinIO into a cache on a slow disk, against Run:ai. It needs root."""
    checkpoint = checkpoints.dense(bench)
    with slow_disk(bench) as disk, in_minio(bench, checkpoint) as (minio, url):
        load = runners.preheat_load(url, checkpoint.checksums, cache=disk.folder)
        racers = replace(load, around=disk.fresh), *runners.runai(url, checkpoint)
        ours, *peers = bench.race(*racers, env=minio.env)
        yield speedup("MinIO, cache on a slow disk", ours, *peers, at_least=1.2, headline=True)
        yield Result("Slow disk: the exit after a load", statistics.median(ours.exits), "s")

        count = requests_of_a_second_process(bench, disk, minio, load)
        yield Result("Slow disk: a second process, for weights", count, "requests", at_most=0)

        with disk.fresh():
            job = footprint.LOAD, url, checkpoint, disk.folder, minio.env
            spare = (footprint.peak(*job, with_page_cache=True) - checkpoint.size) / 1e6
        yield Result("Slow disk: memory above the tensors", spare, "MB", at_most=SPARE_MEMORY)


@case
def stream_slow_disk(bench):
    """The peak memory of a `stream` whose tensors are dropped, likewise. It needs root."""
    checkpoint = checkpoints.dense(bench)
    with slow_disk(bench) as disk, in_minio(bench, checkpoint) as (minio, url), disk.fresh():
        # Pages that are on the disk stay in memory only while nothing else wants it.
        job = footprint.STREAM, url, checkpoint, disk.folder, minio.env
        peak = footprint.peak(*job, with_page_cache=False) / 1e6
    yield Result("Slow disk: memory of a stream", peak, "MB", at_most=SPARE_MEMORY)


@case
def serving_slow_disk(bench):
    """huggingface_hub through a cold server on a slow disk, against a fast one. It needs root."""
    checkpoint = checkpoints.dense(bench)

    @contextmanager
    def cold_server(**settings):
        with bench.scratch() as folder, PreheatServer(folder, env=hub.env | settings) as server:
            yield {"HF_ENDPOINT": server.url}

    @contextmanager
    def slow_server():
        with disk.fresh(), cold_server(PREHEAT_CACHE=disk.folder) as env:
            yield env

    with slow_disk(bench) as disk, runners.nginx_hub(bench) as hub:
        hub.add(REPO, checkpoint.folder)
        timings = bench.race(
            runners.huggingface_hub(checkpoint, "the server on a slow disk", around=slow_server),
            runners.huggingface_hub(checkpoint, "the server on a fast disk", around=cold_server),
        )
    yield speedup("A cold server on a slow disk", *timings)
