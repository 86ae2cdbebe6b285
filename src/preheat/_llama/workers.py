"""Workers as the main host sees them: their addresses, their greeting and their devices."""

import contextlib
import re
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from preheat._errors import Error, UsageError
from preheat._llama import protocol
from preheat._llama.protocol import Command, Hello, ProtocolError
from preheat._llama.wire import Closed, Wire
from preheat._units import shown

PATIENCE = 10.0
"""Seconds for a worker to answer. One that is freeing its last client's model takes a few."""

_ADDRESS = re.compile(r"([A-Za-z0-9_][A-Za-z0-9_.-]{0,252}):([0-9]{1,5})")
_LONGEST_HELLO = 256
_MOST_DEVICES = 256


class WorkerError(Error):
    """A worker cannot be reached, is busy, or went away."""


class Worker(NamedTuple):
    address: str
    hello: Hello
    free: tuple[int, ...]
    """Each device's free memory. Empty where the protocol is not one that was tested."""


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
        "out of memory, or hold a damaged entry (`preheat llama verify` there finds that)."
    )


def _connect(address: str) -> Wire:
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
    wire = Wire(sock)
    wire.end_by_reset(True)
    return wire


@contextlib.contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except Closed as closed:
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


def _greet(wire: Wire, request: bytes) -> Hello:
    wire.send(request)
    size = wire.peek(protocol.parse_reply) - protocol.REPLY_HEAD
    if size > _LONGEST_HELLO:
        raise ProtocolError("Its reply to HELLO is too long.")
    return protocol.parse_hello(wire.reply(size))


def connect(address: str) -> tuple[Wire, Hello]:
    """A connection that is past its greeting, and has no time-out: a graph may take any time."""
    wire = _connect(address)
    try:
        with _explained(address):
            hello = _greet(wire, protocol.hello_request())
        if not hello.tested:
            raise WorkerError(f"The worker {address} changed its version. Run the command again.")
    except BaseException:
        wire.close()
        raise
    wire.sock.settimeout(None)
    return wire, hello


def probe(address: str) -> Worker:
    with _explained(address):
        try:
            with contextlib.closing(_connect(address)) as wire:
                hello = _greet(wire, protocol.hello_request())
                free = _free_memory(wire) if hello.tested else ()
                wire.end_by_reset(False)
                return Worker(address, hello, free)
        except Closed as closed:
            if closed.timed_out:
                raise
        # Older workers hang up on a HELLO that has a body.
        with contextlib.closing(_connect(address)) as wire:
            return Worker(address, _greet(wire, protocol.request(Command.HELLO)), ())


def _free_memory(wire: Wire) -> tuple[int, ...]:
    wire.send(protocol.request(Command.DEVICE_COUNT))
    (count,) = struct.unpack("<I", wire.reply(4))
    if not 0 < count <= _MOST_DEVICES:
        raise ProtocolError(f"It claims {count} devices.")
    for device in range(count):
        wire.send(protocol.request(Command.GET_DEVICE_MEMORY, struct.pack("<I", device)))
    return tuple(struct.unpack("<QQ", wire.reply(16))[0] for _ in range(count))
