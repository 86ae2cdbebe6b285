"""Runs the other files of this folder in a network namespace that has only loopback.

Chromium connects a UDP socket to a public address to look for an IPv6 route, whatever its flags.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.browser import site
from tests.support import docs, namespace, tools

FILES = sorted(set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)})


@pytest.mark.timeout(600)
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_in_chromium(file, tmp_path):
    site.require_programs()
    done = namespace.run(
        [sys.executable, "-m", "pytest", "-q", file, f"--basetemp={tmp_path / 'child'}"],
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


def test_chromium_is_not_started_outside(monkeypatch):
    monkeypatch.setattr(namespace, "is_inside", lambda: False)
    monkeypatch.setitem(sys.modules, "playwright.sync_api", None)  # even if the guard is broken
    with pytest.raises(RuntimeError, match="only loopback"), site.launch():
        pass
