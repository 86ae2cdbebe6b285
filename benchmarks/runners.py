"""Preheat and its peers. Each loader ends holding every tensor in torch, and reads every byte."""

import ctypes
import importlib.util
import os
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path

from xxhash import xxh3_64_intdigest

from benchmarks.harness import Runner, TrialError, forked
from tests.support.servers import NginxHub, require

REPO = "bench/model"


def checksums(tensors):
    """The cheapest way found to read every byte, so that it hides little of a load's own time."""
    sums = {}
    for name, tensor in tensors.items():
        tensor = tensor.contiguous()
        data = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
        sums[name] = xxh3_64_intdigest(data)
    return sums


def loader(name, load, want, **options):
    """A runner for `load(scratch) -> dict of tensors`, whose checksums must be `want`."""

    def run(scratch):
        tensors = load(scratch)
        return checksums(tensors), tensors  # kept, so that freeing them is not timed

    return Runner(name, run, lambda result: result[0] == want, **options)


def preheat_load(source, want, *, cache=None, name="Preheat", layers=None, **options):
    """`load`, with the cache folder `cache`, or an empty one."""

    def load(scratch):
        import preheat

        return preheat.Cache(cache or scratch / "cache").load(source, layers=layers)

    return loader(name, load, want, **options)


def preheat_command(*arguments):
    """Run a command in this process, and so without Python's start-up. Returns True."""
    sys.argv = ["preheat", *map(str, arguments)]
    try:
        runpy.run_module("preheat", run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            raise TrialError(f"`preheat {arguments[0]}` gave {exit.code}") from None
    return True


def load_files(paths, backend="mmap"):
    from safetensors.torch import load_file

    tensors = {}
    for path in paths:
        tensors |= load_file(path, backend=backend)
    return tensors


def safetensors(checkpoint, **options):
    """One runner for each of its ways to read."""
    return [
        loader(
            f"safetensors ({backend})",
            lambda scratch, backend=backend: load_files(checkpoint.shards, backend),
            checkpoint.checksums,
            **options,
        )
        for backend in ("mmap", "pread")
    ]


def huggingface_hub(checkpoint, name="huggingface_hub", **options):
    """`snapshot_download` of all shards at once, then safetensors."""

    def load(scratch):
        from huggingface_hub import snapshot_download

        folder = snapshot_download(REPO, cache_dir=scratch, endpoint=os.environ["HF_ENDPOINT"])
        return load_files(Path(folder, shard.name) for shard in checkpoint.shards)

    return loader(name, load, checkpoint.checksums, **options)


def hf_xet(hub, checkpoint):
    """huggingface_hub against an `XetHub`: one runner for each of several settings."""
    require(importlib.util.find_spec("hf_xet"), "hf_xet is not installed")

    def import_afresh(scratch):
        if "hf_xet" in sys.modules:
            raise TrialError("hf_xet reads some settings on import, and was imported without them")
        importlib.import_module("hf_xet")

    @contextmanager
    def only_by_xet():
        hub.reset()
        # Its cache of chunks is off, as it is by default: a first download could only lose by it.
        yield {"HF_XET_CHUNK_CACHE_SIZE_BYTES": "0"}
        plain, by_xet = hub.sent(".safetensors"), hub.sent(".xorb")
        if plain or by_xet < checkpoint.size:
            raise TrialError(f"{by_xet:,} bytes of weights came by Xet, and {plain:,} without it")

    settings = {"default": {}, "high performance": {"HF_XET_HIGH_PERFORMANCE": "1"}}
    for count in (2, 64):  # by itself it starts with 4, and adds more only every half second
        settings[f"{count} connections"] = {"HF_XET_FIXED_DOWNLOAD_CONCURRENCY": str(count)}
    options = {"before": import_afresh, "around": only_by_xet}
    return [
        huggingface_hub(checkpoint, f"huggingface_hub with hf_xet ({name})", env=env, **options)
        for name, env in settings.items()
    ]


def runai(url, checkpoint):
    """One runner for each of several concurrencies. It is told the shards' names."""
    require(importlib.util.find_spec("runai_model_streamer"), "Run:ai's streamer is not installed")

    def load(scratch):
        from runai_model_streamer import SafetensorsStreamer

        with SafetensorsStreamer() as streamer:
            streamer.stream_files([f"{url}/{shard.name}" for shard in checkpoint.shards])
            return dict(streamer.get_tensors())

    settings = {"default": {}}
    for count in (1, 2, 4, 8):
        settings[f"concurrency {count}"] = {"RUNAI_STREAMER_CONCURRENCY": str(count)}
    # Or it would put the bucket's name in front of the endpoint's address, and look that up.
    by_path = {"RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}
    return [
        loader(f"Run:ai Model Streamer ({name})", load, checkpoint.checksums, env=env | by_path)
        for name, env in settings.items()
    ]


@contextmanager
def nginx_hub(bench, kind=NginxHub, **options):
    with bench.scratch() as folder, kind(folder, workers="auto", **options) as server:
        yield server


@contextmanager
def filled_cache(bench, checkpoint):
    """A cache folder that holds the checkpoint, its pinned source, and their environment.

    A pinned source is not looked up at the hub, as a folder given to safetensors is not.
    """
    with bench.scratch() as cache, nginx_hub(bench) as hub:
        source = f"hf://{REPO}@{hub.add(REPO, checkpoint.folder)}"

        def fill():
            import preheat

            preheat.Cache(cache).load(source)

        forked(fill, hub.env)
        yield cache, source, hub.env | {"PREHEAT_CACHE": str(cache)}
