"""The process's connections: proxies, and the pool of idle ones.

urllib3 makes each connection, but its pools are not used: they log every URL, signed ones too, and
do not say whether a connection was reused. This module is imported at the first request.
"""

import atexit
import ipaddress
import os
import platform
import socket
import ssl
import struct
import sys
import threading
import time
from collections.abc import Callable
from http.client import BadStatusLine, HTTPException, HTTPResponse, LineTooLong
from http.client import HTTPConnection as BareConnection
from typing import NamedTuple, cast
from urllib.parse import quote, urlsplit

from urllib3.connection import HTTPConnection, HTTPSConnection, ProxyConfig
from urllib3.exceptions import HTTPError
from urllib3.util import Url

from preheat._errors import AccessError, Error, OriginError, TransientError, UsageError
from preheat._http.handshake import USUAL_WAY, Sign, Way
from preheat._http.tls import keychain_context, tls_context
from preheat._http.urls import URL_SAFE, Place, basic_auth, may_misread_password, place_of
from preheat._system.settings import ca_bundles, path_setting, setting

FAILURES = (OSError, HTTPException, HTTPError)
# An idle connection was closed, or still carried the tail of an overlong reply. Neither says
# anything of the server now.
_STALE = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError, BadStatusLine, LineTooLong)

# Twice the most connections that one load opens to a host.
_MAX_IDLE = 128
# Seconds. Past this, a NAT may have forgotten a connection, and using it costs a whole time-out.
_MAX_IDLE_TIME = 50.0
# Servers send one or two interim replies. One that never stops must not hold a request for ever.
_MAX_INTERIM = 20
# The kernel times a whole call, not a silence: in one wait, a time-out could take twice as long.
_WAITS = 16


class _PoolKey(NamedTuple):
    """A route: all that a connection depends on, so a changed setting never finds an old one."""

    place: Place
    proxy: Place | None
    proxy_auth: str
    way: Way
    bundles: tuple[str, ...] = ()
    extra_bundle: str = ""


_lock = threading.Lock()
_idle: dict[_PoolKey, list["Connection"]] = {}
# Routes whose certificate no file vouches for. On macOS, a company's authority is in the keychain.
_by_keychain: set[_PoolKey] = set()


class _FinalResponse(HTTPResponse):
    """Skips every interim reply, such as 103 Early Hints. The standard library skips only 100."""

    def begin(self) -> None:
        for _ in range(_MAX_INTERIM):
            super().begin()
            if self.status >= 200:
                return
            self.headers = None  # type: ignore[assignment]  # `begin` then reads on
        raise HTTPException


