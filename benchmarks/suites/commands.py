"""Commands as a user runs them: a new interpreter each time."""

import filecmp
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import checkpoints, runners
from benchmarks.harness import Result, Runner, TrialError, case
from benchmarks.runners import REPO
from tests.support.servers import require

PREHEAT = [sys.executable, "-m", "preheat"]
SAMPLE_EVERY = 0.002  # seconds; the kernel keeps no peak of anonymous memory


def peak_of_pull(bench, checkpoint):
    """The most anonymous memory, in bytes, that one `preheat pull` was seen to hold."""
    with runners.nginx_hub(bench) as hub, bench.scratch() as scratch:
        hub.add(REPO, checkpoint.folder)
        env = os.environ | hub.env | {"PREHEAT_CACHE": str(scratch / "cache")}
        out, err, peak = scratch / "stdout", scratch / "stderr", 0
        with out.open("wb") as stdout, err.open("wb") as stderr:
            command = [*PREHEAT, "pull", f"hf://{REPO}"]
            process = subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if found := re.search(r"RssAnon:\s+(\d+) kB", status):
                peak = max(peak, int(found[1]) * 1024)
            time.sleep(SAMPLE_EVERY)
        if process.returncode:
            raise TrialError(err.read_text())
        folder = Path(out.read_text().strip())
        for shard in checkpoint.shards:
            if not filecmp.cmp(shard, folder / shard.name, shallow=False):
                raise TrialError(f"{shard.name} is not the origin's")
        return peak


@case
def pull_memory(bench):
    """The peak anonymous memory of `preheat pull`, up to 10 GB. It needs 22 GB of disk."""
    require(sys.platform == "linux", "anonymous memory is read from Linux's /proc")
    sizes = checkpoints.dense(bench), checkpoints.many_small(bench), checkpoints.dense(bench, 10)
    for checkpoint in sizes:
        peak = peak_of_pull(bench, checkpoint)
        yield Result(f"Memory of pull: {checkpoint.label}", peak / 1e6, "MB", at_most=300)


@case
def ls(bench):
    """`preheat ls` on a cache that holds 20,000 tensors, Python's start-up included."""
    runner = Runner(
        "Preheat",
        lambda _: subprocess.check_output([*PREHEAT, "ls"], text=True),
        lambda listing: REPO in listing,
    )
    with runners.filled_cache(bench, checkpoints.many_small(bench)) as (_, _, env):
        [timing] = bench.race(runner, env=env)
    yield Result("preheat ls", timing.seconds, "s", [timing], at_most=0.4)
