"""Soak Preheat on loopback: python -m tests.faults.soak --loads 1000 --seed 1

Clients that share caches load through two servers, all under small budgets, while processes are
killed, models are evicted and the hub misbehaves. The servers and half of the clients write behind
slow disks. Every load must give the origin's bytes or a `preheat.Error`, and nothing may hang or
grow. The seed fixes the orders, but not their timing.
"""

import argparse
import contextlib
import operator
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from tests.faults.soak_origin import Origin
from tests.faults.soak_processes import Client, Usage
from tests.support import environment, slow_disk, wire
from tests.support.hub import Hub
from tests.support.preheat_server import PreheatServer
from tests.support.scene import MB

LOADS = ["load", "load", "stream", "stream", "slices", "pull"]
CHORES = ["remove", "prune", "abandon"]
# The models take 46 MB. The last budget holds none of the largest, which pass through memory.
CLIENT_BUDGETS, SERVER_BUDGET = (14 * MB, 9 * MB, 2 * MB), 12 * MB
ROUNDS = 4
LOADS_AN_UPSET = 6
MOST_FAILED = 0.1  # of the loads, not counting pulls that the budget refuses
# What a process may gain in the second half: locks of other caches, pooled connections, free pages.
SLACK = Usage(cached=0, files=4, sockets=24, threads=2, megabytes=24)
# glibc keeps a freed block in each of its arenas, which would look like a leak until all have one.
SERVER_ENV = {"PREHEAT_MAX_SIZE": SERVER_BUDGET, "MALLOC_MMAP_THRESHOLD_": 128 << 10}
SETTLING = 100  # seconds: a server keeps a fill for a minute, and an idle connection for 75 s


