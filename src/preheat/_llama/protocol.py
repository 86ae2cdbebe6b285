"""The frames of llama.cpp's RPC protocol. Nothing here does I/O.

A request is `command u8, size u64, body`, and a reply is `size u64, body`. All is little-endian.
The parsers take the bytes that have arrived so far, and return None until there are enough.
"""

import enum
import struct
from typing import NamedTuple

from preheat._errors import Error

TESTED = ((10, 0),)
"""Major and minor versions. The patch counts ggml's operations, and changes no frame."""

PEEK_SIZE = 32
"""How much of a tensor's data `parse_request` brings."""

_REQUEST, _U64 = struct.Struct("<BQ"), struct.Struct("<Q")
_RECORD = 296  # a tensor, as the protocol describes one
_NAME = slice(228, 292)
_SETTING = _RECORD + 1 + 8  # the record, the cache flag and the offset
_CAPABILITIES = 24  # zeros ask for plain TCP: RDMA would go round the relay
_HAS_CACHE = 1

Bytes = bytes | bytearray | memoryview


class ProtocolError(Error):
    """A peer sent what the protocol does not allow."""


class Command(enum.IntEnum):
    ALLOC_BUFFER = 0
    GET_ALIGNMENT = 1
    GET_MAX_SIZE = 2
    BUFFER_GET_BASE = 3
    FREE_BUFFER = 4
    BUFFER_CLEAR = 5
    SET_TENSOR = 6
    SET_TENSOR_HASH = 7
    GET_TENSOR = 8
    COPY_TENSOR = 9
    GRAPH_COMPUTE = 10
    GET_DEVICE_MEMORY = 11
    INIT_TENSOR = 12
    GET_ALLOC_SIZE = 13
    HELLO = 14
    DEVICE_COUNT = 15
    GRAPH_RECOMPUTE = 16
    MEMSET_TENSOR = 17
    SET_TENSOR_2D = 18
    GET_TENSOR_2D = 19
    COMM_INIT = 20
    COMM_ALLREDUCE = 21
    COMM_FREE = 22


COMPUTING = frozenset({Command.GRAPH_COMPUTE, Command.GRAPH_RECOMPUTE})

# The body's size (the least, if it may be longer), whether it may, and whether a reply follows.
_SHAPES = {
    Command.ALLOC_BUFFER: (12, False, True),
    Command.GET_ALIGNMENT: (4, False, True),
    Command.GET_MAX_SIZE: (4, False, True),
    Command.BUFFER_GET_BASE: (8, False, True),
    Command.FREE_BUFFER: (8, False, False),
    Command.BUFFER_CLEAR: (9, False, False),
    Command.SET_TENSOR: (_SETTING, True, False),
    Command.SET_TENSOR_HASH: (_RECORD + 16, False, True),
    Command.GET_TENSOR: (_RECORD + 16, False, True),
    Command.COPY_TENSOR: (2 * _RECORD, False, True),
    Command.GRAPH_COMPUTE: (20, True, False),
    Command.GET_DEVICE_MEMORY: (4, False, True),
    Command.INIT_TENSOR: (_RECORD, False, False),
    Command.GET_ALLOC_SIZE: (4 + 11 * _RECORD, False, True),
    Command.HELLO: (_CAPABILITIES, False, True),
    Command.DEVICE_COUNT: (0, False, True),
    Command.GRAPH_RECOMPUTE: (12, False, False),
    Command.MEMSET_TENSOR: (_RECORD + 17, False, False),
    Command.SET_TENSOR_2D: (_RECORD + 32, True, False),
    Command.GET_TENSOR_2D: (_RECORD + 32, False, True),
    Command.COMM_INIT: (80, False, True),
    Command.COMM_ALLREDUCE: (4 + _RECORD, False, False),
    Command.COMM_FREE: (4, False, False),
}
_BY_NUMBER = {int(command): (command, *shape) for command, shape in _SHAPES.items()}

