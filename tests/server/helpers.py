"""What the server's tests share."""

import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from tests.conftest import set_env
from tests.support import faults, models
from tests.support.hub import Hub
from tests.support.nginx import Nginx
from tests.support.preheat_server import PreheatServer

MIB = 1 << 20
_names = itertools.count()

SNAPSHOT = """
import sys, huggingface_hub
download = huggingface_hub.snapshot_download
print("ready", flush=True)
sys.stdin.read()
download(sys.argv[1], local_dir=sys.argv[2])
"""
# A loaded machine must not make a member look stalled, or its piece late, where bytes are counted.
PATIENT = """
import preheat._peers.neighbours as neighbours, preheat._peers.schedule as schedule
neighbours.SILENCE = schedule._LATE = schedule._PATIENCE = 30
"""


class ProxyNginx(Nginx):
    """A real nginx, in front of `url`."""

    def __init__(self, folder, url, directives):
        self._proxy = {"/": f"location / {{ proxy_pass {url}; {directives} }}"}
        super().__init__(folder)

    def start(self):
        self._locations = self._proxy
        super().start()


def add(hub, files, **options):
    """Put the files on the hub under a name that no test has used, and return that."""
    repo = f"org/model{next(_names)}"
    hub.add(repo, files, **options)
    return repo


def llama(**options):
    """Weights that no other test has, so that a shared server is cold for them."""
    return models.llama(seed=1000 + next(_names), **options)


def size_of(files):
    return sum(map(len, files.values()))


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def together(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def stock_env(server, home, **more):
    """A stock client's environment, with its default time-outs."""
    env = {k: v for k, v in os.environ.items() if not k.endswith("_TIMEOUT")}
    return env | {"HF_ENDPOINT": server.url, "HF_HOME": str(home), **more}


def download_together(servers, repo, folder, meanwhile=lambda: None):
    """A real huggingface_hub process for each server, started at once.

    Returns each one's files, or its error output.
    """
    clients = [
        subprocess.Popen(
            [sys.executable, "-c", SNAPSHOT, repo, folder / f"out{number}"],
            env=stock_env(server, folder / f"home{number}"),
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        for number, server in enumerate(servers)
    ]
    try:
        for client in clients:
            client.stdout.readline()
        for client in clients:
            client.stdin.close()
        meanwhile()
        errors = together(lambda client: (client.stderr.read(), client.wait())[0], clients)
    finally:
        for client in clients:
            with client:
                client.kill()
    return [
        error if client.returncode else downloaded(folder / f"out{number}")
        for number, (client, error) in enumerate(zip(clients, errors, strict=True))
    ]


def downloaded(folder):
    return {path: data for path, data in models.read(folder).items() if path[0] != "."}


def one_file(hub, size):
    data = os.urandom(size)
    return f"/{add(hub, {'data.bin': data})}/resolve/main/data.bin", data


def open_stream(server, url, **options):
    return server.get(url, preload_content=False, **options)


def read_until_cut(reply):
    got = b""
    with pytest.raises(urllib3.exceptions.ProtocolError):  # noqa: PT012
        while piece := reply.read1(MIB):
            got += piece
    return got


def end_stalls(hub):
    """Remove every fault and drop the open connections, so that what was stalled is asked anew."""
    hub.heal()
    hub.down()
    hub.up()


def receive_wrong_bytes(hub, server, url, **options):
    """The first MiB of a file, with a wrong byte. The origin holds the rest until `end_stalls`."""
    hub.fail(faults.flip(), at=1000)
    hub.fail(faults.stall(), at=4 * MIB + 1, times=None)
    reply = open_stream(server, url, **options)
    return reply, reply.read(MIB)


@pytest.fixture
def serve(tmp_path):
    """`serve(*flags, **env)` starts a server of the test's own; `serve.many(n)` several."""
    started = []

    def start(*flags, port=0, wait=True, limits=None, prelude="", **env):
        folder = tmp_path / f"server{len(started)}"
        options = {"port": port, "wait": wait, "limits": limits, "prelude": prelude}
        started.append(PreheatServer(folder, *flags, env=env, **options))
        return started[-1]

    start.many = lambda count: [it.ready() for it in [start(wait=False) for _ in range(count)]]
    yield start
    for server in started:
        server.kill()
        assert "Traceback" not in server.log, server.log


def shared_server(*flags, **env):
    """Fixtures for one hub and one server that a module's tests share: (module's, hub, server)."""

    @pytest.fixture(scope="module")
    def pair(tmp_path_factory):
        folder = tmp_path_factory.mktemp("server")
        with Hub() as hub, PreheatServer(folder, *flags, env={"HF_ENDPOINT": hub.url, **env}) as it:
            yield hub, it
        assert "Traceback" not in it.log, it.log

    @pytest.fixture
    def hub(pair, _isolated, monkeypatch):
        hub = pair[0]
        set_env(monkeypatch, {"HF_ENDPOINT": hub.url})
        hub.reset()
        yield hub
        hub.heal()
        hub.release()
        hub.rate = hub.link_rate = None
        hub.redirect, hub.page_size = False, None

    @pytest.fixture
    def server(pair, hub):
        return pair[1]

    return pair, hub, server
