"""One snapshot's way through the servers: whom to ask for each file, and what they know of it."""

from collections.abc import Callable

from preheat import _formats
from preheat._errors import Error, warn
from preheat._manifest import BLOCK_SIZE, Block, File, Level
from preheat._origins import Reader, Source
from preheat._origins.frames import BaseSource, ModelBases
from preheat._origins.server import Server
from preheat._origins.server_reads import ServerReader, SpeedWatchdog
from preheat._transfer import CallContext, Digests, Layout


class ServerPeers:
    """The servers as one snapshot's `Peers`: whom to ask for a file, and what they know of it."""

    def __init__(
        self, source: Source, ranked: Callable[[str], list[SpeedWatchdog]], bases: BaseSource
    ) -> None:
        self._source, self._ranked, self._bases = source, ranked, ModelBases(bases, source.name)
        self._known: dict[str, Digests | None] = {}
        self._proved: dict[str, Digests | None] = {}
        self._givers: dict[str, dict[Server, bool]] = {}
        """By file key: who gave bytes of it, and whether all came from its own cache."""
        self._forgiven: set[str] = set()

    def readers(self, file: File) -> list[Reader]:
        return [self._reader(watch, file) for watch in self._ranked(file.key)]

    def is_giving(self, file: File) -> bool:
        """Whether a server that is still in use has given bytes of this file. It does not block."""
        return any(server.id for server in list(self._givers.get(file.key, ())))

    def _query(self, file: File) -> dict[str, str]:
        query = {"source": str(self._source), "path": file.path, "key": file.key}
        return query | {"wait": "hash"} if file.key in self._forgiven else query

    def _reader(self, watch: SpeedWatchdog, file: File) -> ServerReader:
        def on_reply(is_hit: bool) -> None:
            givers = self._givers.setdefault(file.key, {})
            givers[watch.server] = is_hit and givers.get(watch.server, True)

        return ServerReader(watch, self._query(file), on_reply, self._bases)

    def known(self, file: File) -> Digests | None:
        if file.checksum and file.size <= BLOCK_SIZE and not _formats.has_header(file.path):
            return None  # its one block has a hash already
        if file.key not in self._known:
            for watch in self._ranked(file.key)[:1]:
                self._known[file.key] = self._ask(watch.server, file)
        return self._known.get(file.key)

    def proved(self, file: File) -> Digests | None:
        if file.key not in self._proved:
            answers = (
                self._ask(watch.server, file, proved="1") for watch in self._ranked(file.key)
            )
            found = (known for known in answers if known and known.blocks and not known.doubtful)
            self._proved[file.key] = next(found, None)
        return self._proved.get(file.key)

    def _ask(self, server: Server, file: File, **more: str) -> Digests | None:
        name = f"the manifest on {server.host}"
        query = self._query(file) | more
        try:
            response = server.request("GET", "manifest", query, what=f"{file.path}'s manifest")
            if response.status != 200:
                response.discard()
                return None
            manifest = server.decode(response, lambda body: _formats.parse_manifest(name, body))
        except Error as error:
            if not server.id:
                warn(f"Going on without the server {server.host}. {error}")
            return None
        if manifest.size != file.size:
            return None
        unproven = any(block.level == Level.FIRST_USE for block in manifest.blocks)
        return _ServerDigests(name, manifest, bound=True, doubtful=unproven)

    def blame(self, reader: Reader) -> None:
        if isinstance(reader, ServerReader):
            reader.watch.server.fail(f"{reader.host} sent wrong bytes.", costly=True)

    def forgives(self, file: File) -> bool:
        self._known.pop(file.key, None)
        self._proved.pop(file.key, None)
        givers = self._givers.pop(file.key, {})
        if file.key not in self._forgiven and not (givers and all(givers.values())):
            # It gave none of it, or only what its origin sent: its own hash will show it the fault.
            self._forgiven.add(file.key)
            return True
        for server in givers:
            warn(f"{file.path} failed its hash, having come from {server.host}. Asking its origin.")
            server.fail(f"{server.host} sent wrong bytes.", costly=True)
        return False


class _ServerDigests(Digests):
    """A server's digests. Those that it took at first use give way to the origin's bytes."""

    def overrule(self, layout: Layout, got: Block | None, call: CallContext) -> None:
        if not self.doubtful:
            super().overrule(layout, got, call)
        elif self.blocks:
            self.blocks = {}
            warn(f"The origin's {layout.file.path} differs from {self.name}, which is not used.")
