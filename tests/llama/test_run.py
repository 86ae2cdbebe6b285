"""How a run ends: refusals, failures, signals and the exit status."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from preheat._llama import protocol, relay, stub
from preheat._llama import workers as probing
from preheat._llama.plan import RunPlan
from preheat._llama.program import UserProgram
from preheat._system.fnv import fnv1a64
from tests.llama.cluster import Listener, Tap, completion, hidden, words
from tests.support import faults, models


def leftovers():
    return list(Path(os.environ["PREHEAT_CACHE"]).glob("preheat-stub-*"))


@pytest.fixture
def unaudited(monkeypatch):
    """As for an option that places tensors, and that Preheat does not know."""
    monkeypatch.setattr(RunPlan, "audit", lambda *arguments: None)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ('exec "$@" -ngl 0', "keeps 'blk.0.attn_k.weight' and 37 more off the workers"),
        ('"$@" --device none; exit 0', "keeps 'blk.0.attn_k.weight' and 37 more"),
        ('LLAMA_ARG_OVERRIDE_TENSOR=^output.w=CPU "$@"', "keeps 'output.weight' off"),
        ('LLAMA_ARG_RPC={} "$@"', "directly"),
    ],
)
def test_options_that_a_script_hides_stop_the_program_before_it_loads(
    llama, model, workers, script, cause
):
    command = ["sh", "-c", script.format(workers[0].address), "sh", *completion()]
    done = llama(*words(model, workers, *command), status=1)
    assert cause in done.err
    assert "before it loaded anything" in done.err
    assert done.out == b""
    probing.probe(workers[0].address)  # it answers once it has written its last entry
    assert all(name == fnv1a64(data) for name, data in workers[0].entries().items())


@pytest.mark.usefixtures("unaudited")
def test_nothing_is_computed_if_a_stubbed_tensor_stays_on_the_main_host(llama, model, workers):
    done = llama(*words(model, workers, *hidden("-ot", "blk.2.ffn_up=CPU")), status=1)
    assert "keeps 'blk.2.ffn_up.weight' off the workers" in done.err
    assert model.tokens.startswith(done.out)
    assert len(done.out) <= 4  # the prompt's echo
    assert not leftovers()


@pytest.mark.usefixtures("unaudited")
def test_a_run_that_used_no_worker_at_all_fails(llama, model, workers):
    done = llama(*words(model, workers, *hidden("-ngl", "0")), status=1)
    assert "Whatever it printed is wrong" in done.err


@pytest.mark.usefixtures("unaudited")
def test_a_program_cannot_go_on_alone_when_a_worker_fails_at_its_greeting(
    llama, model, workers, monkeypatch
):
    """llama.cpp drops a worker that hangs up on it, and would run the stub by itself."""

    def refuse(address):
        raise probing.lost(address)

    monkeypatch.setattr(relay, "WorkerConnection", refuse)
    monkeypatch.setattr(UserProgram, "kill", lambda self: None)  # as if it ended only a script
    monkeypatch.setattr(relay, "kill_stragglers", lambda path: None)
    done = llama.run(model, workers, status=1)
    assert "closed the connection" in done.err
    assert done.out == b""


def test_a_tensor_that_goes_to_another_worker_than_planned_is_still_right(llama, model, workers):
    assert llama(*words(model, workers, *hidden("-ts", "1,4"))).out == model.tokens


def test_another_model_with_the_same_names_passes_through_unchanged(llama, models, workers):
    """As a draft model does. It shares the start of its embedding, and the rest differs."""
    shape = {"tied": True, "width": 2048, "hidden": 64, "layers": 1}
    main, other = models(**shape), models(**shape, seed=1)
    ours, theirs = (it.tensors["token_embd.weight"] for it in (main, other))
    draft = type(main)(workers[0].folder / "draft.gguf")
    mixed = ours[: 1 << 20] + theirs[1 << 20 :]
    draft.path.write_bytes(other.path.read_bytes().replace(theirs, mixed))
    command = hidden("-m", str(draft), "-ngl", "1")
    done = llama("run", main, "--rpc", workers[0].address, "-q", "--tensor-split", "1", "--",
                 *command, "-ngl", "0")  # fmt: skip
    assert done.out == draft.tokens != main.tokens
    assert not workers[0].entries()


def test_an_unreachable_worker(llama, model, nowhere):
    address = nowhere.removeprefix("http://")
    done = llama("run", model, "--rpc", address, "--", *completion(), status=1)
    assert f"Cannot reach the worker {address}" in done.err
    assert "ggml-rpc-server -H" in done.err
    dry = llama("run", model, "--rpc", address, "--dry-run", "--", "-ngl", "2")
    assert f"# On {address}\npreheat llama seed {model} " in dry.out.decode()
    assert "3, output" in dry.out.decode()


def test_a_busy_worker(llama, model, workers, monkeypatch):
    with socket.create_connection(("127.0.0.1", workers[0].port)) as other:
        other.sendall(protocol.hello_request())
        other.recv(1)
        monkeypatch.setattr(probing, "PATIENCE", 0.3)
        done = llama.run(model, workers[:1], status=1)
    assert f"The worker {workers[0].address} is busy" in done.err
    monkeypatch.setattr(probing, "PATIENCE", 60)
    assert probing.probe(workers[0].address).free  # it has since answered the probe that gave up


@contextlib.contextmanager
def paused(worker):
    worker.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, worker.process.pid, os.WSTOPPED)
    try:
        yield
    finally:
        worker.process.send_signal(signal.SIGCONT)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a reset too may raise SIGPIPE")
@pytest.mark.parametrize("aborted", [True, False])
def test_a_worker_outlives_a_connection_that_ends_while_it_owes_a_reply(start_worker, aborted):
    """Without an abort, the socket closes as it does when Preheat is killed."""
    worker = start_worker()
    wire = probing.WorkerConnection(worker.address).wire
    with paused(worker):
        wire.send(protocol.request(protocol.Command.DEVICE_COUNT) * 100)
        if aborted:
            wire.abort()
        wire.close()
    assert probing.probe(worker.address).free


def test_a_run_that_ends_well_leaves_no_error_in_a_workers_output(llama, model, workers):
    llama.run(model, workers)
    probing.probe(workers[0].address)  # it answers once it is done with the run
    assert "recv failed" not in (workers[0].folder / "output.log").read_text()


def test_a_port_that_is_not_a_worker(llama, model):
    def answer(client):
        client.recv(100)
        client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with Listener(answer) as web:
        assert "does not answer as a llama.cpp worker" in llama.run(model, [web], status=1).err


def test_a_worker_that_dies_is_named_and_keeps_no_partial_entry(llama, model, workers):
    with Tap(workers[0], limit=1_000_000) as dying:
        done = llama.run(model, [dying, workers[1]], status=1)
    assert f"The worker {dying.address} closed the connection" in done.err
    assert llama.run(model, workers).out == model.tokens
    assert all(name == fnv1a64(data) for name, data in workers[0].entries().items())


def test_a_source_that_fails_while_streaming_stops_the_program(llama, hub, model, workers):
    source = model.publish(hub)
    llama(*words(source, workers, "true"))
    probing.probe(workers[0].address)  # it answers once it has written its last entry
    for name in workers[0].entries():
        (workers[0].cache / name).unlink()
    hub.fail(faults.status(403), times=None)
    done = llama.run(source, workers, status=1)
    assert done.out == b""
    assert "Traceback" not in done.err
    assert not workers[0].entries()


def test_a_file_system_without_sparse_files(llama, model, workers, monkeypatch, tmp_path):
    assert stub.has_holes(tmp_path)
    monkeypatch.setattr(stub, "has_holes", lambda folder: folder == tmp_path / "holes")
    assert "Set TMPDIR" in llama.run(model, workers, status=1).err
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "holes"))
    assert llama.run(model, workers).out == model.tokens
    assert not list((tmp_path / "holes").iterdir())


def test_without_proc_the_stub_has_names_until_the_run_ends(llama, model, workers, monkeypatch):
    monkeypatch.setattr(stub, "_DESCRIPTORS", "/nonexistent/{pid}")
    assert llama.run(model, workers).out == model.tokens
    assert not leftovers()


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["-m", "other.gguf"], {}, "-m names a model"),
        ([], {"LLAMA_ARG_HF_REPO": "org/other"}, "LLAMA_ARG_HF_REPO names a model"),
        ([], {"LLAMA_ARG_RPC": "127.0.0.1:1"}, "Give one"),
        (["--gpt-oss-20b-default", "--offline"], {}, "--gpt-oss-20b-default names a model"),
        (["--override-kv", "a=int:1,llama.block_count=int:2"], {}, "depend on llama.block_count"),
        (["-sm", "tensor"], {}, "--split-mode tensor"),
        (["-ot", "exps=RPC0[elsewhere:1]"], {}, "the workers have only RPC0["),
        (["-dev", "RPC2"], {}, "the workers have only RPC0, RPC1"),
    ],
)
def test_what_cannot_be_placed_is_refused(llama, model, workers, arguments, env, cause):
    assert cause in llama.run(model, workers, *arguments, env=env, status=2).err


def test_other_models_and_missing_programs_are_refused(llama, model, workers, tmp_path):
    folder = models.write(models.llama(), tmp_path / "safetensors")
    assert "is not a GGUF model" in llama.run(folder, workers, status=2).err
    assert "no program 'llama-x'" in llama(*words(model, workers, "llama-x"), status=1).err
    assert "after `--`" in llama(*words(model, workers), status=2).err


def test_the_exit_status_passes_through(llama, model, workers):
    llama(*words(model, workers, "sh", "-c", "exit 7"), status=7)
    llama(*words(model, workers, "sh", "-c", "kill -KILL $$"), status=137)
    assert not leftovers()


@pytest.mark.parametrize(("arguments", "alias"), [([], b"model.gguf"), (["-a", "mine"], b"")])
def test_a_server_names_the_model_by_its_file(llama, model, workers, arguments, alias):
    command = ["sh", "-c", 'printf %s "$LLAMA_ARG_ALIAS"', "sh", *arguments]
    assert llama(*words(model, workers, *command)).out == alias


WAITER = """
import os, signal, sys
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, frame: os._exit(40 + number))
print(sys.argv[sys.argv.index("--model") + 1], flush=True)
sys.stdin.read()
"""


def start_waiter(cli, model, workers, *wrapper):
    command = words(model, workers, *wrapper, sys.executable, "-c", WAITER)
    process = cli.start("llama", *command, stdin=-1, start_new_session=True)
    path = Path(process.stdout.readline().strip())
    assert path.stat().st_size == model.path.stat().st_size
    return process, path


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_the_program(cli, model, workers, number):
    process, _ = start_waiter(cli, model, workers)
    process.send_signal(number)
    assert process.wait(60) == 40 + number
    assert not leftovers()


def test_a_scripts_program_is_not_left_running(cli, model, workers):
    process, _ = start_waiter(cli, model, workers, "sh", "-c", '"$@"; exit', "sh")
    process.terminate()
    assert process.stdout.read() == ""  # it ends once no process has the pipe
    assert process.wait(60) == 128 + signal.SIGTERM


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the stub's files have names")
def test_a_killed_run_leaves_no_stub_that_could_be_loaded(cli, llama, model, workers):
    process, path = start_waiter(cli, model, workers)
    process.kill()
    process.wait()
    assert not path.exists()
    llama(*words(model, workers, "true"))
    assert not leftovers()
