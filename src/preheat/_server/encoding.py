"""Turns the bytes of a file's reply into frames, for a client that asks for them."""

import asyncio
import contextlib
import functools
import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from aiohttp import web
from xxhash import xxh3_128_digest

from preheat import _formats
from preheat._cache.bases import BaseFinder, BaseReader
from preheat._errors import Error
from preheat._manifest import File
from preheat._origins import parse_source
from preheat._origins.frames import BaseBlock, Offer
from preheat._server.access import AccessPolicy
from preheat._server.fetches import ServedFile
from preheat._server.threads import in_thread
from preheat._spans import Span
from preheat._system.machine import cores

CODINGS = ("compression", "delta")
_BATCH = 1 << 20  # raw bytes in one turn on a thread
_PIECE_BATCH = 5 << 20  # a whole piece, which then goes in one write. Few ask for those at once
_MOST_THREADS = 16  # more would only queue for the GIL
_REMEMBERED = 32 << 20  # bytes of frames
_REMEMBER_FOR = 10.0  # the peers that want a piece ask for it within seconds of each other
_ENTRY = 512  # what an entry takes beside its frame
_CHOICES = 4  # bases that are tried for one frame, however many a request names


class FrameCache:
    """The latest frames, so that one is made once however many ask for it. For any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._frames: OrderedDict[object, tuple[float, int, Future[bytes]]] = OrderedDict()
        self._size = 0

    def get(self, key: object, size: int, make: Callable[[], bytes]) -> bytes:
        """`size` is about the most that the frame can have."""
        with self._lock:
            if not (entry := self._frames.get(key)):
                self._frames[key] = time.monotonic(), size + _ENTRY, (made := Future[bytes]())
                self._size += size + _ENTRY
        if entry:
            return entry[2].result()
        try:
            made.set_result(make())
        except BaseException as error:
            made.set_exception(error)
        self.tidy()
        return made.result()

    def tidy(self) -> None:
        with self._lock:
            while self._frames:
                when, size, _ = next(iter(self._frames.values()))
                if self._size <= _REMEMBERED and time.monotonic() - when < _REMEMBER_FOR:
                    return
                self._frames.popitem(last=False)
                self._size -= size


class FrameEncoder:
    """What a server's framed replies share: the threads, the latest frames, the counts."""

    def __init__(
        self,
        finder: BaseFinder,
        access: AccessPolicy,
        raw_bytes: Counter[str],
        wire_bytes: Counter[str],
    ) -> None:
        """It adds to the two counters, by `CODINGS`."""
        self.finder, self.cache = finder, FrameCache()
        self.threads = ThreadPoolExecutor(min(cores() + 1, _MOST_THREADS), "preheat-encode")
        self.own = threading.local()
        """Each thread's buffer."""
        self.raw_bytes, self.wire_bytes = raw_bytes, wire_bytes
        self._access = access
        self._may_read = {
            trusted: functools.partial(_may_read, access, trusted) for trusted in (False, True)
        }

    async def for_reply(
        self, request: web.Request, name: str, file: File, span: Span | None
    ) -> "ReplyEncoder | None":
        """None where the bytes are to go as they are."""
        offer = Offer.parse(request.headers)
        if offer is None or span is None or request.method != "GET":
            return None
        reply = ReplyEncoder(self, file, span, compresses=offer.compresses)
        if request.query.get("cached"):
            reply.batch = _PIECE_BATCH
        if offer.bases:
            # A difference gives its base away, so that has to be one which this client may read.
            may_read = self._may_read[self._access.is_trusted(request)]
            await in_thread(lambda: reply.open_bases(offer, name, may_read))
        return reply if offer.compresses or reply.bases else None


def _may_read(access: AccessPolicy, trusted: bool, name: str) -> bool:
    with contextlib.suppress(Error):
        return access.may_read(parse_source(name), trusted=trusted)
    return False


