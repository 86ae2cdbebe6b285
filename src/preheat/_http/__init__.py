"""An HTTP client that keeps credentials at home, and out of its errors."""

from collections.abc import Mapping

from preheat._errors import OriginError
from preheat._http.handshake import USUAL_WAY, Handshake, Way
from preheat._http.response import Response
from preheat._http.urls import Place, place_of

_HEADERS = {"Accept": "*/*", "Accept-Encoding": "identity", "User-Agent": "preheat"}
# The hub needs three: a renamed repo, its cache, and the CDN.
_MAX_REDIRECTS = 10


class Client:
    """Makes requests. `credentials` are headers, sent to the host and port of `home` only.

    `address` picks one of the addresses of that host. With a `handshake`, each new connection to
    it begins with that. Such a host, and one that is `direct`, is reached through no proxy.
    """

    def __init__(
        self,
        home: str = "",
        credentials: Mapping[str, str] | None = None,
        *,
        address: str = "",
        handshake: Handshake | None = None,
        direct: bool = False,
    ) -> None:
        self._home = place_of(home)
        self._way_home = Way(address, handshake, direct or handshake is not None)
        self._credentials = {name: value for name, value in (credentials or {}).items() if value}

    def is_home(self, place: Place) -> bool:
        return self._home is not None and self._home.shares_credentials_with(place)

    def request(
        self,
        method: str,
        url: str,
        *,
        what: str,
        timeout: float,
        headers: Mapping[str, str] | None = None,
        body: bytes | memoryview | None = None,
        leaves_home: bool = True,
    ) -> Response:
        """The reply after any redirects, whatever its status. `what` names the thing in errors.

        A request with a body follows no redirect; one without `leaves_home`, none to another host.
        """
        from preheat._http import connections

        host = "the origin"
        for _ in range(_MAX_REDIRECTS + 1):
            if (place := place_of(url)) is None:
                raise OriginError(
                    f"Cannot get {what}: {host} points to an address that is not HTTP."
                )
            host = place.authority
            sent = {**_HEADERS, **(headers or {})}
            if self.is_home(place):
                sent.update(self._credentials)
            way = self._way_home if place == self._home else USUAL_WAY
            connection, raw = connections.exchange(
                method, url, place, sent, body, way, what=what, timeout=timeout
            )
            response = Response(connection, raw, url, place, what)
            if (link := response.redirect) is None or body is not None:
                return response
            if not leaves_home and (onward := place_of(link)) and not self.is_home(onward):
                return response
            response.discard()
            url = link
        raise OriginError(
            f"Cannot get {what}: {host} redirects in a loop. It may want a login in a browser."
        )
