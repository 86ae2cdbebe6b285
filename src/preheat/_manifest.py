"""Plain data: snapshots, files, tensors, blocks and manifests."""

import enum
import hashlib
from typing import Any

import msgspec

BLOCK_SIZE = 4 << 20
MANIFEST_SUFFIX = ".preheat.json"
MANIFEST_VERSION = 1

# Limits, each far above any real model. Input past one is refused before it is read.
MAX_HEADER_SIZE = 256_000_000  # a header, an index or a manifest
MAX_TENSORS = 2_000_000
MAX_FILES = 200_000
MAX_FILE_SIZE = 1 << 42

DECODE_ERRORS = (msgspec.DecodeError, ValueError, RecursionError)
"""All that msgspec raises for bad bytes: the last two for bad UTF-8 and for deep nesting."""


class Level(enum.IntEnum):
    """How far a digest can be trusted, weakest first."""

    FIRST_USE = 0
    FILE = 1
    PUBLISHED = 2

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


class File(msgspec.Struct, frozen=True, omit_defaults=True):
    """One file of a snapshot."""

    path: str
    """Relative, with `/` between folders, and checked by `is_safe_path`."""
    size: int
    key: str
    """Names these bytes in the store: equal keys mean equal bytes. See `file_key`."""
    etag: str = ""
    """As the origin gave it, quotes included."""
    version: str = ""
    """What else pins a request: an object version, a generation, a `Last-Modified` date."""
    checksum: str = ""
    """The published whole-file hash: `sha256:HEX`, `git-sha1:HEX` or `md5:HEX`."""
    blob: str = ""
    """The git object id that the hub lists for the file (for a large file, its pointer's)."""
    modified: float = 0.0
    """Seconds since the epoch, or 0 where the origin does not say."""
    xet: str = ""
    """The name by which the hub's clients ask for the file in its Xet protocol."""
    pushed: str = ""
    """The revision in whose folder it lies, if `push` wrote it to a bucket or a folder."""


class Snapshot(msgspec.Struct, frozen=True, omit_defaults=True):
    """A source resolved to files that cannot change."""

    name: str
    """`Source.name`: no revision and no credential."""
    revision: str
    """A commit, or the `fingerprint` of the files."""
    files: tuple[File, ...]
    imported: bool = False
    """Brought by hand, and not yet compared with the origin."""
    partial: bool = False
    """It lists only the files that the Hugging Face cache had, and the origin may have more."""

    @property
    def is_unlisted(self) -> bool:
        """Whether its list of files did not come from the origin, whose own will replace it."""
        return self.imported or self.partial

    @property
    def is_pushed(self) -> bool:
        """Whether a pointer or a record named it, so that it cannot be half written."""
        return any(file.pushed for file in self.files[:1])

    @property
    def is_plain(self) -> bool:
        """Whether it is a listing of a folder, and neither a commit nor a push."""
        is_listing = any(file.modified or file.etag for file in self.files)
        return is_listing and not (self.is_pushed or any(file.blob for file in self.files))

    @property
    def is_masked(self) -> bool:
        """Whether the hub left hashes out, as it does for a login that may not read the files."""
        return any(file.blob and not file.checksum for file in self.files)


class TensorInfo(msgspec.Struct, frozen=True, gc=False):
    """Where a tensor lies in its file, and what it holds."""

    name: str
    dtype: str
    """The safetensors name (`BF16`) where there is one, else the format's own (`Q4_K`)."""
    shape: tuple[int, ...]
    """In elements, outermost axis first, as numpy counts."""
    offset: int
    """From the start of the file."""
    size: int
    """In bytes."""
    raw: bool = False
    """Quantised: handed out as bytes, shaped `(*shape[:-1], bytes in a row)`."""


class Block(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A run of a file's bytes, with its BLAKE3 digest."""

    offset: int
    size: int
    digest: bytes
    level: Level = Level.PUBLISHED


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is known of one file's blocks without fetching them."""

    version: int
    size: int
    header_size: int
    blocks: list[Block]
    """In file order. Blocks whose digest is not known are left out."""
    sha256: str = ""
    etag: str = ""
    fnv1a64: dict[str, str] = {}
    """llama.cpp's name for each tensor: 16 hex digits by tensor name."""
    checksums: dict[str, str] = {}
    """Likewise, what a llama.cpp worker can compute of each tensor that it has loaded."""


class Header(msgspec.Struct, frozen=True):
    """A parsed weights file."""

    size: int
    """The bytes before the first tensor's data may start."""
    tensors: list[TensorInfo]
    """In file order, inside the file, and never overlapping."""
    metadata: dict[str, Any] | None = None
    embedded: Manifest | None = None
    """Hashes that the header itself carries. They are never bound."""
    stale_hashes: bool = False
    """The header carries hashes that were made for other tensors."""


def file_key(*identity: object) -> str:
    """The store's name for the bytes that `identity` pins."""
    text = "\0".join(map(str, identity))
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32]


def fingerprint(files: tuple[File, ...]) -> str:
    """The revision of a snapshot whose origin has no commits."""
    return file_key(*sorted((file.path, file.key) for file in files))


def is_safe_path(path: str) -> bool:
    """Whether `path` stays inside the folder that it is joined to."""
    if "\0" in path or "\\" in path:
        return False
    return all(part not in ("", ".", "..") for part in path.split("/"))
