"""llama-server, which scripts/tools does not build: set LLAMA_SERVER to one that has RPC."""

import json
import os
import sys
import urllib.request

import pytest

from tests.support.scene import until
from tests.support.servers import Daemon

SERVER = os.environ.get("LLAMA_SERVER")
pytestmark = pytest.mark.skipif(not SERVER, reason="LLAMA_SERVER is not set")
BYTE_TOKENS = range(259)  # the server refuses to answer with text that is not UTF-8


class Server(Daemon):
    def __init__(self, folder, *arguments, before=()):
        super().__init__(folder)
        own = ["--host", "127.0.0.1", "--port", self.port, "--offline", "-c", 256, "-t", 1]
        self.launch([*before, SERVER, *own, *arguments])

    def ask(self, path, **body):
        data = json.dumps(body).encode() if body else None
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{path}", data) as reply:
            return json.load(reply)

    def is_ready(self):
        try:
            return bool(self.ask("/health"))
        except OSError as error:
            getattr(error, "close", bool)()
            return False

    def tokens(self):
        greedy = {"n_predict": 10, "temperature": 0, "return_tokens": True}
        bias = [[token, False] for token in BYTE_TOKENS]
        return self.ask("/completion", prompt="a", logit_bias=bias, **greedy)["tokens"]


def test_a_server_with_a_draft_model_sleeps_and_loads_again(models, model, workers, tmp_path):
    with Server(tmp_path / "stock", "-m", model) as stock:
        tokens = stock.tokens()
    assert len(tokens) == 10
    rpc = ",".join(worker.address for worker in workers)
    run = [sys.executable, "-m", "preheat", "llama", "run", model, "--rpc", rpc, "--"]
    draft = ["-md", models(seed=1), "--spec-type", "draft-simple"]
    with Server(tmp_path / "relayed", *draft, "--sleep-idle-seconds", 1, before=run) as server:
        assert server.tokens() == tokens
        assert server.ask("/v1/models")["data"][0]["id"] == "model.gguf"
        until(lambda: server.ask("/props")["is_sleeping"])
        assert server.tokens() == tokens
