"""`preheat serve` with many clients, each of which downloads shards and hashes what it gets."""

import http.client
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from xxhash import xxh3_64

from benchmarks import checkpoints, runners
from benchmarks.harness import Result, Runner, TrialError, case, growth, speedup
from benchmarks.runners import REPO
from tests.support.hub import Hub
from tests.support.preheat_server import PreheatServer
from tests.support.servers import Daemon, require


class Olah(Daemon):
    def __init__(self, folder, hub):
        super().__init__(folder)
        origin = hub.url.removeprefix("http://")
        command = [require("olah-cli"), "--host", "127.0.0.1", "--port", self.port]
        command += ["--hf-scheme", "http", "--hf-netloc", origin, "--hf-lfs-netloc", origin]
        self.launch([*command, "--repos-path", "repos", "--log-path", "logs"])


def digest(stream):
    hasher, buffer = xxh3_64(), memoryview(bytearray(1 << 20))
    while count := stream.readinto(buffer):
        hasher.update(buffer[:count])
    return hasher.intdigest()


def digests_of(checkpoint):
    found = {}
    for shard in checkpoint.shards:
        with shard.open("rb", buffering=0) as file:
            found[shard.name] = digest(file)
    return found


def download(port, revision, names):
    """One client, on one connection."""
    found = {}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        for name in names:
            connection.request("GET", f"/{REPO}/resolve/{revision}/{name}")
            found[name] = digest(connection.getresponse())
    return found


def crowd(port, revision, orders):
    with ThreadPoolExecutor(len(orders)) as pool:
        return list(pool.map(lambda names: download(port, revision, names), orders))


@contextmanager
def preheat_server(bench, checkpoint, **env):
    """The stand-in hub, its commit, and a cold server in front of it."""
    with Hub() as hub, bench.scratch() as folder:
        commit = hub.add(REPO, checkpoint.folder)
        with PreheatServer(folder, env={"HF_ENDPOINT": hub.url, **env}) as server:
            yield hub, commit, server


@case
def serving(bench):
    """8 clients download a cached model, against nginx and olah. Each server has one process."""
    checkpoint = checkpoints.dense(bench)
    want = digests_of(checkpoint)
    names = list(want)
    orders = [names[i % len(names) :] + names[: i % len(names)] for i in range(8)]

    def runner(name, port, revision):
        download(port, revision, names)
        return Runner(name, lambda _: crowd(port, revision, orders), lambda got: got == [want] * 8)

    with (
        preheat_server(bench, checkpoint) as (hub, commit, server),
        runners.nginx_hub(bench) as nginx,
        bench.scratch() as folder,
        Olah(folder, hub) as olah,
    ):
        nginx_commit = nginx.add(REPO, checkpoint.folder)
        entrants = [
            runner("Preheat", server.port, commit),
            runner("nginx", nginx.port, nginx_commit),
            runner("olah", olah.port, commit),
        ]
        time.sleep(1)  # olah writes its last blocks after it has replied
        hub.reset()
        ours, static, mirror = bench.race(*entrants)
        if hub.sent(".safetensors"):
            raise TrialError("a server went back to the hub, so its cache was not warm")
    yield speedup("Serving 8 clients, against nginx", ours, static, at_least=0.6)
    yield speedup("Serving 8 clients, against olah", ours, mirror, at_least=2, headline=True)


@case
def serving_memory(bench):
    """The server's peak resident memory while 200 clients take a shard each: cold, then warm."""
    require(Path("/proc/self/status").exists(), "measuring memory needs Linux")
    checkpoint = checkpoints.dense(bench)
    want = digests_of(checkpoint)
    orders = [[list(want)[number % len(want)]] for number in range(200)]
    with preheat_server(bench, checkpoint) as (_, commit, server):
        for _ in ("cold", "warm"):
            if not all(got.items() <= want.items() for got in crowd(server.port, commit, orders)):
                raise TrialError("a client got wrong bytes")
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 / 1e6
    yield Result("Serving 200 clients, peak memory", peak, "MB", at_most=300)


@case
def serving_stalled(bench):
    """A shard over the server's budget, read just after 30 readers of another have stalled."""
    checkpoint = checkpoints.dense(bench)
    (name, right), (other, _), *_ = digests_of(checkpoint).items()
    with preheat_server(bench, checkpoint, PREHEAT_MAX_SIZE="1MB") as (_, commit, server):

        @contextmanager
        def stalled(count):
            with ExitStack() as stack:
                for _ in range(count):
                    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=600)
                    stack.callback(connection.close)
                    connection.request("GET", f"/{REPO}/resolve/{commit}/{other}")
                    stack.enter_context(connection.getresponse()).read(1)
                yield

        def runner(label, count):
            return Runner(
                label,
                lambda _: download(server.port, commit, [name]),
                lambda got: got == {name: right},
                around=lambda: stalled(count),
            )

        timings = bench.race(runner("beside 30 stalled readers", 30), runner("alone", 0))
    yield growth("A download beside 30 stalled readers", *timings)
