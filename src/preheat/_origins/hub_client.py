"""Requests to the hub: in whose name, within its quota, and by its signed links."""

import threading
import time
from typing import Any

from preheat._errors import TransientError, warn
from preheat._http import Client
from preheat._http.response import Response
from preheat._http.urls import place_of
from preheat._origins import hub_settings
from preheat._system.forks import renewed_in_child

_REFUSALS = (400, 401, 403, 404, 410)
_LONGEST_WAIT = 330.0  # The hub counts requests in windows of five minutes.

# When each spent quota is renewed: by hub, login, and whether it is the API's or the files'.
_waits: dict[tuple[str, str, bool], float] = {}


class HubClient(Client):
    """The hub's client. It reads the login for each request, and so takes up a new one."""

    def __init__(self, endpoint: str, token: str | None) -> None:
        super().__init__(endpoint)
        self._endpoint, self._token = endpoint, token
        self._substitutes: dict[str, str] = {}
        """For a login that was refused, the `Authorization` that worked in its place."""

    @property
    def login(self) -> str:
        return hub_settings.authorization(self._token)

    def request(self, method: str, url: str, **options: Any) -> Response:
        """If the login is refused, it tries without: a public repo needs none."""
        if (place := place_of(url)) is None or not self.is_home(place):
            return super().request(method, url, **options)
        login, refusals = self.login, dict[str, Response]()
        sent: str | None = self._substitutes.get(login, login)
        while sent is not None:
            response = self._within_quota(sent, method, url, options)
            is_hidden = response.status == 403 or response.header("X-Error-Code") == "RepoNotFound"
            is_refused = response.status == 401 or (is_hidden and login and not sent)
            if not is_refused or not self.is_home(response.place):
                if refusals and response.status < 400:
                    self._go_on_as(sent, login, response.host)
                return response
            response.discard()
            refusals[sent] = response
            is_server = response.header("X-Preheat-Digest")
            others = (login, is_server and hub_settings.server_authorization(self._token), "")
            sent = next((other for other in others if other not in refusals), None)
        return refusals[login]

    def next_page(self, url: str, response: Response) -> str:
        """Where the listing at `url` goes on, or nothing."""
        following = response.next_page or ""
        if not following or following.startswith(f"{self._endpoint}/"):
            return following
        # A mirror may pass on the hub's own link, of which only the query is of use.
        return f"{url.partition('?')[0]}?{following.partition('?')[2]}"

    def _go_on_as(self, sent: str, login: str, host: str) -> None:
        if login and not sent and self._substitutes.get(login) != "":
            warn(
                f"{host} refused the Hugging Face token, which is wrong or has expired. Going on "
                "without it. Set HF_TOKEN, or run `hf auth login`."
            )
        self._substitutes[login] = sent

    def _within_quota(self, sent: str, method: str, url: str, options: Any) -> Response:
        """The wait that one 429 asks for holds for every thread and load of the process."""
        quota = self._endpoint, sent, url.startswith(f"{self._endpoint}/api/")
        if (wait := _waits.get(quota, 0.0) - time.monotonic()) > 0:
            message = f"{self._endpoint} has had too many requests (429). Try again later."
            raise TransientError(message, retry_after=wait, status=429)
        response = Client(self._endpoint, {"Authorization": sent}).request(method, url, **options)
        if response.status == 429 and self.is_home(response.place):
            _waits[quota] = time.monotonic() + min(response.retry_after or 0.0, _LONGEST_WAIT)
        return response


class SignedLinks:
    """The signed links that the hub's addresses lead to, kept to spare a round trip and its quota.

    A link lives about an hour. One that was asked for with `Range` may be signed for that range
    alone; one from a bare HEAD serves any. A mirror that does not redirect needs no HEAD, so none
    is sent until a link has been refused.
    """

    def __init__(self, client: HubClient) -> None:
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
        turn = self._turns.setdefault(url, renewed_in_child(threading.Lock()))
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
