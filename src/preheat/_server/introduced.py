"""A member that another program starts, and introduces to the rest. It uses no multicast.

It prints its signed announcement, and then reads those of others, one JSON line at a time, until
its input ends: so it never outlives the program.
"""

import contextlib
import dataclasses
import math
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec

from preheat._cache.servers.roster import Roster
from preheat._errors import Error
from preheat._http.urls import Place, place_of
from preheat._origins.group import LAN
from preheat._system.threads import spawn

if TYPE_CHECKING:
    from preheat._server.service import Service

Fields = Mapping[str, str]
"""A signed announcement."""


class IntroducedMember:
    """The starting program's side. The member serves the cache that the environment names."""

    def __init__(self, address: str, token: str, allowed: Sequence[str]) -> None:
        """`allowed` are the buckets and web servers that it may fetch from, besides the hub."""
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, address, *allowed],
            env=os.environ | {"PREHEAT_TOKEN": token, "PREHEAT_WRITE_TOKEN": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise Error(f"The member for {address} did not start.")
        self.fields = msgspec.json.decode(line, type=dict[str, str])
        self.url = Place("http", address, int(self.fields["port"])).root

    def introduce(self, joined: Sequence[Fields], left: Sequence[Fields] = ()) -> None:
        assert self._process.stdin is not None
        with self._lock, contextlib.suppress(BrokenPipeError):  # peers only save time
            self._process.stdin.write(msgspec.json.encode((joined, left)) + b"\n")
            self._process.stdin.flush()


def _serve(address: str, *allowed: str) -> None:
    from preheat._server import app
    from preheat._server.membership import announcement
    from preheat._server.options import ServerOptions

    options = ServerOptions.read(
        host=address,
        port=0,
        alias=(),
        allow=allowed,
        public=(),
        peers="",
        limit_rate=None,
        cert=None,
        key=None,
    )
    roster = Roster.shared(options.token)
    roster.is_kept = True

    def listen() -> None:
        # Unlike `sys.stdin`, this holds no lock that the interpreter would want as it ends.
        for line in os.fdopen(os.dup(0), "rb"):
            joined, left = msgspec.json.decode(line)
            for group, lasts in ((joined, math.inf), (left, 0)):
                for fields in group:
                    roster.hear(fields, lasts)
        os.kill(os.getpid(), signal.SIGTERM)

    def on_ready(service: "Service", url: str) -> None:
        place = place_of(url)
        assert place is not None
        spawn(listen, "introductions")
        fields = announcement(service, [address], place.port).signed(roster.key)
        print(msgspec.json.encode(fields).decode(), flush=True)

    app.serve(dataclasses.replace(options, peers=(LAN,)), on_ready)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
