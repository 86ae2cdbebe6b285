"""What the hub says about a repo, besides its files: passed on, and kept for when it is down."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from typing import Any

import msgspec

from preheat._errors import AccessError, Error, StoreError
from preheat._manifest import MAX_HEADER_SIZE, file_key
from preheat._origins import hub_settings
from preheat._origins.hub_client import HubClient
from preheat._server.snapshots import FRESH
from preheat._server.threads import finishes, in_thread, remember
from preheat._store import FileStore

Json = dict[str, Any]

_REMEMBERED = 256
_WAIT, _WAIT_IF_KEPT = 6.0, 2.0  # stock clients wait 10 s
_OF_A_COMMIT = 300.0  # seconds that a reply about a commit stands: only its counters move


class HubReplies:
    """Asks the hub once, however many clients are asking."""

    def __init__(self, store: FileStore) -> None:
        self._store = store
        self._asked: OrderedDict[tuple[str, ...], tuple[asyncio.Future[Json], float]]
        self._asked = OrderedDict()

    async def get(self, path: str, *, owner: str, ask: bool, query: str = "") -> Json | None:
        """The reply to `/api/path` now, or else the last one. `AccessError` if it is refused.

        It is kept as long as the repo `owner` is cached, and with no `owner` for good.
        """
        prefix = f"replies/{file_key(owner)}" if owner else "publishers/of"
        record, kept = f"{prefix}-{file_key(path)}", None
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            data = await in_thread(lambda: self._store.records.get(record))
            kept = msgspec.json.decode(data or b"", type=Json)
        if not ask:
            return kept
        key = path, query, hub_settings.authorization(None)
        reply, since = self._asked.get(key, (None, 0.0))
        is_lasting = reply and reply.done() and not reply.exception() and "/revision/" in path
        if reply is None or time.monotonic() - since > (_OF_A_COMMIT if is_lasting else FRESH):
            reply = in_thread(lambda: self._fetch(path, query, record))
            remember(self._asked, key, (reply, time.monotonic()), _REMEMBERED)
        if not await finishes(reply, _WAIT if kept is None else _WAIT_IF_KEPT):
            return kept
        try:
            return reply.result()
        except AccessError:
            raise
        except Error:
            return kept

    def _fetch(self, path: str, query: str, record: str) -> Json:
        root = hub_settings.endpoint_root()
        client = HubClient(root, None)
        url = f"{root}/api/{path}?{query}".removesuffix("?")
        with client.request("GET", url, what=path, timeout=_WAIT) as response:
            if response.status != 200:
                raise response.failure()
            body = b"{}" if path.endswith("/auth-check") else response.read(MAX_HEADER_SIZE)
            try:
                found = msgspec.json.decode(body, type=Json)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                raise response.broken("it is not JSON") from None
        with contextlib.suppress(StoreError):
            if self._store.writable and not query:
                self._store.records.put(record, body)
        return found
