"""`preheat pull --follow`."""

import json
import subprocess
import sys
from pathlib import Path

from tests.follow.helpers import files
from tests.support import models
from tests.support.scene import REPO, SOURCE, until


def test_pull_prints_each_new_folder(hub, cli):
    hub.add(REPO, files(0))
    process, folders = cli.start("pull", SOURCE, "--follow", "--interval", "0.02"), []
    for number in range(3):
        folders.append(Path(process.stdout.readline().rstrip("\n")))
        assert models.read(folders[-1]) == files(number)
        if number < 2:
            hub.add(REPO, files(number + 1))
    until(lambda: not folders[0].exists())
    assert models.read(folders[1]) == files(1)
    process.terminate()
    assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == 0

    process = cli.start("pull", SOURCE, "--follow", "--layers", "1", "--json")
    assert json.loads(process.stdout.readline())["layers"] == [1]


def test_sigterm_ends_it_even_inside_a_finalizer():
    program = """
import os, signal, time
from preheat._cli.output import exit_0_on_sigterm
class Dropped:
    def __del__(self):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(30)
exit_0_on_sigterm()
Dropped()
raise SystemExit("it went on")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
