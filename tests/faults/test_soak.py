"""A short soak. `python -m tests.faults.soak` is the whole."""

import sys

import pytest

import preheat
from tests.faults.soak import COVERED, soak
from tests.faults.soak_processes import Usage
from tests.support import faults
from tests.support.preheat_server import PreheatServer
from tests.support.scene import MB, add, stack, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.mark.timeout(400)
def test_a_short_soak(hub, tmp_path):
    counts = soak(hub, tmp_path, loads=64, seed=1, clients=4)
    assert counts["right"] >= 64
    assert not [what for what in COVERED if not counts[what]]


@pytest.mark.filterwarnings("ignore::preheat.PreheatWarning")
def test_an_idle_server_holds_no_file_and_no_window(hub, tmp_path):
    kept, passing = add(hub, stack(2)), add(hub, stack(4, seed=1), "org/large")
    hub.fail(faults.status(404), path="model.safetensors", at=MB + MB // 2)
    with PreheatServer(tmp_path / "server", env={"PREHEAT_MAX_SIZE": 3 * MB}) as server:
        for source in (kept, passing):
            preheat.Cache(servers=server.url).load(source, framework="numpy")
        assert server.metric("preheat_origin_bytes_total") > 4 * MB
        until(lambda: not Usage.of(server.process).cached)
