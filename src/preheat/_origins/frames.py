"""Asking a server for frames in place of raw bytes, and reading them.

A `GET /v1/file` with a `Range` may have these headers:

    X-Preheat-Frames      `all`: compress what shrinks. `deltas`: code only against a base
    X-Preheat-Bases       `OFFSET:DIGEST`, with spaces between: for the block at that offset, the
                          client has one with this digest, in base64. Up to 4 are tried for a block
    X-Preheat-Base-Keys   the keys of the files in which it has them. The server looks there, and
                          in the likeliest related models

A reply of frames has status 200 and `X-Preheat-Frames: bytes FIRST-LAST/SIZE`; any other is the raw
range. If a delta fails its checksum, a base is damaged, and the rest is asked for with no bases.
"""

import base64
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from preheat._errors import TransientError
from preheat._http.response import Response
from preheat._manifest import File
from preheat._origins.pace import TRIAL_SIZE, CodingPace, is_this_machine
from preheat._origins.server import Server

FRAMES_HEADER = "X-Preheat-Frames"
"""In a request, `ALL` or `DELTAS`. In a reply, the range that its frames hold."""
BASES_HEADER = "X-Preheat-Bases"
KEYS_HEADER = "X-Preheat-Base-Keys"
ALL, DELTAS = "all", "deltas"
MOST_BASES = 96  # in one request: servers and proxies take 8 kB of a header
_MOST_KEYS = 16

_BASE = re.compile(r"([0-9]{1,13}):([A-Za-z0-9+/]{43}=)")
_SMALLEST = 4096  # a shorter reply takes a round trip, whatever its size
_DELTA_TRIALS = 128 * TRIAL_SIZE  # so that raw bytes add under 1% to what may be 1% itself
_STEP = 64 << 10  # of a frame at a time, so that a slow link is seen to move


class BaseBlock(NamedTuple):
    """A cached block that another can be coded against."""

    digest: bytes
    file: File
    offset: int
    size: int
    within: int = 0
    """Its offset in its tensor, where that is known."""


class OpenBases(Protocol):
    """Bases that are kept open while a reply may need them."""

    def add(self, base: BaseBlock) -> bool:
        """False if it is gone."""

    def read(self, digest: bytes, skip: int, count: int) -> bytes | None: ...

    def close(self) -> None: ...


class BaseSource(Protocol):
    """A cache, as the place that has other versions of the tensors that it receives."""

    def bases(self, name: str, file: File, start: int, end: int) -> Iterator[tuple[int, BaseBlock]]:
        """For the blocks that overlap a range of a model's file: each one's offset, and a base."""

    def reader(self) -> OpenBases: ...


class ModelBases(NamedTuple):
    """Where to find bases for the files of the model with this `Source.name`."""

    source: BaseSource
    name: str


class Offer(NamedTuple):
    """What a request says of frames."""

    compresses: bool
    """Whether frames are wanted even where there is no base."""
    bases: list[tuple[int, bytes]]
    """Offsets of blocks in the file that is asked for, each with a digest that the client has."""
    keys: list[str]
    """Of files in which the client has those. They tell the server where to look first."""

    def headers(self) -> dict[str, str]:
        bases = (f"{at}:{base64.b64encode(digest).decode()}" for at, digest in self.bases)
        headers = {
            FRAMES_HEADER: ALL if self.compresses else DELTAS,
            BASES_HEADER: " ".join(bases),
            KEYS_HEADER: " ".join(self.keys[:_MOST_KEYS]),
        }
        return {name: value for name, value in headers.items() if value}

    @classmethod
    def parse(cls, headers: Mapping[str, str]) -> "Offer | None":
        """What cannot be understood is left out: it could only have saved bytes."""
        if (kind := headers.get(FRAMES_HEADER)) not in (ALL, DELTAS):
            return None
        found = map(_BASE.fullmatch, headers.get(BASES_HEADER, "").split()[:MOST_BASES])
        bases = [(int(it[1]), base64.b64decode(it[2])) for it in found if it]
        return cls(kind == ALL, bases, headers.get(KEYS_HEADER, "").split()[:_MOST_KEYS])


