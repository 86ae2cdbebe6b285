"""Files that the budget has no room for, and so pass through memory."""

import threading
from contextlib import ExitStack

from tests.server.helpers import (
    MIB,
    one_file,
    open_stream,
    serve,
    together,
    until,
)
from tests.support import faults

__all__ = ["serve"]
HASTY = {"delivery._STOCK_START": 0.1, "pump._QUIET": 0.02}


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
    limits = HASTY | {"fills._LARGE_WINDOWS": 0, "fills._MOST_WINDOWS": 2}
    server = serve(limits=limits, PREHEAT_MAX_SIZE="1MB")
    (url, data), (small, little) = one_file(hub, 9 * MIB), one_file(hub, 1000)
    assert server.get(small).data == little
    blocks, go = hold_blocks(hub)
    with ExitStack() as stack:
        stack.callback(go.set)
        replies = [stack.enter_context(open_stream(server, url)) for _ in range(6)]
        assert {reply.read(20) for reply in replies} == {data[:20]}
        until(lambda: len(blocks) >= 2)
        assert server.get(small).data == little
        assert len(blocks) == 2
        for leaver in (replies.pop(0), replies.pop(2)):  # one that has room, and one in the line
            leaver.close()
        go.set()
        assert together(lambda reply: reply.read() == data[20:], replies) == [True] * 4


def test_bytes_that_were_sent_ahead_may_cross_a_windows_end(hub, serve):
    server, (url, data) = serve(limits=HASTY, PREHEAT_MAX_SIZE="1MB"), one_file(hub, 17 * MIB)
    start, (_, go) = 16 * MIB - 3, hold_blocks(hub)
    reply = open_stream(server, url, headers={"Range": f"bytes={start}-"}, timeout=20)
    got = reply.read(10)
    go.set()
    assert got + reply.read() == data[start:]
    assert server.get(url, headers={"Range": f"bytes={start}-"}).status == 206


def test_only_failures_in_a_row_make_a_file_refused(hub, serve):
    server, (url, data) = serve(PREHEAT_MAX_SIZE="1MB"), one_file(hub, 2 * MIB)
    for _ in range(3):
        hub.fail(faults.flip())
        assert server.get(url).data == data
