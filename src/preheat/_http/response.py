"""One HTTP reply: its headers, its body, and the error that its status stands for."""

import re
import threading
import time
import zlib
from datetime import UTC
from typing import TYPE_CHECKING, Self
from urllib.parse import quote, urljoin

from preheat._errors import AccessError, Error, NotFoundError, OriginError, TransientError
from preheat._http.urls import URL_SAFE, Place

if TYPE_CHECKING:
    from http.client import HTTPResponse

    from preheat._http.connections import Connection

# A body this small is read and thrown away sooner than a new connection is made.
_DRAIN_SIZE = 64 << 10
_DRAIN_TIME = 0.05
# Compressed bytes to read at a time.
_PIECE = 64 << 10
# Buckets send back whatever an uploader gave as the encoding. These leave the bytes as they are.
_NO_CODING = re.compile(r"identity|aws-chunked|none|binary|[78]bit|utf-?8|(us-)?ascii|iso-8859-1|")


class Response:
    """A status, headers, and a body that is decoded as it is read."""

    def __init__(
        self, connection: "Connection", raw: "HTTPResponse", url: str, place: Place, what: str
    ) -> None:
        self.status = raw.status
        self.url = url
        """Where the reply came from. It may be signed: never show it."""
        self.place = place
        self.host = place.authority
        self.what = what
        self._raw = raw
        self._connection: Connection | None = connection
        self._lock = threading.Lock()
        self._aborted = False
        self._ahead = b""
        self._is_drained = False
        codings = map(str.strip, self.header("Content-Encoding").lower().split(","))
        self.encoding = ", ".join(name for name in codings if not _NO_CODING.fullmatch(name))
        self._inflater = zlib.decompressobj(32 + zlib.MAX_WBITS) if self.encoding else None
        length = self.header("Content-Length")
        is_known = re.fullmatch(r"[0-9]{1,19}", length) and not (raw.chunked or self.encoding)
        self.length = int(length) if is_known else None
        """Of the decoded body, if the headers tell."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def header(self, name: str) -> str:
        values = dict.fromkeys(self._raw.headers.get_all(name, ()))
        return re.sub(r"[\x00-\x1f\x7f]+", " ", ", ".join(values)).strip()

    def set_timeout(self, seconds: float) -> None:
        """Allow the body longer silences than the headers had."""
        if self._connection is not None:
            self._connection.set_timeout(seconds)

    @property
    def is_transient(self) -> bool:
        """Whether the status says that the server is busy or failing, and not that it refuses."""
        return self.status in (408, 429) or self.status >= 500

    @property
    def redirect(self) -> str | None:
        """Where the reply points to, if it is a redirect. It may be signed: never show it."""
        location = self.header("Location")
        is_redirect = location and self.status in (301, 302, 303, 307, 308)
        return self.resolve(location) if is_redirect else None

    @property
    def next_page(self) -> str | None:
        """Where a listing goes on, if its `Link` header says that it does."""
        link = re.search(r'(?i)<([^<>]*)>[^<>]*\brel="?next\b', self.header("Link"))
        return self.resolve(link[1]) if link else None

    def resolve(self, link: str) -> str:
        """The URL that a link in a header leads to; empty if it is none."""
        try:
            return urljoin(self.url, quote(link, safe=URL_SAFE + "#", encoding="latin-1"))
        except ValueError:
            return ""

    def readinto(self, buffer: memoryview) -> int:
        """It may fill only a part of the buffer. 0 only at the body's proper end."""
        if self._ahead:
            count = min(len(buffer), len(self._ahead))
            buffer[:count], self._ahead = self._ahead[:count], self._ahead[count:]
            return count
        return self._inflate(buffer) if self._inflater else self._receive(buffer)

    def peek(self, size: int) -> bytes:
        """The next `size` bytes, or as many as there are, which stay to be read."""
        buffer, filled = memoryview(bytearray(size)), 0
        while filled < size and (count := self.readinto(buffer[filled:])):
            filled += count
        head = bytes(buffer[:filled])
        self._ahead = head + self._ahead
        return head

    def read(self, limit: int) -> bytes:
        """The whole body, which is refused if it is over `limit` bytes."""
        body, buffer = bytearray(), memoryview(bytearray(_PIECE))
        while (self.length or 0) <= limit and len(body) <= limit:
            if not (count := self.readinto(buffer)):
                return bytes(body)
            body += buffer[:count]
        raise OriginError(
            f"{self.host} sent over {limit:,} bytes as {self.what}, which is too many."
        )

    def close(self) -> None:
        raw = self._raw
        with self._lock:
            connection, self._connection = self._connection, None
        if connection is None:
            return
        is_whole = raw.length == 0 or (raw.chunked and raw.isclosed())
        raw.close()
        if is_whole and not self._aborted:
            connection.release()
        else:
            connection.close()

    def discard(self) -> None:
        """Close, keeping the connection if the rest of the body is small and at hand."""
        if self._connection and 0 < (self._raw.length or 0) <= _DRAIN_SIZE:
            self._connection.set_timeout(_DRAIN_TIME)
            buffer = memoryview(bytearray(_DRAIN_SIZE))
            try:
                while self._raw.length:
                    self._receive(buffer)
            except TransientError:
                self._aborted = True
        self.close()

    def abort(self) -> None:
        """From another thread: make a read that is waiting fail now."""
        with self._lock:  # Once closed, the connection may be serving another request.
            if self._connection is not None:
                self._aborted = True
                self._connection.shutdown()

    def failure(self) -> Error:
        """Close, and give the error that a status other than success stands for."""
        self.discard()
        said = f"{self.host} replied {self.status} for {self.what}"
        if self.status in (401, 403):
            return AccessError(f"{said}. It wants credentials, or these are wrong or have expired.")
        if self.status == 407:
            return AccessError(f"{said}: the proxy wants a password. Check HTTP_PROXY.")
        if self.status in (404, 410):
            return NotFoundError(f"{said}: there is no such file. Check the address.")
        if self.status == 429:
            message = f"{said}: too many requests. Try again later."
            return TransientError(message, retry_after=self.retry_after, status=429)
        if 400 <= self.status < 500 and self.status not in (408, 416, 421, 425, 499):
            return OriginError(f"{said}. Check the address.")
        message = f"{said}. Try again later."
        return TransientError(message, retry_after=self.retry_after, status=self.status)

    def broken(self, why: str) -> TransientError:
        """The error for a body that cannot be used. The connection will not be used again."""
        self._aborted = True
        return TransientError(f"Cannot read {self.what} from {self.host}: {why}.")

    @property
    def retry_after(self) -> float | None:
        """The seconds that the reply asks to wait, if it does."""
        wait = self.header("Retry-After")
        if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", wait):
            return float(wait)
        if until := parse_date(wait):
            return max(0.0, until - (parse_date(self.header("Date")) or time.time()))
        return _quota_reset(self.header("RateLimit")) if self.status == 429 else None

    def _receive(self, buffer: memoryview) -> int:
        try:
            count = 0 if self._aborted else self._read_raw(buffer)
        except Exception as error:
            from preheat._http.connections import FAILURES, reason

            if not isinstance(error, (*FAILURES, ValueError)):  # The last: a bad chunk size.
                raise
            raise self.broken(reason(error)) from None
        if self._aborted:
            raise self.broken("the read was stopped")
        if not count and self._raw.length:
            raise self.broken("the connection closed early")
        return count

    def _read_raw(self, buffer: memoryview) -> int:
        raw, connection = self._raw, self._connection
        if not (raw.length and connection and connection.can_fill):
            return raw.readinto(buffer)
        if self._is_drained:
            count = connection.fill(buffer[: raw.length])
            raw.length -= count
            return count
        if len(buffer) < _PIECE:
            return raw.readinto(buffer)
        buffered = len(raw.fp.peek(1))  # what came with the headers
        self._is_drained = buffered <= len(buffer)
        return raw.readinto(buffer[:buffered])

    def _inflate(self, buffer: memoryview) -> int:
        inflater = self._inflater
        assert inflater is not None
        while not inflater.eof:
            packed = inflater.unconsumed_tail
            if not packed:
                piece = memoryview(bytearray(_PIECE))
                packed = bytes(piece[: self._receive(piece)])
            try:
                data = inflater.decompress(packed, len(buffer))
            except zlib.error:
                raise self.broken("its compressed body is damaged, or is not gzip") from None
            if data:
                buffer[: len(data)] = data
                return len(data)
            if not packed and not inflater.eof:
                raise self.broken("its compressed body ended early")
        return 0


def _quota_reset(header: str) -> float | None:
    """Seconds until every spent quota is renewed. The hub names its quota on any reply at all."""
    quotas = header.split(",") if ";" in header else [header]  # The older draft has one quota.
    spent = (quota for quota in quotas if not re.search(r"\b(r|remaining) *= *0*[1-9]", quota))
    resets = (re.search(r"\b(?:t|reset) *= *([0-9]{1,9})", quota) for quota in spent)
    return max((float(reset[1]) for reset in resets if reset), default=None)


def format_date(seconds: float) -> str:
    from email.utils import formatdate

    return formatdate(seconds, usegmt=True)


def parse_date(text: str) -> float:
    """An HTTP date in seconds since the epoch, or 0."""
    if not text:
        return 0.0
    from email.utils import parsedate_to_datetime

    try:
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return 0.0