class RequestCoding:
    """How one request asks for its bytes, with the bases that it keeps open for the reply."""

    def __init__(
        self, start: int, end: int, running: set["RequestCoding"], pace: CodingPace | None = None
    ) -> None:
        """It is among the link's `running` until it is closed."""
        self.start, self.end, self._running, self._pace = start, end, running, pace
        running.add(self)
        self.headers: dict[str, str] = {}
        self.received = 0
        """Bytes of frames."""
        self._opened: OpenBases | None = None
        self._began, self._began_among = time.monotonic(), list(running)

    def offer(
        self, bases: Iterable[tuple[int, BaseBlock]], opened: OpenBases | None, *, compresses: bool
    ) -> None:
        """Ask for frames. The request ends before the first block whose bases it cannot name."""
        self._opened, taken = opened, list[tuple[int, BaseBlock]]()
        for offset, base in bases:
            if offset >= self.end or len(taken) == MOST_BASES:
                self.end = min(self.end, offset)
                break
            if opened is not None and opened.add(base):
                taken.append((offset, base))
        named = [(offset, base.digest) for offset, base in taken if offset < self.end]
        keys = list(dict.fromkeys(base.file.key for _, base in taken))
        self.headers = Offer(compresses, named, keys).headers()

    def read_base(self, digest: bytes, skip: int, count: int) -> bytes | None:
        return self._opened.read(digest, skip, count) if self._opened else None

    def ended(self) -> None:
        """All of the reply has been read."""
        if self._pace is not None:
            size, seconds = self.end - self.start, time.monotonic() - self._began
            beside = *self._began_among, *list(self._running)  # so most are here twice
            if self.headers:
                return self._pace.record_coded(size, self.received, seconds * 2 / len(beside))
            # Frames may leave the link nearly idle, so a raw request shares it with raw ones alone.
            raw = sum(not it.headers for it in beside)
            self._pace.record_raw(size, seconds * 2 / raw, beside_coded=raw < len(beside))

    def close(self) -> None:
        self._running.discard(self)
        self._began_among = []
        if self._opened is not None:
            self._opened.close()


class LinkCoding:
    """Chooses how to ask one server for bytes: raw, compressed, or as deltas."""

    def __init__(self, server: Server) -> None:
        self._host = server.address or urlsplit(server.url).hostname or ""
        self._compression, self._deltas = CodingPace(), CodingPace(_DELTA_TRIALS)
        self._running: set[RequestCoding] = set()

    def choose(self, file: File, start: int, end: int, bases: ModelBases | None) -> RequestCoding:
        """For this range, or for its first part."""
        found = bases.source.bases(bases.name, file, start, end) if bases else iter(())
        first = list(itertools.islice(found, 1))
        compresses = not is_this_machine(self._host)
        if not first and (not compresses or end - start < _SMALLEST):
            return RequestCoding(start, end, self._running)
        pace = self._deltas if first else self._compression
        codes = pace.choose(end - start)
        if pace.is_trial(codes):
            end = min(end, start + TRIAL_SIZE)
        coding = RequestCoding(start, end, self._running, pace)
        if codes:
            opened = bases.source.reader() if bases and first else None
            coding.offer(itertools.chain(first, found), opened, compresses=compresses)
        return coding


class WrongBaseError(TransientError):
    """A delta came out wrong. The fault is a base's, here or on the server. Private."""


class FramedReply:
    """The raw bytes out of a response's frames. None is given until its frame has been checked."""

    sized = True

    def __init__(
        self, response: Response, coding: RequestCoding, on_received: Callable[[int], object]
    ) -> None:
        """`on_received` is told of bytes as they come over the wire."""
        self.start, self.end = coding.start, coding.end
        self._response, self._coding, self._on_received = response, coding, on_received
        self._left = self.end - self.start
        self._frame = self._spare = self._rest = memoryview(b"")

    def readinto(self, buffer: memoryview) -> int:
        if not self._rest and self._left and (count := self._decode_next(buffer)):
            return count
        count = min(len(buffer), len(self._rest))
        if count:
            buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def _decode_next(self, buffer: memoryview) -> int:
        """Straight into `buffer` if it fits. Else it returns 0, and the bytes are in `_rest`."""
        from preheat import _codec

        head = _codec.HEAD.size
        if not self._frame:
            most = min(self._left, _codec.FRAME_SIZE)
            self._frame = memoryview(bytearray(_codec.most_encoded(most)))
        try:
            self._fill(self._frame[:head])
            size, length = _codec.frame_sizes(self._frame, self._left)
            self._fill(self._frame[head:length])
            if len(buffer) < size > len(self._spare):
                self._spare = memoryview(bytearray(size))
            out = (buffer if size <= len(buffer) else self._spare)[:size]
            _codec.decode_frame(self._frame[:length], out, self._coding.read_base)
        except _codec.BaseError as error:
            raise WrongBaseError(str(error)) from None
        except _codec.FrameError as error:
            raise self._response.broken(str(error).lower().rstrip(".")) from None
        self._left -= size
        # This also reads a chunked body's end, so that its connection can be used again.
        if not self._left and self._response.peek(1):
            raise self._response.broken("the reply is longer than it should be")
        if size <= len(buffer):
            return size
        self._rest = out
        return 0

    def _fill(self, buffer: memoryview) -> None:
        while buffer:
            if not (count := self._response.readinto(buffer[:_STEP])):
                raise self._response.broken("the reply ended early")
            self._on_received(count)
            self._coding.received += count
            buffer = buffer[count:]

    def close(self) -> None:
        self._response.close()

    def abort(self) -> None:
        self._response.abort()
