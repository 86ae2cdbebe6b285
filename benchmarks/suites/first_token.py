"""From the start of a process to its first token, imports included. `--scale` does not apply:
the models are real, and are fetched from the hub once."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks import runners
from benchmarks.harness import Bench, Runner, TrialError, case, speedup
from tests.conftest import DOWNLOAD, run_with_hub
from tests.support.servers import TOOLS

MODELS = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
MODEL_FILES = TOOLS / "models"  # shared with the tests
WARM_ROUNDS = 3  # times as many: a tie is a small difference between two noisy times

PREHEAT = """
from preheat.integrations.transformers import from_pretrained, load_tokenizer
model = from_pretrained("hf://{repo}")
tokenizer = load_tokenizer(model.name_or_path)
"""
STOCK = """
from transformers import AutoModelForCausalLM, AutoTokenizer
model = AutoModelForCausalLM.from_pretrained("{repo}")
tokenizer = AutoTokenizer.from_pretrained("{repo}")
"""
GENERATE = """
import os
inputs = tokenizer("The capital of France is", return_tensors="pt")
print(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1].item(), flush=True)
os._exit(0)
"""


def first_token(program, repo, caches=None):
    code = program.format(repo=repo) + GENERATE
    homes = {"PREHEAT_CACHE": f"{caches}/preheat", "HF_HOME": f"{caches}/hub"} if caches else {}
    command = ["env", *map("=".join, homes.items()), sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise TrialError(done.stderr[-2000:])
    return int(done.stdout)


def race(bench, repo, *, warm):
    nowhere = os.environ["HF_ENDPOINT"]
    folder = Path(run_with_hub(bench.folder, nowhere, DOWNLOAD, repo, MODEL_FILES))
    wanted = first_token(STOCK, folder)

    def runner(name, program):
        # Caches apart, or Preheat would take the files from the stock client's.
        def run(scratch):
            return first_token(program, repo, kept / name if warm else scratch)

        return Runner(name, run, lambda token: token == wanted)

    with bench.scratch() as kept, runners.nginx_hub(bench, limit_rate=50e6) as hub:
        hub.add(repo, folder)
        pair = runner("Preheat", PREHEAT), runner("transformers", STOCK)
        return bench.race(*pair, env=hub.env)


@case
def first_token_cold(bench):
    """An empty cache and a hub at 50 MB/s a connection, against stock from_pretrained."""
    for name, repo in MODELS.items():
        timings = race(bench, repo, warm=False)
        yield speedup(f"First token of {name}, empty cache", *timings, at_least=2)


@case
def first_token_warm(bench):
    """The same with both caches full, over three times the rounds."""
    longer = Bench(bench.folder, scale=bench.scale, rounds=WARM_ROUNDS * bench.rounds)
    for name, repo in MODELS.items():
        timings = race(longer, repo, warm=True)
        yield speedup(f"First token of {name}, cached", *timings, at_least=0.95)
