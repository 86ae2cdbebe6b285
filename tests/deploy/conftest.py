import pytest

from tests.deploy.node import Node


@pytest.fixture
def node(tmp_path, hub):
    node = Node(tmp_path, {"HF_ENDPOINT": hub.url})
    yield node
    node.close()
