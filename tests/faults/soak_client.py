"""What the soak has a `Worker` do. Tensors and files come back as digests."""

import ctypes
import gc
import hashlib
import os

import numpy as np

import preheat
from preheat._cache import upkeep
from tests.faults import acts
from tests.faults.fuzz import M_ARENA_MAX
from tests.support.scene import stack
from tests.support.slow_disk import SlowDisk

_disk = SlowDisk()


def slow_disk():
    _disk.install().waver()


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
    return None


def answer(cache, order):
    """What it got, if anything, and how many bytes have been written behind loads meanwhile."""
    got = carry_out(preheat.Cache(**cache), **order)
    behind, _disk.behind = _disk.behind, 0
    return None if got is None else spoilt(got), behind


def spoilt(got):
    """Their digests. Tensors are then written to, which must reach no store and no other load."""
    digests = {name: digest(value) for name, value in got.items()}
    for value in got.values():
        if not isinstance(value, bytes):
            value[...] = 1
    return digests


def copied(tensor):
    """What it holds now. The tensor itself is then written to."""
    copy, tensor[...] = tensor.copy(), 1
    return copy


def trained(step):
    """Tensors that no other step has. One stays as it is, and the others move a little."""
    tensors = stack(4, 70_000)
    for name in list(tensors)[1:]:
        tensors[name] = tensors[name].copy()
        tensors[name][::100] = np.random.default_rng(step).integers(0, 256, 700, np.uint8)
    return tensors


def push(cache, dest, step):
    acts.push(cache, trained(step), dest, keep=3)


def follow(cache, source):
    return spoilt(acts.next_version(cache, source)[1])


def use_one_arena():
    """glibc keeps freed memory at the top of each thread's arena, where it looks like a leak."""
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def rest():
    """Leave only the memory that is in use."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
