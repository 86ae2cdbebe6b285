import json
import re

import kubernetes_validate
import pytest
from ruamel.yaml import YAML

import preheat
from preheat._demand import POLICIES
from preheat._server import app
from tests.deploy.chart import CHART, DEPLOY, IMAGE, ROOT, example, helm, parse, pod_of, render
from tests.deploy.node import contents
from tests.support import docs

OLDEST, NEWEST = "1.25", "1.37"
OPERATORS = ("ServiceMonitor", "PrometheusRule")  # not Kubernetes' own, so it has no schema
EVERYTHING = {
    "auth": {"token": "read\r\n", "writeToken": "write"},
    "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
    "envFrom": [{"secretRef": {"name": "hub"}}],
    "volumes": [{"name": "ca", "configMap": {"name": "ca"}}],
    "volumeMounts": [{"name": "ca", "mountPath": "/etc/ca"}],
    "podLabels": {"team": "ml"},
    "podAnnotations": {"note": "a: b"},
    "serviceAccount": {"name": "reader", "annotations": {"role": "models"}},
    "server": {
        "replicas": 3,
        "port": 8443,
        "storage": {"size": "1.5Ti", "className": "fast"},
        "policy": "lru",
        "aliases": {"acme": "s3://models/"},
        "allow": ["gs://more/"],
        "public": ["*", "hf://a: b/#$(PREHEAT_TOKEN)"],
        "limitRate": 50_000_000,
        "plan": "- hf://org/name",
        "tlsSecret": "tls",
        "nodeSelector": {"disk": "nvme"},
        "tolerations": [{"operator": "Exists"}],
    },
    "nodeCache": {"enabled": True, "maxSize": 2 * 10**11, "plan": "- hf://org/name", "ram": True},
    "networkPolicy": {"from": [{"namespaceSelector": {}}]},
    "monitoring": {
        "serviceMonitor": True,
        "alerts": True,
        "dashboard": True,
        "labels": {"release": "x"},
    },
}
LEAST = {
    "auth": {"existingSecret": "mine"},
    "serviceAccount": {"create": False},
    "networkPolicy": {"enabled": False},
}
each_setup = pytest.mark.parametrize(
    "values", [{}, EVERYTHING, LEAST], ids=["defaults", "everything", "least"]
)


@pytest.fixture(scope="module")
def full():
    return render(**EVERYTHING)


def container_of(item):
    return pod_of(item)["containers"][-1]


def env_of(item):
    return {entry["name"]: entry.get("value") for entry in container_of(item)["env"]}


def validate(objects, version):
    for item in objects.values():
        if item["kind"] not in OPERATORS:
            kubernetes_validate.validate(item, version, strict=True)


@each_setup
def test_it_lints_and_meets_the_schemas(values):
    done = helm("lint", "--strict", CHART, values=IMAGE | values)
    assert done.returncode == 0, done.stdout
    objects = render(**values)
    for version in (OLDEST, NEWEST):
        validate(objects, version)


@pytest.mark.parametrize("name", sorted(path.name for path in (DEPLOY / "examples").iterdir()))
def test_the_examples_meet_the_schemas(name):
    validate(example(name), NEWEST)


def test_the_schemas_catch_a_misspelt_field():
    objects = example("init-container.yaml")
    container_of(objects["Pod/engine"])["arg"] = []
    with pytest.raises(kubernetes_validate.ValidationError, match="'arg'"):
        validate(objects, NEWEST)


def test_the_objects_find_each_other(full):
    def selected(labels, kinds):
        items = {name: item for name, item in full.items() if item["kind"] in kinds}
        own = lambda item: item["spec"].get("template", item)["metadata"]["labels"]  # noqa: E731
        return {name for name, item in items.items() if labels.items() <= own(item).items()}

    server, node = "StatefulSet/preheat", "DaemonSet/preheat-node"
    pods = ("StatefulSet", "DaemonSet")
    for name in (
        server,
        "Service/preheat",
        "Service/preheat-headless",
        "PodDisruptionBudget/preheat",
    ):
        selector = full[name]["spec"]["selector"]
        assert selected(selector.get("matchLabels", selector), pods) == {server}
    assert selected(full[node]["spec"]["selector"]["matchLabels"], pods) == {node}
    assert selected(full["Service/preheat-nodes"]["spec"]["selector"], pods) == {node}
    monitor = full["ServiceMonitor/preheat"]["spec"]
    assert selected(monitor["selector"]["matchLabels"], ["Service"]) == {"Service/preheat-headless"}
    assert monitor["endpoints"][0]["scheme"] == "https"
    assert full["Service/" + full[server]["spec"]["serviceName"]]["spec"]["clusterIP"] == "None"
    [rule] = full["NetworkPolicy/preheat"]["spec"]["ingress"]
    assert rule["ports"][0]["port"] == container_of(full[server])["ports"][0]["containerPort"]
    assert selected(rule["from"][0]["podSelector"]["matchLabels"], pods) == {server, node}
    assert rule["from"][1:] == [{"namespaceSelector": {}}]
    for name in (server, node):
        assert f"ServiceAccount/{pod_of(full[name])['serviceAccountName']}" in full


