"""The frames of llama.cpp's RPC protocol. Nothing here does I/O.

A request is `command u8, size u64, body`, and a reply is `size u64, body`. All is little-endian.
The parsers take the bytes that have arrived so far, and return None until there are enough.
"""

import enum
import struct
from typing import NamedTuple, Self

from preheat._errors import Error

VERSION = (10, 0, 2)
"""The last number counts ggml's operations. It changes no frame, but may renumber them."""

NEEDED = (
    "Build llama.cpp from commit f5e6915c2 (the one in llama-cpp-python 0.3.38), or another that "
    "speaks RPC protocol 10.0, for the main host and every worker."
)

PEEK_SIZE = 32
"""How much of a tensor's data `parse_request` brings."""

_REQUEST, _U64 = struct.Struct("<BQ"), struct.Struct("<Q")
# A tensor: id, type, buffer, shape, strides, operation, flags, two operands and its address.
_TENSOR = struct.Struct("<QIQ4I4II64xi2Q80xQ68x")
_RECORD = _TENSOR.size
_NAME = slice(228, 292)
_SETTING = _RECORD + 1 + 8  # the record, the cache flag and the offset
_CAPABILITIES = 24  # zeros ask for plain TCP: RDMA would go round the relay
_HAS_CACHE = 1
_COMPUTE = 16

Bytes = bytes | bytearray | memoryview


class ProtocolError(Error):
    """A peer sent what the protocol does not allow."""


class Command(enum.IntEnum):
    """A request's first byte, its body's size, whether that may be more, and if it is answered."""

    shape: tuple[int, bool, bool]

    def __new__(cls, number: int, size: int = 0, longer: bool = False, reply: bool = False) -> Self:
        command = int.__new__(cls, number)
        command._value_, command.shape = number, (size, longer, reply)
        return command

    ALLOC_BUFFER = 0, 12, False, True
    GET_ALIGNMENT = 1, 4, False, True
    GET_MAX_SIZE = 2, 4, False, True
    BUFFER_GET_BASE = 3, 8, False, True
    FREE_BUFFER = 4, 8, False, False
    BUFFER_CLEAR = 5, 9, False, False
    SET_TENSOR = 6, _SETTING, True, False
    SET_TENSOR_HASH = 7, _RECORD + 16, False, True
    GET_TENSOR = 8, _RECORD + 16, False, True
    COPY_TENSOR = 9, 2 * _RECORD, False, True
    GRAPH_COMPUTE = 10, 20, True, False
    GET_DEVICE_MEMORY = 11, 4, False, True
    INIT_TENSOR = 12, _RECORD, False, False
    GET_ALLOC_SIZE = 13, 4 + 11 * _RECORD, False, True
    HELLO = 14, _CAPABILITIES, False, True
    DEVICE_COUNT = 15, 0, False, True
    GRAPH_RECOMPUTE = 16, 12, False, False
    MEMSET_TENSOR = 17, _RECORD + 17, False, False
    SET_TENSOR_2D = 18, _RECORD + 32, True, False
    GET_TENSOR_2D = 19, _RECORD + 32, False, True
    COMM_INIT = 20, 80, False, True
    COMM_ALLREDUCE = 21, 4 + _RECORD, False, False
    COMM_FREE = 22, 4, False, False


COMPUTING = frozenset({Command.GRAPH_COMPUTE, Command.GRAPH_RECOMPUTE})
_BY_NUMBER = {int(command): (command, *command.shape) for command in Command}

REPLY_HEAD = _U64.size
SETTING_HEAD = _REQUEST.size + _SETTING
"""The bytes of a SET_TENSOR frame that come before its data."""


class GgmlType(enum.Enum):
    """ggml's number for a type, the values in one of its blocks, and that block's bytes."""

    F32 = 0, 1, 4
    F16 = 1, 1, 2
    Q8_0 = 8, 32, 34
    I8 = 24, 1, 1


class GgmlOperation(enum.IntEnum):
    """As ggml numbers them at `VERSION`."""

    MUL_MAT = 28
    CPY = 33


class RemoteAddress(NamedTuple):
    """A place in a worker's memory."""

    buffer: int
    data: int

    def plus(self, offset: int) -> "RemoteAddress":
        return RemoteAddress(self.buffer, self.data + offset)


class Matrix(NamedTuple):
    """A tensor of Preheat's own in a worker's memory."""

    at: RemoteAddress
    element: GgmlType
    columns: int
    rows: int = 1
    stride: int = 0
    """Bytes from one row to the next, where they do not touch."""

    def record(
        self, name: int = 0, operation: int = 0, operands: tuple[int, int] = (0, 0)
    ) -> bytes:
        kind, count, size = self.element.value
        stride = self.stride or self.columns // count * size
        whole = stride * self.rows & 0xFFFFFFFF  # as llama.cpp cuts it; no address depends on it
        shape = self.columns, self.rows, 1, 1, size, stride, whole, whole
        buffer, data = self.at
        return _TENSOR.pack(name, kind, buffer, *shape, operation, _COMPUTE, *operands, data)


