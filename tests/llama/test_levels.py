"""A byte that the origin flips once does not stay: better knowledge heals worse."""

import json
import os
from pathlib import Path

import pytest

from preheat._system.fnv import fnv1a64
from tests.llama.test_folder import entries, held
from tests.llama.test_hashes import SPLIT, copy_of
from tests.support import faults
from tests.support.preheat_server import PreheatServer
from tests.support.scene import until

NAME = "blk.1.ffn_up.weight"


def flip(hub, model, name=NAME, times=1):
    """The high byte of a block's scale."""
    at = model.path.read_bytes().index(model.tensors[name]) + 34 * 1000 + 1
    hub.fail(faults.flip(), times=times, path="model.gguf", at=at)


def is_right(worker, model, name=NAME):
    return (worker.cache / fnv1a64(model.tensors[name])).exists()


def verified(llama, host, *words, **options):
    (result,) = llama.on(host, "verify", "--json", *words, **options).json
    return result


@pytest.mark.parametrize("name", [NAME, "token_embd.weight"])
def test_a_first_run_checks_the_whole_file(llama, hub, model, workers, name):
    source = model.publish(hub)
    flip(hub, model, name)
    done = llama.run(source, workers)
    assert is_right(workers[0], model)
    assert done.out == model.tokens
    assert 'level "file"' in done.err
    hub.reset()
    llama.preheat("verify")
    assert llama.run(source, workers).out == model.tokens
    assert hub.sent(".gguf") == 0


def test_a_first_run_checks_the_header_too(llama, hub, model, workers):
    source, key = model.publish(hub), b"llama.attention.layer_norm_rms_epsilon"
    at = model.path.read_bytes().index(key) + len(key) + 7  # the value's exponent
    hub.fail(faults.flip(), path="model.gguf", at=at)
    assert llama.run(source, workers).out == model.tokens
    assert hub.sent(".gguf") > 1.9 * model.path.stat().st_size


def test_each_part_of_a_split_file_is_checked(llama, hub, models, workers):
    model = models(parts=3)
    assert 'level "file"' in llama.run(model.publish(hub), workers).err


def test_nothing_runs_and_nothing_is_remembered_of_a_file_that_stays_wrong(
    llama, hub, model, workers
):
    source = model.publish(hub)
    flip(hub, model, times=3)
    done = llama.run(source, workers, status=1)
    assert "SHA-256" in done.err
    assert done.out == b""
    assert llama.run(source, workers).out == model.tokens
    assert is_right(workers[0], model)


def test_a_first_run_that_was_cut_short_is_checked_whole_by_the_next(
    llama, hub, model, workers, monkeypatch
):
    monkeypatch.setattr("preheat._transfer.scan.WINDOW", 300_000)
    source = model.publish(hub)
    flip(hub, model)
    late = model.path.read_bytes().index(model.tensors["blk.3.ffn_up.weight"])
    hub.fail(faults.status(403), times=1, path="model.gguf", at=late)
    llama.run(source, workers, status=1)
    assert llama.run(source, workers).out == model.tokens
    assert is_right(workers[0], model)


def test_a_tensor_that_is_sent_again_is_held_to_what_was_proved(llama, hub, model, workers):
    source = model.publish(hub)
    llama.run(source, workers)
    (workers[0].cache / fnv1a64(model.tensors[NAME])).unlink()
    hub.reset()
    flip(hub, model)
    assert llama.run(source, workers).out == model.tokens
    assert hub.sent(".gguf") == 2 * len(model.tensors[NAME])
    assert is_right(workers[0], model)


def test_an_input_embedding_that_is_fetched_again_is_checked(llama, hub, model, workers):
    source = model.publish(hub)
    llama.run(source, workers)
    (record,) = Path(os.environ["PREHEAT_CACHE"]).glob("records/llama/*")
    (path := workers[0].folder / "hashes.json").write_bytes(record.read_bytes())
    flip(hub, model, "token_embd.weight")
    before = hub.sent(".gguf")
    env = {"PREHEAT_CACHE": workers[0].folder / "other"}
    assert llama.run(source, workers, own=[*SPLIT, "--hashes", path], env=env).out == model.tokens
    assert hub.sent(".gguf") - before > 2 * len(model.tensors["token_embd.weight"])


def test_a_seed_of_every_layer_checks_the_whole_file(llama, hub, model, host):
    source = model.publish(hub)
    flip(hub, model)
    llama.on(host, "seed", source)
    assert held(host) == entries(model, "blk", "output")
    hub.down()
    assert verified(llama, host)["level"] == "file"


