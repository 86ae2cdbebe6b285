"""test_home_cluster.py follows docs/guides/home-cluster.md, and so on. See `reader`."""

import pytest

from tests.guides.reader import Reader
from tests.integrations.common import SMOL, tokenizer_files
from tests.support import models
from tests.support.bridge import Bridge


def page_of(test_file):
    name = test_file.stem.removeprefix("test_").replace("_", "-")
    return "README.md" if name == "readme" else f"docs/guides/{name}.md"


@pytest.fixture
def reader(request, hub, tmp_path):
    """The stand-in hub is on its LAN."""
    with Bridge() as lan:
        reader = Reader(page_of(request.path), lan, tmp_path)
        reader.env["HF_ENDPOINT"] = lan.host().serve(hub.url)
        yield reader


@pytest.fixture
def smol(hub):
    """The files of a tiny model, which the hub has under the name that the pages use."""
    hub.add(
        SMOL,
        files := models.llama(layers=30, width=32, tied=True, dtype="BF16") | tokenizer_files(),
    )
    return files


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    result = yield
    if reader := pyfuncitem.funcargs.get("reader"):
        assert not reader.left, f"nothing runs this block:\n{reader.left[0].text}"
    return result
