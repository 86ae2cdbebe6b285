"""The package as a user installs it."""

import subprocess
import sys
import zipfile
from importlib import metadata

import preheat
from tests.support import docs
from tests.support.scene import SOURCE, add, assert_loaded, stack, start_load


def test_the_wheel_has_every_file_of_the_package(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=docs.ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (docs.ROOT / "src").rglob("*.*") if "__pycache__" not in path.parts)
    assert packed == {path.relative_to(docs.ROOT / "src").as_posix() for path in files}
    assert wheel.name == f"preheat-{preheat.__version__}-py3-none-any.whl"
    assert metadata.version("preheat") == preheat.__version__


def test_it_loads_and_helps_with_no_extra_installed(hub):
    add(hub, stack(2, 100))
    extras = "torch transformers mlx tinygrad aiohttp prometheus_client fnv_c ray safetensors"
    before = f"""
import sys
sys.modules.update(dict.fromkeys({extras.split()!r}))
import preheat._cli
preheat._cli.build(list(preheat._cli.COMMANDS))
preheat.Pool
"""
    assert_loaded(start_load(SOURCE, before=before), stack(2, 100))
