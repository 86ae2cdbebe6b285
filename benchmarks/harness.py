"""Timing that is fair to every runner.

Runners take turns, in an order that rotates. Each trial is a fork made after all imports, with an
empty scratch folder, and its result is checked after the clock stops. It then exits by itself,
untimed, before the next begins.
"""

import functools
import gc
import importlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tests.support import namespace
from tests.support.tools import TOOLS

CASES = {}
TRIAL_LIMIT = 900  # seconds; ten times the slowest trial of an ordinary machine


def case(function):
    """Register a generator of `Result`s that takes a `Bench`. Its docstring describes it."""
    CASES[function.__name__.replace("_", "-")] = function
    return function


def loopback_only(function):
    """Make a case run in a network namespace with no way out, in an interpreter of its own."""

    @functools.wraps(function)
    def run(bench):
        if namespace.is_inside():
            yield from function(bench)
            return
        with bench.scratch() as folder:
            command = [sys.executable, "-m", "benchmarks", function.__name__.replace("_", "-")]
            command += [f"--scale={bench.scale}", f"--rounds={bench.rounds}", f"--folder={folder}"]
            env = os.environ | {"XDG_CACHE_HOME": str(TOOLS.parent)}
            options = {"env": env, "cwd": Path(__file__).parents[1], "text": True}
            done = namespace.run([*command, "--json"], capture_output=True, **options)
        if done.returncode:
            raise TrialError(done.stderr[-4000:])
        for row in json.loads(done.stdout)["results"]:
            del row["case"], row["met"]
            timings = [Timing(t["name"], t["samples"], t["exits"]) for t in row.pop("timings")]
            yield Result(**row, timings=timings)

    return run


class TrialError(Exception):
    """A runner failed, or gave the wrong bytes."""


@dataclass
class Runner:
    """One way to do a case's job. Each function but `around` runs in the trial's own process."""

    name: str
    run: Callable[[Path], object]
    """Timed. Takes the scratch folder."""
    check: Callable[[object], bool]
    """Whether what `run` returned is right."""
    before: Callable[[Path], object] = lambda scratch: None
    env: dict[str, str] = field(default_factory=dict)
    around: Callable[[], AbstractContextManager] = nullcontext
    """Entered before the process starts, and left once it has ended. It may yield more `env`."""


@dataclass
class Timing:
    name: str
    samples: list[float]
    exits: list[float] = field(default_factory=list)
    """For each sample, the seconds from the clock's stop to the end of its process."""

    @property
    def seconds(self):
        return statistics.median(self.samples)


@dataclass
class Result:
    title: str
    value: float
    unit: str
    timings: list[Timing] = field(default_factory=list)
    """Preheat's, then the one it is compared with, then that peer's slower settings."""
    at_least: float | None = None
    at_most: float | None = None
    aim: float | None = None
    """A goal beyond `at_least`."""
    headline: bool = False
    """Drawn in the chart, so only against a peer at its best."""

    @property
    def met(self):
        """None where there is no target."""
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most


def speedup(title, ours, *peers, **target):
    """How many times as fast Preheat is as the fastest of `peers`."""
    peers = sorted(peers, key=lambda timing: timing.seconds)
    return Result(title, peers[0].seconds / ours.seconds, "x speed", [ours, *peers], **target)


def growth(title, large, small, **target):
    """How many times as long the large job takes."""
    return Result(title, large.seconds / small.seconds, "x time", [large, small], **target)


def forked(function, env=()):
    """The result of `function()` in a child that has ended. Its output is shown if it fails."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child():
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        os.environ.update(env)
        try:
            sender.send((True, function()))
        except BaseException:
            sender.send((False, traceback.format_exc()))

    with tempfile.TemporaryFile() as output, receiver:
        process = context.Process(target=child)
        with sender:
            process.start()
        ok, value = False, f"no result in {TRIAL_LIMIT} s"
        try:
            if receiver.poll(TRIAL_LIMIT):
                ok, value = receiver.recv()
                process.join(TRIAL_LIMIT if ok else 0)
                if ok and process.exitcode != 0:
                    ok, value = False, f"it gave a result, but its exit code is {process.exitcode}"
        except EOFError:
            value = "the process died"
        finally:
            process.kill()
            process.join()
        if not ok:
            output.seek(0)
            raise TrialError(output.read()[-2000:].decode(errors="replace") + value)
    return value


class Bench:
    """One run's settings, and the folder that its cases share."""

    def __init__(self, folder, *, scale=1.0, rounds=5):
        self.folder = folder
        self.scale = scale
        self.rounds = rounds

    def scratch(self):
        """A new folder on the benchmark's disk, for a `with` block."""
        return Scratch(dir=self.folder)

    def race(self, *runners, env=()):
        """A `Timing` for each runner, in their order."""
        env = dict(env)
        os.sync()  # so that no trial pays for writing out the fixtures
        # A round that does not count shows what each runner imports lazily, and warms the origin.
        for runner in runners:
            *_, modules = self.trial(runner, env)
            for module in modules:
                with suppress(ImportError):  # an alias that its owner puts in sys.modules
                    importlib.import_module(module)
        timings = [Timing(runner.name, []) for runner in runners]
        for number in range(self.rounds):
            for turn in range(len(runners)):
                index = (number + turn) % len(runners)
                seconds, exit_seconds, _ = self.trial(runners[index], env)
                timings[index].samples.append(seconds)
                timings[index].exits.append(exit_seconds)
        return timings

    def trial(self, runner, env):
        """The seconds that one run took, those that its exit took, and the modules it imported."""

        def trial():
            runner.before(scratch)
            known = set(sys.modules)
            # A virtual machine's first touch of a page is slow, so touch and free plenty first.
            np.ones(int(3e9 * min(self.scale, 1)), np.uint8)
            start = time.perf_counter()
            result = runner.run(scratch)
            stop = time.perf_counter()
            if not runner.check(result):
                raise TrialError("its result is wrong")
            return start, stop, [module for module in list(sys.modules) if module not in known]

        # Or a child's first collection would copy every page of the parent's objects.
        gc.freeze()
        try:
            with self.scratch() as scratch, runner.around() as more:
                start, stop, modules = forked(trial, env | runner.env | (more or {}))
                return stop - start, time.perf_counter() - stop, modules
        except TrialError as error:
            raise TrialError(f"{runner.name}: {error}") from None


class Scratch(tempfile.TemporaryDirectory):
    def __enter__(self):
        return Path(self.name)
