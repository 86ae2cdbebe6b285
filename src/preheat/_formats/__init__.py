"""Weights formats: bytes in, plain data out, and the reverse. Nothing here does I/O."""

from collections.abc import Callable

from preheat._errors import FormatError
from preheat._formats import gguf, safetensors
from preheat._formats.chooser import choose
from preheat._formats.gguf import embed_hashes
from preheat._formats.indexes import Index, encode_index, parse_index
from preheat._formats.jsonfile import parse_json
from preheat._formats.listing import Choice
from preheat._formats.manifests import encode_manifest, parse_manifest
from preheat._formats.names import (
    COMPANION_NAMES,
    INDEX_NAMES,
    SINGLE_NAMES,
    has_header,
    is_index,
    is_weights,
    split_parts,
    suffix,
)
from preheat._formats.rules import BITS, check_file_size, element_width
from preheat._formats.safetensors import safetensors_header
from preheat._formats.sniff import SNIFF_SIZE, format_of, read_start
from preheat._manifest import Header

__all__ = [
    "BITS",
    "COMPANION_NAMES",
    "INDEX_NAMES",
    "SINGLE_NAMES",
    "Choice",
    "Index",
    "NoHeaderError",
    "choose",
    "element_width",
    "embed_hashes",
    "encode_index",
    "encode_manifest",
    "has_header",
    "is_index",
    "is_weights",
    "parse_header",
    "parse_index",
    "parse_json",
    "parse_manifest",
    "probe_size",
    "safetensors_header",
    "split_parts",
]

_PARSERS = {".safetensors": safetensors.parse_header, ".gguf": gguf.parse_header}


class NoHeaderError(FormatError):
    """A file is in neither format that has a header, by its bytes or by its name. Private."""


def parse_header(path: str, size: int, need: Callable[[int], bytes]) -> Header:
    """Parse and validate the header of a weights file of `size` bytes, known by its first bytes.

    `need(n)` returns at least the file's first `n` bytes. It is never asked for more than `size`,
    and what it raises passes through.
    """
    check_file_size(path, size)
    head = read_start(path, need, min(size, SNIFF_SIZE))
    if parser := _PARSERS.get(format_of(head) or suffix(path)):
        return parser(path, size, need)
    raise NoHeaderError(f"{path} is not safetensors or GGUF, so it has no header.")


def probe_size(size: int) -> int:
    """How much of a file to read first, so that one request usually brings the whole header."""
    # A header takes about 130 bytes a tensor, and few models' tensors average under 500 kB.
    return min(size, max(4 << 10, min(size // 4096, 256 << 10)))
