"""S3 and compatible stores, GCS and Azure, by their XML APIs."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from urllib.parse import quote, unquote, urlsplit

from preheat._errors import AccessError, NotFoundError, OriginError, TransientError
from preheat._http import Client
from preheat._http.response import Response, format_date, parse_date
from preheat._manifest import MAX_HEADER_SIZE, File, file_key
from preheat._origins import bucket_replies, bucket_upload, ranges
from preheat._origins.aws import S3Access
from preheat._origins.azure import AzureAccess
from preheat._origins.base import Reply, Twin, check_count, checked, collect, folders_of
from preheat._origins.clouds import BucketAccess, BucketRequest
from preheat._origins.gcs import GcsAccess
from preheat._origins.revisions import location
from preheat._origins.source import Source

_ACCESS: dict[str, type[BucketAccess]] = {"s3": S3Access, "gs": GcsAccess, "az": AzureAccess}
# Enough of an error's body to hold its code and message.
_ERROR_SIZE = 8 << 10
# Some stores do not know the question. Where something else is amiss, the read will say so.
_NO_CHECKSUM = (400, 403, 404, 405, 501)
_UPLOAD_PROBE_TIMEOUT = 30.0


class BucketOrigin:
    """The objects under one prefix."""

    def __init__(self, source: Source) -> None:
        self._source = source
        bucket, self._prefix = source.repo.partition("/")[0], _prefix_of(source)
        self._access = _ACCESS[source.scheme](bucket)
        self.host = urlsplit(self._access.url).netloc
        self._checksums: dict[str, str] = {}
        self._has_answered = False

    @property
    def login_origin(self) -> str:
        """Where the credentials of its last request came from, or nothing."""
        return "" if self._access.is_anonymous else self._access.login_origin

    def commit(self, *, timeout: float) -> None:
        return None

    def list(
        self, revision: str, *, recursive: bool, timeout: float, until: str = ""
    ) -> Sequence[File]:
        """With `until`, the listing ends at the file of that name, if there is one."""
        found = []
        for file in self._listed(recursive, timeout):
            found.append(file)
            if until and file.path == until:
                break
        folders = folders_of(file.path for file in found)

        def is_marker(file: File) -> bool:
            names_folder = file.path in folders or file.path.endswith("_$folder$")
            return not file.path or file.path.endswith("/") or (names_folder and not file.size)

        return collect((file for file in found if not is_marker(file)), self._source.base)

    def stat(self, path: str, *, required: bool, timeout: float) -> File | None:
        what = self._source.join(path)
        try:
            head = self._ask(BucketRequest("HEAD", self._prefix + path), what, timeout)
        except (NotFoundError, AccessError):
            if required:
                raise
            return None
        with head:
            size, modified = head.header("Content-Length"), parse_date(head.header("Last-Modified"))
            if re.fullmatch(r"[0-9]{1,19}", size):
                file = self._file(path, int(size), head.header("ETag"), modified)
                return checked(file, self._source.base)
            if bucket_replies.is_unpacked(head):
                raise bucket_replies.compressed(what)
            raise ranges.error_page(head)

    def checksum(self, file: File, *, timeout: float) -> str:
        if file.key not in self._checksums and not file.pushed:
            asks = {"x-amz-checksum-mode": "ENABLED"} if self._source.scheme == "s3" else {}
            request = BucketRequest("HEAD", self._prefix + file.path, headers=asks)
            what = self._source.join(file.path)
            with self._ask(request, what, timeout, passes=_NO_CHECKSUM) as head:
                if head.status == 200 and ranges.is_other_version(head, file):
                    raise ranges.changed(what, self.host)
                self._checksums[file.key] = bucket_replies.stated_checksum(head)
        return self._checksums.get(file.key, "")

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        folder, path = location(self._source, file)
        what = folder.join(path)

        def send(headers: dict[str, str]) -> Response:
            request = BucketRequest("GET", _prefix_of(folder) + path, headers=headers)
            response = self._ask(request, what, timeout, passes=(404, 412, 416))
            if response.status < 300:
                bucket_replies.check_not_compressed(response, file)
            return response

        return ranges.read_range(send, file, start, end, pin=True)

    def get(self, path: str, *, timeout: float) -> bytes | None:
        request = BucketRequest("GET", self._prefix + path)
        with self._ask(request, self._source.join(path), timeout, passes=(404,)) as response:
            return None if response.status == 404 else response.read(MAX_HEADER_SIZE)

    def upload(self, path: str, chunks: Iterable[bytes | memoryview]) -> None:
        self._upload(path).write(chunks)

    def upload_once(
        self,
        path: str,
        size: int,
        chunks: Callable[[], Iterable[memoryview]],
        twin: Twin | None,
        on_sent: Callable[[int], None],
    ) -> None:
        """For a path to which everyone writes the same bytes: it goes on where another was cut."""
        twin = twin and twin._replace(path=self._copy_source(twin.path))
        try:
            self._upload(path, on_sent).write(chunks(), resumes=True, twin=twin)
        except bucket_upload.SharedUploadError:
            there = self.stat(path, required=False, timeout=_UPLOAD_PROBE_TIMEOUT)
            if there is None or there.size != size:
                self._upload(path, on_sent).write(chunks())

    def copy(self, old: str, path: str) -> bool:
        """Make an object of another's bytes inside the store, if that can be done."""
        return self._upload(path).copy(self._copy_source(old))

    def _copy_source(self, path: str) -> str:
        if self._source.scheme == "az":
            request = BucketRequest("GET", self._prefix + path)
            return self._access.sign(request, _UPLOAD_PROBE_TIMEOUT)[0]
        return quote(f"/{self._access.bucket}/{self._prefix}{path}")

    def delete(self, path: str, *, timeout: float) -> None:
        request = BucketRequest("DELETE", self._prefix + path)
        self._ask(request, self._source.join(path), timeout, passes=(404,)).discard()

    def clear(self, folder: str) -> None:
        """Give up the uploads into a folder that were cut. No listing shows their parts."""
        self._upload(f"{folder}/").abort_all()

    def _upload(
        self, path: str, on_sent: Callable[[int], None] = lambda count: None
    ) -> bucket_upload.Upload:
        what = self._source.join(path)
        # A store that refuses a large body may hang up without saying why: settle the region first.
        if not self._has_answered:
            with contextlib.suppress(TransientError):
                self.stat(path, required=False, timeout=_UPLOAD_PROBE_TIMEOUT)
        return bucket_upload.Upload(
            lambda request, timeout: self._ask(request, what, timeout),
            *(self._source.scheme, self._prefix + path, what, on_sent),
        )

    def _file(self, path: str, size: int, etag: str, modified: float) -> File:
        # A listing and a HEAD must give one key. Only a listing has fractions of a second, and
        # Azure's leaves out the ETag's quotes.
        etag = f'"{etag}"' if etag and not etag.endswith('"') else etag
        modified, version = float(int(modified)), ""
        if not etag:
            version = format_date(modified)
        key = file_key(self._source.join(path), size, etag, version)
        return File(path, size, key, etag, version, modified=modified)

    def _listed(self, recursive: bool, timeout: float) -> Iterator[File]:
        """Every key under the prefix, through all pages."""
        base, is_azure = self._source.base, self._source.scheme == "az"
        query = {"restype": "container", "comp": "list"} if is_azure else {"list-type": "2"}
        query |= {"prefix": self._prefix} if self._prefix else {}
        query |= {} if recursive else {"delimiter": "/"}
        count, tokens = 0, set[str]()
        while True:
            with self._ask(BucketRequest("GET", query=query), base, timeout) as response:
                body = response.read(MAX_HEADER_SIZE)
            page = bucket_replies.parse_xml(body, "ListBucketResult", "EnumerationResults")
            if page is None:
                raise ranges.error_page(response)
            for row in page.iterfind("Blobs/Blob" if is_azure else "Contents"):
                check_count(count := count + 1, base)
                cell = {element.tag: element.text or "" for element in row.iter()}
                try:
                    if is_azure:
                        is_encoded = row.find("Name[@Encoded='true']") is not None
                        key = unquote(cell["Name"]) if is_encoded else cell["Name"]
                        key += "/" * (cell.get("ResourceType") == "directory")
                        size, modified = cell["Content-Length"], parse_date(cell["Last-Modified"])
                    else:
                        key, size = cell["Key"], cell["Size"]
                        date = datetime.fromisoformat(cell["LastModified"])
                        modified = date.replace(tzinfo=date.tzinfo or UTC).timestamp()
                    etag = cell.get("Etag" if is_azure else "ETag", "")
                    file = self._file(key.removeprefix(self._prefix), int(size), etag, modified)
                except (KeyError, ValueError, OverflowError):
                    raise ranges.error_page(response) from None
                if key.startswith(self._prefix):
                    yield file
            token = page.findtext("NextMarker" if is_azure else "NextContinuationToken")
            if not token and page.findtext("IsTruncated") != "true":
                return
            if not token or token in tokens:
                raise OriginError(f"{self.host} lists only a part of {base}. Check the endpoint.")
            tokens.add(token)
            check_count(len(tokens), base)
            query["marker" if is_azure else "continuation-token"] = token

    def _ask(
        self, request: BucketRequest, what: str, timeout: float, passes: tuple[int, ...] = ()
    ) -> Response:
        """A success, or a status that `passes`. Asked again only in another region or name."""
        access, tried = self._access, set[str]()
        url, signed = access.sign(request, timeout)
        while True:
            tried.add(_attempt(url, signed))
            response = Client(url, signed).request(
                *(request.method, url),
                what=what,
                headers=request.headers,
                body=request.body,
                timeout=timeout,
            )
            if response.status < 300:
                self._has_answered = True
                return response
            with response:
                body = response.peek(_ERROR_SIZE)
            # To one who may not list, a HEAD of an absent name is 403: that is no news of a login.
            is_routine = request.method == "HEAD" and not access.is_anonymous
            if response.status in (400, 401) or (response.status == 403 and not is_routine):
                access.forget()
            if response.status in (301, 307, 400):
                access.relocate(response, body, timeout)
            url, signed = access.sign(request, timeout)
            if _attempt(url, signed) in tried or len(tried) > 2:
                if response.status in passes:
                    return response
                needs = "Writing needs credentials that allow it. " * (request.body is not None)
                raise bucket_replies.refusal(response, body, needs + access.advice)


def _prefix_of(source: Source) -> str:
    folder = source.repo.partition("/")[2]
    return f"{folder}/" if folder else ""


def _attempt(url: str, signed: dict[str, str]) -> str:
    """Where a request went and in whose name, without what changes by the second."""
    return url + re.sub(r"(Signature=|SharedKey ).*", "", signed.get("Authorization", ""))
