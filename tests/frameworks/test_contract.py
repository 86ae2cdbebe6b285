"""What every framework does."""

import concurrent.futures
import gc
import mmap
import subprocess
import sys
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from preheat._errors import FormatError, FrameworkError, UsageError
from preheat._frameworks import check_installed, get_framework
from preheat._frameworks.base import WIDTHS
from preheat._manifest import TensorInfo
from tests.frameworks.common import address_of, bytes_of, framework_named, info, random_bytes

FLOAT8 = {"F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"}
LACKS = {"numpy": set(), "torch": set(), "mlx": {*FLOAT8, "F4"}}
LACKS["tinygrad"] = {"C64", "F8_E8M0", "F4"}
shares_memory = pytest.mark.parametrize("framework", ["numpy", "torch", "tinygrad"], indirect=True)


@pytest.fixture(params=LACKS)
def framework(request):
    return framework_named(request.param)


def mapped(data):
    mapping = mmap.mmap(-1, len(data), flags=mmap.MAP_PRIVATE)
    mapping[:] = data
    return mapping


def test_dtypes(framework):
    assert set(framework.dtypes) == WIDTHS.keys() - LACKS[framework.name] - {"F6_E2M3", "F6_E3M2"}


@given(data=st.data())
def test_any_tensors_at_any_offsets_keep_their_bits(framework, data):
    base = data.draw(st.integers(0, 1 << 40))
    buffer, infos, expected = bytearray(), [], []
    for seed in range(data.draw(st.integers(0, 4))):
        buffer += bytes(data.draw(st.integers(0, 9)))
        dtype = data.draw(st.sampled_from(sorted(framework.dtypes.keys() - {"F4"})))
        shape = data.draw(st.lists(st.integers(0, 4), max_size=4))
        infos.append(info(dtype, shape, base + len(buffer)))
        expected.append(random_bytes(infos[-1].size, dtype, seed))
        buffer += expected[-1]
    framework.check(infos)
    tensors = framework.tensors(memoryview(buffer), base, infos)
    assert [bytes_of(framework, tensor) for tensor in tensors] == expected
    assert [tuple(tensor.shape) for tensor in tensors] == [each.shape for each in infos]
    if framework.name != "numpy":
        assert [each.dtype for each in tensors] == [framework.dtypes[each.dtype] for each in infos]


@shares_memory
@pytest.mark.parametrize("skew", [0, 1, 4, 8])
def test_only_tensors_that_are_not_aligned_are_copied(framework, skew):
    buffer = memoryview(mapped(random_bytes(4096)))[skew:]
    start = np.frombuffer(buffer, np.uint8).ctypes.data
    infos = [info(dtype, [4], at) for dtype in ("U8", "F16", "F32", "I64") for at in (0, 3, 24, 64)]
    for each, tensor in zip(infos, framework.tensors(buffer, 0, infos), strict=True):
        width = max(WIDTHS[each.dtype], framework.alignment)
        address = address_of(framework, tensor)
        assert address % width == 0
        assert (address == start + each.offset) == ((start + each.offset) % width == 0)


@shares_memory
def test_the_mapping_lives_as_long_as_its_tensors(framework):
    mapping = mapped(np.arange(8, dtype="f4").tobytes())
    alive = weakref.ref(mapping)
    with memoryview(mapping) as buffer:
        part = framework.tensors(buffer, 0, [info("F32", [2, 4])])[0][1]
    with pytest.raises(BufferError):
        mapping.close()
    del mapping, buffer
    gc.collect()
    assert part.tolist() == [4, 5, 6, 7]
    del part
    gc.collect()
    assert alive() is None


