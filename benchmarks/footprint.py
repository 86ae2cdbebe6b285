"""The peak memory of a load, wherever it is kept, from its start until its process has ended."""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import TrialError
from tests.support.servers import require

SAMPLE_EVERY = 0.005  # seconds; the kernel keeps no such peak
CACHESTAT = 451  # the system call's number, on every architecture

# A new interpreter, since a fork would reuse its parent's free memory unseen.
PROGRAM = """
import json, sys, torch, preheat
from benchmarks.runners import checksums
cache = preheat.Cache(sys.argv[2])
print(flush=True)
input()
{work}
with open(sys.argv[3], "w") as file:
    json.dump(sums, file)
"""
LOAD = """
tensors = cache.load(sys.argv[1])
sums = checksums(tensors)
"""
STREAM = """
sums = {}
for name, tensor in cache.stream(sys.argv[1]):
    sums |= checksums({name: tensor})
"""


def field(path, name):
    """A size in one of /proc's tables, in bytes."""
    found = re.search(rf"^{name}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return int(found[1]) * 1024 if found else 0


def held(pid):
    """Anonymous memory, and the machine's shared memory: a memfd need not be mapped to count."""
    return field(f"/proc/{pid}/status", "RssAnon") + field("/proc/meminfo", "Shmem")


def page_cache(folder, pid):
    """Bytes in memory of the files in `folder`, and of those on its disk that `pid` has open."""
    paths = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    with suppress(OSError):  # it has ended
        paths += Path(f"/proc/{pid}/fd").iterdir()
    device, pages = folder.stat().st_dev, {}
    for path in paths:
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if (status := path.stat()).st_dev == device and path.is_file():
                pages[status.st_ino] = cached_pages(path)
    return sum(pages.values()) * os.sysconf("SC_PAGE_SIZE")


def cached_pages(path):
    whole, counts = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
    with path.open("rb", buffering=0) as file:
        failed = ctypes.CDLL(None).syscall(CACHESTAT, file.fileno(), whole, counts, 0)
    require(not failed, "counting a file's pages in memory needs Linux 6.5")
    return counts[0]


def peak(work, source, checkpoint, cache, env, *, with_page_cache):
    """The most bytes that `work` was seen to add, with the empty folder `cache` as its cache."""
    with tempfile.NamedTemporaryFile() as sums, tempfile.TemporaryFile() as errors:
        command = [sys.executable, "-c", PROGRAM.format(work=work), source, cache, sums.name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        root, most = Path(__file__).parents[1], 0
        with subprocess.Popen(command, env=os.environ | env, cwd=root, **pipes) as process:
            if process.stdout.readline():
                before = held(process.pid)
                os.write(process.stdin.fileno(), b"\n")
                while process.poll() is None:
                    cached = page_cache(cache, process.pid) if with_page_cache else 0
                    most = max(most, held(process.pid) - before + cached)
                    time.sleep(SAMPLE_EVERY)
        if process.returncode:
            errors.seek(0)
            raise TrialError(errors.read()[-2000:].decode(errors="replace"))
        if json.load(sums) != checkpoint.checksums:
            raise TrialError("the load whose memory was measured gave wrong bytes")
    return most