REPLY_HEAD = _U64.size
SETTING_HEAD = _REQUEST.size + _SETTING
"""The bytes of a SET_TENSOR frame that come before its data."""


class Setting(NamedTuple):
    """What a SET_TENSOR writes, and where."""

    record: bytes
    name: str
    offset: int
    size: int
    start: bytes
    """The data's first `PEEK_SIZE` bytes, or all of it."""


class Request(NamedTuple):
    command: Command
    length: int
    """Of the whole frame."""
    answered: bool
    setting: Setting | None = None


class Hello(NamedTuple):
    version: tuple[int, int, int]
    has_cache: bool

    @property
    def tested(self) -> bool:
        return self.version[:2] in TESTED


def parse_request(data: Bytes) -> Request | None:
    """The request that `data` starts with. It needs the frame's head, not all of its body."""
    if len(data) < _REQUEST.size:
        return None
    number, size = _REQUEST.unpack_from(data)
    if number not in _BY_NUMBER:
        raise _foreign(f"the unknown command {number}")
    command, least, may_be_longer, answered = _BY_NUMBER[number]
    if size < least or (size > least and not may_be_longer):
        raise _foreign(f"a {command.name} of {size} bytes")
    length = _REQUEST.size + size
    if command is not Command.SET_TENSOR:
        return Request(command, length, answered)
    end = min(length, SETTING_HEAD + PEEK_SIZE)
    if len(data) < end:
        return None
    record = bytes(data[_REQUEST.size : _REQUEST.size + _RECORD])
    setting = Setting(
        record,
        record[_NAME].partition(b"\0")[0].decode(errors="replace"),
        _U64.unpack_from(data, SETTING_HEAD - 8)[0],
        size - _SETTING,
        bytes(data[SETTING_HEAD:end]),
    )
    return Request(command, length, answered, setting)


def parse_reply(data: Bytes) -> int | None:
    """The length of the whole reply that `data` starts with."""
    return REPLY_HEAD + int(_U64.unpack_from(data)[0]) if len(data) >= REPLY_HEAD else None


def parse_hello(body: Bytes) -> Hello:
    """A worker's answer to HELLO. Every version starts it with its number."""
    if len(body) < 3:
        raise ProtocolError("The reply to HELLO is too short to hold a version.")
    hello = Hello((body[0], body[1], body[2]), len(body) > 3 and bool(body[3] & _HAS_CACHE))
    if hello.tested and len(body) != 4 + _CAPABILITIES:
        raise ProtocolError(f"The reply to HELLO has {len(body)} bytes.")
    return hello


def _foreign(what: str) -> ProtocolError:
    return ProtocolError(
        f"The program sent {what}, so it speaks a version of the RPC protocol that Preheat was "
        "not tested with.\nUse the same llama.cpp release on the main host as on the workers."
    )


def request(command: Command, body: bytes = b"") -> bytes:
    return _REQUEST.pack(command, len(body)) + body


def hello_request() -> bytes:
    return request(Command.HELLO, bytes(_CAPABILITIES))


def hello_reply(hello: Hello) -> bytes:
    """A worker's greeting as the client is to see it: without the flag that makes it hash."""
    body = bytes(hello.version) + bytes(1 + _CAPABILITIES)
    return _U64.pack(len(body)) + body


def set_tensor(record: bytes, offset: int, size: int, *, cache: bool) -> bytes:
    """The head of a frame that `size` bytes of data must follow."""
    head = _REQUEST.pack(Command.SET_TENSOR, _SETTING + size)
    return head + record + bytes([cache]) + _U64.pack(offset)


def set_tensor_hash(record: bytes, fnv: str) -> bytes:
    return request(Command.SET_TENSOR_HASH, record + struct.pack("<QQ", 0, int(fnv, 16)))


def get_tensor(record: bytes, offset: int, size: int) -> bytes:
    return request(Command.GET_TENSOR, record + struct.pack("<QQ", offset, size))
