"""A real control plane with no nodes, for `scripts/check-chart`. Elsewhere its tests skip."""

import itertools
import json
import os
import secrets
import subprocess
from contextlib import ExitStack

import pytest

from tests.server.helpers import until
from tests.support import namespace, tools

IS_ASKED_FOR = bool(os.environ.get("CHECK_CHART"))
_names = itertools.count()


class Cluster:
    """helm and kubectl, with a namespace of their own."""

    def __init__(self, folder, url, token, name):
        self.namespace, self.config = name, folder / f"{name}.kubeconfig"
        context = {"cluster": "own", "user": "admin", "namespace": name}
        authority = str(folder / "certificates/apiserver.crt")
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {"name": "own", "cluster": {"server": url, "certificate-authority": authority}}
            ],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "own", "context": context}],
            "current-context": "own",
        }
        self.config.touch(0o600)
        self.config.write_text(json.dumps(config))
        path = f"{tools.TOOLS / 'bin'}:{os.environ['PATH']}"
        self.env = {"KUBECONFIG": str(self.config), "HOME": str(folder), "PATH": path}

    def run(self, script, **options):
        options = {"capture_output": True, "text": True, "timeout": 120, **options}
        return subprocess.run(["bash", "-ec", script], env=self.env, **options)

    def sh(self, script, **options):
        """Its output. It has to succeed."""
        done = self.run(script, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def get(self, what):
        return json.loads(self.sh(f"kubectl get {what} -o json"))

    def apply(self, *items):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        self.sh("kubectl apply -f -", input=text)


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """Gives a function from a namespace's name to a `Cluster`."""
    if not IS_ASKED_FOR:
        pytest.skip("run scripts/check-chart")
    assert namespace.is_inside(), "Kubernetes is started where there is only loopback"
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    key, tokens = folder / "accounts.key", folder / "tokens.csv"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    tokens.write_text(f"{token},admin,admin,system:masters\n")
    with ExitStack() as stack:
        etcd, api, controllers = (
            stack.enter_context(tools.Daemon(folder / name)) for name in ("etcd", "api", "manager")
        )
        etcd.launch(
            [
                tools.require("etcd"),
                f"--listen-client-urls={etcd.url}",
                f"--advertise-client-urls={etcd.url}",
                f"--listen-peer-urls=http://127.0.0.1:{tools.free_port()}",
                "--unsafe-no-fsync",
            ]
        )
        api.launch(
            [
                tools.require("kube-apiserver"),
                f"--etcd-servers={etcd.url}",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                f"--secure-port={api.port}",
                f"--cert-dir={folder / 'certificates'}",
                f"--token-auth-file={tokens}",
                "--authorization-mode=RBAC",
                "--service-cluster-ip-range=10.96.0.0/16",
                "--service-account-issuer=https://kubernetes.default.svc",
                f"--service-account-key-file={key}",
                f"--service-account-signing-key-file={key}",
            ]
        )

        def cluster(name):
            return Cluster(folder, f"https://127.0.0.1:{api.port}", token, name)

        def gives(what, daemon):
            assert daemon.process.poll() is None, (daemon.folder / "output.log").read_text()[-4000:]
            return admin.run(f"kubectl get {what} || ! sleep 1").returncode == 0

        admin = cluster("default")
        until(lambda: gives("--raw /readyz", api), 120)
        until(lambda: gives("service/kubernetes", api), 120)  # it can now give Services addresses
        controllers.launch(
            [
                tools.require("kube-controller-manager"),
                f"--kubeconfig={admin.config}",
                "--bind-address=127.0.0.1",
                f"--secure-port={controllers.port}",
                "--leader-elect=false",
                f"--flex-volume-plugin-dir={folder / 'plugins'}",
            ]
        )
        # Its port opens long before its controllers run, one of which makes this account.
        until(lambda: gives("serviceaccount/default", controllers), 120)
        yield cluster


@pytest.fixture
def cluster(control_plane):
    made = control_plane(f"team{next(_names)}")
    made.sh(f"kubectl create namespace {made.namespace}")
    return made
