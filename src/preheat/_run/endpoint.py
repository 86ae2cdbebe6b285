"""The hub as the program sees it: model files come from the cache, and all else from the hub."""

import contextlib
import re
import socket
import socketserver
import ssl
import time
from typing import Any, BinaryIO, Self, cast
from urllib.parse import parse_qs, quote, unquote

from preheat._cache.settings import Settings
from preheat._errors import (
    CancelledError,
    Error,
    FormatError,
    IntegrityError,
    NotCachedError,
    OriginError,
    StoreError,
    TransientError,
    UsageError,
    warn,
)
from preheat._http.stock_clients import MOST_WITHOUT_XET
from preheat._manifest import File
from preheat._origins import Source, hub_settings, parse_source
from preheat._origins.hub_cache import blob_name
from preheat._run import descriptions, relay
from preheat._run.blobs import ProgramBlobs
from preheat._run.exchange import HttpExchange, read_body
from preheat._run.models import HUB_REST, FoundModel, HubModels
from preheat._run.progress import SharedProgress
from preheat._spans import Span
from preheat._system import disk
from preheat._system.loopback import is_own_account
from preheat._system.threads import spawn

_REPO = r"(?P<repo>[\w.-]+(?:/[\w.-]+)??)"
_FILE = re.compile(
    rf"/(?!(?:api|datasets|spaces|kernels|buckets)/){_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)"
)
_DESCRIPTION = re.compile(
    rf"/api/models/{_REPO}/(?:(?P<kind>revision|tree)/(?P<revision>[^/]+)(?:/(?P<path>.*))?|refs)"
)
_INFORMATION = re.compile(r"/api/models/(?P<repo>[\w.-]+/[\w.-]+)")
_UPLOAD = re.compile(r"/api/(?:repos/create|.+/commit/[^/]+|.+/duplicate)")
_RANGE = re.compile(r"bytes=([0-9]{1,19})-([0-9]{0,19})")
_DESCRIPTION_WAIT = 3.0  # for the hub's word on what Preheat could answer itself
_STRANGERS_WAIT = 2.0


class Endpoint(socketserver.ThreadingTCPServer):
    """Answers on a listening socket, within its `with`."""

    daemon_threads = True

    def __init__(
        self,
        listener: socket.socket,
        url: str,
        tls: ssl.SSLContext | None,
        program: int,
        settings: Settings,
        *,
        quiet: bool,
    ) -> None:
        super().__init__(listener.getsockname(), _ProgramRequest, bind_and_activate=False)
        self.socket.close()
        self.socket, self.settings, self.tls = listener, settings, tls
        self.url, self.host = url, url.partition("://")[2]
        self.progress = SharedProgress(quiet=quiet)
        self.models = HubModels(settings, self.progress)
        self.blobs = ProgramBlobs(self.models, program)
        self.hub_rests_until, self.was_asked = 0.0, False

    def __enter__(self) -> Self:
        spawn(self.serve_forever, "endpoint")
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.stop()
        self.blobs.finish()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        if self.tls:  # the handshake is left to the connection's own thread
            connection = self.tls.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        return connection, address


