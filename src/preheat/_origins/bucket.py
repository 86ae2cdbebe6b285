"""S3 and compatible stores, GCS and Azure.

obstore lists, finds credentials and signs. Bytes come by signed URL through the HTTP reader, which
is faster, and through obstore only where no URL will do.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from preheat._errors import AccessError, Error, NotFoundError, TransientError
from preheat._manifest import File, file_key
from preheat._origins import (
    aws,
    bucket_errors,
    bucket_listing,
    bucket_upload,
    clouds,
    ranges,
    runtime,
)
from preheat._origins.base import Reply
from preheat._origins.client import Client
from preheat._origins.listing import checked, collect
from preheat._origins.response import Response
from preheat._origins.source import Source
from preheat._origins.stream import StreamReply

_T = TypeVar("_T")
_ACCESS = {"s3": aws.s3_access, "gs": clouds.gcs_access, "az": clouds.azure_access}
# A signed URL is dropped well before it expires, in case the clocks differ.
_URL_LIFE = timedelta(hours=1)
_URL_REUSE = 40 * 60.0
# Large enough that handing one between threads costs little.
_STREAM_CHUNK = 1 << 20
_PARTS_AT_ONCE = 2
# The engine cannot repeat an upload, whose chunks are spent: obstore repeats each part.
_UPLOAD_RETRIES = 5
_UPLOAD_TIMEOUT = 600.0
_UPLOAD_PROBE_TIMEOUT = 30.0
# Unless it names a version, an unsigned request gets Azure's of 2009, which lacks large blobs.
_AZURE_VERSION = {"x-ms-version": "2023-11-03"}


class _UrlRefusedError(Exception):
    """The store will not give the object by URL. obstore may get it, or say why not."""


class BucketOrigin:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._bucket, _, self._folder = source.base.partition("://")[2].partition("/")
        if source.scheme == "s3":
            endpoint = aws.s3_host(self._bucket)
        elif source.scheme == "gs":
            endpoint = clouds.gcs_endpoint()
        else:
            endpoint = clouds.azure_endpoint(self._bucket)
        self.host = urlsplit(endpoint).netloc
        self._found: runtime.Access | None = None
        self._may_use_metadata = True
        self._reads_by_url = True
        self._urls: dict[str, tuple[str, float]] = {}
        self._http = Client()

    def commit(self, *, timeout: float) -> None:
        return None

    def list(self, revision: str, *, recursive: bool, timeout: float) -> Sequence[File]:
        base = self._source.base

        def rows(obstore: Any, client: Any) -> tuple[bucket_listing.Rows, int]:
            return bucket_listing.read_rows(
                obstore, client, self._folder, base, recursive=recursive
            )

        found = bucket_listing.files_among(
            lambda: self._call(rows, base, timeout),
            lambda path: self.stat(path, required=False, timeout=timeout) is not None,
            bucket_errors.error_page(base, self.host),
        )
        return collect(itertools.starmap(self._file, found.items()), base)

    def stat(self, path: str, *, required: bool, timeout: float) -> File | None:
        key, what = self._key(path), self._source.join(path)
        try:
            row = self._call(lambda obstore, client: obstore.head(client, key), what, timeout)
        except (NotFoundError, AccessError):
            if required:
                raise
            return None
        return checked(self._file(path, row), self._source.base)

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        if self._reads_by_url:
            try:
                return ranges.read_range(
                    lambda headers: self._send(file, headers, timeout),
                    *(file, start, end),
                    pin=True,
                )
            except _UrlRefusedError:
                pass
        before = self._found
        reply = self._stream(file, start, end, timeout)
        if self._found is before:  # It was not the region or the credentials that were wrong.
            self._reads_by_url = False
        return reply

    def upload(self, path: str, chunks: Iterable[bytes | memoryview]) -> None:
        key, what = self._key(path), self._source.join(path)
        # Settle the region and the credentials while the chunks are still unspent.
        self.stat(path, required=False, timeout=_UPLOAD_PROBE_TIMEOUT)
        failures: list[BaseException] = []
        parts = bucket_upload.parts(chunks, self._source.scheme, what, failures)
        first = next(parts, b"")
        is_large = len(first) == bucket_upload.PART_SIZE
        body = itertools.chain([first], parts) if is_large else first
        access = self._access()
        client = self._client(access, _UPLOAD_TIMEOUT, _UPLOAD_RETRIES)
        try:
            runtime.obstore().put(
                *(client, key, body),
                use_multipart=is_large,
                chunk_size=bucket_upload.PART_SIZE,
                max_concurrency=_PARTS_AT_ONCE,
            )
            return
        except Exception as error:
            advice = f"Writing needs credentials that allow it. {access.advice}"
            failures.append(bucket_errors.explain(error, what, self.host, advice))
        raise failures[0]

    def _key(self, path: str) -> str:
        return f"{self._folder}/{path}" if self._folder else path

    def _file(self, path: str, row: Mapping[str, Any]) -> File:
        # A listing and a HEAD must give one key. Only a HEAD has the version, only a listing has
        # fractions of a second, and Azure's listing leaves out the ETag's quotes.
        etag = row["e_tag"] or ""
        etag = f'"{etag}"' if etag and not etag.endswith('"') else etag
        modified = float(math.floor(row["last_modified"].timestamp()))
        version = ""
        if not etag:
            from email.utils import formatdate

            version = formatdate(modified, usegmt=True)
        key = file_key(self._source.join(path), row["size"], etag, version)
        return File(path, row["size"], key, etag, version, modified=modified)

    def _access(self) -> runtime.Access:
        if (access := self._found) is None:
            find = _ACCESS[self._source.scheme]
            access = self._found = find(self._bucket, metadata=self._may_use_metadata)
        return access

    def _client(self, access: runtime.Access, timeout: float, retries: int = 0) -> Any:
        try:
            return runtime.client(access, timeout, retries=retries)
        except Error:
            raise
        except Exception:
            pass  # Its text may quote the value.
        raise bucket_errors.unusable_settings(self._source.base, access.advice)

    def _call(self, action: Callable[[Any, Any], _T], what: str, timeout: float) -> _T:
        """Run `action(obstore, client)`; again only if the region or credentials were mended."""
        for mends_left in (2, 1, 0):
            access = self._access()
            client = self._client(access, timeout)
            try:
                return action(runtime.obstore(), client)
            except Error:
                raise
            except Exception as error:
                failure = error  # Raised from outside this block, ours does not carry it.
            if not mends_left or not self._mend(access, failure, timeout):
                break
            self._found = None
            self._urls.clear()
        raise bucket_errors.explain(failure, what, self.host, access.advice)

    def _mend(self, access: runtime.Access, error: Exception, timeout: float) -> bool:
        status, scheme = bucket_errors.status_of(error), self._source.scheme
        if bucket_errors.is_about_credentials(error):
            # The machine has no identity on this cloud, but the bucket may be public.
            if not access.uses_metadata or status == 429 or status >= 500:
                return False
            self._may_use_metadata = False
            return True
        # Whatever renews temporary keys may have written new ones since they were read.
        is_refused = status in (400, 401, 403) and isinstance(access.provider, runtime.Fixed)
        if is_refused and _ACCESS[scheme](self._bucket, metadata=self._may_use_metadata) != access:
            return True
        is_misdirected = scheme == "s3" and status in (301, 400)
        return is_misdirected and aws.learn_region(access, str(error), timeout)

    def _send(self, file: File, headers: dict[str, str], timeout: float) -> Response:
        path = file.path
        if self._source.scheme == "az" and self._access().plain_query == "":
            headers = headers | _AZURE_VERSION
        url, until = self._urls.get(path, ("", 0.0))
        # A URL dies early with the temporary credentials that signed it, so an old one gets a
        # second try.
        for is_old in (True, False) if time.time() < until else (False,):
            if not is_old:
                url = self._url(path, timeout)
                self._urls[path] = url, time.time() + _URL_REUSE
            response = self._http.request(
                "GET", url, what=self._source.join(path), headers=headers, timeout=timeout
            )
            if response.status not in (301, 400, 401, 403, 409):
                bucket_errors.check_not_compressed(response, file)
                return response
            response.discard()
        self._urls.pop(path, None)
        raise _UrlRefusedError

    def _url(self, path: str, timeout: float) -> str:
        access, key = self._access(), self._key(path)
        if access.plain_query is not None:
            return f"{access.url}/{quote(key)}?{access.plain_query}".removesuffix("?")
        if not access.can_sign:
            raise _UrlRefusedError
        client = self._client(access, timeout)
        try:
            return str(runtime.obstore().sign(client, "GET", key, _URL_LIFE))
        except Exception:  # A user's login or a bearer token may read, and yet not sign.
            raise _UrlRefusedError from None

    def _stream(self, file: File, start: int, end: int, timeout: float) -> Reply:
        key, what = self._key(file.path), self._source.join(file.path)
        options: dict[str, object] = {"range": (start, end)}
        if file.etag.startswith('"'):
            options["if_match"] = file.etag
        try:
            result = self._call(
                lambda obstore, client: obstore.get(client, key, options=options), what, timeout
            )
        except NotFoundError:
            raise ranges.changed(what, self.host) from None
        now = self._file(file.path, result.meta)
        if file.etag and now.etag:
            is_same = ranges.bare_etag(now.etag) == ranges.bare_etag(file.etag)
        else:
            is_same = now.modified in (0, file.modified)
        if now.size != file.size or not is_same:
            raise ranges.changed(what, self.host)
        if tuple(result.range) != (start, end):
            raise TransientError(f"{self.host} sent other bytes of {what} than were asked for.")
        advice = self._access().advice
        return StreamReply(
            iter(result.stream(min_chunk_size=_STREAM_CHUNK)),
            *(start, end, f"{what} from {self.host}"),
            lambda error: bucket_errors.explain(error, what, self.host, advice),
        )
