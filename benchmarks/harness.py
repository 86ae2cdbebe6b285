"""Timing that is fair to every runner.

Runners take turns, in an order that rotates. Each trial is a fork made after all imports, with an
empty scratch folder, and its result is checked after the clock stops.
"""

import gc
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

CASES = {}
TRIAL_LIMIT = 900  # seconds; ten times the slowest trial of an ordinary machine


def case(function):
    """Register a generator of `Result`s that takes a `Bench`. Its docstring describes it."""
    CASES[function.__name__.replace("_", "-")] = function
    return function


class TrialError(Exception):
    """A runner failed, or gave the wrong bytes."""


@dataclass
class Runner:
    """One way to do a case's job. Each function runs in the trial's own process."""

    name: str
    run: Callable[[Path], object]
    """Timed. Takes the scratch folder."""
    check: Callable[[object], bool]
    """Whether what `run` returned is right."""
    before: Callable[[Path], object] = lambda scratch: None
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class Timing:
    name: str
    samples: list[float]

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
    """Drawn in the chart."""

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
    """The result of `function()` in a child, whose output is shown only if it fails."""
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
                process.join(30)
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
            _, modules = self._trial(runner, env)
            for module in modules:
                with suppress(ImportError):  # an alias that its owner puts in sys.modules
                    importlib.import_module(module)
        timings = [Timing(runner.name, []) for runner in runners]
        for number in range(self.rounds):
            for turn in range(len(runners)):
                index = (number + turn) % len(runners)
                timings[index].samples.append(self._trial(runners[index], env)[0])
        return timings

    def _trial(self, runner, env):
        def trial():
            known = set(sys.modules)
            runner.before(scratch)
            # A virtual machine's first touch of a page is slow, so touch and free plenty first.
            np.ones(int(3e9 * min(self.scale, 1)), np.uint8)
            start = time.perf_counter()
            result = runner.run(scratch)
            seconds = time.perf_counter() - start
            if not runner.check(result):
                raise TrialError("its result is wrong")
            return seconds, [module for module in list(sys.modules) if module not in known]

        # Or a child's first collection would copy every page of the parent's objects.
        gc.freeze()
        with self.scratch() as scratch:
            try:
                return forked(trial, env | runner.env)
            except TrialError as error:
                raise TrialError(f"{runner.name}: {error}") from None


class Scratch(tempfile.TemporaryDirectory):
    def __enter__(self):
        return Path(self.name)
