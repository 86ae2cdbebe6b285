"""Scenes in which a model comes from the hub: by a pull, behind a load, under `run`, by a swarm."""

import contextlib
import re

import psutil

from tests.faults import acts, injection
from tests.faults.scenes import Scene
from tests.faults.workers import Failure
from tests.support import models, wire
from tests.support.models import assert_same
from tests.support.scene import MB, REPO, SOURCE, stack, until

TENSORS = stack(4, MB + 1000)
FILES = models.checkpoint(TENSORS, 2) | {"config.json": b"{}", "empty.txt": b""}
OTHER = stack(4, MB, seed=1)


class HubScene(Scene):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        if REPO not in self.hub.repos:
            self.hub.add(REPO, FILES)
            self.hub.add("org/other", models.checkpoint(OTHER))

    def check(self, worker, cache):
        """What is there is right or refused, and the next load and pull succeed."""
        for folder in cache["path"].glob("pulled/[!.]*"):
            assert models.read(folder) == FILES
        worker(acts.check_offline, cache, SOURCE, TENSORS)
        assert_same(worker(acts.load, cache, SOURCE), TENSORS)
        assert worker(acts.pull, cache, SOURCE) == FILES
        worker(acts.verify, cache, SOURCE)


class Pull(HubScene):
    sample = 12

    def pull(self, cache):
        """Returns a process that comes after it."""
        victim = self.worker(victim=True)
        with self.faults():
            got = self.attempt(victim, acts.pull, cache, SOURCE)
        assert got in (None, FILES)
        self.end(victim, cache["path"])
        after = self.worker()
        if got and self.fault.kills:
            assert after(acts.pull, cache | {"offline": True}, SOURCE) == FILES
        return after

    def play(self):
        self.check(self.pull(cache := self.cache()), cache)


class PullThatEvicts(Pull):
    """There is room for the model and half of another, so the pull has to shrink a file."""

    def play(self):
        cache = self.cache(max_size=6 * MB + 300_000, policy="lru")
        with contextlib.closing(self.worker()) as before:
            before(acts.load, cache, "org/other")
        after = self.pull(cache)
        after(acts.check_offline, cache, "org/other", OTHER)
        self.check(after, cache)
        if self.fault.mode == "power cut":  # it was never synced, and a load is what mends it
            assert_same(after(acts.load, cache, "org/other"), OTHER)
        after(acts.verify, cache)


class BehindALoad(HubScene):
    """The faults begin once a load has returned with nothing written. They cost only the cache."""

    kinds, sample = ("write", "sync", "lock"), 6

    def play(self):
        victim, cache = self.worker(victim=True), self.cache()
        victim(acts.load_with_nothing_written, cache, SOURCE)
        with self.faults():
            try:
                assert_same(victim(acts.catch_up), models.layers_of(TENSORS, [1, 2, 3]))
                if self.fault.mode == "once":
                    self.load_again(victim)
            except Failure as failure:
                if not (self.fault.kills and failure.name == "killed"):
                    raise
        self.end(victim, cache["path"])
        self.check(self.worker(), cache)

    def load_again(self, victim):
        try:
            assert_same(victim(acts.load_again), TENSORS)
        except Failure as failure:
            # The kernel may have dropped pages that tensors map: the model says so once.
            if (self.fault.kind, failure.name) != ("sync", "IntegrityError"):
                raise
            assert_same(victim(acts.load_again), TENSORS)
        victim(acts.catch_up)


class Run(HubScene):
    """The victim is the endpoint of `preheat run`, and huggingface_hub downloads through it."""

    def download(self, client, worker, faults):
        script = 'echo "at $HF_ENDPOINT $SSL_CERT_FILE"; exec sleep 600'
        worker(acts.setenv, "PREHEAT_CACHE", str(self.folder / "cache"))
        worker(acts.setenv, "TMPDIR", str(self.folder))  # a killed endpoint leaves its bundle
        worker.begin(acts.command, "run", "--", "sh", "-c", script)
        url, bundle = until(lambda: re.search(r"at (\S+) (.+)\n", worker.log.read_text())).groups()
        client(acts.setenv, "SSL_CERT_FILE", bundle)
        with faults:
            got = client(acts.download, REPO, url, self.folder / "home/hub")
        worker.close()
        until(lambda: has_ended(self.injector.pid))
        return got

    def play(self):
        client, victim, cache = self.worker(), self.worker(victim=True), self.cache("cache")
        got = self.download(client, victim, self.faults())
        # Whatever becomes of the cache, the hub is still there. Its own errors are the program's.
        may_fail = self.fault.kills or self.fault.kind in ("request", "reply")
        assert got == FILES or (got is None and may_fail), client.log.read_text()
        self.end(victim, cache["path"])
        for folder in self.folder.glob("home/hub/*/snapshots/*"):
            assert models.read(folder).items() <= FILES.items()
        again = self.worker(victim=True)  # so that its endpoint's end can be waited for
        assert self.download(client, again, contextlib.nullcontext()) == FILES
        self.check(self.worker(), cache)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class SwarmOfThree(HubScene):
    """Each member's own client pulls, and the victim is a member. Peers only save time."""

    def expose(self, worker):
        super().expose(worker)
        worker(acts.patch, {"_store.syncer._DELAY": 0})

    def play(self):
        held = [wire.reserve() for _ in range(3)]
        peers = ",".join(f"http://127.0.0.1:{port}" for _, port in held)
        members = []
        for sock, port in held:
            self.enter_context(sock)
            options = {"victim": not members, "port": port, "wait": False}
            members.append(self.server(f"member{len(members)}", "--peers", peers, **options))
        caches = [{"path": it.cache, "servers": it.ready().url} for it in members]
        clients = [self.worker() for _ in members]
        clients[0](injection.shadow_syncs, self.shadow)  # it writes to the victim's cache too
        with self.faults():
            for client, cache in zip(clients, caches, strict=True):
                client.begin(acts.pull, cache, SOURCE)
            for client in clients:
                # The hub fails everyone, and a disk that loses data fails all who share it.
                is_own_disk = client is clients[0] and self.fault.kind == "sync"
                may_fail = self.fault.kind == "reply" or (is_own_disk and not self.fault.kills)
                got = self.attempt(client.result) if may_fail else client.result()
                assert got in (None, FILES)
            until(lambda: self.fault.kind or self.injector.counts["sync"])  # it syncs afterwards
        for client, cache in zip(clients[1:], caches[1:], strict=True):
            client(acts.verify, cache)
        for each in (clients[0], *members[1:]):
            each.close()
        if self.fault.kills:
            self.end(members[0], members[0].cache)
            members[0].start()
        # What it gives out is right, though its peers have gone and cannot put it right.
        after = self.worker()
        for layers in (1, None):
            got = after(acts.load, self.cache(servers=members[0].url), SOURCE, layers=layers)
            assert_same(got, models.layers_of(TENSORS, [1] if layers else range(4)))
        self.check(after, caches[0])
