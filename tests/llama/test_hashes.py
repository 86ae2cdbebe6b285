"""Wherever the hashes come from, the main host handles under 2% of what the workers hold."""

import os
import shutil
from pathlib import Path

import msgspec
import pytest

from tests.llama.cluster import Tap, completion
from tests.llama.conftest import Model
from tests.support.preheat_server import PreheatServer
from tests.support.scene import until

SPLIT = ("--tensor-split", "1,1")
TRUSTING = "Trusting the hashes in"


def copy_of(model, folder):
    return Model(Path(shutil.copytree(model.path.parent, folder), model.path.name))


def blocks(folder):
    return sum(path.lstat().st_blocks * 512 for path in Path(folder).rglob("*") if path.is_file())


def assert_light(llama, hub, source, model, workers, *own, env=(), fetched=None):
    fetched = fetched or hub.sent
    before = fetched()
    with Tap(workers[0]) as first, Tap(workers[1]) as second:
        done = llama.run(source, [first, second], own=[*SPLIT, *own], env=env)
    assert done.out == model.tokens
    kept, most = len(model.tensors["token_embd.weight"]), 0.02 * model.path.stat().st_size
    assert fetched() - before - kept < most
    assert blocks(os.environ["PREHEAT_CACHE"]) - kept < most
    assert first.sent + second.sent < most
    return done


def test_hashes_in_a_manifest(llama, hub, large, workers, tmp_path):
    model = copy_of(large, tmp_path / "model")
    llama.preheat("hash", model)
    source = model.publish(hub)
    llama.seed(source, workers)
    hub.reset()
    assert TRUSTING not in assert_light(llama, hub, source, large, workers).err
    assert len(hub.requests) < 15  # it is bound to the file, so nothing is sampled


def test_hashes_in_the_header(llama, hub, large, workers, tmp_path):
    llama.preheat("hash", "--embed", large, tmp_path / "hashed.gguf")
    hub.add("org/model", {"model.gguf": tmp_path / "hashed.gguf"})
    llama.seed("hf://org/model", workers)
    assert_light(llama, hub, "hf://org/model", large, workers)
    hub.reset()
    assert f"{TRUSTING} the header of model.gguf" in llama.run("hf://org/model", workers).err
    assert hub.sent(".gguf") == 0  # the samples are taken once


def test_hashes_from_the_workers_seeds(llama, hub, large, workers):
    source = large.publish(hub)
    llama.seed(source, workers, "--write-hashes", "{}/hashes.json")
    files = [word for it in workers for word in ("--hashes", it.folder / "hashes.json")]
    assert_light(llama, hub, source, large, workers, *files)


def learnt(server):
    """How many tensors it has hashed: it does that behind its replies."""
    paths = server.cache.glob("records/learnt/[0-9a-f]*")
    return sum(len(msgspec.msgpack.decode(path.read_bytes()).get("fnv1a64", ())) for path in paths)


def test_hashes_that_a_server_learnt(llama, hub, large, workers, tmp_path):
    source = large.publish(hub)
    with PreheatServer(tmp_path / "server", env={"HF_ENDPOINT": hub.url}) as server:
        llama.seed(source, workers, env={"PREHEAT_SERVERS": server.url})
        assert hub.sent(".gguf") < 1.01 * large.path.stat().st_size
        until(lambda: learnt(server) >= len(large.tensors) - 1)
        with Tap(server) as tap:
            env = {"PREHEAT_SERVERS": f"http://{tap.address}"}
            assert_light(
                llama, hub, source, large, workers, env=env, fetched=lambda: hub.sent() + tap.got
            )


def test_hashes_that_the_relay_learnt(llama, hub, large, workers):
    source = large.publish(hub)
    llama.seed(source, workers)
    hub.reset()
    first = llama.run(source, workers)
    assert "were sent 0 B" in first.err  # it learns each name before it would send the tensor
    assert hub.sent(".gguf") < 1.01 * large.path.stat().st_size
    assert_light(llama, hub, source, large, workers)


def test_the_stub_takes_no_more_room_than_the_tensors_that_stay(llama, large, workers):
    script = 'while [ "$1" != --model ]; do shift; done; du -kL "$2"; wc -c <"$2"'
    rpc = ",".join(worker.address for worker in workers)
    done = llama("run", large, "--rpc", rpc, *SPLIT, "--", "sh", "-c", script, "sh")
    words = done.out.split()
    assert int(words[-1]) == large.path.stat().st_size
    assert int(words[0]) * 1024 - len(large.tensors["token_embd.weight"]) < 0.01 * int(words[-1])


@pytest.fixture
def retrained(models):
    """The same header and size as `model`, with other values in one tensor."""
    return models(retrained=("blk.1.ffn_up",))


