"""Each framework's tensors beside those of the safetensors package."""

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch

from preheat._errors import FrameworkError
from preheat._frameworks import get_framework
from preheat._frameworks.base import WIDTHS
from preheat._frameworks.numpy import NATIVE
from tests.frameworks.common import bytes_of, framework_named, info, random_bytes, write

DTYPES = sorted(WIDTHS.keys() - {"F6_E2M3", "F6_E3M2"})


def both(framework, oracle, dtype, folder):
    wanted = info(dtype, [4, 64])
    data = random_bytes(wanted.size, dtype)
    [ours] = framework.tensors(memoryview(bytearray(data)), 0, [wanted])
    return ours, oracle.load_file(write(folder / f"{dtype}.safetensors", wanted, data))["t"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch(dtype, tmp_path):
    framework = get_framework("torch")
    ours, theirs = both(framework, safetensors.torch, dtype, tmp_path)
    assert (ours.dtype, ours.shape, ours.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
    assert bytes_of(framework, ours) == bytes_of(framework, theirs)


@pytest.mark.parametrize("dtype", NATIVE)
def test_numpy(dtype, tmp_path):
    ours, theirs = both(get_framework("numpy"), safetensors.numpy, dtype, tmp_path)
    assert (ours.dtype, ours.shape, ours.tobytes()) == (
        theirs.dtype,
        theirs.shape,
        theirs.tobytes(),
    )
    assert ours.flags.writeable


@pytest.mark.parametrize("dtype", sorted({*DTYPES} - {*NATIVE, "F4"}))
def test_the_floats_that_numpy_lacks_have_torchs_values(dtype, tmp_path):
    ours, theirs = both(get_framework("numpy"), safetensors.torch, dtype, tmp_path)
    np.testing.assert_array_equal(ours.astype("f4"), theirs.float().numpy())


@pytest.mark.parametrize("name", ["mlx", "tinygrad"])
def test_other_frameworks_have_the_same_dtypes_as_their_own_loaders(name, tmp_path):
    framework = framework_named(name)
    if name == "mlx":
        from mlx.core import load
    else:
        from tinygrad.nn.state import safe_load as load
    for dtype in sorted({*NATIVE, "BF16"} - {"C64", "F64"}):
        ours, _ = both(framework, safetensors.torch, dtype, tmp_path)
        assert ours.dtype == load(str(tmp_path / f"{dtype}.safetensors"))["t"].dtype


def test_numpy_unpacks_f4_low_bits_first():
    [array] = get_framework("numpy").tensors(
        memoryview(bytearray([0x21, 0xF7, 0x0A])), 0, [info("F4", [2, 3])]
    )
    assert array.astype("f4").tolist() == [[0.5, 1, 6], [-6, -1, 0]]


def test_torch_refuses_f4_rows_of_odd_length():
    with pytest.raises(FrameworkError, match=r"'t' is F4 with shape \[2, 3\]"):
        get_framework("torch").check([info("F4", [2, 3])])
