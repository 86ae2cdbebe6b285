"""The fuzzer's targets on seeded mutations, without atheris."""

import contextlib
import random
import tracemalloc

import pytest

import preheat
from tests.faults.fuzz_targets import TARGETS
from tests.formats.test_mutations import mutate

MUTATIONS, ON_DISK = 200, 30
MEMORY = 16 << 20
PIECES = [b"\xff" * 8, bytes(8), b"9" * 30, b"1e999", b"\\ud800", b"%00", b"\n", b"[", b'"', b""]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_pass_and_only_a_preheat_error_comes_of_their_mutations(name):
    target, chance = TARGETS[name], random.Random(name)

    def edit(data):
        at = chance.randrange(len(data))
        piece = chance.choice([chance.randbytes(1), data[at : at + 8], chance.choice(PIECES)])
        return chance.random(), piece, chance.random() < 0.7

    with target.started() as check:
        for data in target.seeds:
            check(data)
        tracemalloc.start()
        try:
            for _ in range(ON_DISK if target.server or name == "ledger" else MUTATIONS):
                data = chance.choice(target.seeds)
                data = mutate(data, [edit(data) for _ in range(chance.randint(1, 3))])
                with contextlib.suppress(preheat.Error):
                    check(data)
                assert tracemalloc.get_traced_memory()[1] < MEMORY, data
        finally:
            tracemalloc.stop()
