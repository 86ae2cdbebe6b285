"""One Preheat server, as its clients see it. docs/reference/server-api.md has the routes."""

import hashlib
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar
from urllib.parse import urlencode

import msgspec
from blake3 import blake3

from preheat._errors import (
    AccessError,
    ChangedError,
    Error,
    NotFoundError,
    OriginError,
    PartlyReplacedError,
    ServerOwnedError,
    TransientError,
    UsageError,
)
from preheat._http import Client
from preheat._http.response import Response
from preheat._http.urls import base_url, place_of
from preheat._manifest import DECODE_ERRORS, MAX_HEADER_SIZE
from preheat._origins.group import LAN, Greeting, check_token, group_key
from preheat._system.settings import setting

T = TypeVar("T")

API = 1
DEFAULT_PORT = 7070
DIGEST_HEADER = "X-Preheat-Digest"
CACHE_HEADER = "X-Preheat-Cache"
ONLY_CACHED = {"cached": "1"}
"""In a query: the server is to fetch nothing for the answer."""
OWNER_HEADER = "X-Preheat-Owner"
"""On a denial: the server has models of its own under the name's owner."""
PARTLY_REPLACED = "PartlyReplaced"
"""An error's code: the origin would give a client that has seen nothing a mix of two versions."""
PENDING = 202
"""The server is waiting for its origin: ask again."""
TIMEOUT = 6.0
"""A working server starts every reply within 4.5 s, whatever its origin does."""

# A server that cost time or sent wrong bytes is left alone for this long.
_REST = 60.0
# One that refuses connections costs nothing to ask, and is probably restarting.
_SHORT_REST = 2.0
_COSTLY = 0.5
_REFUSALS = {
    401: AccessError,
    403: AccessError,
    404: NotFoundError,
    409: ServerOwnedError,
    412: ChangedError,
}


class Health(msgspec.Struct):
    """A server's reply to `/healthz`."""

    status: str
    id: str
    api: list[int]


class _ErrorReply(msgspec.Struct):
    """The body of a server's error reply."""

    error: str


class RefusedError(OriginError):
    """The server works, but cannot or may not give this. Private."""

    status = 0
    """Of its reply, if it made one."""


class OwnerDeniedError(AccessError):
    """A server keeps this client from a name that may be the server's own. Private."""


def rank(server_id: str, key: str) -> bytes:
    """Rendezvous hashing: of several servers, the one that ranks highest has the key's file."""
    return hashlib.sha256(f"{server_id}\n{key}".encode()).digest()


def server_url(text: str, what: str) -> str:
    """A server's URL, or `LAN`. A bare host means plain HTTP on the default port."""
    url = text.strip("'\"")
    if url.lower() == LAN:
        return LAN
    if "://" not in url:
        host, _, path = url.partition("/")
        port = "" if re.search(r":\d+$", host) else f":{DEFAULT_PORT}"
        url = f"http://{host}{port}/{path}"
    if re.search(r"[@?#]", url) or not (url := base_url(url)):
        raise UsageError(
            f"{what} holds something that is not a server's URL. Write http://host:7070, with "
            "commas between several, and give the token in PREHEAT_TOKEN."
        )
    return url


def token_setting(name: str) -> str:
    if not re.fullmatch(r"[!-~]*", token := setting(name)):
        raise UsageError(f"{name} holds a space or a character outside ASCII. Use another token.")
    return token


