"""Writing an object: in one request, or in parts that appear only once all are there."""

import base64
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from html import escape

from preheat._errors import Error, OriginError, TransientError, UsageError
from preheat._http.response import Response
from preheat._origins.bucket_replies import document
from preheat._origins.clouds import BucketRequest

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


class Upload:
    """One object on its way to a bucket. `ask` makes one request, and raises unless it succeeds."""

    def __init__(
        self, ask: Callable[[BucketRequest, float], Response], scheme: str, key: str, what: str
    ) -> None:
        self._ask, self._scheme, self._key, self._what = ask, scheme, key, what

    def write(self, chunks: Iterable[bytes | memoryview]) -> None:
        parts = self._cut(chunks)
        first = next(parts, b"")
        if len(first) < PART_SIZE:
            kind = {"x-ms-blob-type": "BlockBlob"} if self._scheme == "az" else {}
            self._send(BucketRequest("PUT", self._key, {}, kind, first))
        elif self._scheme == "az":
            self._write_blocks(itertools.chain([first], parts))
        else:
            self._write_parts(itertools.chain([first], parts))

    def _write_blocks(self, parts: Iterable[bytes]) -> None:
        """Azure's way. It drops by itself the blocks that no list names."""

        def put(number: int, part: bytes) -> str:
            name = base64.b64encode(os.urandom(16)).decode()
            self._send(
                BucketRequest("PUT", self._key, {"comp": "block", "blockid": name}, {}, part)
            )
            return f"<Latest>{name}</Latest>"

        names = f"<BlockList>{_put_all(put, parts)}</BlockList>".encode()
        self._send(BucketRequest("PUT", self._key, {"comp": "blocklist"}, {}, names))

    def _write_parts(self, parts: Iterable[bytes]) -> None:
        """S3's way, and GCS's."""
        start = BucketRequest("POST", self._key, {"uploads": ""}, {}, b"")
        upload = {"uploadId": self._send(start, "InitiateMultipartUploadResult/UploadId")}

        def put(number: int, part: bytes) -> str:
            query = upload | {"partNumber": str(number)}
            etag = escape(self._send(BucketRequest("PUT", self._key, query, {}, part)), False)
            return f"<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>"

        try:
            names = f"<CompleteMultipartUpload>{_put_all(put, parts)}</CompleteMultipartUpload>"
            end = BucketRequest("POST", self._key, upload, {}, names.encode())
            self._send(end, "CompleteMultipartUploadResult/.")  # It can fail with status 200.
        except BaseException:
            with contextlib.suppress(Error):
                self._ask(BucketRequest("DELETE", self._key, upload), _LONGEST_DELAY).discard()
            raise

    def _send(self, request: BucketRequest, wanted: str = "") -> str:
        """The reply's ETag, or the text at a path in its XML."""
        delays = iter(_DELAYS)
        while True:
            try:
                with self._ask(request, _TIMEOUT) as response:
                    body = response.read(_MAX_REPLY)
                if not wanted:
                    return response.header("ETag")
                root, _, path = wanted.partition("/")
                if (found := document(body, root)) is not None:
                    return found.findtext(path, "")
                raise TransientError(f"{response.host} did not accept {self._what}.")
            except TransientError as error:
                if (delay := next(delays, None)) is None:
                    raise OriginError(f"{error}\n{self._what} was not written.") from None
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
