"""A load returns before a slow disk has its bytes, and every promise holds meanwhile."""

import contextlib
import errno
import gc
import os
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest

import preheat
from preheat._cache import core_of
from preheat._store import backlog
from tests.support import faults, models
from tests.support.scene import (
    MB,
    SOURCE,
    WEIGHTS,
    add,
    assert_loaded,
    size_of,
    stack,
    start_load,
    until,
)
from tests.support.slow_disk import PRELUDE, SlowDisk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs files in memory")

TENSORS = stack(6, 5 * MB + 123)
SIZE = size_of(TENSORS)


@pytest.fixture
def disk(monkeypatch, hub):
    add(hub, TENSORS, shards=2)
    disk = SlowDisk().install(monkeypatch.setattr)
    yield disk
    disk.error = None
    disk.catch_up()


def load(**options):
    return preheat.load(SOURCE, framework="numpy", **options)


def assert_stored(tensors=TENSORS):
    cache = preheat.Cache(offline=True)
    assert [(found.ok, found.level) for found in cache.verify()] == [(True, "file")]
    assert_loaded(start_load(SOURCE, env={"PREHEAT_OFFLINE": "1"}), tensors)


@pytest.mark.parametrize("call", ["load", "stream"])
def test_it_returns_before_the_disk_has_the_bytes(disk, hub, call):
    tensors = load() if call == "load" else dict(preheat.stream(SOURCE, framework="numpy"))
    models.assert_same(tensors, TENSORS)
    assert disk.direct + disk.behind < MB
    disk.catch_up()
    assert disk.behind == SIZE
    assert not backlog._segments
    models.assert_same(tensors, TENSORS)
    assert_stored()
    assert hub.sent(WEIGHTS) < 1.05 * SIZE


def test_a_write_to_a_tensor_reaches_neither_the_store_nor_another_load(disk, hub):
    first = load()
    for tensor in first.values():
        tensor[:] = 7
    hub.reset()
    models.assert_same(load(), TENSORS)
    assert hub.sent(WEIGHTS) == 0
    disk.catch_up()
    assert_stored()
    assert all((tensor == 7).all() for tensor in first.values())


def test_tensors_that_lie_partly_on_the_disk_are_whole(disk):
    disk.open.set()
    load(layers=[1, 4])
    disk.catch_up()
    disk.open.clear()
    with preheat.open(SOURCE, "numpy") as model:
        name = "model.layers.0.weight"
        assert np.array_equal(model.get_slice(name)[4 * MB :], TENSORS[name][4 * MB :])
        models.assert_same(model.load(), TENSORS)
    disk.catch_up()
    assert_stored()


@pytest.mark.parametrize("fault", [faults.drop(), faults.flip()])
def test_an_origins_fault_is_mended_without_waiting_for_the_disk(disk, hub, fault):
    hub.fail(fault, at=9 * MB)
    models.assert_same(load(), TENSORS)
    disk.catch_up()
    assert_stored()


def test_another_process_waits_for_the_blocks_and_fetches_none(disk, hub):
    load()
    hub.reset()
    other = start_load(SOURCE)
    until(lambda: hub.requests)
    disk.seconds = 0.05
    disk.open.set()
    assert_loaded(other, TENSORS)
    assert hub.sent(WEIGHTS) == 0


def test_pull_waits_for_what_a_load_left_unwritten(disk):
    load()
    threading.Timer(0.3, disk.open.set).start()
    assert models.reference(models.read(preheat.pull(SOURCE))).keys() == TENSORS.keys()
    assert disk.behind == SIZE
    assert_stored()


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO])
def test_a_disk_that_fails_behind_a_load_costs_the_cache_alone(disk, number):
    with preheat.open(SOURCE, "numpy") as model:
        tensors = model.load()
        disk.error = OSError(number, os.strerror(number))
        with pytest.warns(preheat.PreheatWarning, match="could not be cached"):
            disk.catch_up()
        disk.error = None
        models.assert_same(tensors, TENSORS)
        models.assert_same(model.load(), TENSORS)
    disk.catch_up()
    assert_stored()


def test_a_block_that_is_denounced_before_it_is_stored_is_not_kept(disk, hub):
    load()
    store = core_of().store
    data = max(store.files.glob("*.data"), key=os.path.getsize)
    with contextlib.closing(store.hold(data.name[:32], data.stat().st_size)) as mirror:
        mirror.denounce([block := mirror.ledger.blocks()[2]])
    hub.reset()
    models.assert_same(load(), TENSORS)
    assert hub.sent(WEIGHTS) == block.size


def test_a_model_that_is_removed_meanwhile_stays_removed(disk):
    tensors = load()
    threading.Timer(0.3, disk.open.set).start()
    (cache := preheat.Cache()).remove(SOURCE)
    disk.catch_up()
    models.assert_same(tensors, TENSORS)
    assert not list(cache.path.glob("files/*"))