class Server:
    """The server at one address of a URL's host. Any thread may use it."""

    def __init__(
        self, url: str, address: str, headers: Mapping[str, str], greeting: Greeting | None = None
    ) -> None:
        """A listed server is sent `headers`. One that was discovered is given a `greeting`."""
        self.url, self.address = url, address
        place = place_of(url)
        assert place is not None
        self.host = place._replace(host=address or place.host).authority
        self.name = place.host
        """For people to read."""
        self.is_local = False
        """Whether it is on this machine."""
        self.is_discovered = greeting is not None
        self._headers, self._greeting = headers, greeting
        self._client = Client(url, headers, address=address, handshake=greeting)
        self.id = ""
        """Empty until it has answered, and again once it has failed."""
        self._id_before = ""
        self.rests_until = 0.0
        """Wall-clock time, since other processes read it. Zero unless it failed last."""
        self.why = ""
        self.on_failure: Callable[[Server, bool], object] = lambda server, costly: None

    @property
    def last_id(self) -> str:
        return self.id or self._id_before

    def fail(self, why: str, *, costly: bool) -> None:
        """Take it out of use. It comes back by answering `check`, after a rest."""
        self._id_before, self.id, self.why = self.last_id, "", why
        self.rests_until = max(self.rests_until, time.time() + (_REST if costly else _SHORT_REST))
        self.on_failure(self, costly)

    def check(self, timeout: float, *, hang_up: bool = False) -> str:
        """Its id, if it is up and speaks this API."""
        url, what = f"{self.url}/healthz", "the server's health"
        headers = {"Connection": "close"} if hang_up else None
        with self._client.request("GET", url, what=what, timeout=timeout, headers=headers) as it:
            body = it.read(1 << 16)
        try:
            health = msgspec.json.decode(body, type=Health)
        except DECODE_ERRORS:
            raise OriginError(f"{self.host} does not answer as a Preheat server.") from None
        if health.status != "ok" or not health.id:
            raise OriginError(f"{self.host} is shutting down.")
        if API not in health.api:
            raise OriginError(f"{self.host} speaks another version of the API. Upgrade Preheat.")
        return health.id

    def request(
        self,
        method: str,
        route: str,
        query: Mapping[str, str],
        *,
        what: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | memoryview | None = None,
        writes: bool = False,
        timeout: float = TIMEOUT,
    ) -> Response:
        """A reply that is no refusal. A server that gives no reply at all is taken out of use.

        With `writes`, it is made on the strength of PREHEAT_WRITE_TOKEN.
        """
        if not self.id:
            raise OriginError(self.why)
        url = f"{self.url}/v{API}/{route}?{urlencode(query, errors='surrogateescape')}"
        began = time.monotonic()
        try:
            response = (self._writer() if writes else self._client).request(
                method, url, what=what, headers=headers, body=body, timeout=timeout
            )
            if response.status < 400:
                return response
            with response:
                error = self._refusal(response)
        except OriginError as failure:
            self.fail(str(failure), costly=time.monotonic() - began > _COSTLY)
            raise
        raise error

    def _writer(self) -> Client:
        token = token_setting("PREHEAT_WRITE_TOKEN")
        if (greeting := self._greeting) is None:
            headers = {**self._headers, "Authorization": token and f"Bearer {token}"}
            return Client(self.url, headers, address=self.address)
        check_token(token, "PREHEAT_WRITE_TOKEN")
        key = group_key(token, greeting.key)
        return Client(self.url, handshake=Greeting(key, greeting.member_id, writes=True))

    def _refusal(self, response: Response) -> Error:
        try:
            said = msgspec.json.decode(response.read(1 << 16), type=_ErrorReply).error
        except DECODE_ERRORS:
            raise TransientError(f"{self.host} replied {response.status}.") from None
        kind = _REFUSALS.get(response.status, RefusedError)
        if response.header(OWNER_HEADER):
            kind = OwnerDeniedError
        elif response.header("X-Error-Code") == PARTLY_REPLACED:
            kind = PartlyReplacedError
        if isinstance(error := kind(f"{self.host} says: {said}"), RefusedError):
            error.status = response.status
        return error

    def decode(self, response: Response, parse: Callable[[bytes], T]) -> T:
        """A JSON reply. One that is damaged takes the server out of use."""
        try:
            body = response.read(MAX_HEADER_SIZE)
            if blake3(body).hexdigest() != response.header(DIGEST_HEADER):
                raise ValueError
            return parse(body)
        except (Error, *DECODE_ERRORS):
            self.fail(f"{self.host} sent a damaged reply for {response.what}.", costly=True)
            raise OriginError(self.why) from None
        finally:
            response.close()