class ReplyEncoder:
    """Makes the frames of one reply."""

    def __init__(self, shared: FrameEncoder, file: File, span: Span, *, compresses: bool) -> None:
        self._shared, self._file, self.span, self._compresses = shared, file, span, compresses
        self.batch = _BATCH
        self.last_wire = self.last_deltas = 0
        """What the latest frames take, and how many raw bytes of them are deltas."""
        self.bases: list[tuple[int, BaseBlock]] = []
        """Each with the offset of the block that it is a base for."""
        self._reader: BaseReader = shared.finder.reader()
        weakref.finalize(self, self._reader.close)  # a thread may outlive the request

    def open_bases(self, offer: Offer, name: str, may_read: Callable[[str], bool]) -> None:
        """Those of the client's that are here too. This blocks."""
        with contextlib.suppress(Error):
            related = self._shared.finder.related_to(name, self._file, may_read)
            for offset, digest in offer.bases:
                if (base := related.find(digest, offer.keys)) and self._reader.add(base):
                    self.bases.append((offset, base))

    async def encode(self, view: ServedFile, start: int, end: int) -> tuple[list[bytes], int]:
        """Frames for the first of these bytes, and the offset after them."""
        shared = self._shared
        made = shared.threads.submit(lambda: list(self._frames(view, start, end)))
        frames = await asyncio.wrap_future(made)
        self.last_wire = sum(len(frame) for _, _, frame in frames)
        self.last_deltas = sum(size for size, is_delta, _ in frames if is_delta)
        for size, is_delta, frame in frames:
            shared.raw_bytes[CODINGS[is_delta]] += size
            shared.wire_bytes[CODINGS[is_delta]] += len(frame)
            start += size
        return [frame for _, _, frame in frames], start

    def _frames(self, view: ServedFile, start: int, end: int) -> Iterator[tuple[int, bool, bytes]]:
        """Each with its raw size, and whether it is a delta. They end if the view is closed."""
        from preheat import _codec

        if not hasattr(own := self._shared.own, "buffer"):
            own.buffer = memoryview(bytearray(_codec.FRAME_SIZE))
        for low, high, width in self._cuts(start, end, _codec.FRAME_SIZE):
            if not view.read_into(data := own.buffer[: high - low], low):
                break
            frame = self._frame(data, low, width)
            yield high - low, _codec.is_delta(frame), frame

    def _frame(self, data: memoryview, offset: int, width: int) -> bytes:
        from preheat import _codec

        places = [
            (base.digest, offset - at)
            for at, base in self.bases
            if at <= offset <= at + base.size - len(data)
        ][:_CHOICES]

        def make() -> bytes:
            parts = [
                _codec.BasePart(*place, old)
                for place in places
                if (old := self._reader.read(*place, len(data)))
            ]
            return _codec.encode_frame(data, width, parts, compresses=self._compresses)

        # By content too: bytes that no digest has confirmed may yet be replaced.
        key = self._file.key, offset, xxh3_128_digest(data), self._compresses, *places
        return self._shared.cache.get(key, len(data), make)

    def _cuts(self, start: int, end: int, step: int) -> Iterator[tuple[int, int, int]]:
        """A batch of frames, each with its values' width.

        They are cut every `step` from a tensor's own start, so none lies in two blocks, and
        replies to different ranges have frames in common.
        """
        file, last = self._file, min(end, start + self.batch)
        tensors = self._shared.finder.tensors(file, start, last + step)
        # Most of a weights file in another format is floats, and four planes do for two as well.
        unknown = 4 if _formats.is_weights(file.path) and not _formats.has_header(file.path) else 1
        at = start
        for tensor in (*tensors, None):
            parts = [(0, tensor.offset if tensor else end, unknown)]
            if tensor is not None:
                width = _formats.element_width(tensor)
                parts.append((tensor.offset, tensor.offset + tensor.size, width))
            for origin, stop, width in parts:
                while at < min(stop, last):
                    size = min(stop - at, end - at, step - (at - origin) % step)
                    # A range may begin or end inside a value. The odd bytes get a frame.
                    size = min(size, (origin - at) % width or size - size % width or size)
                    yield at, at + size, width
                    at += size
