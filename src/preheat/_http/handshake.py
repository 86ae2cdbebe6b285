"""How a client makes each new connection, and what it does there before its first request."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

Ask = Callable[[str], Callable[[str], str]]
"""GETs a target on the new connection, and returns a way to read the reply's headers."""
Sign = Callable[[str, str], str]
"""Makes the `Authorization` of a request on that connection, from its method and target."""


class Handshake(Protocol):
    """Raises unless the far end is the right one. Equal handshakes share their connections."""

    def __call__(self, ask: Ask, place: tuple[str, int]) -> Sign:
        """`place` is the far end's address and port."""


class Way(NamedTuple):
    """How a host is reached, where that is not by its name and the usual proxy."""

    address: str = ""
    handshake: Handshake | None = None
    skips_proxy: bool = False


USUAL_WAY = Way()
