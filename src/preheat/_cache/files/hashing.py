"""Pre-computed hashes: manifests beside weights files, and hashes inside a GGUF's copy."""

import contextlib
import importlib.util
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from preheat import _formats
from preheat._cache import filling
from preheat._cache.core import CacheCore
from preheat._cache.files.digests import ManifestHashes, TensorHashes, compute
from preheat._cache.opened import OpenedModel
from preheat._cache.settings import Settings
from preheat._errors import (
    ChangedError,
    Error,
    FormatError,
    NotFoundError,
    OriginError,
    UsageError,
    warn,
)
from preheat._formats import names
from preheat._formats.listing import Listing
from preheat._manifest import MANIFEST_SUFFIX, File, Manifest
from preheat._origins import Source, open_origin, parse_destination, upload
from preheat._origins.revisions import belongs_to_push, location
from preheat._spans import Spans
from preheat._system.threads import parallel
from preheat._transfer import (
    SMALL_READS,
    CallContext,
    Digests,
    Layout,
    Want,
    retrying,
)

_GGUF_END = re.compile(r"(-\d{5}-of-\d{5})?\.gguf\Z", re.IGNORECASE)


class Hashed(NamedTuple):
    """A file that has been hashed."""

    file: str
    written: str
    """The manifest, or the copy."""
    manifest: Manifest


