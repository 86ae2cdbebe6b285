"""`preheat pull --follow`."""

import json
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
