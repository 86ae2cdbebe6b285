"""An import or an upload stays until an origin is seen to have it, or it is removed by name."""

import errno
import os
import shutil
import warnings
from pathlib import Path

import platformdirs
import pytest

import preheat
from tests.files.conftest import run
from tests.server.test_api import call, stage
from tests.support import models
from tests.support.models import assert_same
from tests.support.preheat_server import PreheatServer
from tests.support.scene import MB, REPO, SOURCE, WEIGHTS, add, disk_use, stack

__all__ = ["run"]
FILES = models.checkpoint(stack(), 2) | {"config.json": b"{}"}


@pytest.fixture
def brought(tmp_path):
    return models.write(FILES, tmp_path / "brought")


def load(source=SOURCE, **options):
    return preheat.Cache(**options).load(source, framework="numpy")


def squeeze(run):
    run("prune", "--older-than", "0s", "--max-size", "0")
    return preheat.Cache(offline=True).list()


def test_an_import_outlives_a_budget_and_prune(hub, run, brought):
    run("import", brought, "--as", SOURCE)
    other = add(hub, stack(seed=1), "org/other")
    assert_same(load(other, max_size=6 * MB), stack(seed=1))
    with pytest.raises(preheat.NoSpaceError, match="imported"):
        preheat.Cache(max_size=6 * MB).pull(other)
    assert len(squeeze(run)) == 1
    assert_same(load(offline=True), stack())
    run("rm", SOURCE, "--yes")
    assert preheat.Cache().list() == []


