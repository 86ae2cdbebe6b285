"""Real clients that check no hash, and what they are given: the right bytes, or an error."""

import subprocess
import sys
from contextlib import ExitStack

import pytest
import urllib3

from tests.origins.conftest import tiny
from tests.origins.test_checksums import NAME, WEIGHTS, relay
from tests.server.helpers import (
    MIB,
    ProxyNginx,
    add,
    end_stalls,
    llama,
    one_file,
    open_stream,
    read_until_cut,
    receive_wrong_bytes,
    serve,
    shared_server,
    size_of,
    stock_env,
    together,
    until,
)
from tests.server.test_fleet import with_peers
from tests.support import faults, tools
from tests.support.preheat_server import PreheatServer

__all__ = ["relay", "serve", "tiny"]
pair, hub, server = shared_server()
HASTY = {"sender._INTERIM": 0.1}


@pytest.fixture(scope="module")
def small(pair, tmp_path_factory):
    """A server whose budget holds none of these files."""
    env = {"HF_ENDPOINT": pair[0].url, "PREHEAT_MAX_SIZE": "1MB"}
    with PreheatServer(tmp_path_factory.mktemp("small"), env=env) as it:
        yield it
    assert "Traceback" not in it.log, it.log


def with_hf_transfer(server, url, out):
    # It holds the GIL, which the stand-in hub needs.
    script = "import sys, hf_transfer; hf_transfer.download(*sys.argv[1:], 4, 3 << 20)"
    run(sys.executable, "-c", script, server.url + url, out)


def with_aria2c(server, url, out):
    quiet = "--no-conf --no-netrc --enable-dht=false --enable-dht6=false --bt-enable-lpd=false"
    command = [tools.require("aria2c"), *quiet.split(), "--async-dns=false", "-x4", "-s4", "-k1M"]
    run(*command, "--no-proxy=127.0.0.1", "-d", out.parent, "-o", out.name, server.url + url)


def with_hf_file_system(server, url, out):
    from huggingface_hub import HfFileSystem

    system = HfFileSystem(endpoint=server.url, skip_instance_cache=True)
    with system.open(url[1:].replace("/resolve/main", ""), block_size=MIB) as file:
        parts = {}
        for start in reversed(range(0, file.size, 5 * MIB)):
            file.seek(start)
            parts[start] = file.read(5 * MIB)
    out.write_bytes(b"".join(parts[start] for start in sorted(parts)))


def with_hf_stream(server, url, out):
    """It resumes by itself, and appends whatever it is given."""
    from huggingface_hub import HfFileSystem

    system = HfFileSystem(endpoint=server.url, skip_instance_cache=True)
    with system.open(url[1:].replace("/resolve/main", ""), block_size=0) as file:
        out.write_bytes(b"".join(iter(lambda: file.read(MIB), b"")))


def with_curl(server, url, out):
    """It is interrupted, and resumes."""
    command = [tools.require("curl"), "-qsf", "--noproxy", "*", server.url + url]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as first:
        out.write_bytes(first.stdout.read(2 * MIB))
        first.kill()
    run(*command, "-C", "-", "-o", out)


def with_huggingface_hub(server, url, out):
    from huggingface_hub import HfApi

    repo = url[1:].partition("/resolve")[0]
    HfApi(server.url).hf_hub_download(repo, out.name, local_dir=out.parent)


def run(*command):
    subprocess.run(command, check=True, capture_output=True, timeout=60)


STREAMERS = [with_curl, with_hf_stream, with_huggingface_hub]
CLIENTS = [with_hf_transfer, with_aria2c, with_hf_file_system, *STREAMERS]


