"""Programs to run under `preheat run`, and ways to look at the two caches."""

import os
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import urllib3

from tests.support.scene import REPO

WEIGHTS_FILE = "model.safetensors"
SAY_WHERE = 'printf "%s\\n" "$HF_ENDPOINT" "$SSL_CERT_FILE"'
WAITING = ["sh", "-c", f"{SAY_WHERE}; read _"]


def python(code):
    return [sys.executable, "-c", f"import huggingface_hub as hf; REPO = {REPO!r}\n{code}"]


def hub_cache():
    return Path(os.environ["HF_HOME"], "hub")


def snapshot(cache=None, repo=REPO):
    folder = (cache or hub_cache()) / f"models--{repo.replace('/', '--')}"
    return folder / "snapshots" / (folder / "refs" / "main").read_text()


def is_shared(path):
    """Whether it is the very file that Preheat's cache has."""
    return any(map(path.samefile, Path(os.environ["PREHEAT_CACHE"]).glob("files/*.data")))


def disk_use(*folders):
    """What `du -c` says."""
    statuses = (path.lstat() for folder in folders for path in Path(folder).rglob("*"))
    return 512 * sum({status.st_ino: status.st_blocks for status in statuses}.values())


class RunningEndpoint:
    def __init__(self, process):
        self.process, self.url = process, process.stdout.readline().strip()
        self.bundle = process.stdout.readline().strip()
        self.tls = ssl.create_default_context(cafile=self.bundle or None)
        self.http = urllib3.PoolManager(retries=False, timeout=60, ssl_context=self.tls)

    def start_download(self, *headers):
        """The socket on which the weights have been asked for."""
        place = urlsplit(self.url)
        plain = socket.create_connection((place.hostname, place.port), 60)
        client = self.tls.wrap_socket(plain, server_hostname=place.hostname)
        first = f"GET /{REPO}/resolve/main/{WEIGHTS_FILE} HTTP/1.1"
        client.sendall("\r\n".join([first, f"Host: {place.netloc}", *headers, "", ""]).encode())
        return client

    def __call__(self, path, method="GET", headers=None, **options):
        return self.http.request(method, self.url + path, headers=headers, **options)

    def file(self, path=WEIGHTS_FILE, method="GET", repo=REPO, **headers):
        return self(f"/{repo}/resolve/main/{path}", method, headers)


@contextmanager
def running(cli, *flags, **env):
    """`preheat run` of a program that only waits. Afterwards, `stderr` has what it said."""
    process = cli.start("run", *flags, "--", *WAITING, env=env, stdin=subprocess.PIPE)
    endpoint = RunningEndpoint(process)
    with endpoint.http:
        yield endpoint
    endpoint.stderr = endpoint.process.communicate("\n", 60)[1]
    assert "Traceback" not in endpoint.stderr