def test_a_buckets_own_checksum_counts_as_the_files_hash(llama, minio, model, host):
    where = {"Bucket": minio.name, "Key": "model.gguf", "ChecksumAlgorithm": "CRC32"}
    minio.server.client.put_object(**where, Body=model.path.read_bytes())
    llama.on(host, "seed", minio.url)
    assert verified(llama, host)["level"] == "file"


def test_a_seed_keeps_nothing_of_a_file_that_stays_wrong(llama, hub, model, host):
    source = model.publish(hub)
    flip(hub, model, times=100)
    assert "SHA-256" in llama.on(host, "seed", source, status=1).err
    assert not held(host)


def test_verify_says_when_first_use_is_all_that_is_known(llama, hub, model, host):
    llama.on(host, "seed", model.publish(hub), "--layers", "1:3")
    assert b'at the level "first use"' in llama.on(host, "verify").out
    assert verified(llama, host, env={"PREHEAT_OFFLINE": 1})["level"] == "first use"


@pytest.mark.parametrize("is_flipped", [False, True])
def test_verify_checks_the_whole_file_once_a_worker_has_it(llama, hub, model, host, is_flipped):
    source = model.publish(hub)
    flip(hub, model, times=int(is_flipped))
    llama.seed(source, [host, host])
    if is_flipped:
        assert NAME in verified(llama, host, status=1)["damaged"]
    assert verified(llama, host, "--repair")["level"] == "file"
    assert held(host) == entries(model, "blk", "output")


@pytest.mark.parametrize("better", ["manifest", "server"])
@pytest.mark.parametrize("command", ["verify", "seed", "run"])
def test_better_digests_overrule_a_share(llama, hub, model, workers, tmp_path, better, command):
    source, path = model.publish(hub), tmp_path / "hashes.json"
    flip(hub, model)
    llama.seed(source, workers, "--write-hashes", path)
    assert not is_right(workers[0], model)

    def heal(env):
        if command == "verify":
            assert verified(llama, workers[0], env=env, status=1)["damaged"] == [NAME]
            assert verified(llama, workers[0], "--repair", env=env)["level"] != "first use"
        elif command == "seed":
            llama.on(workers[0], "seed", source, "--stage", "0/2", env=env)
        else:
            done = llama.run(source, workers, own=[*SPLIT, "--hashes", path], env=env)
            assert done.out == model.tokens
        assert is_right(workers[0], model)

    if better == "manifest":
        llama.preheat("hash", copy := copy_of(model, tmp_path / "model"))
        copy.publish(hub)
        return heal({})
    with PreheatServer(tmp_path / "server", env={"HF_ENDPOINT": hub.url}) as server:
        env = {"PREHEAT_SERVERS": server.url}
        llama.preheat("pull", source, env=env | {"PREHEAT_CACHE": tmp_path / "puller"})
        # The server hashes its own copy behind its replies.
        asked = {"source": source, "path": "model.gguf", "proved": "1"}
        until(lambda: server.get("/v1/manifest", fields=asked).json().get("blocks"))
        return heal(env)


@pytest.mark.parametrize("is_flipped", [False, True])
def test_run_verify_checks_the_shares_against_the_whole_file(
    llama, hub, model, workers, tmp_path, is_flipped
):
    source, own = model.publish(hub), [*SPLIT, "--hashes", tmp_path / "hashes.json"]
    flip(hub, model, times=int(is_flipped))
    llama.seed(source, workers, "--write-hashes", own[-1])
    before = hub.sent(".gguf")
    for arguments in ([*own, "--verify"], own):
        done = llama.run(source, workers, own=arguments)
        assert is_right(workers[0], model)
        assert done.out == model.tokens
        assert 'level "file"' in done.err
    assert is_flipped or hub.sent(".gguf") - before < 0.1 * model.path.stat().st_size


@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_record_without_levels_is_judged_again(llama, hub, model, workers, tmp_path, is_flipped):
    """As release 804f4b8 left it in the main host's store."""
    source, path = model.publish(hub), tmp_path / "hashes.json"
    flip(hub, model, times=int(is_flipped))
    llama.seed(source, workers, "--write-hashes", path)
    record = json.loads(path.read_text())
    for name, entry in record["tensors"].items():
        record["tensors"][name] = {key: entry[key] for key in ("fnv1a64", "size", "blake3")}
    llama.preheat("pull", source, "--names", "token_embd.weight")
    stored = Path(os.environ["PREHEAT_CACHE"], "records", "llama", record["key"])
    stored.parent.mkdir()
    stored.write_text(json.dumps(record))
    before = hub.sent(".gguf")
    done = llama.run(source, workers)
    assert is_right(workers[0], model)
    assert done.out == model.tokens
    assert 'level "file"' in done.err
    assert is_flipped or hub.sent(".gguf") == before
