"""Files on a plain web server."""

import os
from urllib.parse import urlsplit

from preheat._errors import AccessError, NotFoundError, TransientError, UsageError, warn
from preheat._http import Client
from preheat._http.response import Response, parse_date
from preheat._http.urls import basic_auth, is_signed
from preheat._manifest import MAX_FILE_SIZE, MAX_HEADER_SIZE, File, file_key
from preheat._origins import ranges
from preheat._origins.base import Reply, checked
from preheat._origins.revisions import location
from preheat._origins.source import Source

# Enough of a body to tell a web page from a file.
_SAMPLE = "bytes=0-255"


class WebOrigin:
    """The files under one URL, which cannot be listed."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.host = urlsplit(source.base).netloc
        auth = basic_auth(source.userinfo) if source.userinfo else ""
        self._client = Client(source.base, {"Authorization": auth})

    def commit(self, *, timeout: float) -> None:
        return None

    def list(self, revision: str, *, recursive: bool, timeout: float) -> None:
        return None

    def stat(self, path: str, *, required: bool, timeout: float) -> File | None:
        try:
            return self._head(path, required, timeout) or self._probe(path, required, timeout)
        except (NotFoundError, AccessError):
            if required:
                raise
            return None

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        def send(headers: dict[str, str]) -> Response:
            return self._request("GET", location(self._source, file)[1], headers, timeout)

        return ranges.read_range(send, file, start, end, pin=True)

    def get(self, path: str, *, timeout: float) -> bytes | None:
        with self._request("GET", path, {"Cache-Control": "no-cache"}, timeout) as response:
            if response.status in (404, 410) or ranges.starts_as_page(response):
                return None
            if response.status != 200:
                raise response.failure()
            return response.read(MAX_HEADER_SIZE)

    def _request(self, method: str, path: str, headers: dict[str, str], timeout: float) -> Response:
        source = self._source
        if source.query_hash and not source.query:
            raise UsageError(
                f"{source.name} stands for a URL with a query, which is not kept. Give the whole "
                "URL to fetch from it."
            )
        url = source.join(path)
        if source.typed_path and path == source.path:
            url = f"{source.base}/{source.typed_path}"
        if source.query:
            url += f"?{source.query}"
        return self._client.request(method, url, what=path, headers=headers, timeout=timeout)

    def _head(self, path: str, required: bool, timeout: float) -> File | None:
        """None where only a GET can tell."""
        if is_signed(self._source.query):
            return None
        with self._request("HEAD", path, {}, timeout) as response:
            if response.status in (404, 408, 410, 429, 502, 503, 504):
                raise response.failure()
            may_be_page = ranges.is_markup(response) and not (required and ranges.is_text(path))
            if response.status != 200 or not response.length or may_be_page:
                return None
            return self._file(path, response.length, response)

    def _probe(self, path: str, required: bool, timeout: float) -> File | None:
        for headers in ({"Range": "bytes=0-0"}, {"Range": _SAMPLE}, {}):
            with self._request("GET", path, headers, timeout) as response:
                span, total = ranges.content_range(response)
                if response.status == 416 and headers:  # An empty file, it may be.
                    if total == 0 and response.header("ETag"):
                        return self._file(path, 0, response)
                    continue
                if response.status not in (200, 203, 206):
                    raise response.failure()
                is_part = response.status == 206 or span is not None
                if is_part and (total is None or response.encoding):
                    continue
                if ranges.is_page(response, path):
                    if required:
                        raise ranges.error_page(response)
                    return None
                if not required and ranges.starts_as_page(response):
                    return None  # a guessed name, on a server that has a page for every name
                is_first = headers.get("Range") == "bytes=0-0"
                if is_first and is_part and ranges.is_markup(response):
                    continue
                size = total if is_part else response.length
                if size is None:
                    size = _measure(response)
                if headers and not is_part and size in (1, 256):  # The range, with status 200?
                    continue
                response.discard()
                return self._file(path, size, response)
        raise TransientError(
            f"{self.host} does not say how large {path} is. A proxy may be altering its replies."
        )

    def _file(self, path: str, size: int, response: Response) -> File:
        url = self._source.join(path)
        etag, date = response.header("ETag"), response.header("Last-Modified")
        modified = parse_date(date)
        version = date if modified else ""
        if etag or version:
            key = file_key(url, self._source.query_hash, size, ranges.bare_etag(etag), version)
        else:
            key = os.urandom(16).hex()
            warn(
                f"{self.host} gives neither an ETag nor a Last-Modified date for {path}, so a "
                "cached copy cannot be reused: it is fetched again each time."
            )
        return checked(File(path, size, key, etag, version, modified=modified), self.host)


def _measure(response: Response) -> int:
    """The size of a body that states none, which only reading it all can tell."""
    size, buffer = 0, memoryview(bytearray(1 << 20))
    while size <= MAX_FILE_SIZE and (count := response.readinto(buffer)):
        size += count
    return size
