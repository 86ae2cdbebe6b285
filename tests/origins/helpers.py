import contextlib
import http.server
import os
import random
import signal
import threading
import traceback
from pathlib import Path

from preheat._origins import open_origin, parse_source

DATA = random.Random(0).randbytes(300_000)
NAME = "model.safetensors"
WAIT = 20


def drain(reply):
    """The reply's whole body."""
    body, buffer = bytearray(), memoryview(bytearray(70_000))
    with contextlib.closing(reply):
        while len(body) < reply.end - reply.start:
            count = reply.readinto(buffer)
            assert count > 0
            body += buffer[:count]
    assert len(body) == reply.end - reply.start
    return bytes(body)


class OpenedModel:
    """An origin, used as the engine uses it, but with no retries."""

    def __init__(self, text, **options):
        self.source = parse_source(text)
        self.origin = open_origin(self.source, **options)
        self.revision = self.origin.commit(timeout=WAIT) or ""

    def list(self, recursive=True):
        return self.origin.list(self.revision, recursive=recursive, timeout=WAIT)

    def paths(self, recursive=True):
        return [file.path for file in self.list(recursive)]

    def stat(self, path=NAME, required=True):
        return self.origin.stat(path, required=required, timeout=WAIT)

    def ask(self, file, start=0, end=None, timeout=WAIT):
        return self.origin.read(self.revision, file, start, end or file.size, timeout=timeout)

    def read(self, file=None, start=0, end=None):
        file = file or self.stat()
        end, got = end or file.size, b""
        while (at := start + len(got)) < end:
            reply = self.ask(file, at, end)
            assert reply.start <= at < reply.end
            got += drain(reply)[at - reply.start : end - reply.start]
        return got


def everything_in(error):
    """All that a crash reporter could show of an error, its hidden context included."""
    if error is None:
        return ""
    return repr(error) + everything_in(error.__cause__) + everything_in(error.__context__)


def in_child(check):
    """Whether `check()` is true in a forked child."""
    if (pid := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(WAIT)
            os._exit(0 if check() else 1)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


class Tiny(http.server.ThreadingHTTPServer):
    """A loopback server. `answer(request)` gives `(status, headers, body)`, or None to hang up."""

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answer = answer
        self.requests = []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def handle_error(self, request, address):
        """Clients hang up on purpose."""

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (answer := self.server.answer(self)) is None:
            self.close_connection = True
            return
        status, headers, body = answer
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_PUT = do_POST = do_CONNECT = do_GET

    def log_message(self, *_):
        pass


def serve_data(request, data=DATA, etag='"1"'):
    """What a well-behaved server answers."""
    headers = {"ETag": etag, "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    if request.headers.get("If-Match", etag) != etag:
        return 412, {}, b""
    if "Range" not in request.headers:
        return 200, headers, data
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    last = min(last, len(data) - 1)
    headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
    return 206, headers, data[first : last + 1]


def write_aws(name, text):
    path = Path(os.environ["HOME"], ".aws", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


def listed(*keys):
    row = "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2024-01-01T00:00:00Z</LastModified>"
    rows = "".join(row.format(key, int(key[-1] != "/")) + "</Contents>" for key in keys)
    return 200, {}, f"<ListBucketResult>{rows}</ListBucketResult>".encode()
