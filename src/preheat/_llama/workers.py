"""Workers as the main host sees them: their addresses, their devices and their memory."""

import contextlib
import itertools
import re
import socket
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from preheat._errors import Error, UsageError
from preheat._llama import protocol
from preheat._llama.protocol import Command, GgmlType, Hello, Matrix, ProtocolError, RemoteAddress
from preheat._llama.records import EntryHashes
from preheat._llama.wire import PeerGone, Question, RpcSocket
from preheat._system.fnv import FACTORS, ROW, join_checksum
from preheat._units import format_size, shown

PATIENCE = 10.0
"""Seconds for a worker to answer. One that is freeing its last client's model takes a few."""

_ADDRESS = re.compile(r"([A-Za-z0-9_][A-Za-z0-9_.-]{0,252}):([0-9]{1,5})")
_LONGEST_HELLO = 256
_MOST_DEVICES = 256
_ROWS = 2048  # of a checksum, in one step: 4 MiB, which a CPU's cache holds
# Of Q8_0: with the scale 1, its 32 values are the bytes themselves.
_BLOCK = struct.pack("<e32x", 1)
_BLOCKS_A_ROW = ROW // 32


class WorkerError(Error):
    """A worker cannot be reached, is busy, or went away."""


class WorkerInfo(NamedTuple):
    """What a worker says of itself."""

    address: str
    hello: Hello
    free: tuple[int, ...]
    """Each device's free memory."""


class LoadedEntry(NamedTuple):
    """What became of an entry that a worker was asked to load."""

    is_hit: bool
    checksum: str
    """Of what is in its memory now. Empty if it cannot compute that."""


def parse_addresses(text: str) -> list[str]:
    addresses = [part.strip() for part in text.split(",")]
    for address in addresses:
        match = _ADDRESS.fullmatch(address)
        if not match or not 0 < int(match[2]) < 1 << 16:
            raise UsageError(
                f"{shown(address)} is not a worker's address. Give HOST:PORT, with commas "
                "between workers: --rpc 10.0.0.1:50052,10.0.0.2:50052"
            )
        if addresses.count(address) > 1:
            raise UsageError(f"--rpc lists {address} twice. A worker takes one connection.")
    return addresses


def lost(address: str) -> WorkerError:
    return WorkerError(
        f"The worker {address} closed the connection. Its own output says why: it may have run "
        "out of memory, or hold an entry that is too long (`preheat llama verify` finds that)."
    )


def _connect(address: str) -> RpcSocket:
    host, _, port = address.partition(":")
    try:
        sock = socket.create_connection((host, int(port)), PATIENCE)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        busy = " If it runs, it is busy with other clients." * isinstance(error, TimeoutError)
        raise WorkerError(
            f"Cannot reach the worker {address} ({cause}).{busy}\nStart it there with "
            f"`ggml-rpc-server -H ADDRESS -p {port} -c`, and check the firewall. Without -H it "
            "listens on loopback only."
        ) from None
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    wire = RpcSocket(sock)
    wire.end_by_reset(True)
    return wire


@contextlib.contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except PeerGone as closed:
        if not closed.timed_out:
            raise lost(address) from None
        raise WorkerError(
            f"The worker {address} is busy: it did not answer in {PATIENCE:g} s. A worker serves "
            "one client at a time.\nStop the program that is using it, or restart the worker."
        ) from None
    except ProtocolError as error:
        raise WorkerError(
            f"{address} does not answer as a llama.cpp worker does. {error}\n"
            "Check that the port is the one that ggml-rpc-server listens on."
        ) from None


def _greet(wire: RpcSocket, address: str) -> Hello:
    try:
        wire.send(protocol.hello_request())
        size = wire.peek(protocol.parse_reply) - protocol.REPLY_HEAD
    except PeerGone as closed:
        if closed.timed_out:
            raise
        raise WorkerError(
            f"The worker {address} hung up at the greeting, as those of older releases do.\n"
            f"{protocol.NEEDED}"
        ) from None
    if size > _LONGEST_HELLO:
        raise ProtocolError("Its reply to HELLO is too long.")
    hello = protocol.parse_hello(wire.reply(size))
    if hello.version[:2] != protocol.VERSION[:2]:
        raise WorkerError(
            f"The worker {address} speaks version {'.'.join(map(str, hello.version))} of "
            f"llama.cpp's RPC protocol, over which Preheat cannot check what it loads.\n"
            f"{protocol.NEEDED}"
        )
    return hello


def probe(address: str) -> WorkerInfo:
    with contextlib.closing(WorkerConnection(address)) as worker, worker.using() as wire:
        wire.sock.settimeout(PATIENCE)
        (count,) = worker.call(Command.DEVICE_COUNT, b"", "<I")
        if not 0 < count <= _MOST_DEVICES:
            raise ProtocolError(f"It claims {count} devices.")
        devices = (struct.pack("<I", device) for device in range(count))
        free = tuple(worker.call(Command.GET_DEVICE_MEMORY, it, "<QQ")[0] for it in devices)
        return WorkerInfo(address, worker.hello, free)


