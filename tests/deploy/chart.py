"""Rendering the chart. `helm template` and `helm lint` ask no cluster."""

import json
import os
import subprocess
from pathlib import Path

from ruamel.yaml import YAML

from tests.support import tools

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "chart"
IMAGE = {"image": {"repository": "yours/preheat"}}


def helm(*args, values):
    return subprocess.run(
        [tools.require("helm"), *map(str, args), "--values=-"],
        input=json.dumps(values),
        env={"HOME": os.environ["HOME"], "KUBECONFIG": os.devnull},
        capture_output=True,
        text=True,
    )


def parse(text):
    """`{"Kind/name": object}`."""
    found = [item for item in YAML(typ="safe").load_all(text) if item]
    objects = {f"{item['kind']}/{item['metadata']['name']}": item for item in found}
    assert len(objects) == len(found)
    return objects


def render(*flags, release="preheat", **values):
    done = helm("template", release, CHART, "--namespace=ml", *flags, values=IMAGE | values)
    assert done.returncode == 0, done.stderr
    return parse(done.stdout)


def example(name):
    return parse((DEPLOY / "examples" / name).read_text())


def pod_of(item):
    """A pod's spec, or that of a workload's pods."""
    return item["spec"].get("template", item)["spec"]
