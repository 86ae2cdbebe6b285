import contextlib
import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import preheat
from preheat._llama import protocol
from preheat._llama.protocol import Command
from preheat._llama.wire import PeerGone, RpcSocket
from preheat._system.fnv import fnv1a64

RECORD = bytes(228) + b"blk.0.attn_q.weight".ljust(68, b"\0")
FRAMES = st.builds(
    lambda command, size, body: bytes([command]) + size.to_bytes(8, "little") + body,
    st.integers(0, 24),
    st.integers(0, 700) | st.integers(0, 2**64 - 1),
    st.binary(max_size=400) | st.binary(min_size=337, max_size=400),
)


@given(st.binary(max_size=40) | FRAMES)
def test_any_bytes_parse_or_raise_a_preheat_error(data):
    for parse in (protocol.parse_request, protocol.parse_reply, protocol.parse_hello):
        with contextlib.suppress(preheat.Error):
            parse(data)


@given(st.binary(max_size=100), st.integers(0, 2**64 - 1))
def test_a_setting_is_parsed_once_its_start_has_arrived(data, offset):
    frame = protocol.set_tensor(RECORD, offset, len(data), cache=True) + data
    needed = protocol.SETTING_HEAD + min(len(data), protocol.PEEK_SIZE)
    assert all(protocol.parse_request(frame[:end]) is None for end in range(needed))
    request = protocol.parse_request(frame[:needed])
    assert request == protocol.parse_request(frame + b"\x0fnext")
    assert request[:3] == (Command.SET_TENSOR, len(frame), False)
    assert request.setting == (RECORD, "blk.0.attn_q.weight", offset, len(data), data[:32])


@pytest.mark.parametrize("frame", [b"\x17" + bytes(8), protocol.request(Command.HELLO)])
def test_a_frame_of_another_version_is_refused(frame):
    with pytest.raises(preheat.Error, match="another version"):
        protocol.parse_request(frame)


def test_the_client_is_not_told_to_hash_or_to_use_rdma():
    hello = protocol.parse_hello(bytes([10, 0, 2, 1]) + b"\xff" * 24)
    assert hello.has_cache
    assert protocol.hello_reply(hello)[8:] == bytes([10, 0, 2]) + bytes(25)


@pytest.mark.parametrize("size", [0, 1, (2 << 20) + 1, (5 << 20) + 3])
def test_skipping_takes_exactly_so_much_and_waits_for_no_more(size):
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = socket.create_connection(server.getsockname())
        with sender, contextlib.closing(RpcSocket(server.accept()[0])) as wire:
            thread = threading.Thread(target=sender.sendall, args=[bytes(size) + b"end"])
            thread.start()
            wire.skip(size)
            assert wire.take(3) == b"end"
            thread.join()
            sender.close()
            with pytest.raises(PeerGone):
                wire.take(1)


@given(st.binary(max_size=64))
def test_fnv_follows_its_definition(data):
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    assert fnv1a64(memoryview(data)) == f"{value:016x}"