@pytest.mark.parametrize("pulled", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
def test_an_import_may_go_once_its_origin_has_it(hub, run, brought, pulled, pinned):
    commit = hub.add(REPO, FILES)
    run("import", brought, "--as", source := f"{SOURCE}@{commit}" if pinned else SOURCE)
    if pulled:
        preheat.Cache(offline=True).pull(source)
    load()
    assert hub.sent(WEIGHTS) == 0
    assert squeeze(run) == []


@pytest.mark.parametrize("case", ["plain", "as its commit", "cached before", "config"])
def test_an_import_that_differs_from_its_origin_stays(hub, run, brought, case):
    theirs = FILES | ({"config.json": b"[]"} if case == "config" else {})
    theirs |= {} if case == "config" else models.checkpoint(stack(seed=1), 2)
    commit = hub.add(REPO, theirs)
    if case == "cached before":
        preheat.pull(SOURCE)
    run("import", brought, "--as", f"{SOURCE}@{commit}" if case == "as its commit" else SOURCE)
    with pytest.warns(preheat.PreheatWarning):
        assert models.read(preheat.pull(SOURCE)) == theirs
    [model] = squeeze(run)
    assert models.read(preheat.Cache(offline=True).pull(f"{SOURCE}@{model.revision}")) == FILES


@pytest.mark.parametrize("kind", ["models", "snapshots"])
def test_an_imports_files_outlive_damage_to_its_records(hub, run, brought, cache, kind):
    run("import", brought, "--as", SOURCE)
    [record] = cache.path.glob(f"records/{kind}/*")
    sound = record.read_bytes()
    record.write_bytes(b"damaged")
    load(add(hub, stack(seed=1), "org/other"), max_size=5 * MB)
    squeeze(run)
    record.write_bytes(sound)
    assert_same(load(offline=True), stack())


@pytest.fixture
def default_folder(monkeypatch):
    monkeypatch.delenv("PREHEAT_CACHE")
    return Path(platformdirs.user_cache_dir("preheat"))


@pytest.fixture(params=[True, False], ids=["one disk", "two disks"])
def same_disk(request, monkeypatch):
    data, real = Path(platformdirs.user_data_dir("preheat")), os.link

    def link(source, target):
        if (data in Path(source).parents) != (data in Path(target).parents):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(source, target)

    if not request.param:
        monkeypatch.setattr(os, "link", link)
    return request.param


def test_an_import_outlives_its_container(run, brought, default_folder, same_disk):
    data = Path(platformdirs.user_data_dir("preheat"))
    run("import", brought, "--as", SOURCE)
    [model], size = preheat.Cache().list(), sum(map(len, FILES.values()))
    assert round(model.size / size) == (1 if same_disk else 2)
    for _ in range(2):
        shutil.rmtree(data)
        assert_same(load(offline=True), stack())
        assert models.read(preheat.Cache(offline=True).pull(SOURCE)) == FILES
        assert disk_use(data) < MB  # a new container is not filled with it
    run("prune")
    shutil.rmtree(default_folder)
    assert_same(load(offline=True), stack())
    run("prune")
    shutil.rmtree(data)
    assert_same(load(offline=True), stack())
    run("rm", SOURCE, "--yes")
    assert disk_use(default_folder) < MB


def test_damage_to_an_import_is_not_hidden_by_its_twin(run, brought, default_folder, same_disk):
    data = Path(platformdirs.user_data_dir("preheat"))
    run("import", brought, "--as", SOURCE)
    path = max(data.rglob("*.data"), key=lambda path: path.stat().st_size)
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"bit rot!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not preheat.Cache(offline=True).verify()[0].ok
    for _ in range(2):
        with warnings.catch_warnings(action="ignore"):
            if same_disk:
                with pytest.raises(preheat.OriginError):
                    load(offline=True)
            else:
                assert_same(load(offline=True), stack())
        shutil.rmtree(data, ignore_errors=True)


def test_an_import_outlives_a_purge(hub, run, brought, default_folder, same_disk):
    data = Path(platformdirs.user_data_dir("preheat"))
    load(add(hub, stack(1, 1000, seed=1), "org/other"))
    run("import", brought, "--as", SOURCE)
    assert min(disk_use(default_folder), disk_use(data)) > 4 * MB
    assert (data / "only-copies").stat().st_mode & 0o77 == 0
    for _ in range(2):
        shutil.rmtree(default_folder)
        cache = preheat.Cache(offline=True)
        assert [(model.source, model.complete) for model in cache.list()] == [(SOURCE, True)]
        assert_same(load(offline=True), stack())
        assert models.read(cache.pull(SOURCE)) == FILES
        assert cache.verify()[0].ok
    assert_same(load(path=default_folder, offline=True), stack())
    hub.add(REPO, FILES)
    hub.reset()
    assert_same(load(), stack())
    assert hub.sent(WEIGHTS) == 0
    squeeze(run)
    assert [path for path in data.rglob("*") if path.is_file()] == []


def test_a_data_folder_that_cannot_be_made_loses_nothing(run, brought, default_folder):
    data = Path(platformdirs.user_data_dir("preheat"))
    data.parent.mkdir(parents=True)
    data.touch()
    with warnings.catch_warnings(action="ignore"):
        assert "may purge" in run("import", brought, "--as", SOURCE).err
        assert_same(load(offline=True), stack())
    data.unlink()
    preheat.Cache()
    shutil.rmtree(default_folder)
    assert_same(load(offline=True), stack())


@pytest.mark.parametrize("lost", [platformdirs.user_cache_dir, platformdirs.user_data_dir])
def test_every_revision_of_an_upload_outlives_prune_and_a_purge(
    tmp_path, run, default_folder, lost
):
    env, pinned = {"PREHEAT_WRITE_TOKEN": "write", "PREHEAT_CACHE": ""}, []
    with PreheatServer(tmp_path / "server", env=env) as server:
        for seed in range(2):
            files = stage(server, models.checkpoint(stack(1, 1000, seed)))
            body = {"source": "preheat://team/tuned", "files": files}
            pinned.append(call(server, "POST", "models", json=body).json()["source"])
        server.stop()
        squeeze(run)
        shutil.rmtree(lost("preheat"))
        server.start()
        for seed, source in [*enumerate(pinned), (1, "preheat://team/tuned")]:
            got = load(source, path=tmp_path / "client", servers=server.url)
            assert_same(got, stack(1, 1000, seed))
