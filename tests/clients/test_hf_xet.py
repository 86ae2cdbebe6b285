"""The real hf_xet, as huggingface_hub drives it, through a real server."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.patience import patient
from tests.server.helpers import MIB, ProxyNginx, add, llama, serve, until
from tests.server.test_api import call, stage
from tests.server.test_fleet import with_peers
from tests.support import faults, namespace
from tests.support.nginx import Nginx
from tests.support.xet import list_xet_hashes

__all__ = ["serve"]
TOKEN = "hf_" + "s3cr" * 10
NAME = "data.bin"
SERVED = "preheat_served_bytes_total"
OWN_HOST = "proxy_set_header Host $http_host;"
SIZE = 17 * MIB + 12_345  # two terms, the second with a short last chunk

# Each line of input is a call. Where `xet` is given, the other way to download is taken away.
CLIENT = """
import json, sys, huggingface_hub as hub
from huggingface_hub import file_download
ways = {"http_get": file_download.http_get, "xet_get": file_download.xet_get}

def download(xet, **options):
    vars(file_download).update(ways | {"http_get" if xet else "xet_get": None})
    return hub.snapshot_download(**options)

def read(url, start, end):
    from hf_xet import XetFileInfo, XetSession
    file = hub.get_hf_file_metadata(url)
    route = file.xet_file_data.refresh_route
    info = XetFileInfo(file.xet_file_data.file_hash, file.size)
    group = XetSession().new_download_stream_group(token_refresh_url=route)
    return b"".join(group.download_stream(info, start, end)).hex()

for line in sys.stdin:
    name, options = json.loads(line)
    try:
        print(json.dumps({"value": globals()[name](**options)}), flush=True)
    except Exception as error:
        print(json.dumps({"error": repr(error)}), flush=True)
