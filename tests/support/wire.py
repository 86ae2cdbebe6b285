"""The HTTP under the stand-in hub: requests, replies, and a port that can go down and up."""

import json
import re
import select
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPMessage, parse_headers
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.repos import Blob


@dataclass
class Request:
    method: str
    path: str
    """The URL's path, decoded, without its query."""
    range: tuple[int, int] | None
    """The half-open range asked for; an open end is filled in once the file is known."""
    port: str
    """`hub`, or `cdn` where signed links lead."""
    headers: HTTPMessage = field(repr=False)
    query: dict[str, str] = field(repr=False)
    target: str = field(repr=False)
    """The path and query as they were sent."""
    body: bytes = field(default=b"", repr=False)
    file: str | None = None
    """The path inside the repo, where the request names a file that exists."""
    status: int = 0
    sent: int = 0
    """Body bytes. They are counted before they leave, so a client never sees them first."""

    @classmethod
    def read(cls, stream, port):
        """The next request on a connection, or None at its end."""
        line = stream.readline(1 << 16).decode("latin-1").split()
        if len(line) != 3:
            return None
        method, target, _ = line
        headers = parse_headers(stream)
        url = urlsplit(target)
        body = stream.read(int(headers.get("Content-Length", 0)))
        query = dict(parse_qsl(url.query))
        return cls(method, unquote(url.path), None, port, headers, query, target, body)


@dataclass
class Reply:
    """What is about to be sent. A fault changes it in place, or returns another."""

    status: int
    headers: dict[str, str] = field(default_factory=dict)
    """`Content-Length` is added from the body, unless it is here or `framing` rules it out."""
    body: bytes | memoryview = b""
    blob: Blob | None = None
    start: int = 0
    """The file offset of the body's first byte."""
    at: int | None = None
    """The file offset that the current fault is aimed at, if any."""
    framing: str = "length"
    """`length`, `chunked`, or `close` for a body that only the connection's end ends."""
    stop: int | None = None
    """Send this much of the body, wait for `stall` seconds, and drop the connection."""
    stall: float = 0

    @classmethod
    def json(cls, value, status=200, headers=()):
        headers = {"Content-Type": "application/json", **dict(headers)}
        return cls(status, headers, json.dumps(value).encode())

    @classmethod
    def file(cls, request, blob, headers, *, ranges=True):
        """The file, or the one range of it that was asked for."""
        headers = {"Content-Type": "application/octet-stream", "Accept-Ranges": "bytes", **headers}
        reply = cls(200, headers, blob.data, blob)
        request.range = parse_range(request.headers.get("Range", ""), blob.size)
        if request.range and ranges:
            if request.range[0] >= blob.size:
                return cls(416, {"Content-Range": f"bytes */{blob.size}"})
            reply.serve(*request.range)
        return reply

    @property
    def end(self):
        return self.start + len(self.body)

    @property
    def aim(self):
        """Where in the body a fault strikes: at the offset it was given, or in the middle."""
        return len(self.body) // 2 if self.at is None else self.at - self.start

    def serve(self, start, end):
        """Become a truthful 206 with these bytes of the file."""
        self.status, self.start = 206, max(start, 0)
        self.body = self.blob.data[self.start : end]
        self.headers["Content-Range"] = f"bytes {self.start}-{self.end - 1}/{self.blob.size}"


def parse_range(header, size):
    """A half-open range. Several ranges, like a malformed one, mean the whole file: None."""
    match = re.fullmatch(r"bytes=(\d*)-(\d*)", header)
    if not match or not any(match.groups()):
        return None
    first, last = match.groups()
    if not first:
        return max(size - int(last), 0), size
    if not last:
        return int(first), size
    return (int(first), int(last) + 1) if int(first) <= int(last) else None


def bind(port=0):
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("127.0.0.1", port))
    return sock


def reserve(port=0):
    """A socket that keeps a port from others and refuses every connection, and the port."""
    sock = bind(port)
    port = sock.getsockname()[1]
    if sys.platform != "linux":  # elsewhere, a bound port lets connections hang
        sock.close()
    return sock, port


class Port:
    """A loopback port, with a thread a connection. `answer` says whether to keep it open."""

    def __init__(self, name, answer):
        self.name = name
        self.accepted = 0
        self._answer = answer
        self._open = {}
        self._acceptor = None
        self._socket, self.number = reserve()
        self.url = f"http://127.0.0.1:{self.number}"

    def up(self):
        if self._acceptor:
            return
        listener = bind(self.number)
        listener.listen(1024)
        self._socket.close()
        self._socket = listener
        self._wake, woken = socket.socketpair()
        self._acceptor = threading.Thread(target=self._accept, args=[woken], daemon=True)
        self._acceptor.start()

    def down(self):
        """Refuse new connections and drop the open ones. Returns their threads."""
        if not self._acceptor:
            return []
        with self._wake:
            self._wake.send(b"!")
            self._acceptor.join()
        self._acceptor = None
        connections = dict(self._open)
        for sock in [self._socket, *connections]:
            # Unlike `close`, this also reaches the copies that a forked child holds.
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._socket, _ = reserve(self.number)
        return list(connections.values())

    def close(self):
        self._socket.close()

    def _accept(self, woken):
        with woken:
            while woken.fileno() not in readable(self._socket, woken):
                with suppress(ConnectionError):
                    sock, _ = self._socket.accept()
                    self.accepted += 1
                    thread = threading.Thread(target=self._serve, args=[sock], daemon=True)
                    self._open[sock] = thread
                    thread.start()

    def _serve(self, sock):
        try:
            with sock, sock.makefile("rb") as stream, suppress(OSError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while (request := Request.read(stream, self.name)) and self._answer(sock, request):
                    pass
                sock.shutdown(socket.SHUT_RDWR)
        finally:
            del self._open[sock]


def readable(*sockets, timeout=None):
    """The descriptors that have data or have closed. `select` would stop at number 1,023."""
    poll = select.poll()
    for sock in sockets:
        poll.register(sock, select.POLLIN)
    return [fd for fd, _ in poll.poll(timeout and timeout * 1000)]
