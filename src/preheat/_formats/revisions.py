"""The small files that `push` writes to a bucket or a folder: pointers, and revisions' records."""

from typing import Annotated, TypeVar

import msgspec

from preheat._errors import FormatError
from preheat._formats.jsonfile import convert, parse_json
from preheat._manifest import (
    MANIFEST_SUFFIX,
    MAX_FILE_SIZE,
    MAX_FILES,
    File,
    file_key,
    fingerprint,
    is_safe_path,
)

T = TypeVar("T")

VERSION = 1


class Pointer(msgspec.Struct):
    """Names the current revision, or a tag's."""

    version: int
    revision: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]


class RecordedFile(msgspec.Struct, frozen=True):
    """One file of a revision."""

    path: str
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_FILE_SIZE)]
    sha256: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class RevisionRecord(msgspec.Struct):
    """Says that a revision is whole, and what it holds."""

    version: int
    pushed: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    """When it was last made current, in seconds since the epoch."""
    files: Annotated[list[RecordedFile], msgspec.Meta(min_length=1, max_length=MAX_FILES)]


def files_of(recorded: list[RecordedFile]) -> tuple[File, ...]:
    """As a snapshot has them. Their fingerprint is the revision, wherever they are pushed.

    A manifest vouches for blocks that the file's own hash never sees. So its hash is part of the
    file's key, and no bucket can speak for the bytes of another's.
    """
    hashes = {it.path: it.sha256 for it in recorded}

    def file(it: RecordedFile) -> File:
        key = file_key("pushed", it.size, it.sha256, hashes.get(it.path + MANIFEST_SUFFIX))
        return File(it.path, it.size, key, checksum=f"sha256:{it.sha256}")

    files = tuple(map(file, sorted(recorded, key=lambda it: it.path)))
    revision = fingerprint(files)
    return tuple(msgspec.structs.replace(it, pushed=revision) for it in files)


def encode(value: Pointer | RevisionRecord) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def _parse(path: str, data: bytes, kind: type[T]) -> T:
    value = parse_json(path, data)
    if isinstance(value, dict) and type(it := value.get("version")) is int and it > VERSION:
        raise FormatError(f"{path} was written by a newer Preheat. Upgrade this one.")
    return convert(path, value, kind, "what `preheat push` writes there")


def parse_pointer(path: str, data: bytes) -> str:
    """The revision that it names."""
    return _parse(path, data, Pointer).revision


def parse_record(path: str, data: bytes, revision: str) -> RevisionRecord:
    record = _parse(path, data, RevisionRecord)
    paths = {it.path for it in record.files}
    is_sound = len(paths) == len(record.files) and all(map(is_safe_path, paths))
    if not is_sound or files_of(record.files)[0].pushed != revision:
        raise FormatError(f"{path} does not list the files of that revision. Push them again.")
    return record
