"""The signed links that the hub's addresses lead to, kept to spare a round trip and its quota.

A link lives about an hour. One that was asked for with `Range` may be signed for that range alone;
one from a bare HEAD serves any. A mirror that does not redirect needs no HEAD, so none is sent
until a link has been refused.
"""

import threading

from preheat._origins.client import Client
from preheat._origins.response import Response

_REFUSALS = (400, 401, 403, 404, 410)


class Links:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._links: dict[str, str] = {}
        self._turns: dict[str, threading.Lock] = {}
        self._asks_first = False

    def get(
        self, url: str, what: str, headers: dict[str, str], timeout: float, *, once: bool
    ) -> Response:
        """GET what `url` leads to. With `once`, no other range of it is likely to be wanted."""

        def get(address: str) -> Response:
            return self._client.request("GET", address, what=what, headers=headers, timeout=timeout)

        link = self._links.get(url)
        if link:
            if (response := get(link)).status not in _REFUSALS:
                return response
            response.discard()
            if not self._asks_first:
                self._asks_first = True
                self._links.clear()  # They were all asked for with a range.
        if self._asks_first and not once and (link := self._renew(url, link, what, timeout)):
            if (response := get(link)).status not in _REFUSALS:
                return response
            response.discard()
        response = get(url)
        if response.url != url and response.status not in _REFUSALS:
            self._links[url] = response.url
        return response

    def forget(self, url: str) -> None:
        self._links.pop(url, None)

    def _renew(self, url: str, refused: str | None, what: str, timeout: float) -> str | None:
        """A link for any range. All of a file's connections need one at once, and one asks."""
        turn = self._turns.setdefault(url, threading.Lock())
        has_turn = turn.acquire(timeout=timeout)
        try:
            if (link := self._links.get(url)) and link != refused:
                return link
            self.forget(url)
            with self._client.request(
                "HEAD", url, what=what, timeout=timeout, leaves_home=False
            ) as response:
                link = response.url if response.status == 200 else response.redirect
            if link:
                self._links[url] = link
            return link
        finally:
            if has_turn:
                turn.release()
