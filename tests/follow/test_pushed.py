"""Following what `push` publishes: on a server, in a bucket and in a folder."""

import subprocess
import sys

import numpy as np
import pytest

import preheat
from tests.follow.helpers import assert_is, files, follow
from tests.preload.test_pool_safety import finish_checks
from tests.support import docs, models
from tests.support.preheat_server import PreheatServer
from tests.support.scene import until

NEVER = 3600
TOKEN = {"PREHEAT_WRITE_TOKEN": "write"}

pytestmark = pytest.mark.filterwarnings("ignore::preheat.PreheatWarning")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with PreheatServer(tmp_path_factory.mktemp("server"), env=TOKEN) as server:
        yield server


@pytest.fixture
def name(running, monkeypatch, request):
    """One that the server does not have yet."""
    for setting, value in (TOKEN | {"PREHEAT_SERVERS": running.url}).items():
        monkeypatch.setenv(setting, value)
    return f"preheat://team/{request.node.originalname[5:40]}"


@pytest.fixture
def push(tmp_path):
    def push(number, dest, **options):
        folder = models.write(files(number), tmp_path / f"version{number}")
        return preheat.Cache(tmp_path / "trainer").push(folder, dest, **options)

    return push


def test_a_server_tells_of_each_push_and_of_a_rollback(name, push, waiting, looks):
    step = waiting(follower := follow(name, check_every=NEVER))
    until(lambda: looks)
    pinned = [push(0, name)]
    assert step.result().source == pinned[0]
    for number, source in ((1, None), (0, pinned[0])):
        looks.clear()
        step = waiting(follower)
        until(lambda: looks)
        preheat.push(source, name) if source else push(number, name)
        assert_is(step.result(), number)
        assert len(looks) == 2


def test_it_outlasts_a_restart_of_the_server(running, name, push, waiting, looks):
    push(0, name)
    next(follower := follow(name, check_every=NEVER))
    looks.clear()
    step = waiting(follower)
    until(lambda: looks)
    running.kill()
    running.start()
    push(1, name)
    assert_is(step.result(), 1)


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_a_removed_version_stays_usable(kind, request, push, tmp_path):
    dest = f"{request.getfixturevalue('minio').url}/m" if kind == "bucket" else tmp_path / "dest"
    push(0, dest)
    with follow(dest) as follower:
        first = next(follower)
        for number in (1, 2):
            pinned = push(number, dest, keep=1)
        assert_is(first, 0)
        second = next(follower)
        assert_is(second, 2)
        assert second.source == pinned


def test_a_pool_moves_between_requests_as_soon_as_it_is_told(name, tmp_path):
    def push(value):
        weight = np.full(4, value, np.float32)
        trainer.push({"a.weight": weight, "b.weight": weight, "c.weight": -weight}, name)

    def request():
        with pool.use(name) as tensors:
            assert tensors["a.weight"][0] == tensors["b.weight"][0] == -tensors["c.weight"][0]
            return tensors["a.weight"][0]

    trainer = preheat.Cache(tmp_path / "trainer")
    push(1)
    with preheat.Pool("1MB", framework="numpy", check_every=NEVER) as pool:
        for value in (2, 3, 4):
            with pool.use(name) as during:
                push(value)
                until(lambda value=value: request() == value)
                assert {abs(tensor[0]) for tensor in during.values()} == {value - 1}
        assert len(preheat.Cache().list()) == 2
        with pool.use(name, names="b.*") as tied:
            models.assert_same(tied, {"b.weight": np.full(4, 4, np.float32)})
    finish_checks()  # the one that listens ends with the model's residence


def test_the_followers_logits_equal_the_trainers_after_each_of_20_steps():
    command = [sys.executable, docs.ROOT / "examples" / "trainer.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert sum("equal logits" in line for line in lines) == 20
    losses = [float(line.split()[3].rstrip(",")) for line in lines]
    assert losses[-1] < losses[0] / 2
