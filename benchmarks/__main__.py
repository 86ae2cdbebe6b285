"""Time Preheat and its peers in turn, on loopback, and print medians against the targets."""

import argparse
import compileall
import importlib
import json
import os
import pkgutil
import signal
import sys
from pathlib import Path

import pytest

from benchmarks import report, suites
from benchmarks.harness import CASES, Bench, Scratch, TrialError
from tests.support import environment, wire
from tests.support.servers import TOOLS


def parse_arguments():
    listing = "\n".join(f"  {name:19}{function.__doc__}" for name, function in CASES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"cases:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="default: all")
    add("--rounds", type=int, default=5, help="timed trials of each runner (default: 5)")
    add("--scale", type=float, default=1.0, help="model size; below 1, no target is judged")
    add("--folder", type=Path, default=TOOLS, help="work on this folder's disk (not a tmpfs)")
    add("--json", action="store_true", help="print JSON, with every trial's time")
    add("--chart", type=Path, metavar="PATH", help="draw the headline ratios as an SVG")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case named {unknown[0]}; choose from {', '.join(CASES)}")
    if arguments.rounds < 1 or arguments.scale <= 0:
        parser.error("--rounds and --scale must be above zero")
    return arguments


def run(bench, names):
    """Pairs of a case and its result, and the reasons of the cases that gave none."""
    results, problems = [], {}
    for name in names:
        print(f"{name} ...", file=sys.stderr, flush=True)
        try:
            for result in CASES[name](bench):
                results.append((name, result))
                print(f"  {result.title}: {result.value:.2f} {result.unit}", file=sys.stderr)
        except (TrialError, pytest.skip.Exception, pytest.fail.Exception) as error:
            problems[name] = str(error)
            print(f"  failed: {error}", file=sys.stderr)
    return results, problems


def main():
    for module in pkgutil.iter_modules(suites.__path__):
        importlib.import_module(f"{suites.__name__}.{module.name}")
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers and mounts go too
    # No trial is to compile what it imports: an installed package comes with its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    closed, port = wire.reserve()
    with closed, Scratch(prefix="benchmark-", dir=arguments.folder.resolve()) as folder:
        env = environment.isolated(os.environ, folder, f"http://127.0.0.1:{port}")
        os.environ.clear()
        os.environ.update(env)
        bench = Bench(folder, scale=arguments.scale, rounds=arguments.rounds)
        pairs, problems = run(bench, arguments.cases or CASES)

    results, judged = [result for _, result in pairs], arguments.scale >= 1
    setup = {"scale": arguments.scale, "rounds": arguments.rounds, **report.machine()}
    if arguments.json:
        rows = [report.as_json(name, result, judged=judged) for name, result in pairs]
        print(json.dumps({"setup": setup, "results": rows, "failed": problems}, indent=2))
    else:
        print(report.table(results, judged=judged), end="\n\n")
        print(", ".join(f"{name} {value}" for name, value in setup.items()))
        if problems:
            print(f"Did not finish: {', '.join(problems)}")
    if arguments.chart:
        arguments.chart.write_text(report.chart(results), encoding="utf-8")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
