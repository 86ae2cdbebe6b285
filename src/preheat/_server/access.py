"""Who may ask for what, and which sources the server will fetch at all."""

import base64
import binascii
import hmac
import ipaddress
import os
import posixpath
import re
import weakref
from fnmatch import fnmatchcase

from aiohttp import HttpVersion11, web

from preheat._http.urls import place_of
from preheat._origins import Source, group, parse_source
from preheat._origins.source import REMOTE, TEMPLATE
from preheat._server.options import ServerOptions, is_loopback
from preheat._server.origins import aliased
from preheat._server.replies import Refusal
from preheat._server.threads import in_thread
from preheat._system.loopback import is_own_account

IS_PUBLIC = web.RequestKey("is_public", bool)
_IS_LOCAL = web.RequestKey("is_local", bool)
_FROM_A_PROXY = re.compile(r"forwarded|via|x-forwarded-.*|x-real-ip", re.IGNORECASE)


class AccessPolicy:
    """The checks that a request passes before anything is looked up for it."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._is_own: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()
        """By connection."""
        self._sessions: weakref.WeakKeyDictionary[object, tuple[group.Session, bool]]
        """By greeted connection, with whether it is a writer's."""
        self._sessions = weakref.WeakKeyDictionary()
        self._keys: dict[bool, bytes] = {}
        """A reader's and a writer's. Only a member gives proofs, and none of a short token."""
        if group.LAN in options.peers:
            self._keys[False] = group.group_key(options.token)
            if len(options.write_token) >= group.SHORTEST_TOKEN:
                self._keys[True] = group.group_key(options.write_token, self._keys[False])

    def greet(self, member_id: str, request: web.Request) -> web.Response:
        """Prove to have the token, and take signed requests on this connection from now on."""
        writes, transport = "writes" in request.query, request.transport
        if writes not in self._keys or transport is None:
            raise Refusal(403, "This server is no member, or takes no writes as one.", "denied")
        place = transport.get_extra_info("sockname")[:2]
        nonces = request.query.get("nonce", ""), os.urandom(16).hex()
        session = group.Session(self._keys[writes], member_id, place, nonces)
        self._sessions[transport] = session, writes
        headers = {group.NONCE_HEADER: nonces[1], group.PROOF_HEADER: session.proof}
        return web.Response(status=204, headers=headers)

    def _is_signed(self, request: web.Request, *, by_writer: bool = False) -> bool:
        if request.transport is None or request.transport not in self._sessions:
            return False
        session, writes = self._sessions[request.transport]
        given = request.headers.get("Authorization", "")
        return writes >= by_writer and session.has_signed(given, request.method, request.raw_path)

    async def identify(self, request: web.Request) -> None:
        """With no token, only the account that started the server may read what is not public."""
        options, transport = self._options, request.transport
        if transport and not options.token and is_loopback(options.host) and _is_direct(request):
            if transport not in self._is_own:
                socket = transport.get_extra_info("socket")
                self._is_own[transport] = await in_thread(lambda: is_own_account(socket))
            request[_IS_LOCAL] = self._is_own[transport]

    def is_trusted(self, request: web.Request, *, basic: bool = False) -> bool:
        """Whether the request may read every source. `basic` takes a browser's password too."""
        options, given = self._options, _token(request, basic=basic)
        if _same(given, options.token) or _same(given, options.write_token):
            return True
        return bool(request.get(_IS_LOCAL)) or self._is_signed(request)

    def is_public(self, source: Source) -> bool:
        """Each file of a snapshot has the snapshot's standing, so only folders are matched."""
        bases = [source.base]
        if source.scheme == "preheat":  # to stock clients, and in `org/*`, it has the hub's name
            bases.append(source.under("hf").base)
        if behind := aliased(self._options.aliases, source):
            bases.append(behind.base)
        # `hf://org` is a repo with no owner, not the folder that `org/*` stands for.
        has_no_owner = source.is_repo and "/" not in source.repo
        names = bases if has_no_owner else [*bases, *(f"{base}/" for base in bases)]
        return any(fnmatchcase(name, pattern) for name in names for pattern in self._options.public)

    def admit(self, request: web.Request, source: Source) -> None:
        """Raise unless this request may read this source."""
        if self.is_public(source):
            request[IS_PUBLIC] = True
        elif not self.is_trusted(request):
            raise self.denial()
        if not source.is_repo and not self._is_allowed(source):
            message = f"This server does not fetch from {source.base}. Start it with --allow."
            raise Refusal(403, message, "denied")

    def may_read(self, source: Source, *, trusted: bool) -> bool:
        """Whether `admit` would pass a request that is `trusted`, or one that is not."""
        return (trusted or self.is_public(source)) and (source.is_repo or self._is_allowed(source))

    def admit_writer(self, request: web.Request) -> None:
        if not self._options.write_token:
            message = "This server is read-only. Start it with PREHEAT_WRITE_TOKEN set."
            raise Refusal(403, message, "denied")
        is_bearer = _same(_token(request), self._options.write_token)
        if not (is_bearer or self._is_signed(request, by_writer=True)):
            message = "This needs the server's write token (PREHEAT_WRITE_TOKEN) as a bearer token."
            raise Refusal(401, message, "denied", {"WWW-Authenticate": "Bearer"})

    def denial(self, scheme: str = "Bearer") -> Refusal:
        if self._options.token:
            message = (
                "This Preheat server wants its token: give it as PREHEAT_TOKEN to Preheat, and as "
                "HF_TOKEN to other programs."
            )
            return Refusal(401, message, "denied", {"WWW-Authenticate": scheme})
        message = "This Preheat server has no token, so it gives only what --public matches"
        if is_loopback(self._options.host):
            message += ", except to its own account's programs that reach it directly, as localhost"
        return Refusal(403, f"{message}. Start it with PREHEAT_TOKEN set.", "denied")

    def _is_allowed(self, source: Source) -> bool:
        folder = source.base
        if TEMPLATE in source.path and folder.count("/") > 2:
            folder = posixpath.dirname(folder)  # its index is looked for there
        # Some web servers climb on `..;`, or decode twice.
        if source.userinfo or source.query or source.query_hash:
            return False
        if re.search(r"(?i)/\.\.|%(25)*(2e|2f|5c)", source.join(source.path)):
            return False
        return any(f"{folder}/".startswith(f"{prefix}/") for prefix in self._options.allowed)


