"""Reading a range over HTTP. Bytes are placed by what the reply says it holds, or refused."""

import posixpath
import re
from collections.abc import Callable

from preheat._errors import ChangedError, TransientError
from preheat._http.response import Response, parse_date
from preheat._manifest import File
from preheat._origins.base import Reply
from preheat._origins.source import BINARY_SUFFIXES

Send = Callable[[dict[str, str]], Response]
"""Makes the GET with these headers. It may raise for a status that it can explain better."""

_CONTENT_RANGE = re.compile(r"(?i)(?:bytes[ =]*)?(?:(\d{1,19})-(\d{1,19})|\*) */ *(\d{1,19}|\*)")
_COMPRESSED_TAG = re.compile(r"(?:-+|;)(?:gzip|br|zstd|deflate)$")
_PAGE_START = re.compile(rb"(?i)<(?:!doctype|!--|\?xml|html|head|body|title|meta|script|error|h1)")
# Files that may rightly begin as a page does.
_TEXT_SUFFIXES = frozenset(
    {"", ".html", ".htm", ".xhtml", ".xml", ".svg", ".md", ".rst", ".txt", ".jinja", ".j2"}
    | {".py", ".js", ".css", ".csv", ".tsv", ".yaml", ".yml", ".toml", ".cfg", ".log", ".vocab"}
)
# Enough to get past the blank lines that templates leave at the top of a page.
_SNIFF_SIZE = 256


def read_range(send: Send, file: File, start: int, end: int, *, pin: bool) -> Reply:
    """Get `start:end` of the file. `pin` holds the request to the file's ETag or date."""
    conditions = _conditions(file) if pin else {}
    response = send({"Range": f"bytes={start}-{end - 1}", **conditions})
    if reply := _accept(response, file, start, end, pin):
        return reply
    response = send(conditions)
    if reply := _accept(response, file, 0, file.size, pin):
        if start < reply.end:
            return reply
        reply.close()
    raise _unclear(response)


def content_range(response: Response) -> tuple[range | None, int | None]:
    """The bytes that the reply says it holds, and the size of their file."""
    found = _CONTENT_RANGE.fullmatch(response.header("Content-Range"))
    if not found:
        return None, None
    span = range(int(found[1]), int(found[2]) + 1) if found[1] else None
    return span, None if found[3] == "*" else int(found[3])


def is_markup(response: Response) -> bool:
    kind = response.header("Content-Type").partition(";")[0].strip().lower()
    return kind in ("text/html", "application/xhtml+xml", "text/xml", "application/xml")


def is_text(path: str) -> bool:
    return posixpath.splitext(path)[1].lower() in _TEXT_SUFFIXES


def is_page(response: Response, path: str) -> bool:
    """Whether the body is a web page, where `path` cannot be one.

    The label alone does not decide: some servers call every file that they do not know HTML.
    """
    if is_text(path):
        return False
    span, _ = content_range(response)
    is_json = path.lower().endswith(".json")
    is_binary = path.lower().endswith(BINARY_SUFFIXES)
    is_labelled = is_markup(response)
    if response.status == 206 or span:
        # From the middle of a file, any bytes may come.
        if not is_labelled or not is_binary or span is None or span.start:
            return False
    elif not (is_json or is_binary or "html" in response.header("Content-Type")):
        return False
    head = _start_of(response)
    if _PAGE_START.match(head):
        return True
    is_prose = len(head) > 8 and not re.search(rb"[\x00-\x08\x0e-\x1f]", head)
    return is_labelled and is_prose and (is_binary or head.startswith(b"<"))


def starts_as_page(response: Response) -> bool:
    return is_markup(response) and bool(_PAGE_START.match(_start_of(response)))


def _start_of(response: Response) -> bytes:
    return response.peek(_SNIFF_SIZE).removeprefix(b"\xef\xbb\xbf").lstrip()


def error_page(response: Response) -> TransientError:
    return TransientError(
        f"{response.host} sent an error page in place of {response.what}. The address may be "
        "wrong, or a proxy or a login page may be in the way."
    )


