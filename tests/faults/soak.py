"""Soak Preheat on loopback: python -m tests.faults.soak --loads 10000 --seed 1

Clients that share caches load through a swarm of three, all under small budgets, and trainers push
to followers. Meanwhile processes are killed, a member comes and goes, models are evicted and the
hub misbehaves. The members and half of the clients write behind slow disks. Every load must give
the origin's bytes or a `preheat.Error`, and nothing may hang or grow. The seed fixes the orders,
but not their timing.
"""

import argparse
import contextlib
import operator
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from tests.faults import soak_client
from tests.faults.soak_origin import Origin
from tests.faults.soak_processes import Client, DiskUse, Usage, prepare, shown, within
from tests.faults.soak_training import Training
from tests.faults.workers import Failure, ForkedServer
from tests.support import environment, wire
from tests.support.hub import Hub
from tests.support.scene import MB

LOADS = ["load", "load", "stream", "stream", "slices", "pull"]
CHORES = ["remove", "prune", "abandon"]
UPSETS = [
    *("client kills", "client kills", "trainer kills", "follower kills", "member kills"),
    *("members that came or went", "outages", "new commits", "expired links"),
]
COVERED = (*UPSETS, "hub faults", "writes behind", "pushes", "versions followed")
"""A run goes on until each of these has happened, or for `SPARE_LOADS` more at most."""
SPARE_LOADS = 200
# The models take 25 MB. The last budget holds none of the largest, which pass through memory.
CLIENT_BUDGETS, SERVER_BUDGET = (8 * MB, 5 * MB, 2 * MB), 7 * MB
LOADS_AN_UPSET, LOADS_A_PUSH = 5, 30  # the pushes are to each name
MOST_FAILED = 0.1  # of the loads, not counting pulls that the budget refuses
# What a process may gain in the second half: locks of other caches, pooled connections, free pages.
SLACK = Usage(cached=0, files=4, sockets=24, threads=2, megabytes=24)
FOLLOWED = 4  # a follower has two versions, each with its file open and mapped
# And a folder: a revision or two. With a budget, over that and the names of what it can hold.
DISK_SLACK, BUDGETED_NAMES = DiskUse(kilobytes=1024, names=60), 300
SETTLING = 100  # seconds, for fills to end and idle connections to close
SAY_EVERY = 30