def test_holes_are_not_touched(framework, tmp_path):
    # A mapped page past a file's end kills the process that touches it.
    script = f"""
import copy, mmap, pickle, sys
from preheat._frameworks import get_framework
from preheat._manifest import TensorInfo
with open(sys.argv[1], "w+b") as file:
    file.truncate(4 * mmap.PAGESIZE)
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    file.truncate(mmap.PAGESIZE)
infos = [TensorInfo("t", "I32", (1, 2), at, 8) for at in (0, mmap.PAGESIZE - 9, mmap.PAGESIZE - 8)]
tensors = get_framework({framework.name!r}).tensors(memoryview(mapping), 0, infos)
pickle.dumps(tensors)
print([tensor.tolist() for tensor in copy.deepcopy(tensors)])
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "file"], text=True)
    assert output.strip() == str([[[0, 0]]] * 3)


def test_an_empty_tensor_may_lie_outside_an_empty_buffer(framework):
    infos = [info("BF16", [0, 4], 5), info("F32", [0], 999)]
    tensors = framework.tensors(memoryview(bytearray()), 100, infos)
    assert [tuple(tensor.shape) for tensor in tensors] == [(0, 4), (0,)]


@pytest.mark.parametrize("shape", [(0, 1 << 31), (1 << 31,)])
def test_an_axis_that_is_too_long_for_mlx_is_refused_by_name(shape):
    buffer = memoryview(mmap.mmap(-1, 1 << 31, flags=mmap.MAP_PRIVATE))  # never touched
    with pytest.raises(FrameworkError, match=r"'t' has the shape .* on an axis"):
        framework_named("mlx").tensors(buffer, 0, [info("U8", shape)])


@pytest.mark.parametrize("offset", [96, 104])
def test_a_tensor_outside_the_buffer_is_refused(framework, offset):
    with pytest.raises(FormatError, match="outside"):
        framework.tensors(memoryview(bytearray(8)), 100, [info("F32", [2], offset)])


@pytest.mark.parametrize(
    ("shape", "size", "expected"),
    [((2, 3, 32), 108, (2, 3, 18)), ((64,), 36, (36,)), ((0, 32), 0, (0, 0))],
)
def test_quantised_tensors_are_rows_of_bytes(framework, shape, size, expected):
    raw, data = TensorInfo("q", "Q4_0", shape, 0, size, raw=True), random_bytes(size)
    framework.check([raw])
    [tensor] = framework.tensors(memoryview(bytearray(data)), 0, [raw])
    assert (tuple(tensor.shape), bytes_of(framework, tensor)) == (expected, data)


@pytest.mark.parametrize(("dtype", "why"), [("F6_E2M3", "lacks"), ("F3", "does not know")])
def test_a_dtype_that_is_not_there_is_refused_by_name(framework, dtype, why):
    infos = [info("F32", [1]), TensorInfo("odd.weight", dtype, (4,), 4, 3)]
    with pytest.raises(FrameworkError, match=f"'odd.weight' has dtype '{dtype}'.*{why}"):
        framework.check(iter(infos))
    with pytest.raises(FrameworkError, match=r"odd\.weight"):
        framework.tensors(memoryview(bytearray(8)), 0, infos)


@pytest.mark.parametrize("shape", [(), (0, 4), (2, 3)])
@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_from_array(framework, shape, kind):
    wanted = info("BF16", shape, offset=12345)
    data = random_bytes(wanted.size + 1)
    tensor = framework.from_array(np.frombuffer(kind(data), np.uint8)[1:], wanted)
    assert (tuple(tensor.shape), bytes_of(framework, tensor)) == (shape, data[1:])


@pytest.mark.parametrize("size", [6, 10])
def test_from_array_refuses_the_wrong_number_of_bytes(framework, size):
    with pytest.raises(FormatError, match=f"{size} bytes"):
        framework.from_array(np.zeros(size, np.uint8), info("F16", [2, 2]))


def test_a_tensor_made_in_another_thread_can_be_computed_with(framework):
    # Before version 15, the clang that tinygrad compiles with has no bfloat16.
    dtype, pair = ("F16", "003e00c0") if framework.name == "tinygrad" else ("BF16", "c03f00c0")
    buffer = memoryview(bytearray.fromhex("00" + pair * 32))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        [tensor] = pool.submit(framework.tensors, buffer, 0, [info(dtype, [64], 1)]).result()
    assert (tensor + tensor).tolist() == [3, -4] * 32


@pytest.mark.parametrize("device", ["abacus", "", 1.5])
def test_a_wrong_device(framework, device):
    with pytest.raises(FrameworkError, match=r"device.*'cpu'"):
        get_framework(framework.name, device)


@pytest.mark.parametrize(
    ("alias", "name"), [("pt", "torch"), ("PyTorch", "torch"), ("np", "numpy")]
)
def test_aliases(alias, name):
    assert get_framework(alias).name == name


@pytest.mark.parametrize("call", [get_framework, check_installed])
@pytest.mark.parametrize("name", ["jax", "", None, ["torch"]])
def test_an_unknown_framework(call, name):
    with pytest.raises(UsageError, match="'torch', 'numpy', 'mlx' or 'tinygrad'"):
        call(name)


@pytest.mark.parametrize("call", [get_framework, check_installed])
@pytest.mark.parametrize("name", ["torch", "mlx", "tinygrad"])
def test_a_framework_that_is_not_installed_names_its_extra(call, name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(FrameworkError, match=rf"preheat\[{name}\]"):
        call(name)


def test_nothing_heavy_is_imported_until_it_is_needed():
    script = """
import sys
from preheat._frameworks import check_installed, get_framework
from preheat._manifest import TensorInfo
check_installed("pt")
print({"torch", "numpy"} & sys.modules.keys())
get_framework("np").tensors(memoryview(bytearray(4)), 0, [TensorInfo("t", "F32", (), 0, 4)])
print({"torch", "ml_dtypes"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\nset()\n"