def changed(what: str, host: str) -> ChangedError:
    return ChangedError(
        f"{what} was replaced or removed at {host} while it was being read. Try again, to get "
        "the new version."
    )


def bare_etag(etag: str) -> str:
    """An ETag without what a compressing proxy adds to it."""
    return _COMPRESSED_TAG.sub("", etag.removeprefix("W/").strip('"')).strip('"')


def _conditions(file: File) -> dict[str, str]:
    if file.etag == f'"{bare_etag(file.etag)}"':
        return {"If-Match": file.etag}
    return {"If-Unmodified-Since": file.version} if parse_date(file.version) else {}


def is_other_version(response: Response, file: File) -> bool:
    if file.etag and (etag := response.header("ETag")):
        return bare_etag(etag) != bare_etag(file.etag)
    before, now = parse_date(file.version), parse_date(response.header("Last-Modified"))
    return bool(before and now and before != now)


def _accept(response: Response, file: File, start: int, end: int, pin: bool) -> Reply | None:
    """None where only a request without `Range` would get a clear reply."""
    reply = None
    try:
        _check(response, file, pin)
        reply = _place(response, file, start, end)
        return reply
    finally:
        if reply is None:
            response.close()


def _check(response: Response, file: File, pin: bool) -> None:
    _, total = content_range(response)
    is_resized = total not in (None, file.size)
    is_gone = pin and response.status in (404, 410)
    if response.status == 412 or is_gone or (response.status == 416 and is_resized):
        raise changed(response.what, response.host)
    if response.status not in (200, 203, 206):
        raise response.failure()
    # A page has an ETag and a length of its own, which say nothing of the file.
    is_whole = response.status != 206 and total is None and response.length != file.size
    if is_page(response, file.path) or (is_whole and response.length and is_markup(response)):
        raise error_page(response)
    if (is_resized and not response.encoding) or (pin and is_other_version(response, file)):
        raise changed(response.what, response.host)


def _place(response: Response, file: File, start: int, end: int) -> Reply | None:
    span, _ = content_range(response)
    length = response.length
    asked_for_all = (start, end) == (0, file.size)
    if response.header("Content-Type").lower().startswith("multipart/byteranges"):
        return None
    if response.encoding:
        # A range of a compressed body may be counted before compression, or after.
        if response.status == 206 or span or not asked_for_all:
            return None
        return _RangeReply(response, 0, file.size, sized=False)
    if response.header("Content-Range"):
        if span and start in span and span.stop <= file.size and length in (None, len(span)):
            return _RangeReply(response, span.start, span.stop, sized=True)
    elif length is None:
        return _RangeReply(response, 0, file.size, sized=False) if asked_for_all else None
    elif response.status == 206:
        if length == end - start:
            return _RangeReply(response, start, end, sized=True)
    elif length == file.size:
        return _RangeReply(response, 0, file.size, sized=True)
    elif length == end - start:  # The range under the wrong status, or the file cut short.
        return None
    raise _unclear(response)


def _unclear(response: Response) -> TransientError:
    span, _ = content_range(response)
    holds = f"bytes {span.start}-{span.stop - 1}" if span else "no range"
    length = "no length" if response.length is None else f"a length of {response.length:,}"
    return TransientError(
        f"{response.host} sent a reply for {response.what} that does not fit the request (status "
        f"{response.status}, {holds}, {length}). A proxy or a mirror may be altering replies."
    )


class _RangeReply:
    """The bytes that were asked for, out of a response's body."""

    def __init__(self, response: Response, start: int, end: int, *, sized: bool) -> None:
        self.start, self.end, self.sized = start, end, sized
        self._response = response
        self._left = end - start

    def readinto(self, buffer: memoryview) -> int:
        if not self._left:
            return 0
        response = self._response
        count = response.readinto(buffer[: self._left])
        if not count:
            raise response.broken(f"the reply ended {self._left:,} bytes early")
        # The last bytes are held back until the body is seen to end with them.
        if count == self._left and response.length is None and response.peek(1):
            raise response.broken("the reply is longer than it should be")
        self._left -= count
        return count

    def close(self) -> None:
        self._response.close()

    def abort(self) -> None:
        self._response.abort()
