"""The emulator at STORAGE_EMULATOR_HOST. It speaks GCS's JSON API, which obstore does not."""

import contextlib
import io
import mmap
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import TypeVar
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from preheat._errors import AccessError, NotFoundError, TransientError
from preheat._manifest import MAX_HEADER_SIZE, File, file_key
from preheat._origins import clouds, ranges
from preheat._origins.base import Reply
from preheat._origins.client import Client
from preheat._origins.listing import check_count, checked, collect
from preheat._origins.response import Response
from preheat._origins.source import Source

_T = TypeVar("_T")
# An emulator answers only once it has stored and hashed the whole file.
_UPLOAD_TIMEOUT = 600.0
# A body is held in memory until it is known to be the right version. The engine asks for no more.
_MAX_READ = 16 << 20


class _Object(msgspec.Struct):
    name: str
    size: int
    generation: int
    updated: datetime


class _Page(msgspec.Struct, rename="camel"):
    items: list[_Object] = []
    next_page_token: str = ""


class _HeldReply:
    sized = True

    def __init__(self, body: bytearray, start: int, what: str) -> None:
        self.start, self.end = start, start + len(body)
        self._body = io.BytesIO(body)
        self._what = what

    def readinto(self, buffer: memoryview) -> int:
        try:
            return self._body.readinto(buffer)
        except ValueError:
            raise TransientError(f"The read of {self._what} was stopped.") from None

    def close(self) -> None:
        self._body.close()

    abort = close


class GcsEmulatorOrigin:
    def __init__(self, source: Source) -> None:
        self._source = source
        bucket, _, folder = source.base.removeprefix("gs://").partition("/")
        self._prefix = f"{folder}/" if folder else ""
        self._root = clouds.gcs_endpoint()
        self._objects = f"storage/v1/b/{bucket}/o"
        self._client = Client()
        self.host = urlsplit(self._root).netloc

    def commit(self, *, timeout: float) -> None:
        return None

    def list(self, revision: str, *, recursive: bool, timeout: float) -> Sequence[File]:
        return collect(self._files(recursive, timeout), self._source.base)

    def stat(self, path: str, *, required: bool, timeout: float) -> File | None:
        try:
            found = self._get(self._route(path), _Object, self._source.join(path), timeout)
        except (NotFoundError, AccessError):
            if required:
                raise
            return None
        return checked(self._file(found), self._source.base)

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        query = f"alt=media&ifGenerationMatch={file.version}"
        url = f"{self._root}/download/{self._route(file.path)}?{query}"
        what = self._source.join(file.path)

        def send(headers: dict[str, str]) -> Response:
            return self._client.request("GET", url, what=what, headers=headers, timeout=timeout)

        end = min(end, start + _MAX_READ)
        with contextlib.closing(ranges.read_range(send, file, start, end, pin=True)) as reply:
            body = bytearray(reply.end - reply.start)
            rest = memoryview(body)
            while rest:
                rest = rest[reply.readinto(rest) :]
        # An emulator may ignore the condition, and serves one request at a time. A generation
        # never comes back, so if it is the same once the body is here, the body is of it.
        if self.stat(file.path, required=False, timeout=timeout) != file:
            raise ranges.changed(what, self.host)
        return _HeldReply(body, reply.start, what)

    def upload(self, path: str, chunks: Iterable[bytes | memoryview]) -> None:
        import tempfile

        what = self._source.join(path)
        query = urlencode({"uploadType": "media", "name": self._prefix + path})
        with tempfile.TemporaryFile() as spool, contextlib.ExitStack() as cleanup:
            spool.writelines(chunks)
            spool.flush()
            # gcp-storage-emulator takes an empty file only by the XML API's PUT.
            method, route, body = "PUT", quote(what.removeprefix("gs://")), memoryview(b"")
            if spool.tell():
                method, route = "POST", f"upload/{self._objects}?{query}"
                mapped = mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ)
                body = cleanup.enter_context(memoryview(mapped))
            with self._client.request(
                method,
                f"{self._root}/{route}",
                what=what,
                headers={"Content-Type": "application/octet-stream"},
                body=body,
                timeout=_UPLOAD_TIMEOUT,
            ) as response:
                if response.status != 200:
                    raise response.failure()

    def _route(self, path: str) -> str:
        return f"{self._objects}/{quote(self._prefix + path, safe='')}"

    def _files(self, recursive: bool, timeout: float) -> Iterator[File]:
        query = {"prefix": self._prefix} | ({} if recursive else {"delimiter": "/"})
        pages = 0
        while True:
            check_count(pages := pages + 1, self._source.base)
            route = f"{self._objects}?{urlencode(query)}"
            page = self._get(route, _Page, self._source.base, timeout)
            yield from (self._file(item) for item in page.items if not item.name.endswith("/"))
            if not page.next_page_token:
                return
            query["pageToken"] = page.next_page_token

    def _file(self, item: _Object) -> File:
        path = item.name.removeprefix(self._prefix)
        key = file_key(self._source.join(path), item.size, "", item.generation)
        modified = item.updated.timestamp()
        return File(path, item.size, key, version=str(item.generation), modified=modified)

    def _get(self, route: str, kind: type[_T], what: str, timeout: float) -> _T:
        url = f"{self._root}/{route}"
        with self._client.request("GET", url, what=what, timeout=timeout) as response:
            if response.status != 200:
                raise response.failure()
            body = response.read(MAX_HEADER_SIZE)
        try:
            return msgspec.json.decode(body, type=kind, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise TransientError(
                f"{self.host} sent something else in place of {what}. Check STORAGE_EMULATOR_HOST."
            ) from None
