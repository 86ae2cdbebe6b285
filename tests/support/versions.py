"""Weights that compress as real ones do, and later versions of them."""

import itertools

import ml_dtypes
import numpy as np

from tests.support import models

_seeds = itertools.count(5000)


def trained(layers=4, width=256, dtype=ml_dtypes.bfloat16):
    """A Llama's tensors that no other test has: 5.5 MB, as it comes."""
    random = np.random.default_rng(next(_seeds))
    return {
        name: (random.standard_normal(shape, np.float32) * 0.02).astype(dtype)
        for name, shape in models.llama_shapes(layers, width).items()
    }


def stepped(tensors, share=0.01):
    """After a step of training: this share of the 16-bit values has moved to a neighbour."""
    random, moved = np.random.default_rng(next(_seeds)), {}
    for name, tensor in tensors.items():
        steps = random.choice(np.array([-1, 1], np.int16), tensor.shape)
        steps *= random.random(tensor.shape) < share
        moved[name] = (tensor.view(np.int16) + steps).view(tensor.dtype)
    return moved


def with_lora(tensors, rank=16, strength=0.05):
    """A LoRA merged into q and v. Its update has `strength` times the weights' own spread."""
    random, merged = np.random.default_rng(next(_seeds)), dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.weight", "v_proj.weight")):
            weights, (rows, columns) = tensor.astype(np.float32), tensor.shape
            update = random.standard_normal((rows, rank)) @ random.standard_normal((rank, columns))
            update *= strength * weights.std() / update.std()
            merged[name] = (weights + update).astype(tensor.dtype)
    return merged