@pytest.mark.parametrize("flipped", [False, True], ids=["sound", "flipped"])
@pytest.mark.parametrize("state", ["cold", "warm", "over"])
@pytest.mark.parametrize("client", CLIENTS)
def test_right_bytes_or_an_error(hub, server, small, tmp_path, client, state, flipped):
    server, (url, data) = small if state == "over" else server, one_file(hub, 18 * MIB)
    # The end comes late, so that the start could go out before the file's hash is known.
    rule = hub.fail(faults.flip(), at=1000, times=int(flipped))
    hub.fail(faults.stall(seconds=0.3), at=len(data) - 1)
    if state == "warm":
        with_hf_transfer(server, url, tmp_path / "warming")
    try:
        client(server, url, out := tmp_path / "data.bin")
    except (subprocess.CalledProcessError, OSError):
        # Its first part was wrong. Another try succeeds.
        assert (client in STREAMERS, flipped, state != "warm") == (True, True, True)
        assert out.exists() == (client is with_curl)
        (with_huggingface_hub if client is with_curl else client)(server, url, out)
    assert (out.read_bytes() == data) is True
    assert rule.hits == flipped
    # Each of aria2's four connections asks for all the rest, which is read ahead until it hangs up.
    passes = 1 if state != "over" else 5 if client is with_aria2c else 3
    assert hub.sent(".bin") < (passes + flipped + 0.5) * len(data)


def tail(server, url, data, start=MIB, *, closed=True, agent="script"):
    headers = {"Range": f"bytes={start}-{len(data) - 1 if closed else ''}", "User-Agent": agent}
    reply = server.get(url, headers=headers)
    return reply.status, reply.data == data[start if reply.status == 206 else 0 :]


def marks(server):
    return [*server.cache.glob("records/sent/*"), *server.cache.glob("records/exposed/*")]


@pytest.mark.parametrize("event", ["small budget", "crash", "eviction"])
def test_no_ordinary_event_marks_a_file(hub, serve, cli, event):
    server = serve(**{"PREHEAT_MAX_SIZE": "1MB"} if event == "small budget" else {})
    url, data = one_file(hub, 20 * MIB)
    hub.fail(faults.stall(), at=len(data) - 1)
    with open_stream(server, url, headers={"User-Agent": "script"}) as reply:
        assert reply.read(MIB) == data[:MIB]
    until(lambda: any(request.sent < 4 * MIB for request in hub.requests))
    if event != "small budget":
        server.kill() if event == "crash" else server.stop()
        source = "hf:/" + url.partition("/resolve")[0]
        cli("rm", "--yes", source, env={"PREHEAT_CACHE": str(server.cache)}, check=True)
        server.start()
    hub.heal()
    assert marks(server)
    assert tail(server, url, data) == tail(server, url, data, closed=False) == (206, True)
    until(lambda: not marks(server))


@pytest.mark.parametrize("crash", [False, True])
def test_no_client_completes_the_wrong_bytes_that_it_was_sent(hub, serve, crash):
    server, (url, data) = serve(), one_file(hub, 5 * MIB)
    reply, got = receive_wrong_bytes(hub, server, url)
    assert got != data[:MIB]
    if crash:
        server.kill()
        reply.close()
        for path in (server.cache / "files").iterdir():
            path.unlink()
        hub.heal()
        server.start()
    else:
        end_stalls(hub)
        assert len(got + read_until_cut(reply)) < len(data)
    for _ in ("cold", "warm"):
        assert tail(server, url, data, agent="python-urllib3/2")[0] == 409
        assert tail(server, url, data, closed=False, agent="python-urllib3/2")[0] == 409
        assert tail(server, url, data, closed=False, agent="Wget/1.21")[0] == 409
        assert tail(server, url, data, agent="another/1") == (206, True)
    head = server.request("HEAD", url, headers={"User-Agent": "llama-cpp/b1"})
    assert head.headers["Accept-Ranges"] == "none"
    assert server.get(url, headers={"Range": "bytes=990-1009"}).data == data[990:1010]


def test_a_peer_judges_the_blocks_that_another_sent(hub, serve):
    first, second = with_peers(serve, [[0, 1], [0, 1]], PREHEAT_MAX_SIZE="1MB")
    for flips, want in ((0, (206, True)), (1, (409, False))):
        url, data = one_file(hub, 40 * MIB)
        hub.fail(faults.flip(), at=1000, times=flips)
        with open_stream(first, url, headers={"User-Agent": "script"}) as reply:
            assert (reply.read(MIB) == data[:MIB]) == (not flips)
        assert tail(second, url, data, 39 * MIB) == want


