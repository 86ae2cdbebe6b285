"""A trainer, a store and four followers: hosts on one bridge, each link 200 Mbit both ways.

Caches are in memory, since real machines would not share a disk. `--scale` does not apply: the
model is real, and is fetched from the hub once.
"""

import importlib.util
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Result, Scratch, Timing, TrialError, case, speedup
from tests.conftest import DOWNLOAD, run_with_hub
from tests.support.bridge import Bridge
from tests.support.buckets import Bucket, Minio
from tests.support.preheat_server import PreheatServer
from tests.support.tools import TOOLS, require

REPO, SOURCE, KEY = "HuggingFaceTB/SmolLM2-135M-Instruct", "preheat://bench/policy", "m.safetensors"
RATE, FOLLOWERS = "200mbit", 4
CONCURRENCIES = ("", "2", "4")  # Run:ai's default, and those that suit few cores


class Reply(NamedTuple):
    began: float
    ended: float
    result: object


class Machine:
    """A `follow_node` process on a host."""

    def __init__(self, host, weights, env):
        command = [sys.executable, "-m", "benchmarks.follow_node", weights]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        root = Path(__file__).parents[2]
        self.process = host.start(command, env=os.environ | env, cwd=root, **options)

    def tell(self, *order):
        print(json.dumps(order), file=self.process.stdin)

    def reply(self):
        if not (line := self.process.stdout.readline()):
            raise TrialError("a machine failed; its own message is above")
        return Reply(*json.loads(line))


def ask(machines, *order):
    """All of them at once."""
    for machine in machines:
        machine.tell(*order)
    return [machine.reply() for machine in machines]


@contextmanager
def machines(hosts, weights, folder, env):
    started = [
        Machine(host, weights, env | {"PREHEAT_CACHE": str(folder / host.name)}) for host in hosts
    ]
    try:
        yield started
    finally:
        for machine in started:
            machine.process.kill()


def require_same(trainer, followers):
    own, *others = (reply.result for reply in ask([trainer, *followers], "checksums"))
    if any(other != own for other in others):
        raise TrialError("a follower has wrong weights")


def with_preheat(bench, store, hosts, weights):
    """The times, and the most that the store's link carried in one of them, in models."""
    timing, carried = Timing("Preheat", []), []
    tokens = {name: os.urandom(16).hex() for name in ("PREHEAT_TOKEN", "PREHEAT_WRITE_TOKEN")}
    with ExitStack() as stack:
        folder = stack.enter_context(Scratch(dir="/dev/shm"))
        server = stack.enter_context(PreheatServer(folder / "server", host=store, env=tokens))
        env = tokens | {"PREHEAT_SERVERS": server.url}
        trainer, *followers = stack.enter_context(machines(hosts, weights, folder, env))
        ask([trainer], "push", SOURCE)
        ask(followers, "follow", SOURCE)
        for host in (store, *hosts):  # only now, which spares the wait for the first version
            host.shape(RATE)
        for _ in range(bench.rounds):
            for follower in followers:
                follower.tell("follow", SOURCE)
            ask([trainer], "step")
            before = store.sent + store.received
            [pushed] = ask([trainer], "push", SOURCE)
            replies = [follower.reply() for follower in followers]
            ends = pushed.ended, max(it.result for it in replies), max(it.ended for it in replies)
            phases = [end - pushed.began for end in ends]
            print(
                "  pushed {:.2f} s, fetched {:.2f} s, in place {:.2f} s".format(*phases),
                file=sys.stderr,
            )
            timing.samples.append(phases[-1])
            carried.append(store.sent + store.received - before)
            require_same(trainer, followers)
    return timing, max(carried) / weights.stat().st_size


def with_runai(store, hosts, weights):
    """One upload, and one reload for each setting: they take minutes, and the links set the time.

    The followers know of the upload the moment that it ends.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(Scratch(dir="/dev/shm"))
        bucket = Bucket(stack.enter_context(Minio(folder / "minio", store)), "policy")
        env = bucket.env | {"RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0"}
        [trainer] = stack.enter_context(machines(hosts[:1], weights, folder, env))
        ask([trainer], "connect")
        ask([trainer], "step")
        [upload] = ask([trainer], "upload", bucket.name, KEY)
        for count in CONCURRENCIES:
            setting = {"RUNAI_STREAMER_CONCURRENCY": count} if count else {}
            with machines(hosts[1:], weights, folder, env | setting) as followers:
                ask(followers, "connect")
                replies = ask(followers, "reload", f"{bucket.url}/{KEY}")
                require_same(trainer, followers)
            reload = max(it.ended for it in replies) - min(it.began for it in replies)
            name = f"MinIO, then Run:ai ({f'concurrency {count}' if count else 'default'})"
            yield Timing(name, [upload.ended - upload.began + reload])


@case
def follow(bench):
    """From the start of a push until 4 followers have a training step in their modules."""
    require(importlib.util.find_spec("runai_model_streamer"), "Run:ai's streamer is not installed")
    nowhere = os.environ["HF_ENDPOINT"]
    model = Path(run_with_hub(bench.folder, nowhere, DOWNLOAD, REPO, TOOLS / "models"))
    weights = model / "model.safetensors"
    with Bridge() as bridge:
        store, *hosts = (bridge.host() for _ in range(2 + FOLLOWERS))
        ours, carried = with_preheat(bench, store, hosts, weights)
        peers = list(with_runai(store, hosts, weights))
    yield speedup("A training step to 4 followers", ours, *peers, at_least=4, headline=True)
    yield Result("A training step to 4 followers, on the server's link", carried, "x size")
