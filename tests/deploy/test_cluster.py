"""The chart's life on a real API server and real controllers. Run `scripts/check-chart`."""

import base64
import json
import re

import pytest

from tests.deploy.chart import CHART, DEPLOY, IMAGE
from tests.deploy.cluster import cluster, control_plane
from tests.server.helpers import until

__all__ = ["cluster", "control_plane"]
pytestmark = pytest.mark.timeout(600)  # the first also waits for the control plane to start
UPGRADE = f"helm upgrade --install preheat {CHART} --values=-"


def upgrade(cluster, **values):
    cluster.sh(UPGRADE, input=json.dumps(IMAGE | values))


def refusal(cluster, **values):
    """The commands that a refused upgrade gives."""
    before = cluster.sh("helm history preheat -o json || true")
    done = cluster.run(UPGRADE, input=json.dumps(IMAGE | values))
    assert "Nothing was changed" in done.stderr, done.stdout + done.stderr
    assert cluster.sh("helm history preheat -o json || true") == before
    return re.findall(r"^  (kubectl .*)", done.stderr, re.MULTILINE)


def uids(cluster, kind):
    return {it["metadata"]["name"]: it["metadata"]["uid"] for it in cluster.get(kind)["items"]}


def token(cluster):
    return base64.b64decode(cluster.get("secret/preheat")["data"]["PREHEAT_TOKEN"]).decode()


def server_container(cluster):
    return cluster.get("statefulset/preheat")["spec"]["template"]["spec"]["containers"][0]


def budget(cluster):
    env = server_container(cluster)["env"]
    return next(int(it["value"]) for it in env if it["name"] == "PREHEAT_MAX_SIZE")


def claim_sizes(cluster):
    return [it["spec"]["resources"]["requests"]["storage"] for it in cluster.get("pvc")["items"]]


def test_install_upgrade_roll_back_and_uninstall(cluster):
    policy = "pod-security.kubernetes.io/enforce=restricted"
    cluster.sh(f"kubectl label namespace {cluster.namespace} {policy}")
    upgrade(cluster)
    until(lambda: list(uids(cluster, "pods")) == ["preheat-0"])
    made, first, claims = token(cluster), server_container(cluster), uids(cluster, "pvc")
    assert re.fullmatch(r"hf_\w{40}", made)

    server = {"replicas": 3, "logFormat": "json", "plan": "models: [hf://org/name]"}
    upgrade(cluster, server=server, auth={"writeToken": "write"}, monitoring={"dashboard": True})
    until(lambda: len(uids(cluster, "pods")) == 3)
    assert "--log-format=json" in server_container(cluster)["args"]
    assert list(uids(cluster, "poddisruptionbudgets")) == ["preheat"]
    assert token(cluster) == made

    cluster.sh("helm rollback preheat 1")
    until(lambda: list(uids(cluster, "pods")) == ["preheat-0"])
    assert server_container(cluster) == first
    assert list(cluster.get("secret/preheat")["data"]) == ["PREHEAT_TOKEN"]
    assert (token(cluster), uids(cluster, "poddisruptionbudgets")) == (made, {})

    cluster.sh("helm uninstall preheat")
    until(lambda: not uids(cluster, "pods"))
    assert claims.items() <= uids(cluster, "pvc").items()
    # The claims are taken up again, so they have to be as large as the budget takes them to be.
    [step] = refusal(cluster, server={"storage": {"size": "1Ti"}})
    assert "patch pvc cache-preheat-0 -p" in step


def test_the_node_cache_and_the_examples_are_accepted(cluster):
    cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}})
    nodes = {"enabled": True, "maxSize": "1GB", "fromServer": True}
    nodes["tolerations"] = [{"operator": "Exists"}]
    upgrade(cluster, nodeCache=nodes, server={"tlsSecret": "tls"})
    until(lambda: any(name.startswith("preheat-node-") for name in uids(cluster, "pods")))
    cluster.sh(f"kubectl apply --dry-run=server --validate=strict -f {DEPLOY / 'examples'}")
    upgrade(cluster)
    assert uids(cluster, "daemonsets") == {}


def test_the_steps_for_more_storage_work_and_keep_the_servers_and_their_claims(cluster):
    kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "ssd"}}
    volume = {"capacity": {"storage": "512Gi"}, "accessModes": ["ReadWriteOnce"]}
    volumes = (
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": name},
            "spec": volume
            | {"storageClassName": "ssd", "csi": {"driver": "d", "volumeHandle": name}},
        }
        for name in ("a", "b")
    )
    cluster.apply(kind | {"provisioner": "d", "allowVolumeExpansion": True}, *volumes)

    def server(size, replicas=2):
        return {"server": {"replicas": replicas, "storage": {"size": size, "className": "ssd"}}}

    upgrade(cluster, **server("0.5Ti"))
    until(lambda: [it["status"]["phase"] for it in cluster.get("pvc")["items"]] == ["Bound"] * 2)
    until(lambda: len(uids(cluster, "pods")) == 2)
    upgrade(cluster, **server("512Gi"))  # the same, as the API spells it
    pods, claims, small = uids(cluster, "pods"), uids(cluster, "pvc"), budget(cluster)

    grow, orphan = refusal(cluster, **server("1Ti"))
    cluster.sh(orphan)
    assert refusal(cluster, **server("1Ti")) == [grow]
    cluster.sh(grow)
    assert uids(cluster, "pods") == pods
    upgrade(cluster, **server("1Ti", replicas=3))
    until(lambda: claim_sizes(cluster) == ["1Ti"] * 3)
    until(lambda: "ownerReferences" in cluster.get("pod/preheat-0")["metadata"])
    assert claims.items() <= uids(cluster, "pvc").items()
    assert budget(cluster) // small == 2

    assert refusal(cluster, **server("512Gi")) == [orphan]
    assert refusal(cluster, server={"storage": {"size": "1Ti", "className": "hdd"}}) == [orphan]
    assert "Forbidden" in cluster.run("helm rollback preheat 2").stderr
    cluster.sh(f"{orphan}; helm rollback preheat 2")
    assert (budget(cluster), claim_sizes(cluster)) == (small, ["1Ti"] * 3)
