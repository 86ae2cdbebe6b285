import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import preheat
from preheat._frameworks import torch as adapter
from preheat._frameworks.torch_links import StreamLink
from preheat._manifest import BLOCK_SIZE
from tests.support import faults, models

SOURCE = "hf://org/sliced"
SHAPES = [(), (7,), (5, 6), (3, 4, 5), (2, 3, 1, 4), (4, 0, 3), (300, 130)]
DTYPES = ["U8", "BF16", "F32", "I64", "BOOL"]
HEADER = 1 << 20  # what reading a header may cost


def random(shape, dtype="F32", seed=0):
    values = np.random.default_rng(seed).integers(0, 2 if dtype == "BOOL" else 250, shape)
    return np.asarray(values).astype(models.DTYPES[dtype])


class Small(NamedTuple):
    tensors: dict
    path: Path


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Tensors of every shape and dtype, most of them unaligned, and their file."""
    tensors = {f"{dtype}{shape}": random(shape, dtype) for shape in SHAPES for dtype in DTYPES}
    path = tmp_path_factory.mktemp("slices") / "model.safetensors"
    path.write_bytes(models.safetensors_bytes(tensors))
    return Small(tensors, path)


def indexes(shape):
    """Basic indexes, some with ends that lie outside the tensor, and some that fit no axis."""
    ends = st.none() | st.integers(-9, 9)
    wild = st.builds(slice, ends, ends, st.none() | st.integers(1, 4)) | st.integers(-9, 9)
    return arrays.basic_indices(shape, allow_newaxis=True) | st.lists(wild, max_size=3).map(tuple)


@settings(max_examples=300)
@given(st.data())
def test_a_slice_is_what_safetensors_and_numpy_give(small, data):
    tensors, path = small
    name = data.draw(st.sampled_from(sorted(tensors)))
    index = data.draw(indexes(tensors[name].shape))
    with preheat.open(path, "pt") as ours, safetensors.safe_open(path, "pt") as theirs:
        ours, theirs = ours.get_slice(name), theirs.get_slice(name)
        assert (ours.get_shape(), ours.get_dtype()) == (theirs.get_shape(), theirs.get_dtype())
        try:
            wanted = np.asarray(tensors[name][index])
        except IndexError:
            with pytest.raises(preheat.UsageError, match="Cannot take"):
                ours[index]
            return
        models.assert_same(ours[index], wanted)
        assert ours[index].is_contiguous()
        with mock.patch.dict(adapter._LINKS, cpu=StreamLink):  # the way to a GPU
            models.assert_same(ours[index], wanted)
        items = index if isinstance(index, tuple) else (index,)
        # torch, and so safetensors, has no negative steps.
        if wanted.size and not any(isinstance(i, slice) and (i.step or 1) < 0 for i in items):
            copy = theirs[index].clone(memory_format=torch.contiguous_format)
            models.assert_same(ours[index], copy)


@pytest.mark.parametrize(
    "index",
    [
        [2, 0, 2],
        (slice(None), [1, 3]),
        (..., [4, 0]),
        ([0, 1], slice(1, 3), [2, 3]),
        (0, slice(None), [1, 2]),
        (slice(None), [0, 1], ..., [1, 2]),
        (slice(1, 3), None, [0, 3], -1),
        (..., torch.arange(20).reshape(4, 5) % 3 == 0),
        [],
        True,
        torch.tensor(True),
        [True, False, True],
        torch.tensor([1, 2]),
        torch.tensor(1),
        slice(np.int64(1), torch.tensor(3)),
    ],
    ids=str,
)
def test_lists_masks_and_tensors_index_as_in_safetensors(small, index):
    name = "BF16(3, 4, 5)"
    with preheat.open(small.path) as ours, safetensors.safe_open(small.path, "pt") as theirs:
        models.assert_same(ours.get_slice(name)[index], theirs.get_slice(name)[index])


@pytest.mark.parametrize("index", ["a", 1.5, slice(0, 2, 0), (..., ...), (0, 0, 0), [9], {}])
def test_a_bad_index_is_refused_by_name(small, index):
    with preheat.open(small.path) as model, pytest.raises(preheat.UsageError, match=r"F32\(5, 6\)"):
        model.get_slice("F32(5, 6)")[index]


@pytest.mark.parametrize("framework", ["np", "mlx"])
def test_other_frameworks(small, framework):
    pytest.importorskip({"np": "numpy"}.get(framework, framework))
    with preheat.open(small.path, framework) as model:
        got = model.get_slice("F32(300, 130)")[10:200:3, 5:]
    models.assert_same(np.array(got), small.tensors["F32(300, 130)"][10:200:3, 5:])


def test_a_quantised_tensor_is_cut_as_bytes(tmp_path):
    files = models.gguf_llama(layers=1)
    name = "blk.0.ffn_up.weight"
    with preheat.open(models.write(files, tmp_path / "model"), "np") as model:
        models.assert_same(model.get_slice(name)[3:9], models.reference(files)[name][3:9])


def test_writing_to_a_slice_changes_nothing_else(small):
    with preheat.open(small.path) as model:
        model.get_slice("F32(300, 130)")[:].zero_()
        models.assert_same(model.get_tensor("F32(300, 130)"), small.tensors["F32(300, 130)"])


@pytest.fixture(scope="module")
def large():
    """Three tensors of four blocks each, in three shards."""
    count = BLOCK_SIZE
    values = np.arange(3 * count, dtype=np.int32).reshape(3, 1024, count // 1024)
    tensors = dict(zip("abc", values, strict=True))
    return tensors, models.checkpoint(tensors, 3)


@pytest.fixture
def served(hub, large):
    hub.add("org/sliced", large[1])
    return large[0]


@pytest.mark.parametrize(
    ("index", "blocks"),
    [
        (slice(256, 512), 1),
        (slice(255, 257), 2),
        (-1, 1),
        (slice(300, None, 600), 2),
        (slice(512, 512), 0),
        ((slice(512, None), slice(0, 8)), 2),
        ((slice(None), slice(0, 1024)), 4),
        ((slice(256, 512), [9, 3]), 1),
    ],
    ids=str,
)
def test_rows_cost_their_blocks_and_columns_the_whole_tensor(hub, served, index, blocks):
    with preheat.open(SOURCE, "np") as model:
        part = model.get_slice("b")
        hub.reset()
        models.assert_same(part[index], served["b"][index])
        assert blocks * BLOCK_SIZE - HEADER <= hub.sent(".safetensors") <= blocks * BLOCK_SIZE
        hub.reset()
        models.assert_same(part[index], served["b"][index])
        assert not hub.requests


def test_a_ranks_slices_are_one_parallel_fetch(hub, served):
    wanted = {"c": slice(256, 512), "a": (slice(256, 512), slice(5, 9)), "b": slice(256, 512)}
    together = threading.Barrier(3, timeout=30)
    rule = hub.fail(faults.call(together.wait), at=BLOCK_SIZE + HEADER, times=3)
    reports = []
    with preheat.open(SOURCE, "np") as model:
        got = model.load_slices(wanted, progress=reports.append)
    assert list(got) == list(wanted)
    models.assert_same(got, {name: served[name][index] for name, index in wanted.items()})
    assert rule.hits == 3
    assert not together.broken
    assert hub.sent(".safetensors") <= 3 * (BLOCK_SIZE + HEADER)
    assert reports[-1].done == reports[-1].total > 0


def test_nothing_is_fetched_for_a_call_with_one_bad_entry(hub, served):
    with preheat.open(SOURCE, "np") as model:
        with pytest.raises(preheat.NotFoundError, match="no tensor 'z'"):
            model.load_slices({"a": slice(None), "z": slice(None)})
        with pytest.raises(preheat.UsageError, match="Cannot take"):
            model.load_slices({"a": slice(None), "b": 5000})
        assert model.load_slices({}) == {}
    assert hub.sent(".safetensors") <= 3 * HEADER


def test_slices_pass_through_a_cache_that_is_too_small(hub, served):
    with preheat.Cache(max_size="2MB").open(SOURCE, "np") as model:
        got = model.load_slices({"a": (..., slice(7, 99)), "c": slice(300, None, 600)})
    models.assert_same(got, {"a": served["a"][:, 7:99], "c": served["c"][300::600]})


RANK = """
import sys, preheat
rank = int(sys.argv[1])
columns = (..., slice(1024 * rank, 1024 * (rank + 1)))
with preheat.open("hf://org/sliced", "np") as model:
    for name in "abc":
        model.info(name)
    print(flush=True)
    input()
    tensors = model.load_slices(dict.fromkeys("abc", columns))
print([int(tensor.sum(dtype="i8")) for tensor in tensors.values()])
"""


def test_ranks_in_separate_processes_share_each_fetch(hub, served):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(n)], **pipes) for n in range(4)]
    try:
        for rank in ranks:
            rank.stdout.readline()
        hub.reset()
        hub.link_rate = 100e6  # so that none is done before the others begin
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        printed = [rank.communicate()[0] for rank in ranks]
    finally:
        for rank in ranks:
            with rank:
                rank.kill()
    for number, text in enumerate(printed):
        parts = [tensor[:, 1024 * number : 1024 * (number + 1)] for tensor in served.values()]
        assert text == f"{[int(part.sum(dtype='i8')) for part in parts]}\n"
    assert hub.sent(".safetensors") <= sum(tensor.nbytes for tensor in served.values())
