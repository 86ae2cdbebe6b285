"""Lets ollama in. It can send no token, but signs a URL with a key of its own to be given one."""

import base64
import hashlib
import re
import time
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

from preheat._origins import Source
from preheat._server import links
from preheat._server.replies import Refusal, json_reply
from preheat._server.service import Service
from preheat._server.threads import in_thread
from preheat._system.settings import path_setting

KEYS = "PREHEAT_OLLAMA_KEYS"
_LIFE = 3600  # seconds; ollama then signs again
_SKEW = 600  # between its clock and this one
_SSH_KEY = b"\0\0\0\x0bssh-ed25519\0\0\0\x20"
_NO_BODY = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()


def admit(service: Service, request: web.Request, source: Source) -> None:
    """Raise unless this request may read this source."""
    text = request.headers.get("Authorization", "").partition(" ")[2]
    found = links.read_grant(text)
    if found and found[1] == source and links.is_valid(service, text, "ollama-token"):
        return
    try:
        service.access.admit(request, source)
    except Refusal as refusal:
        if refusal.status == 401:
            realm = f"{links.own_url(request)}/v2/{quote(source.repo)}/login"
            refusal.headers["WWW-Authenticate"] = f'Bearer realm="{realm}"'
        raise


def signer(authorization: str, url: str) -> str:
    """The key that has signed this URL, in the form of its `.pub` file. Empty if none has."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        key, signature = map(base64.b64decode, authorization.split(":"))
        public = Ed25519PublicKey.from_public_bytes(key.removeprefix(_SSH_KEY))
        public.verify(signature, f"GET,{url},{_NO_BODY}".encode())
    except (ValueError, InvalidSignature):
        return ""
    return f"ssh-ed25519 {base64.b64encode(key).decode()}"


def lists(data: bytes, line: str) -> bool:
    """Whether a file of keys has this line. A comment may follow it."""
    text = data.decode(
        "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
    )
    return any(listed.split()[:3] == line.split() for listed in text.splitlines())


async def login(service: Service, request: web.Request, source: Source) -> web.Response:
    root, signed_at = links.own_url(request), request.query.get("ts", "")
    key = signer(request.headers.get("Authorization", ""), root + request.raw_path)
    if not key:
        message = (
            f"This is not signed for {root}. If that is not the server's address, its proxy has to "
            "send Host and X-Forwarded-Proto."
        )
        raise Refusal(401, message, "denied")
    if not re.fullmatch(r"[0-9]{1,12}", signed_at) or abs(int(signed_at) - time.time()) > _SKEW:
        raise Refusal(401, "The clocks of ollama and the server differ. Set them.", "denied")
    # With the URL in the line, no other registry can pass on what the key has signed for it.
    line, path = f"{root} {key}", path_setting(KEYS)
    try:
        keys = await in_thread(Path(path).read_bytes) if path else b""
    except OSError as error:
        raise Refusal(500, f"Cannot read the file in {KEYS}: {error.strerror}.", "store") from None
    if not lists(keys, line):
        message = (
            f"This Preheat server does not know this ollama. On the server, {KEYS} has to name a "
            f"file with the line: {line}"
        )
        raise Refusal(403, message, "denied")
    token = links.sign(service, "ollama-token", source, "", int(time.time()) + _LIFE)
    return json_reply({"token": token})
