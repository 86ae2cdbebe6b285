import pytest

from preheat._cache.following import SourceWatch, follower, rewrites
from tests.follow.helpers import Waiting


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(rewrites, "_REST", 0.05)
    monkeypatch.setattr(rewrites, "_REST_OUT_OF_ORDER", 0.05)
    monkeypatch.setattr(follower, "_FIRST_RETRY", 0.01)


@pytest.fixture
def looks(monkeypatch):
    """For each look at a source, whether it was final: the files were not just resting."""
    made, look = [], SourceWatch.look

    def counted(watch):
        try:
            return look(watch)
        finally:
            made.append(not 0 < watch.rest_needed < 1e9)

    monkeypatch.setattr(SourceWatch, "look", counted)
    return made


@pytest.fixture
def waiting(looks):
    """`waiting(follower)` starts its next step."""
    followers = []
    yield lambda follower: followers.append(follower) or Waiting(follower, looks)
    for each in followers:
        each.cancel()
