"""Odd replies: the right bytes or an error, never anything else."""

import threading

import pytest

from preheat._errors import ChangedError, TransientError
from tests.origins.helpers import DATA, NAME, OpenedModel, drain
from tests.support import faults
from tests.support.faults import combine, header

WHOLE = faults.ignore_range()
SIZE = len(DATA)


@pytest.fixture
def web(hub):
    hub.add("org/name", {NAME: DATA, "config.json": b"{}".ljust(500)})
    return OpenedModel(hub.plain_url("org/name"))


def longer(request, reply):
    reply.body = bytes(reply.body) + b"!"


def cut(request, reply):
    reply.body = reply.body[:-1]


@pytest.mark.parametrize(
    ("fault", "extent", "requests"),
    [
        (faults.wider(), (4000, 10_000, True), 1),
        (faults.shorter(), (5000, 7000, True), 1),
        (faults.range_as_200(), (5000, 9000, True), 1),
        (faults.no_content_range(), (5000, 9000, True), 1),
        (faults.chunked(), (5000, 9000, True), 1),
        (faults.no_length(), (5000, 9000, True), 1),
        (header("Content-Range", "bytes 5000-8999/*"), (5000, 9000, True), 1),
        (header("ETag", None), (5000, 9000, True), 1),
        (WHOLE, (0, SIZE, True), 1),
        (combine(WHOLE, header("Content-Type", "text/html")), (0, SIZE, True), 1),
        (combine(faults.range_as_200(), faults.no_content_range()), (0, SIZE, True), 2),
        (combine(WHOLE, faults.chunked()), (0, SIZE, False), 2),
        (combine(WHOLE, faults.no_length()), (0, SIZE, False), 2),
        (combine(WHOLE, faults.gzip(), faults.chunked()), (0, SIZE, False), 2),
        (faults.gzip(), (0, SIZE, False), 2),
        (combine(faults.no_content_range(), faults.chunked()), (0, SIZE, False), 2),
    ],
)
def test_bytes_are_placed_by_what_the_reply_says(hub, web, fault, extent, requests):
    rule = hub.fail(fault, times=None)
    reply = web.ask(web.stat(), 5000, 9000)
    assert (reply.start, reply.end, reply.sized) == extent
    assert drain(reply) == DATA[reply.start : reply.end]
    assert rule.hits == requests
    assert {request.headers["Accept-Encoding"] for request in hub.requests} == {"identity"}


@pytest.mark.parametrize(
    "fault",
    [
        faults.drop(),
        combine(faults.chunked(), faults.drop()),
        combine(faults.no_length(), faults.drop()),
        combine(faults.wider(), faults.no_content_range()),
        combine(faults.shorter(), faults.no_content_range()),
        combine(faults.chunked(), longer),
        faults.wider(before=-1),
        longer,
        header("Content-Range", "nonsense"),
        header("Content-Range", "bytes 8999-5000/300000"),
        header("Content-Encoding", "br"),
        combine(WHOLE, cut),
        combine(WHOLE, cut, faults.chunked()),
        combine(WHOLE, longer, faults.chunked()),
        combine(WHOLE, longer, faults.gzip()),
        combine(faults.gzip(), cut),
        combine(faults.gzip(), faults.flip()),
        *map(faults.status, (204, 408, 416, 429, 500, 502, 503)),
        faults.status(416, headers={"Content-Range": f"bytes */{SIZE}"}),
    ],
)
def test_an_unclear_or_broken_reply_is_transient(hub, web, fault):
    file = web.stat()
    hub.fail(fault, times=None)
    with pytest.raises(TransientError, match=rf"(?=.*{NAME})(?=.*127\.0\.0\.1)"):
        drain(web.ask(file, 5000, 9000))
    hub.heal()
    assert web.read(file) == DATA


@pytest.mark.parametrize("path", [NAME, "config.json"])
@pytest.mark.parametrize("kind", ["html", "xml"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("label", [header("ETag", '"page"'), header("Content-Type", None)])
def test_an_error_page_is_named(hub, web, path, kind, padded, label):
    hub.fail(combine(faults.page(kind, padded=padded), label))
    with pytest.raises(TransientError, match="error page"):
        web.ask(web.stat(path), 0, 100)


@pytest.mark.parametrize("path", ["index.html", "README.md", "robot.urdf"])
def test_a_file_that_is_markup_is_no_error_page(hub, path):
    content = faults.PAGES["xml"][1]
    hub.add("org/name", {path: content})
    hub.fail(combine(WHOLE, header("Content-Type", "application/xml")), times=None, method=None)
    web = OpenedModel(hub.plain_url("org/name"))
    assert web.read(web.stat(path)) == content


@pytest.mark.parametrize(
    "fault",
    [
        header("ETag", '"other"'),
        combine(header("ETag", None), header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")),
        header("Content-Range", f"bytes 5000-8999/{SIZE + 1}"),
        faults.status(416, headers={"Content-Range": "bytes */100"}),
        faults.status(412),
        faults.status(404),
    ],
)
def test_a_reply_from_another_version_is_a_change(hub, web, fault):
    hub.fail(fault)
    with pytest.raises(ChangedError, match=NAME):
        web.ask(web.stat(), 5000, 9000)


@pytest.mark.parametrize("form", ['W/"{}"', '"{}-gzip"', 'W/"{}-gzip"', "{}"])
@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_rewritten_etag_is_the_same_version(hub, web, form, method):
    file = web.stat()
    hub.fail(header("ETag", form.format(file.etag.strip('"'))), method=method)
    again = web.stat()
    assert (again.key, web.read(again)) == (file.key, DATA)
    assert ("If-Match" if method == "GET" else "If-Unmodified-Since") in hub.requests[-1].headers


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "Mon, 01 Jan 2024 00:01:00 GMT", "Date": "1 Jan 2024 00:00:00 GMT"}, 60),
        ({"Retry-After": "Mon, 01 Jan 2024 00:01:00 GMT"}, 0),
        ({"RateLimit": '"resolvers";r=0;t=55'}, 55),
        ({"Retry-After": "soon"}, None),
    ],
)
def test_a_limit_says_how_long_to_wait(hub, web, headers, seconds):
    hub.fail(faults.status(429, headers=headers))
    with pytest.raises(TransientError) as caught:
        web.read()
    assert caught.value.retry_after == seconds


def test_a_stall_times_out(hub, web):
    hub.fail(faults.stall())
    with pytest.raises(TransientError, match="timed out"):
        drain(web.ask(web.stat(), timeout=0.3))


def test_abort_wakes_a_waiting_read(hub, web):
    hub.fail(faults.stall())
    reply = web.ask(web.stat(), timeout=3600)
    threading.Timer(0.1, reply.abort).start()
    with pytest.raises(TransientError, match="stopped"):
        drain(reply)
