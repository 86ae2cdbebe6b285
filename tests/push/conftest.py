import itertools

import pytest

from preheat._origins import bucket_upload
from tests.conftest import set_env
from tests.files.conftest import run  # noqa: F401
from tests.push.helpers import WRITE_TOKEN
from tests.server.helpers import serve  # noqa: F401
from tests.support.preheat_server import PreheatServer

_names = itertools.count()


@pytest.fixture(scope="session")
def _push_server(tmp_path_factory):
    env = {"PREHEAT_WRITE_TOKEN": WRITE_TOKEN}
    with PreheatServer(tmp_path_factory.mktemp("push"), env=env) as server:
        yield server
    assert "Traceback" not in server.log, server.log


@pytest.fixture
def server(_push_server, _isolated, monkeypatch):
    set_env(monkeypatch, {"PREHEAT_SERVERS": _push_server.url, "PREHEAT_WRITE_TOKEN": WRITE_TOKEN})
    return _push_server


@pytest.fixture
def name(server):
    """One that nothing has been pushed to."""
    return f"preheat://team/policy{next(_names)}"


@pytest.fixture
def dest(request, tmp_path):
    """Parametrize it with `server`, `folder`, `minio`, `gcs` or `azure`."""
    if request.param == "server":
        return request.getfixturevalue("name")
    if request.param == "folder":
        return str(tmp_path / "policy")
    return f"{request.getfixturevalue(request.param).url}/models/policy"


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(bucket_upload, "PART_SIZE", 5 << 20)
