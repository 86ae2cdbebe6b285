"""Several accounts on one cache, each in a process with a real user id of its own."""

import multiprocessing
import os
import stat
import subprocess
import tempfile
import traceback
import warnings
from pathlib import Path

import pytest

import preheat
from tests.support import models, tools
from tests.support.models import assert_same
from tests.support.scene import MB, WEIGHTS, add, disk_use, stack

ANN, BOB, TEAM = 60001, 60002, 60000
SMALL = {"config.json": b"{}", "LICENSE": b"MIT"}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def sources(hub, tmp_path):
    found = [add(hub, stack(seed=n), f"org/m{n}", shards=2, **SMALL) for n in range(3)]
    # The others may not be able to read Python's own files, so all that they need is imported here.
    cache = preheat.Cache(tmp_path / "warm-up", max_size=5 * MB)
    cache.load(found[0], framework="numpy")
    models.reference(cache.pull(found[1]))
    cache.verify()
    hub.reset()
    return found


@pytest.fixture
def folder(monkeypatch):
    """The cache, which is Ann's and in the team's group."""
    if os.geteuid():
        pytest.skip("only root can act as other accounts")
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        (folder := Path(name, "cache")).mkdir()
        try:
            os.chown(folder, ANN, TEAM)
        except OSError:
            tools.missing("there are no other accounts here")
        for variable, value in {"PREHEAT_CACHE": folder, "HOME": name, "HF_HOME": name}.items():
            monkeypatch.setenv(variable, str(value))
        yield folder


