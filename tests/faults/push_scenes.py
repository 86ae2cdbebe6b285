"""Scenes in which a name moves to a new revision: for its pusher, its server and its follower."""

import os

import numpy as np

from tests.faults import acts
from tests.faults.scenes import DISK, Scene
from tests.faults.workers import Failure
from tests.support import models
from tests.support.models import assert_same
from tests.support.scene import REPO, SOURCE, stack


def step(tensors):
    """The first shard stays. In the second, one tensor moves a little, and so goes as a delta."""
    *same, (name, last) = tensors.items()
    return dict(same) | {name: last + (np.arange(len(last)) % 100 == 0).astype(np.uint8)}


VERSIONS = [stack(4, 100_000)]
for _ in range(3):
    VERSIONS.append(step(VERSIONS[-1]))
FILES = [models.checkpoint(tensors, 2) | {"config.json": b"{}"} for tensors in VERSIONS]


class PushScene(Scene):
    servers = ()

    def cache(self, name=None):
        return super().cache(name, servers=self.servers)

    def start_home(self, **options):
        self.home = self.server("home", **options)
        self.servers, self.dest = self.home.url, "preheat://team/policy"

    def publish(self, worker, number, **options):
        folder = self.folder / f"checkpoint{number}"
        if not folder.exists():
            models.write(FILES[number], folder)
        return worker(acts.push, self.cache("pusher"), folder, self.dest, **options)

    def replace(self, pusher):
        """Version 0 by version 1, under faults. Returns whether the push said that it had."""
        self.publish(pusher, 0, tag="last")
        with self.faults():
            return self.attempt(self.publish, pusher, 1, tag="last", keep=1) is not None

    def check(self, has_returned):
        """Readers get one version or the other. Pushing again ends well, and leaves no other."""
        after = self.worker()
        for source in (self.dest, f"{self.dest}@last"):
            got = acts.which(after(acts.load, self.cache(), source), VERSIONS[:2])
            assert got or not has_returned, f"{source} has lost a push that had returned"
        for number in (1, 2):  # the second goes as deltas from what the first has kept
            pinned = self.publish(after, number, tag="last", keep=1)
            assert after(acts.revisions, self.cache(), self.dest) == [pinned]
            assert_same(after(acts.load, self.cache(), self.dest), VERSIONS[number])
        return after, pinned.rpartition("@")[2]


def assert_holds_only(paths, revision):
    """Of a prefix's files, but for hidden ones."""
    kept = ("preheat-current.json", "revisions/tags/last.json", f"revisions/{revision}")
    left = [it for it in paths if not (it.startswith(kept) or os.path.basename(it)[0] == ".")]
    assert not left


class PushToFolder(PushScene):
    kinds, sample = DISK[:3], 6

    def play(self):
        self.dest, victim = str(folder := self.folder / "policy"), self.worker(victim=True)
        has_returned = self.replace(victim)
        self.end(victim, folder)
        _, revision = self.check(has_returned)
        assert_holds_only(models.read(folder), revision)


class PushToBucket(PushScene):
    kinds, sample = ("request",), 2

    def play(self):
        bucket, prefix = self.fixture("minio"), f"{self.folder.name}/"
        self.dest, victim = f"{bucket.url}/{self.folder.name}", self.worker(victim=True)
        has_returned = self.replace(victim)
        self.end(victim)
        _, revision = self.check(has_returned)
        listed = bucket.server.client.list_objects_v2(Bucket=bucket.name, Prefix=prefix)
        assert_holds_only([it["Key"].removeprefix(prefix) for it in listed["Contents"]], revision)


class PushToServer(PushScene):
    """The victim is the pusher, whose cache keeps each revision as the base of the next."""

    kinds = ("write", "rename", "lock", "request")

    def play(self):
        self.start_home()
        has_returned = self.replace(victim := self.worker(victim=True))
        self.end(victim, self.cache("pusher")["path"])
        after, revision = self.check(has_returned)
        after(acts.check_offline, self.cache("pusher"), f"{self.dest}@{revision}", VERSIONS[2])


class ServerOfAPush(PushScene):
    """The victim is the server, which has the only copy."""

    kinds, sample = DISK, 4

    def play(self):
        self.start_home(victim=True)
        has_returned = self.replace(self.worker())
        if self.fault.kills:
            self.end(self.home, self.home.cache)
            self.home.start()
        after, _ = self.check(has_returned)
        after(acts.verify, {"path": self.home.cache})


class FollowAServer(PushScene):
    """The faults strike a step that removes an old version, and fetches a new one."""

    kinds = (*DISK, "request")

    def begin(self):
        self.start_home()

    def play(self):
        self.begin()
        pusher, victim, cache = self.worker(), self.worker(victim=True), self.cache("follower")
        for number in range(3):
            self.publish(pusher, number)
            self.assert_gives(victim, cache, VERSIONS[: number + 1])
        self.publish(pusher, 3)
        with self.faults():
            victim.begin(acts.hold_next_version, cache, self.dest)
            # It tries for as long as a fault lasts, and has to go on once that is over.
            if not victim.is_done(1) and self.fault.mode == "always":
                self.heal()
            try:
                self.assert_are(victim.result(), VERSIONS)
            except Failure as failure:
                if not (self.fault.kills and failure.name == "killed"):
                    raise
        self.end(victim, cache["path"])
        after = self.worker()
        after(acts.check_offline, cache, self.dest, *VERSIONS)
        self.assert_gives(after, cache, VERSIONS[3:])
        for number in (0, 1):
            self.publish(pusher, number)
            self.assert_gives(after, cache, VERSIONS[3:] + VERSIONS[: number + 1])
        # A power cut can lose the marks that let a follower remove them. That is for `prune`.
        count = acts.followed if self.fault.mode == "power cut" else acts.cached
        assert after(count, cache) <= 3, "a superseded version has stayed"

    def assert_gives(self, follower, cache, versions):
        self.assert_are(follower(acts.hold_next_version, cache, self.dest), versions)

    @staticmethod
    def assert_are(got, versions):
        for tensors, version in zip(got, versions, strict=True):
            assert_same(tensors, version)


class FollowAFolder(FollowAServer):
    kinds, sample = DISK, 1

    def begin(self):
        self.dest = str(self.folder / "policy")


class FollowTheHub(FollowAServer):
    kinds, sample = (*DISK, "request", "reply"), 1

    def begin(self):
        self.dest = SOURCE

    def publish(self, worker, number):
        self.hub.add(REPO, FILES[number])
