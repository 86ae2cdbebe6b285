"""Pushing to members that are found on the LAN."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.lan.conftest import WRITE_TOKEN, Lan, meet
from tests.push.helpers import version
from tests.support import models

NAME = "preheat://team/policy"


def test_a_name_gets_no_second_home_while_its_first_is_switched_off(tmp_path):
    with ExitStack() as stack:
        lan, folder = Lan(stack, tmp_path), version(tmp_path)
        home, reader = meet(lan.member(PREHEAT_WRITE_TOKEN=WRITE_TOKEN), lan.member())
        lan.preheat(lan.host(), "push", folder, NAME, PREHEAT_WRITE_TOKEN=WRITE_TOKEN)
        pulled = lan.preheat(reader.host, "pull", NAME).stdout.strip()
        assert models.read(Path(pulled)) == models.read(folder)
        home.kill()
        lan.member(PREHEAT_WRITE_TOKEN=WRITE_TOKEN).ready()
        with pytest.raises(subprocess.SubprocessError, match="does not answer now"):
            lan.preheat(lan.host(), "push", folder, NAME, PREHEAT_WRITE_TOKEN=WRITE_TOKEN)
