"""Writing an object: in one request, or in parts that appear only once all are there."""

import base64
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from html import escape
from typing import TYPE_CHECKING

from preheat._errors import Error, NotFoundError, OriginError, TransientError, UsageError
from preheat._http.response import Response
from preheat._origins.base import Twin
from preheat._origins.bucket_replies import parse_xml
from preheat._origins.clouds import BucketRequest

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

# Above S3's least of 5 MiB, and small enough to have three in memory at a time.
PART_SIZE = 32 << 20
# The stores' own limits: with 10,000 parts, a file may have 335 GB.
MAX_PARTS = {"s3": 10_000, "gs": 10_000, "az": 50_000}
_PARTS_AT_ONCE = 2
# The engine cannot repeat an upload, whose chunks are spent, so each request is repeated here.
_DELAYS = (0.2, 0.4, 0.8, 1.6, 3.2)
_LONGEST_DELAY = 60.0
_TIMEOUT = 600.0
_MAX_REPLY = 1 << 20
_MAX_LISTING = 16 << 20
_COPY_HEADERS = {"s3": "x-amz-copy-source", "gs": "x-goog-copy-source", "az": "x-ms-copy-source"}


class _UnreachableError(OriginError):
    """A request has failed each time that it was made."""


class SharedUploadError(OriginError):
    """An upload that others may have taken part in was refused: one may have ended it. Private."""


