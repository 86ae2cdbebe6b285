"""Runs the other files of this folder in a network namespace that has only loopback.

Chromium connects a UDP socket to a public address to look for an IPv6 route, whatever its flags.
"""

import sys

import pytest

from tests.browser import site
from tests.support import confined, namespace


@pytest.mark.timeout(600)
@confined.each_file(__file__)
def test_in_chromium(file, tmp_path):
    site.require_programs()
    confined.run_file(file, tmp_path)


def test_chromium_is_not_started_outside(monkeypatch):
    monkeypatch.setattr(namespace, "is_inside", lambda: False)
    monkeypatch.setitem(sys.modules, "playwright.sync_api", None)  # even if the guard is broken
    with pytest.raises(RuntimeError, match="only loopback"), site.launch():
        pass
