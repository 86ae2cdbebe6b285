"""A model's weights files: which there are, and their headers."""

import contextlib
from collections.abc import Iterable, Sequence

from preheat import _formats
from preheat._errors import FormatError, NotCachedError, NotFoundError, warn
from preheat._formats import Choice, Index
from preheat._formats.names import folder_of, join
from preheat._manifest import MAX_TENSORS, File, Header
from preheat._system.threads import parallel
from preheat._transfer import SMALL_READS, CallContext, Layout, SnapshotContent
from preheat._units import shown


class Shards:
    """A model's weights files. It reads the index at once, and each header when it is asked for."""

    def __init__(self, content: SnapshotContent, choice: Choice, call: CallContext) -> None:
        self.content, self.choice = content, choice
        self._layouts: dict[str, Layout] = {}
        self._index: Index | None = None
        self.listed: dict[str, list[str]] | None = None
        """The tensors that the index gives each file."""
        self.paths: Sequence[str] = choice.weights
        self.has_stale_index = False
        if choice.index is not None:
            self._read_index(content.files[choice.index], call)

    def _read_index(self, file: File, call: CallContext) -> None:
        try:
            if not self.content.state(file).has():
                parallel(
                    lambda small: self._prefetch(small, call),
                    [file, *self._config_to_prefetch()],
                    2,
                )
            index = self.content.parse(file, call, _formats.parse_index)
        except (FormatError, NotCachedError):
            if not self.choice.weights:
                raise
            return  # a template's files do without it
        by_shard: dict[str, list[str]] = {shard: [] for shard in index.sizes}
        for name, shard in index.weight_map.items():
            by_shard.setdefault(shard, []).append(name)
        folder = folder_of(file.path)
        listed = {join(folder, shard): names for shard, names in by_shard.items()}
        if self.choice.weights and listed.keys() != set(self.choice.weights):
            return  # it describes another copy of the weights than the template does
        absent = [path for path in listed if path not in self.content.files]
        if len(absent) == len(listed) and self.choice.unindexed:
            self.paths, self.has_stale_index = self.choice.unindexed, True
            if not self.content.peek:
                warn(
                    f"{file.path} names shards of which none is in {self.content.snapshot.name}, "
                    f"so it is probably left from an earlier upload. Going on with {self.paths[0]}."
                )
            return
        if absent:
            more = f" (and {len(absent) - 1} more)" if len(absent) > 1 else ""
            raise NotFoundError(
                f"{absent[0]}{more} is missing from {self.content.snapshot.name}, though "
                f"{file.path} names it. Upload or copy it beside the others."
            )
        self._index, self.listed = index, listed
        self.paths = self.choice.weights or sorted(listed, key=lambda path: (len(path), path))

    def _config_to_prefetch(self) -> list[File]:
        """The config, if it should be fetched along with something else that is."""
        if self.choice.config is None or self.content.readers.offline:
            return []
        file = self.content.files[self.choice.config]
        return [] if self.content.state(file).has() else [file]

    def _prefetch(self, file: File, call: CallContext) -> None:
        with contextlib.suppress(FormatError):  # whoever parses it will say
            self.content.parse(file, call, lambda path, data: None)

    def config(self, call: CallContext) -> dict[str, object]:
        if self.choice.config is None:
            return {}
        try:
            file = self.content.files[self.choice.config]
            config = self.content.parse(file, call, _formats.parse_json)
        except FormatError as error:
            warn(f"{error}\nGoing on without it.")
            return {}
        return config if isinstance(config, dict) else {}

    def cached(self, paths: Iterable[str]) -> dict[str, Layout]:
        """The layouts of those files whose headers need no fetching."""
        found = {}
        for path in paths:
            layout = self._layouts.get(path) or self._headless(path)
            if layout is None and (layout := self.content.cached_layout(self.content.files[path])):
                self._check(path, layout.header)
            if layout is not None:
                found[path] = self._layouts.setdefault(path, layout)
        return found

    def layouts(self, paths: Sequence[str], call: CallContext) -> dict[str, Layout]:
        """The layouts of these files, in this order. Missing headers are fetched together."""
        found = self.cached(paths)
        if missing := [self.content.files[path] for path in paths if path not in found]:
            beside = self._config_to_prefetch() if self.choice.index is None else []

            def read(file: File) -> None:
                if file in beside:
                    return self._prefetch(file, call)
                layout = self.content.layout(file, call, lambda h: self._check(file.path, h))
                found[file.path] = self._layouts.setdefault(file.path, layout)

            parallel(read, [*missing, *beside], SMALL_READS)
        count = sum(len(layout.tensors) for layout in found.values())
        if count > MAX_TENSORS:
            raise FormatError(
                f"{self.content.snapshot.name} has {count:,} tensors. The limit is {MAX_TENSORS:,}."
            )
        return {path: found[path] for path in paths}

    def _headless(self, path: str) -> Layout | None:
        """The layout of a shard that only its index describes."""
        if self._index is None or not self._index.headers:
            return None
        file, index_path = self.content.files[path], self.choice.index or ""
        shard = path.removeprefix(join(folder_of(index_path), ""))
        if file.size != self._index.sizes[shard]:
            raise FormatError(
                f"{path} has {file.size:,} bytes, but {index_path} says it should have "
                f"{self._index.sizes[shard]:,}. It is cut short, a Git LFS pointer, or from "
                "another version: copy it again."
            )
        checksum = self._index.checksums.get(shard, "")
        return Layout(file, self._index.headers[shard], checksum=checksum)

    def _check(self, path: str, header: Header | None) -> None:
        if header is None:
            return
        parts = (header.metadata or {}).get("split.count")
        if isinstance(parts, int) and parts > len(self.paths):
            raise FormatError(
                f"{path} is one of {parts:,} parts of a model, and the others were not found. Keep "
                f"them in one folder, with their names: NAME-00001-of-{parts:05}.gguf and so on."
            )
        if self.listed is not None:
            held = {tensor.name for tensor in header.tensors}
            if not held.issuperset(self.listed[path]):
                name = next(name for name in self.listed[path] if name not in held)
                raise FormatError(
                    f"{self.choice.index} says that {path} holds {shown(name)}, but it does not. "
                    "The index and the shards are from different versions: upload them again."
                )

    def forget(self, key: str) -> None:
        """Drop what was learnt from a discarded file."""
        for path, layout in list(self._layouts.items()):
            if layout.file.key == key:
                self._layouts.pop(path, None)
