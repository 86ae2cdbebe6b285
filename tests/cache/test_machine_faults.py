import errno
import fcntl
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys

import pytest

import preheat
from preheat._manifest import BLOCK_SIZE
from preheat._system import machine
from preheat._transfer import retry
from tests.support import models, tools
from tests.support.models import assert_same, layers_of
from tests.support.scene import (
    MB,
    SOURCE,
    WEIGHTS,
    add,
    assert_loaded,
    damage,
    data_files,
    size_of,
    stack,
    start_load,
    until,
)

TENSORS = stack(4, 5 * MB)


def load(source=SOURCE, **options):
    return preheat.load(source, framework="numpy", **options)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_after_a_kill_at_80_percent_only_what_was_missing_or_in_flight_is_fetched(hub, stop):
    tensors = stack(25, BLOCK_SIZE)
    size = size_of(tensors)
    add(hub, tensors)
    hub.hold_after(int(0.8 * size))
    # How many connections there are follows the clock, so here it is fixed.
    code = (
        "from unittest import mock; from preheat import _cli\n"
        "with mock.patch('preheat._transfer.governor.MOST_CONNECTIONS', 4): _cli.main()"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, "pull", SOURCE], **pipes) as process:
        try:
            assert hub.held.wait(60)
            until(lambda: len(preheat.Cache().list()[0].layers) >= 20 - 5)
        finally:
            process.send_signal(stop)
        out, err = process.communicate(timeout=30)
    assert (process.returncode, out) == (130 if stop == signal.SIGINT else -9, "")
    assert "Traceback" not in err
    assert not list(preheat.Cache().path.rglob(f"*{WEIGHTS}"))
    hub.release()
    hub.reset()
    missing = 25 - len(preheat.Cache().list()[0].layers)
    assert_same(load(), tensors)
    assert hub.sent(WEIGHTS) == missing * BLOCK_SIZE


def test_a_stopped_process_does_not_hold_up_the_next(hub, monkeypatch):
    monkeypatch.setattr(retry, "SILENCE", 1.0)
    source = add(hub, TENSORS)
    hub.hold_after(6 * MB)
    process = start_load(source)
    try:
        assert hub.held.wait(60)
        process.send_signal(signal.SIGSTOP)
        hub.release()
        assert_same(load(source), TENSORS)
    finally:
        process.send_signal(signal.SIGCONT)
    assert_loaded(process, TENSORS)


@pytest.mark.parametrize("lockf", ["raise OSError(37, 'No locks available')", "pass"])
def test_locks_that_fail_or_always_succeed_change_no_byte(hub, lockf):
    source = add(hub, TENSORS)
    hub.link_rate = 60e6
    broken = f"import fcntl\ndef lock(*_):\n    {lockf}\nfcntl.lockf = fcntl.flock = lock\n"
    for process in [start_load(source, before=broken) for _ in range(3)]:
        assert_loaded(process, TENSORS)
    assert all(result.ok for result in preheat.Cache().verify())


