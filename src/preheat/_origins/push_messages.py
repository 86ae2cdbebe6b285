"""What a pusher and a server say to each other.

POST /v1/missing                `ModelRequest` -> `MissingReply`
PUT /v1/offers?source=&path=    `FileOffer` of 256 MB at most, whose manifest has the file's
                                `sha256` and every block -> `WantedReply`
PUT /v1/blocks?sha256=          blocks, each after a `BLOCK_HEAD` -> `WantedReply` for those
                                whose base was amiss, or 412 if the file must be offered again
POST /v1/models                 `ModelRequest` -> `PublishedReply`
"""

import struct
from collections.abc import Iterator
from typing import Annotated

import msgspec

from preheat._errors import FormatError
from preheat._manifest import BLOCK_SIZE, MAX_FILE_SIZE, File, file_key
from preheat._origins.revisions import PushedRevision

MAX_MODEL_FILES = 10_000
MAX_STAMP = (1 << 62) - 1
MAX_BLOCKS_BODY = 8 * BLOCK_SIZE
BLOCK_HEAD = struct.Struct("<QI?")
"""Before each block in a body: its offset, the length of what follows, and whether it is coded."""


def hashed_file(path: str, size: int, sha256: str) -> File:
    """It has the key of the hub's file with those bytes, so a cache keeps the two as one."""
    checksum = f"sha256:{sha256}"
    return File(path, size, file_key("hub", checksum), checksum=checksum)


class StagedFile(msgspec.Struct):
    """An uploaded file, as requests and replies name it."""

    path: str
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_SIZE)]
    sha256: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class ModelRequest(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The request that publishes staged files as a model, or asks which of them are missing."""

    source: str
    files: Annotated[list[StagedFile], msgspec.Meta(min_length=1, max_length=MAX_MODEL_FILES)]
    tag: str | None = None
    keep: Annotated[int, msgspec.Meta(ge=1)] | None = None
    stamp: Annotated[int, msgspec.Meta(ge=0, le=MAX_STAMP)] = 0
    """Its place among the name's pushes to any server. With none, the server's time gives it."""


class MissingReply(msgspec.Struct):
    """The paths of the files that a server does not have whole."""

    missing: list[str]


class FileOffer(msgspec.Struct):
    """A file that is about to be sent in blocks."""

    manifest: msgspec.Raw
    header: bytes


class WantedBlock(msgspec.Struct, array_like=True):
    """A block that a server lacks, and the digests of those that it could take a delta from."""

    offset: int
    bases: list[bytes]


class WantedReply(msgspec.Struct):
    """The blocks that are still to be sent."""

    wanted: list[WantedBlock]


class PublishedReply(msgspec.Struct):
    """The pinned source of a model that has been published."""

    source: str


class RevisionsReply(msgspec.Struct):
    """What a server knows of a name."""

    revisions: list[PushedRevision]
    home: bool
    """Whether the name was pushed to this server. If not, it is an alias, or cached there."""
    stamp: int = 0
    """Of its own last push if it is a home, and else of the last that its cache has seen."""


def blocks_in(body: bytes | bytearray) -> Iterator[tuple[int, bool, memoryview]]:
    """Each block's offset, whether it is coded, and its bytes."""
    rest = memoryview(body)
    while rest:
        if len(rest) >= BLOCK_HEAD.size:
            offset, length, is_coded = BLOCK_HEAD.unpack_from(rest)
            if (end := BLOCK_HEAD.size + length) <= len(rest):
                yield offset, is_coded, rest[BLOCK_HEAD.size : end]
                rest = rest[end:]
                continue
        raise FormatError("The body ends in the middle of a block. Send it again.")
