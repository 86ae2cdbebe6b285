import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.server.helpers import until
from tests.support.bridge import Bridge
from tests.support.hub import Hub
from tests.support.preheat_server import PreheatServer

TOKEN, WRITE_TOKEN = "the-token-of-one-group", "the-token-of-its-writers"


class Lan:
    """A bridge with an origin on it, and ways to start members and clients there."""

    def __init__(self, stack, folder, **options):
        self.bridge, self.hub = stack.enter_context(Bridge(**options)), stack.enter_context(Hub())
        self.host, self._stack, self._folder = self.bridge.host, stack, folder
        self.env = {"HF_ENDPOINT": self.host().serve(self.hub.url), "PREHEAT_TOKEN": TOKEN}

    def member(self, host=None, *, folder=None, limits=None, **env):
        """It is on its way: call `ready`."""
        host = host or self.host()
        options = {"host": host, "port": 7070, "wait": False, "limits": limits}
        folder = folder or self._folder / host.name
        server = PreheatServer(folder, "--peers", "lan", env=self.env | env, **options)
        return self._stack.enter_context(server)

    def python(self, host, *arguments, cache=None, **env):
        """With the cache of the host's member, if it has one."""
        cache = cache or self._folder / host.name / "cache"
        env = os.environ | self.env | {"PREHEAT_SERVERS": "lan", "PREHEAT_CACHE": cache} | env
        command = [sys.executable, *arguments]
        done = host.run(command, env=env, capture_output=True, text=True, timeout=60)
        if done.returncode:
            raise subprocess.SubprocessError(done.stderr)
        return done

    def preheat(self, host, *arguments, **options):
        return self.python(host, "-m", "preheat", *arguments, **options)


def known_to(member):
    """The names of the members that it knows of."""
    return {it["name"] for it in member.get("/v1/members", token=TOKEN).json()["members"]}


def meet(*members):
    names = {member.ready().host.name for member in members}
    until(lambda: all(names <= known_to(member) for member in members))
    return members


@pytest.fixture(scope="module")
def lan(tmp_path_factory):
    with ExitStack() as stack:
        yield Lan(stack, tmp_path_factory.mktemp("lan"))


@pytest.fixture(scope="module")
def pair(lan):
    """Two members that know each other. The first takes writes."""
    return meet(lan.member(PREHEAT_WRITE_TOKEN=WRITE_TOKEN), lan.member())
