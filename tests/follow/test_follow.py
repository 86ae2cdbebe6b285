"""`preheat.follow`, on a hub's branch."""

import asyncio
import os
import subprocess
import sys
import time

import pytest

import preheat
from preheat._cache import core_of, hub_cache
from preheat._cache.following import Follower, move_on_to
from preheat._formats.pulling import FileFilter
from preheat._origins import parse_source
from preheat._transfer import CallContext, retry
from tests.follow.helpers import assert_is, cached, files, follow
from tests.support import faults, models
from tests.support.scene import MB, REPO, SOURCE, add, disk_use, stack, until

may_warn = pytest.mark.filterwarnings("ignore::preheat.PreheatWarning")


def test_the_newest_now_and_then_each_newer_one(hub, waiting):
    hub.add(REPO, files(0))
    commit = hub.add(REPO, files(1))
    follower = follow(SOURCE)
    first = next(follower)
    assert first.source == f"{SOURCE}@{commit}"
    step = waiting(follower)
    step.assert_goes_on()
    hub.add(REPO, files(2))
    second = step.result()
    hub.down()
    assert_is(first, 1)
    assert_is(second, 2)
    assert models.read(preheat.pull(second.source)) == files(2)


def test_a_slow_consumer_skips_to_the_newest(hub):
    hub.add(REPO, files(0))
    with follow(SOURCE) as follower:
        next(follower)
        skipped, _ = hub.add(REPO, files(1)), hub.add(REPO, files(2))
        assert_is(next(follower), 2)
    assert not [request for request in hub.requests if skipped in request.path]
    assert list(follower) == []


def test_a_selection_is_all_that_is_fetched_and_loaded(hub):
    with follow(SOURCE, layers=1) as follower:
        for seed in range(2):
            add(hub, tensors := stack(seed=seed))
            hub.reset()
            version = next(follower)
            assert hub.sent(".safetensors") < 1.5 * MB
            for loaded in (version.load(), dict(version.stream())):
                models.assert_same(loaded, models.layers_of(tensors, [1]))
            assert hub.sent(".safetensors") < 1.5 * MB
    models.assert_same(version.load(layers=2), models.layers_of(tensors, [2]))


@may_warn
def test_it_outlasts_an_origin_that_is_down(hub, waiting, monkeypatch):
    monkeypatch.setattr(retry, "ATTEMPTS", 1)
    hub.down()
    step = waiting(follower := follow(SOURCE))
    step.assert_goes_on()
    hub.up()
    step.assert_goes_on()  # there is no such repo yet
    hub.add(REPO, files(0))
    assert_is(step.result(), 0)

    hub.down()
    step = waiting(follower)
    step.assert_goes_on()
    hub.add(REPO, files(1))
    hub.up()
    assert_is(step.result(), 1)


@may_warn
def test_with_the_origin_down_it_starts_from_the_cache(hub, monkeypatch):
    monkeypatch.setattr(retry, "ATTEMPTS", 1)
    hub.add(REPO, files(0))
    preheat.pull(SOURCE)
    hub.add(REPO, files(1))
    preheat.load(SOURCE, layers=0, framework="numpy")  # an update that was cut short
    hub.down()
    with follow(SOURCE) as follower:
        assert_is(next(follower), 0)
        hub.up()
        assert_is(next(follower), 1)


@pytest.mark.parametrize("fault", ["hash", "header"])
def test_a_damaged_version_is_passed_over(hub, waiting, fault):
    hub.add(REPO, files(0))
    next(follower := follow(SOURCE))
    name = "model-00002-of-00002.safetensors"
    if fault == "hash":
        hub.fail(faults.flip(), path=name, at=len(files(1)[name]) - 1, times=None)
    hub.add(REPO, files(1) | ({name: b"not weights"} if fault == "header" else {}))
    with pytest.warns(preheat.PreheatWarning, match=f"Staying on {SOURCE}@") as caught:
        (step := waiting(follower)).assert_goes_on()
    assert sum("Staying on" in str(warning.message) for warning in caught) == 1
    hub.add(REPO, files(2, shards=1))
    assert_is(step.result(), 2, shards=1)


