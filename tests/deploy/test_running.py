"""What the chart renders, and the examples, run as local processes."""

import re
import urllib.error

import pytest
import trustme
import urllib3

import preheat
from tests.deploy.chart import example, render
from tests.deploy.node import contents, until
from tests.support import models
from tests.support.bridge import Bridge

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the examples' name, for a made-up model
PLAN = f"models:\n  - source: hf://{REPO}\n    whole: true\n"
WEIGHTS = "model.safetensors"
NODES = "DaemonSet/preheat-node"
ALONE = {"enabled": True, "maxSize": "1GB", "swarm": False}


@pytest.fixture
def files(hub):
    hub.add(REPO, files := models.llama())
    return files


def served(node, number=0):
    metrics = node.get("/metrics", number=number).decode()
    return sum(map(float, re.findall(r"^preheat_served_bytes_total\S* (\S+)", metrics, re.M)))


def test_a_fleet_with_tls_fetches_once_and_stops_cleanly(node, hub, files):
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    node.trusted = authority.cert_pem.bytes().decode()
    pair = {"tls.crt": leaf.cert_chain_pems[0], "tls.key": leaf.private_key_pem}
    server = {"replicas": 2, "tlsSecret": "tls", "policy": "lru", "limitRate": "100MB"}
    node.objects = render(
        server=server | {"aliases": {"acme": f"{hub.url}/plain/"}, "allow": [f"{hub.url}/plain/"]},
        volumes=[{"name": "ca", "configMap": {"name": "ca"}}],
        volumeMounts=[{"name": "ca", "mountPath": "/etc/ca"}],
        env=[{"name": "SSL_CERT_FILE", "value": "/etc/ca/ca.crt"}],
    )
    texts = {name: blob.bytes().decode() for name, blob in pair.items()}
    node.objects["Secret/tls"] = {"kind": "Secret", "stringData": texts}
    node.objects["ConfigMap/ca"] = {"kind": "ConfigMap", "data": {"ca.crt": node.trusted}}
    servers = node.start_servers()

    path = f"/{REPO}/resolve/main/{WEIGHTS}"
    with pytest.raises(urllib.error.HTTPError, match="401") as refused:
        node.get(path, scheme="https")
    refused.value.close()
    token = contents(node.objects["Secret/preheat"])["PREHEAT_TOKEN"].decode()
    for number in range(2):
        assert node.get(path, number=number, scheme="https", token=token) == files[WEIGHTS]
    assert hub.sent(WEIGHTS) < 1.5 * len(files[WEIGHTS])
    for process in servers:
        process.terminate()
    assert [process.wait() for process in servers] == [0, 0]


def test_the_node_cache_releases_a_waiting_pod(node, hub, files):
    plan = "\ufeff" + PLAN.replace("\n", "\r\n")
    node.objects = render(nodeCache=ALONE | {"plan": plan, "ram": True})
    node.objects |= example("node-cache.yaml")
    waiting = node.start("Pod/engine", "initContainers")
    node.start_servers()
    until(waiting.log.read_text, waiting)
    assert not hub.requests

    daemon = node.start("DaemonSet/preheat-node")
    until(lambda: waiting.poll() is not None, daemon)
    assert waiting.returncode == 0
    assert models.read((node.volume("Pod/engine", "model") / "weights").resolve()) == files
    assert served(node) >= len(files[WEIGHTS])
    daemon.terminate()
    assert daemon.wait() == 0


def test_the_node_caches_and_the_servers_are_one_swarm(node, hub):
    hub.add(REPO, files := models.llama(width=512))
    size = len(files[WEIGHTS])
    node.objects = render(nodeCache=ALONE | {"swarm": True, "plan": PLAN})
    with Bridge() as lan:
        origin, server, *nodes = (lan.host() for _ in range(4))
        node.env["HF_ENDPOINT"] = origin.serve(hub.url)
        lan.name("preheat-headless.ml.svc", server)
        lan.name("preheat-nodes.ml.svc", *nodes)
        process = node.start("StatefulSet/preheat", host=server)
        for number, host in enumerate(nodes):
            node.start(NODES, number=number, name="member", host=host)
        until(lambda: "Serving" in process.log.read_text(), process)
        daemons = [node.start(NODES, number=n, name="preload", host=nodes[n]) for n in range(2)]
        for number, daemon in enumerate(daemons):
            until(lambda daemon=daemon: "1 model" in daemon.log.read_text(), daemon)
            cache = preheat.Cache(node.volume(NODES, "cache", number), offline=True)
            assert models.read(cache.pull(f"hf://{REPO}")) == files
        assert server.received < size / 10

        token = contents(node.objects["Secret/preheat"])["PREHEAT_TOKEN"].decode()
        url = server.reach(f"http://127.0.0.1:7070/{REPO}/resolve/main/{WEIGHTS}")
        reply = urllib3.request("GET", url, headers={"Authorization": f"Bearer {token}"})
        assert reply.data == files[WEIGHTS]
    assert hub.sent(WEIGHTS) < 1.5 * size


def test_a_new_node_follows_the_servers_demand(node, files):
    node.objects = render(auth={"token": "t"}, nodeCache=ALONE | {"fromServer": True})
    node.start_servers()
    node.get(f"/{REPO}/resolve/main/{WEIGHTS}", token="t")
    daemon = node.start("DaemonSet/preheat-node")
    until(lambda: "1 model" in daemon.log.read_text(), daemon)
    cache = preheat.Cache(node.volume("DaemonSet/preheat-node", "cache"), offline=True)
    models.assert_same(cache.load(f"hf://{REPO}", framework="numpy"), models.reference(files))


def test_the_init_container_and_the_workflow_step_are_safe_to_repeat(node, hub, files):
    node.objects = render(server={"plan": PLAN})
    node.objects |= example("init-container.yaml") | example("workflow-step.yaml")
    [server] = node.start_servers()
    until(lambda: hub.sent(WEIGHTS) >= len(files[WEIGHTS]), server)
    for _ in range(2):
        node.run("Pod/engine", "initContainers")
        node.run("Job/weights")
    assert models.read(node.volume("Pod/engine", "model") / "weights") == files
    cache = preheat.Cache(node.volume("Job/weights", "weights"), offline=True)
    assert models.read(cache.pull(f"hf://{REPO}")) == files
    assert hub.sent(WEIGHTS) < 1.5 * len(files[WEIGHTS])