class WorkerConnection:
    """A connection that is past its greeting, and has no time-out: a graph may take any time."""

    def __init__(self, address: str) -> None:
        self.address, self.wire = address, _connect(address)
        try:
            with _explained(address):
                self.hello = _greet(self.wire, address)
        except BaseException:
            self.wire.close()
            raise
        self.wire.sock.settimeout(None)
        self.lock = threading.RLock()
        """Held from a request until its reply has been read."""
        self._devices: dict[int, int] = {}
        self._scratch: dict[int, RemoteAddress | None] = {}

    @contextlib.contextmanager
    def using(self) -> Iterator[RpcSocket]:
        with self.lock, _explained(self.address):
            yield self.wire

    def close(self) -> None:
        """From any thread. An exchange that is under way gets some time to end."""
        if is_free := self.lock.acquire(timeout=PATIENCE):
            self.wire.take_what_is_due(PATIENCE)
        else:
            self.wire.abort()
        self.wire.close()
        if is_free:
            self.lock.release()

    def call(self, command: Command, body: bytes, answer: str) -> tuple[int, ...]:
        with self.using() as wire:
            (reply,) = wire.ask([(protocol.request(command, body), struct.calcsize(answer))])
        return struct.unpack(answer, reply)

    def allocate(self, device: int, size: int) -> tuple[int, int]:
        """A buffer, which is zero if there is no room, and its size."""
        buffer, size = self.call(Command.ALLOC_BUFFER, struct.pack("<IQ", device, size), "<QQ")
        self._devices[buffer] = device
        return buffer, size

    def _start(self, buffer: int) -> RemoteAddress:
        return RemoteAddress(
            buffer, *self.call(Command.BUFFER_GET_BASE, struct.pack("<Q", buffer), "<Q")
        )

    def reserve(self, device: int, size: int) -> bytes:
        """The record of a new tensor of at least this size, kept while the connection lasts."""
        rows = -(-size // ROW)
        if not (buffer := self.allocate(device, rows * ROW)[0]):
            raise WorkerError(
                f"The worker {self.address} has no room for a tensor of {format_size(size)}.\n"
                "Free some of its memory, or give it a smaller share."
            )
        return Matrix(self._start(buffer), GgmlType.I8, ROW, rows).record()

    def read(self, record: bytes, size: int) -> memoryview:
        with self.using() as wire:
            return memoryview(wire.ask([(protocol.get_tensor(record, 0, size), size)])[0])

    def write(self, record: bytes, data: memoryview) -> None:
        """Into its memory, and its cache if it has one."""
        with self.using() as wire:
            wire.send(protocol.set_tensor(record, 0, len(data), cache=self.hello.has_cache))
            wire.send(data)

    def load(
        self, wanted: Sequence[tuple[bytes, EntryHashes]], *, summed: bool = True
    ) -> list[LoadedEntry]:
        """Have it load entries of its cache into the tensors with these records."""
        with self.using() as wire:
            asked = [
                [(protocol.set_tensor_hash(record, entry.fnv1a64), 1)]
                + ([*self._summing(record, entry.size)] if summed else [])
                for record, entry in wanted
            ]
            answers = iter(wire.ask(itertools.chain.from_iterable(asked)))
        found = (itertools.islice(answers, len(questions)) for questions in asked)
        return [
            LoadedEntry(bool(hit[0]), join_checksum(sums) if sums else "") for hit, *sums in found
        ]

    def _summing(self, record: bytes, size: int) -> Iterator[Question]:
        """The parts of `fnv.checksum`. The bytes are copied into blocks that ggml can multiply."""
        at = protocol.address_of(record)
        if (device := self._devices.get(at.buffer)) is None:
            raise ProtocolError("The program names a buffer that it did not allocate there.")
        if device not in self._scratch:
            self._scratch[device] = self._make_scratch(device)
        if (scratch := self._scratch[device]) is None:
            return
        factors, blocks = Matrix(scratch, GgmlType.F32, ROW), scratch.plus(4 * (ROW + _ROWS))
        for first in range(0, size // ROW, _ROWS):
            rows = min(size // ROW - first, _ROWS)
            source = Matrix(at.plus(first * ROW), GgmlType.F16, 16, rows * _BLOCKS_A_ROW)
            values = source._replace(at=blocks.plus(2), stride=len(_BLOCK))
            sums = Matrix(scratch.plus(4 * ROW), GgmlType.F32, rows)
            requests = (
                protocol.copy(device, source, values),
                protocol.multiply(device, Matrix(blocks, GgmlType.Q8_0, ROW, rows), factors, sums),
                protocol.get_tensor(sums.record(), 0, 4 * rows),
            )
            yield b"".join(requests), 4 * rows
        if rest := size % ROW:
            yield protocol.get_tensor(record, size - rest, rest), rest

    def _make_scratch(self, device: int) -> RemoteAddress | None:
        """The factors, the sums and the blocks. Freeing it would drop the program's graphs."""
        row = _BLOCK * _BLOCKS_A_ROW
        if self.hello.version != protocol.VERSION:
            return None
        if not (buffer := self.allocate(device, 4 * (ROW + _ROWS) + _ROWS * len(row))[0]):
            return None
        scratch = self._start(buffer)
        blocks = scratch.plus(4 * (ROW + _ROWS))
        for at, data in ((scratch, struct.pack(f"<{ROW}f", *FACTORS)), (blocks, row)):
            record = Matrix(at, GgmlType.I8, len(data)).record()
            self.wire.send(protocol.set_tensor(record, 0, len(data), cache=False) + data)
        for doubling in range(_ROWS.bit_length() - 1):
            made = Matrix(blocks, GgmlType.F16, len(row) // 2, 1 << doubling)
            copy = made._replace(at=blocks.plus(len(row) << doubling))
            self.wire.send(protocol.copy(device, made, copy))
        return scratch
