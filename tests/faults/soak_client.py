"""A client of the soak: it reads an order a line, and answers each with what it got."""

import faulthandler
import gc
import hashlib
import json
import os
import signal
import sys
import warnings

import preheat
from preheat._cache import upkeep
from tests.support.slow_disk import SlowDisk


def digest(content):
    """Of a file's bytes, or of a tensor's with its type and shape."""
    if not isinstance(content, bytes):
        content = f"{content.dtype}{content.shape}".encode() + content.tobytes()
    return hashlib.sha256(content).hexdigest()


def pull(cache, source):
    """Another process may evict the folder at any time, but only whole."""
    folder = cache.pull(source)
    try:
        held = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        files = {name: (folder / name).read_bytes() for name in os.listdir(held)}
        return files if os.path.samestat(os.fstat(held), folder.stat()) else None
    except FileNotFoundError:
        return None
    finally:
        os.close(held)


def carry_out(cache, how, source, layers, rows):
    """Tensors or files by name, or None if there is nothing to compare."""
    match how:
        case "load":
            return cache.load(source, layers=layers, framework="numpy")
        case "stream":
            return {n: copied(t) for n, t in cache.stream(source, layers=layers, framework="numpy")}
        case "slices":
            with cache.open(source, "numpy") as model:
                return model.load_slices({name: slice(*span) for name, span in rows.items()})
        case "pull":
            return pull(cache, source)
        case "abandon":
            next(cache.stream(source, layers=layers, framework="numpy"))
        case "remove":
            cache.remove(source)
        case "prune":
            upkeep.prune(cache._core, max_size=1 << 20)
        case "rest":
            gc.collect()
    return None


def answer(order):
    try:
        got = carry_out(preheat.Cache(**order.pop("cache")), **order)
    except preheat.Error as error:
        return {"error": type(error).__name__, "message": str(error)}
    if got is None:
        return {}
    digests = {name: digest(value) for name, value in got.items()}
    for value in got.values():
        if not isinstance(value, bytes):
            value[...] = 1  # which must reach neither the store nor another load
    return {"got": digests}


def copied(tensor):
    """What it holds now. The tensor itself is then written to."""
    copy, tensor[...] = tensor.copy(), 1
    return copy


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    warnings.simplefilter("ignore", preheat.PreheatWarning)
    disk = SlowDisk()
    if "--behind" in sys.argv:
        disk.install().waver()
    for line in sys.stdin:
        result = answer(json.loads(line))
        behind, disk.behind = disk.behind, 0
        print(json.dumps(result | {"behind": behind}), flush=True)
