"""Nodes in network namespaces on one bridge, each link shaped to 200 Mbit both ways.

The unit is the time that the model's raw bytes take on one link. Each node runs `preheat serve`
and a client that pulls into the same cache. Real nodes share neither cores nor a disk, so caches
are in memory, and the clock starts once every process has done its imports, libtorrent's too.
`--scale` does not apply: the model is real, and is fetched from the hub once.
"""

import filecmp
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, Scratch, Timing, TrialError, case, speedup
from tests.conftest import DOWNLOAD, run_with_hub
from tests.server.helpers import until
from tests.support.bridge import Bridge
from tests.support.nginx import NginxHub
from tests.support.preheat_server import PreheatServer
from tests.support.tools import TOOLS

RATE, BYTES_A_SECOND = "200mbit", 25e6
REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_ROUNDS = 3  # a round takes minutes, and the links leave little to chance

# Each says when it is ready, begins when it is told to, and says when it has all.
PULL = """
import sys, preheat, preheat._cache, preheat._http.connections
print("ready", flush=True)
sys.stdin.readline()
print(preheat.pull(sys.argv[1]), flush=True)
sys.stdin.read()
"""
TORRENT = """
import sys, time, libtorrent as lt
torrent, folder, address, *others = sys.argv[1:]
off = ["dht", "lsd", "upnp", "natpmp", "outgoing_utp", "incoming_utp"]
settings = lt.high_performance_seed() | {f"enable_{it}": False for it in off}
settings |= {"listen_interfaces": f"{address}:6881", "dht_bootstrap_nodes": ""}
session = lt.session(settings)
params = lt.load_torrent_file(torrent)
params.save_path = folder
handle = session.add_torrent(params)
while handle.status().state not in (lt.torrent_status.downloading, lt.torrent_status.seeding):
    time.sleep(0.02)
handle.unset_flags(lt.torrent_flags.auto_managed)
handle.resume()
print("ready", flush=True)
sys.stdin.readline()
for other in others:
    handle.connect_peer((other, 6881))
while not handle.status().is_seeding:
    time.sleep(0.02)
print("done", flush=True)
sys.stdin.read()
"""


def start(stack, host, program, **options):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    process = host.start([sys.executable, "-c", *program], text=True, **pipes, **options)
    stack.callback(process.kill)
    return process


def race(processes, timed=None, meanwhile=lambda processes: None):
    """The seconds until the first `timed` have all finished, and what they said then."""
    said = [it.stdout.readline() for it in processes]
    np.ones(int(3e9), np.uint8)  # a virtual machine's first touch of a page is slow
    began = time.perf_counter()
    for it in processes:
        print(file=it.stdin, flush=True)
    meanwhile(processes)
    results = [it.stdout.readline().strip() for it in processes[:timed]]
    if not all(said + results):
        raise TrialError("a node failed")
    return time.perf_counter() - began, results


