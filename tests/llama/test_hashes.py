"""Wherever the hashes come from, the main host handles under 2% of what the workers hold."""

import os
import shutil
from pathlib import Path

import msgspec
import pytest

from preheat._system.fnv import fnv1a64
from tests.llama.cluster import Tap, completion
from tests.llama.conftest import Model
from tests.support.preheat_server import PreheatServer
from tests.support.scene import until

SPLIT = ("--tensor-split", "1,1")
UNBOUND = "not bound to this file"
TRUST = {"PREHEAT_TRUST_HASHES": 1}


def copy_of(model, folder):
    return Model(Path(shutil.copytree(model.path.parent, folder), model.path.name))


def blocks(folder):
    return sum(path.lstat().st_blocks * 512 for path in Path(folder).rglob("*") if path.is_file())


def assert_light(llama, hub, source, model, workers, *own, env=(), fetched=None, reads_back=False):
    fetched = fetched or hub.sent
    before = fetched()
    with Tap(workers[0]) as first, Tap(workers[1]) as second:
        done = llama.run(source, [first, second], own=[*SPLIT, *own], env=env)
    assert done.out == model.tokens
    kept, most = len(model.tensors["token_embd.weight"]), 0.02 * model.path.stat().st_size
    assert fetched() - before - kept < most
    assert blocks(os.environ["PREHEAT_CACHE"]) - kept < most
    assert first.sent + second.sent < most
    assert reads_back or first.got + second.got < most
    return done


def test_hashes_in_a_manifest(llama, hub, large, workers, tmp_path):
    model = copy_of(large, tmp_path / "model")
    llama.preheat("hash", model)
    source = model.publish(hub)
    llama.seed(source, workers)
    hub.reset()
    assert UNBOUND not in assert_light(llama, hub, source, large, workers).err
    assert len(hub.requests) < 15


def test_hashes_in_the_header(llama, hub, large, workers, tmp_path):
    llama.preheat("hash", "--embed", large, tmp_path / "hashed.gguf")
    hub.add("org/model", {"model.gguf": tmp_path / "hashed.gguf"})
    llama.seed("hf://org/model", workers)
    # A header has no checksums, so the first run reads the tensors back to learn them.
    for first in (True, False):
        assert_light(llama, hub, "hf://org/model", large, workers, env=TRUST, reads_back=first)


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


def test_unbound_hashes_save_nothing_until_they_are_trusted_or_proved(llama, hub, model, workers):
    llama.seed(model, workers, "--write-hashes", path := workers[0].folder / "hashes.json")
    source, own = model.publish(hub), [*SPLIT, "--hashes", path]
    assert llama.run(source, workers, own=own, env=TRUST).out == model.tokens
    assert hub.sent(".gguf") < 0.1 * model.path.stat().st_size
    proving = llama.run(source, workers, own=own)
    assert hub.sent(".gguf") >= model.path.stat().st_size
    assert UNBOUND in proving.err
    assert "were sent 0 B" in proving.err
    hub.reset()
    bound = llama.run(source, workers, own=own)
    assert UNBOUND not in bound.err
    assert (bound.out, hub.sent(".gguf")) == (model.tokens, 0)


def retrained_inside(llama, model, workers, folder):
    """A file with its old embedded hashes, which the workers hold, and new values in one tensor."""
    llama.preheat("hash", "--embed", model, old := folder / "hashed.gguf")
    llama.seed(old, workers)
    data, tensor = old.read_bytes(), model.tensors["output.weight"]
    low, high = 34 * 100, 34 * 1900  # whole blocks, clear of its start, its middle and its end
    new = tensor[:low] + tensor[low + 34 * 8 : high + 34 * 8] + tensor[high:]
    (folder / "new").mkdir()
    (folder / "new" / "model.gguf").write_bytes(data.replace(tensor, new))
    return Model(folder / "new" / "model.gguf")


def test_a_retrained_file_runs_if_its_origin_vouches_for_it(llama, hub, model, workers, tmp_path):
    new = retrained_inside(llama, model, workers, tmp_path)
    source = new.publish(hub)
    for _ in range(2):
        hub.reset()
        assert llama.run(source, workers).out == new.tokens != model.tokens
    assert hub.sent(".gguf") == 0


def test_a_retrained_file_that_nothing_vouches_for_is_refused(llama, model, workers, tmp_path):
    done = llama.run(retrained_inside(llama, model, workers, tmp_path), workers, status=1)
    assert "does not match" in done.err
    assert done.out == b""


def test_a_file_of_hashes_from_another_version_is_not_used(llama, model, retrained, workers):
    llama.seed(model, workers, "--write-hashes", "{}/hashes.json")
    own = [*SPLIT, "--hashes", workers[0].folder / "hashes.json"]
    assert llama.run(retrained, workers, own=own).out == retrained.tokens != model.tokens


def test_trusted_hashes_that_prove_wrong_stop_the_run(llama, model, retrained, workers):
    llama.seed(model, workers, "--write-hashes", "{}/hashes.json")
    (workers[0].cache / fnv1a64(model.tensors["blk.1.ffn_up.weight"])).unlink()
    own = [*SPLIT, "--hashes", workers[0].folder / "hashes.json"]
    done = llama.run(retrained, workers, own=own, env=TRUST, status=1)
    assert "'blk.1.ffn_up.weight'" in done.err
    assert "another version" in done.err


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
