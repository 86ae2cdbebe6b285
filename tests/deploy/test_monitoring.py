import json
import re
import subprocess
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.chart import CHART, render
from tests.deploy.node import until
from tests.support import models, tools

ALERTS = (CHART / "files/alerts.yaml").read_text()
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def promtool(*args):
    done = subprocess.run([tools.require("promtool"), *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def check_rules(folder, rules):
    (folder / "rules.json").write_text(json.dumps(rules))
    promtool("check", "rules", "--lint-fatal", folder / "rules.json")


def test_the_alerts_fire_when_they_should():
    promtool("test", "rules", Path(__file__).with_name("alerts.test.yaml"))


def test_a_release_has_the_same_alerts_for_its_own_servers(tmp_path):
    objects = render(monitoring={"alerts": True, "dashboard": True})
    spec = objects["PrometheusRule/preheat"]["spec"]
    check_rules(tmp_path, spec)
    rules = spec["groups"][0]["rules"]
    assert [rule["alert"] for rule in rules] == re.findall(r"alert: (\w+)", ALERTS)
    for rule in rules:
        for labels in re.findall(r"\{(.*?)\}", rule["expr"]):
            assert labels.startswith('job="preheat-headless", namespace="ml"')
    assert json.loads(objects["ConfigMap/preheat-dashboard"]["data"]["preheat.json"]) == DASHBOARD


def test_the_nodes_members_are_scraped_too():
    nodes = {"enabled": True, "maxSize": "1GB", "fromServer": True}
    objects = render(monitoring={"serviceMonitor": True}, nodeCache=nodes)
    wanted = objects["ServiceMonitor/preheat-nodes"]["spec"]["selector"]["matchLabels"]
    services = {
        name: it["metadata"]["labels"] for name, it in objects.items() if "Service/" in name
    }
    assert [name for name, labels in services.items() if wanted.items() <= labels.items()] == [
        "Service/preheat-nodes"
    ]


def test_the_dashboards_queries_parse(tmp_path):
    queries = [re.sub(r"\$__\w+", "5m", query) for query in QUERIES]
    rules = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    check_rules(tmp_path, {"groups": [{"name": "dashboard", "rules": rules}]})


def test_the_server_has_every_metric_and_label_that_they_use(node, hub):
    hub.add("org/name", models.llama())
    node.objects = render(server={"public": ["*"], "logFormat": "json"})
    [server] = node.start_servers()
    until(lambda: "\n" in server.log.read_text(), server)  # a thread writes it
    assert json.loads(server.log.read_text().splitlines()[0])["event"] == "started"
    for _ in range(2):
        node.get("/org/name/resolve/main/model.safetensors")
    families = text_string_to_metric_families(node.get("/metrics").decode())
    samples = [sample for family in families for sample in family.samples]

    text = "\n".join([ALERTS, json.dumps(DASHBOARD["templating"]), *QUERIES])
    used, own = set(re.findall(r"preheat_\w+", text)), {sample.name for sample in samples}
    assert used <= own
    assert {name for name in own - used if re.match("preheat_(?!load_seconds)", name)} == set()
    labels = {(sample.name, *label) for sample in samples for label in sample.labels.items()}
    filters = re.findall(r'(preheat_\w+)\{[^}]*\b(result|state)!?="(\w+)"', text)
    assert filters
    assert set(filters) <= labels
    for grouped, name in re.findall(r"by \(([^)]*)\) \(\w+\((preheat_\w+)", text):
        own = set(grouped.split(", ")) - {"job", "instance"}
        assert own <= {label for metric, label, _ in labels if metric == name}
