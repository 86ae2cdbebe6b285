"""Files that the budget has no room for, and so pass through memory."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from tests.server.helpers import (
    MIB,
    one_file,
    open_stream,
    serve,
    until,
)
from tests.support import faults

__all__ = ["serve"]


def hold_blocks(hub):
    """Until the event is set, the hub answers only for a few bytes. The list has the others."""
    held, go = [], threading.Event()

    def fault(request, reply):
        if len(reply.body) > 1000:
            held.append(request)
            go.wait(60)

    hub.fail(fault, times=None)
    return held, go


def test_readers_past_the_cap_wait_their_turn(hub, serve):
    limits = {"fetches._LARGE_WINDOWS": 0, "fetches._MOST_WINDOWS": 2}
    server = serve(limits=limits, PREHEAT_MAX_SIZE="1MB")
    (url, data), (small, little) = one_file(hub, 9 * MIB), one_file(hub, 1000)
    assert server.get(small).data == little
    (blocks, go), address = hold_blocks(hub), ("127.0.0.1", server.port)
    request = f"GET {url} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    with ExitStack() as stack:
        stack.callback(go.set)
        leavers = [stack.enter_context(socket.create_connection(address)) for _ in range(3)]
        for leaver in leavers:  # two have room, and one is in the line
            leaver.sendall(request)
        until(lambda: len(blocks) >= 2)
        pool = stack.enter_context(ThreadPoolExecutor())
        others = [pool.submit(server.get, url) for _ in range(3)]
        assert server.get(small).data == little
        assert len(blocks) == 2
        for leaver in leavers:
            leaver.close()
        go.set()
        assert [it.result().data == data for it in others] == [True] * 3


def test_thirty_stalled_readers_leave_another_its_parallel_requests(hub, serve):
    server = serve(limits={"fetches._STALLED": 0.2, "sender._STALL": 600}, PREHEAT_MAX_SIZE="1MB")
    (url, data), (other, wanted) = one_file(hub, 20 * MIB), one_file(hub, 20 * MIB)
    pairs, barrier = [], threading.Barrier(2)

    def wait_for_a_second(request, reply):
        with suppress(threading.BrokenBarrierError):
            pairs.append(barrier.wait(0.5))

    def is_read_in_parallel():
        barrier.reset()
        assert (server.get(other).data == wanted) is True
        return pairs

    with ExitStack() as stack:
        stalled = [stack.enter_context(open_stream(server, url)) for _ in range(30)]
        hub.fail(wait_for_a_second, path=other.replace("main", "*"), times=None)
        until(is_read_in_parallel, 30)
        assert (stalled[0].read() == data) is True


def test_only_failures_in_a_row_make_a_file_refused(hub, serve):
    server = serve(limits={"proofs._REMEMBERED": 0}, PREHEAT_MAX_SIZE="1MB")
    url, data = one_file(hub, 2 * MIB)
    for _ in range(3):
        hub.fail(faults.flip())
        assert server.get(url).data == data
