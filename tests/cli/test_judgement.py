"""The verdicts of `doctor` and `profile`, on measurements like those of real scenes, in MB/s."""

import pytest

from preheat._diagnosis.judgement import TimedLoad, judge, judge_load, problems
from preheat._diagnosis.measurements import (
    DiskProbe,
    Measurements,
    ModelSize,
    NetworkProbe,
    OriginProbe,
    ProcessorProbe,
    RateSample,
    ServerProbe,
)
from preheat._diagnosis.sampling import steady_rate

MB = 1_000_000


def origin(*rates, at_least=False, **more):
    samples = [RateSample(4**step, rate * MB, at_least) for step, rate in enumerate(rates)]
    return OriginProbe(**{"host": "origin", "latency": 0.01, "samples": samples} | more)


def server(rate=None, **more):
    samples = [RateSample(8, rate * MB)] if rate else []
    return ServerProbe(**{"host": "server", "latency": 0.001, "samples": samples} | more)


def scene(origin=None, *servers, disk=1000, cpu=2000, sha=1000, size=1000, together=0, **more):
    held = max((it.held for it in servers), default=0)
    both = RateSample(16, together * MB) if together else None
    return Measurements(
        model=ModelSize(size * MB, size * MB) if size else None,
        network=NetworkProbe(
            origin=origin, servers=list(servers), held=held, together=both, **more
        ),
        disk=DiskProbe(path="/cache", rate=disk * MB, free=10_000 * MB),
        cpu=ProcessorProbe(4, cpu * MB, sha * MB),
    )


WARM = server(10, held=1)
BURST = RateSample(1, 200 * MB, at_least=True)
REFUSED = RateSample(4, 10 * MB, failed=3)


@pytest.mark.parametrize(
    ("found", "cause", "seconds", "words"),
    [
        (scene(origin(9, 10)), "link", 100, "full at 10.0 MB/s"),
        (scene(origin(samples=[BURST, RateSample(4, 10 * MB)])), "link", 100, "10.0 MB/s"),
        (scene(origin(5, 20, 25)), "link", 40, "full at 25.0 MB/s"),
        (scene(origin(1, 4, 16)), "origin", 1000 / 64, "gives 1.00 MB/s, however many"),
        (scene(origin(samples=[BURST, REFUSED])), "origin", 100, "failed 3 of 4"),
        (scene(origin(10, has_ranges=False)), "origin", 100, "ignores Range"),
        (scene(origin(100, 110, latency=0.5), size=100), "latency", 3, "waits 500 ms"),
        (scene(origin(900, 900, at_least=True), disk=125), "disk", 8, "PREHEAT_CACHE"),
        (scene(origin(900, 900, at_least=True), cpu=250), "cpu", 4, "more cores"),
        (scene(origin(900, 900, at_least=True), sha=400), "cpu", 2.5, "one core"),
        (scene(origin(300, 300, at_least=True), disk=500), "unknown", None, "limit is the disk"),
        (scene(origin(error="No."), server(error="No."), size=0), "origin", None, "No load"),
        (scene(origin(9, 10), server(error="No.")), "link", 100, "link to origin"),
        (scene(origin(5, 5), server(100)), "origin", 200, "`preheat preload` on a server"),
        (scene(origin(9, 9), server(10)), "link", 100, "link to server"),
        (scene(origin(5, 5), server(100, held=0.75)), "origin", 50, "25% of the model"),
        (scene(origin(9, 10), server(is_own=True), server(1)), "link", 100, "link to origin"),
        (scene(origin(error="No."), server(100)), "link", None, "on the server too"),
        (scene(origin(error="No."), WARM, compressed=0.7), "link", 70, "link to server"),
        (scene(origin(), server(500, held=1, is_local=True)), "cpu", 2, "on this machine"),
        (scene(origin(), WARM, WARM, together=10.5), "link", 100, "own link is full"),
        (scene(origin(), WARM, WARM, together=20), "peers", 50, "more members"),
        (scene(size=0, disk=125), "unknown", None, "125 MB/s, by its disk. Give a source"),
    ],
)
def test_what_bounds_a_cold_start(found, cause, seconds, words):
    verdict, estimate = judge(found)
    assert (verdict.cause, estimate) == (cause, pytest.approx(seconds))
    assert words in verdict.advice


def load(**facts):
    phases = dict.fromkeys(("opening", "waiting", "transfer", "checking", "mapping"), 0.1)
    usual = {"fetched": 100 * MB, "wire": 100 * MB, "is_direct": False, "rounds": 10}
    return TimedLoad(**phases | usual | facts)


@pytest.mark.parametrize(
    ("timed", "found", "cause", "words"),
    [
        (load(transfer=10, is_direct=True), scene(origin(9, 10)), "link", "preheat serve"),
        (load(transfer=50, is_direct=True), scene(origin(1, 4, 16)), "origin", "preheat serve"),
        (load(waiting=5, is_direct=True), scene(origin(90, 99)), "latency", "500 ms"),
        (load(waiting=11, transfer=8.9), scene(None, server(100)), "origin", "gave 5.03 MB/s"),
        (load(transfer=10), scene(None, server(10)), "link", "faster link"),
        (load(transfer=7, wire=68 * MB), scene(None, WARM), "link", "cut the bytes to 68%"),
        (load(transfer=5), scene(None, WARM, WARM, together=20), "peers", "more members"),
        (load(transfer=10), scene(None, server(is_own=True), server(10)), "origin", "no server"),
        (load(transfer=10), scene(None, server(100, held=1)), "peers", "their disks"),
        (load(waiting=3), scene(None, server(100, held=1, latency=0.3)), "latency", "300 ms"),
        (load(checking=1), scene(None, WARM, disk=125), "disk", "PREHEAT_CACHE"),
        (load(checking=1, wire=68 * MB), scene(None, WARM), "cpu", "Decompressing"),
        (load(mapping=1, fetched=0), scene(), "disk", "--ram"),
        (load(transfer=10, checking=1, fetched=0), scene(), "disk", "on this machine"),
        (load(opening=1), scene(), "latency", "pinned"),
    ],
)
def test_why_a_load_was_slow(timed, found, cause, words):
    verdict = judge_load(timed, found)
    assert (verdict.cause, words in verdict.advice) == (cause, True), verdict.advice
    assert timed.is_direct or "preheat serve" not in verdict.advice


def test_room_is_a_problem_only_where_eviction_cannot_make_it():
    found = scene()
    found.disk.free = 100 * MB
    assert "needs 1.00 GB more" in problems(found)[0]
    found.max_size, found.in_use = 2000 * MB, 1950 * MB
    assert problems(found) == []
    found.max_size = 500 * MB
    assert "PREHEAT_MAX_SIZE" in problems(found)[0]


def test_a_rate_leaves_out_a_burst_at_the_start_and_counts_a_stall():
    reads = [(1.0, 20), *((1 + tenth / 10, 1) for tenth in range(1, 101))]
    assert steady_rate(reads, 0, None) == pytest.approx(10)
    assert steady_rate(reads, 0, 20) == pytest.approx(5)
    assert steady_rate([(2.0, 10)], 0, None) == 5
