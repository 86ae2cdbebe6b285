"""A key names bytes, so a listing that gives it another size is wrong. It costs no cached file."""

import contextlib
import os
from pathlib import Path

import huggingface_hub
import pytest

import preheat
from preheat._manifest import Block, Level
from preheat._store import DiskStore
from tests.support import models
from tests.support.models import assert_same
from tests.support.scene import REPO, SOURCE, stack

KEY = "0" * 32


def test_a_blob_that_was_cut_short_does_not_cost_another_model_its_file(hub):
    files = models.checkpoint(stack())
    hub.add(REPO, files)
    hub.add("org/twin", files)
    preheat.Cache().pull(SOURCE)
    folder = Path(huggingface_hub.snapshot_download("org/twin"))
    os.truncate(folder / "model.safetensors", 1000)
    hub.down()
    with pytest.raises(preheat.Error):
        preheat.Cache(offline=True).load("hf://org/twin", framework="numpy")
    assert_same(preheat.Cache(offline=True).load(SOURCE, framework="numpy"), stack())


@pytest.mark.parametrize("level", [Level.FIRST_USE, Level.FILE])
def test_an_entry_gives_way_to_another_size_only_if_no_hash_has_confirmed_it(tmp_path, level):
    store = DiskStore(tmp_path)
    with contextlib.closing(store.hold(KEY, 4, create=True)) as mirror:
        mirror.begin()
        mirror.put([Block(0, 4, bytes(32), level)], b"data")
    other = store.hold(KEY, 5, create=True)
    assert (other is None) == (store.peek(KEY, 4) is not None) == (level is Level.FILE)
