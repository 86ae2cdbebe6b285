"""Kill a push at each of its requests in turn, or in a folder at its renames and syncs.

Of those, every seventh by default; `SWEEP=all` tries every one.
"""

import itertools
import os
import random
import signal
import threading
import traceback

import numpy as np
import pytest

import preheat
from preheat._http import connections
from tests.faults import injection
from tests.push.helpers import listed, new_node, to, version
from tests.support import models

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def in_child(prepare, push):
    """Whether the push was killed."""
    if (child := os.fork()) == 0:
        try:
            prepare()
            push()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def kill_at_request(number):
    count, real = itertools.count(1), connections.exchange

    def exchange(*arguments, **options):
        if next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)

    connections.exchange = exchange


def seen(cache, source):
    """Which checkpoint a reader gets: all of its tensors' bytes."""
    return {name: it.tobytes() for name, it in cache.load(source, framework="numpy").items()}


def checkpoint(folder):
    """Two shards of one tensor each, which differ from every other's."""
    tensors = {f"layers.{n}.w": np.frombuffer(os.urandom(64), np.uint8) for n in range(2)}
    return models.write(models.checkpoint(tensors, 2), folder / os.urandom(8).hex())


def sweep(dest, tmp_path, kill, step=1):
    old, reader, killed = checkpoint(tmp_path), new_node(), set()
    preheat.push(old, dest)
    for number in itertools.count(1, step):
        new = checkpoint(tmp_path)
        was_killed = in_child(
            lambda: kill(number),  # noqa: B023
            lambda: preheat.push(new, dest, tag="last", keep=1),  # noqa: B023
        )
        got = seen(reader, dest)
        assert got in (seen(reader, old), seen(reader, new)), number
        if not was_killed:
            break
        killed.add(got == seen(reader, new))
        # Pushing it again ends well, and leaves nothing of the one that was killed.
        assert [preheat.push(new, dest, tag="last", keep=1)] == listed(dest), number
        old = new
    assert got == seen(reader, f"{dest}@last") == seen(reader, new)
    return killed


@to("server", "minio")
def test_at_each_request(dest, tmp_path):
    outcomes = sweep(dest, tmp_path, kill_at_request)
    assert outcomes == ({False} if dest.startswith("preheat:") else {False, True})


@pytest.mark.parametrize("kind", ["rename", "sync"])
def test_at_each_step_in_a_folder(kind, tmp_path):
    dest, step = str(tmp_path / "policy"), 1 if os.environ.get("SWEEP") == "all" else 7
    outcomes = sweep(dest, tmp_path, lambda n: injection.inject(kind, n, "kill"), step)
    assert outcomes == {False, True}


@pytest.mark.parametrize("seed", range(3))
def test_a_push_that_has_returned_outlives_a_power_cut(seed, tmp_path):
    (shadow := tmp_path / "shadow").mkdir()
    folder, dest = version(tmp_path), tmp_path / "policy"

    def shadow_syncs():
        injection.shadow_syncs(shadow)
        real, turn = os.fsync, threading.Lock()  # or an earlier look at a folder could be kept last

        def fsync(fd):
            with turn:
                real(fd)

        os.fsync = fsync

    assert not in_child(shadow_syncs, lambda: preheat.push(folder, dest))
    injection.cut_power(dest, shadow, random.Random(seed))
    models.assert_same(preheat.load(dest, framework="numpy"), models.reference(folder))