def test_a_retrained_file_that_kept_the_old_embedded_hashes_is_refused(
    llama, hub, model, retrained, workers, tmp_path
):
    old = tmp_path / "hashed.gguf"
    llama.preheat("hash", "--embed", model, old)
    llama.seed(old, workers)
    name = "blk.1.ffn_up.weight"
    data = old.read_bytes().replace(model.tensors[name], retrained.tensors[name])
    hub.add("org/model", {"model.gguf": data})
    done = llama.run("hf://org/model", workers, status=1)
    assert "does not match" in done.err
    assert done.out == b""


def test_unbound_hashes_are_named_until_they_are_accepted_or_bound(llama, hub, model, workers):
    llama.seed(model, workers, "--write-hashes", path := workers[0].folder / "hashes.json")
    source, own = model.publish(hub), [*SPLIT, "--hashes", path]
    accepted = llama.run(source, workers, own=own, env={"PREHEAT_TRUST_HASHES": 1})
    assert TRUSTING not in accepted.err
    assert f"{TRUSTING} {path} for 38 of the tensors" in llama.run(source, workers, own=own).err
    assert "were sent 0 B" in llama.run(source, workers, own=[*own, "--verify"]).err
    hub.reset()
    bound = llama.run(source, workers, own=own)
    assert TRUSTING not in bound.err
    assert (bound.out, hub.sent(".gguf")) == (model.tokens, 0)


def patched(llama, hub, model, workers, folder, where):
    """Publish a file with old embedded hashes and one byte changed, for workers with the old."""
    llama.preheat("hash", "--embed", model, old := folder / "hashed.gguf")
    llama.seed(old, workers)
    data, tensor = bytearray(old.read_bytes()), model.tensors["blk.1.ffn_up.weight"]
    data[data.index(tensor) + int(where * len(tensor)) + 2] ^= 1
    hub.add("org/model", {"model.gguf": bytes(data)})
    return "hf://org/model"


@pytest.mark.parametrize("where", [0, 0.5])
def test_a_change_that_spares_a_tensors_end_is_found(llama, hub, model, workers, tmp_path, where):
    source = patched(llama, hub, model, workers, tmp_path, where)
    assert llama.run(source, workers, status=1).out == b""


def test_hashes_that_verify_has_refuted_are_not_trusted_again(llama, hub, model, workers, tmp_path):
    source = patched(llama, hub, model, workers, tmp_path, 0.25)
    assert TRUSTING in llama.run(source, workers).err
    assert "does not match" in llama.run(source, workers, own=[*SPLIT, "--verify"], status=1).err
    assert llama.run(source, workers, status=1).out == b""


def test_a_file_of_hashes_from_another_version_is_refused(llama, model, retrained, workers):
    llama.seed(model, workers, "--write-hashes", "{}/hashes.json")
    own = [*SPLIT, "--hashes", workers[0].folder / "hashes.json"]
    done = llama.run(retrained, workers, own=own, status=1)
    assert "'blk.1.ffn_up.weight'" in done.err
    assert "another version" in done.err
    assert llama.run(retrained, workers).out == retrained.tokens != model.tokens


def test_a_file_of_hashes_fits_a_copy_of_the_model_elsewhere(llama, hub, model, workers):
    llama.seed(model, workers, "--write-hashes", "{}/hashes.json")
    files = [word for it in workers for word in ("--hashes", it.folder / "hashes.json")]
    assert llama.run(model.publish(hub), workers, own=[*SPLIT, *files]).out == model.tokens
    assert hub.sent(".gguf") < 0.1 * model.path.stat().st_size


def test_writing_hashes_adds_to_a_file_of_them_and_spares_any_other(
    llama, hub, model, workers, tmp_path
):
    source, path = model.publish(hub), tmp_path / "hashes.json"
    path.write_text("notes")
    llama.on(workers[0], "seed", source, "--write-hashes", path, status=2)
    assert path.read_text() == "notes"
    path.unlink()
    llama.seed(source, workers, "--write-hashes", path)
    hub.reset()
    llama.run(source, workers, own=[*SPLIT, "--hashes", path])
    assert hub.sent(".gguf") < 0.05 * model.path.stat().st_size


def test_a_file_of_hashes_is_checked_before_anything_runs(llama, models, model, workers, tmp_path):
    path = tmp_path / "hashes.json"
    llama.on(workers[0], "seed", models(tied=True), "--layers", "0", "--write-hashes", path)
    words = ["run", model, "--rpc", workers[0].address, "--hashes", path, "--", *completion()]
    assert "not the same model" in llama(*words, status=2).err
    text = path.read_text()
    for content, cause in [
        (text[:100].encode(), "hashes.json"),
        (text.replace('"fnv1a64":"', '"fnv1a64":"../').encode(), "is not a file from"),
        (text.replace('"version":1', '"version":2').encode(), "version 2"),
    ]:
        path.write_bytes(content)
        assert cause in llama(*words, status=1).err
    path.write_bytes(text.encode("utf-16"))
    assert "not the same model" in llama(*words, status=2).err
