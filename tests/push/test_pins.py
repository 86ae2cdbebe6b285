"""A pinned source in a bucket that was not pushed to."""

import pytest

import preheat
from preheat._cache import core_of
from preheat._manifest import fingerprint
from preheat._origins import parse_source
from preheat._transfer import CallContext
from tests.push.helpers import new_node, pulled, version
from tests.support import models
from tests.support.models import assert_same


def pin(source):
    with new_node().open(source) as model:
        return model.source


def test_it_outlives_hash_and_unrelated_files(minio, tmp_path, run):
    run("hash", folder := version(tmp_path))  # these manifests are unbound, and will be replaced
    source = minio.put(models.read(folder) | {"train.log": b"step 1"}, "m")
    pinned, node = pin(source), new_node()
    node.load(pinned, layers=0, framework="numpy")
    run("hash", source)
    other = models.safetensors_bytes(models.llama_tensors(1))
    minio.put({"train.log": b"step 2", "scores.json": b"{}", "other.safetensors": other}, "m")
    assert pin(source) != pinned
    for cache in (node, new_node()):
        assert_same(cache.load(pinned, framework="numpy"), models.reference(folder))
        assert not (cache.pull(pinned) / "other.safetensors").exists()


def test_so_does_the_fingerprint_of_all_files_that_earlier_releases_gave(minio, run):
    source = minio.put(files := version() | {"README.md": b"A model"}, "m")
    core, parsed = core_of(), parse_source(source)
    snapshot = core.discover(parsed, core.origin(parsed), CallContext())
    pinned = f"{source}@{fingerprint(snapshot.files)}"
    assert pinned != pin(source)
    run("hash", source)
    minio.put({"notes.txt": b"later"}, "m")
    assert pulled(pinned) == files


@pytest.mark.parametrize(
    "path", ["config.json", "merges.txt", "optimizer.pt", "model-00002-of-00002.safetensors"]
)
def test_a_change_to_the_model_breaks_it(path, minio):
    source = minio.put(files := version() | {"merges.txt": b"a b", "optimizer.pt": b"1"}, "m")
    pinned = pin(source)
    minio.put({path: files[path][:-1] + b" "}, "m")
    with pytest.raises(preheat.ChangedError):
        pulled(pinned)