class Upload:
    """One object on its way to a bucket. `ask` makes one request, and raises unless it succeeds."""

    def __init__(
        self,
        ask: Callable[[BucketRequest, float], Response],
        scheme: str,
        key: str,
        what: str,
        on_sent: Callable[[int], None],
    ) -> None:
        self._ask, self._scheme, self._key, self._what = ask, scheme, key, what
        self._on_sent = on_sent

    def write(
        self,
        chunks: Iterable[bytes | memoryview],
        *,
        resumes: bool = False,
        twin: Twin | None = None,
    ) -> None:
        """One that `resumes` takes the parts that any earlier upload to this key has left, and
        leaves its own. On S3, parts that a `twin` has are copied from it."""
        parts = self._cut(chunks)
        first = [next(parts, b"")]
        if len(first[0]) < PART_SIZE:
            kind = {"x-ms-blob-type": "BlockBlob"} if self._scheme == "az" else {}
            self._send(BucketRequest("PUT", self._key, {}, kind, first[0]))
            return
        # Popped, so that the first part's memory goes once it is sent.
        parts = itertools.chain((first.pop() for _ in range(1)), parts)
        if self._scheme == "az":
            self._write_blocks(parts, resumes)
        else:
            self._write_parts(parts, resumes, twin if self._scheme == "s3" else None)

    def _write_blocks(self, parts: Iterable[bytes], resumes: bool) -> None:
        """Azure's way. It drops by itself the blocks that no list names."""
        query = {"comp": "blocklist", "blocklisttype": "uncommitted"}
        rows = self._listing(self._key, query, "BlockList").iter("Block") if resumes else ()
        had = {(row.findtext("Name"), row.findtext("Size")) for row in rows}

        def put(number: int, part: bytes) -> str:
            name = base64.b64encode(number.to_bytes(16) if resumes else os.urandom(16)).decode()
            if (name, str(len(part))) not in had:
                query = {"comp": "block", "blockid": name}
                self._send(BucketRequest("PUT", self._key, query, {}, part))
            return f"<Latest>{name}</Latest>"

        names = f"<BlockList>{_put_all(put, parts)}</BlockList>".encode()
        self._send(BucketRequest("PUT", self._key, {"comp": "blocklist"}, {}, names))

    def _write_parts(self, parts: Iterable[bytes], resumes: bool, twin: Twin | None) -> None:
        """S3's way, and GCS's."""
        unfinished = self._unfinished(prefix=self._key) if resumes else []
        earlier = [name for key, name in unfinished if key == self._key]
        start = BucketRequest("POST", self._key, {"uploads": ""}, {}, b"")
        name = (
            earlier[0] if earlier else self._send(start, "InitiateMultipartUploadResult/UploadId")
        )
        upload = {"uploadId": name}
        had = self._uploaded_parts(upload) if earlier else {}

        def send(request: BucketRequest, wanted: str = "") -> str:
            try:
                return self._send(request, wanted)
            except (NotFoundError, OriginError) as error:
                if resumes and not isinstance(error, _UnreachableError):
                    raise SharedUploadError(str(error)) from None
                raise

        def put(number: int, part: bytes) -> str:
            query, at = upload | {"partNumber": str(number)}, (number - 1) * PART_SIZE
            etag = had.get((str(number), str(len(part))), "")
            if not etag and twin and twin.same.covers(at, at + len(part)):
                headers = {"x-amz-copy-source-range": f"bytes={at}-{at + len(part) - 1}"}
                headers["x-amz-copy-source"] = twin.path
                with contextlib.suppress(Error):
                    copy = BucketRequest("PUT", self._key, query, headers, b"")
                    etag = self._send(copy, "CopyPartResult/ETag")
            etag = escape(etag or send(BucketRequest("PUT", self._key, query, {}, part)), False)
            return f"<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>"

        try:
            names = f"<CompleteMultipartUpload>{_put_all(put, parts)}</CompleteMultipartUpload>"
            end = BucketRequest("POST", self._key, upload, {}, names.encode())
            send(end, "CompleteMultipartUploadResult/.")  # It can fail with status 200.
        except BaseException as error:
            if not resumes or isinstance(error, SharedUploadError):
                self._abort(self._key, name)
            raise

    def _unfinished(self, **query: str) -> list[tuple[str, str]]:
        """The key and id of each unfinished upload whose key starts with this one."""
        page = self._listing("", {"uploads": "", **query}, "ListMultipartUploadsResult")
        found = [(it.findtext("Key", ""), it.findtext("UploadId")) for it in page.findall("Upload")]
        return [(key, name) for key, name in found if name and key.startswith(self._key)]

    def _uploaded_parts(self, upload: dict[str, str]) -> dict[tuple[str, str], str]:
        """The ETags of an upload's parts, by number and size."""
        found, query = dict[tuple[str, str], str](), upload
        while True:
            page, before = self._listing(self._key, query, "ListPartsResult"), len(found)
            for it in page.findall("Part"):
                number, size = it.findtext("PartNumber", ""), it.findtext("Size", "")
                found[number, size] = it.findtext("ETag", "")
            # Some releases of MinIO crash when they are asked for what follows the last part.
            is_more = page.findtext("IsTruncated") == "true"
            if not (is_more and before < len(found) < MAX_PARTS[self._scheme]):
                return found
            query = upload | {"part-number-marker": page.findtext("NextPartNumberMarker", "")}

    def _listing(self, key: str, query: dict[str, str], root: str) -> "Element":
        """A listing that only saves time or room, and so is empty where it is refused."""
        from xml.etree.ElementTree import Element

        request = BucketRequest("GET", key, query)
        with contextlib.suppress(Error), self._ask(request, _LONGEST_DELAY) as response:
            if (page := parse_xml(response.read(_MAX_LISTING), root)) is not None:
                return page
        return Element(root)

    def _abort(self, key: str, name: str) -> None:
        with contextlib.suppress(Error):
            self._ask(BucketRequest("DELETE", key, {"uploadId": name}), _LONGEST_DELAY).discard()

    def abort_all(self) -> None:
        """Give up the unfinished uploads of every key that starts with this one."""
        if self._scheme != "az":
            # MinIO takes only a whole key as a prefix.
            for key, name in self._unfinished(prefix=self._key) or self._unfinished():
                self._abort(key, name)

    def copy(self, source: str) -> bool:
        """Whether the store has made the object a copy of another. S3 copies 5 GB at most."""
        request = BucketRequest("PUT", self._key, {}, {_COPY_HEADERS[self._scheme]: source}, b"")
        with contextlib.suppress(Error):
            if self._scheme != "az":
                self._send(request, "CopyObjectResult/.")
                return True
            deadline = time.monotonic() + _TIMEOUT
            while time.monotonic() < deadline:
                with self._ask(request, _TIMEOUT) as response:
                    if (status := response.header("X-Ms-Copy-Status")) != "pending":
                        return status == "success"
                request = BucketRequest("HEAD", self._key)
                time.sleep(_DELAYS[0])
        return False

    def _send(self, request: BucketRequest, wanted: str = "") -> str:
        """The reply's ETag, or the text at a path in its XML."""
        delays = iter(_DELAYS)
        while True:
            try:
                with self._ask(request, _TIMEOUT) as response:
                    body = response.read(_MAX_REPLY)
                self._on_sent(len(request.body or b""))
                if not wanted:
                    return response.header("ETag")
                root, _, path = wanted.partition("/")
                if (found := parse_xml(body, root)) is not None:
                    return found.findtext(path, "")
                raise TransientError(f"{response.host} did not accept {self._what}.")
            except TransientError as error:
                if (delay := next(delays, None)) is None:
                    raise _UnreachableError(f"{error}\n{self._what} was not written.") from None
                time.sleep(min(max(delay, error.retry_after or 0), _LONGEST_DELAY))

    def _cut(self, chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
        """Copies of the chunks, cut to the part size."""
        part, size, limit = bytearray(), 0, MAX_PARTS[self._scheme] * PART_SIZE
        for chunk in filter(len, chunks):
            rest = memoryview(chunk).cast("B")
            if (size := size + len(rest)) > limit:
                raise UsageError(
                    f"Cannot write {self._what}: it is past the limit of {limit:,} bytes for one "
                    "upload. Write it to a local folder, and copy that with the cloud's own tool."
                )
            while rest:
                room = PART_SIZE - len(part)
                part += rest[:room]
                rest = rest[room:]
                if len(part) == PART_SIZE:
                    yield bytes(part)
                    part.clear()
        if part:
            yield bytes(part)


def _put_all(put: Callable[[int, bytes], str], parts: Iterable[bytes]) -> str:
    """What `put` says of each part, in order. The next part is made while others are sent."""
    from concurrent.futures import Future, ThreadPoolExecutor

    sent: list[Future[str]] = []
    with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
        for number, part in enumerate(parts, 1):
            if len(sent) >= _PARTS_AT_ONCE:
                sent[-_PARTS_AT_ONCE].result()
            sent.append(pool.submit(put, number, part))
    return "".join(future.result() for future in sent)
