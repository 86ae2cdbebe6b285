"""GGUF and MLC, from an origin to tensors."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest

import preheat
from tests.files.helpers import MANIFEST, REPO, SOURCE, flipped, hashed, load, size_of
from tests.support import faults, models

TENSORS = models.llama_tensors()


def assert_selections(source, tensors):
    models.assert_same(load(source, layers=[1, 3]), models.layers_of(tensors, [1, 3]))
    norms = {name: tensor for name, tensor in tensors.items() if "norm" in name}
    models.assert_same(load(source, names="*norm*"), norms)
    first, last = (load(source, stage=(rank, 2)) for rank in range(2))
    assert first.keys().isdisjoint(last)
    models.assert_same(first | last, tensors)
    models.assert_same(dict(preheat.stream(source, framework="numpy")), tensors)


@pytest.mark.parametrize("quant", ["F16", "Q4_0"])
@pytest.mark.parametrize(("split", "alignment"), [(1, 8), (3, None), (3, 4096)])
def test_gguf_loads_as_the_gguf_package_reads_it(hub, quant, split, alignment):
    hub.add(REPO, files := models.gguf_llama(quant=quant, split=split, alignment=alignment))
    assert_selections(SOURCE, models.reference(files))
    assert hub.sent(".gguf") < 1.1 * sum(map(len, files.values()))


def test_gguf_version_2(hub):
    data = models.gguf_llama()["model.gguf"]
    hub.add(REPO, files := {"model.gguf": data[:4] + b"\2" + data[5:]})
    models.assert_same(load(SOURCE), models.reference(files))


def test_a_split_gguf_is_named_by_any_part(nginx):
    url = nginx.put(files := models.gguf_llama(split=3))
    assert_selections(f"{url}/model-00002-of-00003.gguf", models.reference(files))
    (nginx.root / "model-00003-of-00003.gguf").unlink()
    with pytest.raises(preheat.NotFoundError, match="00003-of-00003"):
        load(f"{url}/model-00001-of-00003.gguf")


def test_a_quantisation_is_picked_by_name(hub, run, tmp_path):
    path, rows = (
        tmp_path / "m.gguf",
        np.random.default_rng(0).integers(256, size=(3, 288), dtype="u1"),
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("blk.0.ffn_up.weight", rows, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    others = models.gguf_llama(name="m-Q4_K_S") | models.gguf_llama(name="m-Q8_0", split=2)
    hub.add(REPO, others | {"m-Q4_K_M.gguf": path})
    with pytest.raises(preheat.UsageError, match=f"{SOURCE}.*:Q4_K_M"):
        load(SOURCE)
    models.assert_same(load(f"{SOURCE}:q4_k_m"), {"blk.0.ffn_up.weight": rows})
    assert run("inspect", f"{SOURCE}:Q4_K_M", "--json").json["dtypes"] == {"Q4_K": rows.size}
    assert {request.file for request in hub.requests} - {None} == {"m-Q4_K_M.gguf"}


@pytest.mark.parametrize("manifest", ["tensor-cache.json", "ndarray-cache.json"])
@pytest.mark.parametrize("bf16", [False, True])
def test_mlc_loads_under_either_name(nginx, manifest, bf16):
    source = nginx.put(models.mlc_files(TENSORS, 3, manifest=manifest, bf16=bf16))
    dtype = ml_dtypes.bfloat16 if bf16 else np.float32
    assert_selections(source, {name: tensor.astype(dtype) for name, tensor in TENSORS.items()})
    assert nginx.sent(".bin") <= size_of(TENSORS) + 100


def test_mlc_is_checked_by_its_md5(hub, run, tmp_path):
    hub.add(REPO, files := models.mlc_files(TENSORS))
    rule = hub.fail(faults.flip(), path="*_1.bin", at=5000)
    models.assert_same(load(source := hub.plain_url(REPO)), TENSORS)
    assert rule.hits == 1
    assert run("verify", source, "--json").json[0]["level"] == "file"
    damaged = files | {"params_shard_1.bin": flipped(files["params_shard_1.bin"])}
    hub.add("org/damaged", damaged)
    for source in (hub.plain_url("org/damaged"), models.write(damaged, tmp_path / "m")):
        with pytest.raises(preheat.IntegrityError, match=r"params_shard_1\.bin has the MD5"):
            load(source)
        assert "MD5" in run("export", source, tmp_path / "out", code=1).err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_and_a_manifest_that_an_editor_saved(hub, run, tmp_path, encoding):
    files = hashed(run, models.checkpoint(TENSORS, 2), tmp_path / "m")
    for path in files:
        if path.endswith((MANIFEST, ".index.json")):
            text = json.dumps(json.loads(files[path]), indent=2).replace("\n", "\r\n")
            files[path] = text.encode(encoding)
    hub.add(REPO, files)
    models.assert_same(load(SOURCE, layers=0), models.layers_of(TENSORS, [0]))
    assert run("inspect", SOURCE, "--json").json["level"] == "published"