class WeightsHasher:
    """The weights files that a source names. They are read past the cache and its servers."""

    def __init__(self, settings: Settings, source: Source, call: CallContext) -> None:
        self._source, self._call = source, call
        core = CacheCore.scratch(settings)
        if core.is_offline(source):
            raise OriginError(
                f"`preheat hash` reads {source} from its origin, and Preheat is offline.\n"
                "Unset PREHEAT_OFFLINE and HF_HUB_OFFLINE, or hash the folder that `pull` prints."
            )
        self._origin = origin = core.origin(source)
        snapshot = core.resolve(source, origin, call, vouched=True).snapshot
        files = [file for file in snapshot.files if not file.path.endswith(MANIFEST_SUFFIX)]
        if not source.is_repo and names.suffix(source.path) == ".bin":  # only its index cuts it
            files += filter(None, map(self._stat, names.MLC_INDEX_NAMES))
        snapshot = msgspec.structs.replace(snapshot, files=tuple(files))
        self._content = core.brought(snapshot, origin)
        if source.path or source.variant:
            with OpenedModel(core, source, self._content) as opened:
                paths = [file.path for file in filling.whole_files(opened, call)]
        else:
            paths = list(self._content.files)
        self.layouts = self._layouts(Listing(paths))
        if not self.layouts:
            raise NotFoundError(f"{source} holds no weights files. Check the path.")

    def _stat(self, path: str) -> File | None:
        return retrying(lambda t: self._origin.stat(path, required=False, timeout=t), self._call)

    def _layouts(self, listing: Listing) -> list[Layout]:
        """Each file cut into blocks as a load cuts it."""
        content, call = self._content, self._call
        wanted = {p for f in listing.folders for kind in listing.families(f) for p in kind.files}
        wanted.update(filter(names.onnx_owner, listing.files))
        found = {
            layout.file.path: layout
            for index in filter(names.is_mlc_index, content.files)
            for layout in self._mlc_shards(content.files[index])
            if layout.file.path in listing.files
        }

        def read(file: File) -> Layout:
            has_header = _formats.has_header(file.path)
            return content.layout(file, call) if has_header else Layout(file)

        rest = [content.files[path] for path in wanted - found.keys()]
        layouts = parallel(read, rest, 1 if content.local else SMALL_READS)
        return sorted([*found.values(), *layouts], key=lambda layout: layout.file.path)

    def _mlc_shards(self, listing: File) -> Iterator[Layout]:
        index = self._content.parse(listing, self._call, _formats.parse_index)
        for shard, header in index.headers.items():
            if file := self._content.files.get(names.join(names.folder_of(listing.path), shard)):
                if file.size != index.sizes[shard]:
                    raise FormatError(
                        f"{file.path} has {file.size:,} bytes, not the {index.sizes[shard]:,} "
                        f"that {listing.path} gives it. Copy it again."
                    )
                yield Layout(file, header, checksum=index.checksums.get(shard, ""))

    def where(self, layout: Layout) -> str:
        folder, path = location(self._source, layout.file)
        return folder.join(path)

    def write_manifests(self) -> list[Hashed]:
        if self._source.scheme in ("hf", "preheat", "http"):
            raise UsageError(
                f"Cannot write beside the files of {self._source.name}. Run `preheat hash` on a "
                "local copy (see `preheat export`), and upload its manifests."
            )
        first = self.layouts[0]
        if first.file.pushed or belongs_to_push(self.where(first)):
            warn(f"{self._source} was pushed, so it has its manifests. They stay as they are.")
            return []
        results = []
        for hashes in self._hash(self.layouts, sha256=True):
            path, manifest = hashes.layout.file.path + MANIFEST_SUFFIX, hashes.manifest()
            upload(self._source, path, [_formats.encode_manifest(manifest)])
            results.append(Hashed(self.where(hashes.layout), self._source.join(path), manifest))
        return results

    def _hash(self, layouts: Sequence[Layout], *, sha256: bool) -> Iterator[ManifestHashes]:
        fnv = any(map(_is_gguf, layouts))
        if fnv and not (fnv := importlib.util.find_spec("fnv_c") is not None):
            warn(
                "The FNV hashes that `preheat llama` uses are left out. To add them, install "
                "Preheat with its `llama` extra (pip install 'preheat[llama]') and run this again."
            )
        files = [ManifestHashes(it, sha256=sha256, fnv=fnv and _is_gguf(it)) for it in layouts]
        with contextlib.closing(compute(self._content, files, self._call)) as done:
            for hashes in done:
                self._require_unchanged(hashes.layout)
                yield hashes

    def _require_unchanged(self, layout: Layout) -> None:
        """A remote file's requests are pinned, but a mapping shows whatever is written."""
        if self._content.local is not None and not self._is_at_rest(layout.file):
            raise ChangedError(
                f"{self.where(layout)} was changed while it was being hashed. "
                "Try again once it is at rest."
            )

    def _is_at_rest(self, file: File) -> bool:
        return bool(file.pushed) or self._stat(file.path) == file

    def tensor_hashes(self, kinds: Sequence[str]) -> list[TensorHashes]:
        files = [TensorHashes(it, kinds) for it in self.layouts if it.header is not None]
        if not files:
            raise UsageError(f"{self._source} has no safetensors, GGUF or MLC tensors to list.")
        for hashes in compute(self._content, files, self._call):
            self._require_unchanged(hashes.layout)
        return files

    def embed(self, dest: str | None, *, force: bool) -> list[Hashed]:
        """Copy each GGUF, with its hashes in its metadata: to `dest`, or else beside it."""
        layouts = list(filter(_is_gguf, self.layouts))
        if dest is None and not self._source.path:  # the copies of an earlier run
            layouts = [it for it in layouts if ".hashed" not in it.file.path] or layouts
        if not layouts:
            raise UsageError(
                f"{self._source} has no GGUF file, and only those can carry their own hashes. "
                "Leave out --embed to write manifests."
            )
        place, paths = self._copies(layouts, dest)
        if same := set(map(place.join, paths.values())) & set(map(self.where, layouts)):
            raise UsageError(f"{min(same)} is the original. Give the copy another name.")
        for path in paths.values():
            self._require_free(place, path, force=force)
        results = []
        for hashes in list(self._hash(layouts, sha256=False)):
            layout, manifest = hashes.layout, hashes.manifest()
            size = layout.file.size
            head = _formats.embed_hashes(layout.head, size, hashes.by_tensor(), manifest.fnv1a64)
            # The copy is a second reading, which has to give the bytes that were hashed.
            digests = {layout: Digests("its hashes", manifest, bound=False)}
            body = Want(layout, Spans([(len(layout.head), size)]))
            windows = self._content.scan([body], self._call, digests=digests)
            with contextlib.closing(windows):
                chunks = (c for it in windows for c in it.data.chunks(it.spans & body.spans))
                upload(place, paths[layout], itertools.chain([head], chunks))
            results.append(Hashed(self.where(layout), place.join(paths[layout]), manifest))
        return results

    def _copies(self, layouts: list[Layout], dest: str | None) -> tuple[Source, dict[Layout, str]]:
        """A split GGUF's copies keep their numbering, by which llama.cpp finds them."""
        if dest is None:
            is_pushed = layouts[0].file.pushed or belongs_to_push(self.where(layouts[0]))
            if self._source.scheme in ("hf", "preheat", "http") or is_pushed:
                raise UsageError("Say where the copy should go: preheat hash SOURCE --embed DEST")
            paths = {it: _GGUF_END.sub(r".hashed\g<0>", it.file.path) for it in layouts}
            return self._source, paths
        folder, name = os.path.split(dest)
        if not (end := _GGUF_END.search(name)):
            return parse_destination(dest), {it: it.file.path for it in layouts}
        if len(layouts) > len(_formats.split_parts(layouts[0].file.path)):
            raise UsageError(f"{self._source} has several GGUF files. Give a folder to copy to.")
        paths = {
            it: name[: end.start()] + found[0]
            for it in layouts
            if (found := _GGUF_END.search(it.file.path))
        }
        return parse_destination(folder or "."), paths

    def _require_free(self, place: Source, path: str, *, force: bool) -> None:
        origin = open_origin(place)
        if not force and retrying(
            lambda t: origin.stat(path, required=False, timeout=t), self._call
        ):
            raise Error(
                f"{place.join(path)} is there already. Remove it, write somewhere else, or give "
                "the command --force."
            )


def _is_gguf(layout: Layout) -> bool:
    return names.suffix(layout.file.path) == ".gguf"