def remote_source(text: str) -> Source:
    """A source that a client sent. It never stands for a path on this machine."""
    if REMOTE.match(text) and (source := parse_source(text)).scheme != "local":
        return source
    message = "Give a source that begins with hf://, preheat://, s3://, gs://, az:// or http(s)://."
    raise Refusal(400, message, "request")


def _token(request: web.Request, *, basic: bool = False) -> bytes:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    given = value.strip().encode(errors="replace")
    if basic and scheme.lower() == "basic":
        try:
            return base64.b64decode(given).partition(b":")[2]
        except binascii.Error:
            return b""
    return given if scheme.lower() == "bearer" else b""


def _same(given: bytes, token: str) -> bool:
    return bool(token) and hmac.compare_digest(given, token.encode())


def is_proxied(request: web.Request) -> bool:
    """As it comes, nginx adds no header, but speaks HTTP/1.0."""
    return request.version < HttpVersion11 or any(map(_FROM_A_PROXY.fullmatch, request.headers))


def _is_direct(request: web.Request) -> bool:
    """False for what a proxy passed on, or a web page sent: from its site, or by a rebound name."""
    headers = request.headers
    if is_proxied(request):
        return False
    is_link = headers.get("Sec-Fetch-Mode") == "navigate" and request.path == "/"
    if "Origin" in headers or (headers.get("Sec-Fetch-Site", "").endswith("-site") and not is_link):
        return False
    place = place_of(f"http://{headers.get('Host', 'localhost')}")
    host = place.host.rstrip(".") if place else ""
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
