"""A stand-in for the Hugging Face hub that counts what it sends and misbehaves on demand.

with Hub() as hub:
    commit = hub.add("org/name", models.llama())
    rule = hub.fail(faults.flip(), path="*.safetensors", at=5000)
    ...
    assert rule.hits == 1 and hub.sent(".safetensors") < 2 * size
"""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from http.client import responses

from tests.support import routes
from tests.support.repos import Commit
from tests.support.wire import Port, readable

PIECE = 1 << 20  # few system calls at full speed
PACE = 0.01  # seconds of data in one write, under a rate


@dataclass
class Rule:
    """A fault, and the requests that get it. See `Hub.fail`."""

    fault: Callable
    times: int | None
    path: str | None
    after: int
    at: int | None
    method: str | None
    port: str | None
    seen: int = 0
    hits: int = 0
    """How many requests got the fault."""

    def matches(self, request, reply):
        if self.method not in (None, request.method) or self.port not in (None, request.port):
            return False
        if reply.status == 302 and self.port is None:
            return False
        if self.at is not None and not (reply.blob and reply.start <= self.at < reply.end):
            return False
        if self.path is None:
            return request.file is not None
        return any(name and fnmatchcase(name, self.path) for name in (request.file, request.path))

    def takes(self, request, reply):
        if not self.matches(request, reply):
            return False
        self.seen += 1
        due = self.seen > self.after and (self.times is None or self.hits < self.times)
        self.hits += due
        return due


