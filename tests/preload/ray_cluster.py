"""Drives a real Ray cluster of local nodes, and writes what happened as JSON. See test_ray.py."""

import json
import os
import socket
import sys
import time
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import psutil


def shut_in(folder):
    """Ray looks outside unless all of this is set. It is not even imported until it is."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "only in an empty namespace"
    assert Path("/etc/nsswitch.conf").read_text() == "hosts: files\n", "only with DNS off"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # or it finds its address through DNS's
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["HOME"] = str(folder)
    # Without this file it asks the clouds' metadata addresses where it is.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")


def members():
    """The namespace has process ids of its own, so these are all this cluster's."""
    commands = (it.info["cmdline"] or () for it in psutil.process_iter(["cmdline"]))
    return sum("preheat._server.introduced" in command for command in commands)


def main(folder):
    shut_in(folder)
    import ray
    from ray.cluster_utils import Cluster

    import preheat
    from preheat.integrations.ray import preload
    from tests.support import models
    from tests.support.hub import Hub

    cluster, caches, seen = Cluster(), {}, {}

    def add_node(name, **resources):
        os.environ["PREHEAT_CACHE"] = str(folder / name)
        # A given count of TPUs skips their detection, which asks a metadata address too.
        node = cluster.add_node(
            num_cpus=0,
            num_gpus=0,
            resources={"TPU": 0, **resources},
            object_store_memory=80 << 20,
            include_dashboard=False,
            node_ip_address="127.0.0.1",
        )
        os.environ["PREHEAT_CACHE"] = str(folder / "driver")
        caches[node.node_id] = preheat.Cache(folder / name)
        return node

    def note(step, results):
        seen[step] = [
            asdict(result) | {"cached": {m.source: m.layers for m in caches[result.node_id].list()}}
            for result in results
        ]

    def note_failure(step, rollout):
        try:
            rollout.wait(120)
        except preheat.Error as error:
            seen[step] = f"{type(error).__name__}: {error}"

    with Hub() as hub:
        os.environ["HF_ENDPOINT"] = hub.url
        hub.add("org/planned", models.llama())
        seen["commit"] = hub.add("org/staged", models.llama(seed=1, width=128))
        plan = folder / "plan.yaml"
        plan.write_text("models: [hf://org/gone, hf://org/planned]")
        try:
            preload(["hf://org/planned"])
        except preheat.UsageError as error:
            seen["a list"] = str(error)
        try:
            add_node("first")
            ray.init(address=cluster.address, log_to_driver=False)
            with preload(plan) as planned, preload("hf://org/staged", stages=2) as staged:
                note("alone", planned.wait(120))
                try:
                    staged.wait(0)
                except TimeoutError as error:
                    seen["short of nodes"] = str(error)
                hub.add("org/staged", models.llama(seed=2, width=128))
                second = add_node("second", fast=1)
                note("joined", planned.wait(120, nodes=2))
                note("stages", staged.wait(120))
                seen["source"] = staged.source
                hub.add("org/shared", shared := models.llama(seed=3, width=512))
                hub.reset()
                with preload("hf://org/shared") as swarm:
                    note("swarm", swarm.wait(120, nodes=2))
                    seen["members"] = members()
                    seen["reads"] = hub.sent(".safetensors") / len(shared["model.safetensors"])
                with preload("hf://org/planned", resource="fast") as chosen:
                    seen["chosen"] = [r.node_id == second.node_id for r in chosen.wait(120)]
                lost = ray.exceptions.RaySystemError("the head is gone")
                with mock.patch.object(ray, "nodes", side_effect=lost):
                    note_failure("no head", planned)
                planned.cancel()
                note_failure("cancelled", planned)
                cluster.remove_node(second)
                add_node("third")
                note("replaced", staged.wait(120))
            deadline = time.monotonic() + 60
            while members() and time.monotonic() < deadline:
                time.sleep(0.05)
            seen["members left"] = members()
        finally:
            ray.shutdown()
            cluster.shutdown()
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
