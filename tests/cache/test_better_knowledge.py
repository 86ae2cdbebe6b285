"""What was taken at first use is judged again whenever a stronger check becomes possible."""

import os
import subprocess
import sys

import pytest

import preheat
from preheat._errors import PreheatWarning
from tests.files.conftest import run
from tests.files.helpers import hashed, load, offset_of
from tests.server.helpers import serve
from tests.support import faults, models
from tests.support.scene import REPO, SOURCE, stack

__all__ = ["run", "serve"]

TENSORS = stack()
FILES = models.checkpoint(TENSORS)
FILE = "model.safetensors"
NAME = "model.layers.2.weight"
AT = offset_of(FILES[FILE], NAME) + 1000
LAYER = {NAME: TENSORS[NAME]}


@pytest.fixture
def spoilt(hub):
    """The cache holds layer 2 with a wrong byte, which nothing could show at the time."""
    hub.add(REPO, FILES)
    hub.fail(faults.flip(), at=AT)
    assert load(SOURCE, layers=2)[NAME].tobytes() != TENSORS[NAME].tobytes()


@pytest.fixture(params=["server", "manifest"])
def better(request, spoilt, hub, serve, run, monkeypatch, tmp_path):
    """Someone has come to know the right digests."""
    if request.param == "manifest":
        hub.add(REPO, hashed(run, FILES, tmp_path / "hashed"))
        return
    cold, warm = serve.many(2)
    assert warm.get(f"/{REPO}/resolve/main/{FILE}").data == FILES[FILE]
    monkeypatch.setenv("PREHEAT_SERVERS", f"{cold.url},{warm.url}")


def test_a_load_takes_the_better_digest(better):
    with pytest.warns(PreheatWarning, match="earlier may be wrong"):
        models.assert_same(load(SOURCE, layers=2), LAYER)
    models.assert_same(load(SOURCE, preheat.Cache(offline=True), layers=2), LAYER)


def test_verify_takes_the_better_digest(better):
    [found] = preheat.Cache().verify(SOURCE)
    assert [start <= AT < end for start, end in found.damaged[FILE]] == [True]
    with pytest.raises(preheat.OriginError, match="not in the cache"):
        load(SOURCE, preheat.Cache(offline=True), layers=2)


def test_repair_takes_the_better_digest(better):
    [found] = preheat.Cache().verify(SOURCE, repair=True)
    assert found.repaired
    models.assert_same(load(SOURCE, preheat.Cache(offline=True), layers=2), LAYER)


def test_a_server_that_confirms_is_asked_once_and_fetches_nothing(hub, serve, monkeypatch):
    hub.add(REPO, FILES)
    load(SOURCE, layers=2)
    monkeypatch.setenv("PREHEAT_SERVERS", (server := serve()).url)
    hub.reset()
    load(SOURCE, layers=2)
    assert hub.sent(FILE) == 0
    server.get(f"/{REPO}/resolve/main/{FILE}")
    load(SOURCE, layers=2)
    assert [it.level for it in preheat.Cache(offline=True).verify()] == ["file"]


def test_a_model_that_has_given_wrong_tensors_says_so(spoilt, hub, serve, monkeypatch):
    monkeypatch.setenv("PREHEAT_SERVERS", (server := serve()).url)
    server.get(f"/{REPO}/resolve/main/{FILE}")
    with preheat.open(SOURCE, "numpy") as model:
        model.load(layers=1)
        with pytest.raises(preheat.IntegrityError, match="already taken"):
            model.load(layers=2)


KILLED_BEFORE_THE_HASH = """
import os, sys, time, preheat
from preheat._transfer import transfer

def step(self):
    while not self._file.mirror.complete:
        time.sleep(0.01)
    os._exit(9)

transfer.FileCheck.step = step
preheat.load(sys.argv[1], framework="numpy")
"""


@pytest.mark.parametrize("is_wrong", [False, True])
def test_verify_runs_the_hash_that_a_killed_load_did_not(hub, is_wrong):
    hub.add(REPO, FILES)
    preheat.open(SOURCE, "numpy").close()
    if is_wrong:
        hub.fail(faults.flip(), at=AT)
    assert subprocess.run([sys.executable, "-c", KILLED_BEFORE_THE_HASH, SOURCE]).returncode == 9
    [found] = preheat.Cache(offline=True).verify()
    assert found.ok != is_wrong
    [found] = preheat.Cache().verify(repair=True)
    assert (found.ok, found.level) == (True, "file")
    models.assert_same(load(SOURCE, preheat.Cache(offline=True)), TENSORS)


CUT_WHILE_READ = """
import hashlib, os, sys
from preheat import _cli

path, new = sys.argv.pop(1), hashlib.new

class Cutting:
    def __init__(self, *args, **options):
        self.hasher = new(*args, **options)
    def update(self, data):
        if len(data) > 100_000:
            os.truncate(path, 4096)
        self.hasher.update(data)
    def __getattr__(self, name):
        return getattr(self.hasher, name)

hashlib.new, sha256 = Cutting, hashlib.sha256
hashlib.sha256 = lambda *data: sha256(*data) if data else Cutting("sha256")
_cli.main()
"""


@pytest.mark.parametrize("command", [["hash"], ["hash", "--list"], ["pull"]])
def test_a_local_file_that_is_cut_short_while_it_is_read_is_an_error(command, tmp_path):
    tensors = stack(2, 20 << 20)
    files = models.mlc_files(tensors, 1) if command == ["pull"] else models.checkpoint(tensors)
    folder = models.write(files, tmp_path / "model")
    path = max(folder.iterdir(), key=os.path.getsize)
    program = [sys.executable, "-c", CUT_WHILE_READ, path, *command, folder]
    done = subprocess.run(program, capture_output=True, text=True)
    assert done.returncode == 1
    assert "cut short" in done.stderr
