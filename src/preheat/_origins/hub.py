"""The Hugging Face hub, and its mirrors."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import TypeVar
from urllib.parse import quote, urlsplit

import msgspec

from preheat._errors import (
    AccessError,
    Error,
    GatedError,
    NoSuchRepoError,
    NoSuchRevisionError,
    NotFoundError,
    OriginError,
    TransientError,
    UsageError,
)
from preheat._http.response import Response
from preheat._manifest import DECODE_ERRORS, MAX_HEADER_SIZE, File, file_key
from preheat._origins import hub_settings, ranges
from preheat._origins.base import Reply, check_count, collect
from preheat._origins.hub_client import HubClient, SignedLinks
from preheat._origins.source import COMMIT, Source

_T = TypeVar("_T")
_REFUSALS = (401, 403, 404)
_SHA256 = re.compile(r"[0-9a-f]{64}")


class _Revision(msgspec.Struct):
    """The commit that the hub gives for a revision."""

    sha: str


class _LfsInfo(msgspec.Struct):
    """The hub's description of a file in LFS."""

    oid: str | None = None
    sha256: str | None = None
    size: int | None = None


class _TreeEntry(msgspec.Struct, rename={"xet": "xetHash"}):
    """An entry of the hub's tree listing."""

    type: str
    path: str
    size: int | None = None
    oid: str | None = None
    lfs: _LfsInfo | None = None
    xet: str | None = None


class _Sibling(msgspec.Struct, rename={"oid": "blobId", "path": "rfilename"}):
    """A file in the hub's description of a repo."""

    path: str
    size: int | None = None
    oid: str | None = None
    lfs: _LfsInfo | None = None


class _RepoInfo(msgspec.Struct):
    """The hub's description of a repo."""

    siblings: list[_Sibling] = []


class _NoTreeError(Exception):
    """A mirror may lack the route that lists a repo."""


