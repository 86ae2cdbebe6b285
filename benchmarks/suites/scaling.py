"""Preheat against itself, on ten times the work, from nginx as the hub into an empty cache."""

import os
from functools import partial

from benchmarks import checkpoints, runners
from benchmarks.harness import Runner, case, growth
from benchmarks.limit import limit

TENSOR_SIZE = 4096  # small, so that the cost of a tensor shows and not that of its bytes


def load(source, checkpoint):
    return runners.preheat_load(source, checkpoint.checksums, name=checkpoint.label)


def load_one_layer(source, checkpoint):
    want = {name: value for name, value in checkpoint.checksums.items() if ".layers.25." in name}
    return runners.preheat_load(source, want, name=checkpoint.label, layers=25)


def open_and_list(source, checkpoint):
    def run(scratch):
        import preheat

        return list(preheat.Cache(scratch).open(source).keys())

    return Runner(checkpoint.label, run, lambda names: set(names) == set(checkpoint.checksums))


def inspect(source, checkpoint):
    return Runner(
        checkpoint.label,
        lambda _: runners.preheat_command("inspect", source),
        bool,
        before=lambda scratch: os.environ.update(PREHEAT_CACHE=str(scratch)),
    )


def copy(hub, source, checkpoint):
    folder = f"{hub.url}/{source.removeprefix('hf://')}/resolve/main"
    return limit({shard: f"{folder}/{shard.name}" for shard in checkpoint.shards}, [4])[0]


def compare(bench, hub, large, small, jobs):
    hub.add("bench/large", large.folder)
    hub.add("bench/small", small.folder)
    for title, job, at_most in jobs:
        pair = job("hf://bench/large", large), job("hf://bench/small", small)
        yield growth(title, *bench.race(*pair, env=hub.env), at_most=at_most)


@case
def more_bytes(bench):
    """A load of 10 GB against one of 1 GB, and the limit's growth. It needs 21 GB of disk."""
    with runners.nginx_hub(bench) as hub:
        jobs = [
            ("Ten times the bytes: load", load, 11),
            ("Ten times the bytes: the limit", partial(copy, hub), None),
        ]
        yield from compare(bench, hub, checkpoints.dense(bench, 10), checkpoints.dense(bench), jobs)


@case
def more_tensors(bench):
    """150,000 tensors against 15,000: inspect, open, one layer, and all."""
    large, small = (checkpoints.experts(bench, count, TENSOR_SIZE) for count in (150_000, 15_000))
    jobs = [
        ("Ten times the tensors: inspect", inspect, 11),
        ("Ten times the tensors: open", open_and_list, 11),
        ("Ten times the tensors: one layer", load_one_layer, 11),
        ("Ten times the tensors: load", load, 11),
    ]
    with runners.nginx_hub(bench) as hub:
        yield from compare(bench, hub, large, small, jobs)
