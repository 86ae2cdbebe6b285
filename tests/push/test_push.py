"""What holds for every kind of destination."""

import os

import numpy as np
import pytest

import preheat
from tests.push.helpers import listed, new_node, pulled, to, version
from tests.server.helpers import together
from tests.support import models
from tests.support.models import assert_same


@to("server", "folder", "minio", "gcs", "azure")
def test_loads_follow_the_newest_and_pins_stay(dest, tmp_path, run):
    first, second = version(tmp_path), version(tmp_path)
    follower = new_node()
    old = run("push", first, dest).out.strip()
    assert_same(follower.load(dest, framework="numpy"), models.reference(first))
    new = preheat.push(second, dest)
    assert old != new
    assert_same(follower.load(dest, framework="numpy"), models.reference(second))
    assert pulled(dest) == pulled(new) == models.read(second)
    assert pulled(old) == models.read(first)
    with follower.open(dest) as model:
        assert model.source == new


@to("server", "minio")
def test_a_load_of_one_layer_is_checked_block_by_block(dest, tmp_path):
    preheat.push(version(tmp_path), dest)
    (node := new_node()).load(dest, layers=1, framework="numpy")
    assert [result.level for result in node.verify()] == [
        "file" if "preheat:" in dest else "published"
    ]


@to("server", "folder", "minio", "gcs", "azure")
def test_tags_keep_and_rollback(dest, tmp_path, run):
    folders = [version(tmp_path) for _ in range(5)]
    tagged = preheat.push(folders[0], dest, tag="v1.0")
    pins = [preheat.push(folder, dest, keep=2) for folder in folders[1:]]
    assert listed(dest) == [pins[3], pins[2], tagged]
    assert pulled(f"{dest}@v1.0") == models.read(folders[0])
    with pytest.raises(preheat.NotFoundError, match="no revision"):
        pulled(pins[0])
    with pytest.raises(preheat.NotFoundError):
        pulled(f"{dest}@v2")

    rollback = run("push", pins[2], dest, "--json").json
    assert rollback["source"] == pins[2]
    assert rollback["sent"] < 3000 < rollback["size"] / 100
    assert pulled(dest) == models.read(folders[3])
    assert preheat.push(f"{dest}@v1.0", dest, keep=1) == tagged
    [row] = run("ls", dest, "--remote", "--json").json
    assert (row["source"], row["current"], row["tags"]) == (tagged, True, ["v1.0"])
    assert {tagged, "(current)", "v1.0"} <= set(run("ls", dest, "--remote").out.split())

    moved = preheat.push(folders[1], dest, tag="v1.0", keep=1)
    assert listed(dest) == [moved]
    assert pulled(f"{dest}@v1.0") == models.read(folders[1])


@to()
def test_training_state_is_left_out_unless_asked_for(dest, tmp_path, run):
    state = {"optimizer.pt": os.urandom(5000), "rng_state_0.pth": b"x"}
    folder = models.write((files := version()) | state | {"empty.txt": b""}, tmp_path / "m")
    assert "optimizer.pt" in run("push", folder, dest).err
    assert pulled(dest, all=True) == files | {"empty.txt": b""}
    whole = preheat.push(folder, dest, all=True)
    assert pulled(dest, all=True) == models.read(folder)
    preheat.push(version(tmp_path), dest)
    assert preheat.push(whole, dest) == whole


@to()
@pytest.mark.filterwarnings("ignore:Going to the origin")  # the server may not fetch it
def test_a_file_and_other_sources(dest, tmp_path, minio):
    files = models.gguf_llama(alignment=256)
    preheat.push(models.write(files, tmp_path / "gguf") / "model.gguf", dest)
    assert pulled(dest) == files
    mlc = models.mlc_files(models.llama_tensors(2))
    preheat.push(models.write(mlc, tmp_path / "mlc"), dest)
    assert_same(new_node().load(dest, layers=1), preheat.load(tmp_path / "mlc", layers=1))
    files = version()
    preheat.push(minio.put({f"inner/{path}": data for path, data in files.items()}, "m"), dest)
    assert pulled(dest) == files
    new_node(max_size="150kB").push(minio.put(files := version(), "large"), dest)
    assert pulled(dest) == files


def test_from_the_hub(hub, tmp_path):
    hub.add("org/m", {"README.md": b"outside"} | {f"a/{k}": v for k, v in version().items()})
    preheat.push("hf://org/m/a", tmp_path / "m")
    assert pulled(tmp_path / "m") == pulled("hf://org/m/a")


@to()
def test_pushes_at_once_leave_one_whole_winner(dest, tmp_path):
    folders = [version(tmp_path) for _ in range(3)]
    for keep in (None, 1, 1):
        pins = together(lambda it: new_node().push(it, dest, keep=keep), folders * 2)  # noqa: B023
        assert pulled(dest) == models.read(folders[pins.index(listed(dest)[0]) % 3])


@to()
def test_a_source_that_fails_its_own_hashes_is_not_given_new_ones(dest, tmp_path, run):
    run("hash", folder := version(tmp_path))
    good = preheat.push(folder, dest)
    shard = next(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(preheat.IntegrityError):
        preheat.push(folder, dest)
    assert listed(dest) == [good]


@to()
def test_tensors_that_change_during_a_push_are_refused(dest, monkeypatch):
    from preheat._cache.files.pushing.tensors import TensorPayload

    good, weights = preheat.push({"w": np.zeros(5000)}, dest), np.random.default_rng().random(5000)
    real = TensorPayload.opened

    def opened(*arguments):
        weights[0] += 1
        return real(*arguments)

    monkeypatch.setattr(TensorPayload, "opened", opened)
    with pytest.raises(preheat.Error, match="changed while"):
        preheat.push({"w": weights}, dest)
    assert listed(dest) == [good]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["hf://org/name"], "cannot be pushed to"),
        (["preheat://org/name@v1"], "--tag"),
        (["s3://bucket/name@v1"], "--tag"),
        (["preheat://org/name/file"], "name alone"),
        (["out", "--tag", "main"], "Cannot use the tag"),
        (["out", "--tag", "../x"], "Cannot use the tag"),
        (["out", "--keep", "0"], "Cannot keep"),
    ],
)
def test_wrong_usage_writes_nothing(arguments, says, tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert says in run("push", version(tmp_path), *arguments, code=2).err
    assert not (tmp_path / "out").exists()


@to()
def test_listing_what_was_never_pushed(dest, run):
    assert "Nothing has been pushed" in run("ls", dest, "--remote", code=1).err
