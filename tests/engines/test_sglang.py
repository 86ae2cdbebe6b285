"""SGLang's real loader, with no model of its own: that needs a GPU."""

import hashlib

import pytest

from tests.support import models

pytestmark = pytest.mark.timeout(900)

EXPERT = "model.layers.2.mlp.experts.{}.up_proj.weight"


def with_experts(seed):
    tensors = models.llama_tensors(3, seed=seed)
    weight = tensors["model.layers.2.mlp.up_proj.weight"]
    tensors |= {EXPERT.format(number): weight + number for number in range(4)}
    return models.llama(3) | models.checkpoint(tensors)


def test_its_loader_gets_a_ranks_tensors_and_an_update(hub, minio, results_of):
    files, newer = with_experts(0), with_experts(1)
    hub.add("org/newer", newer)
    name, *loads = results_of("in_sglang", minio.put(files, "tiny"), "org/newer")
    assert name == f"{minio.name}/tiny"
    for got, tensors in zip(loads, map(models.reference, (files, newer)), strict=True):
        own = tensors.keys() - models.layers_of(tensors, [0, 1]).keys()
        own -= {EXPERT.format(0), EXPERT.format(1)}
        assert got == {name: hashlib.sha256(tensors[name].tobytes()).hexdigest() for name in own}
