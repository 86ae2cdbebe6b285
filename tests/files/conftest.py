import json
import math
import sys
import warnings
from typing import NamedTuple

import pytest

from preheat import _cli
from preheat._transfer import display, scan


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run(capsys, monkeypatch):
    """`run(*args)` is the command, in this process. It must exit with `code`."""
    # Or a busy machine would add lines of progress to what it says.
    monkeypatch.setattr(display, "_QUIET_SECONDS", math.inf)

    def run(*args, code=0):
        monkeypatch.setattr(sys, "argv", ["preheat", *map(str, args)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as ended:
            _cli.main()
        result = Result(ended.value.code or 0, *capsys.readouterr())
        assert result.code == code, result.err
        return result

    return run


@pytest.fixture
def small_windows(monkeypatch):
    """So that a small file passes through memory in many windows."""
    monkeypatch.setattr(scan, "WINDOW", 100_000)
