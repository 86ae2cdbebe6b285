"""A file that is pushed block by block: taken from the store where it can be, and else sent.

Its blocks lie under its SHA-256 from the start, so a push that was cut goes on where it was. They
count as first use until `uploads.prove` has seen that hash. Everything here blocks.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from blake3 import blake3

from preheat import _formats
from preheat._errors import FormatError
from preheat._manifest import Block, Header, Level, Manifest, Snapshot, TensorInfo
from preheat._origins import FileReader
from preheat._origins.frames import BaseBlock
from preheat._origins.push_messages import FileOffer, WantedBlock, blocks_in
from preheat._server.core import ServerCore
from preheat._server.uploads import file_of
from preheat._system.machine import cores
from preheat._system.threads import parallel
from preheat._transfer import Layout, SnapshotContent

if TYPE_CHECKING:
    from preheat._cache.bases import RelatedModels

_COPIED_AT_ONCE = 16  # blocks that one thread takes from the store in one go


def layout_of(path: str, manifest: Manifest, head: bytes) -> Layout:
    """Of an offered file, if its header and its manifest agree."""
    file = file_of(path, manifest.size, manifest.sha256)
    if _formats.has_header(path):
        header = _formats.parse_header(path, file.size, lambda size: head.ljust(size, b"\0"))
    else:  # only an index can say how it is cut, and that may not have come yet
        cuts = [it for it in manifest.blocks if it.offset >= len(head)]
        header = Header(len(head), [TensorInfo("", "U8", (), it.offset, it.size) for it in cuts])
    if manifest.sha256 and header.size == len(head) <= file.size:
        layout, blocks = Layout(file, header, head), manifest.blocks
        # Edges are worked out only for a size that so many blocks can fill.
        if sum(it.size for it in blocks) == file.size and all(map(layout.is_block, blocks)):
            pairs = zip(layout.head_blocks(), blocks, strict=False)
            if all(ours.digest == theirs.digest for ours, theirs in pairs):
                return layout
    raise FormatError(f"The manifest of {path} lacks a hash, or does not fit the file's header.")


class IncomingFile:
    """A file that has been offered. Any thread may use it."""

    def __init__(self, core: ServerCore, path: str, offer: FileOffer) -> None:
        manifest = _formats.parse_manifest(f"The manifest of {path}", bytes(offer.manifest))
        self._core, self._layout = core, layout_of(path, manifest, offer.header)
        self.file = self._layout.file
        self._blocks = {
            it.offset: Block(it.offset, it.size, it.digest, Level.FIRST_USE)
            for it in manifest.blocks
        }
        self._bases: dict[int, list[BaseBlock]] = {}

    def _content(self) -> contextlib.closing[SnapshotContent]:
        snapshot = Snapshot("The push", "", (self.file,))
        return contextlib.closing(self._core.brought(snapshot, FileReader("")))

    def _lacking(self, blocks: Iterable[Block]) -> list[Block]:
        with self._content() as content:
            state = content.state(self.file)
        return [it for it in blocks if not state.has(it.offset, it.offset + it.size)]

    def begin(self, related: "RelatedModels") -> list[WantedBlock]:
        """Take what the store has of it, under any model. Returns the rest."""
        layout, blocks = self._layout, self._blocks
        self._require_right_size()
        with self._content() as content:
            if strays := list(filter(self._contradicts, content.state(self.file).blocks())):
                if any(block.level for block in strays):
                    raise FormatError(f"The manifest of {self.file.path} is not its SHA-256's.")
                content.condemn(self.file)  # an earlier push gave this hash to other bytes
            head = memoryview(layout.head)
            heads = layout.head_blocks()
            content.put(layout, heads, ((it, head[it.offset :][: it.size]) for it in heads))
        found = ((it, related.find(it.digest)) for it in self._lacking(blocks.values()))
        copies = [(block, base) for block, base in found if base is not None]
        steps = range(0, len(copies), _COPIED_AT_ONCE)
        parallel(lambda at: self._copy(copies[at : at + _COPIED_AT_ONCE]), steps, cores())
        wanted = {block.offset: list[BaseBlock]() for block in self._lacking(blocks.values())}
        for tensor in layout.tensors if wanted else ():
            for base in related.of_tensor(tensor):
                wanted.get(tensor.offset + base.within, []).append(base)
        self._bases = wanted
        return [WantedBlock(at, [it.digest for it in bases]) for at, bases in wanted.items()]

    def _require_right_size(self) -> None:
        """To open a file with another size discards it, and it may be an only copy."""
        catalog, file = self._core.catalog, self.file
        for model in catalog.outlines():
            if file.key in (*model.weights, *model.others):
                snapshot = catalog.snapshot(model.name, model.revision)
                sizes = {it.size for it in snapshot.files if it.key == file.key} if snapshot else ()
                if sizes and file.size not in sizes:
                    raise FormatError(f"The size of {file.path} is not its SHA-256's.")

    def _contradicts(self, block: Block) -> bool:
        offered = self._blocks.get(block.offset)
        return bool(offered and offered.size == block.size and offered.digest != block.digest)

    def _copy(self, copies: list[tuple[Block, BaseBlock]]) -> None:
        """One that is gone or damaged is left for the pusher to send."""

        def sound() -> Iterator[tuple[Block, bytes]]:
            for block, base in copies:
                data = reader.read(base.digest, 0, block.size) if reader.add(base) else None
                if data is not None and blake3(data).digest() == block.digest:
                    yield block, data

        with self._core.bases.reader() as reader, self._content() as content:
            content.put(self._layout, [block for block, _ in copies], sound())

    def raw_size(self, offsets: Iterable[int]) -> int:
        return sum(self._blocks[offset].size for offset in offsets)

    def receive(self, body: bytes | bytearray) -> list[WantedBlock]:
        """Keep these blocks. Returns those that have to come again, since their base is amiss."""
        from preheat import _codec

        sent = list(itertools.islice(blocks_in(body), len(self._blocks) + 1))
        again = list[WantedBlock]()
        if len(sent) > len(self._blocks) or any(at not in self._blocks for at, _, _ in sent):
            raise FormatError(f"The body has a block that {self.file.path}'s manifest does not.")

        def checked() -> Iterator[tuple[Block, bytearray | memoryview]]:
            for offset, is_coded, payload in sent:
                block = self._blocks[offset]
                for base in self._bases.get(offset, ()) if is_coded else ():
                    reader.add(base)
                try:
                    data = _codec.decode(payload, block.size, reader.read) if is_coded else payload
                except _codec.BaseError:
                    again.append(WantedBlock(offset, []))
                    continue
                if len(data) != block.size or blake3(data).digest() != block.digest:
                    raise FormatError(
                        f"Bytes {offset} to {offset + block.size} of {self.file.path} do not have "
                        "their digest. They changed while they were pushed, or on the way."
                    )
                yield block, data

        with self._core.bases.reader() as reader, self._content() as content:
            content.put(self._layout, [self._blocks[at] for at, _, _ in sent], checked())
        return again
