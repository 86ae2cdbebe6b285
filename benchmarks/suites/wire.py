"""One client and one server: what compression gains, and that it costs little where it cannot."""

import compileall
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from xxhash import xxh3_64_intdigest

from benchmarks.harness import Runner, case, speedup
from benchmarks.runners import REPO
from tests.support import models
from tests.support.bridge import Bridge
from tests.support.hub import Hub
from tests.support.preheat_server import PreheatServer
from tests.support.servers import require
from tests.support.versions import trained

RELEASE = "804f4b8"
WEIGHTS = "model.safetensors"
TOKEN = {"PREHEAT_TOKEN": "bench"}
PULL = "import sys, preheat; print(preheat.Cache(sys.argv[1], servers=sys.argv[2:]).pull({!r}))"
RAW = "import preheat._origins.frames as it; it.is_this_machine = lambda host: True\n"


def puller(name, server, want, *, prefix=(), prelude="", env=()):
    """A new process with an empty cache. `prefix` puts it on a host."""

    def run(scratch):
        script = prelude + PULL.format(REPO)
        command = [*prefix, sys.executable, "-c", script, scratch / "cache", server.url]
        return subprocess.check_output(command, text=True).strip()

    def check(folder):
        return xxh3_64_intdigest(Path(folder, WEIGHTS).read_bytes()) == want

    return Runner(name, run, check, env=TOKEN | dict(env))


@contextmanager
def weights_on_hub(bench):
    """The stand-in hub with 500 MB of bf16 weights, their hash, and a folder."""
    files = models.checkpoint(trained(layers=max(round(24 * bench.scale), 1), width=1024))
    with Hub() as hub, bench.scratch() as folder:
        hub.add(REPO, files)
        yield hub, xxh3_64_intdigest(files[WEIGHTS]), folder


@case
def compression(bench):
    """A client pulls from a warm server, on a link slower than the codec and on a faster one."""
    with weights_on_hub(bench) as (hub, want, folder), Bridge() as lan:
        home, slow, fast = lan.host(), lan.host(rate="1gbit"), lan.host()
        env = {"HF_ENDPOINT": home.serve(hub.url), **TOKEN}
        with PreheatServer(folder, env=env, host=home) as server:
            for link, host, least in (("a gigabit link", slow, 1.2), ("no limit", fast, 0.8)):
                ours, raw = bench.race(
                    puller("Preheat", server, want, prefix=host.prefix),
                    puller("Preheat, raw bytes", server, want, prefix=host.prefix, prelude=RAW),
                )
                yield speedup(f"Compression with {link}, against raw", ours, raw, at_least=least)


@case
def loopback(bench):
    """A client pulls from a warm server on its own machine, against both of the last release."""
    command = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE, "src"]
    archive = subprocess.run(command, capture_output=True).stdout
    require(archive, f"this checkout lacks the commit {RELEASE}")
    with weights_on_hub(bench) as (hub, want, folder):
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        compileall.compile_dir(folder / "src", quiet=True)
        env, old = {"HF_ENDPOINT": hub.url, **TOKEN}, {"PYTHONPATH": str(folder / "src")}
        with (
            PreheatServer(folder / "new", env=env) as server,
            PreheatServer(folder / "old", env=env | old) as released,
        ):
            ours, theirs = bench.race(
                puller("Preheat", server, want),
                puller(f"Preheat {RELEASE}", released, want, env=old),
            )
    yield speedup("A pull over loopback, against the last release", ours, theirs, at_least=0.95)
