"""Folders of tests that run in a network namespace, which their `test_in_namespace.py` makes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import docs, namespace, tools


def ignore_collect(collection_path):
    """Outside a namespace, only the file that makes one runs. Inside, all but that one do."""
    if collection_path.match("test_*.py"):
        return (collection_path.stem == "test_in_namespace") == namespace.is_inside() or None
    return None


def each_file(runner):
    """Marks a test that takes, as `file`, each of the other test files beside `runner`."""
    files = sorted(set(Path(runner).parent.glob("test_*.py")) - {Path(runner)})
    return pytest.mark.parametrize("file", files, ids=lambda file: file.stem)


def run_file(file, folder):
    done = namespace.run(
        [sys.executable, "-m", "pytest", "-q", file, f"--basetemp={folder / 'child'}"],
        cwd=docs.ROOT,
        env=os.environ | {"XDG_CACHE_HOME": str(tools.TOOLS.parent), "PYTEST_ADDOPTS": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        pytest.fail(done.stdout, pytrace=False)
    if skipped := [line for line in done.stdout.splitlines() if line.startswith("SKIPPED")]:
        tools.missing("\n".join(skipped))