class Connection:
    """One connection to a host, which goes back to the pool when it is released."""

    def __init__(self, route: _PoolKey) -> None:
        self._route = route
        self._http = _unopened(route)
        self._http.response_class = _FinalResponse
        self._socket: socket.socket | None = None
        self._sign: Sign | None = None
        self._idle_since = 0.0

    def shutdown(self) -> None:
        """Wake a thread that waits on the socket."""
        if self._socket is not None:
            try:
                # `SSLSocket.shutdown` would drop the TLS layer, and a read would get ciphertext.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
            except OSError:
                return

    def set_timeout(self, seconds: float) -> None:
        if self._socket is not None:
            self._socket.settimeout(seconds)

    @property
    def can_fill(self) -> bool:
        return sys.platform == "linux" and type(self._socket) is socket.socket

    def fill(self, buffer: memoryview) -> int:
        """Receive a whole buffer in one call, or less if it comes slowly.

        With a time-out of its own, Python would poll, and take the GIL back, for each packet or
        so; here the kernel keeps the time.
        """
        assert self._socket is not None
        if (seconds := self._socket.gettimeout()) is not None:
            limit = struct.pack("ll", *divmod(max(int(seconds * 1e6 / _WAITS), 1), 10**6))
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            self._socket.settimeout(None)
        for _ in range(_WAITS):
            try:
                return self._socket.recv_into(buffer, 0, socket.MSG_WAITALL)
            except BlockingIOError:
                continue
        raise TimeoutError

    def close(self) -> None:
        self._http.close()

    def release(self) -> None:
        """Keep the connection for the next request. Its last reply must be read to the end."""
        self._idle_since = time.monotonic()
        with _lock:
            idle = _idle.setdefault(self._route, [])
            if self._http.sock is not None and len(idle) < _MAX_IDLE:
                idle.append(self)
                return
        self.close()

    def _is_usable(self) -> bool:
        return time.monotonic() - self._idle_since < _MAX_IDLE_TIME and self._http.is_connected

    def _ask(
        self,
        method: str,
        target: str,
        headers: dict[str, str],
        body: bytes | memoryview | None,
        timeout: float,
    ) -> HTTPResponse:
        route, http = self._route, self._http
        headers = {"Host": route.place.authority, **headers}
        if route.proxy and route.place.scheme == "http":
            target = route.place.root + target
            if route.proxy_auth:
                headers["Proxy-Authorization"] = route.proxy_auth
        try:
            http.timeout = timeout
            if http.sock is None:
                http.connect()
                # TLS inside a proxy's TLS wraps the socket. `sock` is unset by a closing reply.
                self._socket = getattr(http.sock, "socket", http.sock)
                if route.way.handshake is not None:
                    http.auto_open = 0  # a connection that opened itself again would skip it
                    place = cast(socket.socket, self._socket).getpeername()[:2]
                    self._sign = route.way.handshake(self._greet, place)
            if self._sign is not None:
                headers["Authorization"] = self._sign(method, target)
            # urllib3 sends any buffer as it is, though its annotation names only bytes.
            http.request(method, target, body=cast(bytes | None, body), headers=headers)
            # The standard library's reply reads straight into the caller's buffer.
            return BareConnection.getresponse(http)
        except BaseException:
            self.close()
            raise

    def _greet(self, target: str) -> Callable[[str], str]:
        self._http.request("GET", target)
        with BareConnection.getresponse(self._http) as reply:
            return lambda name: reply.getheader(name, "")


def exchange(
    method: str,
    url: str,
    place: Place,
    headers: dict[str, str],
    body: bytes | memoryview | None,
    way: Way = USUAL_WAY,
    *,
    what: str,
    timeout: float,
) -> tuple[Connection, HTTPResponse]:
    """Send one request, and read the reply's headers."""
    parts = urlsplit(url)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    target = quote(target, safe=URL_SAFE, errors="surrogateescape")
    route = _route_to(place, way)
    try:
        if connection := _take_idle(route):
            try:
                return connection, connection._ask(method, target, headers, body, timeout)
            except _STALE:
                pass
        try:
            connection = Connection(route)
            return connection, connection._ask(method, target, headers, body, timeout)
        except ssl.SSLCertVerificationError:
            if platform.system() != "Darwin" or route.bundles:
                raise
        _by_keychain.add(route)
        connection = Connection(route)
        return connection, connection._ask(method, target, headers, body, timeout)
    except FAILURES as error:
        failure = _explain(error, route, what)
    except UsageError:
        raise
    except ValueError:
        failure = OriginError(
            f"Cannot ask {place.authority} for {what}: a header would hold a character that HTTP "
            "cannot carry. Check the credentials, and the ETag that the origin lists."
        )
    raise failure  # Out here it has no context, which could quote the request.


def reason(error: BaseException) -> str:
    """Why a request failed, in words that hold nothing of the request."""
    while isinstance(error, HTTPError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, TimeoutError):
        return "it timed out"
    if isinstance(error, socket.gaierror):
        return "the host name was not found"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({getattr(error, 'reason', None) or 'the connection closed'})"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return "the connection closed early, or the reply was not HTTP"


