"""What finding the LAN's members adds to a command, against naming the same member by its URL."""

import os
import secrets
import sys
import time
from pathlib import Path

from benchmarks.harness import Result, Timing, TrialError, case
from tests.support import models
from tests.support.bridge import Bridge
from tests.support.hub import Hub
from tests.support.preheat_server import PreheatServer


@case
def lan_search(bench):
    """The seconds that `lan` adds to `preheat pull` of a tiny model, in network namespaces."""
    with Bridge() as lan, Hub() as hub, bench.scratch() as scratch:
        origin, near, far, cut_off = (lan.host() for _ in range(4))
        cut_off.multicast(False)
        env = {"HF_ENDPOINT": origin.serve(hub.url), "PREHEAT_TOKEN": secrets.token_hex(20)}

        def pull(host, cache, servers, *, is_warm):
            repo, files = f"org/m{len(hub.repos)}", models.llama(seed=len(hub.repos))
            source = f"hf://{repo}@{hub.add(repo, files)}"
            own = os.environ | env | {"PREHEAT_CACHE": cache, "PREHEAT_SERVERS": servers}
            for _ in range(1 + is_warm):
                start = time.perf_counter()
                command = [sys.executable, "-m", "preheat", "pull", source]
                done = host.run(command, env=own, capture_output=True, text=True)
                seconds = time.perf_counter() - start
            if done.returncode or models.read(Path(done.stdout.strip())) != files:
                raise TrialError(done.stderr)
            return seconds

        with PreheatServer(scratch / "member", "--peers", "lan", host=near, env=env) as member:
            for title, host, cache, listed, is_warm in (
                ("cold, beside its own member", near, member.cache, member.url, False),
                ("cold, on a machine with no member", far, scratch / "far", member.url, False),
                ("cold, where multicast is blocked", cut_off, scratch / "cut", "", False),
                ("warm and pinned", far, scratch / "far", "", True),
            ):
                timings = Timing("Preheat", []), Timing("a URL" if listed else "no server", [])
                for _ in range(bench.rounds):
                    for timing, servers in zip(timings, ("lan", listed), strict=True):
                        timing.samples.append(pull(host, cache, servers, is_warm=is_warm))
                added = timings[0].seconds - timings[1].seconds
                limit = 0.05 if is_warm else 0.5
                yield Result(f"What `lan` adds: {title}", added, "s", list(timings), at_most=limit)
