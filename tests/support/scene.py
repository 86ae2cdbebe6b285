"""What most tests of the cache need: models of known sizes, and ways to look inside a store."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from tests.support import models

MB = 1 << 20
REPO = "org/model"
SOURCE = f"hf://{REPO}"
WEIGHTS = ".safetensors"


@functools.cache
def _stack(layers, size, seed):
    random = np.random.default_rng(seed)
    return {
        f"model.layers.{layer}.weight": random.integers(0, 256, size, np.uint8)
        for layer in range(layers)
    }


def stack(layers=4, size=MB, seed=0):
    """One tensor of `size` bytes a layer, and nothing else."""
    return dict(_stack(layers, size, seed))


def add(hub, tensors, repo=REPO, shards=1, **more):
    """Put the tensors on the hub, and return the pinned source."""
    return f"hf://{repo}@{hub.add(repo, models.checkpoint(tensors, shards) | more)}"


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def disk_use(folder):
    """What `du` says."""
    paths = [Path(folder), *Path(folder).rglob("*")]
    return 512 * sum({(s := path.lstat()).st_ino: s.st_blocks for path in paths}.values())


def data_files(cache):
    """The store's mirrors, largest first."""
    return sorted(cache.path.glob("files/*.data"), key=lambda path: -path.stat().st_size)


def damage(path, offset, *, unseen=False):
    """Flip one byte. If `unseen`, the mtime stays, as it does when a disk rots."""
    before = path.stat()
    path.chmod(0o644)
    with path.open("r+b") as file:
        [byte] = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 0xFF]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if unseen else 10**9)))


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


LOAD = """
import hashlib, json, sys, preheat
tensors = preheat.load(sys.argv[1], framework="numpy", **json.loads(sys.argv[2]))
print(json.dumps({name: hashlib.sha256(t.tobytes()).hexdigest() for name, t in tensors.items()}))
"""


def start_load(source, *, before="", env=None, prefix=(), **options):
    """Load in another process, after the code `before`. Pass the result to `assert_loaded`."""
    command = [*prefix, sys.executable, "-c", before + LOAD, source, json.dumps(options)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | (env or {}), text=True, **pipes)


def assert_loaded(process, tensors):
    import hashlib

    out, err = process.communicate(timeout=150)
    assert process.returncode == 0, err
    assert json.loads(out) == {
        n: hashlib.sha256(t.tobytes()).hexdigest() for n, t in tensors.items()
    }
    return err
