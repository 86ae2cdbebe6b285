import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support import namespace, tools

PYTHON = os.environ.get("ENGINES_PYTHON")
ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CACHE_ROOT": str(tools.TOOLS / "vllm" / "cache"),
    "DO_NOT_TRACK": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # or each start compiles all of vLLM again
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_DISABLE_XET": "1",
    "PYTHONPATH": str(Path(__file__).parent),
}


@pytest.fixture(scope="session")
def programs():
    """The folder of the programs in vLLM's environment."""
    if not PYTHON:
        pytest.skip("scripts/check-vllm runs this")
    assert namespace.is_inside()
    return Path(PYTHON).parent


@pytest.fixture(scope="session")
def results_of(programs):
    """`results_of(module, *arguments)` runs a module of this folder in that environment."""

    def results_of(module, *arguments):
        env = os.environ | ENV | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        command = [programs / "python", "-m", module, *arguments]
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
        print(done.stdout)
        assert done.returncode == 0
        return json.loads(done.stdout.rpartition("\nresults:")[2].splitlines()[0])

    return results_of
