from pathlib import Path

from tests.deploy.patience import patient
from tests.guides.reader import shows
from tests.llama.models import tensors_of, write_model
from tests.support import models, tools
from tests.support.scene import until


def test_the_guide(reader, hub, tmp_path):
    tools.require("ggml-rpc-server")
    hub.add("mlx-community/Llama-3.2-1B-Instruct-4bit", files := models.llama(width=256))
    gguf = write_model(tmp_path / "gguf")
    hub.add("bartowski/SmolLM2-135M-Instruct-GGUF", {"SmolLM2-135M-Instruct-Q4_K_M.gguf": gguf})
    reader.env["LLAMA_ARG_THREADS"] = "1"  # its threads spin, which a busy machine cannot afford
    reader.env |= patient(tmp_path)

    reader.install(reader.next("pip install"))
    machines = desk, mini = reader.machine("desk.local"), reader.machine("mini.local")
    reader.own_words["YOUR-TOKEN"] = desk.run(reader.next("openssl")).strip()
    profile, serve = reader.next("export"), reader.next("preheat serve")
    for machine in machines:
        machine.run(profile)
        (server := machine.another()).run(profile)
        server.start(serve)
    peers = reader.next("preheat peers")
    for machine in machines:  # one that missed the other's answer waits for its announcement
        until(lambda machine=machine: shows(machine.run(peers.text), peers.output))

    pull, weights = reader.next("--exo"), files["model.safetensors"]
    for machine in machines:
        folder = Path(machine.run(pull).splitlines()[-1])
        assert folder.is_relative_to(machine.home / ".local/share/exo")
        assert (folder / "model.safetensors").read_bytes() == weights
    assert hub.sent(".safetensors") < 1.3 * len(weights)

    worker = reader.next("ggml-rpc-server")
    for machine in machines:
        machine.another().start(worker)
        machine.wait_for_port(50052)
    desk.run(run := reader.next("preheat llama run"))
    tensors = tensors_of(gguf)
    for machine, layer in ((desk, 0), (mini, 3)):
        held = {path.read_bytes() for path in machine.home.glob(".cache/llama.cpp/rpc/[0-9a-f]*")}
        assert tensors[f"blk.{layer}.ffn_up.weight"] in held
        assert tensors[f"blk.{3 - layer}.ffn_up.weight"] not in held
    before = mini.host.received
    desk.run(run)
    assert mini.host.received - before < gguf.stat().st_size / 4
