"""Naming the things that turn up in place of the file that was wanted."""

import re
from collections.abc import Callable

from preheat._errors import FormatError
from preheat._formats.rules import truncated

SNIFF_SIZE = 512  # holds a whole LFS pointer, and the opening of a page

_PICKLE = "Preheat never unpickles a file: convert it to safetensors."
_UNPACK = "Unpack it first."
_MISNAMED = "It was probably saved under the wrong name."
_SAFETENSORS = rb".{4}\0{4}\s*\{\s*[\"}]"
_SIGNATURES = (
    (rb"GGUF", "a GGUF file", _MISNAMED),
    (rb"lmgg|fmgg|tjgg", "a GGML file, older than GGUF", "Convert it with llama.cpp's script."),
    (rb"PK\x03\x04", "a zip archive, as torch.save writes", _PICKLE),
    (_SAFETENSORS, "a safetensors file", _MISNAMED),
    (rb"\x80[\x02-\x05]", "a pickle, as torch.save once wrote", _PICKLE),
    (rb"\x1f\x8b\x08", "a gzip archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a zstd archive", _UNPACK),
    (rb"\x89HDF", "an HDF5 file", "Convert it to safetensors."),
    (rb"\0{16}", "blank at its start", "A download was probably not finished: fetch it again."),
)
_PAGE_ADVICE = (
    "A server or proxy probably sent it in place of the file: "
    "check the address and the credentials, and download it again."
)


def read_start(path: str, need: Callable[[int], bytes], count: int) -> bytes:
    """`need(count)`, checked: a file may have shrunk since it was measured."""
    data = need(count) if count else b""
    if len(data) < count:
        raise truncated(path, len(data), count, at_least=True)
    return data


def format_of(head: bytes) -> str:
    """The usual extension of a loadable file that starts with `head`, or nothing."""
    if re.match(_SAFETENSORS, head, re.DOTALL):
        return ".safetensors"
    return ".gguf" if head[:4] == b"GGUF" else ""


def impostor(path: str, head: bytes, size: int, wanted: str) -> FormatError | None:
    """The error for a file that starts with `head` and is not `wanted`, if its kind is known."""
    head = bytes(head[:SNIFF_SIZE])
    if size == 0:
        return FormatError(f"{path} is empty. A download or copy probably failed: fetch it again.")
    for pattern, kind, advice in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            return FormatError(f"{path} is {kind}, not {wanted}. {advice}")
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return FormatError(
            f"{path} is a Git LFS pointer ({size:,} bytes), not {wanted}. "
            "Run `git lfs pull` in its repository, or load the model from the hub."
        )
    if re.match(rb"<(\?xml|error)", text) and b"<html" not in text:
        code = re.search(rb"<Code>(\w{1,64})</Code>", head)
        detail = f" ({code[1].decode()})" if code else ""
        return FormatError(f"{path} is an XML error page{detail}, not {wanted}. {_PAGE_ADVICE}")
    if re.match(rb"<[!?a-z][-a-z0-9 >]{2}", text):
        return FormatError(f"{path} is a web page (HTML), not {wanted}. {_PAGE_ADVICE}")
    return None


def not_weights(path: str, head: bytes, size: int, wanted: str) -> FormatError | None:
    """As `impostor`, where any text is wrong too."""
    error = impostor(path, head, size, wanted)
    if error is None and re.fullmatch(rb"[\t\n\r -~]{8,}", head[:SNIFF_SIZE]):
        opening = bytes(head[:60]).decode().strip()
        return FormatError(f"{path} is text ({opening!r}), not {wanted}. {_PAGE_ADVICE}")
    return error
