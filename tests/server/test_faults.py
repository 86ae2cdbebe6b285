"""Stock clients behind an origin that is slow, down or wrong, and a cache that is too small."""

import os
import socket
import time
from contextlib import ExitStack, suppress

from tests.server.helpers import (
    MIB,
    add,
    download_together,
    end_stalls,
    llama,
    one_file,
    open_stream,
    read_until_cut,
    serve,
    shared_server,
    size_of,
    until,
)
from tests.support import faults

__all__ = ["serve"]
pair, hub, server = shared_server()


def test_three_clients_behind_a_slow_link_that_drops_out(hub, serve, tmp_path):
    repo = add(hub, files := llama(width=128, shards=6) | {"extra.bin": os.urandom(1_000_000)})
    hub.link_rate = 1e6

    def drop_out():
        until(lambda: hub.sent() > 1_000_000)
        hub.down()
        time.sleep(11)  # longer than the clients' time-out
        hub.up()

    assert download_together([serve()] * 3, repo, tmp_path, drop_out) == [files] * 3
    assert hub.sent() < 1.5 * size_of(files)


def test_clients_get_an_error_and_then_the_file_when_one_reply_is_corrupt(hub, server, tmp_path):
    # Large enough that huggingface_hub keeps some of it, and asks for the rest.
    repo = add(hub, files := {"data.bin": os.urandom(28 * MIB)})
    rule = hub.fail(faults.flip(), at=1000)
    hub.fail(faults.stall(), at=27 * MIB, times=None)

    def go_on_once_a_part_is_kept():
        until(lambda: any(path.stat().st_size for path in tmp_path.rglob("*.incomplete")))
        end_stalls(hub)

    first = download_together([server] * 2, repo, tmp_path, go_on_once_a_part_is_kept)
    errors = [result for result in first if result != files]  # one may have come too late for it
    assert {"Delete the partial file" in error for error in errors} == {True}
    assert download_together([server] * 2, repo, tmp_path) == [files] * 2
    assert rule.hits == 1


def test_a_small_file_is_fetched_again_unseen(hub, server):
    url, data = one_file(hub, 50_000)
    hub.fail(faults.flip())
    assert server.get(url).data == data


def test_a_resume_of_sound_bytes_is_a_range(hub, server):
    url, data = one_file(hub, 5 * MIB)
    hub.fail(faults.stall(seconds=1), at=4 * MIB + 1)
    with open_stream(server, url) as reply:
        assert reply.read(MIB) == data[:MIB]
    resumed = server.get(url, headers={"Range": f"bytes={MIB}-"})
    assert (resumed.status, resumed.data == data[MIB:]) == (206, True)


def test_a_file_that_is_always_wrong_is_an_error(hub, server):
    url, _ = one_file(hub, 50_000)
    hub.fail(faults.flip(), times=None)
    for _ in range(2):
        reply = server.get(url)
        assert (reply.status, "SHA-256" in reply.json()["error"]) == (502, True)
    assert hub.sent(".bin") == 3 * 50_000


def test_with_the_origin_down_it_serves_what_it_has(hub, serve):
    server, repo = serve(), add(hub, files := llama(shards=2))
    *cached, absent = sorted(files, key=lambda path: "00002-of" in path)
    for path in cached:
        server.get(f"/{repo}/resolve/main/{path}")
    assert server.stop() == 0
    hub.down()
    try:
        server.start()
        assert len(server.get(f"/api/models/{repo}/tree/main").json()) == len(files)
        for path in cached:
            assert server.get(f"/{repo}/resolve/main/{path}").data == files[path]
        assert server.get(f"/{repo}/resolve/main/{absent}").status == 502
        assert server.get("/api/models/org/never-seen").status == 502
    finally:
        hub.up()


def test_a_damaged_cached_file_is_fetched_again(hub, server):
    url, data = one_file(hub, 123_457)
    assert server.get(url).data == data
    until(lambda: not server.metric("preheat_transfers"))
    [path] = [p for p in server.cache.glob("files/*.data") if p.stat().st_size == len(data)]
    with path.open("r+b") as file:
        file.write(b"damage")
    os.utime(path, (1, 1))
    assert server.get(url).data == data


