"""Passing a request on to the hub as it is, and its reply back."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from email.message import Message
from http.client import HTTPResponse
from typing import Any, Self
from urllib.parse import urlsplit

from preheat._errors import OriginError
from preheat._http import connections
from preheat._http.response import Response
from preheat._http.urls import place_of
from preheat._manifest import MAX_HEADER_SIZE
from preheat._origins import hub_settings

PATIENCE = 3600.0
"""The program has time-outs of its own, and a log that it follows may be silent for long."""
_PIECE = 1 << 20
_OF_ONE_HOP = re.compile(
    r"connection|keep-alive|transfer-encoding|te|trailer|upgrade|expect|host|proxy-.*",
    re.IGNORECASE,
)

JsonEdit = Callable[[Any], object]
"""Changes a parsed reply in place."""


class RelayedReply:
    """The hub's reply to one request. It follows no redirect, so no token leaves the hub."""

    def __init__(
        self,
        method: str,
        target: str,
        headers: Message,
        body: bytes,
        *,
        own: str,
        timeout: float = PATIENCE,
        edit: JsonEdit | None = None,
    ) -> None:
        """`own` is the URL at which the program knows the hub."""
        self._hub, self._own = hub_settings.endpoint_root(), own
        sent = {name.title(): ", ".join(headers.get_all(name, ())) for name in headers}
        sent = {name: value for name, value in sent.items() if not _OF_ONE_HOP.fullmatch(name)}
        if urlsplit(hub_settings.endpoint()).username is not None:
            sent["Authorization"] = hub_settings.authorization("")
        if edit is not None:
            sent["Accept-Encoding"] = "identity"
        if (place := place_of(url := self._hub + target)) is None:
            raise OriginError("The hub has no such address.")
        what = "what the program asked for"
        connection, raw = connections.exchange(
            method, url, place, sent, body or None, what=what, timeout=timeout
        )
        self._raw: HTTPResponse = raw
        self._response = Response(connection, raw, url, place, what)
        self._response.set_timeout(PATIENCE)
        self.status = raw.status
        self._edited: bytes | None = None
        if edit is not None and raw.status == 200 and method != "HEAD":
            self._edited = self._read_edited(edit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._response.close()

    def _read_edited(self, edit: JsonEdit) -> bytes:
        with self._response:
            data = self._response.read(MAX_HEADER_SIZE)
        with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
            edit(value := json.loads(data))
            return json.dumps(value).encode()
        return data

    def headers(self) -> list[tuple[str, str]]:
        """Those that lead back to the hub lead here, since clients send tokens only to one host."""
        found = []
        for name, value in self._raw.getheaders():
            value = " ".join(value.splitlines())
            if name.lower() == "location":
                is_relative = re.match(r"(\w+:)?//", value) is None
                value = self._as_own(self._response.resolve(value) or value)
                if is_relative and value.startswith(f"{self._own}/"):
                    value = value.removeprefix(self._own)  # older clients follow no other kind
            elif name.lower() == "link":
                value = re.sub(r"(?<=<)[^<>]*", lambda link: self._as_own(link[0]), value)
            is_stale = name.lower() in ("content-length", "content-encoding") and self._edited
            if not (is_stale or _OF_ONE_HOP.fullmatch(name)):
                found.append((name, value))
        return [*found, ("Content-Length", str(len(self._edited)))] if self._edited else found

    def _as_own(self, url: str) -> str:
        return self._own + url.removeprefix(self._hub) if url.startswith(f"{self._hub}/") else url

    def chunks(self) -> Iterator[bytes]:
        """The body as it arrives, still encoded. It raises `ConnectionError` if it is cut short."""
        if self._edited is not None:
            yield from filter(None, [self._edited])
            return
        try:
            while chunk := self._raw.read1(_PIECE):
                yield chunk
        except (*connections.FAILURES, ValueError):
            raise ConnectionAbortedError from None
        if self._raw.length:
            raise ConnectionAbortedError


def without_xet(rows: Any) -> None:
    """For a listing. A client that knows a file's Xet name would go round Preheat."""
    for row in rows:
        row.pop("xetHash", None)


def with_own_urls(own: str) -> JsonEdit | None:
    """For the reply to an upload. Clients read a repo's name only from the URLs that they know."""

    def edit(reply: Any) -> None:
        for name in ("url", "commitUrl"):
            if (url := reply.get(name, "")).startswith(f"{hub}/"):
                reply[name] = own + url.removeprefix(hub)

    hub = hub_settings.endpoint_root()
    return None if hub == hub_settings.DEFAULT_ENDPOINT else edit
