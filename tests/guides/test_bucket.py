"""Under scripts/check-vllm, this runs the real vLLM and the real model too."""

import pytest

from tests.engines.conftest import ENV, PYTHON
from tests.integrations.common import SMOL
from tests.support import models, servers

ON_A_SMALL_CPU = "--enforce-eager --max-model-len 64 --kv-cache-memory-bytes 67108864"


@pytest.mark.timeout(900)
def test_the_guide(reader, hub, smol, minio_server, real_model):
    if PYTHON:
        hub.add(SMOL, smol := models.read(real_model(SMOL)))
    bucket = servers.Bucket(minio_server, "models")
    reader.env |= bucket.env | {"AWS_ENDPOINT_URL": reader.lan.host().serve(minio_server.url)}

    reader.install(reader.next("pip install"))
    pinned = reader.machine("laptop").run(reader.next("preheat push")).splitlines()[-1]
    stored = bucket.get(f"smol/revisions/{pinned.partition('@')[2]}/model.safetensors")
    assert stored == smol["model.safetensors"]
    hub.down()
    reader.env |= ENV
    node = reader.machine("node")
    assert pinned in node.run(reader.next("preheat inspect"))

    if not PYTHON:
        for words in ("vllm serve", "curl"):
            reader.pass_over(words, because="scripts/check-vllm runs it")
        return
    node.run(f'PATH="$(dirname {PYTHON}):$PATH"')
    reader.own_words["--load-format"] = f"{ON_A_SMALL_CPU} --load-format"
    node.start(reader.next("vllm serve"))
    node.wait_for(lambda: "Application startup complete" in node.printed, 800)
    node.another().run(reader.next("curl"))