class Hub:
    page_size = None
    """Rows in a page of a listing."""
    redirect = False
    """Send LFS files to `cdn_url`, by signed links."""
    rate = None
    """Bytes a second, for each connection."""
    link_rate = None
    """Bytes a second, for all connections together."""
    latency = 0.0
    """Seconds before each reply."""

    def __init__(self):
        self.repos = {}
        self.requests = []
        """Each `wire.Request` so far, in order of arrival."""
        self.peak_connections = 0
        """The most file bodies that were in flight at once."""
        self.held = threading.Event()
        """Set once `hold_after` has stopped a body."""
        self._changed = threading.Condition()
        self._rules = []
        self._allowance = None
        self._commits = self._in_flight = 0
        self._link_free = 0.0
        self._is_down = False
        self._ports = [Port("hub", self._answer), Port("cdn", self._answer)]
        self.url, self.cdn_url = (port.url for port in self._ports)
        self.expire_links()
        self.up()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def add(self, repo, files, branch="main", *, gated=None, private=None):
        """Commit exactly these files (`{path: bytes or Path}`, or a folder); returns the hash.

        `gated` and `private` name the one token that may read the repo from now on.
        """
        with self._changed:
            entry = self.repos.get(repo) or routes.Repo(plain=branch)
            self._commits += 1
            commit = Commit.make(repo, files, self._commits, entry.revisions.get(branch))
            entry.revisions |= {branch: commit, commit.sha: commit}
            entry.gated, entry.private = gated or entry.gated, private or entry.private
            self.repos[repo] = entry
        return commit.sha

    def plain_url(self, repo):
        """The head of the repo's first branch, as a folder on a plain web server."""
        return f"{self.url}/plain/{repo}/files"

    def expire_links(self):
        """Every signed link given out so far now answers 403."""
        self.signature = secrets.token_hex(12)

    def up(self):
        self._is_down = False
        for port in self._ports:
            port.up()

    def down(self):
        """Drop every connection, and refuse new ones until `up`."""
        threads = [thread for port in self._ports for thread in port.down()]
        with self._changed:
            self._is_down = True
            self._changed.notify_all()
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(5)

    def close(self):
        self.down()
        for port in self._ports:
            port.close()

    def sent(self, suffix=""):
        """Body bytes sent for URL paths that end in `suffix`; by default API replies too."""
        return sum(request.sent for request in self.requests if request.path.endswith(suffix))

    @property
    def connections(self):
        """How many TCP connections were accepted."""
        return sum(port.accepted for port in self._ports)

    def reset(self):
        """Count from zero again. Faults and rates stay."""
        with self._changed:
            self.requests = []
            self.peak_connections = 0
            for port in self._ports:
                port.accepted = 0

    def fail(self, fault, *, times=1, path=None, after=0, at=None, method="GET", port=None):
        """Apply `fault` (see `faults`) to `times` matching requests, or to all if that is None.

        path    a glob on the file's path or the URL's (`/api/*`, `*`); by default, any file
        after   how many matching requests to let through first
        at      a file offset that the reply must cover; `flip`, `drop` and `stall` strike there
        method  None for any
        port    `hub` or `cdn`. Redirects match only where it is given

        Returns the `Rule`, whose `hits` counts.
        """
        rule = Rule(fault, times, path, after, at, method, port)
        self._rules.append(rule)
        return rule

    def heal(self):
        """Remove every fault."""
        self._rules = []

    def hold_after(self, nbytes):
        """Send exactly `nbytes` more bytes of files, then set `held` and wait for `release`."""
        with self._changed:
            self.held.clear()
            self._allowance = nbytes
            self._changed.notify_all()

    def release(self):
        """Let held bodies go on. Those whose client has gone end here, and count no more."""
        with self._changed:
            self._allowance = None
            self._changed.notify_all()

    def _answer(self, sock, request):
        self.requests.append(request)
        reply = routes.answer(self, request)
        for rule in list(self._rules):
            with self._changed:
                due = rule.takes(request, reply)
            if due:
                reply.at = rule.at
                reply = rule.fault(request, reply) or reply
        request.status = reply.status
        with ExitStack() as in_flight:
            if reply.blob and request.method == "GET":
                self._count_flight(+1)
                in_flight.callback(self._count_flight, -1)
            self._wait_until(time.monotonic() + self.latency)
            sock.sendall(head(reply))
            if request.method != "HEAD":
                self._send_body(sock, request, reply, in_flight.close)
                if reply.stop is not None:
                    readable(sock, timeout=reply.stall)
                    return False
        return reply.framing != "close" and request.headers.get("Connection") != "close"

    def _count_flight(self, change):
        with self._changed:
            self._in_flight += change
            self.peak_connections = max(self.peak_connections, self._in_flight)

    def _send_body(self, sock, request, reply, landed):
        body = memoryview(reply.body)[: reply.stop]
        untouched = reply.blob and body.obj is reply.blob.data.obj
        done, began = 0, time.monotonic()
        while done < len(body):
            size = min(len(body) - done, PIECE)
            if reply.blob:
                size = self._admit(sock, request, size)
                began = self._pace(began, size)
            else:
                request.sent += size
            if done + size == len(reply.body):
                landed()  # before the client can have it all, and ask for more
            if reply.framing == "chunked":
                sock.sendall(b"%x\r\n%b\r\n" % (size, body[done : done + size]))
            elif untouched and reply.blob.on_disk:
                with reply.blob.on_disk.open("rb", buffering=0) as file:
                    sock.sendfile(file, reply.start + done, size)
            else:
                sock.sendall(body[done : done + size])
            done += size
        if reply.framing == "chunked" and reply.stop is None:
            sock.sendall(b"0\r\n\r\n")

    def _admit(self, sock, request, size):
        """How many of `size` bytes may go in the next write. They count before `held` is set."""
        for rate in filter(None, (self.rate, self.link_rate)):
            size = min(size, max(int(rate * PACE), 1))
        with self._changed:
            while self._allowance == 0 and not self._is_down:
                self.held.set()
                self._changed.wait()
            if self._is_down or readable(sock, timeout=0):
                raise ConnectionAbortedError
            if self._allowance is not None:
                size = min(size, self._allowance)
                self._allowance -= size
            request.sent += size
        return size

    def _pace(self, due, size):
        """Wait as long as `size` bytes take after the time `due`; returns when that is."""
        floor = time.monotonic() - PACE  # oversleeping is made up for, but idling earns no burst
        if rate := self.rate:
            due = max(due, floor) + size / rate
        if rate := self.link_rate:
            with self._changed:
                self._link_free = max(self._link_free, floor) + size / rate
                due = max(due, self._link_free)
        self._wait_until(due)
        return due

    def _wait_until(self, moment):
        if (seconds := moment - time.monotonic()) > 0:
            with self._changed:
                self._changed.wait_for(lambda: self._is_down, seconds)


def head(reply):
    framing = {
        "length": {"Content-Length": len(reply.body)},
        "chunked": {"Transfer-Encoding": "chunked"},
        "close": {"Connection": "close"},
    }[reply.framing]
    lines = [f"HTTP/1.1 {reply.status} {responses.get(reply.status, 'Unknown')}"]
    lines += [f"{name}: {value}" for name, value in (framing | reply.headers).items()]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")
