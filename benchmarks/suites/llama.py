"""llama.cpp on two RPC workers with warm caches: through the stub and the relay, and stock."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import cache

from benchmarks import runners
from benchmarks.harness import Result, Runner, Timing, TrialError, case, speedup
from benchmarks.runners import REPO
from tests.llama.cluster import END, Worker, completion, stock_tokens, tokens_in
from tests.llama.models import write_model
from tests.support.servers import require

PREHEAT = [sys.executable, "-m", "preheat", "llama"]
LAYERS, WIDTH, HIDDEN = 21, 2048, 8192  # 1.5 GB, with three tensors over 10 MiB in each layer
SHORT = ("-n", 2)
TIMED_TOKENS = 200
LINK = "tbf rate 1gbit burst 1mb latency 50ms"


@cache
def large_model(bench):
    layers = max(round(LAYERS * bench.scale), 2)
    return write_model(bench.folder / "llama-large", layers=layers, width=WIDTH, hidden=HIDDEN)


def call(*command, **options):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, **options)
    if done.returncode:
        raise TrialError(f"{command}: {done.stderr.decode(errors='replace')[-2000:]}")
    return done


@contextmanager
def gigabit():
    """Two namespaces, joined by a link of 1 Gbit/s. Yields a command prefix for each."""
    ip, tc = require("ip"), require("tc")
    require(os.geteuid() == 0, "making network namespaces needs root")
    names = [f"preheat-{os.getpid()}-{side}" for side in ("main", "workers")]
    with ExitStack() as stack:
        for name in names:
            call(ip, "netns", "add", name)
            stack.callback(call, ip, "netns", "delete", name)
        peer = ("peer", "name", "link", "netns", names[1])
        call(ip, "-n", names[0], "link", "add", "name", "link", "type", "veth", *peer)
        for number, name in enumerate(names, 1):
            call(ip, "-n", name, "address", "add", f"10.0.0.{number}/24", "dev", "link")
            for device in ("link", "lo"):
                call(ip, "-n", name, "link", "set", "dev", device, "up")
            call(tc, "-n", name, "qdisc", "add", "dev", "link", "root", *LINK.split())
        yield [(ip, "netns", "exec", name) for name in names]


@contextmanager
def cluster(bench, model, main=(), far=()):
    """Two seeded workers. Yields Preheat's command and the stock one, and their environment."""
    with ExitStack() as stack:
        scratch = stack.enter_context(bench.scratch())
        hub = stack.enter_context(runners.nginx_hub(bench))
        source = f"hf://{REPO}@{hub.add(REPO, model.parent)}"
        env = hub.env | {"PREHEAT_CACHE": str(scratch / "main")}
        place = {"host": "10.0.0.2", "prefix": far} if far else {}
        workers = [stack.enter_context(Worker(scratch / f"worker{n}", **place)) for n in (0, 1)]
        hashes = []
        for number, worker in enumerate(workers):
            hashes += ["--hashes", str(worker.folder / "hashes.json")]
            own = os.environ | env | worker.env | {"PREHEAT_CACHE": str(worker.folder / "cache")}
            share = ("--stage", f"{number}/2", "--write-hashes", hashes[-1])
            call(*PREHEAT, "seed", source, *share, env=own)
        common = ["--rpc", ",".join(worker.address for worker in workers), "--tensor-split", "1,1"]
        # The hub is out of a namespace's reach, and a reload does not need it.
        call(*PREHEAT[:-1], "pull", source, "--names", "token_embd.weight", env=os.environ | env)
        ours = [*main, *PREHEAT, "run", source, *common, *hashes, "--", *completion()]
        stock = [*main, *completion("-m", model, "-fit", "off", *common)]
        yield ours, stock, env


def loading(name, command, tokens):
    """Timed from the command's start until it echoes its prompt, as it does once it has loaded."""

    def run(scratch):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "bufsize": 0}
        process = subprocess.Popen([*command, *map(str, SHORT)], **pipes)
        return process, process.stdout.read(1)

    def check(started):
        process, first = started
        return tokens_in(first + process.communicate()[0]) == tokens and process.returncode == 0

    return Runner(name, run, check)


def reload(bench, where, *prefixes, **target):
    model = large_model(bench)
    tokens = stock_tokens(model, *SHORT)
    with cluster(bench, model, *prefixes) as (ours, stock, env):
        racers = loading("Preheat", ours, tokens), loading("llama.cpp, warm cache", stock, tokens)
        timings = bench.race(*racers, env=env)
    title = f"llama.cpp reload, {where}: {model.stat().st_size / 1e9:.2f} GB"
    return speedup(title, *timings, **target)


@case
def llama_reload(bench):
    """Loading a model onto two llama.cpp workers on loopback, Python's start-up included."""
    yield reload(bench, "loopback", at_least=3)


@case
def llama_gigabit(bench):
    """The same over a link of 1 Gbit/s between network namespaces. It needs root."""
    with gigabit() as prefixes:
        yield reload(bench, "1 Gbit", *prefixes, at_least=4, headline=True)


def seconds_a_token(command, env, tokens):
    """From the prompt's echo to the last token."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [*command, "-n", str(TIMED_TOKENS)]
    with subprocess.Popen(command, env=os.environ | env, bufsize=0, **pipes) as process:
        output, start = process.stdout.read(1), time.perf_counter()
        while END not in output and (more := process.stdout.read(1 << 16)):
            output += more
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode or tokens_in(output) != tokens:
        raise TrialError(f"{command}: it failed, or its tokens are wrong")
    return seconds / TIMED_TOKENS


@case
def llama_token(bench):
    """What the relay adds to each token, with two workers and a model too small to hide it."""
    model = write_model(bench.folder / "llama-small")
    tokens = stock_tokens(model, "-n", TIMED_TOKENS)
    timings = [Timing("Preheat", []), Timing("llama.cpp", [])]
    with cluster(bench, model) as (*commands, env):
        for _ in range(bench.rounds):
            for timing, command in zip(timings, commands, strict=True):
                timing.samples.append(seconds_a_token(command, env, tokens))
    added = (timings[0].seconds - timings[1].seconds) * 1000
    yield Result("llama.cpp: what the relay adds to a token", added, "ms", timings)
