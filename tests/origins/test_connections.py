import socket
import sys

import pytest

from preheat._errors import AccessError, OriginError, TransientError, UsageError
from preheat._http import Client
from preheat._http.urls import place_of
from tests.origins.helpers import (
    DATA,
    NAME,
    WAIT,
    OpenedModel,
    drain,
    everything_in,
    in_child,
    serve_data,
)
from tests.support.servers import Nginx
from tests.support.wire import readable

BUNDLES = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"]


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    with Nginx(tmp_path_factory.mktemp("tls"), tls=True) as server:
        server.put({NAME: DATA})
        yield server


@pytest.fixture
def web(hub):
    hub.add("org/name", {NAME: DATA})
    return OpenedModel(hub.plain_url("org/name"))


def test_connections_are_kept_for_every_origin_of_the_process(hub, web):
    file = web.stat()
    for opened in (web, OpenedModel(hub.plain_url("org/name"))):
        replies = [opened.ask(file, at, at + 10) for at in range(0, 700, 10)]
        assert b"".join(map(drain, replies)) == DATA[:700]
    assert hub.connections == 70


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_makes_its_own_connection(hub, web):
    file = web.stat()
    assert in_child(lambda: web.read(file) == DATA)
    assert web.read(file) == DATA
    assert hub.connections == 2


def test_only_a_dead_idle_connection_is_retried(tiny):
    server = tiny(lambda request: None if len(server.requests) == 2 else serve_data(request))
    assert OpenedModel(server.url).read() == DATA
    assert len(server.requests) == 3
    dead = tiny(lambda request: None)
    with pytest.raises(TransientError, match=NAME):
        OpenedModel(dead.url).stat()
    assert len(dead.requests) == 1


@pytest.mark.parametrize("value", ["SECRET\nX: y", "SECRET\u20ac"])
def test_a_header_that_http_cannot_carry_is_refused_and_not_quoted(tiny, value):
    server = tiny(serve_data)
    with pytest.raises(OriginError, match="header") as caught:
        Client().request("GET", server.url, what=NAME, timeout=WAIT, headers={"If-Match": value})
    assert "SECRET" not in everything_in(caught.value)
    assert not server.requests


def test_late_bytes_of_one_reply_do_not_spoil_the_next(tiny):
    def answer(request):
        if len(server.requests) == 2:  # too late for the pool to see them
            request.wfile.write(b"past the length that was given\n")
        return serve_data(request)

    server = tiny(answer)
    assert OpenedModel(server.url).read() == DATA
    assert len(server.requests) == 3


def test_no_network_is_transient(nowhere, monkeypatch):
    def no_such_host(*_):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    with pytest.raises(TransientError, match="connection refused"):
        OpenedModel(f"{nowhere}/a/b/c/").stat()
    monkeypatch.setattr(socket, "getaddrinfo", no_such_host)
    with pytest.raises(TransientError, match="host name was not found"):
        OpenedModel("http://localhost:1").stat()


@pytest.mark.parametrize("name", BUNDLES)
def test_each_ca_bundle_is_honoured(tls, monkeypatch, name):
    for other in [*BUNDLES, "SSL_CERT_DIR"]:
        monkeypatch.delenv(other, raising=False)
    with pytest.raises(OriginError, match=r"not trusted.*SSL_CERT_FILE") as caught:
        OpenedModel(tls.url).stat()
    assert not isinstance(caught.value, TransientError)
    monkeypatch.setenv(name, str(tls.ca))
    assert OpenedModel(tls.url).read() == DATA


def test_a_missing_bundle_is_named(tls, monkeypatch, tmp_path):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "absent.pem"))
    with pytest.raises(UsageError, match=r"absent\.pem"):
        OpenedModel(tls.url).stat()


@pytest.mark.parametrize("name", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
def test_a_plain_proxy_with_a_password(tiny, nowhere, monkeypatch, name):
    proxy = tiny(serve_data)
    monkeypatch.setenv(name, proxy.url.replace("http://", "me:pw@"))
    assert OpenedModel(f"{nowhere}/a/b/c/").read() == DATA
    assert {(path, sent["Proxy-Authorization"]) for _, path, sent in proxy.requests} == {
        (f"{nowhere}/a/b/c/{NAME}", "Basic bWU6cHc=")
    }


def test_tls_through_a_proxy(tiny, tls, monkeypatch):
    def tunnel(request):
        if request.headers["Proxy-Authorization"] != "Basic bWU6cHc=":
            return 407, {}, b""
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(("127.0.0.1", tls.port)) as far:
            peers = {far: request.connection, request.connection: far}
            sockets = {sock.fileno(): sock for sock in peers}
            while data := (ready := sockets[readable(*peers)[0]]).recv(1 << 16):
                peers[ready].sendall(data)

    proxy = tiny(tunnel)
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.ca))
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:pw@"))
    assert OpenedModel(tls.url).read() == DATA
    assert [request[:2] for request in proxy.requests] == [("CONNECT", f"127.0.0.1:{tls.port}")]
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:SECRET@"))
    with pytest.raises(AccessError, match="proxy replied 407") as caught:
        OpenedModel(tls.url).stat()
    assert "SECRET" not in everything_in(caught.value)


@pytest.mark.parametrize("entries", ["*", "a.test, 127.0.0.1", "127.0.0.0/8", "127.0.0.1:{port}"])
def test_no_proxy(tiny, nowhere, monkeypatch, entries):
    server = tiny(serve_data)
    monkeypatch.setenv("HTTP_PROXY", nowhere)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1:1")
    with pytest.raises(TransientError, match="through the proxy"):
        OpenedModel(server.url).stat()
    monkeypatch.setenv("NO_PROXY", entries.format(port=server.server_port))
    assert OpenedModel(server.url).read() == DATA


def test_a_socks_proxy_is_named(web, nowhere, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", nowhere.replace("http", "socks5"))
    with pytest.raises(UsageError, match="SOCKS"):
        web.stat()


@pytest.mark.parametrize(
    ("home", "other", "shared"),
    [
        ("https://hub", "https://HUB:443", True),
        ("http://hub", "https://hub", True),
        ("https://hub", "http://hub", False),
        ("https://hub:8", "http://hub:8", False),
        ("https://hub", "https://hub:8443", False),
        ("https://hub", "https://cdn.hub", False),
    ],
)
def test_where_credentials_may_go(home, other, shared):
    assert place_of(home).shares_credentials_with(place_of(other)) == shared


def test_a_discarded_body_that_comes_in_pieces_keeps_its_connection(tiny, monkeypatch):
    monkeypatch.setattr("preheat._http.response._DRAIN_TIME", WAIT)
    ports = set()

    def answer(request):
        ports.add(request.client_address[1])
        return 404, {}, bytes(60_000)

    url = tiny(answer).url
    for _ in range(3):
        Client().request("GET", url, what="a file", timeout=WAIT).discard()
    assert len(ports) == 1


def test_a_body_that_falls_silent_gives_what_came_and_times_out(tiny):
    server = tiny(lambda request: (200, {"Content-Length": len(DATA) + 1}, DATA))
    got, buffer = bytearray(), memoryview(bytearray(1 << 20))
    with Client().request("GET", server.url, what="a file", timeout=WAIT) as response:
        response.set_timeout(1)

        def read_all():
            while count := response.readinto(buffer):
                got.extend(buffer[:count])

        with pytest.raises(TransientError, match="timed out"):
            read_all()
    assert got == DATA or sys.platform != "linux"
