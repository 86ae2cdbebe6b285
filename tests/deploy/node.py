"""Running a pod's containers as local processes: folders for volumes, loopback ports for names."""

import base64
import os
import re
import ssl
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from tests.deploy.chart import pod_of
from tests.deploy.patience import patient
from tests.support.tools import free_port

ENTRYPOINT = ["preheat"]
SERVERS = "StatefulSet/preheat"
HEADLESS = re.compile(r"(https?)://preheat-headless\.ml\.svc:7070")


def contents(item):
    """A ConfigMap's or Secret's keys, as bytes."""
    plain, coded = ("stringData", "data") if item["kind"] == "Secret" else ("data", "binaryData")
    texts = {key: text.encode() for key, text in item.get(plain, {}).items()}
    return texts | {key: base64.b64decode(text) for key, text in item.get(coded, {}).items()}


class Node:
    """`objects` are what the cluster has. `env` leads every container to the test's origins."""

    def __init__(self, folder, env):
        self.folder, self.env = folder, env | patient(folder)
        self.objects, self.ports, self.processes = {}, {}, []
        self.trusted = None

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def port(self, number):
        return self.ports.setdefault(number, free_port())

    def volume(self, workload, name, number=0):
        volumes = {volume["name"]: volume for volume in pod_of(self.objects[workload])["volumes"]}
        for claim in self.objects[workload]["spec"].get("volumeClaimTemplates", ()):
            volumes[claim["metadata"]["name"]] = {}
        volume = volumes[name]
        own = f"{workload}-{number}/{name}"
        folder = self.folder / (
            f"host{number}{volume['hostPath']['path']}" if "hostPath" in volume else own
        )
        folder.mkdir(parents=True, exist_ok=True)
        for field, kind, key in (
            ("configMap", "ConfigMap", "name"),
            ("secret", "Secret", "secretName"),
        ):
            if field in volume:
                for file, data in contents(self.objects[f"{kind}/{volume[field][key]}"]).items():
                    (folder / file).write_bytes(data)
        return folder

    def _value(self, entry):
        if "value" in entry:
            return entry["value"]
        [(field, wanted)] = entry["valueFrom"].items()
        kind = {"secretKeyRef": "Secret", "configMapKeyRef": "ConfigMap"}[field]
        found = contents(self.objects[f"{kind}/{wanted['name']}"])
        if wanted.get("optional") and wanted["key"] not in found:
            return None
        return found[wanted["key"]].decode()

    def start(self, workload, group="containers", number=0, *, name=None, host=None):
        """On a `host` of a bridge, the pod keeps its own ports and names."""
        containers = pod_of(self.objects[workload])[group]
        [container] = [it for it in containers if name in (None, it["name"])]
        mounts = {
            mount["mountPath"]: self.volume(workload, mount["name"], number)
            for mount in container["volumeMounts"]
        }
        mounted = re.compile(rf"(?<![^\s=])({'|'.join(mounts)})(?![^\s/])")

        ports = [self.port(n) for n in range(self.objects[SERVERS]["spec"]["replicas"])]

        def local(text):
            text = mounted.sub(lambda match: str(mounts[match[0]]), text)
            if host:
                return text
            text = HEADLESS.sub(",".join(rf"\1://127.0.0.1:{port}" for port in ports), text)
            listen = {
                "--host=0.0.0.0": "--host=127.0.0.1",
                "--port=7070": f"--port={self.port(number)}",
            }
            return listen.get(text, text)

        command = [*container.get("command", ENTRYPOINT), *container.get("args", ())]
        values = {entry["name"]: self._value(entry) for entry in container["env"]}
        env = {name: local(value) for name, value in values.items() if value is not None}
        path = f"{Path(sys.executable).parent}:{os.defpath}"
        log = self.folder / f"{len(self.processes)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*(host.prefix if host else ()), *map(local, command)],
                env={"PATH": path, "HOME": str(self.folder), **self.env, **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        process.log = log
        self.processes.append(process)
        if hook := container.get("lifecycle", {}).get("postStart"):
            host.run(hook["exec"]["command"], env={"PATH": path}, check=True, timeout=90)
        return process

    def run(self, workload, group="containers"):
        process = self.start(workload, group)
        assert process.wait() == 0, process.log.read_text()

    def get(self, path, *, number=0, scheme="http", token=None):
        url = f"{scheme}://127.0.0.1:{self.port(number)}{path}"
        request = urllib.request.Request(
            url, headers={"Authorization": f"Bearer {token}"} if token else {}
        )
        context = ssl.create_default_context(cadata=self.trusted) if self.trusted else None
        with urllib.request.urlopen(request, timeout=60, context=context) as reply:
            return reply.read()

    def start_servers(self):
        """Returns once every server has passed its probes."""
        [container] = pod_of(self.objects[SERVERS])["containers"]
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        numbers = range(self.objects[SERVERS]["spec"]["replicas"])
        servers = [self.start(SERVERS, number=number) for number in numbers]

        def passes(probe, number):
            get = container[probe]["httpGet"]
            assert f"--port={ports[get['port']]}" in container["args"]
            try:
                self.get(get["path"], number=number, scheme=get["scheme"].lower())
            except OSError:
                return False
            return True

        for number, server in enumerate(servers):
            until(lambda number=number: passes("startupProbe", number), server)
            assert passes("readinessProbe", number)
            assert passes("livenessProbe", number)
        return servers


def until(condition, process):
    while not condition():
        assert process.poll() is None, process.log.read_text()
        time.sleep(0.05)
