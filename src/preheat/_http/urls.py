"""The parts of a URL that decide where a request goes, and which of them are secret."""

import base64
import re
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

# What may stand as it is in a request's target. With `%`, quoting twice changes nothing.
URL_SAFE = "/%:@!$&'()*+,;=?[]~"

_PORTS = {"http": 80, "https": 443}
_SIGNATURE = frozenset(
    {"signature", "expires", "policy", "key-pair-id", "awsaccesskeyid", "googleaccessid"}
    | {"token", "access_token", "download", "x-id", "sig"}
)
# Names this short mean Azure's shared access signature only beside its `sig`.
_SAS = frozenset(
    {"sv", "ss", "srt", "sp", "se", "st", "spr", "sip", "sr", "si", "sdd", "ses", "scid"}
    | {"skoid", "sktid", "skt", "ske", "sks", "skv", "saoid", "suoid"}
    | {"rscc", "rscd", "rsce", "rscl", "rsct"}
)


class Place(NamedTuple):
    """Whom a connection talks to."""

    scheme: str
    host: str
    port: int

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    @property
    def root(self) -> str:
        return f"{self.scheme}://{self.authority}"

    def shares_credentials_with(self, other: "Place") -> bool:
        """Only with itself, or with itself after the usual upgrade to TLS."""
        upgraded = self == ("http", other.host, 80) and other == ("https", self.host, 443)
        return other == self or upgraded


def place_of(url: str) -> Place | None:
    """None if the URL is not a valid http or https one."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
        if not host.isascii():
            host = host.encode("idna").decode()
    except ValueError:
        return None
    is_valid = re.fullmatch(r"([\w-]{1,63}(\.|$))+|[0-9a-f:.]*:[0-9a-f:.]*(%\w+)?", host)
    if parts.scheme not in _PORTS or not is_valid:
        return None
    return Place(parts.scheme, host, port or _PORTS[parts.scheme])


def base_url(url: str) -> str:
    """An endpoint with no credential, query or trailing slash. Empty if it is not valid."""
    place = None if may_misread_password(url) else place_of(url)
    return place.root + urlsplit(url).path.rstrip("/") if place else ""


def may_misread_password(url: str) -> bool:
    """Whether what reads as the host, port and path may be a login with a bare `/`, `?` or `#`.

    `user:123/456@host` is a valid URL of the host `user`. No login is named as an address is.
    """
    rest = url.partition("://")[2]
    if re.match(r"(?i)(localhost|\d+(\.\d+){3}|\[[^]/@]+\])(:\d+)?[/?#]", rest):
        return False
    # An `@` that starts a pin ends no login.
    before, _, _ = re.sub(r"@[0-9a-fA-F]{32}(?=$|[:?#])", "", rest).rpartition("@")
    return ":" in before and re.search(r"[/?#]", before) is not None


def is_credential(name: str, names: Collection[str]) -> bool:
    """Whether a query parameter, among `names`, grants access rather than chooses a file."""
    return (
        name in _SIGNATURE
        or name.startswith(("x-amz-", "x-goog-", "response-content-"))
        or (name in _SAS and "sig" in names)
    )


def is_signed(query: str) -> bool:
    """Whether the query holds a signature, which is good for one method only."""
    return re.search(r"(?i)(^|&)([\w-]*signature|sig)=", query) is not None


def basic_auth(userinfo: str) -> str:
    pair = unquote_to_bytes(userinfo if ":" in userinfo else f"{userinfo}:")
    return f"Basic {base64.b64encode(pair).decode()}"