def test_what_waiting_cannot_mend_is_raised(hub):
    commit = hub.add(REPO, files(0))
    for source, options in (
        (f"{SOURCE}@{commit}", {}),
        ("preheat://team/policy", {}),
        (SOURCE, {"check_every": "5s"}),
        (SOURCE, {"check_every": -1}),
        (SOURCE, {"progress": "yes"}),
    ):
        with pytest.raises(preheat.UsageError):
            follow(source, **options)
    with pytest.raises(preheat.NotFoundError, match="nothing"):
        next(follow(SOURCE, names="nothing"))
    with pytest.raises(preheat.OriginError, match="offline"):
        next(follow("hf://org/other", preheat.Cache(offline=True)))


def test_cancelling_ends_a_wait_and_a_download(hub, waiting):
    add(hub, stack())
    next(follower := follow(SOURCE, check_every=3600))
    step = waiting(follower)
    until(lambda: follower._job)
    with pytest.raises(preheat.UsageError, match="already"):
        next(follower)
    follower.cancel()
    assert step.result() is None

    add(hub, stack(seed=1))
    hub.hold_after(MB)
    step = waiting(follower := follow(SOURCE))
    assert hub.held.wait(60)
    follower.cancel()
    assert step.result() is None


def test_async_and_a_cancelled_task_loses_no_version(hub):
    async def main():
        hub.add(REPO, files(0))
        follower, numbers = follow(SOURCE), iter(range(2))
        hub.hold_after(100)
        task = asyncio.ensure_future(anext(follower))
        assert await asyncio.to_thread(hub.held.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        hub.release()
        async for version in follower:
            assert_is(version, number := next(numbers))
            hub.add(REPO, files(1)) if number == 0 else follower.cancel()
        assert list(numbers) == []

    asyncio.run(main())


def advance(hub, follower, numbers):
    """Commit these versions, each once the follower has given the one before."""
    commits = []
    for number in numbers:
        commits.append(hub.add(REPO, files(number)))
        assert_is(next(follower), number)
    return commits


def test_only_the_last_two_revisions_stay(hub, cache, waiting):
    follower = follow(SOURCE, cache)
    commits = advance(hub, follower, range(3))
    waiting(follower).assert_goes_on()
    assert cached(cache) == set(commits[-2:])
    size = disk_use(cache.path)
    follower.cancel()

    follower = follow(SOURCE, cache)  # which also clears up after the first
    commits = advance(hub, follower, range(3, 9))
    waiting(follower).assert_goes_on()
    assert cached(cache) == set(commits[-2:])
    assert disk_use(cache.path) < 1.1 * size


HOLD = """
import sys, preheat
model = preheat.open(sys.argv[1], "numpy")
print(flush=True)
sys.stdin.read()
"""


def test_what_others_need_is_never_removed(hub, cache, cli, waiting):
    pulled = hub.add(REPO, files(0))
    preheat.pull(SOURCE)
    next(follower := follow(SOURCE, cache))
    [pinned] = advance(hub, follower, [1])
    cli("pin", f"{SOURCE}@{pinned}", check=True)
    [branch] = advance(hub, follower, [2])
    hub.repos[REPO].revisions["stable"] = hub.repos[REPO].revisions[branch]
    preheat.load(f"{SOURCE}@stable", framework="numpy")
    [opened] = advance(hub, follower, [3])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, f"{SOURCE}@{opened}"], **pipes) as other:
        other.stdout.readline()
        commits = advance(hub, follower, range(4, 8))
        (step := waiting(follower)).assert_goes_on()
        assert cached(cache) == {pulled, pinned, branch, opened, *commits[-2:]}
    hub.add(REPO, files(8))
    step.result()
    waiting(follower).assert_goes_on()
    assert opened not in cached(cache)


def test_a_folder_that_is_pulled_after_the_follower_came_stays(hub, cache, waiting):
    follower = follow(SOURCE, cache)
    [pulled] = advance(hub, follower, [0])
    folder = preheat.pull(SOURCE)
    commits = advance(hub, follower, range(1, 4))
    waiting(follower).assert_goes_on()
    assert cached(cache) == {pulled, *commits[-2:]}
    assert models.read(folder) == files(0)


