"""A server's readers do not wait for its disk. What promises to have kept something does."""

import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import preheat
from tests.server.helpers import (
    MIB,
    add,
    download_together,
    end_stalls,
    llama,
    one_file,
    open_stream,
    until,
)
from tests.server.test_api import call, stage
from tests.support import faults, slow_disk
from tests.support.models import assert_same, reference
from tests.support.preheat_server import PreheatServer

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="it needs Linux")

# Writes of weights wait for a file `writes`, and syncs of what was sent for a file `syncs`.
HELD = """
import os, threading, time
from preheat._system import disk as system

def wait_for(name):
    while not os.path.exists(os.path.join(os.environ["GATES"], name)):
        time.sleep(0.02)

def sync_path(path, real=system.sync_path):
    if "/records/sent" in str(path):
        open(os.path.join(os.environ["GATES"], "syncing"), "w").close()
        wait_for("syncs")
    real(path)

system.sync_path = sync_path
threading.Thread(target=lambda: (wait_for("writes"), disk.open.set()), daemon=True).start()
"""


@pytest.fixture
def serve(tmp_path):
    def start(*flags):
        env = {"GATES": tmp_path, "PREHEAT_WRITE_TOKEN": "write"}
        prelude = slow_disk.PRELUDE + HELD
        return stack.enter_context(
            PreheatServer(tmp_path / "server", *flags, env=env, prelude=prelude)
        )

    with ExitStack() as stack:
        yield start


def is_stored(server):
    return [model.complete for model in preheat.Cache(server.cache).list()] == [True]


def test_readers_finish_before_the_disk_and_sigterm_after_it(hub, serve, tmp_path):
    server, repo = serve(), add(hub, files := llama(width=512, shards=2))
    client = preheat.Cache(servers=server.url)
    assert client.load(repo, framework="numpy", layers=0)
    assert download_together([server], repo, tmp_path) == [files]
    assert_same(client.load(repo, framework="numpy"), reference(files))
    assert hub.sent(".safetensors") < 1.05 * sum(map(len, files.values()))
    assert not is_stored(server)
    assert [model["complete"] for model in server.get("/v1/models").json()["models"]] == [True]

    server.process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        server.process.wait(2)
    (tmp_path / "writes").touch()
    assert (server.process.wait(60), "Traceback" in server.log) == (0, False)
    kept = preheat.Cache(server.cache, offline=True)
    assert_same(kept.load(repo, framework="numpy"), reference(files))


@pytest.mark.parametrize("first", ["the note", "the hash"])
def test_a_block_goes_out_once_it_is_noted_or_confirmed(hub, serve, tmp_path, first):
    server, (url, data) = serve(), one_file(hub, 9 * MIB)
    hub.fail(faults.stall(), at=len(data) - 1, times=None)
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(open_stream, server, url)
        until((tmp_path / "syncing").exists)
        with pytest.raises(TimeoutError):
            asked.result(0.3)
        if first == "the note":
            (tmp_path / "syncs").touch()
        else:
            end_stalls(hub)
        with asked.result() as reply:
            start = reply.read(MIB)
            end_stalls(hub)
            assert (start + reply.read() == data) is True


def test_a_hash_is_learnt_of_unstored_bytes_and_is_lost_with_them(hub, serve, tmp_path):
    files = llama(width=256)
    data = files["model.safetensors"]
    server = serve("--alias", f"acme={hub.plain_url(add(hub, files)).removesuffix('files')}")
    url = "/acme/files/resolve/main/model.safetensors"

    def has_its_hash(sent):
        digest = hashlib.sha256(sent).hexdigest()
        return server.request("HEAD", url).headers["ETag"] == f'"{digest}"'

    hub.fail(faults.flip(), at=len(data) - 9, path="*.safetensors")
    wrong = server.get(url).data
    assert wrong != data
    until(lambda: has_its_hash(wrong))
    asked = {"source": "preheat://acme/files", "path": "model.safetensors"}
    manifest = call(server, "GET", "manifest", **asked).json()
    assert sum(size for _, size, *_ in manifest["blocks"]) == len(data)
    server.kill()
    server.start()
    assert (server.get(url).data == data) is True
    until(lambda: has_its_hash(data))


def test_a_preload_and_an_upload_wait_for_the_disk(hub, serve, tmp_path):
    server, repo = serve(), add(hub, files := llama(width=256))
    assert download_together([server], repo, tmp_path) == [files]
    job = call(server, "POST", "preloads", json={"source": f"hf://{repo}"}).json()["id"]
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(stage, server, {"model.safetensors": files["model.safetensors"]})
        try:
            with pytest.raises(TimeoutError):
                upload.result(1)
            assert call(server, "GET", f"preloads/{job}").json()["state"] == "running"
        finally:
            (tmp_path / "writes").touch()
        assert upload.result()
    until(lambda: call(server, "GET", f"preloads/{job}").json()["state"] == "done")
    server.kill()
    assert is_stored(server)
