"""The guide's two files, with pods as processes on a LAN that has the cluster's names."""

import os

from ruamel.yaml import YAML

from tests.deploy.chart import parse, pod_of, render
from tests.deploy.node import SERVERS, Node, until
from tests.guides.reader import Step
from tests.support import models


def test_the_guide(reader, hub, smol, tmp_path, request):
    reader.own_words["YOUR-REGISTRY"] = "yours"
    reader.pass_over("docker build", because="it needs a container engine")
    reader.install(Step('pip install ".[server]"\n'))  # as the image does
    values = reader.next("# values.yaml")
    reader.pass_over("helm install", because="it needs an API server")
    engine = reader.next("# engine.yaml")
    reader.pass_over("kubectl apply", because="it needs an API server")
    reader.pass_over("kubectl logs", because="it needs nodes")

    path = f"{reader.programs}:{os.defpath}"
    cluster = Node(tmp_path, {"HF_ENDPOINT": reader.env["HF_ENDPOINT"], "PATH": path})
    request.addfinalizer(cluster.close)
    cluster.objects = render(**YAML(typ="safe").load(values.text))
    hosts = [reader.lan.host() for _ in range(cluster.objects[SERVERS]["spec"]["replicas"])]
    reader.lan.name("preheat-headless.ml.svc", *hosts)
    reader.lan.name("preheat.ml.svc", *hosts)
    servers = [cluster.start(SERVERS, number=n, host=host) for n, host in enumerate(hosts)]
    for server in servers:
        until(lambda server=server: "Serving" in server.log.read_text(), server)

    [container] = pod_of(parse(engine.text)["Deployment/smol"])["containers"]
    reader.env |= {entry["name"]: cluster._value(entry) for entry in container["env"]}
    for pod in map(reader.machine, ("pod0", "pod1")):
        pod.run(f"hf download {container['args'][0]} --local-dir model")
        assert smol.items() <= models.read(pod.home / "model").items()
    assert hub.sent(".safetensors") < 1.5 * len(smol["model.safetensors"])
