"""A worker's cache: seed, ls, rm, prune and verify."""

import os
import time

import pytest

from preheat._llama.folder import EntryFolder
from preheat._system.fnv import fnv1a64
from tests.llama.cluster import stock_tokens
from tests.llama.test_hashes import blocks, copy_of
from tests.support import faults


def held(host):
    return {path.name: path.read_bytes() for path in host.cache.glob("[0-9a-f]*")}


def entries(model, *prefixes):
    chosen = (data for name, data in model.tensors.items() if name.startswith(prefixes))
    return {fnv1a64(data): data for data in chosen}


def age(host, model, days):
    then = time.time() - days * 86400
    claims = [p for p in host.cache.glob(".preheat/*.json") if str(model) in p.read_text()]
    for path in [*claims, *(host.cache / name for name in entries(model, "blk", "output"))]:
        if path.exists():
            os.utime(path, (then, then))


@pytest.mark.parametrize(
    ("share", "prefixes"),
    [
        ([], ["blk", "output"]),
        (["--layers", "1:3"], ["blk.1", "blk.2"]),
        (["--layers", "3:"], ["blk.3"]),
        (["--layers", "1,outside"], ["blk.1", "output"]),
        (["--stage", "3:4"], ["blk.3", "output"]),
        (["--stage", "0/2"], ["blk.0", "blk.1", "blk.2"]),
        (["--tensor-split", "1,3,1", "--place", "0,2"], ["blk.0", "output"]),
        (["--stage", "0/2", "--", "-ngl", "2", "-ot", "ffn=CPU"], ["blk.3.attn"]),
    ],
)
def test_seed_fetches_just_the_share_and_keeps_one_copy(llama, hub, model, host, share, prefixes):
    llama.on(host, "seed", model.publish(hub), "--ram", *share)
    assert held(host) == entries(model, *prefixes)
    size = sum(map(len, held(host).values()))
    size += 0 if share else len(model.tensors["token_embd.weight"])  # for the file's SHA-256
    assert hub.sent(".gguf") - size < 30_000
    assert blocks(host.folder / "preheat") < 100_000


def test_seeding_again_fetches_only_what_is_damaged(llama, hub, model, host):
    source = model.publish(hub)
    llama.on(host, "seed", source)
    before, data = held(host), model.tensors["blk.2.attn_q.weight"]
    (host.cache / fnv1a64(data)).write_bytes(data[::-1])
    hub.reset()
    assert llama.on(host, "seed", source, "--json").json["written"] == len(data)
    assert hub.sent(".gguf") == len(data)
    assert held(host) == before


def test_another_process_spares_a_model_that_is_being_seeded(cli, llama, hub, model, host):
    llama.on(host, "seed", model.publish(hub))
    before, folder = held(host), EntryFolder(host.cache)
    with folder.seeding(folder.claims(folder.entries())[0].record.key):
        prune = cli.start("llama", "prune", "--max-size", "0", env=host.env)
        assert "being seeded" in prune.communicate(timeout=120)[1]
    assert held(host) == before


def test_seeds_may_share_one_folder_at_the_same_time(cli, llama, hub, model, host):
    source = model.publish(hub)
    seeds = [cli.start("llama", "seed", source, "--stage", f"{n}/2", env=host.env) for n in (0, 1)]
    outputs = [process.communicate(timeout=120) for process in seeds]
    assert [process.returncode for process in seeds] == [0, 0], outputs
    assert held(host) == entries(model, "blk", "output")
    listing = llama.on(host, "ls", "--json").json
    assert [it["layers"] for it in listing["models"]] == [[0, 1, 2, 3]]
    assert listing["unclaimed"]["entries"] == 0


def test_bytes_that_fail_their_published_hash_are_not_written(llama, hub, model, host, tmp_path):
    copy = copy_of(model, tmp_path / "model")
    llama.preheat("hash", copy)
    source = copy.publish(hub)
    at = model.path.read_bytes().index(model.tensors["blk.1.ffn_up.weight"]) + 5
    hub.fail(faults.flip(), times=100, path="model.gguf", at=at)
    assert "does not match" in llama.on(host, "seed", source, status=1).err
    assert held(host).items() < entries(model, "blk", "output").items()
    assert not list(host.cache.rglob("*.tmp"))


def test_rm_keeps_what_another_model_shares(llama, models, model, host):
    tuned = models(retrained=("blk.1.ffn_up",))
    for it in (model, tuned):
        llama.on(host, "seed", it)
    assert len(held(host)) == len(model.tensors)
    freed = len(model.tensors["blk.1.ffn_up.weight"])
    assert llama.on(host, "rm", model, "--dry-run", "--json").json["freed"] == freed
    assert len(held(host)) == len(model.tensors)
    assert llama.on(host, "rm", model, "--json").json["freed"] == freed
    assert held(host) == entries(tuned, "blk", "output")
    llama.on(host, "rm", tuned)
    assert not held(host)
    assert "has nothing of" in llama.on(host, "rm", tuned, status=1).err


def test_a_model_is_listed_and_removed_with_its_origin_down(llama, hub, model, host):
    source = model.publish(hub)
    llama.on(host, "seed", source, "--layers", "1:3")
    hub.down()
    row = llama.on(host, "ls").out.decode().partition("\n")[2].split()
    assert (row[0].partition("@")[0], row[1:3]) == (source, ["1:3", "18"])
    llama.on(host, "rm", source)
    assert not held(host)