@pytest.mark.parametrize("budget", ["1GB", "100kB"])
def test_a_range_waits_for_a_buckets_own_checksum(minio, relay, serve, budget):
    put = minio.server.client.put_object
    put(Bucket=minio.name, Key=f"m/{NAME}", Body=WEIGHTS, ChecksumAlgorithm="CRC32C")
    origin = relay(minio, flips=1)
    server = serve("--alias", f"acme=s3://{minio.name}/", PREHEAT_MAX_SIZE=budget)
    assert tail(server, f"/acme/m/resolve/main/{NAME}", WEIGHTS, len(WEIGHTS) - 100) == (206, True)
    assert not origin.flips


def test_ranges_side_by_side_share_one_pass_and_each_is_checked(hub, small):
    url, data = one_file(hub, 12 * MIB)

    def part(start):
        reply = small.get(url, headers={"Range": f"bytes={start}-{start + 4 * MIB - 1}"})
        return reply.data == data[start : start + 4 * MIB]

    assert together(part, range(0, len(data), 4 * MIB)) == [True] * 3
    assert hub.sent(".bin") == 2 * len(data)
    rule = hub.fail(faults.flip(), at=5 * MIB)
    assert (part(4 * MIB), rule.hits) == (True, 1)
    hub.fail(faults.flip(), at=5 * MIB, times=None)
    assert small.get(url, headers={"Range": f"bytes={5 * MIB}-{5 * MIB}"}).status == 502


@pytest.mark.parametrize("client", [with_aria2c, with_curl, with_huggingface_hub])
def test_clients_take_interim_replies(hub, serve, tmp_path, client):
    server, (url, data) = serve(limits=HASTY), one_file(hub, 3 * MIB)
    hub.fail(faults.stall(0, seconds=0.5))
    client(server, url, out := tmp_path / "data.bin")
    assert out.read_bytes() == data


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_slow_range_gets_through_nginx(hub, serve, tmp_path, version):
    server, (url, data) = serve("--public", "*", limits=HASTY), one_file(hub, 3 * MIB)
    hub.fail(faults.stall(0, seconds=0.5))
    directives = f'proxy_http_version {version}; proxy_set_header Connection "";'
    with ProxyNginx(tmp_path / "nginx", server.url, directives) as nginx:
        reply = urllib3.request(
            "GET", nginx.url + url, headers={"Range": "bytes=5-9"}, retries=False, timeout=30
        )
    assert (reply.status, reply.data) == (206, data[5:10])


def test_a_range_outwaits_its_clients_time_out(hub, serve):
    server, (url, data) = serve(limits=HASTY), one_file(hub, 5 * MIB)
    hub.fail(faults.stall(seconds=4), at=len(data) - 1)
    server.request("HEAD", url)
    assert server.get(url, headers={"Range": "bytes=0-9"}, timeout=2).data == data[:10]


def test_preheat_waits_for_no_whole_file_where_the_server_is_its_hub(hub, serve, tmp_path):
    server, repo = serve(limits=HASTY), add(hub, files := llama(width=256))
    hub.fail(faults.stall(0, seconds=0.5), path="*.safetensors")
    command = [sys.executable, "-m", "preheat", "pull", repo, "--layers", "1"]
    subprocess.run(command, env=stock_env(server, tmp_path), check=True)
    assert hub.sent(".safetensors") < size_of(files) / 2


def test_stalled_readers_of_a_file_over_the_budget_hold_no_one_up(hub, serve):
    limits = {"fetches._LARGE_WINDOWS": 0, "fetches._MOST_WINDOWS": 2}
    server, (url, data) = serve(limits=limits, PREHEAT_MAX_SIZE="1MB"), one_file(hub, 24 * MIB)
    with ExitStack() as stack:
        stalled = [stack.enter_context(open_stream(server, url)) for _ in range(2)]
        assert {reply.read(20) for reply in stalled} == {data[:20]}
        until(lambda: hub.sent(".bin") >= 8 * MIB)
        assert (server.get(url, timeout=30).data == data) is True
        # Had the third waited until they were dropped, they could not go on.
        assert [reply.read() == data[20:] for reply in stalled] == [True, True]
