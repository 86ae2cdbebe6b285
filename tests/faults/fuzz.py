"""Fuzz one of Preheat's parsers: python -m tests.faults.fuzz TARGET --seconds 60

It needs Linux and atheris (pip install atheris). Only a `preheat.Error` may come out of a parser,
within a cap on time and memory. An input that breaks this is printed, and the exit status is 1.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import threading
from pathlib import Path

LONGEST_INPUT = 8192
CPU_SECONDS = 2  # for one input: hundreds of times what any needs. A busy machine does not count
MEMORY = 256 << 20  # over what the process has at its start
M_ARENA_MAX = -8  # from malloc.h


class TooSlow(BaseException):
    """No parser catches it."""


def too_slow(*_):
    raise TooSlow


def fuzz(atheris, target, folder, seconds, seed):
    """Never returns: libFuzzer ends the process."""
    from preheat import Error

    def attempt(data):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            check(data)
        except Error:
            pass
        except BaseException:
            print(f"The input: {data!r}", flush=True)
            raise
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    os.chdir(folder)
    os.mkdir("corpus")
    for number, data in enumerate(target.seeds):
        Path("corpus", str(number)).write_bytes(data)
    # Or a server's threads would take the cap with room that they never use.
    threading.stack_size(1 << 20)
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    check = (running := contextlib.ExitStack()).enter_context(target.started())
    for data in target.seeds:
        check(data)
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + MEMORY, size + MEMORY))
    signal.signal(signal.SIGPROF, too_slow)
    flags = {
        "max_total_time": seconds,
        "max_len": LONGEST_INPUT,
        "seed": seed,
        "timeout": 120,  # for a hang that uses no CPU, or that a signal cannot end
        "rss_limit_mb": 0,
        "exact_artifact_path": "finding",
        "report_slow_units": 120,
        "print_final_stats": 1,
    }
    atheris.Setup(["fuzz", "corpus", *(f"-{k}={v}" for k, v in flags.items())], attempt)
    with running:
        atheris.Fuzz()


def main():
    try:
        import atheris
    except ImportError:
        sys.exit("Fuzzing needs atheris: .venv/bin/pip install atheris")
    with atheris.instrument_imports(include=["preheat"], enable_loader_override=False):
        from tests.faults import warm  # noqa: F401  # what is imported later is not seen
        from tests.faults.fuzz_targets import TARGETS

    parser = argparse.ArgumentParser("python -m tests.faults.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="+", choices=[*TARGETS, "all"])
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--seed", type=int, default=0, help="0 picks one")
    options = parser.parse_args()
    failed = []
    for name in TARGETS if "all" in options.targets else options.targets:
        print(f"Fuzzing {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            arguments = atheris, TARGETS[name], folder, options.seconds, options.seed
            child = multiprocessing.get_context("fork").Process(target=fuzz, args=arguments)
            child.start()
            child.join()
            if child.exitcode:
                failed.append(name)
                if (finding := Path(folder, "finding")).exists():  # after a hang
                    print(f"The input: {finding.read_bytes()!r}", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
