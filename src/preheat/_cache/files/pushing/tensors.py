"""A dict of tensors as safetensors files that exist nowhere: their bytes are the tensors' own."""

import contextlib
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from preheat import _formats
from preheat._cache.core import CacheCore
from preheat._cache.files.digests import BorrowableBytes, FileRange, ManifestHashes, run_jobs
from preheat._cache.files.pushing.payload import OutgoingFile, Payload
from preheat._cache.files.pushing.plain_files import ambiguous, plain_files
from preheat._errors import NotFoundError, UsageError
from preheat._formats.listing import Listing
from preheat._formats.pulling import is_training_state
from preheat._formats.ties import find_ties, tie_metadata
from preheat._frameworks.outgoing import TensorBytes, tensor_bytes
from preheat._manifest import Block, File, Snapshot
from preheat._origins import Source
from preheat._transfer import CallContext, Layout

# A file's SHA-256 takes one core, so a large model is cut into enough files for many.
SHARD_SIZE = 2 * 10**9


class _VirtualFile:
    """A head, and then tensors end to end."""

    def __init__(self, head: bytes, tensors: Sequence[TensorBytes] = ()) -> None:
        self._starts, self._reads = [0], [lambda start, end: memoryview(head)[start:end]]
        self.size = len(head)
        for tensor in tensors:
            if tensor.info.size:
                self._starts.append(self.size)
                self._reads.append(tensor.read)
                self.size += tensor.info.size
        self._starts.append(self.size)

    def borrow(self, start: int, end: int, /) -> memoryview:
        """A copy only where it spans several tensors, which no block does."""
        parts, index = [], bisect_right(self._starts, start) - 1
        while start < end:
            first, stop = self._starts[index], min(self._starts[index + 1], end)
            parts.append(self._reads[index](start - first, stop - first))
            start, index = stop, index + 1
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


class TensorPayload(Payload):
    """Tensors, and small files to go with them."""

    def __init__(
        self, tensors: Mapping[str, Any], beside: Mapping[str, bytes], call: CallContext
    ) -> None:
        if not tensors or not all(isinstance(name, str) for name in tensors):
            raise UsageError("Give a dict of tensors by name, such as model.state_dict().")
        self._call, self._made = call, dict[OutgoingFile, tuple[Layout, _VirtualFile]]()
        # All alive at once: a mapping may make each anew, at the address of one that was freed.
        given = list(tensors.items())
        every = [tensor_bytes(name, tensor) for name, tensor in given]
        ties = find_ties((info, memory) for info, memory, _ in every)
        kept = [tensor for tensor in every if tensor.info.name not in ties]
        shards, weight_map = _sharded(kept), dict[str, str]()
        for number, shard in enumerate(shards, 1):
            path = f"model-{number:05}-of-{len(shards):05}.safetensors"
            self._add_weights(path if len(shards) > 1 else _formats.SINGLE_NAMES[0], shard, ties)
            weight_map |= {tensor.info.name: path for tensor in shard}
        if len(shards) > 1:
            index = _formats.encode_index(weight_map, sum(tensor.info.size for tensor in kept))
            beside = {**beside, _formats.INDEX_NAMES[0]: index}
        for path, data in beside.items():
            layout = Layout(File(path, len(data), ""))
            self._made[OutgoingFile(path, len(data))] = layout, _VirtualFile(data)
        self.files = list(self._made)

    def _add_weights(self, path: str, tensors: list[TensorBytes], ties: dict[str, str]) -> None:
        # The widest elements go first, which leaves every tensor aligned.
        tensors = sorted(tensors, key=lambda it: -_formats.BITS[it.info.dtype])
        names = {tensor.info.name for tensor in tensors}
        metadata = tie_metadata({name: kept for name, kept in ties.items() if kept in names})
        infos = [tensor.info for tensor in tensors]
        head = _formats.safetensors_header(infos, {"format": "pt"} | metadata)
        data = _VirtualFile(head, tensors)
        header = _formats.parse_header(path, data.size, lambda size: head.ljust(size, b"\0"))
        layout = Layout(File(path, data.size, ""), header, head)
        self._made[OutgoingFile(path, data.size)] = layout, data

    def hash(self, files: Iterable[OutgoingFile]) -> None:
        todo = {
            file: ManifestHashes(self._made[file][0], sha256=True, fnv=False)
            for file in files
            if file.hashed is None
        }
        ranges = {file: FileRange(*self._made[file], 0, file.size) for file in todo}
        run_jobs([job for it in todo for job in todo[it].jobs(ranges[it])], self._call)
        for file, hashes in todo.items():
            file.take(hashes)

    def opened(
        self, file: OutgoingFile, blocks: Sequence[Block]
    ) -> contextlib.AbstractContextManager[BorrowableBytes]:
        return contextlib.nullcontext(self._made[file][1])


def _sharded(tensors: list[TensorBytes]) -> list[list[TensorBytes]]:
    shards, size = [list[TensorBytes]()], 0
    for tensor in tensors:
        if size and size + tensor.info.size > SHARD_SIZE:
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.info.size
    return shards


def companions(
    core: CacheCore, source: Source, call: CallContext, *, is_destination: bool
) -> dict[str, bytes]:
    """The config, the tokenizer and the like in a source's folder, which need hold no weights."""
    snapshot = core.resolve(source, core.origin(source), call).snapshot
    files = _small_files(core, source, snapshot, call)
    if plain := plain_files(core, source, snapshot, call):
        beside = _small_files(core, source, plain, call)
        if not (is_destination or beside.items() <= files.items()):
            raise ambiguous(source, snapshot)
        files |= beside
    if not files:
        raise NotFoundError(f"{source} is no folder with a config or a tokenizer. Check files=.")
    return files


def _small_files(
    core: CacheCore, source: Source, snapshot: Snapshot, call: CallContext
) -> dict[str, bytes]:
    listing, folder = Listing([file.path for file in snapshot.files]), source.path
    if folder and folder not in listing.folders:
        return {}
    paths = [*listing.loose_files(folder), *listing.loose_files_below(folder, ())]
    with contextlib.closing(core.content(source, snapshot)) as content:
        return {
            path.removeprefix(folder).lstrip("/"): (
                content.parse(content.files[path], call, lambda _, data: data)
            )
            for path in paths
            if not is_training_state(path)
        }
