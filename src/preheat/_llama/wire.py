"""One end of an RPC connection: a socket with a buffer of what has arrived."""

import contextlib
import functools
import mmap
import select
import socket
import struct
import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from preheat._llama import protocol
from preheat._llama.protocol import Bytes, ProtocolError
from preheat._system.disk import MOST_AT_ONCE

T = TypeVar("T")

_HEAD_READ = 32 << 10  # holds a token's activations, and copies little of a stub's zeros
_BULK_READ = 1 << 20  # stays in the CPU's cache between the read and the write
# Linux can discard TCP data without copying it. Elsewhere the flag means something else.
_DISCARD = socket.MSG_TRUNC if sys.platform == "linux" else 0
_IN_FLIGHT = 32 << 10  # requests must fit in a socket's buffers while no reply is being read

Question = tuple[bytes, int]
"""Requests of which only the last is answered, and the size of that answer."""


class PeerGone(Exception):
    """The peer of `wire` is gone, or silent past the socket's time-out."""

    def __init__(self, wire: "RpcSocket", cause: OSError | None = None) -> None:
        self.wire = wire
        self.timed_out = isinstance(cause, TimeoutError)


class RpcSocket:
    """A socket, with what has arrived and how much more its peer owes."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.held = b""
        """What has arrived and has not been taken."""
        self._received = self._promised = 0
        self._resets = self._aborted = False
        with contextlib.suppress(OSError):  # the peer may be gone already
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @functools.cached_property
    def _bulk(self) -> memoryview:
        return memoryview(mmap.mmap(-1, _BULK_READ))

    def send(self, data: Bytes) -> None:
        if self._aborted:
            raise PeerGone(self)
        try:
            for at in range(0, len(data), MOST_AT_ONCE):
                self.sock.sendall(memoryview(data)[at : at + MOST_AT_ONCE])
        except OSError as error:
            raise PeerGone(self, error) from None

    def _receive(self, into: memoryview, flags: int = 0) -> int:
        try:
            count = self.sock.recv_into(into[:MOST_AT_ONCE], 0, flags)
        except OSError as error:
            raise PeerGone(self, error) from None
        if not count:
            raise PeerGone(self)
        self._received += count
        return count

    def peek(self, parse: Callable[[bytes], T | None]) -> T:
        """Read until `parse` makes something of what is held. Nothing is taken."""
        while (parsed := parse(self.held)) is None:
            self.held += self._bulk[: self._receive(self._bulk[:_HEAD_READ])]
        return parsed

    def _take_held(self, most: int) -> bytes:
        data, self.held = self.held[:most], self.held[most:]
        return data

    def take(self, count: int) -> bytearray:
        data = bytearray(count)
        held = self._take_held(count)
        data[: len(held)] = held
        rest = memoryview(data)[len(held) :]
        while rest:
            rest = rest[self._receive(rest) :]
        return data

    def skip(self, count: int) -> None:
        count -= len(self._take_held(count))
        if _DISCARD and count > 2 * _BULK_READ:
            # Waking once a megabyte, not once a packet, halves what both ends spend on a stub's
            # zeros. A read may sleep after taking some, so twice that must still be to come.
            self._wake_at(_BULK_READ)
            while count > 2 * _BULK_READ:
                count -= self._receive(self._bulk, _DISCARD)
            self._wake_at(1)
        while count:
            count -= self._receive(self._bulk[: min(count, _BULK_READ)], _DISCARD)

    def _wake_at(self, count: int) -> None:
        with contextlib.suppress(OSError):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)

    def forward(self, count: int, to: "RpcSocket") -> None:
        if held := self._take_held(count):
            to.send(held)
        count -= len(held)
        while count:
            received = self._receive(self._bulk[: min(count, _BULK_READ)])
            to.send(self._bulk[:received])
            count -= received

    def reply(self, size: int) -> bytearray:
        """The body of the next reply, which must have this size."""
        length = self.peek(protocol.parse_reply) - protocol.REPLY_HEAD
        if length != size:
            raise ProtocolError(f"It sent a reply of {length} bytes, where {size} were due.")
        self.skip(protocol.REPLY_HEAD)
        return self.take(size)

    def expect(self, count: int) -> None:
        """So many more bytes are due, counting from the first that is held."""
        self._promised = max(self._promised, self._received - len(self.held)) + count

    def ask(self, questions: Iterable[Question]) -> list[bytearray]:
        """Their answers. Many are on their way at once."""
        answers: list[bytearray] = []
        waiting: deque[Question] = deque()
        for question in questions:
            waiting.append(question)
            while len(waiting) > 1 and sum(len(sent) for sent, _ in waiting) > _IN_FLIGHT:
                answers.append(self.reply(waiting.popleft()[1]))
            self.expect(protocol.REPLY_HEAD + question[1])
            self.send(question[0])
        return answers + [self.reply(size) for _, size in waiting]

    def readable(self, *, wait: bool = False) -> bool:
        """Whether the socket has something to read, or has ended. Nothing is taken from it."""
        poller = select.poll()
        with contextlib.suppress(ValueError):  # closed by another thread
            poller.register(self.sock, select.POLLIN)
            return bool(poller.poll(None if wait else 0))
        return True

    def end_by_reset(self, resets: bool) -> None:
        """Whether the peer gets a reset when the socket closes, as it does if this process dies.

        A worker that answers after an orderly close dies of SIGPIPE. After a reset, one on Linux
        only fails to send, and takes its next client.
        """
        self._resets = resets
        with contextlib.suppress(OSError):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))

    def take_what_is_due(self, patience: float) -> None:
        """A worker that owes no reply outlives the connection, on any system."""
        with contextlib.suppress(PeerGone, OSError):
            self.sock.settimeout(patience)
            self.held = b""
            self.skip(max(self._promised - self._received, 0))
            self.end_by_reset(False)

    def abort(self) -> None:
        """From any thread: wake whoever waits to read, and let nothing more be sent."""
        self._aborted = True
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RD if self._resets else socket.SHUT_RDWR)

    def close(self) -> None:
        self.sock.close()