class Lan:
    """An origin with the model, and hosts for nodes."""

    def __init__(self, stack, bench, count):
        nowhere = os.environ["HF_ENDPOINT"]
        model = Path(run_with_hub(bench.folder, nowhere, DOWNLOAD, REPO, TOOLS / "models"))
        self.files = {it.name: it for it in model.iterdir() if it.is_file()}
        self.size = sum(it.stat().st_size for it in self.files.values())
        self.unit = self.size / BYTES_A_SECOND
        bridge = stack.enter_context(Bridge(rate=RATE))
        self.origin, *self.hosts = (bridge.host() for _ in range(count + 1))
        folder = stack.enter_context(bench.scratch())
        self.hub = stack.enter_context(NginxHub(folder, host=self.origin))
        self.hub.add(REPO, self.files)
        self.env = {"HF_ENDPOINT": self.hub.url, "PREHEAT_TOKEN": os.urandom(16).hex()}

    @contextmanager
    def members(self, count):
        """Cold ones, once each has found all the others."""
        with Scratch(dir="/dev/shm") as folder, ExitStack() as stack:
            options = {"env": self.env, "port": 7070, "wait": False}
            members = [
                stack.enter_context(
                    PreheatServer(folder / it.name, "--peers", "lan", host=it, **options)
                )
                for it in self.hosts[:count]
            ]
            for member in members:
                until(lambda it=member: self._found(it.ready()) >= count)
            self.hub.reset()
            yield members

    def _found(self, member):
        reply = member.get("/v1/members", token=self.env["PREHEAT_TOKEN"])
        return len(reply.json()["members"])

    def pull(self, members, timed=None, meanwhile=lambda clients: None):
        """The seconds until the first `timed` of them all have the model, which is then checked."""
        with ExitStack() as stack:
            clients = []
            for it in members:
                env = {name: str(value) for name, value in it.env.items()}
                env["PREHEAT_SERVERS"] = "lan"
                clients.append(start(stack, it.host, [PULL, f"hf://{REPO}"], env=env))
            seconds, folders = race(clients, timed, meanwhile)
        for folder in folders:
            self.check(Path(folder))
        return seconds

    def check(self, folder):
        if not all(filecmp.cmp(it, folder / name, False) for name, it in self.files.items()):
            raise TrialError("a node has wrong bytes")

    def torrent(self, count):
        """The same for libtorrent: the origin seeds, and all are given each other's addresses."""
        import libtorrent as lt

        with Scratch(dir="/dev/shm") as folder, ExitStack() as stack:
            storage, hosts = lt.file_storage(), [self.origin, *self.hosts[:count]]
            (seed := folder / self.origin.name / "model").mkdir(parents=True)
            for name, path in self.files.items():
                (seed / name).write_bytes(path.read_bytes())
                storage.add_file(f"model/{name}", path.stat().st_size)
            torrent = lt.create_torrent(storage, 1 << 20, lt.create_torrent.v1_only)
            lt.set_piece_hashes(torrent, str(seed.parent))
            (folder / "torrent").write_bytes(lt.bencode(torrent.generate()))
            nodes = []
            for number, host in enumerate(hosts):
                addresses = [it.address for it in (host, *hosts[:number])]
                program = [TORRENT, folder / "torrent", folder / host.name, *addresses]
                nodes.append(start(stack, host, program))
            return race(nodes)[0]

    def result(self, title, timing, at_most):
        unit = Timing("the raw bytes on one link", [self.unit])
        return Result(title, timing.seconds / self.unit, "x time", [timing, unit], at_most=at_most)


@contextmanager
def lan_of(bench, count):
    with ExitStack() as stack:
        yield Lan(stack, bench, count), range(min(bench.rounds, MOST_ROUNDS))


@case
def swarm(bench):
    """4 cold nodes at once, against libtorrent; then a fifth joins them, with the origin down."""
    cold, late, torrent = Timing("Preheat", []), Timing("Preheat", []), Timing("libtorrent", [])
    read = []
    with lan_of(bench, 5) as (lan, rounds):
        for _ in rounds:
            with lan.members(5) as members:
                cold.samples.append(lan.pull(members[:4]))
                read.append(lan.hub.sent() / lan.size)
                lan.hub.stop()
                late.samples.append(lan.pull(members[4:]))
                lan.hub.start()
            torrent.samples.append(lan.torrent(4))
        yield lan.result("4 cold nodes", cold, 1.4)
        yield speedup("4 cold nodes, against libtorrent", cold, torrent, at_least=1)
        yield Result("4 cold nodes, from the origin", max(read), "x size", at_most=1.05)
        yield lan.result("A node joins, with the origin down", late, 0.8)


@case
def swarm_of_8(bench):
    """8 cold nodes at once."""
    cold, read = Timing("Preheat", []), []
    with lan_of(bench, 8) as (lan, rounds):
        for _ in rounds:
            with lan.members(8) as members:
                cold.samples.append(lan.pull(members))
                read.append(lan.hub.sent() / lan.size)
        yield lan.result("8 cold nodes", cold, 1.5)
        yield Result("8 cold nodes, from the origin", max(read), "x size", at_most=1.05)


@case
def swarm_faults(bench):
    """4 cold nodes, of which one is killed half-way; and of which one has a tenth of the link."""
    killed, slowed = Timing("Preheat", []), Timing("Preheat", [])
    with lan_of(bench, 4) as (lan, rounds):

        def kill_half_way(clients):
            half = lan.origin.sent + lan.size / 2
            while lan.origin.sent < half and clients[0].poll() is None:
                time.sleep(0.02)
            clients[-1].kill()
            members[-1].kill()

        for _ in rounds:
            with lan.members(4) as members:
                killed.samples.append(lan.pull(members, 3, kill_half_way))
        lan.hosts[-1].shape("20mbit")
        for _ in rounds:
            with lan.members(4) as members:
                slowed.samples.append(lan.pull(members, 3))
        yield lan.result("4 nodes, one killed half-way", killed, 2.0)
        yield lan.result("4 nodes, one at a tenth of the speed: the others", slowed, 2.0)
