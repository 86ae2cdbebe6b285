import asyncio
import socket

import pytest

import preheat
from tests.support import faults
from tests.support.models import assert_same
from tests.support.scene import MB, SOURCE, WEIGHTS, add, size_of, stack, until

TENSORS = stack(8, 4 * MB)
SIZE = size_of(TENSORS)


def test_a_job_returns_at_once_and_reports_progress(hub):
    add(hub, TENSORS)
    hub.hold_after(23 * MB)  # however the connections share that, some blocks are whole
    job = preheat.preload(SOURCE, layers=range(6))
    until(lambda: job.progress.done)
    assert not job.done()
    with pytest.raises(TimeoutError):
        job.wait(0.01)
    hub.release()
    last = job.wait()
    assert (last.done, last.total, last.cached, last.finished) == (24 * MB, 24 * MB, 0, True)
    again = preheat.preload(SOURCE, layers=range(4, 8)).wait()
    assert (again.total, again.cached, again.fetched) == (16 * MB, 8 * MB, 8 * MB)


def test_a_preload_of_everything_makes_pull_free(hub):
    add(hub, TENSORS, **{"tokenizer.json": b"{}"})
    source = preheat.open(SOURCE).source
    preheat.preload(source).wait()
    hub.reset()
    assert (preheat.pull(source) / "tokenizer.json").exists()
    assert hub.requests == []


def test_cancel_stops_a_stalled_download_and_keeps_what_it_has(hub):
    add(hub, TENSORS)
    rule = hub.fail(faults.stall(), at=SIZE - MB)
    job = preheat.preload(SOURCE)
    until(lambda: rule.hits and job.progress.done >= SIZE - 4 * MB)
    job.cancel()
    assert job.done()
    with pytest.raises(preheat.CancelledError):
        job.wait(0)
    hub.reset()
    assert_same(preheat.load(SOURCE, framework="numpy"), TENSORS)
    assert hub.sent(WEIGHTS) <= 5 * MB


def test_cancel_does_not_wait_for_an_origin_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        job = preheat.preload(f"http://127.0.0.1:{silent.getsockname()[1]}/model.safetensors")
        with silent.accept()[0]:
            job.cancel()
            with pytest.raises(preheat.CancelledError):
                job.wait(0)


def test_a_jobs_error_comes_out_of_wait(hub):
    with pytest.raises(preheat.NotFoundError):
        preheat.preload("hf://org/nothing").wait()


def test_awaiting_a_job_leaves_the_loop_free(hub):
    add(hub, TENSORS)
    hub.hold_after(MB)

    async def release():
        while not hub.held.is_set():
            await asyncio.sleep(0.01)
        hub.release()

    async def main():
        return await asyncio.gather(preheat.preload(SOURCE), release())

    assert asyncio.run(main())[0].done >= SIZE


def test_cancelling_the_awaiting_task_cancels_the_job(hub):
    add(hub, TENSORS)
    hub.hold_after(MB)
    job = preheat.preload(SOURCE)

    async def main():
        await asyncio.wait_for(job, 0.2)

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    with pytest.raises(preheat.CancelledError):
        job.wait(30)


def test_a_callback_gets_rising_updates_and_a_last_one(hub, short_requests):
    add(hub, TENSORS)
    updates = []
    hub.fail(faults.call(lambda: until(lambda: updates and updates[-1].done)), at=SIZE - MB)
    preheat.load(SOURCE, framework="numpy", progress=updates.append)
    done = [update.done for update in updates]
    assert done == sorted(done)
    assert [update.finished for update in updates] == [False] * (len(updates) - 1) + [True]
    assert 0 < done[-2] <= done[-1] == SIZE


def test_a_callback_that_raises_stops_the_load(hub):
    add(hub, TENSORS)
    hub.fail(faults.stall(), at=SIZE - MB)

    def report(update):
        if update.done and not update.finished:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        preheat.load(SOURCE, framework="numpy", progress=report)
    hub.heal()
    assert_same(preheat.load(SOURCE, framework="numpy"), TENSORS)


def test_a_preload_gives_way_to_a_load(hub, monkeypatch, short_requests):
    monkeypatch.setattr("preheat._transfer.transfer._TRICKLE", 600)
    add(hub, TENSORS)
    add(hub, stack(2, 4 * MB, seed=1), "org/urgent")
    hub.fail(lambda *_: hub.held.wait(60) and None, path="/org/urgent/*", at=7 * MB)
    urgent = preheat.stream("org/urgent", framework="numpy")
    next(urgent)
    job = preheat.preload(SOURCE)
    until(lambda: job.progress.total)
    with pytest.raises(TimeoutError):
        job.wait(0.5)
    assert job.progress.done < MB
    hub.held.set()
    assert job.wait().done >= SIZE
    urgent.close()
