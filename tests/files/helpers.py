import json

import preheat
from tests.support import models

REPO, SOURCE = "org/name", "hf://org/name"
MANIFEST = ".preheat.json"


def load(source, cache=None, **options):
    return (cache or preheat).load(source, framework="numpy", **options)


def hashed(run, files, folder):
    """The files, and the manifests that `preheat hash` writes for them."""
    run("hash", models.write(files, folder))
    return models.read(folder)


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def offset_of(data, name):
    """Where a tensor starts in a safetensors file."""
    length = int.from_bytes(data[:8], "little")
    return 8 + length + json.loads(data[8 : 8 + length])[name]["data_offsets"][0]


def flipped(data, at=-1):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)