class HubOrigin:
    """One repo on the hub."""

    def __init__(self, source: Source, token: str | None) -> None:
        self._source = source
        self._repo = source.base.removeprefix("hf://")
        self._endpoint = hub_settings.endpoint_root()
        if not self._endpoint:
            raise UsageError("HF_ENDPOINT is not a valid URL. Write it as https://host[:port].")
        self.host = urlsplit(self._endpoint).netloc
        kind = "" if self._repo.count("/") == 2 else "models/"  # `kernels/org/name` says its own
        self._api = f"{self._endpoint}/api/{kind}{self._repo}"
        self._client = HubClient(self._endpoint, token)
        self._links = SignedLinks(self._client)

    def commit(self, *, timeout: float) -> str:
        if self._source.is_pinned:
            return self._source.revision
        revision = self._source.revision or "main"
        url = f"{self._api}/revision/{quote(revision, safe='')}"
        found, _ = self._get(url, _Revision, "the revision", revision, timeout)
        if not COMMIT.fullmatch(found.sha):
            raise OriginError(
                f"{self.host} gives no commit for {self._repo}@{revision}. Check HF_ENDPOINT."
            )
        return found.sha

    def list(self, revision: str, *, recursive: bool, timeout: float) -> Sequence[File]:
        revision = revision or self.commit(timeout=timeout)
        rows = self._rows(revision, recursive, timeout)
        with contextlib.suppress(_NoTreeError):
            files = (self._file(row, revision) for row in rows if row.type == "file")
            return collect(files, self._source.base)
        url = f"{self._api}/revision/{quote(revision, safe='')}?blobs=true"
        siblings = self._get(url, _RepoInfo, "the listing", revision, timeout)[0].siblings
        if not siblings or any(row.size is None and row.lfs is None for row in siblings):
            raise OriginError(
                f"{self.host} cannot list {self._repo}: it has no `tree` route, and gives no sizes "
                "in the model's `siblings`. Upgrade the mirror, or set HF_ENDPOINT to another."
            )
        files = (self._file(row, revision) for row in siblings if recursive or "/" not in row.path)
        return collect(files, self._source.base)

    def stat(self, path: str, *, required: bool, timeout: float) -> File | None:
        files = self.list("", recursive="/" in path, timeout=timeout)
        file = next((file for file in files if file.path == path), None)
        if file is None and required:
            raise self._no_file(path, self._source.revision or "main")
        return file

    def read(self, revision: str, file: File, start: int, end: int, *, timeout: float) -> Reply:
        url = f"{self._endpoint}/{self._repo}/resolve/{quote(revision, safe='')}/{quote(file.path)}"
        what = f"{file.path} of {self._repo}"

        def send(headers: dict[str, str]) -> Response:
            once = (start, end) == (0, file.size)
            response = self._links.get(url, what, headers, timeout, once=once)
            self._check(response, revision, file.path, timeout)
            return response

        try:
            return ranges.read_range(send, file, start, end, pin=False)
        except Error:
            self._links.forget(url)  # The hub may know a better place by the next try.
            raise

    def _rows(self, revision: str, recursive: bool, timeout: float) -> Iterator[_TreeEntry]:
        url = f"{self._api}/tree/{quote(revision, safe='')}?recursive={str(recursive).lower()}"
        seen: set[str] = set()
        while url not in seen:
            seen.add(url)
            check_count(len(seen), self._source.base)
            rows, response = self._get(url, list[_TreeEntry], "the listing", revision, timeout)
            yield from rows
            if not (url := self._client.next_page(url, response)):
                return
        raise OriginError(
            f"The pages of {self._repo}'s listing at {self.host} run in a loop. Check HF_ENDPOINT."
        )

    def _file(self, row: _TreeEntry | _Sibling, revision: str) -> File:
        # A gated repo masks its hashes with stars. A large file's `oid` is only its pointer's.
        blob = row.oid if row.oid and COMMIT.fullmatch(row.oid) else ""
        size = row.size
        if row.lfs is None:
            checksum = f"git-sha1:{blob}" if blob else ""
        else:
            digest = (row.lfs.oid or row.lfs.sha256 or "").removeprefix("sha256:")
            checksum = f"sha256:{digest}" if _SHA256.fullmatch(digest) else ""
            size = size if row.lfs.size is None else row.lfs.size
        if size is None:
            raise OriginError(f"{self.host} lists {row.path!r} with no size. Check HF_ENDPOINT.")
        identity = (checksum,) if checksum else (self._repo, revision, row.path, size)
        xet = (
            row.xet
            if isinstance(row, _TreeEntry) and row.xet and _SHA256.fullmatch(row.xet)
            else ""
        )
        key = file_key("hub", *identity)
        return File(row.path, size, key, checksum=checksum, blob=blob, xet=xet)

    def _get(
        self, url: str, kind: type[_T], what: str, revision: str, timeout: float
    ) -> tuple[_T, Response]:
        what = f"{what} of {self._repo}"
        with self._client.request("GET", url, what=what, timeout=timeout) as response:
            is_tree = url.startswith(f"{self._api}/tree/") and not response.header("X-Error-Code")
            if is_tree and response.status in (400, 404, 405, 501):
                raise _NoTreeError
            self._check(response, revision, "", timeout)
            if response.status != 200:
                raise response.failure()
            body = response.read(MAX_HEADER_SIZE)
        try:
            return msgspec.json.decode(body, type=kind), response
        except DECODE_ERRORS:
            if body.lstrip().startswith(b"<"):
                raise ranges.error_page(response) from None
            raise TransientError(
                f"{self.host} sent something else in place of {what}. Check HF_ENDPOINT."
            ) from None

    def _check(self, response: Response, revision: str, path: str, timeout: float) -> None:
        """Raise for the statuses that mean more from the hub than from any web server."""
        if response.status == 402 or response.header("X-Error-Code") == "EgressLimitReached":
            response.discard()
            raise AccessError(
                f"{self.host} will not send {response.what}: the account has used up its download "
                f"allowance. See its plan on {self.host}, or use another account's HF_TOKEN."
            )
        if response.status in _REFUSALS:
            raise self._refusal(response, revision, path, timeout)
        is_throttled = response.status == 429 and self._client.is_home(response.place)
        if is_throttled and not self._client.login:
            error = response.failure()
            error.args = (f"{error} With no token the limit is lower, and shared: set HF_TOKEN.",)
            raise error

    def _refusal(self, response: Response, revision: str, path: str, timeout: float) -> Error:
        """Say which of the repo, the revision and the file is at fault."""
        response.discard()
        code, status = response.header("X-Error-Code"), response.status
        message = response.header("X-Error-Message").lower()
        if path and not code and not self._client.is_home(response.place):
            return TransientError(
                f"{response.host}, where {self.host} keeps {response.what}, replied {status}. "
                "Try again later; if it lasts, a firewall may be blocking that host."
            )
        if self._client.login and status == 401 and code != "GatedRepo":
            return AccessError(
                f"{self.host} refused the token for {self._repo}: it is wrong or has expired, or "
                "the repo is misspelt or private. Set HF_TOKEN, or run `hf auth login`."
            )
        if "disabled" in message:
            return AccessError(f"{self._repo} has been disabled on {self.host}. Use another repo.")
        if not code:
            code = self._diagnose(status, path, timeout)
        if code == "RevisionNotFound":
            return NoSuchRevisionError(
                f"{self._repo} has no revision {revision!r}. Check the branch, tag or commit; a "
                "slash in a branch's name is written %2F."
            )
        if code == "EntryNotFound" and path:
            return self._no_file(path, revision)
        if self._client.login:
            login = "use a token (HF_TOKEN) whose account may read it"
        else:
            login = "set HF_TOKEN or run `hf auth login`"
        if code == "GatedRepo":
            page = f"{self._endpoint}/{self._repo}"
            return GatedError(f"{self._repo} is gated. Ask for access at {page}, and {login}.")
        if code == "RepoNotFound" or status == 404:
            return NoSuchRepoError(
                f"{self._repo} was not found on {self.host}: it is misspelt, or private. Check "
                f"the name; for a private repo, {login}."
            )
        return AccessError(
            f"{self.host} refused access to {self._repo} ({status}): it is misspelt, private or "
            f"gated. Check the name; for a private or gated repo, {login}."
        )

    def _diagnose(self, status: int, path: str, timeout: float) -> str:
        """The error code that a mirror left out, judged by whether the repo itself is visible."""
        if path and status == 404:
            return "EntryNotFound"
        with self._client.request("GET", self._api, what=self._repo, timeout=timeout) as response:
            if response.status in _REFUSALS:
                return response.header("X-Error-Code")
            if response.status != 200:
                raise response.failure()
            is_gated = re.search(rb'"gated": *(true|")', response.read(MAX_HEADER_SIZE))
        return "GatedRepo" if status != 404 and (path or is_gated) else "RevisionNotFound"

    def _no_file(self, path: str, revision: str) -> NotFoundError:
        return NotFoundError(
            f"{self._repo} has no file {path} at revision {revision}. Check the file's name."
        )
