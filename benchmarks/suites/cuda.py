"""Loads that end with every tensor on a GPU. Without one, the case gives no result."""

import os
import sys
from pathlib import Path

from benchmarks import checkpoints, runners
from benchmarks.harness import Runner, case, forked, speedup
from benchmarks.runners import REPO

DEVICE = "cuda"


def has_gpu():
    import torch

    return getattr(torch, DEVICE).is_available()


def on_gpu(name, load, checkpoint):
    """The device's context is made before the clock starts, and the check comes after it stops."""

    def warm_up(scratch):
        import torch

        torch.zeros(1, device=DEVICE).item()

    def run(scratch):
        import torch

        tensors = load(scratch)
        getattr(torch, DEVICE).synchronize()
        return tensors

    def check(tensors):
        placed = all(tensor.device.type == DEVICE for tensor in tensors.values())
        copies = {name: tensor.cpu() for name, tensor in tensors.items()}
        return placed and runners.checksums(copies) == checkpoint.checksums

    return Runner(name, run, check, before=warm_up)


def preheat_load(source, cache):
    import preheat

    return preheat.Cache(cache).load(source, device=DEVICE)


def download(scratch, checkpoint):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(REPO, cache_dir=scratch, endpoint=os.environ["HF_ENDPOINT"])
    return [Path(folder, shard.name) for shard in checkpoint.shards]


def safetensors(checkpoint, files):
    """One runner for each of its ways to read `files(scratch)`."""

    def runner(backend):
        def load(scratch):
            from safetensors.torch import load_file

            parts = [load_file(path, DEVICE, backend=backend) for path in files(scratch)]
            return {name: tensor for part in parts for name, tensor in part.items()}

        return on_gpu(f"safetensors ({backend})", load, checkpoint)

    return map(runner, ("mmap", "pread"))


@case
def cuda(bench):
    """To a CUDA device, cached and from nginx as the hub, against safetensors. It needs a GPU."""
    if not forked(has_gpu):  # in a child: no trial could use CUDA if their parent had
        print("  skipped: there is no CUDA device", file=sys.stderr)
        return
    checkpoint = checkpoints.dense(bench, 4)
    with runners.filled_cache(bench, checkpoint) as (cache, source, env):
        ours = on_gpu("Preheat", lambda scratch: preheat_load(source, cache), checkpoint)
        peers = safetensors(checkpoint, lambda scratch: checkpoint.shards)
        yield speedup("To a GPU, cached", *bench.race(ours, *peers, env=env))
    with runners.nginx_hub(bench) as hub:
        hub.add(REPO, checkpoint.folder)
        ours = on_gpu("Preheat", lambda scratch: preheat_load(f"hf://{REPO}", scratch), checkpoint)
        peers = safetensors(checkpoint, lambda scratch: download(scratch, checkpoint))
        yield speedup("To a GPU, empty cache", *bench.race(ours, *peers, env=hub.env))