def test_a_versions_own_folder_goes_with_it(hub, cache, waiting):
    follower, folders = follow(SOURCE, cache), []
    for number in range(4):
        hub.add(REPO, files(number))
        folders.append(next(follower).folder())
        assert models.read(folders[-1]) == files(number)
        if number == 0:
            with cache.open(SOURCE, "numpy") as model:  # which is no follower's
                assert model.folder() == folders[0]
    waiting(follower).assert_goes_on()
    assert [folder.exists() for folder in folders] == [True, False, True, True]
    assert len(cached(cache)) == 3


def test_the_hugging_face_cache_loses_only_snapshots_that_the_follower_made(hub, cache, waiting):
    def pull(opened, call):
        return hub_cache.pull(opened, call, FileFilter(), verify=False)

    def users_pull(path=""):
        source, call = parse_source(SOURCE + path), CallContext()
        return core.run(source, call, lambda opened: pull(opened, call))

    core, folders = core_of(cache), []
    follower = Follower(core, parse_source(SOURCE), pull, check_every=0)
    for number in range(10):
        commit = hub.add(REPO, files(number) | {"chat_template.jinja": b"%d" % number})
        if number == 0:
            repo = users_pull().parent.parent
        folders.append(next(follower))
        if number == 1:
            users_pull()
        elif number == 2:
            (repo / "refs" / "stable").write_text(commit)
        elif number == 3:
            (folders[-1] / "notes.txt").write_text("mine")
        elif number == 4:  # through its link, and some time later
            (edited := folders[-1] / "chat_template.jinja").write_text("mine")
            os.utime(edited, (time.time() + 1,) * 2)
        elif number == 5:  # another model, of files that the follower has brought already
            users_pull("/model-00001-of-00002.safetensors")
    waiting(follower).assert_goes_on()
    assert set((repo / "snapshots").iterdir()) == {*folders[:6], *folders[8:]}
    assert edited.read_text() == "mine"
    for number in (0, 1, 2, 3, 4, 5, 8, 9):
        assert files(number).items() <= models.read(folders[number]).items()
    linked = {it.resolve() for it in repo.glob("snapshots/*/*") if it.is_symlink()}
    assert {it.resolve() for it in (repo / "blobs").iterdir()} == linked


def test_a_blob_that_a_follower_removes_under_a_pull_is_put_back(hub, monkeypatch):
    def put_and_lose(core, file, data, blob):
        put(core, file, data, blob)
        if not lost:
            blob.unlink()
            lost.append(blob)

    put, lost, call = hub_cache._put_blob, [], CallContext()
    monkeypatch.setattr(hub_cache, "_put_blob", put_and_lose)
    hub.add(REPO, files(0))
    folder = core_of().run(
        parse_source(SOURCE), call, lambda it: hub_cache.pull(it, call, FileFilter(), verify=False)
    )
    assert lost
    assert models.read(folder) == files(0)


def test_one_who_is_told_of_each_revision_keeps_two(hub, cache):
    core, commits, leases = core_of(cache), [], []
    for number in range(4):
        commits.append(hub.add(REPO, files(number)))
        pinned = parse_source(f"{SOURCE}@{commits[-1]}")
        leases.append(core.run(pinned, CallContext(), lambda opened: move_on_to(core, opened)))
        cache.preload(str(pinned)).wait()
        for lease in leases[:-1]:
            lease.close()
    assert cached(cache) == set(commits[-2:])


@may_warn
@pytest.mark.parametrize(("max_size", "keeps_base"), [(10 * MB, True), (6 * MB, False)])
def test_a_budget_spares_the_base_while_it_can(hub, max_size, keeps_base):
    cache, sources = preheat.Cache(max_size=max_size), []
    with follow(SOURCE, cache) as follower:
        for seed in range(3):
            sources.append(add(hub, tensors := stack(seed=seed)))
            models.assert_same(next(follower).load(), tensors)
            assert disk_use(cache.path) <= max_size
    whole = {f"{SOURCE}@{model.revision}" for model in cache.list() if model.complete}
    assert whole == set(sources[-1 - keeps_base :])