class TensorWrite(NamedTuple):
    """What a SET_TENSOR writes, and where."""

    record: bytes
    name: str
    offset: int
    size: int
    start: bytes
    """The data's first `PEEK_SIZE` bytes, or all of it."""


class RpcRequest(NamedTuple):
    """The head of a frame from the program."""

    command: Command
    length: int
    """Of the whole frame."""
    answered: bool
    setting: TensorWrite | None = None


class Hello(NamedTuple):
    """A worker's greeting."""

    version: tuple[int, int, int]
    has_cache: bool


def parse_request(data: Bytes) -> RpcRequest | None:
    """The request that `data` starts with. It needs the frame's head, not all of its body."""
    if len(data) < _REQUEST.size:
        return None
    number, size = _REQUEST.unpack_from(data)
    if number not in _BY_NUMBER:
        raise foreign(f"sent the unknown command {number}")
    command, least, may_be_longer, answered = _BY_NUMBER[number]
    if size < least or (size > least and not may_be_longer):
        raise foreign(f"sent a {command.name} of {size} bytes")
    length = _REQUEST.size + size
    if command is not Command.SET_TENSOR:
        return RpcRequest(command, length, answered)
    end = min(length, SETTING_HEAD + PEEK_SIZE)
    if len(data) < end:
        return None
    record = bytes(data[_REQUEST.size : _REQUEST.size + _RECORD])
    setting = TensorWrite(
        record,
        record[_NAME].partition(b"\0")[0].decode(errors="replace"),
        _U64.unpack_from(data, SETTING_HEAD - 8)[0],
        size - _SETTING,
        bytes(data[SETTING_HEAD:end]),
    )
    return RpcRequest(command, length, answered, setting)


def parse_reply(data: Bytes) -> int | None:
    """The length of the whole reply that `data` starts with."""
    return REPLY_HEAD + int(_U64.unpack_from(data)[0]) if len(data) >= REPLY_HEAD else None


def parse_hello(body: Bytes) -> Hello:
    """A worker's answer to HELLO. Every version starts it with its number."""
    if len(body) < 3:
        raise ProtocolError("The reply to HELLO is too short to hold a version.")
    hello = Hello((body[0], body[1], body[2]), len(body) > 3 and bool(body[3] & _HAS_CACHE))
    if hello.version[:2] == VERSION[:2] and len(body) != 4 + _CAPABILITIES:
        raise ProtocolError(f"The reply to HELLO has {len(body)} bytes.")
    return hello


def foreign(what: str) -> ProtocolError:
    return ProtocolError(
        f"The program {what}, so it speaks another version of the RPC protocol.\n{NEEDED}"
    )


def address_of(record: bytes) -> RemoteAddress:
    fields = _TENSOR.unpack(record)
    return RemoteAddress(fields[2], fields[-1])


def request(command: Command, body: bytes = b"") -> bytes:
    return _REQUEST.pack(command, len(body)) + body


def reply(body: bytes) -> bytes:
    return _U64.pack(len(body)) + body


def hello_request() -> bytes:
    return request(Command.HELLO, bytes(_CAPABILITIES))


def hello_reply(hello: Hello) -> bytes:
    """A worker's greeting as the client is to see it: without the flag that makes it hash."""
    return reply(bytes(hello.version) + bytes(1 + _CAPABILITIES))


def set_tensor(record: bytes, offset: int, size: int, *, cache: bool) -> bytes:
    """The head of a frame that `size` bytes of data must follow."""
    head = _REQUEST.pack(Command.SET_TENSOR, _SETTING + size)
    return head + record + bytes([cache]) + _U64.pack(offset)


def set_tensor_hash(record: bytes, fnv: str) -> bytes:
    return request(Command.SET_TENSOR_HASH, record + struct.pack("<QQ", 0, int(fnv, 16)))


def get_tensor(record: bytes, offset: int, size: int) -> bytes:
    return request(Command.GET_TENSOR, record + struct.pack("<QQ", offset, size))


def copy(device: int, source: Matrix, target: Matrix) -> bytes:
    return _compute(device, target, GgmlOperation.CPY, source, target)


def multiply(device: int, matrix: Matrix, vector: Matrix, product: Matrix) -> bytes:
    return _compute(device, product, GgmlOperation.MUL_MAT, matrix, vector)


def _compute(device: int, result: Matrix, operation: int, left: Matrix, right: Matrix) -> bytes:
    """A graph of one node. Its id is zero, so the worker does not keep it."""
    tensors = result.record(1, operation, (2, 3)) + left.record(2) + right.record(3)
    return request(Command.GRAPH_COMPUTE, struct.pack("<IQIQI", device, 0, 1, 1, 3) + tensors)
