"""No request's writes reach another, and a pool follows its origin."""

import asyncio
import contextlib
import gc
import os
import threading
import weakref

import numpy as np
import pytest
import torch

import preheat
from preheat._frameworks import torch as adapter
from preheat._pool.loading import PoolLoad
from preheat._system import disk
from tests.frameworks.common import framework_named
from tests.support import faults, models

A, B, HEAD = "hf://org/a", "hf://org/b", "lm_head.weight"


def step_fused(tensor):
    parameter = torch.nn.Parameter(tensor)
    parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD([parameter], lr=1, fused=True).step()


def through_numpy(array):
    array.setflags(write=True)
    array.fill(1)


TORCH_WRITES = {
    "in place": lambda tensor: tensor.add_(1),
    "data": lambda tensor: tensor.data.add_(1),
    "numpy": lambda tensor: tensor.view(torch.uint8).numpy().fill(1),
    "fused": step_fused,
    "rows swapped": lambda tensor: tensor.data.copy_(tensor.flip(0)),
    "rebound": lambda tensor: setattr(tensor, "data", tensor + 1),
}
WRITES = {f"torch {how}": write for how, write in TORCH_WRITES.items()} | {
    "numpy": through_numpy,
    "mlx index": lambda array: array.__setitem__(0, 1),
    "mlx buffer": lambda array: np.frombuffer(memoryview(array), np.uint8).fill(1),
    "tinygrad": lambda tensor: tensor.assign(tensor + 1).realize(),
}


def values(tensor):
    return np.array(tensor.numpy() if hasattr(tensor, "numpy") else tensor)


def assert_writes_stay_apart(pool, source, write, expected):
    for _ in range(2):  # a miss's writes, then a hit's
        with pool.use(source) as tensors:
            np.testing.assert_array_equal(values(tensors[HEAD]), expected)
            kept = tensors[HEAD]
            write(kept)
            assert not np.array_equal(values(kept), expected)
    with pool.use(source) as tensors:
        np.testing.assert_array_equal(values(tensors[HEAD]), expected)


@pytest.fixture
def head(zoo):
    zoo.add("a", dtype="F32")
    return zoo.tensors("a")[HEAD]


@pytest.mark.parametrize("how", WRITES)
def test_a_requests_writes_are_its_own(zoo, head, how):
    pool = preheat.Pool("1GB", framework=framework_named(how.split()[0]).name)
    assert_writes_stay_apart(pool, A, WRITES[how], head)
    assert pool.stats().misses == 1


@pytest.mark.parametrize("place", ["memory", "over budget", "local", "unaligned", "no descriptors"])
def test_wherever_the_bytes_lie(zoo, head, place, tmp_path, monkeypatch):
    source, cache = A, preheat.Cache()
    if place == "memory":
        cache = preheat.Cache(store=preheat.MemoryStore())
    elif place == "over budget":
        cache = preheat.Cache(max_size=200_000)
    elif place == "no descriptors":
        monkeypatch.setattr(disk, "descriptor_limit", lambda: 0)
    else:
        odd = {"a": np.ones(3, bool)} if place == "unaligned" else {}
        files = {"model.safetensors": models.safetensors_bytes(odd | {HEAD: head})}
        source = models.write(files, tmp_path / "model")
    pool = preheat.Pool("1GB", cache=cache)
    assert_writes_stay_apart(pool, source, TORCH_WRITES["data"], head)
    with pool.use(source) as first, pool.use(source) as second:
        first[HEAD].data.zero_()
        np.testing.assert_array_equal(second[HEAD], head)
    assert pool.stats().misses == 1


def test_a_resident_model_outlives_its_files_and_leaks_no_descriptor(zoo, cache):
    pool = preheat.Pool("1GB", framework="numpy")
    with pool.use(A):
        cache.remove(A)
    with pool.use(A) as tensors:
        models.assert_same(tensors, zoo.tensors("a"))
    assert pool.stats().hits == 1
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    pool.clear()
    assert len(os.listdir("/dev/fd")) < before


def test_a_local_file_that_is_saved_over_is_read_again(tmp_path):
    pool = preheat.Pool("1GB", framework="numpy")
    for width in (256, 128, 192):
        files = models.llama(width=width)
        with pool.use(models.write(files, tmp_path / "model")) as tensors:
            models.assert_same(tensors, models.reference(files))


def finish_checks():
    for thread in threading.enumerate():
        if thread.name == "preheat-pool-check":
            thread.join()


