"""`verify` holds a folder to the files that it was given."""

import preheat
from tests.support import models
from tests.support.scene import REPO, SOURCE


def test_verify_neither_misses_nor_fetches_what_was_excluded(hub, cache):
    kept = {"vae.pth": b"vae", "pytorch_model.bin": b"copy"}
    hub.add(REPO, models.checkpoint(models.llama_tensors()) | kept)
    folder = cache.pull(SOURCE, include="*.bin", exclude="*.safetensors")
    preheat.load(SOURCE, layers=0, framework="numpy")
    assert [result.damaged for result in cache.verify()] == [{}]
    (folder / "pytorch_model.bin").unlink()
    [result] = cache.verify(repair=True)
    assert (list(result.damaged), result.ok) == (["pytorch_model.bin"], True)
    assert models.read(folder) == kept
