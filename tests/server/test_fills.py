"""Fills that no reader waits for."""

import os
import sys

from tests.server.helpers import MIB, one_file, open_stream, serve, until
from tests.support import faults

__all__ = ["serve"]
SLOW_HASH = """
import time
from preheat._transfer import FileHashes
update = FileHashes.update
FileHashes.update = lambda *given: (time.sleep(1), update(*given))
"""
HASTY = {"fetches.LINGER": 0.3, "app._TICK": 0.05}


def test_a_download_stops_after_its_last_reader_has_left(hub, serve):
    server, (url, data) = serve(limits=HASTY), one_file(hub, 9 * MIB)
    hub.fail(faults.stall(), at=8 * MIB + 1)
    with open_stream(server, url) as reply:
        reply.read(1)
    until(lambda: not server.metric("preheat_transfers"), 10)  # before the stall times out
    assert server.get(url).data == data


def test_a_hash_goes_on_without_a_reader(hub, serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_HASH)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    server, (url, data) = serve(limits=HASTY, PYTHONPATH=path), one_file(hub, 33 * MIB)
    query = {"source": "hf:/" + url.partition("/resolve")[0], "path": "data.bin"}
    assert server.get("/v1/file", fields=query, headers={"Range": "bytes=1-"}).data == data[1:]

    def levels():
        return {block[3] for block in server.get("/v1/manifest", fields=query).json()["blocks"]}

    until(lambda: levels() == {1})
