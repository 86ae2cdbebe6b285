import pytest

from tests.origins.helpers import Tiny


@pytest.fixture
def tiny():
    """`tiny(answer)` starts a `Tiny` server."""
    started = []

    def start(answer, tls=None):
        started.append(Tiny(answer, tls))
        return started[-1]

    yield start
    for server in started:
        server.close()
