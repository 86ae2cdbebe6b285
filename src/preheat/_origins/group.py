"""How those who have one token know each other, and give nothing of it away.

An announcement is signed, so a stranger can at most repeat a true one. That says nothing of who is
at its address by now, so each connection begins with a greeting:

1. The client sends a random number, and nothing else: `GET /v1/greeting?nonce=`.
2. The member answers with its own, and with a proof that covers both numbers, its id, and the
   address and port on which it took the connection. A host that passes the greeting on to a true
   member gets a proof for that member's address, not for its own.
3. The client signs each request with a key that is made of the same things. The member knows that
   key by the connection, so a signature is worthless on any other.

Whoever hears an announcement or a proof can try tokens against it in private. So a token has a
least length, and each try costs a run of scrypt.
"""

import functools
import hashlib
import hmac
import os
from collections.abc import Mapping
from typing import Annotated, NamedTuple, Self

import msgspec

from preheat._errors import AccessError, OriginError, UsageError
from preheat._http.handshake import Ask, Sign

LAN = "lan"
"""In a list of servers: the members of this token's group that the LAN has."""
SHORTEST_TOKEN = 16
GREETING = "/v1/greeting"
NONCE_HEADER = "X-Preheat-Nonce"
PROOF_HEADER = "X-Preheat-Proof"
SCHEME = "Preheat"
MOST_ADDRESSES = 12  # an entry of a TXT record has 255 bytes

_IPV4 = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}"


def check_token(token: str, name: str = "PREHEAT_TOKEN") -> None:
    if len(token) < SHORTEST_TOKEN:
        problem = f"has under {SHORTEST_TOKEN} characters, and could be guessed"
        raise UsageError(
            f"`{LAN}` finds the machines that have the same secret, and {name} "
            f"{problem if token else 'is not set'}.\nMake one with `echo hf_$(openssl rand -hex "
            f"20)`, and set {name} to it on each machine."
        )


@functools.cache
def group_key(token: str, salt: bytes = b"preheat group 1") -> bytes:
    """The salt of a write token is the group's key, so that no stranger can try write tokens."""
    return hashlib.scrypt(token.encode(), salt=salt, n=1 << 14, r=8, p=1, dklen=32)


def _mac(key: bytes, *parts: object) -> str:
    return hmac.new(key, msgspec.json.encode(parts), "sha256").hexdigest()


def _matches(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


class Announcement(msgspec.Struct, frozen=True):
    """All that a member tells the LAN."""

    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
    name: str
    """Its machine's."""
    scheme: Annotated[str, msgspec.Meta(pattern=r"^https?\Z")]
    addresses: Annotated[str, msgspec.Meta(pattern=rf"(?a)^{_IPV4}(,{_IPV4})*\Z")]
    """With commas, the best first."""
    port: Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]
    since: int
    """When it was made, in milliseconds."""

    def signed(self, key: bytes) -> dict[str, str]:
        fields = {name: str(value) for name, value in msgspec.structs.asdict(self).items()}
        return fields | {"mac": _mac(key, "announcement", sorted(fields.items()))}

    @classmethod
    def verified(cls, fields: Mapping[str, str], key: bytes) -> Self | None:
        """None unless a holder of the key wrote it."""
        rest = {name: value for name, value in fields.items() if name != "mac"}
        if not _matches(fields.get("mac", ""), _mac(key, "announcement", sorted(rest.items()))):
            return None
        try:
            return msgspec.convert(rest, cls, strict=False)
        except msgspec.ValidationError:
            return None


class Session:
    """What both ends of one greeted connection know."""

    def __init__(
        self, key: bytes, member_id: str, place: tuple[str, int], nonces: tuple[str, str]
    ) -> None:
        """`place` is the member's end of the connection, as this end's own socket gives it."""
        self._key = _mac(key, "session", member_id, place, nonces).encode()
        self.proof = _mac(self._key, "proof")

    def authorization(self, method: str, target: str) -> str:
        return f"{SCHEME} {_mac(self._key, 'request', method, target.encode(errors='replace'))}"

    def has_signed(self, authorization: str, method: str, target: str) -> bool:
        return _matches(authorization, self.authorization(method, target))


class Greeting(NamedTuple):
    """A client's side of the greeting, with one member: a `Handshake`."""

    key: bytes
    member_id: str
    writes: bool = False

    def __repr__(self) -> str:
        return f"<greeting of {self.member_id}>"

    def __call__(self, ask: Ask, place: tuple[str, int]) -> Sign:
        nonce = os.urandom(16).hex()
        header = ask(f"{GREETING}?nonce={nonce}{'&writes=1' * self.writes}")
        session = Session(self.key, self.member_id, place, (nonce, header(NONCE_HEADER)))
        if _matches(header(PROOF_HEADER), session.proof):
            return session.authorization
        host = f"{place[0]}:{place[1]}"
        if self.writes:
            raise AccessError(f"{host} is read-only, or has another PREHEAT_WRITE_TOKEN.")
        raise OriginError(f"{host} did not prove that it has the token, and was asked nothing.")
