"""Ray runs only in a network namespace that has nothing but loopback."""

import importlib.metadata
import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import namespace, tools

# `ray_cluster.shut_in` was checked against this release's source. Check it again for another.
CHECKED = "2.61."


@pytest.fixture(scope="module")
def seen():
    try:
        version = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        version = ""
    tools.require(version.startswith(CHECKED), f"Ray {CHECKED}* is not installed")
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # a socket's path has to be short
        done = namespace.run(
            [sys.executable, "-m", "tests.preload.ray_cluster", folder],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"RAY_TMPDIR": folder},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(Path(folder, "seen.json").read_text())


# One test, so that parallel runners start one cluster between them.
@pytest.mark.timeout(400)
def test_plans_and_stages_reach_every_node_and_those_that_join(seen):
    assert (len(seen["alone"]), len(seen["joined"])) == (1, 2)
    for node in seen["joined"]:
        assert [model["status"] for model in node["models"]] == ["failed", "ready"]
        assert node["error"].startswith("hf://org/gone: ")
        assert node["cached"]["hf://org/planned"] == [0, 1, 2, 3]
    assert [node["cached"]["hf://org/shared"] for node in seen["swarm"]] == [[0, 1, 2, 3]] * 2
    assert seen["reads"] < 1.5
    assert seen["members"] >= 2 > seen["members left"] == 0
    assert seen["chosen"] == [True]
    assert "not a list" in seen["a list"]
    assert "the head is gone" in seen["no head"]
    assert seen["cancelled"].startswith("CancelledError: ")

    assert "of 2 nodes have finished" in seen["short of nodes"]
    assert seen["source"] == f"hf://org/staged@{seen['commit']}"
    for step in ("stages", "replaced"):
        nodes = seen[step]
        assert [(node["stage"], node["error"]) for node in nodes] == [
            ([0, 2], None),
            ([1, 2], None),
        ]
        assert [node["cached"]["hf://org/staged"] for node in nodes] == [[0, 1], [2, 3]]
        assert {node["models"][0]["source"] for node in nodes} == {seen["source"]}
    assert seen["replaced"][1]["node_id"] != seen["stages"][1]["node_id"]
    assert "hf://org/planned" not in seen["replaced"][1]["cached"]
