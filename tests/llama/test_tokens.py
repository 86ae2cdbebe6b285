"""Whatever state the workers are in, the tokens are those of a local run."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from preheat._system.fnv import fnv1a64
from tests.llama.cluster import Tap, stock_tokens
from tests.llama.conftest import Model
from tests.support.servers import LLAMA_SOURCE, TOOLS, require

NOTHING_SENT = "were sent 0 B"


def entry(worker, model, name):
    return worker.cache / fnv1a64(model.tensors[name])


def assert_only_real_bytes(workers, model):
    real = set(model.tensors.values())
    for worker in workers:
        for name, data in worker.entries().items():
            assert data in real
            assert name == fnv1a64(data)


def test_empty_workers_are_filled_once_and_need_nothing_installed(llama, hub, model, workers):
    source = model.publish(hub)
    assert llama.run(source, workers).out == model.tokens
    assert sum(len(worker.entries()) for worker in workers) == len(model.tensors) - 1
    assert_only_real_bytes(workers, model)
    hub.down()
    again = llama.run(source, workers)
    assert again.out == model.tokens
    assert NOTHING_SENT in again.err


def test_stock_llama_cpp_gives_wrong_tokens_for_a_truncated_entry(llama, large, workers):
    """The fault that the relay heals is real, and `seed` names entries as llama.cpp does."""
    llama.seed(large, workers[:1])
    with Tap(workers[0]) as tap:
        assert stock_tokens(large, "--rpc", tap.address, "-ngl", 99) == large.tokens
    assert tap.sent < 12e6
    os.truncate(entry(workers[0], large, "blk.0.ffn_up.weight"), 1 << 20)
    assert stock_tokens(large, "--rpc", workers[0].address, "-ngl", 99) != large.tokens
    healed = llama.run(large, workers[:1], own=())
    assert healed.out == large.tokens
    assert "'blk.0.ffn_up.weight' damaged" in healed.err


def test_deleted_and_truncated_entries_are_healed(llama, hub, model, workers):
    source, own = model.publish(hub), ["--tensor-split", "1,1"]
    llama.seed(source, workers, "--write-hashes", path := workers[0].folder / "hashes.json")
    before = [worker.entries() for worker in workers]
    entry(workers[0], model, "blk.0.attn_q.weight").unlink()
    cuts = {"blk.1.ffn_up.weight": -1, "blk.2.attn_norm.weight": 0, "blk.0.ffn_down.weight": 4096}
    for name, end in cuts.items():
        entry(workers[0], model, name).write_bytes(model.tensors[name][:end])
    llama.preheat("pull", source, "--names", "token_embd.weight")
    hub.reset()
    done = llama.run(source, workers, own=[*own, "--hashes", path])
    assert done.out == model.tokens
    assert all(f"'{name}' damaged" in done.err for name in cuts)
    assert [worker.entries() for worker in workers] == before
    assert hub.sent(".gguf") == sum(len(model.tensors[n]) for n in [*cuts, "blk.0.attn_q.weight"])


def test_verify_heals_an_entry_that_is_damaged_inside(llama, model, workers):
    llama.run(model, workers)
    path = entry(workers[1], model, "output.weight")
    path.write_bytes(bytes(50_000) + path.read_bytes()[50_000:])
    done = llama.run(model, workers, own=("--tensor-split", "1,1", "--verify"))
    assert done.out == model.tokens
    assert "'output.weight' damaged" in done.err
    assert_only_real_bytes(workers, model)


@pytest.mark.parametrize(
    ("shape", "arguments", "env", "stays"),
    [
        ({}, ["-ot", r"blk\.[12]\.ffn_(up|down)=CPU,attn_k=CPU"], {}, "blk.2.ffn_up.weight"),
        ({}, ["-ngl", "3", "--check-tensors"], {}, "blk.1.attn_q.weight"),
        ({}, ["--n_cpu_ffn", "1"], {"LLAMA_ARG_N_GPU_LAYERS": "5"}, "blk.0.ffn_gate.weight"),
        ({}, ["-ot", "blk.0.attn_v=RPC0[{1}],^output=CPU", "-lm", "mmap"], {}, "output.weight"),
        ({}, ["-dev", "RPC1,RPC0", "-ot", "token_embd=RPC0[{0}]"], {}, None),
        ({}, ["-sm", "none", "-mg", "1"], {}, "token_embd.weight"),
        ({"experts": 4}, [], {"LLAMA_ARG_CPU_MOE": "1"}, "blk.3.ffn_up_exps.weight"),
        ({"experts": 4}, ["--n-cpu-moe", "2"], {}, "blk.1.ffn_down_exps.weight"),
        ({"tied": True}, [], {}, "token_embd.weight"),
        ({"parts": 3}, [], {}, "token_embd.weight"),
    ],
)
def test_the_seed_commands_of_a_dry_run_give_each_worker_just_its_share(
    llama, hub, models, workers, shape, arguments, env, stays
):
    model = models(**shape)
    source = model.publish(hub)
    arguments = [word.format(*(worker.address for worker in workers)) for word in arguments]
    own = ["--tensor-split", "2,3"]
    plan = llama.run(source, workers, *arguments, own=[*own, "--dry-run", "--json"], env=env).json
    assert stays in plan["main"]["tensors"] if stays else not plan["main"]["tensors"]
    for worker, share in zip(workers, plan["workers"], strict=True):
        if share["seed"]:
            path = worker.folder / "hashes.json"
            llama.on(worker, "seed", "--write-hashes", path, *shlex.split(share["seed"])[3:])
            own += ["--hashes", path]
    seeded = [worker.entries() for worker in workers]
    assert [set(entries) for entries in seeded] == [
        {fnv1a64(model.tensors[name]) for name in share["tensors"]} for share in plan["workers"]
    ]
    done = llama.run(source, workers, *arguments, own=own, env=env)
    assert done.out == model.tokens
    assert NOTHING_SENT in done.err
    assert [worker.entries() for worker in workers] == seeded


def test_a_worker_with_two_devices_and_a_split_by_free_memory(llama, model, start_worker):
    workers = [start_worker(devices=2), start_worker()]
    plan = llama.run(model, workers, own=["--dry-run", "--json"]).json
    assert plan["devices"] == ["RPC0", "RPC1", "RPC2"]
    assert [share["layers"] for share in plan["workers"]] == [[0, 1, 2, 3], []]
    llama.on(workers[0], *shlex.split(plan["workers"][0]["seed"])[2:])
    seeded = workers[0].entries()
    assert llama.run(model, workers, own=()).out == model.tokens
    assert workers[0].entries() == seeded
    assert len(workers[1].entries()) == 2


def test_a_config_file_that_keeps_tensors_local_is_followed(llama, model, workers):
    config = Path.home() / ".config" / "llama.cpp" / "config.ini"
    config.parent.mkdir(parents=True)
    config.write_text("[*]\not = attn_q=CPU ; stays here\nn-gpu-layers = 4\n")
    assert llama.run(model, workers).out == model.tokens
    assert sum(len(worker.entries()) for worker in workers) == 3 * 8 + 2


def test_a_worker_without_a_cache_is_sent_its_share(llama, model, start_worker):
    done = llama.run(model, [start_worker(cache=False), start_worker()])
    assert done.out == model.tokens
    assert "Start it again with -c" in done.err


def test_a_file_with_no_extension_runs(llama, model, workers, tmp_path):
    (blob := tmp_path / "sha256-0123").write_bytes(model.path.read_bytes())
    assert llama.run(blob, workers).out == model.tokens


def test_smollm2(llama, hub, workers, real_model, tmp_path):
    path = TOOLS / "models" / "smollm2-gguf" / "SmolLM2-135M-Instruct-Q8_0.gguf"
    if not path.exists():
        script = LLAMA_SOURCE / "convert_hf_to_gguf.py"
        require(script.exists(), "llama.cpp's source is not installed: run scripts/tools")
        folder = real_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        path.parent.mkdir(exist_ok=True)
        partial = path.parent.with_suffix(f".{os.getpid()}")
        command = [sys.executable, script, folder, "--outtype", "q8_0", "--outfile", partial]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        partial.replace(path)
    prompt = ("-p", "The capital of France is")
    tokens, source = stock_tokens(path, *prompt), Model(path).publish(hub)
    assert b"Paris" in tokens
    assert llama.run(source, workers, *prompt).out == tokens
    with Tap(workers[0]) as first, Tap(workers[1]) as second:
        again = llama.run(source, [first, second], *prompt)
    assert again.out == tokens
    assert NOTHING_SENT in again.err  # the embedding too, which is tied to the output
    assert first.sent + second.sent < 0.02 * path.stat().st_size
