"""The memory that `push` takes, for a small folder and for a large one."""

import os
import subprocess
import sys

from benchmarks import checkpoints, runners
from benchmarks.harness import Result, TrialError, case, forked
from tests.support.buckets import Bucket, Minio
from tests.support.preheat_server import PreheatServer

# A new interpreter, which counts in full: the kernel's own peak of all that was resident.
PROGRAM = """
import atexit, re, runpy, sys
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(re.search(r"VmHWM:\\s+(\\d+)", status())[1]))
runpy.run_module("preheat", run_name="__main__")
"""


def peak(checkpoint, dest, env):
    """The most megabytes that the command held. What it pushed is loaded again and compared."""
    command = [sys.executable, "-c", PROGRAM, "push", checkpoint.folder, dest, "--keep=1", "-q"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        raise TrialError(done.stderr[-2000:])
    pinned, kilobytes = done.stdout.split()

    def is_right():
        import preheat

        reader = preheat.Cache(f"{env['PREHEAT_CACHE']}-reader", max_size="10MB")
        sums = {}
        for name, tensor in reader.stream(pinned):
            sums |= runners.checksums({name: tensor})
        return sums == checkpoint.checksums

    if not forked(is_right, env):
        raise TrialError(f"what was pushed to {dest} is wrong")
    return int(kilobytes) * 1024 / 1e6


@case
def push_memory(bench):
    """The peak memory of `preheat push` to each kind of destination, for 1 GB and for 3 GB."""
    for checkpoint in (checkpoints.dense(bench), checkpoints.dense(bench, times=3)):
        size = f"{checkpoint.size / 1e9:.1f} GB"
        for kind in ("a folder", "MinIO", "a server"):
            with bench.scratch() as scratch:
                env = {"PREHEAT_CACHE": str(scratch / "cache"), "PREHEAT_WRITE_TOKEN": "write"}
                if kind == "a folder":
                    most = peak(checkpoint, scratch / "pushed", env)
                elif kind == "MinIO":
                    (scratch / "minio").mkdir()
                    with Minio(scratch / "minio") as minio:
                        most = peak(checkpoint, f"{Bucket(minio, 'push').url}/m", env | minio.env)
                else:
                    token = {"PREHEAT_WRITE_TOKEN": "write"}
                    with PreheatServer(scratch / "server", env=token) as server:
                        env["PREHEAT_SERVERS"] = server.url
                        most = peak(checkpoint, "preheat://bench/m", env)
                        if checkpoint is checkpoints.dense(bench):  # now there are bases to code on
                            other = checkpoints.dense(bench, name="old")
                            most = max(most, peak(other, "preheat://bench/m", env))
            yield Result(f"preheat push of {size} to {kind}", most, "MB", at_most=300)