@pytest.mark.parametrize("harm", ["edit", "cut", "grow", "delete", "no ledger", "torn ledger"])
def test_a_cached_file_that_was_harmed_is_noticed(hub, cache, harm):
    add(hub, TENSORS)
    load()
    [data] = data_files(cache)
    [ledger] = cache.path.glob("files/*.ledger")
    {
        "edit": lambda: damage(data, 12 * MB),
        "cut": lambda: os.truncate(data, 17 * MB),
        "grow": lambda: os.truncate(data, 30 * MB),
        "delete": data.unlink,
        "no ledger": ledger.unlink,
        "torn ledger": lambda: os.truncate(ledger, ledger.stat().st_size // 2),
    }[harm]()
    hub.reset()
    assert_same(load(), TENSORS)
    if harm in ("edit", "cut", "grow"):
        assert hub.sent(WEIGHTS) <= 5 * MB


def test_rot_that_leaves_the_mtime_is_found_by_verify(hub, cache):
    add(hub, TENSORS)
    load()
    damage(data_files(cache)[0], 12 * MB, unseen=True)
    hub.reset()
    assert_same(load(verify=True), TENSORS)
    assert hub.sent(WEIGHTS) == BLOCK_SIZE


def test_marks_that_were_not_synced_are_hashed_again_after_a_boot(hub, cache, monkeypatch):
    add(hub, TENSORS)
    load()
    damage(data_files(cache)[0], 12 * MB, unseen=True)  # as if its page never reached the disk
    monkeypatch.setattr(machine, "boot_id", lambda: b"next one")
    assert_same(load(), TENSORS)


@pytest.mark.parametrize("pattern", ["records/*/*", "history", "format", "locks"])
@pytest.mark.parametrize("content", [b"", b"\xff\x00garbage"])
def test_damaged_records_cost_no_download(hub, cache, pattern, content):
    add(hub, stack())
    load()
    for path in cache.path.glob(pattern):
        path.write_bytes(content)
    hub.reset()
    assert_same(load(), stack())
    assert hub.sent(WEIGHTS) == 0
    assert [model.complete for model in cache.list()] == [True]


def test_a_cache_that_is_deleted_under_a_live_object_fills_again(hub, cache):
    add(hub, stack())
    tensors = cache.load(SOURCE, framework="numpy")
    shutil.rmtree(cache.path)
    assert_same(cache.load(SOURCE, framework="numpy"), stack())
    assert_same(tensors, stack())


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    (tmp_path / "format").write_text("preheat store 99\n")
    with pytest.raises(preheat.StoreError, match="Upgrade Preheat"):
        preheat.Cache(tmp_path)


def test_a_cache_folder_that_cannot_be_made_goes_through_memory(hub, tmp_path):
    add(hub, stack(), shards=2)
    (tmp_path / "file").touch()
    cache = preheat.Cache(tmp_path / "file" / "cache")
    with pytest.warns(preheat.PreheatWarning, match="going through memory"):
        assert_same(cache.load(SOURCE, framework="numpy"), stack())
    with (
        pytest.raises(preheat.StoreError, match="cannot be written"),
        pytest.warns(preheat.PreheatWarning),
    ):
        cache.pull(SOURCE)


def _load_in_child(source, layers):
    assert_same(load(source, layers=layers), layers_of(TENSORS, layers))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("origin", ["hub", "minio"])
def test_a_forked_child_loads_too(request, origin):
    place = request.getfixturevalue(origin)
    if origin == "hub":
        source = add(place, TENSORS)
    else:
        place.put(models.checkpoint(TENSORS), "m")
        source = f"{place.url}/m"
    load(source, layers=0)
    job = preheat.preload(source, layers=[1, 2])
    child = multiprocessing.get_context("fork").Process(
        target=_load_in_child, args=(source, [0, 2, 3])
    )
    child.start()
    child.join(60)
    child.kill()
    job.wait()
    assert child.exitcode == 0


def test_a_write_that_fails_is_an_error_and_never_a_short_file(hub, monkeypatch):
    add(hub, TENSORS)
    real = os.pwrite

    def pwrite(fd, data, offset):
        if offset > 12 * MB:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(fd, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        with pytest.raises(preheat.NoSpaceError, match="preheat prune"):
            load()
    assert_same(load(), TENSORS)


def test_without_linux_calls_it_still_loads(hub, monkeypatch):
    add(hub, TENSORS)
    monkeypatch.setattr("preheat._system.libc.fallocate", None)
    monkeypatch.setattr("preheat._system.mapping._MADV_HUGEPAGE", None)
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(fcntl, "F_OFD_SETLK", raising=False)
    assert_same(load(), TENSORS)
    assert_same(preheat.Cache(max_size="5MB").load(SOURCE, framework="numpy"), TENSORS)


@pytest.fixture
def on_tmpfs(tmp_path):
    """Runs a shell script with a small file system at $PREHEAT_CACHE. It can call `preheat`."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    mount = tmp_path / "mount"
    mount.mkdir()
    probe = [*unshare, "mount", "-t", "tmpfs", "tmpfs", mount]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        tools.missing("a tmpfs cannot be mounted here")

    def run(size, script):
        start = f"""
            mount -t tmpfs -o size={size} tmpfs "$PREHEAT_CACHE" || exit
            preheat() {{ "$PYTHON" -m preheat "$@"; }}
            load() {{ "$PYTHON" -c "$LOAD" "$1" "${{2:-{{\\}}}}" >/dev/null; }}
        """
        from tests.support.scene import LOAD

        env = os.environ | {"PREHEAT_CACHE": str(mount), "PYTHON": sys.executable, "LOAD": LOAD}
        command = [*unshare, "bash", "-c", start + script]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        return done.stdout.splitlines(), done.stderr

    return run


def test_a_disk_that_is_too_small_is_refused_up_front(hub, on_tmpfs):
    add(hub, TENSORS)
    out, err = on_tmpfs(
        "12m", f"""preheat pull {SOURCE}; echo $?; load {SOURCE} '{{"layers": 1}}'; echo $?"""
    )
    assert out == ["1", "0"]
    assert "needs 21.0 MB more" in err
    assert hub.sent(WEIGHTS) < 6 * MB


def test_a_cached_layer_loads_from_a_disk_that_has_filled_up(hub, on_tmpfs):
    add(hub, stack(4, MB + 1))
    out, err = on_tmpfs(
        "8m",
        f"""
        load {SOURCE} '{{"layers": [0, 2]}}'
        cat /dev/zero >"$PREHEAT_CACHE/ballast" 2>/dev/null
        load {SOURCE} '{{"layers": [0, 2]}}'; echo $?
        preheat pull {SOURCE}; echo $?
        rm "$PREHEAT_CACHE/ballast"
        preheat pull {SOURCE} >/dev/null && preheat verify >/dev/null; echo $?
        """,
    )
    assert out == ["0", "1", "0"], err
    assert "no room left" in err
    assert "Traceback" not in err


def test_a_read_only_cache_serves_what_it_has_and_passes_the_rest(hub, on_tmpfs):
    add(hub, stack())
    add(hub, stack(seed=1), "org/other")
    out, err = on_tmpfs(
        "32m",
        f"""
        preheat pull {SOURCE}
        mount -o remount,ro,bind "$PREHEAT_CACHE"
        preheat pull {SOURCE}
        load {SOURCE}; echo $?
        load org/other; echo $?
        preheat verify >/dev/null; echo $?
        preheat rm --yes {SOURCE}; echo $?
        """,
    )
    assert out == [out[0], out[0], "0", "0", "0", "1"], err
    assert hub.sent(WEIGHTS) < 8.1 * MB
    assert "going through memory" in err