"""


class HubClient:
    """A process with huggingface_hub in it, which tests share: importing that takes a second."""

    def __init__(self, home, **env):
        assert namespace.is_inside()
        env = os.environ | {"HF_HOME": str(home), "HF_XET_TELEMETRY_ENABLED": "0"} | env
        self.process = subprocess.Popen(
            [sys.executable, "-c", CLIENT],
            env=env,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def send(self, name, **options):
        print(json.dumps([name, options], default=str), file=self.process.stdin, flush=True)

    def result(self):
        reply = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise ConnectionError(reply["error"])
        return reply["value"]

    def start(self, url, repo, cache, *, xet=True, only=NAME, **options):
        options |= {"repo_id": repo, "endpoint": url, "cache_dir": cache, "allow_patterns": only}
        self.send("download", xet=xet, **options)

    def download(self, *arguments, only=NAME, **options):
        self.start(*arguments, only=only, **options)
        return Path(self.result(), only).read_bytes()

    def list_on_hub(self, hub, repo, cache):
        """It then has the hub's own Xet hashes, and asks for those wherever it downloads."""
        self.start(hub.url, repo, cache, only="nothing")
        self.result()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A folder with `ca.pem`, and `server.pem` that it vouches for."""
    with Nginx(tmp_path_factory.mktemp("tls"), tls=True) as nginx:
        return nginx.folder


@pytest.fixture(scope="module")
def client(tmp_path_factory, certificate):
    retries = {
        "HF_XET_CLIENT_RETRY_MAX_DURATION": "200ms",
        "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "900",
    }
    home, authority = tmp_path_factory.mktemp("home"), str(certificate / "ca.pem")
    client = HubClient(home, SSL_CERT_FILE=authority, **retries)
    with client.process:
        yield client
        client.process.kill()


@pytest.fixture
def listed(hub, client, tmp_path):
    """`listed()` puts a new file on the hub, where the client lists it: (repo, cache, data)."""
    list_xet_hashes(hub)

    def make():
        repo = add(hub, {NAME: (data := os.urandom(SIZE))})
        client.list_on_hub(hub, repo, cache := tmp_path / repo)
        return repo, cache, data

    return make


def offering(serve, *flags, **env):
    return serve(*flags, limits={"xet._LEAST_OFFERED": 1000}, **env)


def test_cold_and_warm_downloads_cost_one_origin_read(hub, serve, client, listed, tmp_path):
    server, (repo, cache, data) = offering(serve, PREHEAT_TOKEN=TOKEN), listed()
    assert client.download(server.url, repo, cache, token=TOKEN) == data
    assert client.download(server.url, repo, tmp_path / "new", token=TOKEN) == data
    assert hub.sent(NAME) == SIZE
    until(lambda: server.metric(SERVED) == 2 * SIZE)
    assert server.metric(SERVED, result="miss") == SIZE

    client.list_on_hub(hub, repo, tmp_path / "later")
    hub.down()
    server.kill()
    server.start()
    assert client.download(server.url, repo, tmp_path / "later", token=TOKEN) == data


def test_a_cold_file_streams_by_the_plain_route(hub, serve, client, tmp_path):
    server, repo = offering(serve), add(hub, {NAME: (data := os.urandom(2 * MIB))})
    assert client.download(server.url, repo, tmp_path / "cold", xet=False) == data
    assert client.download(server.url, repo, tmp_path / "warm", xet=True) == data
    assert hub.sent(NAME) == len(data)


@pytest.mark.parametrize("budget", ["1GB", "1MB"])
def test_a_flipped_byte_never_reaches_the_client(hub, serve, client, listed, budget):
    server = serve(PREHEAT_MAX_SIZE=budget)
    for after in (0, 1):  # over the budget, the second read is the one that is sent on
        repo, cache, data = listed()
        flip = hub.fail(faults.flip(), at=5 * MIB, after=after)
        assert client.download(server.url, repo, cache) == data
        assert flip.hits == (not after or budget == "1MB")
        hub.heal()
        list_xet_hashes(hub)

    repo, cache, _ = listed()
    hub.fail(faults.flip(), at=5 * MIB, times=None)
    with pytest.raises(ConnectionError, match="409"):
        client.download(server.url, repo, cache)
    assert not [path for path in cache.rglob("*") if path.is_file() and path.stat().st_size > MIB]


@pytest.mark.parametrize(("budget", "sent"), [("1GB", 9 * MIB), ("1MB", SIZE + 9 * MIB)])
def test_a_restart_in_mid_download(hub, serve, client, listed, budget, sent):
    """Before the first term or among them, and with a wrong byte in what is fetched next."""
    server, (repo, cache, data) = serve(PREHEAT_TOKEN=TOKEN, PREHEAT_MAX_SIZE=budget), listed()
    hub.hold_after(sent)
    client.start(server.url, repo, cache, token=TOKEN)
    assert hub.held.wait(60)
    server.kill()
    hub.release()
    hub.fail(faults.flip())
    server.start()
    assert Path(client.result(), NAME).read_bytes() == data


def test_several_servers_behind_one_name(hub, serve, client, listed, tmp_path):
    """One signs the links, and the other is sent them."""
    first, second = with_peers(serve, [[0, 1]] * 2, PREHEAT_TOKEN=TOKEN, **patient(tmp_path))
    repo, cache, data = listed()
    terms = f"{OWN_HOST} location /xet/data/ {{ proxy_pass {second.url}; }}"
    with ProxyNginx(tmp_path / "nginx", first.url, terms) as proxy:
        assert client.download(proxy.url, repo, cache, token=TOKEN) == data
    assert hub.sent(NAME) == SIZE
    until(lambda: second.metric(SERVED) >= SIZE)


def test_a_slow_link_outlasts_the_time_out_and_the_token(hub, serve, listed, tmp_path):
    limits = {"replies._QUIET": 0.05, "xet._LIFE": 3}  # in whole seconds, so 2 at least
    server, (repo, cache, data) = serve(limits=limits, PREHEAT_TOKEN=TOKEN), listed()
    hasty = {"HF_XET_CLIENT_READ_TIMEOUT": "3s", "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "0"}
    client, hub.link_rate = HubClient(tmp_path / "home", **hasty), SIZE / 4
    with client.process:
        assert client.download(server.url, repo, cache, token=TOKEN) == data


def test_over_tls_and_behind_a_proxy(hub, serve, client, listed, certificate, tmp_path):
    server, (repo, cache, data) = offering(serve, "--cert", certificate / "server.pem"), listed()
    assert client.download(server.url, repo, cache) == data
    # hf_xet may not trust the certificate, so it is not brought in unasked.
    assert client.download(server.url, repo, tmp_path / "warm", xet=False) == data

    server, (repo, cache, data) = offering(serve, PREHEAT_TOKEN=TOKEN), listed()
    below = f"{OWN_HOST} proxy_set_header X-Forwarded-Prefix /cache;"
    below += "rewrite ^/cache(/.*) $1 break; return 404;"
    with ProxyNginx(tmp_path / "nginx", server.url, below) as proxy:
        assert client.download(f"{proxy.url}/cache", repo, cache, token=TOKEN) == data
        assert proxy.sent() > SIZE
    # One that hides its address is never sent a URL unasked.
    with ProxyNginx(tmp_path / "bare", server.url, "proxy_http_version 1.1;") as proxy:
        assert client.download(proxy.url, repo, tmp_path / "plain", xet=False, token=TOKEN) == data


def test_aliases_and_uploads(hub, serve, client, tmp_path):
    aliased, uploaded, weights = llama(), llama(), "model.safetensors"
    alias = f"acme={hub.plain_url(add(hub, aliased)).removesuffix('files')}"
    limits = {"xet.MOST_WITHOUT_XET": 1000}
    server = serve("--alias", alias, limits=limits, PREHEAT_WRITE_TOKEN="write")
    model = {"source": "preheat://team/tuned", "files": stage(server, uploaded)}
    assert call(server, "POST", "models", json=model).status == 201
    for repo, files in (("acme/files", aliased), ("Team/Tuned", uploaded)):
        assert client.download(server.url, repo, tmp_path, only=weights) == files[weights]


def test_a_file_over_50_gb(serve, client, tmp_path):
    """It is sparse, and only its end is read. It has no hash, or all would be fetched first."""
    end, count = os.urandom(300_000), 60_000_000_000
    header = json.dumps({"w": {"dtype": "U8", "shape": [count], "data_offsets": [0, count]}})
    with (tmp_path / "sparse").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.seek(count - len(end), os.SEEK_CUR)
        size = file.tell() + file.write(end)
    with Nginx(tmp_path / "origin") as origin:
        origin.put({"huge/model.safetensors": tmp_path / "sparse"})
        server = serve("--alias", f"acme={origin.url}/", PREHEAT_MAX_SIZE="100MB")
        url = f"{server.url}/acme/huge/resolve/main/model.safetensors"
        client.send("read", url=url, start=size - len(end), end=size)
        assert bytes.fromhex(client.result()) == end
