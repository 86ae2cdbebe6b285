"""LlamaOptions and placement, with llama.cpp's own log as the oracle."""

import re
import subprocess

import pytest

from preheat import UsageError
from preheat._llama import options, placement, workers
from preheat._llama.placement import LlamaDevice
from tests.llama.cluster import completion


def read(*arguments, **environ):
    return options.read(["llama-server", *arguments], {"HOME": "/nonexistent", **environ})


@pytest.mark.parametrize(
    ("split", "gpu_layers"),
    [("1,1,1", 99), ("0.1,0.2,0.7", 10), ("0.3,0.3,0.4", 20), ("7,0,3", 30), ("1/2", 9), ("5", 1)],
)
def test_layers_go_where_llama_cpp_puts_them(models, start_worker, split, gpu_layers):
    model, worker = models(layers=29, width=64, hidden=64), start_worker(devices=3, cache=False)
    arguments = ["-ts", split, "-ngl", str(gpu_layers)]
    command = completion("-m", model, "--rpc", worker.address, "-fit", "off", "-v", "-n", 1)
    log = subprocess.run([*command, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    theirs = re.findall(rb"layer +\d+ assigned to device (\w+)", log.stderr)
    given, devices = read(*arguments), placement.rpc_devices({worker.address: [1, 1, 1]})
    ours = placement.assign(29, given.gpu_layers, placement.pin_split(devices, given))
    assert [b"CPU" if place is None else b"RPC%d" % place for place in ours] == theirs


def test_arguments_replace_variables_but_overrides_add_up():
    given = read("-ngl", "7", "-ot", "a=CPU", "-c", "9", LLAMA_ARG_N_GPU_LAYERS="3",
                 LLAMA_ARG_OVERRIDE_TENSOR="b=CUDA0", LLAMA_ARG_CPU_MOE="false")  # fmt: skip
    assert given.gpu_layers == 7
    assert [it[:2] for it in given.overrides] == [("b", "CUDA0"), ("a", "CPU")]
    assert given.command == ["llama-server", "-c", "9"]


def test_a_prompt_and_a_wrapper_keep_their_own_words():
    command = ["numactl", "-m", "0", "/opt/llama-cli", "-p", "-ngl", "-ngl", "all"]
    given = options.read(command, {})
    assert (given.command, given.gpu_layers) == (command[:6], None)


def test_the_verb_of_the_single_binary_belongs_to_the_program():
    assert options.read(["llama", "serve", "-c", "9"], {}).first_argument == 2


def test_a_named_class_is_read_as_c_reads_it():
    [override] = read("-ot", r"blk\.[[:digit:]]+\.ffn=CPU").overrides
    assert override.regex.search("blk.12.ffn_up.weight")


@pytest.mark.parametrize(
    "arguments",
    ["-ngl", "-ngl many", "-ts 1,-1", "-ts nan", "-ot exps", "-ot (=CPU", "-ot [[:x:]]=CPU",
     "-ncmoe -1", "-ncmoe 999999999", "-sm sideways", "-ts " + "1," * 17, "-ts 1e-50", "-ts inf",
     "-ot " + "(" * 2000 + "=CPU"],
    ids=lambda arguments: arguments[:20],
)  # fmt: skip
def test_a_value_that_cannot_be_read_names_its_option(arguments):
    with pytest.raises(UsageError, match=arguments.split()[0]):
        read(*arguments.split())


def test_workers_in_a_config_file_are_refused(tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    path = tmp_path / "llama.cpp" / "config.ini"
    path.write_bytes(b"[other]\r\nrpc = a:1\r\n[default]\r\nLLAMA_ARG_N_GPU_LAYERS=3\r\n")
    assert read(XDG_CONFIG_HOME=str(tmp_path)).gpu_layers == 3
    path.write_text("rpc = a:1\n")
    with pytest.raises(UsageError, match=r"config\.ini"):
        read(XDG_CONFIG_HOME=str(tmp_path))


@pytest.mark.parametrize("text", ["host", "host:0", "host:70000", "a:1,,b:2", "a:1,a:1", "[::1]:5"])
def test_bad_addresses(text):
    with pytest.raises(UsageError):
        workers.parse_addresses(text)


def test_tensors_whose_place_is_in_doubt_stay_real():
    worker = LlamaDevice("RPC0", "RPC0[a:1]", "a:1")
    names = ["token_embd.weight", "rope_freqs.weight", "blk.0.a", "blk.1.a", "blk.7.a"]
    metadata = {"general.architecture": "x", "x.nextn_predict_layers": 1}
    placed = placement.place(names, metadata, [worker] * 3, read(), [worker])
    assert placed.local == {"token_embd.weight", "rope_freqs.weight", "blk.7.a"}
    assert placed.share("a:1") == ["token_embd.weight", "blk.0.a", "blk.1.a"]
    assert placed.optional == {"blk.1.a"}


WITH_GPU = """#!/bin/sh
if [ "$1" != --list-devices ]; then echo "$@"; exit; fi
echo 'Available devices:'
echo '  BLAS: OpenBLAS (0 MiB, 0 MiB free)'
echo '  CUDA0: Some GPU (rev 2) (900000000 MiB, 900000000 MiB free)'
"""


@pytest.mark.parametrize(
    ("arguments", "layers", "pinned"),
    [
        (["-ts", "2,3"], [2, 3], "--tensor-split 2,3"),
        (["-ts", "2,3,50"], [2, 3], "--tensor-split 2,3 "),
        (["-ts", "2,3", "-dev", "CUDA0,RPC0"], [0, 1], "--device CUDA0,RPC0"),
        (["-ts", "1", "-ot", "blk.1=CUDA0"], [], "--override-tensor blk.1=CUDA0"),
        ([], [1, 2, 3], "--device RPC0,CUDA0"),
    ],
)
def test_a_device_on_the_main_host(llama, model, start_worker, tmp_path, arguments, layers, pinned):
    """A script stands for a build with a GPU."""
    program = tmp_path / "llama-server"
    program.write_text(WITH_GPU)
    program.chmod(0o755)
    words = ["run", model, "--rpc", start_worker().address]
    main = llama(*words, "--dry-run", "--json", "--", program, *arguments).json["main"]
    assert main["layers"] == layers
    assert all(f"blk.{layer}.ffn_up.weight" in main["tensors"] for layer in layers or [1])
    assert pinned in llama(*words, "--", program, *arguments).out.decode()