class Soak:
    def __init__(self, hub, folder, seed, clients, stack, say):
        self.folder, self.seed, self.chance, self.say = folder, seed, random.Random(seed), say
        self.counts, self.errors = Counter(), {}
        self._lock, self._stop, self._stack = threading.Lock(), threading.Event(), stack
        self._began = self._said = time.monotonic()
        self._goal, self._awaited, self._upsets, self._is_away = 0, (), [], False
        # Held throughout, so that no one else gets a port while its member is down.
        held = [wire.reserve() for _ in range(3)]
        urls = [f"http://127.0.0.1:{port}" for _, port in held]
        self.servers, self.budgets, self.processes = [], {folder / "policy": 0}, []
        for number, (sock, port) in enumerate(held):
            stack.enter_context(sock)
            env = {"PREHEAT_MAX_SIZE": SERVER_BUDGET}
            options = {"env": env, "port": port, "wait": False, "prepare": prepare}
            server = ForkedServer(folder / f"server{number}", "--peers", ",".join(urls), **options)
            self.servers.append(stack.enter_context(contextlib.closing(server)))
            self.budgets[server.cache] = SERVER_BUDGET
        self.clients = []
        for number in range(clients):
            shared = number % len(CLIENT_BUDGETS)
            path, budget = folder / f"cache{shared}", CLIENT_BUDGETS[shared]
            servers = [] if number % 4 == 3 else urls
            self.clients.append(self.client(path, servers, budget, behind=number % 4 < 2))
        # These two have their members fetch for them.
        self.clients += [self.client(it.cache, urls, SERVER_BUDGET) for it in self.servers[:2]]
        self.trainings = []
        names = {"preheat://soak/a": urls[:1], "preheat://soak/b": urls[1:2], folder / "policy": []}
        for number, (dest, home) in enumerate(names.items()):
            trainer = self.client(folder / f"trainer{number}", home)
            follower = self.client(folder / f"follower{number}", home and urls, behind=not number)
            self.trainings.append(Training(str(dest), trainer, follower, self.count))
        self.origin = Origin(hub, folder / "models", seed, self.count)
        for server in self.servers:
            server.ready()

    def client(self, path, servers, budget=None, **options):
        cache = {"path": path, "servers": servers, "max_size": budget}
        name = f"client{len(self.processes)}" if budget else path.name
        log, self.budgets[path] = self.folder / f"{name}.log", budget or 0
        self.processes.append(Client(log, cache, **options))
        return self._stack.enter_context(contextlib.closing(self.processes[-1]))

    def count(self, what, example=None):
        with self._lock:
            self.counts[what] += 1
        if example:
            self.errors[what] = example

    def load(self, client, chance, how):
        """The outcome: `right`, `killed`, `evicted`, or an error's name."""
        order, right = self.origin.order(chance, how)
        training = chance.choice(self.trainings[: 2 * bool(client.cache["servers"])] or [None])
        if is_pushed := training and how in ("load", "stream") and chance.random() < 0.1:
            order |= {"source": training.dest, "layers": None}
        try:
            got, behind = client.ask(soak_client.answer, order)
        except Failure as failure:
            self.errors[failure.name] = f"{order}: {failure.message}"
            return failure.name
        if behind:
            self.count("writes behind")
        if got is None:
            return "evicted"
        if is_pushed:
            training.step_of(got)
        else:
            wrong = min(({*got.items()} ^ {*each.items()} for each in right), key=len)
            assert not wrong, f"WRONG BYTES from {order} in {client.cache}: {sorted(dict(wrong))}"
        return "right"

    def is_over(self):
        """Counts only grow, so once it is over it stays so."""
        spare = 0 if all(self.counts[what] for what in self._awaited) else SPARE_LOADS
        return self._stop.is_set() or self.counts["right"] >= self._goal + spare

    def work(self, client, chance):
        while not self.is_over():
            if chance.random() < 0.08:
                order, cache = self.origin.order(chance, how := chance.choice(CHORES))[0], None
                if how != "abandon" and chance.random() < 0.4:
                    cache = {"path": chance.choice(self.servers[:2]).cache}
                with contextlib.suppress(Failure):
                    client.ask(soak_client.answer, order, cache=cache)
                self.count(how)
            outcome = self.load(client, chance, how := chance.choice(LOADS))
            is_refused = (how, outcome) == ("pull", "NoSpaceError")
            self.count("refused" if is_refused else outcome)
            if outcome.endswith("Error") and not is_refused:
                self.count("failed")
                assert self.counts["failed"] < 10 + MOST_FAILED * self.counts["right"], self.errors

    def train(self, training):
        while not self.is_over():
            due = self.counts["right"] + LOADS_A_PUSH
            training.push()
            while self.counts["right"] < due and not self.is_over():
                time.sleep(0.05)

    def upset(self, kind):
        """The first member, the first name's processes and half of the clients are spared."""
        hub, chance = self.origin.hub, self.chance
        self.count(kind)
        match kind:
            case "client kills":
                chance.choice(self.clients[1::2]).process.kill()
            case "trainer kills":
                chance.choice(self.trainings[1:]).trainer.process.kill()
            case "follower kills":
                chance.choice(self.trainings[1:]).follower.process.kill()
            case "member kills":
                self.check_server(self.servers[1])
                self.servers[1].kill()
                self.servers[1].start()
            case "members that came or went":
                self.come_or_go(self.servers[2])
            case "outages":
                hub.down()
                time.sleep(chance.uniform(0.02, 0.2))
                hub.up()
            case "new commits":
                self.origin.retrain(chance)
            case "expired links":
                hub.expire_links()

    def come_or_go(self, server):
        """It is stopped or killed. It comes back as it was, or as a new machine at that address."""
        if self._is_away:
            server.kill()
            if self.chance.random() < 0.5:
                shutil.rmtree(server.cache, ignore_errors=True)
            server.start()
        else:
            self.check_server(server)
            self.chance.choice([server.process.terminate, server.kill])()
        self._is_away = not self._is_away

    def until(self, goal, awaited=()):
        """Until so many loads have been checked, and each follower has the last push."""
        self._goal, self._awaited, due = goal, awaited, self.counts["right"]
        with ThreadPoolExecutor(len(self.processes)) as pool:
            try:
                pending = {
                    pool.submit(self.work, client, random.Random(f"{self.seed} {goal} {number}"))
                    for number, client in enumerate(self.clients)
                }
                for training in self.trainings:
                    pushes = pool.submit(self.train, training)
                    pending |= {pushes, pool.submit(training.follow, pushes.done)}
                while pending:
                    done, pending = wait(pending, self.chance.uniform(0, 0.05), FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    if self.counts["right"] >= due and not self.is_over():
                        self._upsets = self._upsets or self.chance.sample(UPSETS, len(UPSETS))
                        self.upset(self._upsets.pop())
                        due = self.counts["right"] + LOADS_AN_UPSET
                    if time.monotonic() > self._said + SAY_EVERY:
                        self.report()
            except BaseException:
                self._stop.set()
                for client in self.processes:
                    client.abandon()
                raise
        self.report()

    def report(self):
        self._said, counts = time.monotonic(), self.counts
        self.origin.hub.reset()  # it keeps every request
        self.say(
            f"{self._said - self._began:4.0f} s: {counts['right']:,} loads right, "
            f"{counts['failed']:,} failed, {counts['pushes']:,} pushes. "
            f"The first member has {shown(Usage.of(self.servers[0].process))}"
        )

    def check_server(self, server):
        assert server.process.poll() is None, f"a server has died:\n{server.log}"
        assert "Traceback" not in server.log, server.log

    def at_rest(self, before=None):
        """What each spared process and each folder holds, once that is within its limits."""
        deadline, first = time.monotonic() + SETTLING, self.trainings[0]
        spared = [*self.clients[::2], first.trainer, first.follower]
        while True:
            for client in spared:
                client.process(soak_client.rest)
            now = {client.log.stem: Usage.of(client.process) for client in spared}
            now["server0"] = Usage.of(self.servers[0].process)
            now |= {path: DiskUse.of(path) for path in self.budgets}
            over = {
                name: (use, most)
                for name, use in now.items()
                if not within(use, most := self.limit(name, (before or now)[name]))
            }
            if not over:
                return now
            assert time.monotonic() < deadline, f"what is held, and its limit: {over}"
            if time.monotonic() > self._said + SAY_EVERY:
                self._said = time.monotonic()
                self.say(f"Waiting for these to come within their limits: {over}")
            time.sleep(0.2)

    def limit(self, name, before):
        if isinstance(before, Usage):
            cached = FOLLOWED * name.startswith("follower")
            return Usage(*map(operator.add, before, SLACK))._replace(cached=cached)
        usual = (budget >> 10, BUDGETED_NAMES) if (budget := self.budgets[name]) else before
        return DiskUse(*map(operator.add, usual, DISK_SLACK))

    def run(self, loads):
        for training in self.trainings:
            training.push()
        self.origin.misbehave()
        self.until(loads // 2)
        before = self.at_rest()
        self.until(loads, COVERED)
        self.origin.hub.heal()
        for client in self.clients:  # whatever was left behind, the next load succeeds
            while (outcome := self.load(client, self.chance, "load")) == "killed":
                pass
            assert outcome == "right", self.errors[outcome]

        self.say("Half way, and at the end:")
        for name, use in self.at_rest(before).items():
            label = name.relative_to(self.folder) if name in self.budgets else name
            self.say(f"  {label}: {shown(before[name])}  ->  {shown(use)}")
        for server in self.servers[: 3 - self._is_away]:
            self.check_server(server)
        for client in self.processes:
            assert not client.log.read_text(), client.log.read_text()
        for name in ("requests", "evictions"):
            self.counts[f"server {name}"] = int(self.servers[0].metric(f"preheat_{name}_total"))
        assert self.counts["server requests"], "no client used the server that was spared"


def soak(hub, folder, *, loads, seed, clients=8, say=print):
    """Raises AssertionError for any fault. Returns how often each thing happened."""
    with contextlib.ExitStack() as stack:
        scene = Soak(hub, folder, seed, clients, stack, say)
        scene.run(loads)
        for name, example in scene.errors.items():
            say(f"The last {name}: {example}")
        return scene.counts


def main():
    parser = argparse.ArgumentParser("python -m tests.faults.soak", description=__doc__)
    parser.add_argument("--loads", type=int, default=1000, help="how many to check")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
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