def test_a_waiting_reader_comes_before_read_ahead(hub, serve):
    server, (large, _), (small, data) = serve(), one_file(hub, 40 * MIB), one_file(hub, 1000)
    stalled = []

    def stall_all_but_the_start(request, reply):  # requests reach the hub in any order
        if reply.start:
            stalled.append(reply.start)
            faults.stall(0)(request, reply)

    hub.fail(stall_all_but_the_start, times=None, path=large.replace("main", "*"))
    with open_stream(server, large) as reply:
        reply.read(1)
    until(lambda: len(stalled) >= 4)
    before = len(stalled)
    assert server.get(small).data == data
    assert len(stalled) <= before + 2, "it had to wait for the read-ahead to time out"


def test_the_budget_holds_and_what_does_not_fit_passes_through(hub, serve):
    server = serve(PREHEAT_MAX_SIZE="7MB")
    small = [one_file(hub, 3_000_000) for _ in range(3)]
    for url, data in small:
        assert server.get(url).data == data
    assert server.metric("preheat_evictions_total") >= 1
    assert server.metric("preheat_evicted_bytes_total") >= 3_000_000

    repo = add(hub, files := llama(width=512))
    url, data = f"/{repo}/resolve/main/model.safetensors", files["model.safetensors"]
    assert server.get(url).data == data
    assert hub.sent(".safetensors") < 1.05 * len(data)
    resumed = server.get(url, headers={"Range": "bytes=30000000-"})
    assert (resumed.status, resumed.data == data[30_000_000:]) == (206, True)
    query = {"source": f"hf://{repo}", "path": "model.safetensors"}
    assert server.get("/v1/file", fields=query).data == data
    assert server.get(small[-1][0]).headers["X-Preheat-Cache"] == "hit"
    assert server.metric("preheat_cache_size_bytes") <= server.metric("preheat_cache_max_bytes")

    rule = hub.fail(faults.flip(), at=1_000_000)
    assert (server.get(url).data == data, rule.hits) == (True, 1)


def test_limit_rate(hub, serve):
    server, (url, data) = serve("--limit-rate", "1MB"), one_file(hub, 1_000_000)
    began = time.monotonic()
    assert server.get(url).data == data
    assert time.monotonic() - began > 0.9


def test_idle_and_slow_clients_starve_no_one(hub, server):
    url, data = one_file(hub, 20 * MIB)
    with ExitStack() as stack:
        for number in range(90):
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            request = f"GET {url} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
            sock.sendall((b"", request[:20], request)[number % 3])
        for _ in ("cold", "warm"):
            assert server.get(url).data == data


def test_it_drains_on_sigterm(hub, serve):
    server, (url, data) = serve(), one_file(hub, 30 * MIB)
    reply = open_stream(server, url)
    got = reply.read(1000)
    server.process.terminate()

    def refuses():
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", server.port))

    until(refuses)
    assert got + reply.read() == data
    assert server.process.wait(60) == 0


def test_stalled_and_idle_clients_are_dropped_and_a_slow_one_is_not(hub, serve):
    server = serve(limits={"sender._STALL": 2.5, "app._IDLE": 2.5, "app._TICK": 0.1})
    url, data = one_file(hub, 40 * MIB)
    assert server.get(url).data == data
    with ExitStack() as stack:
        address = "127.0.0.1", server.port
        idle, halting = (stack.enter_context(socket.create_connection(address, 60)) for _ in "12")
        halting.sendall(b"GET / HTTP/1.1\r\n")
        stalled, slow = open_stream(server, url), open_stream(server, url)
        got = slow.read(12 * MIB)  # fast at first, and then slow for longer than the limit
        for _ in range(40):
            got += slow.read(100_000)
            time.sleep(0.1)
        assert got + slow.read() == data
        until(lambda: server.metric("preheat_requests_total") == 3)
        assert len(read_until_cut(stalled)) < len(data)
        for sock in (idle, halting):
            with suppress(ConnectionResetError):
                assert sock.recv(1) == b""
