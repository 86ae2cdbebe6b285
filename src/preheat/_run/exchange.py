"""HTTP on one connection of the program's: its framing, in both directions."""

import contextlib
import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from http.server import BaseHTTPRequestHandler
from typing import BinaryIO

from preheat._errors import UsageError
from preheat._http.stock_clients import SKIPS_INTERIM
from preheat._run.relay import RelayedReply
from preheat._system.threads import spawn
from preheat._units import format_size

_MAX_BODY = 2 << 30  # the hub takes large files elsewhere, and a commit of 1 GB at most
_PIECE = 1 << 20
_INTERIM_EVERY = 4.0  # clients give up after 10 s of silence

Headers = Iterable[tuple[str, str]]


def read_body(stream: BinaryIO, length: str, *, chunked: bool) -> bytes:
    """A request's body. It is held whole, so that it can be sent again on a new connection."""

    def take(text: str, base: int, before: int) -> bytes:
        if not re.fullmatch(r"[0-9a-fA-F]{1,16}" if base == 16 else r"[0-9]{1,19}", text.strip()):
            raise UsageError("Cannot read the length of the request's body.")
        if before + (size := int(text.strip(), base)) > _MAX_BODY:
            raise UsageError(f"`preheat run` passes on bodies of {format_size(_MAX_BODY)} at most.")
        if len(data := stream.read(size)) < size:
            raise UsageError("The request's body ended early.")
        return data

    if not chunked:
        return take(length or "0", 10, 0)
    body = bytearray()
    while chunk := take(stream.readline(200).partition(b";")[0].decode("latin-1"), 16, len(body)):
        body += chunk
        stream.readline(2)
    while stream.readline(1 << 16).strip():  # its trailers
        pass
    return bytes(body)


class HttpExchange(BaseHTTPRequestHandler):
    """Reads a connection's requests, of any method, and has each answered by `answer`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    is_started = False
    """Whether this request's reply has begun."""

    def __getattr__(self, name: str) -> Callable[[], None]:
        if name.startswith("do_"):
            return self.answer
        raise AttributeError(name)

    def answer(self) -> None:
        raise NotImplementedError

    def handle_one_request(self) -> None:
        self.is_started = False
        try:
            super().handle_one_request()
        except (ConnectionError, TimeoutError):
            self.close_connection = True

    def log_message(self, format: str, *args: object) -> None:
        """stderr is the program's, and a URL may be signed."""

    def start(self, status: int, headers: Headers) -> None:
        self.is_started = True
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()

    def send_json(self, value: object, status: int = 200, headers: Headers = ()) -> None:
        body = json.dumps(value).encode()
        kind = ("Content-Type", "application/json")
        self.start(status, [kind, ("Content-Length", str(len(body))), *headers])
        if self.command != "HEAD":
            self.wfile.write(body)

    def refuse(self, status: int, message: str, headers: Headers = ()) -> None:
        line = re.sub(r"[^ -~]+", " ", message)[:1000]
        self.send_json({"error": message}, status, [("X-Error-Message", line), *headers])

    def send_relayed(self, reply: RelayedReply) -> None:
        headers = reply.headers()
        is_bare = self.command == "HEAD" or reply.status in (204, 304)
        is_sized = is_bare or any(name.lower() == "content-length" for name, _ in headers)
        is_chunked = not is_sized and self.request_version == "HTTP/1.1"
        self.close_connection |= not (is_sized or is_chunked)
        self.start(reply.status, [*headers, *[("Transfer-Encoding", "chunked")] * is_chunked])
        for chunk in reply.chunks():
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if is_chunked else chunk)
        if is_chunked:
            self.wfile.write(b"0\r\n\r\n")

    def send_part(self, file: BinaryIO, start: int, end: int) -> None:
        """Under TLS, `sendfile` would send 8 KiB at a time."""
        file.seek(start)
        while piece := file.read(min(_PIECE, end - file.tell())):
            self.wfile.write(piece)
        self.close_connection |= file.tell() < end

    @contextlib.contextmanager
    def kept_waiting(self) -> Iterator[None]:
        """Meanwhile, send interim replies to a client that is known to skip them."""
        done = threading.Event()

        def speak() -> None:
            with contextlib.suppress(OSError):
                while speaks and not done.wait(_INTERIM_EVERY):
                    self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")

        agent = self.headers.get("User-Agent", "")
        speaks = self.request_version == "HTTP/1.1" and SKIPS_INTERIM.search(agent)
        thread = spawn(speak, "interim")
        try:
            yield
        finally:
            done.set()
            thread.join()
