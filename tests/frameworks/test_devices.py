"""The way to a GPU: its logic on a fake device, torch's calls on the CPU, then on real devices."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch

import preheat
from preheat._frameworks import ring, torch_links
from preheat._frameworks import torch as adapter
from preheat._manifest import BLOCK_SIZE
from preheat._model import reading
from preheat._store import MemoryMirror
from preheat._transfer import CallContext
from tests.support import faults, models

SOURCE = "hf://org/model"


class FakeDevice:
    """As slow as a device may be: a copy reads its buffer only when someone waits for it."""

    def __init__(self):
        self.tensors, self.buffers, self.queue = [], [], []
        self.ended = self.most_under_way = 0
        self.on_copy = lambda: None

    def allocate(self, infos):
        tensors = [np.ones(info.shape, models.DTYPES[info.dtype]) for info in infos]
        self.tensors += map(weakref.ref, tensors)
        return tensors

    def buffer(self, size):
        self.buffers.append(size)
        return memoryview(bytearray(size))

    def copy(self, source, tensor, at):
        self.on_copy()
        self.queue.append((source, tensor.reshape(-1).view(np.uint8)[at : at + len(source)]))
        self.most_under_way = max(self.most_under_way, len({id(s.obj) for s, _ in self.queue}))

    def fence(self):
        started = self.ended + len(self.queue)

        def wait():
            while self.ended < started:
                source, target = self.queue.pop(0)
                target[:] = source
                self.ended += 1

        return wait


@pytest.fixture
def device(monkeypatch):
    """What `device="meta"` leads to in this test."""
    fake = FakeDevice()
    monkeypatch.setitem(adapter._LINKS, "meta", lambda *_: fake)
    monkeypatch.setattr(ring, "BUFFER_SIZE", 2 * BLOCK_SIZE)
    return fake


@pytest.fixture(scope="module")
def model():
    """Tensors of several blocks, small ones, unaligned ones, a scalar and an empty one."""
    large = np.arange(3 * 3_000_001, dtype=np.int32).reshape(3, -1)
    tensors = models.llama_tensors(dtype="BF16") | {
        "odd": np.array([True, False, True]),
        "large.a": large[0],
        "scalar": np.array(2.5, np.float32),
        "empty": np.empty((0, 3), np.float16),
        "large.b": large[1:],
    }
    return tensors, models.checkpoint(tensors, 2)


@pytest.fixture
def tensors(hub, model):
    hub.add("org/model", model[1])
    return model[0]


@pytest.fixture
def last_byte(model):
    return max(map(len, model[1].values())) - 1


def test_cold_and_warm_through_a_few_buffers(tensors, device):
    for _ in range(2):
        device.buffers.clear()
        models.assert_same(preheat.load(SOURCE, device="meta"), tensors)
        assert device.buffers == [2 * BLOCK_SIZE] * ring.BUFFERS
    assert device.most_under_way == ring.BUFFERS
    assert not device.queue


def test_streams_and_single_tensors(tensors, device):
    for name, tensor in preheat.stream(SOURCE, device="meta"):
        models.assert_same(tensor, tensors[name])
    device.buffers.clear()
    with preheat.open(SOURCE, device="meta") as opened:
        for name in ("odd", "empty"):
            models.assert_same(opened.get_tensor(name), tensors[name])
    assert device.buffers == [3]


def test_row_slices_take_the_ring_too(tensors, device):
    indexes = {"large.b": (1, slice(7, None)), "odd": slice(1, 3), "scalar": ...}
    with preheat.open(SOURCE, device="meta") as opened:
        got = opened.load_slices(indexes)
    models.assert_same(got, {name: tensors[name][index] for name, index in indexes.items()})
    assert len(device.tensors) == 3
    assert not device.queue


def test_blocks_go_to_the_device_while_their_tensor_still_arrives(hub, tensors, device, last_byte):
    copied, seen = threading.Event(), []
    device.on_copy = copied.set
    hub.fail(faults.call(lambda: seen.append(copied.wait(30))), at=last_byte)
    got = preheat.load(SOURCE, names="large.b", device="meta")
    models.assert_same(got["large.b"], tensors["large.b"])
    assert seen == [True]


def test_a_file_that_fails_its_hash_is_sent_again(hub, tensors, device, last_byte):
    alive, allocate = [], device.allocate

    def counting(infos):
        alive.append(sum(tensor() is not None for tensor in device.tensors))
        return allocate(infos)

    device.allocate = counting
    rule = hub.fail(faults.flip(), at=last_byte)
    gc.disable()
    try:
        models.assert_same(preheat.load(SOURCE, device="meta"), tensors)
    finally:
        gc.enable()
    assert rule.hits == 1
    assert alive == [0, 0]


def test_a_failed_download_leaves_no_copy_under_way(hub, tensors, device, last_byte):
    copied = threading.Event()
    device.on_copy = copied.set
    refusal = faults.combine(faults.call(lambda: copied.wait(30)), faults.status(403))
    hub.fail(refusal, at=last_byte, times=None)
    with pytest.raises(preheat.AccessError):
        preheat.load(SOURCE, device="meta")
    assert device.ended
    assert not device.queue


@pytest.mark.parametrize("error", [KeyboardInterrupt, preheat.FrameworkError])
def test_an_error_while_copying_ends_the_call_and_spoils_nothing(tensors, device, error):
    def fail():
        if device.queue:
            raise error

    device.on_copy = fail
    with pytest.raises(error):
        preheat.load(SOURCE, device="meta")
    assert not device.queue
    models.assert_same(preheat.load(SOURCE), tensors)


def test_cancelling_stops_a_warm_upload(tensors, device):
    preheat.pull(SOURCE)
    work = CallContext()
    device.on_copy = work.cancel
    with preheat.open(SOURCE, device="meta") as opened, pytest.raises(preheat.CancelledError):
        opened._load(preheat._selection.Selection(), False, work)
    assert len(device.buffers) < ring.BUFFERS
    assert not device.queue


def test_what_does_not_fit_the_cache_passes_a_file_at_a_time(tensors, device, monkeypatch):
    mirrors, held, create = [], [], MemoryMirror.__init__
    monkeypatch.setattr(MemoryMirror, "__init__", lambda *a: mirrors.append(a[0]) or create(*a))
    monkeypatch.setattr(reading, "_PASSING_BATCH", BLOCK_SIZE)
    device.on_copy = lambda: held.append(sum(mirror.fd >= 0 for mirror in mirrors))
    cache = preheat.Cache(store=preheat.MemoryStore())
    models.assert_same(cache.load(SOURCE, device="meta"), tensors)
    assert max(held) == 1


@pytest.mark.parametrize("link", [torch_links.PlainLink, torch_links.StreamLink])
def test_torchs_links_on_the_cpu(tensors, monkeypatch, tmp_path, link):
    every = {name: np.arange(6).reshape(2, 3).astype(it) for name, it in models.DTYPES.items()}
    files = {"model.safetensors": models.safetensors_bytes(every | {"F4": ("F4", (2, 2), b"ab")})}
    folders = [models.write(files, tmp_path / "a")]
    folders.append(models.write(models.gguf_llama(), tmp_path / "b"))
    mapped = [preheat.load(folder) for folder in folders]
    monkeypatch.setitem(adapter._LINKS, "cpu", link)
    monkeypatch.setattr(reading, "_make", None)
    models.assert_same(preheat.load(SOURCE), tensors)
    for folder, wanted in zip(folders, mapped, strict=True):
        models.assert_same(preheat.load(folder), wanted)


def test_a_full_device_is_named(tensors, monkeypatch):
    def full(*_, **__):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")

    monkeypatch.setitem(adapter._LINKS, "cpu", torch_links.StreamLink)
    monkeypatch.setattr(torch, "empty", full)
    with pytest.raises(preheat.FrameworkError, match=r"out of memory\. Select fewer layers"):
        preheat.load(SOURCE)


@pytest.fixture(params=["cuda", "mps"])
def gpu(request):
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"there is no {request.param} device")
    return request.param


def test_on_a_gpu(tensors, gpu, monkeypatch):
    monkeypatch.setattr(ring, "BUFFER_SIZE", BLOCK_SIZE)  # so that each buffer is used again
    for got in (preheat.load(SOURCE, device=gpu), dict(preheat.stream(SOURCE, device=gpu))):
        assert {tensor.device.type for tensor in got.values()} == {gpu}
        models.assert_same(got, tensors)
    with preheat.open(SOURCE, device=gpu) as opened:
        part = opened.get_slice("large.b")[:, 5:9]
    assert part.device.type == gpu
    models.assert_same(part, tensors["large.b"][:, 5:9])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no cuda device")
def test_cuda_copies_wait_for_work_on_reused_memory(tensors):
    preheat.pull(SOURCE)
    assert torch.frombuffer(
        torch_links.StreamLink(torch.device("cuda"), None).buffer(8), dtype=torch.uint8
    ).is_pinned()
    freed = torch.empty(tensors["large.b"].nbytes, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(1_000_000_000)
    freed.zero_()
    del freed
    got = preheat.load(SOURCE, names="large.b", device="cuda")
    models.assert_same(got["large.b"], tensors["large.b"])
