"""Checkpoints of random bf16 weights in four shards, each written once a run."""

import json
import math
import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from tests.support.models import deal, llama_shapes

SHARDS = 4
GIGABYTE = 1e9
WRITE_SIZE = 16 << 20  # small writes make later mmaps slower, which would hold the peers back


@dataclass(frozen=True, eq=False)
class Checkpoint:
    folder: Path
    shards: list[Path]
    checksums: dict[str, int]
    """Of each tensor's bytes, taken as they were made."""

    @property
    def size(self):
        return sum(shard.stat().st_size for shard in self.shards)

    @property
    def label(self):
        return f"{self.size / GIGABYTE:.2f} GB, {len(self.checksums):,} tensors"


@cache
def dense(bench, times=1, name="dense"):
    """A Llama of 201 tensors and 1 GB. With `times`, each tensor is that much larger."""
    layers, vocab = 22, 8  # the vocabulary, in widths
    elements = GIGABYTE * bench.scale / 2
    width = 8 * math.ceil(math.sqrt(elements / (10 * layers + 2 * vocab)) / 8)
    shapes = llama_shapes(layers, width, vocab=vocab * width)
    shapes = {key: (rows * times, *rest) for key, (rows, *rest) in shapes.items()}
    return write(bench.folder / f"{name}-{times}", shapes, layers)


@cache
def experts(bench, count, tensor_size):
    """A mixture of experts in 50 layers, with `count` tensors of `tensor_size` bytes."""
    layers, parts = 50, ("gate", "up", "down")
    each = max(round(count * bench.scale / layers), 1)
    shapes = {
        f"model.layers.{layer}.mlp.experts.{i // 3}.{parts[i % 3]}_proj.weight": (
            math.ceil(tensor_size / 128),
            64,
        )
        for layer in range(layers)
        for i in range(each)
    }
    return write(bench.folder / f"experts-{count}-{tensor_size}", shapes, layers)


def many_small(bench):
    """1 GB in 20,000 tensors."""
    return experts(bench, 20_000, GIGABYTE / 20_000)


def write(folder, shapes, layers):
    """A tensor at a time, so that a checkpoint may be larger than memory."""
    folder.mkdir()
    random = np.random.SFC64(list(folder.name.encode()))
    shards, checksums, weight_map, total = [], {}, {}, 0
    for number, part in enumerate(deal(shapes, SHARDS), 1):
        header, offset = {"__metadata__": {"format": "pt"}}, 0
        for name, shape in part.items():
            end = offset + 2 * math.prod(shape)
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, end]}
            offset = end
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        shards.append(folder / f"model-{number:05}-of-{SHARDS:05}.safetensors")
        with shards[-1].open("wb", buffering=WRITE_SIZE) as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for name, shape in part.items():
                data = random.random_raw(math.prod(shape) // 4)
                checksums[name] = xxh3_64_intdigest(data)
                file.write(data)
        weight_map |= dict.fromkeys(part, shards[-1].name)
        total += offset
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    config = {"model_type": "llama", "num_hidden_layers": layers, "tie_word_embeddings": False}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(folder, shards, checksums)
