"""A plain run finds an entry that has changed on a worker's disk."""

import contextlib
import random

import pytest

from preheat._system.fnv import fnv1a64
from tests.llama.cluster import Tap
from tests.llama.test_hashes import SPLIT, copy_of

NAME = "blk.1.ffn_up.weight"


@pytest.fixture
def seeded(llama, hub, model, workers, tmp_path):
    """Runs the model on workers whose memory has never held it."""
    source, path = model.publish(hub), tmp_path / "hashes.json"
    llama.seed(source, workers, "--write-hashes", path)
    return lambda at=workers, **more: llama.run(source, at, own=[*SPLIT, "--hashes", path], **more)


def entry(workers, model, name):
    paths = (worker.cache / fnv1a64(model.tensors[name]) for worker in workers)
    return next(path for path in paths if path.exists())


def test_a_changed_byte_is_found_and_mended(model, workers, seeded):
    changes = {
        NAME: (34 * 1000 + 1, 0x7F),  # a scale becomes NaN
        "blk.0.attn_q.weight": (34 * 700 + 5, 0x80),
        "blk.2.attn_norm.weight": (402, 0x01),  # smaller than a row of the checksum
        "output.weight": (34 * 900 + 1, 0x3C),
    }
    for name, (at, value) in changes.items():
        data = bytearray(model.tensors[name])
        data[at] = value
        entry(workers, model, name).write_bytes(data)
    done = seeded()
    assert done.out == model.tokens
    for name in changes:
        assert f"'{name}' damaged" in done.err
        assert entry(workers, model, name).read_bytes() == model.tensors[name]
    assert "damaged" not in seeded().err


def test_an_entry_that_is_too_long_stops_the_run(llama, model, workers, seeded):
    entry(workers, model, NAME).write_bytes(model.tensors[NAME] + b"more")
    assert "too long" in seeded(status=1).err
    assert NAME in llama.on(workers[0], "verify", status=1).out.decode()


def test_a_manifest_without_checksums_costs_one_reading_back(llama, hub, model, workers, tmp_path):
    llama.preheat("hash", copy := copy_of(model, tmp_path / "model"))
    manifest = copy.path.with_name("model.gguf.preheat.json")
    manifest.write_text(manifest.read_text().replace('"checksums"', '"unknown"'))
    source = copy.publish(hub)
    llama.seed(source, workers)
    got = []
    for _ in range(2):
        with Tap(workers[0]) as tap:
            assert llama.run(source, [tap, workers[1]]).out == model.tokens
        got.append(tap.got)
    assert got[1] < 100_000 < 3_000_000 < got[0]


def test_a_worker_that_may_number_operations_otherwise_is_read_back(model, workers, seeded):
    data = model.tensors[NAME]
    entry(workers, model, NAME).write_bytes(data[:5000] + bytes(99) + data[5099:])
    with Tap(workers[0], version=b"\x0a\x00\x03") as tap:
        done = seeded([tap, workers[1]])
    assert done.out == model.tokens
    assert f"'{NAME}' damaged" in done.err
    assert "read back on every load" in done.err


def test_a_worker_computes_the_checksum_of_any_bytes_exactly(start_worker):
    from preheat._llama.records import EntryHashes
    from preheat._llama.workers import WorkerConnection
    from preheat._system.fnv import FACTORS, checksum

    assert min(FACTORS) > 0
    assert 128 * sum(FACTORS) < 2**24
    server, chance = start_worker(), random.Random(0)
    halves = b"".join(value.to_bytes(2, "little") for value in range(1 << 16))  # every NaN too
    cases = [halves, b"\0" + halves, chance.randbytes((9 << 20) + 777), b"\1", bytes(2048)]
    cases += [byte * 4096 for byte in (b"\x80", b"\x7f", b"\xff")]
    for _ in range(100):
        changed = bytearray(halves)
        changed[chance.randrange(len(halves))] ^= chance.randrange(1, 256)
        cases.append(bytes(changed))
    sums = set()
    with contextlib.closing(WorkerConnection(server.address)) as worker:
        record = worker.reserve(0, max(map(len, cases)))
        for data in cases:
            (server.cache / fnv1a64(data)).write_bytes(data)
            (loaded,) = worker.load([(record, EntryHashes(fnv1a64(data), len(data)))])
            assert loaded == (True, checksum(data))
            sums.add(loaded.checksum)
    assert len(sums) == len(set(cases))
