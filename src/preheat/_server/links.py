"""What a server gives to clients that will not send its token: its own URL, and signed grants."""

import base64
import hmac
import os
import re
import time
from typing import Literal

import msgspec
from aiohttp import web

from preheat._http.urls import place_of
from preheat._origins import Source
from preheat._server.access import is_proxied, remote_source
from preheat._server.replies import Refusal
from preheat._server.service import Service

_OWN_KEY = os.urandom(32)

Use = Literal["xet-token", "xet-data", "ollama-token", "ollama-data"]


class Grant(msgspec.Struct, frozen=True, array_like=True):
    """Leave to read one source, or one thing in it, by one route, for a while."""

    use: Use
    source: str
    subject: str
    until: int


def sign(service: Service, use: Use, source: Source, subject: str, until: int) -> str:
    """Text that can stand in a URL or a header."""
    grant = msgspec.json.encode(Grant(use, str(source), subject, until))
    text = base64.urlsafe_b64encode(grant).decode().rstrip("=")
    return f"{text}.{_signature(service, source, text)}"


def read_grant(text: str) -> tuple[Grant, Source] | None:
    """Unchecked. None if the text is no grant."""
    try:
        data = base64.urlsafe_b64decode(text.partition(".")[0] + "==")
        grant = msgspec.json.decode(data, type=Grant)
        source = remote_source(grant.source)
    except (ValueError, RecursionError, Refusal, msgspec.DecodeError):
        return None
    return (grant, source) if source.is_repo else None


def is_valid(service: Service, text: str, use: Use) -> bool:
    if (found := read_grant(text)) is None:
        return False
    (grant, source), (body, _, signature) = found, text.partition(".")
    true = _signature(service, source, body)
    is_signed = hmac.compare_digest(signature.encode(errors="replace"), true.encode())
    return is_signed and grant.use == use and time.time() < grant.until


def admit(service: Service, request: web.Request, text: str, use: Use) -> tuple[Source, str]:
    """A grant's source and subject. Whoever may read that source anyway needs no valid one."""
    access = service.access
    if found := read_grant(text):
        grant, source = found[0], service.core.named(found[1])
        if is_valid(service, text, use) or access.is_public(source) or access.is_trusted(request):
            return source, grant.subject
    raise Refusal(403, "This link or token is not valid, or has expired. Ask again.", "denied")


def _signature(service: Service, source: Source, text: str) -> str:
    """By the server's token, so that it holds on its peers and after a restart.

    What anyone can get is signed otherwise, or guesses of that token could be tried against it.
    """
    token = service.options.token or service.options.write_token
    key = token.encode() if token and not service.access.is_public(source) else _OWN_KEY
    return hmac.new(key, b"grant " + text.encode(errors="replace"), "sha256").hexdigest()[:32]


def own_url(request: web.Request) -> str:
    """Where the client reaches this server, by the word of the proxy nearest to the client."""
    forwarded = request.forwarded[0] if request.forwarded else {}

    def told(name: str) -> str:
        older = request.headers.get(f"X-Forwarded-{name}", "").partition(",")[0].strip()
        return forwarded.get(name, older)

    host, prefix = told("host") or request.host, told("prefix").rstrip("/")
    if told("port") and not re.search(r":\d+\Z", host):
        host += f":{told('port')}"
    place = place_of(f"{told('proto') or request.scheme}://{host}")
    if place is None or not re.fullmatch(r"(/[\w.~%-]+)*", prefix, re.ASCII):
        raise Refusal(
            400, "The request's Host, or its proxy's word on that, is not valid.", "request"
        )
    return place.root + prefix


def is_own_url_certain(request: web.Request) -> bool:
    """Proxies drop a client's `Connection`, and a tunnel that ends TLS has a port of its own."""
    address = request.get_extra_info("sockname")
    place = place_of(f"{request.scheme}://{request.host}")
    is_first_hop = request.headers.get("Connection", "").lower() == "keep-alive"
    is_own_port = place is not None and address is not None and place.port == address[1]
    return is_first_hop and is_own_port and not is_proxied(request)