def test_entries_that_the_relay_wrote_are_claimed(llama, hub, model, workers, tmp_path):
    bare, hashed = model.publish(hub), copy_of(model, tmp_path / "model")
    llama.preheat("hash", hashed)
    llama.run(bare, workers)
    counts = [len(worker.entries()) for worker in workers]
    assert llama.on(workers[0], "ls", "--json").json["unclaimed"]["entries"] == counts[0]
    # With no hashes published, by each tensor's size and end.
    listing = llama.on(workers[0], "ls", bare, "--json").json
    assert (listing["models"][0]["layers"], listing["unclaimed"]["entries"]) == ([0, 1, 2], 0)
    llama.on(workers[0], "verify")
    llama.on(workers[0], "rm", bare)
    assert not workers[0].entries()
    # With a manifest, seeding any part claims the rest.
    llama.on(workers[1], "seed", hashed.publish(hub, "org/hashed"), "--layers", "3")
    assert llama.on(workers[1], "ls", "--json").json["models"][0]["entries"] == counts[1]


def test_what_llama_cpp_wrote_itself_stays_unless_asked(llama, model, large, workers):
    worker = workers[0]
    stock_tokens(large, "--rpc", worker.address, "-ngl", 2, "-n", 1)
    own = worker.entries()
    assert len(own) == 3
    llama.on(worker, "seed", model)
    assert "(unclaimed)" in llama.on(worker, "ls").out.decode()
    assert "--unclaimed" in llama.on(worker, "prune", "--max-size", "0").err
    assert worker.entries() == own
    assert "--max-size" in llama.on(worker, "seed", model, "--max-size", "10MB", status=1).err
    assert not llama.on(worker, "ls", "--json").json["models"]

    os.truncate(worker.cache / min(own), 1000)
    llama.on(worker, "verify", "--repair")
    assert min(own) in llama.on(worker, "verify", "--unclaimed", status=1).out.decode()
    llama.on(worker, "verify", "--unclaimed", "--repair")
    assert worker.entries().keys() == own.keys() - {min(own)}
    llama.on(worker, "prune", "--unclaimed")
    assert not worker.entries()


def test_the_least_recently_used_model_makes_room(llama, models, host):
    first, second, third = (models(seed=seed) for seed in (0, 1, 2))
    for days, it in ((2, first), (9, second)):
        llama.on(host, "seed", it)
        age(host, it, days)
    llama.on(host, "verify")  # which is not a use
    done = llama.on(host, "seed", third, "--max-size", "10MB", "--json")
    assert done.json["removed"] == [str(second)]
    assert held(host) == entries(first, "blk", "output") | entries(third, "blk", "output")
    assert "does not fit" in llama.on(host, "seed", second, "--max-size", "1MB", status=1).err
    age(host, first, 2)  # reading its entries here was a use
    (host.cache / ".preheat" / ".0123.tmp").write_bytes(b"left by a killed seed")
    llama.on(host, "prune", "--older-than", "1d")
    assert held(host) == entries(third, "blk", "output")
    assert not list(host.cache.rglob("*.tmp"))


def test_verify_finds_and_repairs_damage(llama, hub, model, host):
    llama.on(host, "seed", model.publish(hub))
    before = held(host)
    names = ["blk.0.attn_q.weight", "blk.1.ffn_up.weight", "output.weight"]
    paths = [host.cache / fnv1a64(model.tensors[name]) for name in names]

    def damage():
        paths[0].write_bytes(b"\0\0" + model.tensors[names[0]][2:])
        paths[1].write_bytes(b"")
        paths[2].unlink(missing_ok=True)

    damage()
    assert sorted(llama.on(host, "verify", "--json", status=1).json[0]["damaged"]) == names
    assert "repaired" in llama.on(host, "verify", "--repair").out.decode()
    assert held(host) == before
    damage()
    done = llama.on(host, "verify", "--repair", env={"PREHEAT_OFFLINE": 1}, status=1)
    assert "were removed" in done.err
    assert not any(path.exists() for path in paths)


def test_a_damaged_claim_loses_no_entry(llama, model, host):
    llama.on(host, "seed", model)
    before = held(host)
    next(host.cache.glob(".preheat/*.json")).write_text("{")
    assert "count as unclaimed" in llama.on(host, "prune", "--max-size", "0").err
    assert held(host) == before
    llama.on(host, "seed", model)
    assert llama.on(host, "ls", "--json").json["unclaimed"]["entries"] == 0


@pytest.mark.parametrize(
    ("share", "cause"),
    [
        (["--layers", "2:9"], "has the layers 0:4"),
        (["--place", "0"], "--tensor-split"),
        (["--tensor-split", "1,1"], "--place 0"),
        (["--tensor-split", "1,1", "--place", "2"], "counts from zero"),
        (["--tensor-split", "1;1", "--place", "0"], "such as 3,1"),
        (["--layers", "0", "--place", "0"], "Give one of"),
        (["--", "-ot", "q=RPC0[a:1]"], "--address"),
        (["--write-hashes", "no/such/folder.json"], "folder that exists"),
        (["second.gguf"], "one source"),
    ],
)
def test_a_share_that_makes_no_sense_is_refused(llama, model, host, share, cause):
    assert cause in llama.on(host, "seed", model, *share, status=2).err
    assert not held(host)
