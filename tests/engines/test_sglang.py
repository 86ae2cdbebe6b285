"""SGLang's real loader, with no model of its own: that needs a GPU."""

import hashlib

import pytest

from tests.support import models

pytestmark = pytest.mark.timeout(900)


def test_its_loader_gets_a_ranks_tensors_and_an_update(hub, minio, results_of):
    files, newer = models.llama(3), models.llama(3, seed=1)
    hub.add("org/newer", newer)
    name, *loads = results_of("in_sglang", minio.put(files, "tiny"), "org/newer")
    assert name == f"{minio.name}/tiny"
    for got, tensors in zip(loads, map(models.reference, (files, newer)), strict=True):
        own = tensors.keys() - models.layers_of(tensors, [0, 1]).keys()
        assert got == {name: hashlib.sha256(tensors[name].tobytes()).hexdigest() for name in own}
