import errno
import json
import os

import numpy as np
import pytest
import safetensors

import preheat
from preheat._transfer import FileBytes
from tests.files.helpers import REPO, SOURCE, flipped, load, size_of
from tests.support import faults, models
from tests.support.scene import damage

FILES = models.llama(shards=2) | {"empty.txt": b"", "sub/notes.md": b"notes"}
TENSORS = models.reference(FILES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


UNWRITABLE = pytest.param("unwritable", marks=pytest.mark.filterwarnings("ignore:The cache in"))


@pytest.fixture(params=["disk", "memory", "small budget", UNWRITABLE])
def any_cache(request, hub, tmp_path, small_windows):
    (tmp_path / "file").touch()
    options = {
        "memory": {"store": preheat.MemoryStore()},
        "small budget": {"max_size": size_of(TENSORS) // 5},
        "unwritable": {"path": tmp_path / "file" / "cache"},
    }
    return preheat.Cache(**options.get(request.param, {}))


def test_gives_the_original_files_from_every_store(hub, any_cache, out):
    hub.add(REPO, FILES)
    assert any_cache.export(SOURCE, out) == out
    assert models.read(out) == FILES
    assert hub.sent(".safetensors") < 1.05 * size_of(TENSORS)
    assert not [name for name in os.listdir(out) if name.startswith(".")]


def test_a_selection_is_a_safetensors_model_from_every_store(hub, any_cache, out):
    hub.add(REPO, FILES)
    any_cache.export(SOURCE, out, layers=[1, 3])
    wanted = models.layers_of(TENSORS, [1, 3])
    with safetensors.safe_open(out / "model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}
        models.assert_same({name: file.get_tensor(name) for name in list(file.keys())}, wanted)
    assert (out / "config.json").read_bytes() == FILES["config.json"]
    assert not (out / "model.safetensors.index.json").exists()
    assert hub.sent(".safetensors") < 1.05 * size_of(wanted)


def test_a_wrong_byte_on_the_way_is_fetched_again(hub, any_cache, out):
    hub.add(REPO, FILES)
    rule = hub.fail(faults.flip(), path="*-00001-*", at=50_000)
    any_cache.export(SOURCE, out)
    assert rule.hits == 1
    assert models.read(out) == FILES


def test_a_file_that_is_always_wrong_leaves_nothing(hub, any_cache, out):
    hub.add(REPO, FILES)
    hub.fail(faults.flip(), path="*-00002-*", at=50_000, times=None)
    with pytest.raises(preheat.IntegrityError, match="00002"):
        any_cache.export(SOURCE, out)
    assert not out.exists() or not os.listdir(out)


def test_a_copy_is_independent_of_the_cache(hub, cache, out):
    hub.add(REPO, FILES)
    cache.export(SOURCE, out)
    for path in out.glob("*.safetensors"):
        path.write_bytes(b"edited")
    hub.reset()
    models.assert_same(load(SOURCE, verify=True), TENSORS)
    assert hub.sent(".safetensors") == 0


def test_copies_where_the_kernel_cannot(hub, cache, out, monkeypatch):
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    hub.add(REPO, FILES)
    assert models.read(cache.export(SOURCE, out)) == FILES


def test_links_are_read_only_and_outlive_the_cached_model(hub, cache, out):
    hub.add(REPO, FILES)
    cache.export(SOURCE, out, link=True)
    cache.export(SOURCE, out, link=True)
    pulled = cache.pull(SOURCE)
    for path in out.glob("*.safetensors"):
        assert path.samefile(pulled / path.name)
        assert not path.stat().st_mode & 0o222
    cache.remove(SOURCE)
    assert models.read(out) == FILES


def test_what_cannot_be_linked_is_refused(hub, cache, out, monkeypatch):
    hub.add(REPO, FILES)
    with pytest.raises(preheat.UsageError, match="selection"):
        cache.export(SOURCE, out, layers=0, link=True)
    with pytest.raises(preheat.UsageError, match="disk store"):
        preheat.Cache(store=preheat.MemoryStore()).export(SOURCE, out, link=True)
    with pytest.raises(preheat.NoSpaceError, match="PREHEAT_MAX_SIZE"):
        preheat.Cache(max_size="200kB").export(SOURCE, out, link=True)
    cache.pull(SOURCE)

    def across_disks(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", across_disks)
    with pytest.raises(preheat.Error, match="another file system"):
        cache.export(SOURCE, out, link=True)


@pytest.mark.parametrize("theirs", [b"short", flipped(FILES["config.json"])], ids=["size", "bytes"])
def test_a_different_file_is_replaced_only_when_asked(hub, run, out, theirs):
    hub.add(REPO, FILES)
    models.write({"config.json": theirs}, out)
    assert "config.json is there already" in run("export", SOURCE, out, code=1).err
    assert models.read(out) == {"config.json": theirs}
    assert run("export", SOURCE, out, "--force").out == f"{out}\n"
    assert run("export", SOURCE, out, "--json").json["fetched"] == 0
    assert models.read(out) == FILES


def test_other_weights_in_the_folder_are_named(hub, run, out):
    hub.add(REPO, FILES)
    run("export", SOURCE, out)
    assert "also holds other weights" in run("export", SOURCE, out, "--layers", "0").err


def test_a_selection_aligns_its_tensors_and_may_be_one_file(run, tmp_path):
    tensors = {"a": np.arange(3, dtype="u1"), "b": np.ones(2, "f4"), "c": np.zeros((0, 4), "f2")}
    folder = models.write(models.checkpoint(tensors), tmp_path / "in")
    run("export", folder, tmp_path / "out" / "part.safetensors", "--names", "*")
    [(name, data)] = models.read(tmp_path / "out").items()
    assert name == "part.safetensors"
    assert data.endswith(tensors["b"].tobytes() + tensors["a"].tobytes())
    models.assert_same(models.reference({name: data}), tensors)


def test_the_order_of_an_index_does_not_change_what_is_written(cache, tmp_path):
    index = json.loads(FILES["model.safetensors.index.json"])
    index["weight_map"] = dict(reversed(index["weight_map"].items()))
    edited = FILES | {"model.safetensors.index.json": json.dumps(index).encode()}
    first, second = (
        models.read(cache.export(models.write(files, tmp_path / n), tmp_path / f"{n}2", layers=1))
        for n, files in (("a", FILES), ("b", edited))
    )
    assert first == second


def test_a_selection_of_gguf_or_mlc_becomes_safetensors(hub, cache, tmp_path):
    gguf = models.gguf_llama(quant="F16", split=2)
    for name, files, tensors in (
        ("gguf", gguf, models.reference(gguf)),
        ("mlc", models.mlc_files(TENSORS), TENSORS),
    ):
        hub.add(f"org/{name}", files)
        folder = cache.export(f"hf://org/{name}", tmp_path / name, layers=2)
        models.assert_same(models.reference(folder), models.layers_of(tensors, [2]))
        assert models.read(cache.export(f"hf://org/{name}", tmp_path / f"{name}-all")) == files


def test_quantised_tensors_are_refused_before_they_are_fetched(hub, cache, out):
    hub.add(REPO, models.gguf_llama())
    with pytest.raises(preheat.FormatError, match="Q8_0, which safetensors cannot hold"):
        cache.export(SOURCE, out, layers=0)
    assert not out.exists()


def test_a_bad_destination_is_named(hub, run, tmp_path):
    hub.add(REPO, FILES)
    (tmp_path / "file").touch()
    assert "is a file" in run("export", SOURCE, tmp_path / "file", code=2).err
    assert "Cannot write to" in run("export", SOURCE, tmp_path / "file" / "sub", code=1).err
    assert "local folder" in run("export", SOURCE, "s3://bucket/x", code=2).err


@pytest.mark.parametrize("dest", ["m", "m/model.safetensors"])
def test_a_selection_never_replaces_its_own_source(run, tmp_path, dest):
    folder = models.write(files := models.llama(), tmp_path / "m")
    done = run("export", folder, tmp_path / dest, "--layers", 0, "--force", code=2)
    assert "source's own" in done.err
    assert models.read(folder) == files


def test_one_file_is_replaced_only_when_asked(run, tmp_path):
    folder, one = models.write(models.llama(), tmp_path / "m"), tmp_path / "one.safetensors"
    run("export", folder, one, "--layers", 0)
    assert "--force" in run("export", folder, one, "--layers", 1, code=1).err
    run("export", folder, one, "--layers", 1, "--force")
    models.assert_same(load(one), load(folder, layers=1))


@pytest.mark.parametrize("link", [False, True])
def test_a_file_name_gets_a_file_and_not_a_folder(hub, cache, tmp_path, link):
    hub.add(REPO, files := models.gguf_llama() | {"README.md": b"A model."})
    assert cache.export(SOURCE, tmp_path / "a.gguf", link=link).read_bytes() == files["model.gguf"]


def test_shards_are_joined_in_one_file_but_never_in_a_gguf(cache, tmp_path):
    folder = models.write(models.llama(shards=3), tmp_path / "m")
    models.assert_same(load(cache.export(folder, tmp_path / "all.safetensors")), load(folder))
    with pytest.raises(preheat.UsageError, match="exported only whole"):
        cache.export(folder, tmp_path / "all.gguf")


def test_one_file_is_exported_without_fetching_its_neighbours(hub, run, tmp_path):
    files = models.gguf_llama()
    hub.add(REPO, files | {"mmproj-F16.gguf": flipped(files["model.gguf"])})
    run("export", SOURCE, tmp_path / "one.gguf")
    assert (tmp_path / "one.gguf").read_bytes() == files["model.gguf"]
    assert hub.sent("mmproj-F16.gguf") == 0


@pytest.mark.parametrize("path", [5, b"out", "a\0.safetensors", "\ud800.safetensors"])
def test_what_is_no_path_is_refused(hub, cache, path):
    hub.add(REPO, FILES)
    with pytest.raises(preheat.UsageError, match="destination"):
        cache.export(SOURCE, path)
    with pytest.raises(preheat.UsageError, match="cache's path"):
        preheat.Cache(path)


def test_python_replaces_a_file_only_with_force(cache, tmp_path, out):
    folder = models.write(FILES, tmp_path / "m")
    models.write({"config.json": b"theirs"}, out)
    with pytest.raises(preheat.Error, match="force=True"):
        cache.export(folder, out)
    assert models.read(out) == {"config.json": b"theirs"}
    cache.export(folder, out, force=True)
    assert models.read(out) == FILES


@pytest.mark.parametrize(
    "change",
    [lambda path: damage(path, 50_000), lambda path: os.truncate(path, 100), os.unlink],
    ids=["rewritten", "cut short", "removed"],
)
@pytest.mark.parametrize("how", ["python", "export", "export --layers 1", "split"])
def test_a_local_file_that_changes_under_the_copy_leaves_no_output(
    cache, run, tmp_path, out, monkeypatch, change, how
):
    folder, copy = models.write(models.llama(), tmp_path / "m"), FileBytes.copy_to
    weights = folder / "model.safetensors"
    pending = [change]

    def change_and_copy(mirror, *rest):
        if pending and mirror.size == weights.stat().st_size:
            pending.pop()(weights)
        copy(mirror, *rest)

    monkeypatch.setattr(FileBytes, "copy_to", change_and_copy)
    if how == "python":
        with pytest.raises(preheat.ChangedError, match="while it was being copied"):
            cache.export(folder, out)
    else:
        assert f"{weights} was changed" in run(*how.split(), folder, out, code=1).err
    assert os.listdir(out) == []