class Soak:
    def __init__(self, hub, folder, seed, clients, stack):
        self.seed, self.chance = seed, random.Random(seed)
        self.counts, self.errors = Counter(), {}
        self._lock, self._stop = threading.Lock(), threading.Event()
        # Held throughout, so that no one else gets a port while its server is down.
        held = [wire.reserve() for _ in range(2)]
        urls = ",".join(f"http://127.0.0.1:{port}" for _, port in held)
        self.servers, self.clients = [], []
        (folder / "site").mkdir()
        (folder / "site/sitecustomize.py").write_text(slow_disk.PRELUDE + "disk.waver()")
        env = SERVER_ENV | {"PYTHONPATH": folder / "site"}
        for number, (sock, port) in enumerate(held):
            stack.enter_context(sock)
            options = {"env": env, "port": port, "wait": False}
            server = PreheatServer(folder / f"server{number}", "--peers", urls, **options)
            self.servers.append(stack.enter_context(server))
        for number in range(clients):
            shared = number % len(CLIENT_BUDGETS)
            cache = {"path": str(folder / f"cache{shared}"), "max_size": CLIENT_BUDGETS[shared]}
            cache["servers"] = [] if number % 4 == 3 else urls
            client = Client(folder / f"client{number}.log", cache, behind=number % 4 < 2)
            self.clients.append(stack.enter_context(contextlib.closing(client)))
        self.origin = Origin(hub, folder / "models", seed)
        for server in self.servers:
            server.ready()

    def count(self, what):
        with self._lock:
            self.counts[what] += 1

    def load(self, client, chance, how):
        """The outcome: `right`, `killed`, `evicted`, or an error's name."""
        order, right = self.origin.order(chance, how)
        answer = client.ask(order)
        if answer is None:
            return "killed"
        if answer["behind"]:
            self.count("writes behind")
        if "error" in answer:
            self.errors[answer["error"]] = f"{order}: {answer['message']}"
            return answer["error"]
        if "got" not in answer:
            return "evicted"
        wrong = min(({*answer["got"].items()} ^ {*each.items()} for each in right), key=len)
        assert not wrong, f"WRONG BYTES from {order} in {client.cache}: {sorted(dict(wrong))}"
        return "right"

    def work(self, client, chance, loads):
        """Until this many loads have been checked."""
        while loads and not self._stop.is_set():
            if chance.random() < 0.08:
                order, _ = self.origin.order(chance, how := chance.choice(CHORES))
                if how != "abandon" and chance.random() < 0.4:
                    order["cache"] = {"path": str(chance.choice(self.servers).cache)}
                client.ask(order)
                self.count(how)
            outcome = self.load(client, chance, how := chance.choice(LOADS))
            is_refused = (how, outcome) == ("pull", "NoSpaceError")
            self.count("refused" if is_refused else outcome)
            if outcome.endswith("Error") and not is_refused:
                self.count("failed")
                assert self.counts["failed"] < 10 + MOST_FAILED * self.counts["right"], self.errors
            loads -= outcome == "right"

    def upset(self, kind, spared):
        hub = self.origin.hub
        self.count(kind)
        match kind:
            case "client kills":
                self.chance.choice([c for c in self.clients if c not in spared]).process.kill()
            case "server kills":
                server = self.chance.choice([s for s in self.servers if s not in spared])
                self.check_server(server)
                server.kill()
                server.start()
            case "outages":
                hub.down()
                time.sleep(self.chance.uniform(0.1, 1))
                hub.up()
            case "new commits":
                self.origin.retrain(self.chance)
            case "expired links":
                hub.expire_links()

    def round(self, number, loads, spared):
        kinds = ["client kills"] * 2 + ["server kills", "outages", "new commits", "expired links"]
        upsets, due = [], self.counts["right"]
        with ThreadPoolExecutor(len(self.clients)) as pool:
            try:
                pending = {
                    pool.submit(
                        self.work, client, random.Random(f"{self.seed} {number} {n}"), loads
                    )
                    for n, client in enumerate(self.clients)
                }
                while pending:
                    done, pending = wait(pending, self.chance.uniform(0, 0.05), FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    if pending and self.counts["right"] >= due:
                        upsets = upsets or self.chance.sample(kinds, len(kinds))
                        self.upset(upsets.pop(), spared)
                        due = self.counts["right"] + LOADS_AN_UPSET
            except BaseException:
                self._stop.set()
                raise
        self.origin.hub.reset()

    def check_server(self, server):
        assert server.process.poll() is None, f"a server has died:\n{server.log}"
        assert "Traceback" not in server.log, server.log

    def at_rest(self, veterans, most=None):
        """What each holds, once that is no cached file, and no more than its `most`."""
        deadline = time.monotonic() + SETTLING
        while True:
            for client in set(veterans) & set(self.clients):
                client.ask({"how": "rest", "source": "", "layers": None, "rows": None})
            now = [Usage.of(each.process) for each in veterans]
            limits = most or [usage._replace(cached=0) for usage in now]
            if all(map(Usage.within, now, limits)):
                return now
            assert time.monotonic() < deadline, f"a process holds {now}, over {limits}"
            time.sleep(0.1)

    def run(self, loads, say):
        """Half of the processes are never killed, so that any growth shows."""
        veterans = [*self.clients[::2], self.servers[0]]
        each = -(-loads // (ROUNDS * len(self.clients)))
        self.origin.misbehave()
        for number in range(ROUNDS):
            self.round(number, each, veterans)
            say(f"Round {number + 1}: {dict(sorted(self.counts.items()))}")
            if number + 1 == ROUNDS // 2:
                before = self.at_rest(veterans)
        self.counts["hub faults"] = self.origin.faults
        self.origin.hub.heal()
        for client in self.clients:  # whatever was left behind, the next load succeeds
            while (outcome := self.load(client, self.chance, "load")) == "killed":
                pass
            assert outcome == "right", self.errors[outcome]

        after = self.at_rest(veterans, [Usage(*map(operator.add, old, SLACK)) for old in before])
        report = "\n".join(f"  {old}  ->  {new}" for old, new in zip(before, after, strict=True))
        say(f"The spared clients and server, half way and at the end:\n{report}")
        for server in self.servers:
            self.check_server(server)
        for client in self.clients:
            assert not client.log.read_text(), client.log.read_text()
        for name in ("requests", "evictions"):
            self.counts[f"server {name}"] = int(self.servers[0].metric(f"preheat_{name}_total"))
        assert self.counts["server requests"], "no client used the server that was spared"


def soak(hub, folder, *, loads, seed, clients=8, say=print):
    """Raises AssertionError for any fault. Returns how often each thing happened."""
    with contextlib.ExitStack() as stack:
        scene = Soak(hub, folder, seed, clients, stack)
        scene.run(loads, say)
        for name, example in scene.errors.items():
            say(f"The last {name}: {example}")
        return scene.counts


def main():
    parser = argparse.ArgumentParser("python -m tests.faults.soak", description=__doc__)
    parser.add_argument("--loads", type=int, default=1000, help="how many to check")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"Seed {options.seed}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # leave no process behind
    closed, port = wire.reserve()
    with closed, tempfile.TemporaryDirectory() as folder, Hub() as hub:
        env = environment.isolated(os.environ, Path(folder), f"http://127.0.0.1:{port}")
        os.environ.clear()
        os.environ.update(env, HF_ENDPOINT=hub.url)
        counts = soak(hub, Path(folder), loads=options.loads, seed=options.seed)
    print(f"Passed: {dict(sorted(counts.items()))}")


if __name__ == "__main__":
    main()
