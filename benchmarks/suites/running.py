"""An unedited transformers script under `preheat run`, against the same script alone. `--scale`
does not apply: the model is real."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from benchmarks import runners
from benchmarks.harness import Result, Runner, TrialError, case, loopback_only, speedup
from benchmarks.suites.first_token import MODEL_FILES, MODELS
from tests.conftest import DOWNLOAD, run_with_hub
from tests.run.helpers import disk_use
from tests.support.xet import XetHub

REPO = MODELS["SmolLM2"]
UNDER_RUN = (sys.executable, "-m", "preheat", "run", "--")
NO_XET = {"HF_HUB_DISABLE_XET": "1"}
XET = {
    "default": {},
    "high performance": {"HF_XET_HIGH_PERFORMANCE": "1"},
    "64 connections": {"HF_XET_FIXED_DOWNLOAD_CONCURRENCY": "64"},
}

# It stops around the one line that downloads, so that this line alone can be timed.
SCRIPT = """
import os, sys, torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM
print(flush=True); sys.stdin.readline()
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(flush=True)
print(model(torch.tensor([[504, 3575, 282, 4649, 314]])).logits[0, -1].sum().item(), flush=True)
os._exit(0)
"""


def homes(folder):
    return {"PREHEAT_CACHE": f"{folder}/preheat", "HF_HOME": f"{folder}/hub"}


def start(prefix, model, env):
    command = [*prefix, sys.executable, "-c", SCRIPT, model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | env, text=True, **pipes)


def result_of(process):
    output = process.communicate("\n")[0]
    if process.returncode:
        raise TrialError(f"the script gave {process.returncode}")
    return output.split()


def model_files(bench):
    return Path(run_with_hub(bench.folder, os.environ["HF_ENDPOINT"], DOWNLOAD, REPO, MODEL_FILES))


def downloading(name, prefix, wanted, **options):
    """A runner that times `from_pretrained`, once the script has imported what it needs."""
    started = []

    def before(scratch):
        started.append(start(prefix, REPO, homes(scratch)))
        started[0].stdout.readline()

    def run(scratch):
        print(file=started[0].stdin, flush=True)
        os.read(started[0].stdout.fileno(), 1)

    return Runner(name, run, lambda _: result_of(started[0]) == wanted, before, **options)


def race_cold(bench):
    folder = model_files(bench)
    wanted = result_of(start((), folder, {}))

    @contextmanager
    def only_by_xet():
        hub.reset()
        yield {"HF_XET_CHUNK_CACHE_SIZE_BYTES": "0"}
        if hub.sent(".safetensors"):
            raise TrialError("the weights did not come by Xet")

    with runners.nginx_hub(bench, XetHub, limit_rate=50e6) as hub:
        hub.add(REPO, folder)
        ours, plain, *by_xet = bench.race(
            downloading("preheat run", UNDER_RUN, wanted),
            downloading("transformers without Xet", (), wanted, env=NO_XET),
            *(
                downloading(
                    f"transformers with Xet ({name})", (), wanted, env=env, around=only_by_xet
                )
                for name, env in XET.items()
            ),
            env=hub.env,
        )
    title = "from_pretrained under run, against"
    yield speedup(f"{title} no Xet", ours, plain, at_least=2)
    yield speedup(f"{title} Xet as it comes", ours, by_xet[0], at_least=1)
    yield speedup(f"{title} Xet at its best", ours, *by_xet, at_least=1)


@case
def run_cold(bench):
    """from_pretrained under `preheat run` at 50 MB/s a connection, with and without Xet."""

    @loopback_only
    def run_cold(bench):
        yield from race_cold(bench)

    model_files(bench)  # now, since the namespace has no way to the hub
    yield from run_cold(bench)


@case
def run_warm(bench):
    """What `preheat run` adds to that script once the model is cached, and the disk it takes."""
    folder = model_files(bench)
    with bench.scratch() as kept, runners.nginx_hub(bench) as hub:
        hub.add(REPO, folder)
        env = hub.env | homes(kept) | NO_XET
        wanted = result_of(start(UNDER_RUN, REPO, env))
        size = sum(path.stat().st_size for path in kept.glob("hub/hub/*/snapshots/*/*"))
        yield Result("Both caches after run", disk_use(kept) / size, "x size", at_most=1.05)
        if result_of(start((), REPO, env | {"HF_HUB_OFFLINE": "1"})) != wanted:
            raise TrialError("offline and alone, the script gives another result")

        def runner(name, prefix):
            return Runner(name, lambda _: result_of(start(prefix, REPO, env)), wanted.__eq__)

        ours, alone = bench.race(runner("preheat run", UNDER_RUN), runner("the script alone", ()))
    added = ours.seconds - alone.seconds
    yield Result("What run adds to a warm script", added, "s", [ours, alone], at_most=0.5)
