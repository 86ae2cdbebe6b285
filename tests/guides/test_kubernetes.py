"""The guide's pods run as processes. Under scripts/check-chart, Kubernetes takes its files too."""

import os

import pytest
from ruamel.yaml import YAML

from tests.deploy.chart import DEPLOY, parse, pod_of, render
from tests.deploy.cluster import IS_ASKED_FOR, cluster, control_plane
from tests.deploy.node import SERVERS, Node, until
from tests.guides.reader import Step, shows
from tests.support import models, scene

__all__ = ["cluster", "control_plane"]


@pytest.mark.timeout(600)  # it may have a control plane to start
def test_the_guide(reader, hub, smol, tmp_path, request):
    reader.own_words["YOUR-REGISTRY"] = "yours"
    reader.pass_over("docker build", because="it needs a container engine")
    reader.install(Step('pip install ".[server]"\n'))  # as the image does
    values, install = reader.next("# values.yaml"), reader.next("helm install")
    engine, apply = reader.next("# engine.yaml"), reader.next("kubectl apply")
    logs = reader.next("kubectl logs")
    if IS_ASKED_FOR:
        api = request.getfixturevalue("cluster")
        (tmp_path / "deploy").symlink_to(DEPLOY)
        (tmp_path / "values.yaml").write_text(values.text)
        (tmp_path / "engine.yaml").write_text(engine.text)
        assert shows(api.sh(install.text, cwd=tmp_path), install.output)
        api.sh(apply.text, cwd=tmp_path)
        pods = {"pod/preheat-0", "pod/preheat-1"}
        selected = f"kubectl get pods -o name -l {logs.text.split()[3]}"
        scene.until(lambda: set(api.sh(selected).split()) == pods)
        scene.until(lambda: len(api.get("pods -l app=smol")["items"]) == 4)
        api.sh(logs.text)  # with no nodes, there is nothing in them

    path = f"{reader.programs}:{os.defpath}"
    node = Node(tmp_path, {"HF_ENDPOINT": reader.env["HF_ENDPOINT"], "PATH": path})
    request.addfinalizer(node.close)
    node.objects = render(**YAML(typ="safe").load(values.text))
    hosts = [reader.lan.host() for _ in range(node.objects[SERVERS]["spec"]["replicas"])]
    reader.lan.name("preheat-headless.ml.svc", *hosts)
    reader.lan.name("preheat.ml.svc", *hosts)
    servers = [node.start(SERVERS, number=n, host=host) for n, host in enumerate(hosts)]
    for server in servers:
        until(lambda server=server: "Serving" in server.log.read_text(), server)

    [container] = pod_of(parse(engine.text)["Deployment/smol"])["containers"]
    reader.env |= {entry["name"]: node._value(entry) for entry in container["env"]}
    for pod in map(reader.machine, ("pod0", "pod1")):
        pod.run(f"hf download {container['args'][0]} --local-dir model")
        assert smol.items() <= models.read(pod.home / "model").items()
    scene.until(lambda: any(container["args"][0] in it.log.read_text() for it in servers))
    assert hub.sent(".safetensors") < 1.5 * len(smol["model.safetensors"])
