"""Pushing to members that are found on the LAN."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.lan.conftest import WRITE_TOKEN, Lan, meet
from tests.push.helpers import version
from tests.support import models

NAME = "preheat://team/policy"
# The command, asking until so many members have answered. A busy one may miss the first question.
HEARING = """
import runpy, sys
from preheat._cache.servers.roster import Roster
count, ask = int(sys.argv.pop(1)), Roster.ask_lan
def ask_lan(roster, **options):
    while len(roster.members()) < count:
        ask(roster, **options)
Roster.ask_lan = ask_lan
runpy.run_module("preheat", run_name="__main__")
"""


def test_a_name_whose_home_is_switched_off(tmp_path):
    def push(name, folder, **options):
        lan.preheat(client, "push", folder, name, **options, **writer)

    def pulled(name, cache, members=1):
        done = lan.python(client, "-c", HEARING, str(members), "pull", name, cache=cache)
        return models.read(Path(done.stdout.strip()))

    with ExitStack() as stack:
        lan, old, new = Lan(stack, tmp_path), version(tmp_path), version(tmp_path)
        writer, client, reader = {"PREHEAT_WRITE_TOKEN": WRITE_TOKEN}, lan.host(), tmp_path / "r"
        first = lan.member(**writer).ready()
        push(NAME, old)
        first.kill()
        second = lan.member(**writer).ready()
        with pytest.raises(subprocess.SubprocessError, match="does not answer now"):
            push(NAME, new)
        push(NAME, new, cache=tmp_path / "knows nothing")
        meet(first := lan.member(first.host, **writer), second)
        assert pulled(NAME, reader, members=2) == models.read(new)
        second.kill()
        assert pulled(NAME, reader) == models.read(new)
        push(NAME, newest := version(tmp_path))
        assert pulled(NAME, reader) == models.read(newest)
