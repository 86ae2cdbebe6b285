import pytest

from preheat._manifest import BLOCK_SIZE
from preheat._transfer import host_queue


@pytest.fixture
def short_requests(monkeypatch):
    """Requests grow with the rate. With this they do not, so a held reply holds no other block."""
    monkeypatch.setattr(host_queue, "_LARGEST_REQUEST", BLOCK_SIZE)