def test_servers_and_clients_get_the_headless_name(full):
    name = "https://preheat-headless.ml.svc:8443"
    node = pod_of(full["DaemonSet/preheat-node"])
    for member in (container_of(full["StatefulSet/preheat"]), node["containers"][0]):
        assert f"--peers={name},https://preheat-nodes.ml.svc:8443" in member["args"]
    assert not any(it.startswith("--public") for it in member["args"])
    assert node["hostAliases"] == [{"ip": "127.0.0.1", "hostnames": ["preheat.ml.svc"]}]
    servers = env_of(full["DaemonSet/preheat-node"])["PREHEAT_SERVERS"]
    assert servers == f"https://preheat.ml.svc:8443,{name}"
    assert full["ConfigMap/preheat-client"]["data"] == {
        "PREHEAT_SERVERS": name,
        "HF_ENDPOINT": "https://preheat.ml.svc:8443",
    }


def test_values_arrive_as_typed(full):
    server = full["StatefulSet/preheat"]
    args = container_of(server)["args"]
    assert {"--public=hf://a: b/#$$(PREHEAT_TOKEN)", "--limit-rate=50000000"} < set(args)
    assert contents(full["Secret/preheat"])["PREHEAT_TOKEN"] == b"read"
    assert env_of(server)["PREHEAT_MAX_SIZE"] == str(int(1.5 * 2**40 * 0.9))
    assert env_of(full["DaemonSet/preheat-node"])["PREHEAT_MAX_SIZE"] == "200000000000"


def test_a_stopping_server_has_time_to_leave_the_services_and_drain(full):
    server = full["StatefulSet/preheat"]
    _, pause = container_of(server)["lifecycle"]["preStop"]["exec"]["command"]
    assert 0 < int(pause) < pod_of(server)["terminationGracePeriodSeconds"] - app._DRAIN


def test_every_policy_can_be_chosen():
    server = json.loads((CHART / "values.schema.json").read_text())["properties"]["server"]
    assert set(server["properties"]["policy"]["enum"]) == {"", *POLICIES}


def test_only_the_chown_step_is_root(full):
    for name in ("StatefulSet/preheat", "DaemonSet/preheat-node"):
        pod = pod_of(full[name])
        assert pod["securityContext"]["runAsNonRoot"] is True
        for container in pod["containers"]:
            assert container["securityContext"] == {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            }
    [step] = pod["initContainers"]
    assert step["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["CHOWN"]}
    objects = render(nodeCache=EVERYTHING["nodeCache"] | {"chown": False})
    assert "initContainers" not in pod_of(objects["DaemonSet/preheat-node"])


def test_each_install_makes_its_own_token_and_none_for_writing():
    first, second = (contents(render()["Secret/preheat"]) for _ in range(2))
    assert first.keys() == {"PREHEAT_TOKEN"}
    assert first != second
    assert re.fullmatch(rb"hf_[A-Za-z0-9]{40}", first["PREHEAT_TOKEN"]), "llama.cpp sends no other"


@pytest.mark.parametrize("release", ["1.0", "a" * 53])
def test_any_release_gives_valid_names(release):
    for item in render(release=release, server={"replicas": 2}).values():
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", item["metadata"]["name"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "Set image.repository"),
        ({"image": {"repository": "yours/preheat:1"}}, "Give the tag in image.tag"),
        ({"server": {"replica": 3}}, "replica"),
        ({"server": {"storage": {"size": "200GB"}}}, "size"),
        ({"server": {"plan": {"models": []}}}, "plan"),
        ({"auth": {"existingSecret": "mine", "token": "x"}}, "Set it or them"),
        ({"nodeCache": {"enabled": True, "fromServer": True}}, "Set nodeCache.maxSize"),
        ({"nodeCache": {"enabled": True, "maxSize": "1GB"}}, "set nodeCache.plan"),
        ({"auth": {"token": "same", "writeToken": "same\n"}}, "has to differ"),
        ({"auth": {"token": "two words"}}, "token"),
        ({"server": {"policy": "fifo"}}, "policy"),
        ({"nodeCache": {"hostPath": "/"}}, "hostPath"),
    ],
)
def test_bad_values_are_named(values, message):
    done = helm("template", CHART, values=IMAGE | values)
    assert done.returncode
    assert message in done.stderr


def test_the_values_in_the_manual_render():
    blocks = docs.examples("docs/reference/kubernetes.md", "yaml")
    blocks = [it for it in blocks if it.startswith("# values")]
    assert blocks
    for block in blocks:
        done = helm(
            "template", CHART, "--set=image.repository=yours", values=YAML(typ="safe").load(block)
        )
        assert done.returncode == 0, done.stderr
        validate(parse(done.stdout), NEWEST)


def test_the_image_is_the_one_that_the_chart_expects(full):
    text = (DEPLOY / "Containerfile").read_text()
    server = full["StatefulSet/preheat"]
    assert f"\nUSER {pod_of(server)['securityContext']['runAsUser']}:" in text
    assert container_of(server)["image"] == f"yours/preheat:{preheat.__version__}"
    sent = (DEPLOY / "Containerfile.dockerignore").read_text().split()
    for path in " ".join(re.findall(r"^COPY (\w.*) \S+$", text, re.M)).split():
        assert (ROOT / path).exists()
        assert f"!{path}" in sent
