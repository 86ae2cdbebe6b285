"""A server's cache: the library's, with aliases, uploads, peers and a meter."""

import contextlib
import os
import re

from preheat._cache import Home
from preheat._cache.servers import Servers
from preheat._cache.settings import Settings
from preheat._errors import StoreError
from preheat._manifest import Snapshot, file_key
from preheat._origins import Origin, Source
from preheat._server.aliases import AliasOrigin, aliased
from preheat._server.meter import Meter, Metered
from preheat._server.options import Options
from preheat._transfer import Supply

_ID = "server/id"


def upload_key(name: str) -> str:
    """The record which says that a name is an upload's, and has no origin."""
    return f"uploads/{file_key(name)}"


class ServerHome(Home):
    """It asks origins only, whatever PREHEAT_SERVERS says: that is what rules out loops."""

    def __init__(self, options: Options) -> None:
        super().__init__(Settings.read(None, None, None, (), None, None), None)
        self.aliases = options.aliases
        self.meter = Meter(options.rate)
        self.id = self._read_id()
        self.peers = Servers(options.peers, self.store, own_id=self.id)

    def _read_id(self) -> str:
        """Kept with the files, so that they stay this server's share at any address."""
        known = self.store.records.get(_ID) or b""
        if re.fullmatch(rb"[0-9a-f]{32}", known):
            return known.decode()
        made = os.urandom(16).hex()
        with contextlib.suppress(StoreError):
            if self.store.writable:
                self.store.records.put(_ID, made.encode())
        return made

    def is_upload(self, source: Source) -> bool:
        return self.store.records.get(upload_key(source.name)) is not None

    def is_offline(self, source: Source) -> bool:
        return super().is_offline(source) or self.is_upload(source)

    def origin(self, source: Source) -> Origin:
        folder = aliased(self.aliases, source)
        return AliasOrigin(source, folder, self.store) if folder else super().origin(source)

    def supply(
        self, source: Source, snapshot: Snapshot, origin: Origin, *, offline: bool = False
    ) -> Supply:
        supply = super().supply(source, snapshot, origin, offline=offline)
        supply.origin = Metered(origin, self.meter, source)
        return supply
