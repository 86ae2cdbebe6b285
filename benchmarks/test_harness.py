import os
import threading
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest

from benchmarks import checkpoints, report, runners
from benchmarks.harness import Bench, Runner, Timing, TrialError, speedup


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sync", lambda: None)  # it would wait for all that other tests write
    return Bench(tmp_path, scale=0.001, rounds=2)


def test_runners_take_turns_each_in_an_empty_folder(bench, tmp_path):
    parent = os.getpid()

    def runner(name):
        def run(scratch):
            with (tmp_path / "order").open("a") as order:
                order.write(name)
            (scratch / "left").mkdir()
            return os.getpid()

        return Runner(name, run, lambda pid: pid != parent)

    timings = bench.race(runner("a"), runner("b"))
    assert (tmp_path / "order").read_text() == "ab" + "ab" + "ba"
    assert [len(timing.samples) for timing in timings] == [2, 2]


def test_a_trial_ends_its_threads_before_the_next_begins(bench, tmp_path):
    def note(word):
        with (tmp_path / "order").open("a") as order:
            order.write(word)

    @contextmanager
    def around():
        yield {"WORD": "written "}
        note("left ")

    def run(scratch):
        threading.Timer(0.1, note, [os.environ["WORD"]]).start()
        return True

    [timing] = bench.race(Runner("a", run, bool, around=around))
    assert (tmp_path / "order").read_text() == "written left " * 3
    assert len(timing.exits) == 2


def test_a_trial_that_dies_as_it_exits_fails_the_case(bench):
    def run(scratch):
        threading.Thread(target=lambda: (threading.main_thread().join(), os._exit(3))).start()
        return True

    with pytest.raises(TrialError, match="its exit code is 3"):
        bench.race(Runner("a", run, bool))


def test_one_wrong_byte_fails_the_case(bench):
    checkpoint = checkpoints.dense(bench)
    runner = runners.safetensors(checkpoint)[0]
    bench.race(runner)
    data = bytearray(checkpoint.shards[2].read_bytes())
    data[-1] ^= 1
    checkpoint.shards[2].write_bytes(data)
    with pytest.raises(TrialError, match="its result is wrong"):
        bench.race(runner)


def test_a_ratio_is_of_medians_and_against_the_best_peer():
    ours, slow, fast = Timing("ours", [1, 2, 9]), Timing("slow", [8]), Timing("a < b", [3])
    result = speedup("case", ours, slow, fast, at_least=2, headline=True)
    assert (result.value, result.met) == (1.5, False)
    assert "NO" in report.table([result], judged=True)
    words = list(ElementTree.fromstring(report.chart([result])).itertext())
    assert "against a < b" in words