def as_account(uid, action, *, umask=0o022):
    """Raises the `preheat.Error` that `action` does. Anything else fails the test."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child():
        try:
            os.setgroups([TEAM])
            os.setgid(uid)
            os.setuid(uid)
            os.umask(umask)
            warnings.simplefilter("error", preheat.PreheatWarning)
            action()
            sender.send(None)
        except preheat.Error as error:
            sender.send(error)
        except BaseException:
            sender.send(AssertionError(traceback.format_exc()))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    try:
        assert receiver.poll(120)
        if error := receiver.recv():
            raise error
    finally:
        process.kill()
        process.join()


def load(source, **options):
    return preheat.Cache().load(source, framework="numpy", **options)


def pull(source, seed, **options):
    got = models.read(preheat.Cache(**options).pull(source))
    assert got == models.checkpoint(stack(seed=seed), 2) | SMALL


@pytest.mark.parametrize(
    ("mode", "umask"), [(0o2770, 0o022), (0o770, 0o077), (0o2775, 0o077), (0o775, 0o077)], ids=oct
)
def test_a_folder_that_was_set_up_for_a_group_is_shared(hub, folder, sources, mode, umask):
    folder.chmod(mode)
    budget = {"max_size": 9 * MB, "policy": "lru"}
    steps = [
        (ANN, lambda: load(sources[0], layers=0)),
        (BOB, lambda: assert_same(load(sources[0]), stack())),
        (BOB, lambda: pull(sources[0], 0)),
        (ANN, lambda: pull(sources[0], 0)),
        (ANN, lambda: pull(sources[1], 1, **budget)),
        (BOB, lambda: pull(sources[1], 1, **budget)),
        (BOB, lambda: pull(sources[2], 2, **budget)),
        (ANN, lambda: pull(sources[2], 2, **budget)),
        (BOB, lambda: preheat.Cache().remove(sources[1])),
    ]
    for uid, action in steps:
        as_account(uid, action, umask=umask)
    assert hub.sent(WEIGHTS) < 12.1 * MB
    assert [(found.source, found.ok) for found in preheat.Cache().verify()] == [
        ("hf://org/m2", True)
    ]
    assert disk_use(folder) < 5 * MB
    for status in (path.stat() for path in folder.rglob("*")):
        assert stat.S_IMODE(status.st_mode) & (0o77 & ~mode | 0o7 & umask) == 0
        assert status.st_gid == TEAM


@pytest.mark.parametrize(("mode", "umask"), [(0o700, 0o022), (0o755, 0o077)], ids=oct)
def test_a_folder_that_one_may_not_read_is_named(hub, folder, sources, mode, umask, tmp_path):
    folder.chmod(mode)
    as_account(ANN, lambda: pull(sources[0], 0), umask=umask)
    hub.reset()
    for action in (lambda: load(sources[0]), lambda: pull(sources[0], 0), preheat.Cache().list):
        with pytest.raises(preheat.StoreError, match=r"may not read .*\n.*2770"):
            as_account(BOB, action)
    assert hub.sent(WEIGHTS) == 0
    local = models.write(models.checkpoint(stack()), folder.parent / "local")
    as_account(BOB, lambda: assert_same(load(local), stack()))


def test_a_folder_that_one_may_only_read_gives_what_it_has(hub, folder, sources):
    folder.chmod(0o755)
    as_account(ANN, lambda: pull(sources[0], 0))
    hub.reset()
    as_account(BOB, lambda: assert_same(load(sources[0]), stack()))
    as_account(BOB, lambda: pull(sources[0], 0))
    assert hub.requests == []
    with pytest.raises(preheat.StoreError, match="cannot be written"):
        as_account(BOB, lambda: preheat.Cache().remove(sources[0]))


def modes(folder):
    return {path: stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("mode", "group"),
    [(0o1777, TEAM), (0o777, TEAM), (0o2777, TEAM), (0o3770, TEAM), (0o775, ANN)],
    ids=oct,
)
def test_in_any_other_folder_the_umask_decides(folder, sources, mode, group):
    os.chown(folder, ANN, group)
    folder.chmod(mode)
    as_account(ANN, lambda: pull(sources[0], 0), umask=0o077)
    assert {mode & 0o77 for mode in modes(folder).values()} == {0}
    with pytest.raises(preheat.StoreError, match="may not read"):
        as_account(BOB, lambda: load(sources[0]))


@pytest.mark.parametrize(("umask", "above"), [(0o002, 0o770), (0, 0o770), (0o002, 0o2770)], ids=oct)
def test_a_default_folder_that_a_umask_left_open_is_not_shared(
    folder, sources, monkeypatch, umask, above
):
    folder.chmod(above)
    monkeypatch.delenv("PREHEAT_CACHE")
    for variable in ("HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(variable, str(folder))
    as_account(ANN, lambda: pull(sources[0], 0), umask=umask)
    before = modes(folder)
    as_account(ANN, lambda: pull(sources[1], 1), umask=0o077)
    same = ("config", "LICENSE", "model.safetensors.index")  # as in the first model
    new = [path for path in modes(folder) if path not in before and path.stem not in same]
    assert {path.stat().st_mode & 0o77 for path in new} == {0}


def test_what_is_already_there_is_shared_only_by_its_owner(hub, folder, sources):
    folder.chmod(0o700)
    as_account(ANN, lambda: load(sources[0]), umask=0o077)
    as_account(ANN, lambda: (folder / "files/notes.txt").write_text("mine"), umask=0o077)
    folder.chmod(0o2770)
    old = [folder / "files", *folder.glob("files/*.data"), folder / "files/notes.txt"]
    as_account(ANN, lambda: pull(sources[0], 0))
    assert {path.stat().st_mode & 0o77 for path in old} == {0}
    hub.reset()
    with pytest.raises(preheat.StoreError, match="chgrp") as caught:
        as_account(BOB, lambda: pull(sources[0], 0))
    advice = str(caught.value).rpartition(": ")[2].replace("GROUP", str(TEAM))
    subprocess.run(["sh", "-c", advice], cwd=folder, check=True)
    as_account(BOB, lambda: pull(sources[0], 0))
    assert hub.sent(WEIGHTS) == 0
    as_account(BOB, lambda: pull(sources[1], 1), umask=0o077)
    as_account(ANN, lambda: pull(sources[1], 1))
    assert hub.sent(WEIGHTS) < 4.1 * MB
