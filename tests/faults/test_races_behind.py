"""Interleavings of the writes behind a load, each forced."""

import contextlib
import subprocess
import sys
import threading
import weakref

import pytest

import preheat
from preheat._store import backlog
from preheat._system.locks import Locks
from tests.support import models
from tests.support.scene import MB, SOURCE, add, assert_loaded, stack, start_load, until
from tests.support.slow_disk import PRELUDE, SlowDisk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs files in memory")

TENSORS = stack(4, 4 * MB)


@pytest.fixture
def disk(monkeypatch):
    disk = SlowDisk().install(monkeypatch.setattr)
    yield disk
    disk.catch_up()


def load():
    return preheat.load(SOURCE, framework="numpy")


def test_workers_that_fall_behind_at_once_share_one_backlog(disk, hub, monkeypatch):
    """With two, one worker's mark would miss its own write, and go to the disk before it."""
    add(hub, TENSORS)
    both, reference, made = threading.Barrier(2), weakref.KeyedRef, []

    def slow_reference(value, *rest):
        if isinstance(value, backlog.Backlog):
            made.append(value)
            with contextlib.suppress(threading.BrokenBarrierError):
                both.wait(0.5)
        return reference(value, *rest)

    monkeypatch.setattr(weakref, "KeyedRef", slow_reference)
    models.assert_same(load(), TENSORS)
    assert len(made) == 1


def test_the_garbage_collector_may_trim_in_the_middle_of_a_write(disk, hub, monkeypatch):
    class Trimming(weakref.WeakSet):
        def add(self, segment):
            for each in backlog.backlogs.values():
                each.trim()
            super().add(segment)

    add(hub, TENSORS)
    monkeypatch.setattr(backlog, "_segments", Trimming())
    models.assert_same(dict(preheat.stream(SOURCE, framework="numpy")), TENSORS)


def test_a_range_stays_locked_until_its_last_attempt_is_written(tmp_path):
    (path := tmp_path / "locks").touch()
    locks = Locks.at(path)

    def free():
        program = (
            "import pathlib, sys; from preheat._system.locks import Locks\n"
            "locks = Locks.at(pathlib.Path(sys.argv[1]))\n"
            "print(*[at for at in (0, 10, 20) if locks.claim(b'file', at, at + 10)])"
        )
        return subprocess.check_output([sys.executable, "-c", program, path], text=True).split()

    for span in (0, 30), (10, 20):
        assert locks.claim(b"file", *span)
        locks.release(b"file", *span, to_threads_only=True)
    assert locks.claim(b"file", 20, 30)
    locks.unlock(b"file", 0, 30)
    assert free() == ["0"]
    locks.unlock(b"file", 10, 20)
    locks.release(b"file", 20, 30)
    assert free() == ["0", "10", "20"]


def test_many_files_behind_a_load_leave_it_its_descriptors(hub):
    add(hub, tensors := stack(60, 300_000), shards=60)
    before = PRELUDE + (
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))\n"
        "import preheat; preheat.load(sys.argv[1], framework='numpy'); disk.open.set()\n"
    )
    assert "could not be cached" not in assert_loaded(start_load(SOURCE, before=before), tensors)


def test_files_that_fill_side_by_side_share_the_spare_memory(disk, hub, monkeypatch):
    add(hub, TENSORS, shards=4)
    monkeypatch.setattr("preheat._system.machine.spare_memory", lambda: 5 * MB)
    monkeypatch.setattr(backlog, "_SMALLEST_SEGMENT", 4 * MB)
    monkeypatch.setattr(backlog, "_segments", weakref.WeakSet())  # without earlier loads' garbage
    all_four, write = threading.Barrier(4), backlog.Backlog.write

    def side_by_side(self, *arguments):
        went_behind = write(self, *arguments)
        with contextlib.suppress(threading.BrokenBarrierError):
            all_four.wait(2)
        all_four.abort()
        counts.append(len(backlog._segments))
        return went_behind

    counts = []
    monkeypatch.setattr(backlog.Backlog, "write", side_by_side)
    models.assert_same(load(), TENSORS)
    assert counts[0] < 4


def test_an_exit_does_not_wait_for_the_rest_of_an_open_stream(hub):
    def hold_the_rest(request, reply):
        if reply.start >= 16 * MB:
            exiting.wait(60)

    add(hub, stack(64, MB))
    exiting = threading.Event()
    hub.fail(hold_the_rest, times=None)
    program = PRELUDE + (
        "from preheat._store import backlog; backlog._SMALLEST_SEGMENT = 1\n"
        "import atexit, threading, preheat\n"
        "stream = preheat.stream(sys.argv[1], framework='numpy'); next(stream)\n"
        "def at_exit():\n"
        "    threading.main_thread().join(); print(flush=True); input(); disk.open.set()\n"
        "threading.Thread(target=at_exit).start()\n"
        "atexit.register(lambda: print(disk.behind))"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program, SOURCE], text=True, **pipes) as process:
        process.stdout.readline()
        exiting.set()
        until(lambda: hub.sent(".safetensors") >= 64 * MB)
        behind, said = process.communicate("\n", 100)
    assert int(behind) < 32 * MB
    assert "Traceback" not in said, said
