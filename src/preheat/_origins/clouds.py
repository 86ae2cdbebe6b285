"""What the three clouds share: how a bucket is reached, and credentials that expire."""

import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from preheat._errors import AccessError, TransientError, UsageError
from preheat._http import Client
from preheat._http.response import Response
from preheat._http.urls import base_url, place_of
from preheat._manifest import DECODE_ERRORS
from preheat._system.forks import renewed_in_child
from preheat._system.settings import flag

T = TypeVar("T")

METADATA_URL = "http://169.254.169.254"
MAX_TOKEN_REPLY = 1 << 20
# The service is on the same machine. Off a cloud, this wait comes before the first request.
_METADATA_TIMEOUT = 1.0
_METADATA_MEMORY = 60.0  # seconds that its answer holds: a pod can be up before the service is
# Seconds. A metadata service hands out its old token until five minutes before that expires.
_RENEW_AHEAD = 200.0
UNDATED = 600.0
"""The seconds that credentials of unknown life, or the lack of any, are taken to last."""
_SETTINGS = ("AWS_", "GOOGLE_", "GCE_", "AZURE_", "IDENTITY_", "CLOUDSDK_", "HOME")


class BucketRequest(NamedTuple):
    """One request to a bucket, before it is signed."""

    method: str
    key: str = ""
    query: Mapping[str, str] = {}
    headers: Mapping[str, str] = {}
    body: bytes | None = None


class _Credentials:
    """Credentials, and when to renew them."""

    def __init__(self) -> None:
        self.lock = renewed_in_child(threading.Lock())
        self.value: Any = None
        self.until = 0.0


_leases: dict[Hashable, _Credentials] = {}
# botocore's credentials hold locks and connections of their own.
os.register_at_fork(after_in_child=_leases.clear)


class BucketAccess:
    """How to reach one bucket, and as whom. Making one reads settings, and makes no request."""

    url = ""
    """The bucket's own, to which a key is added."""
    how = ""
    """How to give credentials."""
    hint = ""
    """What else to try when access is refused."""
    login_origin = ""
    """Where `sign` found credentials, unless it `is_anonymous`. Safe to show."""

    def __init__(self, bucket: str) -> None:
        self.bucket = bucket
        self.is_anonymous = False
        settings = frozenset(it for it in os.environ.items() if it[0].startswith(_SETTINGS))
        self._identity: tuple[object, ...] = type(self), settings

    def sign(self, request: BucketRequest, timeout: float) -> tuple[str, dict[str, str]]:
        """The request's URL, and the headers that only its host may see."""
        raise NotImplementedError

    def relocate(self, response: Response, body: bytes, timeout: float) -> None:
        """Learn from a refusal where the bucket is."""

    def url_of(self, request: BucketRequest) -> str:
        query = urlencode(sorted(request.query.items()), quote_via=quote)
        url = f"{self.url}/{quote(request.key)}" if request.key else self.url
        return f"{url}?{query}" if query else url

    @property
    def advice(self) -> str:
        if not self.is_anonymous:
            return f"Check that the account may read and list it, or {self.how}.{self.hint}"
        is_off = flag("AWS_EC2_METADATA_DISABLED")
        note = " (AWS_EC2_METADATA_DISABLED rules out the machine's own)" if is_off else ""
        return f"No credentials were used{note}: {self.how}."

    def leased(self, find: Callable[[], tuple[T, float]], name: str = "") -> T:
        """What `find` gives, with its seconds of life. All threads and loads share one."""
        key = self._identity, name
        lease = _leases.get(key) or _leases.setdefault(key, _Credentials())
        with lease.lock:
            if time.time() >= lease.until:
                lease.value, life = find()
                lease.until = time.time() + max(life - _RENEW_AHEAD, life / 2)
            value: T = lease.value
            return value

    def forget(self) -> None:
        """Find credentials anew: whatever renews them may have done so since they were read."""
        for name in ("", self.bucket):
            _leases.pop((self._identity, name), None)


class _Token(msgspec.Struct):
    """An OAuth server's reply."""

    access_token: str
    expires_in: float = UNDATED


def ask_token(
    url: str, headers: dict[str, str], form: dict[str, str] | None, timeout: float
) -> tuple[str, float]:
    """An OAuth token, and its seconds of life. A refusal is an `AccessError`.

    With no `form` it is this machine's own, for which no proxy is asked: it would give its own.
    """
    body = None if form is None else urlencode(form).encode()
    if body is not None:
        headers = headers | {"Content-Type": "application/x-www-form-urlencoded"}
    with Client(url, headers, direct=form is None).request(
        "GET" if body is None else "POST", url, what="a token", body=body, timeout=timeout
    ) as response:
        if response.is_transient:
            raise response.failure()
        try:
            token = msgspec.json.decode(response.read(MAX_TOKEN_REPLY), type=_Token, strict=False)
        except DECODE_ERRORS:
            raise AccessError(f"{response.host} gave no token ({response.status}).") from None
    return token.access_token, token.expires_in


def machine_token(url: str, headers: dict[str, str], timeout: float) -> tuple[str, float]:
    """The token of this machine's own identity; empty if it has none, as a bucket may be public."""
    try:
        if has_metadata_service(url):
            return ask_token(url, headers, None, timeout)
    except AccessError:
        pass
    return "", UNDATED


def bearer(token: str) -> dict[str, str]:
    if not (token.isascii() and token.isprintable()):
        raise UsageError("The bucket's token holds a character that no token has. Copy it again.")
    return {"Authorization": f"Bearer {token}"} if token else {}


def has_metadata_service(url: str) -> bool:
    period = time.monotonic() // _METADATA_MEMORY
    return not flag("AWS_EC2_METADATA_DISABLED") and _answers(url, period)


@functools.lru_cache(16)
def _answers(url: str, period: float) -> bool:
    import socket

    if (place := place_of(url)) is None:
        return False
    try:
        socket.create_connection((place.host, place.port), _METADATA_TIMEOUT).close()
    except OSError:
        return False
    return True


def no_login(who: str, error: Exception, advice: str) -> AccessError | TransientError:
    """For a library's error, whose text may quote a key or a command's output."""
    name = type(error).__name__
    is_passing = getattr(error, "retryable", False) or "Connect" in name or "Timeout" in name
    kind = TransientError if is_passing else AccessError
    return kind(f"{who} gave no credentials ({name}). {advice}")


def endpoint_url(text: str, name: str, *, scheme: str = "https") -> str:
    """An endpoint that the user set, with a scheme and with no credential or trailing slash."""
    if not (url := base_url(text if "://" in text else f"{scheme}://{text}")):
        raise UsageError(f"{name} is not a valid URL. Write it as https://host[:port].")
    return url
