"""Ways for a reply to go wrong, for `Hub.fail`.

Each function returns a fault: a callable `(request, reply)` that changes the reply in place, or
returns another. Any such callable will do, so a callback is a fault too. Where several apply to
one request, they run in the order in which they were added.
"""

import gzip as gziplib

from tests.support.wire import Reply

PAGES = {
    "html": (
        "text/html; charset=utf-8",
        b"<!DOCTYPE html>\n<html><head><title>Sign in</title></head>"
        b"<body><h1>Sign in to use this network</h1></body></html>\n",
    ),
    "xml": (
        "application/xml",
        b'<?xml version="1.0" encoding="UTF-8"?>\n'
        b"<Error><Code>InternalError</Code><Message>Try again.</Message></Error>\n",
    ),
}


def flip():
    """One wrong byte, at the rule's `at` or in the middle of the body."""

    def fault(request, reply):
        if body := bytearray(reply.body):
            body[reply.aim] ^= 0xFF
            reply.body = bytes(body)

    return fault


def drop(after=None):
    """The connection closes after this many body bytes, at the rule's `at`, or half way."""
    return stall(after, seconds=0)


def stall(after=None, *, seconds=600):
    """Like `drop`, but first silent until the client gives up, or for `seconds` at most."""

    def fault(request, reply):
        reply.stop = min(reply.aim if after is None else after, len(reply.body))
        reply.stall = seconds

    return fault


def status(code, *, retry_after=None, headers=(), body=b"Something went wrong.\n"):
    """Any status in the reply's place."""
    headers = {"Content-Type": "text/plain", **dict(headers)}
    if retry_after is not None:
        headers["Retry-After"] = str(retry_after)
    return lambda request, reply: Reply(code, dict(headers), body)


def page(kind="html", *, padded=False):
    """An `html` or `xml` error page with status 200; if `padded`, as long as the whole file."""
    content_type, text = PAGES[kind]

    def fault(request, reply):
        body = text.ljust(reply.blob.size)[: reply.blob.size] if padded else text
        return Reply(200, {"Content-Type": content_type}, body)

    return fault


def ignore_range(*, when_gzip=False):
    """The whole file with status 200: always, or only for a client that accepts gzip."""

    def fault(request, reply):
        if reply.blob and (not when_gzip or "gzip" in request.headers.get("Accept-Encoding", "")):
            reply.status, reply.start, reply.body = 200, 0, reply.blob.data
            reply.headers.pop("Content-Range", None)

    return fault


def wider(before=1000, after=1000):
    """A truthful 206 that holds more than was asked for."""

    def fault(request, reply):
        if reply.status == 206:
            reply.serve(reply.start - before, reply.end + after)

    return fault


def shorter(most=None):
    """A truthful 206 that holds the first `most` bytes of the range, or its first half."""

    def fault(request, reply):
        if reply.status == 206:
            size = min(most or (len(reply.body) + 1) // 2, len(reply.body))
            reply.serve(reply.start, reply.start + size)

    return fault


def range_as_200():
    """The range and its `Content-Range`, under status 200."""

    def fault(request, reply):
        if reply.status == 206:
            reply.status = 200

    return fault


def no_content_range():
    """A 206 that does not say what it holds."""
    return header("Content-Range", None)


def header(name, value):
    """A header set to `value`, or left out if that is None."""

    def fault(request, reply):
        reply.headers = {k: v for k, v in reply.headers.items() if k.lower() != name.lower()}
        if value is not None:
            reply.headers[name] = str(value)

    return fault


def chunked():
    """Chunked transfer encoding, and so no `Content-Length`."""
    return lambda request, reply: setattr(reply, "framing", "chunked")


def no_length():
    """A body that ends only where the connection does."""
    return lambda request, reply: setattr(reply, "framing", "close")


def gzip():
    """The body compressed, whatever the client accepts."""

    def fault(request, reply):
        reply.body = gziplib.compress(reply.body, compresslevel=1)
        reply.headers["Content-Encoding"] = "gzip"

    return fault


def call(function):
    """Run `function()` when the reply is chosen but not yet sent, and send it unchanged."""

    def fault(request, reply):
        function()

    return fault


def combine(*faults):
    """Several faults as one, in this order."""

    def combined(request, reply):
        for fault in faults:
            reply = fault(request, reply) or reply
        return reply

    return combined
