import json

import pytest

from tests.support import models


class Zoo:
    """Small models on the stand-in hub, as `hf://org/NAME`: four layers each, all of one size."""

    def __init__(self, hub, folder):
        self.hub, self._folder = hub, folder
        self.files = {}
        for name in "abc":
            self.add(name)
        tensors = self.tensors("a")
        self.size = sum(tensor.nbytes for tensor in tensors.values())
        self.layer_size = sum(t.nbytes for t in models.layers_of(tensors, [0]).values())
        self.disk_size = sum(map(len, self.files["a"].values()))

    def add(self, name, **options):
        self.files[name] = models.llama(**{"width": 128, "seed": ord(name[0])} | options)
        return self.hub.add(f"org/{name}", self.files[name])

    def tensors(self, name):
        return models.reference(self.files[name])

    def sent(self, name):
        """The bytes of weights files that the hub sent."""
        paths = [r for r in self.hub.requests if r.path.endswith(".safetensors")]
        return sum(request.sent for request in paths if f"/org/{name}/" in request.path)

    def plan(self, *entries, **top):
        """An entry is a source, or a dict of a model's keys."""
        path = self._folder / "plan.yaml"
        path.with_suffix(".new").write_text(json.dumps(top | {"models": entries}))
        return path.with_suffix(".new").replace(path)


@pytest.fixture
def zoo(hub, tmp_path):
    return Zoo(hub, tmp_path)
