import pytest

from preheat._cache.following import SourceWatch, follower
from tests.follow.helpers import Waiting


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(follower, "_FIRST_RETRY", 0.01)


@pytest.fixture
def looks(monkeypatch):
    """The watch of each look at a source that has ended."""
    made, look = [], SourceWatch.look

    def counted(watch):
        try:
            return look(watch)
        finally:
            made.append(watch)

    monkeypatch.setattr(SourceWatch, "look", counted)
    return made


@pytest.fixture
def waiting(looks):
    """`waiting(follower)` starts its next step."""
    followers = []
    yield lambda follower: followers.append(follower) or Waiting(follower, looks)
    for each in followers:
        each.cancel()
