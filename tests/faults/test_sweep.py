"""Fail in turn each call of a pull, and each that is made behind a load that has returned.

By default a seeded sample; `SWEEP=all` tries every one.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import sys
import traceback
import warnings

import pytest

import preheat
from preheat._system import machine
from preheat._transfer import retry
from tests.faults import injection
from tests.support import faults, models
from tests.support.models import assert_same
from tests.support.scene import MB, REPO, SOURCE, stack
from tests.support.slow_disk import SlowDisk

SAMPLE = None if os.environ.get("SWEEP") == "all" else 4
TENSORS = stack(4, MB + 1000)
FILES = models.checkpoint(TENSORS, 2) | {"config.json": b"{}", "empty.txt": b""}
OTHER = models.checkpoint(stack(4, MB, seed=1))
# Room for the model and half of the other, so that the pull also has to shrink a file.
BUDGET = 6 * MB + 300_000

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::preheat.PreheatWarning"),
    pytest.mark.timeout(180 if SAMPLE else 3600),
]


class Scene:
    def __init__(self, hub, folder, budget):
        self.hub, self.folder, self.budget = hub, folder, budget
        self.root, self.shadow = folder / "cache", folder / "shadow"
        hub.add(REPO, FILES)
        hub.add("org/other", OTHER)
        self.child = None

    def cache(self, **options):
        return preheat.Cache(self.root, max_size=self.budget, policy="lru", **options)

    def pull(self, kind=None, number=0, mode=None):
        """In a child, on a new cache. Returns its counts of calls, or None if it was killed."""
        for folder in (self.root, self.shadow):
            shutil.rmtree(folder, ignore_errors=True)
        self.shadow.mkdir()
        if self.budget:
            self.cache().load("org/other", framework="numpy")
        self.hub.reset()
        if kind == "request":
            kill = faults.call(lambda: os.kill(self.child, signal.SIGKILL))
            fault = kill if mode == "kill" else faults.status(500) if number % 2 else faults.drop()
            times = None if mode == "always" else 1
            self.hub.fail(fault, path="*", after=number - 1, times=times)
        outcome, (wait, go) = self.folder / "outcome", os.pipe()
        outcome.unlink(missing_ok=True)
        if not (child := os.fork()):
            os.close(go)
            os.read(wait, 1)
            self._pull_in_child(outcome, kind, number, mode)
        self.child = child
        os.close(go)
        os.close(wait)
        status = os.waitpid(child, 0)[1]
        self.hub.heal()
        if status == signal.SIGKILL and mode == "kill":
            return None
        result = json.loads(outcome.read_text())
        assert not result["wrong"], result["wrong"]
        assert result["ok"] or kind != "lock", "locks only save work"
        assert result["ok"] or (kind, mode) != ("request", "once"), "one failure is retried"
        return result["counts"] | {"request": len(self.hub.requests)}

    def _pull_in_child(self, outcome, kind, number, mode):
        result = {"ok": False, "wrong": "", "counts": {}}
        try:
            signal.alarm(100)
            warnings.simplefilter("ignore")
            retry.FIRST_DELAY, retry.OUTAGE = 0.001, 0.05
            injection.shadow_syncs(self.shadow)
            self.act(lambda: result.update(counts=injection.inject(kind, number, mode)), kind, mode)
            result["ok"] = True
        except preheat.Error:
            pass
        except BaseException:
            result["wrong"] = traceback.format_exc()
        finally:
            outcome.write_text(json.dumps(result))
            os._exit(0)

    def act(self, inject, kind, mode):
        inject()
        assert models.read(self.cache().pull(SOURCE)) == FILES

    def check(self, *, lost_power):
        """What is there is right or refused, and the next pull succeeds."""
        for folder in self.root.glob("pulled/[!.]*"):
            assert models.read(folder) == FILES
        for source, files in ((SOURCE, FILES), ("org/other", OTHER)):
            for layer in range(4):
                try:
                    got = self.cache(offline=True).load(source, layers=layer, framework="numpy")
                except preheat.Error:
                    continue
                assert_same(got, models.layers_of(models.reference(files), [layer]))
        assert_same(self.cache().load(SOURCE, framework="numpy"), TENSORS)
        assert models.read(self.cache().pull(SOURCE)) == FILES
        if lost_power and self.budget:
            # The other model was never synced, and stays damaged until it is loaded again.
            assert all(result.ok for result in self.cache().verify(SOURCE))
            assert_same(self.cache().load("org/other", framework="numpy"), models.reference(OTHER))
        assert all(result.ok for result in self.cache().verify())


class BehindALoad(Scene):
    """Its child loads, and the faults begin once that has returned with nothing written."""

    def act(self, inject, kind, mode):
        disk = SlowDisk().install()
        try:
            with self.cache().open(SOURCE, "numpy") as model:
                tensors = model.load()
                assert disk.direct + disk.behind < MB
                tensors.pop(next(iter(TENSORS)))[:] = 7
                inject()
                disk.catch_up()
                assert_same(tensors, models.layers_of(TENSORS, [1, 2, 3]))
                if (kind, mode) == ("sync", "once"):
                    # The kernel may have dropped pages that tensors map: the model says so once.
                    with contextlib.suppress(preheat.IntegrityError):
                        assert_same(model.load(), TENSORS)
                if mode == "once":
                    assert_same(model.load(), TENSORS)
                    disk.catch_up()
        except preheat.Error as error:
            raise AssertionError("it may cost the cache, but not a load") from error


@pytest.fixture(params=[None, BUDGET], ids=["no budget", "budget"])
def scene(request, hub, tmp_path):
    return Scene(hub, tmp_path, request.param)


@pytest.mark.parametrize("mode", ["once", "always", "kill", "power cut"])
@pytest.mark.parametrize("kind", [*injection.CALLS, "request"])
def test_a_fault_at_any_call_leaves_right_bytes_or_a_clear_error(scene, kind, mode, monkeypatch):
    sweep(scene, kind, mode, monkeypatch, SAMPLE)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs files in memory")
@pytest.mark.parametrize("mode", ["once", "always", "kill", "power cut"])
@pytest.mark.parametrize("kind", ["write", "sync", "lock"])
def test_a_fault_behind_a_load_costs_only_the_cache(hub, tmp_path, kind, mode, monkeypatch):
    sweep(BehindALoad(hub, tmp_path, None), kind, mode, monkeypatch, SAMPLE and 2)


def sweep(scene, kind, mode, monkeypatch, sample):
    # One case's late sync would open, and mend, the cache that the next is taking apart.
    monkeypatch.setattr("preheat._store.DiskStore.sync_later", lambda store, mirror: None)
    numbers = range(1, scene.pull()[kind] + 1)
    chance = random.Random(f"{kind} {mode} {scene.budget}")
    for number in chance.sample(numbers, sample) if sample else numbers:
        print(f"{kind} {number} of {len(numbers)}")
        scene.pull(kind, number, "kill" if mode == "power cut" else mode)
        with monkeypatch.context() as patch:
            if mode == "power cut":
                injection.cut_power(scene.root, scene.shadow, chance)
                patch.setattr(machine, "boot_id", lambda: b"next one")
            scene.check(lost_power=mode == "power cut")


@pytest.mark.parametrize("seed", range(4))
def test_a_pull_that_has_returned_survives_a_power_cut(scene, seed, monkeypatch):
    scene.pull()
    injection.cut_power(scene.root, scene.shadow, random.Random(seed))
    monkeypatch.setattr(machine, "boot_id", lambda: b"next one")
    assert models.read(scene.cache(offline=True).pull(SOURCE)) == FILES