def _explain(error: Exception, route: _PoolKey, what: str) -> Error:
    proxy = f" through the proxy {route.proxy.authority}" if route.proxy else ""
    failed = f"Cannot get {what} from {route.place.authority}{proxy}"
    if isinstance(error, ssl.SSLCertVerificationError):
        return OriginError(
            f"{failed}: its certificate is not trusted ({error.verify_message}). If it comes "
            "from a private authority, set SSL_CERT_FILE to that authority's certificate."
        )
    if getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return TransientError(f"{failed}: the reply was not TLS. Should the URL begin http://?")
    if str(error).startswith("Tunnel connection failed"):
        status = "".join(filter(str.isdigit, str(error)))[:3]
        kind = AccessError if status in ("401", "403", "407") else TransientError
        return kind(f"{failed}: the proxy replied {status}. Check HTTPS_PROXY and its password.")
    return TransientError(f"{failed}: {reason(error)}. Check the address and the network.")


def _take_idle(route: _PoolKey) -> Connection | None:
    while True:
        with _lock:
            if not _idle.get(route):
                return None
            connection = _idle[route].pop()
        if connection._is_usable():
            return connection
        connection.close()


def _route_to(place: Place, way: Way) -> _PoolKey:
    proxy, auth = None, ""
    name = f"{place.scheme}_proxy"
    url = setting(name, name.upper(), "all_proxy", "ALL_PROXY")
    if url and not way.skips_proxy and not _bypasses_proxy(place):
        url = url if "://" in url else f"http://{url}"
        if (proxy := place_of(url)) is None or may_misread_password(url):
            raise UsageError(
                f"The proxy in {name.upper()} or ALL_PROXY is not an http:// or https:// URL "
                f"(SOCKS is not supported). Write http://host:port, with any password "
                f"percent-encoded, or add {place.host} to NO_PROXY."
            )
        if userinfo := urlsplit(url).netloc.rpartition("@")[0]:
            auth = basic_auth(userinfo)
    if "https" not in (place.scheme, proxy and proxy.scheme):
        return _PoolKey(place, proxy, auth, way)
    return _PoolKey(place, proxy, auth, way, ca_bundles(), path_setting("AWS_CA_BUNDLE"))


def _bypasses_proxy(place: Place) -> bool:
    for entry in setting("no_proxy", "NO_PROXY").lower().replace(",", " ").split():
        name = entry.removesuffix(f":{place.port}").lstrip("*.").strip("[]")
        if entry == "*" or place.host == name or place.host.endswith(f".{name}"):
            return True
        try:
            if ipaddress.ip_address(place.host) in ipaddress.ip_network(name, strict=False):
                return True
        except ValueError:
            continue
    return False


def _unopened(route: _PoolKey) -> HTTPConnection:
    place, proxy = route.place, route.proxy
    first = proxy or place
    host = proxy.host if proxy else route.way.address or place.host
    if "https" not in (place.scheme, first.scheme):
        return HTTPConnection(host, first.port)
    if route in _by_keychain:
        context = keychain_context()
    else:
        context = tls_context(route.bundles, route.extra_bundle)
    if proxy is None or place.scheme == "http":
        return HTTPSConnection(host, first.port, ssl_context=context, server_hostname=first.host)
    connection = HTTPSConnection(
        proxy.host,
        proxy.port,
        ssl_context=context,
        proxy=Url(proxy.scheme, host=proxy.host, port=proxy.port),
        proxy_config=ProxyConfig(context, False, None, None),
    )
    headers = {"Proxy-Authorization": route.proxy_auth} if route.proxy_auth else {}
    connection.set_tunnel(place.host, place.port, headers, scheme=proxy.scheme)
    return connection


def _drop_all() -> None:
    # Closing sends nothing, so in a forked child it leaves the parent's connections as they are.
    global _lock, _idle
    dropped, _idle = _idle, {}
    _lock = threading.Lock()
    for connections in list(dropped.values()):
        for connection in connections:
            connection.close()


os.register_at_fork(after_in_child=_drop_all)
atexit.register(_drop_all)
