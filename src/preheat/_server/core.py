"""A server's cache: the library's, with aliases, uploads, peers and a meter."""

import contextlib
import os
import re
from dataclasses import replace

from preheat._cache import CacheCore
from preheat._cache.history import Request
from preheat._cache.inventory import HeldModel
from preheat._cache.resolve import Resolution
from preheat._cache.servers import Servers
from preheat._cache.servers.owned import ServerOrigin, hub_spelling
from preheat._cache.servers.servers import SERVER_ID
from preheat._cache.settings import Settings
from preheat._errors import NotFoundError, StoreError
from preheat._manifest import Snapshot, file_key
from preheat._origins import Origin, Source, parse_source
from preheat._server.log import Size, log
from preheat._server.meter import Meter, MeteredReader
from preheat._server.options import ServerOptions
from preheat._server.origins import AliasOrigin, HubReplies, aliased
from preheat._server.transfer_log import TransferLog
from preheat._transfer import CallContext, SnapshotContent


def upload_key(name: str) -> str:
    """The record which says that a name is an upload's, and has no origin."""
    return f"uploads/{file_key(hub_spelling(name))}"


def _log_eviction(model: HeldModel, size: int) -> None:
    log("evicted", source=str(model.source), bytes=Size(size))


class ServerCore(CacheCore):
    """A server's cache. It asks origins only, whatever PREHEAT_SERVERS says, so nothing loops."""

    takes_partial = False

    def __init__(self, options: ServerOptions) -> None:
        super().__init__(Settings.read(None, None, None, (), None, None), None)
        self.aliases = options.aliases
        self.transfer_log = TransferLog()
        self.meter = Meter(options.rate, self.transfer_log)
        if self.budget is not None:
            self.budget.on_evicted = _log_eviction
        self.hub_replies = HubReplies(self)
        self.id = self._read_id()
        self.peers = Servers(options.peers, self.store, self.bases, own_id=self.id)
        self.store.ignore_claims()
        models = self.catalog.models() if any(self.store.records.list("uploads/")) else ()
        names = {model.name for model in models if model.name.startswith("preheat://")}
        self.spellings = {name.lower(): name for name in names if self._is_uploaded(name)}
        """Of uploads, which match in any letter case, since the hub's repo of that name would."""

    def _read_id(self) -> str:
        """Kept with the files, so that they stay this server's share at any address."""
        known = self.store.records.get(SERVER_ID) or b""
        if re.fullmatch(rb"[0-9a-f]{32}", known):
            return known.decode()
        made = os.urandom(16).hex()
        with contextlib.suppress(StoreError):
            if self.store.writable:
                self.store.records.put(SERVER_ID, made.encode())
        return made

    def _is_uploaded(self, name: str) -> bool:
        return self.store.records.get(upload_key(name)) is not None

    def is_upload(self, source: Source) -> bool:
        return source.scheme == "preheat" and self._is_uploaded(source.name)

    def named(self, source: Source) -> Source:
        """The source under its true name, which is `preheat://` if this server owns it."""
        if not source.is_repo:
            return source
        own = source.under("preheat")
        if aliased(self.aliases, own) or self.is_upload(own):
            return own
        own = replace(own, base=self.spellings.get(own.name.lower(), own.name))
        return own if self.is_upload(own) else source

    def has_owner(self, source: Source) -> bool:
        """Whether an alias or any upload has this repo's owner. That much anyone may be told."""
        owner = source.repo.partition("/")[0].lower()
        return owner in self.aliases or any(
            f"{lower}/".startswith(f"preheat://{owner}/") and self._is_uploaded(name)
            for lower, name in list(self.spellings.items())
        )

    def note(self, request: Request) -> None:
        super().note(request)
        if record := self.catalog.model(request.model):
            source = parse_source(record.source).at(record.revision)
            if source.scheme == "hf" and not self.is_offline(source):
                self.hub_replies.keep_information(source)

    def is_misnamed(self, source: Source) -> bool:
        return self.named(source).scheme != source.scheme or super().is_misnamed(source)

    def resolve(
        self,
        source: Source,
        origin: Origin,
        call: CallContext,
        *,
        insist: bool = False,
        vouched: bool = False,
    ) -> Resolution:
        if source.scheme == "preheat" and self.named(source.under("hf")).scheme == "hf":
            message = f"Nothing has been pushed to {source.name}, and it is under no --alias."
            raise NotFoundError(message)
        return super().resolve(source, origin, call, insist=insist, vouched=vouched)

    def is_offline(self, source: Source) -> bool:
        return super().is_offline(source) or self.is_upload(source)

    def origin(self, source: Source) -> Origin:
        if folder := aliased(self.aliases, source):
            return AliasOrigin(source, folder, self)
        if source.scheme == "preheat":  # another's, of which it may have cached a part
            lack = f"This server does not have all of {source.name}."
            return ServerOrigin(lambda *_: (), lambda _: NotFoundError(lack))
        return super().origin(source)

    def content(
        self,
        source: Source,
        snapshot: Snapshot,
        origin: Origin | None = None,
        *,
        offline: bool = False,
    ) -> SnapshotContent:
        content = super().content(source, snapshot, origin, offline=offline)
        pinned = source.at(snapshot.revision)
        content.readers.origin = MeteredReader(content.readers.origin, self.meter, pinned)
        return content