@pytest.fixture
def minutes_pass(monkeypatch):
    """Makes the clock jump."""
    import time

    real, jump = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + jump[0])
    return lambda: jump.__setitem__(0, jump[0] + 61)


def test_a_branch_that_moves_reaches_a_later_request(zoo, minutes_pass):
    pool, old = preheat.Pool("1GB", framework="numpy"), zoo.tensors("a")
    pool.preload(A).wait()
    zoo.add("a", seed=7)
    minutes_pass()
    with pool.use(A) as during:
        finish_checks()
        fetched = zoo.sent("a")
        with pool.use(A) as later:
            models.assert_same(later, zoo.tensors("a"))
        models.assert_same(during, old)
    assert zoo.sent("a") == fetched  # the check had fetched it
    assert pool.stats().size == zoo.size


def test_requests_do_not_wait_for_the_new_revision(zoo):
    pool, old = preheat.Pool("1GB", framework="numpy", check_every=0), zoo.tensors("a")
    pool.preload(A).wait()
    zoo.add("a", seed=7)
    zoo.hub.hold_after(zoo.size // 2)
    for _ in range(3):
        with pool.use(A) as tensors:
            assert zoo.hub.held.wait(60)
            models.assert_same(tensors, old)
    zoo.hub.release()
    finish_checks()
    assert pool.stats().size == 0


@pytest.mark.parametrize("first_done", [0, 1])
def test_two_selections_that_race_never_take_the_pool_back(zoo, monkeypatch, first_done):
    """Layer 0's request has resolved the old revision, and layer 1's the new one."""

    def held(load, opened):
        resolved.release()
        assert go[threading.current_thread()].wait(60)
        return real(load, opened)

    def request(layer):
        with pool.use(A, layers=layer):
            pass

    pool, real = preheat.Pool("1GB", framework="numpy"), PoolLoad._load
    threads = [threading.Thread(target=request, args=(layer,)) for layer in range(2)]
    resolved, go = threading.Semaphore(0), {thread: threading.Event() for thread in threads}
    with monkeypatch.context() as patch:
        patch.setattr(PoolLoad, "_load", held)
        for seed, thread in enumerate(threads, 7):
            zoo.add("a", seed=seed)
            thread.start()
            assert resolved.acquire(timeout=60)
        for thread in (threads[first_done], threads[1 - first_done]):
            go[thread].set()
            thread.join()
    for layer in range(2):
        with pool.use(A, layers=layer) as tensors:
            models.assert_same(tensors, models.layers_of(zoo.tensors("a"), [layer]))


def test_one_check_serves_many_requests_and_a_pinned_source_needs_none(zoo, minutes_pass):
    pool = preheat.Pool("1GB", framework="numpy")
    with preheat.open(B, "numpy") as model:
        sources = [A, model.source]
    for source in sources:
        pool.preload(source).wait()
    zoo.hub.reset()
    minutes_pass()
    for source in sources * 5:
        with pool.use(source):
            finish_checks()
    assert ["org/a" in request.path for request in zoo.hub.requests] == [True]


def test_a_revision_that_cannot_be_fetched_leaves_the_old_one_in_use(zoo, minutes_pass):
    pool, old = preheat.Pool("1GB", framework="numpy"), zoo.tensors("a")
    pool.preload(A).wait()
    zoo.add("a", seed=7)
    zoo.hub.fail(faults.flip(), path="/org/a/*.safetensors", at=zoo.size // 2, times=None)
    minutes_pass()
    with pytest.warns(preheat.PreheatWarning, match="goes on with"), pool.use(A):
        finish_checks()
    with pool.use(A) as tensors:
        models.assert_same(tensors, old)


class FakeCuda:
    """torch.cuda's rules, for a second GPU: work is queued until someone waits for its device, the
    allocator knows nothing of other streams, and a call starts whichever device is current."""

    def __init__(self, monkeypatch):
        self.current, self.queued, self.faults, self.emptied = 0, [], [], 0
        monkeypatch.setattr(adapter, "_device", torch.device)
        monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _: self.allocate(tensor))
        for name in ("device", "synchronize", "empty_cache"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))

    def allocate(self, tensor):
        memory = tensor.view(-1).view(torch.uint8).numpy().copy()
        weakref.finalize(memory, self.on_free, memory.ctypes.data)
        return torch.from_numpy(memory).view(tensor.dtype).view(tensor.shape)

    def launch(self, tensor, kernel=lambda: None):
        """On a side stream."""
        self.queued.append((tensor.data_ptr(), kernel))

    def on_free(self, address):
        if any(address == used for used, _ in self.queued):
            self.faults.append("freed under a kernel")

    @contextlib.contextmanager
    def device(self, device):
        before, self.current = self.current, device.index
        yield
        self.current = before

    def start_current(self):
        if self.current != 1:
            self.faults.append("started the first GPU")
        return self.current == 1

    def synchronize(self):
        while self.start_current() and self.queued:
            self.queued.pop(0)[1]()

    def empty_cache(self):
        self.emptied += self.start_current()