def test_a_stream_whose_tensors_are_dropped_stays_bounded(disk, hub, monkeypatch):
    monkeypatch.setattr(backlog, "_UNMAPPED", 8 * MB)
    monkeypatch.setattr(backlog, "_SMALLEST_SEGMENT", 2 * MB)
    tensors = stack(40, MB) | {f"model.layers.{n}.norm": np.full(64, n, "u1") for n in range(40)}
    add(hub, tensors)
    kept = {}
    for name, tensor in preheat.stream(SOURCE, framework="numpy"):
        assert np.array_equal(tensor, tensors[name])
        if name.endswith("norm"):
            kept[name] = tensor
    del tensor
    gc.collect()
    assert disk.direct > 10 * MB
    assert not any(segment.is_mapped for segment in backlog._segments)
    disk.catch_up()
    assert_stored(tensors)


def test_without_memory_to_spare_it_goes_at_the_disks_pace(disk, monkeypatch):
    monkeypatch.setattr("preheat._system.machine.spare_memory", lambda: 0)
    models.assert_same(load(), TENSORS)
    assert disk.direct > SIZE


def test_a_forked_child_keeps_its_tensors_and_loads(disk):
    tensors = load()
    read, write = os.pipe()
    with warnings.catch_warnings(action="ignore"):
        pid = os.fork()
    if not pid:
        try:
            os.read(read, 1)
            models.assert_same(tensors, TENSORS)
            models.assert_same(load(), TENSORS)
            os._exit(0)
        finally:
            os._exit(1)
    del tensors
    disk.catch_up()
    os.write(write, b"x")
    assert os.waitpid(pid, 0)[1] == 0


LOAD = PRELUDE + "import preheat, time\ntensors = preheat.load(sys.argv[1], framework='numpy')\n"


def start(rest):
    command = [sys.executable, "-c", LOAD + rest, SOURCE]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(("quiet", "says"), [(600, False), (0.1, True)])
def test_an_exit_finishes_the_writes_and_says_so_if_that_is_long(hub, quiet, says):
    add(hub, TENSORS, shards=2)
    process = start(
        "import threading\n"
        f"preheat._store.backlog._QUIET_EXIT, disk.seconds = {quiet}, 0.02\n"
        "threading.Thread(target=lambda: threading.main_thread().join() or disk.open.set()).start()"
    )
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 0, errors
    assert ("writing the last" in errors) == says
    assert_stored()


def test_a_child_of_multiprocessing_finishes_its_writes(hub):
    add(hub, TENSORS, shards=2)
    program = PRELUDE + (
        "import multiprocessing, preheat\n"
        "def child():\n"
        "    preheat.load(sys.argv[1], framework='numpy')\n"
        "    disk.seconds = 0.02; disk.open.set()\n"
        "multiprocessing.get_context('fork').Process(target=child).start()"
    )
    subprocess.run([sys.executable, "-c", program, SOURCE], check=True)
    assert_stored()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_a_kill_loses_only_what_was_unwritten(hub, number):
    add(hub, TENSORS, shards=2)
    process = start(
        "disk.open.set()\n"
        "disk.seconds = 0.02\n"
        f"while disk.behind < {SIZE * 3 // 4}: time.sleep(0.001)\n"
        "disk.seconds = 1\n"
        "print(flush=True); time.sleep(60)"
    )
    process.stdout.readline()
    process.send_signal(number)
    process.communicate(timeout=60)
    hub.reset()
    models.assert_same(load(), TENSORS)
    assert 0 < hub.sent(WEIGHTS) < 0.9 * SIZE
    assert_stored()


def test_a_disk_is_behind_only_when_writes_outlast_all_other_work(monkeypatch):
    monkeypatch.setattr("preheat._system.machine.is_writing", lambda: True)

    def after(waits):
        gauge, now = backlog.DiskGauge(), 0.0
        for other, write in waits:
            gauge.wrote(now + other, now := now + other + write)
        return gauge.is_behind

    assert not after([(0.002, 0.001)] * 1000)
    assert not after([(0.2, 0.1)] * 1000), "a busy CPU"
    assert not after(([(0.002, 0.001)] * 20 + [(0.002, 5)]) * 10), "a hiccup now and then"
    assert after([(0.002, 0.001)] * 100 + [(0.002, 0.06)] * 3)
    assert after([(0.002, 0.016)] * 10)
    monkeypatch.setattr("preheat._system.machine.is_writing", lambda: False)
    assert not after([(0.002, 0.06)] * 20), "writers that wait for each other"
    assert after([(0.002, 0.06)] * 100), "a mount that writes at once"
