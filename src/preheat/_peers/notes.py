"""What members tell each other of one snapshot, and of the pieces that they send.

`POST /v1/notes?source=` takes a `Note` as JSON, and gives the server's own for the same files.

With `cached=1`, a file's reply has `X-Preheat-Blocks`: a JSON list of its first blocks, each
`[offset, size, digest in base64, level, id]`. The id is of the member that read the block from the
origin, or empty for the sender.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec

from preheat._errors import FormatError
from preheat._manifest import DECODE_ERRORS, MAX_FILE_SIZE, MAX_FILES, Block, Level

BLOCKS_HEADER = "X-Preheat-Blocks"

_Offset = Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_SIZE)]
_Id = Annotated[str, msgspec.Meta(max_length=64)]
_Ranges = Annotated[tuple[tuple[_Offset, _Offset], ...], msgspec.Meta(max_length=1 << 16)]


class FileNote(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Where a member stands with one file, in half-open ranges of bytes."""

    has: _Ranges = ()
    wants: _Ranges = ()
    """It is fetching these, and will keep them."""
    claims: _Ranges = ()
    """It is reading these from the origin, or is about to."""
    proved: bool = False
    """A published hash has confirmed all that it has."""


class Note(msgspec.Struct, frozen=True, omit_defaults=True):
    """A member's state. One is sent, and one comes back."""

    id: _Id = ""
    """Empty from a client, of whom nothing can be asked."""
    serial: int = 0
    """Of two that cross, the higher is the newer."""
    tier: Annotated[int, msgspec.Meta(ge=0)] = 0
    files: Annotated[dict[_Id, FileNote], msgspec.Meta(max_length=MAX_FILES)] = {}
    """By file key."""
    seeks: bool = False
    """It asks for `others`."""
    others: Annotated[list[tuple[_Id, int]], msgspec.Meta(max_length=256)] = []
    """The ids and tiers of members that want or have what the asker wants."""


_Row = tuple[_Offset, _Offset, Annotated[bytes, msgspec.Meta(max_length=32)], Level, _Id]
_decoder, _rows = msgspec.json.Decoder(Note), msgspec.json.Decoder(list[_Row])


def blocks_header(blocks: Iterable[Block], fetchers: Mapping[int, str]) -> str:
    """Each with the member that read it from the origin, unless that is the sender."""
    rows = [(b.offset, b.size, b.digest, b.level, fetchers.get(b.offset, "")) for b in blocks]
    return msgspec.json.encode(rows).decode()


def parse_blocks(header: str) -> list[tuple[Block, str]]:
    try:
        return [(Block(*row[:4]), row[4]) for row in _rows.decode(header)]
    except DECODE_ERRORS:
        raise FormatError("That is not a list of blocks.") from None


def parse_note(data: bytes) -> Note:
    try:
        return _decoder.decode(data)
    except DECODE_ERRORS as error:
        raise FormatError(f"That is not a member's note: {error}.") from None