@pytest.fixture
def cuda(monkeypatch):
    yield FakeCuda(monkeypatch)
    gc.collect()


@pytest.mark.parametrize("how", TORCH_WRITES)
def test_on_a_device_a_layer_that_was_written_is_loaded_again(head, cuda, how):
    pool = preheat.Pool("1GB", device="cuda:1")
    with torch.inference_mode(), pool.use(A):
        size = pool.stats().size
    assert_writes_stay_apart(pool, A, TORCH_WRITES[how], head)
    assert pool.stats().size == size


def test_on_a_device_requests_share_memory_and_a_queued_write_is_seen(head, cuda):
    async def addresses():
        async with pool.use(A) as first, pool.use(A) as second:
            return {first[HEAD].data_ptr(), second[HEAD].data_ptr()}

    pool = preheat.Pool("1GB", device="cuda:1")
    assert len(asyncio.run(addresses())) == 1
    with pool.use(A) as tensors:
        cuda.launch(tensors[HEAD], tensors[HEAD].data.zero_)
    with pool.use(A) as tensors, cuda.device(torch.device("cuda:1")):
        cuda.synchronize()
        np.testing.assert_array_equal(tensors[HEAD], head)


@pytest.mark.parametrize("how", ["evicted", "cleared", "dropped"])
def test_device_memory_is_freed_only_after_other_streams_and_on_its_own_gpu(zoo, cuda, how):
    pool = preheat.Pool(zoo.size, device="cuda:1")
    with pool.use(A) as tensors:
        cuda.launch(tensors[HEAD])
    if how == "evicted":
        pool.preload(B).wait()
    elif how == "cleared":
        pool.clear()
    else:
        del pool
    gc.collect()
    assert (cuda.faults, cuda.emptied) == ([], 1)


def test_on_a_tinygrad_device(head):
    pool = preheat.Pool("1GB", framework=framework_named("tinygrad").name, device="CPU:1")
    assert_writes_stay_apart(pool, A, WRITES["tinygrad"], head)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no cuda device")
def test_on_a_real_gpu(zoo, head):
    pool, side = preheat.Pool("1GB", device="cuda"), torch.cuda.Stream()
    with pool.use(A) as tensors, torch.cuda.stream(side):
        torch.cuda._sleep(1_000_000_000)
        seen = tensors[HEAD].clone()
        tensors[HEAD].data.zero_()
    with pool.use(A) as tensors:
        models.assert_same(tensors[HEAD], head)
    models.assert_same(seen, head)


@pytest.fixture
def spoilt_pool(zoo):
    """Its first layer came with a flipped byte, which nothing could tell at the time."""
    zoo.add("a", width=512)
    right = models.layers_of(zoo.tensors("a"), [0])
    largest = max(right.values(), key=lambda tensor: tensor.nbytes).tobytes()
    at = zoo.files["a"]["model.safetensors"].index(largest) + len(largest) // 2
    zoo.hub.fail(faults.flip(), path="/org/a/*.safetensors", at=at)
    pool = preheat.Pool("1GB", framework="numpy")
    with pool.use(A, layers=0) as tensors:
        assert any(tensors[name].tobytes() != right[name].tobytes() for name in right)
    return pool


@pytest.mark.parametrize("pulled", [False, True])
def test_a_wrong_byte_that_the_whole_file_shows_up_leaves_the_pool(zoo, spoilt_pool, pulled):
    if pulled:
        preheat.pull(A)
    with spoilt_pool.use(A) as tensors:
        models.assert_same(tensors, zoo.tensors("a"))


def test_what_another_call_has_mended_reaches_a_later_request(zoo, spoilt_pool, minutes_pass):
    preheat.pull(A)
    minutes_pass()
    with spoilt_pool.use(A, layers=0):
        finish_checks()
    with spoilt_pool.use(A, layers=0) as tensors:
        models.assert_same(tensors, models.layers_of(zoo.tensors("a"), [0]))