class _ProgramRequest(HttpExchange):
    """The requests of one connection. Each is passed on to the hub, unless Preheat answers it."""

    server: Endpoint

    def setup(self) -> None:
        super().setup()
        self._is_own = is_own_account(self.connection)
        if not self._is_own:
            self.connection.settimeout(_STRANGERS_WAIT)

    def handle(self) -> None:
        with contextlib.suppress(ssl.SSLError):
            super().handle()
        # Few clients say why they hang up.
        if self._is_own and self.server.tls and not self.server.was_asked:
            warn(
                "A program hung up without asking for anything. If it does not trust the "
                "certificates that SSL_CERT_FILE names, use `preheat run --no-tls`. If it then "
                "takes HF_ENDPOINT to another machine, any account there can get its token."
            )

    def answer(self) -> None:
        self.server.was_asked = True
        try:
            if self._is_admitted():
                self._route()
        except Error as error:
            self.close_connection = True
            if isinstance(error, IntegrityError):
                warn(str(error))
            if not self.is_started:
                self.refuse(400 if isinstance(error, UsageError) else 502, f"Preheat: {error}")

    def _is_admitted(self) -> bool:
        """Neither another account nor a web page may read the cache, or use a mirror's password."""
        headers = self.headers
        is_here = headers.get("Host") == self.server.host and self.path.startswith("/")
        is_page = "Origin" in headers or "Sec-Fetch-Site" in headers
        if self._is_own and is_here and not is_page:
            return True
        self.close_connection = True
        if self._is_own and is_here:  # a link that the program has printed
            place = ("Location", hub_settings.endpoint_root() + self.path)
            self.start(307, [place, ("Content-Length", "0")])
        else:
            self.refuse(403, f"`preheat run` answers only its own account, at {self.server.url}.")
        return False

    def _route(self) -> None:
        is_chunked = "chunked" in self.headers.get("Transfer-Encoding", "").lower()
        length = self.headers.get("Content-Length", "")
        self._body = read_body(cast(BinaryIO, self.rfile), length, chunked=is_chunked)
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        self._token = token.strip() if scheme.lower() == "bearer" else ""
        path, _, query = self.path.partition("?")
        if self.command not in ("GET", "HEAD"):
            edit = relay.with_own_urls(self.server.url) if _UPLOAD.fullmatch(path) else None
            with self._ask_hub(edit=edit) as reply:
                self.server.models.forget()
                return self.send_relayed(reply)
        # Matched before decoding: a revision may hold an encoded slash.
        match = (
            _FILE.fullmatch(path) or _DESCRIPTION.fullmatch(path) or _INFORMATION.fullmatch(path)
        )
        parts = {name: unquote(it or "") for name, it in match.groupdict().items()} if match else {}
        if match is None or (source := _source(parts)) is None:
            return self._pass_on()
        self.server.blobs.prepare(self.server.models.core(self._token), source)
        if match.re is _FILE:
            return self._file(source, parts["path"])
        kind = "refs" if match.re is _DESCRIPTION and not parts["kind"] else parts.get("kind", "")
        return self._describe(source, kind, parts.get("path", "").strip("/"), parse_qs(query))

    def _ask_hub(
        self, *, timeout: float = relay.PATIENCE, edit: relay.JsonEdit | None = None
    ) -> relay.RelayedReply:
        if self.server.settings.offline:
            raise NotCachedError("This is not in the cache, and PREHEAT_OFFLINE is set.")
        request = self.command, self.path, self.headers, self._body
        return relay.RelayedReply(*request, own=self.server.url, timeout=timeout, edit=edit)

    def _pass_on(self) -> None:
        with self._ask_hub() as reply:
            self.send_relayed(reply)

    def _find(self, source: Source) -> FoundModel | None:
        """None where the hub is better at saying why not."""
        try:
            return self.server.models.find(source, self._token)
        except TransientError:
            raise
        except Error:
            return None

    def _describe(
        self, source: Source, kind: str, folder: str, query: dict[str, list[str]]
    ) -> None:
        """In the hub's words if it can be. A node may have only its servers, or only its cache."""
        server, found = self.server, None
        if server.settings.servers:
            with contextlib.suppress(TransientError):
                found = self._find(source)
        is_cached = any(server.models.core(self._token).catalog.snapshots(source))
        can_answer = (found is not None or is_cached) and "cursor" not in query
        is_owned = found is not None and found.source.scheme != "hf"
        with contextlib.ExitStack() as stack:
            reply, edit = None, relay.without_xet if kind == "tree" else None
            if not can_answer:
                reply = stack.enter_context(self._ask_hub(edit=edit))
            elif not is_owned and time.monotonic() > server.hub_rests_until:
                try:
                    reply = stack.enter_context(self._ask_hub(timeout=_DESCRIPTION_WAIT, edit=edit))
                except OriginError:
                    server.hub_rests_until = time.monotonic() + HUB_REST
            # A server's login may see what the program's does not.
            is_hidden = reply and reply.status >= 400 and found is not None and found.checked
            if reply and not (can_answer and (reply.status >= 500 or is_hidden)):
                return self.send_relayed(reply)
        found = found or server.models.find(source, self._token)
        if kind != "tree":
            describe = descriptions.refs if kind == "refs" else descriptions.information
            return self.send_json(describe(found))
        recursive = query.get("recursive", [""])[0].lower() in ("true", "1")
        if (rows := descriptions.tree(found, folder, recursive=recursive)) or not folder:
            return self.send_json(rows)
        return self._no_entry(found, folder)

    def _no_entry(self, found: FoundModel, path: str) -> None:
        headers = [("X-Error-Code", "EntryNotFound")]
        if not found.snapshot.imported:  # with this, clients remember it for good
            headers.append(("X-Repo-Commit", found.snapshot.revision))
        self.refuse(404, f"{found.source.repo} has no {path}.", headers)

    def _file(self, source: Source, path: str) -> None:
        if (found := self._find(source)) is None:
            return self._pass_on()
        if (file := found.files.get(path)) is None:
            return self._no_entry(found, path)
        commit, etag = found.snapshot.revision, f'"{blob_name(file)}"'
        headers = [("ETag", etag), ("X-Repo-Commit", commit), ("Accept-Ranges", "bytes")]
        is_hubs = found.source.scheme == "hf"
        if self.command == "HEAD":
            self.server.blobs.link_when_asked(found, file)
            # If it cannot be linked, the client needs the hub's Xet.
            if is_hubs and file.size > MOST_WITHOUT_XET:
                with contextlib.suppress(OriginError):
                    return self._pass_on()
            # Clients get the bytes from there, so a branch that moves meanwhile changes nothing.
            pinned = ("Location", f"{self.server.url}/{source.repo}/resolve/{commit}/{quote(path)}")
            return self.start(200, [*headers, pinned, ("Content-Length", str(file.size))])
        asked = self.headers.get("Range", "") if self.headers.get("If-Range", etag) == etag else ""
        span = _span(asked, file.size)
        # A look at a header is no reason to fetch the whole file.
        if is_hubs and asked and (span is None or not (asked.endswith("-") or found.has(file))):
            with contextlib.suppress(OriginError):
                return self._pass_on()
        if asked and span is None:
            whole = ("Content-Range", f"bytes */{file.size}")
            return self.refuse(416, "Ask for one range, as bytes=FIRST-LAST.", [whole])
        try:
            self._send(found, file, span, headers)
        except Error as error:
            is_final = isinstance(error, IntegrityError | OriginError | CancelledError)
            if is_final or self.is_started or not is_hubs:
                raise
            if isinstance(error, StoreError | FormatError):
                warn(f"{file.path} comes straight from the hub, unchecked. {error}")
            self._pass_on()

    def _send(
        self, found: FoundModel, file: File, span: Span | None, headers: list[tuple[str, str]]
    ) -> None:
        """No byte goes out before the whole file has passed its hash: clients check none."""
        start, end = span or (0, file.size)
        with contextlib.ExitStack() as stack:
            with self.kept_waiting():
                path = stack.enter_context(self.server.models.fetched(found, file))
            if path is not None:
                with disk.explained(path):
                    data = stack.enter_context(open(path, "rb"))
                if end == file.size:
                    stack.enter_context(self.server.blobs.replacing(found, file, path))
            if span:
                headers = [*headers, ("Content-Range", f"bytes {start}-{end - 1}/{file.size}")]
            self.start(206 if span else 200, [*headers, ("Content-Length", str(end - start))])
            if path is not None:
                self.send_part(data, start, end)


def _source(parts: dict[str, str]) -> Source | None:
    """None for what is no model's name."""
    revision = parts.get("revision", "")
    revision = "" if revision == "main" else quote(revision, safe="")
    with contextlib.suppress(Error):
        source = parse_source(f"hf://{parts['repo']}@{revision}")
        if source.repo == parts["repo"] and not (source.path or source.variant):
            return source
    return None


def _span(text: str, size: int) -> Span | None:
    if not (found := _RANGE.fullmatch(text)):
        return None
    start, end = int(found[1]), min(int(found[2] or size) + 1, size)
    return (start, end) if start < end else None
