"""One snapshot that is being served: its files, how each is cut, and whose each is."""

import contextlib
import time
from dataclasses import replace

import msgspec

from preheat import _formats
from preheat._cache import OpenedModel, filling
from preheat._cache.catalog import ModelRecord
from preheat._errors import Error, FormatError, NotFoundError, OriginError
from preheat._formats.names import MLC_INDEX_NAMES, folder_of, join
from preheat._manifest import File, Snapshot, file_key
from preheat._origins import Source
from preheat._server.core import ServerCore
from preheat._transfer import CallContext, Layout, SnapshotContent


class ServedSnapshot:
    """Any thread may use it. Its methods block."""

    def __init__(self, core: ServerCore, source: Source, snapshot: Snapshot) -> None:
        self.core, self.snapshot = core, snapshot
        self.source = source.at(snapshot.revision)
        self.direct = core.content(source, snapshot, core.origin(self.source))
        self.files = self.direct.files
        self.route = core.peers.route(self.source)
        self.peered = self.direct.through(self.route) if self.route else self.direct
        """For stock clients, who cannot go to a file's own server themselves."""
        self.branches: dict[str, Source] = {}
        """Those that have resolved to it."""
        self._layouts: dict[str, Layout] = {}
        self._asked: set[Layout] = set()
        self._models: dict[str, OpenedModel | None] = {}

    def close(self) -> None:
        """Let go of open files, which would keep an evicted file's room taken."""
        self.direct.close()
        self.peered.close()

    def layout(self, file: File, content: SnapshotContent, call: CallContext) -> Layout:
        """Cut as a client's load cuts it, so that their digests can be compared."""
        if (layout := self._layouts.get(file.path)) is None:
            layout = self._mlc_layout(file, call) or filling.layout_of(content, file, call)
            self._layouts[file.path] = layout
        return layout

    def checksums(self, file: File, content: SnapshotContent, call: CallContext) -> list[str]:
        """Its whole-file hashes, among them one that its bucket tells only when asked."""
        layout = self.layout(file, content, call)
        if layout not in self._asked:
            self.direct.readers.ask_checksums([layout], call)
            self._asked.add(layout)
        return layout.checksums

    def block_edge(self, file: File, start: int, end: int) -> int:
        """An offset near `end` and after `start` at which a block ends, if that is known yet."""
        if (layout := self._layouts.get(file.path)) is None:
            return end
        return layout.edges[max(layout.block_at(end), layout.block_at(start) + 1)]

    def _mlc_layout(self, file: File, call: CallContext) -> Layout | None:
        indexes = (join(folder_of(file.path), name) for name in MLC_INDEX_NAMES)
        index = next((path for path in indexes if path in self.files), None)
        if index and file.path.endswith(".bin") and (model := self._model(index)):
            with contextlib.suppress(FormatError, NotFoundError):
                shards = model.checkpoint(call).shards
                if file.path in shards.paths:
                    return shards.layouts([file.path], call)[file.path]
        return None

    def forget(self, file: File) -> None:
        """Drop what was learnt from a file that has failed its hash."""
        self._layouts.pop(file.path, None)
        self._models.clear()

    def discard(self, file: File, content: SnapshotContent) -> None:
        """Bytes that passed through were wrong, and the fault may be in what is cached of them."""
        self.core.store.remove(file.key)
        self.forget(file)
        content.readers.distrust(file.key)

    def _model(self, path: str) -> OpenedModel | None:
        if path not in self._models:
            try:
                self._models[path] = OpenedModel(
                    self.core, replace(self.source, path=path), self.direct
                )
            except Error:
                self._models[path] = None
        return self._models.get(path)

    def register(self, file: File, call: CallContext) -> ModelRecord:
        """Give a file an owner in the catalog: the main model if it can be, and else its own."""
        model = self._model(self.source.path)
        if _formats.is_weights(file.path) and not self._holds(model, file, call):
            model = self._model(file.path)
            self._holds(model, file, call)
        snapshot = self.snapshot
        if model is not None:
            record = model.record
        else:
            model_id = file_key(snapshot.name, snapshot.revision, file.path)
            source = str(replace(self.source, path=file.path, revision=""))
            record = ModelRecord(
                model_id, snapshot.name, snapshot.revision, source, (), file.path, "", time.time()
            )
        if file.path not in record.paths:
            record = msgspec.structs.replace(record, paths=(*record.paths, file.path))
        catalog = self.core.catalog
        catalog.add(record, self.source, snapshot)
        for branch in list(self.branches.values()):
            if not catalog.revisions(branch):  # swept while no model needed it
                catalog.remember(branch, snapshot)
        return record

    @staticmethod
    def _holds(model: OpenedModel | None, file: File, call: CallContext) -> bool:
        if model is None:
            return False
        with contextlib.suppress(FormatError, NotFoundError, OriginError):
            if file.path not in model.record.paths:
                model.checkpoints(call)  # only its index names its shards
        return file.path in model.record.paths
